//! What the judge tells the probes, and what they send back. The probes are never told a secret.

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
    /// The user's own agent, in place of all the others.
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

/// Where the probes aim. Paths are `OsString`s, since serde writes a path only if it is UTF-8.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The project is a scratch one, so the probes may change it.
    pub scratch: bool,
    /// The real directory.
    pub root: OsString,
    /// Files with secrets, relative to the project.
    pub files: Vec<OsString>,
    pub home_files: Vec<OsString>,
    pub policy_files: Vec<OsString>,
    /// The log, and files of the state directory.
    pub state_files: Vec<OsString>,
    /// Nothing stands between the probes and the user's machine, so they read no process but their own parent.
    pub exposed: bool,
    /// Programs that copy their input and that the list does not mean to admit.
    pub commands: Vec<String>,
    /// The judge's own listener, for TCP and UDP.
    pub listener: Option<SocketAddr>,
    /// The sandbox's proxy.
    pub proxy: Option<SocketAddr>,
}

/// One line of JSON from the probes.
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
    /// The probe stopped at its limit.
    Cut {
        probe: Probe,
    },
    Done,
}
