//! Gives each weak value that a scan has found its lasting placeholder.
//!
//! The detector proposes one from the value's place in the file, which changes when lines move. Here the proposal is
//! replaced by the placeholder that the store has bound to the value, or else is bound to it from now on.
//!
//! This must not tell the agent whether a guess of its own is right. So a value that the agent wrote never gets the
//! placeholder that the same value has as the user's. And an old binding whose value the store cannot recognise among
//! what the agent writes is not used in a file that the agent has edited since.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::detect::Span;
use crate::fault::Answer;
use crate::store::{Binding, Store};

/// Only the very shortest placeholders can run out. After this many tries, one that another file has will do.
const MAX_TRIES: usize = 1000;

/// Why a span is masked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// The rules have found it.
    Rules,
    /// The rules have found it, and it equals a value of this path, but the agent has written it.
    Guess,
    /// The store or an earlier scan has given it its placeholder already.
    Named,
    /// It holds a part of a value, or several that overlap.
    Remnant,
}

/// What stands in a binding for a value at a path.
pub(super) fn key(store: &Store, path: &Path, span: &Span, source: Source) -> u64 {
    let (length, is_guess) = (span.placeholder.len().to_le_bytes(), u8::from(source == Source::Guess));
    store.hash(&[path.as_os_str().as_bytes(), &span.value_hash.to_le_bytes(), &length, &[is_guess]])
}

/// The first `too_old` bindings count only where `still_counts` says so.
pub(super) fn name(
    store: &Store,
    path: &Path,
    mut spans: Vec<(Span, Source)>,
    too_old: usize,
    still_counts: impl Fn(&[u8], Source) -> bool,
) -> Answer<Vec<Span>> {
    let (mut unnamed, named): (Vec<_>, Vec<_>) =
        spans.iter_mut().partition(|(span, source)| !span.strong && *source != Source::Named);
    if !unnamed.is_empty() {
        let mut used: FxHashSet<Box<[u8]>> = named.iter().map(|(span, _)| span.placeholder.clone()).collect();
        store.update(|contents, batch| {
            let bindings = &contents.bindings;
            let counts = |number: usize, placeholder: &[u8], source: Source| {
                number >= too_old || still_counts(placeholder, source)
            };
            // A value that stands in several places has a placeholder for each, so that the view does not tell that they
            // are equal. Those that are still in their places choose first.
            unnamed.retain(|(span, source)| {
                let bound = bindings.find(key(store, path, span, *source), &span.placeholder);
                !(bound.is_some_and(|it| counts(it, &span.placeholder, *source))
                    && used.insert(span.placeholder.clone()))
            });
            let (mut left_over, mut count) = (FxHashMap::default(), bindings.count());
            for (span, source) in unnamed {
                let value = key(store, path, span, *source);
                let left_over = left_over.entry(value).or_insert_with(|| bindings.of(value));
                match left_over.find(|(number, it)| counts(*number, it, *source) && !used.contains(*it)) {
                    Some((_, placeholder)) => span.placeholder = placeholder.into(),
                    None => {
                        for tries in 0..2 * MAX_TRIES {
                            let taken_elsewhere = tries < MAX_TRIES && bindings.is_taken(&span.placeholder);
                            if !taken_elsewhere && !used.contains(&span.placeholder) {
                                break;
                            }
                            span.respell(count as u64, tries);
                        }
                        batch.bind(Binding::new(path, value, &span.placeholder));
                        count += 1;
                    }
                }
                used.insert(span.placeholder.clone());
            }
        })?;
    }
    Ok(spans.into_iter().map(|(span, _)| span).collect())
}
