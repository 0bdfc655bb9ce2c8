//! One pass over a file's real bytes. It joins what the rules find with what the store says must stay masked.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::blocks::{self, BLOCK};
use super::restorable::{self, Finder, Occurrence, Restorable, SHORTEST};
use super::spans::filler;
use crate::backing::Io;
use crate::detect::{self, Scanner, Span};
use crate::store::{OccurrenceHash, Record, Store, Value, ValueId};

/// A write that is cut short ends at a multiple of this.
pub(super) const SECTOR: u64 = 512;

/// Why a span is masked.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Rules,
    Stored(ValueId),
    /// It holds a part of a value, or several that overlap.
    Remnant,
}

pub(super) struct Scanned {
    pub spans: Vec<Span>,
    pub blocks: Vec<u64>,
    /// A hash of the whole content.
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
    store: &'a Store,
    scanners: Vec<Scanner>,
    stored: Option<Stored>,
    blocks: Vec<u64>,
    length: u64,
}

impl<'a> Pass<'a> {
    /// A pass that applies the rules and nothing else. The scanners have already seen the blocks with these hashes.
    pub fn new(store: &'a Store, scanners: Vec<Scanner>, blocks: Vec<u64>) -> Self {
        Self { store, scanners, stored: None, length: (blocks.len() * BLOCK) as u64, blocks }
    }

    /// Also applies what the store says of the file.
    pub fn with_record(mut self, record: Option<Record>) -> Io<Self> {
        let Some(record) = record else { return Ok(self) };
        let values = self.store.cached().resolve(&record.restorable);
        let restorable = Arc::new(Restorable::new(values)?);
        let torn = record.torn.iter().filter_map(|&(start, id)| Some((start, restorable.get(id)?.clone(), Vec::new())));
        self.stored = Some(Stored { torn: torn.collect(), record, finder: Finder::new(restorable) });
        Ok(self)
    }

    /// The scanners as they are now, to go on from here when the file has grown.
    pub fn checkpoint(&self) -> Vec<Scanner> {
        self.scanners.clone()
    }

    /// Every piece but the last is a whole number of blocks.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.blocks.extend(bytes.chunks(BLOCK).map(|block| blocks::hash(self.store, block)));
        self.scanners.iter_mut().for_each(|scanner| scanner.feed(bytes));
        if let Some(stored) = self.stored.as_mut().filter(|stored| !stored.record.restorable.is_empty()) {
            stored.finder.feed(self.store, bytes);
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

        let values = finder.restorable.clone();
        let exact = record.exact.as_ref().filter(|exact| exact.digest == digest);
        let mut kept: Vec<(Span, Source)> = Vec::new();
        if let Some(exact) = exact {
            found.retain(|span| exact.own.binary_search(&(span.start, span.end())).is_err());
            kept.extend(
                exact
                    .masked
                    .iter()
                    .filter_map(|&(start, id)| Some((restorable::span(start, values.get(id)?), Source::Stored(id)))),
            );
        } else {
            let own: FxHashSet<u64> = record.own.iter().copied().collect();
            found.retain(|span| !(may_be_own(span) && own.contains(&xxh3_64(&span.placeholder))));
            let occurrences = to_mask(finder.finish(self.store), &record.occurrences);
            kept.extend(
                occurrences
                    .iter()
                    .map(|found| (restorable::span(found.start, &found.value), Source::Stored(found.value.id))),
            );
            let fragments = torn.iter().flat_map(|(start, value, seen)| fragments(*start, value, seen, self.length));
            kept.extend(fragments.map(|span| (span, Source::Remnant)));
        }
        Scanned { spans: joined(found, kept, exact.is_some()), blocks: self.blocks, digest }
    }
}

/// Whether a secret that the agent wrote stays readable wherever in its file it moves to. A weak one does not, or the
/// agent could fill a file with guesses and so unmask the password that the user adds later.
pub(super) fn may_be_own(span: &Span) -> bool {
    span.strong && &*span.rule != detect::KNOWN_RULE
}

/// The occurrences to mask: all but those that the agent is known to have been shown, such as its own guesses.
fn to_mask(occurrences: Vec<Occurrence>, recorded: &[Vec<OccurrenceHash>]) -> Vec<Occurrence> {
    let group = |hashes: &Vec<OccurrenceHash>| {
        let mut groups: FxHashMap<u64, Vec<bool>> = FxHashMap::default();
        hashes.iter().for_each(|&OccurrenceHash(hash, masked)| groups.entry(hash).or_default().push(masked));
        groups
    };
    let states: Vec<_> = recorded.iter().map(group).collect();
    let mut totals: FxHashMap<u64, usize> = FxHashMap::default();
    occurrences.iter().filter_map(|found| found.hash).for_each(|hash| *totals.entry(hash).or_default() += 1);

    let mut seen: FxHashMap<u64, usize> = FxHashMap::default();
    let masked = |found: &Occurrence| {
        let Some(hash) = found.hash else { return true };
        let index = *seen.entry(hash).and_modify(|index| *index += 1).or_default();
        let alike: Vec<&Vec<bool>> = states.iter().filter_map(|state| state.get(&hash)).collect();
        // Occurrences with the same surroundings are told apart by their order, while their number is the same.
        let mut in_step = alike.iter().filter(|flags| flags.len() == totals[&hash]).peekable();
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

/// Sorted, disjoint spans that cover both lists, in which no placeholder stands for two values. `kept` come from the
/// store. If the file is `exact`ly as the agent left it, they keep their placeholders.
fn joined(found: Vec<Span>, mut kept: Vec<(Span, Source)>, exact: bool) -> Vec<Span> {
    kept.extend(found.into_iter().map(|span| (span, Source::Rules)));
    kept.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end())));

    let mut spans: Vec<(Span, Source)> = Vec::new();
    for (span, source) in kept {
        match spans.last_mut().filter(|(last, _)| last.end() > span.start) {
            None => spans.push((span, source)),
            // The rules' own placeholder is the one that git's copy of this content has.
            Some(last) if (last.0.start, last.0.end()) == (span.start, span.end()) => {
                if !exact && source == Source::Rules && last.1 != Source::Rules && last.0.strong == span.strong {
                    *last = (span, source);
                }
            }
            Some((last, Source::Stored(_) | Source::Remnant)) if last.end() >= span.end() => {}
            // A hash of the agent's text together with a weak value would let it test guesses.
            Some(last) => {
                *last = (filler(last.0.start..last.0.end().max(span.end()), last.0.rule.clone()), Source::Remnant)
            }
        }
    }

    let mut owners: FxHashMap<Box<[u8]>, Source> = FxHashMap::default();
    let mut order: Vec<usize> = (0..spans.len()).filter(|&index| !spans[index].0.strong).collect();
    order.sort_by_key(|&index| (spans[index].1 != Source::Rules) != exact);
    for index in order {
        let (span, source) = &mut spans[index];
        for attempt in span.start.. {
            match owners.entry(span.placeholder.clone()) {
                Entry::Vacant(free) => drop(free.insert(*source)),
                Entry::Occupied(taken) if taken.get() == source && matches!(source, Source::Stored(_)) => {}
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
