//! Completes a commit that the agent could only make in part, because it cannot see every file.
//!
//! When a directory moves, the protected files in it move along on disk, and so they do in the commit. When the agent
//! repeats or reverts a commit that changed a protected file, that change is added too, but only the user can approve it.

use std::collections::{BTreeMap, BTreeSet};

use bstr::ByteSlice;

use super::{Importer, objection::Objection};
use crate::error::Result;
use crate::git::format::{Change, Changes, Commit, Edits, Id, TreePath};

/// What git writes in a message before the id of a commit, and whether the new commit undoes that one.
const MENTIONS: [(&str, bool); 3] =
    [("This reverts commit ", true), ("(cherry picked from commit ", false), ("\ncommit ", false)];

impl Importer<'_> {
    /// Adds to `edits` the unseen changes of the real commits that `commit` repeats or reverts. `top` is the real tree
    /// of its parent.
    pub(super) fn repeat_unseen(&mut self, commit: &Commit, top: Id, edits: &mut Edits) -> Result<()> {
        let (message, authorship, length) = (commit.message(), commit.authorship(), 2 * self.real.format.id_len());
        let mut sources = BTreeSet::new();
        for (words, undoes) in MENTIONS {
            let ids = message.find_iter(words).filter_map(|at| Id::parse(message[at + words.len()..].get(..length)?));
            sources.extend(ids.filter_map(|id| Some((self.id_map.to_real(id)?, undoes))));
        }
        let originals = self.id_map.commits.iter().filter(|(_, known)| known.authorship == authorship);
        sources.extend(originals.filter(|(id, _)| !self.id_map.own.contains(id)).map(|(&id, _)| (id, false)));
        for (source, undoes) in sources {
            // A source that the real repository has lost, or whose parent it lacks, has nothing to add.
            let Ok(changes) = self.changes_of(source) else { continue };
            for (full, Change { old, new }) in changes {
                let new = if undoes { old } else { new };
                let is_unseen = self.real.inside(&full).is_some_and(|path| !self.masking.shows(&path));
                if is_unseen && self.real.objects.leaf(top, &full)? != new {
                    self.objections.raise(Objection::LeavesOut(full.clone()));
                    edits.insert(full, new);
                }
            }
        }
        Ok(())
    }

    fn changes_of(&mut self, id: Id) -> Result<Changes> {
        let commit = self.real.objects.commit(id)?;
        let before = self.real.tree_of(commit.parents.first().copied())?;
        self.real.objects.diff(before, commit.tree)
    }

    /// Adds to `edits` the moves of the unseen files in directories that `changes` moves. `tree` is the agent's new
    /// tree, and `ours` is the project's real tree before the change.
    pub(super) fn move_unseen(&mut self, changes: &Changes, tree: Id, ours: Id, edits: &mut Edits) -> Result<()> {
        let mut handled = BTreeSet::new();
        // The deepest directories come first, since one may have moved to another place than the one above it.
        for (from, to) in moved_dirs(changes).into_iter().rev() {
            let old = self.real.objects.lookup(ours, &from)?.filter(|node| node.is_tree());
            let is_gone = self.shadow.objects.lookup(tree, &from)?.is_none();
            let Some(old) = old.filter(|_| is_gone) else { continue };
            for (below, Change { new: node, .. }) in self.real.objects.diff(self.real.objects.empty_tree, old.id)? {
                let (source, target) = (from.join(below.bytes()), to.join(below.bytes()));
                if changes.contains_key(&source) || !handled.insert(source.clone()) {
                    continue;
                }
                let is_on_disk =
                    |path: &TreePath| self.real.project_root.join(path.as_path()).symlink_metadata().is_ok();
                let stays_unseen = target.is_safe() && !self.masking.shows(&target);
                let has_moved = !is_on_disk(&source) && is_on_disk(&target);
                if has_moved && stays_unseen && self.real.objects.lookup(ours, &target)?.is_none() {
                    edits.insert(self.real.prefix.join(source.bytes()), None);
                    edits.insert(self.real.prefix.join(target.bytes()), node);
                } else {
                    self.objections.raise(Objection::LeavesBehind(source));
                }
            }
        }
        Ok(())
    }
}

/// Returns the directories that `changes` may have moved, each with its new path. A file counts as moved if one of the
/// same name is added, and one with the same content is preferred.
fn moved_dirs(changes: &Changes) -> BTreeMap<TreePath, TreePath> {
    let (mut by_name, mut by_content) = (BTreeMap::new(), BTreeMap::new());
    for (path, change) in changes.iter().filter(|(_, change)| change.old.is_none()) {
        by_name.insert(path.names().last(), path);
        by_content.insert((path.names().last(), change.new.map(|node| node.id)), path);
    }
    let mut dirs = BTreeMap::new();
    for (path, change) in changes.iter().filter(|(_, change)| change.new.is_none()) {
        let name = path.names().last();
        let Some(new) = by_content.get(&(name, change.old.map(|node| node.id))).or(by_name.get(&name)) else {
            continue;
        };
        let (mut from, mut to) = (path.as_path(), new.as_path());
        while let (Some(old), Some(new), true) = (from.parent(), to.parent(), from.file_name() == to.file_name()) {
            if old.as_os_str().is_empty() {
                break;
            }
            dirs.entry(TreePath::of(old)).or_insert_with(|| TreePath::of(new));
            (from, to) = (old, new);
        }
    }
    dirs
}
