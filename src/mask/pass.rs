//! One pass over a file's real bytes. It joins what the rules find with what the store says must stay masked.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::blocks::{self, BLOCK};
use super::naming::{self, Source};
use super::passwords::{self, GUESSED, PasswordSearch};
use super::restorable::{self, Finder, Occurrence, Restorable, SHORTEST};
use super::spans::filler;
use crate::backing::Io;
use crate::detect::{self, Engine, Scanner, Span};
use crate::fault::Answer;
use crate::store::{OccurrenceHash, Record, Store, Value, ValueId};

/// A write that is cut short ends at a multiple of this.
pub(super) const SECTOR: u64 = 512;

pub(super) struct Scanned {
    pub spans: Vec<Span>,
    pub blocks: Vec<u64>,
    /// A hash of the whole content.
    pub digest: u64,
    /// Every copy of a human password, whether or not it is among the spans.
    pub passwords: Vec<Span>,
}

/// What the store knows of the file, and the search for its values.
struct Stored {
    record: Arc<Record>,
    finder: Finder,
    /// The bytes at each place that a write may have left in part.
    torn: Vec<(u64, Arc<Value>, Vec<u8>)>,
}

/// What looks at each byte of a content without the store's help.
#[derive(Clone, Default)]
pub(super) struct Searches {
    pub scanners: Vec<Scanner>,
    pub passwords: Option<PasswordSearch>,
    /// The engine, if its baseline has values for the content's path.
    pub baseline: Option<Engine>,
}

pub(super) struct Pass<'a> {
    store: &'a Store,
    searches: Searches,
    stored: Option<Stored>,
    blocks: Vec<u64>,
    length: u64,
}

/// What is being scanned.
pub(super) enum Content {
    /// A version from git's history, or another content that is in no file.
    InMemory,
    /// A file. An earlier scan has found these spans before this offset, and they stand.
    File(Vec<Span>, u64),
}

impl<'a> Pass<'a> {
    /// A pass that applies the rules and nothing else. The scanners have already seen the blocks with these hashes.
    pub fn new(store: &'a Store, searches: Searches, blocks: Vec<u64>) -> Self {
        Self { store, searches, stored: None, length: (blocks.len() * BLOCK) as u64, blocks }
    }

    /// Also applies what the store says of the file. `history` are the values that its path has shown, and `from`
    /// is the offset of the first bytes to come.
    pub fn with_record(mut self, record: Option<Arc<Record>>, mut history: Vec<Arc<Value>>, from: u64) -> Io<Self> {
        let Some(record) = record else { return Ok(self) };
        history.extend(self.store.cached().resolve(&record.restorable));
        let restorable = Arc::new(Restorable::new(history)?);
        let torn = record.torn.iter().filter(|(start, _)| *start >= from);
        let torn = torn.filter_map(|&(start, id)| Some((start, restorable.get(id)?.clone(), Vec::new()))).collect();
        self.stored = Some(Stored { torn, record, finder: Finder::new(restorable, from) });
        Ok(self)
    }

    /// The scanners as they are now, to go on from here when the file has grown.
    pub fn checkpoint(&self) -> Searches {
        self.searches.clone()
    }

    /// Takes the bytes at `offset`. Every piece but the last is a whole number of blocks. One that the scanners have seen
    /// already is only searched for stored values.
    pub fn feed(&mut self, offset: u64, bytes: &[u8]) {
        if offset >= self.length {
            self.blocks.extend(bytes.chunks(BLOCK).map(|block| blocks::hash(self.store, block)));
            self.searches.scanners.iter_mut().for_each(|scanner| scanner.feed(bytes));
            self.searches.passwords.iter_mut().for_each(|search| search.feed(bytes));
            self.length += bytes.len() as u64;
        }
        if let Some(stored) = &mut self.stored {
            stored.finder.feed(self.store, bytes);
            for (start, value, seen) in &mut stored.torn {
                let clip = |at: u64| (at.saturating_sub(offset) as usize).min(bytes.len());
                seen.extend_from_slice(&bytes[clip(*start)..clip(*start + value.placeholder.len() as u64)]);
            }
        }
    }

    /// The hashes of the blocks so far.
    pub fn blocks(&self) -> &[u64] {
        &self.blocks
    }

    /// A hash of the whole content so far.
    pub fn digest(&self) -> u64 {
        blocks::digest(self.length, self.blocks.iter().copied())
    }

