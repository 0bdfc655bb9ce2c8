//! The exchange owns the two repositories and the records, and lends them to the exporter and the lander.
//!
//! All work on them happens inside [`Exchange::locked`], under a file lock that every process of the project shares.

mod step;

use std::fs::File;
use std::sync::Arc;

use super::export::{Exporter, Progress};
use super::import::Review;
use super::land::Lander;
use super::masking::Masking;
use super::pace::{Audience, Pace};
use super::repo::{Objects, OnChange, RealRepo, Repos, ShadowDir, ShadowRepo, Source};
use super::state::{self, Ledger, RecordDir, Records};
use crate::error::{Context, Error, Result};
use crate::mask::Masker;
use crate::project::Project;

/// Owns everything that one process needs to keep one repository and its shadow in step.
pub struct Exchange {
    repos: Repos,
    records: Records,
    /// The ledger as it is on disk, which tells whether it has to be written.
    saved_ledger: Ledger,
    masking: Masking,
    pace: Pace,
    progress: Progress,
}

impl Exchange {
    pub fn open(project: &Project, masker: Arc<Masker>, real: RealRepo, changed: OnChange) -> Result<Self> {
        let (records, overlay) = (RecordDir::of(project).open()?, project.state.overlay()?);
        let dir = Arc::new(ShadowDir::open(&overlay, records.dir.scratch.clone(), real.git.program.clone(), changed)?);
        let (masking, pace) = (Masking::new(project, masker, real.format, &records.dir), Pace::new(dir.clone()));
        let objects = Objects::new(Source::Shadow(dir.clone()), real.format);
        let repos = Repos { shadow: ShadowRepo { objects, dir }, real };
        Ok(Self { repos, records, saved_ledger: Ledger::default(), masking, pace, progress: Progress::default() })
    }

    pub fn real(&self) -> &RealRepo {
        &self.repos.real
    }

    /// Returns the records as they were when the lock was last released.
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn pace(&mut self) -> &mut Pace {
        &mut self.pace
    }

    fn exporter(&mut self) -> Exporter<'_> {
        Exporter::new(&mut self.repos, &mut self.records, &self.masking, &mut self.pace, &mut self.progress)
    }

    /// Takes the lock, loads what other processes have recorded, runs `work`, and saves the records.
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let lock = self.records.dir.lock_file("lock")?;
        lock.lock().context(|| "cannot lock the shadow")?;
        self.repos.shadow.dir.clean_up()?;
        self.records.ledger = state::load(&self.records.dir.ledger)?;
        self.saved_ledger = self.records.ledger.clone();
        let result = self.exporter().catch_up().and_then(|()| work(self));
        let result = result.and_then(|done| self.records.id_map.flush().map(|()| done));
        if result.is_err() {
            self.records.id_map.unload();
        }
        self.repos.real.objects.release();
        self.repos.shadow.objects.release();
        let saved = self.save_ledger().and(self.repos.shadow.dir.clean_up());
        // Closing the file is not enough: a child that another thread is starting may hold a copy of the descriptor.
        let _ = lock.unlock();
        result.and_then(|done| saved.map(|()| done))
    }

    fn save_ledger(&mut self) -> Result<()> {
        if self.records.ledger != self.saved_ledger {
            state::save(&self.records.dir.ledger, &self.records.ledger)?;
            self.saved_ledger = self.records.ledger.clone();
        }
        Ok(())
    }

    /// Joins the sessions that use the shadow, for as long as the returned file is open. The caller holds the lock.
    pub fn join_sessions(&mut self) -> Result<(File, Audience)> {
        let file = self.records.dir.lock_file("sessions")?;
        let audience = Audience::besides(&file);
        if audience == Audience::Nobody {
            // No agent is running, so this lock can only have been left by a git command that was killed.
            self.repos.shadow.dir.remove("index.lock").ok();
        } else if self.records.ledger.policy != self.masking.masker.policy_fingerprint() {
            return Err(Error::failure("another session of this project is running with a different policy"));
        }
        file.lock_shared().context(|| "cannot lock the shadow")?;
        Ok((file, audience))
    }

    /// Lands the held change `id` or sets it aside, and returns what to tell the user. The caller holds the lock.
    pub fn decide(&mut self, id: &str, review: Review) -> Result<String> {
        let config = self.repos.real.config()?;
        self.exporter().learn_credentials(&config);
        Lander::new(&mut self.repos, &mut self.records, &self.masking).decide(id, review)
    }
}
