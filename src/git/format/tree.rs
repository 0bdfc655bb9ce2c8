//! The bytes of a tree object, and the types that describe changes to a tree.

use std::collections::BTreeMap;

use bstr::ByteSlice;

use super::object::{Format, Id};
use super::path::TreePath;

pub const DIRECTORY: u32 = 0o040000;
pub const SYMLINK: u32 = 0o120000;
pub const SUBMODULE: u32 = 0o160000;

/// One entry of a tree, without its name: a file, a symlink, a directory or a submodule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub mode: u32,
    pub id: Id,
}

impl Node {
    pub fn is_tree(self) -> bool {
        self.mode == DIRECTORY
    }

    pub fn is_blob(self) -> bool {
        !matches!(self.mode, DIRECTORY | SUBMODULE)
    }
}

pub type Tree = Vec<(Box<[u8]>, Node)>;

pub fn parse_tree(mut data: &[u8], format: Format) -> Option<Tree> {
    let mut tree = Vec::new();
    while !data.is_empty() {
        let (mode, rest) = data.split_once_str(" ")?;
        let (name, rest) = rest.split_once_str("\0")?;
        let (id, rest) = rest.split_at_checked(format.id_len())?;
        let mode = u32::from_str_radix(mode.to_str().ok()?, 8).ok()?;
        // Old versions of git wrote other permission bits. Git reads them as one of these two modes.
        let mode = match mode & 0o170000 {
            0o100000 if mode & 0o100 == 0 => 0o100644,
            0o100000 => 0o100755,
            kind @ (DIRECTORY | SYMLINK | SUBMODULE) => kind,
            _ => return None,
        };
        tree.push((name.into(), Node { mode, id: Id::from_bytes(id) }));
        data = rest;
    }
    Some(tree)
}

pub fn tree_bytes(mut tree: Tree) -> Vec<u8> {
    // Git sorts a directory as if its name ended in a slash.
    fn key((name, node): &(Box<[u8]>, Node)) -> impl Iterator<Item = &u8> {
        name.iter().chain(node.is_tree().then_some(&b'/'))
    }
    tree.sort_by(|a, b| key(a).cmp(key(b)));
    let entry = |name, node: &Node| [format!("{:o} ", node.mode).as_bytes(), name, b"\0", node.id.bytes()].concat();
    bstr::concat(tree.iter().map(|(name, node)| entry(name, node)))
}

/// An object and the path that it is at. The same blob can be masked differently at another path.
pub type Placed = (TreePath, Id);

/// How one path differs between two trees. A directory counts as nothing being there.
#[derive(Clone, Copy)]
pub struct Change {
    pub old: Option<Node>,
    pub new: Option<Node>,
}

pub type Changes = BTreeMap<TreePath, Change>;

/// The new entry for each path that an edit touches. `None` deletes the path.
pub type Edits = BTreeMap<TreePath, Option<Node>>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_sorts_as_if_it_ended_in_a_slash() {
        let node = |mode| Node { mode, id: Format::Sha1.null() };
        let tree = vec![(b"a"[..].into(), node(DIRECTORY)), (b"a.b"[..].into(), node(0o100644))];
        let sorted = parse_tree(&tree_bytes(tree), Format::Sha1).unwrap();
        assert_eq!(&*sorted[0].0, b"a.b");
    }
}
