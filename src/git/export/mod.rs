//! The way out: brings the shadow up to date with the real repository, masking everything on the way.
//!
//! - `walk` chooses commits, `history` copies them and their tags, `trees` copies their content, and `install` writes
//!   all that to the shadow.
//! - `refs` and `index` then move the shadow's refs and index after the real ones, unless the agent has moved them.
//! - `settings` makes an empty shadow, and copies the safe part of the user's configuration. `hooks` copies the hooks.
//! - `unfinished` ends a rebase or merge of the agent's that the user's work has overtaken.
//! - `learn` tells the masker about the secrets that the history holds.
//! - `rebuild` starts again when the policy or the known values change, and `carry` takes the agent's work along.

mod carry;
mod history;
mod hooks;
mod index;
mod install;
mod learn;
mod rebuild;
mod refs;
mod settings;
mod trees;
mod unfinished;
mod walk;

use rustc_hash::FxHashSet;

use super::format::{Id, Refs};
use super::masking::Masking;
use super::pace::Pace;
use super::repo::{RealRepo, Repos, ShadowRepo};
use super::state::{IdMap, IndexStamp, Ledger, RecordDir, Records, Submodules};

use install::Batch;
pub use rebuild::LAYOUT;

/// What exporting remembers from one step to the next. It lasts as long as the process.
#[derive(Default)]
pub struct Progress {
    /// Is called once the first history has given its known values, which is long before it has been masked.
    pub on_learnt: Option<OnLearnt>,
    /// Objects that cannot be exported as commits: those of another type, and commits whose files a partial clone lacks.
    pub no_commits: FxHashSet<Id>,
    /// The real refs when `no_commits` was last emptied.
    refs_then: Refs,
    /// Whether exporting has found that what the current generation already holds must change.
    is_outdated: bool,
    /// A hash of the settings and hooks that were last exported.
    settings: u64,
    /// Identifies the version of the real index that the shadow's index last caught up with.
    index_stamp: IndexStamp,
    /// The masker's fingerprint when this process began to mask for the current generation.
    masked_with: Option<u64>,
}

pub type OnLearnt = Box<dyn FnOnce() + Send + Sync>;

impl Progress {
    /// Whether this process has yet to export the settings, and so to check that it can.
    pub fn is_unchecked(&self) -> bool {
        self.settings == 0
    }
}

/// Exports during one step. The objects that it gathers reach the shadow only when it calls `install`.
pub struct Exporter<'a> {
    real: &'a mut RealRepo,
    shadow: &'a mut ShadowRepo,
    submodules: &'a mut Submodules,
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
        Repos { real, shadow, submodules }: &'a mut Repos,
        Records { dir, id_map, ledger }: &'a mut Records,
        masking: &'a Masking,
        pace: &'a mut Pace,
        progress: &'a mut Progress,
    ) -> Self {
        Self {
            real,
            shadow,
            submodules,
            id_map,
            ledger,
            record_dir: dir,
            masking,
            pace,
            progress,
            batch: Batch::default(),
        }
    }

    /// Whether the masker's rules and known values are still those that this process has masked the shadow with.
    pub fn masker_is_unchanged(&self) -> bool {
        self.progress.masked_with == Some(self.masking.masker.fingerprint())
    }
}
