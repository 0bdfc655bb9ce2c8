//! One pass over a file's real bytes: what the rules find, joined with what the store says must stay masked.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Masker;
use super::blocks::{self, BLOCK};
use super::rights::{self, Finder, Occurrence, Rights, SHORTEST};
use crate::backing::{Io, Stat};
use crate::detect::{self, Engine, Scanner, Span};
use crate::store::{Lock, Mark, Record, Value};

/// A write that is cut short ends at a multiple of this.
pub(super) const SECTOR: u64 = 512;

/// A weak span over `range`, for bytes that no one rule covers.
pub(super) fn filler(range: Range<u64>, rule: Arc<str>) -> Span {
    let placeholder = detect::weak_placeholder((range.end - range.start) as usize, range.start);
    Span { start: range.start, placeholder, rule, strong: false }
}

pub(super) struct Scanned {
    pub spans: Vec<Span>,
    pub blocks: Vec<u64>,
    pub digest: u64,
}

/// What the store knows of the file, and the search for its values.
struct Stored {
    record: Record,
    finder: Finder,
    /// The bytes at each place that a write may have left in part.
    torn: Vec<(u64, Arc<Value>, Vec<u8>)>,
}

pub(super) struct Pass<'a> {
    masker: &'a Masker,
    scanners: Vec<Scanner>,
    stored: Option<Stored>,
    blocks: Vec<u64>,
    length: u64,
    _lock: Option<Lock>,
}

impl<'a> Pass<'a> {
    /// A pass that applies the rules and nothing else.
    pub fn plain(masker: &'a Masker, scanners: Vec<Scanner>, blocks: Vec<u64>) -> Self {
        Self { masker, scanners, stored: None, length: (blocks.len() * BLOCK) as u64, blocks, _lock: None }
    }

    /// A pass over the file `stat` at `path`, or over a content that is in no file.
    /// `locked` tells that the caller holds the store's edit lock.
    pub fn new(masker: &'a Masker, engine: &Engine, path: &Path, stat: Option<&Stat>, locked: bool) -> Io<Self> {
        let twins = stat.map(|stat| masker.protected.twins(path, stat)).unwrap_or_default();
        let scanners = [path].into_iter().chain(twins.iter().map(AsRef::as_ref)).map(|name| engine.scanner(name));
        let mut pass = Self::plain(masker, scanners.collect(), Vec::new());

        let store = &masker.store;
        let look_up = |contents: &crate::store::Contents| {
            let record = match stat {
                Some(stat) => contents.record(path, stat.id.into()),
                None => contents.files.get(&path.into()).cloned(),
            };
            record.map(|record| (contents.resolve(&record.rights), record))
        };
        let mut known = look_up(&store.cached());
        if !locked && stat.is_some() && known.as_ref().is_some_and(|(values, _)| !values.is_empty()) {
            pass._lock = Some(store.edit_lock()?);
            known = look_up(&*store.current()?);
        }
        if let Some((values, record)) = known {
            let rights = Arc::new(Rights::new(values)?);
            let torn = record
                .torn
                .iter()
                .filter_map(|&(start, id)| Some((start, rights.get(id)?.clone(), Vec::new())))
                .collect();
            pass.stored = Some(Stored { record, finder: Finder::new(rights), torn });
        }
        Ok(pass)
    }

    /// Whether the result rests on the store's values.
    pub fn has_values(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| !stored.record.rights.is_empty())
    }

    /// The scanners as they are now, to go on from here when the file has grown.
    pub fn checkpoint(&self) -> Vec<Scanner> {
        self.scanners.clone()
    }

    /// Every piece but the last is a whole number of blocks.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.blocks.extend(bytes.chunks(BLOCK).map(|block| blocks::hash(self.masker, block)));
        self.scanners.iter_mut().for_each(|scanner| scanner.feed(bytes));
        if let Some(stored) = self.stored.as_mut().filter(|stored| !stored.record.rights.is_empty()) {
            stored.finder.feed(&self.masker.store, bytes);
            for (start, value, seen) in &mut stored.torn {
                let clip = |at: u64| (at.saturating_sub(self.length) as usize).min(bytes.len());
                seen.extend_from_slice(&bytes[clip(*start)..clip(*start + value.placeholder.len() as u64)]);
            }
        }
        self.length += bytes.len() as u64;
    }

    pub fn finish(self) -> Scanned {
        let digest =
            self.blocks.iter().fold(self.length, |digest, block| xxh3_64_with_seed(&block.to_le_bytes(), digest));
        let one_scanner = self.scanners.len() == 1;
        let mut found: Vec<Span> = self.scanners.into_iter().flat_map(Scanner::finish).collect();
        let Some(Stored { record, finder, torn }) = self.stored else {
            let spans = if one_scanner { found } else { joined(found, Vec::new(), false) };
            return Scanned { spans, blocks: self.blocks, digest };
        };

        let rights = finder.rights.clone();
        let exact = record.exact.as_ref().filter(|exact| exact.digest == digest);
        let mut kept: Vec<(Span, u64)> = Vec::new();
        if let Some(exact) = exact {
            found.retain(|span| exact.own.binary_search(&(span.start, span.end())).is_err());
            kept.extend(
                exact.masked.iter().filter_map(|&(start, id)| Some((rights::span(start, rights.get(id)?), id))),
            );
        } else {
            let own: FxHashSet<u64> = record.own.iter().copied().collect();
            found.retain(|span| !(may_be_own(span) && own.contains(&xxh3_64(&span.placeholder))));
            let occurrences = to_mask(finder.finish(&self.masker.store), &record.marks);
            kept.extend(occurrences.iter().map(|found| (rights::span(found.start, &found.value), found.value.id)));
            let fragments = torn.iter().flat_map(|(start, value, seen)| fragments(*start, value, seen, self.length));
            kept.extend(fragments.map(|span| (span, 0)));
        }
        Scanned { spans: joined(found, kept, exact.is_some()), blocks: self.blocks, digest }
    }
}

