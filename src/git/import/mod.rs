//! The way in: makes real commits from the agent's, and collects the reasons why the user should see them first.
//!
//! `commits` rebuilds each commit on its real parent, `restore` puts the real values back into its blobs, and `unseen`
//! finds the changes that belong in it although the agent could not make them. `objection` lists what can make a change
//! wait for review. Nothing reaches the real repository until `write` is called. Moving the refs is the job of `land`.

mod commits;
mod objection;
mod restore;
mod unseen;
mod write;

use super::format::{Commit, Id, ShadowId, TreePath};
use super::masking::Masking;
use super::repo::{RealRepo, ShadowRepo};
use super::state::{IdMap, Large, Submodules};

pub use objection::{Objection, Objections};

/// The real commits for a line of the agent's commits. Their objects are still unwritten.
pub struct Rebuilt {
    pub tip: Id,
    /// The commits of the real repository that the new ones are based on.
    pub bases: Vec<Id>,
    made: Made,
}

/// What has been made from the agent's objects, each with the agent's object.
#[derive(Default)]
struct Made {
    /// The commits, parents first.
    commits: Vec<(Id, Commit, ShadowId)>,
    blobs: Vec<(TreePath, Id, ShadowId)>,
    /// The files for LFS, each with the scratch file that holds its real content.
    large: Vec<(Large, std::path::PathBuf)>,
}

/// Makes real commits from the agent's. It moves no ref.
pub struct Importer<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    submodules: &'a mut Submodules,
    id_map: &'a mut IdMap,
    masking: &'a Masking,
    objections: &'a mut Objections,
    made: Made,
}

impl<'a> Importer<'a> {
    pub fn new(
        real: &'a mut RealRepo,
        shadow: &'a mut ShadowRepo,
        submodules: &'a mut Submodules,
        id_map: &'a mut IdMap,
        masking: &'a Masking,
        objections: &'a mut Objections,
    ) -> Self {
        Self { real, shadow, submodules, id_map, masking, objections, made: Made::default() }
    }
}
