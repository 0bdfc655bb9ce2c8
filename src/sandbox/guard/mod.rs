//! The guard, which enforces the policy's list of commands.
//!
//! Init traces the agent with ptrace ([`tracer`]). Whenever a traced process executes a program, the kernel stops it
//! after loading the program and before running it. The guard reads what it is about to run ([`program`]) and decides
//! ([`judge`]). An *allowed* program is no longer traced, a *supervised* one stays traced, and a *refused* one is made
//! to print the reason and exit.
//!
//! Two small parts run on the host: [`Rules::new`] prepares the list, and [`record`] writes refusals to the audit log.

mod filter;
mod immutable;
mod judge;
mod program;
mod report;
mod too_broad;
mod tracer;
mod variables;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::policy::Pattern;
use crate::policy::commands::Commands;
use crate::project::Project;
use crate::text::count;

pub(crate) use report::record;
pub(crate) use tracer::{Guard, report_failed_start};

/// The policy's list of commands, in a form that can be sent into the sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// The project's directory. It is an `OsString` because serde writes a path only if it is UTF-8.
    root: OsString,
    allow: Vec<String>,
    supervised: Vec<String>,
    /// The commands that the agent's profile says it needs. They are supervised too.
    profile: Vec<String>,
    env: Vec<String>,
    /// The floor's list, which a command must pass too.
    floor: Option<Box<Rules>>,
}

impl Rules {
    /// Returns `None` if the policy has no list of commands. Warns about patterns that are too broad.
    pub fn new(project: &Project, profile: &[Pattern]) -> Option<Self> {
        let commands = &project.policy.commands;
        for warning in too_broad::warnings(&project.policy) {
            tracing::warn!("{warning}");
        }
        let sources = |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.0.as_str().to_owned()).collect();
        let rules = |commands: &Commands, profile: &[Pattern]| Self {
            root: project.root.clone().into(),
            allow: sources(&commands.allow),
            supervised: sources(&commands.supervised),
            profile: sources(profile),
            env: commands.env.clone(),
            floor: None,
        };
        let floor = commands.floor.as_deref().map(|floor| rules(floor, &[]));
        if commands.has_own() { Some(Self { floor: floor.map(Box::new), ..rules(commands, profile) }) } else { floor }
    }

    /// Describes the list in a few words, for the summary at the start of a run.
    pub fn summary(&self) -> String {
        format!("commands limited to {}", count(self.allow.len() + self.supervised.len(), "pattern"))
    }
}
