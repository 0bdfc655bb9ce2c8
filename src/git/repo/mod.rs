//! Reads and writes the two repositories. Nothing here decides what may cross between them.
//!
//! The real repository is trusted, and is changed only by git's own plumbing commands. The shadow is hostile input,
//! because the agent can write anything there. It is reached only through [`ShadowDir`], and git is never run on it.

pub mod command;
mod dir;
mod index;
mod objects;
mod owner;
mod real;
mod refs;
mod settings;
mod skeleton;
mod transfer;
mod trees;

use std::sync::Arc;

use super::format::Id;
use super::state::{IdMap, Submodules};
use crate::error::Result;

pub use command::GitProgram;
pub use dir::{OnChange, ShadowDir, patiently};
pub use index::IndexSnapshot;
pub use objects::{Found, Objects, Source};
pub use real::RealRepo;
pub use refs::{ShadowRefs, UNFINISHED};
pub use skeleton::{COPIED_CONFIG, REQUESTS};
pub use transfer::Transfer;
pub use trees::MAX_DEPTH;

/// A real repository and its shadow.
pub struct Repos {
    pub real: RealRepo,
    pub shadow: ShadowRepo,
    pub submodules: Submodules,
}

/// The shadow's files, and a reader for its objects.
pub struct ShadowRepo {
    pub dir: Arc<ShadowDir>,
    pub objects: Objects,
}

impl ShadowRepo {
    /// Returns the tree that the agent sees for `commit`, or the empty tree if there is no commit.
    pub fn tree_of(&mut self, commit: Option<Id>, id_map: &IdMap) -> Result<Id> {
        let Some(commit) = commit else { return Ok(self.objects.empty_tree) };
        id_map.commits.get(&commit).map_or_else(|| Ok(self.objects.commit(commit)?.tree), |known| Ok(known.tree))
    }
}
