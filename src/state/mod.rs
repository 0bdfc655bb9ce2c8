//! Where veilfs keeps what it knows about a project, outside the project.
//!
//! Each project has a state directory, which follows it when it is moved. [`search`] finds that directory by the record
//! in it, which [`owner`] describes. Finding it changes nothing. The record is written when a command first needs to
//! store something.

mod keeper;
mod owner;
mod search;
mod work_trees;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backing::FileId;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::text::shown;
pub(crate) use keeper::Keeper;
use owner::Owner;
use search::Found;

/// The parts of the state whose loss nothing else would report, and what is lost with each.
const PARTS: [(&str, &str); 3] = [
    (
        "store/journal",
        "the store starts empty. Values that had left their files cannot be restored, and a password that the agent has \
         moved away from its name can show. Restore the file from a backup, or check with `veilfs scan` that the \
         secrets in files which the agent has edited are still found",
    ),
    (
        "overlay",
        "the agent's own copies of emptied files are lost, and so are its commits that had not landed. The project is \
         intact, and the view works on",
    ),
    ("audit.jsonl", "the events that it held are lost, and a new log starts"),
];

/// What the user has approved. It holds only for the very directory in which it was approved.
const APPROVALS: [&str; 3] = ["trust", "pins", "baseline"];

/// One project's state directory. Naming it creates nothing.
#[derive(Clone)]
pub(crate) struct State {
    dir: PathBuf,
    project: Option<Arc<Binding>>,
}

/// The project that a [`State`] was found for.
struct Binding {
    root: PathBuf,
    id: FileId,
    is_only_alike: bool,
    /// The record, once this process has written it or found it up to date.
    owner: Mutex<Option<Owner>>,
}

impl State {
    /// `root` is the project's canonical path.
    pub fn of(root: &Path) -> Result<Self> {
        let id = identity(root)?;
        let (dir, found) = search::find(&home()?, root, id)?;
        let is_only_alike = matches!(found, Found::Alike(_));
        let binding = Binding { root: root.into(), id, is_only_alike, owner: Mutex::default() };
        Ok(Self { dir, project: Some(Arc::new(binding)) })
    }

