//! The exchange owns the two repositories and the records, and lends them to the exporter and the lander.
//!
//! All work on them happens inside [`Exchange::locked`], under a file lock that every process of the project shares.

mod leftovers;
mod step;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use super::export::{Exporter, Progress};
use super::format::TreePath;
use super::land::Lander;
use super::masking::Masking;
use super::pace::{Audience, Pace, Turn};
use super::repo::{Objects, REQUESTS, RealRepo, Repos, ShadowDir, ShadowRepo, Source};
use super::requests::{Queue, Responder};
use super::state::{self, Ledger, RecordDir, Records, Submodules};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::mask::Masker;
use crate::project::Project;

pub use leftovers::work_trees;

/// Owns everything that one process needs to keep one repository and its shadow in step.
pub struct Exchange {
    repos: Repos,
    records: Records,
    /// The ledger as it is on disk, which tells whether it has to be written.
    saved_ledger: Ledger,
    masking: Masking,
    pace: Pace,
    progress: Progress,
    /// The paths that `git add -A` would fail on.
    obstacles: Vec<TreePath>,
    /// A sentence about each stash or tag of the agent's that could not be copied to the real repository.
    not_copied: Vec<String>,
}

impl Exchange {
    pub fn open(
        project: &Project,
        masker: Arc<Masker>,
        real: RealRepo,
        records: RecordDir,
        dir: ShadowDir,
    ) -> Result<Self> {
        let (records, dir) = (records.open()?, Arc::new(dir));
        let (masking, pace) = (Masking::new(masker, real.format, &records.dir), Pace::new(dir.clone()));
        let objects = Objects::new(Source::Shadow(dir.clone()), real.format);
        let submodules = Submodules::new(project, &records.dir.place);
        let repos = Repos { shadow: ShadowRepo { objects, dir }, real, submodules };
        let (saved_ledger, progress, obstacles, not_copied) = Default::default();
        Ok(Self { repos, records, saved_ledger, masking, pace, progress, obstacles, not_copied })
    }

    pub fn shadow(&self) -> &ShadowDir {
        &self.repos.shadow.dir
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

    fn lander(&mut self) -> Lander<'_> {
        Lander::new(&mut self.repos, &mut self.records, &self.masking)
    }

    /// Takes the lock, loads what other processes have recorded, runs `work`, and saves the records. If a record is
    /// damaged, `work` finds none at all, so a step starts over with a new shadow.
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let lock = self.records.dir.lock_file("lock")?;
        lock.lock().context(|| "cannot lock the shadow")?;
        self.repos.shadow.dir.clean_up()?;
        let loaded = self.load().or_else(|error| {
            if error.kind() != ErrorKind::State {
                return Err(error);
            }
            tracing::warn!("{}: {error}", self.masking.label());
            self.records.id_map.unload();
            self.records.dir.forget().and_then(|()| self.records.dir.create()).and_then(|()| self.load())
        });
        let result = loaded.and_then(|()| work(self));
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

    fn load(&mut self) -> Result<()> {
        self.records.ledger = state::load(&self.records.dir.ledger)?;
        self.saved_ledger = self.records.ledger.clone();
        self.exporter().catch_up()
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
        let (audience, push) = (Audience::besides(&file), self.masking.masker.policy().git.push.clone());
        if audience == Audience::Nobody {
            // No agent is running, so this lock can only have been left by a git command that was killed.
            self.repos.shadow.dir.remove("index.lock").ok();
            // Nobody waits for an answer to these any more.
            for file in self.repos.shadow.dir.walk(REQUESTS).unwrap_or_default() {
                self.repos.shadow.dir.remove(file)?;
            }
            self.records.ledger.push = push;
        } else if (self.records.ledger.policy, &self.records.ledger.push)
            != (self.masking.masker.policy_fingerprint(), &push)
        {
            return Err(Error::failure("another session of this project is running with a different policy"));
        }
        file.lock_shared().context(|| "cannot lock the shadow")?;
        Ok((file, audience))
    }

    /// Takes a step, and then answers the agent's requests. The caller holds the lock.
    pub fn step_and_respond(&mut self, queue: &mut Queue) -> Result<()> {
        queue.take(&self.repos.shadow.dir)?;
        // The policy may have changed, and a session that starts now is compared with this one as it is now.
        self.records.ledger.push = self.masking.masker.policy().git.push.clone();
        let stepped = self.step(Audience::ThisSession, Turn::Later);
        if stepped.as_ref().is_ok_and(|is_complete| !is_complete) {
            return Ok(());
        }
        let has_all_tips = self.exporter().missing_tips().next().is_none();
        let mut responder = Responder { repos: &mut self.repos, records: &self.records, masking: &self.masking };
        let answered = responder.respond(queue, has_all_tips, stepped.as_ref().err());
        stepped.and(answered).and_then(|()| self.deepen())
    }

    /// Returns the withheld files that git neither tracks nor ignores, as far as their names suggest a container.
    pub fn untracked_withheld(&self) -> Result<Vec<PathBuf>> {
        const ENDINGS: &str = "zip jar war tar gz tgz zst xz bz2 7z rar db sqlite sqlite3 docx xlsx bundle";
        const LARGEST: u64 = 16 << 20;
        let names = ENDINGS.split(' ').map(|ending| format!(":(top,icase)*.{ending}"));
        let listing = self
            .real()
            .git
            .run(["ls-files", "-zo", "--exclude-standard"].map(String::from).into_iter().chain(names))?;
        let paths = listing.split(|&byte| byte == 0).filter_map(|path| self.real().inside(&TreePath::new(path)));
        let is_withheld = |path: &TreePath| {
            let is_small = self.masking.shows(path)
                && self.masking.masker.tree().stat(&self.masking.in_project(path)).is_ok_and(|it| it.size <= LARGEST);
            is_small && self.real().work_file(path).ok().flatten().is_some_and(|it| self.masking.withholds(path, &it))
        };
        Ok(paths.take(100).filter(is_withheld).map(|path| self.masking.in_project(&path)).collect())
    }

    /// Names the paths that the agent's git must ignore, and brings the ignore rules up to date. If that fails, the next
    /// step does it.
    pub fn set_obstacles(&mut self, obstacles: Vec<TreePath>) {
        let is_news = std::mem::replace(&mut self.obstacles, obstacles.clone()) != obstacles;
        if is_news && self.locked(|exchange| exchange.exporter().export_settings(&obstacles)).is_err() {
            self.pace.wake_in(std::time::Duration::ZERO);
        }
    }

    /// Makes the next step look again at the commits whose files a partial clone lacked.
    pub fn expect_new_objects(&mut self) {
        self.progress.no_commits.clear();
    }

    /// Lands the held change `id` or sets it aside, and returns what to tell the user. The caller holds the lock.
    pub fn decide(&mut self, id: &str, accepts: bool) -> Result<String> {
        self.repos.real.read_config()?;
        self.exporter().learn_credentials();
        self.lander().decide(id, accepts)
    }
}
