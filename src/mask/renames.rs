//! Keeps the store's records true through renames. Records are kept by path, and each is copied to its new path before
//! the real rename, so that a crash in between loses nothing.

use std::path::Path;

use super::masker::Masker;
use crate::fault::Answer;
use crate::store::{self, Batch, Contents, Inode, Key, Record};

impl Masker {
    /// Lets the file at `from` restore the values of `to`, which it is about to replace. Returns its record as it was.
    pub fn share_restorable(&self, from: &Path, to: &Path) -> Answer<Record> {
        let history = self.history_of(to);
        self.store.update(|contents, batch| {
            let (own, mut theirs) = (contents.at(from), contents.at(to));
            history.iter().for_each(|value| batch.new_value(contents, value));
            theirs.restorable = store::joined(&Vec::from_iter(history.iter().map(|it| it.id)), &theirs.restorable);
            theirs.bindings_before = contents.bindings.made_before(to);
            let mut record = Record { holder: own.holder.or(absent(theirs.holder)), is_draft: true, ..own.clone() };
            record.inherit(&theirs);
            batch.file(contents, from.into(), record);
            own
        })
    }

    /// Copies the record of a file that is about to be renamed. The old path can still restore its values,
    /// because an editor may move a file aside and then write it anew.
    pub fn copy_record(&self, from: &Path, to: &Path) -> Answer<()> {
        if !self.store.cached().files.contains_key(&from.into()) {
            return Ok(());
        }
        self.store.update(|contents, batch| copy(contents, batch, from, to))
    }

    /// The same for two files that are about to change places.
    pub fn swap_records(&self, one: &Path, other: &Path) -> Answer<()> {
        self.store.update(|contents, batch| {
            copy(contents, batch, one, other);
            copy(contents, batch, other, one);
        })
    }

    /// The same for everything below a directory.
    pub fn copy_records_below(&self, from: &Path, to: &Path) -> Answer<()> {
        self.store.update(|contents, batch| {
            for key in contents.files.keys() {
                if let Key::Path(path) = key
                    && let Ok(below) = path.strip_prefix(from)
                {
                    copy(contents, batch, path, &to.join(below));
                }
            }
        })
    }

    /// The file at `path` has left. The path keeps its restorable values, or those of `record` if one is given.
    pub fn vacate(&self, path: &Path, record: Option<Record>) {
        if !self.store.cached().files.contains_key(&path.into()) {
            return;
        }
        let vacated = self.store.update(|contents, batch| {
            let left = record.unwrap_or_else(|| contents.at(path));
            let holder = absent(left.holder);
            let kept = if left.outlives_its_file() { Record { holder, ..left } } else { Record::default() };
            batch.file(contents, path.into(), kept);
        });
        // The file has left already, so its request succeeds. The record as it stands masks no less.
        vacated.unwrap_or_else(|fault| tracing::error!("{fault}"));
    }
}

fn copy(contents: &Contents, batch: &mut Batch, from: &Path, to: &Path) {
    let Some(moving) = contents.files.get(&from.into()) else { return };
    let staying = Record { bindings_before: contents.bindings.made_before(to), ..contents.at(to) };
    let mut record =
        Record { holder: moving.holder.or(absent(staying.holder)), is_draft: false, ..Record::clone(moving) };
    record.inherit(&staying);
    batch.file(contents, to.into(), record);
}

/// Keeps the mode of the file that held the values, but not its identity.
fn absent(holder: Option<(Inode, u32)>) -> Option<(Inode, u32)> {
    holder.map(|(_, mode)| (Inode::NONE, mode))
}
