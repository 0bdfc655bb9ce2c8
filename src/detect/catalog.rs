//! Loads the built-in rules from `config/rules.toml`, and matches them.
//!
//! Each rule starts from a literal, such as a provider's token prefix. Where the search finds that literal, a cheap
//! check comes first, and only then the rule's regex.

use std::ops::Range;
use std::sync::{Arc, LazyLock, OnceLock};

use bstr::ByteSlice;
use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use super::found::{Form, Found};
use super::kind::Syntax;
use super::names::Meaning;
use super::texture::{self, head, is_base64, run_back, tail};
use super::value::{self, Bar};

pub(super) const SOURCE: &str = include_str!("../../config/rules.toml");

pub(super) static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        rule: Vec<Rule>,
    }
    toml::from_str::<File>(SOURCE).expect("the built-in rules are tested").rule
});

/// What a match must look like, in addition to matching the regex.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Check {
    /// The format belongs to one provider, so anything counts that is not words or filler.
    #[default]
    Format,
    /// As `Format`, but many issuers use the format. Installed packages hold public values of it, so the rule is off
    /// there.
    Common,
    Random,
    Password,
    /// The base64 of `user:password`.
    Basic,
}

/// The fields are described at the top of `config/rules.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    pub id: Arc<str>,
    pub starts: Vec<String>,
    then: String,
    before: Option<String>,
    #[serde(default)]
    check: Check,
    #[serde(default)]
    pub any_case: bool,
    #[cfg_attr(not(test), expect(dead_code))]
    pub yes: Vec<String>,
    #[cfg_attr(not(test), expect(dead_code))]
    pub no: Vec<String>,
    /// The regexes for `then` and `before`. They are compiled when first needed, because most projects need only a
    /// handful of rules.
    #[serde(skip)]
    compiled: OnceLock<(Regex, Option<Regex>)>,
}

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the built-in rules are tested")
}

/// Whether a token can start after `before`. It cannot start in the middle of a word, unless what looks like a word is
/// an escape such as `\n` or `%3D`, or a terminal's colour code.
fn is_boundary(before: &[u8]) -> bool {
    match before {
        [.., b'\\', b'n' | b'r' | b't']
        | [.., b'%', _, _]
        | [.., b'\\', b'u', _, _, _, _]
        | [.., b'\\', b'x', _, _] => true,
        [rest @ .., b'm' | b'K'] => {
            let parameters = run_back(tail(rest, 24), |byte| byte.is_ascii_digit() || byte == b';');
            rest[..rest.len() - parameters].ends_with(b"\x1b[")
        }
        [.., last] => !last.is_ascii_alphanumeric(),
        [] => true,
    }
}

/// Whether `before` ends in the middle of a base64 blob, where any short prefix turns up by chance.
fn is_in_blob(before: &[u8], prefix: &[u8]) -> bool {
    let line = before.strip_suffix(b"\n").map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let text = tail(line.unwrap_or(before), 128);
    let blob = tail(text, run_back(text, |byte| is_base64(byte) && byte != b'=' || byte == b'-' || byte == b'_'));
    match line {
        Some(_) => blob.len() >= 60 && !blob.starts_with(prefix) && prefix.iter().all(|&byte| is_base64(byte)),
        None => blob.len() >= 48 && texture::is_random(tail(blob, 24)) && blob.iter().any(u8::is_ascii_uppercase),
    }
}

impl Rule {
    /// Whether the rule's literal only announces a secret that follows it, and is not itself the start of the secret.
    fn is_contextual(&self) -> bool {
        !matches!(self.check, Check::Format | Check::Common)
    }

    /// Makes the cheap checks on the literal at `literal`. They rule out nearly every occurrence before a regex has to
    /// run.
    pub fn may_match(&self, text: &[u8], literal: &Range<usize>, syntax: Syntax) -> bool {
        if syntax == Syntax::Dependency && self.check != Check::Format {
            return false;
        }
        let (before, prefix) = (&text[..literal.start], &text[literal.clone()]);
        if self.before.is_some() || !prefix[0].is_ascii_alphanumeric() {
            return true;
        }
        if self.is_contextual() {
            return is_boundary(before);
        }
        // In a binary file, or after a typo, nothing separates a token from what precedes it. So a distinctive prefix
        // needs no boundary.
        let distinct = prefix.len() >= 8 || prefix.len() >= 4 && prefix.ends_with(b"_");
        (distinct || is_boundary(before))
            && head(&text[literal.end..], 8).iter().all(|&byte| byte > b' ' && !b"(),;\"'".contains(&byte))
            && (prefix.len() >= 6 || !is_in_blob(before, prefix))
    }

    /// The secret that the literal at `literal` starts or announces.
    pub fn find(&self, text: &[u8], literal: Range<usize>, syntax: Syntax) -> Option<Found> {
        let (then, before) = self.compiled.get_or_init(|| {
            (
                compile(&format!("^(?:{})", self.then)),
                self.before.as_ref().map(|before| compile(&format!("(?:{before})$"))),
            )
        });
        let rest = &text[literal.end..];
        let len = then.find(rest)?.end();
        let mut range = literal.start..literal.end + len;
        if let Some(before) = before {
            range.start -= before.find(tail(&text[..literal.start], 128))?.len();
        }
        let mut prefix = if before.is_none() && !self.any_case { literal.len() } else { 0 };
        if then.captures_len() > 1 {
            let group = then.captures(rest)?.iter().skip(1).flatten().next()?.range();
            (range, prefix) = (literal.end + group.start..literal.end + group.end, 0);
        } else if !is_boundary(&text[..range.start]) && before.is_some() {
            return None;
        }
        let body = head(&text[range.start + prefix..range.end], 512);
        let bar = match syntax {
            Syntax::Source | Syntax::Sample | Syntax::Lock | Syntax::Text | Syntax::Manual => Bar::Unusual,
            _ => Bar::Any,
        };
        let secret = match self.check {
            Check::Format | Check::Common => {
                let whole = !text.get(range.end).is_some_and(u8::is_ascii_alphanumeric) || then.captures_len() > 1;
                let example = ["EXAMPLE", "xxxxxxxx", "XXXXXXXX"].iter().any(|mark| body.contains_str(mark));

                let glued = prefix > 0 && !is_boundary(&text[..range.start]);
                whole
                    && !example
                    && !texture::is_filler(body)
                    && !texture::is_phrase(body)
                    && (!glued || texture::is_random(body))
            }
            Check::Random => value::is_secret(body, Meaning::Credential, Bar::Random),
            Check::Password => value::is_secret(body, Meaning::Password, bar),
            Check::Basic => texture::base64_text(body)
                .and_then(|pair| {
                    Some(
                        value::is_secret(pair.split_once_str(":")?.1, Meaning::Password, bar)
                            || texture::is_random(&pair),
                    )
                })
                .unwrap_or(false),
        };
        secret.then(|| match self.is_contextual() {
            true => Found::by_value(text, range, self.id.clone()),
            false => Found::new(range, self.id.clone(), Form::Strong { prefix }),
        })
    }
}
