//! Masks an env file under the setting `env_files = "keys"`.
//!
//! The names stay readable, and so do values that are clearly harmless, such as a port number. Everything else is
//! masked, including comments.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::dotenv::{self, Item};
use super::found::{Form, Found};
use super::inert::listed;
use super::kind::Syntax;
use super::names::{self, Meaning};
use super::placeholder::Labels;
use super::texture::{is_random, pieces, run};
use super::{Engine, Span, weak_placeholder};

const RULE: &str = "env-value";
/// A larger file is masked whole.
const MAX_SIZE: usize = 1 << 20;

const SWITCHES: &str = "true false yes no on off 0 1 null none";
const VOCABULARY: &str = "development dev production prod staging test testing local localhost 127.0.0.1 0.0.0.0 debug \
    info warn warning error trace verbose json text utf-8 utf8 utc auto enabled disabled http https";
/// A name that ends in one of these holds a setting.
const SETTINGS: &str = "env environment stage mode level host hostname port url uri endpoint origin origins domain name \
    region zone tz timezone locale lang language dir directory path file driver connection adapter backend provider \
    format version model bucket database db schema queue channel prefix scheme protocol timeout ttl interval limit size \
    count max min workers threads concurrency retries seconds minutes hours days ms currency title encoding";

static URL: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?-u)^[a-z][a-z0-9+:]*://(?:[\w.-]*:([^\s/]+)@)?([\w.,:-]*(?:/[\w.-]*){0,4})(?:\?(?:(?:sslmode|schema|charset|ssl)=[\w-]+&?)+)?$";
    Regex::new(pattern).expect("a constant pattern")
});

/// The part of `value` to mask, which is empty if the value is harmless.
fn secret_part(name: &[u8], value: &[u8]) -> Range<usize> {
    let variable = value.strip_prefix(b"${").and_then(|rest| rest.strip_suffix(b"}"));
    if variable.is_some_and(|name| name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')) {
        return 0..0;
    }
    let words: Vec<_> = pieces(name).filter(|piece| piece[0].is_ascii_alphabetic()).collect();
    let meaning = names::meaning(name);
    let private =
        meaning.is_some() || words.iter().any(|word| listed("webhook hook pin salt seed private secret", word));
    let setting = words.last().is_some_and(|last| listed(SETTINGS, last))
        || words.first().is_some_and(|first| listed("max min num", first));
    if listed(SWITCHES, value) && meaning != Some(Meaning::Password) || !private && listed(VOCABULARY, value) {
        return 0..0;
    }
    if private || !setting {
        return 0..value.len();
    }
    let plain = |text: &[u8]| !text.split(|byte| b"/.,:".contains(byte)).any(|part| is_random(part) || part.len() > 40);
    match URL.captures(value) {
        Some(url) if plain(&url[2]) => url.get(1).map_or(0..0, |password| password.range()),
        None if value.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"_-./, ".contains(&byte)) && plain(value) => {
            0..0
        }
        _ => 0..value.len(),
    }
}

/// Returns the parts of an item to mask: the secret part of its value, and its comment. Comments often hold an old
/// value.
fn secret_parts(text: &[u8], item: &Item) -> [Range<usize>; 2] {
    let written = &item.written;
    let part = item.key.as_ref().map_or(0..0, |key| secret_part(key.as_bytes(), &text[written.clone()]));
    let rest = &text[written.end..item.range.end];
    let quote = usize::from(item.key.is_some() && rest.first().is_some_and(|byte| b"\"'`".contains(byte)));
    let marks = quote + run(&rest[quote..], |byte| b" \t#".contains(&byte));
    [written.start + part.start..written.start + part.end, written.end + marks..item.range.end]
}

/// Collects an env file, and masks it at its end.
#[derive(Clone)]
pub(super) struct Reader {
    labels: Labels,
    text: Vec<u8>,
    len: usize,
}

impl Reader {
    pub fn new(path: &Path) -> Self {
        Self { labels: Labels::new(path), text: Vec::new(), len: 0 }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.len += bytes.len();
        if self.len <= MAX_SIZE {
            self.text.extend_from_slice(bytes);
        }
    }

    pub fn finish(mut self, engine: &Engine) -> Vec<Span> {
        if self.len > MAX_SIZE {
            let placeholder = weak_placeholder(self.len, 0);
            return vec![Span { start: 0, placeholder, rule: RULE.into(), strong: false, value_hash: 0 }];
        }
        let text = &self.text;
        let mut found = Vec::new();
        for part in dotenv::parse(text).iter().flat_map(|item| secret_parts(text, item)) {
            // Each line is masked separately, so that the line breaks stay where they are.
            let mut at = part.start;
            for line in text[part].split(|byte| b"\n\r".contains(byte)) {
                let range = at..at + line.len();
                at = range.end + 1;
                if !line.trim().is_empty() {
                    found.push(Found::new(range, RULE, Form::Weak));
                }
            }
        }
        engine.search(text, 0..text.len(), Syntax::Config, 0, &mut found);
        let mut masked = 0;
        let span = |found: Found| {
            let before = std::mem::replace(&mut masked, found.range.end);
            self.labels.span(engine, text, before, found)
        };
        found.into_iter().map(span).collect()
    }
}