    /// What the rules have found, with the placeholders that the detector proposes.
    pub fn findings(&mut self) -> Scanned {
        let (digest, blocks) = (self.digest(), std::mem::take(&mut self.blocks));
        let Searches { scanners, passwords, .. } = std::mem::take(&mut self.searches);
        let mut spans: Vec<Span> = scanners.into_iter().flat_map(Scanner::finish).collect();
        spans.sort_by_key(|span| span.start);
        let may_be_guess = self.stored.as_ref().is_some_and(|stored| stored.record.own.contains(&GUESSED));
        let are_masked = !may_be_guess && passwords.as_ref().is_some_and(|search| !search.is_installed);
        let passwords = passwords.map(PasswordSearch::finish).unwrap_or_default();
        if are_masked && !passwords.is_empty() {
            spans.extend(passwords::outside_of(&spans, passwords.clone()));
            spans.sort_by_key(|span| span.start);
        }
        Scanned { spans, blocks, digest, passwords }
    }

    /// The masked spans of the content at `path`.
    pub fn finish(mut self, path: &Path, content: Content) -> Answer<Scanned> {
        let baseline = self.searches.baseline.take();
        let Scanned { spans: found, blocks, digest, passwords } = self.findings();
        let mut spans: Vec<(Span, Source)> = found.into_iter().map(|span| (span, Source::Rules)).collect();
        let restorable = self.stored.as_ref().map(|stored| stored.finder.restorable.clone());
        let mut too_old = self.stored.as_ref().map_or(0, |stored| stored.record.bindings_before);
        let stored_ids = self.stored.iter().flat_map(|stored| stored.record.restorable.iter().copied()).collect();
        if let Some(stored) = self.stored {
            stored.apply(self.store, &stored_ids, &mut spans, digest, self.length);
        }
        if let Some((engine, restorable)) = baseline.zip(restorable.as_ref()) {
            // The store goes on masking a value that it took in before the user accepted it. One that the agent has brought
            // from another file is not shown, since that would tell that the two are equal.
            let is_accepted = |value: &Arc<Value>| value.origin == path && engine.accepts(path, value.secret.expose());
            spans.retain(|(span, source)| {
                *source != Source::Named || !restorable.by_placeholder(&span.placeholder).is_some_and(is_accepted)
            });
        }
        match content {
            Content::InMemory => too_old = 0,
            Content::File(earlier, end) => {
                spans.retain(|(span, _)| span.end() > end);
                spans.extend(earlier.into_iter().map(|span| (span, Source::Named)));
            }
        }
        // A wrong guess that has been stored gets a new placeholder when it is written again, so a right one must too.
        let still_counts = |placeholder: &[u8], source: Source| {
            let value = restorable.as_ref().and_then(|restorable| restorable.by_placeholder(placeholder));
            value.is_some_and(|value| source != Source::Guess || !stored_ids.contains(&value.id))
        };
        let spans = naming::name(self.store, path, joined(spans, digest), too_old, still_counts)?;
        Ok(Scanned { spans, blocks, digest, passwords })
    }
}

impl Stored {
    /// Takes the agent's own secrets out of the sorted `spans` that the rules have found, and adds the stored values.
    fn apply(
        self,
        store: &Store,
        stored: &FxHashSet<ValueId>,
        spans: &mut Vec<(Span, Source)>,
        digest: u64,
        length: u64,
    ) {
        let (record, restorable) = (self.record, self.finder.restorable.clone());
        if let Some(exact) = record.exact.as_ref().filter(|exact| exact.digest == digest) {
            spans.retain(|(span, _)| exact.own.binary_search(&(span.start, span.end())).is_err());
            let masked =
                exact.masked.iter().filter_map(|&(start, id)| Some(restorable::span(start, restorable.get(id)?)));
            return spans.extend(masked.map(|span| (span, Source::Named)));
        }
        let own: FxHashSet<u64> = record.own.iter().copied().collect();
        spans.retain(|(span, _)| !(may_be_own(span) && own.contains(&xxh3_64(&span.placeholder))));

        let occurrences = as_recorded(self.finder.finish(store), &record);
        let mut used: FxHashSet<ValueId> =
            occurrences.iter().filter_map(|(_, recorded)| recorded.as_ref()?.2).collect();
        let (mut kept, mut left_over) = (Vec::new(), FxHashMap::default());
        for (Occurrence { start, value, .. }, recorded) in occurrences {
            let by_rule = spans.binary_search_by_key(&start, |(span, _)| span.start).ok();
            let by_rule = by_rule.filter(|&index| spans[index].0.placeholder.len() == value.placeholder.len());
            let is_stored = |it: &&Arc<Value>| stored.contains(&it.id) && it.secret == value.secret;
            let chosen = match recorded {
                Some(OccurrenceHash(_, false, _)) => {
                    by_rule.inspect(|&index| spans[index].1 = Source::Guess);
                    continue;
                }
                Some(OccurrenceHash(_, true, Some(id))) if restorable.get(id).is_some() => restorable.get(id),
                // The rules' own strong placeholder is the one that git's copy of this content has.
                _ if by_rule.is_some_and(|index| value.strong && spans[index].0.strong) => continue,
                // It has moved, or the user has added it. It takes a placeholder of its value that is not in use, or a new
                // one if the rules find it, and otherwise one that is in use.
                _ => {
                    let proposed = by_rule.and_then(|index| restorable.by_placeholder(&spans[index].0.placeholder));
                    let others = left_over.entry(value.id).or_insert_with(|| restorable.alike(&value));
                    let unused = proposed.into_iter().chain(others).find(|it| is_stored(it) && used.insert(it.id));
                    unused.or_else(|| restorable.alike(&value).find(is_stored).filter(|_| by_rule.is_none()))
                }
            };
            match chosen {
                Some(chosen) => kept.push((restorable::span(start, chosen), Source::Named)),
                // Its placeholder is restored to another value, so it needs a new one.
                None if by_rule.is_none() && stored.contains(&value.id) => kept
                    .push((filler(start..start + value.placeholder.len() as u64, value.rule.clone()), Source::Remnant)),
                None => {}
            }
        }
        spans.append(&mut kept);
        let fragments = self.torn.iter().flat_map(|(start, value, seen)| fragments(*start, value, seen, length));
        spans.extend(fragments.map(|span| (span, Source::Remnant)));
    }
}

