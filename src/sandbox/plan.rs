//! The messages that the host exchanges with the processes in a sandbox, and the paths on which they agree.
//!
//! At start-up the host sends a [`Plan`]. The sandbox answers with [`Report::Mounted`] for each view, and the
//! host sends [`Order::Mount`]. After [`Report::Built`], it sends [`Order::Start`]. Paths are `OsString`s here, because serde refuses a
//! `PathBuf` that is not UTF-8.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Kernel;
use super::guard::Rules;
use crate::role::Role;

/// The directory in a sandbox that holds veilfs's own program and control socket.
pub(super) const OWN_DIR: &str = "/run/veilfs";
pub(super) const PROGRAM_DIR: &str = "/run/veilfs/bin";
/// Programs in the sandbox reach the host through this socket.
pub(super) const CONTROL_SOCKET: &str = "/run/veilfs/control";

/// This signal tells the namespace process to end the sandbox. The host sends it, or the kernel does when the host
/// dies. SIGPWR is used because that process is part of the user's job at first, and nobody sends SIGPWR to a job.
pub(super) const END: rustix::process::Signal = rustix::process::Signal::POWER;

/// Everything that init needs to know. The message comes with the command's three standard descriptors and, if there
/// are `rules`, with the pipe on which the guard reports refusals. It may hold a task's secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// Parents come before their children.
    pub mounts: Vec<Mount>,
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub own_network: bool,
    pub kernel: Kernel,
    /// Whether the supervisor is to get the TCP connections, so that a hook can decide about them.
    pub capture: bool,
    /// A task gets a terminal session of its own. An agent stays in the user's job, as it would with no sandbox.
    pub role: Role,
    pub rules: Option<Rules>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Mount {
    pub at: OsString,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum What {
    /// The host's file or directory, at the same path as on the host.
    Shared {
        writable: bool,
    },
    /// The host's file or directory `from`, at a different path than on the host.
    Moved {
        from: OsString,
        writable: bool,
    },
    /// The view of the directory at this path. The views are mounted and reported in the order of the plan.
    View,
    /// An empty directory in memory.
    Scratch,
    /// An empty, read-only directory or file, on top of something that a shared directory holds.
    Cover {
        is_dir: bool,
    },
    /// A directory that is mounted on itself. A mount point cannot be renamed, so the agent cannot move the directory
    /// away together with the mounts below it.
    Unmovable,
    Proc,
    Terminals,
    Link(OsString),
    Text(String),
    /// A read-only file with this content, on top of any file that is there.
    Copy(Vec<u8>),
    /// As `Copy`, but it must seem to be root's. So in a sandbox that has one, the user has the id 0.
    RootsCopy(Vec<u8>),
    /// The host's directory `from`. What the sandbox changes in it is stored in the directory `changes` instead.
    Overlay {
        from: OsString,
        changes: OsString,
    },
}

impl What {
    pub fn is_writable(&self) -> bool {
        matches!(
            self,
            Self::Shared { writable: true }
                | Self::Moved { writable: true, .. }
                | Self::View
                | Self::Scratch
                | Self::Overlay { .. }
                | Self::Unmovable
        )
    }
}

/// A message from the host to init.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// The views are being served. Each pair is a private directory's path in one of them, and the path in the state
    /// that is to be mounted there.
    Mount(Vec<(OsString, OsString)>),
    /// Init may start the command.
    Start,
    Signal(i32),
}

/// A message from the namespace process or from init to the host.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// A view is mounted. The message comes with /dev/fuse and the view's root directory.
    Mounted,
    /// The root directory is built. The message comes with the listening control socket. If the sandbox has a
    /// supervisor, its listener follows, and then the channel to the maker of Unix sockets if there is one.
    Built,
    Failed(String),
    /// The command exited or stopped, with this wait status.
    Status(i32),
}

/// The first message that a program in the sandbox sends on the control socket.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Explain {
        path: OsString,
        json: bool,
    },
    /// The answer is the report on this directory, if it is one of a view.
    Scan(OsString),
    /// The host hands the connection to a new task runner, which reads all further messages.
    Task,
}
