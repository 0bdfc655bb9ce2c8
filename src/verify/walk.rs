//! Lists and reads files up to certain limits, so that `veilfs verify` is quick on a project of any size.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

/// How much of one file is read.
pub(super) const FILE_LIMIT: u64 = 1 << 20;
const MAX_FILES: usize = 3000;
const MAX_BYTES: usize = 32 << 20;
/// Directories of other people's code and of build output.
const SKIPPED: [&str; 7] = [".git", "node_modules", "target", "vendor", ".venv", "venv", "__pycache__"];

/// How much more one pass over files or objects may read.
#[derive(Default)]
pub(super) struct Budget {
    files: usize,
    bytes: usize,
}

impl Budget {
    pub fn spend(&mut self, bytes: usize) {
        self.files += 1;
        self.bytes += bytes;
    }

    pub fn is_spent(&self) -> bool {
        self.files >= MAX_FILES || self.bytes >= MAX_BYTES
    }
}

/// Returns the regular files below `root`, relative to it, with the least deeply nested first.
pub(super) fn files(root: &Path) -> impl Iterator<Item = PathBuf> {
    let mut queue = VecDeque::from([(PathBuf::new(), true)]);
    std::iter::from_fn(move || {
        loop {
            let (path, is_dir) = queue.pop_front()?;
            if !is_dir {
                return Some(path);
            }
            let entries = fs::read_dir(root.join(&path)).into_iter().flatten().flatten();
            let mut found: Vec<_> = entries
                .filter_map(|entry| Some((entry.file_name(), entry.file_type().ok()?)))
                .filter(|(name, kind)| kind.is_file() || kind.is_dir() && !SKIPPED.iter().any(|skip| name == skip))
                .map(|(name, kind)| (path.join(name), kind.is_dir()))
                .collect();
            found.sort();
            queue.extend(found);
        }
    })
}

/// The start of a regular file.
pub(super) fn read(path: &Path) -> Option<Vec<u8>> {
    read_up_to(path, FILE_LIMIT)
}

pub(super) fn read_up_to(path: &Path, limit: u64) -> Option<Vec<u8>> {
    // Opening a pipe or a device can itself have an effect.
    path.metadata().ok().filter(fs::Metadata::is_file)?;
    crate::backing::read_following_links(path, limit).ok()
}
