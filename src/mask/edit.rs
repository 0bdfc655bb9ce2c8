//! Changes to a file's content. After each, the real bytes are the view's bytes with their placeholders restored.

use std::io::IoSlice;
use std::ops::Range;

use rustix::fs::{FallocateFlags, Mode};
use rustix::io::ReadWriteFlags;

use super::blocks::{BLOCK, Forecast};
use super::file::{Checked, FileMask};
use super::open_file::{CHUNK, OpenFile};
use super::restorable;
use super::saved::{Saved, is_placed};
use super::spans::overlapping;
use super::splice::{Placeholders, Splice};
use super::writable::Writable;
use crate::backing::{self, Errno, Io, Stat};
use crate::fault::{Answer, Fault};
use crate::store::{Inode, Lock};

/// A file that is ready to be changed. If it has masked spans or may get some, the edit holds the file's edit lock and
/// its values are in the store.
pub(crate) struct Edit<'a> {
    mask: &'a mut FileMask,
    file: &'a OpenFile<'a>,
    /// The file's attributes since the last change.
    stat: Stat,
    saved: Option<(Box<Saved>, Lock)>,
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        self.mask.saved = self.saved.take().map(|(saved, _)| saved);
    }
}

impl FileMask {
    pub fn edit<'a>(&'a mut self, file: &'a OpenFile<'a>, allowed: &Writable) -> Answer<Edit<'a>> {
        debug_assert_eq!(allowed.path(), file.path);
        self.begin_edit(file)
    }

    /// Puts the file's values in the store, before it is unlinked, replaced or moved.
    pub fn save_values(&mut self, file: &OpenFile) -> Answer<()> {
        self.begin_edit(file).map(drop)
    }

    fn begin_edit<'a>(&'a mut self, file: &'a OpenFile<'a>) -> Answer<Edit<'a>> {
        let stat = self.refresh_exactly(file, None)?;
        let has_values = !self.spans.is_empty() || file.masker.restores_at(file.path) || file.has_stored_values(&stat);
        if !file.scanned || !has_values {
            return Ok(Edit { mask: self, file, stat, saved: None });
        }
        let lock = file.lock(&stat)?;
        let stat = self.refresh_exactly(file, Some(&lock))?;
        let saved = Some((self.save(file, &stat, &lock)?, lock));
        Ok(Edit { mask: self, file, stat, saved })
    }

    /// Makes sure that the store has the value behind each span, and a true record of the file.
    pub(super) fn save(&mut self, file: &OpenFile, stat: &Stat, _held: &Lock) -> Answer<Box<Saved>> {
        let saved = Saved::new(file, stat, (&self.spans, self.stamp.size), self.saved.take())?;
        self.recorded = true;
        Ok(saved)
    }
}

