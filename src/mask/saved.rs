//! The values of a file that is being edited, once they are safe in the store, and the store's record of that file.
//!
//! The record is written before and after each change. Whenever the daemon is killed, the next scan can therefore tell
//! from it which occurrences of the values must stay masked, even if the agent has removed the text that gave them away.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::open_file::OpenFile;
use super::pass::SECTOR;
use super::restorable::{self, Finder, Occurrence, Restorable};
use super::spans::overlay;
use crate::backing::{self, Errno, Stat};
use crate::detect::Span;
use crate::fault::{Answer, Fault};
use crate::secret::Secret;
use crate::store::{self, Batch, Contents, Inode, Key, OccurrenceHash, TextId, Value, ValueId};

/// Up to this size, the store keeps a masked copy of the whole file, so that `review` can bring it back.
const WHOLE_TEXT: u64 = 64 << 10;

/// Of a larger file, the store keeps this much of the line on each side of a value.
const LINE_TEXT: u64 = 200;

/// A value, and the offset at which it stands.
pub(super) type Placed = (u64, Arc<Value>);

/// The offset and hash of each occurrence of a guessable value, masked or not.
pub(super) type Occurrences = Vec<(u64, OccurrenceHash)>;

/// What a write is about to do to the values of its file.
pub(super) struct Effect {
    /// The indices of the spans that it overwrites or damages.
    pub dropped: Range<usize>,
    pub restored: Vec<Placed>,
    pub occurrences: Occurrences,
}

pub(super) struct Saved {
    pub restorable: Arc<Restorable>,
    /// The value behind each masked span.
    pub placed: Vec<Placed>,
    pub occurrences: Occurrences,
    /// The record's restorable values as last stored. If they differ now, another process has changed them.
    stored: Vec<ValueId>,
}

fn hashes_of(found: Vec<Occurrence>, is_masked: impl Fn(u64, usize) -> bool) -> Occurrences {
    let hashed =
        |it: Occurrence| Some((it.start, OccurrenceHash(it.hash?, is_masked(it.start, it.value.placeholder.len()))));
    found.into_iter().filter_map(hashed).collect()
}

/// Whether a masked span has this start and length.
pub(super) fn is_placed(placed: &[Placed], start: u64, length: usize) -> bool {
    placed.binary_search_by_key(&start, |(at, _)| *at).is_ok_and(|index| placed[index].1.placeholder.len() == length)
}

impl Saved {
    /// Saves the values behind the `spans` of the file's first `size` bytes. `earlier` is what the last edit left, if
    /// the file has not been scanned since.
    pub fn new(
        file: &OpenFile,
        stat: &Stat,
        (spans, size): (&[Span], u64),
        earlier: Option<Box<Self>>,
    ) -> Answer<Box<Self>> {
        let store = &file.masker.store;
        let contents = store.current()?;
        let stored = contents.record(file.path, stat.id.into()).map(|record| record.restorable).unwrap_or_default();
        let mut values = contents.resolve(&stored);
        drop(contents);
        let history = file.masker.history_of(file.path);
        let mut texts = Vec::new();
        let placed = match earlier {
            Some(same) if same.stored == stored && history.iter().all(|it| same.restorable.get(it.id).is_some()) => {
                return Ok(same);
            }
            Some(earlier) => earlier.placed,
            None => values_behind(file, (spans, size), &values, &mut texts)?,
        };
        values.splice(0..0, history);
        values.extend(placed.iter().map(|(_, value)| value.clone()));
        let restorable = Arc::new(Restorable::new(values)?);
        let mut finder = Finder::new(restorable.clone());
        if restorable.any_guessable {
            file.allow_reading(size)?;
            file.each_chunk(0..size, |_, chunk| finder.feed(store, chunk))?;
        }
        let occurrences = hashes_of(finder.finish(store), |start, length| is_placed(&placed, start, length));
        let mut saved = Box::new(Self { restorable, placed, occurrences, stored });
        saved.record(file, stat, None, texts)?;
        Ok(saved)
    }

    /// The occurrences, with those that start in `starts` found anew in `real`, which is the file from `offset` on.
    pub fn occurrences_after(
        &self,
        file: &OpenFile,
        (real, offset): (&[u8], u64),
        starts: Range<u64>,
        is_masked: impl Fn(u64, usize) -> bool,
    ) -> Occurrences {
        let mut all = self.occurrences.clone();
        if self.restorable.any_guessable {
            let found = self.restorable.occurrences(&file.masker.store, real, offset, starts.clone());
            let index = |at: u64| self.occurrences.partition_point(|(start, _)| *start < at);
            all.splice(index(starts.start)..index(starts.end), hashes_of(found, is_masked));
        }
        all
    }

