//! Binds a secret to its hosts, and gives it its placeholders.
//!
//! The hosts come from the policy, from the rule of the token's provider, or from a database's URL. None of those can be
//! changed by the agent.

use std::path::Path;
use std::str::FromStr;

use bstr::ByteSlice;
use hyper::header::HeaderValue;

use super::database_url::{DatabaseUrl, Login};
use crate::detect::{Api, Engine, weak_placeholder};
use crate::error::{Error, Result};
use crate::policy::broker::{Binding, Call, Slot};
use crate::policy::network::Host;
use crate::secret::Secret;

/// A secret, and where it may go.
pub(crate) struct Bound {
    pub name: String,
    /// What the broker sends. Of a database's URL that is the password.
    pub value: Secret,
    pub hosts: Vec<Host>,
    /// Whether the format says that the key acts on real data, or on test data.
    pub is_live: Option<bool>,
    pub(super) send: Vec<Slot>,
    pub(super) allow: Option<Vec<Call>>,
    /// The provider's calls that make new keys.
    pub(super) deny: Vec<Call>,
    /// The hosts that the user has named with `http://`.
    pub(super) unencrypted: Vec<Host>,
    pub(super) login: Login,
    pub(super) url: Option<DatabaseUrl>,
}

/// Parses a list from the built-in rules, which a test has checked.
fn built_in<T: FromStr>(list: &[String]) -> Vec<T> {
    list.iter().filter_map(|entry| entry.parse().ok()).collect()
}

/// Returns the API that the format of `value` belongs to, unless `name` says that it is another provider's.
pub(super) fn api_of(name: &str, value: &[u8]) -> Option<&'static Api> {
    let name = name.to_ascii_uppercase();
    Api::of(value).filter(|api| !api.not_named.iter().any(|word| name.split('_').any(|part| part == word)))
}

impl Bound {
    /// Binds the secret `name`. `source` is how `[secrets]` would say where it comes from, for the message that asks for
    /// its hosts. `root` is the project.
    pub fn new(name: &str, value: Secret, binding: Binding, source: &str, root: &Path) -> Result<Self> {
        let fail = |cause: &str| Error::usage(format!("cannot broker {name}: {cause}"));
        if value.expose().is_empty() {
            return Err(fail("it is empty"));
        }
        let Binding { mut hosts, mut send, allow } = binding;
        let (api, mut login) = (api_of(name, value.expose()), Login::default());
        let url = DatabaseUrl::parse(&value).transpose().map_err(fail)?;
        if let Some(url) = &url {
            let (host, target) = url.host().map_err(fail)?;
            if !hosts.is_empty() && !target.is_in(&hosts) {
                return Err(fail("the host in its URL is not among its `hosts`"));
            }
            (hosts, send, login) = (vec![host], vec![Slot::Postgres], url.login(root).map_err(|cause| fail(&cause))?);
        } else if value.expose().contains_str("://") {
            return Err(fail("it is a URL, and only PostgreSQL's can be brokered; give it to a task in `secrets`"));
        } else if !send.contains(&Slot::Postgres) && HeaderValue::from_bytes(value.expose()).is_err() {
            return Err(fail("it holds a line break or a control character, so no request can carry it"));
        }
        if hosts.is_empty() {
            hosts = built_in(&api.ok_or_else(|| fail(&unknown_format(name, source)))?.hosts);
        }
        if send.is_empty() {
            send = built_in(api.map_or(&[], |api| &api.send));
            send.push(Slot::authorization());
        }
        if send.contains(&Slot::Postgres) && (send.len() > 1 || allow.is_some()) {
            return Err(fail("a login to PostgreSQL takes no `allow`, and no other entry in `send`"));
        }
        Ok(Self {
            name: name.into(),
            is_live: api.and_then(|api| api.is_live(value.expose())),
            value: url.as_ref().map_or(value, DatabaseUrl::password),
            deny: built_in(api.map_or(&[], |api| &api.deny)),
            unencrypted: Vec::new(),
            hosts,
            send,
            allow,
            login,
            url,
        })
    }
}

/// Prints the name and the hosts, like "STRIPE_KEY (live) to api.stripe.com".
impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mode = self.is_live.map_or("", |is_live| if is_live { " (live)" } else { " (test)" });
        write!(f, "{}{mode} to {}", self.name, Vec::from_iter(self.hosts.iter().map(Host::to_string)).join(", "))
    }
}

fn unknown_format(name: &str, source: &str) -> String {
    let place = match name.starts_with("PG") || name.contains("POSTGRES") {
        true => r#"hosts = ["localhost:5432"], send = ["postgres"]"#,
        false => r#"hosts = ["api.example.com"]"#,
    };
    format!(
        "its format does not tell which hosts it is for. Name them under [secrets] in veilfs.toml, then run \
         `veilfs trust`:\n{name} = {{ {source}, {place} }}"
    )
}

/// A bound secret with its placeholders.
pub(super) struct Credential {
    pub bound: Bound,
    /// What the secret's variable holds in the sandbox.
    pub variable: Vec<u8>,
    /// The placeholder as an env file shows it, and then as other files do. Either stands for the value.
    pub placeholders: [Vec<u8>; 2],
}

impl Credential {
    pub fn new(bound: Bound, engine: &Engine) -> Self {
        let (name, value) = (&bound.name, bound.value.expose());
        let shown = match &bound.url {
            Some(url) => url.password_in(&engine.env_placeholder(name, url.text())),
            None => engine.env_placeholder(name, value),
        };
        // The view leaves a value that looks harmless as it is, but the user has called this one a secret.
        let shown = match shown {
            shown if shown != value && !shown.is_empty() => shown,
            _ => weak_placeholder(value.len(), xxhash_rust::xxh3::xxh3_64(name.as_bytes())).into(),
        };
        let elsewhere = Some(engine.mask(value)).filter(|masked| masked != value).unwrap_or_else(|| shown.clone());
        let variable = bound.url.as_ref().map_or_else(|| shown.clone(), |url| url.inside(&shown));
        Self { bound, variable, placeholders: [shown, elsewhere] }
    }

    /// Returns `text` with the value in place of the placeholder, if it holds that as a whole word.
    pub fn swapped(&self, text: &[u8]) -> Option<Secret> {
        let is_word = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_alphanumeric);
        self.placeholders.iter().find_map(|placeholder| {
            let mut splits = text.find_iter(placeholder).map(|at| (&text[..at], &text[at + placeholder.len()..]));
            let (before, after) = splits.find(|(before, after)| !is_word(before.last()) && !is_word(after.first()))?;
            Some(Secret::new([before, self.bound.value.expose(), after].concat()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_providers_data_is_valid_and_names_only_hosts_of_its_own() {
        let mut providers = std::collections::BTreeSet::new();
        for api in Api::all() {
            let hosts: Vec<Host> = built_in(&api.hosts);
            assert!(!hosts.is_empty() && hosts.len() == api.hosts.len(), "{:?}", api.hosts);
            // Below a wildcard, anyone may be able to rent a name.
            assert!(hosts.iter().all(|host| host.exact().is_some()), "{:?}", api.hosts);
            assert_eq!(built_in::<Slot>(&api.send).len(), api.send.len(), "{:?}", api.send);
            assert_eq!(built_in::<Call>(&api.deny).len(), api.deny.len(), "{:?}", api.deny);
            providers.insert(&api.hosts[0]);
        }
        assert!(providers.len() >= 25, "{providers:?}");
    }
}
