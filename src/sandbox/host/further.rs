//! Opens the *further directories* of a sandbox, which `run --also` and `[sandbox] also` name.
//!
//! Each is a project in its own right, with its own policy, state and git shadow, and gets a view of its own. The
//! session joins these views: they write to one audit log, and each masks the known values of all.

use std::path::{Path, PathBuf};

use super::Places;
use crate::error::{Error, Result};
use crate::fuse::mountpoint;
use crate::project::Project;
use crate::text::shown;

/// Opens the directories that the policy names, and those that are `asked` for on the command line. `check` may
/// refuse one.
pub(super) fn open(
    project: &Project,
    places: &Places,
    asked: &[PathBuf],
    check: impl Fn(&Path) -> Result<()>,
) -> Result<Vec<Project>> {
    if !asked.is_empty() {
        project.policy.floor.check("sandbox.also", "--also")?;
    }
    let mut dirs = asked.to_vec();
    for place in &project.policy.sandbox.also {
        let found: Vec<_> = places.expand(place).into_iter().filter(|dir| dir.is_dir()).collect();
        if found.is_empty() {
            tracing::warn!("not serving {}: there is no such directory", shown(&place.0));
        }
        dirs.extend(found);
    }
    let mut roots = dirs.iter().map(|dir| Project::root(dir)).collect::<Result<Vec<_>>>()?;
    // What lies in the project is served already. The user's own config may well name the project itself.
    roots.retain(|root| !root.starts_with(&project.root));
    roots.sort();
    roots.dedup();
    let all = || roots.iter().chain([&project.root]);
    for root in &roots {
        check(root)?;
        // Through the outer view, the inner directory would show without its own policy.
        if let Some(inner) = all().find(|other| *other != root && other.starts_with(root)) {
            let (root, inner) = (shown(root), shown(inner));
            return Err(Error::usage(format!(
                "cannot serve {root} as well: it holds {inner}; name the directories beside that one, or make {root} \
                 the project"
            )));
        }
    }
    let further = roots.iter().map(|root| open_one(project, root)).collect::<Result<Vec<_>>>()?;
    if !further.is_empty() {
        // The git of one view must never be a program that the agent has put in another.
        crate::programs::remember_shared(all())?;
    }
    Ok(further)
}

fn open_one(project: &Project, root: &Path) -> Result<Project> {
    if let Some((at, _)) = mountpoint::view_around(root)? {
        return Err(Error::usage(format!("{} is a view already; name the real directory", shown(at))));
    }
    let mut further = Project::open(root, None, Some(&project.audit_log))?;
    further.warn_untrusted();
    further.policy.tighten_by(&project.policy, root)?;
    Ok(further)
}
