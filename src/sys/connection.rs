//! What the supervisor of a sandbox says about a TCP connection that a program is making, and what it can be told to
//! do with it.
//!
//! The supervisor is in `sandbox/supervisor/`. These types are here so that the code which decides about connections need
//! not know of sandboxes.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

/// Decides about each connection. It must not block, because other programs in the sandbox wait meanwhile.
pub(crate) type Hook = Arc<dyn Fn(&Attempt) -> Answer + Send + Sync>;

/// A program's call of `connect` on a TCP socket.
pub(crate) struct Attempt {
    /// The process, as the host sees it.
    pub pid: u32,
    /// An IPv4 address is given as such, also if the socket is for IPv6.
    pub destination: SocketAddr,
}

pub(crate) enum Answer {
    /// The kernel goes on with the call. The program can still change the address, so a hook confines nothing: only a
    /// network namespace does.
    AsAsked,
    Refuse(Errno),
    /// The socket is connected to this address of the sandbox's network instead. The function is called before that.
    Redirect(SocketAddr, Box<dyn FnOnce(Source) + Send>),
}

/// Where a redirected connection comes from.
pub(crate) struct Source {
    /// The address that the server sees as its peer's.
    pub address: SocketAddr,
    /// The program's socket. While it is open, the address cannot pass to anybody else, and the server does not see
    /// the program close the connection.
    pub _socket: OwnedFd,
}
