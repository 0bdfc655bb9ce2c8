//! Builds the sandbox's root directory from the mounts in the plan, and makes it init's root.
//!
//! Mounts are made on descriptors, never on paths, so a symlink that an agent has left cannot redirect one.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::slice::Iter;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::overlay::overlay;
use crate::backing::{Errno, Io, Stat, Tree};
use crate::error::{Context, Error, Result};
use crate::sandbox::entries::{locate, make, make_dirs, remove};
use crate::sandbox::plan::{Mount, OWN_DIR, What};
use crate::sys::process::restrict_mount;
use crate::text::shown;

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const NO_DEVICES: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV;
const DIR_MODE: u32 = 0o755;

/// Entries of /proc that uid 0 may change even with no capability. They are made read-only.
const PROC_READ_ONLY: [&str; 8] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "dynamic_debug"];
/// Entries of /proc that tell about the host. They are covered with an empty file.
const PROC_COVERED: [&str; 5] = ["keys", "kcore", "timer_list", "sched_debug", "vmallocinfo"];

pub(super) struct Root {
    pub top: Tree,
    /// An empty file, which is mounted on top of each file that must be covered.
    empty: OwnedFd,
    /// The mounts that become read-only once everything below them is in place.
    read_only_later: Vec<OwnedFd>,
    /// How many copies of files have been made.
    copies: usize,
}

impl Root {
    pub fn build(mounts: &[Mount], views: &[OwnedFd], read_only_proc: bool) -> Result<Self> {
        let mut root = Self::new().context(|| "cannot create the sandbox's root")?;
        let mut views = views.iter();
        for Mount { at, what } in mounts {
            root.add(at.as_ref(), what, &mut views, read_only_proc).map_err(|cause| {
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
        let top = Tree::below(filesystem("tmpfs", &[("mode", "755")], NO_DEVICES)?);
        // The new root is mounted on top of the old one. The host's files stay in reach for now, because the lookup of
        // a path that starts with / does not enter a mount on / itself.
        attach(&top, Tree::at(Path::new("/"))?)?;
        let empty = make(&make_dirs(&top, Path::new(OWN_DIR), DIR_MODE)?, OsStr::new("empty"), false, DIR_MODE)?;
        Ok(Self { top, empty, read_only_later: Vec::new(), copies: 0 })
    }

    fn add(&mut self, at: &Path, what: &What, views: &mut Iter<OwnedFd>, read_only_proc: bool) -> io::Result<()> {
        let (parent, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = make_dirs(&self.top, parent, DIR_MODE)?;
        let mount_dir = |mount: BorrowedFd| attach(mount, make(&parent, name, true, DIR_MODE)?);
        match what {
            What::Shared { writable } => share(at, *writable, &parent, name),
            What::Moved { from, writable } => share(Path::new(from), *writable, &parent, name),
            What::View => mount_dir(views.next().ok_or(Errno::INVAL)?.as_fd()),
            What::Scratch => mount_dir(filesystem("tmpfs", &[("mode", "1777")], NO_DEVICES)?.as_fd()),
            What::Cover { is_dir: true } => {
                let cover = filesystem("tmpfs", &[("mode", "755")], NO_DEVICES)?;
                attach(&cover, locate(&parent, name)?)?;
                self.read_only_later.push(cover);
                Ok(())
            }
            What::Cover { is_dir: false } => attach(bind(&self.empty, false)?, locate(&parent, name)?),
            What::Unmovable => {
                let dir = make(&parent, name, true, DIR_MODE)?;
                attach(bind(&dir, true)?, dir)
            }
            What::Proc => {
                let flags = NO_DEVICES | MountAttrFlags::MOUNT_ATTR_NOEXEC;
                let proc = filesystem("proc", &[], if read_only_proc { flags | READ_ONLY } else { flags })?;
                mount_dir(proc.as_fd())?;
                self.protect_proc(&Tree::below(proc))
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
            What::Text(text) => write_new(&parent, name, text.as_bytes()),
            What::Copy(content) | What::RootsCopy(content) => {
                let (own, copy) =
                    (make_dirs(&self.top, Path::new(OWN_DIR), DIR_MODE)?, format!("copy-{}", self.copies));
                self.copies += 1;
                write_new(&own, copy.as_ref(), content)?;
                attach(bind(&locate(&own, copy)?, false)?, make(&parent, name, false, DIR_MODE)?)
            }
            What::Overlay { from, changes } => match overlay(from.as_ref(), changes.as_ref()) {
                Ok(overlay) => mount_dir(overlay.as_fd()),
                Err(cause) => {
                    let fix = "to do without, set [sandbox] caches = false";
                    tracing::warn!(
                        "not sharing the cache {}: no overlay can be mounted on it ({cause}); {fix}",
                        shown(from)
                    );
                    Ok(())
                }
            },
        }
    }

    /// Mounts the host's directory `from` on the directory `at`, which a view has.
    pub fn mount_over_view(&self, at: &Path, from: &Path) -> io::Result<()> {
        attach(bind(&host_file(from)?, true)?, self.top.dir(at.strip_prefix("/").unwrap_or(at))?)
    }

    fn protect_proc(&self, proc: &Tree) -> io::Result<()> {
        for entry in PROC_READ_ONLY.iter().filter_map(|name| locate(proc, name).ok()) {
            attach(bind(&entry, false)?, entry)?;
        }
        for entry in PROC_COVERED.iter().filter_map(|name| locate(proc, name).ok()) {
            attach(bind(&self.empty, false)?, entry)?;
        }
        Ok(())
    }

    /// Makes this the root directory of the process, and unmounts the host's.
    pub fn enter(self) -> Result<()> {
        for mount in self.read_only_later.iter().map(AsFd::as_fd).chain([self.top.as_fd()]) {
            restrict_mount(mount, READ_ONLY, false).context(|| "cannot make the sandbox's root read-only")?;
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

/// Creates a filesystem that is not yet attached anywhere. An option with an empty value is passed as a flag.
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

fn write_new(parent: &Tree, name: &OsStr, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(parent, name, flags, Mode::from(0o644))?).write_all(content)
}

fn host_file(path: &Path) -> Io<OwnedFd> {
    locate(&Tree::at(Path::new("/"))?, path.strip_prefix("/").unwrap_or(path))
}

/// Mounts the host's file or directory `source` at `name` in `parent`.
fn share(source: &Path, writable: bool, parent: &Tree, name: &OsStr) -> io::Result<()> {
    let source = host_file(source)?;
    let kind = Stat::of(&source)?.kind();
    // A device is always mounted read-only. It can still be written to, but its mode cannot be changed.
    let writable = writable && kind != FileType::CharacterDevice;
    attach(bind(&source, writable)?, make(parent, name, kind == FileType::Directory, DIR_MODE)?)
}

/// Creates a bind mount of `source` and of every mount below it, which is not yet attached anywhere.
fn bind(source: &OwnedFd, writable: bool) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        rustix::mount::open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    let flags = if writable { MountAttrFlags::empty() } else { READ_ONLY };
    restrict_mount(tree.as_fd(), flags | MountAttrFlags::MOUNT_ATTR_NOSUID, true)?;
    Ok(tree)
}

pub(super) fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", target, "", flags)?)
}
