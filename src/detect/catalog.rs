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
use super::texture::{self, head, is_base64, run, run_back, tail};
use super::value::{self, Bar};
use super::{edges, inert};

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
    /// The place leaves no doubt, so anything counts that is no stand-in.
    Stated,
    /// As `Password`, but the password must have a digit.
    Numbered,
    /// The base64 of `user:password`.
    Basic,
}

/// A provider's API, as the rule of its tokens describes it. The fields are explained in `config/rules.toml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Api {
    pub hosts: Vec<String>,
    pub send: Vec<String>,
    pub deny: Vec<String>,
    pub not_named: Vec<String>,
    pub(super) only: Vec<String>,
    pub(super) live: Vec<String>,
    pub(super) test: Vec<String>,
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
    #[serde(default)]
    unmistakable: bool,
    pub api: Option<Api>,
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

/// Whether the text at `at` is in a record of a binary format, where one field follows another with nothing between.
fn is_in_record(text: &[u8], at: usize, syntax: Syntax) -> bool {
    let is_control = |byte: &u8| matches!(byte, 0..=6 | 0x0e..=0x1a | 0x1c..=0x1f);
    syntax == Syntax::Binary || syntax == Syntax::Text && tail(&text[..at], 64).iter().any(is_control)
}

/// Whether `before` ends in the middle of a mangled symbol's name, in which words and hashes are glued together.
fn is_in_symbol(before: &[u8]) -> bool {
    let name =
        tail(before, run_back(tail(before, 4096), |byte| byte.is_ascii_alphanumeric() || b"_$.".contains(&byte)));
    let is_mangled = |part: &[u8]| match part.strip_prefix(b"_") {
        Some([b'_', b'Z' | b'R', next, ..] | [b'Z' | b'R', next, ..]) => b"NILTXSGZ123456789".contains(next),
        _ => false,
    };
    name.split_str(".").any(is_mangled) || name.starts_with(b"_GLOBAL__")
}

/// Whether the match at `range`, which has other letters or digits glued to it, is a token all the same.
fn stands_out(text: &[u8], range: &Range<usize>, prefix: &[u8]) -> bool {
    let (before, after) = (tail(&text[..range.start], 64), head(&text[range.end..], 64));
    let around = [tail(before, run_back(before, is_base64)), head(after, run(after, is_base64))].concat();
    let token = head(&text[range.clone()], 512);
    // A short prefix turns up by chance in base64, such as the checksums that Go puts into a program.
    let is_mixed = around.iter().any(u8::is_ascii_uppercase) && around.iter().any(u8::is_ascii_lowercase);
    let is_in_noise = around.len() >= 40 && texture::is_random(&around) || is_mixed && texture::is_dense(&around);
    let body = &token[prefix.len()..];
    match is_distinct(prefix) {
        true if !after.first().is_some_and(u8::is_ascii_alphanumeric) => texture::is_random(body),
        true => texture::is_dense(body),
        false => texture::is_dense(body) && !is_in_noise && !token.iter().all(u8::is_ascii_hexdigit),
    }
}

fn is_example(body: &[u8]) -> bool {
    ["EXAMPLE", "xxxxxxxx", "XXXXXXXX"].iter().any(|mark| body.contains_str(mark))
}

