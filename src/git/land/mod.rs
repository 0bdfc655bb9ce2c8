//! Lands the agent's changes: moves the real branches, `HEAD` and index after the shadow's.
//!
//! `branches` decides for each ref whether it can move, and moves it. A change that cannot land is *held*: `describe`
//! words it for `veilfs review`, and `hold` records it and carries out what the user decides. `aside` copies stashes and
//! tags, which move nothing of the user's. Landing never writes a file of the work tree, because the agent's git has
//! already done that through the view.

mod aside;
mod branches;
mod describe;
mod hold;

use super::import::{Importer, Objections};
use super::masking::Masking;
use super::repo::{RealRepo, Repos, ShadowRepo};
use super::state::{Hold, IdMap, Ledger, RecordDir, Records, Submodules};

/// Lands changes during one step, or carries out one decision of the user's.
pub struct Lander<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    submodules: &'a mut Submodules,
    id_map: &'a mut IdMap,
    ledger: &'a mut Ledger,
    record_dir: &'a RecordDir,
    masking: &'a Masking,
    /// The objections to the ref that is being landed.
    objections: Objections,
    /// The hold that the user has accepted. Only the objections that it showed are overruled.
    accepted: Option<Hold>,
    /// What the user must be told about the effects of a decision.
    remarks: Vec<String>,
}

/// Why a change has not landed.
enum Stop {
    /// There are objections that the user has not overruled.
    Objected,
    Failed(crate::Error),
}

impl From<crate::Error> for Stop {
    fn from(error: crate::Error) -> Self {
        Self::Failed(error)
    }
}

type Landing<T = ()> = Result<T, Stop>;

impl<'a> Lander<'a> {
    pub fn new(
        Repos { real, shadow, submodules }: &'a mut Repos,
        records: &'a mut Records,
        masking: &'a Masking,
    ) -> Self {
        let (Records { dir: record_dir, id_map, ledger }, (objections, accepted, remarks)) =
            (records, Default::default());
        Self { real, shadow, submodules, id_map, ledger, record_dir, masking, objections, accepted, remarks }
    }

    fn importer(&mut self) -> Importer<'_> {
        Importer::new(self.real, self.shadow, self.submodules, self.id_map, self.masking, &mut self.objections)
    }
}
