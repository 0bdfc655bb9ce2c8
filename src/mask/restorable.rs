//! The values that one path may restore. This finds their placeholders in the view's bytes, and the values themselves in
//! real bytes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::backing::{Errno, Io};
use crate::detect::Span;
use crate::secret::Secret;
use crate::store::{Store, TextId, Value, ValueId};

/// How many bytes on each side of an occurrence go into its hash.
pub(super) const AROUND: usize = 16;

/// A shorter placeholder would turn up in ordinary text.
pub(super) const SHORTEST: usize = 4;

/// A shorter placeholder turns up by chance in a few gigabytes of base64.
const UNMISTAKABLE: usize = 8;

/// The stored form of a masked span of the file at `path`.
pub(super) fn value(store: &Store, path: &Path, span: &Span, secret: Secret) -> Value {
    Value {
        id: ValueId(store.hash(&[path.as_os_str().as_bytes(), &span.placeholder, secret.expose()])),
        origin: path.to_owned(),
        placeholder: span.placeholder.to_vec(),
        secret,
        rule: span.rule.clone(),
        strong: span.strong,
        quiet: false,
        time: jiff::Timestamp::now(),
        text: TextId::default(),
        whole: false,
    }
}

pub(super) fn span(start: u64, value: &Value) -> Span {
    let (placeholder, rule) = (value.placeholder.as_slice().into(), value.rule.clone());
    Span { start, placeholder, rule, strong: value.strong, value_hash: 0 }
}

/// A place where a stored value stands in a file.
#[derive(Clone)]
pub(super) struct Occurrence {
    pub start: u64,
    pub value: Arc<Value>,
    /// For a guessable value, the hash of it with the bytes around it.
    pub hash: Option<u64>,
}

/// A placeholder in the view's bytes.
pub(super) struct Sighting {
    pub start: u64,
    pub value: Arc<Value>,
    /// A hash of it with the bytes before it. Those after it may not have been written yet.
    place: u64,
    /// It is short and stands in a run of base64, so it is taken for chance.
    is_chance: bool,
}

impl Sighting {
    fn exact_place(&self) -> u64 {
        xxh3_64_with_seed(&self.start.to_le_bytes(), self.place)
    }
}

/// The places of a file where the usual rule would make an unchanged save change a byte. The usual rule is that a
/// placeholder is restored unless it looks like chance.
pub(super) struct Exceptions(pub BTreeSet<u64>);

impl Exceptions {
    /// Whether this placeholder is to be restored.
    pub fn allow(&self, found: &Sighting) -> bool {
        found.is_chance == (self.0.contains(&found.place) || self.0.contains(&found.exact_place()))
    }

    /// Learns from a content as it is. Each of its placeholders comes with whether a value is behind it.
    pub fn learn(&mut self, seen: &[(Sighting, bool)]) {
        let (usual, unusual): (Vec<_>, Vec<_>) =
            seen.iter().partition(|(found, is_masked)| found.is_chance != *is_masked);
        self.0.retain({
            let outdated: FxHashSet<u64> = usual.iter().flat_map(|(it, _)| [it.place, it.exact_place()]).collect();
            move |place| !outdated.contains(place)
        });
        // Only its offset tells a place from another with the same text before it.
        let usual: FxHashSet<u64> = usual.iter().map(|(found, _)| found.place).collect();
        self.0
            .extend(unusual.iter().map(|(it, _)| if usual.contains(&it.place) { it.exact_place() } else { it.place }));
    }
}

/// A search for the values' placeholders, or for their secrets.
struct Search {
    automaton: AhoCorasick,
    /// For each pattern, the values that have it, in their order.
    values: Vec<Vec<Arc<Value>>>,
}

impl Search {
    fn new(values: &[Arc<Value>], kind: MatchKind, side: fn(&Value) -> &[u8]) -> Io<Self> {
        let mut groups: FxHashMap<&[u8], Vec<Arc<Value>>> = FxHashMap::default();
        for value in values.iter().filter(|value| side(value).len() >= SHORTEST) {
            groups.entry(side(value)).or_default().push(value.clone());
        }
        let automaton = AhoCorasick::builder().match_kind(kind).build(groups.keys()).map_err(|_| Errno::NOMEM)?;
        Ok(Self { automaton, values: groups.into_values().collect() })
    }

    /// The values that have just these bytes.
    fn having(&self, bytes: &[u8]) -> &[Arc<Value>] {
        let whole = |found: &aho_corasick::Match| found.len() == bytes.len();
        let found = match self.automaton.match_kind() {
            MatchKind::Standard => self.automaton.find_overlapping_iter(bytes).find(whole),
            _ => self.automaton.find(bytes).filter(whole),
        };
        found.map_or(&[], |found| &self.values[found.pattern()])
    }
}

pub(super) struct Restorable {
    pub longest: usize,
    pub any_guessable: bool,
    by_id: FxHashMap<ValueId, Arc<Value>>,
    placeholders: Search,
    secrets: Search,
}