/// Whether a prefix is too unusual to turn up by chance at the end of a word.
fn is_distinct(prefix: &[u8]) -> bool {
    matches!(prefix, [_, _, _, .., b'_'] | [_, _, _, _, .., b'-']) || prefix.len() >= 8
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
        // After a typo or in a binary record, nothing separates a token from what precedes it.
        let may_be_glued = || {
            let is_word = prefix.len() < 4 && prefix.iter().all(u8::is_ascii_alphanumeric);
            self.check == Check::Format && !is_word && is_in_record(text, literal.start, syntax)
        };
        head(&text[literal.end..], 8)
            .iter()
            .all(|&byte| byte > b' ' && !matches!(byte, b'(' | b')' | b',' | b';' | b'"' | b'\''))
            && (self.unmistakable
                || (is_distinct(prefix) || is_boundary(before) || may_be_glued())
                    && (prefix.len() >= 6 || !is_in_blob(before, prefix)))
    }

    /// Returns the token at `literal` if it has the rule's prefix and is random, whatever its length and alphabet.
    /// Providers change their formats more often than their prefixes.
    pub fn find_similar(&self, text: &[u8], literal: Range<usize>, syntax: Syntax) -> Option<Found> {
        let prefix = &text[literal.clone()];
        let is_telling = matches!(prefix, [_, _, _, .., b'_' | b'-'] | b"sk-" | b"sk_" | b"hf_" | b"AIza");
        if !is_telling
            || self.check != Check::Format
            || self.before.is_some()
            || matches!(syntax, Syntax::Dependency | Syntax::Lock)
        {
            return None;
        }
        let rest = &text[literal.end..];
        let body = &rest[..run(rest, |byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-')];
        let sample = head(body, 512);
        let is_token = body.len() >= 20
            && is_boundary(&text[..literal.start])
            && sample
                .split(|byte| !byte.is_ascii_alphanumeric())
                .any(|part| part.len() >= 14 && texture::is_random(part))
            && texture::is_strong(sample)
            && !texture::is_phrase(sample)
            && !texture::is_sequence(sample)
            && !is_example(sample)
            && !is_in_symbol(&text[..literal.start]);
        is_token.then(|| {
            Found::new(literal.start..literal.end + body.len(), self.id.clone(), Form::Strong { prefix: prefix.len() })
        })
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
        if let Some(before) = before.as_ref().filter(|before| before.captures_len() > 1) {
            let group = before.captures(&text[range.start..literal.start])?.get(1)?.range();
            range = range.start + group.start..range.start + group.end;
        } else if then.captures_len() > 1 {
            let group = then.captures(rest)?.iter().skip(1).flatten().next()?.range();
            (range, prefix) = (literal.end + group.start..literal.end + group.end, 0);
            if self.check == Check::Password {
                range = edges::word(text, range, syntax);
            }
        } else if before.is_some()
            && !is_boundary(&text[..range.start])
            && (self.is_contextual() || syntax != Syntax::Binary)
        {
            return None;
        }
        let body = head(&text[range.start + prefix..range.end], 512);
        let bar = if Bar::of(syntax) == Bar::Any { Bar::Any } else { Bar::Unusual };
        let secret = match self.check {
            Check::Format | Check::Common => {
                let runs_on = then.captures_len() == 1 && text.get(range.end).is_some_and(u8::is_ascii_alphanumeric);
                let glued = prefix > 0 && !is_boundary(&text[..range.start]);
                let may_run_on = || self.check == Check::Format && is_in_record(text, range.start, syntax);
                (!runs_on || may_run_on())
                    && !is_example(body)
                    && !texture::is_filler(body)
                    && !texture::is_phrase(body)
                    && (!glued && !runs_on
                        || self.unmistakable
                        || stands_out(text, &range, &text[range.start..][..prefix]))
            }
            Check::Random => value::is_secret(body, Meaning::Credential, Bar::Random),
            Check::Password => value::is_secret(body, Meaning::Password, bar),
            Check::Stated => !inert::is_stand_in(body),
            Check::Numbered => value::is_secret(body, Meaning::Password, Bar::Numbered),
            Check::Basic => texture::base64_text(body)
                .and_then(|pair| {
                    Some(
                        value::is_secret(pair.split_once_str(":")?.1, Meaning::Password, bar)
                            || texture::is_random(&pair),
                    )
                })
                .unwrap_or(false),
        };
        (secret && !is_in_symbol(&text[..range.start])).then(|| match self.is_contextual() {
            true => Found::by_value(text, range, self.id.clone()),
            false => Found::new(range, self.id.clone(), Form::Strong { prefix }),
        })
    }
}
