//! Git's settings, as `git config --list` gives them.

use std::collections::BTreeSet;

/// The effective configuration, as keys with their values. A later value of a key overrides an earlier one.
#[derive(Default)]
pub struct Config(pub Vec<(String, String)>);

impl Config {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).last()
    }

    pub fn all<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| ["true", "yes", "on", "1"].contains(&value.to_lowercase().as_str()))
    }

    /// Returns the names of the filter drivers, which are commands that git runs on the work tree's files.
    pub fn filters(&self) -> BTreeSet<&str> {
        self.0.iter().filter_map(|(key, _)| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect()
    }

    pub fn remotes(&self) -> BTreeSet<&str> {
        self.0.iter().filter_map(|(key, _)| key.strip_prefix("remote.")?.strip_suffix(".url")).collect()
    }

    /// Returns the remote that a partial clone gets its missing objects from.
    pub fn promisor(&self) -> Option<&str> {
        let promises = |remote: &&str| self.is_on(&format!("remote.{remote}.promisor"));
        self.get("extensions.partialclone").or_else(|| self.remotes().into_iter().find(promises))
    }

    pub fn is_partial(&self) -> bool {
        self.promisor().is_some()
    }

    pub fn has_lfs(&self) -> bool {
        self.filters().contains("lfs")
    }

    pub fn has_includes(&self) -> bool {
        self.0.iter().any(|(key, _)| is_include(key))
    }
}

pub fn is_include(key: &str) -> bool {
    key == "include.path" || key.starts_with("includeif.") && key.ends_with(".path")
}
