//! Decides whether a container is served or withheld, once a scan has found the file to be one.
//!
//! The inspection must see the very bytes whose hashes the scan has taken, or an outside write between the two could slip
//! a secret past it. So it reads from a copy that the scan has kept, or else checks each block against its hash.

use std::cell::Cell;
use std::io;
use std::path::Path;

use super::blocks::Hashes;
use super::checked::CheckedBytes;
use super::open_file::OpenFile;
use super::pass::{Content, Pass, Scanned};
use crate::backing::{self, Errno, Io};
use crate::container::{self, Ends, Format, Inspector, OnDisk, Outcome, ReaderAt, Source, Withheld};
use crate::detect::{Engine, Span};
use crate::fault::{self, Answer, Fault};
use crate::store::Record;

/// A container up to this size is inspected from a copy, which works even while another process keeps changing it.
const MAX_COPY: u64 = 32 << 20;

/// The fault of any access to the content of a withheld file.
pub(super) fn refusal(withheld: &Withheld) -> Fault {
    Fault::new(Errno::ACCESS, format!("it is withheld: {withheld}"))
}

impl OpenFile<'_> {
    /// The first and last bytes of the file, which is `size` long.
    pub(super) fn ends(&self, size: u64) -> Io<Ends> {
        let mut ends = Ends::default();
        for start in [0, size.saturating_sub(Ends::LENGTH)] {
            ends.feed(start, &backing::read_range(self.fd, start..start + Ends::LENGTH)?);
        }
        Ok(ends)
    }

    /// The file's format, if it is a container now.
    pub fn format(&self) -> Io<Option<Format>> {
        Ok(self.ends(self.stat()?.size)?.format(self.path))
    }
}

/// Watches the bytes of a scan, to tell whether they are a container's.
#[derive(Default)]
pub(super) struct Sniffer {
    ends: Ends,
    copy: Option<Vec<u8>>,
}

impl Sniffer {
    /// Takes the bytes at `offset` of a file that is expected to be `size` long.
    pub fn feed(&mut self, path: &Path, size: u64, offset: u64, chunk: &[u8]) {
        self.ends.feed(offset, chunk);
        if offset == 0 && size <= MAX_COPY && self.format(path).is_some_and(Format::is_opened) {
            self.copy = Some(Vec::with_capacity(size as usize));
        }
        self.copy.iter_mut().for_each(|copy| copy.extend_from_slice(chunk));
    }

    pub fn format(&self, path: &Path) -> Option<Format> {
        self.ends.format(path)
    }

    /// Ends the `pass` over a file of `size` bytes that has turned out to be a container.
    pub fn inspect(
        self,
        file: &OpenFile,
        (engine, record): (&Engine, Option<&Record>),
        (format, size): (Format, u64),
        pass: Pass,
    ) -> Answer<(Scanned, Outcome)> {
        if format.is_opened() {
            file.wait.allow_slow_work()?;
        }
        let hashes = Hashes::from(pass.blocks().to_vec());
        let bytes = CheckedBytes { file, hashes: &hashes, spans: &[], size };
        let checked = Checking { bytes, copy: self.copy, fault: Cell::new(None) };
        let database = container::open_database_of(file.masker.tree(), file.path);
        let (source, database) = (Source { bytes: &checked, size }, database.as_ref().map(OnDisk::source));
        let inspector = Inspector { engine, paths: &file.masker.protected.policy().paths };
        let inspect = |spans: &[Span]| inspector.inspect(file.path, format, source, spans, database);
        let judged = judge(pass, file.path, record, Content::File(Vec::new(), 0), inspect)?;
        checked.fault.take().map_or(Ok(judged), Err)
    }
}

/// Ends the pass over a container, and has it inspected unless the agent itself has written it just so.
///
/// A container has no masked span, and nothing of it is added to the store. The exception is a file that held stored
/// values before the agent made it look like a container. Those stay masked.
pub(super) fn judge(
    mut pass: Pass,
    path: &Path,
    record: Option<&Record>,
    content: Content,
    inspect: impl FnOnce(&[Span]) -> Outcome,
) -> Answer<(Scanned, Outcome)> {
    let is_own = record.and_then(|record| record.exact.as_ref()).is_some_and(|exact| exact.digest == pass.digest());
    let has_values = record.is_some_and(|record| !record.restorable.is_empty());
    let mut scanned = if has_values { pass.finish(path, content)? } else { pass.findings() };
    let outcome = match scanned.spans.first() {
        _ if is_own => Outcome::Clean,
        Some(span) if has_values => Outcome::Withheld(Withheld::new(span.rule.clone(), "it holds a secret")),
        _ => inspect(&scanned.spans),
    };
    scanned.spans.retain(|_| has_values);
    Ok((scanned, outcome))
}

/// Reads a file for an inspection, and keeps the first reason why that has failed.
struct Checking<'a> {
    bytes: CheckedBytes<'a>,
    copy: Option<Vec<u8>>,
    fault: Cell<Option<Fault>>,
}

impl ReaderAt for Checking<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let failed = |fault| {
            self.fault.set(Some(fault));
            io::Error::from(io::ErrorKind::Other)
        };
        self.fault.take().map_or_else(fault::check_caller, Err).map_err(failed)?;
        match &self.copy {
            Some(copy) => copy.read_at(buffer, offset),
            None => {
                self.bytes.real(offset..offset.saturating_add(buffer.len() as u64)).map_err(failed)?.read_at(buffer, 0)
            }
        }
    }
}
