//! One step of the exchange, in the order that the overview of the `git` module describes.

use std::path::PathBuf;
use std::time::Duration;

use super::Exchange;
use crate::error::Result;
use crate::git::land::Lander;
use crate::git::pace::{Audience, Pace, QUIET, Turn};
use crate::git::state::Ledger;

/// After this long with no progress, a rebase or merge of the user's is taken to be waiting for the user.
const PAUSED: Duration = Duration::from_millis(700);

impl Exchange {
    /// Whether a step can be skipped although the agent has written to the shadow, as each `git status` does.
    pub fn is_up_to_date(&mut self) -> bool {
        self.pace.handled_refs.is_some()
            && self.exporter().masker_is_unchanged()
            && self.repos.shadow.dir.branches().ok() == self.pace.handled_refs
    }

    /// Lands the agent's changes and exports the user's. The caller holds the lock.
    pub fn step(&mut self, audience: Audience, turn: Turn) -> Result<()> {
        let (is_first, real) = (turn == Turn::First, &mut self.repos.real);
        (self.pace.audience, self.pace.due, self.pace.handled_refs) = (audience, None, None);
        let paused = real.paused_for();
        real.read_refs()?;
        // A running rebase of the user's detaches `HEAD` for a moment. The shadow must not follow it there, or the
        // agent might commit on the detached `HEAD`.
        if audience == Audience::ThisSession && paused.or(real.paused_for()).is_some_and(|paused| paused < PAUSED) {
            self.pace.wake_in(PAUSED);
            return Ok(());
        }
        let config = real.config()?;
        self.exporter().learn_credentials(&config);
        if is_first {
            self.repos.real.check_supported(&config)?;
        }
        if !self.exporter().shadow_is_sound() {
            if !is_first && !self.pace.agent_is_quiet() {
                return Ok(());
            }
            self.start_over()?;
        }
        // Exporting can find new known values, so the first step repeats until the shadow is masked with all of them.
        loop {
            let may_rebuild = |pace: &mut Pace| is_first || audience == Audience::ThisSession && pace.agent_is_quiet();
            let is_due = self.exporter().is_stale() && may_rebuild(&mut self.pace);
            let old_objects = is_due.then(|| self.rebuild(audience)).transpose()?;
            let exchanged = self.exporter().export_settings(&config).and_then(|()| self.land_and_export());
            old_objects.map_or(Ok(()), |files| self.exporter().retire(&files))?;
            exchanged?;
            if !is_first || !self.exporter().is_stale() {
                break;
            }
        }
        let may_deepen = is_first && self.records.id_map.boundary().next().is_some();
        if may_deepen || self.exporter().is_stale() || audience == Audience::ThisSession && self.exporter().deepen()? {
            let wait = if self.exporter().is_stale() { QUIET } else { Duration::ZERO };
            self.pace.wake_in(wait);
        }
        Ok(())
    }

    /// Starts over with an empty shadow. The ledger is emptied first, so that after a crash the branches that the new
    /// shadow lacks are not taken for branches that the agent has deleted.
    fn start_over(&mut self) -> Result<()> {
        self.records.ledger = Ledger { created: std::mem::take(&mut self.records.ledger.created), ..Ledger::default() };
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

    fn land_and_export(&mut self) -> Result<()> {
        let dir = self.repos.shadow.dir.clone();
        let mut lander = Lander::new(&mut self.repos, &mut self.records, &self.masking);
        lander.notice_undone_landings();
        lander.rescue_detached()?;
        let current = dir.snapshot_refs()?;
        self.pace.handled_refs = Some(current.refs.clone());
        lander.land(&current, &mut self.pace);
        self.save_ledger()?;
        self.exporter().export_refs(&current).inspect_err(|_| self.pace.come_back())
    }
}
