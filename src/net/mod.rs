//! Enforces the policy's list of hosts.
//!
//! A sandbox with such a list gets a network namespace that has only a loopback interface, so it can reach nothing by
//! itself. The sandbox's host runs a [`Gateway`], which listens on that loopback with sockets from a helper process
//! ([`namespace`]). It offers an HTTP proxy there ([`proxy`]), which connects only to listed hosts ([`route`]). Listed
//! ports of this machine's own loopback are forwarded directly ([`bridge`]).

mod address;
mod bridge;
mod namespace;
mod proxy;
mod route;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::audit::Log;
use crate::error::{Context, Result};
use crate::policy::network::{Host, Machine};
use namespace::{Namespace, Side};

pub(crate) use bridge::Bridge;
pub(crate) use namespace::serve_sockets;

/// This port is below the range that the kernel hands out, and no well-known service uses it.
const PROXY_PORT: u16 = 13128;
const LOCAL: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Returns the environment variables that point a sandbox's programs at the proxy.
pub(crate) fn environment(hosts: &[Host]) -> Vec<(String, String)> {
    let proxy = format!("http://{}", proxy_address(hosts));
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

/// Where the proxy listens, inside the sandbox.
pub(crate) fn proxy_address(hosts: &[Host]) -> SocketAddr {
    let free = (PROXY_PORT..u16::MAX).find(|&port| !hosts.iter().any(|host| host.admits(&Machine::Local, port)));
    (Ipv4Addr::LOCALHOST, free.unwrap_or(PROXY_PORT)).into()
}

/// Returns the addresses of a machine that is known without DNS. For a name there are none.
fn addresses(machine: &Machine, port: u16) -> Vec<SocketAddr> {
    match machine {
        Machine::Local => LOCAL.map(|address| (address, port).into()).into(),
        Machine::Address(address) => vec![(*address, port).into()],
        Machine::Name(_) => Vec::new(),
    }
}

/// A sandbox's only way out. Dropping it closes every connection.
pub(crate) struct Gateway {
    inside: Side,
    hosts: Vec<Host>,
    runtime: Handle,
    listeners: Vec<Bridge>,
    _stop: oneshot::Sender<()>,
}

impl Gateway {
    /// Serves the network namespace of the process `pid`, which must be open to this one's inspection.
    pub fn start(pid: u32, hosts: Vec<Host>, log: Log) -> Result<Self> {
        let failed = || "cannot set up the sandbox's network";
        let inside = Side::Inside(Arc::new(Namespace::of(pid).context(failed)?));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context(failed)?;
        let (stop, stopped) = oneshot::channel();
        let mut gateway = Self { inside, hosts, runtime: runtime.handle().clone(), listeners: Vec::new(), _stop: stop };
        let serve = move || {
            let _ = runtime.block_on(stopped);
            // A DNS look-up that is under way cannot be cancelled, so the runtime is not waited for.
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name("network".into()).spawn(serve).context(failed)?;

        let router = Arc::new(route::Router::new(gateway.hosts.clone(), log));
        let proxy = Bridge::open(&gateway.runtime, &gateway.inside, &[proxy_address(&gateway.hosts)], move |client| {
            proxy::serve(client, router.clone())
        });
        gateway.listeners.push(proxy.context(failed)?);
        for (index, host) in gateway.hosts.iter().enumerate() {
            let Some((machine, port)) = host.loopback().filter(|_| !gateway.hosts[..index].contains(host)) else {
                continue;
            };
            let bridge = Bridge::between(&gateway.runtime, &gateway.inside, Side::Host, addresses(machine, port));
            gateway.listeners.push(bridge.context(|| format!("cannot forward {host} into the sandbox"))?);
        }
        Ok(gateway)
    }

    /// Lets the sandbox reach a port of the host's loopback, as long as the bridge lasts.
    pub fn forward(&self, port: u16) -> Result<Bridge> {
        if self.hosts.iter().any(|host| host.admits(&Machine::Local, port)) {
            return Ok(Bridge::default());
        }
        Bridge::between(&self.runtime, &self.inside, Side::Host, addresses(&Machine::Local, port))
            .context(|| format!("cannot open port {port} in the sandbox"))
    }

    /// Lets the host reach a port of the sandbox's loopback, as long as the bridge lasts.
    pub fn publish(&self, port: u16) -> Result<Bridge> {
        Bridge::between(&self.runtime, &Side::Host, self.inside.clone(), addresses(&Machine::Local, port))
            .context(|| format!("cannot open port {port} on this machine"))
    }
}
