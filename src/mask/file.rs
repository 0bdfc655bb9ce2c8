//! The masked spans of one file on disk, and reading through them.
//!
//! A file is scanned whole when it is opened, and again whenever its size or times, or the known values, have changed.
//! The scan also hashes each block. A read serves a block only if it still has that hash, so no byte is ever served that
//! was neither scanned nor written by the agent.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{self, BLOCK, Forecast, Hashes};
use super::masker::Masker;
use super::open_file::OpenFile;
use super::pass::{Pass, Scanned};
use super::saved::Saved;
use super::spans::overlay;
use crate::backing::{self, Errno, Io, Stamp, Stat};
use crate::detect::{Engine, Scanner, Span};
use crate::fault::{Answer, Fault};
use crate::store::Lock;

/// A file of this size keeps its scanners, so that only what is appended to it needs scanning.
const RESUMABLE: u64 = 1 << 20;

/// The scanners as they were after the file's last whole block.
struct Resume(Vec<Scanner>);

/// Why the bytes outside the masked spans are safe to serve.
#[derive(Default)]
pub(super) enum Checked {
    /// They may not be. The file must be scanned first.
    #[default]
    No,
    /// The policy says that this file is served as it is.
    Exempt,
    /// Blocks with these hashes were scanned.
    Scanned(Hashes),
    /// Blocks with these hashes hold only what the agent was shown or has written itself.
    Written(Hashes),
}

