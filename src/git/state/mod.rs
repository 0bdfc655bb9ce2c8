//! What the exchange remembers between steps and between sessions, in the project's state directory.
//!
//! The [`IdMap`] says which shadow object stands for which real one. The [`Ledger`] says where the refs of the two
//! repositories last agreed, and what is held. The *seen index* is the real index as it last crossed to the shadow. All
//! of them are written only while the exchange's lock is held.

mod file;
mod id_map;
mod ledger;
mod submodules;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::format::Index;
use crate::error::{Context, ErrorKind, Result};
use crate::project::Project;
use crate::state::create_private;
use crate::text::shown;

pub use file::{load, replace, save};
pub use id_map::{Exported, Fact, IdMap, Large, Written};
pub use ledger::{Held, Hold, IndexStamp, Ledger};
pub use submodules::Submodules;

const SEEN_INDEX: &str = "index.json";
const ID_MAP: &str = "journal.jsonl";
/// The records of each repository in a subdirectory are below this directory.
const NESTED: &str = "git/nested";
/// This file among such records holds the subdirectory's path, relative to the project.
const PLACE: &str = "place";

/// The records that are kept in memory during a step, and the directory that they come from.
pub struct Records {
    pub dir: RecordDir,
    pub id_map: IdMap,
    pub ledger: Ledger,
}

/// The directory of one shadow's records.
pub struct RecordDir {
    /// The repository's directory, relative to the project. It is empty for the project's own repository.
    pub place: PathBuf,
    pub path: PathBuf,
    pub ledger: PathBuf,
    pub scratch: PathBuf,
    /// Where the agent's objects and repositories go when they leave the view. Nothing there is read again.
    pub attic: PathBuf,
}

impl RecordDir {
    /// Names the directory for the repository at `place`, without creating it.
    pub fn of(project: &Project, place: &Path) -> Self {
        let name = blake3::hash(place.as_os_str().as_bytes()).to_hex();
        let state = project.state.dir();
        let path = if place.as_os_str().is_empty() { state.join("git") } else { state.join(NESTED).join(&name[..16]) };
        let [ledger, scratch, attic] = ["ledger.json", "stage", "attic"].map(|name| path.join(name));
        Self { place: place.into(), ledger, scratch, attic, path }
    }

    /// Returns the directory of each repository that has records.
    pub fn all(project: &Project) -> Vec<Self> {
        let nested = fs::read_dir(project.state.dir().join(NESTED)).into_iter().flatten().flatten();
        let places = nested.filter_map(|entry| fs::read(entry.path().join(PLACE)).ok());
        let mut places: Vec<PathBuf> = places.map(|place| OsString::from_vec(place).into()).collect();
        places.extend(Self::of(project, Path::new("")).ledger.exists().then(PathBuf::new));
        places.sort();
        places.iter().map(|place| Self::of(project, place)).collect()
    }

    pub fn create(&self) -> Result<()> {
        create_private(&self.path)?;
        let (file, place) = (self.path.join(PLACE), self.place.as_os_str().as_bytes());
        if place.is_empty() || file.exists() { Ok(()) } else { file::replace(&file, place) }
    }

    /// Creates the directory. The records are empty until the exchange takes its lock and loads them.
    pub fn open(self) -> Result<Records> {
        self.create()?;
        Ok(Records { id_map: IdMap::at(self.path.join(ID_MAP)), ledger: Ledger::default(), dir: self })
    }

    /// Removes the records, as for a repository that is gone. The attic stays.
    pub fn forget(&self) -> Result<()> {
        for file in [self.ledger.clone(), self.path.join(ID_MAP), self.path.join(SEEN_INDEX), self.path.join(PLACE)] {
            let removed = crate::backing::present(fs::remove_file(&file).map_err(crate::backing::errno));
            removed.context(|| format!("cannot remove {}", shown(&file)))?;
        }
        Ok(())
    }

    /// Opens an empty file that exists only to be locked.
    pub fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        File::options().create(true).append(true).open(&path).context(|| format!("cannot open {}", shown(&path)))
    }

    /// Reads the real index as it was when the shadow's index last caught up with it.
    pub fn seen_index(&self) -> Result<Index> {
        let file = self.path.join(SEEN_INDEX);
        match file::load(&file) {
            Err(error) if error.kind() == ErrorKind::State => {
                tracing::warn!(
                    "git: {} was damaged, so the view's index is taken from yours again. No file or commit is lost, but \
                     the agent may have to repeat its `git add`",
                    shown(&file)
                );
                self.forget_seen_index();
                Ok(Index::new())
            }
            loaded => loaded,
        }
    }

    pub fn save_seen_index(&self, index: &Index) -> Result<()> {
        file::save(&self.path.join(SEEN_INDEX), index)
    }

    pub fn forget_seen_index(&self) {
        let _ = fs::remove_file(self.path.join(SEEN_INDEX));
    }
}
