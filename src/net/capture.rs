//! Redirects a sandbox's connections to the gateway, so that a program needs no support for proxies.
//!
//! The sandbox's supervisor asks [`Capture::decide`] about each `connect`. For one that is redirected, a note says where
//! it was meant to go and which program made it. The note is found again by the address that the connection comes from.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::bridge::{Stream, relay, reset};
use super::names::Names;
use super::owner::{self, Caller};
use super::route::{Interceptor, Router, Target, Visit};
use crate::policy::network::Machine;
use crate::sys::connection::{Answer, Attempt, Source};

/// A note whose connection has not arrived after this long is dropped.
const NOTE_LIFE: Duration = Duration::from_secs(60);
const MAX_NOTES: usize = 2048;
/// How long a client has to name its host, when only that tells whether the host is bound.
const HELLO_TIME: Duration = Duration::from_secs(2);

/// Where the gateway listens.
pub(super) struct Doors {
    pub proxy: SocketAddr,
    pub redirected: SocketAddr,
}

struct Note {
    visit: Visit,
    made: Instant,
    /// This keeps the program's socket open, so that nobody else can connect from its address.
    _source: Source,
}

pub(super) struct Capture {
    /// The process from which all of the sandbox's descend.
    sandbox: u32,
    pub router: Arc<Router>,
    pub broker: Option<Arc<dyn Interceptor>>,
    names: Arc<Names>,
    doors: Doors,
    notes: Mutex<HashMap<(SocketAddr, SocketAddr), Note>>,
}

impl Capture {
    pub fn new(
        sandbox: u32,
        router: Arc<Router>,
        broker: Option<Arc<dyn Interceptor>>,
        names: Arc<Names>,
        doors: Doors,
    ) -> Self {
        Self { sandbox, router, broker, names, doors, notes: Mutex::default() }
    }

    pub fn decide(self: &Arc<Self>, attempt: &Attempt) -> Answer {
        let Attempt { pid, destination } = *attempt;
        let target = Target { machine: self.names.machine_at(destination.ip()), port: destination.port() };
        let is_named = matches!(target.machine, Machine::Name(_));
        let door = if destination == self.doors.proxy {
            self.doors.proxy
        } else if self.router.is_bound(&target) || self.may_be_bound(&target) {
            self.doors.redirected
        } else if target.is_loopback() || destination.ip().is_unspecified() || !is_named && self.router.is_open() {
            return Answer::AsAsked;
        } else if self.router.check(&target, &Caller::of(pid)).is_ok() {
            self.doors.redirected
        } else {
            return Answer::Refuse(Errno::ACCESS);
        };
        if self.notes.lock().len() >= MAX_NOTES {
            self.notes.lock().retain(|_, note| note.made.elapsed() < NOTE_LIFE);
            return Answer::Refuse(Errno::NOBUFS);
        }
        let (capture, visit) = (self.clone(), Visit { target, caller: Caller::of(pid) });
        let note = move |source: Source| {
            let mut notes = capture.notes.lock();
            notes.retain(|_, note| note.made.elapsed() < NOTE_LIFE);
            notes.insert((source.address, door), Note { visit, made: Instant::now(), _source: source });
        };
        Answer::Redirect(door, Box::new(note))
    }

    /// Whether an address may belong to a name below a bound `*.` entry. On a shared network such names have no
    /// stand-ins, because no list of them can be written.
    fn may_be_bound(&self, target: &Target) -> bool {
        let is_address = matches!(target.machine, Machine::Address(_)) && !target.is_loopback();
        let wildcards = || self.router.bound.iter().filter(|host| host.exact().is_none());
        is_address && self.router.is_open() && wildcards().any(|host| host.admits_port(target.port))
    }

    fn take_note(&self, client: &TcpStream) -> Option<Visit> {
        let ends = (client.peer_addr().ok()?, client.local_addr().ok()?);
        self.notes.lock().remove(&ends).map(|note| note.visit)
    }

    /// Returns the program at the other end of `client`. On a shared network anyone can connect, and there is none
    /// unless the connection is the sandbox's own.
    pub async fn caller_of(&self, client: &TcpStream) -> Option<Caller> {
        if let Some(visit) = self.take_note(client) {
            return Some(visit.caller);
        }
        let (sandbox, from, to) = (self.sandbox, client.peer_addr().ok()?, client.local_addr().ok()?);
        let found = tokio::task::spawn_blocking(move || owner::of_connection(sandbox, from, to)).await.ok().flatten();
        if found.is_none() && self.router.is_open() {
            self.router.refuse(&to.to_string(), "another's connection", "", &Caller::default());
            return None;
        }
        Some(found.unwrap_or_default())
    }

    /// Gives the broker a client of a bound host.
    pub async fn intercept(&self, client: Stream, visit: Visit) {
        if let Some(broker) = self.broker.clone() {
            broker.serve(client, visit).await;
        }
    }

    pub async fn serve_redirected(self: Arc<Self>, mut client: TcpStream) {
        let Some(mut visit) = self.take_note(&client) else { return reset(&client) };
        if self.router.is_bound(&visit.target) {
            return self.intercept(Box::new(client), visit).await;
        }
        let mut hello = Vec::new();
        let mut named = None;
        if self.may_be_bound(&visit.target) {
            let name = tokio::time::timeout(HELLO_TIME, server_name(&mut client, &mut hello)).await.ok().flatten();
            named = name.map(|machine| Target { machine, port: visit.target.port });
        }
        if let Some(target) = named.take_if(|target| self.router.is_bound(target)) {
            visit.target = target;
            return self.intercept(replayed(hello, client), visit).await;
        }
        // Only web traffic would have gone to the user's own proxy without veilfs.
        let mut server = self.router.connect(&visit, matches!(visit.target.port, 80 | 443)).await;
        if let Some(target) = named.filter(|_| server.is_err()) {
            // The client takes this address for one that works, and so will not try the name's others.
            server = self.router.connect(&Visit { target, ..visit.clone() }, true).await;
        }
        match server {
            Ok(server) => self.router.while_admitted(&visit.target, relay(replayed(hello, client), server)).await,
            Err(_) => reset(&client),
        }
    }

    /// Serves a client of a bound port of the loopback, in a sandbox's own network.
    pub async fn serve_forwarded(self: Arc<Self>, client: TcpStream, target: Target) {
        if let Some(caller) = self.caller_of(&client).await {
            self.intercept(Box::new(client), Visit { target, caller }).await;
        }
    }
}

/// Reads the start of a TLS handshake into `hello`, and returns the host that it names.
async fn server_name(client: &mut TcpStream, hello: &mut Vec<u8>) -> Option<Machine> {
    let mut acceptor = rustls::server::Acceptor::default();
    loop {
        let before = hello.len();
        client.read_buf(hello).await.ok().filter(|&length| length > 0)?;
        let mut fresh = &hello[before..];
        while !fresh.is_empty() {
            acceptor.read_tls(&mut fresh).ok()?;
        }
        if let Some(accepted) = acceptor.accept().ok()? {
            return accepted.client_hello().server_name()?.parse().ok();
        }
    }
}

/// Returns `client` with the bytes that have been read from it put back.
fn replayed(read: Vec<u8>, client: TcpStream) -> Stream {
    let (input, output) = client.into_split();
    Box::new(tokio::io::join(std::io::Cursor::new(read).chain(input), output))
}
