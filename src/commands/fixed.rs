//! Paths whose meaning the agent cannot change.
//!
//! A path is fixed if it ends on a read-only mount and each step, through any symlinks, is either an entry of a
//! read-only directory or a mount point, which cannot be renamed. Such a path names the same bytes now as when the
//! kernel or an interpreter opens it, so that checking it is free of races.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags, Statx, StatxAttributes, StatxFlags};

const MAX_LINKS: usize = 40;

/// What tells one file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FileId(u32, u32, u64);

impl FileId {
    /// Follows symlinks, those in /proc included.
    pub fn of(path: impl AsRef<Path>) -> std::io::Result<Self> {
        Ok(Self::from(&rustix::fs::statx(CWD, path.as_ref(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?))
    }
}

impl From<&Statx> for FileId {
    fn from(stat: &Statx) -> Self {
        Self(stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Found {
    Fixed(FileId),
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
    let mut frozen = is_read_only(&here)?;
    let mut links = 0;
    while let Some(name) = left.pop() {
        let next = match open(&here, &name) {
            Err(errno) if frozen && errno.kind() == ErrorKind::NotFound => return Ok(Found::Absent),
            next => next?,
        };
        let found = stat(&next)?;
        let mount_point = found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        if !frozen && !mount_point {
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
            frozen = is_read_only(&next)?;
        }
        here = next;
    }
    Ok(if frozen { Found::Fixed(FileId::from(&stat(&here)?)) } else { Found::Changeable })
}

fn is_read_only(file: &OwnedFd) -> std::io::Result<bool> {
    Ok(rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}
