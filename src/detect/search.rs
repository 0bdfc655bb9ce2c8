//! Runs every detector over one stretch of text.
//!
//! An *anchor* is a literal at which a built-in detector starts, such as `://` or a token's prefix. One pass finds the
//! anchors and the known values, and each anchor is handed to its detector. The user's rules run afterwards.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;

use super::catalog::RULES;
use super::found::{self, Form, Found};
use super::kind::Syntax;
use super::kubernetes::{self, Secrets};
use super::literals::{Literals, Scope};
use super::outline::{self, Outlines};
use super::plain::{self, Plain};
use super::table::Tables;
use super::texture::{head, is_quote, run};
use super::{Engine, KNOWN_RULE, assignment, cookies, edges, names, pem, placeholder, setting, structure, url};

/// No finding starts further than this before the literal that led to it.
pub(super) const LOOK_BACK: usize = outline::REACH;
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
    Flag,
    CookieJar,
    Escape,
    Entity,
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
    structure::ANCHORS.into_iter().for_each(|flag| add(flag, true, Detector::Flag));
    cookies::JAR_ANCHORS.into_iter().for_each(|field| add(field, false, Detector::CookieJar));
    plain::COLOURS.into_iter().for_each(|colour| add(colour, colour.contains('b'), Detector::Escape));
    plain::ESCAPES.into_iter().chain(plain::BREAKS).for_each(|escape| add(escape, true, Detector::Escape));
    plain::ENTITIES.into_iter().for_each(|entity| add(entity, false, Detector::Entity));
    add("://", false, Detector::Url);
    anchors
});

/// The literals of the built-in detectors.
pub(super) static BUILT_IN: LazyLock<Arc<Literals<Owner>>> = LazyLock::new(|| {
    let mut literals = Literals::new();
    for (index, anchor) in ANCHORS.iter().enumerate() {
        let scope = match anchor.detector {
            Detector::Rule(_) => Scope::Everywhere,
            Detector::Kubernetes | Detector::Flag | Detector::CookieJar | Detector::Escape => Scope::Data,
            _ => Scope::Project,
        };
        literals.add(anchor.literal, Owner::Anchor(index as u32), scope);
    }
    Arc::new(literals)
});

fn scope(syntax: Syntax) -> Scope {
    match syntax {
        Syntax::Dependency => Scope::Everywhere,
        Syntax::Source | Syntax::Binary => Scope::Project,
        _ => Scope::Data,
    }
}

