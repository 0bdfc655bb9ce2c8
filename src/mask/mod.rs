//! Turns real bytes into the bytes of the view, and back. The view, git and the commands that report all use it.
//!
//! There are three parts. [`Protected`] decides which files are hidden, emptied or read-only. [`known`] collects the
//! values of those files, so that they are masked wherever else they turn up. The [`Masker`] holds both, and the store.
//!
//! A content that is in memory, such as a git blob, is masked and restored in one call ([`content`]). A file on disk has
//! a [`FileMask`], which keeps its masked spans true while the file changes. Reads go through the mask. Changes go
//! through an [`edit::Edit`], which first saves the file's values in the store and then restores each placeholder that
//! is written.

mod around;
mod blocks;
mod checked;
mod content;
mod edit;
mod elsewhere;
mod file;
pub(crate) mod given;
mod known;
mod masker;
mod naming;
mod open_file;
mod overwrite;
mod own;
mod pass;
mod passwords;
mod protected;
mod renames;
mod restorable;
mod saved;
mod sources;
mod spans;
mod splice;
mod stores;
mod survey;
mod unfinished;
mod withheld;
mod writable;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backing;
use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::policy::paths::Verdict;
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;
pub(crate) use content::Restored;
pub(crate) use file::FileMask;
pub(crate) use masker::Masker;
pub(crate) use open_file::{OpenFile, QUICK};
pub(crate) use overwrite::read_at_rest;
pub(crate) use passwords::PasswordCopies;
pub(crate) use protected::{Protected, is_git_path};
pub(crate) use stores::is_object_file;
pub(crate) use writable::Writable;

/// A larger protected file is emptied, whatever keys mode and the baseline say.
pub(crate) const MAX_SHOWN: u64 = 1 << 20;

/// The policy's engine, with the project's known values. It creates no state.
pub(crate) fn engine_for(project: &Project) -> Result<Engine> {
    Ok(searches_for(project)?.0)
}

/// As [`engine_for`], with the search for the project's known passwords.
pub(crate) fn searches_for(project: &Project) -> Result<(Engine, PasswordCopies)> {
    let store = Store::exists(&project.state).then(|| Store::open(&project.state)).transpose()?.map(Arc::new);
    let key = match &store {
        Some(store) => store.key(),
        None => backing::random().context(|| "cannot get random bytes")?,
    };
    let engine = project.policy.redact.engine(key)?;
    store.iter().for_each(|store| given::mend(store, project, &engine));
    let values = values_of(project, &engine, store)?;
    Ok((engine.with_known(&values), PasswordCopies::of(&values)))
}

/// The known values that a session would start with now.
fn values_of(project: &Project, rules: &Engine, store: Option<Arc<Store>>) -> Result<Vec<Secret>> {
    let mut values = Protected::new(project, rules.clone(), store.clone())?.survey(Path::new(""), &|_, _, _| {}).values;
    values.extend(store.iter().flat_map(|store| store.cached().known.clone()));
    values.extend(around::Around::of(project, rules)?.iter().flat_map(around::Around::survey));
    Ok(values)
}

/// The hidden and emptied paths, those reached through links included.
pub(crate) fn survey(project: &Project, engine: &Engine) -> Result<Vec<(PathBuf, Verdict)>> {
    Ok(Protected::new(project, engine.clone(), None)?.survey(Path::new(""), &|_, _, _| {}).paths)
}
