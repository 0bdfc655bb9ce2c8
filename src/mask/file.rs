//! The masked spans of one file on disk, and reading through them.
//!
//! A file is scanned whole when it is opened, and again whenever its size or times, or the known values, have changed.
//! The scan also hashes each block. A read serves a block only if it still has that hash, so no byte is ever served that
//! was neither scanned nor written by the agent.

mod scan;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::blocks::{self, BLOCK, Forecast, Hashes};
use super::checked::{CheckedBytes, room};
use super::masker::Masker;
use super::open_file::OpenFile;
use super::overwrite::Writes;
use super::pass::Searches;
use super::saved::Saved;
use super::spans::overlay;
use super::unfinished::{Doubt, Growth};
use super::withheld;
use crate::backing::{self, Io, Stamp, Stat};
use crate::container::Withheld;
use crate::detect::{Engine, Span};
use crate::fault::Answer;
use crate::store::{Lock, Record};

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
        // Once the agent has emptied the file, no seam is left in it.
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
