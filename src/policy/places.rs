//! Turns the paths that a policy writes into paths of the host, by expanding `~`, variables and `*`.

use std::path::{Path, PathBuf};

use super::sandbox::Place;
use crate::error::{Error, Result};
use crate::state;

/// What `~` and relative paths stand for.
pub(crate) struct Places {
    /// The home directory as $HOME spells it, which may lead through symlinks.
    pub home: PathBuf,
    pub real_home: PathBuf,
    pub project: PathBuf,
}

impl Places {
    pub fn new(project: &Path) -> Result<Self> {
        let home = std::env::home_dir()
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .ok_or_else(|| Error::usage("the sandbox needs a home directory other than /; set HOME"))?;
        Ok(Self { real_home: state::resolved(&home), home, project: project.to_owned() })
    }

    /// Returns the paths that `place` names. There are none if it uses a variable that is not set. If it holds a `*`,
    /// they are the matching paths that exist.
    pub fn expand(&self, place: &Place) -> Vec<PathBuf> {
        let Some((start, rest)) = self.split(&place.0) else { return Vec::new() };
        let mut paths = vec![start];
        for part in rest.split('/').filter(|part| !part.is_empty() && *part != ".") {
            paths = match part {
                ".." => paths.iter().map(|dir| state::resolved(&dir.join(part))).collect(),
                _ if part.contains('*') => paths.iter().flat_map(|dir| matching(dir, part)).collect(),
                _ => paths.iter().map(|dir| dir.join(part)).collect(),
            };
        }
        paths
    }

    pub fn expand_all<'a>(&'a self, places: &'a [Place]) -> impl Iterator<Item = PathBuf> + 'a {
        places.iter().flat_map(|place| self.expand(place))
    }

    /// Splits `text` into the directory that it starts from and the rest of the path.
    fn split<'a>(&self, text: &'a str) -> Option<(PathBuf, &'a str)> {
        let Some(text) = text.strip_prefix('$') else {
            return Some(match text.strip_prefix('~') {
                Some(rest) => (self.real_home.clone(), rest),
                None if text.starts_with('/') => ("/".into(), text),
                None => (self.project.clone(), text),
            });
        };
        let (variable, rest) = match text.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => text.split_once('/').unwrap_or((text, "")),
        };
        let (name, fallback) = variable.split_once(":-").map_or((variable, None), |(name, or)| (name, Some(or)));
        let value = std::env::var_os(name).map(PathBuf::from).filter(|value| value.is_absolute());
        let start =
            value.or_else(|| self.split(fallback?).map(|(dir, rest)| dir.join(rest.trim_start_matches('/'))))?;
        Some((start.components().collect(), rest))
    }
}

/// Matches names against `pattern`, in which only `*` is special.
pub(crate) fn wildcard(pattern: &str) -> Option<globset::GlobMatcher> {
    Some(globset::Glob::new(&globset::escape(pattern).replace("[*]", "*")).ok()?.compile_matcher())
}

/// The entries of `dir` that match `pattern`.
fn matching(dir: &Path, pattern: &str) -> Vec<PathBuf> {
    let Ok(entries) = dir.read_dir() else { return Vec::new() };
    let Some(glob) = wildcard(pattern) else { return Vec::new() };
    entries.flatten().filter(|entry| glob.is_match(entry.file_name())).map(|entry| entry.path()).collect()
}
