//! Starts a runner for each client, on the host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::protocol::{Notice, Reply};
use crate::error::Result;
use crate::net::Gateway;
use crate::project::Project;
use crate::sandbox::Channel;
use crate::state;

/// Where a runner finds its project. It reads the policy anew, so `veilfs trust` needs no restart of the agent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Dispatcher {
    root: OsString,
    policy: Option<OsString>,
    audit_log: OsString,
    /// The client is an agent, which has the terminal and must not read what a secret's command prints.
    pub(super) for_agent: bool,
}

impl Dispatcher {
    pub fn new(project: &Project, policy: Option<&Path>, for_agent: bool) -> Self {
        let policy = policy.map(|file| state::resolved(file).into());
        Self { root: project.root.clone().into(), policy, audit_log: project.audit_log.clone().into(), for_agent }
    }

    pub(super) fn project(&self) -> Result<Project> {
        Project::open(self.root.as_ref(), self.policy.as_ref().map(Path::new), Some(self.audit_log.as_ref()))
    }

    /// Returns when the runner has ended, with the number of secrets that were masked in the output. Until then, the
    /// task's ports lead through `gateway`.
    pub fn serve(&self, client: Channel, gateway: Option<&Gateway>) -> u64 {
        let start = || {
            let (runner, mut command) = Channel::to_stage()?;
            if self.for_agent {
                command.process_group(0).stderr(Stdio::null());
            }
            let child = command.arg("--task").spawn()?;
            runner.send(self, &[client.as_fd()])?;
            std::io::Result::Ok((runner, child))
        };
        let (runner, mut child) = match start() {
            Ok(started) => started,
            Err(cause) => {
                let _ =
                    client.send(&Reply::Failed { message: format!("cannot start a task: {cause}"), usage: false }, &[]);
                return 0;
            }
        };
        drop(client);
        let (mut bridges, mut masked) = (BTreeMap::new(), 0);
        while let Ok((notice, _)) = runner.receive() {
            match notice {
                Notice::Masked(count) => masked = count,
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
        masked
    }
}
