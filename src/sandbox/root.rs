//! Builds the sandbox's root from the plan's mounts, and moves into it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::plan::{Mount, OWN_DIR, What};
use crate::error::{Context, Error, Result};
use crate::sys::process::restrict_mount;
use crate::text::shown;

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const NO_DEVICES: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV;

/// What uid 0 may change or read in /proc with no capability at all.
const PROC_FROZEN: [&str; 8] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "dynamic_debug"];
const PROC_COVERED: [&str; 5] = ["keys", "kcore", "timer_list", "sched_debug", "vmallocinfo"];

pub(super) struct Root {
    top: OwnedFd,
    /// The file that covers other files.
    empty: OwnedFd,
    /// The mounts that become read-only once everything below them is in place.
    to_freeze: Vec<OwnedFd>,
}

impl Root {
    pub fn build(mounts: &[Mount], view: BorrowedFd, freeze_proc: bool) -> Result<Self> {
        let mut root = Self::new().context(|| "cannot create the sandbox's root")?;
        for Mount { at, what } in mounts {
            root.add(at, what, view, freeze_proc).map_err(|cause| {
                let fix = match what {
                    What::Proc => "; in a container, unmask /proc (Docker: --security-opt systempaths=unconfined)",
                    _ => "",
                };
                Error::failure(format!("cannot put {} in the sandbox: {cause}{fix}", shown(at)))
            })?;
        }
        Ok(root)
    }

    fn new() -> io::Result<Self> {
        let top = filesystem("tmpfs", &[("mode", "755")], NO_DEVICES)?;
        // On top of the old root, it hides nothing: a path that starts with / does not cross that mount point.
        attach(&top, open(CWD, Path::new("/"))?)?;
        let empty = make(&directory(&top, Path::new(OWN_DIR))?, OsStr::new("empty"), false)?;
        Ok(Self { top, empty, to_freeze: Vec::new() })
    }

    pub fn top(&self) -> BorrowedFd<'_> {
        self.top.as_fd()
    }

    fn add(&mut self, at: &Path, what: &What, view: BorrowedFd, freeze_proc: bool) -> io::Result<()> {
        let (parent, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = directory(&self.top, parent)?;
        let mount_dir = |mount: BorrowedFd| attach(mount, make(&parent, name, true)?);
        match what {
            What::Shared { writable } => share(at, *writable, &parent, name),
            What::Moved { from, writable } => share(Path::new(from), *writable, &parent, name),
            What::View => mount_dir(view),
            What::Scratch => mount_dir(filesystem("tmpfs", &[("mode", "1777")], NO_DEVICES)?.as_fd()),
            What::Cover { is_dir: true } => {
                let cover = filesystem("tmpfs", &[("mode", "755")], NO_DEVICES)?;
                attach(&cover, open(&parent, Path::new(name))?)?;
                self.to_freeze.push(cover);
                Ok(())
            }
            What::Cover { is_dir: false } => attach(copy(&self.empty, false)?, open(&parent, Path::new(name))?),
            What::Pin => {
                let dir = make(&parent, name, true)?;
                attach(copy(&dir, true)?, dir)
            }
            What::Proc => {
                let flags = NO_DEVICES | MountAttrFlags::MOUNT_ATTR_NOEXEC;
                let proc = filesystem("proc", &[], if freeze_proc { flags | READ_ONLY } else { flags })?;
                mount_dir(proc.as_fd())?;
                self.shield(&proc)
            }
            What::Terminals => {
                let options = [("ptmxmode", "666"), ("mode", "620")];
                mount_dir(filesystem("devpts", &options, MountAttrFlags::MOUNT_ATTR_NOEXEC)?.as_fd())
            }
            What::Link(target) => {
                if rustix::fs::readlinkat(&parent, name, [])
                    .is_ok_and(|old| old.as_bytes() == target.as_encoded_bytes())
                {
                    return Ok(());
                }
                remove(&parent, name)?;
                Ok(rustix::fs::symlinkat(target, &parent, name)?)
            }
            What::Text(text) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                File::from(rustix::fs::openat(&parent, name, flags, Mode::from(0o644))?).write_all(text.as_bytes())
            }
        }
    }

    fn shield(&self, proc: &OwnedFd) -> io::Result<()> {
        for entry in PROC_FROZEN.iter().filter_map(|name| open(proc, Path::new(name)).ok()) {
            attach(copy(&entry, false)?, entry)?;
        }
        for entry in PROC_COVERED.iter().filter_map(|name| open(proc, Path::new(name)).ok()) {
            attach(copy(&self.empty, false)?, entry)?;
        }
        Ok(())
    }

    /// Makes this the root, and lets go of the host's.
    pub fn enter(self) -> Result<()> {
        for mount in self.to_freeze.iter().chain([&self.top]) {
            restrict_mount(mount.as_fd(), READ_ONLY, false).context(|| "cannot make the sandbox's root read-only")?;
        }
        rustix::process::fchdir(&self.top)
            .and_then(|()| rustix::process::pivot_root(".", "."))
            .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
            .and_then(|()| rustix::process::chdir("/"))
            .map_err(|cause| {
                Error::failure(format!(
                    "cannot enter the sandbox's root: {cause}; in a container, the seccomp profile must allow pivot_root"
                ))
            })
    }
}

/// A new filesystem, not attached anywhere. An option with an empty value is a flag.
pub(super) fn filesystem(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in options {
        match value {
            "" => rustix::mount::fsconfig_set_flag(&context, key)?,
            _ => rustix::mount::fsconfig_set_string(&context, key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags | MountAttrFlags::MOUNT_ATTR_NOSUID)?)
}

fn share(source: &Path, writable: bool, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    let source = open(CWD, source)?;
    let kind = kind_of(&source)?;
    // A device takes writes on a read-only mount too, and there its mode cannot be changed.
    let writable = writable && kind != FileType::CharacterDevice;
    attach(copy(&source, writable)?, make(parent, name, kind == FileType::Directory)?)
}

/// A bind mount of `source` and of every mount below it.
fn copy(source: &OwnedFd, writable: bool) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        rustix::mount::open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    let flags = if writable { MountAttrFlags::empty() } else { READ_ONLY };
    restrict_mount(tree.as_fd(), flags | MountAttrFlags::MOUNT_ATTR_NOSUID, true)?;
    Ok(tree)
}

fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", target, "", flags)?)
}

fn open(dir: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat2(dir, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

fn kind_of(file: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode))
}

/// The directory at the absolute `path` of the new root, made if it is missing.
fn directory(top: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    path.iter().skip(1).try_fold(top.try_clone()?, |dir, name| make(&dir, name, true))
}

/// A mount point. The private home lasts, so an earlier run may have left a link in its place: that is removed,
/// never followed.
fn make(parent: &OwnedFd, name: &OsStr, is_dir: bool) -> io::Result<OwnedFd> {
    match open(parent, Path::new(name)) {
        Ok(found) if (kind_of(&found)? == FileType::Directory) == is_dir => return Ok(found),
        Err(Errno::NOENT) => {}
        Ok(_) | Err(Errno::LOOP) => remove(parent, name)?,
        Err(cause) => return Err(cause.into()),
    }
    let made = if is_dir {
        rustix::fs::mkdirat(parent, name, Mode::from(0o755))
    } else {
        rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from(0o444), 0)
    };
    match made {
        // Another run of the same project may be starting too.
        Ok(()) | Err(Errno::EXIST) => Ok(open(parent, Path::new(name))?),
        Err(cause) => Err(cause.into()),
    }
}

fn remove(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?),
        Err(cause) => Err(cause.into()),
    }
}
