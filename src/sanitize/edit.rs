//! Changes to a file's content, after each of which the real bytes are the view's with their placeholders restored.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, Mode};

use super::file::{Basis, Masking, Subject, each_chunk};
use super::pass::SECTOR;
use super::rights::{self, AROUND, Finder, Occurrence, Rights};
use super::{overlapping, overlay};
use crate::backing::{self, Errno, Io, Stat};
use crate::secret::Secret;
use crate::store::{self, Batch, Contents, Inode, Key, Lock, Mark, Value};

/// Up to this size, the store keeps a masked copy of the whole file, so that `review` can bring it back.
const WHOLE_TEXT: u64 = 64 << 10;

/// The most of a line that it keeps on each side of a value otherwise.
const LINE_TEXT: u64 = 200;

/// A masked file whose values are safe in the store.
pub(super) struct Pinned {
    rights: Arc<Rights>,
    /// The start and value of each span.
    pub placed: Vec<(u64, Arc<Value>)>,
    /// Each occurrence of a guessable value, masked or not, with its start.
    marks: Vec<(u64, Mark)>,
    /// The record's rights as last stored. If they differ, another process has changed them.
    stored: Vec<u64>,
}

/// A write worked out in full, before anything is changed.
struct Splice {
    offset: u64,
    view: Vec<u8>,
    real: Vec<u8>,
    /// The spans that it overwrites or damages, and those that it restores.
    dropped: Range<usize>,
    restored: Vec<(u64, Arc<Value>)>,
    marks: Vec<(u64, Mark)>,
}

fn marks_of(occurrences: Vec<Occurrence>, is_masked: impl Fn(u64, usize) -> bool) -> impl Iterator<Item = (u64, Mark)> {
    occurrences.into_iter().filter_map(move |found| {
        Some((found.start, Mark(found.mark?, is_masked(found.start, found.value.placeholder.len()))))
    })
}

fn is_placed(placed: &[(u64, Arc<Value>)], start: u64, length: usize) -> bool {
    placed.binary_search_by_key(&start, |(at, _)| *at).is_ok_and(|index| placed[index].1.placeholder.len() == length)
}

/// `marks` with those that start in `starts` replaced.
fn remarked(marks: &[(u64, Mark)], starts: &Range<u64>, new: impl Iterator<Item = (u64, Mark)>) -> Vec<(u64, Mark)> {
    let before = marks.iter().copied().filter(|(start, _)| *start < starts.start);
    before.chain(new).chain(marks.iter().copied().filter(|(start, _)| *start >= starts.end)).collect()
}

impl Masking {
    /// Gets ready for a change. If the file has or may get masked spans, its values are then in the store, and the
    /// lock is held.
    pub(super) fn prepare(&mut self, subject: &Subject) -> Io<(Stat, Option<Lock>)> {
        let (sanitizer, stat) = (subject.sanitizer, self.refresh_exactly(subject, false)?);
        let delicate =
            !self.spans.is_empty() || sanitizer.has_rights(subject.path) || sanitizer.has_values(subject.path, stat.id);
        if !subject.scanned || !delicate {
            return Ok((stat, None));
        }
        let lock = sanitizer.store.edit_lock()?;
        let stat = self.refresh_exactly(subject, true)?;
        self.pin(subject, &stat)?;
        Ok((stat, Some(lock)))
    }

    /// Puts the file's values in the store, before it is unlinked, replaced or moved.
    pub fn stash(&mut self, subject: &Subject) -> Io<()> {
        self.prepare(subject).map(drop)
    }

    pub(super) fn pin(&mut self, subject: &Subject, stat: &Stat) -> Io<&mut Pinned> {
        let store = &subject.sanitizer.store;
        let contents = store.current()?;
        let stored = contents.record(subject.path, stat.id.into()).map(|record| record.rights).unwrap_or_default();
        let mut values = contents.resolve(&stored);
        drop(contents);
        let lent = subject.sanitizer.lent_to(subject.path);
        let earlier = match self.pinned.take() {
            Some(pinned)
                if pinned.stored == stored && lent.iter().all(|value| pinned.rights.get(value.id).is_some()) =>
            {
                return Ok(self.pinned.insert(pinned));
            }
            earlier => earlier,
        };

        let mut batch_texts = Vec::new();
        let placed = match earlier {
            Some(pinned) => pinned.placed,
            None => self.place(subject, stat, &values, &mut batch_texts)?,
        };
        values.splice(0..0, lent);
        values.extend(placed.iter().map(|(_, value)| value.clone()));
        let rights = Arc::new(Rights::new(values)?);
        let mut marks = Vec::new();
        if rights.any_guessable {
            let mut finder = Finder::new(rights.clone());
            each_chunk(subject.file, 0..self.stamp.size, |_, chunk| finder.feed(store, chunk))?;
            marks.extend(marks_of(finder.finish(store), |start, length| is_placed(&placed, start, length)));
        }
        let mut pinned = Box::new(Pinned { rights, placed, marks, stored });
        pinned.record(subject, stat, None, batch_texts)?;
        Ok(self.pinned.insert(pinned))
    }

