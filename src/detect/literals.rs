//! Finds all the literals that detectors start from in one pass over the text, however many literals there are.
//!
//! At every second position of the text, the four bytes there are hashed and looked up in a table. Such a look-up is a
//! *probe*, and the four bytes are a *window*. Each literal is entered in the table under two neighbouring windows of
//! it, so one of them is probed whether the literal starts at an odd or an even position.
//!
//! A probe goes through two tables. The first is small enough to stay in the processor's cache, and lets about one probe
//! in ten through. The second is large, and lets little else than real windows through. Neither step has a branch that
//! depends on the text, because a branch that the processor guesses wrong costs as much as ten probes.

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
const BATCH: usize = 512;
const PROBES: usize = BATCH / 2;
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
    /// Both tables hold, for each slot, the widest scope of its literals, or 0 if it has none.
    coarse: Box<[u8; 1 << COARSE_BITS]>,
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

/// Scores how rare these bytes are in ordinary text, once they have been folded with `COARSE_FOLD`.
fn rarity(bytes: &[u8]) -> usize {
    let folded: Vec<u8> = bytes.iter().map(|byte| byte & COARSE_FOLD as u8 | 0x60).collect();
    // The letters are ordered by their frequency in code. A space folds to the backtick, and an underscore to DEL.
    let rank = |&byte: &u8| memchr::memchr(byte, b"`etsrinaolcdp\x7fumfghbvykwxjqz").unwrap_or(20);
    let pairs: usize = folded.split(|byte| !byte.is_ascii_lowercase()).map(texture::rare_pairs).sum();
    folded.iter().map(rank).sum::<usize>() + 12 * pairs
}

impl<T: Copy> Literals<T> {
    pub fn new() -> Self {
        Self {
            coarse: vec![0; 1 << COARSE_BITS].try_into().expect("the length is the array's"),
            fine: vec![0; 1 << FINE_BITS].try_into().expect("the length is the array's"),
            first: FxHashMap::with_capacity_and_hasher(14_000, Default::default()),
            entries: Vec::new(),
        }
    }

    /// Adds a literal of three bytes or more, by the windows of it that are rarest in text.
    pub fn add(&mut self, literal: &[u8], owner: T, scope: Scope) {
        let offset = match literal.len() {
            3 => -1,
            4 => -i32::from(rarity(&literal[..3]) >= rarity(&literal[1..])),
            len => {
                let score = |&at: &usize| rarity(&literal[at..at + 4]).min(rarity(&literal[at + 1..at + 5]));
                (0..len - 4).max_by_key(score).unwrap_or(0) as i32
            }
        };
        self.add_at(literal, offset, owner, scope);
    }

    /// Adds a literal under the two windows that make up its five bytes from `offset` on. A position outside the
    /// literal stands for any byte.
    pub fn add_at(&mut self, literal: &[u8], offset: i32, owner: T, scope: Scope) {
        for offset in [offset, offset + 1] {
            let bytes = [0, 1, 2, 3].map(|index| literal.get((offset + index) as usize).copied());
            for any in (0..32).chain(64..96).take(if bytes.contains(&None) { 64 } else { 1 }) {
                let window = u32::from_le_bytes(bytes.map(|byte| byte.unwrap_or(any))) & FINE_FOLD;
                let coarse = &mut self.coarse[slot(window & COARSE_FOLD, COARSE_BITS)];
                for widest in [coarse, &mut self.fine[slot(window, FINE_BITS)]] {
                    *widest = (*widest).max(scope as u8);
                }
                let next = self.first.insert(window, self.entries.len() as u32).unwrap_or(NO_ENTRY);
                self.entries.push(Entry { owner, offset, next });
            }
        }
    }

    /// Makes the probes in the first `len` bytes of `batch`, and a few more. Returns how many hit, and writes their
    /// halved positions to `hits`.
    #[inline(never)]
    fn probe(&self, batch: &[u8; BATCH + 2], len: usize, scope: Scope, hits: &mut [u8; PROBES]) -> usize {
        let mut count = 0;
        for group in 0..len.min(BATCH).div_ceil(32) {
            let bytes: &[u8; 34] = batch[32 * group..].first_chunk().expect("the batch has two spare bytes");
            for index in 0..16 {
                hits[count % PROBES] = (16 * group + index) as u8;
                let slot = slot(window(bytes, 2 * index) & COARSE_FOLD, COARSE_BITS);
                count += usize::from(self.coarse[slot] >= scope as u8);
            }
        }
        let mut kept = 0;
        for index in 0..count.min(PROBES) {
            let hit = hits[index];
            hits[kept % PROBES] = hit;
            let slot = slot(window(batch, 2 * usize::from(hit)) & FINE_FOLD, FINE_BITS);
            kept += usize::from(self.fine[slot] >= scope as u8);
        }
        kept
    }

    /// Probes the positions in the range `probes`. Calls `report(owner, offset, at)` wherever byte `offset` of a
    /// literal may lie at position `at`. No literal in `scope` is missed, but a report can be a false alarm.
    pub fn search(&self, text: &[u8], probes: Range<usize>, scope: Scope, mut report: impl FnMut(T, isize, usize)) {
        let end = probes.end.min(text.len());
        let (mut hits, mut padded) = ([0; PROBES], [0; BATCH + 2]);
        for at in (probes.start..end).step_by(BATCH) {
            let batch = text[at..].first_chunk().unwrap_or_else(|| {
                padded.fill(0);
                padded[..text.len() - at].copy_from_slice(&text[at..]);
                &padded
            });
            let count = self.probe(batch, end - at, scope, &mut hits);
            for index in hits[..count].iter().map(|&hit| 2 * usize::from(hit)).take_while(|index| at + index < end) {
                let mut next = self.first.get(&(window(batch, index) & FINE_FOLD)).copied().unwrap_or(NO_ENTRY);
                while let Some(entry) = self.entries.get(next as usize) {
                    report(entry.owner, entry.offset as isize, at + index);
                    next = entry.next;
                }
            }
        }
    }
}
