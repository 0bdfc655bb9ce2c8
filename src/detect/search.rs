//! Runs every detector over one stretch of text.
//!
//! An *anchor* is a literal at which a built-in detector starts, such as `://` or a token's prefix. One pass finds the
//! anchors and the known values, and each anchor is handed to its detector. The user's rules run afterwards.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::catalog::RULES;
use super::found::{self, Form, Found};
use super::kind::Syntax;
use super::kubernetes::{self, Secrets};
use super::literals::{Literals, Scope};
use super::texture::{head, is_quote, run};
use super::{Engine, KNOWN_RULE, names, pem, placeholder, setting, url};

/// No finding starts further than this before the literal that led to it.
pub(super) const LOOK_BACK: usize = 4096;
/// The longest match of a custom rule that is sure to be found.
const CUSTOM_REACH: usize = 8192;
/// After this many rules have failed in one run of text without spaces, further rules see only `SHORT_REACH` bytes of
/// it. That keeps the time linear.
const MAX_TRIES: usize = 16;
const SHORT_REACH: usize = 512;

/// The detector that a literal belongs to.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Anchor(u32),
    Known(u32),
}

#[derive(Clone, Copy)]
enum Detector {
    Rule(usize),
    Name,
    Key,
    Url,
    Kubernetes,
}

struct Anchor {
    literal: &'static [u8],
    any_case: bool,
    detector: Detector,
}

static ANCHORS: LazyLock<Vec<Anchor>> = LazyLock::new(|| {
    let mut anchors = Vec::new();
    let mut add = |literal: &'static str, any_case, detector| {
        anchors.push(Anchor { literal: literal.as_bytes(), any_case, detector })
    };
    for (index, rule) in RULES.iter().enumerate() {
        rule.starts.iter().for_each(|literal| add(literal, rule.any_case, Detector::Rule(index)));
    }
    names::STEMS.into_iter().for_each(|stem| add(stem, true, Detector::Name));
    kubernetes::ANCHORS.into_iter().for_each(|key| add(key, true, Detector::Kubernetes));
    for marker in [pem::BEGIN, pem::SSH2_BEGIN, pem::PUTTY_BEGIN, pem::ENCODED_BEGIN] {
        add(marker, false, Detector::Key);
    }
    add("://", false, Detector::Url);
    anchors
});

/// The literals of the built-in detectors.
pub(super) static BUILT_IN: LazyLock<Arc<Literals<Owner>>> = LazyLock::new(|| {
    let mut literals = Literals::new();
    for (index, anchor) in ANCHORS.iter().enumerate() {
        let scope = match anchor.detector {
            Detector::Rule(_) => Scope::Everywhere,
            Detector::Kubernetes => Scope::Data,
            _ => Scope::Project,
        };
        literals.add(anchor.literal, Owner::Anchor(index as u32), scope);
    }
    Arc::new(literals)
});

fn scope(syntax: Syntax) -> Scope {
    match syntax {
        Syntax::Dependency => Scope::Everywhere,
        Syntax::Source => Scope::Project,
        _ => Scope::Data,
    }
}

impl Anchor {
    fn at(&self, text: &[u8], offset: isize, probe: usize) -> Option<Range<usize>> {
        let start = probe.checked_add_signed(-offset)?;
        let there = text.get(start..start + self.literal.len())?;
        let case = if self.any_case { 0x20 } else { 0 };
        let differs = there.iter().zip(self.literal).any(|(a, b)| a | case != b | case);
        (!differs).then_some(start..start + there.len())
    }
}

/// Where the first built-in token format may have begun in `text[from..]`, going by its prefix alone.
pub(super) fn first_prefix(text: &[u8], from: usize) -> Option<usize> {
    let mut first = None;
    BUILT_IN.search(text, from.saturating_sub(1)..text.len(), Scope::Everywhere, |owner, offset, probe| {
        if let Owner::Anchor(index) = owner
            && let anchor = &ANCHORS[index as usize]
            && let Detector::Rule(rule) = anchor.detector
            && let Some(literal) = anchor.at(text, offset, probe).filter(|literal| literal.start >= from)
            && RULES[rule].may_match(text, &literal, Syntax::Text)
        {
            first = first.or(Some(literal.start));
        }
    });
    first
}

#[derive(Default)]
struct Search<'a> {
    text: &'a [u8],
    syntax: Syntax,
    found: Vec<Found>,
    /// How far each detector has read. Literals before that are skipped, which keeps the time linear.
    name_end: usize,
    rule_end: usize,
    data_end: usize,
    run_end: usize,
    tries: usize,
    secrets: Option<Secrets>,
}

