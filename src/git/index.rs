//! Index files. The shadow's is written anew from entries, since the extensions of the real one name hidden paths.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::command::{self, Git};
use super::dir::{self, Dir};
use super::object::{Format, Id, Node};
use super::path::TreePath;
use super::store::private_repository;
use crate::error::{Context, Error, Result};

/// The stage, assume-unchanged, intent-to-add and skip-worktree, where git keeps them in memory.
const FLAGS: u32 = 0x3000 | 0x8000 | 1 << 29 | 1 << 30;
const EXTENDED: u32 = 0x4000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub mode: u32,
    pub id: Id,
    flags: u32,
    /// ctime and mtime with their nanoseconds, device, inode, uid, gid and size. The view passes them through, so
    /// with them the agent's first `git status` reads no file.
    #[serde(skip)]
    stat: [u32; 9],
}

impl Entry {
    pub fn of(node: Node) -> Self {
        Self { mode: node.mode, id: node.id, flags: 0, stat: [0; 9] }
    }

    pub fn with(&self, id: Id) -> Self {
        Self { id, ..*self }
    }

    pub fn node(&self) -> Node {
        Node { mode: self.mode, id: self.id }
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        (self.node(), self.flags) == (other.node(), other.flags)
    }
}

/// A path in conflict has several entries.
pub(super) type Index = BTreeMap<TreePath, Vec<Entry>>;

/// The entries of the index file at `file`, which need not exist.
pub(super) fn read(git: &Git, file: &Path) -> Result<Index> {
    let written = fs::metadata(file).map_or(0, |it| it.mtime() as u32);
    let listing = command::run(git.command(["ls-files", "-z", "--stage", "--debug"]).env("GIT_INDEX_FILE", file), b"")?;
    parse(&listing, written).ok_or_else(|| Error::failure("git ls-files printed something unexpected"))
}

fn parse(mut listing: &[u8], written: u32) -> Option<Index> {
    let mut index = Index::new();
    while !listing.is_empty() {
        let (head, rest) = listing.split_once_str("\0")?;
        let (head, path) = head.split_once_str("\t")?;
        let (stat, rest) = rest.split_once_str("flags: ")?;
        let (flags, rest) = rest.split_once_str("\n")?;
        let mut head = head.to_str().ok()?.split(' ');
        let numbers = stat.to_str().ok()?.split([' ', ':', '\t', '\n']).filter_map(|word| word.parse().ok());
        let mut stat: [u32; 9] = numbers.collect::<Vec<_>>().try_into().ok()?;
        // Git does not trust an entry as new as its index. In a later file, only a size of 0 says so.
        if stat[2] >= written {
            stat[8] = 0;
        }
        index.entry(TreePath::new(path)).or_default().push(Entry {
            mode: u32::from_str_radix(head.next()?, 8).ok()?,
            id: Id::parse(head.next()?)?,
            flags: u32::from_str_radix(flags.to_str().ok()?, 16).ok()? & FLAGS,
            stat,
        });
        listing = rest;
    }
    Some(index)
}

fn bytes(index: &Index, format: Format) -> Vec<u8> {
    let entries =
        || index.iter().filter(|(path, _)| path.is_safe()).flat_map(|(p, all)| all.iter().map(move |e| (p, e)));
    let version = 2 + u32::from(entries().any(|(_, entry)| entry.flags > 0xffff));
    let mut data = [&b"DIRC"[..], &version.to_be_bytes(), &(entries().count() as u32).to_be_bytes()].concat();
    for (path, entry) in entries() {
        let start = data.len();
        let numbers = entry.stat[..6].iter().chain([&entry.mode]).chain(&entry.stat[6..]);
        data.extend(numbers.flat_map(|number| number.to_be_bytes()));
        data.extend(entry.id.bytes());
        let extended = (entry.flags >> 16) as u16;
        let flags = entry.flags | path.bytes().len().min(0xfff) as u32 | if extended == 0 { 0 } else { EXTENDED };
        data.extend((flags as u16).to_be_bytes());
        if extended != 0 {
            data.extend(extended.to_be_bytes());
        }
        data.extend(path.bytes());
        data.resize(data.len() + 8 - (data.len() - start) % 8, 0);
    }
    data.extend(format.digest(&[&data]).bytes());
    data
}

/// An index of the shadow's, as it was at one moment.
pub(super) struct Snapshot {
    /// `None` if the file is missing, or git cannot read it alone.
    pub entries: Option<Index>,
    original: Option<Vec<u8>>,
}

impl Snapshot {
    pub fn take(dir: &Dir, path: &Path, format: Format) -> Result<Self> {
        if dir.read(path).is_err() {
            dir.remove(path)?;
        }
        let Some(file) = dir.file(path)? else { return Ok(Self { entries: None, original: None }) };
        let written = file.metadata().and_then(|it| it.modified()).context(|| "cannot read the shadow's index")?;
        let original = dir::content(&file, path)?;
        let copy = dir.stage(&original)?;
        fs::File::open(&copy).and_then(|copy| copy.set_modified(written)).context(|| "cannot copy an index")?;
        Ok(Self { entries: read(&private_repository(dir, format)?, &copy).ok(), original: Some(original) })
    }

    /// Replaces the file. False if the agent has changed or locked it since.
    pub fn replace(&self, dir: &Dir, path: &Path, index: &Index, format: Format) -> Result<bool> {
        let file = dir.stage(&bytes(index, format))?;
        // This adds the cache of tree ids that spares `git status` a walk of HEAD. It fails during a conflict.
        let mut write_tree = private_repository(dir, format)?.command(["write-tree", "--missing-ok"]);
        let _ = command::run(write_tree.env("GIT_INDEX_FILE", &file), b"");
        match dir.lock(path, &fs::read(&file).context(|| "cannot read back an index")?)? {
            Some(lock) if dir.read(path)? == self.original => lock.commit().map(|()| true),
            _ => Ok(false),
        }
    }
}
