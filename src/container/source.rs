//! The bytes of a container, wherever they are kept.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use rawzip::{FileReader, RangeReader, ReaderAt};

/// Bytes that can be read at any offset.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub bytes: &'a dyn ReaderAt,
    pub size: u64,
}

/// An open file, to be read as it is at each moment.
pub(crate) struct OnDisk(FileReader, u64);

impl OnDisk {
    pub fn new(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        Ok(Self(file.into(), size))
    }

    pub fn source(&self) -> Source<'_> {
        Source { bytes: &self.0, size: self.1 }
    }
}

impl<'a> Source<'a> {
    pub(super) fn reader(self) -> impl BufRead + 'a {
        BufReader::with_capacity(64 << 10, RangeReader::new(self.bytes, 0..self.size))
    }

    /// The bytes of `range`, or fewer where the source ends.
    pub(super) fn read(self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.min(self.size).saturating_sub(range.start) as usize];
        self.bytes.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}
