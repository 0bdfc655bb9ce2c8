//! The store: the real values of the files that the agent has changed, and which of them each path may restore.
//!
//! Every session of a project shares it. Each keeps the [`Contents`] in memory, and catches up with the lines that others
//! have appended to the journal.

mod bindings;
mod contents;
mod format;
mod journal;
mod lock;

use std::path::{Path, PathBuf};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustc_hash::FxHashSet;

use crate::backing::{self, Errno, Io};
use crate::error::{Error, ErrorKind, Result};
use crate::fault::{Answer, Fault, Wait};
use crate::secret::Secret;
use crate::state::State;
use crate::text::shown;
pub(crate) use contents::{Batch, Contents, Revision, joined};
use format::Line;
pub(crate) use format::{
    Binding, Exact, Inode, Key, OccurrenceHash, Record, Replacement, TextId, Value, ValueId, Write,
};
use journal::{Journal, Unreadable};
pub(crate) use lock::{Lock, bytes as byte_lock};

/// The journal is checked for outdated lines once it has grown this much beyond twice its live size.
const SLACK: u64 = 1 << 20;

const EDIT_LOCK: &str = "edit-lock";

struct Inner {
    journal: Journal,
    contents: Contents,
    seed: Secret,
    /// The length that the journal would have had if written anew, when that was last known.
    live_size: u64,
}

impl Inner {
    fn catch_up(&mut self, lock: &Lock) -> Result<(), Unreadable> {
        for line in self.journal.catch_up(lock)? {
            if let Line::Store { key, .. } = &line {
                self.seed = key.clone();
                self.live_size = self.journal.length;
            }
            self.contents.apply(line);
        }
        Ok(())
    }

    /// Writes the journal anew with only what is still referred to.
    fn rewrite(&mut self, lock: &Lock, forget: &FxHashSet<ValueId>) -> Result<(), Unreadable> {
        self.journal.rewrite(lock, &journal::encode(&self.live_lines(forget))?)?;
        self.catch_up(lock)
    }

    /// Writes the journal anew if most of it is outdated.
    fn compact(&mut self, lock: &Lock) -> Result<(), Unreadable> {
        if self.journal.length > 2 * self.live_size + SLACK {
            let live = journal::encode(&self.live_lines(&FxHashSet::default()))?;
            self.live_size = live.len() as u64;
            if self.journal.length > 2 * self.live_size {
                self.journal.rewrite(lock, &live)?;
                self.catch_up(lock)?;
            }
        }
        Ok(())
    }

    fn live_lines(&self, forget: &FxHashSet<ValueId>) -> Vec<Line> {
        let contents = &self.contents;
        let mut files: Vec<(Key, Record)> =
            contents.files.iter().map(|(at, record)| (at.clone(), Record::clone(record))).collect();
        // The record that named a holder last must still be the last.
        files.sort_by_key(|(at, record)| {
            record.holder.is_some_and(|(inode, _)| contents.holders.get(&inode) == Some(at))
        });
        for (_, record) in &mut files {
            record.restorable.retain(|id| !forget.contains(id));
        }
        files.retain(|(_, record)| {
            record.outlives_its_file() || record.exact.as_ref().is_some_and(|exact| !exact.own.is_empty())
        });
        let used: FxHashSet<ValueId> = files.iter().flat_map(|(_, record)| record.restorable.iter().copied()).collect();
        let values = contents.resolve(&Vec::from_iter(used));
        let texts: FxHashSet<TextId> = values.iter().map(|value| value.text).collect();

        let mut lines = vec![Line::Store { version: format::VERSION, key: self.seed.clone() }];
        lines.extend(
            texts.into_iter().filter_map(|id| Some(Line::Text { id, bytes: contents.texts.get(&id)?.clone() })),
        );
        lines.extend(values.into_iter().map(Line::Value));
        lines.extend(files.into_iter().map(|(at, record)| Line::File { at, record }));
        lines.extend(contents.known.iter().cloned().map(Line::Known));
        lines.extend(contents.bindings.all.iter().cloned().map(Line::Bound));
        lines
    }
}

pub(crate) struct Store {
    dir: PathBuf,
    key: [u8; 32],
    inner: Mutex<Inner>,
}

impl Store {
    pub fn exists(state: &State) -> bool {
        state.dir().join("store").join(journal::NAME).exists()
    }

    /// Opens the project's store, creating it on first use.
    pub fn open(state: &State) -> Result<Self> {
        let dir = state.subdir("store")?;
        let load = || -> Result<Inner, Unreadable> {
            let journal = Journal::new(dir.clone())?;
            let lock = journal.lock()?;
            let mut inner = Inner {
                journal,
                contents: Contents::default(),
                seed: Secret::new(backing::random::<32>()?),
                live_size: 0,
            };
            if inner.journal.exists()? {
                inner.catch_up(&lock)?
            } else {
                inner.rewrite(&lock, &FxHashSet::default())?
            }
            // Earlier sessions may have left any amount that is outdated.
            Ok(Inner { live_size: 0, ..inner })
        };
        let inner = load().map_err(|cause| Error::new(ErrorKind::State, advice(&dir, &cause)))?;
        Ok(Self { key: inner.contents.key, inner: Mutex::new(inner), dir })
    }

    /// Catches up with the journal, and writes it again if it has been removed.
    pub fn keep(&self) -> Result<()> {
        let is_there = self.dir.join(journal::NAME).exists();
        let kept = if is_there { self.current().map(drop) } else { self.update(|_, _| ()) };
        kept.map_err(|fault| Error::new(ErrorKind::State, fault.to_string()))
    }