/// Whether a finding is exempt wherever in its file the agent's own value moves to. A weak one is not: a file of
/// guesses would unmask the password that the user later adds.
pub(super) fn may_be_own(span: &Span) -> bool {
    span.strong && &*span.rule != detect::KNOWN_RULE
}

/// The occurrences to mask: all but those that the agent is known to have been shown, such as its own guesses.
fn to_mask(occurrences: Vec<Occurrence>, recorded: &[Vec<Mark>]) -> Vec<Occurrence> {
    let group = |marks: &Vec<Mark>| {
        let mut groups: FxHashMap<u64, Vec<bool>> = FxHashMap::default();
        marks.iter().for_each(|&Mark(hash, masked)| groups.entry(hash).or_default().push(masked));
        groups
    };
    let states: Vec<_> = recorded.iter().map(group).collect();
    let mut totals: FxHashMap<u64, usize> = FxHashMap::default();
    occurrences.iter().filter_map(|found| found.mark).for_each(|mark| *totals.entry(mark).or_default() += 1);

    let mut seen: FxHashMap<u64, usize> = FxHashMap::default();
    let masked = |found: &Occurrence| {
        let Some(mark) = found.mark else { return true };
        let index = *seen.entry(mark).and_modify(|index| *index += 1).or_default();
        let alike: Vec<&Vec<bool>> = states.iter().filter_map(|state| state.get(&mark)).collect();
        // Occurrences with the same surroundings are told apart by their order, while their number is the same.
        let mut in_step = alike.iter().filter(|flags| flags.len() == totals[&mark]).peekable();
        match in_step.peek() {
            Some(_) => in_step.any(|flags| flags[index]),
            None => alike.is_empty() || alike.iter().any(|flags| flags.contains(&true)),
        }
    };
    occurrences.into_iter().filter(masked).collect()
}

/// The parts of `value` that an interrupted write has left at `start`, where the file now holds `seen`.
fn fragments(start: u64, value: &Value, seen: &[u8], length: u64) -> Vec<Span> {
    let secret = value.secret.expose();
    let mut spans = Vec::new();
    let mut from = 0;
    while seen != secret && from < seen.len() {
        let to = seen.len().min(from + (SECTOR - (start + from as u64) % SECTOR) as usize);
        if seen[from..to] == secret[from..to] {
            let end = length.min(start + to.max(from + SHORTEST) as u64);
            spans.push(filler((start + from as u64).min(end.saturating_sub(SHORTEST as u64))..end, value.rule.clone()));
        }
        from = to;
    }
    spans
}

/// Sorted, disjoint spans that cover both lists, in which no placeholder stands for two values.
/// `kept` come from the store, each with its value's id; with `exact`, they keep their placeholders.
fn joined(found: Vec<Span>, kept: Vec<(Span, u64)>, exact: bool) -> Vec<Span> {
    let mut all: Vec<(Span, Option<u64>)> = kept.into_iter().map(|(span, id)| (span, Some(id))).collect();
    all.extend(found.into_iter().map(|span| (span, None)));
    all.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end())));

    let mut spans: Vec<(Span, Option<u64>)> = Vec::new();
    for (span, id) in all {
        match spans.last_mut().filter(|(last, _)| last.end() > span.start) {
            None => spans.push((span, id)),
            // The rules' own placeholder is the one that git's copy of this content has.
            Some(last) if (last.0.start, last.0.end()) == (span.start, span.end()) => {
                if !exact && id.is_none() && last.1.is_some() && last.0.strong == span.strong {
                    *last = (span, None);
                }
            }
            Some((last, Some(_))) if last.end() >= span.end() => {}
            // A hash of the agent's text together with a weak value would let it test guesses.
            Some(last) => *last = (filler(last.0.start..last.0.end().max(span.end()), last.0.rule.clone()), Some(0)),
        }
    }

    let mut owners: FxHashMap<Box<[u8]>, Option<u64>> = FxHashMap::default();
    let mut order: Vec<usize> = (0..spans.len()).filter(|&index| !spans[index].0.strong).collect();
    order.sort_by_key(|&index| spans[index].1.is_some() != exact);
    for index in order {
        let (span, id) = &mut spans[index];
        for attempt in span.start.. {
            match owners.entry(span.placeholder.clone()) {
                Entry::Vacant(free) => drop(free.insert(*id)),
                Entry::Occupied(taken) if taken.get() == id && id.is_some_and(|id| id != 0) => {}
                // Only very short placeholders can run out.
                Entry::Occupied(_) if attempt - span.start > 1000 => {}
                Entry::Occupied(_) => {
                    span.placeholder = detect::weak_placeholder(span.placeholder.len(), attempt);
                    continue;
                }
            }
            break;
        }
    }
    spans.into_iter().map(|(span, _)| span).collect()
}
