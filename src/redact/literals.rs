//! One pass over the text for every literal that a detector starts from, however many there are.
//!
//! At every second byte, four bytes are hashed into a table of bits. Each literal is entered under two
//! neighbouring windows of it, so that one of them is probed wherever the literal lies.

use std::ops::Range;

use rustc_hash::FxHashMap;

const TABLE_BITS: u32 = 20;
/// Keeps the five bits of each byte that tell letters apart, in either case.
const FOLD: u32 = 0x1f1f_1f1f;
const NO_ENTRY: u32 = u32::MAX;

#[derive(Clone)]
struct Entry<T> {
    owner: T,
    /// Where in the literal the window starts; -1 is the byte before it.
    offset: isize,
    next: u32,
}

/// A set of literals, each with an owner that checks its hits.
#[derive(Clone)]
pub(super) struct Literals<T> {
    table: Box<[u8; 1 << (TABLE_BITS - 3)]>,
    first: FxHashMap<u32, u32>,
    entries: Vec<Entry<T>>,
}

#[inline(always)]
fn folded(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]) & FOLD
}

/// The same, with zeros past the end of `text`.
#[inline(always)]
fn padded(text: &[u8], at: usize) -> u32 {
    match text.len() - at {
        4.. => folded(text, at),
        _ => text[at..].iter().rev().fold(0, |window, &byte| window << 8 | u32::from(byte)) & FOLD,
    }
}

#[inline(always)]
fn slot(window: u32) -> usize {
    (window.wrapping_mul(0x9e37_79b1) >> (32 - TABLE_BITS)) as usize
}

impl<T: Copy> Literals<T> {
    pub fn new() -> Self {
        let first = FxHashMap::with_capacity_and_hasher(7000, Default::default());
        Self { table: Box::new([0; _]), first, entries: Vec::new() }
    }

    /// Adds a literal of three bytes or more. A long one goes by its last five, which are rarer in text than its first.
    pub fn add(&mut self, literal: &[u8], owner: T) {
        match *literal {
            [a, b, c] => (0..32).for_each(|any| {
                self.enter(&[a, b, c, any], 0, owner);
                self.enter(&[any, a, b, c], -1, owner);
            }),
            [_, b, c, d] => {
                self.enter(literal, 0, owner);
                (0..32).for_each(|any| self.enter(&[b, c, d, any], 1, owner));
            }
            _ => self.add_at(literal, literal.len() - 5, owner),
        }
    }

    /// Adds a literal by its five bytes from `offset` on.
    pub fn add_at(&mut self, literal: &[u8], offset: usize, owner: T) {
        for offset in [offset, offset + 1] {
            self.enter(&literal[offset..], offset as isize, owner);
        }
    }

    fn enter(&mut self, window: &[u8], offset: isize, owner: T) {
        let window = folded(window, 0);
        self.table[slot(window) / 8] |= 1 << (slot(window) % 8);
        let next = self.first.insert(window, self.entries.len() as u32).unwrap_or(NO_ENTRY);
        self.entries.push(Entry { owner, offset, next });
    }

    #[inline(always)]
    fn holds(&self, window: u32) -> u32 {
        u32::from(self.table[slot(window) / 8] >> (slot(window) % 8) & 1)
    }

    /// Calls `report(owner, offset, at)` where byte `offset` of a literal may lie at `at`, for `at` in `probes`.
    /// No literal is missed, but a report can be wrong.
    pub fn search(&self, text: &[u8], probes: Range<usize>, mut report: impl FnMut(T, isize, usize)) {
        let end = probes.end.min(text.len());
        let mut at = probes.start;
        while at < end {
            let mut hits = 0;
            if let Some(block) = text[at..].first_chunk::<66>().filter(|_| at + 64 <= end) {
                for index in 0..32 {
                    hits |= self.holds(folded(block, 2 * index)) << index;
                }
            } else {
                for index in 0..(end - at).div_ceil(2).min(32) {
                    hits |= self.holds(padded(text, at + 2 * index)) << index;
                }
            }
            while hits != 0 {
                let probe = at + 2 * hits.trailing_zeros() as usize;
                hits &= hits - 1;
                let mut next = self.first.get(&padded(text, probe)).copied().unwrap_or(NO_ENTRY);
                while let Some(entry) = self.entries.get(next as usize) {
                    report(entry.owner, entry.offset, probe);
                    next = entry.next;
                }
            }
            at += 64;
        }
    }
}
