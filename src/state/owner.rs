//! The record in a state directory that says which project it belongs to.
//!
//! A directory keeps its inode number and birth time when it is renamed, and no other directory gets both. The device
//! number is left out, since it can change at a reboot. A move to another filesystem or a restore from a backup makes
//! new inodes, but keeps the sizes and times of files, which a fresh clone does not. So the record also lists those of
//! the project's top entries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::backing::{self, FileId, Stat};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::text::shown;

pub(super) const NAME: &str = "project";
const VERSION: u32 = 1;
const MOST_PATHS: usize = 8;
const MOST_ENTRIES: usize = 32;

/// Git writes this file when it makes a repository and never again, so it tells two clones apart.
const REPOSITORY: &str = ".git/description";

/// Archives and images that are built reproducibly give every file one early time, which says nothing. This is 2001.
const EARLIEST: i64 = 1_000_000_000_000_000_000;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub version: u32,
    /// Where the project has been seen, the latest first. Bind mounts and containers give a project several paths.
    pub paths: Vec<String>,
    pub inode: u64,
    /// 0 where the filesystem keeps no birth time.
    pub born: i64,
    /// The size and modification time of entries of the project, by name.
    pub entries: BTreeMap<String, (u64, i64)>,
    /// The parts that the state directory had when this was written, so that a missing one is noticed.
    pub parts: Vec<String>,
}

/// How many of the recorded entries a directory has, with their sizes and times.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Likeness {
    None,
    Some,
    /// Most of them, and it is not another clone.
    Close,
}

pub(super) fn identity(dir: &Path) -> Option<FileId> {
    Stat::at(rustix::fs::CWD, dir.as_os_str()).ok().filter(Stat::is_dir).map(|stat| stat.id)
}

fn size_and_time(root: &Path, name: &str) -> Option<(u64, i64)> {
    let stat = Stat::at(rustix::fs::CWD, root.join(name).as_os_str()).ok()?;
    Some((if stat.is_dir() { 0 } else { stat.size }, stat.stamp().mtime))
}

