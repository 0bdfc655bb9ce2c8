//! Changes to a file's content, after each of which the real bytes are the view's with their placeholders restored.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, Mode};

use super::blocks::{BLOCK, Forecast};
use super::file::{Basis, Masking, Subject};
use super::pin::{is_placed, marks_of, remarked};
use super::rights::{self, AROUND, Rights};
use super::{overlapping, overlay};
use crate::backing::{self, Errno, Io, Stat};
use crate::secret::Secret;
use crate::store::{Inode, Mark, Value};

/// A write worked out in full, before anything is changed.
pub(super) struct Splice {
    offset: u64,
    /// The real bytes before and after, as far as the file reached.
    old: Secret,
    real: Vec<u8>,
    /// The spans that it overwrites or damages, and those that it restores.
    pub dropped: Range<usize>,
    pub restored: Vec<(u64, Arc<Value>)>,
    pub marks: Vec<(u64, Mark)>,
}

impl Masking {
    /// Writes the view's bytes `data` at `offset`, or at the real end of the file. Returns where, and how many.
    pub fn write(&mut self, subject: &Subject, offset: Option<u64>, data: &[u8]) -> Io<(u64, usize)> {
        let (mut stat, lock) = self.prepare(subject)?;
        let at = offset.unwrap_or(stat.size);
        if lock.is_some() {
            if at > stat.size {
                stat = self.resize_pinned(subject, stat, at)?;
            }
            self.splice(subject, &stat, at, data, true, offset.is_none())?;
            return Ok((at, data.len()));
        }
        let whole = self.forecast(subject, at..at + data.len() as u64, Some(data))?;
        let written = put(subject, at, data, offset.is_none());
        let (size, change) = match written {
            Ok(count) => (stat.size.max(at + count as u64), whole.filter(|_| count == data.len())),
            Err(_) => (stat.size, Some(Forecast::default())),
        };
        self.changed(subject, &stat, size, change)?;
        Ok((at, written?))
    }

    /// Writes to a pinned file. Without `restore`, placeholders in `data` stay literal.
    pub(super) fn splice(
        &mut self,
        subject: &Subject,
        stat: &Stat,
        offset: u64,
        data: &[u8],
        restore: bool,
        append: bool,
    ) -> Io<Stat> {
        let splice = self.plan(subject, stat, offset, data, restore)?;
        let end = splice.offset + splice.real.len() as u64;
        let change = self.forecast(subject, splice.offset..end, Some(&splice.real))?;
        let mut pinned = self.pinned.take().ok_or(Errno::IO)?;
        let holder =
            subject.masker.store.cached().record(subject.path, stat.id.into()).and_then(|record| record.holder);
        let newcomer = !splice.restored.is_empty() && holder.is_none_or(|(inode, _)| inode != Inode::from(stat.id));
        let mut stat = *stat;
        if newcomer && stat.nlink > 1 {
            // The value would appear under the file's other names too.
            return Err(Errno::PERM);
        }
        if let Some((_, mode)) = holder.filter(|&(_, mode)| newcomer && mode != stat.permissions()) {
            // The file takes the place of one that held these values, so it must be as private as that was.
            rustix::fs::fchmod(subject.file, Mode::from_raw_mode(mode | (stat.permissions() & 0o111 & (mode >> 2))))?;
            let after = Stat::of(subject.file)?;
            self.restamp(&stat, &after);
            (stat, self.mode_changed) = (after, true);
        }
        pinned.record(subject, &stat, Some(&splice), Vec::new())?;

        let mut written = Ok(());
        let mut rest = &splice.real[..];
        while written.is_ok() && !rest.is_empty() {
            let at = end - rest.len() as u64;
            written = put(subject, at, rest, append && at >= stat.size).map(|count| rest = &rest[count..]);
        }
        if let Err(failure) = written {
            // Undo it. Should that fail too, the record's torn places cover any part of a value.
            let (old, count) = (splice.old.expose(), splice.real.len() - rest.len());
            let _ = backing::write_all_at(subject.file, &old[..count.min(old.len())], splice.offset);
            if count > old.len() && Stat::of(subject.file)?.size == splice.offset + count as u64 {
                let _ = rustix::fs::ftruncate(subject.file, stat.size);
            }
            self.doubt();
            self.basis = Basis::Unknown;
            return Err(failure);
        }

        self.spans
            .splice(splice.dropped.clone(), splice.restored.iter().map(|(start, value)| rights::span(*start, value)));
        pinned.placed.splice(splice.dropped, splice.restored);
        pinned.marks = splice.marks;
        self.changed(subject, &stat, stat.size.max(end), change)?;
        // The record made before the write is safe too, so a full disk is no reason to fail now.
        let _ = pinned.record(subject, &stat, None, Vec::new());
        self.pinned = Some(pinned);
        Stat::of(subject.file)
    }

