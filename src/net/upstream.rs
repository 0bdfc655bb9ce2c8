//! The user's own proxy, which the environment names. The gateway's connections go through it.

use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::policy::network::Machine;

/// Returns the variable `name` in upper or else in lower case.
fn variable(name: &str) -> String {
    let set = |name: String| std::env::var(name).ok().filter(|value| !value.is_empty());
    set(name.into()).or_else(|| set(name.to_lowercase())).unwrap_or_default()
}

pub(super) fn is_set() -> bool {
    ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].into_iter().any(|name| !variable(name).is_empty())
}

/// Returns the proxy for URLs of `scheme` at this machine and port, if there is one.
pub(super) fn proxy_for(scheme: &str, machine: &Machine, port: u16) -> Option<Intercept> {
    let exempt = exemptions(&variable("NO_PROXY"), port);
    if exempt.iter().any(|entry| entry == "*") {
        return None;
    }
    let proxies = Matcher::builder().http(variable("HTTP_PROXY")).https(variable("HTTPS_PROXY"));
    let matcher = proxies.all(variable("ALL_PROXY")).no(exempt.join(",")).build();
    matcher.intercept(&format!("{scheme}://{machine}:{port}").parse().ok()?)
}

/// Returns the entries of `NO_PROXY` that apply to `port`, in the form that the matcher knows: with no port, no brackets
/// and no `*` before a dot.
fn exemptions(list: &str, port: u16) -> Vec<String> {
    let entry = |entry: &str| {
        let host = match entry.rsplit_once(':') {
            Some((host, its)) if host.ends_with(']') || !host.contains(':') => {
                (its.parse() == Ok(port)).then_some(host)?
            }
            _ => entry,
        };
        let host = host.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(host);
        Some(host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()).filter(|host| !host.is_empty())
    };
    list.split([',', ';', ' ', '\t']).filter_map(entry).collect()
}
