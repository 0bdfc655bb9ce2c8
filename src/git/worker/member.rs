//! One repository's part in a session: its steps, and what the user is told about them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::time::{Duration, Instant};

use super::watches::{Events, Watches};
use crate::audit::{Action, Event, Log};
use crate::error::Result;
use crate::git::exchange::Exchange;
use crate::git::export::OnLearnt;
use crate::git::format::Id;
use crate::git::masking::label;
use crate::git::pace::{Audience, Turn};
use crate::git::requests::Queue;
use crate::text::shown;

/// A new hold may come from a lock or a race, so it is tried again after this long before the user is told of it.
const SECOND_LOOK: Duration = Duration::from_millis(300);
/// How many steps the end of a session takes at most, while the user's index is locked or new holds appear.
const LAST_TRIES: usize = 8;
const BETWEEN_TRIES: Duration = Duration::from_millis(25);

pub struct Member {
    pub exchange: Exchange,
    queue: Queue,
    log: Log,
    watches: BTreeSet<i32>,
    /// The file whose shared lock shows other processes that this session is using the shadow.
    sessions: Option<File>,
    /// The ids of the holds that the last step found.
    noticed: BTreeSet<String>,
    /// The ids of the holds that the user has been told of.
    reported: BTreeSet<String>,
    last_error: Option<String>,
    /// The stashes and tags that had been copied to the real repository before this session.
    copied_before: BTreeMap<String, Id>,
    /// Identifies the shadow's index as it was when the session began.
    first_index: Option<u64>,
}

impl Member {
    /// Takes the first step, after which the shadow is fit to be served.
    pub fn start(
        mut exchange: Exchange,
        queue: Queue,
        log: Log,
        watches: BTreeSet<i32>,
        on_learnt: Option<OnLearnt>,
    ) -> Result<Self> {
        let (sessions, copied_before) = exchange.locked(|exchange| {
            let ((file, audience), copied) = (exchange.join_sessions()?, exchange.records().ledger.copied.clone());
            exchange.first_step(audience, on_learnt).map(|()| (Some(file), copied))
        })?;
        let ((noticed, reported, last_error), first_index) = (Default::default(), exchange.shadow().index_identity());
        let mut member =
            Self { exchange, queue, log, watches, sessions, noticed, reported, last_error, copied_before, first_index };
        member.report(Ok(()), Turn::First);
        Ok(member)
    }

    /// Takes the first step again, if what another repository has brought since makes this shadow stale.
    pub fn catch_up(&mut self) -> Result<bool> {
        let is_stale = self.exchange.is_stale();
        if is_stale {
            let audience = self.exchange.pace().audience;
            self.exchange.locked(|exchange| exchange.step(audience, Turn::First))?;
        }
        Ok(is_stale)
    }

    pub fn has_request(&self) -> bool {
        self.queue.has_new(self.exchange.shadow())
    }

    fn has_holds(&self) -> bool {
        !self.exchange.records().ledger.holds.is_empty()
    }

    /// Takes a step if anything calls for one, and returns whether it did. `is_prompted` says that something outside
    /// this repository does.
    pub fn step_if_needed(&mut self, events: &Events, is_prompted: bool, watches: &mut Watches) -> bool {
        let has_fetched = self.queue.notice_end();
        if has_fetched {
            self.exchange.expect_new_objects();
        }
        self.exchange.pace().audience = Audience::ThisSession;
        let is_due = self.exchange.pace().due.is_some_and(|due| due <= Instant::now());
        let is_called = is_prompted || has_fetched || is_due || events.concern(&self.watches, self.has_holds());
        let is_needed = is_called || self.has_request() || !self.exchange.is_up_to_date();
        if is_needed {
            self.watches = watches.add(&self.exchange);
            self.exchange.pace().due = None;
            let result = self.exchange.locked(|exchange| exchange.step_and_respond(&mut self.queue));
            self.report(result, Turn::Later);
        }
        is_needed
    }

    /// Lands what is left, and records what cannot land. Returns whether that took a step.
    pub fn finish(&mut self, events: &Events, is_prompted: bool) -> bool {
        let is_done = self.exchange.is_up_to_date() && self.exchange.pace().due.is_none() && !self.has_holds();
        let has_staged = self.exchange.shadow().index_identity() != self.first_index;
        let is_needed = !is_done || is_prompted || events.concern(&self.watches, false);
        for tries_left in (0..if is_needed { LAST_TRIES } else { 0 }).rev() {
            let result = self.exchange.locked(|exchange| {
                let audience = self.sessions.as_ref().map_or(Audience::OtherSessions, Audience::besides);
                let result = exchange.step(audience, Turn::Last).map(drop);
                // The session leaves now in any case, because even a failed `try_lock` has given up its shared lock.
                self.sessions.take().inspect(|file| drop(file.unlock()));
                result
            });
            let is_locked = self.exchange.real().index_file().with_extension("lock").exists();
            let holds = &self.exchange.records().ledger.holds;
            let is_new = holds.iter().any(|hold| !self.noticed.contains(&hold.held.id));
            let is_last = tries_left == 0 || holds.is_empty() || !is_locked && !is_new;
            self.report(result, if is_last { Turn::Last } else { Turn::Later });
            if is_last {
                break;
            }
            std::thread::sleep(if is_locked { SECOND_LOOK } else { BETWEEN_TRIES });
        }
        let label = label(&self.exchange.records().dir.place);
        let has_news = is_needed || has_staged || self.exchange.may_have_leftovers();
        if has_news && let Err(error) = self.exchange.locked(Exchange::record_leftovers) {
            tracing::warn!("{label}: cannot tell what the agent has staged: {error}");
        }
        let copied = self.exchange.records().ledger.copied.iter();
        for (name, _) in copied.filter(|(name, id)| self.copied_before.get(*name) != Some(id)).take(20) {
            let how = if name.starts_with("refs/veilfs/stash/") { "stash apply" } else { "show" };
            tracing::warn!("{label}: the agent left work that is on no branch; see `git {how} {}`", shown(name));
        }
        is_needed
    }

    /// Warns the user of a new error, and of each hold that has lasted for two steps or is left at the end.
    fn report(&mut self, result: Result<()>, turn: Turn) {
        let (error, place) = (result.err().map(|error| error.to_string()), self.exchange.records().dir.place.clone());
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error || turn == Turn::Last) {
            tracing::warn!("{}: the view's repository and the project's are out of step: {error}", label(&place));
            self.exchange.pace().wake_in(SECOND_LOOK);
        }
        self.last_error = error;
        let holds = self.exchange.records().ledger.holds.clone();
        for held in holds.iter().map(|hold| &hold.held) {
            if turn != Turn::Last && !self.noticed.contains(&held.id) {
                self.exchange.pace().wake_in(SECOND_LOOK);
            } else if self.reported.insert(held.id.clone()) {
                tracing::warn!("git: holding a change to {}: {}; see `veilfs review`", held.branch, held.reason);
                let (path, command) = (&place.join(".git"), format!("git: {}: {}", held.branch, held.reason));
                let (uid, command) = (rustix::process::getuid().as_raw(), Some(command.as_bytes()));
                self.log.record(Event { action: Action::Refused, op: "land", path, rule: "git", pid: 0, uid, command });
            }
        }
        self.noticed = holds.into_iter().map(|hold| hold.held.id).collect();
    }
}
