//! Gives the agent a repository of its own, the *shadow*, and keeps it in step with the real one.
//!
//! The real `.git` is never served. The shadow has the same branches and commit ids, but its content is masked as the
//! view's is. The user's changes are *exported* to it. The agent's commits are *imported*, which puts the real values
//! back, and then *land* on the real branches. A change that cannot land safely is *held* for `veilfs review`.
//!
//! # The parts
//!
//! - `worker` is the thread that decides when to take a step, and `exchange` takes it.
//! - `export`, `import` and `land` do the work. They borrow what they need from the exchange and never call it.
//! - `masking` says what the agent may see, and `pace` says whether the agent's git may be at work.
//! - `repo` reads and writes the two repositories, `state` holds the records, and `format` knows git's bytes.
//!
//! # One step
//!
//! 1. Take the exchange's lock, and load what other processes have recorded.
//! 2. Read the real refs and config. Stop here if a rebase or merge of the user's is making progress.
//! 3. Make an empty shadow if there is none, or if it is damaged.
//! 4. Rebuild the shadow if the policy or the known values have changed.
//! 5. Export the settings.
//! 6. Land each ref that the agent has moved, or hold it. Save the ledger.
//! 7. Export the user's new commits, then the index, then the refs.
//! 8. After a rebuild, take the old objects out of the shadow.
//! 9. Export some more of the older history, if any is missing. Save the records and release the lock.
//!
//! # Locks, in the order in which they are taken
//!
//! 1. `git/lock` in the state directory is held for a whole step or decision, by one process at a time.
//! 2. `git/sessions` is held shared by each session for as long as it runs. It is taken, and tested for other holders,
//!    only under the first lock, so nobody ever waits for it.
//! 3. Git's own lock files come next, in one repository at a time. In the real one, a ref is locked before the index.
//!    In the shadow, a ref is locked before `packed-refs`, and the index is locked alone. veilfs never waits for one of
//!    these for more than a few seconds: it tries again in a later step.
//! 4. The locks of the masker and of the view come last, inside calls to the masker and to [`OnChange`]. A request of
//!    the view never waits for git, because [`Shadow::poke`] takes no lock.

mod exchange;
mod export;
mod format;
mod import;
mod land;
mod masking;
mod pace;
mod repo;
mod state;
mod worker;

use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::audit::Log;
use crate::error::{Context, Error, Result};
use crate::mask::{Masker, is_git_path};
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::text::shown;
use exchange::Exchange;
use import::Review;
use repo::{GitProgram, RealRepo, ShadowDir};
use state::{Ledger, RecordDir};
use worker::{Bell, Worker};

pub(crate) use {repo::OnChange, state::Held};

/// A session's handle on the exchange.
#[derive(Clone)]
pub(crate) struct Shadow {
    bell: Arc<Bell>,
    worker: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Shadow {
    /// Brings the shadow up to date, and starts the thread that keeps it so. Returns `None` if the project is in no
    /// repository.
    pub fn start(project: &Project, masker: Arc<Masker>, log: Log, changed: OnChange) -> Result<Option<Self>> {
        let Some(repository) = RealRepo::find(program(project), &project.root)? else {
            return drop_shadow(project, changed).map(|()| None);
        };
        for dir in [&repository.git.git_dir, &repository.common] {
            if let Ok(inside) = dir.strip_prefix(&project.root)
                && !is_git_path(inside)
                && masker.protected.verdict(inside, true).cover != Cover::Hidden
            {
                let message = format!("the repository is in plain view at {}; add it to paths.hide", shown(inside));
                return Err(Error::failure(message));
            }
        }
        let bell = Arc::new(Bell::new()?);
        let worker = Worker::start(Exchange::open(project, masker, repository, changed)?, log, bell.clone())?;
        let worker = std::thread::Builder::new().name("git".into()).spawn(|| worker.run());
        Ok(Some(Self { bell, worker: Arc::new(Mutex::new(Some(worker.context(|| "cannot start a thread")?))) }))
    }

    /// Says that the agent changed something below a `.git`, or that the masker's fingerprint changed.
    pub fn poke(&self) {
        self.bell.ring();
    }

    /// Lands what is left and stops the exchange.
    pub fn finish(&self) {
        self.bell.ring_last();
        if self.worker.lock().take().is_some_and(|worker| worker.join().is_err()) {
            tracing::error!("git: the exchange stopped early; the next session lands what is left");
        }
    }
}

/// Returns the changes that wait for review.
pub(crate) fn held(project: &Project) -> Result<Vec<Held>> {
    let ledger: Ledger = state::load(&RecordDir::of(project).ledger)?;
    Ok(ledger.holds.into_iter().map(|hold| hold.held).collect())
}

/// Lands a held change or sets it aside, and says what it did.
pub(crate) fn settle(project: &Project, masker: Arc<Masker>, id: &str, accept: bool) -> Result<String> {
    let repository = RealRepo::find(program(project), &project.root)?
        .ok_or_else(|| Error::failure("the project has no repository"))?;
    let review = if accept { Review::Accepted } else { Review::Rejected };
    // This process has no view to tell. The views of running sessions hear of any change through fanotify.
    Exchange::open(project, masker, repository, Arc::new(|_| {}))?.locked(|exchange| exchange.decide(id, review))
}

/// Takes away the shadow of a repository that is gone. A repository that the agent made itself stays, and is told apart
/// by having no ledger.
fn drop_shadow(project: &Project, changed: OnChange) -> Result<()> {
    let RecordDir { ledger, scratch, attic, .. } = RecordDir::of(project);
    if !ledger.exists() {
        return Ok(());
    }
    let (overlay, program) = (project.state.overlay()?, program(project));
    ShadowDir::open(&overlay, scratch, program, changed)?.set_aside(&attic)?;
    std::fs::remove_file(&ledger).context(|| format!("cannot remove {}", shown(&ledger)))
}

fn program(project: &Project) -> GitProgram {
    GitProgram::new(crate::programs::TrustedPath::of(project), &project.root)
}
