//! Finds all the literals that detectors start from in one pass over the text, however many literals there are.
//!
//! At every second position of the text, the four bytes there are hashed and looked up in a table. Such a look-up is a
//! *probe*, and the four bytes are a *window*. Each literal is entered in the table under two neighbouring windows of
//! it, so one of them is probed whether the literal starts at an odd or an even position.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::texture;

const TABLE_BITS: u32 = 19;
/// This mask keeps the five bits of each byte that tell letters apart, so that upper and lower case become the same.
const FOLD: u32 = 0x1f1f_1f1f;
const NO_ENTRY: u32 = u32::MAX;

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
    table: Box<[bool; 1 << TABLE_BITS]>,
    first: FxHashMap<u32, u32>,
    entries: Vec<Entry<T>>,
}

#[inline(always)]
fn window(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

/// Returns a window's index in the table. The first three bytes are hashed and the fourth is added, so that the windows
/// of a text touch few cache lines.
#[inline(always)]
fn slot(window: u32) -> usize {
    (u64::from(window & FOLD).wrapping_mul(0x009e_3779 << 40 | 1 << (40 - TABLE_BITS)) >> (64 - TABLE_BITS)) as usize
}

/// Scores how rare these bytes are in ordinary text, once they have been folded with `FOLD`.
fn rarity(bytes: &[u8]) -> usize {
    let folded: Vec<u8> = bytes.iter().map(|byte| byte & FOLD as u8 | 0x60).collect();
    // The letters are ordered by their frequency in code. A space folds to the backtick, and an underscore to DEL.
    let rank = |&byte: &u8| memchr::memchr(byte, b"`etsrinaolcdp\x7fumfghbvykwxjqz").unwrap_or(20);
    let pairs: usize = folded.split(|byte| !byte.is_ascii_lowercase()).map(texture::rare_pairs).sum();
    folded.iter().map(rank).sum::<usize>() + 12 * pairs
}

impl<T: Copy> Literals<T> {
    pub fn new() -> Self {
        let first = FxHashMap::with_capacity_and_hasher(7000, Default::default());
        let table = vec![false; 1 << TABLE_BITS].try_into().expect("the length is the array's");
        Self { table, first, entries: Vec::new() }
    }

    /// Adds a literal of three bytes or more, by the windows of it that are rarest in text.
    pub fn add(&mut self, literal: &[u8], owner: T) {
        let offset = match literal.len() {
            3 => -1,
            4 => -i32::from(rarity(&literal[..3]) >= rarity(&literal[1..])),
            len => {
                let score = |&at: &usize| rarity(&literal[at..at + 4]).min(rarity(&literal[at + 1..at + 5]));
                (0..len - 4).max_by_key(score).unwrap_or(0) as i32
            }
        };
        self.add_at(literal, offset, owner);
    }

    /// Adds a literal under the two windows that make up its five bytes from `offset` on. A position outside the
    /// literal stands for any byte.
    pub fn add_at(&mut self, literal: &[u8], offset: i32, owner: T) {
        for offset in [offset, offset + 1] {
            let bytes = [0, 1, 2, 3].map(|index| literal.get((offset + index) as usize).copied());
            for any in 0..if bytes.contains(&None) { 32 } else { 1 } {
                let window = u32::from_le_bytes(bytes.map(|byte| byte.unwrap_or(any)));
                self.table[slot(window)] = true;
                let next = self.first.insert(window & FOLD, self.entries.len() as u32).unwrap_or(NO_ENTRY);
                self.entries.push(Entry { owner, offset, next });
            }
        }
    }

    /// Makes the 32 probes in `block`, and returns a bit for each one that hit.
    #[inline(never)]
    fn probe(&self, block: &[u8; 66]) -> u32 {
        let mut hits = 0;
        for index in 0..32 {
            hits = 2 * hits + u32::from(self.table[slot(window(block, 62 - 2 * index))]);
        }
        hits
    }

    /// Probes the positions in the range `probes`. Calls `report(owner, offset, at)` wherever byte `offset` of a
    /// literal may lie at position `at`. No literal is missed, but a report can be a false alarm.
    pub fn search(&self, text: &[u8], probes: Range<usize>, mut report: impl FnMut(T, isize, usize)) {
        let end = probes.end.min(text.len());
        for at in (probes.start..end).step_by(64) {
            let mut padded = [0; 66];
            let block = text[at..].first_chunk().unwrap_or_else(|| {
                padded[..text.len() - at].copy_from_slice(&text[at..]);
                &padded
            });
            let mut hits = self.probe(block);
            while hits != 0 {
                let index = 2 * hits.trailing_zeros() as usize;
                hits &= hits - 1;
                let found = self.first.get(&(window(block, index) & FOLD)).filter(|_| at + index < end);
                let mut next = found.copied().unwrap_or(NO_ENTRY);
                while let Some(entry) = self.entries.get(next as usize) {
                    report(entry.owner, entry.offset as isize, at + index);
                    next = entry.next;
                }
            }
        }
    }
}
