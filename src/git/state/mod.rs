//! What the exchange remembers between steps and between sessions, in the project's state directory.
//!
//! The [`IdMap`] says which shadow object stands for which real one. The [`Ledger`] says where the refs of the two
//! repositories last agreed, and what is held. The *seen index* is the real index as it last crossed to the shadow. All
//! of them are written only while the exchange's lock is held.

mod file;
mod id_map;
mod ledger;

use std::fs::{self, File};
use std::path::PathBuf;

use super::format::Index;
use crate::error::{Context, Result};
use crate::project::Project;
use crate::state::create_private;
use crate::text::shown;

pub use file::{load, replace, save};
pub use id_map::{Exported, Fact, IdMap, Written};
pub use ledger::{Held, Hold, IndexStamp, Ledger};

const SEEN_INDEX: &str = "index.json";

/// The records that are kept in memory during a step, and the directory that they come from.
pub struct Records {
    pub dir: RecordDir,
    pub id_map: IdMap,
    pub ledger: Ledger,
}

/// The directory of one shadow's records.
pub struct RecordDir {
    pub path: PathBuf,
    pub ledger: PathBuf,
    pub scratch: PathBuf,
    /// Where the agent's objects and repositories go when they leave the view. Nothing there is read again.
    pub attic: PathBuf,
}

impl RecordDir {
    /// Names the directory without creating it.
    pub fn of(project: &Project) -> Self {
        let path = project.state.dir().join("git");
        Self { ledger: path.join("ledger.json"), scratch: path.join("stage"), attic: path.join("attic"), path }
    }

    /// Creates the directory. The records are empty until the exchange takes its lock and loads them.
    pub fn open(self) -> Result<Records> {
        create_private(&self.path)?;
        Ok(Records { id_map: IdMap::at(self.path.join("journal.jsonl")), ledger: Ledger::default(), dir: self })
    }

    /// Opens an empty file that exists only to be locked.
    pub fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        File::options().create(true).append(true).open(&path).context(|| format!("cannot open {}", shown(&path)))
    }

    /// Reads the real index as it was when the shadow's index last caught up with it.
    pub fn seen_index(&self) -> Result<Index> {
        file::load(&self.path.join(SEEN_INDEX))
    }

    pub fn save_seen_index(&self, index: &Index) -> Result<()> {
        file::save(&self.path.join(SEEN_INDEX), index)
    }

    pub fn forget_seen_index(&self) {
        let _ = fs::remove_file(self.path.join(SEEN_INDEX));
    }
}
