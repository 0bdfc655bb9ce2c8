//! Lets a sandbox use the packages that the user has downloaded.
//!
//! Each cache is mounted as an overlay, so the sandbox can add to it and the user's own is never written. What the user
//! has built into a cache is left out where it can be told apart, since it was built from files with real secrets.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Layout, Variables};
use crate::error::Result;
use crate::policy::places::Places;
use crate::policy::sandbox::Place;
use crate::project::Project;
use crate::sandbox::plan::What;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cache {
    at: String,
    from: Vec<Place>,
    #[serde(default)]
    own: Vec<Place>,
    own_mark: Option<String>,
    #[serde(default)]
    needed_by: Vec<Place>,
    #[serde(default)]
    variables: Vec<String>,
}

impl Layout<'_> {
    /// Returns the caches that have been shared.
    pub(super) fn add_caches(
        &mut self,
        caches: &[Cache],
        project: &Project,
        private_home: &Path,
        variables: &mut Variables,
    ) -> Result<Vec<PathBuf>> {
        let mut shared = Vec::new();
        let home = private_home.file_name().unwrap_or_default().to_string_lossy();
        for cache in caches {
            let Some(from) = self.first_trusted(&cache.from).filter(|from| from.is_dir()) else { continue };
            // pnpm's store lies among its programs, and has been shared with them.
            if !self.is_open(&from) && matches!(self.mounts.get(&from), Some(What::Shared { .. })) {
                self.mounts.remove(&from);
            }
            let below_home = cache.at.trim_start_matches("~/");
            let at = self.places.real_home.join(below_home);
            let is_needed =
                cache.needed_by.is_empty() || self.places.expand_all(&cache.needed_by).any(|it| it.exists());
            let holds_too_much = self.forbidden.iter().chain([&self.places.real_home]).any(|it| it.starts_with(&from));
            let is_taken = self.shows(&at)
                || self
                    .mounts
                    .iter()
                    .any(|(it, what)| it.starts_with(&at) || *what == What::View && at.starts_with(it));
            if project.policy.sandbox.no_caches || !is_needed || holds_too_much || is_taken {
                continue;
            }
            for own in cache.own_dirs(&from) {
                self.mounts.insert(at.join(own), What::Scratch);
            }
            variables.extend(cache.variables.iter().map(|name| (name.into(), at.clone().into())));
            let changes = project.state.subdir(&format!("caches/{home}/{}", below_home.replace('/', "_")))?;
            self.mounts.insert(at, What::Overlay { from: from.clone().into(), changes: changes.into() });
            shared.push(from);
        }
        Ok(shared)
    }
}

impl Cache {
    /// Returns the directories, relative to the cache `top`, that hold what the user has built.
    fn own_dirs(&self, top: &Path) -> Vec<PathBuf> {
        let places = Places { home: top.into(), real_home: top.into(), project: top.into() };
        let mut own: Vec<_> = places.expand_all(&self.own).filter_map(|path| path.canonicalize().ok()).collect();
        let mut pending = Vec::from_iter(self.own_mark.is_some().then(|| top.to_owned()));
        while let Some(dir) = pending.pop() {
            let entries = Vec::from_iter(dir.read_dir().into_iter().flatten().flatten());
            let dirs = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            match entries.iter().any(|entry| entry.file_name().to_str() == self.own_mark.as_deref()) {
                true => own.push(dir),
                false => pending.extend(dirs.map(|entry| entry.path())),
            }
        }
        let outermost =
            own.iter().filter(|dir| dir.is_dir() && !own.iter().any(|it| it != *dir && dir.starts_with(it)));
        outermost.filter_map(|dir| Some(dir.strip_prefix(top).ok()?.to_owned())).collect()
    }
}
