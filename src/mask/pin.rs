//! Puts a masked file's values in the store before it is changed, and keeps its record there true.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::edit::Splice;
use super::file::{Masking, Subject, each_chunk};
use super::overlay;
use super::pass::SECTOR;
use super::rights::{self, Finder, Occurrence, Rights};
use crate::backing::{self, Errno, Io, Stat};
use crate::secret::Secret;
use crate::store::{self, Batch, Contents, Inode, Key, Lock, Mark, Value};

/// Up to this size, the store keeps a masked copy of the whole file, so that `review` can bring it back.
const WHOLE_TEXT: u64 = 64 << 10;

/// The most of a line that it keeps on each side of a value otherwise.
const LINE_TEXT: u64 = 200;

/// A masked file whose values are safe in the store.
pub(super) struct Pinned {
    pub rights: Arc<Rights>,
    /// The start and value of each span.
    pub placed: Vec<(u64, Arc<Value>)>,
    /// Each occurrence of a guessable value, masked or not, with its start.
    pub marks: Vec<(u64, Mark)>,
    /// The record's rights as last stored. If they differ, another process has changed them.
    stored: Vec<u64>,
}

pub(super) fn marks_of(
    occurrences: Vec<Occurrence>,
    is_masked: impl Fn(u64, usize) -> bool,
) -> impl Iterator<Item = (u64, Mark)> {
    occurrences.into_iter().filter_map(move |found| {
        Some((found.start, Mark(found.mark?, is_masked(found.start, found.value.placeholder.len()))))
    })
}

pub(super) fn is_placed(placed: &[(u64, Arc<Value>)], start: u64, length: usize) -> bool {
    placed.binary_search_by_key(&start, |(at, _)| *at).is_ok_and(|index| placed[index].1.placeholder.len() == length)
}

/// `marks` with those that start in `starts` replaced.
pub(super) fn remarked(
    marks: &[(u64, Mark)],
    starts: &Range<u64>,
    new: impl Iterator<Item = (u64, Mark)>,
) -> Vec<(u64, Mark)> {
    let before = marks.iter().copied().filter(|(start, _)| *start < starts.start);
    before.chain(new).chain(marks.iter().copied().filter(|(start, _)| *start >= starts.end)).collect()
}

impl Masking {
    /// Gets ready for a change. If the file has or may get masked spans, its values are then in the store, and the
    /// lock is held.
    pub(super) fn prepare(&mut self, subject: &Subject) -> Io<(Stat, Option<Lock>)> {
        let (masker, stat) = (subject.masker, self.refresh_exactly(subject, false)?);
        let delicate =
            !self.spans.is_empty() || masker.has_rights(subject.path) || masker.has_values(subject.path, stat.id);
        if !subject.scanned || !delicate {
            return Ok((stat, None));
        }
        let lock = masker.store.edit_lock()?;
        let stat = self.refresh_exactly(subject, true)?;
        self.pin(subject, &stat)?;
        Ok((stat, Some(lock)))
    }

    /// Puts the file's values in the store, before it is unlinked, replaced or moved.
    pub fn stash(&mut self, subject: &Subject) -> Io<()> {
        self.prepare(subject).map(drop)
    }

    pub(super) fn pin(&mut self, subject: &Subject, stat: &Stat) -> Io<&mut Pinned> {
        let store = &subject.masker.store;
        let contents = store.current()?;
        let stored = contents.record(subject.path, stat.id.into()).map(|record| record.rights).unwrap_or_default();
        let mut values = contents.resolve(&stored);
        drop(contents);
        let lent = subject.masker.lent_to(subject.path);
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
        self.recorded = true;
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
        let store = &subject.masker.store;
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
}

impl Pinned {
    /// Stores the file's record: as the file is, or as it may be found at any moment of `coming`.
    pub fn record(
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
            record.holder = match record.holder {
                _ if !held.is_empty() => Some((stat.id.into(), stat.permissions())),
                // The file that was here must not be taken for this one.
                Some((inode, mode)) if inode != stat.id.into() => Some((Inode::NONE, mode)),
                same => same,
            };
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
        self.stored = subject.masker.store.update(update)?;
        Ok(())
    }
}

/// Whether each of `held` is already what its placeholder restores under `rights`.
fn wins(contents: &Contents, rights: &[u64], held: &[&Arc<Value>]) -> bool {
    let latest: FxHashMap<&[u8], u64> =
        rights.iter().filter_map(|id| Some((&*contents.values.get(id)?.placeholder, *id))).collect();
    held.iter().all(|value| latest.get(&*value.placeholder) == Some(&value.id))
}
