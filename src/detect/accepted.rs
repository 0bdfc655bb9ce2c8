//! Leaves the findings unmasked that the user has accepted in the project's *baseline*, such as a test key.
//!
//! A finding is accepted by its path and its whole value, after overlapping findings have been joined. So an accepted value
//! never uncovers a part of another. A known value overrules the baseline: whatever a protected file holds beyond its own
//! accepted values is masked everywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::found::Found;
use super::wide::Wide;
use super::{Engine, KNOWN_RULE, Span, apply, catalog, dotenv, is_env_file, texture, weak_placeholder};
use crate::secret::Secret;

/// The rule of a span that covers a whole protected file.
const WHOLE_RULE: &str = "protected-file";

/// The hash by which a baseline knows a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ValueHash(#[serde(with = "hex")] [u8; 16]);

impl ValueHash {
    pub fn of(value: &[u8]) -> Self {
        let hash = blake3::derive_key("veilfs baseline 1", value);
        Self(std::array::from_fn(|at| hash[at]))
    }
}

/// The accepted values of each path. A file that is judged whole, such as an archive, has its content as its value.
pub(crate) type Accepted = BTreeMap<PathBuf, BTreeSet<ValueHash>>;

/// What an engine knows of the baseline.
#[derive(Clone, Default)]
pub(super) struct Baseline {
    accepted: Arc<Accepted>,
    /// The accepted values of all paths.
    all: Arc<BTreeSet<ValueHash>>,
    /// Those among them that are known values.
    pub overruled: Arc<BTreeSet<ValueHash>>,
    /// Whether every value counts as accepted, wherever it stands.
    takes_all: bool,
}

impl Baseline {
    pub fn overrule(&mut self, known: &[Secret]) {
        if !self.all.is_empty() {
            let hashes = known.iter().map(|value| ValueHash::of(value.expose()));
            self.overruled = Arc::new(hashes.filter(|hash| self.all.contains(hash)).collect());
        }
    }

    /// Bytes that differ whenever the baseline has another effect. Without a baseline there are none.
    pub fn fingerprint(&self) -> Vec<u8> {
        if self.accepted.is_empty() { Vec::new() } else { format!("{:?} {:?}", self.accepted, self.overruled).into() }
    }
}

/// The value of `span` in `content`, as the detector has read it.
pub(crate) fn value_of(content: &[u8], span: &Span) -> Secret {
    let bytes = &content[span.start as usize..span.end() as usize];
    Wide::of(content)
        .filter(|_| *span.rule != *WHOLE_RULE)
        .map_or_else(|| Secret::new(bytes), |it| Secret::new(it.narrowed(bytes)))
}

/// Whether `value` is too random to be found by trying guesses against its hash.
pub(crate) fn is_unguessable(value: &[u8]) -> bool {
    texture::is_strong(value)
}

/// Whether `span` has the format of one provider's tokens. Nobody generates such a value just for a test.
pub(crate) fn is_issued(span: &Span) -> bool {
    const GENERIC: &str = "jwt private-key- bearer-token basic-credentials authorization-header session-cookie url- command- \
        prefixed-key";
    let is_generic =
        span.rule.ends_with("-password") && !span.strong || GENERIC.split(' ').any(|it| span.rule.starts_with(it));
    !is_generic && catalog::RULES.iter().any(|rule| *rule.id == *span.rule)
}

impl Engine {
    /// Returns a copy of this engine that has this baseline, and no known values.
    pub fn with_baseline(&self, accepted: Arc<Accepted>) -> Self {
        let all = Arc::new(accepted.values().flatten().copied().collect());
        Self { baseline: Baseline { accepted, all, ..Baseline::default() }, ..self.clone() }.with_known(&[])
    }

    /// Returns a copy of this engine that finds nothing but known values. It judges what is inside an accepted archive.
    pub fn known_values_only(&self) -> Self {
        Self { baseline: Baseline { takes_all: true, ..self.baseline.clone() }, ..self.clone() }
    }

    /// Whether the baseline has any value for `path`.
    pub fn has_baseline_for(&self, path: &Path) -> bool {
        self.baseline.accepted.contains_key(path)
    }

