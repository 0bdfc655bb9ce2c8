//! The shadow repository that the agent gets in place of the real `.git`, and the exchange between the two.
//!
//! Out, [`export`] sanitizes real objects and [`publish`] moves the shadow's refs. In, [`import`] rebuilds the agent's
//! commits and [`land`] moves the real refs. The shadow is hostile input: all access to it goes through [`dir`].

mod blob_masker;
mod command;
mod dir;
mod exchange;
mod export;
mod import;
mod index;
mod install;
mod journal;
mod land;
mod ledger;
mod object;
mod owner;
mod pack;
mod path;
mod publish;
mod real;
mod rebuild;
mod refs;
mod restore;
mod review;
mod settings;
mod store;
mod tree;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::audit::Log;
use crate::error::{Context, Error, Result};
use crate::mask::{Masker, is_git_path};
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::text::shown;
use exchange::{Exchange, HOME};
use ledger::Ledger;
use real::Repository;
use worker::{Bell, Worker};

/// Tells the view of a name that veilfs itself has made, replaced or removed in the shadow, such as `.git/HEAD`.
pub(crate) type OnChange = Arc<dyn Fn(&std::path::Path) + Send + Sync>;

/// A session's handle on the exchange.
#[derive(Clone)]
pub(crate) struct Shadow {
    bell: Arc<Bell>,
    worker: Arc<Mutex<Option<JoinHandle<()>>>>,
}

/// A change of the agent's that waits for `veilfs review`.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Held {
    pub id: String,
    pub branch: String,
    pub reason: String,
    /// The commits and their paths, masked, on several lines.
    pub summary: String,
}

impl Shadow {
    /// Brings the shadow up to date and keeps it so. `None` if the project is in no repository.
    pub fn start(project: &Project, masker: Arc<Masker>, log: Log, _changed: OnChange) -> Result<Option<Self>> {
        let Some(repository) = Repository::find(&project.root)? else {
            return drop_shadow(project).map(|()| None);
        };
        for dir in [&repository.git.git_dir, &repository.common] {
            if let Ok(inside) = dir.strip_prefix(&project.root)
                && !is_git_path(inside)
                && masker.protected.verdict(inside, true).cover != Cover::Hidden
            {
                let inside = shown(inside);
                return Err(Error::failure(format!(
                    "the repository is in plain view at {inside}; add it to paths.hide"
                )));
            }
        }
        let bell = Arc::new(Bell::new()?);
        let worker = Worker::start(Exchange::open(project, masker, repository)?, log, bell.clone())?;
        let worker = std::thread::Builder::new().name("git".into()).spawn(|| worker.run());
        Ok(Some(Self { bell, worker: Arc::new(Mutex::new(Some(worker.context(|| "cannot start a thread")?))) }))
    }

    /// Says that the agent changed something below a `.git`, or that the masker's fingerprint changed.
    pub fn poke(&self) {
        self.bell.ring();
    }

    /// Lands what is left and stops the exchange.
    pub fn finish(&self) {
        self.bell.stop.store(true, Ordering::SeqCst);
        self.bell.ring();
        if self.worker.lock().take().is_some_and(|worker| worker.join().is_err()) {
            tracing::error!("git: the exchange stopped early; the next session lands what is left");
        }
    }
}

/// What waits for review.
pub(crate) fn held(project: &Project) -> Result<Vec<Held>> {
    let ledger: Ledger = ledger::load(&project.state.dir().join(HOME).join(ledger::FILE))?;
    Ok(ledger.holds.into_iter().map(|hold| hold.held).collect())
}

/// Lands a held change or sets it aside, and says what it did.
pub(crate) fn settle(project: &Project, masker: Arc<Masker>, id: &str, accept: bool) -> Result<String> {
    let repository = Repository::find(&project.root)?.ok_or_else(|| Error::failure("the project has no repository"))?;
    Exchange::open(project, masker, repository)?.locked(|exchange| {
        exchange.learn_credentials(&exchange.repository.config()?);
        exchange.settle(id, accept)
    })
}

/// Takes away the shadow of a repository that is gone. A repository that the agent made itself has no ledger.
fn drop_shadow(project: &Project) -> Result<()> {
    let home = project.state.dir().join(HOME);
    let file = home.join(ledger::FILE);
    if !file.exists() {
        return Ok(());
    }
    let dir = dir::Dir::open(&project.state.overlay()?, home.join("stage"), command::Programs::outside(&project.root))?;
    exchange::set_aside(&dir, &home)?;
    std::fs::remove_file(&file).context(|| format!("cannot remove {}", shown(&file)))
}

/// Tries for up to two seconds to get something that a git command of the agent's may hold.
fn patiently<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            outcome => return Ok(outcome),
        }
    }
}
