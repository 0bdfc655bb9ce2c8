//! Tries out mounting and creating namespaces for `veilfs doctor`, on a scratch directory. Nothing is left behind.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Command;

use clap::ValueEnum;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, mount};
use serde::{Deserialize, Serialize};

use crate::fuse::{attach, mountpoint};
use crate::sys::process;
use crate::text::shown;

/// A trial changes its process in ways that cannot be undone, so each one runs in a new process.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Trial {
    /// A FUSE mount with this process's own privileges.
    Mount,
    /// The steps that start a sandbox.
    Sandbox,
    /// Those of them that its first process takes.
    Inside,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Step {
    Start,
    UserNamespace,
    MapUser,
    Namespaces,
    Mount,
    Fuse,
    Proc,
    PivotRoot,
}

/// The first step that failed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub step: Step,
    pub errno: i32,
}

pub(super) type Outcome = Result<(), Failure>;

fn step<T>(step: Step, result: Result<T, impl Into<io::Error>>) -> Result<T, Failure> {
    result.map_err(|cause| Failure { step, errno: cause.into().raw_os_error().unwrap_or(libc::EIO) })
}

impl Trial {
    pub fn run(self, scratch: &Path) -> Outcome {
        let name = self.to_possible_value().map(|value| value.get_name().to_owned());
        let mut command = Command::new("/proc/self/exe");
        let output =
            step(Step::Start, command.args(["doctor", "--trial"]).args(name).arg("--scratch").arg(scratch).output())?;
        step(Step::Start, serde_json::from_slice(&output.stdout))?
    }

    pub fn attempt(self, scratch: &Path) -> Outcome {
        match self {
            Self::Mount => {
                step(Step::Namespaces, unshare(CloneFlags::CLONE_NEWNS))?;
                step(Step::Mount, process::make_mounts_private())?;
                step(Step::Fuse, mount_fuse(scratch))
            }
            Self::Sandbox => {
                let ids = process::ids();
                step(Step::UserNamespace, unshare(CloneFlags::CLONE_NEWUSER))?;
                // The user becomes root in the namespace, so that the next process keeps its capabilities.
                step(Step::MapUser, process::map_ids((0, 0), ids))?;
                let others = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
                step(Step::Namespaces, unshare(others))?;
                step(Step::Mount, process::make_mounts_private())?;
                Self::Inside.run(scratch)
            }
            Self::Inside => {
                // This trial creates its own mount namespace too, so that nobody else sees its mounts even if it was
                // started by hand.
                step(Step::Namespaces, unshare(CloneFlags::CLONE_NEWNS))?;
                step(Step::Mount, process::make_mounts_private())?;
                step(Step::Mount, mount("none", scratch, "tmpfs", MountFlags::empty(), None))?;
                let [proc, view, old] = ["proc", "view", "old"].map(|name| scratch.join(name));
                step(Step::Mount, [&proc, &view, &old].into_iter().try_for_each(fs::create_dir))?;
                let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
                step(Step::Proc, mount("proc", &proc, "proc", inert, None))?;
                let fuse = step(Step::Fuse, mount_fuse(&view));
                step(Step::PivotRoot, rustix::process::pivot_root(scratch, &old))?;
                fuse
            }
        }
    }
}

pub(super) fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/fuse")
}

/// The device is closed on return, so the mount is dead and nothing can wait on it.
fn mount_fuse(dir: &Path) -> io::Result<()> {
    attach::directly(dir, dir, "subtype=veilfs").map(drop)
}

/// Mounts and unmounts as an ordinary user does. An error holds what the helper said.
pub(super) fn fusermount(scratch: &Path) -> Result<(), String> {
    attach::through_helper(scratch, scratch, "subtype=veilfs").map_err(|cause| shown(cause.to_string()))?;
    mountpoint::detach(scratch, true).map(drop).map_err(|error| error.to_string())
}
