//! Takes the real values out of what a server sends back.
//!
//! A value becomes its placeholder, and an encoded value becomes filler, so no length changes. A value can be split
//! between two reads, so the end of each read is held back. How much is held depends only on what *kind* of characters it
//! ends in. If it depended on whether they match the start of a secret, the delay would give that away letter by letter.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use bstr::ByteSlice;
use percent_encoding::percent_encode;

use super::database_url::ESCAPED;
use crate::detect;
use crate::secret::Secret;

/// No encoding makes a value more than this many times as long.
const MOST_GROWTH: usize = 6;

pub(super) struct Scrubber {
    spellings: AhoCorasick,
    /// What takes the place of each spelling.
    replacements: Vec<Vec<u8>>,
    /// The values in lower case, as they would stand in a header's name.
    lowered: Vec<Secret>,
    most_held: usize,
    /// Whether a value has a character that tokens and their encodings do not.
    has_odd_characters: bool,
}

fn is_in_tokens(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=%\\".contains(&byte)
}

/// Besides the common encodings, a server may repeat a value with its case folded, or as part of a URL inside a URL.
fn spellings_in_replies(value: &[u8]) -> Vec<Secret> {
    let mut all = detect::spellings(value);
    let escaped = percent_encode(value, ESCAPED).to_string();
    let in_lower_hex = value.iter().map(|&byte| match percent_encode(&[byte], ESCAPED).to_string() {
        escape if escape.len() > 1 => escape.to_ascii_lowercase(),
        plain => plain,
    });
    let (lower, upper) = (value.to_ascii_lowercase(), value.to_ascii_uppercase());
    for other in [lower, upper, escaped.replace('%', "%25").into(), String::from_iter(in_lower_hex).into()] {
        let is_new = !all.is_empty() && all.iter().all(|spelling| spelling.expose() != other);
        all.extend(detect::spellings(&other).into_iter().take(is_new.into()));
    }
    all
}

impl Scrubber {
    /// Takes each value with its placeholder. Returns `None` if none of them is strong.
    pub fn new<'a>(secrets: impl Iterator<Item = (&'a Secret, &'a [u8])>) -> Result<Option<Self>, BuildError> {
        let (mut spellings, mut replacements, mut lowered) = (Vec::new(), Vec::new(), Vec::new());
        for (value, placeholder) in secrets {
            for spelling in spellings_in_replies(value.expose()) {
                let mut replacement = Vec::new();
                if spelling == *value {
                    replacement.extend(placeholder);
                    lowered.push(Secret::new(value.expose().to_ascii_lowercase()));
                }
                // This filler is valid in hex and in base64.
                replacement.resize(spelling.expose().len(), b'0');
                replacements.push(replacement);
                spellings.push(spelling);
            }
        }
        let Some(longest) = lowered.iter().map(|value| value.expose().len()).max() else { return Ok(None) };
        let has_odd_characters = spellings.iter().flat_map(Secret::expose).any(|&byte| !is_in_tokens(byte));
        // A prefilter skips to a value's rarest bytes. That is slow in base64, and the time would hint at those bytes.
        let spellings = AhoCorasick::builder()
            .prefilter(false)
            .match_kind(MatchKind::LeftmostLongest)
            .build(spellings.iter().map(Secret::expose))?;
        Ok(Some(Self { spellings, replacements, lowered, most_held: MOST_GROWTH * longest, has_odd_characters }))
    }

    /// Scrubs a text that is complete. Returns whether it has changed.
    pub fn scrub(&self, text: &mut [u8]) -> bool {
        let mut at = 0;
        while let Some(found) = self.spellings.find(&text[at..]) {
            text[at..][found.range()].copy_from_slice(&self.replacements[found.pattern()]);
            at += found.end();
        }
        at > 0
    }

    pub fn is_in_name(&self, header: &str) -> bool {
        self.lowered.iter().any(|value| header.as_bytes().contains_str(value.expose()))
    }
}

/// Scrubs a text that arrives in pieces.
pub(super) struct Scrubbing {
    scrubber: Arc<Scrubber>,
    held: Vec<u8>,
}

impl Scrubbing {
    pub fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, held: Vec::new() }
    }

    pub fn scrubber(&self) -> &Scrubber {
        &self.scrubber
    }

    /// Appends to `out` what can be passed on now. `is_last` says that no value can go on after `piece`.
    pub fn push(&mut self, piece: &[u8], is_last: bool, out: &mut Vec<u8>) {
        let Scrubber { most_held, has_odd_characters, .. } = *self.scrubber;
        let start = out.len();
        out.reserve(self.held.len() + piece.len());
        out.append(&mut self.held);
        out.extend_from_slice(piece);
        let may_be_in_value =
            |&&byte: &&u8| if has_odd_characters { !b"\r\n".contains(&byte) } else { is_in_tokens(byte) };
        let held =
            out[start..].iter().rev().take(if is_last { 0 } else { most_held }).take_while(may_be_in_value).count();
        self.scrubber.scrub(&mut out[start..]);
        self.held.extend(out.drain(out.len() - held..));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbing(value: &str) -> Scrubbing {
        let (value, placeholder) = (Secret::new(value), vec![b'P'; value.len()]);
        Scrubbing::new(Arc::new(Scrubber::new([(&value, &*placeholder)].into_iter()).unwrap().unwrap()))
    }

    fn token() -> String {
        ["q7Zx4Kw9", "Jv2Hn5Bt", "8Gm3Lc6R"].join("_")
    }

    #[test]
    fn a_value_is_replaced_wherever_it_is_split() {
        for value in [token(), token().replace('_', "! ")] {
            let text = format!("got {value}{value} and {}.", hex::encode(&value));
            let expected = format!("got {} and {}.", "P".repeat(2 * value.len()), "0".repeat(2 * value.len()));
            for size in 1..text.len() {
                let (mut stream, mut out) = (scrubbing(&value), Vec::new());
                text.as_bytes().chunks(size).for_each(|piece| stream.push(piece, false, &mut out));
                stream.push(b"", true, &mut out);
                assert_eq!(out.as_bstr(), expected);
            }
        }
    }

    #[test]
    fn a_value_is_found_with_its_case_folded_and_in_a_url_inside_a_url() {
        let value = token().replace('_', "+");
        for text in [value.to_lowercase(), value.to_uppercase(), value.replace('+', "%2b"), value.replace('+', "%252B")]
        {
            let mut out = Vec::new();
            scrubbing(&value).push(text.as_bytes(), true, &mut out);
            assert_eq!(out.as_bstr(), "0".repeat(text.len()));
        }
    }

    #[test]
    fn a_right_guess_is_held_back_no_longer_than_a_wrong_one() {
        let passed = |piece: &str| {
            let mut out = Vec::new();
            scrubbing(&token()).push(piece.as_bytes(), false, &mut out);
            out.len()
        };
        for length in 1..token().len() {
            assert_eq!(passed(&format!("guess {}", &token()[..length])), 6);
            assert_eq!(passed(&format!("guess {}", "w".repeat(length))), 6);
        }
        assert_eq!(passed("data: word\n\n"), 12);
    }
}
