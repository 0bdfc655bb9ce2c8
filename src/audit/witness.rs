//! Remembers what was attempted during one run, for its closing summary, and passes the events on as alerts.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::alerts::Alerts;
use super::{Action, Listener, Record};
use crate::policy::Policy;
use crate::project::Project;

/// This many different attempts are remembered for each action. The audit log has the rest.
const MAX_REMEMBERED: usize = 1000;

/// The first of the attempts with one action, operation, path and rule, and for a command also with one line of
/// arguments. Its `count` is that of them all.
pub(crate) type Attempt = Record<'static>;

type Attempts = BTreeMap<[String; 4], Attempt>;

pub(crate) struct Witness {
    attempts: Mutex<BTreeMap<Action, Attempts>>,
    alerts: Alerts,
}

impl Witness {
    pub fn new(project: &Project) -> Self {
        Self { attempts: Mutex::default(), alerts: Alerts::new(project) }
    }

    pub fn follow(&self, policy: &Policy) {
        self.alerts.set_commands(policy.alerts.commands.clone());
    }

    /// The attempts so far, in the order in which each was first made.
    pub fn attempts(&self) -> Vec<Attempt> {
        let mut all = Vec::from_iter(self.attempts.lock().values().flat_map(BTreeMap::values).cloned());
        all.sort_by_key(|attempt| attempt.time);
        all
    }
}

impl Listener for Witness {
    fn hear(&self, attempt: &Record) {
        self.alerts.offer(attempt);
        let mut all = self.attempts.lock();
        let line = if attempt.op == "exec" { &attempt.command } else { "" };
        let key = [&attempt.op, &attempt.path, &attempt.rule, line].map(String::from);
        let alike = all.entry(attempt.action).or_default();
        if let Some(first) = alike.get_mut(&key) {
            first.count += attempt.count;
        } else if alike.len() < MAX_REMEMBERED {
            alike.insert(key, attempt.to_static());
        }
    }

    fn flush(&self) {
        self.alerts.flush();
    }
}
