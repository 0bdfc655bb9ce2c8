//! Listens on one side of a sandbox's wall, and copies bytes to the other.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinSet};

use super::namespace::Side;

/// Further clients of a listener wait, so that a sandbox cannot use up the daemon's descriptors.
const MAX_CLIENTS: usize = 256;
const BACKLOG: u32 = 1024;
const BUFFER: usize = 64 << 10;

/// Open ports. Dropping it closes them.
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
                    // A reset is the nearest thing to the refusal that the client would have met.
                    Err(_) => drop(rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO))),
                }
            }
        })
    }

    /// Gives each client to `serve`. The addresses after the first are skipped on a machine without IPv6.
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
            let task = runtime.spawn(accept(listener.clone(), serve.clone()));
            bridge.listeners.push((listener, task.abort_handle()));
        }
        Ok(bridge)
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        for (listener, task) in &self.listeners {
            task.abort();
            // The task ends a moment later, but the port must be free for the next bridge now.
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
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Copies both ways until both have ended or either fails.
pub(super) async fn relay(mut a: impl AsyncRead + AsyncWrite + Unpin, mut b: impl AsyncRead + AsyncWrite + Unpin) {
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, BUFFER, BUFFER).await;
}
