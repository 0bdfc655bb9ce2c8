//! Tells the parts of a step whether the agent's git may be at work, and lets them put work off until a later step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::format::{Id, Refs};
use super::repo::ShadowDir;

/// After this long with no write to the shadow, no git command of the agent's is likely to be under way.
pub const QUIET: Duration = Duration::from_millis(1300);

/// Whose agent may be using the shadow during a step.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// The only session is starting or ending, or the shadow has only just been made.
    Nobody,
    /// This session is starting or ending while another one runs.
    OtherSessions,
    /// This session is running.
    ThisSession,
}

impl Audience {
    /// Tells a session that is starting or ending whether any other holds the `sessions` lock.
    pub fn besides(sessions: &std::fs::File) -> Self {
        if sessions.try_lock().is_ok() { Self::Nobody } else { Self::OtherSessions }
    }
}

/// Where a step comes in its session.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// The view is not served until this step has ended, so the step cannot leave anything unmasked for later.
    First,
    Later,
    /// The session is ending, so whatever is still wrong must be reported now.
    Last,
}

/// The timing of the current step, and what it has put off.
pub struct Pace {
    pub audience: Audience,
    /// When the next step is due even if nothing changes.
    pub due: Option<Instant>,
    /// The shadow's refs as the last step found them, or `None` if that step left something undone.
    pub handled_refs: Option<Refs>,
    /// What `ShadowDir::other_refs` returned when they were last copied to the real repository.
    pub handled_others: Option<BTreeMap<String, Id>>,
    dir: Arc<ShadowDir>,
}

impl Pace {
    pub fn new(dir: Arc<ShadowDir>) -> Self {
        Self { audience: Audience::ThisSession, due: None, handled_refs: None, handled_others: None, dir }
    }

    /// Whether the agent's git has left the shadow alone for a while. If it has not, this asks for a step at the time
    /// when it may have.
    pub fn agent_is_quiet(&mut self) -> bool {
        let left = QUIET.saturating_sub(self.dir.idle_for());
        let is_quiet = self.audience == Audience::Nobody || left.is_zero();
        if !is_quiet {
            self.wake_in(left);
        }
        is_quiet
    }

    /// Asks for a step after `time` at the latest.
    pub fn wake_in(&mut self, time: Duration) {
        self.due = self.due.into_iter().chain([Instant::now() + time]).min();
    }

    /// Asks for a step after the agent's next write, even if that write moves no ref.
    pub fn come_back(&mut self) {
        self.handled_refs = None;
    }
}
