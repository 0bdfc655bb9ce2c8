//! Carries a sandbox's connections: it enforces the policy's list of hosts, and hands the broker those that are its own.
//!
//! A sandbox with a list gets a network namespace that has only a loopback interface, so it can reach nothing by itself.
//! The sandbox's host runs a [`Gateway`], which listens on that loopback with sockets from a helper process
//! ([`namespace`]). A connection reaches the gateway in one of three ways:
//!
//! - Every name resolves to a stand-in address ([`names`]), and the program's `connect` is redirected ([`capture`]).
//! - The program follows the proxy variables to an HTTP proxy ([`proxy`]).
//! - A listed port of this machine's own loopback is forwarded ([`bridge`]).
//!
//! The gateway then connects only to listed hosts ([`route`]), through the user's own proxy if there is one
//! ([`upstream`]). A sandbox with no list shares this machine's network. It has a gateway only if a secret is brokered,
//! and then only for the hosts that the secret is *bound* to.

mod address;
mod bridge;
mod capture;
mod entrance;
mod names;
mod namespace;
mod owner;
mod proxy;
mod route;
mod upstream;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::audit::Log;
use crate::error::{Context, Error, Result};
use crate::policy::network::{Host, Machine};
use crate::sys::connection::Hook;
use capture::Capture;
use namespace::{Namespace, Side};

pub(crate) use bridge::{Bridge, Stream, relay};
pub(crate) use entrance::Entrance;
pub(crate) use namespace::serve_sockets;
pub(crate) use owner::listening_ports;
pub(crate) use proxy::strip_hop_headers;
pub(crate) use route::{Body, Cause, Failure, Interceptor, Later, Router, Target, Visit};

const LOCAL: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// This port is below the range that the kernel hands out, and no well-known service uses it.
const PROXY_PORT: u16 = 13128;

/// Where the proxy listens in a sandbox that has a network of its own.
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

/// A sandbox's way out. Dropping it closes every connection.
pub(crate) struct Gateway {
    inside: Side,
    capture: Arc<Capture>,
    runtime: Handle,
    listeners: Vec<Bridge>,
    /// The listed ports of this machine's loopback.
    forwarded: Mutex<Vec<(Host, Bridge)>>,
    _stop: oneshot::Sender<()>,
}

impl Gateway {
    /// Serves the sandbox that the process `pid` holds, which must be open to this one's inspection. `broker` makes
    /// what serves the bound hosts.
    pub fn start(
        pid: u32,
        entrance: Entrance,
        log: Log,
        broker: impl FnOnce(Arc<Router>) -> Option<Arc<dyn Interceptor>>,
    ) -> Result<Self> {
        let failed = || "cannot set up the sandbox's network";
        let Entrance { hosts, bound, names, proxy, listener } = entrance;
        let inside = match hosts {
            Some(_) => Side::Inside(Arc::new(Namespace::of(pid).context(failed)?)),
            None => Side::Host,
        };
        let (runtime, _stop) = start_runtime().context(failed)?;
        let router = Arc::new(Router::new(hosts.clone(), bound.clone(), log));
        let door = Bridge::listen(&runtime, &inside, (Ipv4Addr::LOCALHOST, 0).into()).context(failed)?;
        let doors = capture::Doors { proxy, redirected: door.local_addr().context(failed)? };
        let capture = Arc::new(Capture::new(pid, router.clone(), broker(router), names.clone(), doors));
        let mut gateway = Self { inside, capture, runtime, listeners: Vec::new(), forwarded: Mutex::default(), _stop };

        let Self { inside, capture, runtime, listeners, .. } = &mut gateway;
        let proxy_door = match listener {
            Some(listener) => Bridge::adopt(runtime, listener),
            None => Bridge::listen(runtime, inside, proxy),
        };
        let (for_door, for_proxy) = (capture.clone(), capture.clone());
        listeners.push(Bridge::serve(runtime, vec![door], move |client| for_door.clone().serve_redirected(client)));
        listeners.push(Bridge::serve(runtime, vec![proxy_door.context(failed)?], move |client| {
            proxy::serve(client, for_proxy.clone())
        }));
        let Some(hosts) = hosts else { return Ok(gateway) };

        names::serve(runtime, inside, names).context(failed)?;
        for (index, host) in bound.iter().enumerate() {
            let Some((machine, port)) = host.loopback().filter(|_| !bound[..index].contains(host)) else { continue };
            let (capture, target) = (capture.clone(), Target { machine: machine.clone(), port });
            let serve = move |client| capture.clone().serve_forwarded(client, target.clone());
            let bridge = Bridge::open(runtime, inside, &addresses(machine, port), serve);
            listeners.push(bridge.context(|| format!("cannot forward {host} into the sandbox"))?);
        }
        gateway.set_hosts(hosts)?;
        Ok(gateway)
    }

    /// Returns what decides where each `connect` in the sandbox leads.
    pub fn hook(&self) -> Hook {
        let capture = self.capture.clone();
        Arc::new(move |attempt| capture.decide(attempt))
    }

    pub fn has_own_network(&self) -> bool {
        matches!(self.inside, Side::Inside(_))
    }

    /// Replaces the list of hosts, and closes the open connections to those that are no longer on it.
    pub fn set_hosts(&self, hosts: Vec<Host>) -> Result<()> {
        if !self.has_own_network() {
            return Err(Error::usage("this sandbox shares the machine's network; a list of hosts needs a new start"));
        }
        let (router, mut forwarded) = (&self.capture.router, self.forwarded.lock());
        router.set_hosts(hosts.clone());
        forwarded.retain(|(host, _)| hosts.contains(host));
        let mut result = Ok(());
        for host in &hosts {
            let is_open = forwarded.iter().any(|(open, _)| open == host) || router.bound.contains(host);
            let Some((machine, port)) = host.loopback().filter(|_| !is_open) else { continue };
            match Bridge::between(&self.runtime, &self.inside, Side::Host, addresses(machine, port)) {
                Ok(bridge) => forwarded.push((host.clone(), bridge)),
                Err(cause) => result = Err(cause).context(|| format!("cannot forward {host} into the sandbox")),
            }
        }
        result
    }

    /// Lets the sandbox reach a port of the host's loopback, as long as the bridge lasts.
    pub fn forward(&self, port: u16) -> Result<Bridge> {
        if self.capture.router.admits(&Target { machine: Machine::Local, port }) {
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

/// Starts the thread that serves all connections. It ends when the sender is dropped.
fn start_runtime() -> std::io::Result<(Handle, oneshot::Sender<()>)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
    std::thread::Builder::new().name("network".into()).spawn(move || {
        let _ = runtime.block_on(stopped);
        // A DNS look-up that is under way cannot be cancelled, so the runtime is not waited for.
        runtime.shutdown_background();
    })?;
    Ok((handle, stop))
}