impl Anchor {
    fn at(&self, text: &[u8], offset: isize, probe: usize) -> Option<Range<usize>> {
        let start = probe.checked_add_signed(-offset)?;
        let there = text.get(start..start + self.literal.len())?;
        let differs =
            there.iter().zip(self.literal).any(|(a, b)| a != b && !(self.any_case && a.eq_ignore_ascii_case(b)));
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
    /// Tokens that have a rule's prefix but not its format.
    similar: Vec<Found>,
    /// The lines that hold colour codes or escapes.
    escaped: Vec<Range<usize>>,
    outlines: Outlines<'a>,
    tables: Tables,
    /// How far a table's rows are read.
    table_limit: usize,
    /// How far each detector has read. Literals before that are skipped, which keeps the time linear.
    name_end: usize,
    rule_end: usize,
    data_end: usize,
    cookie_end: usize,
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
            Detector::Name | Detector::Flag if literal.start >= self.name_end && syntax != Syntax::Lock => {
                self.name(literal.start);
            }
            Detector::CookieJar => cookies::in_jar(text, literal, &mut self.found),
            Detector::Escape | Detector::Entity if !matches!(syntax, Syntax::Lock | Syntax::Binary) => {
                plain::note(text, literal.start, &mut self.escaped);
            }
            Detector::Key => {
                self.found.extend(engine.key_lines(text, pem::lines(text, literal.start), pem::RULE.into()))
            }
            Detector::Url => {
                let credential = url::credential(text, literal.end, syntax);
                self.found.extend(credential.map(|range| Found::by_value(text, range, url::RULE)));
            }
            Detector::Kubernetes if literal.start >= self.data_end && !syntax.is_code() => {
                for value in self.secrets.get_or_insert_with(|| Secrets::of(text)).values(text, literal) {
                    self.data_end = value.end;
                    self.found.push(Found::by_value(text, value, kubernetes::RULE));
                }
            }
            _ => {}
        }
    }

    /// Hands the name that holds `text[inside]` to each detector that starts from names.
    fn name(&mut self, inside: usize) {
        let (text, syntax, found) = (self.text, self.syntax, &mut self.found);
        let end = assignment::name_end(text, inside);
        self.name_end = end;
        if syntax.is_code() && !assignment::may_have_string(&text[end..]) {
            return;
        }
        let name = assignment::name_start(text, inside)..end;
        if text[..name.start].ends_with(b"</") {
            return;
        }
        structure::by_label(&mut self.outlines, text, name.clone(), syntax, found);
        if matches!(syntax, Syntax::Text | Syntax::Manual | Syntax::Sample) {
            self.tables.try_header(text, end, self.table_limit, found);
        }
        let Some(value) = assignment::opening(text, name.clone()) else {
            if !syntax.is_code() {
                structure::by_section(&mut self.outlines, text, name, syntax, found);
            }
            return;
        };
        if !syntax.is_code() {
            structure::by_flag(&mut self.outlines, text, name.clone(), &value, syntax, found);
        }
        structure::by_parent(&mut self.outlines, text, name.clone(), &value, syntax, found);
        if names::is_cookie(&text[name.clone()]) && value.start >= self.cookie_end {
            self.cookie_end = cookies::in_header(text, &value, found);
        }
        self.name_end = setting::find(text, name, value, syntax, found);
    }

    /// Adds the tokens that only resemble a rule's, unless the rule itself has matched nearly all of them.
    fn add_similar(&mut self) {
        if !self.similar.is_empty() {
            let ends: FxHashMap<_, _> = self.found.iter().map(|one| (one.range.start, one.range.end)).collect();
            self.similar.retain(|one| ends.get(&one.range.start).is_none_or(|end| end + 8 <= one.range.end));
            self.found.append(&mut self.similar);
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
        if self.similar.last().is_none_or(|last| last.range.end <= literal.start) {
            self.similar.extend(rule.find_similar(text, literal.clone(), self.syntax));
        }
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
        self.search_twice(text, probes, syntax, &mut Tables::default())
    }

    /// Searches the text, and then the plain copy of each of its lines that holds colour codes or escapes.
    fn search_twice(&self, text: &[u8], probes: Range<usize>, syntax: Syntax, tables: &mut Tables) -> Vec<Found> {
        let (mut found, escaped) = self.search_once(text, probes, syntax, tables);
        for plain in escaped.into_iter().flat_map(|lines| Plain::copies(text, lines, syntax)) {
            let (more, _) = self.search_once(&plain.text, plain.lines.clone(), plain.syntax, &mut Tables::default());
            found.extend(more.into_iter().filter_map(|one| plain.in_original(text, one)));
        }
        found
    }

    /// Returns the findings, and the lines that hold colour codes or escapes.
    fn search_once(
        &self,
        text: &[u8],
        probes: Range<usize>,
        syntax: Syntax,
        tables: &mut Tables,
    ) -> (Vec<Found>, Vec<Range<usize>>) {
        // A table is read as far ahead as untrusted rules look, so that its secrets are blanked out for them.
        let (outlines, table_limit) = (Outlines::new(text), probes.end + CUSTOM_REACH);
        let mut search =
            Search { text, syntax, outlines, tables: std::mem::take(tables), table_limit, ..Search::default() };
        search.tables.read(text, table_limit, &mut search.found);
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
        search.add_similar();
        *tables = search.tables;
        let mut found = search.found;
        if syntax.needs_quotes() {
            found.iter_mut().for_each(|one| edges::keep_in_string(text, &mut one.range));
        }
        self.rules.trusted.find(head(text, probes.end + CUSTOM_REACH), probes, &mut found);
        self.drop_harmless(text, syntax, &mut found);
        found.extend(known.into_iter().filter(|one| one.range.len() >= 4));
        (found, search.escaped)
    }

    /// Narrows the findings to what can be masked, and drops those that are too short, masked already or allowed.
    pub(super) fn drop_harmless(&self, text: &[u8], syntax: Syntax, found: &mut Vec<Found>) {
        found.retain_mut(|one| {
            edges::narrow(text, one, syntax);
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
        self.search_on(text, probes, syntax, masked, &mut Tables::default(), found);
    }

    /// As `search`, for a block of a file. `tables` holds the table that the previous block ended in.
    pub(super) fn search_on(
        &self,
        text: &[u8],
        probes: Range<usize>,
        syntax: Syntax,
        masked: usize,
        tables: &mut Tables,
        found: &mut Vec<Found>,
    ) {
        found.extend(self.search_twice(text, probes.clone(), syntax, tables));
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
        self.drop_harmless(text, syntax, &mut parts);
        found.append(&mut parts);
        found::merge(found);
    }
}
