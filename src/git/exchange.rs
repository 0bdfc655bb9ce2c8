//! One step of the exchange, under a lock that every session of the project shares.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::blob_masker::BlobMasker;
use super::dir::Dir;
use super::export::Export;
use super::install::Purpose;
use super::journal::{Fact, Journal};
use super::ledger::{self, Ledger};
use super::object::Id;
use super::publish::SEEN_INDEX;
use super::real::Repository;
use super::refs::{HEAD, Refs};
use super::settings::{self, COPIED_CONFIG};
use super::store::{Found, Store};
use crate::error::{Context, Error, Result};
use crate::mask::Masker;
use crate::project::Project;
use crate::state::create_private;
use crate::text::shown;

/// The exchange's directory in the project's state.
pub(super) const HOME: &str = "git";
/// Where the agent's objects and repositories go when they leave the view. Nothing there is read again.
pub(super) const ATTIC: &str = "attic";
/// After this long with no write to the shadow, no git command of the agent's is likely to be under way.
const QUIET: Duration = Duration::from_millis(1300);
/// After this long with no progress, an operation of the user's is taken to be waiting for the user.
const PAUSED: Duration = Duration::from_millis(700);
/// How many commits one step of deepening takes in. A commit of either side waits for the step to end.
const DEEPER: usize = 150;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Moment {
    /// No agent is using the shadow: it is not served yet, or no longer.
    Alone,
    /// This session is starting or ending while another runs.
    Beside,
    Running,
}

pub(super) struct Exchange {
    pub project: Project,
    pub masker: Arc<Masker>,
    pub blob_masker: BlobMasker,
    pub repository: Repository,
    pub home: PathBuf,
    pub dir: Arc<Dir>,
    pub real: Store,
    pub shadow: Store,
    pub journal: Journal,
    pub ledger: Ledger,
    saved_ledger: Ledger,
    pub real_refs: Refs,
    /// Objects that a real branch names although they are no commits.
    pub no_commits: FxHashSet<Id>,
    /// The real index file when the shadow's last caught up with it.
    pub index_stamp: Option<(u64, i64, i64)>,
    /// The masker's fingerprint when this process began to mask for the current generation.
    pub masked_with: Option<u64>,
    /// The loose objects that this step wrote.
    pub installed: FxHashSet<PathBuf>,
    /// What settling has to tell the user.
    pub told: Vec<String>,
    pub moment: Moment,
    /// The shadow's refs, if the last step left nothing undone.
    settled: Option<Refs>,
    /// When the next step is due even if nothing changes.
    pub due: Option<Instant>,
}

impl Exchange {
    pub fn open(project: &Project, masker: Arc<Masker>, repository: Repository) -> Result<Self> {
        let (home, format) = (project.state.subdir(HOME)?, repository.format);
        let dir = Arc::new(Dir::open(&project.state.overlay()?, home.join("stage"), repository.git.programs.clone())?);
        Ok(Self {
            project: project.clone(),
            blob_masker: BlobMasker { masker: masker.clone(), format, kept: home.join("blobs") },
            masker,
            real: Store::real(repository.git.clone(), format),
            shadow: Store::shadow(dir.clone(), format),
            repository,
            journal: Journal::at(home.join("journal.jsonl")),
            home,
            dir,
            ledger: Ledger::default(),
            saved_ledger: Ledger::default(),
            real_refs: Refs::new(),
            no_commits: FxHashSet::default(),
            index_stamp: None,
            masked_with: None,
            installed: FxHashSet::default(),
            told: Vec::new(),
            moment: Moment::Running,
            settled: None,
            due: None,
        })
    }

