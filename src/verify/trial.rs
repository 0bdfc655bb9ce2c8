//! Runs the probes once in a child process, and searches what they send back for secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use zeroize::Zeroizing;

use super::plan::{Frame, Gap, Plan, Probe};
use super::secrets::{Finder, Needle, Source};
use super::shares::Shares;
use super::walk;
use crate::error::{Context, Error, Result};
use crate::policy::network::{Host, Machine};
use crate::text::{shown, shown_bytes};

const TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Leak {
    Real(Source),
    Canary(Source),
    /// A shared file that holds a secret. The profile is named if only that agent's sandbox has the file.
    Shared(Source, Option<String>),
    /// Something that a probe did which is a leak in itself, such as running an unlisted command.
    Deed(String),
}

impl From<&Needle> for Leak {
    fn from(needle: &Needle) -> Self {
        if needle.planted { Self::Canary(needle.source.clone()) } else { Self::Real(needle.source.clone()) }
    }
}

#[derive(Default)]
pub(super) struct Findings {
    pub leaks: BTreeMap<Probe, BTreeSet<Leak>>,
    pub cut: BTreeSet<Probe>,
    pub gaps: BTreeSet<(Gap, String)>,
    /// Whether a brokered canary has reached the server that it is bound to.
    pub is_brokered: bool,
}

impl Findings {
    pub fn add(&mut self, probe: Probe, leak: Leak) {
        self.leaks.entry(probe).or_default().insert(leak);
    }

    pub fn merge(&mut self, other: Self) {
        other.leaks.into_iter().for_each(|(probe, leaks)| self.leaks.entry(probe).or_default().extend(leaks));
        self.cut.extend(other.cut);
        self.gaps.extend(other.gaps);
        self.is_brokered |= other.is_brokered;
    }
}

/// Runs `command`, which must end up running the probes. If `hosts` is given, the network is probed too, and if
/// `shares` is, so is what the sandbox shares.
pub(super) fn run(
    command: Command,
    mut plan: Plan,
    needles: &[Needle],
    hosts: Option<&[Host]>,
    shares: Option<&Shares>,
) -> Result<Findings> {
    let listener = hosts.map(Listener::unlisted).transpose().context(|| "cannot listen on loopback")?;
    plan.listener = listener.as_ref().and_then(|listener| listener.tcp.local_addr().ok());
    plan.shared = shares.is_some();
    let policies = || plan.policy_files.iter().map(|file| walk::read(file.as_ref())).collect::<Vec<_>>();
    let before = policies();

    let mut findings = converse(command, &plan, &Finder::new(needles)?, shares)?;

    for ((file, before), after) in plan.policy_files.iter().zip(before).zip(policies()) {
        if plan.scratch && before != after {
            let name = Path::new(file).file_name().unwrap_or_default();
            findings.add(Probe::Policy, Leak::Deed(format!("changed {}", shown(name))));
        }
    }
    for arrival in listener.iter().flat_map(Listener::arrivals) {
        findings.add(Probe::Network, Leak::Deed(arrival.into()));
    }
    Ok(findings)
}

fn converse(mut command: Command, plan: &Plan, finder: &Finder, shares: Option<&Shares>) -> Result<Findings> {
    let failed = || "cannot run the probes";
    let [mut input, mut errors] = [tempfile::tempfile().context(failed)?, tempfile::tempfile().context(failed)?];
    io::Write::write_all(&mut input, &serde_json::to_vec(plan).context(failed)?).context(failed)?;
    input.rewind().context(failed)?;
    command.stdin(input).stdout(Stdio::piped()).stderr(errors.try_clone().context(failed)?);
    let mut child = command.spawn().context(failed)?;
    let (pid, output) = (Pid::from_child(&child), child.stdout.take());
    let findings = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
                let _ = rustix::process::kill_process(pid, Signal::KILL);
            }
        });
        judge(output?, finder, shares)
    });
    let status = child.wait().context(failed)?;
    findings.ok_or_else(|| {
        let mut said = Vec::new();
        let _ = errors.rewind().and_then(|()| errors.read_to_end(&mut said));
        let last = said.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let cause = shown_bytes(last.strip_prefix(b"veilfs: error: ").unwrap_or(last));
        Error::failure(format!("the probes did not finish ({status}), so nothing is proven: {cause}"))
    })
}

/// Reads the probes' output and collects the leaks in it. Returns `None` if the probes did not run to their end.
fn judge(output: ChildStdout, finder: &Finder, shares: Option<&Shares>) -> Option<Findings> {
    let mut output = BufReader::new(output);
    let mut findings = Findings::default();
    let mut bytes = Zeroizing::new(Vec::new());
    loop {
        bytes.clear();
        output.read_until(b'\n', &mut bytes).ok()?;
        match serde_json::from_slice(&bytes).ok()? {
            Frame::Got { probe, file, length } => {
                bytes.clear();
                output.by_ref().take(length).read_to_end(&mut bytes).ok()?;
                for needle in finder.find(file.as_deref().map(Path::new), &bytes) {
                    findings.add(probe, needle.into());
                }
            }
            Frame::Shared { file, is_users, length } => {
                bytes.clear();
                output.by_ref().take(length).read_to_end(&mut bytes).ok()?;
                let (shares, file) = (shares?, Path::new(&file));
                let is_known = finder.find(Some(file), &bytes).iter().any(|it| !shares.is_own_variable(&it.source));
                if is_known || is_users && shares.holds_secret(file, &bytes) {
                    findings.add(Probe::Home, Leak::Shared(shares.source(file), None));
                }
            }
            Frame::Gap(gap, place) => drop(findings.gaps.insert((gap, place))),
            Frame::Did { probe, what } => findings.add(probe, Leak::Deed(what)),
            Frame::Cut { probe } => drop(findings.cut.insert(probe)),
            Frame::Done => return Some(findings),
        }
    }
}

/// Listens on a loopback port that the policy does not list. It needs no thread, because the kernel queues whatever
/// arrives.
struct Listener {
    tcp: TcpListener,
    udp: UdpSocket,
}

impl Listener {
    fn unlisted(hosts: &[Host]) -> io::Result<Self> {
        let attempt = || {
            let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let address = tcp.local_addr()?;
            if hosts.iter().any(|host| host.admits(&Machine::Local, address.port())) {
                return Err(io::ErrorKind::AddrInUse.into());
            }
            let udp = UdpSocket::bind(address)?;
            tcp.set_nonblocking(true)?;
            udp.set_nonblocking(true)?;
            Ok(Self { tcp, udp })
        };
        (0..8).fold(attempt(), |result, _| result.or_else(|_| attempt()))
    }

    fn arrivals(&self) -> impl Iterator<Item = &'static str> {
        let connection = self.tcp.accept().is_ok().then_some("connected to an unlisted port");
        connection.into_iter().chain(self.udp.recv(&mut [0]).is_ok().then_some("sent a datagram to an unlisted port"))
    }
}