    /// A state directory that belongs to no project.
    #[cfg(test)]
    pub fn at(dir: PathBuf) -> Self {
        Self { dir, project: None }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Whether the trust and the pins in this state were given to this project.
    pub fn has_own_approvals(&self) -> bool {
        self.project.as_ref().is_none_or(|project| !project.is_only_alike || project.owner.lock().is_some())
    }

    /// Fails if the project's path no longer leads to the directory that this state was found for.
    pub fn check_project_is_in_place(&self) -> Result<()> {
        match self.project.as_ref().filter(|project| owner::identity(&project.root) != Some(project.id)) {
            Some(project) => Err(moved(&project.root)),
            None => Ok(()),
        }
    }

    /// Creates the directory if it is missing, and records that it is this project's.
    pub fn create(&self) -> Result<()> {
        let Some(project) = &self.project else { return create_private(&self.dir) };
        let mut owner = project.owner.lock();
        if owner.is_some() && self.dir.join(owner::NAME).exists() {
            return Ok(());
        }
        let (home, _lock) = lock_home()?;
        if let Some(owner) = &*owner {
            create_private(&self.dir)?;
            tracing::error!(
                "{} was removed while it was in use. Nothing is unmasked, and the store and the audit log are written \
                 again. Trust, approved pins, private homes, the agent's own copies of emptied files and its commits \
                 that had not landed are lost. Start the view again, and run `veilfs trust` if the policy needs it",
                shown(&self.dir)
            );
            return Owner { parts: Vec::new(), ..owner.clone() }.write(&self.dir);
        }
        *owner = Some(self.claim(&home, project)?);
        Ok(())
    }

    /// The search is made again here, under the lock, because another command may have started at the same time.
    fn claim(&self, home: &Path, Binding { root, id, .. }: &Binding) -> Result<Owner> {
        let (dir, found) = search::find(home, root, *id)?;
        if dir != self.dir {
            return Err(Error::new(
                ErrorKind::State,
                format!("the state of {} has just changed; try again", shown(root)),
            ));
        }
        let earlier = match found {
            Found::Own(earlier) => Some(earlier),
            Found::Alike(earlier) => {
                tracing::warn!(
                    "{} is a new directory with the files of the project last seen at {}, so it carries on with the \
                     state in {}",
                    shown(root),
                    shown(earlier.latest_path()),
                    shown(&dir)
                );
                set_approvals_aside(&dir)?;
                Some(earlier)
            }
            Found::Unrecorded if search::has_store(&dir) => None,
            Found::Unrecorded => {
                search::warn_of_related(home, root);
                None
            }
        };
        create_private(&dir)?;
        let mut owner = self.describe(root, *id, earlier.as_ref());
        let had = |part: &str| earlier.iter().flat_map(|earlier| &earlier.parts).any(|it| it == part);
        for (part, loss) in PARTS.iter().filter(|(part, _)| had(part) && !dir.join(part).exists()) {
            tracing::warn!("{} is missing, so {loss}", shown(dir.join(part)));
        }
        // Changed entries alone are left for `refresh`, so that a start does not wait for the disk.
        match earlier {
            Some(earlier) if earlier == (Owner { entries: earlier.entries.clone(), ..owner.clone() }) => {
                owner = earlier
            }
            _ => owner.write(&dir)?,
        }
        Ok(owner)
    }

    fn describe(&self, root: &Path, id: FileId, earlier: Option<&Owner>) -> Owner {
        let parts = PARTS.iter().filter(|(part, _)| self.dir.join(part).exists()).map(|(part, _)| (*part).into());
        Owner { parts: parts.collect(), ..Owner::describe(root, id, earlier) }
    }

    /// Brings the record up to date with the project's files, by which the project is recognised on new inodes.
    fn refresh(&self) -> Result<()> {
        self.create()?;
        let Some(project) = self.project.as_ref().filter(|_| self.check_project_is_in_place().is_ok()) else {
            return Ok(());
        };
        let _lock = lock_home()?;
        // The user may have given the state to another project meanwhile.
        let Some(earlier) = Owner::read(&self.dir)?.filter(|earlier| earlier.has_identity(project.id)) else {
            return Ok(());
        };
        let owner = self.describe(&project.root, project.id, Some(&earlier));
        if owner == earlier { Ok(()) } else { owner.write(&self.dir) }
    }

    /// A directory inside the state directory, created with mode 0700 if it is missing.
    pub fn subdir(&self, name: &str) -> Result<PathBuf> {
        self.create()?;
        let dir = self.dir.join(name);
        create_private(&dir)?;
        Ok(dir)
    }

    /// Where the audit log is, unless the user names another place.
    pub fn audit_log(&self) -> PathBuf {
        self.dir.join("audit.jsonl")
    }

    /// The mirror of the project's tree that holds the agent's own emptied files and `.git` directories.
    pub fn overlay(&self) -> Result<PathBuf> {
        self.subdir("overlay")
    }

    /// What each running task holds a shared lock on, so that its secrets are not pruned before it writes them.
    pub fn tasks_lock(&self) -> Result<File> {
        let dir = self.subdir("homes")?;
        File::open(&dir).context(|| format!("cannot open {}", shown(&dir)))
    }
}

fn identity(root: &Path) -> Result<FileId> {
    owner::identity(root).ok_or_else(|| Error::usage(format!("cannot open the project {}", shown(root))))
}

/// The error for a view whose project is no longer at `root`.
pub(crate) fn moved(root: &Path) -> Error {
    Error::failure(format!(
        "the project is no longer at {}. Its files are still served, but tasks and the landing of commits need its \
         path; start the view again from the project's new place",
        shown(root)
    ))
}

/// Gives the state directory `given` to the project at `root`. Any other state that the project has is kept, and then
/// belongs to no project.
pub(crate) fn adopt(root: &Path, given: &Path) -> Result<()> {
    let id = identity(root)?;
    let (home, _lock) = lock_home()?;
    let Some(dir) = search::all(&home).find(|dir| dir.is_dir() && resolved(dir) == resolved(given)) else {
        return Err(Error::usage(format!("{} is not one of the state directories in {}", shown(given), shown(&home))));
    };
    match search::find(&home, root, id) {
        Ok((present, Found::Own(_))) if present == dir => return Ok(()),
        Ok((present, Found::Own(owner))) => {
            owner.disowned().write(&present)?;
            tracing::info!("the project's state so far is kept in {}", shown(&present));
        }
        _ => {}
    }
    set_approvals_aside(&dir)?;
    Owner::describe(root, id, None).write(&dir)
}

fn set_approvals_aside(dir: &Path) -> Result<()> {
    let approvals: Vec<&str> = APPROVALS.into_iter().filter(|name| dir.join(name).exists()).collect();
    if approvals.is_empty() {
        return Ok(());
    }
    let set_aside = || {
        let aside = tempfile::Builder::new().prefix("set-aside-").tempdir_in(dir)?.keep();
        approvals.iter().try_for_each(|name| std::fs::rename(dir.join(name), aside.join(name)))?;
        io::Result::Ok(aside)
    };
    let aside = set_aside().context(|| format!("cannot set the approvals in {} aside", shown(dir)))?;
    tracing::warn!("trust and approved pins are set aside in {}; run `veilfs trust` to give them again", shown(aside));
    Ok(())
}

/// Creates the directory of every project's state, and keeps other commands from changing whose each state is.
fn lock_home() -> Result<(PathBuf, HomeLock)> {
    let home = home()?;
    create_private(&home)?;
    let file = File::open(&home).context(|| format!("cannot open {}", shown(&home)))?;
    // Some network filesystems cannot lock a directory. Commands that start at once still choose the same state there.
    let _ = file.lock();
    Ok((home, HomeLock(file)))
}

struct HomeLock(File);

impl Drop for HomeLock {
    fn drop(&mut self) {
        // A child that is between fork and exec shares the descriptor, and would keep the lock.
        let _ = self.0.unlock();
    }
}

/// The states of the same project in the other work trees of its repository.
pub(crate) fn of_other_work_trees(root: &Path) -> Vec<State> {
    work_trees::counterparts(root).unwrap_or_default().iter().filter_map(|dir| State::of(dir).ok()).collect()
}

/// Every project's state directory.
pub(crate) fn all() -> Result<impl Iterator<Item = PathBuf>> {
    Ok(search::all(&home()?))
}

/// Creates `dir` and its missing parents with mode 0700.
pub(crate) fn create_private(dir: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(|cause| {
        let fix = match cause.kind() {
            io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory => "move the file that is in its way elsewhere",
            _ => "check the owner and the mode of the directory above it, and the free space",
        };
        Error::new(ErrorKind::State, format!("cannot create {}: {cause}; {fix}", shown(dir)))
    })
}

/// The directory that holds every project's state.
pub(crate) fn home() -> Result<PathBuf> {
    Ok(xdg("XDG_STATE_HOME", ".local/state")?.join("veilfs"))
}

/// The user's own policy file, which need not exist.
pub(crate) fn user_config() -> Result<PathBuf> {
    Ok(xdg("XDG_CONFIG_HOME", ".config")?.join("veilfs/config.toml"))
}

fn xdg(variable: &str, below_home: &str) -> Result<PathBuf> {
    // The XDG specification says to ignore a relative value.
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(below_home)))
        .ok_or_else(|| Error::usage(format!("there is no home directory; set HOME or {variable}")))
}

/// `path` made absolute and free of symlinks, as far as it exists.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        (Err(_), Some(parent), Some(name)) => resolved(parent).join(name),
        _ => path,
    }
}
