//! Translates the commit that a tree names for a submodule, by reading the records of that submodule's own shadow.
//!
//! A submodule with twins has other commit ids in the view. The outer shadow must name those, or git would report the
//! submodule as changed, and the agent's commits must be given the real ones again.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::{ID_MAP, IdMap, Ledger, RecordDir, file};
use crate::git::format::{HEAD, Id, TreePath, refs};
use crate::project::Project;

pub struct Submodules {
    project: Project,
    /// The outer repository's directory, relative to the project.
    place: PathBuf,
    id_maps: FxHashMap<TreePath, IdMap>,
}

impl Submodules {
    pub fn new(project: &Project, place: &Path) -> Self {
        Self { project: project.clone(), place: place.into(), id_maps: FxHashMap::default() }
    }

    fn records(&self, path: &TreePath) -> RecordDir {
        RecordDir::of(&self.project, &self.place.join(path.as_path()))
    }

    /// Returns the id map of the submodule at `path`, which is empty if it has no shadow. The file is only appended to
    /// or replaced whole, so it can be read without the submodule's lock.
    pub fn id_map(&mut self, path: &TreePath) -> &IdMap {
        let file = self.records(path).path.join(ID_MAP);
        let id_map = self.id_maps.entry(path.clone()).or_insert_with(|| IdMap::at(file));
        if id_map.refresh().is_err() {
            // The submodule's own exchange reports this. Until it is mended, no commit of the submodule is known.
            id_map.unload();
        }
        id_map
    }

    /// Returns the real commit that the submodule at `path` is on.
    pub fn head(&self, path: &TreePath) -> Option<Id> {
        refs::resolve(&file::load::<Ledger>(&self.records(path).ledger).ok()?.refs, HEAD)
    }
}
