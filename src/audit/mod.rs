//! The audit log, which records who tried to reach what. It never holds a secret value.
//!
//! Each event is one line of JSON ([`record`]) that is tied to the line before it by a hash ([`chain`]). [`Log`]
//! records events: it looks up the calling process ([`caller`]), sums up repeats ([`tally`]) and appends to the file
//! ([`append`]). `veilfs audit` reads them back with [`Reader`], and presents them with [`report`] or checks them with
//! [`Check`]. A [`Witness`] hears of the events as they happen, for the closing summary and for [`alerts`].

mod alerts;
mod append;
mod caller;
mod chain;
mod check;
mod files;
mod filter;
mod log;
mod read;
mod record;
pub(crate) mod report;
mod tally;
#[cfg(test)]
mod tests;
mod witness;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub(crate) use chain::Link;
pub(crate) use check::Check;
pub(crate) use filter::{Filter, PathPattern, moment};
pub(crate) use log::{Listener, Log};
pub(crate) use read::{Line, Reader};
pub(crate) use record::Record;
pub(crate) use witness::{Attempt, Witness};

/// What veilfs did about an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    /// A hidden path was asked for
    Hidden,
    /// An emptied file was opened
    Emptied,
    /// A file with masked spans was opened
    Redacted,
    /// A change, a command or a connection was refused
    Refused,
    /// A secret was masked in output
    Alert,
    /// The broker sent a secret to its host
    Used,
}

impl Action {
    pub const ALL: [Self; 6] = [Self::Hidden, Self::Emptied, Self::Redacted, Self::Refused, Self::Alert, Self::Used];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hidden => "hidden",
            Self::Emptied => "emptied",
            Self::Redacted => "redacted",
            Self::Refused => "refused",
            Self::Alert => "alert",
            Self::Used => "used",
        }
    }
}

/// One attempt. The log masks its path and its command.
#[derive(Clone, Copy)]
pub(crate) struct Event<'a> {
    pub action: Action,
    pub op: &'static str,
    /// Relative to the project.
    pub path: &'a Path,
    pub rule: &'a str,
    /// A process or thread id in this process's PID namespace, or 0 if there is none.
    pub pid: u32,
    pub uid: u32,
    /// The command line, as plain text or as arguments separated by NUL. With `None`, the log looks it up in /proc.
    pub command: Option<&'a [u8]>,
}

impl<'a> Event<'a> {
    /// Describes an attempt that did not come through the view. It has the user's own uid and no process id.
    pub fn own(action: Action, op: &'static str, path: &'a Path, rule: &'a str, command: &'a [u8]) -> Self {
        Self { action, op, path, rule, pid: 0, uid: rustix::process::getuid().as_raw(), command: Some(command) }
    }
}

/// Attempts by action, repeats included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    pub hidden: u64,
    pub emptied: u64,
    pub redacted: u64,
    pub refused: u64,
    pub alert: u64,
    pub used: u64,
}

impl Counts {
    fn slot(&mut self, action: Action) -> &mut u64 {
        match action {
            Action::Hidden => &mut self.hidden,
            Action::Emptied => &mut self.emptied,
            Action::Redacted => &mut self.redacted,
            Action::Refused => &mut self.refused,
            Action::Alert => &mut self.alert,
            Action::Used => &mut self.used,
        }
    }

    fn add(&mut self, action: Action, attempts: u64) {
        *self.slot(action) = self.of(action).saturating_add(attempts);
    }

    fn of(mut self, action: Action) -> u64 {
        *self.slot(action)
    }

    pub fn total(self) -> u64 {
        Action::ALL.into_iter().map(|action| self.of(action)).fold(0, u64::saturating_add)
    }
}

/// Prints the counts like "2 hidden, 1 refused", or as "none".
impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let seen = Action::ALL.into_iter().filter(|&action| self.of(action) > 0);
        let parts: Vec<_> = seen.map(|action| format!("{} {}", self.of(action), action.name())).collect();
        if parts.is_empty() { f.write_str("none") } else { f.write_str(&parts.join(", ")) }
    }
}