impl Owner {
    /// Describes the project at `root` as it is now, and keeps the paths of an `earlier` record.
    pub fn describe(root: &Path, id: FileId, earlier: Option<&Self>) -> Self {
        let here = percent_encode(root.as_os_str().as_bytes(), ESCAPED).to_string();
        let others = earlier.iter().flat_map(|earlier| &earlier.paths).filter(|path| **path != here).cloned();
        let listed = root.read_dir().into_iter().flatten().flatten();
        let mut names: Vec<String> = listed.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| name != ".git");
        names.sort();
        let names = names.into_iter().take(MOST_ENTRIES).chain([REPOSITORY.into()]);
        let entries = names.filter_map(|name| Some((size_and_time(root, &name)?, name)));
        Self {
            version: VERSION,
            paths: [here.clone()].into_iter().chain(others).take(MOST_PATHS).collect(),
            inode: id.ino,
            born: id.born,
            entries: entries.filter(|((_, time), _)| *time > EARLIEST).map(|(stamp, name)| (name, stamp)).collect(),
            parts: Vec::new(),
        }
    }

    /// Reads the record of the state directory `dir`. Earlier releases wrote none.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let file = dir.join(NAME);
        let why = match backing::read_following_links(&file, 1 << 20).map(|json| serde_json::from_slice::<Self>(&json))
        {
            Ok(Ok(owner)) if owner.version == VERSION => return Ok(Some(owner)),
            Ok(_) => "is damaged, or from a later release".into(),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            Err(cause) => format!("cannot be read ({cause})"),
        };
        let (file, dir) = (shown(&file), shown(dir));
        Err(Error::new(
            ErrorKind::State,
            format!(
                "{file} {why}, so it is not known which project that state belongs to. Nothing else is lost. If it is \
                 this project's, run `veilfs state --adopt {dir}`; if not, move that directory away"
            ),
        ))
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let file = dir.join(NAME);
        let write = || io::Result::Ok(backing::replace(&file, &serde_json::to_vec(self)?, 0o600)?);
        write().context(|| format!("cannot write {}", shown(&file)))
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.paths.iter().map(|path| OsString::from_vec(percent_decode_str(path).collect()).into())
    }

    pub fn latest_path(&self) -> PathBuf {
        self.paths().next().unwrap_or_default()
    }

    pub fn has_identity(&self, id: FileId) -> bool {
        (id.ino, id.born) == (self.inode, self.born)
    }

    /// This record changed so that it describes no project, and none is like it.
    pub fn disowned(self) -> Self {
        Self { inode: 0, born: 0, entries: BTreeMap::new(), ..self }
    }

    pub fn has_been_at(&self, root: &Path) -> bool {
        self.paths().any(|path| path == root)
    }

    pub fn likeness(&self, root: &Path) -> Likeness {
        // Archives and some filesystems keep times less exactly.
        let is_kept = |(name, &(size, time)): (&String, &(u64, i64))| {
            let mut roundings = [1, 100, 1_000, 1_000_000, 1_000_000_000].into_iter().map(|unit| time - time % unit);
            size_and_time(root, name).is_some_and(|now| roundings.any(|time| now == (size, time)))
        };
        let kept = self.entries.iter().filter(|&entry| is_kept(entry)).count();
        match self.entries.get_key_value(REPOSITORY) {
            _ if kept == 0 => Likeness::None,
            repository if repository.is_none_or(is_kept) && 2 * kept > self.entries.len() => Likeness::Close,
            _ => Likeness::Some,
        }
    }

    /// Whether the directory `id` at `root` is the recorded one, with the recorded project still in it.
    fn is(&self, root: &Path, id: FileId) -> bool {
        if !self.has_identity(id) {
            return false;
        }
        match self.likeness(root) {
            Likeness::Close => true,
            // With no birth time, this may be a new directory that was given the same inode number.
            Likeness::Some => id.born != 0 || self.has_been_at(root),
            Likeness::None if id.born == 0 => self.entries.is_empty() && self.has_been_at(root),
            // The directory may have been emptied, and another project put into it.
            Likeness::None => {
                let has_a_name = self.entries.keys().any(|name| size_and_time(root, name).is_some());
                !self.entries.contains_key(REPOSITORY) && (has_a_name || self.entries.len() < 3)
            }
        }
    }

    /// Whether this is the record of the project at `root`.
    pub fn describes(&self, root: &Path, id: FileId) -> bool {
        // A snapshot of a filesystem has the same inodes as the original, but it is on another device.
        let is_original = |path: PathBuf| identity(&path).is_some_and(|it| it.dev != id.dev && self.is(&path, it));
        self.is(root, id) && (self.has_been_at(root) || !self.paths().any(is_original))
    }

    /// Where the recorded project is now, if that is at one of its paths or next to one.
    pub fn whereabouts(&self) -> Option<PathBuf> {
        let beside = self.paths().filter_map(|path| path.parent()?.read_dir().ok()).flatten().flatten();
        let beside = beside.filter(|entry| entry.ino() == self.inode).map(|entry| entry.path());
        self.paths().chain(beside).find(|path| identity(path).is_some_and(|id| self.is(path, id)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_is_told_from_others_whatever_the_filesystem_reports() {
        let scratch = tempfile::tempdir().unwrap();
        let [root, other] = ["shop", "other"].map(|name| scratch.path().join(name));
        for (dir, content) in [(&root, "shop"), (&other, "another")] {
            std::fs::create_dir(dir).unwrap();
            std::fs::write(dir.join("README.md"), content).unwrap();
        }
        let id = identity(&root).unwrap();
        let owner = Owner::describe(&root, id, None);
        let on_another_device = FileId { dev: id.dev + 1, ..id };
        assert!(owner.describes(&root, on_another_device), "after a reboot");
        assert!(!owner.describes(&other, on_another_device), "a snapshot");
        assert!(!owner.describes(&root, FileId { born: id.born + 1, ..id }), "a reused inode number");

        let unborn = FileId { born: 0, ..id };
        let owner = Owner::describe(&root, unborn, None);
        assert!(owner.describes(&root, unborn));
        std::fs::rename(&root, scratch.path().join("moved")).unwrap();
        std::fs::rename(&other, &root).unwrap();
        assert!(owner.describes(&scratch.path().join("moved"), unborn), "a move with no birth time");
        assert!(!owner.describes(&root, unborn), "a reused inode number with no birth time");
    }
}
