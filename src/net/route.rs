//! Checks the target of a proxy request against the list of hosts, and connects to it.
//!
//! If the user's environment names an upstream proxy, the connection goes through that.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::net::TcpStream;

use super::address;
use super::namespace::Side;
use crate::audit::{Action, Event, Log};
use crate::policy::network::{Host, Machine};

/// What a client asked for.
pub(super) struct Target {
    pub machine: Machine,
    pub port: u16,
    /// Whether the request is a CONNECT, and not plain HTTP.
    pub tunnel: bool,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.machine, self.port)
    }
}

/// An open connection towards a target.
pub(super) enum Route {
    Direct(TcpStream),
    /// A connection to the user's own proxy, with the credentials that it needs.
    Upstream(TcpStream, Option<HeaderValue>),
}

/// Why no connection was made, worded for the agent.
pub(super) enum Failure {
    Refused(String),
    Unreachable(String),
}

pub(super) struct Router {
    hosts: Vec<Host>,
    upstream: Matcher,
    log: Log,
}

impl Router {
    pub fn new(hosts: Vec<Host>, log: Log) -> Self {
        Self { hosts, upstream: Matcher::from_env(), log }
    }

    pub async fn open(&self, target: &Target) -> Result<Route, Failure> {
        // The list is checked before any DNS look-up, since the name in a look-up could itself carry data out.
        if !self.hosts.iter().any(|host| host.admits(&target.machine, target.port)) {
            return Err(self.refuse(&target.to_string(), "network.allow", "it is not on the policy's list of hosts"));
        }
        if let Some(proxy) = self.upstream_for(target) {
            let stream = connect_upstream(proxy.uri()).await;
            let failed = |cause| Failure::Unreachable(format!("cannot reach the upstream proxy: {cause}"));
            return Ok(Route::Upstream(stream.map_err(failed)?, proxy.basic_auth().cloned()));
        }
        let failed = |cause| Failure::Unreachable(format!("cannot reach {target}: {cause}"));
        let addresses = resolve(&target.machine, target.port).await.map_err(failed)?;
        if let Some(private) = address::forbidden(&addresses, &self.hosts) {
            let reason = format!("it leads to the private address {private}, which is not on the list itself");
            return Err(self.refuse(&target.to_string(), "private address", &reason));
        }
        // This connects to the very addresses that were checked, because a second look-up could give others.
        Ok(Route::Direct(Side::Host.connect(&addresses).await.map_err(failed)?))
    }

    /// Logs a refusal. `target` is the host and port alone: a path or a query may hold a secret.
    pub fn refuse(&self, target: &str, rule: &str, reason: &str) -> Failure {
        self.log.record(Event::own(Action::Refused, "connect", Path::new(target), rule, b""));
        Failure::Refused(format!("refused {target}: {reason}"))
    }

    fn upstream_for(&self, target: &Target) -> Option<Intercept> {
        if super::addresses(&target.machine, target.port).iter().any(|address| address.ip().is_loopback()) {
            return None;
        }
        let scheme = if target.tunnel { "https" } else { "http" };
        self.upstream.intercept(&format!("{scheme}://{target}").parse().ok()?)
    }
}

async fn resolve(machine: &Machine, port: u16) -> io::Result<Vec<SocketAddr>> {
    match machine {
        Machine::Name(name) => Ok(tokio::net::lookup_host((name.as_str(), port)).await?.collect()),
        known => Ok(super::addresses(known, port)),
    }
}

async fn connect_upstream(proxy: &Uri) -> io::Result<TcpStream> {
    if proxy.scheme_str() != Some("http") {
        return Err(io::Error::other("veilfs can only use one whose address starts with http://"));
    }
    let machine = proxy.host().unwrap_or_default().parse().map_err(io::Error::other)?;
    Side::Host.connect(&resolve(&machine, proxy.port_u16().unwrap_or(80)).await?).await
}
