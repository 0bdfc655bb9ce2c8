//! The scan that makes a mask true of its file: whole, or from near its old end if it has only grown.

use std::ops::Range;
use std::sync::Arc;

use super::{Checked, FileMask, Resume};
use crate::backing::{self, Errno, Stamp, Stat};
use crate::container::{Outcome, Withheld};
use crate::detect::Engine;
use crate::fault::{Answer, Fault};
use crate::mask::blocks::BLOCK;
use crate::mask::open_file::{OpenFile, QUICK};
use crate::mask::overwrite::{self, Change};
use crate::mask::pass::{Content, Pass, Scanned};
use crate::mask::spans::overlapping;
use crate::mask::unfinished::{Growth, Tail};
use crate::mask::withheld::Sniffer;
use crate::secret::Secret;
use crate::store::{Lock, Record};

/// A file of this size keeps its scanners, so that only what is appended to it needs scanning.
const RESUMABLE: u64 = 1 << 20;

/// What is appended to a file can change the spans this far before it, since the detector searches in overlapping windows.
const UNSETTLED: u64 = 256 << 10;

impl FileMask {
    /// Scans the file, and returns the real bytes of `wanted` as they were scanned. `held` is the file's edit lock, if
    /// the caller has it.
    pub(super) fn scan(&mut self, file: &OpenFile, held: Option<&Lock>, wanted: Range<u64>) -> Answer<Vec<u8>> {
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
        let writes = if was_at_rest && !is_disturbed {
            self.writes.after_rest(file.fd)
        } else {
            let keeps = |count| before.hashes().is_some_and(|it| it.agree(0, blocks.iter().copied().take(count)));
            let change = match self.stamp.size {
                old if old == size && keeps(blocks.len()) => Change::None,
                old if has_grown && keeps((old / BLOCK as u64) as usize) => Change::Appended,
                _ => Change::Other,
            };
            let was_ever_masked = !spans.is_empty() || !self.spans.is_empty() || masker.restores_at(file.path);
            self.writes.after_overlap(change, was_ever_masked)
        };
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
}
