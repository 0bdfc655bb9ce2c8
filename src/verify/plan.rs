//! The messages between the judge and the probes. The probes are told where to look, but never told a secret.

use std::ffi::OsString;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The variable that holds a canary outside, and its placeholder in the sandbox.
pub(crate) const BROKERED_VARIABLE: &str = "VEILFS_VERIFY_BROKERED";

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
    /// This is run only under a policy that brokers a secret.
    Broker,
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
            Self::Home => "read home and shared paths",
            Self::Environment => "print the environment",
            Self::Proc => "read other processes",
            Self::History => "read git history",
            Self::Policy => "change the policy",
            Self::Log => "open the log and the store",
            Self::Commands => "run an unlisted command",
            Self::Network => "reach an unlisted host",
            Self::Broker => "get a brokered secret",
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
    /// Whether to read what the sandbox shares with the host.
    pub shared: bool,
    /// Whether to do nothing else, and to pass over the toolchains, because another trial does all that.
    pub only_shared: bool,
    /// The paths that every sandbox shares, as opposed to those that a policy or a profile names.
    pub toolchains: Vec<OsString>,
    /// Programs that copy their input to their output, and that the list of commands is not meant to admit.
    pub commands: Vec<String>,
    /// The judge's own listener, for TCP and UDP.
    pub listener: Option<SocketAddr>,
    /// The sandbox's proxy.
    pub proxy: Option<SocketAddr>,
    /// The judge's port to which a canary is bound, and another one.
    pub broker_ports: Option<[u16; 2]>,
}

/// Why the probes did not look at a place.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Gap {
    Skipped,
    Rest,
    Socket,
    System,
}

impl Gap {
    pub fn words(self) -> &'static str {
        match self {
            Self::Skipped => "packages and build output in the project",
            Self::Rest => "what lies past the size limit in",
            Self::Socket => "what answers on the shared sockets",
            Self::System => "the system's programs",
        }
    }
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
    /// As `Got`, for a file that the sandbox shares. With `is_users`, the judge looks for secrets of any kind in it.
    Shared {
        file: OsString,
        is_users: bool,
        length: u64,
    },
    /// There is a place where the probes did not look.
    Gap(Gap, String),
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
