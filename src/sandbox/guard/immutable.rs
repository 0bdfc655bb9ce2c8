//! Tells whether the agent could change what a path leads to.
//!
//! A path is *immutable* if it ends on a read-only mount and each step on the way, through any symlinks, is either an
//! entry of a read-only directory or a mount point, which cannot be renamed. Such a path names the same bytes when the
//! guard checks it as when the kernel or an interpreter opens it, so the check cannot be raced. The guard calls a
//! program at such a path *installed*.
//!
//! This does not use `backing::Tree`, which refuses symlinks. It must follow each one and look at every step.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags, Statx, StatxAttributes, StatxFlags};

const MAX_LINKS: usize = 40;

/// The device and inode numbers that identify a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Inode(u32, u32, u64);

impl Inode {
    /// Identifies the file at `path`. Symlinks are followed, including those in /proc.
    pub fn of(path: impl AsRef<Path>) -> std::io::Result<Self> {
        Ok(Self::from(&rustix::fs::statx(CWD, path.as_ref(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?))
    }
}

impl From<&Statx> for Inode {
    fn from(stat: &Statx) -> Self {
        Self(stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Found {
    Immutable(Inode),
    /// Nothing is there, and the agent cannot put anything there.
    Absent,
    Changeable,
}

pub(super) fn find(path: &Path) -> Found {
    if path.is_absolute() { walk(path).unwrap_or(Found::Changeable) } else { Found::Changeable }
}

fn walk(path: &Path) -> std::io::Result<Found> {
    let steps = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let open = |dir: &OwnedFd, name: &OsString| {
        rustix::fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
    };
    let stat = |file: &OwnedFd| {
        rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO)
    };
    let mut left = steps(path);
    let mut here = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mut read_only = is_read_only(&here)?;
    let mut links = 0;
    while let Some(name) = left.pop() {
        let next = match open(&here, &name) {
            Err(errno) if read_only && errno.kind() == ErrorKind::NotFound => return Ok(Found::Absent),
            next => next?,
        };
        let found = stat(&next)?;
        let mount_point = found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        if !read_only && !mount_point {
            return Ok(Found::Changeable);
        }
        if FileType::from_raw_mode(found.stx_mode.into()) == FileType::Symlink {
            links += 1;
            if links > MAX_LINKS {
                return Ok(Found::Changeable);
            }
            let target = rustix::fs::readlinkat(&next, "", Vec::new())?;
            left.extend(steps(&PathBuf::from(OsString::from_vec(target.into_bytes()))));
            continue;
        }
        if mount_point || name == ".." {
            // /proc is read-only, but its links lead wherever a process likes.
            if rustix::fs::fstatfs(&next)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
                return Ok(Found::Changeable);
            }
            read_only = is_read_only(&next)?;
        }
        here = next;
    }
    Ok(if read_only { Found::Immutable(Inode::from(&stat(&here)?)) } else { Found::Changeable })
}

fn is_read_only(file: &OwnedFd) -> std::io::Result<bool> {
    Ok(rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}
