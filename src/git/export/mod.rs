//! The way out: brings the shadow up to date with the real repository, masking everything on the way.
//!
//! - `history` copies commits, trees, blobs and tags, and `install` writes them to the shadow.
//! - `refs` and `index` then move the shadow's refs and index after the real ones, unless the agent has moved them.
//! - `settings` makes an empty shadow, and copies the safe part of the user's configuration.
//! - `learn` tells the masker about the secrets that the history holds.
//! - `rebuild` starts again when the policy or the known values change, and `carry` takes the agent's work along.

mod carry;
mod history;
mod index;
mod install;
mod learn;
mod rebuild;
mod refs;
mod settings;

use std::path::PathBuf;

use rustc_hash::FxHashSet;

use super::format::Id;
use super::masking::Masking;
use super::pace::Pace;
use super::repo::{RealRepo, Repos, ShadowRepo};
use super::state::{IdMap, IndexStamp, Ledger, RecordDir, Records};

use install::Batch;

/// What exporting remembers from one step to the next. It lasts as long as the process.
#[derive(Default)]
pub struct Progress {
    /// Objects that a real branch points at although they are not commits.
    no_commits: FxHashSet<Id>,
    /// Identifies the version of the real index that the shadow's index last caught up with.
    index_stamp: IndexStamp,
    /// The masker's fingerprint when this process began to mask for the current generation.
    masked_with: Option<u64>,
    /// The loose objects that have been written since the last rebuild began, until its old objects are retired.
    installed: Option<FxHashSet<PathBuf>>,
}

/// Exports during one step. The objects that it gathers reach the shadow only when it calls `install`.
pub struct Exporter<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    id_map: &'a mut IdMap,
    ledger: &'a mut Ledger,
    record_dir: &'a RecordDir,
    masking: &'a Masking,
    pace: &'a mut Pace,
    progress: &'a mut Progress,
    batch: Batch,
}

impl<'a> Exporter<'a> {
    pub fn new(
        Repos { real, shadow }: &'a mut Repos,
        Records { dir, id_map, ledger }: &'a mut Records,
        masking: &'a Masking,
        pace: &'a mut Pace,
        progress: &'a mut Progress,
    ) -> Self {
        Self { real, shadow, id_map, ledger, record_dir: dir, masking, pace, progress, batch: Batch::default() }
    }

    /// Whether the masker's rules and known values are still those that this process has masked the shadow with.
    pub fn masker_is_unchanged(&self) -> bool {
        self.progress.masked_with == Some(self.masking.masker.fingerprint())
    }
}
