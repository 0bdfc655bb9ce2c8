//! Speeds up the search of source code, by picking out the few parts that could hold a secret.
//!
//! In code, a secret is either a long run of characters that does not look like an identifier, or it stands near one of
//! a few words. SIMD instructions find both quickly. On a processor without them there is no prefilter, and the whole
//! text is searched.

use std::ops::Range;

use super::known::Pattern;
use crate::sys::simd::{Masks, Query, Simd};

/// A window of 64 bytes starts every this many bytes. The windows overlap so that any 16 bytes in a row lie within one
/// of them.
const STEP: usize = 48;
/// How many steps before and after a run the literal that goes with it may be.
const BEFORE: usize = 2;
const AFTER: usize = 2;

/// Parts of the literals that lead to short secrets and to private keys. A `?` stands for any byte.
const WORDS: [&[u8; 4]; 8] = [b"pass", b"pwd?", b"secr", b"://?", b"gin ", b"curl", b"mysq", b"sic "];

/// The byte sets, each as ranges from a first to a last byte. `ByteSets` can hold these exactly, because the bytes of
/// each set either share their high four bits or are the same letters in both cases.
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
/// Which of `SETS` make up each class, as bits. The classes are lower case, upper case, digits, rare letters, and all
/// characters of a token.
const SELECTORS: [u8; 5] = [0b11, 0b1100, 0b1_0000, 0b1000_0000, 0b111_1111];

/// Returns a bit for each position at which a run of `8 + last` set bits starts.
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
pub(super) struct Prefilter {
    simd: Simd,
    query: Query,
}

impl Prefilter {
    pub fn new(known: &[Pattern]) -> Option<Self> {
        let mut prefilter = Self { simd: Simd::detect()?, query: Query::default() };
        for (set, ranges) in SETS.into_iter().enumerate() {
            ranges
                .iter()
                .flat_map(|&(first, last)| first..=last)
                .for_each(|byte| prefilter.query.classes.insert(set, byte));
        }
        for (set, word) in WORDS.into_iter().enumerate() {
            for (sets, letter) in prefilter.query.words.iter_mut().zip(word) {
                let fits = |byte: &u8| *letter == b'?' || byte.eq_ignore_ascii_case(letter);
                (0..=u8::MAX).filter(fits).for_each(|byte| sets.insert(set, byte));
            }
        }
        // A known value that does not look random would be missed, so four of its bytes are added to the sets of one of
        // the words. Sharing a set only lets more text through, and never less.
        let mut sets = [0, 2, 4, 5, 6, 7].into_iter().cycle();
        for pattern in known.iter().filter(|pattern| !pattern.bytes().contains(&0)) {
            let bytes = pattern.bytes();
            for at in pattern.anchors() {
                if !prefilter.is_odd(&bytes[at.saturating_sub(24)..bytes.len().min(at + 24)]) {
                    let set = sets.next()?;
                    prefilter.query.words.iter_mut().zip(&bytes[at..]).for_each(|(sets, &byte)| sets.insert(set, byte));
                }
            }
        }
        Some(prefilter)
    }

    fn is_odd(&self, bytes: &[u8]) -> bool {
        let mut odd = false;
        self.simd.classify(&self.query, SELECTORS, bytes, STEP, |_, masks| odd |= has_odd_run(&masks));
        odd
    }

    /// Returns the parts of the range `probes` that need to be searched, in order.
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
                    // The word is only a part of a literal, so some bytes on both sides of it are searched too.
                    false => {
                        (at + words.trailing_zeros() as usize).saturating_sub(16)
                            ..at + 80 - words.leading_zeros() as usize
                    }
                };
                add(&mut parts, part.start.max(probes.start)..part.end.min(probes.end));
            }
        });
        // Text with a NUL byte is searched whole, because it may hold a known value in UTF-16 or a binary one.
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
