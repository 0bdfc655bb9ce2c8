//! Gives the agent a repository of its own, a *shadow*, for each real one in the project, and keeps the two in step.
//!
//! The real `.git` is never served. The shadow has the same branches and history, but its content is masked as the
//! view's is. The user's changes are *exported* to it. The agent's commits are *imported*, which puts the real values
//! back, and then *land* on the real branches. A change that cannot land safely is *held* for `veilfs review`.
//!
//! # The parts
//!
//! - `registry` knows the project's repositories. `worker` is the thread that decides when to take a step in one of
//!   them, and that repository's `exchange` takes it.
//! - `export`, `import`, `land` and `requests` do the work. They borrow what they need from the exchange and never call
//!   it. `pending` serves `veilfs review`.
//! - `masking` says what the agent may see, and `pace` says whether the agent's git may be at work.
//! - `repo` reads and writes the two repositories, `state` holds the records, and `format` knows git's bytes.
//!
//! # One step
//!
//! 1. Take the exchange's lock, and load what other processes have recorded.
//! 2. Read the real refs and config. Stop here if a rebase or merge of the user's is making progress.
//! 3. Make an empty shadow if there is none, or if it is damaged.
//! 4. Rebuild the shadow if the policy or the known values have changed.
//! 5. Export the settings and hooks. End a rebase or merge of the agent's that the user has overtaken.
//! 6. Land each ref that the agent has moved, or hold it. Save the ledger.
//! 7. Export the user's new commits, then the index, then the refs. Copy the agent's stashes and tags the other way.
//! 8. After a rebuild, take the old objects out of the shadow.
//! 9. Answer the agent's requests.
//! 10. Export some more of the older history, if any is missing. Save the records and release the lock.
//!
//! # Locks, in the order in which they are taken
//!
//! 1. `lock` among a repository's records is held for a whole step or decision, by one process at a time. No thread
//!    holds it for two repositories.
//! 2. `sessions` is held shared by each session for as long as it runs. It is taken, and tested for other holders,
//!    only under the first lock, so nobody ever waits for it.
//! 3. Git's own lock files come next, in one repository at a time. In the real one, a ref is locked before the index.
//!    In the shadow, a ref is locked before `packed-refs`, and the index is locked alone. veilfs never waits for one of
//!    these for more than a few seconds: it tries again in a later step.
//! 4. The locks of the masker and of the view come last, inside calls to the masker and to [`OnChange`]. A request of
//!    the view takes only the registry's mutex, which no step holds. One for a `.git` waits for the first step, but holds
//!    no lock meanwhile.

mod committed;
mod exchange;
mod export;
mod format;
mod import;
mod land;
mod masking;
mod pace;
mod pending;
mod registry;
mod repo;
mod requests;
mod state;
mod worker;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::audit::Log;
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::project::Project;
use crate::text::shown;
use export::OnLearnt;
use registry::{Registry, Standing};
use state::RecordDir;
use worker::{Admitter, Worker};

pub(crate) use committed::Committed;
pub(crate) use pending::{check_listed, held, leftovers, note_listed, settle};
pub(crate) use repo::OnChange;

/// A session's handle on the project's repositories.
pub(crate) struct Shadows {
    registry: Arc<Registry>,
    worker: Mutex<Option<JoinHandle<()>>>,
}

impl Shadows {
    /// `places` are the project's directories that have a `.git`. No shadow is kept up to date until `start` is called.
    pub fn new(project: &Project, places: Vec<PathBuf>) -> Result<Self> {
        // Those with records are examined too, since they may be gone.
        let recorded = RecordDir::all(project).into_iter().map(|records| records.place);
        let registry = Registry::new(project, places.into_iter().chain(recorded).chain([PathBuf::new()]))?;
        Ok(Self { registry: Arc::new(registry), worker: Mutex::default() })
    }