    /// The project's key for placeholders.
    pub fn key(&self) -> [u8; 32] {
        self.key
    }

    /// A keyed hash that says nothing about its parts to anyone without the store.
    pub fn hash(&self, parts: &[&[u8]]) -> u64 {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        let mut first = [0; 8];
        hasher.finalize_xof().fill(&mut first);
        u64::from_le_bytes(first)
    }

    /// The contents as last read, with no system call.
    pub fn cached(&self) -> MappedMutexGuard<'_, Contents> {
        MutexGuard::map(self.inner.lock(), |inner| &mut inner.contents)
    }

    /// The contents, with what other processes have added.
    pub fn current(&self) -> Answer<MappedMutexGuard<'_, Contents>> {
        let mut inner = self.inner.lock();
        if !inner.journal.is_current() {
            self.locked(&mut inner)?;
        }
        Ok(MutexGuard::map(inner, |inner| &mut inner.contents))
    }

    /// Stores the changes that `change` makes in view of the current contents.
    pub fn update<T>(&self, change: impl FnOnce(&Contents, &mut Batch) -> T) -> Answer<T> {
        Ok(self.revise(change)?.0)
    }

    /// As [`Self::update`], and also returns the store's revision with those changes in it.
    pub fn revise<T>(&self, change: impl FnOnce(&Contents, &mut Batch) -> T) -> Answer<(T, Revision)> {
        let mut inner = self.inner.lock();
        let lock = self.locked(&mut inner)?;
        let mut batch = Batch::default();
        let result = change(&inner.contents, &mut batch);
        if !batch.lines.is_empty() {
            inner.journal.append(&lock, &batch.lines, batch.durable)?;
            batch.lines.into_iter().for_each(|line| inner.contents.apply(line));
            if inner.compact(&lock).is_err() {
                inner.live_size = inner.journal.length; // A full disk: the longer journal is as good.
            }
        }
        Ok((result, inner.contents.revision))
    }

    /// Removes values from the disk.
    pub fn forget(&self, values: &FxHashSet<ValueId>) -> Answer<()> {
        let mut inner = self.inner.lock();
        let lock = self.locked(&mut inner)?;
        inner.rewrite(&lock, values).map_err(|cause| self.fault(&cause))
    }

    /// Removes known values from the disk.
    pub fn forget_known(&self, values: &[Secret]) -> Answer<()> {
        let mut inner = self.inner.lock();
        let lock = self.locked(&mut inner)?;
        inner.contents.known.retain(|value| !values.contains(value));
        inner.rewrite(&lock, &FxHashSet::default()).map_err(|cause| self.fault(&cause))
    }

    /// Takes a file's edit lock, which keeps the file and its record in step. It is held while either changes, and
    /// while both are read.
    pub fn lock_file(&self, file: Inode, wait: Wait) -> Answer<Lock> {
        let lock = Lock::numbered(&self.dir.join(EDIT_LOCK), file.0, wait);
        lock.map_err(|errno| if errno == Errno::AGAIN { Fault::WouldBlock } else { errno.into() })
    }

    /// Takes the edit lock of every file.
    pub fn lock_all_files(&self) -> Io<Lock> {
        Lock::whole(&self.dir.join(EDIT_LOCK))
    }

    fn locked(&self, inner: &mut Inner) -> Answer<Lock> {
        let lock = inner.journal.lock()?;
        inner.catch_up(&lock).map_err(|cause| self.fault(&cause))?;
        Ok(lock)
    }

    fn fault(&self, cause: &Unreadable) -> Fault {
        let errno = if let Unreadable::Io(full @ (Errno::NOSPC | Errno::DQUOT)) = cause { *full } else { Errno::IO };
        Fault::Broken(errno, advice(&self.dir, cause))
    }
}

fn advice(dir: &Path, cause: &Unreadable) -> String {
    let file = shown(dir.join(journal::NAME));
    match cause {
        Unreadable::Io(errno) => {
            format!("cannot use the store {file}: {errno}; check its owner, its mode and the free space")
        }
        Unreadable::Version(version) => {
            format!("the store {file} has format version {version}; upgrade veilfs to read it")
        }
        Unreadable::Replaced => format!(
            "the store {file} was removed and begun anew while this view was using it, so this view serves no more \
             content. End every view of the project, and rename {} to {} to keep what it masked",
            shown(dir.join(journal::REPLACED)),
            journal::NAME
        ),
        Unreadable::Line(line) => format!(
            "the store {file} is damaged at line {line}. To recover, restore it from a backup, or delete that line \
             (the whole file, if it is line 1). Your project is intact; then check with `veilfs scan` that the secrets \
             in files the agent has edited are still found"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_sessions_do_not_let_the_journal_grow_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        let state = State::at(dir.path().join("state"));
        for _ in 0..16 {
            let store = Store::open(&state).unwrap();
            store.update(|_, batch| batch.text(TextId(1), vec![b'a'; SLACK as usize / 8])).unwrap();
            assert!(store.inner.lock().journal.length <= SLACK);
        }
    }

    #[test]
    fn a_long_journal_with_nothing_outdated_is_not_written_anew() {
        let dir = tempfile::tempdir().unwrap();
        let state = State::at(dir.path().join("state"));
        let add = |byte, length| {
            let store = Store::open(&state).unwrap();
            let before = std::fs::File::open(store.dir.join(journal::NAME)).unwrap();
            store.update(|_, batch| batch.known(Secret::new(vec![byte; length]))).unwrap();
            assert_eq!(backing::Stat::of(before).unwrap().nlink, 1);
        };
        add(b'a', SLACK as usize);
        add(b'b', 20);
    }
}
