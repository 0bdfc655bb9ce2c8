//! Adds to a sandbox what the user's tools need in order to work as they do outside. `config/tools.toml` has the data.
//!
//! - [`programs`] shares the command and the usual tools from wherever they are installed.
//! - [`etc`] shares their settings in /etc, with any secret taken out.
//! - [`registries`] copies the settings that say where packages come from, as [`sieve`] leaves them.
//! - [`caches`] lets the sandbox read the user's package caches, and keeps its changes from them.

mod caches;
mod etc;
mod programs;
mod registries;
mod sieve;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Layout;
use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::policy::sandbox::{Base, Place};
use crate::project::Project;
use crate::sandbox::host::places::Route;
use crate::sandbox::plan::What;

type Variables = BTreeMap<OsString, OsString>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tools {
    programs: programs::Programs,
    etc: etc::Etc,
    registries: registries::Registries,
    caches: Vec<caches::Cache>,
}

/// What the sandbox is going to run.
pub(in crate::sandbox::host) struct Launch<'a> {
    pub command: &'a [OsString],
    pub directory: &'a Path,
    pub private_home: &'a Path,
    /// The sandbox's variables. Those that the tools need are added.
    pub variables: &'a mut Variables,
}

impl Layout<'_> {
    /// Call this last, since what the policy and the profile share comes first.
    pub fn add_tools(&mut self, project: &Project, base: &Base, launch: Launch) -> Result<()> {
        let tools: Tools =
            toml::from_str(include_str!("../../../../../config/tools.toml")).context(|| "config/tools.toml")?;
        let engine = Engine::new(crate::backing::random().context(|| "cannot get random bytes")?, &[], &[]);
        let search = std::env::var_os("PATH").unwrap_or_default();
        let search: Vec<_> = std::env::split_paths(&search).map(|dir| launch.directory.join(dir)).collect();
        let command = Path::new(launch.command.first().map_or("".as_ref(), OsString::as_os_str));
        let mut shared = self.add_programs(&tools.programs, command, launch.directory, &search, &project.policy.paths);
        self.add_etc(&tools.etc, launch.command, &search, &engine, &project.policy.paths);
        self.places.expand_all(&base.hide).for_each(|path| self.cover_credential(&path));
        self.forbidden.clone().iter().for_each(|path| self.cover(path));
        self.add_registries(&tools.registries, launch.private_home, launch.variables, &engine);
        shared.extend(self.add_caches(&tools.caches, project, launch.private_home, launch.variables)?);
        self.open.extend(shared.into_iter().map(|path| (path, false)));
        Ok(())
    }

    /// Returns where `path` leads, unless nothing is there or an agent could have chosen what is.
    fn trusted(&self, path: &Path) -> Option<PathBuf> {
        let route = Route::of(path).filter(|route| self.objection(route).is_none())?;
        Some(route.end).filter(|end| !self.untrusted.iter().any(|dir| end.starts_with(dir)))
    }

    fn first_trusted(&self, places: &[Place]) -> Option<PathBuf> {
        self.places.expand_all(places).find_map(|path| self.trusted(&path))
    }

    /// Whether the policy or the profile shares `path` as it is.
    fn is_open(&self, path: &Path) -> bool {
        self.open.iter().any(|(open, _)| path.starts_with(open))
    }

    /// Whether the sandbox has the host's `path`, which must be free of symlinks.
    fn shows(&self, path: &Path) -> bool {
        matches!(self.mounts.get(path), Some(What::Shared { .. })) || self.exposure(path).is_some()
    }
}

/// Whether `name` fits `pattern`, which may have one `*`. Case does not matter, and `_` is the same as `-`.
fn fits(pattern: &str, name: &str) -> bool {
    let [pattern, name] = [pattern, name].map(|text| text.to_ascii_lowercase().replace('_', "-"));
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}
