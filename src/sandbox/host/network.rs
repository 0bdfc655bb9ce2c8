//! Sets up a sandbox's network: its list of hosts, and the broker for the secrets that it may use.
//!
//! The plan needs the variables and files before the sandbox exists, and the gateway can start only once it does.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::layout::Layout;
use crate::audit::Log;
use crate::broker::{Bound, Vault};
use crate::error::{Error, Result};
use crate::net::{Entrance, Gateway};
use crate::policy::floor::Floor;
use crate::policy::network::Host;
use crate::project::Project;
use crate::sandbox::kernel::Kernel;
use crate::sandbox::plan::{OWN_DIR, What};
use crate::sandbox::supervisor::Supervisor;
use crate::state;

pub(super) struct Network {
    entrance: Option<Entrance>,
    vault: Option<Vault>,
    is_own: bool,
}

impl Network {
    pub fn new(project: &Project, hosts: Option<Vec<Host>>, mut secrets: Vec<Bound>) -> Result<Self> {
        for secret in &mut secrets {
            let wanted = secret.to_string();
            secret.hosts = project.policy.floor.limit(Some(std::mem::take(&mut secret.hosts))).unwrap_or_default();
            if secret.hosts.is_empty() {
                return Err(Floor::refusal(&format!("sending {wanted}")));
            }
        }
        let vault = (!secrets.is_empty()).then(|| Vault::new(project, secrets)).transpose()?;
        let is_own = hosts.is_some();
        let entrance = Entrance::new(hosts, vault.as_ref().map(Vault::hosts).unwrap_or_default())?;
        Ok(Self { entrance, vault, is_own })
    }

    pub fn has_gateway(&self) -> bool {
        self.entrance.is_some()
    }

    pub fn proxy_variables(&self) -> Vec<(String, String)> {
        self.entrance.as_ref().map(|entrance| entrance.environment(Kernel::can_capture())).unwrap_or_default()
    }

    pub fn broker_variables(&self) -> Vec<(OsString, OsString)> {
        self.vault.as_ref().map(Vault::variables).unwrap_or_default()
    }

    /// Puts placeholders in place of the brokered values in other variables, such as a second name for the same key.
    pub fn conceal(&self, variables: &mut BTreeMap<OsString, OsString>) {
        self.vault.iter().for_each(|vault| variables.values_mut().for_each(|value| vault.conceal(value)));
    }

    /// Adds the files by which the sandbox's programs find the gateway and trust the broker.
    pub fn add_files(&self, project: &Project, layout: &mut Layout) -> Result<()> {
        for (at, text) in self.entrance.iter().flat_map(Entrance::files) {
            let real = state::resolved(at.as_ref());
            layout.put(if layout.shares(&real) { real } else { at.into() }, What::Copy(text.into()));
        }
        for (at, content) in self.vault.as_ref().map(|vault| vault.files(project)).transpose()?.unwrap_or_default() {
            // A file of the host is replaced only if the sandbox would see it anyway.
            if at.starts_with(OWN_DIR) || layout.shares(&at) {
                layout.put(at, What::Copy(content));
            }
        }
        Ok(())
    }

    /// Starts the gateway for the sandbox that the process `pid` holds, if it needs one.
    pub fn start(self, pid: u32, log: &Log, supervisor: &Supervisor) -> Result<Option<Gateway>> {
        let Some(entrance) = self.entrance else { return Ok(None) };
        let vault = self.vault;
        let stranded = vault.as_ref().and_then(|vault| vault.needs_redirection(self.is_own)).map(String::from);
        let gateway = Gateway::start(pid, entrance, log.clone(), |router| Some(vault?.serve_through(router)))?;
        let is_captured = supervisor.capture(gateway.hook());
        match stranded.filter(|_| !is_captured) {
            Some(name) => Err(Error::failure(format!(
                "cannot broker {name}: this machine does not let veilfs redirect connections. A server on localhost is \
                 still in reach if the policy has a list in [network] allow, and `agent_key = false` under [broker] gives \
                 an agent its own key as it is"
            ))),
            None => Ok(Some(gateway)),
        }
    }
}
