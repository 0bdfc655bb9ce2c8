//! Keeps what the agent builds from passing for the user's own build.
//!
//! The agent's tools see placeholders and emptied files, so what they make is wrong for the user. A masked file has its
//! real size and time, so the user's tools would take those outputs for fresh. There are three answers.
//!
//! - `private` gives the agent cache directories of its own, so that most outputs never reach the project.
//! - `sources` makes each protected file that the agent has read newer than all that it writes, for tools outside only.
//! - `literals` finds the files that the agent has left with a placeholder in them, so that the user hears of them.

pub(crate) mod literals;
mod private;
mod record;
mod sources;
mod tools;
mod tracked;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backing::Tree;
use crate::error::{Context, Result};
use crate::project::Project;
use crate::text::shown;
use literals::Literals;
pub(crate) use private::PrivateDirs;
pub(crate) use sources::Origin;
use sources::Sources;
use tracked::Tracked;

/// The three parts, for one session.
pub(crate) struct Builds {
    pub private: PrivateDirs,
    /// The directory in the state that holds this session's private directories, at their paths in the project.
    pub private_tree: Tree,
    pub private_at: PathBuf,
    pub sources: Sources,
    pub literals: Literals,
    pub tracked: Arc<Tracked>,
}

impl Builds {
    /// Sessions with the same `user` share their private directories. Nothing in those is masked, so a session that
    /// sees real values must never have the same `user` as one that does not.
    pub fn open(project: &Project, user: &str, read_only: bool) -> Result<Self> {
        let tracked = Arc::new(Tracked::new(project));
        let private_at = crate::state::resolved(&project.state.subdir(&format!("private/{user}"))?);
        let private_tree = || open(&private_at);
        Ok(Self {
            private: PrivateDirs::new(project, tracked.clone(), (!read_only).then(private_tree).transpose()?)?,
            private_tree: private_tree()?,
            private_at,
            sources: Sources::open(project, tracked.clone())?,
            literals: Literals::open(project, read_only)?,
            tracked,
        })
    }

    /// Learns that the agent has renamed a file or a directory of the project.
    pub fn moved(&self, from: &Path, to: &Path, is_dir: bool) {
        if is_dir {
            self.private.moved(from, to);
        }
        self.sources.moved(from, to);
        self.literals.moved(from, to);
    }
}

fn open(dir: impl AsRef<Path>) -> Result<Tree> {
    Tree::at(dir.as_ref()).context(|| format!("cannot open {}", shown(dir.as_ref())))
}

/// Where `path` is after `from` has been renamed to `to`, if the rename has moved it.
fn after_move(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.join(path.strip_prefix(from).ok()?).components().collect())
}

/// Moves the entries at and below `from` to their places below `to`, and returns their new paths.
fn move_entries<T>(entries: &mut BTreeMap<PathBuf, T>, from: &Path, to: &Path) -> Vec<PathBuf> {
    let below = entries.range(from.to_owned()..).map_while(|(old, _)| Some((old.clone(), after_move(old, from, to)?)));
    let moves: Vec<_> = below.collect();
    let moved = |(old, new): (PathBuf, PathBuf)| {
        let entry = entries.remove(&old)?;
        entries.insert(new.clone(), entry);
        Some(new)
    };
    moves.into_iter().filter_map(moved).collect()
}
