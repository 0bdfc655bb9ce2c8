//! Keeps the shadow's index in step with the real one.
//!
//! Only two kinds of path are touched: those that the user has staged since the last step, and those that a move of the
//! shadow's `HEAD` changes. Everything else that the agent has staged stays.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Exporter;
use crate::error::Result;
use crate::git::format::{HEAD, Index, IndexEntry, Node, Refs, TreePath, refs};
use crate::git::pace::Audience;
use crate::git::repo::IndexSnapshot;

impl Exporter<'_> {
    /// Updates the shadow's index for its refs going from `current` to `after`. Returns false if the agent's git is
    /// using the index, in which case nothing has changed.
    pub(super) fn export_index(&mut self, current: &Refs, after: &Refs) -> Result<bool> {
        let (old, new) = (refs::resolve(current, HEAD), refs::resolve(after, HEAD));
        let mut moved = Default::default();
        if old != new {
            // If the agent's `HEAD` cannot be read, every path counts as changed.
            let (old, new) = (self.shadow.tree_of(old, self.id_map), self.shadow.tree_of(new, self.id_map)?);
            let objects = &mut self.shadow.objects;
            moved = old.and_then(|old| objects.diff(old, new)).or_else(|_| objects.diff(objects.empty_tree, new))?;
        }
        // What the user has staged only makes sense in the shadow if both sides will be on the same commit.
        let in_step = new.and_then(|id| self.id_map.to_real(id)) == refs::resolve(&self.real.refs, HEAD);
        let stamp = fs::metadata(self.real.index_file()).ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        let is_missing = !self.shadow.dir.has("index") && self.pace.agent_is_quiet();
        let is_seen = stamp.is_some() && [self.progress.index_stamp, self.ledger.index_stamp].contains(&stamp);
        if moved.is_empty() && !is_missing && (is_seen || !in_step) {
            return Ok(true);
        }

        let inside = |(full, entries): (TreePath, _)| Some((self.real.inside(&full)?, entries));
        let real: Index = self.real.read_index()?.into_iter().filter_map(inside).collect();
        let seen = self.record_dir.seen_index()?;
        let staged = real.keys().chain(seen.keys()).filter(|path| in_step && real.get(*path) != seen.get(*path));
        let mut paths: BTreeSet<&TreePath> = staged.chain(moved.keys()).collect();
        if !paths.is_empty() || is_missing {
            let snapshot = IndexSnapshot::take(&self.shadow.dir, Path::new("index"), self.real.format)?;
            let mut index = snapshot.entries.clone().unwrap_or_default();
            if snapshot.entries.is_none() {
                paths.extend(real.keys());
            }
            for path in paths {
                let change = moved.get(path).filter(|_| !in_step);
                let skipped = index.get(path).and_then(|entries| entries.first()).filter(|entry| entry.is_skipped());
                let entry = |node: Node| skipped.map_or(IndexEntry::of(node), |entry| entry.with(node.id));
                let mut entries = Vec::from_iter(change.and_then(|change| change.new).map(entry));
                for entry in real.get(path).filter(|_| change.is_none()).into_iter().flatten() {
                    entries.extend(self.staged(path, entry.node())?.map(|node| entry.with(node.id)));
                }
                index.insert(path.clone(), entries);
            }
            self.install()?;
            index.retain(|_, entries| !entries.is_empty());
            if snapshot.entries.as_ref() != Some(&index) && !snapshot.replace(&self.shadow.dir, &index)? {
                return Ok(false);
            }
        }
        if in_step {
            self.progress.index_stamp = stamp;
            // Each `git status` of the user's may rewrite the real index. That alone is not worth writing the ledger.
            if real != seen || self.pace.audience != Audience::ThisSession {
                self.ledger.index_stamp = stamp;
            }
            if real != seen {
                self.record_dir.save_seen_index(&real)?;
            }
        }
        Ok(true)
    }
}
