//! What `veilfs review` and the end of a session say about git: the held changes, and the work that stays in the view.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FileType;

use super::exchange::{Exchange, work_trees};
use super::registry::Registry;
use super::repo::{COPIED_CONFIG, RealRepo};
use super::state::{self, Held, Ledger, RecordDir};
use crate::backing::{self, Tree};
use crate::error::{Context, Error, Result};
use crate::mask::{Masker, is_git_path};
use crate::project::Project;
use crate::text::shown;

/// Work of the agent's that no branch of the project has, and that there is nothing to decide about.
pub(crate) struct Leftover {
    /// The repository's `.git`, relative to the project.
    pub path: PathBuf,
    pub text: String,
}

fn held_in(records: &RecordDir) -> Result<Vec<Held>> {
    Ok(state::load::<Ledger>(&records.ledger)?.holds.into_iter().map(|hold| hold.held).collect())
}

/// Returns the changes that wait for review.
pub(crate) fn held(project: &Project) -> Result<Vec<Held>> {
    Ok(RecordDir::all(project).iter().map(held_in).collect::<Result<Vec<_>>>()?.concat())
}

/// The file that says under which id `veilfs review` last listed each branch.
fn listed_file(project: &Project) -> PathBuf {
    RecordDir::of(project, Path::new("")).path.join("listed.json")
}

/// A damaged list is no worse than none, and the next listing replaces it.
fn listed(project: &Project) -> BTreeMap<String, String> {
    state::load(&listed_file(project)).unwrap_or_default()
}

/// Remembers the held changes that the user is being shown, each by its branch and id.
pub(crate) fn note_listed(project: &Project, ids: BTreeMap<String, String>) -> Result<()> {
    if ids == listed(project) { Ok(()) } else { state::save(&listed_file(project), &ids) }
}

/// Refuses to go on if `branch`, which the user has named without an id, holds another change than was last listed.
pub(crate) fn check_listed(project: &Project, branch: &str, id: &str) -> Result<()> {
    if listed(project).get(branch).is_some_and(|shown| shown != id) {
        let message = format!("what is held on {branch} has changed since it was shown; run `veilfs review` again");
        return Err(Error::failure(message));
    }
    Ok(())
}

/// Lands a held change or sets it aside, and says what it did.
pub(crate) fn settle(project: &Project, masker: Arc<Masker>, id: &str, accepts: bool) -> Result<String> {
    let has_it = |records: &RecordDir| held_in(records).is_ok_and(|all| all.iter().any(|held| held.id == id));
    let records = RecordDir::all(project).into_iter().find(has_it);
    let records = records.ok_or_else(|| Error::usage(format!("nothing is held as {}", shown(id))))?;
    let (registry, place) = (Registry::new(project, [])?, &records.place);
    let is_there = place.as_os_str().is_empty() || masker.tree().stat(&place.join(".git")).is_ok();
    let root: PathBuf = project.root.join(place).components().collect();
    let real = is_there.then(|| RealRepo::find(registry.program.clone(), &root)).transpose()?.flatten();
    let real = real.ok_or_else(|| Error::failure(format!("{} has no repository", shown(&root))))?;
    // This process has no view to tell. The views of running sessions hear of any change through fanotify.
    let dir = registry.shadow_dir(&records, Arc::new(|_| {}))?;
    let said = Exchange::open(project, masker, real, records, dir)?.locked(|exchange| exchange.decide(id, accepts))?;
    note_listed(project, listed(project).into_iter().filter(|(_, shown)| shown != id).collect()).map(|()| said)
}

/// Returns the agent's work that stays in the view.
pub(crate) fn leftovers(project: &Project, masker: &Masker) -> Result<Vec<Leftover>> {
    let (registry, overlay) = (Registry::new(project, [])?, project.state.overlay()?);
    let mut found = Vec::new();
    for place in repositories_in(&overlay)? {
        let records = RecordDir::of(project, &place);
        let (dir, mut texts) = (registry.shadow_dir(&records, Arc::new(|_| {}))?, Vec::new());
        if dir.has(COPIED_CONFIG) && records.ledger.exists() {
            texts = state::load::<Ledger>(&records.ledger)?.left;
            texts.extend(dir.operation(Path::new("")).map(|name| format!("the agent has not finished a {name}")));
            texts.extend(work_trees(&dir).into_iter().map(|tree| match tree.inside {
                Some(inside) => format!(
                    "the agent has a work tree in {}, which your git ignores; its commits land on its branch",
                    shown(inside)
                ),
                None => format!(
                    "the agent has a work tree outside the project, at {}; its commits land on its branch, but a file \
                     that it has not committed is lost if that directory ends with the sandbox",
                    shown(tree.recorded)
                ),
            }));
        } else if masker.tree().stat(&place).is_ok() && dir.branches().is_ok_and(|refs| refs.len() > 1) {
            texts.push(format!(
                "the agent made this repository, and only the view has its commits; `git fetch {} BRANCH` gets them, \
                 with placeholders for any secrets",
                shown(overlay.join(dir.in_project("")))
            ));
        }
        let masked = |text: String| String::from_utf8_lossy(&masker.known.engine().mask(text.as_bytes())).into_owned();
        found.extend(texts.into_iter().map(|text| Leftover { path: dir.in_project(""), text: masked(text) }));
    }
    Ok(found)
}

/// Returns the directories of the overlay that have a `.git` directory.
fn repositories_in(overlay: &Path) -> Result<Vec<PathBuf>> {
    let tree = Tree::at(overlay).context(|| format!("cannot open {}", shown(overlay)))?;
    let (mut found, mut dirs) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        let entries = tree.open_dir(&dir).and_then(backing::list).unwrap_or_default();
        for entry in entries.into_iter().filter(|entry| entry.kind == FileType::Directory) {
            if is_git_path(Path::new(&entry.name)) { found.push(dir.clone()) } else { dirs.push(dir.join(entry.name)) }
        }
    }
    found.sort();
    Ok(found)
}
