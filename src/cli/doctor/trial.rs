//! Tries out mounting and creating namespaces for `veilfs doctor`, on a scratch directory. Nothing is left behind.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use clap::ValueEnum;
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, mount};
use serde::{Deserialize, Serialize};

use crate::sys::process;
use crate::text::shown_bytes;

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
    let device = open_device()?;
    let (fd, (uid, gid)) = (device.as_raw_fd(), process::ids());
    let options = CString::new(format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid}"))?;
    Ok(mount("veilfs", dir, "fuse.veilfs", MountFlags::NOSUID | MountFlags::NODEV, options.as_c_str())?)
}

/// Mounts and unmounts as an ordinary user does. An error holds what the helper said.
pub(super) fn fusermount(helper: &Path, scratch: &Path) -> Result<(), String> {
    let attempt = || -> io::Result<_> {
        // The helper sends the device's descriptor over this socket. Nobody receives it, so it closes with the socket.
        let (_ours, theirs) = UnixStream::pair()?;
        Command::new(helper).env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs)).arg("--").arg(scratch).output()
    };
    let output = attempt().map_err(|cause| cause.to_string())?;
    if !output.status.success() {
        return Err(shown_bytes(output.stderr.trim_ascii()));
    }
    let _ = Command::new(helper).args(["-u", "-z", "--"]).arg(scratch).stderr(Stdio::null()).status();
    Ok(())
}
