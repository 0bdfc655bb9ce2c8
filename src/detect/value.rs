//! Judges whether a value is a secret when only its name suggests so, as in `password: hunter2`.
//!
//! The answer depends on what the name means, and on a [`Bar`] that follows from where the value stands.

use std::ops::Range;

use bstr::ByteSlice;
use percent_encoding::percent_decode;

use super::found::Found;
use super::kind::Syntax;
use super::names::Meaning;
use super::texture::{self, head, is_random, is_scrambled, pieces};
use super::{inert, template};

/// A value is judged by this many bytes, so that a line full of names takes linear time.
pub(super) const JUDGED: usize = 512;

/// How much a value must look like a secret before it is masked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bar {
    /// The value stands in a setting, so any value counts.
    Any,
    /// The value may be prose or a code sample, so it must not read like either.
    Unusual,
    /// The value may be anything else too, so a password must have a digit and must not look like a name.
    Numbered,
    /// The value must look like a random string.
    Random,
}

impl Bar {
    /// The bar for a setting in this kind of text.
    pub fn of(syntax: Syntax) -> Self {
        match syntax {
            Syntax::Config | Syntax::Quoted | Syntax::Shell | Syntax::Command => Self::Any,
            Syntax::Text | Syntax::Settings => Self::Unusual,
            _ => Self::Random,
        }
    }
}

/// Whether `value` mixes letters, digits and symbols more than a name such as `user1` does, as in `S3cr3t!pw`.
pub(super) fn is_mixed(value: &[u8]) -> bool {
    let has = |class: fn(&u8) -> bool| value.iter().any(class);
    let symbol = has(|byte| b"!@#$%^&*+?~".contains(byte));
    let numbers = pieces(value).filter(|piece| piece[0].is_ascii_digit()).count();
    let is_escape =
        |three: &[u8]| three[0] == b'%' && (b'2'..=b'7').contains(&three[1]) && three[2].is_ascii_hexdigit();
    let pattern = value.contains(&b'\\')
        || value.windows(3).any(is_escape)
        || value.contains_str("a-z")
        || value.contains_str("0-9");
    has(u8::is_ascii_alphabetic)
        && !pattern
        && (numbers >= 1 && symbol || numbers >= 2 && !has(|byte| b"-_./:".contains(byte)))
}

fn is_token(value: &[u8], min_len: usize) -> bool {
    let symbol = |&byte: &u8| byte.is_ascii_alphanumeric() || b"-_+/=.:~%!|$*@#".contains(&byte);
    let alphabet = value.contains_str("ABCDEFGHIJKLMNOPQRSTUVWXYZ") || value.contains_str("abcdefghijklmnopqrstuvwxyz");
    value.len() >= min_len && value.replace("\\/", "/").iter().all(symbol) && is_random(value) && !alphabet
}

/// Whether `value` is a secret, under a name with this meaning.
pub(super) fn is_secret(value: &[u8], meaning: Meaning, bar: Bar) -> bool {
    if value.len() < 4 {
        return false;
    }
    // Such a value may look like a reference or a path by chance.
    if is_scrambled(value) && !inert::is_public(value) && !inert::spells_reference(value) {
        return true;
    }
    let one_word = || value.iter().all(u8::is_ascii_graphic);
    let numbered = || one_word() && value.iter().any(u8::is_ascii_digit) && value.iter().any(u8::is_ascii_alphabetic);
    let likely = match (meaning, bar) {
        (Meaning::Password, Bar::Any) => !inert::is_sentence(value),
        (Meaning::Password, Bar::Unusual) => {
            let list = value.iter().all(|&byte| byte.is_ascii_digit() || byte == b',') && value.contains(&b',');
            value.split_str(" ").count() <= 4 && !list && !inert::is_sentence(value) && !inert::is_toy(value)
        }
        (Meaning::Password, Bar::Numbered) | (Meaning::Doubtful, Bar::Any | Bar::Unusual | Bar::Numbered)
            if value.len() >= 7 && numbered() && value.find_byteset(b"-_.:/|=(").is_none() =>
        {
            !inert::is_toy(value)
        }
        (Meaning::Password | Meaning::Doubtful, _) => {
            value.len() >= 8 && one_word() && (is_random(value) || is_mixed(value))
        }
        (Meaning::Credential, Bar::Any) => value.len() >= 6 && one_word(),
        (Meaning::Credential, Bar::Unusual) => value.len() >= 8 && numbered() && !inert::is_toy(value),
        (Meaning::Credential, _) => is_token(value, 12),
        (Meaning::Token, Bar::Any) => is_token(value, 10),
        (Meaning::Token, _) => is_token(value, 13),
        (Meaning::Cookie, _) => {
            let decoded: Vec<_> = percent_decode(value).collect();
            decoded.len() >= 12 && one_word() && is_random(&decoded)
        }
        (Meaning::Key, _) => {
            is_token(value, 24)
                && !value.iter().all(u8::is_ascii_digit)
                && !texture::is_uuid(value)
                && !texture::is_sequence(value)
        }
    };
    likely && !inert::is_inert(value)
}

/// Reports the parts of `text[range]` that are secrets although the whole is none, because it holds references.
pub(super) fn report_parts(text: &[u8], range: Range<usize>, meaning: Meaning, bar: Bar, found: &mut Vec<Found>) {
    let whole = head(&text[range.clone()], JUDGED);
    for literal in template::literals(whole) {
        let part = range.start + literal.range.start..range.start + literal.range.end;
        let value = &text[part.clone()];
        let bar = match bar {
            _ if literal.is_default => bar,
            Bar::Any if value.iter().any(u8::is_ascii_lowercase) => Bar::Numbered,
            _ => Bar::Random,
        };
        let is_word = || literal.is_default || value.find_byteset(b"\"'`()[]{}<>\\").is_none();
        if is_word() && is_secret(value, meaning, bar) && !inert::is_public(whole) {
            found.push(Found::by_value(text, part, meaning.rule()));
        }
    }
}

/// Reports `text[range]` if it is a secret, or else those parts of it that are.
pub(super) fn report(text: &[u8], range: Range<usize>, meaning: Meaning, bar: Bar, found: &mut Vec<Found>) {
    if is_secret(head(&text[range.clone()], JUDGED), meaning, bar) {
        found.push(Found::by_value(text, range, meaning.rule()));
    } else {
        report_parts(text, range, meaning, bar, found);
    }
}
