//! The helper that adds mounts to a running sandbox, which the host starts as `veilfs share-stage`.
//!
//! The host's files are no longer in the sandbox's mount namespace. So the helper builds the mounts in a namespace of its
//! own, covers included, and then moves a copy of the whole tree across. The agent never sees it uncovered. The helper is
//! not in the sandbox's PID namespace, so the agent cannot reach it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::OpenTreeFlags;
use rustix::thread::move_into_link_name_space;
use serde::{Deserialize, Serialize};

use super::root::{self, Root};
use crate::backing::{Errno, Stat, Tree};
use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::sandbox::entries::{locate, make, make_dirs};
use crate::sandbox::plan::Mount;
use crate::sys::process;

const DIR_MODE: u32 = 0o755;

#[derive(Serialize, Deserialize)]
pub(in crate::sandbox) struct Addition {
    /// A process in the sandbox's namespaces.
    pub pid: u32,
    pub at: OsString,
    /// The mount at `at`, and then those below it.
    pub mounts: Vec<Mount>,
}

pub(crate) fn main() -> Result<ExitCode> {
    let host = Channel::of_stage().context(|| "cannot reach the host")?;
    let (addition, _) = host.receive().context(|| "cannot reach the host")?;
    host.send(&add(&addition).map_err(|error| error.to_string()), &[]).context(|| "cannot reach the host")?;
    Ok(ExitCode::SUCCESS)
}

fn add(Addition { pid, at, mounts }: &Addition) -> Result<()> {
    let enter = || {
        let [user, mount] = ["user", "mnt"].map(|kind| File::open(format!("/proc/{pid}/ns/{kind}")));
        move_into_link_name_space(user?.as_fd(), None)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        process::make_mounts_private().and(mount)
    };
    let theirs = enter().context(|| "cannot enter the sandbox")?;
    Root::build(mounts, &[], true)?.enter()?;
    let at = Path::new(at).strip_prefix("/").unwrap_or(Path::new(at));
    let attach = || {
        let tree = copy(locate(&Tree::at(Path::new("/"))?, at)?)?;
        move_into_link_name_space(theirs.as_fd(), None)?;
        // The sandbox's root is read-only, so the mount point is made through a copy of it that is not.
        let top = Tree::at(Path::new("/"))?;
        let writable = copy(&top)?;
        process::make_mount_writable(writable.as_fd())?;
        let (writable, (dir, name)) = (Tree::below(writable), at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?);
        make(&make_dirs(&writable, dir, DIR_MODE)?, name, Stat::of(&tree)?.is_dir(), DIR_MODE)?;
        root::attach(tree, locate(&top, at)?)
    };
    attach().context(|| "cannot mount it in the sandbox")
}

/// Copies the mounts at and below `top`. The copy is not yet attached anywhere.
fn copy(top: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(top, "", flags | OpenTreeFlags::AT_RECURSIVE)?)
}
