//! Changes to a file's content. After each, the real bytes are the view's bytes with their placeholders restored.

use std::io::IoSlice;
use std::ops::Range;

use rustix::fs::{FallocateFlags, Mode};
use rustix::io::ReadWriteFlags;

use super::blocks::{BLOCK, Forecast};
use super::checked::changed_meanwhile;
use super::file::{Checked, FileMask};
use super::open_file::{CHUNK, OpenFile};
use super::restorable::{self, AROUND};
use super::saved::{Placeholders, Saved, placed_at};
use super::spans::{overlapping, overlay};
use super::splice::Splice;
use super::writable::Writable;
use crate::backing::{self, Errno, Io, Stat};
use crate::fault::{Answer, Fault};
use crate::store::Lock;

/// How often an edit begins again while another process keeps changing the file.
const MAX_TRIES: usize = 10_000;

/// A file that is ready to be changed. If it has masked spans or may get some, the edit holds the file's edit lock and
/// its values are in the store.
pub(crate) struct Edit<'a> {
    mask: &'a mut FileMask,
    file: &'a OpenFile<'a>,
    /// The file's attributes since the last change.
    stat: Stat,
    /// The edit changes nothing before this offset.
    from: u64,
    lock: Option<Lock>,
    saved: Option<Box<Saved>>,
    /// What becomes of the placeholders that are in the real file already.
    literal: Placeholders,
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        self.mask.saved = self.saved.take().or(self.mask.saved.take());
    }
}

impl FileMask {
    pub fn edit<'a>(&'a mut self, file: &'a OpenFile<'a>, allowed: &Writable) -> Answer<Edit<'a>> {
        debug_assert_eq!(allowed.path(), file.path);
        Edit::begin(self, file, 0, Placeholders::Literal)
    }

    /// Writes the view's bytes `data` at the real end of the file. Returns where, and how many.
    pub fn append(&mut self, file: &OpenFile, _: &Writable, data: &[u8]) -> Answer<(u64, usize)> {
        Edit::begin(self, file, u64::MAX, Placeholders::Literal)?.write(None, data)
    }

    /// Puts the file's values in the store, before it is unlinked, replaced or moved. A withheld archive has none to
    /// save, and may go as it is.
    pub fn save_values(&mut self, file: &OpenFile) -> Answer<()> {
        let saved = Edit::begin(self, file, 0, Placeholders::Literal).map(drop);
        saved.or_else(
            |fault| if self.is_withheld_archive() && fault.errno() == Errno::ACCESS { Ok(()) } else { Err(fault) },
        )
    }

    /// Empties the file, whose mask must be fresh. That is the one change that a withheld archive allows.
    pub fn empty(&mut self, file: &OpenFile, allowed: &Writable) -> Answer<()> {
        if !self.is_withheld_archive() {
            return self.edit(file, allowed)?.resize(0);
        }
        rustix::fs::ftruncate(file.fd, 0)?;
        self.doubt();
        self.refresh(file, &file.stat()?)
    }

    fn is_withheld_archive(&self) -> bool {
        self.withheld().is_some_and(|withheld| !withheld.is_database)
    }

    /// Restores the placeholders that were written into the file before its path could restore them.
    pub fn restore_literal_placeholders(&mut self, file: &OpenFile, _: &Writable) -> Answer<()> {
        Edit::begin(self, file, 0, Placeholders::Restored)?.retrying(Edit::restore_literal_placeholders)
    }

    /// Makes sure that the store has the value behind each span, and a true record of the file.
    pub(super) fn save(&mut self, file: &OpenFile, stat: &Stat, _: &Lock, literal: Placeholders) -> Answer<Box<Saved>> {
        let earlier = self.saved.take();
        Saved::new(&self.checked_bytes(file).ok_or_else(changed_meanwhile)?, stat, earlier, literal)
    }
}

impl<'a> Edit<'a> {
    fn begin(mask: &'a mut FileMask, file: &'a OpenFile<'a>, from: u64, literal: Placeholders) -> Answer<Self> {
        let stat = mask.refresh_for_edit(file, from, None)?;
        let has_values =
            || !mask.spans.is_empty() || file.masker.restores_at(file.path) || file.has_stored_values(&stat);
        let lock = (file.scanned && has_values()).then(|| file.lock(&stat)).transpose()?;
        let mut edit = Self { mask, file, stat, from, lock, saved: None, literal };
        edit.retrying(|_| Ok(()))?;
        Ok(edit)
    }

    /// Saves the file's values if that is needed, and does `work`. If either finds that another process has changed the
    /// file since its scan, the file is scanned again and they start over.
    fn retrying<T>(&mut self, work: impl Fn(&mut Self) -> Answer<T>) -> Answer<T> {
        for tries in 0..MAX_TRIES {
            match self.save().and_then(|()| work(self)) {
                Err(fault) if fault.errno() == Errno::BUSY => self.mask.saved = self.saved.take(),
                done => return done,
            }
            if tries > 0 {
                self.mask.distrust();
                self.file.wait.allow_slow_work()?;
            }
            self.mask.doubt();
        }
        Err(changed_meanwhile())
    }