    /// Whether the baseline has `value` for `path`, even if a known value overrules it.
    pub fn is_in_baseline(&self, path: &Path, value: &[u8]) -> bool {
        self.baseline.accepted.get(path).is_some_and(|values| values.contains(&ValueHash::of(value)))
    }

    /// Whether `value` is served as it is at `path`.
    pub fn accepts(&self, path: &Path, value: &[u8]) -> bool {
        (self.baseline.takes_all || self.is_in_baseline(path, value))
            && !self.baseline.overruled.contains(&ValueHash::of(value))
            && !self.known.iter().any(|pattern| value.contains_str(pattern.bytes()))
    }

    /// A known value can be found in parts, none of which holds it whole.
    pub(super) fn accepts_found(&self, path: &Path, text: &[u8], found: &Found) -> bool {
        *found.rule != *KNOWN_RULE && self.accepts(path, &text[found.range.clone()])
    }

    /// The spans of the visible file `content` that would be masked without the baseline.
    pub fn accepted_spans(&self, path: &Path, content: &[u8]) -> Vec<Span> {
        if !self.has_baseline_for(path) {
            return Vec::new();
        }
        let mut spans = Self { baseline: Baseline::default(), ..self.clone() }.scan(path, content);
        spans.retain(|span| *span.rule != *KNOWN_RULE && self.accepts(path, value_of(content, span).expose()));
        spans
    }

    /// The masked spans of a protected file whose content is shown at all. An env file keeps its names and harmless values.
    /// Any other file is masked whole, unless the baseline has just this content.
    pub fn protected_spans(&self, path: &Path, content: &[u8]) -> Vec<Span> {
        if is_env_file(path) {
            let mut scanner = self.env_scanner(path);
            scanner.feed(content);
            return scanner.finish();
        }
        if content.is_empty() || self.accepts(path, content) {
            return Vec::new();
        }
        let placeholder = weak_placeholder(content.len(), 0);
        vec![Span { start: 0, placeholder, rule: WHOLE_RULE.into(), strong: false, value_hash: 0 }]
    }

    /// The protected file `content` with placeholders over its accepted values, so that they become no known values. It is
    /// `None` if the file has none.
    pub(super) fn without_accepted(&self, path: &Path, content: &[u8]) -> Option<Secret> {
        self.has_baseline_for(path).then(|| {
            let mut spans = self.with_baseline(Arc::default()).protected_spans(path, content);
            spans.retain(|span| self.is_in_baseline(path, value_of(content, span).expose()));
            let mut rest = content.to_vec();
            apply(&spans, &mut rest);
            Secret::new(rest)
        })
    }

    /// The secrets in the protected file `content` that the baseline has for any path, however weak they are.
    pub(super) fn overruling_values(&self, path: &Path, content: &[u8]) -> Vec<Secret> {
        if self.baseline.all.is_empty() {
            return Vec::new();
        }
        let mut rules = Self { baseline: Baseline::default(), ..self.clone() };
        if !rules.known.is_empty() {
            rules = rules.with_known(&[]);
        }
        let mut spans = rules.protected_spans(path, content);
        // Env files that were copied from one template share its comments.
        let entries = dotenv::parse(content).into_iter().filter(|item| item.key.is_some());
        let written: Vec<_> = entries.map(|item| item.written).collect();
        let is_in_value = |span: &Span| {
            let next = written.partition_point(|value| value.end as u64 <= span.start);
            written.get(next).is_some_and(|value| value.start as u64 <= span.start)
        };
        spans.retain(|span| !is_env_file(path) || Wide::of(content).is_some() || is_in_value(span));
        spans.extend(rules.scan(path, content));
        let values =
            spans.iter().map(|span| value_of(content, span)).chain([content, content.trim_ascii()].map(Secret::new));
        let overrules =
            |value: &[u8]| self.baseline.all.contains(&ValueHash::of(value)) && !self.is_in_baseline(path, value);
        values.filter(|value| overrules(value.expose())).collect()
    }
}
