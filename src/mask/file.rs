//! One file's masked spans, kept true to its real bytes, and reading through them.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::blocks::{self, BLOCK, Forecast, Hashes};
use super::pass::{self, Pass, Scanned};
use super::pin::Pinned;
use super::{Masker, overlay};
use crate::backing::{self, Errno, Io, Stamp, Stat};
use crate::detect::{Engine, Scanner, Span};
use crate::store::Exact;

/// Not a failure: the call would take long, so it has done nothing and is to be made again with patience.
pub(crate) const SLOW: Errno = Errno::INPROGRESS;

/// The most that is scanned for a caller who cannot wait.
const QUICK: u64 = 2 << 20;

/// A file of this size keeps its scanners, so that only what is appended to it is scanned.
const RESUMABLE: u64 = 1 << 20;

/// In a larger file without stored values, the agent's own fake secrets read back only until the next mount.
const SETTLED: u64 = 4 << 20;

pub(super) const CHUNK: usize = 16 * BLOCK;

thread_local! {
    static CHUNK_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

/// An open file and the name by which it was reached.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub masker: &'a Masker,
    pub path: &'a Path,
    pub file: &'a File,
    /// False where content is served as it is.
    pub scanned: bool,
    pub patient: bool,
}

/// The scanners as they were after the last whole block.
struct Resume(Vec<Scanner>);

#[derive(Default)]
pub(super) enum Basis {
    #[default]
    Unknown,
    Unscanned,
    /// The hash of each block that was scanned.
    Blocks(Hashes),
    /// Outside its spans, blocks with these hashes hold only what the agent was shown or has written.
    Written(Hashes),
}

