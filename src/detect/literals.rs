//! Finds all the literals that detectors start from in one pass over the text, however many literals there are.
//!
//! At every second position of the text, the four bytes there are hashed and looked up in a table. Such a look-up is a
//! *probe*, and the four bytes are a *window*. Each literal is entered in the table under two neighbouring windows of
//! it, so one of them is probed whether the literal starts at an odd or an even position.
//!
//! A probe goes through two tables. The first is small enough to stay in the processor's cache, and lets about one probe
//! in ten through. The second is large, and lets little else than real windows through. The results are gathered as
//! bits, because a branch that the processor guesses wrong costs as much as ten probes.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::texture;

const COARSE_BITS: u32 = 16;
const FINE_BITS: u32 = 19;
/// This mask keeps the five bits of each byte that tell letters apart, so that upper and lower case become the same.
const COARSE_FOLD: u32 = 0x1f1f_1f1f;
/// This mask also keeps the bit that tells letters from digits and punctuation.
const FINE_FOLD: u32 = 0x5f5f_5f5f;
/// How many bytes go through the first table before the second is used.
const BATCH: usize = 128;
/// Words that literals share with much code. A window inside one is a poor choice.
const COMMON: &str = "variable _user_ password keyword _session value default _token_ _test_ _live _auth_ _key_ private \
    connection function _data: _api_ _dev string _set_ _sec_ create _path_ _info_ secret script _source access _prod";
const NO_ENTRY: u32 = u32::MAX;

/// The files in which a literal matters. A search with one scope also finds the literals of the scopes above it.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Everywhere = 3,
    /// Everywhere but in installed packages.
    Project = 2,
    /// Everywhere but in installed packages and source code.
    Data = 1,
}

#[derive(Clone)]
struct Entry<T> {
    owner: T,
    /// Where in the literal the window starts. An offset of -1 means the byte before the literal.
    offset: i32,
    next: u32,
}

/// A set of literals. Each has an owner, which is told of possible matches and must check them.
#[derive(Clone)]
pub(super) struct Literals<T> {
    coarse: Box<[bool; 1 << COARSE_BITS]>,
    /// For each slot, the widest scope of its literals, or 0 if it has none.
    fine: Box<[u8; 1 << FINE_BITS]>,
    first: FxHashMap<u32, u32>,
    entries: Vec<Entry<T>>,
}

