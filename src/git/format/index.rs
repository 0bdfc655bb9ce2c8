//! The entries of git's index, and the bytes of an index file.
//!
//! The shadow's index is always written anew from entries and never copied, because the extensions of the real index
//! can name hidden paths.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::object::{Format, Id};
use super::path::TreePath;
use super::tree::Node;

/// The flag bits that are kept: the conflict stage, assume-unchanged, intent-to-add and skip-worktree. They are at the
/// positions that `git ls-files --debug` prints.
const FLAGS: u32 = 0x3000 | 0x8000 | 1 << 29 | SKIP_WORKTREE;
const SKIP_WORKTREE: u32 = 1 << 30;
const EXTENDED: u32 = 0x4000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    pub mode: u32,
    pub id: Id,
    flags: u32,
    /// The file's ctime and mtime with their nanoseconds, then its device, inode, uid, gid and size. The view shows the
    /// same numbers, so copying them lets the agent's first `git status` finish without reading any file.
    #[serde(skip)]
    stat: [u32; 9],
}

impl IndexEntry {
    pub fn of(node: Node) -> Self {
        Self { mode: node.mode, id: node.id, flags: 0, stat: [0; 9] }
    }

    pub fn with(&self, id: Id) -> Self {
        Self { id, ..*self }
    }

    /// Whether git expects no file for this entry, as it does outside a sparse checkout.
    pub fn is_skipped(&self) -> bool {
        self.flags & SKIP_WORKTREE != 0
    }

    pub fn node(&self) -> Node {
        Node { mode: self.mode, id: self.id }
    }
}

impl PartialEq for IndexEntry {
    fn eq(&self, other: &Self) -> bool {
        (self.node(), self.flags) == (other.node(), other.flags)
    }
}

/// The entries of an index by path. A path has several entries only while it is in conflict.
pub type Index = BTreeMap<TreePath, Vec<IndexEntry>>;

/// Parses the output of `git ls-files -z --stage --debug`. `written` is the index file's mtime in seconds.
pub fn parse(mut listing: &[u8], written: u32) -> Option<Index> {
    let mut index = Index::new();
    while !listing.is_empty() {
        let (head, rest) = listing.split_once_str("\0")?;
        let (head, path) = head.split_once_str("\t")?;
        let (stat, rest) = rest.split_once_str("flags: ")?;
        let (flags, rest) = rest.split_once_str("\n")?;
        let mut head = head.to_str().ok()?.split(' ');
        let numbers = stat.to_str().ok()?.split([' ', ':', '\t', '\n']).filter_map(|word| word.parse().ok());
        let mut stat: [u32; 9] = numbers.collect::<Vec<_>>().try_into().ok()?;
        // Git distrusts an entry whose file changed in the same second as the index. The copy will be written later, so
        // the distrust has to be passed on in git's other way, which is a size of 0.
        if stat[2] >= written {
            stat[8] = 0;
        }
        index.entry(TreePath::new(path)).or_default().push(IndexEntry {
            mode: u32::from_str_radix(head.next()?, 8).ok()?,
            id: Id::parse(head.next()?)?,
            flags: u32::from_str_radix(flags.to_str().ok()?, 16).ok()? & FLAGS,
            stat,
        });
        listing = rest;
    }
    Some(index)
}

/// Encodes an index file with no extensions. Paths that are not safe to check out are left out.
pub fn bytes(index: &Index, format: Format) -> Vec<u8> {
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
