//! One operation by one caller: what it may change, and what the audit log hears of it.

use std::path::Path;

use super::nodes::Layer;
use super::{Git, View};
use crate::audit::{Action, Event};
use crate::backing::Errno;
use crate::fault::{Answer, Fault, Wait};
use crate::mask::Writable;
use crate::policy::paths::Verdict;

/// The rule in the log when a file with several names would get or hold stored values.
pub(super) const LINKED: &str = "stored values and a hard link";

/// The process that makes a request.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub wait: Wait,
}

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub view: &'a View,
    pub caller: &'a Caller,
    op: &'static str,
}

impl View {
    /// The caller of work that no process has asked for.
    pub(super) fn own_caller(&self) -> Caller {
        Caller { pid: 0, uid: self.owner.0, gid: self.owner.1, wait: Wait::AsNeeded }
    }

    /// `op` is the operation's name in the audit log.
    pub(super) fn request<'a>(&'a self, caller: &'a Caller, op: &'static str) -> Request<'a> {
        Request { view: self, caller, op }
    }
}

impl Request<'_> {
    pub fn record(&self, action: Action, path: &Path, rule: &str) {
        let Caller { pid, uid, .. } = *self.caller;
        self.view.log.record(Event { action, op: self.op, path, rule, pid, uid, command: None });
    }

    /// Puts a refusal in the audit log, and returns its fault.
    pub fn refuse(&self, path: &Path, rule: &str, errno: Errno) -> Fault {
        self.record(Action::Refused, path, rule);
        Fault::new(errno, format!("refused by the rule `{rule}`"))
    }

    /// Puts an attempt on a hidden path in the audit log, and returns the fault of a path that is not there.
    pub fn hide(&self, path: &Path, rule: &str) -> Fault {
        self.record(Action::Hidden, path, rule);
        Fault::new(Errno::NOENT, format!("hidden by the rule `{rule}`"))
    }

    /// Refuses a change in a read-only view with `EROFS`, and one to a read-only path with `errno`.
    pub fn may_change(&self, path: &Path, layer: Layer, verdict: &Verdict, errno: Errno) -> Answer<Writable> {
        let options = &self.view.options;
        let closed_git = (layer == Layer::Git && options.git == Git::ReadOnly).then_some(".git");
        let closed_by = options.read_only.then_some("read-only view").or(closed_git);
        let errno = if closed_by.is_some() { Errno::ROFS } else { errno };
        let is_copy = verdict.read_only.is_some() && self.view.is_copy_in_work_tree(path);
        let verdict = if is_copy { &Verdict { read_only: None, ..verdict.clone() } } else { verdict };
        Writable::check(path, verdict, closed_by).map_err(|rule| self.refuse(path, rule, errno))
    }
}

impl View {
    /// Gives the real cause of a request that has found no directory because the overlay has been removed.
    pub fn explain_removed_overlay(&self, op: &str, fault: &Fault) -> Option<Fault> {
        let is_removed = || self.overlay.stat(Path::new("")).is_ok_and(|overlay| overlay.nlink == 0);
        let advice = "the agent's own copies and repositories were removed from the state directory, and are lost; \
                      the project is intact, so start the view again";
        (fault.errno() == Errno::NOENT && op != "lookup" && is_removed())
            .then(|| Fault::Broken(Errno::IO, advice.into()))
    }
}
