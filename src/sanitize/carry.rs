//! Moves the right to restore placeholders along with a rename.

use std::path::{Path, PathBuf};

use super::Sanitizer;
use super::file::{Masking, Subject};
use super::rights::Rights;
use crate::backing::Io;
use crate::store::{self, Batch, Contents, Key, Record};

impl Sanitizer {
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
                holder: own.holder.or(theirs.holder),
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

    /// The same for everything below a directory. Returns the paths below `to` that had rights of their own.
    pub fn carry_below(&self, from: &Path, to: &Path) -> Io<Vec<PathBuf>> {
        self.store.update(|contents, batch| {
            let mut entitled = Vec::new();
            for (key, record) in &contents.files {
                let Key::Path(path) = key else { continue };
                if let Ok(below) = path.strip_prefix(from) {
                    copy(contents, batch, path, &to.join(below));
                } else if path.starts_with(to) && !record.rights.is_empty() {
                    entitled.push(path.clone());
                }
            }
            entitled
        })
    }

    /// Sets the record that `path` keeps now that its file has left, less the part that spoke of that file.
    pub fn leave(&self, path: &Path, record: Option<Record>) -> Io<()> {
        if !self.store.cached().files.contains_key(&path.into()) {
            return Ok(());
        }
        self.store.update(|contents, batch| {
            let left = record.or_else(|| contents.files.get(&path.into()).cloned()).unwrap_or_default();
            let holder = left.holder.map(|(_, mode)| (store::Inode::NONE, mode));
            let kept = if left.rights.is_empty() { Record::default() } else { Record { holder, ..left } };
            batch.file(contents, path.into(), kept);
        })
    }
}

fn copy(contents: &Contents, batch: &mut Batch, from: &Path, to: &Path) {
    let Some(moving) = contents.files.get(&from.into()) else { return };
    let staying = contents.files.get(&to.into()).cloned().unwrap_or_default();
    let rights = store::joined(&staying.rights, &moving.rights);
    batch.file(contents, to.into(), Record { rights, holder: moving.holder.or(staying.holder), ..moving.clone() });
}

impl Masking {
    /// Whether the file holds a placeholder that would be restored if it were at `path`.
    pub fn would_restore(&mut self, subject: &Subject, path: &Path) -> Io<bool> {
        self.refresh_exactly(subject, false)?;
        let mut values = subject.sanitizer.lent_to(path);
        let contents = subject.sanitizer.store.current()?;
        values.extend(contents.files.get(&path.into()).iter().flat_map(|record| contents.resolve(&record.rights)));
        drop(contents);
        Ok(!values.is_empty() && !self.literal_placeholders(subject, &Rights::new(values)?)?.is_empty())
    }
}
