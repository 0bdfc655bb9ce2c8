//! Makes and recognises placeholders.
//!
//! A placeholder consists of letters and digits, and is exactly as long as the secret. No placeholder is a prefix of
//! another. Each is a marker followed by a *tag*, which tells it from the others in the file. The tag of a strong value
//! comes from a keyed hash of the value. The tag of a weak value comes from the file's name and the text before the
//! value.
//!
//! In the long form, the marker is `REDACTED` and a letter for the length. Where that leaves too little room for the
//! tag, the short form is used: `XX` and a character for the length, or `XQ` at a length of four bytes. Keys mode
//! also spells placeholders in hex, and their marker is `facade00`.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::{Match, Regex};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::found::{Form, Found};
use super::texture::{BOM, head, last_line, run, run_back, tail};
use super::{Engine, Span};

const LABEL: &[u8] = b"REDACTED";
pub(super) const HEX_LABEL: &[u8] = b"facade00";
/// The length of the shortest placeholder in hex.
pub(super) const MIN_HEX: usize = 16;
/// The symbols of a tag. There are no vowels and no `p`, so that a tag never spells a name that a detector reacts to.
const TAG: &[u8; 48] = b"0123456789bcdfghjklmnqrstvwxzBCDFGHJKLMNQRSTVWXZ";
const LENGTHS: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
/// The room that the long form keeps for a hash of the value.
const MIN_HASH: usize = 6;
/// From this length on, tags do not collide by chance.
const ROOMY: usize = 24;
const MAX_PROBES: u64 = 64;

fn long_marker(len: usize) -> Vec<u8> {
    // A placeholder of nine bytes has no letter for its length, and its tag is one digit. No longer placeholder has a
    // digit in that place.
    [LABEL, if len == 9 { &[] } else { LENGTHS.get(len..=len).unwrap_or(b"Z") }].concat()
}

fn short_marker(len: usize) -> Vec<u8> {
    match len {
        ..=3 => b"X".into(),
        4 => b"XQ".into(),
        _ => vec![b'X', b'X', LENGTHS[len]],
    }
}

fn tagged(mut marker: Vec<u8>, len: usize, mut next: impl FnMut() -> u8) -> Box<[u8]> {
    let symbols = if marker == LABEL { &TAG[..10] } else { TAG };
    // A tag has at most 32 symbols, and the rest of a longer placeholder is padding.
    marker.resize_with(len.min(marker.len() + 32), || symbols[usize::from(next()) % symbols.len()]);
    marker.resize(len, b'X');
    marker.into()
}

fn weak(len: usize, seed: u64, probe: u64) -> Box<[u8]> {
    let long = len >= 12 || len >= 9 && probe < 4;
    let mut state = xxh3_64_with_seed(&probe.to_le_bytes(), seed ^ len as u64);
    tagged(if long { long_marker(len) } else { short_marker(len) }, len, || {
        state = xxh3_64_with_seed(b"", state);
        state as u8
    })
}

/// A placeholder that depends on `len` and `seed` alone.
pub(crate) fn weak_placeholder(len: usize, seed: u64) -> Box<[u8]> {
    weak(len, seed, MAX_PROBES)
}

impl Span {
    /// Gives a weak span another placeholder of the same shape, which depends on `seed` and not on the value. `tries`
    /// counts those that were taken already.
    pub fn respell(&mut self, seed: u64, tries: usize) {
        let seed = xxh3_64_with_seed(&self.placeholder, seed ^ (tries as u64) << 32);
        let symbols: Vec<&mut u8> = self.placeholder.iter_mut().filter(|byte| byte.is_ascii_alphanumeric()).collect();
        let mut new = weak_placeholder(symbols.len(), seed);
        // When the short forms run out, the marker gives way to more tag, from its second character to its first.
        for (at, symbol) in new.iter_mut().take(2).enumerate().rev().take(tries / MAX_PROBES as usize) {
            *symbol = TAG[(seed >> (32 + 8 * at)) as usize % TAG.len()];
        }
        symbols.into_iter().zip(new).for_each(|(symbol, new)| *symbol = new);
    }
}

fn strong(prefix: &[u8], len: usize, hash: &[u8; 32]) -> Box<[u8]> {
    let fits = |prefix: &[u8]| len > prefix.len() + LABEL.len() + MIN_HASH;
    let marker = match () {
        () if fits(prefix) => [prefix, &long_marker(len)].concat(),
        () if fits(b"") => long_marker(len),
        () => short_marker(len),
    };
    let mut bytes = hash.iter().copied();
    tagged(marker, len, || bytes.next().unwrap_or(0))
}

fn is_short(word: &[u8]) -> bool {
    (4..=LABEL.len() + MIN_HASH).contains(&word.len())
        && word[0] == b'X'
        && word.strip_prefix(&*short_marker(word.len())).is_some_and(|tag| tag.iter().all(|byte| TAG.contains(byte)))
}

