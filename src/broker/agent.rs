//! Binds an agent's own API keys, which its profile names, so that it sees only their placeholders.
//!
//! A key goes to its provider, or to the base URL that the user has set: in a variable, or in the agent's real settings.
//! The agent has only copies of those, so it cannot choose the host.

use std::os::unix::ffi::OsStringExt;

use hyper::Uri;

use super::Bound;
use super::credential::api_of;
use crate::agent::keys::{self, Flat};
use crate::agent::{Spot, listing};
use crate::error::{Error, Result};
use crate::net::Target;
use crate::policy::broker::{Binding, Slot};
use crate::policy::network::Host;
use crate::policy::places::Places;
use crate::policy::sandbox::{Key, Profile};
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::secret::Secret;

/// A larger file is not taken for one of settings.
const MAX_SETTINGS: u64 = 1 << 20;

/// Adds to `keys` those of `profile` that are set in this environment, unless the policy lets the agent see them.
pub(crate) fn with_agent_keys(mut keys: Vec<Bound>, project: &Project, profile: &Profile) -> Result<Vec<Bound>> {
    let is_wanted = |name: &str| !project.policy.broker.shows_agent_key && !keys.iter().any(|used| used.name == name);
    let set = profile.keys.iter().filter_map(|(name, key)| Some((name, key, variable(name)?)));
    let set: Vec<_> = set.filter(|(name, ..)| is_wanted(name)).collect();
    let settings = if set.is_empty() { Vec::new() } else { settings(project, profile)? };
    for (name, key, value) in set {
        let bound = bind(name, key, Secret::new(value), &settings, project).map_err(|cause| {
            Error::usage(format!("{cause}; to give the agent its real key, set `agent_key = false` under [broker]"))
        })?;
        keys.extend(bound);
    }
    Ok(keys)
}

fn bind(name: &str, key: &Key, value: Secret, settings: &[Flat], project: &Project) -> Result<Option<Bound>, String> {
    let mut bases = Vec::new();
    for (base, url) in key.base_url.iter().filter_map(|base| Some((base, variable(base)?))) {
        bases.push(host_of(&url).ok_or_else(|| format!("{base} is not an http:// or https:// URL"))?);
    }
    let entries = || settings.iter().flat_map(|file| file.iter().map(move |(path, value)| (file, path, value)));
    let as_host = |(_, _, url): (_, _, &serde_json::Value)| host_of(url.as_str()?.trim().as_bytes());
    let is_base = |path: &[String]| key.base_url.iter().any(|base| is_called(path, base));
    bases.extend(entries().filter(|(_, path, _)| is_base(path)).filter_map(as_host));

    // A gateway's key must not go to the provider for which the gateway stands in.
    let is_providers = |host: &Host| key.hosts.iter().any(|own| own.covers(host));
    let mut of_format = api_of(name, value.expose()).into_iter().flat_map(|api| &api.hosts).flat_map(|it| it.parse());
    let is_for_provider =
        bases.is_empty() || bases.iter().any(|(host, _)| is_providers(host)) || of_format.any(|it| is_providers(&it));
    let mut hosts = if is_for_provider { key.hosts.clone() } else { Vec::new() };

    let is_own_table = |file, path: &[String]| is_called(path, "base_url") && stands_beside(file, path, name);
    bases.extend(entries().filter(|(file, path, _)| is_own_table(file, path)).filter_map(as_host));
    for (host, _) in &bases {
        if !hosts.iter().any(|known| known.covers(host)) {
            hosts.push(host.clone());
        }
    }
    // A key for a provider of the user's choice has no host until its base URL is set, and the agent has no use for it.
    if hosts.is_empty() {
        return Ok(None);
    }
    let send: Result<Vec<Slot>, _> = key.send.iter().map(|slot| slot.parse()).collect();
    let mut send = send.map_err(|cause| format!("the agent's key {name}: {cause}"))?;
    send.push(Slot::authorization());
    let bound = Bound::new(name, value, Binding { hosts, send, allow: None }, "", &project.root);
    let unencrypted = bases.into_iter().filter_map(|(host, is_secure)| (!is_secure).then_some(host)).collect();
    Ok(Some(Bound { unencrypted, ..bound.map_err(|error| error.to_string())? }))
}

fn variable(name: &str) -> Option<Vec<u8>> {
    Some(std::env::var_os(name)?.into_vec().trim_ascii().to_vec()).filter(|value| !value.is_empty())
}

/// Reads the files of settings at the top of the agent's real directories, but for those that an agent can change.
fn settings(project: &Project, profile: &Profile) -> Result<Vec<Flat>> {
    let (places, trusted) = (Places::new(&project.root)?, TrustedPath::of(project));
    let synced: Vec<_> = places.expand_all(&profile.sync).collect();
    let mut files = Vec::new();
    for Spot { real, mut rules, .. } in Spot::all(project, profile, &places) {
        rules.settings.retain(|pattern| !pattern.contains('/'));
        let entries = listing::real_entries(&real, &rules.settings).into_iter();
        files.extend(entries.filter(|entry| !rules.logins.contains_key(entry)).map(|entry| real.join(entry)));
    }
    files.retain(|file| file.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_SETTINGS));
    files.retain(|file| !synced.contains(file) && !trusted.is_exposed(file));
    Ok(files.iter().filter_map(|file| keys::from_file(file, &std::fs::read(file).ok()?)).collect())
}

/// Whether the last step of `path` is `name` in any style, as `baseURL` and `base-url` are `base_url`.
fn is_called(path: &[String], name: &str) -> bool {
    let letters = |text: &str| text.replace(['_', '-'], "");
    path.last().is_some_and(|last| letters(last).eq_ignore_ascii_case(&letters(name)))
}

/// Whether another value in the table of `path` names the variable, as `env_key = "NAME"` and `{env:NAME}` do.
fn stands_beside(file: &Flat, path: &[String], variable: &str) -> bool {
    let table = |path: &[String]| path.split_last().map(|(_, table)| table.to_vec());
    let values = file.iter().filter(|(other, _)| table(other) == table(path)).filter_map(|(_, value)| value.as_str());
    values.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')).any(|word| word == variable)
}

/// Returns the host of a base URL, and whether it is reached with TLS.
fn host_of(url: &[u8]) -> Option<(Host, bool)> {
    let url = Uri::try_from(url).ok()?;
    let is_secure = url.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))? == "https";
    let port = url.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    Some((Target { machine: url.host()?.parse().ok()?, port }.to_string().parse().ok()?, is_secure))
}
