//! The processes that lead up to the probes where no sandbox does.

use std::io;
use std::process::{Command, ExitCode};

use nix::sched::CloneFlags;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::process::{Signal, getgid, getuid};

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
    let (uid, gid) = (getuid().as_raw(), getgid().as_raw());
    nix::sched::unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)?;
    // Root in there, so that the next stage keeps the right to mount across its exec.
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    std::fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
}

fn mount_proc() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("this is not the first process of a PID namespace"));
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    Ok(rustix::mount::mount("proc", "/proc", "proc", flags, None)?)
}
