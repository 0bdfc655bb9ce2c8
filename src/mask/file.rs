//! The masked spans of one file on disk, and reading through them.
//!
//! A file is scanned whole when it is opened, and again whenever its size or times, or the known values, have changed.
//! The scan also hashes each block. A read serves a block only if it still has that hash, so no byte is ever served that
//! was neither scanned nor written by the agent.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::blocks::{self, BLOCK, Forecast, Hashes};
use super::checked::{CheckedBytes, room};
use super::masker::Masker;
use super::open_file::{OpenFile, QUICK};
use super::overwrite::{self, Change, Writes};
use super::pass::{Content, Pass, Scanned, Searches};
use super::saved::Saved;
use super::spans::{overlapping, overlay};
use super::unfinished::{Doubt, Growth, Tail};
use super::withheld::{self, Sniffer};
use crate::backing::{self, Errno, Io, Stamp, Stat};
use crate::container::{Outcome, Withheld};
use crate::detect::{Engine, Span};
use crate::fault::{Answer, Fault};
use crate::secret::Secret;
use crate::store::{Lock, Record};

/// A file of this size keeps its scanners, so that only what is appended to it needs scanning.
const RESUMABLE: u64 = 1 << 20;

/// What is appended to a file can change the spans this far before it, since the detector searches in overlapping windows.
const UNSETTLED: u64 = 256 << 10;

/// The scanners as they were at an offset, which is the end of a block.
struct Resume(u64, Searches);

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
    /// They are not, and the file cannot be masked. None of it is served.
    Withheld(Box<Withheld>),
}

