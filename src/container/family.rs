//! A SQLite database and its *companions*: the write-ahead log, the shared memory and the rollback journal.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::source::OnDisk;
use crate::backing::Tree;

/// What SQLite appends to a database's name for its companions.
const COMPANIONS: [&str; 3] = ["-wal", "-shm", "-journal"];

/// The database that `path` would be a companion of, going by its name.
pub(crate) fn database_of(path: &Path) -> Option<&Path> {
    let name = COMPANIONS.iter().find_map(|suffix| path.as_os_str().as_bytes().strip_suffix(suffix.as_bytes()))?;
    (!name.is_empty() && !name.ends_with(b"/")).then(|| Path::new(OsStr::from_bytes(name)))
}

/// The paths of a database and of its companions, given any one of them.
pub(crate) fn family_of(path: &Path) -> impl Iterator<Item = PathBuf> {
    let database = database_of(path).unwrap_or(path).as_os_str();
    [""].into_iter().chain(COMPANIONS).map(move |suffix| [database, suffix.as_ref()].join(OsStr::new("")).into())
}

/// Opens the database that `path` is a companion of, for reading.
pub(crate) fn open_database_of(tree: &Tree, path: &Path) -> Option<OnDisk> {
    OnDisk::new(tree.file(database_of(path)?, OFlags::RDONLY).ok()?).ok()
}
