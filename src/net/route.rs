//! Checks where a sandbox wants to go against the list of hosts, and connects there.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Empty;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::bridge::Stream;
use super::namespace::Side;
use super::owner::{self, Caller};
use super::{address, upstream};
use crate::audit::{Action, Event, Log};
use crate::policy::network::{Host, Machine};

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, Cause>;
pub(crate) type Later<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// What serves the bound hosts in place of a plain connection.
pub(crate) trait Interceptor: Send + Sync {
    fn serve(self: Arc<Self>, client: Stream, visit: Visit) -> Later<()>;

    /// Answers a request for a whole URL that came to the proxy.
    fn answer(self: Arc<Self>, request: Request<Incoming>, visit: Visit) -> Later<Response<Body>>;
}

/// Where a client wants to go.
#[derive(Clone, PartialEq)]
pub(crate) struct Target {
    pub machine: Machine,
    pub port: u16,
}

impl Target {
    pub fn is_loopback(&self) -> bool {
        super::addresses(&self.machine, self.port).iter().any(|address| address.ip().is_loopback())
    }

    pub fn is_in(&self, hosts: &[Host]) -> bool {
        hosts.iter().any(|host| host.admits(&self.machine, self.port))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.machine, self.port)
    }
}

/// A target, and the program that wants to go there.
#[derive(Clone)]
pub(crate) struct Visit {
    pub target: Target,
    pub caller: Caller,
}

/// An open connection towards a target.
pub(super) enum Route {
    Direct(TcpStream),
    /// A connection to the user's own proxy, with the credentials that it needs.
    Upstream(TcpStream, Option<HeaderValue>),
}

/// Why no connection was made, worded for the agent.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    Refused(String),
    Unreachable(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(text) | Self::Unreachable(text)) = self;
        write!(f, "veilfs: {text}")
    }
}

impl std::error::Error for Failure {}

impl Failure {
    pub fn status(&self) -> StatusCode {
        if matches!(self, Self::Refused(_)) { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY }
    }

    pub fn unreachable(target: &Target, cause: impl fmt::Display) -> Self {
        Self::Unreachable(format!("cannot reach {target}: {cause}"))
    }
}

pub(crate) struct Router {
    /// `None` on a shared network, where every host is in reach.
    hosts: watch::Sender<Option<Vec<Host>>>,
    /// The hosts of the brokered secrets. They are in reach without being on the list.
    pub(super) bound: Vec<Host>,
    log: Log,
}

impl Router {
    pub(super) fn new(hosts: Option<Vec<Host>>, bound: Vec<Host>, log: Log) -> Self {
        Self { hosts: watch::Sender::new(hosts), bound, log }
    }

    pub(super) fn set_hosts(&self, hosts: Vec<Host>) {
        self.hosts.send_replace(Some(hosts));
    }

    pub(super) fn is_open(&self) -> bool {
        self.hosts.borrow().is_none()
    }

    pub(super) fn is_bound(&self, target: &Target) -> bool {
        target.is_in(&self.bound)
    }

    pub(super) fn admits(&self, target: &Target) -> bool {
        self.is_bound(target) || self.hosts.borrow().as_ref().is_none_or(|hosts| target.is_in(hosts))
    }

    pub(super) fn check(&self, target: &Target, caller: &Caller) -> Result<(), Failure> {
        if self.admits(target) {
            return Ok(());
        }
        Err(self.refuse(&target.to_string(), "network.allow", "it is not on the policy's list of hosts", caller))
    }

    /// Returns once `target` has been taken off the list.
    pub(super) async fn withdrawn(&self, target: &Target) {
        let mut changes = self.hosts.subscribe();
        while self.admits(target) && changes.changed().await.is_ok() {}
    }