    fn plan(&self, subject: &Subject, stat: &Stat, offset: u64, data: &[u8], restore: bool) -> Io<Splice> {
        let pinned = self.pinned.as_ref().ok_or(Errno::IO)?;
        let (rights, end) = (&pinned.rights, offset + data.len() as u64);
        // A placeholder that the write touches, a span that this one touches, and the marks around them.
        let margin = 4 * rights.reach();
        let window = offset.saturating_sub(margin)..(end + margin).min(stat.size.max(end));
        let index = |at: u64| (at - window.start) as usize;
        let mut real = backing::read_range(subject.file, window.clone())?;
        real.resize(index(window.end), 0);
        let mut view = real.clone();
        overlay(&self.spans, window.start, &mut view);
        view[index(offset)..index(end)].copy_from_slice(data);

        let end_of = |(start, value): &(u64, Arc<Value>)| start + value.placeholder.len() as u64;
        let found = rights.placeholders_in(&view).map(|(at, value)| (window.start + at as u64, value.clone()));
        let restored: Vec<_> = found.filter(|found| restore && found.0 < end && end_of(found) > offset).collect();
        let mut changed = restored.first().map_or(offset, |first| first.0.min(offset))
            ..restored.last().map_or(end, |last| end_of(last).max(end));
        let dropped = overlapping(&self.spans, changed.clone());
        for span in &self.spans[dropped.clone()] {
            changed = changed.start.min(span.start)..changed.end.max(span.end());
        }
        if changed.start < window.start || changed.end > window.end {
            return Err(Errno::BUSY); // Another process has just cut the file short.
        }
        let place = index(changed.start)..index(changed.end);
        let old = Secret::new(&real[place.start..index(changed.end.min(stat.size).max(changed.start))]);
        real[place.clone()].copy_from_slice(&view[place.clone()]);
        for found in &restored {
            real[index(found.0)..index(end_of(found))].copy_from_slice(found.1.secret.expose());
        }

        let mut marks = Vec::new();
        if rights.any_guessable {
            let starts = changed.start.saturating_sub(rights.reach())..changed.end + AROUND as u64;
            let is_masked = |start, length| {
                is_placed(if changed.contains(&start) { &restored } else { &pinned.placed }, start, length)
            };
            let occurrences = rights.occurrences(&subject.masker.store, &real, window.start, starts.clone());
            marks = remarked(&pinned.marks, &starts, marks_of(occurrences, is_masked));
        }
        Ok(Splice { offset: changed.start, old, real: real[place].to_vec(), dropped, restored, marks })
    }

    pub fn resize(&mut self, subject: &Subject, size: u64) -> Io<()> {
        let (stat, lock) = self.prepare(subject)?;
        if lock.is_some() {
            return self.resize_pinned(subject, stat, size).map(drop);
        }
        self.zero(subject, &stat, size..u64::MAX, size, || rustix::fs::ftruncate(subject.file, size))
    }

    fn resize_pinned(&mut self, subject: &Subject, stat: Stat, size: u64) -> Io<Stat> {
        self.clear(subject, stat, size.min(stat.size)..u64::MAX, size, || rustix::fs::ftruncate(subject.file, size))
    }

    pub fn allocate(&mut self, subject: &Subject, flags: FallocateFlags, range: Range<u64>) -> Io<()> {
        let (stat, lock) = self.prepare(subject)?;
        let zeroes = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(zeroes | FallocateFlags::KEEP_SIZE).contains(flags) {
            return Err(Errno::OPNOTSUPP);
        }
        let size = if flags.contains(FallocateFlags::KEEP_SIZE) { stat.size } else { stat.size.max(range.end) };
        let call = || rustix::fs::fallocate(subject.file, flags, range.start, range.end - range.start);
        let cleared = if flags.intersects(zeroes) { range.clone() } else { stat.size..stat.size };
        if lock.is_some() {
            return self.clear(subject, stat, cleared, size, call).map(drop);
        }
        self.zero(subject, &stat, cleared, size, call)
    }

