//! The processes that start the probes in a trial that has no sandbox. Each is a `veilfs verify-stage`.
//!
//! The control gets a PID namespace and a /proc of its own, so that its probes cannot read the user's real processes.

use std::io;
use std::process::{Command, ExitCode};

use nix::sched::CloneFlags;
use rustix::mount::MountFlags;
use rustix::process::Signal;

use crate::sys::process;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum Stage {
    /// Make the namespaces that keep the control run from seeing real processes
    Isolate,
    /// Be the first process in them
    First,
    /// Be a process with a canary for the probes to find
    Parent,
    /// Run the probes
    #[default]
    Probe,
}

impl Stage {
    pub fn run(self) -> io::Result<ExitCode> {
        let next = match self {
            Self::Isolate => isolate().map(|()| "first")?,
            Self::First => mount_proc().map(|()| "probe")?,
            Self::Parent => "probe",
            Self::Probe => return super::probes::run().map(|()| ExitCode::SUCCESS),
        };
        let status = Command::new("/proc/self/exe").args(["verify-stage", next]).status()?;
        Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn isolate() -> io::Result<()> {
    let ids = process::ids();
    nix::sched::unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)?;
    // The user becomes root in the new namespace, so that the next stage still has the capability to mount after its
    // exec.
    process::map_ids((0, 0), ids)
}

fn mount_proc() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("this is not the first process of a PID namespace"));
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::make_mounts_private()?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount("proc", "/proc", "proc", flags, None)?)
}
