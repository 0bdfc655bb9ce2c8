//! Spells a placeholder in the shape of its value, so that it passes the same check as the value does.
//!
//! Only keys mode uses this. The shapes are a number, an e-mail address, a host name, hex, a UUID, base64, a JWT, and a token
//! of several parts. All that is random in the result comes from the ordinary placeholder, so the result tells nothing of
//! the value but its shape.

use std::sync::LazyLock;

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bstr::ByteSlice;
use regex::bytes::Regex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::found::Form;
use super::placeholder::{HEX_LABEL, MIN_HEX, holds_placeholder, weak_placeholder};
use super::texture::{is_strong, is_uuid, run_back};

/// What a masked part of an env file is, as far as its place tells.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// A comment, or text that is not understood. It has no shape.
    Text,
    /// A password or a token. It is no number and no address, even if it looks like one.
    Secret,
    Host,
    Value,
}

/// No country has this code, so no name under it resolves.
const NO_DOMAIN: &[u8] = b".xx";

static NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)^[+-]?\d+(\.\d+)?$").expect("a constant pattern"));
static ADDRESS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)^[\w.+-]+@[\w.-]+\.[A-Za-z]{2,}$").expect("a constant pattern"));

/// Makes the pieces of one placeholder.
struct Speller(u64);

impl Speller {
    fn next(&mut self) -> u64 {
        self.0 = xxh3_64_with_seed(b"", self.0);
        self.0
    }

    fn letters(&mut self, len: usize) -> Vec<u8> {
        weak_placeholder(len, self.next()).into()
    }

    fn drawn(&mut self, start: &[u8], symbols: &[u8], len: usize) -> Vec<u8> {
        let mut text = start.to_vec();
        text.resize_with(len, || symbols[self.next() as usize % symbols.len()]);
        text
    }

    fn hex(&mut self, like: &[u8]) -> Vec<u8> {
        let text = self.drawn(HEX_LABEL, b"0123456789abcdef", like.len());
        if like.iter().any(u8::is_ascii_lowercase) { text } else { text.to_ascii_uppercase() }
    }

    fn uuid(&mut self, like: &[u8]) -> Vec<u8> {
        let mut text = self.hex(like);
        for (at, symbol) in [(8, b'-'), (13, b'-'), (14, b'4'), (18, b'-'), (19, b'8'), (23, b'-')] {
            text[at] = symbol;
        }
        text
    }

    /// Letters with `end` after them, `len` bytes in all.
    fn ending(&mut self, end: &[u8], len: usize) -> Option<Vec<u8>> {
        Some([&self.letters(len.checked_sub(end.len()).filter(|&room| room > 0)?), end].concat())
    }

    /// The header stays, since it only names the algorithm and the key. The claims and the signature are made up.
    fn jwt(&mut self, value: &[u8]) -> Option<Vec<u8>> {
        let [header, claims, signature] = value.split_str(".").collect::<Vec<_>>()[..] else { return None };
        let decoded = BASE64_URL_SAFE_NO_PAD.decode(header).ok()?;
        serde_json::from_slice::<serde_json::Value>(&decoded).ok()?.get("alg")?;
        let mut made_up = br#"{"sub":"REDACTED"}"#.to_vec();
        let len =
            Some(claims.len() * 3 / 4).filter(|&len| len >= 2 && claims.len() % 4 != 1 && signature.len() >= 16)?;
        if len < made_up.len() {
            made_up = b"{}".into();
        }
        made_up.resize(len, b' ');
        Some([header, BASE64_URL_SAFE_NO_PAD.encode(made_up).as_bytes(), &self.base64(signature.len())].join(&b'.'))
    }

    /// The last symbol has no bits left over, which strict decoders insist on.
    fn base64(&mut self, len: usize) -> Vec<u8> {
        let mut text = self.letters(len);
        text[len - 1] = b'Q';
        text
    }