    fn save(&mut self) -> Answer<()> {
        if let (Some(lock), None) = (&self.lock, &self.saved) {
            self.stat = self.mask.refresh_for_edit(self.file, self.from, Some(lock))?;
            self.saved = Some(self.mask.save(self.file, &self.stat, lock, self.literal)?);
        }
        Ok(())
    }

    /// Writes the view's bytes `data` at `offset`, or at the real end of the file. Returns where, and how many.
    pub fn write(&mut self, offset: Option<u64>, data: &[u8]) -> Answer<(u64, usize)> {
        let flags = if offset.is_none() { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        if self.lock.is_some() {
            return self.retrying(|edit| {
                let at = offset.unwrap_or(edit.stat.size);
                if offset.is_some_and(|offset| offset > edit.stat.size) {
                    edit.set_size(at)?;
                }
                edit.splice(offset.unwrap_or(edit.mask.stamp.size), data, Placeholders::Restored, flags)?;
                Ok((at, data.len()))
            });
        }
        let (at, size) = (offset.unwrap_or(self.stat.size), self.stat.size);
        let whole = self.mask.forecast(self.file, at..at + data.len() as u64, Some(data))?;
        let written = put(self.file, at, data, flags);
        match written {
            Ok(count) => self.changed(at, size.max(at + count as u64), whole.filter(|_| count == data.len()))?,
            Err(_) => self.changed(at, size, Some(Forecast::default()))?,
        }
        Ok((at, written?))
    }

    /// Takes in a change from `offset` on that should have left the file `size` long.
    fn changed(&mut self, offset: u64, size: u64, change: Option<Forecast>) -> Io<()> {
        let before = std::mem::replace(&mut self.stat, self.file.stat()?);
        let known = &self.file.masker.known;
        if self.file.scanned && known.passwords().is_some() {
            known.unsearched.lock().insert(self.stat.id);
        }
        self.mask.changed(offset, &before, &self.stat, change.filter(|_| self.stat.size == size));
        Ok(())
    }

    /// Writes to a file that has saved values.
    fn splice(&mut self, offset: u64, data: &[u8], placeholders: Placeholders, flags: ReadWriteFlags) -> Answer<()> {
        let (file, size) = (self.file, self.mask.stamp.size);
        let (Some(saved), Some(bytes)) = (&self.saved, self.mask.checked_bytes(file)) else {
            return Err(changed_meanwhile());
        };
        let Splice { changed, old, new, effect } = saved.plan(&bytes, offset, data, placeholders)?;
        // Only what is purely appended is safe in a file that has grown since its scan.
        let is_appended = flags == ReadWriteFlags::APPEND && changed.start >= size;
        let change = self.mask.forecast(file, changed.clone(), Some(&new))?;
        if !is_appended && (change.is_none() || !self.mask.describes(&self.stat)) {
            return Err(changed_meanwhile());
        }
        if !effect.restored.is_empty() && !saved.is_holder(&self.stat) {
            self.make_fit_for_values()?;
        }
        let saved = self.saved.as_mut().ok_or_else(changed_meanwhile)?;
        let is_recorded = saved.record_write(file, &self.stat, &effect)?;

        let (mut written, mut count) = (Ok(()), 0);
        while written.is_ok() && count < new.len() {
            let at = changed.start + count as u64;
            let flags = if at >= size { flags } else { ReadWriteFlags::empty() };
            written = put(file, at, &new[count..], flags).map(|more| count += more);
        }
        if let Err(failure) = written {
            // Undo it. Should that fail too, the record's torn places cover any part of a value.
            let old = old.expose();
            let _ = backing::write_all_at(file.fd, &old[..count.min(old.len())], changed.start);
            if count > old.len() && file.stat()?.size == changed.start + count as u64 {
                let _ = rustix::fs::ftruncate(file.fd, size);
            }
            self.mask.doubt();
            self.mask.checked = Checked::No;
            return Err(failure.into());
        }

        let spans = effect.restored.iter().map(|(start, value)| restorable::span(*start, value));
        self.mask.spans.splice(effect.dropped.clone(), spans);
        saved.placed.splice(effect.dropped, effect.restored);
        saved.occurrences.splice(effect.occurrences.0, effect.occurrences.1);
        if is_recorded {
            // The record made before the write is safe too, so a full disk is no reason to fail now.
            let _ = saved.record_written(file, &self.stat);
        }
        Ok(self.changed(changed.start, size.max(changed.end), change)?)
    }

    /// A file that takes the place of one that held values must be as private as that one was.
    fn make_fit_for_values(&mut self) -> Answer<()> {
        let (stat, holder) = (self.stat, self.file.record(&self.stat).and_then(|record| record.holder));
        if stat.nlink > 1 {
            return Err(Fault::new(Errno::PERM, "a stored value would appear under the file's other names too"));
        }
        if let Some((_, mode)) = holder.filter(|&(_, mode)| mode != stat.permissions()) {
            rustix::fs::fchmod(self.file.fd, Mode::from_raw_mode(mode | (stat.permissions() & 0o111 & (mode >> 2))))?;
            self.stat = self.file.stat()?;
            self.mask.restamp(&stat, &self.stat);
            self.mask.mode_changed = true;
        }
        Ok(())
    }

    pub fn resize(&mut self, size: u64) -> Answer<()> {
        self.retrying(|edit| edit.set_size(size))
    }

    fn set_size(&mut self, size: u64) -> Answer<()> {
        let fd = self.file.fd;
        self.clear(size.min(self.stat.size)..u64::MAX, size, || rustix::fs::ftruncate(fd, size))
    }

    pub fn allocate(&mut self, flags: FallocateFlags, range: Range<u64>) -> Answer<()> {
        let zeroes = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(zeroes | FallocateFlags::KEEP_SIZE).contains(flags) {
            return Err(Fault::new(Errno::OPNOTSUPP, "the view cannot shift a file's content"));
        }
        self.retrying(|edit| {
            let (fd, now) = (edit.file.fd, edit.stat.size);
            let size = if flags.contains(FallocateFlags::KEEP_SIZE) { now } else { now.max(range.end) };
            let cleared = if flags.intersects(zeroes) { range.clone() } else { now..now };
            edit.clear(cleared, size, || rustix::fs::fallocate(fd, flags, range.start, range.end - range.start))
        })
    }

    /// Makes `call`, which zeroes or removes `cleared` and leaves the file `size` long.
    fn clear(&mut self, cleared: Range<u64>, size: u64, call: impl FnOnce() -> Io<()>) -> Answer<()> {
        // What is left of a span that is cut through must be its placeholder, never part of its value.
        for edge in [cleared.start, cleared.end] {
            if let Some(cut) = self.mask.spans.iter().find(|span| span.start < edge && edge < span.end()).cloned() {
                self.splice(cut.start, &cut.placeholder, Placeholders::Literal, ReadWriteFlags::empty())?;
            }
        }
        let (file, old_size) = (self.file, self.stat.size);
        let end = cleared.end.min(old_size.next_multiple_of(BLOCK as u64));
        let change = self.mask.forecast(file, cleared.start..end, None)?;
        if self.saved.is_some() && (change.is_none() || !self.mask.describes(&file.stat()?)) {
            // The call could remove a value that has not been saved, or cut through one.
            return Err(changed_meanwhile());
        }
        call()?;
        self.changed(cleared.start, size, change)?;

        let Some(saved) = &mut self.saved else { return Ok(()) };
        self.mask.spans.retain(|span| !cleared.contains(&span.start));
        saved.placed.retain(|(start, _)| !cleared.contains(start));
        saved.occurrences.retain(|(start, _)| !cleared.contains(start));
        // An occurrence next to an edge has new surroundings, and so a new hash.
        for edge in [cleared.start, cleared.end.min(size), old_size] {
            let reach = saved.restorable.reach();
            let starts = edge.saturating_sub(reach)..edge.saturating_add(reach);
            let from = starts.start.saturating_sub(reach);
            // If another process has written meanwhile, what it wrote must not be recorded as shown to the agent.
            let real =
                self.mask.checked_bytes(file).and_then(|it| it.real(from..starts.end.saturating_add(reach)).ok());
            let real = real.unwrap_or_default();
            let masked_as = |start, length| placed_at(&saved.placed, start, length);
            let (replaced, found) = saved.occurrences_in(file, (&real, from), starts, masked_as);
            saved.occurrences.splice(replaced, found);
        }
        let _ = saved.record(file, &self.stat, Vec::new());
        Ok(())
    }

    /// Writes each stretch of the view that holds literal placeholders once more.
    fn restore_literal_placeholders(&mut self) -> Answer<()> {
        for start in (0..self.mask.stamp.size).step_by(CHUNK) {
            let (Some(saved), Some(bytes)) = (&self.saved, self.mask.checked_bytes(self.file)) else { return Ok(()) };
            let offset = start.saturating_sub(AROUND as u64);
            let mut view = bytes.real(offset..start + (CHUNK + saved.restorable.longest) as u64)?;
            overlay(bytes.spans, offset, &mut view);
            let found =
                saved.restorable.sightings(&view, offset).filter(|it| it.start >= start && saved.exceptions.allow(it));
            let places = found.map(|it| it.start..it.start + it.value.placeholder.len() as u64);
            let literal = places.filter(|place| overlapping(bytes.spans, place.clone()).is_empty());
            if let Some(all) = literal.reduce(|first, last| first.start..last.end) {
                let stretch = &view[(all.start - offset) as usize..(all.end - offset) as usize];
                self.splice(all.start, stretch, Placeholders::Restored, ReadWriteFlags::empty())?;
            }
        }
        Ok(())
    }
}

/// One write of real bytes. With `APPEND` it goes to the real end, and so overwrites nothing of another process's.
fn put(file: &OpenFile, offset: u64, bytes: &[u8], flags: ReadWriteFlags) -> Io<usize> {
    rustix::io::retry_on_intr(|| rustix::io::pwritev2(file.fd, &[IoSlice::new(bytes)], offset, flags))
}
