//! Which value each weak placeholder stands for.
//!
//! A weak placeholder must not depend on its value, or guesses could be checked against it. So nothing in it says what it
//! stands for, and the store says so: from the moment that one is first shown, it is never given to another value.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::format::Binding;

/// Bindings are numbered in the order in which they were made, and are never removed.
#[derive(Default)]
pub(crate) struct Bindings {
    pub(super) all: Vec<Binding>,
    by_value: FxHashMap<u64, Vec<usize>>,
    /// A stored value may have a placeholder that was never bound. That is taken too, and has no number.
    by_placeholder: FxHashMap<Vec<u8>, Option<usize>>,
    paths: FxHashSet<u64>,
}

impl Binding {
    pub fn new(path: &Path, value: u64, placeholder: &[u8]) -> Self {
        Self { path: path_hash(path), value, placeholder: placeholder.to_vec() }
    }
}

fn path_hash(path: &Path) -> u64 {
    xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_bytes())
}

impl Bindings {
    pub(super) fn add(&mut self, binding: Binding) {
        self.by_value.entry(binding.value).or_default().push(self.all.len());
        self.by_placeholder.insert(binding.placeholder.clone(), Some(self.all.len()));
        self.paths.insert(binding.path);
        self.all.push(binding);
    }

    pub(super) fn reserve(&mut self, placeholder: &[u8]) {
        self.by_placeholder.entry(placeholder.to_vec()).or_default();
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn any_at(&self, path: &Path) -> bool {
        !self.paths.is_empty() && self.paths.contains(&path_hash(path))
    }

    /// What goes in [`super::Record::bindings_before`] when the agent changes the file at `path` now.
    pub fn made_before(&self, path: &Path) -> usize {
        if self.any_at(path) { self.count() } else { 0 }
    }

    pub fn is_taken(&self, placeholder: &[u8]) -> bool {
        self.by_placeholder.contains_key(placeholder)
    }

    /// The number of the binding that gives `placeholder` to `value`, if there is one.
    pub fn find(&self, value: u64, placeholder: &[u8]) -> Option<usize> {
        self.by_placeholder.get(placeholder)?.filter(|&number| self.all[number].value == value)
    }

    /// The number and placeholder of each binding of `value`, from the oldest on.
    pub fn of(&self, value: u64) -> impl Iterator<Item = (usize, &[u8])> {
        self.by_value.get(&value).into_iter().flatten().map(|&number| (number, &*self.all[number].placeholder))
    }
}