impl Edit<'_> {
    /// Writes the view's bytes `data` at `offset`, or at the real end of the file. Returns where, and how many.
    pub fn write(&mut self, offset: Option<u64>, data: &[u8]) -> Answer<(u64, usize)> {
        let at = offset.unwrap_or(self.stat.size);
        let flags = if offset.is_none() { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        if self.saved.is_some() {
            if at > self.stat.size {
                self.resize(at)?;
            }
            self.splice(at, data, Placeholders::Restored, flags)?;
            return Ok((at, data.len()));
        }
        let whole = self.mask.forecast(self.file, at..at + data.len() as u64, Some(data))?;
        let written = put(self.file, at, data, flags);
        match written {
            Ok(count) => self.changed(self.stat.size.max(at + count as u64), whole.filter(|_| count == data.len()))?,
            Err(_) => self.changed(self.stat.size, Some(Forecast::default()))?,
        }
        Ok((at, written?))
    }

    /// Takes in a change that should have left the file `size` long.
    fn changed(&mut self, size: u64, change: Option<Forecast>) -> Io<()> {
        let before = std::mem::replace(&mut self.stat, self.file.stat()?);
        self.mask.changed(&before, &self.stat, change.filter(|_| self.stat.size == size));
        Ok(())
    }

    /// Writes to a file that has saved values.
    fn splice(&mut self, offset: u64, data: &[u8], placeholders: Placeholders, flags: ReadWriteFlags) -> Answer<()> {
        let (file, size) = (self.file, self.stat.size);
        let Some((saved, _)) = &self.saved else { return Ok(()) };
        let Splice { changed, old, new, effect } =
            saved.plan(file, (&self.mask.spans, size), (offset, data), placeholders)?;
        let change = self.mask.forecast(file, changed.clone(), Some(&new))?;
        if !effect.restored.is_empty() {
            self.make_fit_for_values()?;
        }
        let Some((saved, _)) = &mut self.saved else { return Ok(()) };
        saved.record(file, &self.stat, Some(&effect), Vec::new())?;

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
        saved.occurrences = effect.occurrences;
        // The record made before the write is safe too, so a full disk is no reason to fail now.
        let _ = saved.record(file, &self.stat, None, Vec::new());
        Ok(self.changed(size.max(changed.end), change)?)
    }

    /// A file that takes the place of one that held values must be as private as that one was.
    fn make_fit_for_values(&mut self) -> Answer<()> {
        let (stat, holder) = (self.stat, self.file.record(&self.stat).and_then(|record| record.holder));
        if holder.is_some_and(|(inode, _)| inode == Inode::from(stat.id)) {
            return Ok(());
        }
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
        let fd = self.file.fd;
        self.clear(size.min(self.stat.size)..u64::MAX, size, || rustix::fs::ftruncate(fd, size))
    }

    pub fn allocate(&mut self, flags: FallocateFlags, range: Range<u64>) -> Answer<()> {
        let zeroes = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(zeroes | FallocateFlags::KEEP_SIZE).contains(flags) {
            return Err(Fault::new(Errno::OPNOTSUPP, "the view cannot shift a file's content"));
        }
        let (fd, now) = (self.file.fd, self.stat.size);
        let size = if flags.contains(FallocateFlags::KEEP_SIZE) { now } else { now.max(range.end) };
        let cleared = if flags.intersects(zeroes) { range.clone() } else { now..now };
        self.clear(cleared, size, || rustix::fs::fallocate(fd, flags, range.start, range.end - range.start))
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
        call()?;
        self.changed(size, change)?;

        let Some((saved, _)) = &mut self.saved else { return Ok(()) };
        self.mask.spans.retain(|span| !cleared.contains(&span.start));
        saved.placed.retain(|(start, _)| !cleared.contains(start));
        saved.occurrences.retain(|(start, _)| !cleared.contains(start));
        // An occurrence next to an edge has new surroundings, and so a new hash.
        for edge in [cleared.start, cleared.end.min(size), old_size] {
            let reach = saved.restorable.reach();
            let starts = edge.saturating_sub(reach)..edge.saturating_add(reach);
            let from = starts.start.saturating_sub(reach);
            let real = backing::read_range(file.fd, from..starts.end.saturating_add(reach))?;
            let is_masked = |start, length| is_placed(&saved.placed, start, length);
            saved.occurrences = saved.occurrences_after(file, (&real, from), starts, is_masked);
        }
        let _ = saved.record(file, &self.stat, None, Vec::new());
        Ok(())
    }

    /// Restores the placeholders that were written into the file before its path could restore them.
    pub fn restore_literal_placeholders(&mut self) -> Answer<()> {
        let Some(restorable) = self.saved.as_ref().map(|(saved, _)| saved.restorable.clone()) else { return Ok(()) };
        let mut literal: Vec<(u64, &[u8])> = Vec::new();
        for offset in (0..self.mask.stamp.size).step_by(CHUNK) {
            let bytes = backing::read_range(self.file.fd, offset..offset + (CHUNK + restorable.longest) as u64)?;
            for (at, value) in restorable.placeholders_in(&bytes) {
                let range = offset + at as u64..offset + (at + value.placeholder.len()) as u64;
                let is_new = literal.last().is_none_or(|(start, last)| start + last.len() as u64 <= range.start);
                if is_new && overlapping(&self.mask.spans, range.clone()).is_empty() {
                    literal.push((range.start, &value.placeholder));
                }
            }
        }
        literal
            .into_iter()
            .try_for_each(|(at, text)| self.splice(at, text, Placeholders::Restored, ReadWriteFlags::empty()))
    }
}

/// One write of real bytes. With `APPEND` it goes to the real end, and so overwrites nothing of another process's.
fn put(file: &OpenFile, offset: u64, bytes: &[u8], flags: ReadWriteFlags) -> Io<usize> {
    rustix::io::retry_on_intr(|| rustix::io::pwritev2(file.fd, &[IoSlice::new(bytes)], offset, flags))
}
