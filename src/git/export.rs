//! Out: putting sanitized copies of real commits, trees and blobs in the shadow.

use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::exchange::Exchange;
use super::install::Batch;
use super::journal::{Exported, Fact};
use super::object::{self, Commit, Id, Kind, Node, Object, SUBMODULE};
use super::path::TreePath;
use super::refs::{self, HEAD};
use super::store::Found;
use super::tree::MAX_DEPTH;
use crate::error::{Error, Result};
use crate::policy::paths::Cover;

/// Blobs are masked in groups of this many, and written once they take up `MEMORY`.
const GROUP: usize = 256;
const MEMORY: usize = 128 << 20;
/// A shorter file may equal a protected one by chance.
const TELLING_LENGTH: usize = 8;

type Entry = (TreePath, Id);

/// The blobs of some trees that the journal does not know yet.
#[derive(Default)]
struct Survey {
    seen: FxHashSet<Entry>,
    visible: Vec<Entry>,
    protected: Vec<Entry>,
}

/// Nothing reaches the shadow before `finish`.
pub(super) struct Export<'a> {
    pub exchange: &'a mut Exchange,
    pub batch: Batch,
}

impl<'a> Export<'a> {
    pub fn new(exchange: &'a mut Exchange) -> Self {
        Self { exchange, batch: Batch::default() }
    }

    pub fn finish(self) -> Result<()> {
        self.exchange.install(self.batch)
    }

    /// Exports `tips` and, newest first, up to about `budget` commits behind them. Says whether any was new.
    pub fn history(&mut self, tips: impl IntoIterator<Item = Id>, budget: usize) -> Result<bool> {
        let commits = self.walk(tips, budget)?;
        if commits.is_empty() {
            return Ok(false);
        }
        let tops =
            commits.iter().map(|(_, commit)| self.exchange.project_tree(commit.tree)).collect::<Result<Vec<_>>>()?;
        let mut survey = Survey::default();
        for &top in &tops {
            self.survey(TreePath::default(), top, 0, &mut survey)?;
        }
        self.exchange.learn_from(&survey.protected)?;
        self.exchange.note_masking();
        self.leave_out_protected(&mut survey)?;
        for group in survey.visible.chunks(GROUP) {
            self.blobs(group, |path, real, shadow| Some(Fact::Blob(path, real, shadow)))?;
        }
        for ((id, commit), top) in commits.into_iter().zip(tops) {
            let tree = self.tree(TreePath::default(), top)?.unwrap_or(self.exchange.shadow.empty_tree);
            self.commit(id, commit, tree);
        }
        Ok(true)
    }

    /// A commit comes with all of its parents or is not followed at all, since git cuts every line at a shallow one.
    fn walk(&mut self, tips: impl IntoIterator<Item = Id>, budget: usize) -> Result<Vec<(Id, Commit)>> {
        let Exchange { journal, real, ledger, project, .. } = &mut *self.exchange;
        let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
        let mut queue = BinaryHeap::new();
        let mut next: Vec<Id> = tips.into_iter().collect();
        queue.extend(next.iter().filter_map(|id| journal.commits.get(id)).map(|it| (it.time, it.parents.clone())));
        loop {
            for id in next.into_iter().filter(|id| !journal.commits.contains_key(id) && seen.insert(*id)) {
                // A shallow clone lacks the parents of its oldest commits.
                if let Found::Object(Object { kind: Kind::Commit, data }) = real.find(id)? {
                    let commit = Commit::parse(id, &data)?;
                    queue.push((commit.time(), commit.parents.clone()));
                    found.push((id, commit));
                }
            }
            let Some((time, parents)) = queue.pop().filter(|_| found.len() < budget) else { return Ok(found) };
            if journal.commits.len() + found.len() < project.policy.git.history || ledger.horizon.is_none() {
                ledger.horizon = Some(time.min(ledger.horizon.unwrap_or(time)));
            }
            if ledger.horizon.is_some_and(|horizon| time < horizon) {
                return Ok(found);
            }
            next = parents;
        }
    }

