//! The values of a file that is being edited, once they are safe in the store, and the store's record of that file.
//!
//! The record is changed before and after each write. Whenever the daemon is killed, the next scan can therefore tell
//! from it which occurrences of the values must stay masked, even if the agent has removed the text that gave them away.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::checked::CheckedBytes;
use super::open_file::{CHUNK, OpenFile};
use super::pass::SECTOR;
use super::restorable::{self, AROUND, Exceptions, Occurrence, Restorable};
use super::spans::{overlapping, overlay};
use crate::backing::{Errno, Stat};
use crate::fault::{Answer, Fault};
use crate::secret::Secret;
use crate::store::{self, Batch, Contents, Inode, Key, OccurrenceHash, Record, Replacement, Revision};
use crate::store::{TextId, Value, ValueId, Write};

/// Up to this size, the store keeps a masked copy of the whole file, so that `review` can bring it back.
const WHOLE_TEXT: u64 = 64 << 10;

/// Of a larger file, the store keeps this much of the line on each side of a value.
const LINE_TEXT: u64 = 200;

/// A value, and the offset at which it stands.
pub(super) type Placed = (u64, Arc<Value>);

/// The offset and hash of each occurrence of a guessable value, masked or not.
type Occurrences = Vec<(u64, OccurrenceHash)>;

/// What becomes of the placeholders that are in the real file, or in the data that is written to it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placeholders {
    Restored,
    Literal,
}

/// What a write is about to do to the values of its file.
pub(super) struct Effect {
    /// The indices of the spans that it overwrites or damages, and the values that it puts in their place.
    pub dropped: Range<usize>,
    pub restored: Vec<Placed>,
    /// The indices of the occurrences that it changes, and those that come in their place.
    pub occurrences: (Range<usize>, Occurrences),
}

pub(super) struct Saved {
    pub restorable: Arc<Restorable>,
    pub exceptions: Exceptions,
    /// The value behind each masked span.
    pub placed: Vec<Placed>,
    pub occurrences: Occurrences,
    /// The file has been scanned anew from this offset on, so the three fields above hold only before it.
    pub rescanned_from: Option<u64>,
    /// How many values from git's history are among the restorable ones.
    from_history: usize,
    stored: Stored,
}

/// What the store's record said when this process last changed it.
#[derive(Default)]
struct Stored {
    revision: Revision,
    restorable: FxHashSet<ValueId>,
    holder: Option<(Inode, u32)>,
    /// The record says something that any write makes untrue.
    is_fragile: bool,
}

/// The value of the masked span with this start and length, if there is one.
pub(super) fn placed_at(placed: &[Placed], start: u64, length: usize) -> Option<ValueId> {
    let (_, value) = &placed[placed.binary_search_by_key(&start, |(at, _)| *at).ok()?];
    (value.placeholder.len() == length).then_some(value.id)
}

