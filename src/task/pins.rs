//! Checks a task's pinned files.
//!
//! A task gets real secrets, so an agent that could edit the task's script could steal them. The policy therefore
//! *pins* such files. The task starts only if they are as the user approved them, and it is killed if one changes while
//! it runs. The approved hashes are kept in `pins/NAME` in the project's state directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde::{Deserialize, Serialize};

use super::secrets;
use crate::backing::{self, OWN_SUFFIX, Tree};
use crate::error::{Context, Error, Result};
use crate::policy::paths::Cover;
use crate::policy::sandbox::{Name, Place};
use crate::policy::tasks::Task;
use crate::project::Project;
use crate::sandbox::Places;
use crate::state::{self, State};
use crate::text::{count, shown};

const VERSION: u32 = 1;

/// What the user has approved: the hash of each pinned file, under the name by which messages show that file.
#[derive(Default, Serialize, Deserialize)]
struct Approval {
    version: u32,
    files: BTreeMap<String, String>,
}

pub(super) struct Pins<'a> {
    pub project: &'a Project,
    pub places: &'a Places,
    pub name: &'a Name,
    pub task: &'a Task,
}

/// Notices changes to the pinned files. It holds an inotify descriptor, and each file's stamp from when the watch
/// began.
pub(super) struct Watch {
    pub events: OwnedFd,
    stamps: Vec<(PathBuf, Stamp)>,
}

/// A file's inode number and ctime. These are compared in place of the content, because content can be changed and
/// quickly put back, and a ctime cannot.
type Stamp = (u64, i64, i64);