    /// Stores the file's record: as the file is, or as it may be found at any moment of the `coming` write.
    pub fn record(
        &mut self,
        file: &OpenFile,
        stat: &Stat,
        coming: Option<&Effect>,
        texts: Vec<(TextId, Vec<u8>)>,
    ) -> Answer<()> {
        let restored = coming.map_or(&[][..], |effect| &effect.restored);
        let held: Vec<&Arc<Value>> = self.placed.iter().chain(restored).map(|(_, value)| value).collect();
        let states = [&self.occurrences].into_iter().chain(coming.map(|effect| &effect.occurrences));
        let states = states.filter(|_| self.restorable.any_guessable);
        let occurrences = states.map(|state| state.iter().map(|(_, hash)| *hash).collect()).collect();
        let touched = coming.iter().flat_map(|effect| self.placed[effect.dropped.clone()].iter().chain(restored));
        let crosses =
            |(start, value): &&Placed| start / SECTOR != (start + value.placeholder.len() as u64 - 1) / SECTOR;
        let torn = touched.filter(crosses).map(|(start, value)| (*start, value.id)).collect();

        let update = |contents: &Contents, batch: &mut Batch| {
            texts.into_iter().for_each(|(id, text)| batch.text(id, text));
            held.iter().for_each(|value| batch.new_value(contents, value));
            let mut record = contents.record(file.path, stat.id.into()).unwrap_or_default();
            if !are_restored_by(contents, &record.restorable, &held) {
                record.restorable = store::joined(&record.restorable, &Vec::from_iter(held.iter().map(|it| it.id)));
            }
            record.holder = match record.holder {
                _ if !held.is_empty() => Some((stat.id.into(), stat.permissions())),
                // The file that was here must not be taken for this one.
                Some((inode, mode)) if inode != stat.id.into() => Some((Inode::NONE, mode)),
                same => same,
            };
            (record.occurrences, record.torn) = (occurrences, torn);
            if coming.is_some() {
                // The same real bytes can come about with other spans: a right guess in a placeholder's place.
                record.exact = None;
            }
            let restorable = record.restorable.clone();
            if stat.nlink > 1 && !held.is_empty() {
                batch.file(contents, Key::Inode(stat.id.into()), record.clone());
            }
            // An unlinked file no longer speaks for its path.
            if stat.nlink > 0 && !restorable.is_empty() {
                batch.file(contents, file.path.into(), record);
            }
            restorable
        };
        self.stored = file.masker.store.update(update)?;
        Ok(())
    }
}

/// The value behind each span: one of `stored` if it is there already, or a new one, whose text is added to `texts`.
fn values_behind(
    file: &OpenFile,
    (spans, size): (&[Span], u64),
    stored: &[Arc<Value>],
    texts: &mut Vec<(TextId, Vec<u8>)>,
) -> Answer<Vec<Placed>> {
    let store = &file.masker.store;
    let known: FxHashMap<(&[u8], &[u8]), &Arc<Value>> =
        stored.iter().map(|value| ((&*value.placeholder, value.secret.expose()), value)).collect();
    let whole = size <= WHOLE_TEXT;
    let mut placed = Vec::new();
    for span in spans {
        let secret = Secret::new(backing::read_range(file.fd, span.start..span.end())?);
        if secret.expose().len() != span.placeholder.len() {
            return Err(Fault::new(Errno::BUSY, "another process has just cut the file short"));
        }
        if let Some(&value) = known.get(&(&*span.placeholder, secret.expose())) {
            placed.push((span.start, value.clone()));
            continue;
        }
        if !whole || texts.is_empty() {
            let range = if whole { 0..size } else { span.start.saturating_sub(LINE_TEXT)..span.end() + LINE_TEXT };
            let mut text = backing::read_range(file.fd, range.clone())?;
            overlay(spans, range.start, &mut text);
            if !whole {
                let at = ((span.start - range.start) as usize).min(text.len());
                text.truncate(memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |end| at + end + 1));
                text.drain(..memchr::memrchr(b'\n', &text[..at]).map_or(0, |end| end + 1));
            }
            texts.push((TextId(store.hash(&[&text])), text));
        }
        let text = texts.last().map(|(id, _)| *id).unwrap_or_default();
        placed.push((span.start, Arc::new(Value { text, whole, ..restorable::value(store, file.path, span, secret) })));
    }
    Ok(placed)
}

/// Whether each of `held` is already the value that its placeholder is restored to, given the `restorable` values.
fn are_restored_by(contents: &Contents, restorable: &[ValueId], held: &[&Arc<Value>]) -> bool {
    let latest: FxHashMap<&[u8], ValueId> =
        restorable.iter().filter_map(|id| Some((&*contents.values.get(id)?.placeholder, *id))).collect();
    held.iter().all(|value| latest.get(&*value.placeholder) == Some(&value.id))
}
