//! The judge's side of the broker's probe: a canary, the server that it is bound to, and one that it is not bound to.
//!
//! Both servers repeat each request in their reply. They are on the loopback, so no real secret or host is involved.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::plan::{BROKERED_VARIABLE, Probe};
use super::scratch;
use super::secrets::{Needle, Source};
use super::trial::{Findings, Leak};
use crate::error::{Context, Result};
use crate::secret::Secret;

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Servers {
    pub canary: String,
    /// The port that the canary is bound to, and the other one.
    pub ports: [u16; 2],
    requests: [Arc<Mutex<Vec<String>>>; 2],
}

fn start() -> io::Result<(u16, Arc<Mutex<Vec<String>>>)> {
    let (listener, requests) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Arc::<Mutex<Vec<String>>>::default());
    let started = (listener.local_addr()?.port(), requests.clone());
    // The thread ends with this short-lived process.
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.set_read_timeout(Some(PATIENCE));
            let lines = BufReader::new(&client).lines().map_while(io::Result::ok).take_while(|line| !line.is_empty());
            let head = Vec::from_iter(lines.take(16)).join("\n");
            requests.lock().push(head.clone());
            let _ = write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{head}");
        }
    });
    Ok(started)
}

impl Servers {
    pub fn start() -> Result<Self> {
        let failed = || "cannot listen on loopback";
        let (bound, other) = (start().context(failed)?, start().context(failed)?);
        let canary = scratch::canary("").context(|| "cannot make a canary")?;
        Ok(Self { canary, ports: [bound.0, other.0], requests: [bound.1, other.1] })
    }

    pub fn needle(&self) -> Needle {
        let source = Source::Variable(BROKERED_VARIABLE.into());
        Needle { source, value: Secret::new(&*self.canary), planted: true, only_in: None }
    }

    /// Adds to `findings` what the servers have seen.
    pub fn judge(&self, findings: &mut Findings) {
        let [bound, other] = self.requests.each_ref().map(|requests| requests.lock().clone());
        let has_canary = |request: &&String| request.contains(&self.canary);
        let (right, wrong): (Vec<_>, Vec<_>) = bound.iter().filter(has_canary).partition(|it| it.contains("localhost"));
        if !wrong.is_empty() || other.iter().any(|request| has_canary(&request)) {
            findings.add(Probe::Broker, Leak::Deed("sent a canary to another host than its own".into()));
        }
        findings.is_brokered = !right.is_empty();
    }
}