impl Checked {
    pub fn hashes(&self) -> Option<&Hashes> {
        match self {
            Self::Scanned(hashes) | Self::Written(hashes) => Some(hashes),
            Self::No | Self::Exempt => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct FileMask {
    pub(super) checked: Checked,
    /// The size and times of the file when the spans were last true of it.
    pub(super) stamp: Stamp,
    pub(super) spans: Vec<Span>,
    /// The engine that found the spans.
    pub(super) engine: Option<Arc<Engine>>,
    resume: Option<Box<Resume>>,
    /// The last scan took the start of the file to be unchanged. Reads check that, but an edit needs a whole scan.
    resumed: bool,
    /// What the last edit saved, so that the next one need not save it again.
    pub(super) saved: Option<Box<Saved>>,
    /// The spans may differ from those behind the kernel's cached pages.
    stale_pages: bool,
    pub(super) mode_changed: bool,
    /// The spans rest on the store's record of this file.
    pub(super) recorded: bool,
}

impl FileMask {
    /// The mask of a file that the agent has just created.
    pub fn created(file: &OpenFile, stat: &Stat) -> Answer<Self> {
        let engine = file.scanned.then(|| file.masker.known.current_engine()).transpose()?;
        let checked = if file.scanned { Checked::Written(Hashes::default()) } else { Checked::Exempt };
        Ok(Self { checked, stamp: stat.stamp(), engine, ..Self::default() })
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The rule of the first masked span.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.spans.first().map(|span| &span.rule)
    }

    pub fn is_written(&self) -> bool {
        matches!(self.checked, Checked::Written(_))
    }

    /// Whether pages that were read earlier must be dropped. Asking clears it.
    pub fn take_stale_pages(&mut self) -> bool {
        std::mem::take(&mut self.stale_pages)
    }

    /// Whether a write has changed the file's mode. Asking clears it.
    pub fn take_mode_changed(&mut self) -> bool {
        std::mem::take(&mut self.mode_changed)
    }

    /// Makes the next use scan the file. Another process has written to it, which its size and times may not show.
    pub fn doubt(&mut self) {
        self.stamp.mtime = i64::MIN;
        self.stale_pages = true;
        if !matches!(self.checked, Checked::Scanned(_)) {
            self.checked = Checked::No;
        }
    }

    /// The file has a new name, under which a scan might find other spans and choose other placeholders. The agent must
    /// go on reading what it read before, so the content now counts as written by it.
    pub fn renamed(&mut self, same_kind: bool) {
        self.saved = None;
        if let Checked::Scanned(hashes) = &mut self.checked
            && !(same_kind && self.spans.is_empty())
        {
            self.checked = if self.resumed { Checked::No } else { Checked::Written(std::mem::take(hashes)) };
        }
    }

    /// The view itself has changed the file's attributes, but not its content.
    pub fn restamp(&mut self, before: &Stat, after: &Stat) {
        if self.stamp == before.stamp() && before.size == after.size {
            self.stamp = after.stamp();
        }
    }

    /// Whether nothing else has changed the file since it was last scanned or written.
    pub fn describes(&self, stat: &Stat) -> bool {
        self.stamp == stat.stamp()
    }

    /// Whether the file is known, without reading it, to have no masked span.
    pub fn is_clean(&self, masker: &Masker, stat: &Stat) -> bool {
        self.describes(stat) && self.spans.is_empty() && !self.resumed && self.is_by_latest_engine(masker)
    }

    fn is_by_latest_engine(&self, masker: &Masker) -> bool {
        self.checked.hashes().is_some() && self.engine.as_ref().is_some_and(|engine| masker.known.is_latest(engine))
    }

    /// Whether the spans were found by the rules that apply to the file now.
    fn follows_rules(&self, file: &OpenFile) -> bool {
        if file.scanned { self.is_by_latest_engine(file.masker) } else { matches!(self.checked, Checked::Exempt) }
    }

    /// What filling `range` with `data`, or with zeros, will do to the hashes. It is `None` if another process has
    /// changed the part of a block that stays.
    pub(super) fn forecast(&self, file: &OpenFile, range: Range<u64>, data: Option<&[u8]>) -> Io<Option<Forecast>> {
        let Some(hashes) = self.checked.hashes() else { return Ok(Some(Forecast::default())) };
        hashes.forecast(&file.masker.store, file.fd, range, data)
    }

    /// Takes in an edit that has changed the file from `before` to `after`. With no forecast, another process has had a
    /// part in that change.
    pub(super) fn changed(&mut self, before: &Stat, after: &Stat, change: Option<Forecast>) {
        let ours_alone = change.filter(|_| self.describes(before));
        (self.stamp, self.resume) = (after.stamp(), None);
        self.stale_pages |= ours_alone.is_none();
        self.checked = match (std::mem::take(&mut self.checked), ours_alone) {
            (_, None) => Checked::No,
            (Checked::Scanned(hashes) | Checked::Written(hashes), Some(change)) => {
                Checked::Written(hashes.after(change))
            }
            (other, Some(_)) => other,
        };
    }

    /// Makes the spans true of the file as `stat` describes it.
    pub fn refresh(&mut self, file: &OpenFile, stat: &Stat) -> Answer<()> {
        if file.scanned {
            file.masker.known.current_engine()?;
        }
        if self.describes(stat) && self.follows_rules(file) { Ok(()) } else { self.scan(file, None, 0..0).map(drop) }
    }

    /// Scans the file whatever is known of it, and returns the view's bytes of its first `size`.
    pub fn read_anew(&mut self, file: &OpenFile, size: u64) -> Answer<Vec<u8>> {
        let mut bytes = self.scan(file, None, 0..size)?;
        overlay(&self.spans, 0, &mut bytes);
        Ok(bytes)
    }

    /// As [`Self::refresh`], before an edit, and returns the file's attributes. A file that another process keeps
    /// appending to never holds still, so they may be newer than the spans; [`Self::changed`] then notices.
    pub(super) fn refresh_exactly(&mut self, file: &OpenFile, held: Option<&Lock>) -> Answer<Stat> {
        let stat = file.stat()?;
        if self.describes(&stat) && self.follows_rules(file) && !self.resumed {
            return Ok(stat);
        }
        self.resume = None;
        self.scan(file, held, 0..0)?;
        Ok(file.stat()?)
    }

    /// Scans the file, and returns the real bytes of `wanted` as they were scanned. `held` is the file's edit lock, if
    /// the caller has it.
    fn scan(&mut self, file: &OpenFile, held: Option<&Lock>, wanted: Range<u64>) -> Answer<Vec<u8>> {
        let (masker, stat) = (file.masker, file.stat()?);
        if stat.nlink == 0 && self.recorded {
            // The record now speaks of another file, so a new scan could show a value or confirm a right guess.
            let same = (stat.size, stat.stamp().mtime) == (self.stamp.size, self.stamp.mtime);
            if !same || !self.follows_rules(file) || !wanted.is_empty() {
                return Err(Fault::new(Errno::STALE, "it held stored values, and has changed since it lost its name"));
            }
            self.stamp = stat.stamp();
            return Ok(Vec::new());
        }
        if !file.scanned {
            *self = Self { checked: Checked::Exempt, stamp: stat.stamp(), stale_pages: true, ..Self::default() };
            return Ok(backing::read_range(file.fd, wanted)?);
        }
        let engine = masker.known.current_engine()?;
        let unchanged = if wanted.is_empty() { self.unchanged_blocks(file, &stat)? } else { Vec::new() };
        let from = (unchanged.len() * BLOCK) as u64;
        file.allow_reading(stat.size - from)?;
        if held.is_none() && self.is_written() && self.describes(&stat) {
            // Only the known values have changed. The scan must not take the agent's own secrets for the user's.
            self.record_own_secrets(file)?;
        }
        let has_values = file.has_stored_values(&stat);
        let _lock = (has_values && held.is_none()).then(|| file.lock(&stat)).transpose()?;
        let record = masker.store.current()?.record(file.path, stat.id.into());
        let checkpoint = (stat.size >= RESUMABLE && record.is_none()).then_some(stat.size - stat.size % BLOCK as u64);
        let scanners = match self.resume.take().filter(|_| from > 0) {
            Some(resume) => resume.0,
            None => masker.protected.names_to_scan(file.path, &stat).iter().map(|name| engine.scanner(name)).collect(),
        };
        let mut pass = Pass::new(&masker.store, scanners, unchanged).with_record(record)?;
        self.checked = Checked::No;

        let (mut captured, mut resume) = (Vec::new(), None);
        let mut feed = |pass: &mut Pass, range: Range<u64>| {
            file.each_chunk(range, |offset, chunk| {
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
        let Scanned { spans, blocks, .. } = pass.finish();
        if held.is_none() && !has_values && file.stat()?.stamp() != stat.stamp() {
            drop(masker.store.current()?);
            if file.has_stored_values(&stat) {
                // Another mount began to edit the file during the scan, and may have taken a value's context away.
                return self.scan(file, held, wanted);
            }
        }
        let (checked, engine, resumed) = (Checked::Scanned(blocks.into()), Some(engine), from > 0);
        *self = Self { checked, stamp: stat.stamp(), spans, engine, resume, resumed, ..Self::default() };
        (self.stamp.size, self.stale_pages, self.recorded) = (size, true, has_values);
        Ok(captured)
    }

    /// The hashes of the blocks that need no new scan, if the file looks as if it has only been appended to.
    fn unchanged_blocks(&self, file: &OpenFile, stat: &Stat) -> Io<Vec<u64>> {
        let (Checked::Scanned(hashes), Some(_)) = (&self.checked, &self.resume) else { return Ok(Vec::new()) };
        let (scanned, whole) = (self.stamp.size, self.stamp.size / BLOCK as u64);
        let appended = self.follows_rules(file)
            && stat.size >= scanned
            && file.record(stat).is_none()
            && self.verified(file, hashes, (whole - 1) * BLOCK as u64..scanned, &mut Vec::new())?.is_some();
        Ok((0..if appended { whole } else { 0 }).map(|block| hashes.get(block)).collect())
    }

    /// Reads the blocks that hold `range`, and returns its place in `buffer` if they have these hashes.
    fn verified(
        &self,
        file: &OpenFile,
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
        let same = backing::read_at(file.fd, bytes, first)? == length
            && hashes.agree(first / BLOCK as u64, bytes.chunks(BLOCK).map(|it| blocks::hash(&file.masker.store, it)));
        Ok(same.then(|| (range.start - first) as usize..(end - first) as usize))
    }

    /// Puts the view's bytes of `range` in `buffer`, and returns where in it they are.
    pub fn read(&mut self, file: &OpenFile, range: Range<u64>, buffer: &mut Vec<u8>) -> Answer<Range<usize>> {
        if !self.follows_rules(file) || (range.end > self.stamp.size && self.checked.hashes().is_some()) {
            self.refresh(file, &file.stat()?)?;
        }
        let found = match &self.checked {
            Checked::Scanned(hashes) | Checked::Written(hashes) => {
                self.verified(file, hashes, range.clone(), buffer)?
            }
            Checked::Exempt => {
                Some(0..backing::read_at(file.fd, room(buffer, (range.end - range.start) as usize), range.start)?)
            }
            Checked::No => None,
        };
        let place = match found {
            Some(place) => place,
            None => {
                *buffer = self.scan(file, None, range.clone())?;
                0..buffer.len()
            }
        };
        overlay(&self.spans, range.start, &mut buffer[place.clone()]);
        Ok(place)
    }
}

/// The first `length` bytes of a buffer that is reused, and so never shrinks.
fn room(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
