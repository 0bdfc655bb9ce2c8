//! Picks the parts of source code that are worth searching, which are few.
//!
//! In code, a secret is a long run that is unlike an identifier, or comes with one of a few words. Without SIMD
//! there is no gate, and everything is searched.

use std::ops::Range;

use super::known::Pattern;
use crate::sys::simd::{Masks, Query, Simd};

/// Views of 64 bytes overlap, so that any 16 bytes lie within one.
const STEP: usize = 48;
/// How many steps before and after a run the literal that goes with it may be.
const BEFORE: usize = 2;
const AFTER: usize = 2;

/// Parts of the literals that lead to short secrets, and to keys. `?` is any byte.
const WORDS: [&[u8; 4]; 8] = [b"pass", b"pwd?", b"secr", b"://?", b"gin ", b"curl", b"mysq", b"sic "];

/// The first and last byte of each range in each set. A set holds exactly these, since they share their high half,
/// or are the same letters in both cases.
const SETS: [&[(u8, u8)]; 8] = [
    &[(b'a', b'o')],
    &[(b'p', b'z')],
    &[(b'A', b'O')],
    &[(b'P', b'Z')],
    &[(b'0', b'9')],
    &[(b'+', b'+'), (b'-', b'/')],
    &[(b'_', b'_')],
    &[(b'q', b'q'), (b'v', b'x'), (b'z', b'z'), (b'Q', b'Q'), (b'V', b'X'), (b'Z', b'Z')],
];
/// Lower case, upper case, digits, the rare letters, and all that a token is made of.
const SELECTORS: [u8; 5] = [0b11, 0b1100, 0b1_0000, 0b1000_0000, 0b111_1111];

/// The bits at which `8 + last` set bits start.
fn run_starts(bits: u64, last: u32) -> u64 {
    [1, 2, 4, last].into_iter().fold(bits, |bits, by| bits & bits >> by)
}

/// Whether the view holds a run of twelve bytes that is unlike an identifier.
#[inline(always)]
fn has_odd_run(masks: &Masks<5>) -> bool {
    let [lower, upper, digit, rare, token] = masks.classes;
    let runs = [1, 2, 4, 4].into_iter().fold(run_starts(token, 4), |bits, by| bits | bits << by);
    let crowded = |bits: u64| bits & (bits >> 1 | bits >> 2);
    let signs = digit & (lower | upper) >> 1 | crowded(upper) & (lower << 1 | lower >> 1 | lower >> 2) | crowded(rare);
    signs & runs | run_starts(lower | digit, 8) | run_starts(upper | digit, 8) != 0
}

#[derive(Clone)]
pub(super) struct Gate {
    simd: Simd,
    query: Query,
}

impl Gate {
    pub fn new(known: &[Pattern]) -> Option<Self> {
        let mut gate = Self { simd: Simd::detect()?, query: Query::default() };
        for (set, ranges) in SETS.into_iter().enumerate() {
            ranges.iter().flat_map(|&(first, last)| first..=last).for_each(|byte| gate.query.classes.insert(set, byte));
        }
        for (set, word) in WORDS.into_iter().enumerate() {
            for (sets, letter) in gate.query.words.iter_mut().zip(word) {
                let fits = |byte: &u8| *letter == b'?' || byte.eq_ignore_ascii_case(letter);
                (0..=u8::MAX).filter(fits).for_each(|byte| sets.insert(set, byte));
            }
        }
        // A known value that no run gives away shares the set of a word, which only opens the gate more often.
        let mut sets = [0, 2, 4, 5, 6, 7].into_iter().cycle();
        for pattern in known.iter().filter(|pattern| !pattern.bytes().contains(&0)) {
            let bytes = pattern.bytes();
            for at in pattern.anchors() {
                if !gate.is_odd(&bytes[at.saturating_sub(24)..bytes.len().min(at + 24)]) {
                    let set = sets.next()?;
                    gate.query.words.iter_mut().zip(&bytes[at..]).for_each(|(sets, &byte)| sets.insert(set, byte));
                }
            }
        }
        Some(gate)
    }

    fn is_odd(&self, bytes: &[u8]) -> bool {
        let mut odd = false;
        self.simd.classify(&self.query, SELECTORS, bytes, STEP, |_, masks| odd |= has_odd_run(&masks));
        odd
    }

    /// The parts of `probes` to search, in order.
    pub fn parts(&self, text: &[u8], probes: Range<usize>) -> Vec<Range<usize>> {
        let offset = probes.start.saturating_sub(AFTER * STEP);
        let near = text.get(offset..text.len().min(probes.end + (BEFORE + 2) * STEP)).unwrap_or_default();

        let mut parts: Vec<Range<usize>> = Vec::new();
        self.simd.classify(&self.query, SELECTORS, near, STEP, |step, masks| {
            let (odd, words) = (has_odd_run(&masks), masks.words & ((1 << STEP) - 1));
            if odd | (words != 0) {
                let at = offset + step * STEP;
                let part = match odd {
                    true => at.saturating_sub(BEFORE * STEP)..at + AFTER * STEP,
                    // The literal that holds the word lies around it.
                    false => {
                        (at + words.trailing_zeros() as usize).saturating_sub(16)
                            ..at + 80 - words.leading_zeros() as usize
                    }
                };
                add(&mut parts, part.start.max(probes.start)..part.end.min(probes.end));
            }
        });
        // Known values are looked for in UTF-16 too, and binary ones as they are.
        if memchr::memchr(0, near).is_some() { vec![probes] } else { parts }
    }
}

#[inline(never)]
fn add(parts: &mut Vec<Range<usize>>, mut part: Range<usize>) {
    while let Some(last) = parts.pop_if(|last| last.end >= part.start) {
        part = last.start.min(part.start)..last.end.max(part.end);
    }
    parts.extend((!part.is_empty()).then_some(part));
}