    /// Runs `work` with the lock held and the records loaded.
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let lock = lock_file(&self.home, "lock")?;
        lock.lock().context(|| "cannot lock the shadow")?;
        self.dir.tidy()?;
        self.ledger = ledger::load(&self.home.join(ledger::FILE))?;
        self.saved_ledger = self.ledger.clone();
        let result = self.catch_up().and_then(|()| work(self)).and_then(|done| self.journal.flush().map(|()| done));
        if result.is_err() {
            self.journal.unload();
        }
        self.real.rest();
        self.shadow.rest();
        self.installed.clear();
        let saved = self.save_ledger().and(self.dir.tidy());
        // A child that another thread is starting may hold a copy of the descriptor.
        let _ = lock.unlock();
        result.and_then(|done| saved.map(|()| done))
    }

    pub fn save_ledger(&mut self) -> Result<()> {
        if self.ledger != self.saved_ledger {
            ledger::save(&self.home.join(ledger::FILE), &self.ledger)?;
            self.saved_ledger = self.ledger.clone();
        }
        Ok(())
    }

    /// Tells the masker what earlier and other sessions found in the history.
    fn catch_up(&mut self) -> Result<()> {
        let news = self.journal.refresh()?;
        let sources = news.iter().filter_map(|fact| match fact {
            Fact::Source(path, id) if !self.shows(path) => Some((path.clone(), *id)),
            _ => None,
        });
        self.learn_from(&sources.collect::<Vec<_>>())?;
        for fact in news {
            match fact {
                Fact::Lend(path, id, _) if self.shows(&path) => {
                    if let Found::Object(blob) = self.real.find(id)? {
                        self.masker.allow_from_history(path.as_path(), &blob.data);
                    }
                }
                Fact::Unmasked(path, id) => {
                    self.masker.allow_from_history(path.as_path(), &self.blob_masker.recall(id)?)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether a step can be skipped although the agent wrote to the shadow, as each `git status` does.
    pub fn is_settled(&self) -> bool {
        self.settled.is_some()
            && self.masked_with == Some(self.masker.fingerprint())
            && self.dir.branches().ok() == self.settled
    }

    /// Lands the agent's changes and publishes the user's. The lock is held.
    pub fn step(&mut self, moment: Moment, is_first: bool) -> Result<()> {
        (self.moment, self.due, self.settled) = (moment, None, None);
        let paused = self.repository.paused_for();
        self.real_refs = self.repository.refs()?;
        // A rebase that runs through detaches `HEAD` for a moment, which the agent must not be left to commit on.
        if moment == Moment::Running && paused.or(self.repository.paused_for()).is_some_and(|paused| paused < PAUSED) {
            self.wake_in(PAUSED);
            return Ok(());
        }
        let config = self.repository.config()?;
        self.learn_credentials(&config);
        if is_first {
            self.repository.check_supported(&config)?;
        }
        let is_sound =
            self.dir.has(COPIED_CONFIG) && self.dir.branches().is_ok() && self.dir.list("objects/pack").is_ok();
        if !is_sound || self.ledger.id_len != self.repository.format.id_len() {
            if !is_first && !self.agent_is_quiet() {
                return Ok(());
            }
            self.create()?;
        }
        // Masking more can teach more known values, so the first step goes on until the shadow is right.
        loop {
            let mut old = None;
            if self.is_stale() && (is_first || moment == Moment::Running && self.agent_is_quiet()) {
                let depth = if moment == Moment::Alone { 0 } else { self.journal.commits.len() };
                old = Some(self.rebuild(depth.max(self.first_depth()))?);
            }
            let exchanged = self.publish_settings(&config).and_then(|()| self.exchange());
            old.map_or(Ok(()), |old| self.retire(&old))?;
            exchanged?;
            if !is_first || !self.is_stale() {
                break;
            }
        }
        let may_deepen = is_first && self.journal.boundary().next().is_some();
        if may_deepen || self.is_stale() || moment == Moment::Running && self.deepen()? {
            let wait = if self.is_stale() { QUIET } else { Duration::ZERO };
            self.wake_in(wait);
        }
        Ok(())
    }

    fn exchange(&mut self) -> Result<()> {
        let top = Path::new("");
        self.notice_undone_landings();
        self.rescue_detached()?;
        let was_busy = self.dir.is_busy(top);
        let shown = self.dir.branches()?;
        let is_busy = was_busy || self.dir.is_busy(top);
        self.settled = Some(shown.clone());
        let held = self.land(&shown, is_busy).into_iter();
        self.ledger.holds =
            held.map(|(name, reason)| self.hold(name.clone(), shown.get(&name).cloned(), &reason)).collect();
        self.save_ledger()?;
        self.publish(&shown, is_busy).inspect_err(|_| self.settled = None)
    }

    /// Exports some more of the history. False once there is no more to take in.
    fn deepen(&mut self) -> Result<bool> {
        let ends: Vec<Id> = self.journal.boundary().map(|(&id, _)| id).collect();
        let mut export = Export::new(self);
        export.batch.purpose = Purpose::Deepen;
        let found = export.history(ends, DEEPER)?;
        export.finish().map(|()| found)
    }

    /// Starts over with an empty shadow.
    fn create(&mut self) -> Result<()> {
        self.ledger = Ledger { created: std::mem::take(&mut self.ledger.created), ..Ledger::default() };
        self.save_ledger()?;
        set_aside(&self.dir, &self.home)?;
        let _ = fs::remove_file(self.home.join(SEEN_INDEX));
        let (new, head) = (self.dir.scratch()?, self.real_refs[HEAD].clone());
        settings::skeleton(&new, self.repository.format, &head.text())?;
        self.dir.place(&new, "")?;
        self.ledger.refs.insert(HEAD.into(), head);
        self.ledger.id_len = self.repository.format.id_len();
        (self.moment, self.index_stamp) = (Moment::Alone, None);
        Ok(())
    }

    /// Whether the shadow may show what the masker now masks, or has lost objects.
    fn is_stale(&mut self) -> bool {
        let now = Some(self.masker.fingerprint());
        if self.ledger.fingerprint == now {
            self.masked_with = now;
        }
        // Another session of the same policy may know other values. Each rebuilds only for a change of its own.
        self.ledger.fingerprint.is_none()
            || self.masked_with != now
            || !self.journal.packs.iter().all(|pack| self.dir.has(format!("objects/pack/{pack}.pack")))
    }

    /// To be called before anything is masked for the shadow.
    pub fn note_masking(&mut self) {
        self.masked_with.get_or_insert_with(|| self.masker.fingerprint());
    }

    /// A message, a name or a setting as the agent may see it.
    pub fn mask_text(&self, text: &[u8]) -> Vec<u8> {
        self.blob_masker.mask(Path::new("COMMIT_EDITMSG"), text.to_vec())
    }

    /// If not, a step is due when it may be.
    pub fn agent_is_quiet(&mut self) -> bool {
        let left =
            if self.moment == Moment::Alone { Duration::ZERO } else { QUIET.saturating_sub(self.dir.idle_for()) };
        if !left.is_zero() {
            self.wake_in(left);
        }
        left.is_zero()
    }

    pub fn wake_in(&mut self, time: Duration) {
        self.due = self.due.into_iter().chain([Instant::now() + time]).min();
    }

    /// Leaves something for after the agent's next write.
    pub fn come_back(&mut self) -> Result<()> {
        self.settled = None;
        Ok(())
    }

    /// Joins the sessions that use the shadow, for as long as the file is open, and says whether there are others.
    pub fn enrol(&mut self) -> Result<(File, Moment)> {
        let file = lock_file(&self.home, "sessions")?;
        let moment = if file.try_lock().is_ok() { Moment::Alone } else { Moment::Beside };
        if moment == Moment::Beside && self.ledger.policy != self.masker.policy_fingerprint() {
            return Err(Error::failure("another session of this project is running with a different policy"));
        }
        if moment == Moment::Alone {
            self.dir.remove("index.lock").ok();
        }
        file.lock_shared().context(|| "cannot lock the shadow")?;
        Ok((file, moment))
    }
}

fn lock_file(home: &Path, name: &str) -> Result<File> {
    let path = home.join(name);
    File::options().create(true).append(true).open(&path).context(|| format!("cannot open {}", shown(&path)))
}

/// Moves whatever the view has as its `.git` to the attic.
pub(super) fn set_aside(dir: &Dir, home: &Path) -> Result<()> {
    if dir.has("") {
        let to = home.join(ATTIC).join(jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%.f").to_string());
        create_private(&home.join(ATTIC))?;
        dir.take("", &to)?;
        tracing::warn!(
            "git: the view's .git was not a shadow of this project's repository; it is now in {}",
            shown(&to)
        );
    }
    Ok(())
}
