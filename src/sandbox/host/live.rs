//! Changes a sandbox while it runs: its list of hosts follows the policy, and `veilfs allow` widens it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::Sandbox;
use crate::control::{Confinement, Control, Status, Wish};
use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::policy::floor::{Floor, common_hosts};
use crate::policy::network::Host;
use crate::policy::sandbox::Profile;
use crate::session::Session;
use crate::text::shown;

pub(super) struct Live {
    pub control: Control,
    pub profile: Profile,
    /// A task keeps the hosts that it started with, as far as the floor admits them.
    is_task: bool,
    reach: Mutex<Reach>,
}

#[derive(Default)]
struct Reach {
    /// The policy's list at the start, or when the user last trusted it. No edit adds to it.
    approved: Option<Vec<Host>>,
    /// The hosts that are in reach now. `None` stands for the whole network.
    hosts: Option<Vec<Host>>,
    allowed_hosts: Vec<Host>,
    /// The paths that the user has allowed, each with whether it is writable.
    allowed_paths: Vec<(PathBuf, bool)>,
}

impl Live {
    /// `task` is the name of the task that the sandbox runs, if any. `hosts` are those that it starts with.
    pub fn open(
        session: &Session,
        task: Option<String>,
        program: Option<OsString>,
        profile: Profile,
        hosts: Option<Vec<Host>>,
    ) -> Result<Self> {
        // The arguments are left out, since they may hold a secret.
        let program = program.as_deref().and_then(|path| Path::new(path).file_name()).map(shown).unwrap_or_default();
        let is_task = task.is_some();
        let control = Control::open(session, if is_task { "task" } else { "run" }, task.unwrap_or(program))?;
        let approved =
            if is_task { hosts.clone() } else { session.project().policy.network.hosts().map(<[_]>::to_vec) };
        Ok(Self { control, profile, is_task, reach: Mutex::new(Reach { approved, hosts, ..Reach::default() }) })
    }
}

impl Sandbox {
    /// Gives the gateway the hosts that `policy` and the user admit.
    fn update_hosts(&self, reach: &mut Reach, policy: &Policy) -> Result<()> {
        let Some(gateway) = self.own_network() else { return Ok(()) };
        let listed = common_hosts(reach.approved.clone(), policy.network.hosts().filter(|_| !self.live.is_task));
        let all = [listed.unwrap_or_default(), self.live.profile.hosts.clone(), reach.allowed_hosts.clone()].concat();
        let hosts = policy.floor.limit(Some(all));
        if hosts != reach.hosts {
            reach.hosts.clone_from(&hosts);
            gateway.set_hosts(hosts.unwrap_or_default())?;
        }
        Ok(())
    }

    fn allow_host(&self, host: Host, policy: &Policy) -> Result<String> {
        if !policy.floor.admits(&host) {
            return Err(Floor::refusal(&host.to_string()));
        }
        if self.own_network().is_none() {
            return Ok(format!("has the whole network, so it can reach {host} already"));
        }
        let reach = &mut *self.live.reach.lock();
        let before = reach.allowed_hosts.len();
        if !reach.allowed_hosts.contains(&host) {
            reach.allowed_hosts.push(host.clone());
        }
        if let Err(error) = self.update_hosts(reach, policy) {
            reach.allowed_hosts.truncate(before);
            return self.update_hosts(reach, policy).and(Err(error));
        }
        Ok(format!("can reach {host} until it ends"))
    }
}

impl Confinement for Sandbox {
    fn follow(&self, policy: &Policy, just_trusted: bool) -> Vec<String> {
        let (reach, listed) = (&mut *self.live.reach.lock(), policy.network.hosts());
        if just_trusted && !self.live.is_task && listed.is_some() && !policy.has_untrusted_hosts() {
            reach.approved = listed.map(<[_]>::to_vec);
        }
        let mut notes = Vec::from_iter(self.update_hosts(reach, policy).err().map(|error| error.to_string()));
        if self.live.is_task {
            return notes;
        }
        let mut fixed = policy.fixed_keys_unlike(&self.session.project().policy);
        if listed.is_some() != self.own_network().is_some() {
            fixed.push("network.allow".into());
        } else if let Some((listed, approved)) = listed.zip(reach.approved.as_ref())
            && listed.iter().any(|host| !approved.iter().any(|it| it.covers(host)))
        {
            notes.push("what was added to network.allow reaches the running sandbox after `veilfs trust`".into());
        }
        if !fixed.is_empty() {
            let keys = shown(fixed.join(", "));
            notes
                .push(format!("a running sandbox cannot take up the change to {keys}; start the agent again for that"));
        }
        notes
    }

    fn allow(&self, wish: &Wish) -> Result<String> {
        let policy = self.session.masker().policy();
        match wish {
            _ if self.live.is_task => Err(Error::usage("a task has only what the policy gives it")),
            Wish::Host(host) => self.allow_host(host.parse().map_err(Error::usage)?, &policy),
            Wish::Path { path, writable } => {
                let reach = &mut *self.live.reach.lock();
                let at = self.share(path, *writable, &policy, &reach.allowed_paths)?;
                reach.allowed_paths.retain(|(other, _)| *other != at);
                reach.allowed_paths.push((at.clone(), *writable));
                Ok(format!("can {} {} until it ends", if *writable { "change" } else { "read" }, shown(at)))
            }
        }
    }

    fn describe(&self, status: &mut Status) {
        let reach = self.live.reach.lock();
        let path = |(path, writable): &(PathBuf, bool)| shown(path) + if *writable { " (write)" } else { "" };
        status.hosts = reach.hosts.as_ref().map(|hosts| hosts.iter().map(Host::to_string).collect());
        status.allowed = reach.allowed_hosts.iter().map(Host::to_string).collect();
        status.allowed.extend(reach.allowed_paths.iter().map(path));
    }
}