impl Search<'_> {
    fn anchor(&mut self, engine: &Engine, detector: Detector, literal: Range<usize>) {
        let (text, syntax) = (self.text, self.syntax);
        match detector {
            Detector::Rule(index) if literal.start >= self.rule_end => self.rule(index, literal),
            _ if syntax == Syntax::Dependency => {}
            Detector::Name if literal.start >= self.name_end && syntax != Syntax::Lock => {
                self.name_end = setting::find(text, literal, syntax, &mut self.found);
            }
            Detector::Key => {
                self.found.extend(engine.key_lines(text, pem::lines(text, literal.start), pem::RULE.into()))
            }
            Detector::Url => {
                let credential = url::credential(text, literal.end, syntax);
                self.found.extend(credential.map(|range| Found::by_value(text, range, url::RULE)));
            }
            Detector::Kubernetes if literal.start >= self.data_end && syntax != Syntax::Source => {
                for value in self.secrets.get_or_insert_with(|| Secrets::of(text)).values(text, literal) {
                    self.data_end = value.end;
                    self.found.push(Found::by_value(text, value, kubernetes::RULE));
                }
            }
            _ => {}
        }
    }

    fn rule(&mut self, index: usize, literal: Range<usize>) {
        let rule = &RULES[index];
        if !rule.may_match(self.text, &literal, self.syntax) {
            return;
        }
        if literal.end > self.run_end {
            self.run_end = literal.end + run(&self.text[literal.end..], |byte| byte > b' ' && !is_quote(byte));
            self.tries = 0;
        }
        let text = if self.tries < MAX_TRIES { self.text } else { head(self.text, literal.end + SHORT_REACH) };
        match rule.find(text, literal.clone(), self.syntax) {
            Some(found) => {
                // A rule that reaches over other text, as that for `curl` does, must not hide tokens in between.
                if found.range.start <= literal.start {
                    self.rule_end = found.range.end;
                }
                self.found.push(found);
            }
            None => self.tries += 1,
        }
    }
}

impl Engine {
    /// The findings for the lines of one key.
    pub(super) fn key_lines(&self, text: &[u8], lines: Vec<Range<usize>>, rule: Arc<str>) -> Vec<Found> {
        if lines.is_empty() {
            return Vec::new();
        }
        let mut whole = blake3::Hasher::new_keyed(&self.rules.key);
        lines.iter().for_each(|line| _ = whole.update(&text[line.clone()]));
        let whole = whole.finalize();
        let line = |(index, line): (usize, _)| {
            let tag = blake3::keyed_hash(whole.as_bytes(), &(index as u64).to_le_bytes());
            Found::new(line, rule.clone(), Form::Line(tag.into()))
        };
        lines.into_iter().enumerate().map(line).collect()
    }

    /// What the built-in and trusted rules and the known values find from the literals in `probes`.
    pub(super) fn search_trusted(&self, text: &[u8], probes: Range<usize>, syntax: Syntax) -> Vec<Found> {
        let mut search = Search { text, syntax, ..Search::default() };
        let mut known = Vec::new();
        let anchors = &*ANCHORS;
        let mut report = |owner, offset, probe| match owner {
            Owner::Anchor(index) => {
                let anchor = &anchors[index as usize];
                if let Some(literal) = anchor.at(text, offset, probe) {
                    search.anchor(self, anchor.detector, literal);
                }
            }
            Owner::Known(index) => {
                let pattern = &self.known[index as usize];
                let parts = pattern.around(text, offset as usize, probe).map(|range| pattern.parts(text, range));
                let form = if pattern.strong { Form::Strong { prefix: 0 } } else { Form::Weak };
                known.extend(parts.into_iter().flatten().map(|part| Found::new(part, KNOWN_RULE, form)));
            }
        };
        self.literals.search(text, probes.clone(), scope(syntax), &mut report);
        let mut found = search.found;
        self.rules.trusted.find(head(text, probes.end + CUSTOM_REACH), probes, &mut found);
        self.drop_harmless(text, &mut found);
        found.extend(known.into_iter().filter(|one| one.range.len() >= 4));
        found
    }

    fn drop_harmless(&self, text: &[u8], found: &mut Vec<Found>) {
        found.retain(|one| {
            one.range.len() >= 4 && !placeholder::touches(text, &one.range) && !self.allows(&text[one.range.clone()])
        });
    }

    /// Searches from the literals in the range `probes`, adds the findings to `found`, and leaves that sorted and free
    /// of overlaps. `masked` is the end of the last finding that the caller has already taken out of `found`.
    pub(super) fn search(
        &self,
        text: &[u8],
        probes: Range<usize>,
        syntax: Syntax,
        masked: usize,
        found: &mut Vec<Found>,
    ) {
        found.extend(self.search_trusted(text, probes.clone(), syntax));
        found::merge(found);
        if self.rules.untrusted.is_empty() {
            return;
        }
        let mut blanked = head(text, probes.end + CUSTOM_REACH).to_vec();
        let end = blanked.len();
        let ahead = self.search_trusted(text, probes.end..end + LOOK_BACK, syntax);
        for range in found.iter().chain(&ahead).map(|one| one.range.clone()).chain(std::iter::once(0..masked)) {
            blanked[range.start.min(end)..range.end.min(end)].fill(0);
        }
        let start = probes.start.saturating_sub(1);
        let mut more = Vec::new();
        self.rules.untrusted.find(&blanked[start..], probes.start - start..probes.end - start, &mut more);
        // Only the parts of a match between the blanks are kept, so that an untrusted rule cannot change the extent or
        // the placeholder of another finding.
        let mut parts = Vec::new();
        for one in more {
            let mut at = start + one.range.start;
            for part in blanked[at..start + one.range.end].split(|&byte| byte == 0) {
                let form = if part.len() == one.range.len() { one.form } else { Form::Weak };
                parts.push(Found::new(at..at + part.len(), one.rule.clone(), form));
                at += part.len() + 1;
            }
        }
        self.drop_harmless(text, &mut parts);
        found.append(&mut parts);
        found::merge(found);
    }
}
