//! Opens a task's ports to its caller, when the task has a network namespace of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::protocol::Notice;
use crate::net::{Bridge, Gateway};
use crate::sandbox::Channel;

const LISTENING: &str = "0A";
const MAX_PORTS: usize = 64;

pub(super) struct Ports<'a> {
    gateway: &'a Gateway,
    /// A process in the task's network namespace.
    pid: u32,
    allowed: Option<&'a [u16]>,
    /// The gateway's own.
    ignored: BTreeSet<u16>,
    /// `None` where the host's port is taken.
    open: BTreeMap<u16, Option<Bridge>>,
}

impl<'a> Ports<'a> {
    /// Call it before the task starts.
    pub fn new(gateway: &'a Gateway, pid: u32, allowed: Option<&'a [u16]>) -> Self {
        Self { gateway, pid, allowed, ignored: listening(pid), open: BTreeMap::new() }
    }

    /// Mirrors the task's listening ports on the host's loopback, and tells `dispatcher`. Returns what went wrong.
    pub fn update(&mut self, dispatcher: &Channel) -> Vec<String> {
        let mut now = listening(self.pid);
        now.retain(|port| !self.ignored.contains(port) && self.allowed.is_none_or(|allowed| allowed.contains(port)));
        let tell = |number, open| drop(dispatcher.send(&Notice::Port { number, open }, &[]));
        for &number in self.open.keys().filter(|port| !now.contains(port)) {
            tell(number, false);
        }
        self.open.retain(|port, _| now.contains(port));
        let mut problems = Vec::new();
        for number in now {
            if self.open.len() < MAX_PORTS && !self.open.contains_key(&number) {
                // Only a port that is the task's may be forwarded: else the agent would reach whoever has it.
                let bridge = self.gateway.publish(number).map_err(|error| problems.push(error.to_string())).ok();
                tell(number, bridge.is_some());
                self.open.insert(number, bridge);
            }
        }
        problems
    }
}

fn listening(pid: u32) -> BTreeSet<u16> {
    let tables =
        ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    let port = |line: &str| {
        let mut fields = line.split_whitespace();
        let (local, state) = (fields.nth(1)?, fields.nth(1)?);
        u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok().filter(|_| state == LISTENING)
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(port).collect()
}
