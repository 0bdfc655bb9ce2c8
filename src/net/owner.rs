//! Finds out from /proc which process holds a socket.
//!
//! On a shared network, any user can connect to the gateway's ports, and the sandbox can listen on a port of the loopback
//! that the user's server has left free. Neither may get anything from the broker.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// The state of a listening socket in /proc/net/tcp.
const LISTENING: &str = "0A";
/// The log reads no more of a command line than this.
const COMMAND_BYTES: usize = 16 << 10;

/// The first argument of the process that holds a sandbox, and of a task's runner.
const STAGE: &[u8] = b"sandbox-stage";
/// What /proc calls the descriptor through which a supervisor gets a sandbox's calls.
const SUPERVISING: &str = "anon_inode:seccomp notify";

/// The program that made a connection. It is looked up at once, since it may have ended by the time of an event.
#[derive(Clone, Default)]
pub(crate) struct Caller {
    pub pid: u32,
    pub command: Arc<[u8]>,
}

impl Caller {
    pub(super) fn of(pid: u32) -> Self {
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        Self { pid, command: command[..command.len().min(COMMAND_BYTES)].into() }
    }
}

struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    listens: bool,
    uid: u32,
    inode: u64,
}

/// Returns the TCP sockets in the network of the process `pid`.
fn sockets(pid: u32) -> Vec<Socket> {
    let address = |text: &str| {
        let (words, port) = text.split_once(':')?;
        let bytes = hex::decode(words).ok()?;
        // The kernel prints each four bytes as a number of this machine's byte order.
        let bytes: Vec<u8> = bytes.as_chunks().0.iter().flat_map(|&it| u32::from_be_bytes(it).to_ne_bytes()).collect();
        let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
        Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
    };
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, state, _, _, _, uid, _, inode, ..] => Some(Socket {
            local: address(local)?,
            remote: address(remote)?,
            listens: state == LISTENING,
            uid: uid.parse().ok()?,
            inode: inode.parse().ok()?,
        }),
        _ => None,
    };
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect()
}

/// Returns the ports on which something listens in the network of the process `pid`.
pub(crate) fn listening_ports(pid: u32) -> impl Iterator<Item = u16> {
    sockets(pid).into_iter().filter(|socket| socket.listens).map(|socket| socket.local.port())
}

fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Whether the process has a descriptor that /proc calls `name`.
fn has_open(pid: u32, name: &str) -> bool {
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target.as_os_str() == name))
}

fn holds(pid: u32, socket: &Socket) -> bool {
    has_open(pid, &format!("socket:[{}]", socket.inode))
}

fn parent(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok())
}

/// Returns the process below `sandbox` that has connected from `from` to `to`.
pub(super) fn of_connection(sandbox: u32, from: SocketAddr, to: SocketAddr) -> Option<Caller> {
    let socket = sockets(sandbox).into_iter().find(|socket| (socket.local, socket.remote) == (from, to))?;
    let is_inside = |&pid: &u32| std::iter::successors(parent(pid), |&pid| parent(pid)).any(|pid| pid == sandbox);
    processes().filter(is_inside).find(|&pid| holds(pid, &socket)).map(Caller::of)
}

/// Whether the sockets of the process `pid` are no sandbox's. A task's runner opens the task's ports, and a sandbox's
/// supervisor holds copies of the sandbox's sockets, so neither counts as outside.
fn is_outside(pid: u32) -> bool {
    let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    // From a process in a sandbox, the nearest ancestor in this PID namespace is one of veilfs's stages.
    let mut line = std::iter::successors(Some(pid), |&pid| parent(pid));
    let nearest = line.find(|&pid| namespace(pid) == namespace(std::process::id()));
    nearest.is_some_and(|pid| Caller::of(pid).command.split(|&byte| byte == 0).nth(1) != Some(STAGE))
        && !has_open(pid, SUPERVISING)
}

/// Whether the server that has taken the connection from `client` to `server`, on this machine, is known to be no
/// sandbox's.
///
/// A sandbox has only this user's id, so another user's server is none. One of this user's must be held by a process
/// outside.
pub(super) fn is_outside_server(client: SocketAddr, server: SocketAddr) -> bool {
    let mut last_holder = None;
    let mut is_safe = |socket: &Socket| {
        if socket.uid != rustix::process::geteuid().as_raw() {
            return true;
        }
        last_holder = last_holder.into_iter().chain(processes()).find(|&pid| holds(pid, socket) && is_outside(pid));
        last_holder.is_some()
    };
    let takes = |socket: &Socket| {
        let (ip, wanted) = (socket.local.ip(), server.ip());
        let is_wildcard = ip.is_unspecified() && (ip.is_ipv6() || wanted.is_ipv4());
        socket.listens && socket.local.port() == server.port() && (ip == wanted || is_wildcard)
    };
    // A connection that has no inode still waits to be accepted.
    let is_accepted = |socket: &Socket| (socket.local, socket.remote) == (server, client) && socket.inode != 0;
    let listeners: Vec<_> = sockets(std::process::id()).into_iter().filter(takes).collect();
    // A sandbox could have accepted the connection and then closed its listener. So the connection's own end is looked
    // at too, and only after the listeners.
    !listeners.is_empty()
        && listeners.iter().all(&mut is_safe)
        && sockets(std::process::id()).into_iter().filter(is_accepted).all(|socket| is_safe(&socket))
}
