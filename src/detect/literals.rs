//! Finds all the literals that detectors start from in one pass over the text, however many literals there are.
//!
//! At every second position of the text, the four bytes there are hashed and looked up in a table. Such a look-up is a
//! *probe*, and the four bytes are a *window*. Each literal is entered in the table under two neighbouring windows of
//! it, so one of them is probed whether the literal starts at an odd or an even position.
//!
//! A probe goes through two tables. The first is small enough to stay in the processor's cache, and lets about one probe
//! in eight through. The second is larger, and lets little else than real windows through. For those, the two bytes on
//! each side of the window are compared too. The results are gathered as bits, because a branch that the processor
//! guesses wrong costs as much as ten probes.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::texture;

const COARSE_BITS: u32 = 16;
const FINE_BITS: u32 = 20;
/// This mask keeps the five bits of each byte that tell letters apart, so that upper and lower case become the same.
const COARSE_FOLD: u32 = 0x1f1f_1f1f;
/// This mask also keeps the bit that tells letters from digits and punctuation.
const FINE_FOLD: u32 = 0x5f5f_5f5f;
/// How many bytes go through the first table before the second is used.
const BATCH: usize = 128;
/// How many bytes on each side of a window are compared.
const SIDE: usize = 2;
/// Words that literals share with much code. A window inside one is a poor choice.
const COMMON: &str = "variable _user_ password keyword _session value default _token_ _test_ _live _auth_ _key_ private \
    connection function _data: _api_ _dev string _set_ _sec_ create _path_ _info_ secret script _source access _prod";
const NO_LINK: u32 = u32::MAX;

/// The files in which a literal matters. A search with one scope also finds the literals of the scopes above it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Scope {
    Everywhere,
    /// Everywhere but in installed packages.
    Project,
    /// Everywhere but in installed packages and source code.
    Data,
}

/// One window of one literal.
#[derive(Clone)]
struct Entry<T> {
    owner: T,
    scope: Scope,
    /// Where in the literal the window starts. An offset of -1 means the byte before the literal.
    offset: i32,
    /// The window with its sides. Only the bits in `mask` are compared.
    around: u64,
    mask: u64,
}

/// A set of literals. Each has an owner, which is told of possible matches and must check them.
#[derive(Clone)]
pub(super) struct Literals<T> {
    coarse: Box<[bool; 1 << COARSE_BITS]>,
    /// For each scope, a bit for each slot.
    fine: [Box<[u32; 1 << (FINE_BITS - 5)]>; 3],
    /// For each window, the start of its list in `links`.
    first: FxHashMap<u32, u32>,
    /// An entry, and the next link.
    links: Vec<(u32, u32)>,
    entries: Vec<Entry<T>>,
}

/// The bytes of a batch, with what its first and last probes see beside it.
type Batch = [u8; SIDE + BATCH + 4 + SIDE];

#[inline(always)]
fn window(batch: &Batch, at: usize) -> u32 {
    u32::from_le_bytes(*batch[SIDE + at..].first_chunk().expect("the batch has spare bytes"))
}

/// Returns the positions of the bits that are set.
#[inline(always)]
fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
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
            fine: [(); 3].map(|()| vec![0; 1 << (FINE_BITS - 5)].try_into().expect("the length is the array's")),
            first: FxHashMap::with_capacity_and_hasher(24_000, Default::default()),
            links: Vec::new(),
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
        self.enter(literal, 0, offset, owner, scope);
    }

    /// Adds a literal by its five bytes from `offset` on. No other byte of it is compared.
    pub fn add_part(&mut self, literal: &[u8], offset: usize, owner: T) {
        self.enter(&literal[offset..offset + 5], offset as i32, 0, owner, Scope::Everywhere);
    }

    /// Enters the two windows that make up the five bytes of `part` from `offset` on. A position outside `part` stands
    /// for any byte. The part begins at byte `start` of its literal.
    fn enter(&mut self, part: &[u8], start: i32, offset: i32, owner: T, scope: Scope) {
        for offset in [offset, offset + 1] {
            let byte = |index: i32| part.get((offset + index) as usize).copied();
            let around: [_; 8] = std::array::from_fn(|index| byte(index as i32 - SIDE as i32));
            let mask = u64::from_le_bytes(around.map(|byte| byte.map_or(0, |_| FINE_FOLD as u8)));
            let around = u64::from_le_bytes(around.map(Option::unwrap_or_default)) & mask;
            let (entry, bytes) = (self.entries.len() as u32, [0, 1, 2, 3].map(byte));
            self.entries.push(Entry { owner, scope, offset: start + offset, around, mask });
            for any in (0..32).chain(64..96).take(if bytes.contains(&None) { 64 } else { 1 }) {
                let window = u32::from_le_bytes(bytes.map(|byte| byte.unwrap_or(any))) & FINE_FOLD;
                self.coarse[slot(window & COARSE_FOLD, COARSE_BITS)] = true;
                let slot = slot(window, FINE_BITS);
                self.fine[scope as usize..].iter_mut().for_each(|fine| fine[slot / 32] |= 1 << (slot % 32));
                let next = self.first.insert(window, self.links.len() as u32).unwrap_or(NO_LINK);
                self.links.push((entry, next));
            }
        }
    }

    /// Makes the 64 probes in `batch`, and returns a bit for each one that hit.
    #[inline(never)]
    fn probe(&self, batch: &Batch, scope: Scope) -> u64 {
        let likely = (0..BATCH).step_by(32).rev().fold(0, |bits, group| {
            let is_hit = |at| self.coarse[slot(window(batch, group + at) & COARSE_FOLD, COARSE_BITS)];
            bits << 16 | (0..16).rev().fold(0, |bits, index| 2 * bits + u64::from(is_hit(2 * index)))
        });
        let fine = &self.fine[scope as usize];
        ones(likely).fold(0, |hits, index| {
            let slot = slot(window(batch, 2 * index) & FINE_FOLD, FINE_BITS);
            hits | u64::from(fine[slot / 32] >> (slot % 32) & 1) << index
        })
    }

    /// Probes the positions in the range `probes`. Calls `report(owner, offset, at)` wherever byte `offset` of a
    /// literal may lie at position `at`. No literal in `scope` is missed, but a report can be a false alarm.
    pub fn search(&self, text: &[u8], probes: Range<usize>, scope: Scope, mut report: impl FnMut(T, isize, usize)) {
        let end = probes.end.min(text.len());
        for at in (probes.start..end).step_by(BATCH) {
            let mut padded: Batch;
            let batch = match at.checked_sub(SIDE).and_then(|start| text[start..].first_chunk()) {
                Some(batch) => batch,
                None => {
                    padded = [0; _];
                    let to = &mut padded[SIDE.saturating_sub(at)..];
                    let from = texture::head(&text[at.saturating_sub(SIDE)..], to.len());
                    to[..from.len()].copy_from_slice(from);
                    &padded
                }
            };
            for index in ones(self.probe(batch, scope)).map(|index| 2 * index).take_while(|index| at + index < end) {
                let around = u64::from_le_bytes(*batch[index..].first_chunk().expect("the batch has spare bytes"));
                let mut link = self.first.get(&(window(batch, index) & FINE_FOLD)).copied().unwrap_or(NO_LINK);
                while let Some(&(entry, next)) = self.links.get(link as usize) {
                    let entry = &self.entries[entry as usize];
                    if around & entry.mask == entry.around && entry.scope <= scope {
                        report(entry.owner, entry.offset as isize, at + index);
                    }
                    link = next;
                }
            }
        }
    }
}
