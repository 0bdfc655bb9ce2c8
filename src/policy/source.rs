//! Finds and reads the user's policy files, and tells what an edit has taken out of one.
//!
//! A running view must not lose protection because a line was removed, by a checkout of another branch for example. So
//! until the user runs `veilfs trust`, whatever the earlier versions of a file had and the present one lacks is applied
//! too, as an untrusted layer. Such a layer can only tighten the policy, so this needs to know nothing about the keys.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{FILE_NAME, parse, trust};
use crate::error::{Error, Result};
use crate::state::{self, State};
use crate::text::shown;

/// One policy file as it was read. A file that does not exist has no text.
#[derive(Clone)]
pub(crate) struct Source {
    pub file: PathBuf,
    /// The directory that its relative paths start from: the project, or a directory above it.
    pub dir: PathBuf,
    pub text: Option<String>,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// The user's config or a `--policy` file, which needs no trust.
    UsersOwn,
    Trusted,
    Untrusted,
}

/// The top of the repository that `root` lies in, if that is not `root` itself. Where there is no git repository, it is
/// the nearest directory with a policy file. The home directory does not count, although it may be a repository.
pub(crate) fn top_above(root: &Path) -> Option<&Path> {
    let home = std::env::home_dir().map(|home| state::resolved(&home)).unwrap_or_else(|| "/".into());
    let dirs = || root.ancestors().take_while(|dir| !home.starts_with(dir));
    let top = dirs().find(|dir| dir.join(".git").exists()).or_else(|| dirs().find(|dir| dir.join(FILE_NAME).exists()));
    top.filter(|top| *top != root)
}

/// The directories whose `veilfs.toml` applies to the project at `root`, from the top of its repository down.
pub(crate) fn policy_dirs(root: &Path) -> Vec<&Path> {
    let top = top_above(root).unwrap_or(root);
    let mut dirs: Vec<&Path> = root.ancestors().take_while(|dir| dir.starts_with(top)).collect();
    dirs.reverse();
    dirs
}

impl Source {
    fn read(file: PathBuf, dir: &Path, standing: Standing) -> Result<Self> {
        Ok(Self { text: parse::read(&file)?, file, dir: dir.into(), standing })
    }

    pub(super) fn user_config(root: &Path) -> Result<Self> {
        Self::read(state::user_config()?, root, Standing::UsersOwn)
    }

    /// The `explicit` file, or else the project's own files.
    pub fn of_project(root: &Path, explicit: Option<&Path>, state: &State) -> Result<Vec<Self>> {
        if let Some(file) = explicit {
            let source = Self::read(file.into(), root, Standing::UsersOwn)?;
            let missing = || Error::usage(format!("the policy file {} does not exist", shown(file)));
            return source.text.is_some().then(|| vec![source]).ok_or_else(missing);
        }
        let read = |dir: &Path| {
            let mut source = Self::read(dir.join(FILE_NAME), dir, Standing::Untrusted)?;
            if let Some(text) = &source.text {
                let state = if dir == root { state.clone() } else { State::of(dir)? };
                source.standing =
                    if trust::is_trusted(dir, &state, text) { Standing::Trusted } else { source.standing };
            }
            Ok(source)
        };
        policy_dirs(root).into_iter().map(read).collect()
    }

    /// The way from this file's directory down to the project at `root`.
    pub(super) fn prefix<'a>(&self, root: &'a Path) -> &'a Path {
        root.strip_prefix(&self.dir).unwrap_or(Path::new(""))
    }

    pub(super) fn meaning(&self) -> Table {
        parse::meaning(self.text.as_deref().unwrap_or_default())
    }

    /// Whether `other` is the same file with the same meaning.
    pub fn says_the_same(&self, other: &Self) -> bool {
        self.file == other.file && self.meaning() == other.meaning()
    }

    /// Whether this version of a file has something that `now` lacks.
    pub fn has_more_than(&self, now: Option<&Self>) -> bool {
        !self.removed_in(now).is_empty()
    }

    /// Returns each key of which this version of a file has something that `now` lacks, with a layer that holds it.
    pub(super) fn removed_in(&self, now: Option<&Self>) -> Vec<(String, String)> {
        let (now, mut removed) = (now.map(Self::meaning).unwrap_or_default(), Vec::new());
        for (section, keys) in self.meaning() {
            for (key, before) in keys.as_table().into_iter().flatten() {
                let Some(lost) = lost(before, now.get(&section).and_then(|keys| keys.get(key))) else { continue };
                removed.push((format!("{section}.{key}"), format!("{section}.{} = {lost}", Value::from(&**key))));
            }
        }
        removed
    }
}

/// The part of the value `before` that `now` lacks.
fn lost(before: &Value, now: Option<&Value>) -> Option<Value> {
    let (Value::Array(before), Some(Value::Array(now))) = (before, now) else {
        return (Some(before) != now).then(|| before.clone());
    };
    // A `!` pattern takes away from those before it, so a list with one holds only if it has just grown at its end.
    let is_negation = |entry: &Value| entry.as_str().is_some_and(|text| text.trim_start().starts_with('!'));
    if before.iter().chain(now).any(is_negation) {
        let has_grown = now.strip_prefix(&before[..]).is_some_and(|more| !more.iter().any(is_negation));
        return (!has_grown).then(|| before.clone().into());
    }
    let lost: Vec<Value> = before.iter().filter(|entry| !now.contains(entry)).cloned().collect();
    (!lost.is_empty()).then(|| lost.into())
}
