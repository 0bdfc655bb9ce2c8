//! Looks paths up in trees, compares two trees, and makes an edited copy of one.

use std::collections::BTreeMap;

use bstr::ByteSlice;

use super::objects::Objects;
use crate::error::{Error, Result};
use crate::git::format::{Change, Changes, DIRECTORY, Edits, Id, Kind, Node, TreePath, tree_bytes};

/// A comparison stops after this many paths. A few small trees that name each other can stand for billions.
const MAX_PATHS: usize = 2_000_000;
pub const MAX_DEPTH: usize = 256;

impl Objects {
    /// Returns the entry at `path` below `tree`.
    pub fn lookup(&mut self, tree: Id, path: &TreePath) -> Result<Option<Node>> {
        let mut node = Node { mode: DIRECTORY, id: tree };
        for name in path.names().filter(|_| !path.is_top()) {
            let entries = if node.is_tree() { self.tree(node.id)? } else { return Ok(None) };
            let Some((_, found)) = entries.iter().find(|(entry, _)| **entry == *name) else { return Ok(None) };
            node = *found;
        }
        Ok(Some(node))
    }

    /// Returns the entry at `path`, unless it is a directory.
    pub fn leaf(&mut self, tree: Id, path: &TreePath) -> Result<Option<Node>> {
        Ok(self.lookup(tree, path)?.filter(|node| !node.is_tree()))
    }

    /// Returns every path that differs between two trees, and refuses a tree with a name that git would not write.
    pub fn diff(&mut self, old: Id, new: Id) -> Result<Changes> {
        let (mut changes, mut visited) = (Changes::new(), 0);
        let mut work = vec![(TreePath::default(), 0, old, new)];
        while let Some((dir, depth, old, new)) = work.pop() {
            let (old, new) = (self.tree(old)?, self.tree(new)?);
            let mut names: BTreeMap<&[u8], [Option<Node>; 2]> = BTreeMap::new();
            for (side, tree) in [&old, &new].into_iter().enumerate() {
                for (name, node) in tree.iter() {
                    let odd = name.is_empty() || name.contains(&b'/') || name.len() > 255;
                    if names.entry(name).or_default()[side].replace(*node).is_some() || odd {
                        return Err(Error::failure(format!("a tree has a bad or repeated name: {}", dir.join(name))));
                    }
                }
            }
            visited += names.len();
            if visited > MAX_PATHS || depth > MAX_DEPTH {
                return Err(Error::failure("a tree has over 2 million paths or 256 levels"));
            }
            for (name, sides) in names.into_iter().filter(|(_, [old, new])| old != new) {
                let [old, new] = sides.map(|node| node.filter(|it| it.is_tree()).map_or(self.empty_tree, |it| it.id));
                if old != new {
                    work.push((dir.join(name), depth + 1, old, new));
                }
                let [old, new] = sides.map(|node| node.filter(|it| !it.is_tree()));
                if old != new {
                    changes.insert(dir.join(name), Change { old, new });
                }
            }
        }
        Ok(changes)
    }

    /// Applies `edits` to `tree` and returns the new tree. A directory that becomes empty is removed. It is an error
    /// for a file to take the place of a directory that still holds something.
    pub fn edit(&mut self, tree: Id, edits: &Edits) -> Result<Id> {
        self.edit_below(tree, &TreePath::default(), edits.iter().map(|(path, node)| (path.bytes(), *node)).collect())
    }

    fn edit_below(&mut self, tree: Id, dir: &TreePath, edits: Vec<(&[u8], Option<Node>)>) -> Result<Id> {
        if edits.is_empty() {
            return Ok(tree);
        }
        let mut groups: BTreeMap<&[u8], (Option<Option<Node>>, Vec<_>)> = BTreeMap::new();
        for (path, node) in edits {
            match path.split_once_str("/") {
                Some((name, rest)) => groups.entry(name).or_default().1.push((rest, node)),
                None => groups.entry(path).or_default().0 = Some(node),
            }
        }
        let mut entries: BTreeMap<_, _> = self.tree(tree)?.iter().cloned().collect();
        for (name, (own, below)) in groups {
            let old = entries.remove(name);
            let leaf = own.unwrap_or(old.filter(|node| !node.is_tree()));
            let subtree = old.filter(|node| node.is_tree()).map_or(self.empty_tree, |node| node.id);
            let subtree = self.edit_below(subtree, &dir.join(name), below)?;
            match (leaf, subtree != self.empty_tree) {
                (Some(_), true) => {
                    return Err(Error::failure(format!("{} would be both a file and a directory", dir.join(name))));
                }
                (Some(leaf), false) => entries.insert(name.into(), leaf),
                (None, true) => entries.insert(name.into(), Node { mode: DIRECTORY, id: subtree }),
                (None, false) => None,
            };
        }
        Ok(self.put(Kind::Tree, tree_bytes(entries.into_iter().collect())))
    }
}
