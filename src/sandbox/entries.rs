//! Creates files and directories in places where an agent may have left something else.
//!
//! A private home lasts from one run to the next, and the agent can write to it. So where veilfs needs a directory or
//! a mount point, there may be a symlink. These functions remove it and never follow it.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode};

use crate::backing::{Errno, Io, Stat, Tree};

/// Returns a descriptor that names the file at `path`. Unlike [`Tree::locate`], it fails if that file is a symlink.
pub(super) fn locate(tree: &Tree, path: impl AsRef<Path>) -> Io<OwnedFd> {
    let found = tree.locate(path.as_ref())?;
    if Stat::of(&found)?.kind() == FileType::Symlink { Err(Errno::LOOP) } else { Ok(found) }
}

/// Returns the directory at `path` below `top`. Any part of the path that is missing is created with `mode`.
pub(super) fn make_dirs(top: &Tree, path: &Path, mode: u32) -> Io<Tree> {
    let mut names = path.iter().filter(|name| *name != "/");
    names.try_fold(Tree::below(top.dir(Path::new(""))?), |dir, name| make(&dir, name, true, mode).map(Tree::below))
}

/// Makes sure that `name` is a directory, or a file if `is_dir` is false, and returns it. An entry of the wrong kind is
/// replaced. A new directory gets `mode`, and a new file gets only the read bits of `mode`.
pub(super) fn make(parent: &Tree, name: &OsStr, is_dir: bool, mode: u32) -> Io<OwnedFd> {
    match locate(parent, name) {
        Ok(found) if Stat::of(&found)?.is_dir() == is_dir => return Ok(found),
        Err(Errno::NOENT) => {}
        Ok(_) | Err(Errno::LOOP) => remove(parent, name)?,
        Err(cause) => return Err(cause),
    }
    let made = if is_dir {
        rustix::fs::mkdirat(parent, name, Mode::from(mode))
    } else {
        rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from(mode & 0o444), 0)
    };
    match made {
        // Another run of the same project may have created it just now.
        Ok(()) | Err(Errno::EXIST) => locate(parent, name),
        Err(cause) => Err(cause),
    }
}

/// Removes the file, symlink or empty directory called `name`, if there is one.
pub(super) fn remove(parent: &Tree, name: &OsStr) -> Io<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        result => result,
    }
}
