//! Gives a repository a shadow, or else a boundary, and takes both away when the repository is gone.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::member::Member;
use super::watches::Watches;
use crate::audit::Log;
use crate::error::{Context, Error, Result};
use crate::git::exchange::Exchange;
use crate::git::export::OnLearnt;
use crate::git::masking::label;
use crate::git::pace::Audience;
use crate::git::registry::{Registry, Standing};
use crate::git::repo::{OnChange, RealRepo, ShadowDir};
use crate::git::requests::Queue;
use crate::git::state::RecordDir;
use crate::mask::Masker;
use crate::text::shown;

/// Where a shadow waits, among its records, while a boundary has its place.
const PARKED: &str = "parked";

/// What every repository of a session needs.
pub struct Admitter {
    pub registry: Arc<Registry>,
    pub masker: Arc<Masker>,
    pub log: Log,
    pub changed: OnChange,
    pub on_learnt: Mutex<Option<OnLearnt>>,
}

impl Admitter {
    /// Whether the project has a `.git` in `place`, with no symlink on the way to it.
    pub(super) fn has_real(&self, place: &Path) -> bool {
        self.masker.tree().stat(&place.join(".git")).is_ok()
    }

    /// Brings the shadow for `place` up to date. Returns `None` if there is no repository.
    pub(super) fn admit(&self, place: &Path, watches: &Mutex<&mut Watches>) -> Result<Option<Member>> {
        let (project, program) = (&self.registry.project, self.registry.program.clone());
        let root: PathBuf = project.root.join(place).components().collect();
        let may_exist = place.as_os_str().is_empty() || self.has_real(place);
        let Some(real) = may_exist.then(|| RealRepo::find(program, &root)).transpose()?.flatten() else {
            return self.drop_shadow(place).map(|()| None);
        };
        let dirs = [&real.git.git_dir, &real.common].into_iter();
        if let Some(inside) =
            dirs.filter(|dir| real.git.program.is_exposed(dir)).find_map(|dir| dir.strip_prefix(&project.root).ok())
        {
            let message = format!("the repository is in plain view at {}; add it to paths.hide", shown(inside));
            return Err(Error::failure(message));
        }
        let records = RecordDir::of(project, place);
        let parked = records.path.join(PARKED);
        if parked.exists() {
            self.locked(place, |records, dir| dir.replace_whole(&parked, &dir.resting_place(&records.attic)?))?;
        }
        let dir = self.registry.shadow_dir(&records, self.changed.clone())?;
        let exchange = Exchange::open(project, self.masker.clone(), real, records, dir)?;
        let (watches, registry) = (watches.lock().add(&exchange), Arc::downgrade(&self.registry));
        let queue = Queue::new(Arc::new(move || registry.upgrade().iter().for_each(|registry| registry.bell.ring())));
        // The project's own repository comes last, so all others have given their known values by then.
        let on_learnt = place.as_os_str().is_empty().then(|| self.on_learnt.lock().take()).flatten();
        Member::start(exchange, queue, self.log.clone(), watches, on_learnt).map(Some)
    }

    /// Puts a boundary where a repository cannot have a shadow. A shadow that is there may show too much, so it is
    /// parked. If another session is using it, or this is the project's own repository, nothing is served.
    pub(super) fn bound(&self, place: &Path) -> Standing {
        let bound = |records: &RecordDir, dir: &ShadowDir| {
            if dir.has("") && !dir.is_boundary() {
                if Audience::besides(&records.lock_file("sessions")?) != Audience::Nobody {
                    return Ok(Standing::Closed);
                }
                dir.replace_whole(&dir.boundary()?, &records.path.join(PARKED))?;
            }
            dir.ensure_boundary().map(|()| Standing::Bounded)
        };
        if place.as_os_str().is_empty() {
            return Standing::Closed;
        }
        self.locked(place, bound).unwrap_or_else(|error| {
            tracing::warn!("{}: the agent's git cannot see that this is a repository: {error}", label(place));
            Standing::Closed
        })
    }

    /// Takes away the shadow of a repository that is gone. A repository that the agent made itself stays, and is told
    /// apart by having no ledger.
    fn drop_shadow(&self, place: &Path) -> Result<()> {
        if !RecordDir::all(&self.registry.project).iter().any(|records| records.place == place) {
            return Ok(());
        }
        self.locked(place, |records, dir| {
            if dir.is_boundary() {
                dir.remove("")?;
            } else if records.ledger.exists() && dir.has("") {
                let to = dir.resting_place(&records.attic)?;
                dir.move_out("", &to)?;
                tracing::warn!(
                    "{}: the repository is gone, and the view's copy is now in {}",
                    label(place),
                    shown(&to)
                );
            }
            records.forget()
        })
    }

    fn locked<T>(&self, place: &Path, work: impl FnOnce(&RecordDir, &ShadowDir) -> Result<T>) -> Result<T> {
        let records = RecordDir::of(&self.registry.project, place);
        records.create()?;
        let (dir, lock) = (self.registry.shadow_dir(&records, self.changed.clone())?, records.lock_file("lock")?);
        lock.lock().context(|| "cannot lock the shadow")?;
        let result = dir.clean_up().and_then(|()| work(&records, &dir));
        let _ = lock.unlock();
        result
    }
}
