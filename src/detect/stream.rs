//! Masks a program's output as it arrives.
//!
//! A secret can be split between two reads, so text is held back until its line is complete. If the program goes quiet
//! in the middle of a line, as at a prompt, the held text is *released* except for what could be the start of a secret.
//!
//! What is held back depends only on the kind of its characters, and never on whether it matches the start of a known
//! value. Otherwise anyone who can make the program echo a guess could learn a value letter by letter from the delay.

use std::path::Path;
use std::sync::Arc;

use bstr::ByteSlice;

use super::found::{self, Form, Found};
use super::kind::Syntax;
use super::placeholder::Labels;
use super::texture::{is_base64, is_quote, is_random, run_back, tail};
use super::{Engine, KNOWN_RULE, known, search};
use crate::secret::Secret;

/// How much released text is searched again, for a key's first line or a name whose value comes later.
const HISTORY: usize = 16 << 10;
/// An unfinished line is held back until it is twice this long. Then all but this much of it is released.
const MAX_HELD: usize = 64 << 10;
/// A line that ends in fewer characters of base64 than this is not taken for one that a tool has wrapped.
const MIN_WRAPPED: usize = 20;
/// Stands in for the rest of an unfinished word, to see whether that could become a secret.
const CONTINUATION: &[u8] = b"q7Zx4Kw9Jv2Hn5Bt8Gm3Lc6Rd1Fy0Ws7Xq4Zk9Vj2Nh5Tb8Mg3Cl6Dr1";

/// Where the last line of a file may have begun a secret, by three standards from the narrowest to the widest.
pub(crate) struct Unfinished {
    /// A rule would find a secret there if the text went on, or the last word looks random.
    pub like_secret: Option<usize>,
    /// The last word is not spelled as words are.
    pub odd_word: Option<usize>,
    pub any_word: Option<usize>,
}

impl Engine {
    /// Judges a last `line` that has no end. Call this on an engine without known values, so that the answer tells nothing
    /// about them.
    pub fn unfinished(&self, line: &[u8]) -> Unfinished {
        let end = line.len();
        let word = end - run_back(line, |byte| byte > b' ' && !is_quote(byte) && !b"()[]{}<>,;".contains(&byte));
        let by_rule = ["\n", "\"\n", "'\n", "@db/\n", "</a>\n"].into_iter().filter_map(|closing| {
            let (continued, mut found) = ([line, CONTINUATION, closing.as_bytes()].concat(), Vec::new());
            self.search(&continued, 0..continued.len(), Syntax::Text, 0, &mut found);
            found.into_iter().find(|one| one.range.end > end).map(|one| one.range.start)
        });
        let by_prefix = search::first_prefix(&[line, CONTINUATION].concat(), word);
        let like_secret =
            by_rule.chain(by_prefix).chain(is_random(&line[word..]).then_some(word)).min().filter(|&at| at < end);
        let has = |class: fn(&u8) -> bool| line[word..].iter().skip(1).any(class);
        let is_odd = has(u8::is_ascii_alphabetic) && (has(u8::is_ascii_digit) || has(u8::is_ascii_uppercase));
        let earliest = |other: Option<usize>| like_secret.into_iter().chain(other).min();
        Unfinished { like_secret, odd_word: earliest(is_odd.then_some(word)), any_word: earliest(Some(word)) }
    }
}

pub(crate) struct Stream {
    engine: Engine,
    /// Recent output, as it came. The first `released` bytes have been passed on.
    text: Vec<u8>,
    released: usize,
    /// Whether the last byte passed on was masked.
    in_secret: bool,
    alerts: Vec<Arc<str>>,
}

