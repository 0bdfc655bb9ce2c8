//! The store in memory, and the changes that can be made to it.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::bindings::Bindings;
use super::format::{Binding, Inode, Key, Line, Record, TextId, Value, ValueId, Write};
use crate::secret::Secret;

/// Counts the lines that this process has read or written. Of two records, the one with the higher revision changed last.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) struct Revision(u64);

/// Everything in the store.
#[derive(Default)]
pub(crate) struct Contents {
    pub(super) key: [u8; 32],
    pub values: FxHashMap<ValueId, Arc<Value>>,
    pub texts: FxHashMap<TextId, Vec<u8>>,
    pub files: FxHashMap<Key, Arc<Record>>,
    /// For each holder, the record that named it last.
    pub(super) holders: FxHashMap<Inode, Key>,
    pub known: Vec<Secret>,
    pub bindings: Bindings,
    pub(super) revision: Revision,
    revisions: FxHashMap<Key, Revision>,
}

impl Contents {
    pub(super) fn apply(&mut self, line: Line) {
        self.revision.0 += 1;
        if let Line::File { at, .. } | Line::Write { at, .. } | Line::Wrote(at) = &line {
            self.revisions.insert(at.clone(), self.revision);
        }
        match line {
            Line::Store { key, .. } => {
                *self = Self { key: *blake3::hash(key.expose()).as_bytes(), revision: self.revision, ..Self::default() }
            }
            Line::Value(value) => {
                self.bindings.reserve(&value.placeholder);
                self.values.insert(value.id, value);
            }
            Line::Text { id, bytes } => drop(self.texts.insert(id, bytes)),
            Line::File { at, record } if record == Record::default() => drop(self.files.remove(&at)),
            Line::File { at, record } => {
                if let Some((inode, _)) = record.holder {
                    self.holders.insert(inode, at.clone());
                }
                self.files.insert(at, record.into());
            }
            Line::Write { at, write } => self.files.get_mut(&at).map_or((), |it| Arc::make_mut(it).begin(write)),
            Line::Wrote(at) => self.files.get_mut(&at).map_or((), |record| Arc::make_mut(record).finish()),
            Line::Known(secret) => self.known.push(secret),
            Line::Bound(binding) => self.bindings.add(binding),
        }
    }

    /// A copy of the record that is kept for `path` itself.
    pub fn at(&self, path: &Path) -> Record {
        self.files.get(&path.into()).map(|record| Record::clone(record)).unwrap_or_default()
    }

    /// The keys under which something may be known of the file `inode` at `path`, the most telling first.
    fn keys(&self, path: &Path, inode: Inode) -> impl Iterator<Item = Key> {
        let is_held = |key: &&Key| self.files.get(key).and_then(|it| it.holder).is_some_and(|(by, _)| by == inode);
        let path = Key::from(path);
        let held_elsewhere = self.holders.get(&inode).filter(is_held).cloned();
        let path = Some(path).filter(|path| Some(path) != held_elsewhere.as_ref());
        held_elsewhere.into_iter().chain([Key::Inode(inode)]).chain(path)
    }

    /// The record of the file `inode` at `path`, with the restorable values of every name that it is known by.
    pub fn record(&self, path: &Path, inode: Inode) -> Option<Arc<Record>> {
        if self.files.is_empty() {
            return None;
        }
        let mut records = self.keys(path, inode).filter_map(|key| self.files.get(&key));
        let mut merged = records.next()?.clone();
        records.for_each(|other| Arc::make_mut(&mut merged).inherit(other));
        Some(merged)
    }

    /// Whether any record of the file has changed since `revision`.
    pub fn has_changed(&self, path: &Path, inode: Inode, revision: Revision) -> bool {
        self.keys(path, inode).any(|key| self.revisions.get(&key).is_some_and(|last| *last > revision))
    }

    /// Whether the store has values for `path`, or has bound a placeholder there.
    pub fn has_values_at(&self, path: &Path) -> bool {
        self.bindings.any_at(path)
            || (!self.values.is_empty() && self.files.get(&path.into()).is_some_and(|it| !it.restorable.is_empty()))
    }

    pub fn resolve(&self, ids: &[ValueId]) -> Vec<Arc<Value>> {
        ids.iter().filter_map(|id| self.values.get(id).cloned()).collect()
    }
}

impl Record {
    /// Takes over what `other` knows of its path, as opposed to its file. This record's own values win.
    pub fn inherit(&mut self, other: &Self) {
        self.restorable = joined(&other.restorable, &self.restorable);
        self.exceptions.extend(&other.exceptions);
        self.bindings_before = self.bindings_before.max(other.bindings_before);
    }

    /// Whether the record matters even when no file is at its path.
    pub fn outlives_its_file(&self) -> bool {
        !self.restorable.is_empty() || self.bindings_before > 0
    }

    fn begin(&mut self, mut write: Write) {
        self.restorable.append(&mut write.restorable);
        // The same real bytes can come about with other spans: a right guess in a placeholder's place.
        self.exact = None;
        (self.torn, self.bindings_before) = (write.torn, write.bindings_before);
        self.coming = Some(write.occurrences);
    }

    fn finish(&mut self) {
        self.torn.clear();
        if let (Some(change), Some(list)) = (self.coming.take(), self.occurrences.first_mut()) {
            change.apply(list);
        }
    }
}

/// Both lists without repeats, in an order in which `later` wins.
pub(crate) fn joined(earlier: &[ValueId], later: &[ValueId]) -> Vec<ValueId> {
    let mut seen = FxHashSet::default();
    let mut all: Vec<ValueId> = earlier.iter().chain(later).rev().copied().filter(|&id| seen.insert(id)).collect();
    all.reverse();
    all
}

/// Changes that are stored together.
#[derive(Default)]
pub(crate) struct Batch {
    pub(super) lines: Vec<Line>,
    /// The lines must reach the disk before the change to the project that needs them. If other lines are lost in a
    /// power cut, more is masked and nothing else happens.
    pub(super) durable: bool,
}

impl Batch {
    pub fn value(&mut self, value: Arc<Value>) {
        self.lines.push(Line::Value(value));
        self.durable = true;
    }

    /// Adds a value unless the store has it.
    pub fn new_value(&mut self, contents: &Contents, value: &Arc<Value>) {
        if !contents.values.contains_key(&value.id) {
            self.value(value.clone());
        }
    }

    pub fn text(&mut self, id: TextId, bytes: Vec<u8>) {
        self.lines.push(Line::Text { id, bytes });
    }

    pub fn known(&mut self, secret: Secret) {
        self.lines.push(Line::Known(secret));
        self.durable = true;
    }

    pub fn bind(&mut self, binding: Binding) {
        self.lines.push(Line::Bound(binding));
    }

    /// Sets a file's whole record.
    pub fn file(&mut self, contents: &Contents, at: Key, record: Record) {
        let old = contents.files.get(&at).cloned().unwrap_or_default();
        if *old != record {
            self.durable |= !record.restorable.is_empty() && old.restorable != record.restorable;
            self.lines.push(Line::File { at, record });
        }
    }

    /// Says that a write to the file is about to begin. This costs only as much as the write changes.
    pub fn write(&mut self, at: Key, write: Write) {
        self.durable |= !write.restorable.is_empty();
        self.lines.push(Line::Write { at, write });
    }

    /// Says that the write is over.
    pub fn wrote(&mut self, at: Key) {
        self.lines.push(Line::Wrote(at));
    }
}
