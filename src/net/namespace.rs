//! Creates sockets in the host's network namespace or in a sandbox's.
//!
//! A socket always belongs to the network namespace in which it was created. The host has several threads, so it cannot
//! enter the sandbox's user namespace to create one there. It starts the *socket helper* (`veilfs guard-stage`)
//! instead, which enters the namespaces and sends back a new socket for each request. The helper is not in the
//! sandbox's PID namespace, so the sandbox cannot see it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::channel::Channel;

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How long an address is tried alone, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) enum Side {
    Host,
    Inside(Arc<Namespace>),
}

impl Side {
    fn new_socket(&self, kind: Kind) -> io::Result<OwnedFd> {
        match self {
            Self::Host => kind.socket(),
            Self::Inside(namespace) => namespace.socket(kind),
        }
    }

    pub fn datagram_socket(&self) -> io::Result<OwnedFd> {
        self.new_socket(Kind::Udp4)
    }

    pub fn socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket = self.new_socket(if address.is_ipv6() { Kind::Tcp6 } else { Kind::Tcp4 })?;
        // The programs at both ends have already chosen when to send, so no more delay is added. Accepted sockets
        // inherit this option.
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(TcpSocket::from_std_stream(socket.into()))
    }

    /// Connects to the first of `addresses` that answers. One that stays silent, as IPv6 does on many networks, does not
    /// hold up the others.
    pub async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let (mut untried, mut attempts, mut first_failure) = (addresses.iter(), JoinSet::new(), None);
        loop {
            if let Some(&address) = untried.next() {
                let socket = self.socket(address);
                attempts.spawn(async move { timeout(CONNECT_TIME, socket?.connect(address)).await? });
            }
            let Ok(ended) = timeout(HEAD_START, attempts.join_next()).await else { continue };
            match ended.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(cause)) => first_failure = first_failure.or(Some(cause)),
                None => return Err(first_failure.unwrap_or_else(|| io::Error::other("it has no address"))),
            }
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Kind {
    Tcp4,
    Tcp6,
    Udp4,
}

impl Kind {
    fn socket(self) -> io::Result<OwnedFd> {
        let (family, kind) = match self {
            Self::Tcp4 => (AddressFamily::INET, SocketType::STREAM),
            Self::Tcp6 => (AddressFamily::INET6, SocketType::STREAM),
            Self::Udp4 => (AddressFamily::INET, SocketType::DGRAM),
        };
        Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
    }
}

/// The host's handle on the socket helper. Dropping it ends the helper.
pub(super) struct Namespace {
    channel: Mutex<Channel>,
    helper: Child,
}

impl Namespace {
    /// Returns once the helper is in the namespaces of `pid` and loopback is up.
    pub fn of(pid: u32) -> io::Result<Self> {
        let (channel, mut command) = Channel::to_stage(&["guard-stage", &pid.to_string()])?;
        // A process group of its own keeps the terminal's Ctrl-C from reaching the helper.
        let helper = command.env_clear().current_dir("/").process_group(0).spawn()?;
        // The command still holds the helper's end of the channel, which would hide the helper's exit.
        drop(command);
        let namespace = Self { channel: Mutex::new(channel), helper };
        namespace.socket(Kind::Tcp4)?;
        Ok(namespace)
    }

    fn socket(&self, kind: Kind) -> io::Result<OwnedFd> {
        let channel = self.channel.lock();
        channel.send(&kind, &[])?;
        let socket = channel.receive::<()>().ok().and_then(|((), mut sockets)| sockets.pop());
        socket.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "no socket could be made in the sandbox"))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.helper.kill();
        let _ = self.helper.wait();
    }
}

/// Runs the socket helper. It enters the namespaces of `pid`, and answers each request with a new socket, or with none
/// if that kind cannot be created.
pub(crate) fn serve_sockets(pid: u32) -> io::Result<()> {
    let theirs = |kind| format!("/proc/{pid}/ns/{kind}");
    let shared = |kind| io::Result::Ok(fs::read_link(theirs(kind))? == fs::read_link(format!("/proc/self/ns/{kind}"))?);
    if shared("net")? {
        return Err(io::Error::other("it has no network namespace of its own"));
    }
    let network = File::open(theirs("net"))?;
    if !shared("user")? {
        rustix::thread::move_into_link_name_space(File::open(theirs("user"))?.as_fd(), None)?;
    }
    rustix::thread::move_into_link_name_space(network.as_fd(), None)?;
    raise_loopback()?;

    let host = Channel::of_stage()?;
    while let Ok((kind, _)) = host.receive::<Kind>() {
        host.send(&(), &Vec::from_iter(kind.socket().as_ref().map(AsFd::as_fd)))?;
    }
    Ok(())
}

/// Does what `ip link set lo up` does, with one rtnetlink(7) request.
fn raise_loopback() -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes();
    let header = [&32u32.to_ne_bytes()[..], &libc::RTM_NEWLINK.to_ne_bytes(), &flags, &[0; 8]].concat();
    let link = [[0; 4], LOOPBACK_INDEX.to_ne_bytes(), up, up].concat();
    let mut netlink = File::from(rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?);
    netlink.write_all(&[header, link].concat())?;
    // The answer is a header and a negated errno.
    let mut answer = [0; 20];
    netlink.read_exact(&mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_silent_address_does_not_hold_up_the_next() {
        let listen = |backlog| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            socket.listen(backlog).unwrap()
        };
        let listeners = [listen(0), listen(8)];
        let [silent, open] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        // The kernel ignores a new client while the queue is full.
        let _queued = TcpStream::connect(silent).await.unwrap();
        let addresses = [[silent; 7].as_slice(), &[open]].concat();
        let connected = timeout(6 * CONNECT_TIME, Side::Host.connect(&addresses)).await;
        assert_eq!(connected.unwrap().unwrap().peer_addr().unwrap(), open);
    }
}
