//! When root serves another user's project, as in a container, what it writes in either repository is that user's.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::error::{Context, Result};
use crate::text::shown;

#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub uid: u32,
    gid: u32,
}

impl Owner {
    /// `None` unless this process is root's and the project is not.
    pub fn of(project: &Path) -> Option<Self> {
        let metadata = project.metadata().ok().filter(|it| it.uid() != 0 && rustix::process::geteuid().is_root())?;
        // In a user namespace, an owner from outside shows as an id that nothing can be given to.
        let map = std::fs::read_to_string("/proc/self/uid_map").ok()?;
        let numbers: Vec<u64> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        let is_mapped = numbers.chunks_exact(3).any(|it| (it[0]..it[0] + it[2]).contains(&metadata.uid().into()));
        is_mapped.then(|| Self { uid: metadata.uid(), gid: metadata.gid() })
    }

    /// Hands over whatever root has changed at or below `top` since the time `since`, in seconds.
    pub fn give(self, top: &Path, since: i64) -> Result<()> {
        for entry in ignore::WalkBuilder::new(top).standard_filters(false).build().flatten() {
            if entry.metadata().is_ok_and(|it| it.uid() == 0 && it.ctime() >= since) {
                lchown(entry.path(), Some(self.uid), Some(self.gid))
                    .context(|| format!("cannot give {} to the project's owner", shown(entry.path())))?;
            }
        }
        Ok(())
    }
}
