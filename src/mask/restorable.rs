//! The values that one path may restore. This finds their placeholders in the view's bytes, and the values themselves in
//! real bytes.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::backing::{Errno, Io};
use crate::detect::Span;
use crate::secret::Secret;
use crate::store::{Store, TextId, Value, ValueId};

/// How many bytes on each side of an occurrence go into its hash.
pub(super) const AROUND: usize = 16;

/// A shorter placeholder would turn up in ordinary text.
pub(super) const SHORTEST: usize = 4;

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
    Span { start, placeholder: value.placeholder.as_slice().into(), rule: value.rule.clone(), strong: value.strong }
}

/// A place where a stored value stands in a file.
#[derive(Clone)]
pub(super) struct Occurrence {
    pub start: u64,
    pub value: Arc<Value>,
    /// For a guessable value, the hash of it with the bytes around it.
    pub hash: Option<u64>,
}

/// A search for the values' placeholders, or for their secrets. Of two values with the same bytes, the later is found.
struct Search {
    automaton: AhoCorasick,
    values: Vec<Arc<Value>>,
}

impl Search {
    fn new(values: &[Arc<Value>], kind: MatchKind, side: fn(&Value) -> &[u8]) -> Io<Self> {
        let mut seen = FxHashSet::default();
        let distinct = values.iter().rev().filter(|value| side(value).len() >= SHORTEST && seen.insert(side(value)));
        let values: Vec<Arc<Value>> = distinct.cloned().collect();
        let automaton = AhoCorasick::builder().match_kind(kind).build(values.iter().map(|value| side(value)));
        Ok(Self { automaton: automaton.map_err(|_| Errno::NOMEM)?, values })
    }
}

pub(super) struct Restorable {
    /// Where two share a placeholder, the later is restored.
    values: Vec<Arc<Value>>,
    pub longest: usize,
    pub any_guessable: bool,
    by_id: FxHashMap<ValueId, usize>,
    placeholders: Search,
    secrets: Search,
}

impl Restorable {
    pub fn new(values: Vec<Arc<Value>>) -> Io<Self> {
        Ok(Self {
            longest: values.iter().map(|value| value.placeholder.len()).max().unwrap_or(0),
            any_guessable: values.iter().any(|value| value.guessable()),
            by_id: values.iter().enumerate().map(|(index, value)| (value.id, index)).collect(),
            placeholders: Search::new(&values, MatchKind::LeftmostLongest, |value| &value.placeholder)?,
            secrets: Search::new(&values, MatchKind::Standard, |value| value.secret.expose())?,
            values,
        })
    }

    pub fn get(&self, id: ValueId) -> Option<&Arc<Value>> {
        self.by_id.get(&id).map(|&index| &self.values[index])
    }

    /// The intact placeholders in the view's bytes, in order.
    pub fn placeholders_in<'a>(&'a self, view: &[u8]) -> impl Iterator<Item = (usize, &'a Arc<Value>)> {
        self.placeholders
            .automaton
            .find_iter(view)
            .map(|found| (found.start(), &self.placeholders.values[found.pattern()]))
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
            let (start, value) = (offset + found.start() as u64, &self.secrets.values[found.pattern()]);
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
    pub fn new(restorable: Arc<Restorable>) -> Self {
        Self { restorable, window: Vec::new(), offset: 0, done: 0, found: Vec::new() }
    }

    pub fn feed(&mut self, store: &Store, bytes: &[u8]) {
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