#[inline(always)]
fn window(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

/// Returns a window's index in a table of `1 << bits` slots. The first three bytes are hashed and the fourth is added,
/// so that the windows of a text touch few cache lines.
#[inline(always)]
fn slot(window: u32, bits: u32) -> usize {
    (u64::from(window).wrapping_mul(0x009e_3779 << 40 | 1 << (40 - bits)) >> (64 - bits)) as usize
}

/// Scores how rare the bytes of a window are in ordinary text.
fn rarity(bytes: &[u8]) -> usize {
    let lower = bytes.to_ascii_lowercase();
    // The bytes are ordered by their frequency in code.
    let rank = |&byte: &u8| memchr::memchr(byte, b" etsrinaolcdp_umfghbv.ykw:(\"/-xjqz").map_or(40, |rank| 8 + rank);
    let pairs: usize = lower.split(|byte| !byte.is_ascii_lowercase()).map(texture::rare_pairs).sum();
    // The end of one word with the start of another is rarer than any part of a word.
    let joins_words = matches!(lower[..], [_, ref inner @ .., _] if !inner.iter().all(u8::is_ascii_lowercase));
    let is_common = str::from_utf8(&lower).is_ok_and(|lower| COMMON.contains(lower));
    (lower.iter().map(rank).sum::<usize>() + 20 * pairs + 30 * usize::from(joins_words)) / if is_common { 2 } else { 1 }
}

impl<T: Copy> Literals<T> {
    pub fn new() -> Self {
        Self {
            coarse: vec![false; 1 << COARSE_BITS].try_into().expect("the length is the array's"),
            fine: vec![0; 1 << FINE_BITS].try_into().expect("the length is the array's"),
            first: FxHashMap::with_capacity_and_hasher(24_000, Default::default()),
            entries: Vec::new(),
        }
    }

    /// Adds a literal of three bytes or more, by the windows of it that are rarest in text.
    pub fn add(&mut self, literal: &[u8], owner: T, scope: Scope) {
        let window = |offset: i32| &literal[offset.max(0) as usize..literal.len().min((offset + 4) as usize)];
        let score = |&offset: &i32| rarity(window(offset)).min(rarity(window(offset + 1)));
        // A window that reaches past the literal takes many slots, so only a short literal gets one.
        let offsets = if literal.len() <= 5 { -1..literal.len() as i32 - 3 } else { 0..literal.len() as i32 - 4 };
        let offset = offsets.max_by_key(score).unwrap_or(-1);
        self.add_at(literal, offset, owner, scope);
    }

    /// Adds a literal under the two windows that make up its five bytes from `offset` on. A position outside the
    /// literal stands for any byte.
    pub fn add_at(&mut self, literal: &[u8], offset: i32, owner: T, scope: Scope) {
        for offset in [offset, offset + 1] {
            let bytes = [0, 1, 2, 3].map(|index| literal.get((offset + index) as usize).copied());
            for any in (0..32).chain(64..96).take(if bytes.contains(&None) { 64 } else { 1 }) {
                let window = u32::from_le_bytes(bytes.map(|byte| byte.unwrap_or(any))) & FINE_FOLD;
                self.coarse[slot(window & COARSE_FOLD, COARSE_BITS)] = true;
                let widest = &mut self.fine[slot(window, FINE_BITS)];
                *widest = (*widest).max(scope as u8);
                let next = self.first.insert(window, self.entries.len() as u32).unwrap_or(NO_ENTRY);
                self.entries.push(Entry { owner, offset, next });
            }
        }
    }

    /// Makes the 64 probes in `batch`, and returns a bit for each one that hit.
    #[inline(never)]
    fn probe(&self, batch: &[u8; BATCH + 2], scope: Scope) -> u64 {
        let mut likely = 0;
        for group in (0..BATCH).step_by(32).rev() {
            let bytes: &[u8; 34] = batch[group..].first_chunk().expect("the batch has two spare bytes");
            for index in 0..16 {
                let slot = slot(window(bytes, 30 - 2 * index) & COARSE_FOLD, COARSE_BITS);
                likely = 2 * likely + u64::from(self.coarse[slot]);
            }
        }
        let mut hits = 0;
        while likely != 0 {
            let index = likely.trailing_zeros() as usize;
            likely &= likely - 1;
            hits |= u64::from(self.fine[slot(window(batch, 2 * index) & FINE_FOLD, FINE_BITS)] >= scope as u8) << index;
        }
        hits
    }

    /// Probes the positions in the range `probes`. Calls `report(owner, offset, at)` wherever byte `offset` of a
    /// literal may lie at position `at`. No literal in `scope` is missed, but a report can be a false alarm.
    pub fn search(&self, text: &[u8], probes: Range<usize>, scope: Scope, mut report: impl FnMut(T, isize, usize)) {
        let end = probes.end.min(text.len());
        for at in (probes.start..end).step_by(BATCH) {
            let padded;
            let batch = match text[at..].first_chunk() {
                Some(batch) => batch,
                None => {
                    padded = std::array::from_fn(|index| text.get(at + index).copied().unwrap_or(0));
                    &padded
                }
            };
            let mut hits = self.probe(batch, scope);
            while hits != 0 && at + 2 * (hits.trailing_zeros() as usize) < end {
                let index = 2 * hits.trailing_zeros() as usize;
                hits &= hits - 1;
                let mut next = self.first.get(&(window(batch, index) & FINE_FOLD)).copied().unwrap_or(NO_ENTRY);
                while let Some(entry) = self.entries.get(next as usize) {
                    report(entry.owner, entry.offset as isize, at + index);
                    next = entry.next;
                }
            }
        }
    }
}
