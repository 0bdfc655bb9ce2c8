//! Gives a sandbox the settings that say where packages come from, so that it does not silently use the public
//! registries in place of the user's own.
//!
//! The sandbox gets a read-only copy of each settings file, which has only the keys on a list and no token.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use serde::Deserialize;

use super::sieve::{Format, Sieve, without_logins};
use super::{Layout, Variables, fits};
use crate::backing::Tree;
use crate::detect::Engine;
use crate::policy::sandbox::Place;
use crate::sandbox::entries;
use crate::sandbox::plan::What;
use crate::text::shown;

const MAX_LENGTH: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Registries {
    variables: Vec<String>,
    files: Vec<Files>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Files {
    format: Format,
    user: BTreeMap<String, Vec<Place>>,
    #[serde(default)]
    system: Vec<Place>,
    keys: Vec<String>,
    #[serde(default)]
    tokens: Vec<String>,
}

impl Layout<'_> {
    pub(super) fn add_registries(
        &mut self,
        data: &Registries,
        home: &Path,
        variables: &mut Variables,
        engine: &Engine,
    ) {
        for (name, value) in std::env::vars_os() {
            if let (Some(key), Some(value)) = (name.to_str(), value.to_str())
                && data.variables.iter().any(|pattern| fits(pattern, key))
            {
                self.add_certificates(value);
                variables.entry(name).or_insert_with(|| without_logins(value, engine).into());
            }
        }
        for files in &data.files {
            let system = self.places.expand_all(&files.system).filter_map(|path| self.trusted(&path).zip(Some(path)));
            // In a shared directory, the file may be a link, on which nothing can be mounted.
            let mut pairs: Vec<_> =
                system.map(|(from, at)| (if self.shows(&from) { from.clone() } else { at }, from)).collect();
            for (at, from) in &files.user {
                let at = Path::new(at.trim_start_matches("~/"));
                match self.first_trusted(from) {
                    Some(from) => pairs.push((self.places.real_home.join(at), from)),
                    None => remove_mount_point(home, at),
                }
            }
            for (at, from) in pairs {
                self.add_sieved(at, &from, Sieve::new(&files.keys, &files.tokens, variables, engine), files.format);
            }
        }
    }

    fn add_sieved(&mut self, at: PathBuf, from: &Path, mut sieve: Sieve, format: Format) {
        let Some(found) = from.metadata().ok().filter(|found| {
            found.is_file() && !self.is_open(&at) && !self.forbidden.iter().any(|it| at.starts_with(it))
        }) else {
            return;
        };
        let text = (found.len() <= MAX_LENGTH).then(|| std::fs::read_to_string(from).ok()).flatten();
        // A parser's error is not shown, because it may quote a token.
        let Some(copy) = text.and_then(|text| sieve.apply(format, text.trim_start_matches('\u{feff}'))) else {
            let from = shown(from);
            return tracing::warn!(
                "the registry settings in {from} do not apply: it is not readable, valid {format} in UTF-8"
            );
        };
        for name in &sieve.missing {
            tracing::warn!("a setting in {} does not apply: it needs ${name}; add that to [sandbox] env", shown(from));
        }
        sieve.kept.iter().for_each(|value| self.add_certificates(value));
        if !sieve.kept.is_empty() {
            self.mounts.insert(at, What::Copy(copy.into_bytes()));
        }
    }

    /// If a setting's `value` is the path of a file that holds only certificates, shares that file.
    fn add_certificates(&mut self, value: &str) {
        let path = Path::new(value);
        if let Some(file) = path.is_absolute().then(|| self.trusted(path)).flatten().filter(|file| file.is_file())
            && !self.shows(&file)
            && std::fs::read(&file)
                .is_ok_and(|it| it.contains_str("BEGIN CERTIFICATE") && !it.contains_str("PRIVATE KEY"))
        {
            self.add_system(path);
        }
    }
}

/// Removes the empty file on which an earlier run has mounted a copy. Maven would refuse it.
fn remove_mount_point(home: &Path, at: &Path) {
    if let (Ok(top), Some(dir), Some(name)) = (Tree::at(home), at.parent(), at.file_name())
        && top.read(at, 1).is_ok_and(|content| content.is_empty())
        && let Ok(dir) = top.dir(dir)
    {
        let _ = entries::remove(&Tree::below(dir), name);
    }
}
