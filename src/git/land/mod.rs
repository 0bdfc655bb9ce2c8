//! Lands the agent's changes: moves the real branches, `HEAD` and index after the shadow's.
//!
//! `branches` decides for each ref whether it can move, and moves it. A change that cannot land is *held*: `hold`
//! describes it for `veilfs review`, and carries out what the user decides. Landing never writes a file of the work
//! tree, because the agent's git has already done that through the view.

mod branches;
mod hold;

use super::import::{Importer, Objections, Review};
use super::masking::Masking;
use super::repo::{RealRepo, Repos, ShadowRepo};
use super::state::{IdMap, Ledger, RecordDir, Records};

/// Lands changes during one step, or carries out one decision of the user's.
pub struct Lander<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    id_map: &'a mut IdMap,
    ledger: &'a mut Ledger,
    record_dir: &'a RecordDir,
    masking: &'a Masking,
    /// The objections to the ref that is being landed.
    objections: Objections,
    /// What the user must be told about the effects of a decision.
    remarks: Vec<String>,
}

impl<'a> Lander<'a> {
    pub fn new(Repos { real, shadow }: &'a mut Repos, records: &'a mut Records, masking: &'a Masking) -> Self {
        let (Records { dir, id_map, ledger }, objections) = (records, Objections::new(Review::Pending));
        Self { real, shadow, id_map, ledger, record_dir: dir, masking, objections, remarks: Vec::new() }
    }

    fn importer(&mut self) -> Importer<'_> {
        Importer::new(self.real, self.shadow, self.id_map, self.masking, &mut self.objections)
    }
}
