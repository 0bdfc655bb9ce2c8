//! Applies the masker to git's data, so that the shadow shows exactly what the view would show.
//!
//! A blob that the agent wrote must read back as it was written, even though the real commit has real values in it. For
//! that, the agent's version of such a blob is kept on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::{Format, Id, Kind, TreePath};
use super::state::{RecordDir, Written};
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::secret::Secret;
use crate::state::create_private;
use crate::text::shown;
use crate::{detect, policy::Policy};

/// Decides what the agent sees of a path, a blob or a text.
pub struct Masking {
    pub masker: Arc<Masker>,
    pub policy: Policy,
    format: Format,
    /// The directory that keeps blobs as the agent once had them, each named by its id.
    kept: PathBuf,
}

impl Masking {
    pub fn new(project: &Project, masker: Arc<Masker>, format: Format, records: &RecordDir) -> Self {
        Self { masker, policy: project.policy.clone(), format, kept: records.path.join("blobs") }
    }

    /// Whether the shadow's trees may have `path`, because it is neither hidden, emptied nor unsafe to check out.
    pub fn shows(&self, path: &TreePath) -> bool {
        path.is_safe() && self.masker.protected.verdict(path.as_path(), false).cover == Cover::Visible
    }

    /// Masks a commit message, a ref name or a setting.
    pub fn mask_text(&self, text: &[u8]) -> Vec<u8> {
        self.mask(Path::new("COMMIT_EDITMSG"), text.to_vec())
    }

    /// Returns the content that the shadow gets for the real blob `id`, or `None` if that is the real content.
    pub fn blob(&self, path: &TreePath, id: Id, real: &[u8], written: Option<&Written>) -> Result<Option<Vec<u8>>> {
        let shown = match written.filter(|_| self.masker.masks) {
            None => self.masker.render(path.as_path(), real),
            // What the agent wrote stays as it was written, even a fake token, until a new rule masks more of it.
            Some(written) => {
                let own = if written.shadow == id { real.to_vec() } else { self.recall(written.shadow)? };
                Some(if self.masked_id(path, real) == written.masked { own } else { self.remask(path.as_path(), own) })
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
    pub fn remask(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        if self.masker.protected.verdict(path, false).unscanned.is_some() { content } else { self.mask(path, content) }
    }

    fn mask(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        if self.masker.masks {
            detect::apply(&self.masker.known.engine().scan(path, &content), &mut content);
        }
        content
    }

    fn masked_id(&self, path: &TreePath, real: &[u8]) -> Id {
        self.format.id_of(Kind::Blob, &self.remask(path.as_path(), real.to_vec()))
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