/// Whether a secret that the agent wrote stays readable wherever in its file it moves to. A weak one does not, or the
/// agent could fill a file with guesses and so unmask the password that the user adds later.
pub(super) fn may_be_own(span: &Span) -> bool {
    span.strong && &*span.rule != detect::KNOWN_RULE
}

/// Each occurrence, with what the record says of it. Where that is in doubt, it says that the occurrence is masked.
fn as_recorded(occurrences: Vec<Occurrence>, record: &Record) -> Vec<(Occurrence, Option<OccurrenceHash>)> {
    let group = |list: Vec<OccurrenceHash>| {
        let mut groups: FxHashMap<u64, (Vec<OccurrenceHash>, bool)> = FxHashMap::default();
        for recorded in list {
            let (alike, any_masked) = groups.entry(recorded.0).or_default();
            alike.push(recorded);
            *any_masked |= recorded.1;
        }
        groups
    };
    let states: Vec<_> = record.possible_occurrences().map(group).collect();
    let mut totals: FxHashMap<u64, usize> = FxHashMap::default();
    occurrences.iter().filter_map(|found| found.hash).for_each(|hash| *totals.entry(hash).or_default() += 1);

    let mut seen: FxHashMap<u64, usize> = FxHashMap::default();
    let mut recorded = |hash: u64| {
        let index = *seen.entry(hash).and_modify(|index| *index += 1).or_default();
        let alike = || states.iter().filter_map(|state| state.get(&hash));
        // Occurrences with the same surroundings are told apart by their order, while their number is the same.
        let in_step = alike().filter(|(list, _)| list.len() == totals[&hash]).map(|(list, _)| list[index]);
        let any_masked =
            || alike().map(|(_, any_masked)| OccurrenceHash(hash, *any_masked, None)).max_by_key(|it| it.1);
        in_step.max_by_key(|it| it.1).or_else(any_masked)
    };
    occurrences.into_iter().map(|found| (found.hash.and_then(&mut recorded), found)).map(|(a, b)| (b, a)).collect()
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

/// Sorted, disjoint spans that cover all of `all`, in a content with this `digest`.
fn joined(mut all: Vec<(Span, Source)>, digest: u64) -> Vec<(Span, Source)> {
    let is_by_rules = |source: Source| matches!(source, Source::Rules | Source::Guess);
    all.sort_by_key(|(span, source)| (span.start, std::cmp::Reverse(span.end()), is_by_rules(*source)));
    let mut spans: Vec<(Span, Source)> = Vec::new();
    for (span, source) in all {
        match spans.last_mut().filter(|(last, _)| last.end() > span.start) {
            None => spans.push((span, source)),
            Some((last, _)) if (last.start, last.end()) == (span.start, span.end()) => {
                last.value_hash |= span.value_hash
            }
            Some((last, source)) if !is_by_rules(*source) && last.end() >= span.end() => {}
            // A hash of the agent's text together with a weak value would let it test guesses.
            Some(last) => {
                *last = (filler(last.0.start..last.0.end().max(span.end()), last.0.rule.clone()), Source::Remnant)
            }
        }
    }
    // A remnant is no value that could be recognised again, so its placeholder holds for this content alone.
    let remnants = spans.iter_mut().filter(|(_, source)| *source == Source::Remnant);
    remnants.for_each(|(span, _)| span.value_hash = xxh3_64_with_seed(&span.start.to_le_bytes(), digest));
    spans
}
