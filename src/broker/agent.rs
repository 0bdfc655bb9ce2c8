//! Binds an agent's own API keys, which its profile names, so that it sees only their placeholders.

use std::os::unix::ffi::OsStringExt;

use hyper::Uri;

use super::Bound;
use crate::error::{Error, Result};
use crate::net::Target;
use crate::policy::broker::{Binding, Slot};
use crate::policy::network::Host;
use crate::policy::sandbox::Profile;
use crate::project::Project;
use crate::secret::Secret;

/// Adds to `keys` those of `profile` that are set in this environment, unless the policy lets the agent see them.
pub(crate) fn with_agent_keys(mut keys: Vec<Bound>, project: &Project, profile: &Profile) -> Result<Vec<Bound>> {
    for (name, key) in profile.keys.iter().filter(|_| !project.policy.broker.shows_agent_key) {
        let Some(value) = variable(name).filter(|_| !keys.iter().any(|used| used.name == *name)) else { continue };
        let way_out = |cause: &dyn std::fmt::Display| {
            Error::usage(format!("{cause}; to give the agent its real key, set `agent_key = false` under [broker]"))
        };
        let (mut hosts, mut unencrypted) = (key.hosts.clone(), Vec::new());
        for (base, url) in key.base_url.iter().filter_map(|base| Some((base, variable(base)?))) {
            let (host, is_secure) =
                host_of(&url).ok_or_else(|| way_out(&format!("{base} is not an http:// or https:// URL")))?;
            unencrypted.extend((!is_secure).then(|| host.clone()));
            hosts.push(host);
        }
        // A key for a provider of the user's choice has no host until its base URL is set, and the agent has no use for it.
        if hosts.is_empty() {
            continue;
        }
        let send: Result<Vec<Slot>, _> = key.send.iter().map(|slot| slot.parse()).collect();
        let mut send = send.map_err(|cause| Error::usage(format!("the agent's key {name}: {cause}")))?;
        send.push(Slot::authorization());
        let (binding, source) = (Binding { hosts, send, allow: None }, format!("env = \"{name}\""));
        let bound = Bound::new(name, Secret::new(value), binding, &source, &project.root).map_err(|it| way_out(&it))?;
        keys.push(Bound { unencrypted, ..bound });
    }
    Ok(keys)
}

fn variable(name: &str) -> Option<Vec<u8>> {
    Some(std::env::var_os(name)?.into_vec().trim_ascii().to_vec()).filter(|value| !value.is_empty())
}

/// Returns the host of a base URL, and whether it is reached with TLS.
fn host_of(url: &[u8]) -> Option<(Host, bool)> {
    let url = Uri::try_from(url).ok()?;
    let is_secure = url.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))? == "https";
    let port = url.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    Some((Target { machine: url.host()?.parse().ok()?, port }.to_string().parse().ok()?, is_secure))
}