/// Where `text` holds a placeholder of eight bytes or more, without the prefix that it keeps. Shorter ones cannot be
/// told from chance.
pub(crate) fn placeholders(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    static FORMS: LazyLock<Regex> = LazyLock::new(|| {
        let tag = TAG.as_bstr();
        let hex = r"(?:facade00|FACADE00)[0-9a-fA-F-]{8,}";
        Regex::new(&format!(r"(?-u)REDACTED(?:[a-zZ][{tag}]+|[0-9])\b|\bXX[89a-e][{tag}]+\b|{hex}"))
            .expect("a constant pattern")
    });
    let whole = |found: &Match| found.as_bytes()[0] != b'X' || is_short(found.as_bytes());
    FORMS.find_iter(text).filter(whole).map(|found| found.range())
}

fn has_label(text: &[u8]) -> bool {
    text.contains_str(LABEL) || text.contains_str(HEX_LABEL) || text.contains_str("FACADE00")
}

/// Whether a short text, such as an entry of an env file, holds a placeholder of any length.
pub(crate) fn holds_placeholder(text: &[u8]) -> bool {
    has_label(text) || text.split(|byte| !byte.is_ascii_alphanumeric()).any(is_short)
}

/// Whether `text[range]` holds a placeholder or is part of one.
pub(super) fn touches(text: &[u8], range: &Range<usize>) -> bool {
    let symbol = |byte: u8| byte.is_ascii_alphanumeric();
    let start = range.start - run_back(tail(&text[..range.start], 256), symbol);
    let end = range.end + run(head(&text[range.end..], LABEL.len()), symbol);

    let padding = range.len() >= 8 && text[range.clone()].iter().all(|&byte| byte == b'X');
    padding || has_label(&text[start..end]) || is_short(&text[range.clone()])
        // The shortest forms turn up by chance between the slashes of base64.
        || text[range.clone()].split(|&byte| !symbol(byte)).any(|word| word.len() >= 6 && is_short(word))
}

/// Hands out the placeholders of one file, so that different values never share one.
#[derive(Clone, Default)]
pub(super) struct Mint {
    /// The placeholders in use that are short enough to collide. A strong one has the hash of the value that it stands
    /// for.
    taken: FxHashMap<Box<[u8]>, Option<[u8; 32]>>,
    /// For each seed and length of a weak placeholder, how many candidates have been used up.
    probes: FxHashMap<(u64, usize), u64>,
}

impl Mint {
    pub fn weak(&mut self, len: usize, seed: u64) -> Box<[u8]> {
        let used = self.probes.entry((seed, len)).or_default();
        let last = *used + MAX_PROBES;
        loop {
            let mut placeholder = weak(len, seed, *used);
            *used += 1;
            // Thousands of short passwords in one file can use up the short form. The marker's second character then
            // becomes part of the tag.
            if *used > last && len > 1 {
                placeholder[1] = TAG[xxh3_64_with_seed(&used.to_le_bytes(), seed) as usize % TAG.len()];
            }
            if len >= ROOMY {
                return placeholder;
            }
            if len < 2 || !self.taken.contains_key(&placeholder) || *used > last + MAX_PROBES {
                self.taken.insert(placeholder.clone(), None);
                return placeholder;
            }
        }
    }

    /// `prefix` is a literal of the rule, and `hash` a keyed hash of the value.
    pub fn strong(&mut self, prefix: &[u8], len: usize, hash: [u8; 32]) -> Box<[u8]> {
        let mut tag = hash;
        for _ in 0..MAX_PROBES {
            let placeholder = strong(prefix, len, &tag);
            if len >= ROOMY || *self.taken.entry(placeholder.clone()).or_insert(Some(hash)) == Some(hash) {
                return placeholder;
            }
            tag = *blake3::hash(&tag).as_bytes();
        }
        strong(prefix, len, &tag)
    }
}

/// Gives the findings of one file their placeholders.
#[derive(Clone, Default)]
pub(super) struct Labels {
    /// A hash of the file's name.
    seed: u64,
    mint: Mint,
}

impl Labels {
    pub fn new(path: &Path) -> Self {
        Self { seed: xxh3_64(path.file_name().unwrap_or_default().as_bytes()), mint: Mint::default() }
    }

    /// Returns the span for `found`, with its offset in `text`. `masked` is the end of the previous span.
    pub fn span(&mut self, engine: &Engine, text: &[u8], masked: usize, found: Found) -> Span {
        let before = last_line(&text[masked..found.range.start], 128);
        let seed = xxh3_64_with_seed(before.strip_prefix(BOM).unwrap_or(before).trim_ascii_start(), self.seed);
        self.span_by(engine, text, seed, found)
    }

    /// As [`Self::span`], with the `seed` from which a weak value's placeholder is made.
    pub fn span_by(&mut self, engine: &Engine, text: &[u8], seed: u64, found: Found) -> Span {
        let value = &text[found.range.clone()];
        let placeholder = match found.form {
            Form::Weak => self.mint.weak(value.len(), seed),
            Form::Number => [b"\"", &*self.mint.weak(value.len() - 2, seed), b"\""].concat().into(),
            Form::Strong { prefix } => {
                self.mint.strong(&value[..prefix], value.len(), blake3::keyed_hash(&engine.rules.key, value).into())
            }
            Form::Line(tag) => self.mint.strong(b"", value.len(), tag),
        };
        let (start, strong) = (found.range.start as u64, found.is_strong());
        let hash = || xxh3_64(blake3::keyed_hash(&engine.rules.key, value).as_bytes());
        Span { start, placeholder, strong, value_hash: if strong { 0 } else { hash() }, rule: found.rule }
    }
}
