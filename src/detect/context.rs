//! Secrets that only their name gives away, such as `password: hunter2`.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment;
use super::found::{Form, Found};
use super::inert::{self, listed};
use super::kind::Syntax;
use super::names::Meaning;
use super::setting::{JUDGED, Setting};
use super::texture::{self, head, is_random, pieces};

/// How much a value must look like a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bar {
    /// It is a setting, so any value counts.
    Any,
    /// It may be prose or a code sample.
    Unusual,
    Random,
}

/// `S3cr3t!pw`: letters and digits, mixed further than in a name such as `user1`.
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
    let one_word = || value.iter().all(u8::is_ascii_graphic);
    let numbered = || one_word() && value.iter().any(u8::is_ascii_digit) && value.iter().any(u8::is_ascii_alphabetic);
    let likely = match (meaning, bar) {
        (Meaning::Password, Bar::Any) => !inert::is_sentence(value),
        (Meaning::Password, Bar::Unusual) => {
            let list = value.iter().all(|&byte| byte.is_ascii_digit() || byte == b',') && value.contains(&b',');
            value.split_str(" ").count() <= 4 && !list && !inert::is_sentence(value) && !inert::is_toy(value)
        }
        (Meaning::Password, Bar::Random) => value.len() >= 8 && one_word() && (is_random(value) || is_mixed(value)),
        (Meaning::Credential, Bar::Any) => value.len() >= 6 && one_word(),
        (Meaning::Credential, Bar::Unusual) => value.len() >= 8 && numbered() && !inert::is_toy(value),
        (Meaning::Credential, Bar::Random) => is_token(value, 12),
        (Meaning::Token, Bar::Any) => is_token(value, 10),
        (Meaning::Token, _) => is_token(value, 13),
        (Meaning::Key, _) => {
            is_token(value, 24)
                && !value.iter().all(u8::is_ascii_digit)
                && !texture::is_uuid(value)
                && !texture::is_sequence(value)
        }
    };
    likely && !inert::is_inert(value)
}

/// Looks at the name that holds `text[stem]`, and reports its value if that is a secret. Returns where to look for
/// the next name.
pub(super) fn find(text: &[u8], stem: Range<usize>, syntax: Syntax, found: &mut Vec<Found>) -> usize {
    let name_end = assignment::name_end(text, stem.end);
    let Some((setting, meaning)) = Setting::at(text, stem.start, name_end, syntax) else { return name_end };
    let rule = if meaning == Meaning::Password { "password" } else { "credential" };
    let (start, rest) = (setting.value.start, &text[setting.value.start..]);
    if let Some(lines) = setting.block(meaning) {
        found.extend(lines.into_iter().map(|line| Found::by_value(text, line, rule)));
        return start;
    }
    if let Some(number) = setting.bare_number().filter(|_| meaning == Meaning::Password) {
        found.push(Found::new(number, rule, Form::Number));
        return start;
    }
    let Some((len, bar)) = setting.extent(head(rest, JUDGED)) else { return name_end };
    let is_cut = len + 8 > JUDGED;
    // The rules for headers mask just the token in `Authorization: Bearer …`.
    let has_scheme = rest[..len].split_once_str(" ").is_some_and(|(word, _)| listed("bearer basic token bot", word));
    if has_scheme || !is_secret(&rest[..len], meaning, bar) {
        return if is_cut && setting.value.quote.is_none() { start + JUDGED / 2 } else { name_end };
    }
    let len = is_cut.then(|| setting.extent(rest)).flatten().map_or(len, |(len, _)| len);
    found.push(Found::by_value(text, start..start + len, rule));
    start + len
}
