//! Shares the settings that programs keep in /etc, and the policies that administrators keep there for agents.
//!
//! Only the entries that are named after a program in the sandbox come in, and not those of services. Every file in
//! them is checked first. One that not every user may read is covered, and one with a secret is replaced by a masked copy.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::getuid;
use serde::Deserialize;

use super::{Layout, fits};
use crate::detect::{self, Engine};
use crate::policy::paths::{Cover, Paths};
use crate::policy::sandbox::Place;
use crate::sandbox::plan::What;
use crate::text::shown;

/// An entry with more files than this, or a longer file, would hold up each start, and is left out.
const MAX_FILES: usize = 1000;
const MAX_LENGTH: u64 = 1 << 20;
const SERVICE_DIRS: [&str; 3] = ["/etc/systemd/system", "/lib/systemd/system", "/usr/lib/systemd/system"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Etc {
    also: Vec<String>,
    never: Vec<String>,
    policies: Vec<Place>,
    root_owned: BTreeMap<String, Vec<Place>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Settings,
    /// A policy must apply whole, so it is shared even if only some users may read it.
    Policy,
    /// Each file of it is copied, so that it can seem to be root's.
    RootsPolicy,
}

impl Layout<'_> {
    pub(super) fn add_etc(
        &mut self,
        data: &Etc,
        command: &[OsString],
        search: &[PathBuf],
        engine: &Engine,
        rules: &Paths,
    ) {
        // The agent is the command itself, or the package that a program such as npx is to start.
        let is_started = |agent: &str| command.iter().take(3).any(|word| word.to_string_lossy().contains(agent));
        let for_root = data.root_owned.iter().filter(|(agent, _)| is_started(agent) && !getuid().is_root());
        let for_root: Vec<_> = for_root.flat_map(|(_, places)| self.places.expand_all(places)).collect();
        for policy in self.places.expand_all(&data.policies) {
            let kind = if for_root.contains(&policy) { Kind::RootsPolicy } else { Kind::Policy };
            self.add_settings(&policy, kind, engine, rules);
        }
        if self.mounts.values().any(|what| matches!(what, What::RootsCopy(_)))
            && let Some(What::Text(accounts)) = self.mounts.get_mut(Path::new("/etc/passwd"))
        {
            *accounts = accounts.replacen(&format!(":x:{}:", getuid().as_raw()), ":x:0:", 1);
        }
        let command = command.first().and_then(|program| Path::new(program).file_name());
        let mut dirs: Vec<_> = search.iter().filter_map(|dir| dir.canonicalize().ok()).collect();
        dirs.retain(|dir| self.shows(dir) && !dir.ends_with("sbin"));
        dirs.sort();
        dirs.dedup();
        let is_ordinary = |program: &str| {
            !program.is_empty()
                && dirs.iter().any(|dir| dir.join(program).is_file())
                && !SERVICE_DIRS.iter().any(|dir| Path::new(dir).join(format!("{program}.service")).exists())
        };
        for entry in ["/etc", "/etc/xdg"].into_iter().flat_map(std::fs::read_dir).flatten().flatten() {
            let Ok(name) = entry.file_name().into_string() else { continue };
            let stem = name.split('.').next().unwrap_or_default();
            let mut programs = [Some(stem), stem.strip_suffix("rc"), stem.strip_suffix("config")].into_iter().flatten();
            let is_on = |list: &[String]| list.iter().any(|pattern| fits(pattern, &name));
            let wanted = programs.any(|program| command == Some(program.as_ref()) || is_ordinary(program));
            if (wanted || is_on(&data.also)) && !is_on(&data.never) {
                self.add_settings(&entry.path(), Kind::Settings, engine, rules);
            }
        }
    }

    fn add_settings(&mut self, entry: &Path, kind: Kind, engine: &Engine, rules: &Paths) {
        let Some(top) = self.trusted(entry) else { return };
        let copies_all = kind == Kind::RootsPolicy;
        if !copies_all && (self.mounts.contains_key(entry) || self.shows(&top)) {
            self.add_system(entry);
            return;
        }
        let top = if copies_all { entry.to_owned() } else { top };
        let (mut pending, mut replaced) = (vec![top.clone()], Vec::new());
        for _ in 0..MAX_FILES {
            let Some(path) = pending.pop() else { break };
            // A link that is shared as it is leads only to what the sandbox has anyway.
            let found = if copies_all { path.metadata() } else { path.symlink_metadata() };
            let Some(found) = found.ok().filter(|found| !found.is_symlink()) else { continue };
            let (is_dir, relative) = (found.is_dir(), path.strip_prefix("/").unwrap_or(&path));
            let public = if is_dir { 0o005 } else { 0o004 };
            let may_show = (found.mode() & public == public || kind != Kind::Settings)
                && rules.verdict(relative, is_dir).cover == Cover::Visible;
            if may_show
                && is_dir
                && let Ok(entries) = path.read_dir()
            {
                pending.extend(entries.flatten().map(|entry| entry.path()));
            } else if may_show
                && found.is_file()
                && found.len() <= MAX_LENGTH
                && let Ok(mut content) = std::fs::read(&path)
            {
                let spans = engine.scan(relative, &content);
                detect::apply(&spans, &mut content);
                if copies_all || !spans.is_empty() {
                    replaced.push((path, if copies_all { What::RootsCopy(content) } else { What::Copy(content) }));
                }
            } else if path == top {
                return;
            } else if !copies_all {
                replaced.push((path, What::Cover { is_dir }));
            }
        }
        if !pending.is_empty() {
            return tracing::warn!(
                "not sharing {}: it has over {MAX_FILES} files; add it to [sandbox] read",
                shown(entry)
            );
        }
        if copies_all {
            self.mounts.remove(entry);
        } else if self.add_system(entry).is_none() {
            return;
        }
        self.mounts.extend(
            replaced.into_iter().filter(|(path, _)| copies_all || !self.open.iter().any(|it| path.starts_with(&it.0))),
        );
    }
}
