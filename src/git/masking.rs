//! Applies the masker to git's data, so that the shadow shows exactly what the view would show.
//!
//! A blob that the agent wrote must read back as it was written, even though the real commit has real values in it. For
//! that, the agent's version of such a blob is kept on disk.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

use super::format::{Format, Id, Kind, TreePath};
use super::state::{RecordDir, Written};
use crate::detect;
use crate::error::{Context, Result};
use crate::mask::{Masker, is_object_file};
use crate::policy::paths::{Cover, Verdict};
use crate::secret::Secret;
use crate::state::create_private;
use crate::text::shown;

/// Decides what the agent sees of a path, a blob or a text.
pub struct Masking {
    pub masker: Arc<Masker>,
    /// The repository's directory, relative to the project.
    pub place: PathBuf,
    /// The paths at which some version is an archive or database that holds a secret.
    pub withheld: RwLock<BTreeSet<TreePath>>,
    format: Format,
    /// The directory that keeps blobs as the agent once had them, each named by its id.
    kept: PathBuf,
}

impl Masking {
    pub fn new(masker: Arc<Masker>, format: Format, records: &RecordDir) -> Self {
        let (place, kept) = (records.place.clone(), records.path.join("blobs"));
        Self { masker, place, withheld: RwLock::default(), format, kept }
    }

    /// Turns a path in the repository into one in the project, which is what the masker judges.
    pub fn in_project(&self, path: &TreePath) -> PathBuf {
        self.place.join(path.as_path())
    }

    pub fn verdict(&self, path: &TreePath, is_dir: bool) -> Verdict {
        self.masker.protected.verdict(&self.in_project(path), is_dir)
    }

    /// Whether the shadow's trees may have `path`, because it is neither hidden, emptied, withheld, an object of a
    /// repository that was committed, nor unsafe to check out. An emptied file that the baseline has is shown.
    pub fn shows(&self, path: &TreePath) -> bool {
        let verdict = self.verdict(path, false);
        let is_allowed = verdict.rule.is_some() || !is_object_file(path.as_path());
        let is_shown = verdict.cover == Cover::Visible || verdict.in_baseline;
        path.is_safe() && is_shown && is_allowed && !self.withheld.read().contains(path)
    }

    /// Whether the shadow may have `path`, and the agent's changes to it reach the real file.
    pub fn is_ordinary(&self, path: &TreePath) -> bool {
        self.shows(path) && !self.verdict(path, false).in_baseline
    }

    /// Whether `real` is an archive or database that the view would refuse to open at `path`.
    pub fn withholds(&self, path: &TreePath, real: &[u8]) -> bool {
        self.masker.withheld(&self.in_project(path), real).is_some()
    }

    pub fn render(&self, path: &TreePath, real: &[u8]) -> Option<Vec<u8>> {
        self.masker.render(&self.in_project(path), real)
    }

    /// Lets the view restore the values of `real` at `path`, as a checkout of that version needs.
    pub fn allow(&self, path: &TreePath, real: &[u8]) {
        self.masker.allow_from_history(&self.in_project(path), real);
    }

    /// Masks text for the user's terminal or for the agent's.
    pub fn mask_message(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.masker.known.engine().mask(text.as_bytes())).into_owned()
    }

    /// Returns what starts a message about this repository, which names it unless it is the project's own.
    pub fn label(&self) -> String {
        label(&self.place)
    }

    /// Masks a commit message, a ref name or a setting.
    pub fn mask_text(&self, text: &[u8]) -> Vec<u8> {
        self.mask(Path::new("COMMIT_EDITMSG"), text.to_vec())
    }

    /// Returns the content that the shadow gets for the real blob `id`, or `None` if that is the real content.
    pub fn blob(&self, path: &TreePath, id: Id, real: &[u8], written: Option<&Written>) -> Result<Option<Vec<u8>>> {
        let shown = match written.filter(|_| self.masker.masks()) {
            None => self.render(path, real),
            // What the agent wrote stays as it was written, even a fake token, until a new rule masks more of it.
            Some(written) => {
                let own = if written.shadow == id { real.to_vec() } else { self.recall(written.shadow)? };
                let mut own = if self.masked_id(path, real) == written.masked { own } else { self.remask(path, own) };
                // It may have a placeholder for a value that the user has accepted since.
                for span in self.masker.known.engine().accepted_spans(&self.in_project(path), real) {
                    let place = span.start as usize..span.end() as usize;
                    own.get_mut(place.clone())
                        .into_iter()
                        .for_each(|shown| shown.copy_from_slice(&real[place.clone()]));
                }
                Some(own)
            }
        };
        Ok(shown.filter(|shown| shown != real))
    }

    /// Returns a keyed hash that is equal for all versions of a file with the same values behind the same placeholders.
    pub fn values_hash(&self, real: &[u8], shown: &[u8]) -> u64 {
        let differing = real.iter().zip(shown).filter(|(real, shown)| real != shown);
        let differing = Secret::new(differing.flat_map(|(&real, &shown)| [real, shown]).collect::<Vec<_>>());
        self.masker.store.hash(&[differing.expose()])
    }

    /// Records that the content `real` was made from the agent's content `view`, and keeps `view` if they differ.
    pub fn written(&self, path: &TreePath, view: &[u8], real: &[u8]) -> Result<Written> {
        let shadow = if view == real { self.format.id_of(Kind::Blob, view) } else { self.keep(view)? };
        Ok(Written { shadow, masked: self.masked_id(path, real) })
    }

    /// Masks text that the agent wrote, using only the rules and the known values. The view's own function would also
    /// mask the weak values of the path, and in a file full of guesses that would point out the right one.
    pub fn remask(&self, path: &TreePath, content: Vec<u8>) -> Vec<u8> {
        if self.verdict(path, false).unscanned.is_some() { content } else { self.mask(&self.in_project(path), content) }
    }

    pub fn mask(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        if self.masker.masks() {
            detect::apply(&self.masker.known.engine().scan(path, &content), &mut content);
        }
        content
    }

    fn masked_id(&self, path: &TreePath, real: &[u8]) -> Id {
        self.format.id_of(Kind::Blob, &self.remask(path, real.to_vec()))
    }

    /// Saves content that the agent had, so that `recall` can return it later.
    pub fn keep(&self, content: &[u8]) -> Result<Id> {
        let id = self.format.id_of(Kind::Blob, content);
        create_private(&self.kept)?;
        super::state::replace(&self.kept.join(id.to_string()), content).map(|()| id)
    }

    pub fn recall(&self, id: Id) -> Result<Vec<u8>> {
        let file = self.kept.join(id.to_string());
        fs::read(&file).context(|| format!("cannot read {}", shown(&file)))
    }
}

pub fn label(place: &Path) -> String {
    if place.as_os_str().is_empty() { "git".into() } else { format!("git in {}", shown(place)) }
}
