//! Lists and reads files up to certain limits, so that `veilfs verify` is quick on a project of any size.

use std::collections::VecDeque;
use std::fs::{self, FileType};
use std::path::{Path, PathBuf};

/// How much of one file is read.
pub(super) const FILE_LIMIT: u64 = 1 << 20;
const MAX_FILES: usize = 3000;
const MAX_BYTES: usize = 32 << 20;
/// Directories of other people's code and of build output.
const SKIPPED: [&str; 7] = [".git", "node_modules", "target", "vendor", ".venv", "venv", "__pycache__"];

/// How much more one pass over files or objects may read.
pub(super) struct Budget {
    files: usize,
    bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { files: MAX_FILES, bytes: MAX_BYTES }
    }
}

impl Budget {
    /// The budget for one toolchain, of which there can be many.
    pub fn small() -> Self {
        Self { files: MAX_FILES / 10, bytes: MAX_BYTES / 10 }
    }

    pub fn spend(&mut self, bytes: usize) {
        (self.files, self.bytes) = (self.files.saturating_sub(1), self.bytes.saturating_sub(bytes));
    }

    pub fn is_spent(&self) -> bool {
        self.files == 0 || self.bytes == 0
    }
}

pub(super) fn is_skipped(dir: &Path) -> bool {
    SKIPPED.iter().any(|skipped| dir.ends_with(skipped))
}

/// Returns the regular files below `root` that are not in a skipped directory.
pub(super) fn files(root: &Path) -> impl Iterator<Item = PathBuf> {
    entries(root, |dir| !is_skipped(dir)).filter(|(_, kind)| kind.is_file()).map(|(path, _)| path)
}

/// Returns what is below `root`, relative to it, with the least deeply nested first. Links are left out, and so is the
/// content of each directory that `enters` refuses.
pub(super) fn entries(root: &Path, enters: impl Fn(&Path) -> bool) -> impl Iterator<Item = (PathBuf, FileType)> {
    let list = move |dir: &Path| {
        let entries = fs::read_dir(root.join(dir)).into_iter().flatten().flatten();
        let found = entries.filter_map(|entry| Some((dir.join(entry.file_name()), entry.file_type().ok()?)));
        let mut found: Vec<_> = found.filter(|(_, kind)| !kind.is_symlink()).collect();
        found.sort_by(|a, b| a.0.cmp(&b.0));
        found
    };
    let mut queue = VecDeque::from(list(Path::new("")));
    std::iter::from_fn(move || {
        let (path, kind) = queue.pop_front()?;
        if kind.is_dir() && enters(&path) {
            queue.extend(list(&path));
        }
        Some((path, kind))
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
