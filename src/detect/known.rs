//! Finds known values, in every encoding in which a program may write them.
//!
//! Each value is turned into several patterns: the value itself, and its forms in base64, hex, URL encoding, JSON, HTML
//! and UTF-16.

use std::ops::Range;

use base64::Engine as _;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::texture::{bits, head, is_wordy};
use super::{inert, placeholder, wide};
use crate::secret::Secret;

/// A longer value is cut into parts, so that each of its encodings fits a scanner's look-ahead.
pub(super) const MAX_LEN: usize = 16 << 10;
/// A known value must be at least this hard to guess. It is masked wherever it appears, so an agent could write a file
/// of guesses and see which one is masked.
const MIN_BITS: usize = 40;
const MIN_ENCODED_LEN: usize = 8;

const URL_PART: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const URL_PATH: &AsciiSet = &URL_PART.remove(b'/');
const URL_SCRIPT: &AsciiSet = &URL_PART.remove(b'!').remove(b'*').remove(b'\'').remove(b'(').remove(b')');

/// Whether a value is hard enough to guess that it may be masked everywhere.
pub(super) fn is_strong(value: &[u8]) -> bool {
    let mut seen = [false; 256];
    let distinct = value.iter().filter(|&&byte| !std::mem::replace(&mut seen[usize::from(byte)], true)).count();
    value.len() >= 10
        && distinct >= 7
        && bits(value) >= MIN_BITS
        && !inert::is_stand_in(value)
        && !placeholder::touches(value, &(0..value.len()))
}

/// One spelling of a known value.
#[derive(Clone)]
pub(super) struct Pattern {
    bytes: Secret,
    /// Whether line breaks may occur within a match. That is so for base64 and hex, which tools break into lines.
    wraps: bool,
    pub strong: bool,
}

/// Every spelling of `value`.
pub(super) fn patterns(value: &[u8], strong: bool) -> Vec<Pattern> {
    let mut all = vec![Pattern { bytes: Secret::new(value), wraps: false, strong }];
    let mut add = |bytes: Vec<u8>, wraps: bool| {
        let bytes = Secret::new(bytes);
        if bytes.expose().len() >= MIN_ENCODED_LEN && all.iter().all(|pattern| pattern.bytes != bytes) {
            all.push(Pattern { bytes, wraps, strong });
        }
    };
    for shift in 0..3 {
        let shifted = Secret::new([&[0; 2][..shift], value].concat());
        for alphabet in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            // The symbols at both ends also depend on the bytes around the value, so only those in between are kept.
            let whole = (shift * 8).div_ceil(6)..(shift + value.len()) * 8 / 6;
            add(alphabet.encode(shifted.expose()).as_bytes().get(whole).unwrap_or_default().into(), true);
        }
    }
    add(hex::encode(value).into(), true);
    add(hex::encode_upper(value).into(), true);
    if let Ok(text) = str::from_utf8(value) {
        for set in [URL_PART, URL_PATH, URL_SCRIPT] {
            let encoded = percent_encode(value, set).to_string();
            add(encoded.replace("%20", "+").into(), false);
            add(encoded.into(), false);
        }
        let quoted = serde_json::Value::from(text).to_string();
        let json = &quoted[1..quoted.len() - 1];
        add(json.into(), false);
        add(json.replace('/', "\\/").into(), false);
        add(escaped(json, |c| !c.is_ascii()), false);
        add(escaped(json, |c| "<>&".contains(c)), false);
        add(text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").into(), false);
        add(text.encode_utf16().map(|unit| wide::narrow(unit.into())).collect(), false);
        // Without the last high byte, this matches UTF-16 of either byte order.
        add(text.encode_utf16().flat_map(u16::to_le_bytes).take(2 * text.encode_utf16().count() - 1).collect(), false);
    }
    all
}

fn escaped(json: &str, wanted: impl Fn(char) -> bool) -> Vec<u8> {
    let spell = |c: char| match wanted(c) {
        true => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        false => c.to_string(),
    };
    json.chars().map(spell).collect::<String>().into()
}

fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl Pattern {
    pub fn bytes(&self) -> &[u8] {
        self.bytes.expose()
    }

    /// Returns the offsets of the five-byte parts by which the search finds this pattern. The first is a part that is
    /// rare in text. A pattern that wraps gets a second, in case a line break falls into the first. A pattern shorter
    /// than five bytes has none.
    pub fn anchors(&self) -> Vec<usize> {
        let bytes = head(self.bytes(), 128);
        let Some(last) = bytes.len().checked_sub(5) else { return Vec::new() };
        let rare = |&at: &usize| {
            let part = &bytes[at..at + 5];
            !is_wordy(part) && part[0] != part[1] && part[2] != part[3]
        };
        // The second half is tried first, because all tokens of one provider start alike.
        let first = (last / 2..=last).chain(0..last / 2).find(rare).unwrap_or(last);
        if self.wraps && first >= 5 { vec![first, first - 5] } else { vec![first] }
    }

    /// Returns the range of the whole match, if the pattern matches `text` with its byte `offset` at position `at`.
    pub fn around(&self, text: &[u8], offset: usize, at: usize) -> Option<Range<usize>> {
        let (before, after) = self.bytes().split_at(offset);
        let (ahead, matched) = self.follow(after.iter(), text[at..].iter());
        if matched < after.len() {
            return None;
        }
        let (back, matched) = self.follow(before.iter().rev(), text[..at].iter().rev());
        (matched == before.len()).then_some(at - back..at + ahead)
    }

    /// Compares `text` with `pattern` until they differ. Returns how many bytes of the text and how many of the pattern
    /// have matched. The two differ when the text has line breaks.
    fn follow<'a>(&self, pattern: impl Iterator<Item = &'a u8>, text: impl Iterator<Item = &'a u8>) -> (usize, usize) {
        let mut pattern = pattern.peekable();
        let (mut taken, mut matched, mut gap) = (0, 0, 0);
        for byte in text {
            let Some(&wanted) = pattern.peek() else { break };
            if byte == wanted {
                pattern.next();
                (matched, gap) = (matched + 1, 0);
            } else if self.wraps && gap < 32 && (is_line_break(*byte) || *byte == b' ') {
                gap += 1;
            } else {
                break;
            }
            taken += 1;
        }
        (taken, matched)
    }

    /// Returns the parts of a match to mask. The line breaks and indentation in a wrapped match are left out.
    pub fn parts(&self, text: &[u8], found: Range<usize>) -> Vec<Range<usize>> {
        let mut start = found.start;
        let part = |bytes: &[u8]| {
            let range = start..start + bytes.len();
            start = range.end + 1;
            range
        };
        text[found].split(|&byte| self.wraps && (is_line_break(byte) || byte == b' ')).map(part).collect()
    }
}