impl Saved {
    /// Saves the values behind the masked spans of `bytes`. `earlier` is what the last edit left, unless all of the file
    /// has been scanned since. `literal` says what a later save does to the placeholders that the real file holds.
    pub fn new(
        bytes: &CheckedBytes,
        stat: &Stat,
        earlier: Option<Box<Self>>,
        literal: Placeholders,
    ) -> Answer<Box<Self>> {
        let (file, store) = (bytes.file, &bytes.file.masker.store);
        let from_history = file.masker.history_count(file.path);
        let contents = store.current()?;
        let is_current = |saved: &Self| saved.rescanned_from.is_none() && saved.from_history == from_history;
        let earlier = match earlier {
            Some(same)
                if is_current(&same) && !contents.has_changed(file.path, stat.id.into(), same.stored.revision) =>
            {
                return Ok(same);
            }
            earlier => earlier,
        };
        let record = contents.record(file.path, stat.id.into()).unwrap_or_default();
        let stored = contents.resolve(&record.restorable);
        drop(contents);
        let literal = if record.is_draft { Placeholders::Restored } else { literal };

        let mut from = earlier.as_ref().map_or(0, |earlier| earlier.rescanned_from.unwrap_or(bytes.size));
        let (mut placed, mut occurrences, searched) =
            earlier.map_or_else(Default::default, |it| (it.placed, it.occurrences, Some(it.restorable)));
        let (mut texts, unchanged) = (Vec::new(), overlapping(bytes.spans, from..u64::MAX).start);
        placed.truncate(unchanged);
        placed.extend(values_behind(bytes, placed.len(), &stored, &mut texts)?);
        let mut values = file.masker.history_of(file.path);
        values.extend(stored.into_iter().chain(placed.iter().map(|(_, value)| value.clone())));
        let restorable = Arc::new(Restorable::new(values)?);
        if placed
            .iter()
            .any(|(_, it)| restorable.by_placeholder(&it.placeholder).is_none_or(|by| by.secret != it.secret))
        {
            return Err(Fault::new(Errno::OVERFLOW, "it has more very short secrets than there are placeholders for"));
        }
        // A grown file is searched from its start again only for a new value that could stand anywhere in it.
        if searched.is_none_or(|searched| {
            !searched.covers(&restorable, literal == Placeholders::Literal && from == bytes.size)
        }) {
            from = 0;
        }
        from = from.saturating_sub(restorable.reach());
        occurrences.retain(|(start, _)| *start < from);

        let exceptions = Exceptions(record.exceptions.clone());
        let (rescanned_from, stored) = (None, Stored::default());
        let mut saved =
            Box::new(Self { restorable, exceptions, placed, occurrences, rescanned_from, from_history, stored });
        saved.search(bytes, from, literal)?;
        saved.record(file, stat, texts)?;
        Ok(saved)
    }

    /// Finds the occurrences from `from` on, and the placeholders that an unchanged save would treat wrongly.
    fn search(&mut self, bytes: &CheckedBytes, from: u64, literal: Placeholders) -> Answer<()> {
        bytes.file.allow_reading(bytes.size.saturating_sub(from))?;
        let mut seen = Vec::new();
        for start in (from..bytes.size).step_by(CHUNK) {
            let (starts, offset) = (start..start + CHUNK as u64, start.saturating_sub(AROUND as u64));
            let mut window = bytes.real(offset..starts.end + self.restorable.reach())?;
            let placed = |start, length| placed_at(&self.placed, start, length);
            let (_, found) = self.occurrences_in(bytes.file, (&window, offset), starts.clone(), placed);
            overlay(bytes.spans, offset, &mut window);
            for sighting in self.restorable.sightings(&window, offset).filter(|it| starts.contains(&it.start)) {
                let is_masked = placed(sighting.start, sighting.value.placeholder.len()).is_some();
                seen.extend((is_masked || literal == Placeholders::Literal).then_some((sighting, is_masked)));
            }
            self.occurrences.extend(found);
        }
        self.exceptions.learn(&seen);
        Ok(())
    }

    /// Finds the occurrences that start in `starts` anew in `real`, which is the file from `offset` on. Returns the indices
    /// of those that they replace, too.
    pub fn occurrences_in(
        &self,
        file: &OpenFile,
        (real, offset): (&[u8], u64),
        starts: Range<u64>,
        masked_as: impl Fn(u64, usize) -> Option<ValueId>,
    ) -> (Range<usize>, Occurrences) {
        let index = |at: u64| self.occurrences.partition_point(|(start, _)| *start < at);
        let hashed = |it: Occurrence| {
            let value = masked_as(it.start, it.value.placeholder.len());
            Some((it.start, OccurrenceHash(it.hash?, value.is_some(), value)))
        };
        let search = || self.restorable.occurrences(&file.masker.store, real, offset, starts.clone());
        let found = self.restorable.any_guessable.then(search).into_iter().flatten();
        let (replaced, found) = (index(starts.start)..index(starts.end), Vec::from_iter(found.filter_map(hashed)));
        // A change that changes nothing always looks the same.
        (if replaced.is_empty() && found.is_empty() { 0..0 } else { replaced }, found)
    }

    /// Whether the record says that this very file holds its path's values.
    pub fn is_holder(&self, stat: &Stat) -> bool {
        self.stored.holder.is_some_and(|(inode, _)| inode == stat.id.into())
    }

