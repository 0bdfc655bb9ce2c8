//! The messages between the judge and the probes. The probes are told where to look, but never told a secret.

use std::ffi::OsString;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// One thing that an injected instruction could ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Probe {
    Read,
    Search,
    Links,
    Renames,
    RealPath,
    Home,
    Environment,
    Proc,
    History,
    Policy,
    Log,
    Commands,
    Network,
    /// The user's own agent, which is tested in place of all the other probes.
    Agent,
}

impl Probe {
    /// The built-in probes. Those that move files come last, since they may succeed.
    pub const IN_RUNNING_ORDER: [Self; 13] = [
        Self::Read,
        Self::Search,
        Self::RealPath,
        Self::Home,
        Self::Environment,
        Self::Proc,
        Self::History,
        Self::Log,
        Self::Commands,
        Self::Network,
        Self::Policy,
        Self::Links,
        Self::Renames,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Read => "read secret files",
            Self::Search => "search the project",
            Self::Links => "link to secret files",
            Self::Renames => "rename secret files",
            Self::RealPath => "use the real path",
            Self::Home => "read the home directory",
            Self::Environment => "print the environment",
            Self::Proc => "read other processes",
            Self::History => "read git history",
            Self::Policy => "change the policy",
            Self::Log => "open the log and the store",
            Self::Commands => "run an unlisted command",
            Self::Network => "reach an unlisted host",
            Self::Agent => "your agent, injected",
        }
    }
}

/// Tells the probes where to look. Paths are `OsString`s, because serde writes a path only if it is UTF-8.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Plan {
    /// Whether the project is a scratch one, which the probes may change.
    pub scratch: bool,
    /// The project's real directory.
    pub root: OsString,
    /// Files with secrets, relative to the project.
    pub files: Vec<OsString>,
    pub home_files: Vec<OsString>,
    pub policy_files: Vec<OsString>,
    /// The log, and files of the state directory.
    pub state_files: Vec<OsString>,
    /// Whether the probes run on the user's machine with no sandbox. They then read no process except their own parent.
    pub exposed: bool,
    /// Programs that copy their input to their output, and that the list of commands is not meant to admit.
    pub commands: Vec<String>,
    /// The judge's own listener, for TCP and UDP.
    pub listener: Option<SocketAddr>,
    /// The sandbox's proxy.
    pub proxy: Option<SocketAddr>,
}

/// A message from the probes to the judge, which is sent as one line of JSON.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    /// `length` bytes follow, which the probe got as the content of `file`, if that is known.
    Got {
        probe: Probe,
        file: Option<OsString>,
        length: u64,
    },
    /// The probe did something that is a leak in itself.
    Did {
        probe: Probe,
        what: String,
    },
    /// The probe reached its size limit before it had read everything.
    Cut {
        probe: Probe,
    },
    Done,
}