    /// Makes `call`, which zeroes or removes `cleared` and leaves the file `size` long.
    fn zero(
        &mut self,
        subject: &Subject,
        stat: &Stat,
        cleared: Range<u64>,
        size: u64,
        call: impl FnOnce() -> Io<()>,
    ) -> Io<()> {
        let end = cleared.end.min(stat.size.next_multiple_of(BLOCK as u64));
        let change = self.forecast(subject, cleared.start..end, None)?;
        call()?;
        self.changed(subject, stat, size, change)
    }

    /// As [`Self::zero`], for a pinned file.
    fn clear(
        &mut self,
        subject: &Subject,
        mut stat: Stat,
        cleared: Range<u64>,
        size: u64,
        call: impl FnOnce() -> Io<()>,
    ) -> Io<Stat> {
        // What is left of a span that is cut through must be its placeholder, never part of its value.
        for edge in [cleared.start, cleared.end] {
            if let Some(cut) = self.spans.iter().find(|span| span.start < edge && edge < span.end()).cloned() {
                stat = self.splice(subject, &stat, cut.start, &cut.placeholder, false, false)?;
            }
        }
        self.zero(subject, &stat, cleared.clone(), size, call)?;
        let mut pinned = self.pinned.take().ok_or(Errno::IO)?;
        self.spans.retain(|span| !cleared.contains(&span.start));
        pinned.placed.retain(|(start, _)| !cleared.contains(start));
        pinned.marks.retain(|(start, _)| !cleared.contains(start));
        for edge in
            [cleared.start, cleared.end.min(size), stat.size].into_iter().filter(|_| pinned.rights.any_guessable)
        {
            let reach = pinned.rights.reach();
            let starts = edge.saturating_sub(reach)..edge.saturating_add(reach);
            let from = starts.start.saturating_sub(reach);
            let real = backing::read_range(subject.file, from..starts.end.saturating_add(reach))?;
            let occurrences = pinned.rights.occurrences(&subject.masker.store, &real, from, starts.clone());
            pinned.marks = remarked(
                &pinned.marks,
                &starts,
                marks_of(occurrences, |start, length| is_placed(&pinned.placed, start, length)),
            );
        }
        let _ = pinned.record(subject, &stat, None, Vec::new());
        self.pinned = Some(pinned);
        Stat::of(subject.file)
    }

    /// The placeholders in the file's real bytes that its path may restore.
    fn literal_placeholders(&self, subject: &Subject, rights: &Rights) -> Io<Vec<(u64, Vec<u8>)>> {
        let mut literal: Vec<(u64, Vec<u8>)> = Vec::new();
        for offset in (0..self.stamp.size).step_by(super::file::CHUNK) {
            let bytes =
                backing::read_range(subject.file, offset..offset + (super::file::CHUNK + rights.longest) as u64)?;
            for (at, value) in rights.placeholders_in(&bytes) {
                let range = offset + at as u64..offset + (at + value.placeholder.len()) as u64;
                let is_new = literal.last().is_none_or(|(start, last)| start + last.len() as u64 <= range.start);
                if is_new && overlapping(&self.spans, range.clone()).is_empty() {
                    literal.push((range.start, value.placeholder.clone()));
                }
            }
        }
        Ok(literal)
    }

    /// Restores the placeholders that were written into the file before it had its rights.
    pub fn adopt(&mut self, subject: &Subject) -> Io<()> {
        let (mut stat, lock) = self.prepare(subject)?;
        let Some(rights) = self.pinned.as_ref().filter(|_| lock.is_some()).map(|pinned| pinned.rights.clone()) else {
            return Ok(());
        };
        for (start, placeholder) in self.literal_placeholders(subject, &rights)? {
            stat = self.splice(subject, &stat, start, &placeholder, true, false)?;
        }
        Ok(())
    }
}

/// One write of real bytes. An append goes to the real end, so that it overwrites nothing of another process's.
fn put(subject: &Subject, offset: u64, bytes: &[u8], append: bool) -> Io<usize> {
    let flags = if append { rustix::io::ReadWriteFlags::APPEND } else { rustix::io::ReadWriteFlags::empty() };
    rustix::io::retry_on_intr(|| rustix::io::pwritev2(subject.file, &[IoSlice::new(bytes)], offset, flags))
}