    /// One part of a token, in the alphabet of `like`.
    fn part(&mut self, like: &[u8]) -> Vec<u8> {
        let padding = run_back(like, |byte| byte == b'=').min(2);
        match () {
            () if like.is_empty() => Vec::new(),
            () if like.iter().all(u8::is_ascii_digit) => self.drawn(b"1", b"0123456789", like.len()),
            () if is_hex(like) => self.hex(like),
            () if like.len() >= MIN_HEX => [self.base64(like.len() - padding), vec![b'='; padding]].concat(),
            () => self.letters(like.len()),
        }
    }

    /// A token with its separators in their places. A `-` or `_` is also a symbol of base64, so it counts as a separator
    /// only after a number or hex.
    fn token(&mut self, mut rest: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        loop {
            let first = rest.find_byteset(b"-_.:|").map(|end| &rest[..end]);
            let first = first.filter(|it| it.len() >= 6 && it.iter().all(u8::is_ascii_digit) || is_hex(it));
            let end = first.map(<[u8]>::len).or_else(|| rest.find_byteset(b".:|")).unwrap_or(rest.len());
            text.extend(self.part(&rest[..end]));
            let Some((&separator, after)) = rest[end..].split_first() else { return text };
            text.push(separator);
            rest = after;
        }
    }
}

fn is_hex(text: &[u8]) -> bool {
    let has = |class: fn(&u8) -> bool| text.iter().any(class);
    text.len() >= MIN_HEX
        && text.iter().all(u8::is_ascii_hexdigit)
        && !(has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase))
}

/// The smallest number with as many digits, which is the likeliest to be within a setting's limits.
fn number(like: &[u8]) -> Vec<u8> {
    let first = like.iter().position(u8::is_ascii_digit);
    let digit =
        |(at, &byte): (usize, &u8)| if byte.is_ascii_digit() { b'0' + u8::from(Some(at) == first) } else { byte };
    like.iter().enumerate().map(digit).collect()
}

/// The placeholder for `value` in its own shape, or `None` if the `ordinary` one is as good.
pub(super) fn of(value: &[u8], form: Form, role: Role, ordinary: &[u8]) -> Option<Vec<u8>> {
    let mut speller = Speller(xxh3_64_with_seed(ordinary, 0));
    let prefix = match form {
        Form::Line(_) | Form::Number => return None,
        Form::Strong { prefix } if prefix > 0 && ordinary.starts_with(&value[..prefix]) => prefix,
        _ if value.starts_with(b"0x") && is_hex(&value[2..]) => 2,
        // Laravel reads this prefix of its key as the name of an encoding.
        _ if value.starts_with(b"base64:") => "base64:".len(),
        _ => 0,
    };
    let (prefix, rest) = value.split_at(prefix);
    // Where a password that a person has made up has its punctuation is a part of the secret.
    let is_token = || {
        let is_spelled = rest.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:|+/=".contains(byte));
        let is_padded = rest.len() >= MIN_HEX && rest.len() % 4 == 0 && rest.find_byteset(b".:|").is_none();
        is_spelled && (is_strong(value) || !prefix.is_empty() || is_hex(rest) || is_padded && rest.ends_with(b"="))
    };
    match role {
        Role::Text => None,
        Role::Host => speller.ending(NO_DOMAIN, value.len()),
        Role::Value if NUMBER.is_match(value) => Some(number(value)),
        Role::Value if ADDRESS.is_match(value) => {
            let domain = if value.len() >= 20 { b"@example.com".into() } else { [b"@x", NO_DOMAIN].concat() };
            speller.ending(&domain, value.len())
        }
        _ if is_uuid(rest) => Some([prefix, &speller.uuid(rest)].concat()),
        // A provider's token of one part keeps the placeholder that it has in every other file.
        _ => speller.jwt(value).or_else(|| {
            let token = is_token().then(|| [prefix, &speller.token(rest)].concat())?;
            let is_one_word = token[prefix.len()..].iter().all(u8::is_ascii_alphanumeric) && !is_hex(rest);
            (holds_placeholder(&token) && (!is_one_word || prefix.is_empty() || !ordinary.starts_with(prefix)))
                .then_some(token)
        }),
    }
}
