//! Makes the shadow's version of real commits, trees, blobs and tags.
//!
//! An object with nothing to mask is copied and keeps its id. A tree or blob that changes gets a new id. A commit or
//! tag that changes gets a *twin*: a masked stand-in that git shows under the real id, by way of `refs/replace/`.

use std::collections::BinaryHeap;

use rustc_hash::FxHashSet;

use super::{Exporter, install::Purpose};
use crate::error::{Error, Result};
use crate::git::format::{self, Commit, HEAD, Id, Kind, Node, Object, Placed, SUBMODULE, ShadowId, TreePath, refs};
use crate::git::repo::{Found, MAX_DEPTH};
use crate::git::state::{Exported, Fact, IdMap};

/// Blobs are masked in groups of this many. The masked ones are written out once they take up `MEMORY` bytes.
const GROUP: usize = 256;
const MEMORY: usize = 128 << 20;
/// How many commits one step of deepening takes in. It is small because a new commit waits for that step to end.
const DEEPER: usize = 150;
/// A file shorter than this may have the same content as a protected one by chance.
const MIN_DISTINCT_LENGTH: usize = 8;

/// The blobs below some trees that the id map does not know yet.
#[derive(Default)]
struct NewBlobs {
    /// The trees and blobs that have been visited.
    seen: FxHashSet<Placed>,
    visible: Vec<Placed>,
    protected: Vec<Placed>,
}