impl Stream {
    /// `also` holds values that are masked even if they are weak.
    pub fn new(engine: &Engine, also: &[Secret]) -> Self {
        // The values are also looked for line by line, since a terminal changes the line ends.
        let lines = also.iter().flat_map(|value| value.expose().lines().map(<[u8]>::trim_ascii));
        let parts = lines.filter(|line| !line.starts_with(b"-----")).flat_map(|line| line.chunks(known::MAX_LEN));
        let values =
            also.iter().map(Secret::expose).filter(|value| value.contains(&b'\n') && value.len() <= known::MAX_LEN);
        let more = parts.flat_map(|part| known::patterns(part, known::is_strong(part)));
        let encoded = values.flat_map(|value| known::patterns(value, known::is_strong(value)).into_iter().skip(1));
        let engine = engine.with_patterns(engine.known.iter().cloned().chain(more).chain(encoded).collect());
        Self { engine, text: Vec::new(), released: 0, in_secret: false, alerts: Vec::new() }
    }

    /// Appends to `out` the complete lines so far, masked.
    pub fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        for chunk in bytes.chunks(4 * MAX_HELD) {
            self.text.extend_from_slice(chunk);
            let line_end = memchr::memrchr2(b'\n', b'\r', chunk).map(|at| self.text.len() - chunk.len() + at + 1);
            let overflow = (self.text.len() - self.released >= 2 * MAX_HELD).then(|| self.text.len() - MAX_HELD);
            if let Some(end) = line_end.max(overflow) {
                self.release(self.wrapped_lines(end), out);
            }
        }
    }

    /// Call this when the program has gone quiet. It releases the text that is held, except what may be the start of a
    /// secret.
    pub fn idle(&mut self, out: &mut Vec<u8>) {
        if self.released < self.text.len() {
            self.release(self.unfinished_word().min(self.wrapped_lines(self.last_run())), out);
        }
    }

    /// Call this when the program has stayed quiet for long, and so may be waiting for an answer. A last word is then
    /// released too, if it is spelled as words are.
    pub fn stalled(&mut self, out: &mut Vec<u8>) {
        if self.released < self.text.len() {
            self.release(self.unfinished_word().min(self.odd_word()), out);
        }
    }

    pub fn finish(&mut self, out: &mut Vec<u8>) {
        self.release(self.text.len(), out);
    }

    /// The rule of each secret masked since the last call.
    pub fn take_alerts(&mut self) -> Vec<Arc<str>> {
        std::mem::take(&mut self.alerts)
    }

    fn search(&self, text: &[u8]) -> Vec<Found> {
        let mut found = Vec::new();
        self.engine.search(text, 0..text.len(), Syntax::Text, 0, &mut found);
        for short in self.engine.known.iter().map(known::Pattern::bytes).filter(|bytes| bytes.len() < 5) {
            found.extend(text.find_iter(short).map(|at| Found::new(at..at + short.len(), KNOWN_RULE, Form::Weak)));
        }
        found::merge(&mut found);
        found
    }

    /// Returns where the run of characters starts that a known value could consist of, at the end of the text.
    fn last_run(&self) -> usize {
        let has_spaces = self.engine.known.iter().any(|pattern| pattern.bytes().contains(&b' '));
        let held = tail(&self.text[self.released..], self.longest_known());
        self.text.len() - run_back(held, |byte| byte > b' ' || has_spaces && !b"\r\n".contains(&byte))
    }

    /// Returns where the lines before `end` start that look like base64 or hex which goes on in the next line.
    fn wrapped_lines(&self, end: usize) -> usize {
        let first = self.released.max(end.saturating_sub(2 * self.longest_known()));
        let mut start = end;
        while start > first {
            let before = self.text[..start].trim_ascii_end();
            let length = run_back(tail(before, MAX_HELD), |byte| is_base64(byte) || b"-_".contains(&byte));
            let is_encoded = length >= MIN_WRAPPED && tail(before, length).iter().any(u8::is_ascii_alphanumeric);
            if !is_encoded || !self.text[before.len()..start].contains(&b'\n') {
                break;
            }
            start = before.len() - length;
        }
        start.max(first).min(end)
    }

    /// Returns where the last word starts if it is not spelled as words and numbers are, or else the end of the text.
    fn odd_word(&self) -> usize {
        let (text, end) = (&self.text, self.text.len());
        let word = tail(text, run_back(tail(text, self.longest_known()), |byte| byte > b' ' && !is_quote(byte)));
        let is_odd = |part: &[u8]| {
            let has = |class: fn(&u8) -> bool| part.iter().any(class);
            let is_mixed = part.iter().skip(1).any(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase);
            is_mixed || has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
        };
        // What follows an escape is a colour code, and its letters and digits are no word.
        let plain = match text[..end - word.len()].ends_with(b"\x1b") {
            true => word.iter().position(u8::is_ascii_alphabetic).map_or(&[][..], |at| &word[at + 1..]),
            false => word,
        };
        if plain.split(|byte| !byte.is_ascii_alphanumeric()).any(is_odd) { end - plain.len() } else { end }
    }

    fn longest_known(&self) -> usize {
        self.engine.known.iter().map(|pattern| pattern.bytes().len()).max().unwrap_or(0)
    }

    /// Returns where the last word starts if it could be the start of a secret, or else the end of the text.
    fn unfinished_word(&self) -> usize {
        let (text, end) = (&self.text, self.text.len());
        let word = end - run_back(&text[self.released..], |byte| byte > b' ' && !is_quote(byte));
        let token = end - run_back(&text[word..], |byte| is_base64(byte) || b"-_.~:!".contains(&byte));
        let continued = [text, CONTINUATION].concat();
        let by_rule = |one: &Found| one.range.end > end && *one.rule != *KNOWN_RULE;
        let by_context = self.search(&continued).into_iter().find(by_rule).map(|one| one.range.start);
        let by_prefix = search::first_prefix(&continued, token).filter(|&start| start + 3 <= end);
        let authority = text[word..].rfind("://").map(|at| word + at + 3).filter(|&at| !text[at..].contains(&b'/'));
        // Formats with no prefix, and the user's own formats, can be told only by how the word looks.
        let custom = !self.engine.rules.trusted.is_empty() || !self.engine.rules.untrusted.is_empty();
        let open = text.last().is_some_and(|byte| !b":.!=".contains(byte));
        let unusual =
            is_random(&text[token..]) || custom && text[word..].iter().any(|byte| b"_-@0123456789".contains(byte));
        let by_look = (open && unusual && token < end).then_some(word);
        [by_context, by_prefix, authority, by_look].into_iter().flatten().min().unwrap_or(end).min(end)
    }

    /// Passes on the text up to `end`, masked. If a secret lies across `end`, the whole of it is passed on.
    fn release(&mut self, mut end: usize, out: &mut Vec<u8>) {
        if end <= self.released {
            return;
        }
        let mut at = self.released;
        let (mut masked, mut after_line) = (0, false);
        for mut found in self.search(&self.text) {
            let (range, is_line) = (found.range.clone(), matches!(found.form, Form::Line(_)));
            if range.start >= end {
                break;
            }
            if range.end > at {
                // A key's later lines are not here yet, so each line is hashed by itself.
                found.form = if is_line { Form::Strong { prefix: 0 } } else { found.form };
                let span = Labels::new(Path::new("")).span(&self.engine, &self.text, masked, found);
                let next_line = is_line && after_line && !self.text[masked..range.start].contains_str("BEGIN");
                if !(next_line || range.start < at && self.in_secret) {
                    self.alerts.push(span.rule);
                }
                out.extend_from_slice(&self.text[at..range.start.max(at)]);
                out.extend_from_slice(&span.placeholder[at.saturating_sub(range.start)..]);
                at = range.end;
            }
            (masked, after_line) = (range.end, is_line);
        }
        end = end.max(at);
        out.extend_from_slice(&self.text[at..end]);
        self.in_secret = masked == end;
        let forgotten = end.saturating_sub(HISTORY);
        self.text.drain(..forgotten);
        self.released = end - forgotten;
    }
}