    /// The value behind each span: one of `stored` if it is there already, or a new one whose text goes in `texts`.
    fn place(
        &self,
        subject: &Subject,
        stat: &Stat,
        stored: &[Arc<Value>],
        texts: &mut Vec<(u64, Vec<u8>)>,
    ) -> Io<Vec<(u64, Arc<Value>)>> {
        let store = &subject.sanitizer.store;
        let known: FxHashMap<(&[u8], &[u8]), &Arc<Value>> =
            stored.iter().map(|value| ((&*value.placeholder, value.secret.expose()), value)).collect();
        let whole = stat.size <= WHOLE_TEXT;
        let mut placed = Vec::new();
        for span in &self.spans {
            let secret = Secret::new(backing::read_range(subject.file, span.start..span.end())?);
            if secret.expose().len() != span.placeholder.len() {
                return Err(Errno::BUSY); // Another process has just cut the file short.
            }
            if let Some(&value) = known.get(&(&*span.placeholder, secret.expose())) {
                placed.push((span.start, value.clone()));
                continue;
            }
            if !whole || texts.is_empty() {
                let range = if whole {
                    0..self.stamp.size
                } else {
                    span.start.saturating_sub(LINE_TEXT)..span.end() + LINE_TEXT
                };
                let mut text = backing::read_range(subject.file, range.clone())?;
                overlay(&self.spans, range.start, &mut text);
                if !whole {
                    let at = ((span.start - range.start) as usize).min(text.len());
                    text.truncate(memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |end| at + end + 1));
                    text.drain(..memchr::memrchr(b'\n', &text[..at]).map_or(0, |end| end + 1));
                }
                texts.push((store.hash(&[&text]), text));
            }
            let text = texts.last().map_or(0, |(id, _)| *id);
            placed.push((
                span.start,
                Arc::new(Value { text, whole, ..rights::value(store, subject.path, span, secret) }),
            ));
        }
        Ok(placed)
    }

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
        let written = put(subject, at, data, offset.is_none());
        self.changed(subject, &stat, written.map_or(stat.size, |count| stat.size.max(at + count as u64)))?;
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
        let mut pinned = self.pinned.take().ok_or(Errno::IO)?;
        let holder =
            subject.sanitizer.store.cached().record(subject.path, stat.id.into()).and_then(|record| record.holder);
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

        let end = splice.offset + splice.real.len() as u64;
        let mut written = Ok(());
        let mut rest = &splice.real[..];
        while written.is_ok() && !rest.is_empty() {
            let at = end - rest.len() as u64;
            written = put(subject, at, rest, append && at >= stat.size).map(|count| rest = &rest[count..]);
        }
        if let Err(failure) = written {
            // Take back what may be part of a value. The record's torn places cover whatever remains.
            let _ = backing::write_all_at(subject.file, &splice.view[..splice.view.len() - rest.len()], splice.offset);
            self.doubt();
            self.basis = Basis::Unknown;
            return Err(failure);
        }

        self.spans
            .splice(splice.dropped.clone(), splice.restored.iter().map(|(start, value)| rights::span(*start, value)));
        pinned.placed.splice(splice.dropped, splice.restored);
        pinned.marks = splice.marks;
        self.changed(subject, &stat, stat.size.max(end))?;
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
            let occurrences = rights.occurrences(&subject.sanitizer.store, &real, window.start, starts.clone());
            marks = remarked(&pinned.marks, &starts, marks_of(occurrences, is_masked));
        }
        Ok(Splice {
            offset: changed.start,
            view: view[place.clone()].to_vec(),
            real: real[place].to_vec(),
            dropped,
            restored,
            marks,
        })
    }

    pub fn resize(&mut self, subject: &Subject, size: u64) -> Io<()> {
        let (stat, lock) = self.prepare(subject)?;
        if lock.is_some() {
            return self.resize_pinned(subject, stat, size).map(drop);
        }
        rustix::fs::ftruncate(subject.file, size)?;
        self.changed(subject, &stat, size)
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
        if lock.is_some() {
            let cleared = if flags.intersects(zeroes) { range.clone() } else { stat.size..stat.size };
            return self.clear(subject, stat, cleared, size, call).map(drop);
        }
        call()?;
        self.changed(subject, &stat, size)
    }

    /// Makes `call`, which zeroes or removes `cleared` and leaves the pinned file `size` long.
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
        call()?;
        let mut pinned = self.pinned.take().ok_or(Errno::IO)?;
        self.spans.retain(|span| !cleared.contains(&span.start));
        pinned.placed.retain(|(start, _)| !cleared.contains(start));
        pinned.marks.retain(|(start, _)| !cleared.contains(start));
        self.changed(subject, &stat, size)?;
        for edge in
            [cleared.start, cleared.end.min(size), stat.size].into_iter().filter(|_| pinned.rights.any_guessable)
        {
            let reach = pinned.rights.reach();
            let starts = edge.saturating_sub(reach)..edge.saturating_add(reach);
            let from = starts.start.saturating_sub(reach);
            let real = backing::read_range(subject.file, from..starts.end.saturating_add(reach))?;
            let occurrences = pinned.rights.occurrences(&subject.sanitizer.store, &real, from, starts.clone());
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
    pub(super) fn literal_placeholders(&self, subject: &Subject, rights: &Rights) -> Io<Vec<(u64, Vec<u8>)>> {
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

impl Pinned {
    /// Stores the file's record: as the file is, or as it may be found at any moment of `coming`.
    fn record(
        &mut self,
        subject: &Subject,
        stat: &Stat,
        coming: Option<&Splice>,
        texts: Vec<(u64, Vec<u8>)>,
    ) -> Io<()> {
        let restored = coming.map_or(&[][..], |splice| &splice.restored);
        let held: Vec<&Arc<Value>> = self.placed.iter().chain(restored).map(|(_, value)| value).collect();
        let mut marks = vec![self.marks.iter().map(|(_, mark)| *mark).collect::<Vec<_>>()];
        marks.extend(coming.map(|splice| splice.marks.iter().map(|(_, mark)| *mark).collect()));
        if !self.rights.any_guessable {
            marks.clear();
        }
        let touched = coming.iter().flat_map(|splice| self.placed[splice.dropped.clone()].iter().chain(restored));
        let crosses = |(start, value): &&(u64, Arc<Value>)| {
            start / SECTOR != (start + value.placeholder.len() as u64 - 1) / SECTOR
        };
        let torn = touched.filter(crosses).map(|(start, value)| (*start, value.id)).collect();

        let update = |contents: &Contents, batch: &mut Batch| {
            texts.into_iter().for_each(|(id, text)| batch.text(id, text));
            held.iter()
                .filter(|value| !contents.values.contains_key(&value.id))
                .for_each(|&value| batch.value(value.clone()));
            let mut record = contents.record(subject.path, stat.id.into()).unwrap_or_default();
            let ids: Vec<u64> = held.iter().map(|value| value.id).collect();
            if !wins(contents, &record.rights, &held) {
                record.rights = store::joined(&record.rights, &ids);
            }
            if !held.is_empty() {
                record.holder = Some((stat.id.into(), stat.permissions()));
            }
            (record.marks, record.torn) = (marks, torn);
            if coming.is_some() {
                // The same real bytes can come about with other spans: a right guess in a placeholder's place.
                record.exact = None;
            }
            let rights = record.rights.clone();
            if stat.nlink > 1 && !held.is_empty() {
                batch.file(contents, Key::Inode(stat.id.into()), record.clone());
            }
            // An unlinked file no longer speaks for its path.
            if stat.nlink > 0 && !rights.is_empty() {
                batch.file(contents, subject.path.into(), record);
            }
            rights
        };
        self.stored = subject.sanitizer.store.update(update)?;
        Ok(())
    }
}

/// Whether each of `held` is already what its placeholder restores under `rights`.
fn wins(contents: &Contents, rights: &[u64], held: &[&Arc<Value>]) -> bool {
    let latest: FxHashMap<&[u8], u64> =
        rights.iter().filter_map(|id| Some((&*contents.values.get(id)?.placeholder, *id))).collect();
    held.iter().all(|value| latest.get(&*value.placeholder) == Some(&value.id))
}

/// One write of real bytes. An append goes to the real end, so that it overwrites nothing of another process's.
fn put(subject: &Subject, offset: u64, bytes: &[u8], append: bool) -> Io<usize> {
    let flags = if append { rustix::io::ReadWriteFlags::APPEND } else { rustix::io::ReadWriteFlags::empty() };
    rustix::io::retry_on_intr(|| rustix::io::pwritev2(subject.file, &[IoSlice::new(bytes)], offset, flags))
}
