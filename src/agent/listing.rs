//! Finds the files that a profile's patterns name, among the user's real files and among the agent's own.
//!
//! What a pattern matches is an *entry*: one file, or a directory with all that is in it. The agent's side is read
//! with no symlink followed. On the user's side links are followed, since settings often lead into a dotfiles repository.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::backing::{self, OWN_SUFFIX, Tree};
use crate::policy::places;
use crate::text::shown;

/// An entry with more files than this is cut short.
const MAX_FILES: usize = 50_000;
const MAX_DEPTH: usize = 40;

/// A repository's history cannot be masked, and a name that is not UTF-8 cannot be recorded.
fn is_listed(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name != ".git" && !name.ends_with(OWN_SUFFIX))
}

/// The entries that `patterns` match, where `list` gives the names in a directory.
fn entries(patterns: &[String], list: impl Fn(&Path) -> Vec<PathBuf>) -> BTreeSet<PathBuf> {
    let step = |dirs: Vec<PathBuf>, part: &str| -> Vec<PathBuf> {
        if !part.contains('*') {
            return dirs.iter().map(|dir| dir.join(part)).collect();
        }
        let mut found: Vec<_> = dirs.iter().flat_map(|dir| list(dir).into_iter().map(|name| dir.join(name))).collect();
        let glob = (!found.is_empty() && part != "*").then(|| places::wildcard(part)).flatten();
        // As in a shell, a wildcard does not match a leading dot.
        let is_plain =
            |name: &&OsStr| is_listed(name) && name.as_encoded_bytes().starts_with(b".") == part.starts_with('.');
        let matches = |name: &OsStr| part == "*" || glob.as_ref().is_some_and(|glob| glob.is_match(name));
        found.retain(|path| path.file_name().filter(is_plain).is_some_and(matches));
        found
    };
    patterns
        .iter()
        .flat_map(|it| it.split('/').filter(|part| !part.is_empty()).fold(vec![PathBuf::new()], step))
        .collect()
}

pub(crate) fn real_entries(dir: &Path, patterns: &[String]) -> BTreeSet<PathBuf> {
    entries(patterns, |below| {
        dir.join(below).read_dir().into_iter().flatten().flatten().map(|it| it.file_name().into()).collect()
    })
}

pub(super) fn own_entries(home: &Tree, dir: &Path, patterns: &[String]) -> BTreeSet<PathBuf> {
    let list = |below: &Path| home.open_dir(&dir.join(below)).and_then(backing::list).unwrap_or_default();
    entries(patterns, |below| list(below).into_iter().map(|entry| entry.name.into()).collect())
}

/// The regular files of the agent's `entry`, relative to `dir`.
pub(super) fn own_files(home: &Tree, dir: &Path, entry: &Path) -> BTreeSet<PathBuf> {
    let Ok(stat) = home.stat(&dir.join(entry)) else { return BTreeSet::new() };
    let (mut files, mut pending) = (BTreeSet::new(), vec![(entry.to_owned(), stat.kind())]);
    while let Some((path, kind)) = pending.pop() {
        if kind == FileType::RegularFile {
            files.insert(path);
        } else if kind == FileType::Directory {
            let below = home.open_dir(&dir.join(&path)).and_then(backing::list).unwrap_or_default();
            pending.extend(below.into_iter().filter(|it| is_listed(&it.name)).map(|it| (path.join(it.name), it.kind)));
        }
    }
    files
}

/// What the user's entry holds, relative to the agent's directory. Sockets and pipes are left out.
#[derive(Default)]
pub(super) struct RealFiles {
    pub files: BTreeSet<PathBuf>,
    /// The links that were not followed, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// `may_follow` judges each link. One that stays within the entry is never followed.
pub(super) fn real_files(dir: &Path, entry: &Path, may_follow: impl Fn(&Path) -> bool) -> RealFiles {
    let (mut found, mut pending) = (RealFiles::default(), vec![entry.to_owned()]);
    let Ok(top) = dir.join(entry).canonicalize() else { return found };
    while let Some(path) = pending.pop() {
        let whole = dir.join(&path);
        let stays = || path != entry && whole.canonicalize().is_ok_and(|end| end.starts_with(&top));
        if let Some(target) = whole.read_link().ok().filter(|_| stays() || !may_follow(&whole)) {
            found.links.push((path, target));
        } else if found.files.len() >= MAX_FILES || path.iter().count() > MAX_DEPTH {
            tracing::warn!(
                "the agent gets only a part of {}, which has over {MAX_FILES} files or {MAX_DEPTH} levels; share it with \
                 [sandbox] read",
                shown(dir.join(entry))
            );
            break;
        } else if whole.is_file() {
            found.files.insert(path);
        } else {
            let names = whole.read_dir().into_iter().flatten().flatten().map(|it| it.file_name());
            pending.extend(names.filter(|name| is_listed(name)).map(|name| path.join(name)));
        }
    }
    found
}
