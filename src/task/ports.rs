//! Lets a task's caller reach the ports on which the task listens, such as that of a development server.
//!
//! This is needed only when the task has a network namespace of its own. The runner then polls /proc for the task's
//! listening ports, and opens each one on this machine's loopback.

use std::collections::{BTreeMap, BTreeSet};

use super::protocol::Notice;
use crate::channel::Channel;
use crate::net::{Bridge, Gateway, listening_ports};

const MAX_PORTS: usize = 64;

pub(super) struct Ports<'a> {
    gateway: &'a Gateway,
    /// A process in the task's network namespace.
    pid: u32,
    allowed: Option<&'a [u16]>,
    /// The ports on which the gateway itself listens, which are not the task's.
    ignored: BTreeSet<u16>,
    /// The task's ports, each with its bridge. There is no bridge if another program has that port on this machine.
    open: BTreeMap<u16, Option<Bridge>>,
}

impl<'a> Ports<'a> {
    /// Must be called before the task starts, since every port that is open by then is taken for the gateway's.
    pub fn new(gateway: &'a Gateway, pid: u32, allowed: Option<&'a [u16]>) -> Self {
        Self { gateway, pid, allowed, ignored: listening_ports(pid).collect(), open: BTreeMap::new() }
    }

    /// Opens and closes ports on this machine's loopback to match the task's, and tells `dispatcher` of each change.
    /// Returns a message for each port that could not be opened.
    pub fn update(&mut self, dispatcher: &Channel) -> Vec<String> {
        let mut now: BTreeSet<u16> = listening_ports(self.pid).collect();
        now.retain(|port| !self.ignored.contains(port) && self.allowed.is_none_or(|allowed| allowed.contains(port)));
        let tell = |number, open| drop(dispatcher.send(&Notice::Port { number, open }, &[]));
        for &number in self.open.keys().filter(|port| !now.contains(port)) {
            tell(number, false);
        }
        self.open.retain(|port, _| now.contains(port));
        let mut problems = Vec::new();
        for number in now {
            if self.open.len() < MAX_PORTS && !self.open.contains_key(&number) {
                // The dispatcher forwards a port only if it could be opened here. Otherwise the agent would reach the
                // other program that has it.
                let bridge = self.gateway.publish(number).map_err(|error| problems.push(error.to_string())).ok();
                tell(number, bridge.is_some());
                self.open.insert(number, bridge);
            }
        }
        problems
    }
}