impl Basis {
    fn hashes(&self) -> Option<&Hashes> {
        match self {
            Self::Blocks(hashes) | Self::Written(hashes) => Some(hashes),
            Self::Unknown | Self::Unscanned => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Masking {
    pub(super) basis: Basis,
    pub(super) stamp: Stamp,
    pub(super) spans: Vec<Span>,
    /// The engine that the spans are from.
    pub(super) engine: Option<Arc<Engine>>,
    resume: Option<Box<Resume>>,
    /// The start of the file was taken to be unchanged. Reads check that; a change to the file needs a new scan.
    resumed: bool,
    pub(super) pinned: Option<Box<Pinned>>,
    /// The spans may differ from those behind the kernel's cached pages.
    stale_pages: bool,
    pub(super) mode_changed: bool,
    /// The spans rest on the store's record of this file.
    pub(super) recorded: bool,
}

impl Masking {
    /// The state of a file that the agent has just created.
    pub fn created(subject: &Subject, stat: &Stat) -> Io<Self> {
        let engine = subject.scanned.then(|| subject.masker.known.current_engine()).transpose()?;
        Ok(Self {
            basis: if subject.scanned { Basis::Written(Hashes::default()) } else { Basis::Unscanned },
            stamp: stat.stamp(),
            engine,
            ..Self::default()
        })
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The rule of the first masked span.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.spans.first().map(|span| &span.rule)
    }

    pub fn is_written(&self) -> bool {
        matches!(self.basis, Basis::Written(_))
    }

    /// Whether pages that were read earlier must be dropped. Asking clears it.
    pub fn take_stale_pages(&mut self) -> bool {
        std::mem::take(&mut self.stale_pages)
    }

    /// Whether a write has changed the file's mode. Asking clears it.
    pub fn take_mode_changed(&mut self) -> bool {
        std::mem::take(&mut self.mode_changed)
    }

    /// Another process has written to the file, which its stamp may not show.
    pub fn doubt(&mut self) {
        self.stamp.mtime = i64::MIN;
        self.stale_pages = true;
        if !matches!(self.basis, Basis::Blocks(_)) {
            self.basis = Basis::Unknown;
        }
    }

    /// The file has a new name, under which a scan may find other spans and choose other placeholders. It goes on
    /// reading as it did.
    pub fn renamed(&mut self, same_kind: bool) {
        self.pinned = None;
        if let Basis::Blocks(hashes) = &mut self.basis
            && !(same_kind && self.spans.is_empty())
        {
            self.basis = if self.resumed { Basis::Unknown } else { Basis::Written(std::mem::take(hashes)) };
        }
    }

    /// The view itself has changed the file's attributes, but not its content.
    pub fn restamp(&mut self, before: &Stat, after: &Stat) {
        if self.stamp == before.stamp() && before.size == after.size {
            self.stamp = after.stamp();
        }
    }

    fn is_true(&self, subject: &Subject, stat: &Stat) -> bool {
        self.describes(stat) && self.suits(subject)
    }

    /// Whether nothing else has changed the file since it was last scanned or written.
    pub fn describes(&self, stat: &Stat) -> bool {
        self.stamp == stat.stamp()
    }

    /// Whether the file is known, without reading it, to have no masked span.
    pub fn is_clean(&self, masker: &Masker, stat: &Stat) -> bool {
        self.describes(stat) && self.spans.is_empty() && !self.resumed && self.is_by_current_rules(masker)
    }

    fn is_by_current_rules(&self, masker: &Masker) -> bool {
        self.basis.hashes().is_some() && self.engine.as_ref().is_some_and(|engine| masker.known.is_latest(engine))
    }

    /// Whether the spans were made by today's rules.
    fn suits(&self, subject: &Subject) -> bool {
        if subject.scanned { self.is_by_current_rules(subject.masker) } else { matches!(self.basis, Basis::Unscanned) }
    }

    /// What filling `range` with `data`, or with zeros, will do. `None` if another process has changed what stays.
    pub(super) fn forecast(&self, subject: &Subject, range: Range<u64>, data: Option<&[u8]>) -> Io<Option<Forecast>> {
        self.basis.hashes().map_or(Ok(Some(Forecast::default())), |hashes| hashes.forecast(subject, range, data))
    }

    /// Takes in a change that the view has made to the content, which should have left the file `size` long.
    pub(super) fn changed(&mut self, subject: &Subject, before: &Stat, size: u64, change: Option<Forecast>) -> Io<()> {
        let after = Stat::of(subject.file)?;
        let ours_alone = change.filter(|_| self.stamp == before.stamp() && after.size == size);
        (self.stamp, self.resume) = (after.stamp(), None);
        self.stale_pages |= ours_alone.is_none();
        self.basis = match (std::mem::take(&mut self.basis), ours_alone) {
            (_, None) => Basis::Unknown,
            (Basis::Blocks(hashes) | Basis::Written(hashes), Some(change)) => Basis::Written(hashes.after(change)),
            (other, Some(_)) => other,
        };
        Ok(())
    }

    /// Makes the spans true of the file as `stat` describes it.
    pub fn refresh(&mut self, subject: &Subject, stat: &Stat) -> Io<()> {
        if subject.scanned {
            subject.masker.known.current_engine()?;
        }
        if self.is_true(subject, stat) { Ok(()) } else { self.scan(subject, false, 0..0).map(drop) }
    }

    /// Scans the file whatever is known of it, and returns the view's bytes of its first `size`.
    pub fn read_anew(&mut self, subject: &Subject, size: u64) -> Io<Vec<u8>> {
        let mut bytes = self.scan(subject, false, 0..size)?;
        overlay(&self.spans, 0, &mut bytes);
        Ok(bytes)
    }

    /// As [`Self::refresh`], for a change that is about to be made. A file that another process keeps
    /// appending to never holds still, so the result may be newer than the spans; the change then notices.
    pub(super) fn refresh_exactly(&mut self, subject: &Subject, locked: bool) -> Io<Stat> {
        let stat = Stat::of(subject.file)?;
        if self.is_true(subject, &stat) && !self.resumed {
            return Ok(stat);
        }
        self.resume = None;
        self.scan(subject, locked, 0..0)?;
        Stat::of(subject.file)
    }

    /// Scans the file, and returns the real bytes of `wanted` as they were scanned.
    fn scan(&mut self, subject: &Subject, locked: bool, wanted: Range<u64>) -> Io<Vec<u8>> {
        let stat = Stat::of(subject.file)?;
        if stat.nlink == 0 && self.recorded {
            // The record now speaks of another file, so a new scan could show a value or tell a right guess.
            let same = (stat.size, stat.stamp().mtime) == (self.stamp.size, self.stamp.mtime);
            if !same || !self.suits(subject) || !wanted.is_empty() {
                return Err(Errno::STALE);
            }
            self.stamp = stat.stamp();
            return Ok(Vec::new());
        }
        if !subject.scanned {
            *self = Self { basis: Basis::Unscanned, stamp: stat.stamp(), stale_pages: true, ..Self::default() };
            return backing::read_range(subject.file, wanted);
        }
        let masker = subject.masker;
        let engine = masker.known.current_engine()?;
        let whole_blocks = self.resumable_blocks(subject, &stat, &wanted)?;
        let from = (whole_blocks.unwrap_or(0) * BLOCK) as u64;
        if !subject.patient && stat.size - from > QUICK {
            return Err(SLOW);
        }
        if !locked && self.is_written() && self.stamp == stat.stamp() {
            // Only the known values have changed: first note what is the agent's own.
            self.settle(subject)?;
        }
        let mut pass = match (whole_blocks, &self.basis, self.resume.take()) {
            (Some(count), Basis::Blocks(blocks), Some(scanners)) => {
                Pass::plain(masker, scanners.0, (0..count as u64).map(|block| blocks.get(block)).collect())
            }
            _ => Pass::new(masker, &engine, subject.path, Some(&stat), locked)?,
        };
        self.basis = Basis::Unknown;

        let (mut captured, mut resume) = (Vec::new(), None);
        let checkpoint = (stat.size >= RESUMABLE && !masker.is_recorded(subject.path, stat.id))
            .then_some(stat.size - stat.size % BLOCK as u64);
        let mut feed = |pass: &mut Pass, range: Range<u64>| {
            each_chunk(subject.file, range, |offset, chunk| {
                pass.feed(chunk);
                let clip = |at: u64| (at.saturating_sub(offset) as usize).min(chunk.len());
                captured.extend_from_slice(&chunk[clip(wanted.start)..clip(wanted.end)]);
            })
        };
        let mut size = feed(&mut pass, from..checkpoint.unwrap_or(stat.size))?;
        if checkpoint == Some(size) {
            resume = Some(Box::new(Resume(pass.checkpoint())));
            size = feed(&mut pass, size..stat.size)?;
        }
        let had_values = pass.has_values();
        let Scanned { spans, blocks, .. } = pass.finish();
        if !locked
            && !had_values
            && Stat::of(subject.file)?.stamp() != stat.stamp()
            && masker.gained_values(subject.path, stat.id)?
        {
            // Another mount began to edit the file during the pass, and may have taken a value's context away.
            return self.scan(subject, locked, wanted);
        }
        let mut stamp = stat.stamp();
        stamp.size = size;
        let (basis, resumed) = (Basis::Blocks(blocks.into()), from > 0);
        *self = Self {
            basis,
            stamp,
            spans,
            engine: Some(engine),
            resume,
            resumed,
            stale_pages: true,
            recorded: had_values,
            ..Self::default()
        };
        Ok(captured)
    }

    /// How many blocks need no new scan, if the file looks as if it has only been appended to.
    fn resumable_blocks(&self, subject: &Subject, stat: &Stat, wanted: &Range<u64>) -> Io<Option<usize>> {
        let (Basis::Blocks(blocks), Some(_)) = (&self.basis, &self.resume) else { return Ok(None) };
        let scanned = self.stamp.size;
        let whole = (scanned / BLOCK as u64) as usize;
        if !self.suits(subject)
            || stat.size < scanned
            || !wanted.is_empty()
            || subject.masker.is_recorded(subject.path, stat.id)
        {
            return Ok(None);
        }
        let tail = ((whole - 1) * BLOCK) as u64..scanned;
        Ok(self.verified(subject, blocks, tail, &mut Vec::new())?.map(|_| whole))
    }

    /// Reads the blocks that hold `range`, and returns its place in `buffer` if they have these hashes.
    fn verified(
        &self,
        subject: &Subject,
        hashes: &Hashes,
        range: Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> Io<Option<Range<usize>>> {
        let end = range.end.min(self.stamp.size);
        if range.start >= end {
            return Ok(Some(0..0));
        }
        let first = range.start - range.start % BLOCK as u64;
        let length = (end.next_multiple_of(BLOCK as u64).min(self.stamp.size) - first) as usize;
        let bytes = room(buffer, length);
        let same = backing::read_at(subject.file, bytes, first)? == length
            && hashes.agree(first / BLOCK as u64, bytes.chunks(BLOCK).map(|block| blocks::hash(subject.masker, block)));
        Ok(same.then(|| (range.start - first) as usize..(end - first) as usize))
    }

    /// The view's bytes of `range`. Only bytes that were scanned, or that the agent wrote, are ever served.
    pub fn read<'b>(&mut self, subject: &Subject, range: Range<u64>, buffer: &'b mut Vec<u8>) -> Io<&'b [u8]> {
        if !self.suits(subject) || (range.end > self.stamp.size && self.basis.hashes().is_some()) {
            self.refresh(subject, &Stat::of(subject.file)?)?;
        }
        let found = match &self.basis {
            Basis::Blocks(hashes) | Basis::Written(hashes) => self.verified(subject, hashes, range.clone(), buffer)?,
            Basis::Unscanned => {
                Some(0..backing::read_at(subject.file, room(buffer, (range.end - range.start) as usize), range.start)?)
            }
            Basis::Unknown => None,
        };
        let place = match found {
            Some(place) => place,
            None => {
                *buffer = self.scan(subject, false, range.clone())?;
                0..buffer.len()
            }
        };
        let bytes = &mut buffer[place];
        overlay(&self.spans, range.start, bytes);
        Ok(bytes)
    }

    /// Records which findings in a file that the agent has written are its own, so that they stay readable.
    pub fn settle(&mut self, subject: &Subject) -> Io<()> {
        let (masker, stat) = (subject.masker, Stat::of(subject.file)?);
        let has_values = !self.spans.is_empty() || masker.has_values(subject.path, stat.id);
        let Some(engine) = self.engine.clone().filter(|_| self.is_written() && self.stamp == stat.stamp()) else {
            return Ok(());
        };
        if masker.role == crate::role::Role::Task || stat.nlink == 0 || (stat.size > SETTLED && !has_values) {
            return Ok(());
        }
        let mut pass = Pass::plain(masker, vec![engine.scanner(subject.path)], Vec::new());
        each_chunk(subject.file, 0..stat.size, |_, chunk| pass.feed(chunk))?;
        let Scanned { spans: mut own, blocks, digest } = pass.finish();
        if !self.basis.hashes().is_some_and(|hashes| hashes.agree(0, blocks.iter().copied())) {
            // Some of it is another process's, so none of it is taken for the agent's.
            self.doubt();
            return Ok(());
        }
        own.retain(|found| {
            !self.spans[super::overlapping(&self.spans, found.start..found.end())]
                .iter()
                .any(|span| (span.start, span.end()) == (found.start, found.end()))
        });

        if has_values || !own.is_empty() {
            let _lock = masker.store.edit_lock()?;
            if Stat::of(subject.file)?.stamp() != self.stamp {
                return Ok(());
            }
            let masked = if has_values {
                self.pin(subject, &stat)?.placed.iter().map(|(start, value)| (*start, value.id)).collect()
            } else {
                Vec::new()
            };
            let exact = Exact { digest, masked, own: own.iter().map(|span| (span.start, span.end())).collect() };
            masker.store.update(|contents, batch| {
                let mut record = contents.files.get(&subject.path.into()).cloned().unwrap_or_default();
                record.own = own
                    .iter()
                    .filter(|span| pass::may_be_own(span))
                    .map(|span| xxhash_rust::xxh3::xxh3_64(&span.placeholder))
                    .collect();
                record.exact = Some(exact);
                batch.file(contents, subject.path.into(), record);
            })?;
        } else if Stat::of(subject.file)?.stamp() != self.stamp {
            return Ok(());
        }
        self.basis = Basis::Blocks(blocks.into());
        Ok(())
    }
}

/// Calls `each` with the offset and bytes of each piece of `range`, and returns where the file or the range ended.
pub(super) fn each_chunk(file: &File, range: Range<u64>, mut each: impl FnMut(u64, &[u8])) -> Io<u64> {
    CHUNK_BUFFER.with_borrow_mut(|buffer| {
        let mut offset = range.start;
        while offset < range.end {
            let wanted = (range.end - offset).min(CHUNK as u64) as usize;
            let count = backing::read_at(file, &mut buffer[..wanted], offset)?;
            each(offset, &buffer[..count]);
            offset += count as u64;
            if count < wanted {
                break;
            }
        }
        Ok(offset)
    })
}

/// The first `length` bytes of a buffer that is reused, and so never shrinks.
fn room(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
