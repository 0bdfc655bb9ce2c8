//! Gives new files to the project's owner.
//!
//! When root serves another user's project, as it often does in a container, the files that it writes in either
//! repository must belong to that user, or the user's own git could no longer change them.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::error::{Context, Result};
use crate::text::shown;

#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    gid: u32,
}

impl Owner {
    /// Returns the project's owner if this process is root's and the project is another user's.
    pub fn of(project: &Path) -> Option<Self> {
        let metadata = project.metadata().ok().filter(|it| it.uid() != 0 && rustix::process::geteuid().is_root())?;
        // In a user namespace, an owner from outside appears as an unmapped id, and no file can be given to it.
        let map = std::fs::read_to_string("/proc/self/uid_map").ok()?;
        let numbers: Vec<u64> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        let is_mapped = numbers.chunks_exact(3).any(|it| (it[0]..it[0] + it[2]).contains(&metadata.uid().into()));
        is_mapped.then(|| Self { uid: metadata.uid(), gid: metadata.gid() })
    }

    /// Gives the owner every file of root's at or below `top` that has changed since the Unix time `since`.
    pub fn give(self, top: &Path, since: i64) -> Result<()> {
        let entries = ignore::WalkBuilder::new(top).standard_filters(false).build().flatten();
        for entry in entries.filter(|entry| entry.metadata().is_ok_and(|it| it.uid() == 0 && it.ctime() >= since)) {
            let failed = || format!("cannot give {} to the project's owner", shown(entry.path()));
            lchown(entry.path(), Some(self.uid), Some(self.gid)).context(failed)?;
        }
        Ok(())
    }
}
