//! Finds the other work trees of a project's repository, which share what the user has approved.
//!
//! Git's files are read directly. Each link is checked from both of its ends, because a downloaded directory can bring
//! a `.git` that names any repository or work tree on this machine.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::backing::read_following_links;

/// The path that `file` holds after `label`, resolved from the file's directory.
fn path_in(file: &Path, label: &str) -> Option<PathBuf> {
    let text = read_following_links(file, 8192).ok()?;
    let path = text.strip_prefix(label.as_bytes())?.trim_ascii_end();
    file.with_file_name(OsStr::from_bytes(path)).canonicalize().ok()
}

/// The git directory that all work trees share, if `top` is one that it knows.
fn repository_of(top: &Path) -> Option<PathBuf> {
    let link = top.join(".git");
    if link.symlink_metadata().ok()?.is_dir() {
        return Some(link);
    }
    let own = path_in(&link, "gitdir: ")?;
    let is_known = own.parent()?.ends_with("worktrees") && path_in(&own.join("gitdir"), "")? == link;
    Some(own.parent()?.parent()?.to_owned()).filter(|_| is_known)
}

/// The directories that are to the other work trees what `root` is to its own.
pub(super) fn counterparts(root: &Path) -> Option<Vec<PathBuf>> {
    let top = root.ancestors().find(|dir| dir.join(".git").exists())?;
    let (repository, below) = (repository_of(top)?, root.strip_prefix(top).ok()?);
    let linked = repository.join("worktrees").read_dir().ok()?.flatten();
    let links = linked.filter_map(|entry| path_in(&entry.path().join("gitdir"), "")).chain([repository.clone()]);
    let tops = links.filter_map(|link| Some(link.parent()?.to_owned()));
    let others = tops.filter(|other| other != top && repository_of(other).as_ref() == Some(&repository));
    let dirs = others.map(|other| other.join(below).components().collect::<PathBuf>());
    Some(dirs.filter(|dir| dir.canonicalize().is_ok_and(|real| real == *dir)).collect())
}
