//! Remembers the files that no path rule matches, because matching the globs is the slowest part of most requests.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

const SLOTS: usize = 1 << 16;

/// A table of hashes of paths, with one hash in each slot. A new path replaces the one that had its slot. The hash has
/// a random key, so nobody can craft a name that passes for another.
#[derive(Default)]
pub(super) struct Unmatched {
    hasher: RandomState,
    slots: OnceLock<Box<[AtomicU64]>>,
}

/// The slot in which one path is or would be remembered, with that path's hash.
pub(super) struct Slot<'a> {
    slot: &'a AtomicU64,
    hash: u64,
}

impl Unmatched {
    pub fn slot(&self, path: &Path) -> Slot<'_> {
        let hash = self.hasher.hash_one(path.as_os_str().as_bytes());
        let slots = self.slots.get_or_init(|| (0..SLOTS).map(|_| AtomicU64::new(0)).collect());
        // The lowest bit is set so that the hash is never 0, which marks an empty slot.
        Slot { slot: &slots[hash as usize % SLOTS], hash: hash | 1 }
    }
}

impl Slot<'_> {
    pub fn is_taken(&self) -> bool {
        self.slot.load(Ordering::Relaxed) == self.hash
    }

    pub fn take(&self) {
        self.slot.store(self.hash, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::paths::{Cover, Paths};

    #[test]
    fn what_is_remembered_never_uncovers_a_path() {
        let mut paths = Paths::default();
        paths.hide_own(Path::new("key"), "*", "a test").unwrap();
        paths.hide_own(Path::new("vault"), "/", "a test").unwrap();
        let cover = |paths: &Paths, name: &str, is_dir| paths.verdict(Path::new(name), is_dir).cover;
        for _ in 0..2 {
            for n in 0..SLOTS / 4 {
                assert_eq!(cover(&paths, &format!("note{n}"), false), Cover::Visible);
                assert_eq!(cover(&paths, &format!("key{n}"), false), Cover::Hidden);
            }
            assert_eq!(cover(&paths, "vault", false), Cover::Visible);
            assert_eq!(cover(&paths, "vault", true), Cover::Hidden);
            assert_eq!(cover(&paths, "vault/note", false), Cover::Hidden);
        }
        paths.hide_own(Path::new("vault"), "", "a test").unwrap();
        assert_eq!(cover(&paths, "vault", false), Cover::Hidden);
    }
}