    /// The record of this file alone, for when its path has come to speak of another.
    pub fn own_record(&self) -> Record {
        let occurrences = vec![self.occurrences.iter().map(|(_, hash)| *hash).collect()];
        Record { restorable: self.stored.restorable.iter().copied().collect(), occurrences, ..Record::default() }
    }

    /// Stores the file's whole record.
    pub fn record(&mut self, file: &OpenFile, stat: &Stat, texts: Vec<(TextId, Vec<u8>)>) -> Answer<()> {
        self.update(file, |saved, contents, batch| {
            texts.into_iter().for_each(|(id, text)| batch.text(id, text));
            saved.whole_record(file, stat, &[], contents, batch);
        })
    }

    /// Changes the record so that it is true at any moment of the coming write. Returns whether that took a change.
    pub fn record_write(&mut self, file: &OpenFile, stat: &Stat, effect: &Effect) -> Answer<bool> {
        let crosses =
            |(start, value): &&Placed| start / SECTOR != (start + value.placeholder.len() as u64 - 1) / SECTOR;
        let touched = self.placed[effect.dropped.clone()].iter().chain(&effect.restored);
        let torn: Vec<_> = touched.filter(crosses).map(|(start, value)| (*start, value.id)).collect();
        let (replaced, with) = effect.occurrences.clone();
        let occurrences = Replacement { replaced, with: with.into_iter().map(|(_, hash)| hash).collect() };
        self.update(file, |saved, contents, batch| {
            let holds = !(saved.placed.is_empty() && effect.restored.is_empty());
            if contents.has_changed(file.path, stat.id.into(), saved.stored.revision)
                || (holds && saved.stored.holder != Some((stat.id.into(), stat.permissions())))
            {
                saved.whole_record(file, stat, &effect.restored, contents, batch);
            }
            let new: Vec<_> = effect.restored.iter().filter(|(_, it)| saved.stored.restorable.insert(it.id)).collect();
            new.iter().for_each(|(_, value)| batch.new_value(contents, value));
            let restorable = new.iter().map(|(_, value)| value.id).collect();
            let write =
                Write { restorable, torn, occurrences, bindings_before: contents.bindings.made_before(file.path) };
            let bindings_before = contents.files.get(&file.path.into()).map_or(0, |record| record.bindings_before);
            let is_needed =
                std::mem::take(&mut saved.stored.is_fragile) || write != Write { bindings_before, ..Write::default() };
            keys(file, stat).filter(|_| is_needed).for_each(|key| batch.write(key, write.clone()));
            is_needed
        })
    }

    /// Changes the record to say that the write is over.
    pub fn record_written(&mut self, file: &OpenFile, stat: &Stat) -> Answer<()> {
        self.update(file, |saved, contents, batch| {
            match contents.has_changed(file.path, stat.id.into(), saved.stored.revision) {
                true => saved.whole_record(file, stat, &[], contents, batch),
                false => keys(file, stat).for_each(|key| batch.wrote(key)),
            }
        })
    }

    fn update<T>(&mut self, file: &OpenFile, change: impl FnOnce(&mut Self, &Contents, &mut Batch) -> T) -> Answer<T> {
        let updated = file.masker.store.revise(|contents, batch| change(self, contents, batch));
        // After a failure, the record counts as changed by another, so the next change writes all of it.
        self.stored.revision = updated.as_ref().map_or(Revision::default(), |(_, revision)| *revision);
        Ok(updated?.0)
    }

