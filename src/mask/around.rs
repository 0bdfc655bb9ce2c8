//! The known values of the repository around a project that is one of its subdirectories.
//!
//! The view holds only the subdirectory, but a value of the repository's `.env` can turn up in it, in a log for example.
//! So the rest of the repository is surveyed too, under the policy of its top.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::Protected;
use crate::backing;
use crate::detect::{Accepted, Engine};
use crate::error::Result;
use crate::policy::source::top_above;
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;

/// Each directory that is looked at again costs a watch.
const MAX_DIRS: usize = 256;

pub(crate) struct Around {
    top: Project,
    protected: Protected,
    /// The way from the top down to the project.
    prefix: PathBuf,
    /// The directories that lead to the project or hold a protected file, relative to the top.
    dirs: Mutex<BTreeSet<PathBuf>>,
}

impl Around {
    /// Returns `None` unless the project is a subdirectory.
    pub(super) fn of(project: &Project, rules: &Engine) -> Result<Option<Self>> {
        let Some(top) = top_above(&project.root) else { return Ok(None) };
        let prefix = project.root.strip_prefix(top).unwrap_or(top).to_owned();
        let (top, dirs) = (Project::open(top, None, None)?, prefix.ancestors().skip(1).map(Path::to_owned).collect());
        // The baseline goes by path, and here the paths start from the top.
        let mut accepted = Accepted::clone(&top.policy.redact.baseline);
        accepted
            .extend(project.policy.redact.baseline.iter().map(|(path, values)| (prefix.join(path), values.clone())));
        Ok(Some(Self {
            protected: Protected::new(&top, rules.with_baseline(accepted.into()), None)?,
            top,
            prefix,
            dirs: Mutex::new(dirs),
        }))
    }

    /// Walks the rest of the repository, and returns its values with those that its tasks have been given.
    pub(super) fn survey(&self) -> Vec<Secret> {
        let mut found = self.protected.survey_part(Path::new(""), &|_, _, _| {}, Some(&|dir| dir != self.prefix));
        let holders = found.paths.iter().filter_map(|(path, _)| Some(path.parent()?.to_owned()));
        self.dirs.lock().extend(holders.take(MAX_DIRS));
        match Store::exists(&self.top.state).then(|| Store::open(&self.top.state)) {
            Some(Ok(store)) => found.values.extend(store.cached().known.clone()),
            Some(Err(error)) => tracing::warn!("the secrets of the repository's tasks are not known here: {error}"),
            None => {}
        }
        found.values
    }

    /// The directories in which a change can bring new values.
    pub fn dirs(&self) -> Vec<PathBuf> {
        self.dirs.lock().iter().map(|dir| self.top.root.join(dir)).collect()
    }

    /// The values of the files in those directories that are new or have changed.
    pub fn changed_values(&self) -> Vec<Secret> {
        let mut values = self.protected.changed_values();
        for dir in self.dirs.lock().clone() {
            let entries = self.protected.tree.open_dir(&dir).and_then(backing::list).unwrap_or_default();
            let noted = entries.iter().filter_map(|entry| self.protected.note_path(&dir.join(&entry.name)));
            values.extend(noted.flat_map(|(values, _)| values));
        }
        values
    }
}
