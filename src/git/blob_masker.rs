//! What the agent sees of a blob, and the copies that it takes to keep that the same as in the view.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::journal::Written;
use super::ledger;
use super::object::{Format, Id, Kind};
use super::path::TreePath;
use crate::detect;
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::secret::Secret;
use crate::state::create_private;
use crate::text::shown;

pub(super) struct BlobMasker {
    pub masker: Arc<Masker>,
    pub format: Format,
    /// Holds blobs that the agent once had, by id.
    pub kept: PathBuf,
}

impl BlobMasker {
    /// The shadow's content for the real blob `id`, if it differs.
    pub fn show(&self, path: &TreePath, id: Id, real: &[u8], written: Option<&Written>) -> Result<Option<Vec<u8>>> {
        let shown = match written.filter(|_| self.masker.masks) {
            None => self.masker.render(path.as_path(), real),
            // The agent's own words, a fake token among them, stay as written until a new rule bears on them.
            Some(written) => {
                let own = if written.shadow == id { real.to_vec() } else { self.recall(written.shadow)? };
                Some(if self.masked_id(path, real) == written.masked { own } else { self.remask(path.as_path(), own) })
            }
        };
        Ok(shown.filter(|shown| shown != real))
    }

    /// The same for all versions of a file that have the same values behind the same placeholders.
    pub fn values_hash(&self, real: &[u8], shown: &[u8]) -> u64 {
        let differing = real.iter().zip(shown).filter(|(real, shown)| real != shown);
        let differing = Secret::new(differing.flat_map(|(&real, &shown)| [real, shown]).collect::<Vec<_>>());
        self.masker.store.hash(&[differing.expose()])
    }

    /// The record for the real blob `real`, made from the agent's `view`.
    pub fn written(&self, path: &TreePath, view: &[u8], real: &[u8]) -> Result<Written> {
        let shadow = if view == real { self.format.id_of(Kind::Blob, view) } else { self.keep(view)? };
        Ok(Written { shadow, masked: self.masked_id(path, real) })
    }

    /// Masks text of the agent's by rules and known values alone. The view's own function also masks the weak values
    /// of the path, which in a file of guesses would point out the right one.
    pub fn remask(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        if self.masker.protected.verdict(path, false).unscanned.is_some() { content } else { self.mask(path, content) }
    }

    pub fn mask(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        if self.masker.masks {
            detect::apply(&self.masker.known.engine().scan(path, &content), &mut content);
        }
        content
    }

    fn masked_id(&self, path: &TreePath, real: &[u8]) -> Id {
        self.format.id_of(Kind::Blob, &self.remask(path.as_path(), real.to_vec()))
    }

    pub fn keep(&self, content: &[u8]) -> Result<Id> {
        let id = self.format.id_of(Kind::Blob, content);
        create_private(&self.kept)?;
        ledger::replace(&self.kept.join(id.to_string()), content).map(|()| id)
    }

    pub fn recall(&self, id: Id) -> Result<Vec<u8>> {
        let file = self.kept.join(id.to_string());
        fs::read(&file).context(|| format!("cannot read {}", shown(&file)))
    }
}
