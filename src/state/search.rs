//! Finds a project's state among all state directories. It changes nothing.
//!
//! A state directory is named after the path at which its project was first seen, and keeps that name, because running
//! views use it. Its [`Owner`] record says whose it is.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::owner::{Likeness, Owner};
use crate::backing::FileId;
use crate::error::Result;
use crate::text::shown;

pub(super) enum Found {
    /// The record describes the project.
    Own(Owner),
    /// The recorded project is nowhere to be seen, and this one has its name and its files. That is what a move to
    /// another filesystem or a restore leaves, but it is no proof.
    Alike(Owner),
    /// The directory is named after the project's path, and it is missing or an earlier release made it.
    Unrecorded,
}

fn label(root: &Path) -> String {
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(40).collect()
}

/// The name for the state of the project that was the `number`th at the path `root`.
fn name(root: &Path, number: u32) -> String {
    let hash = blake3::hash(root.as_os_str().as_bytes()).to_hex();
    let suffix = if number == 1 { String::new() } else { format!("-{number}") };
    format!("{}-{}{suffix}", label(root), &hash[..16])
}

/// Whether a view has used the state directory `dir`. One that `veilfs filter` has made holds only an audit log.
pub(super) fn has_store(dir: &Path) -> bool {
    dir.join("store").exists()
}

/// Every state directory.
pub(super) fn all(home: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    home.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the state directory for the project `id` at `root`.
pub(super) fn find(home: &Path, root: &Path, id: FileId) -> Result<(PathBuf, Found)> {
    let usual = home.join(name(root, 1));
    if let Ok(Some(owner)) = Owner::read(&usual)
        && owner.has_been_at(root)
        && owner.describes(root, id)
    {
        return Ok((usual, Found::Own(owner)));
    }
    let mut recorded: Vec<_> = all(home).filter_map(|dir| Some((Owner::read(&dir).ok()??, dir))).collect();
    recorded.sort_by_cached_key(|(owner, dir)| (!owner.has_been_at(root), dir.clone()));
    if let Some((owner, dir)) = recorded.iter().find(|(owner, _)| owner.describes(root, id)) {
        return Ok((dir.clone(), Found::Own(owner.clone())));
    }

    let mut number = 1;
    while Owner::read(&home.join(name(root, number)))?.is_some() {
        number += 1;
    }
    let unrecorded = home.join(name(root, number));
    let mut alike = recorded.into_iter().filter(|(owner, _)| {
        owner.paths().any(|path| path.file_name() == root.file_name())
            && owner.likeness(root) == Likeness::Close
            && owner.whereabouts().is_none()
    });
    Ok(match (alike.next(), alike.next()) {
        // Where several are alike, the user must choose, unless just one has been at this path.
        (Some((owner, dir)), second)
            if !has_store(&unrecorded)
                && second.as_ref().is_none_or(|(other, _)| owner.has_been_at(root) && !other.has_been_at(root)) =>
        {
            (dir, Found::Alike(owner))
        }
        _ => (unrecorded, Found::Unrecorded),
    })
}

/// Tells the user of each state that a project which starts afresh at `root` could have been expected to have.
pub(super) fn warn_of_related(home: &Path, root: &Path) {
    for dir in all(home).filter(|dir| has_store(dir)) {
        let has_label =
            || dir.file_name().is_some_and(|name| name.as_bytes().starts_with(format!("{}-", label(root)).as_bytes()));
        let (whose, is_free) = match Owner::read(&dir) {
            Ok(Some(owner)) if owner.has_been_at(root) || owner.likeness(root) > Likeness::None => {
                let now = owner.whereabouts();
                let relation = if owner.has_been_at(root) {
                    "the project that was here before"
                } else {
                    "a project like this one"
                };
                let place = match &now {
                    Some(path) => format!("which is at {}", shown(path)),
                    None => format!("last seen at {}", shown(owner.latest_path())),
                };
                (format!("{relation}, {place}"), now.is_none())
            }
            Ok(None) | Err(_) if has_label() => ("an unknown project with the same name".into(), true),
            _ => continue,
        };
        let (root, dir) = (shown(root), shown(&dir));
        let verb = if is_free { "If that is this project" } else { "To take it from that project" };
        tracing::warn!(
            "{root} starts with no state. {dir} keeps that of {whose}, so a password that only that state masks can \
             show here. {verb}, run `veilfs state --adopt {dir}`"
        );
    }
}
