//! The way in: makes real commits from the agent's, and collects the reasons why the user should see them first.
//!
//! `commits` rebuilds each commit on its real parent, `restore` puts the real values back into its blobs, and
//! `objection` lists what can make a change wait for review. Moving the real refs afterwards is the job of `land`.

mod commits;
mod objection;
mod restore;

use super::masking::Masking;
use super::repo::{RealRepo, ShadowRepo};
use super::state::{Fact, IdMap};

pub use commits::Rebuilt;
pub use objection::{Objection, Objections, Review};

/// Makes real commits from the agent's. It moves no ref.
pub struct Importer<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    id_map: &'a mut IdMap,
    masking: &'a Masking,
    objections: &'a mut Objections,
    /// What the id map must record if the commits land.
    facts: Vec<Fact>,
}

impl<'a> Importer<'a> {
    pub fn new(
        real: &'a mut RealRepo,
        shadow: &'a mut ShadowRepo,
        id_map: &'a mut IdMap,
        masking: &'a Masking,
        objections: &'a mut Objections,
    ) -> Self {
        Self { real, shadow, id_map, masking, objections, facts: Vec::new() }
    }
}
