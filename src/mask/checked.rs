//! Reads of a real file that give only the very bytes that its masked spans were found in.

use std::ops::Range;

use super::blocks::{self, BLOCK, Hashes};
use super::open_file::{CHUNK, OpenFile};
use crate::backing::{self, Errno, Io};
use crate::detect::Span;
use crate::fault::{self, Answer, Fault};

/// A file as it was when it was last scanned or written.
pub(super) struct CheckedBytes<'a> {
    pub file: &'a OpenFile<'a>,
    pub hashes: &'a Hashes,
    pub spans: &'a [Span],
    pub size: u64,
}

/// The fault of work that has found the file changed under it. The work can begin again after a new scan.
pub(super) fn changed_meanwhile() -> Fault {
    Fault::new(Errno::BUSY, "another process keeps changing it")
}

impl CheckedBytes<'_> {
    /// Reads the blocks that hold `range`, and returns its place in `buffer` if they are unchanged.
    pub fn read(&self, range: Range<u64>, buffer: &mut Vec<u8>) -> Io<Option<Range<usize>>> {
        let end = range.end.min(self.size);
        if range.start >= end {
            return Ok(Some(0..0));
        }
        let first = range.start - range.start % BLOCK as u64;
        let length = (end.next_multiple_of(BLOCK as u64).min(self.size) - first) as usize;
        let bytes = room(buffer, length);
        let hash = |block| blocks::hash(&self.file.masker.store, block);
        let same = backing::read_at(self.file.fd, bytes, first)? == length
            && self.hashes.agree(first / BLOCK as u64, bytes.chunks(BLOCK).map(hash));
        Ok(same.then(|| (range.start - first) as usize..(end - first) as usize))
    }

    /// Whether every block is as it was.
    pub fn is_unchanged(&self) -> Answer<bool> {
        let mut buffer = Vec::new();
        for start in (0..self.size).step_by(CHUNK) {
            fault::check_caller()?;
            if self.read(start..start + CHUNK as u64, &mut buffer)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the last block is as it was, as it is in a file that has only been appended to.
    pub fn is_end_unchanged(&self) -> bool {
        matches!(self.read(self.size.saturating_sub(BLOCK as u64)..self.size, &mut Vec::new()), Ok(Some(_)))
    }

    /// The real bytes of `range`, as far as the file reaches.
    pub fn real(&self, range: Range<u64>) -> Answer<Vec<u8>> {
        fault::check_caller()?;
        let mut buffer = Vec::new();
        let place = self.read(range, &mut buffer)?.ok_or_else(changed_meanwhile)?;
        buffer.truncate(place.end);
        buffer.drain(..place.start);
        Ok(buffer)
    }
}

/// The first `length` bytes of a buffer that is reused, and so never shrinks.
pub(super) fn room(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