impl Exporter<'_> {
    /// Exports some more of the older history. Returns false once there is no more to take in.
    pub fn deepen(&mut self) -> Result<bool> {
        let ends: Vec<Id> = self.id_map.boundary().map(|(&id, _)| id).collect();
        self.batch.purpose = Purpose::Deepen;
        let found = self.history(ends, DEEPER)?;
        self.install().map(|()| found)
    }

    /// Exports `tips` and about `budget` commits behind them, newest first. Returns whether any of them was new.
    pub(super) fn history(&mut self, tips: impl IntoIterator<Item = Id>, budget: usize) -> Result<bool> {
        let commits = self.walk(tips, budget)?;
        if commits.is_empty() {
            return Ok(false);
        }
        let tops = commits.iter().map(|(_, commit)| self.real.project_tree(commit.tree)).collect::<Result<Vec<_>>>()?;
        let mut blobs = NewBlobs::default();
        for &top in &tops {
            self.find_blobs(TreePath::default(), top, 0, &mut blobs)?;
        }
        self.learn_from(&blobs.protected)?;
        self.note_masking();
        self.leave_out_protected(&mut blobs)?;
        for group in blobs.visible.chunks(GROUP) {
            self.blobs(group, |path, real, shadow| Some(Fact::Blob(path, real, shadow)))?;
        }
        for ((id, commit), top) in commits.into_iter().zip(tops) {
            let tree = self.tree(TreePath::default(), top)?.unwrap_or(self.shadow.objects.empty_tree);
            self.commit(id, commit, tree);
        }
        Ok(true)
    }

    /// Chooses the commits to export. It takes either all parents of a commit or none, because git treats a commit at
    /// the end of a shallow history as having no parents at all.
    fn walk(&mut self, tips: impl IntoIterator<Item = Id>, budget: usize) -> Result<Vec<(Id, Commit)>> {
        let Self { id_map, real, ledger, masking, .. } = self;
        let (mut found, mut seen, mut queue) = (Vec::new(), FxHashSet::default(), BinaryHeap::new());
        let mut next: Vec<Id> = tips.into_iter().collect();
        queue.extend(next.iter().filter_map(|id| id_map.commits.get(id)).map(|it| (it.time, it.parents.clone())));
        loop {
            for id in next.into_iter().filter(|id| !id_map.commits.contains_key(id) && seen.insert(*id)) {
                // A shallow clone lacks the parents of its oldest commits.
                if let Found::Object(Object { kind: Kind::Commit, data }) = real.objects.find(id)? {
                    let commit = Commit::parse(id, &data)?;
                    queue.push((commit.time(), commit.parents.clone()));
                    found.push((id, commit));
                }
            }
            let Some((time, parents)) = queue.pop().filter(|_| found.len() < budget) else { return Ok(found) };
            if id_map.commits.len() + found.len() < masking.policy.git.history || ledger.horizon.is_none() {
                ledger.horizon = Some(time.min(ledger.horizon.unwrap_or(time)));
            }
            if ledger.horizon.is_some_and(|horizon| time < horizon) {
                return Ok(found);
            }
            next = parents;
        }
    }

    fn find_blobs(&mut self, dir: TreePath, tree: Id, depth: usize, blobs: &mut NewBlobs) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::failure(format!("tree {} is nested over {MAX_DEPTH} levels deep", tree.short())));
        }
        for (name, node) in self.real.objects.tree(tree)?.iter().filter(|(_, node)| node.mode != SUBMODULE) {
            let entry = (dir.join(name), node.id);
            match node.is_tree() {
                _ if self.id_map.entries.contains_key(&entry) || !blobs.seen.insert(entry.clone()) => {}
                true => self.find_blobs(entry.0, node.id, depth + 1, blobs)?,
                false if self.masking.shows(&entry.0) => blobs.visible.push(entry),
                false => blobs.protected.push(entry),
            }
        }
        Ok(())
    }

    /// Leaves out the protected blobs, including at any visible path that they had before they were moved to a
    /// protected one. If the shadow shows such a blob already, this makes a rebuild due.
    fn leave_out_protected(&mut self, blobs: &mut NewBlobs) -> Result<()> {
        let new: FxHashSet<Id> = blobs.protected.iter().map(|(_, id)| *id).collect();
        let mut protected = new.clone();
        protected.extend(self.id_map.entries.iter().filter(|(_, shown)| shown.is_none()).map(|((_, id), _)| *id));
        let shown = self.id_map.entries.iter().filter(|((_, id), shown)| shown.is_some() && new.contains(id));
        for entry in shown.map(|(entry, _)| entry.clone()).collect::<Vec<_>>() {
            if self.is_old_name(&entry)? {
                self.ledger.fingerprint = None;
            }
        }
        for entry in std::mem::take(&mut blobs.visible) {
            let moved = protected.contains(&entry.1) && self.is_old_name(&entry)?;
            if moved { &mut blobs.protected } else { &mut blobs.visible }.push(entry);
        }
        blobs.protected.drain(..).for_each(|(path, id)| self.id_map.add(Fact::Blob(path, id, None)));
        Ok(())
    }

    /// Masks `blobs`, and adds what `fact` returns for each to the id map. `fact` is given the blob's path, its real id
    /// and its shadow id, which is `None` if the blob is too large to export.
    fn blobs(&mut self, blobs: &[Placed], fact: impl Fn(TreePath, Id, Option<Id>) -> Option<Fact>) -> Result<()> {
        let Self { real, shadow, id_map, masking, batch, .. } = self;
        real.objects.stream(blobs, |entry @ (path, id), found| {
            let shown = match found {
                Found::Missing => return Err(Error::failure(format!("the repository lacks a version of {path}"))),
                Found::TooLarge => None,
                Found::Object(blob) => Some(match masking.blob(path, *id, &blob.data, id_map.written.get(entry))? {
                    Some(masked) => {
                        let values = masking.values_hash(&blob.data, &masked);
                        if id_map.add_if_new(Fact::Values(path.clone(), *id, values)) {
                            masking.masker.allow_from_history(path.as_path(), &blob.data);
                        }
                        shadow.objects.put(Kind::Blob, masked)
                    }
                    None if id_map.present.contains(id) => *id,
                    None => batch.copy(*id, path),
                }),
            };
            fact(path.clone(), *id, shown).into_iter().for_each(|fact| id_map.add(fact));
            Ok(())
        })?;
        if shadow.objects.unwritten.values().map(|object| object.data.len()).sum::<usize>() > MEMORY {
            self.install_unwritten()?;
        }
        Ok(())
    }

    /// Returns the shadow's tree for a real tree whose blobs are all in the id map, or `None` if it would be empty.
    fn tree(&mut self, dir: TreePath, id: Id) -> Result<Option<Id>> {
        let key = (dir, id);
        if let Some(&known) = self.id_map.entries.get(&key) {
            return Ok(known);
        }
        let real = self.real.objects.tree(id)?;
        let mut ids = Vec::with_capacity(real.len());
        for (name, node) in real.iter() {
            let path = key.0.join(name);
            ids.push(match node.mode {
                SUBMODULE => Some(node.id).filter(|_| self.masking.shows(&path)),
                _ if node.is_tree() => self.tree(path, node.id)?,
                _ => self.id_map.entries.get(&(path, node.id)).copied().flatten(),
            });
        }
        let shown = if ids.iter().all(Option::is_none) {
            None
        } else if real.iter().zip(&ids).all(|((_, node), id)| *id == Some(node.id)) {
            Some(if self.id_map.present.contains(&id) { id } else { self.batch.copy(id, &key.0) })
        } else {
            let kept =
                real.iter().zip(ids).filter_map(|((name, node), id)| Some((name.clone(), Node { id: id?, ..*node })));
            Some(self.shadow.objects.put(Kind::Tree, format::tree_bytes(kept.collect())))
        };
        self.id_map.add(Fact::Tree(key.0, id, shown));
        Ok(shown)
    }

    fn commit(&mut self, id: Id, commit: Commit, tree: Id) {
        let (time, text) = (commit.time(), commit.unsigned());
        let masked = self.masking.mask_text(&text);
        let is_same = tree == commit.tree && masked == text;
        let twin = (!is_same).then(|| Commit { tree, parents: commit.parents.clone(), rest: masked }.bytes());
        let twin = self.copy_or_twin(id, Kind::Commit, twin);
        if tree == self.shadow.objects.empty_tree {
            self.shadow.objects.put(Kind::Tree, Vec::new());
        }
        self.id_map.add(Fact::Commit(id, Exported { tree, parents: commit.parents, time, twin }));
    }

    /// Exports the commit or tag `real` as it is, or as the content `twin` if there is one, and returns the twin's id.
    fn copy_or_twin(&mut self, real: Id, kind: Kind, twin: Option<Vec<u8>>) -> Option<Id> {
        self.batch.has_history = true;
        match &twin {
            // The twin is also written under the real id, so that git can resolve a short real id.
            Some(data) => _ = self.shadow.objects.unwritten.insert(real, Object { kind, data: data.clone() }),
            None => _ = self.batch.copy(real, &TreePath::default()),
        }
        twin.map(|data| self.shadow.objects.put(kind, data))
    }

    /// Exports the object that a tag's ref points at, if it leads to a commit of the shadow. Returns whether it does.
    pub(super) fn tag(&mut self, id: Id) -> Result<bool> {
        if self.id_map.commits.contains_key(&id) || self.id_map.tags.contains_key(&id) {
            return Ok(true);
        }
        let target = match self.id_map.tagged.get(&id) {
            Some(&target) => target,
            None => match self.real.objects.find(id)? {
                Found::Object(Object { kind: Kind::Tag, data }) => format::id_line(&data, "object ").map(|(id, _)| id),
                _ => None,
            },
        };
        self.id_map.add(Fact::Tagged(id, target));
        if !target.map_or(Ok(false), |target| self.tag(target))? {
            return Ok(false);
        }
        let data = self.real.objects.read(id, Kind::Tag)?;
        let masked = self.masking.mask_text(&data);
        let twin = self.copy_or_twin(id, Kind::Tag, (masked != data).then_some(masked));
        self.id_map.add(Fact::Tag(id, twin));
        Ok(true)
    }

    /// Exports an entry of the real index and returns the shadow's entry, or `None` if it is left out.
    pub(super) fn staged(&mut self, path: &TreePath, node: Node) -> Result<Option<Node>> {
        let entry = (path.clone(), node.id);
        let known =
            |map: &IdMap| map.entries.get(&entry).copied().flatten().or_else(|| map.staged.get(&entry).copied());
        if node.is_blob() && known(self.id_map).is_none() && self.masking.shows(path) {
            self.note_masking();
            let fact = |path, real, shadow: Option<Id>| Some(Fact::Staged(path, real, ShadowId(shadow?)));
            self.blobs(std::slice::from_ref(&entry), fact)?;
        }
        let id = if node.is_blob() { known(self.id_map) } else { Some(node.id).filter(|_| self.masking.shows(path)) };
        Ok(id.map(|id| Node { id, ..node }))
    }

    /// Given a blob that has a protected file's content, says whether its path is a former name of that file. A path
    /// counts as one if the current commit does not have it.
    fn is_old_name(&mut self, (path, id): &Placed) -> Result<bool> {
        // If the agent wrote this file, leaving it out would confirm that it had guessed the content.
        if self.id_map.written.contains_key(&(path.clone(), *id)) {
            return Ok(false);
        }
        let top = self.real.tree_of(refs::resolve(&self.real.refs, HEAD))?;
        let today = self.real.project_tree(top)?;
        let is_distinct =
            matches!(self.real.objects.find(*id)?, Found::Object(blob) if blob.data.len() >= MIN_DISTINCT_LENGTH);
        Ok(is_distinct && self.real.objects.leaf(today, path)?.is_none())
    }
}
