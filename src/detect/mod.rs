//! Finds secrets in bytes, and gives each a placeholder of the same length. This module does no I/O.
//!
//! An [`Engine`] holds the rules and the known values. [`Scanner`] applies it to a file, and [`Stream`] to a program's
//! output. Both cut their input into stretches and run [`search`] on each. The search makes one pass with [`literals`]
//! to find every place that is worth a closer look, and hands each place to one detector:
//! - [`catalog`] knows the token formats of providers;
//! - [`setting`] finds values whose name suggests a secret;
//! - [`structure`], [`table`] and [`cookies`] find values that a parent key, a sibling key, a column's header or a
//!   cookie's syntax gives away, and [`lone`] those that the file's name does;
//! - [`pem`], [`url`] and [`kubernetes`] find private keys, passwords in URLs and Kubernetes Secrets;
//! - [`known`] finds the known values, in any encoding.
//!
//! Lines with colour codes or escapes are searched once more, as [`plain`] decodes them. The user's rules in [`custom`]
//! run last. [`accepted`] takes out what the baseline has, [`edges`] keeps each finding clear of the syntax around it, and [`placeholder`] makes the placeholders. A
//! value is *strong* if it is too random to guess, and *weak* otherwise. Only a strong value's placeholder depends on the
//! value.

mod accepted;
mod assignment;
mod catalog;
mod cookies;
mod custom;
pub(crate) mod dotenv;
mod edges;
mod env_keys;
mod env_values;
mod found;
pub(crate) mod gitleaks;
mod go_regex;
mod harvest;
mod inert;
mod kind;
mod known;
mod kubernetes;
mod literals;
mod lone;
mod names;
mod outline;
mod pem;
mod placeholder;
mod plain;
mod provider;
mod scanner;
mod search;
mod setting;
mod shape;
mod stream;
mod structure;
mod table;
mod template;
#[cfg(test)]
mod tests;
mod texture;
mod url;
mod value;
mod wide;

use std::sync::Arc;

pub(crate) use accepted::{Accepted, ValueHash, is_issued, is_unguessable, value_of};
pub(crate) use catalog::Api;
pub(crate) use custom::{CustomRule, LazyRegex};
pub(crate) use kind::{Kind, is_env_file};
pub(crate) use placeholder::{holds_placeholder, placeholders, weak_placeholder};
pub(crate) use provider::spellings;
pub(crate) use scanner::Scanner;
pub(crate) use stream::Stream;

use crate::secret::Secret;
use custom::CustomRules;
use literals::Literals;
use search::Owner;

/// The rule of a span that holds a known value and matches no rule of a provider.
pub(crate) const KNOWN_RULE: &str = "known-value";

/// Raise this with every change in the code that changes what is found. It is a part of the engine's fingerprint, so
/// what was masked by the old code, such as git's shadow, is then masked again.
const REVISION: u32 = 2;

/// A masked span. Its length is its placeholder's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub placeholder: Box<[u8]>,
    pub rule: Arc<str>,
    /// Whether the placeholder holds a keyed hash of the value. If not, it does not depend on the value.
    pub strong: bool,
    /// For a weak value, a keyed hash by which the store recognises it. It is never shown.
    pub value_hash: u64,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start + self.placeholder.len() as u64
    }

    /// Whether this is the next line of the key block that `previous` is in.
    pub fn continues(&self, previous: &Self) -> bool {
        // The end marker of one key and the start marker of the next are together longer than this gap.
        *self.rule == *pem::RULE && self.rule == previous.rule && self.start - previous.end() < 50
    }
}

/// Writes the placeholders of `spans` over the whole content that they were found in.
pub(crate) fn apply(spans: &[Span], content: &mut [u8]) {
    for span in spans {
        content[span.start as usize..span.end() as usize].copy_from_slice(&span.placeholder);
    }
}

/// What a policy adds to the built-in rules.
struct Rules {
    key: [u8; 32],
    trusted: CustomRules,
    untrusted: CustomRules,
    allow: Vec<LazyRegex>,
    hash: blake3::Hash,
}

/// Finds secrets by the rules of a policy and the known values of a project. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Engine {
    rules: Arc<Rules>,
    baseline: accepted::Baseline,
    known: Arc<[known::Pattern]>,
    literals: Arc<Literals<Owner>>,
    fingerprint: u64,
}

impl Engine {
    /// Creates an engine with no known values. `key` is the key of the hash in strong placeholders, and `allow` matches
    /// values that are not secrets.
    pub fn new(key: [u8; 32], custom: &[CustomRule], allow: &[LazyRegex]) -> Self {
        let mut hash = blake3::Hasher::new_keyed(&key);
        hash.update(env!("CARGO_PKG_VERSION").as_bytes()).update(&REVISION.to_le_bytes());
        hash.update(catalog::SOURCE.as_bytes());
        hash.update(format!("{custom:?} {allow:?}").as_bytes());
        let (trusted, untrusted) = custom.iter().cloned().partition(|rule| rule.trusted);
        let (trusted, untrusted) = (CustomRules::new(trusted), CustomRules::new(untrusted));
        let rules = Arc::new(Rules { key, trusted, untrusted, allow: allow.into(), hash: hash.finalize() });
        let (baseline, literals) = (Default::default(), search::BUILT_IN.clone());
        Self { rules, baseline, known: Arc::new([]), literals, fingerprint: 0 }.with_known(&[])
    }

    /// Returns a copy of this engine that has `values` as its known values. Values that could be guessed are left out.
    pub fn with_known(&self, values: &[Secret]) -> Self {
        let parts = values.iter().flat_map(|value| value.expose().chunks(known::MAX_LEN));
        let mut parts: Vec<_> = parts.filter(|part| known::is_strong(part) && !self.allows(part)).collect();
        parts.sort_unstable();
        parts.dedup();
        let mut engine = self.clone();
        engine.baseline.overrule(values);
        engine.with_patterns(parts.into_iter().flat_map(|part| known::patterns(part, true)).collect())
    }

    fn with_patterns(&self, patterns: Vec<known::Pattern>) -> Self {
        let mut literals = search::BUILT_IN.clone();
        let mut hash = blake3::Hasher::new_keyed(self.rules.hash.as_bytes());
        hash.update(&self.baseline.fingerprint());
        for (index, pattern) in patterns.iter().enumerate() {
            hash.update(&pattern.bytes().len().to_le_bytes()).update(pattern.bytes());
            for offset in pattern.anchors() {
                Arc::make_mut(&mut literals).add_part(pattern.bytes(), offset, Owner::Known(index as u32));
            }
        }
        let fingerprint = xxhash_rust::xxh3::xxh3_64(hash.finalize().as_bytes());
        Self {
            rules: self.rules.clone(),
            baseline: self.baseline.clone(),
            known: patterns.into(),
            literals,
            fingerprint,
        }
    }

    /// Returns a number that is the same in every run, unless the rules, the baseline, the key or the known values differ.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn allows(&self, value: &[u8]) -> bool {
        self.rules.allow.iter().any(|allow| allow.get().is_match(value))
    }
}
