//! One step of the exchange, in the order that the overview of the `git` module describes.

use std::path::PathBuf;
use std::time::Duration;

use super::Exchange;
use crate::error::{Error, Result};
use crate::git::export::{LAYOUT, OnLearnt};
use crate::git::land::Lander;
use crate::git::pace::{Audience, Pace, QUIET, Turn};
use crate::git::state::Ledger;

/// After this long with no progress, a rebase or merge of the user's is taken to be waiting for the user.
const PAUSED: Duration = Duration::from_millis(700);

/// After this long, a shadow is rebuilt for a new policy although the agent's git is at work.
const OVERDUE: Duration = Duration::from_secs(5);

impl Exchange {
    /// Whether a step can be skipped although the agent has written to the shadow, as each `git status` does.
    pub fn is_up_to_date(&mut self) -> bool {
        self.pace.handled_refs.is_some()
            && self.exporter().masker_is_unchanged()
            && self.repos.shadow.dir.branches().ok() == self.pace.handled_refs
            && self.repos.shadow.dir.has_all_parts()
            && !self.exporter().has_lost_objects(1)
            && self.exporter().open_for_work().is_ok()
            && (self.repos.shadow.dir.other_refs().ok() == self.pace.handled_others || !self.pace.agent_is_quiet())
    }

    /// Whether the shadow must be rebuilt, as when another repository's history has given a new known value.
    pub fn is_stale(&mut self) -> bool {
        self.exporter().is_stale()
    }

    /// Takes a session's first step. If that makes a new shadow, it calls `on_learnt` as soon as the project's other files
    /// are safe to serve.
    pub fn first_step(&mut self, audience: Audience, on_learnt: Option<OnLearnt>) -> Result<()> {
        self.progress.on_learnt = on_learnt.filter(|_| self.records.id_map.commits.is_empty());
        let result = self.step(audience, Turn::First);
        self.progress.on_learnt = None;
        result.map(drop)
    }

    /// Lands the agent's changes and exports the user's. Returns false if that has been put off. The caller holds the
    /// lock.
    pub fn step(&mut self, audience: Audience, turn: Turn) -> Result<bool> {
        // Git finds the repository by its path, where another one may be by now.
        self.masking.masker.project.state.check_project_is_in_place()?;
        let (is_first, real) = (turn == Turn::First, &mut self.repos.real);
        (self.pace.audience, self.pace.due, self.pace.handled_refs) = (audience, None, None);
        let paused = real.paused_for();
        real.read_refs()?;
        // A running rebase of the user's detaches `HEAD` for a moment. The shadow must not follow it there, or the
        // agent might commit on the detached `HEAD`.
        if audience == Audience::ThisSession && paused.or(real.paused_for()).is_some_and(|paused| paused < PAUSED) {
            self.pace.wake_in(PAUSED);
            return Ok(false);
        }
        real.read_config()?;
        self.exporter().learn_credentials();
        if is_first && self.progress.is_unchecked() {
            self.exporter().check_supported()?;
        }
        if !self.exporter().shadow_is_sound() {
            if !is_first && !self.pace.agent_is_quiet() {
                return Ok(false);
            }
            self.start_over()?;
        } else if self.records.ledger.layout != LAYOUT {
            self.repos.shadow.dir.add_missing_parts()?;
        }
        let (masker, ledger) = (self.masking.masker.clone(), &self.records.ledger);
        let has_other_policy = ledger.policy != masker.policy_fingerprint();
        if has_other_policy && !is_first && !self.is_stale() {
            return Err(Error::failure("another session of this project has changed to a different policy"));
        }
        let is_overdue = has_other_policy && masker.policy_age().is_some_and(|age| age > OVERDUE);
        // Exporting can find new known values, so the first step repeats until the shadow is masked with all of them.
        loop {
            let may_rebuild = |pace: &mut Pace| {
                is_first || audience == Audience::ThisSession && (is_overdue || pace.agent_is_quiet())
            };
            let is_due = self.is_stale() && may_rebuild(&mut self.pace);
            let old_objects = is_due.then(|| self.rebuild(audience)).transpose()?;
            let obstacles = self.obstacles.clone();
            let exchanged = self.exporter().export_settings(&obstacles).and_then(|()| self.land_and_export(turn));
            old_objects.map_or(Ok(()), |files| self.exporter().retire(&files))?;
            exchanged?;
            if !is_first || !self.is_stale() {
                break;
            }
        }
        self.exporter().open_for_work()?;
        if self.is_stale() {
            self.pace.wake_in(QUIET);
        } else if is_first && self.records.id_map.boundary().next().is_some() {
            self.pace.wake_in(Duration::ZERO);
        }
        Ok(true)
    }

    /// Exports some more of the older history, and asks for another step if there may be more.
    pub(super) fn deepen(&mut self) -> Result<()> {
        if !self.is_stale() && self.exporter().deepen()? {
            let wait = if self.is_stale() { QUIET } else { Duration::ZERO };
            self.pace.wake_in(wait);
        }
        Ok(())
    }

    /// Starts over with an empty shadow. The ledger is emptied first, so that after a crash the branches that the new
    /// shadow lacks are not taken for branches that the agent has deleted.
    fn start_over(&mut self) -> Result<()> {
        let Ledger { created, has_twins, push, .. } = std::mem::take(&mut self.records.ledger);
        self.records.ledger = Ledger { created, has_twins, push, ..Ledger::default() };
        self.save_ledger()?;
        self.exporter().create_shadow().map(|()| self.pace.audience = Audience::Nobody)
    }

    /// Rebuilds the shadow and returns its old object files. An agent that is at work keeps as much history as it had.
    fn rebuild(&mut self, audience: Audience) -> Result<Vec<PathBuf>> {
        let depth = if audience == Audience::Nobody { 0 } else { self.records.id_map.commits.len() };
        (self.records.ledger.fingerprint, self.records.ledger.horizon) = (None, None);
        self.save_ledger()?;
        self.exporter().rebuild(depth)
    }

    fn land_and_export(&mut self, turn: Turn) -> Result<()> {
        let dir = self.repos.shadow.dir.clone();
        self.lander().notice_undone_landings();
        self.exporter().end_overtaken_operation()?;
        self.lander().rescue_detached()?;
        let current = dir.snapshot_refs()?;
        self.pace.handled_refs = Some(current.refs.clone());
        // This comes before the changes below, which would make the agent's git look busy.
        let others = Some(dir.other_refs()?).filter(|others| Some(others) != self.pace.handled_others.as_ref());
        let copies = turn == Turn::Last || others.is_some() && self.pace.agent_is_quiet();
        Lander::new(&mut self.repos, &mut self.records, &self.masking).land(&current, &mut self.pace);
        self.save_ledger()?;
        self.exporter().export_refs(&current).inspect_err(|_| self.pace.come_back())?;
        if copies {
            let others = dir.other_refs()?;
            self.not_copied = self.lander().copy_aside(&others)?;
            self.pace.handled_others = Some(others);
        }
        Ok(())
    }
}
