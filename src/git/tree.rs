//! Comparing and editing trees.

use std::collections::BTreeMap;

use bstr::ByteSlice;

use super::object::{self, DIRECTORY, Id, Kind, Node};
use super::path::TreePath;
use super::store::Store;
use crate::error::{Error, Result};

/// A few small trees that name each other many times can stand for billions of paths.
const MAX_PATHS: usize = 2_000_000;
pub(super) const MAX_DEPTH: usize = 256;

/// How one path that is not a directory differs.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub old: Option<Node>,
    pub new: Option<Node>,
}

pub(super) type Changes = BTreeMap<TreePath, Change>;
/// For each path, what it becomes. `None` deletes it.
pub(super) type Edits = BTreeMap<TreePath, Option<Node>>;

impl Store {
    pub fn lookup(&mut self, tree: Id, path: &TreePath) -> Result<Option<Node>> {
        let mut node = Node { mode: DIRECTORY, id: tree };
        for name in path.names().filter(|_| !path.is_top()) {
            let entries = if node.is_tree() { self.tree(node.id)? } else { return Ok(None) };
            let Some((_, found)) = entries.iter().find(|(entry, _)| **entry == *name) else { return Ok(None) };
            node = *found;
        }
        Ok(Some(node))
    }

    /// What is at `path`, unless it is a directory.
    pub fn leaf(&mut self, tree: Id, path: &TreePath) -> Result<Option<Node>> {
        Ok(self.lookup(tree, path)?.filter(|node| !node.is_tree()))
    }

    pub fn diff(&mut self, old: Id, new: Id) -> Result<Changes> {
        let mut changes = Changes::new();
        let mut work = vec![(TreePath::default(), 0, old, new)];
        let mut visited = 0;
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

    /// A new tree. Directories that become empty go; a file never takes the place of one that still holds something.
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
        Ok(self.put(Kind::Tree, object::tree_bytes(entries.into_iter().collect())))
    }
}
