//! Forwards TCP connections into or out of a sandbox's network namespace.
//!
//! A bridge listens on one side, and copies the bytes of each connection to and from the other side.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};

use super::namespace::Side;

/// Any further clients of a listener have to wait, so that a sandbox cannot use up the host's descriptors.
const MAX_CLIENTS: usize = 1024;
const BACKLOG: u32 = 1024;
const BUFFER: usize = 64 << 10;

/// A connection of any kind.
pub(crate) type Stream = Box<dyn Duplex>;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// The listening sockets of one forwarded port. Dropping the bridge closes them.
#[derive(Default)]
pub(crate) struct Bridge {
    listeners: Vec<(Arc<TcpListener>, AbortHandle)>,
}

impl Bridge {
    /// Connects each client of `addresses` on the side `from` to the same addresses on the side `to`.
    pub(super) fn between(runtime: &Handle, from: &Side, to: Side, addresses: Vec<SocketAddr>) -> io::Result<Self> {
        Self::open(runtime, from, &addresses.clone(), move |client| {
            let (to, addresses) = (to.clone(), addresses.clone());
            async move {
                match to.connect(&addresses).await {
                    Ok(server) => relay(client, server).await,
                    Err(_) => reset(&client),
                }
            }
        })
    }

    /// Listens on `addresses`, and gives each client to `serve`. Only the first address is required, so that this works
    /// on a machine without IPv6.
    pub(super) fn open<F>(
        runtime: &Handle,
        side: &Side,
        addresses: &[SocketAddr],
        serve: impl Fn(TcpStream) -> F + Clone + Send + 'static,
    ) -> io::Result<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut listeners = Vec::new();
        for (index, &address) in addresses.iter().enumerate() {
            match Self::listen(runtime, side, address) {
                Err(cause) if index > 0 && cause.kind() != ErrorKind::AddrInUse => {}
                listener => listeners.push(listener?),
            }
        }
        Ok(Self::serve(runtime, listeners, serve))
    }

    pub(super) fn listen(runtime: &Handle, side: &Side, address: SocketAddr) -> io::Result<TcpListener> {
        let _context = runtime.enter();
        let socket = side.socket(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    }

    /// Takes over a socket that listens already.
    pub(super) fn adopt(runtime: &Handle, listener: std::net::TcpListener) -> io::Result<TcpListener> {
        let _context = runtime.enter();
        rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    }

    /// Gives each client of `listeners` to `serve`.
    pub(super) fn serve<F: Future<Output = ()> + Send + 'static>(
        runtime: &Handle,
        listeners: Vec<TcpListener>,
        serve: impl Fn(TcpStream) -> F + Clone + Send + 'static,
    ) -> Self {
        let start = |listener: Arc<TcpListener>| {
            (listener.clone(), runtime.spawn(accept(listener, serve.clone())).abort_handle())
        };
        Self { listeners: listeners.into_iter().map(Arc::new).map(start).collect() }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        for (listener, accepting) in &self.listeners {
            accepting.abort();
            // The aborted future closes the socket only a moment later, but the port must be free for the next bridge
            // now.
            let _ = rustix::net::shutdown(&**listener, rustix::net::Shutdown::Both);
        }
    }
}

async fn accept<F: Future<Output = ()> + Send + 'static>(listener: Arc<TcpListener>, serve: impl Fn(TcpStream) -> F) {
    let mut clients = JoinSet::new();
    loop {
        while clients.try_join_next().is_some() {}
        if clients.len() >= MAX_CLIENTS {
            clients.join_next().await;
        }
        match listener.accept().await {
            Ok((client, _)) => drop(clients.spawn(serve(client))),
            // The process is most likely out of descriptors, so it waits for some to be closed.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Copies both ways until both have ended or either fails.
pub(crate) async fn relay(mut a: impl AsyncRead + AsyncWrite + Unpin, mut b: impl AsyncRead + AsyncWrite + Unpin) {
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, BUFFER, BUFFER).await;
}

/// Makes dropping `client` reset its connection. It has been accepted already, so it is too late to refuse it, and this
/// comes closest.
pub(super) fn reset(client: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(client, Some(Duration::ZERO));
}
