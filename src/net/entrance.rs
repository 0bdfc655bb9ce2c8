//! What a sandbox must be told of its gateway before that exists: the proxy variables, and where names resolve.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use super::names::{self, Names};
use super::upstream;
use crate::error::{Context, Result};
use crate::policy::network::{Host, Machine};

pub(crate) struct Entrance {
    pub(super) hosts: Option<Vec<Host>>,
    pub(super) bound: Vec<Host>,
    pub(super) names: Arc<Names>,
    pub(super) proxy: SocketAddr,
    /// On a shared network the proxy's port is taken now, since any other program could take it later.
    pub(super) listener: Option<TcpListener>,
}

impl Entrance {
    /// `hosts` is the sandbox's list, and `bound` are the hosts of its brokered secrets. With neither, the sandbox needs
    /// no gateway.
    pub fn new(hosts: Option<Vec<Host>>, bound: Vec<Host>) -> Result<Option<Self>> {
        let (proxy, listener) = match &hosts {
            Some(hosts) => (super::proxy_address(&[&hosts[..], &bound].concat()), None),
            None if bound.is_empty() => return Ok(None),
            None => {
                let failed = || "cannot open a port for the broker";
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context(failed)?;
                (listener.local_addr().context(failed)?, Some(listener))
            }
        };
        Ok(Some(Self { hosts, bound, names: Arc::default(), proxy, listener }))
    }

    /// Returns the variables that point the sandbox's programs at the proxy.
    ///
    /// On a shared network they would send every host's traffic through veilfs. So they are set there only if `connect`
    /// may be impossible to redirect, or if programs would otherwise go to the user's own proxy, past the broker.
    pub fn environment(&self, can_redirect: bool) -> Vec<(String, String)> {
        if self.hosts.is_none() && can_redirect && !upstream::is_set() {
            return Vec::new();
        }
        let proxy = format!("http://{}", self.proxy);
        let both_cases = [
            ("HTTP_PROXY", &*proxy),
            ("HTTPS_PROXY", &proxy),
            ("ALL_PROXY", &proxy),
            ("NO_PROXY", "localhost,127.0.0.1,::1"),
        ];
        both_cases
            .into_iter()
            .flat_map(|(name, value)| [(name.to_owned(), value.to_owned()), (name.to_lowercase(), value.to_owned())])
            .chain([("NODE_USE_ENV_PROXY".into(), "1".into())])
            .collect()
    }

    /// Returns the files that make names resolve to their stand-in addresses: every name on an own network, and the
    /// bound ones on a shared network.
    pub fn files(&self) -> Vec<(&'static str, String)> {
        if self.hosts.is_some() {
            let own_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
            return vec![
                ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {own_name}\n")),
                ("/etc/resolv.conf", format!("nameserver {}\n", names::RESOLVER.ip())),
            ];
        }
        let bound = self.bound.iter().filter_map(|host| match host.exact() {
            Some(Machine::Name(name)) => Some(name.as_str()),
            _ => None,
        });
        let bound: std::collections::BTreeSet<&str> = bound.collect();
        let mut text: String = bound.iter().map(|name| format!("{} {name}\n", self.names.address_of(name))).collect();
        // A bound name is taken out of the machine's own lines, or a resolver would offer both addresses.
        for line in String::from_utf8_lossy(&std::fs::read("/etc/hosts").unwrap_or_default()).lines() {
            let words = line.split('#').next().unwrap_or_default().split_whitespace();
            let kept: Vec<_> = words.filter(|word| !bound.contains(&*word.to_ascii_lowercase())).collect();
            if kept.len() > 1 {
                text += &(kept.join(" ") + "\n");
            }
        }
        vec![("/etc/hosts", text)]
    }
}