impl Checked {
    pub fn hashes(&self) -> Option<&Hashes> {
        match self {
            Self::Scanned(hashes) | Self::Written(hashes) => Some(hashes),
            Self::No | Self::Exempt | Self::Withheld(_) => None,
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
    /// The last scan took the start of the file to be unchanged. Reads check that, but an edit there needs a whole scan.
    resumed: bool,
    /// What the last edit saved, so that the next one need not save it again.
    pub(super) saved: Option<Box<Saved>>,
    /// The spans may differ from those behind the kernel's cached pages.
    stale_pages: bool,
    pub(super) mode_changed: bool,
    /// The record that the spans rest on, as of the last scan. It is needed once the file has lost its name.
    record: Option<Arc<Record>>,
    /// The last scan found the file to be a container.
    pub(super) is_container: bool,
    unopened: Option<&'static str>,
    /// The last span covers an end that another process may still be writing.
    unfinished: Option<(Doubt, Growth)>,
    writes: Writes,
}

impl FileMask {
    /// The mask of a file that holds only what the agent knows, such as one that it has just created.
    pub fn created(file: &OpenFile, stat: &Stat) -> Answer<Self> {
        if !file.scanned {
            return Ok(Self { checked: Checked::Exempt, stamp: stat.stamp(), ..Self::default() });
        }
        let mut hashes = Vec::new();
        let hash = |block: &[u8]| blocks::hash(&file.masker.store, block);
        file.each_chunk(0..stat.size, |_, chunk| hashes.extend(chunk.chunks(BLOCK).map(hash)))?;
        let (checked, engine) = (Checked::Written(hashes.into()), Some(file.masker.known.current_engine()?));
        Ok(Self { checked, stamp: stat.stamp(), engine, ..Self::default() })
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The rule of the first masked span, or the rule by which the file is withheld.
    pub fn rule(&self) -> Option<&Arc<str>> {
        self.spans.first().map(|span| &span.rule).or(self.withheld().map(|withheld| &withheld.rule))
    }

    pub fn withheld(&self) -> Option<&Withheld> {
        if let Checked::Withheld(withheld) = &self.checked { Some(withheld) } else { None }
    }

    fn check_served(&self) -> Answer<()> {
        self.withheld().map_or(Ok(()), |withheld| Err(withheld::refusal(withheld)))
    }

    /// The format of something in the file that has not been looked into.
    pub fn unopened(&self) -> Option<&'static str> {
        self.unopened
    }

    pub fn is_container(&self) -> bool {
        self.is_container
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

    /// Makes the next use check the file. Another process may have written to it, which its size and times may not show.
    pub fn doubt_stamp(&mut self) {
        self.stamp.mtime = i64::MIN;
        self.stale_pages = true;
    }

    /// Makes the next use scan the file, in which nothing counts as just written by the agent any more.
    pub(super) fn doubt(&mut self) {
        self.doubt_stamp();
        if let Checked::Written(hashes) = &mut self.checked {
            self.checked = Checked::Scanned(std::mem::take(hashes));
        }
    }

    /// Frees the memory that is kept for the case that the file grows. It would then be scanned whole.
    pub fn drop_scanners(&mut self) {
        self.resume = None;
    }

    /// Drops what the last edit saved, and keeps what it knew of the file's values.
    fn drop_saved(&mut self) {
        self.record = self.saved.take().map(|saved| saved.own_record().into()).or(self.record.take());
    }

    /// The file has a new name, under which a scan might find other spans and choose other placeholders. The agent must
    /// go on reading what it read before, so the content now counts as written by it.
    pub fn renamed(&mut self, same_kind: bool) {
        self.drop_saved();
        self.resume = None;
        if let Checked::Scanned(hashes) = &mut self.checked
            && !(same_kind && self.spans.is_empty() && !self.is_container)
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
        let is_whole = !self.resumed && !self.writes.is_mixed;
        self.describes(stat) && self.rule().is_none() && is_whole && self.is_by_latest_engine(masker)
    }

    fn is_by_latest_engine(&self, masker: &Masker) -> bool {
        !matches!(self.checked, Checked::No | Checked::Exempt)
            && self.engine.as_ref().is_some_and(|engine| masker.known.is_latest(engine))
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

    /// Takes in an edit from `offset` on that has changed the file from `before` to `after`. With no forecast, another
    /// process has had a part in that change.
    pub(super) fn changed(&mut self, offset: u64, before: &Stat, after: &Stat, change: Option<Forecast>) {
        self.resume.take_if(|resume| offset < resume.0);
        let Some(change) = change.filter(|_| self.describes(before)) else {
            self.doubt();
            // The spans may be out of step with the file from `offset` on, so nothing there is served without a scan.
            self.stamp.size = self.stamp.size.min(offset - offset % BLOCK as u64);
            return;
        };
        self.stamp = after.stamp();
        self.writes.is_mixed &= after.size > 0;
        if let Checked::Scanned(hashes) | Checked::Written(hashes) = &mut self.checked {
            self.checked = Checked::Written(std::mem::take(hashes).after(change));
        }
    }

    /// Makes the spans true of the file as `stat` describes it.
    pub fn refresh(&mut self, file: &OpenFile, stat: &Stat) -> Answer<()> {
        if file.scanned {
            file.masker.known.current_engine()?;
        }
        self.confirm_written(file, stat)?;
        if !self.is_written()
            && self.unfinished.is_some_and(|(was, growth)| file.doubt_of_end(stat, growth) != Some(was))
        {
            self.doubt();
        }
        if self.describes(stat) && self.follows_rules(file) { Ok(()) } else { self.scan(file, None, 0..0).map(drop) }
    }

    /// Scans the file whatever is known of it, and returns the view's bytes of its first `size`, if they may be served.
    pub fn read_anew(&mut self, file: &OpenFile, size: u64) -> Answer<Option<Vec<u8>>> {
        let mut bytes = self.scan(file, None, 0..size)?;
        overlay(&self.spans, 0, &mut bytes);
        Ok((self.withheld().is_none() && !self.writes.is_mixed).then_some(bytes))
    }

    /// Makes the spans true before an edit from `offset` on, and returns the file's attributes. A file that another process
    /// keeps appending to never holds still, so they may be newer than the spans.
    pub(super) fn refresh_for_edit(&mut self, file: &OpenFile, offset: u64, held: Option<&Lock>) -> Answer<Stat> {
        let stat = file.stat()?;
        self.confirm_written(file, &stat)?;
        let is_fresh = self.describes(&stat) && self.follows_rules(file);
        let needs_start = self.resume.as_ref().is_none_or(|resume| offset < resume.0);
        if is_fresh && !(self.resumed && needs_start) {
            return self.check_served().map(|()| stat);
        }
        self.resume.take_if(|_| needs_start);
        self.scan(file, held, 0..0)?;
        self.check_served()?;
        Ok(file.stat()?)
    }

    /// Makes the next scan a whole one, because the file is not as the last scan took it to be.
    pub(super) fn distrust(&mut self) {
        self.doubt();
        self.resume = None;
    }

    pub(super) fn checked_bytes<'a>(&'a self, file: &'a OpenFile<'a>) -> Option<CheckedBytes<'a>> {
        Some(CheckedBytes { file, hashes: self.checked.hashes()?, spans: &self.spans, size: self.stamp.size })
    }

    /// Scans the file, and returns the real bytes of `wanted` as they were scanned. `held` is the file's edit lock, if
    /// the caller has it.
    fn scan(&mut self, file: &OpenFile, held: Option<&Lock>, wanted: Range<u64>) -> Answer<Vec<u8>> {
        let (masker, stat) = (file.masker, file.stat()?);
        if !file.scanned && stat.nlink == 0 && self.rule().is_some() {
            return Err(Fault::new(Errno::STALE, "it has lost the name under which its values were masked"));
        }
        if !file.scanned {
            *self = Self { checked: Checked::Exempt, stamp: stat.stamp(), stale_pages: true, ..Self::default() };
            return Ok(backing::read_range(file.fd, wanted)?);
        }
        let engine = masker.known.current_engine()?;
        if stat.size > QUICK
            && let Some(withheld) = file.ends(stat.size)?.too_large(file.path, stat.size)
            && !(self.is_written() && self.describes(&stat))
            && file.record(&stat).is_none_or(|record| record.exact.is_none())
        {
            return Ok(self.withhold(withheld, stat.stamp(), engine));
        }
        let from = self.resume_offset(file, &stat, &wanted);
        file.allow_reading(stat.size - from)?;
        if held.is_none() && self.is_written() && self.describes(&stat) {
            // Only the known values have changed. The scan must not take the agent's own secrets for the user's.
            self.record_own_secrets(file)?;
        }
        let has_values = file.has_stored_values(&stat);
        let _lock = (has_values && held.is_none()).then(|| file.lock(&stat)).transpose()?;
        let (settled, record) = (from.saturating_sub(UNSETTLED), self.record_for_scan(file, &stat)?);
        let (scanners, blocks) = match (self.resume.take().filter(|_| from > 0), self.checked.hashes()) {
            (Some(resume), Some(hashes)) => (resume.1, (0..from / BLOCK as u64).map(|it| hashes.get(it)).collect()),
            _ => {
                let mut searches = masker.searches(&engine, &masker.protected.names_to_scan(file.path, &stat));
                searches.passwords.take_if(|_| self.may_hold_guess(file, &stat));
                (searches, Vec::new())
            }
        };
        // Stored values are searched from a block before the spans that are found anew, since one may start there.
        let start = if record.is_some() { settled.saturating_sub(BLOCK as u64) } else { from };
        let history = if record.is_some() { masker.history_of(file.path) } else { Vec::new() };
        let mut pass = Pass::new(&masker.store, scanners, blocks).with_record(record.clone(), history, start)?;
        let has_grown = (1..stat.size).contains(&self.stamp.size)
            && self.checked_bytes(file).is_some_and(|bytes| bytes.is_end_unchanged());
        let (before, was_at_rest) = (std::mem::take(&mut self.checked), overwrite::is_at_rest(file.fd, &stat));

        let (mut captured, mut sniffer, mut tail) = (Vec::new(), Sniffer::default(), Tail::default());
        let mut feed = |pass: &mut Pass, range: Range<u64>| {
            file.each_chunk(range, |offset, chunk| {
                pass.feed(offset, chunk);
                tail.feed(chunk);
                sniffer.feed(file.path, stat.size, offset, chunk);
                let clip = |at: u64| (at.saturating_sub(offset) as usize).min(chunk.len());
                captured.extend_from_slice(&chunk[clip(wanted.start)..clip(wanted.end)]);
            })
        };
        feed(&mut pass, start..from)?;
        let checkpoint = (stat.size >= RESUMABLE).then_some(stat.size - stat.size % BLOCK as u64);
        let (mut size, mut resume) = (feed(&mut pass, from..checkpoint.unwrap_or(stat.size))?, None);
        if checkpoint == Some(size) {
            resume = Some(Box::new(Resume(size, pass.checkpoint())));
            size = feed(&mut pass, size..stat.size)?;
        }
        let now = file.stat()?;
        let is_disturbed = now.stamp() != stat.stamp();
        if held.is_none() && !has_values && is_disturbed {
            drop(masker.store.current()?);
            if file.has_stored_values(&stat) {
                // Another mount began to edit the file during the scan, and may have taken a value's context away.
                return self.scan(file, held, wanted);
            }
        }
        let earlier = self.spans[overlapping(&self.spans, 0..settled)].to_vec();
        let (format, mut unopened) = (sniffer.format(file.path), None);
        let Scanned { mut spans, blocks, .. } = match format {
            None => pass.finish(file.path, Content::File(earlier, settled))?,
            Some(_) if from > 0 => {
                // What was appended has made it a container, which is judged whole.
                drop(_lock);
                return self.scan(file, held, wanted);
            }
            Some(format) => match sniffer.inspect(file, (&engine, record.as_deref()), (format, size), pass)? {
                (_, Outcome::Withheld(withheld)) => return Ok(self.withhold(withheld, stat.stamp(), engine)),
                (scanned, outcome) => {
                    (resume, unopened) = (None, if let Outcome::Unopened(name) = outcome { Some(name) } else { None });
                    scanned
                }
            },
        };
        let mut unfinished = None;
        if format.is_none() && tail.is_open() && size > 0 {
            let growth = if has_grown || is_disturbed { Growth::Seen } else { Growth::NotSeen };
            let doubt = file.doubt_of_end(&now, growth).filter(|&doubt| tail.mask(file, size, doubt, &mut spans));
            unfinished = doubt.map(|doubt| (doubt, growth));
        }
        let keeps =
            |count: u64| before.hashes().is_some_and(|it| it.agree(0, blocks.iter().copied().take(count as usize)));
        let change = match self.stamp.size {
            old if old == size && keeps(old) => Change::None,
            old if has_grown && keeps(old / BLOCK as u64) => Change::Appended,
            _ => Change::Other,
        };
        let has_values = || !spans.is_empty() || !self.spans.is_empty() || masker.restores_at(file.path);
        let writes = self.writes.after_scan(file.fd, was_at_rest && !is_disturbed, change, has_values);
        let mut saved = self.saved.take().filter(|_| from > 0);
        saved
            .iter_mut()
            .for_each(|it| it.rescanned_from = Some(it.rescanned_from.map_or(settled, |it| it.min(settled))));
        let (checked, engine, resumed) = (Checked::Scanned(blocks.into()), Some(engine), from > 0);
        *self = Self { checked, stamp: stat.stamp(), spans, engine, resume, resumed, saved, record, ..Self::default() };
        (self.stamp.size, self.stale_pages, self.writes) = (size, true, writes);
        (self.is_container, self.unopened, self.unfinished) = (format.is_some(), unopened, unfinished);
        if !self.spans.is_empty() && size < RESUMABLE {
            // The user may rewrite the file between the agent's read and its save, which must still get these values.
            let again = || self.checked_bytes(file)?.real(0..size).ok();
            if let Some(real) = (captured.len() as u64 == size).then(|| captured.clone()).or_else(again) {
                masker.add_to_history(file.path, masker.values_of(file.path, Secret::new(real).expose(), &self.spans));
            }
        }
        Ok(captured)
    }

    /// Ends a scan that has found the file to be withheld, and returns the bytes that may be served: none.
    fn withhold(&mut self, withheld: Withheld, stamp: Stamp, engine: Arc<Engine>) -> Vec<u8> {
        let (checked, engine) = (Checked::Withheld(withheld.into()), Some(engine));
        *self = Self { checked, stamp, engine, stale_pages: true, is_container: true, ..Self::default() };
        Vec::new()
    }

    /// What the store says of the file. Once the file has lost its name, the store may speak of another file, with which
    /// a scan could show a value or confirm a right guess. The file's own last record is used then.
    fn record_for_scan(&mut self, file: &OpenFile, stat: &Stat) -> Answer<Option<Arc<Record>>> {
        let contents = file.masker.store.current()?;
        if stat.nlink == 0 {
            self.drop_saved();
        }
        match self.record.as_ref().filter(|_| stat.nlink == 0) {
            Some(own) if own.restorable.iter().all(|id| contents.values.contains_key(id)) => Ok(Some(own.clone())),
            Some(_) => Err(Fault::new(Errno::STALE, "it has lost its name, and its values have been pruned")),
            None => Ok(contents.record(file.path, stat.id.into())),
        }
    }

    /// The offset from which a scan can go on, if the file looks as if it has only been appended to, and otherwise 0.
    fn resume_offset(&self, file: &OpenFile, stat: &Stat, wanted: &Range<u64>) -> u64 {
        let (Some(bytes), Some(resume)) = (self.checked_bytes(file), &self.resume) else { return 0 };
        let appended = self.follows_rules(file)
            && stat.size >= bytes.size.max(resume.0)
            && (stat.size > bytes.size || !self.writes.is_mixed)
            && (wanted.is_empty() || wanted.start >= resume.0)
            && bytes.is_end_unchanged();
        if appended { resume.0 } else { 0 }
    }

    /// Puts the view's bytes of `range` in `buffer`, and returns where in it they are.
    pub fn read(&mut self, file: &OpenFile, range: Range<u64>, buffer: &mut Vec<u8>) -> Answer<Range<usize>> {
        let mut began = None;
        loop {
            let place = self.read_as_scanned(file, range.clone(), buffer)?;
            if !self.writes.is_mixed {
                return Ok(place);
            }
            self.writes.wait(file.fd, self.stamp.size, *began.get_or_insert_with(Instant::now), file.wait)?;
            self.scan(file, None, 0..0)?;
        }
    }

    fn read_as_scanned(&mut self, file: &OpenFile, range: Range<u64>, buffer: &mut Vec<u8>) -> Answer<Range<usize>> {
        let may_have_grown = range.end > self.stamp.size && self.checked.hashes().is_some();
        if !self.follows_rules(file) || may_have_grown || self.withheld().is_some() {
            self.refresh(file, &file.stat()?)?;
            self.check_served()?;
        }
        let found = match (self.checked_bytes(file), &self.checked) {
            (Some(bytes), _) => bytes.read(range.clone(), buffer)?,
            (None, Checked::Exempt) => {
                Some(0..backing::read_at(file.fd, room(buffer, (range.end - range.start) as usize), range.start)?)
            }
            (None, _) => None,
        };
        let place = match found {
            Some(place) => place,
            None => {
                *buffer = self.scan(file, None, range.clone())?;
                self.check_served()?;
                0..buffer.len()
            }
        };
        overlay(&self.spans, range.start, &mut buffer[place.clone()]);
        Ok(place)
    }
}