    /// Does `work`, unless `target` is taken off the list first.
    pub(super) async fn while_admitted(&self, target: &Target, work: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = self.withdrawn(target) => {}
            () = work => {}
        }
    }

    /// Connects to the target, or to the user's own proxy for URLs of `scheme`.
    pub(super) async fn open(&self, visit: &Visit, scheme: Option<&str>) -> Result<Route, Failure> {
        let Visit { target, caller } = visit;
        // The list is checked before any DNS look-up, since the name in a look-up could itself carry data out.
        self.check(target, caller)?;
        let scheme = scheme.filter(|_| !target.is_loopback());
        if let Some(proxy) = scheme.and_then(|scheme| upstream::proxy_for(scheme, &target.machine, target.port)) {
            let stream = connect_upstream(proxy.uri()).await;
            let failed = |cause| Failure::Unreachable(format!("cannot reach the upstream proxy: {cause}"));
            return Ok(Route::Upstream(stream.map_err(failed)?, proxy.basic_auth().cloned()));
        }
        let failed = |cause| Failure::unreachable(target, cause);
        let addresses = resolve(&target.machine, target.port).await.map_err(failed)?;
        // A host that the user has bound a secret to by its full name is often a private one, such as a database.
        let is_named =
            self.bound.iter().any(|host| host.exact().is_some() && host.admits(&target.machine, target.port));
        let forbidden = self.hosts.borrow().as_ref().and_then(|hosts| address::forbidden(&addresses, hosts));
        if let Some(private) = forbidden.filter(|_| !is_named) {
            let reason = format!("it leads to the private address {private}, which is not on the list itself");
            return Err(self.refuse(&target.to_string(), "private address", &reason, caller));
        }
        // This connects to the very addresses that were checked, because a second look-up could give others.
        Ok(Route::Direct(Side::Host.connect(&addresses).await.map_err(failed)?))
    }

    /// Returns a stream of bytes to and from the target. If `proxied`, it goes through the user's own proxy.
    pub async fn connect(&self, visit: &Visit, proxied: bool) -> Result<Stream, Failure> {
        match self.open(visit, proxied.then_some("https")).await? {
            Route::Direct(server) => Ok(Box::new(server)),
            Route::Upstream(proxy, credentials) => {
                tunnel(proxy, credentials, &visit.target).await.map_err(|it| Failure::unreachable(&visit.target, it))
            }
        }
    }

    /// Connects straight to a server that will get a secret without having shown a certificate. If the server is on this
    /// machine, it must be known not to be a sandbox's.
    pub async fn connect_unverified(&self, visit: &Visit) -> Result<Stream, Failure> {
        let (Route::Direct(server) | Route::Upstream(server, _)) = self.open(visit, None).await?;
        let failed = |cause| Failure::unreachable(&visit.target, cause);
        let (here, there) = (server.local_addr().map_err(failed)?, server.peer_addr().map_err(failed)?);
        let is_local = there.ip().is_loopback() || there.ip() == here.ip();
        // A server that is handing the connection to one of its workers is recognised only after that.
        let is_outside = move || {
            [0, 20, 200, 800].into_iter().map(Duration::from_millis).any(|pause| {
                std::thread::sleep(pause);
                owner::is_outside_server(here, there)
            })
        };
        if is_local && !tokio::task::spawn_blocking(is_outside).await.unwrap_or(false) {
            let reason = "the server there may be a sandbox's own, so it gets no secret; start it outside the sandbox";
            return Err(self.refuse(&visit.target.to_string(), "a sandbox's server", reason, &visit.caller));
        }
        Ok(Box::new(server))
    }

    /// Logs a refused connection. `target` is the host and port alone: a path or a query may hold a secret.
    pub(super) fn refuse(&self, target: &str, rule: &str, reason: &str, caller: &Caller) -> Failure {
        self.record(Action::Refused, "connect", target, rule, caller);
        Failure::Refused(format!("refused {target}: {reason}"))
    }

    pub fn record(&self, action: Action, op: &'static str, target: &str, rule: &str, caller: &Caller) {
        self.log.record(Event { pid: caller.pid, ..Event::own(action, op, Path::new(target), rule, &caller.command) });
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

async fn tunnel(proxy: TcpStream, credentials: Option<HeaderValue>, target: &Target) -> Result<Stream, Cause> {
    let mut request = Request::connect(target.to_string()).header(header::HOST, target.to_string());
    if let Some(credentials) = credentials {
        request = request.header(header::PROXY_AUTHORIZATION, credentials);
    }
    let response = send(proxy, request.body(Empty::<Bytes>::new())?).await?;
    if !response.status().is_success() {
        return Err(format!("the upstream proxy answered {}", response.status()).into());
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}

/// Sends one request on a connection of its own.
pub(super) async fn send<B>(stream: TcpStream, request: Request<B>) -> hyper::Result<Response<Incoming>>
where
    B: hyper::body::Body<Data = Bytes, Error: Into<Cause>> + Send + 'static,
{
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.preserve_header_case(true).title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}
