//! Finds the other paths of the host that lead to a file.
//!
//! [`Route`] finds the symlinks on the way to a path, and [`MountTable`] finds the paths at which bind mounts show it.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::error::{Context, Result};
use crate::text::mount_table_path;

const MAX_LINKS: usize = 40;

/// Where a path leads once every symlink in it has been followed.
pub(super) struct Route {
    pub end: PathBuf,
    /// The symlinks on the way, each with its target as it is written.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Route {
    /// Follows the absolute `path`. Returns `None` if nothing exists there.
    pub fn of(path: &Path) -> Option<Self> {
        let mut route = Self { end: PathBuf::new(), links: Vec::new() };
        route.follow(path)?;
        Some(route)
    }

    fn follow(&mut self, path: &Path) -> Option<()> {
        for part in path.components() {
            if part == Component::ParentDir {
                self.end.pop();
            } else if part != Component::CurDir {
                self.end.push(part);
                if self.end.symlink_metadata().ok()?.is_symlink() {
                    let text = self.end.read_link().ok().filter(|_| self.links.len() < MAX_LINKS)?;
                    self.links.push((self.end.clone(), text.clone()));
                    self.end.pop();
                    self.follow(&text)?;
                }
            }
        }
        Some(())
    }
}

/// The host's mounts. A bind mount can show a directory at a second path.
pub(super) struct MountTable(Vec<HostMount>);

struct HostMount {
    device: Vec<u8>,
    /// The directory of the mounted filesystem that appears at `at`.
    root: PathBuf,
    at: PathBuf,
}

impl MountTable {
    pub fn read() -> Result<Self> {
        let table = std::fs::read("/proc/self/mountinfo").context(|| "cannot read /proc/self/mountinfo")?;
        let mounts = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|&byte| byte == b' ').skip(2);
            let (device, root, at) =
                (fields.next()?.into(), mount_table_path(fields.next()?), mount_table_path(fields.next()?));
            Some(HostMount { device, root, at })
        });
        Ok(Self(mounts.collect()))
    }

    /// The other paths that show the canonical `path`, or a part of it.
    pub fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let holders = self.0.iter().filter_map(|mount| Some((mount, path.strip_prefix(&mount.at).ok()?)));
        let Some((holder, below)) = holders.max_by_key(|(mount, _)| mount.at.as_os_str().len()) else {
            return Vec::new();
        };
        let inner = holder.root.join(below);
        let identity = |path: &Path| path.symlink_metadata().ok().map(|found| (found.dev(), found.ino()));
        let same_filesystem = self.0.iter().filter(|mount| mount.device == holder.device);
        let aliases = same_filesystem.filter_map(|mount| match inner.strip_prefix(&mount.root) {
            Ok(rest) => Some(mount.at.join(rest).components().collect::<PathBuf>())
                .filter(|alias| identity(alias).is_some_and(|found| Some(found) == identity(path))),
            Err(_) => mount.root.starts_with(&inner).then(|| mount.at.clone()),
        });
        aliases.filter(|alias| !alias.starts_with(path)).collect()
    }
}
