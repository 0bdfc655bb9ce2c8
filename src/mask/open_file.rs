//! A real file as one request works on it.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::blocks::BLOCK;
use super::masker::Masker;
use crate::backing::{self, Io, Stat};
use crate::fault::{self, Answer, Wait};
use crate::store::{Lock, Record};

/// The most that is read in one go for a caller who can wait only briefly.
pub(crate) const QUICK: u64 = 2 << 20;

pub(super) const CHUNK: usize = 16 * BLOCK;

thread_local! {
    static CHUNK_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

/// An open file and the name by which it was reached.
#[derive(Clone, Copy)]
pub(crate) struct OpenFile<'a> {
    pub masker: &'a Masker,
    pub path: &'a Path,
    pub fd: &'a File,
    /// False where content is served as it is.
    pub scanned: bool,
    pub wait: Wait,
}

impl OpenFile<'_> {
    pub fn stat(&self) -> Io<Stat> {
        Stat::of(self.fd)
    }

    /// Called before reading `length` bytes in one go.
    pub fn allow_reading(&self, length: u64) -> Answer<()> {
        if length > QUICK { self.wait.allow_slow_work() } else { Ok(()) }
    }

    /// What the store said of the file when it was last read.
    pub(super) fn record(&self, stat: &Stat) -> Option<Arc<Record>> {
        self.masker.store.cached().record(self.path, stat.id.into())
    }

    pub(super) fn has_stored_values(&self, stat: &Stat) -> bool {
        self.record(stat).is_some_and(|record| !record.restorable.is_empty())
    }

    pub(super) fn lock(&self, stat: &Stat) -> Answer<Lock> {
        self.masker.store.lock_file(stat.id.into(), self.wait)
    }

    /// Calls `each` with the offset and bytes of each piece of `range`, and returns where the file or the range ended.
    pub(super) fn each_chunk(&self, range: Range<u64>, mut each: impl FnMut(u64, &[u8])) -> Answer<u64> {
        CHUNK_BUFFER.with_borrow_mut(|buffer| {
            let mut offset = range.start;
            while offset < range.end {
                fault::check_caller()?;
                let wanted = (range.end - offset).min(CHUNK as u64) as usize;
                let count = backing::read_at(self.fd, &mut buffer[..wanted], offset)?;
                each(offset, &buffer[..count]);
                offset += count as u64;
                if count < wanted {
                    break;
                }
            }
            Ok(offset)
        })
    }
}
