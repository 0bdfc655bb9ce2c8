//! Moves the right to restore placeholders along with a rename.

use std::path::Path;

use super::Masker;
use crate::backing::Io;
use crate::store::{self, Batch, Contents, Inode, Key, Record};

impl Masker {
    /// Gives the file at `from` the rights of `to`, which it is about to replace. Returns its record as it was.
    pub fn share_rights(&self, from: &Path, to: &Path) -> Io<Record> {
        let lent = self.lent_to(to);
        self.store.update(|contents, batch| {
            let own = contents.files.get(&from.into()).cloned().unwrap_or_default();
            let theirs = contents.files.get(&to.into()).cloned().unwrap_or_default();
            lent.iter()
                .filter(|value| !contents.values.contains_key(&value.id))
                .for_each(|value| batch.value(value.clone()));
            let offered = store::joined(&lent.iter().map(|value| value.id).collect::<Vec<_>>(), &theirs.rights);
            let record = Record {
                rights: store::joined(&offered, &own.rights),
                holder: own.holder.or(absent(theirs.holder)),
                ..own.clone()
            };
            batch.file(contents, from.into(), record);
            own
        })
    }

    /// Copies the record of a file that is about to be renamed. The old path keeps its rights: an editor moves a file
    /// aside and then writes it anew.
    pub fn carry(&self, from: &Path, to: &Path) -> Io<()> {
        if !self.store.cached().files.contains_key(&from.into()) {
            return Ok(());
        }
        self.store.update(|contents, batch| copy(contents, batch, from, to))
    }

    /// The same for two files that are about to change places.
    pub fn swap(&self, one: &Path, other: &Path) -> Io<()> {
        self.store.update(|contents, batch| {
            copy(contents, batch, one, other);
            copy(contents, batch, other, one);
        })
    }

    /// The same for everything below a directory.
    pub fn carry_below(&self, from: &Path, to: &Path) -> Io<()> {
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

    /// Sets the record that `path` keeps now that its file has left, less the part that spoke of that file.
    pub fn leave(&self, path: &Path, record: Option<Record>) -> Io<()> {
        if !self.store.cached().files.contains_key(&path.into()) {
            return Ok(());
        }
        self.store.update(|contents, batch| {
            let left = record.or_else(|| contents.files.get(&path.into()).cloned()).unwrap_or_default();
            let holder = absent(left.holder);
            let kept = if left.rights.is_empty() { Record::default() } else { Record { holder, ..left } };
            batch.file(contents, path.into(), kept);
        })
    }
}

fn copy(contents: &Contents, batch: &mut Batch, from: &Path, to: &Path) {
    let Some(moving) = contents.files.get(&from.into()) else { return };
    let staying = contents.files.get(&to.into()).cloned().unwrap_or_default();
    let rights = store::joined(&staying.rights, &moving.rights);
    batch.file(
        contents,
        to.into(),
        Record { rights, holder: moving.holder.or(absent(staying.holder)), ..moving.clone() },
    );
}

/// A holder's mode, for a record that does not speak of that file.
fn absent(holder: Option<(Inode, u32)>) -> Option<(Inode, u32)> {
    holder.map(|(_, mode)| (Inode::NONE, mode))
}