impl Pins<'_> {
    /// Returns the paths that the policy pins, and the editable project files that the task's secrets come from.
    fn pinned_paths(&self) -> Vec<PathBuf> {
        // As in [paths], a leading / stands for the project.
        let listed = self.task.pinned.iter().flat_map(|place| self.places.expand(&Place(format!("./{}", place.0))));
        let agent_can_edit = |file: &PathBuf| {
            let verdict = self.project.policy.paths.verdict(self.relative(file), false);
            verdict.cover == Cover::Visible && verdict.read_only.is_none()
        };
        let sources = secrets::project_files(self.project, self.places, self.task).into_iter().filter(agent_can_edit);
        listed.chain(sources).collect()
    }

    fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(self.project.state.dir()).or_else(|_| path.strip_prefix(&self.project.root)).unwrap_or(path)
    }

    /// Returns every pinned file and directory, with all that is below them. No symlink is followed.
    fn entries(&self) -> Result<BTreeMap<PathBuf, Metadata>> {
        let mut entries = BTreeMap::new();
        for top in self.pinned_paths() {
            if let Some(link) = top.ancestors().find(|path| path.is_symlink()) {
                let link = shown(self.relative(link));
                return Err(Error::failure(format!("the pinned path {link} is a symlink; pin what it leads to")));
            }
            for entry in ignore::WalkBuilder::new(&top).standard_filters(false).build().filter(|_| top.exists()) {
                let found = entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path())));
                let (metadata, path) =
                    found.context(|| format!("cannot read the pinned {}", shown(self.relative(&top))))?;
                entries.insert(path, metadata);
            }
        }
        entries.extend(self.private_copies()?.into_iter().filter(|(_, metadata)| !metadata.is_dir()));
        Ok(entries)
    }

    /// Returns the private copies that the agent has written in place of emptied files, and their directories. They are
    /// not in the project, but the task sees them, and a `.env` among them could set its environment. So they count as
    /// pinned for every task that pins anything.
    fn private_copies(&self) -> Result<Vec<(PathBuf, Metadata)>> {
        let mut walk = ignore::WalkBuilder::new(self.project.state.overlay()?);
        let is_copy = |name: &str| name != ".git" && !name.ends_with(OWN_SUFFIX);
        walk.standard_filters(false).filter_entry(move |entry| is_copy(&entry.file_name().to_string_lossy()));
        let found = walk.build();
        let found = found.map(|entry| entry.and_then(|entry| Ok((entry.path().to_owned(), entry.metadata()?))));
        found.collect::<Result<_, _>>().context(|| "cannot read the agent's own emptied files")
    }

    fn hashes(&self) -> Result<BTreeMap<String, String>> {
        let overlay = self.project.state.overlay()?;
        let files = self.entries()?.into_iter().filter(|(_, metadata)| !metadata.is_dir());
        files
            .map(|(path, metadata)| {
                let (name, top) = match path.strip_prefix(&overlay) {
                    Ok(copy) => (format!("the agent's own {}", shown(copy)), &overlay),
                    Err(_) => (shown(self.relative(&path)), &self.project.root),
                };
                let hash = hash(self.relative(&path), top, &path, &metadata)
                    .context(|| format!("cannot read the pinned {name}"))?;
                Ok((name, hash))
            })
            .collect()
    }

    fn record(&self) -> PathBuf {
        self.project.state.dir().join("pins").join(&self.name.0)
    }

    /// Returns the approval, or says why there is none.
    fn approved(&self) -> Result<Approval, String> {
        self.approved_in(&self.project.state)
    }

    /// The approvals in the other work trees of the repository, which hold here for the same files.
    fn approved_elsewhere(&self) -> Vec<Approval> {
        state::of_other_work_trees(&self.project.root).iter().filter_map(|state| self.approved_in(state).ok()).collect()
    }

    fn approved_in(&self, state: &State) -> Result<Approval, String> {
        let lost =
            |why: &str| format!("the approval of its pinned files is lost, since {} {why}", shown(self.record()));
        let file = state.dir().join("pins").join(&self.name.0);
        let record = if state.has_own_approvals() { std::fs::read(file) } else { Err(io::ErrorKind::NotFound.into()) };
        let record = record.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => "its pinned files have not been approved".into(),
            _ => lost(&format!("cannot be read ({cause})")),
        })?;
        let mut approval: Approval = serde_json::from_slice(&record).map_err(|_| lost("is damaged"))?;
        // Earlier releases also pinned the notes that veilfs keeps beside private copies, which no task can see.
        approval.files.retain(|name, _| !name.ends_with(OWN_SUFFIX));
        if approval.version == VERSION { Ok(approval) } else { Err(lost("is from a later release")) }
    }

    /// Lists the files that differ from the approval, for a message. Hidden files are counted but not named.
    fn changed(&self, approved: &Approval, now: &BTreeMap<String, String>) -> Option<String> {
        let names: BTreeSet<_> = approved.files.keys().chain(now.keys()).collect();
        let changed: Vec<_> = names.into_iter().filter(|name| approved.files.get(*name) != now.get(*name)).collect();
        let visible =
            |name: &&&String| self.project.policy.paths.verdict(Path::new(name), false).cover != Cover::Hidden;
        let mut named: Vec<_> = changed.iter().filter(visible).take(5).map(|name| (*name).clone()).collect();
        if named.len() < changed.len() {
            named.push(count(changed.len() - named.len(), "other file"));
        }
        (!named.is_empty()).then(|| named.join(", "))
    }

    /// Fails unless the files are as they were approved. Returns a watch on them, or `None` if nothing is pinned.
    pub fn check(&self) -> Result<Option<Watch>> {
        if self.task.pinned.is_empty() && self.pinned_paths().is_empty() {
            return Ok(None);
        }
        // The watch starts before the files are hashed, so that no change can fall between the two.
        let watch = self.watch()?;
        let (now, mut others) = (self.hashes()?, self.approved_elsewhere());
        if others.iter().any(|other| other.files == now) {
            return Ok(Some(watch));
        }
        let what = match self.approved().or_else(|why| others.pop().ok_or(why)) {
            Err(why) => why,
            Ok(approved) => match self.changed(&approved, &now) {
                Some(changed) => format!("{changed} changed since the user approved it"),
                None => return Ok(Some(watch)),
            },
        };
        Err(self.refusal("cannot start", &what))
    }

    pub fn refusal(&self, verb: &str, what: &str) -> Error {
        let name = &self.name.0;
        Error::failure(format!(
            "the task {name} {verb}: {what}. After a look at them, the user can run `veilfs task --approve {name}` \
             outside the sandbox"
        ))
    }

    fn watch(&self) -> Result<Watch> {
        let events = inotify::init(CreateFlags::CLOEXEC).context(|| "cannot watch the pinned files")?;
        self.add_watches(&events)?;
        Ok(Watch { events, stamps: stamps(self.entries()?) })
    }

    /// Watches each directory in which a pinned file is or could appear.
    fn add_watches(&self, events: &OwnedFd) -> Result<()> {
        let entries = self.entries()?;
        // Each leading part of a pattern is watched too, since `packages/*/package.json` can gain a file in any
        // package.
        let parts = self.task.pinned.iter().flat_map(|place| Path::new(&place.0).ancestors());
        let listed = parts.flat_map(|part| self.places.expand(&Place(format!("./{}", part.display()))));
        let paths: Vec<_> = listed.chain(entries.keys().cloned()).collect();
        let within = |dir: &&Path| dir.starts_with(&self.project.root);
        let copies = self.private_copies()?;
        let pinned = paths.iter().flat_map(|path| path.ancestors().take_while(within));
        let dirs: BTreeSet<_> = pinned.chain(copies.iter().map(|(path, _)| path.as_path())).collect();
        let changes =
            WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        // The files themselves are watched too, because a write through another hard link raises no event on this
        // directory.
        for path in dirs.into_iter().filter(|path| path.exists()) {
            inotify::add_watch(events, path, changes | WatchFlags::DONT_FOLLOW)
                .context(|| "cannot watch the pinned files")?;
        }
        Ok(())
    }

    /// Whether a pinned file has been touched since `watch` began.
    pub fn touched(&self, watch: &Watch) -> bool {
        !self
            .add_watches(&watch.events)
            .and_then(|()| self.entries())
            .is_ok_and(|entries| stamps(entries) == watch.stamps)
    }

    fn approve(&self) -> Result<Option<String>> {
        if self.task.pinned.is_empty() && self.pinned_paths().is_empty() {
            return Ok(None);
        }
        let files = self.hashes()?;
        let mut line = format!("task {}: approved {}", self.name.0, count(files.len(), "pinned file"));
        if let Some(changed) = self.approved().ok().and_then(|before| self.changed(&before, &files)) {
            line += &format!(" (changed: {changed})");
        }
        for missing in self.pinned_paths().iter().filter(|top| !top.exists()) {
            line += &format!("; {} does not exist, and must stay so", shown(self.relative(missing)));
        }
        self.project.state.subdir("pins")?;
        let approval = Approval { version: VERSION, files };
        let write = || io::Result::Ok(backing::replace(&self.record(), &serde_json::to_vec(&approval)?, 0o600)?);
        write().context(|| format!("cannot write {}", shown(self.record())))?;
        Ok(Some(line))
    }
}

