//! The hashes of a file's blocks, by which a read tells that it serves only bytes that were scanned or that the agent
//! wrote. Timestamps cannot tell that: another process can write in the same tick, or between two `stat` calls.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::backing::{self, Io};
use crate::store::Store;

pub(super) const BLOCK: usize = 16 << 10;

/// The hash of a block of zeros.
const HOLE: u64 = 0;

/// Zeros at a block's end are left out, so that extending a file changes no hash.
pub(super) fn hash(store: &Store, block: &[u8]) -> u64 {
    const STRIDE: usize = 64;
    let zeros = block.rchunks_exact(STRIDE).take_while(|run| **run == [0; STRIDE]).count() * STRIDE;
    match block[..block.len() - zeros].iter().rposition(|&byte| byte != 0) {
        Some(last) => xxh3_64_with_seed(&block[..=last], xxh3_64(&store.key())),
        None => HOLE,
    }
}

/// A hash of a whole content of `size` bytes, from the hashes of its blocks.
pub(super) fn digest(size: u64, blocks: impl Iterator<Item = u64>) -> u64 {
    blocks.fold(size, |digest, block| xxh3_64_with_seed(&block.to_le_bytes(), digest))
}

#[expect(clippy::box_collection, reason = "every file that has been read holds one, so it is kept small")]
pub(super) enum Hashes {
    /// Most files are one block long, and then need no allocation.
    One(u64),
    Many(Box<Vec<u64>>),
    /// By block number, without the holes, since one call can make a file of any size.
    Edited(Box<BTreeMap<u64, u64>>),
}

impl From<Vec<u64>> for Hashes {
    fn from(mut hashes: Vec<u64>) -> Self {
        match hashes[..] {
            [] => Self::default(),
            [one] => Self::One(one),
            _ => {
                hashes.shrink_to_fit();
                Self::Many(hashes.into())
            }
        }
    }
}

impl Default for Hashes {
    fn default() -> Self {
        Self::One(HOLE)
    }
}

/// What a change will do to the hashes: the blocks that it touches, and their new hashes, where a hole may have none.
#[derive(Default)]
pub(super) struct Forecast {
    touched: Range<u64>,
    hashes: Vec<(u64, u64)>,
}

impl Hashes {
    pub fn get(&self, block: u64) -> u64 {
        match self {
            Self::One(one) => (block == 0).then_some(one),
            Self::Many(many) => many.get(block as usize),
            Self::Edited(edited) => edited.get(&block),
        }
        .map_or(HOLE, |hash| *hash)
    }

    /// Whether these are the hashes of the blocks from number `first` on.
    pub fn agree(&self, first: u64, hashes: impl IntoIterator<Item = u64>) -> bool {
        (first..).zip(hashes).all(|(block, hash)| self.get(block) == hash)
    }

    /// The effect of filling `range` with `data`, or with zeros if there is none. `None` if a block that stays in part
    /// is not what it should be.
    pub fn forecast(&self, store: &Store, file: &File, range: Range<u64>, data: Option<&[u8]>) -> Io<Option<Forecast>> {
        if range.is_empty() {
            return Ok(Some(Forecast::default()));
        }
        let size = BLOCK as u64;
        let touched = range.start / size..range.end.div_ceil(size);
        // Zeros make a hole of every block between the first and the last.
        let mut blocks = if data.is_some() { touched.clone().collect() } else { vec![touched.start, touched.end - 1] };
        blocks.dedup();
        let mut hashes = Vec::new();
        for block in blocks {
            let start = block * size;
            let (from, to) = (range.start.max(start), range.end.min(start + size));
            let new = data.map(|data| &data[(from - range.start) as usize..(to - range.start) as usize]);
            let is_hole = self.get(block) == HOLE;
            if to - from == size || (is_hole && from == start) {
                hashes.extend(new.map(|new| (block, hash(store, new))));
                continue;
            }
            let mut bytes = vec![0; BLOCK];
            if !is_hole {
                let count = backing::read_at(file, &mut bytes, start)?;
                if hash(store, &bytes[..count]) != self.get(block) {
                    return Ok(None);
                }
            }
            let place = &mut bytes[(from - start) as usize..(to - start) as usize];
            match new {
                Some(new) => place.copy_from_slice(new),
                None => place.fill(0),
            }
            hashes.push((block, hash(store, &bytes)));
        }
        Ok(Some(Forecast { touched, hashes }))
    }

    pub fn after(self, change: Forecast) -> Self {
        let mut edited = match self {
            Self::One(one) => Box::new([(0, one)].into()),
            Self::Many(many) => Box::new((0..).zip(*many).collect()),
            Self::Edited(edited) => edited,
        };
        let replaced: Vec<u64> = BTreeMap::range(&edited, change.touched).map(|(block, _)| *block).collect();
        replaced.iter().for_each(|block| _ = edited.remove(block));
        edited.extend(change.hashes.into_iter().filter(|&(_, hash)| hash != HOLE));
        Self::Edited(edited)
    }
}
