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
const MAX_CLIENTS: usize = 256;
const BACKLOG: u32 = 1024;
const BUFFER: usize = 64 << 10;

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
                    // The client has been accepted already, so it is too late to refuse it. Resetting the connection
                    // comes closest.
                    Err(_) => drop(rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO))),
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
        let _context = runtime.enter();
        let mut bridge = Self::default();
        for (index, &address) in addresses.iter().enumerate() {
            let listener = side.socket(address).and_then(|socket| {
                socket.set_reuseaddr(true)?;
                socket.bind(address)?;
                socket.listen(BACKLOG)
            });
            let listener = match listener {
                Err(cause) if index > 0 && cause.kind() != ErrorKind::AddrInUse => continue,
                listener => Arc::new(listener?),
            };
            let accepting = runtime.spawn(accept(listener.clone(), serve.clone()));
            bridge.listeners.push((listener, accepting.abort_handle()));
        }
        Ok(bridge)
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
pub(super) async fn relay(mut a: impl AsyncRead + AsyncWrite + Unpin, mut b: impl AsyncRead + AsyncWrite + Unpin) {
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, BUFFER, BUFFER).await;
}