    fn survey(&mut self, dir: TreePath, tree: Id, depth: usize, survey: &mut Survey) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::failure(format!("tree {} is nested over {MAX_DEPTH} levels deep", tree.short())));
        }
        for (name, node) in self.exchange.real.tree(tree)?.iter().filter(|(_, node)| node.mode != SUBMODULE) {
            let entry = (dir.join(name), node.id);
            if survey.seen.contains(&entry) || self.exchange.journal.entries.contains_key(&entry) {
                continue;
            }
            survey.seen.insert(entry.clone());
            match node.is_tree() {
                true => self.survey(entry.0, node.id, depth + 1, survey)?,
                false if self.exchange.shows(&entry.0) => survey.visible.push(entry),
                false => survey.protected.push(entry),
            }
        }
        Ok(())
    }

    /// Leaves out the protected blobs, also under the names that they had before they were moved out of sight.
    fn leave_out_protected(&mut self, survey: &mut Survey) -> Result<()> {
        let exchange = &mut *self.exchange;
        let new: FxHashSet<Id> = survey.protected.iter().map(|(_, id)| *id).collect();
        let mut protected = new.clone();
        protected.extend(exchange.journal.entries.iter().filter(|(_, shown)| shown.is_none()).map(|((_, id), _)| *id));
        let shown = exchange.journal.entries.iter().filter(|((_, id), shown)| shown.is_some() && new.contains(id));
        for entry in shown.map(|(entry, _)| entry.clone()).collect::<Vec<_>>() {
            if exchange.is_old_name(&entry)? {
                exchange.ledger.fingerprint = None;
            }
        }
        for entry in std::mem::take(&mut survey.visible) {
            let moved = protected.contains(&entry.1) && exchange.is_old_name(&entry)?;
            if moved { &mut survey.protected } else { &mut survey.visible }.push(entry);
        }
        survey.protected.drain(..).for_each(|(path, id)| exchange.journal.add(Fact::Blob(path, id, None)));
        Ok(())
    }

    /// `fact` is given each blob's path, real id and shadow id, which is `None` if it is too large.
    fn blobs(&mut self, blobs: &[Entry], fact: impl Fn(TreePath, Id, Option<Id>) -> Option<Fact>) -> Result<()> {
        let Exchange { real, shadow, journal, blob_masker, .. } = &mut *self.exchange;
        real.stream(&blobs.iter().map(|(_, id)| *id).collect::<Vec<_>>(), |index, found| {
            let entry @ (path, id) = &blobs[index];
            let shown = match found {
                Found::Missing => return Err(Error::failure(format!("the repository lacks a version of {path}"))),
                Found::TooLarge => None,
                Found::Object(blob) => {
                    Some(match blob_masker.show(path, *id, &blob.data, journal.written.get(entry))? {
                        Some(masked) => {
                            if journal.add_if_new(Fact::Lend(
                                path.clone(),
                                *id,
                                blob_masker.values_hash(&blob.data, &masked),
                            )) {
                                blob_masker.masker.allow_from_history(path.as_path(), &blob.data);
                            }
                            shadow.put(Kind::Blob, masked)
                        }
                        None if journal.present.contains(id) => *id,
                        None => self.batch.copy(*id, path),
                    })
                }
            };
            fact(path.clone(), *id, shown).into_iter().for_each(|fact| journal.add(fact));
            Ok(())
        })?;
        if shadow.fresh.values().map(|object| object.data.len()).sum::<usize>() > MEMORY {
            self.exchange.install_fresh(&self.batch)?;
        }
        Ok(())
    }

    /// The shadow's tree for a real one whose blobs are all in the journal. `None` if nothing in it is shown.
    fn tree(&mut self, dir: TreePath, id: Id) -> Result<Option<Id>> {
        let key = (dir, id);
        if let Some(&known) = self.exchange.journal.entries.get(&key) {
            return Ok(known);
        }
        let real = self.exchange.real.tree(id)?;
        let mut ids = Vec::with_capacity(real.len());
        for (name, node) in real.iter() {
            let path = key.0.join(name);
            ids.push(match node.mode {
                SUBMODULE => Some(node.id).filter(|_| self.exchange.shows(&path)),
                _ if node.is_tree() => self.tree(path, node.id)?,
                _ => self.exchange.journal.entries.get(&(path, node.id)).copied().flatten(),
            });
        }
        let shown = if ids.iter().all(Option::is_none) {
            None
        } else if real.iter().zip(&ids).all(|((_, node), id)| *id == Some(node.id)) {
            Some(if self.exchange.journal.present.contains(&id) { id } else { self.batch.copy(id, &key.0) })
        } else {
            let kept =
                real.iter().zip(ids).filter_map(|((name, node), id)| Some((name.clone(), Node { id: id?, ..*node })));
            Some(self.exchange.shadow.put(Kind::Tree, object::tree_bytes(kept.collect())))
        };
        self.exchange.journal.add(Fact::Tree(key.0, id, shown));
        Ok(shown)
    }

    fn commit(&mut self, id: Id, commit: Commit, tree: Id) {
        let time = commit.time();
        let text = commit.unsigned();
        let masked = self.exchange.mask_text(&text);
        let twin = if tree == commit.tree && masked == text {
            self.batch.copy(id, &TreePath::default());
            None
        } else {
            Some(self.twin(id, Kind::Commit, Commit { tree, parents: commit.parents.clone(), rest: masked }.bytes()))
        };
        if tree == self.exchange.shadow.empty_tree {
            self.exchange.shadow.put(Kind::Tree, Vec::new());
        }
        self.exchange.journal.add(Fact::Commit(id, Exported { tree, parents: commit.parents, time, twin }));
        self.batch.has_history = true;
    }

    /// Stores `data` under its own id, and under the real one too, so that short ids resolve.
    fn twin(&mut self, real: Id, kind: Kind, data: Vec<u8>) -> Id {
        self.exchange.shadow.fresh.insert(real, Object { kind, data: data.clone() });
        self.exchange.shadow.put(kind, data)
    }

    /// Exports what a tag's ref points at, if it leads to a commit of the shadow, and says whether it does.
    pub fn tag(&mut self, id: Id) -> Result<bool> {
        if self.exchange.journal.commits.contains_key(&id) || self.exchange.journal.tags.contains_key(&id) {
            return Ok(true);
        }
        let target = match self.exchange.journal.tagged.get(&id) {
            Some(&target) => target,
            None => match self.exchange.real.find(id)? {
                Found::Object(Object { kind: Kind::Tag, data }) => object::id_line(&data, "object ").map(|(id, _)| id),
                _ => None,
            },
        };
        self.exchange.journal.add(Fact::Tagged(id, target));
        if !target.map_or(Ok(false), |target| self.tag(target))? {
            return Ok(false);
        }
        let data = self.exchange.real.read(id, Kind::Tag)?;
        let masked = self.exchange.mask_text(&data);
        let twin = (masked != data).then(|| self.twin(id, Kind::Tag, masked));
        if twin.is_none() {
            self.batch.copy(id, &TreePath::default());
        }
        self.exchange.journal.add(Fact::Tag(id, twin));
        self.batch.has_history = true;
        Ok(true)
    }

    /// The shadow's node for one of the real index. `None` if it is left out.
    pub fn staged(&mut self, path: &TreePath, node: Node) -> Result<Option<Node>> {
        let entry = (path.clone(), node.id);
        let known = |exchange: &Exchange| {
            let journal = &exchange.journal;
            journal.entries.get(&entry).copied().flatten().or_else(|| journal.staged.get(&entry).copied())
        };
        if node.is_blob() && known(self.exchange).is_none() && self.exchange.shows(path) {
            self.exchange.note_masking();
            self.blobs(std::slice::from_ref(&entry), |path, real, shadow| Some(Fact::Staged(path, real, shadow?)))?;
        }
        let id =
            if node.is_blob() { known(self.exchange) } else { Some(node.id).filter(|_| self.exchange.shows(path)) };
        Ok(id.map(|id| Node { id, ..node }))
    }
}