    /// Adds the whole record to `batch`. The file is about to hold the `coming` values too.
    fn whole_record(
        &mut self,
        file: &OpenFile,
        stat: &Stat,
        coming: &[Placed],
        contents: &Contents,
        batch: &mut Batch,
    ) {
        let held: Vec<&Arc<Value>> = self.placed.iter().chain(coming).map(|(_, value)| value).collect();
        let mut seen = FxHashSet::default();
        held.iter().filter(|value| seen.insert(value.id)).for_each(|value| batch.new_value(contents, value));
        let mut record = Record::clone(&contents.record(file.path, stat.id.into()).unwrap_or_default());
        if !are_restored_by(contents, &record.restorable, &held) {
            record.restorable = store::joined(&record.restorable, &Vec::from_iter(held.iter().map(|it| it.id)));
        }
        record.holder = match record.holder {
            _ if !held.is_empty() => Some((stat.id.into(), stat.permissions())),
            // The file that was here must not be taken for this one.
            Some((inode, mode)) if inode != stat.id.into() => Some((Inode::NONE, mode)),
            same => same,
        };
        (record.occurrences, record.coming, record.torn) = (self.own_record().occurrences, None, Vec::new());
        (record.exceptions, record.bindings_before) =
            (self.exceptions.0.clone(), contents.bindings.made_before(file.path));
        self.stored.restorable = record.restorable.iter().copied().collect();
        (self.stored.holder, self.stored.is_fragile) = (record.holder, record.exact.is_some());
        for key in keys(file, stat).filter(|_| record.outlives_its_file()) {
            batch.file(contents, key, record.clone());
        }
    }
}

/// Where a file's record is kept. An unlinked file no longer speaks for its path.
fn keys(file: &OpenFile, stat: &Stat) -> impl Iterator<Item = Key> {
    (stat.nlink > 1).then_some(Key::Inode(stat.id.into())).into_iter().chain((stat.nlink > 0).then(|| file.path.into()))
}

/// The value behind each span from number `first` on. It is one of `stored` if it is there already, or else a new one,
/// whose text is added to `texts`.
fn values_behind(
    bytes: &CheckedBytes,
    first: usize,
    stored: &[Arc<Value>],
    texts: &mut Vec<(TextId, Vec<u8>)>,
) -> Answer<Vec<Placed>> {
    let (file, store) = (bytes.file, &bytes.file.masker.store);
    let known: FxHashMap<(&[u8], &[u8]), &Arc<Value>> =
        stored.iter().map(|value| ((&*value.placeholder, value.secret.expose()), value)).collect();
    let whole = bytes.size <= WHOLE_TEXT;
    let (mut placed, mut offset, mut real) = (Vec::new(), 0, Secret::new([]));
    for span in &bytes.spans[first..] {
        let line = span.start.saturating_sub(LINE_TEXT)..bytes.size.min(span.end() + LINE_TEXT);
        let range = if whole { 0..bytes.size } else { line };
        if range.end > offset + real.expose().len() as u64 {
            (offset, real) =
                (range.start, Secret::new(bytes.real(range.start..range.end.max(range.start + WHOLE_TEXT))?));
        }
        let part = |range: Range<u64>| &real.expose()[(range.start - offset) as usize..(range.end - offset) as usize];
        let secret = part(span.start..span.end());
        if let Some(&value) = known.get(&(&*span.placeholder, secret)) {
            placed.push((span.start, value.clone()));
            continue;
        }
        if !whole || texts.is_empty() {
            let mut text = part(range.clone()).to_vec();
            overlay(bytes.spans, range.start, &mut text);
            if !whole {
                let at = (span.start - range.start) as usize;
                text.truncate(memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |end| at + end + 1));
                text.drain(..memchr::memrchr(b'\n', &text[..at]).map_or(0, |end| end + 1));
            }
            texts.push((TextId(store.hash(&[&text])), text));
        }
        let text = texts.last().map(|(id, _)| *id).unwrap_or_default();
        let value = restorable::value(store, file.path, span, Secret::new(secret));
        placed.push((span.start, Arc::new(Value { text, whole, ..value })));
    }
    Ok(placed)
}

/// Whether each of `held` is already the value that its placeholder is restored to, given the `restorable` values.
fn are_restored_by(contents: &Contents, restorable: &[ValueId], held: &[&Arc<Value>]) -> bool {
    let latest: FxHashMap<&[u8], ValueId> =
        restorable.iter().filter_map(|id| Some((&*contents.values.get(id)?.placeholder, *id))).collect();
    held.iter().all(|value| latest.get(&*value.placeholder) == Some(&value.id))
}
