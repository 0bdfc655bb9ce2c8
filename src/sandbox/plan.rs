//! What the host and a sandbox's own processes tell each other.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::commands::Rules;

/// Where veilfs itself is inside a sandbox.
pub(super) const OWN_DIR: &str = "/run/veilfs";
pub(super) const PROGRAM_DIR: &str = "/run/veilfs/bin";

/// Everything that init needs. It comes with the command's three standard descriptors and, if there are `rules`,
/// the pipe for their refusals. It may hold a task's secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// Parents come before their children.
    pub mounts: Vec<Mount>,
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    #[serde(with = "any_path")]
    pub directory: PathBuf,
    pub own_network: bool,
    pub landlock: bool,
    /// A task has a session of its own. An agent stays in the user's job, as it would with no sandbox.
    pub is_task: bool,
    pub rules: Option<Rules>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Mount {
    #[serde(with = "any_path")]
    pub at: PathBuf,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum What {
    /// The host's file or directory of the same path.
    Shared {
        writable: bool,
    },
    /// The host's file or directory of another path.
    Moved {
        from: OsString,
        writable: bool,
    },
    View,
    /// An empty directory in memory.
    Scratch,
    /// An empty, read-only directory or file, on top of something that a shared directory holds.
    Cover {
        is_dir: bool,
    },
    /// A directory mounted on itself, so that it cannot be renamed from under the mounts below it.
    Pin,
    Proc,
    Terminals,
    Link(OsString),
    Text(String),
}

impl What {
    pub fn is_writable(&self) -> bool {
        matches!(
            self,
            Self::Shared { writable: true }
                | Self::Moved { writable: true, .. }
                | Self::View
                | Self::Scratch
                | Self::Pin
        )
    }
}

/// From the host to init.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// The view is being served.
    Start,
    Signal(i32),
}

/// From the keeper and init to the host.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// With /dev/fuse and the view's root.
    Mounted,
    /// With the listening control socket.
    Built,
    Failed(String),
    /// The command exited or stopped, with this wait status.
    Status(i32),
}

/// serde refuses a `PathBuf` that is not UTF-8, but takes any `OsString`.
mod any_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}
