//! Matches the rules that the user adds, in a policy or in a gitleaks file.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use bstr::ByteSlice;
use regex::bytes::{Match, Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};

use super::found::{Form, Found};
use super::texture::{head, last_line, run};

/// A pattern may be at most this large when its counted repetitions are multiplied out. Within this limit, compiling
/// cannot fail.
const MAX_SIZE: u64 = 50_000;

/// A regex over bytes that is checked at once and compiled when first used.
#[derive(Clone)]
pub(crate) struct LazyRegex {
    source: String,
    unicode: bool,
    compiled: OnceLock<Regex>,
}

/// Prints only the source. The engine's fingerprint hashes this text, so it must be the same before and after
/// compiling.
impl std::fmt::Debug for LazyRegex {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.source.fmt(f)
    }
}

fn size(hir: &Hir) -> u64 {
    match hir.kind() {
        HirKind::Repetition(repeat) => size(&repeat.sub).saturating_mul(repeat.max.unwrap_or(repeat.min).max(1).into()),
        HirKind::Class(regex_syntax::hir::Class::Unicode(class)) => class.ranges().len() as u64,
        HirKind::Literal(literal) => literal.0.len() as u64,
        kind => kind.subs().iter().map(size).fold(1, u64::saturating_add),
    }
}

impl LazyRegex {
    /// Classes such as `\w` mean ASCII, unless the pattern needs Unicode to parse. The error never quotes the
    /// pattern, which may spell out a secret.
    pub fn new(source: &str) -> Result<Self, String> {
        let parse = |unicode| {
            regex_syntax::ParserBuilder::new()
                .unicode(unicode)
                .utf8(false)
                .build()
                .parse(source)
                .map(|hir| (hir, unicode))
                .map_err(Box::new)
        };
        let (hir, unicode) = parse(false).or_else(|_| parse(true)).map_err(|error| match *error {
            regex_syntax::Error::Parse(error) => format!("bad regex: {}", error.kind()),
            regex_syntax::Error::Translate(error) => format!("bad regex: {}", error.kind()),
            _ => "bad regex".to_owned(),
        })?;
        if size(&hir) > MAX_SIZE {
            return Err("bad regex: it is too large; lower its repetition counts".into());
        }
        Ok(Self { source: source.into(), unicode, compiled: OnceLock::new() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn get(&self) -> &Regex {
        self.compiled.get_or_init(|| {
            let built = RegexBuilder::new(&self.source).unicode(self.unicode).size_limit(usize::MAX).build();
            built.expect("the pattern was parsed, and no size limit applies")
        })
    }
}

/// The text that an exception's regexes are tried on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Secret,
    Match,
    Line,
}

/// Describes matches of a rule that are not secrets.
#[derive(Clone, Debug)]
pub(crate) struct Exception {
    pub regexes: Vec<LazyRegex>,
    pub target: Target,
    /// Words in lower case, which are looked for in the secret.
    pub stopwords: Vec<String>,
    /// Whether both a regex and a stopword must be found, if there are both. Otherwise either is enough.
    pub needs_all: bool,
}

impl Exception {
    /// How much of a line on each side of a match is looked at, which keeps the time linear.
    const LINE_REACH: usize = 1024;

    fn covers(&self, text: &[u8], whole: Match, secret: &[u8]) -> bool {
        let matched = whole.as_bytes().trim_end_with(|c| c == '\n');
        let target = match self.target {
            Target::Secret => secret,
            Target::Match => matched.trim_start_with(|c| c == '\n'),
            Target::Line => {
                let end = whole.start() + matched.len();
                let after = run(head(&text[end..], Self::LINE_REACH), |byte| byte != b'\n');
                &text[whole.start() - last_line(&text[..whole.start()], Self::LINE_REACH).len()..end + after]
            }
        };
        let lower = secret.to_lowercase();
        let by_regex = self.regexes.iter().any(|regex| regex.get().is_match(target));
        let by_word = self.stopwords.iter().any(|word| lower.contains_str(word));
        match self.needs_all {
            true => (by_regex || self.regexes.is_empty()) && (by_word || self.stopwords.is_empty()),
            false => by_regex || by_word,
        }
    }
}

/// A rule from a policy or a gitleaks file.
#[derive(Clone, Debug)]
pub(crate) struct CustomRule {
    pub id: Arc<str>,
    pub regex: LazyRegex,
    /// The group that holds the secret; by default the first that matched, or else the whole match.
    pub group: Option<usize>,
    /// If there are any, the rule runs only near one of them.
    pub keywords: Vec<String>,
    /// The Shannon entropy that a secret must exceed.
    pub entropy: f64,
    /// A match is not reported if one of these covers it. Other rules may still report it.
    pub except: Vec<Exception>,
    /// Whether the user has approved the rule. An untrusted rule sees only text in which the other rules' findings are
    /// blanked out. Otherwise it could be written to match only next to a certain character, and what it masks would
    /// give a secret away piece by piece.
    pub trusted: bool,
}

fn entropy(value: &[u8]) -> f64 {
    let mut counts = [0_u32; 256];
    value.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    let shares = counts.into_iter().filter(|&count| count > 0).map(|count| f64::from(count) / value.len() as f64);
    shares.map(|share| -share * share.log2()).sum()
}

impl CustomRule {
    pub fn new(id: &str, regex: LazyRegex, trusted: bool) -> Self {
        Self { id: id.into(), regex, group: None, keywords: Vec::new(), entropy: 0.0, except: Vec::new(), trusted }
    }

    /// E-mail addresses at `domains` and their subdomains.
    pub fn addresses(domains: &[&str], trusted: bool) -> Result<Self, String> {
        let domains: Vec<_> = domains.iter().map(|domain| regex::escape(domain)).collect();
        // The escape comes first so that the `n` of `\n` is not taken for the start of an address.
        let pattern = format!(
            r"(?i)(?:\\[nrt])?(\w[\w.%+-]{{0,63}}@(?:[\w-]+\.)*(?:{}))(?:$|[^\w.-]|\.(?:$|[^\w-]))",
            domains.join("|")
        );
        Ok(Self { keywords: vec!["@".into()], ..Self::new("internal-email", LazyRegex::new(&pattern)?, trusted) })
    }

    /// Returns the literal start of the pattern that a placeholder may keep, such as the `acme_` of
    /// `acme_[a-z0-9]{32}`. A pattern that is all literal has no prefix, because it spells out the secret itself.
    fn prefix(&self) -> &[u8] {
        let source = self.regex.source();
        let source = source.strip_prefix("\\b").unwrap_or(source).as_bytes();
        let (literal, rest) =
            source.split_at(run(source, |byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)));
        let is_prefix = matches!((literal, rest), ([.., b'_' | b'-'], [b'[' | b'\\', ..])) && literal.len() <= 16;
        if is_prefix { literal } else { b"" }
    }

    fn find(&self, text: &[u8], starts: Range<usize>, found: &mut Vec<Found>) {
        let (regex, starts) = (self.regex.get(), starts.start..starts.end.min(text.len()));
        let mut at = starts.start;
        while let Some(whole) = regex.find_at(text, at).filter(|whole| whole.start() < starts.end) {
            let groups = (regex.captures_len() > 1).then(|| regex.captures_at(text, whole.start())).flatten();
            let secret = groups.and_then(|groups| match self.group {
                Some(index) => groups.get(index),
                None => {
                    groups.name("secret").or_else(|| groups.iter().skip(1).flatten().find(|group| !group.is_empty()))
                }
            });
            let secret = secret.unwrap_or(whole);
            let value = secret.as_bytes();
            let excepted = self.except.iter().any(|except| except.covers(text, whole, value));
            if value.len() >= 4 && !excepted && (self.entropy <= 0.0 || entropy(value) > self.entropy) {
                let mut one = Found::by_value(text, secret.range(), self.id.clone());
                if one.is_strong() && value.starts_with(self.prefix()) {
                    one.form = Form::Strong { prefix: self.prefix().len() };
                }
                found.push(one);
            }
            at = secret.end().max(whole.start() + 1);
            if at >= starts.end {
                break;
            }
        }
    }
}

/// A set of custom rules. One search for all their keywords decides which of them need to run.
pub(super) struct CustomRules {
    rules: Vec<CustomRule>,
    /// The search for all keywords, and for each keyword the index of its rule.
    keywords: OnceLock<(Option<AhoCorasick>, Vec<usize>)>,
}

impl CustomRules {
    pub fn new(rules: Vec<CustomRule>) -> Self {
        Self { rules, keywords: OnceLock::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Reports the matches in `text` that start in `starts`.
    pub fn find(&self, text: &[u8], starts: Range<usize>, found: &mut Vec<Found>) {
        if self.is_empty() {
            return;
        }
        let (search, owners) = self.keywords.get_or_init(|| {
            let owned = self
                .rules
                .iter()
                .enumerate()
                .flat_map(|(index, rule)| rule.keywords.iter().map(move |word| (word, index)));
            let (words, owners): (Vec<_>, Vec<_>) = owned.unzip();
            (AhoCorasick::builder().ascii_case_insensitive(true).build(words).ok(), owners)
        });
        let mut wanted: Vec<_> = self.rules.iter().map(|rule| rule.keywords.is_empty() || search.is_none()).collect();
        if let Some(search) = search.as_ref().filter(|_| !owners.is_empty()) {
            search.find_overlapping_iter(text).for_each(|hit| wanted[owners[hit.pattern()]] = true);
        }
        for (rule, _) in self.rules.iter().zip(wanted).filter(|(_, wanted)| *wanted) {
            rule.find(text, starts.clone(), found);
        }
    }
}
