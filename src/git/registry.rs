//! Knows the project's repositories, and tells the view which `.git` it may serve.
//!
//! Repositories are found by the walk at the start, and later by the view, when it meets a real `.git`. Such a
//! repository gets a boundary at once, before the view answers, and the worker then gives it a shadow.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::event::EventfdFlags;

use super::masking::label;
use super::repo::{GitProgram, OnChange, ShadowDir};
use super::state::RecordDir;
use crate::error::{Context, Result};
use crate::programs::TrustedPath;
use crate::project::Project;

/// Lets other threads wake the worker without blocking.
pub struct Bell {
    pub event: OwnedFd,
    rung: AtomicBool,
    stop: AtomicBool,
}

impl Bell {
    pub fn new() -> Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self { event: event.context(|| "cannot make an eventfd")?, rung: false.into(), stop: false.into() })
    }

    pub fn ring(&self) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Asks the worker to take its last step and end.
    pub fn ring_last(&self) {
        self.stop.store(true, Ordering::SeqCst);
        self.ring();
    }

    pub fn is_last(&self) -> bool {
        self.stop.load(Ordering::SeqCst)
    }

    pub fn take(&self) -> bool {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.rung.swap(false, Ordering::SeqCst)
    }
}

/// What the view has in place of a repository's `.git`.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// The worker has yet to look at it, because it has only just appeared or vanished.
    Unexamined,
    Shadowed,
    /// It cannot have a shadow, and has a boundary.
    Bounded,
    /// Nothing is served.
    Closed,
}

pub struct Registry {
    pub project: Project,
    pub program: GitProgram,
    pub bell: Bell,
    /// The fingerprint of the policy that each shadow was masked with, as of the worker's last round.
    pub policies: Mutex<Vec<u64>>,
    /// Whether the first step is still going on, so that nothing in a `.git` may be served yet.
    pub is_starting: AtomicBool,
    /// The files that are known to be withheld, by their paths in the project.
    pub withheld: Mutex<BTreeSet<PathBuf>>,
    /// Each repository's directory, relative to the project.
    standings: Mutex<BTreeMap<PathBuf, Standing>>,
}

impl Registry {
    pub fn new(project: &Project, places: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let program = GitProgram::new(TrustedPath::of(project), &project.root, project.policy.paths.clone());
        let standings = Mutex::new(places.into_iter().map(|place| (place, Standing::Unexamined)).collect());
        let (policies, withheld, is_starting) = Default::default();
        Ok(Self { project: project.clone(), program, bell: Bell::new()?, policies, withheld, is_starting, standings })
    }

    /// Opens the shadow whose records are in `records`. Only the holder of their lock may write to it.
    pub fn shadow_dir(&self, records: &RecordDir, changed: OnChange) -> Result<ShadowDir> {
        let overlay = self.project.state.overlay()?;
        ShadowDir::open(&overlay, &records.place, records.scratch.clone(), self.program.clone(), changed)
    }

    /// Whether the view may serve the overlay's `.git` in the directory `place`. `has_real` says whether the project
    /// has a `.git` there.
    pub fn serves(&self, place: &Path, has_real: bool) -> bool {
        let (mut standings, is_top) = (self.standings.lock(), place.as_os_str().is_empty());
        match standings.get(place) {
            Some(Standing::Closed) => return false,
            // The project's own repository may have its `.git` in a directory above.
            Some(Standing::Shadowed | Standing::Bounded) if has_real || is_top => return true,
            None if !has_real => return true,
            _ => {}
        }
        if has_real
            && !is_top
            && let Err(error) = self.put_boundary(place)
        {
            tracing::warn!("{}: the agent's git cannot see that this is a repository: {error}", label(place));
        }
        standings.insert(place.into(), Standing::Unexamined);
        self.bell.ring();
        true
    }

    /// Puts a boundary at `place` unless something is there. It takes no lock, so a request of the view may call it.
    fn put_boundary(&self, place: &Path) -> Result<()> {
        let mut records = RecordDir::of(&self.project, place);
        records.create()?;
        let scratch = tempfile::tempdir_in(&records.path).context(|| "cannot make a scratch directory")?;
        records.scratch = scratch.path().into();
        self.shadow_dir(&records, Arc::new(|_| {}))?.ensure_boundary()
    }

    /// Whether a repository is in the directory `dir` or below it.
    pub fn has_any_in(&self, dir: &Path) -> bool {
        self.standings.lock().keys().any(|place| place.starts_with(dir))
    }

    pub fn with(&self, standing: Standing) -> Vec<PathBuf> {
        self.standings.lock().iter().filter(|(_, its)| **its == standing).map(|(place, _)| place.clone()).collect()
    }

    pub fn set(&self, place: &Path, standing: Option<Standing>) {
        let mut standings = self.standings.lock();
        match standing {
            Some(standing) => standings.insert(place.into(), standing),
            None => standings.remove(place),
        };
    }
}