impl Exchange {
    /// Whether the shadow's trees have a place for `path`.
    pub fn shows(&self, path: &TreePath) -> bool {
        path.is_safe() && self.masker.protected.verdict(path.as_path(), false).cover == Cover::Visible
    }

    /// The project's part of a real commit's tree.
    pub fn project_tree(&mut self, top: Id) -> Result<Id> {
        let node = self.real.lookup(top, &self.repository.prefix)?;
        Ok(node.filter(|node| node.is_tree()).map_or(self.real.empty_tree, |node| node.id))
    }

    /// The tree of a real commit, or the empty one.
    pub fn real_tree(&mut self, commit: Option<Id>) -> Result<Id> {
        commit.map_or(Ok(self.real.empty_tree), |commit| Ok(self.real.commit(commit)?.tree))
    }

    /// The tree that the agent sees for a commit of the shadow, or the empty one.
    pub fn shadow_tree(&mut self, commit: Option<Id>) -> Result<Id> {
        let Some(commit) = commit else { return Ok(self.shadow.empty_tree) };
        self.journal.commits.get(&commit).map_or_else(|| Ok(self.shadow.commit(commit)?.tree), |known| Ok(known.tree))
    }

    /// Whether a protected file's content is at a path that today's commit does not have.
    fn is_old_name(&mut self, (path, id): &Entry) -> Result<bool> {
        // Leaving out a file that the agent wrote would confirm a guess.
        if self.journal.written.contains_key(&(path.clone(), *id)) {
            return Ok(false);
        }
        let top = self.real_tree(refs::resolve(&self.real_refs, HEAD))?;
        let today = self.project_tree(top)?;
        let is_telling = matches!(self.real.find(*id)?, Found::Object(blob) if blob.data.len() >= TELLING_LENGTH);
        Ok(is_telling && self.real.leaf(today, path)?.is_none())
    }

    /// Makes the strong values in protected blobs known values.
    pub fn learn_from(&mut self, blobs: &[Entry]) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        let engine = self.masker.known.engine();
        let mut values = FxHashMap::default();
        self.real.stream(&blobs.iter().map(|(_, id)| *id).collect::<Vec<_>>(), |index, found| {
            let (path, id) = &blobs[index];
            let Found::Object(blob) = found else { return Ok(()) };
            let before = values.len();
            let found = engine.strong_values(path.as_path(), &blob.data);
            values.extend(found.into_iter().map(|value| (blake3::hash(value.expose()), value)));
            if values.len() > before {
                self.journal.add(Fact::Source(path.clone(), *id));
            }
            Ok(())
        })?;
        self.masker.known.learn(values.into_values().collect());
        Ok(())
    }
}