impl Restorable {
    /// Where two values share a placeholder, the later is restored.
    pub fn new(values: Vec<Arc<Value>>) -> Io<Self> {
        Ok(Self {
            longest: values.iter().map(|value| value.placeholder.len()).max().unwrap_or(0),
            any_guessable: values.iter().any(|value| value.guessable()),
            placeholders: Search::new(&values, MatchKind::LeftmostLongest, |value| &value.placeholder)?,
            secrets: Search::new(&values, MatchKind::Standard, |value| value.secret.expose())?,
            by_id: values.into_iter().map(|value| (value.id, value)).collect(),
        })
    }

    pub fn get(&self, id: ValueId) -> Option<&Arc<Value>> {
        self.by_id.get(&id)
    }

    /// The value that `placeholder` is restored to.
    pub fn by_placeholder(&self, placeholder: &[u8]) -> Option<&Arc<Value>> {
        self.placeholders.having(placeholder).last()
    }

    /// The values with the same secret as `value` whose placeholders are restored to it.
    pub fn alike<'a>(&'a self, value: &Value) -> impl Iterator<Item = &'a Arc<Value>> + use<'a> {
        let is_restored =
            |it: &&Arc<Value>| self.by_placeholder(&it.placeholder).is_some_and(|by| by.secret == it.secret);
        self.secrets.having(value.secret.expose()).iter().filter(is_restored)
    }

    /// Whether a search for these values has found each guessable one of `other`, or with `all`, each one.
    pub fn covers(&self, other: &Self, all: bool) -> bool {
        let is_new = |value: &Arc<Value>| match all {
            true => self.get(value.id).is_none(),
            false => value.guessable() && self.secrets.having(value.secret.expose()).is_empty(),
        };
        !other.by_id.values().any(is_new)
    }

    /// The intact placeholders in `view`, which is the file from `offset` on, in order.
    pub fn sightings(&self, view: &[u8], offset: u64) -> impl Iterator<Item = Sighting> {
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_\r\n".contains(byte);
        self.placeholders.automaton.find_iter(view).filter_map(move |found| {
            let run = found.start().checked_sub(UNMISTAKABLE).map(|from| &view[from..found.start()]);
            Some(Sighting {
                start: offset + found.start() as u64,
                value: self.placeholders.values[found.pattern()].last()?.clone(),
                place: xxh3_64(&view[found.start().saturating_sub(AROUND)..found.end()]),
                is_chance: found.len() < UNMISTAKABLE && run.is_some_and(|run| run.iter().all(is_base64)),
            })
        })
    }

    /// How many bytes after its start decide an occurrence and its hash.
    pub fn reach(&self) -> u64 {
        (self.longest + AROUND) as u64
    }

    /// The occurrences that start in `starts`, in order. `real` is the file from `offset` on, and extends
    /// [`AROUND`] before and [`Self::reach`] after `starts` unless the file ends first.
    pub fn occurrences(&self, store: &Store, real: &[u8], offset: u64, starts: Range<u64>) -> Vec<Occurrence> {
        let mut all = Vec::new();
        for found in self.secrets.automaton.find_overlapping_iter(real) {
            let (start, alike) = (offset + found.start() as u64, &self.secrets.values[found.pattern()]);
            let value = &alike[alike.len() - 1];
            if starts.contains(&start) {
                let before = &real[found.start().saturating_sub(AROUND)..found.start()];
                let after = &real[found.end()..real.len().min(found.end() + AROUND)];
                let hash = value.guessable().then(|| store.hash(&[before, value.secret.expose(), after]));
                all.push(Occurrence { start, value: value.clone(), hash });
            }
        }
        all.sort_by_key(|occurrence| (occurrence.start, occurrence.value.placeholder.len()));
        all
    }
}

/// Finds occurrences in a file that arrives in pieces.
pub(super) struct Finder {
    pub restorable: Arc<Restorable>,
    window: Vec<u8>,
    offset: u64,
    /// Occurrences that start before this have been found.
    done: u64,
    found: Vec<Occurrence>,
}

impl Finder {
    /// The first piece starts at `offset`.
    pub fn new(restorable: Arc<Restorable>, offset: u64) -> Self {
        let done = if offset == 0 { 0 } else { offset + AROUND as u64 };
        Self { restorable, window: Vec::new(), offset, done, found: Vec::new() }
    }

    pub fn feed(&mut self, store: &Store, bytes: &[u8]) {
        if self.restorable.by_id.is_empty() {
            return;
        }
        self.window.extend_from_slice(bytes);
        let decided = (self.offset + self.window.len() as u64).saturating_sub(self.restorable.reach());
        if decided > self.done + AROUND as u64 {
            self.found.extend(self.restorable.occurrences(store, &self.window, self.offset, self.done..decided));
            let keep = decided - AROUND as u64;
            self.window.drain(..(keep - self.offset) as usize);
            (self.done, self.offset) = (decided, keep);
        }
    }

    pub fn finish(mut self, store: &Store) -> Vec<Occurrence> {
        self.found.extend(self.restorable.occurrences(store, &self.window, self.offset, self.done..u64::MAX));
        self.found
    }
}
