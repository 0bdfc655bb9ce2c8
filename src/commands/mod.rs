//! The command allow-list. The sandbox's first process traces the agent, judges each program when the kernel has
//! loaded it and before it runs, and lets go of those that are allowed.

mod filter;
mod fixed;
mod judge;
mod loose;
mod program;
mod report;
mod tracer;
mod variables;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::policy::Pattern;
use crate::project::Project;
use crate::text::count;

pub(crate) use report::record;
pub(crate) use tracer::Guard;

/// The list, in a form that can be sent into the sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// An `OsString`, since serde writes a path only if it is UTF-8.
    root: OsString,
    allow: Vec<String>,
    supervised: Vec<String>,
    /// What the agent needs for itself. Supervised too.
    profile: Vec<String>,
    env: Vec<String>,
}

impl Rules {
    /// `None` if the policy has no list. Warns of patterns that evidently admit more than they seem to.
    pub fn new(project: &Project, profile: &[Pattern]) -> Option<Self> {
        let commands = &project.policy.commands;
        for warning in loose::warnings(&project.policy) {
            tracing::warn!("{warning}");
        }
        let sources = |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.0.as_str().to_owned()).collect();
        commands.is_set().then(|| Self {
            root: project.root.clone().into(),
            allow: sources(&commands.allow),
            supervised: sources(&commands.supervised),
            profile: sources(profile),
            env: commands.env.clone(),
        })
    }

    /// A few words for the start-up summary.
    pub fn summary(&self) -> String {
        format!("commands limited to {}", count(self.allow.len() + self.supervised.len(), "pattern"))
    }
}