    /// Starts the thread that keeps the shadows up to date, and waits for its first step. With `early`, it does not wait
    /// for a new shadow to be filled, but only until git has given its known values.
    pub fn start(&self, masker: Arc<Masker>, log: Log, changed: OnChange, early: bool) -> Result<()> {
        let (done, go_on) = std::sync::mpsc::channel();
        let (registry, learnt) = (self.registry.clone(), done.clone());
        let on_learnt: OnLearnt = Box::new(move || {
            registry.set(Path::new(""), Some(Standing::Shadowed));
            let _ = learnt.send(());
        });
        let (registry, on_learnt) = (self.registry.clone(), early.then_some(on_learnt).into());
        registry.is_starting.store(true, Ordering::Release);
        let work = move || {
            let worker = Worker::start(Admitter { registry: registry.clone(), masker, log, changed, on_learnt });
            registry.is_starting.store(false, Ordering::Release);
            let _ = done.send(());
            worker.run();
        };
        let worker = std::thread::Builder::new().name("git".into()).spawn(work);
        *self.worker.lock() = Some(worker.context(|| "cannot start a thread")?);
        go_on.recv().context(|| "cannot prepare git")
    }

    /// Whether the first step is still going on, so that nothing in a `.git` may be served yet.
    pub fn are_starting(&self) -> bool {
        self.registry.is_starting.load(Ordering::Acquire)
    }

    pub fn has_any(&self) -> bool {
        !self.registry.with(Standing::Shadowed).is_empty()
    }

    /// Whether every shadow has been masked with the policy that has this fingerprint.
    pub fn are_masked_with(&self, policy: u64) -> bool {
        self.registry.policies.lock().iter().all(|its| *its == policy)
    }

    /// Whether the view may serve the overlay's `.git` in the directory `place`. `has_real` says whether the project has
    /// a `.git` there.
    pub fn serves(&self, place: &Path, has_real: bool) -> bool {
        self.registry.serves(place, has_real)
    }

    /// Makes the agent's git ignore the file at `path`, which it cannot read.
    pub fn ignore(&self, path: &Path) {
        if self.registry.withheld.lock().insert(path.into()) {
            self.poke();
        }
    }

    /// Whether a real repository is in the directory `dir` or below it.
    pub fn has_any_in(&self, dir: &Path) -> bool {
        self.registry.has_any_in(dir)
    }

    /// Says that the agent changed something below a `.git`, or that the masker's fingerprint changed.
    pub fn poke(&self) {
        self.registry.bell.ring();
    }

    /// Makes the agent's work trees usable in a view that is about to appear at `view`. Git writes absolute paths for
    /// them, and the view is at another path under `run` than under `mount`.
    pub fn adapt_work_trees(&self, view: &Path) -> Result<()> {
        for place in self.registry.with(Standing::Shadowed) {
            let dir = self.registry.shadow_dir(&RecordDir::of(&self.registry.project, &place), Arc::new(|_| {}))?;
            for tree in exchange::work_trees(&dir) {
                let Some(inside) = tree.inside else { continue };
                let (link, admin) = (inside.join(".git"), dir.in_project(&tree.admin));
                // The link is relative, so that it also holds in a session that is running at another path.
                let to_admin = Path::new(&"../".repeat(inside.iter().count())).join(&admin);
                let files = [(&link, "gitdir: ", to_admin), (&admin.join("gitdir"), "", view.join(&link))];
                for (file, start, path) in files {
                    let text = [start.as_bytes(), path.as_os_str().as_bytes(), b"\n"].concat();
                    if dir.overlay().read(file, 4096).ok().as_ref() != Some(&text) {
                        dir.overlay()
                            .replace(file, &text, 0o644)
                            .context(|| format!("cannot write {}", shown(file)))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Lands what is left and stops the exchange. Returns false if there was none to stop.
    pub fn finish(&self) -> bool {
        self.registry.bell.ring_last();
        let Some(worker) = self.worker.lock().take() else { return false };
        if worker.join().is_err() {
            tracing::error!("git: the exchange stopped early; the next session lands what is left");
        }
        true
    }
}