fn stamps(entries: BTreeMap<PathBuf, Metadata>) -> Vec<(PathBuf, Stamp)> {
    entries.into_iter().map(|(path, found)| (path, (found.ino(), found.ctime(), found.ctime_nsec()))).collect()
}

/// Hashes the file at `path`, which lies below `top`. Two different paths may be shown alike in the approval, so the
/// hash also covers the exact bytes of `name`.
fn hash(name: &Path, top: &Path, path: &Path, metadata: &Metadata) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(name.as_os_str().as_encoded_bytes()).update(&[0, metadata.is_file().into()]);
    if metadata.is_file() {
        hasher.update_reader(Tree::at(top)?.known_file(path.strip_prefix(top).unwrap_or(path), OFlags::RDONLY)?)?;
    } else if metadata.is_symlink() {
        hasher.update(path.read_link()?.as_os_str().as_encoded_bytes());
    }
    Ok(hasher.finalize().to_string())
}

/// Approves every task's pinned files as they are now, and says what it did.
pub(crate) fn approve(project: &Project) -> Result<Vec<String>> {
    let names = project.policy.tasks.tasks.keys();
    names.filter_map(|name| approve_one(project, &name.0).transpose()).collect()
}

/// Approves one task's pinned files, and returns a line that says so, or `None` if the task pins nothing.
pub(crate) fn approve_one(project: &Project, name: &str) -> Result<Option<String>> {
    let (name, task) = project.policy.task(name)?;
    Pins { project, places: &Places::new(&project.root)?, name, task }.approve()
}
