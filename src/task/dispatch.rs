//! Starts a runner process for each client, outside any sandbox.
//!
//! While the task runs, the dispatcher also forwards the task's ports into the sandbox of the agent that called it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::protocol::{Notice, Reply};
use crate::audit::{Listener, Record, Witness};
use crate::channel::Channel;
use crate::error::Result;
use crate::net::Gateway;
use crate::project::Project;
use crate::state::{self, State};

/// Starts runners, and is sent to each one to tell it where its project is. The runner reads the policy anew, so
/// `veilfs trust` takes effect without a restart of the agent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Dispatcher {
    root: OsString,
    policy: Option<OsString>,
    audit_log: OsString,
    state: OsString,
    /// Whether the client is an agent. The runner is then kept off the terminal, since the agent has that and must not
    /// read the errors of a command that fetches a secret.
    pub(super) for_agent: bool,
}

impl Dispatcher {
    pub fn new(project: &Project, policy: Option<&Path>, for_agent: bool) -> Self {
        let policy = policy.map(|file| state::resolved(file).into());
        let (root, audit_log) = (project.root.clone().into(), project.audit_log.clone().into());
        Self { root, policy, audit_log, state: project.state.dir().into(), for_agent }
    }

    pub(super) fn project(&self) -> Result<Project> {
        // Another project may have taken this one's place, and its tasks and secrets are not for this client.
        let root = Path::new(&self.root);
        if !root.is_dir() || State::of(root)?.dir() != self.state {
            return Err(state::moved(root));
        }
        Project::open(root, self.policy.as_ref().map(Path::new), Some(self.audit_log.as_ref()))
    }

    /// Starts a runner for `client` and waits until it has ended. `listener` hears of the task's events.
    /// While the task runs, its ports are forwarded into the sandbox that `gateway` serves.
    pub fn serve(&self, client: Channel, gateway: Option<&Gateway>, listener: &dyn Listener) {
        let start = || {
            let (runner, mut command) = Channel::to_stage(&["sandbox-stage", "--task"])?;
            if self.for_agent {
                command.process_group(0).stderr(Stdio::null());
            }
            let child = command.spawn()?;
            runner.send(self, &[client.as_fd()])?;
            std::io::Result::Ok((runner, child))
        };
        let (runner, mut child) = match start() {
            Ok(started) => started,
            Err(cause) => {
                let _ =
                    client.send(&Reply::Failed { message: format!("cannot start a task: {cause}"), usage: false }, &[]);
                return;
            }
        };
        drop(client);
        let mut bridges = BTreeMap::new();
        while let Ok((notice, _)) = runner.receive() {
            match notice {
                Notice::Event(line) => serde_json::from_str(&line).iter().for_each(|event| listener.hear(event)),
                Notice::Port { number, open: false } => drop(bridges.remove(&number)),
                // This fails if the agent has a server of its own on that port.
                Notice::Port { number, open: true } => {
                    bridges.extend(
                        gateway.and_then(|gateway| gateway.forward(number).ok()).map(|bridge| (number, bridge)),
                    );
                }
            }
        }
        let _ = child.wait();
    }

    /// As [`Self::serve`], for a task that no session has started.
    pub(super) fn serve_alone(&self, client: Channel) {
        match self.project().map(|project| Witness::new(&project)) {
            Ok(witness) => {
                self.serve(client, None, &witness);
                witness.flush();
            }
            Err(error) => drop(client.send(&Reply::Failed { message: error.to_string(), usage: true }, &[])),
        }
    }
}

/// A runner's channel to its dispatcher passes the task's events on.
impl Listener for Channel {
    fn hear(&self, attempt: &Record) {
        let _ = serde_json::to_string(attempt).map(|line| self.send(&Notice::Event(line), &[]));
    }
}
