//! Makes the shadow's version of real commits and tags.
//!
//! A commit with nothing to mask, in it or behind it, is copied and keeps its id. Any other gets a *twin*: an ordinary
//! commit with the masked tree and message, whose parents are the twins of the real parents. Refs point at twins, so
//! every tool can read the shadow. The twin is also stored under the real id, where only someone who asks for it finds it.
//!
//! A twin's id depends on its parents, so a twin whose parents are not in the shadow yet is *cut*: it has none. When they
//! arrive, a *graft* in `refs/replace/` tells git of them, and no id changes.

use super::{Exporter, install::Purpose};
use crate::error::Result;
use crate::git::format::{self, Commit, Id, Kind, Object, TreePath};
use crate::git::repo::Found;
use crate::git::state::{Exported, Fact};

/// How many commits one step of deepening takes in. It is small because a new commit waits for that step to end.
const DEEPER: usize = 150;

impl Exporter<'_> {
    /// Exports some more of the older history. Returns false once there is no more to take in.
    pub fn deepen(&mut self) -> Result<bool> {
        let ends: Vec<Id> = self.id_map.boundary().map(|(&id, _)| id).collect();
        self.batch.purpose = Purpose::Deepen;
        let found = self.history(ends, DEEPER)?;
        self.install().map(|()| found)
    }

    /// Exports `tips` and about `budget` commits behind them. Returns whether any of them was new.
    pub(super) fn history(&mut self, tips: Vec<Id>, budget: usize) -> Result<bool> {
        let commits = self.walk(tips, budget)?;
        if commits.is_empty() {
            return Ok(false);
        }
        let tops = commits.iter().map(|(_, commit)| self.real.project_tree(commit.tree)).collect::<Result<Vec<_>>>()?;
        let trees = self.trees(&tops)?;
        self.ledger.has_twins |= commits.iter().zip(&trees).any(|((_, commit), tree)| commit.tree != *tree);
        // A commit that keeps its id names its real parents, and the shadow must be rebuilt if those turn out to need
        // twins. So where twins are known to occur, the history ends in cut twins from the start.
        let ends: Vec<Id> = self.id_map.boundary().map(|(&id, _)| id).collect();
        let cuts = self.ledger.has_twins && ends.iter().all(|id| self.id_map.commits[id].twin.is_some());
        for ((id, commit), tree) in commits.into_iter().zip(trees) {
            self.commit(id, commit, tree, cuts);
        }
        ends.into_iter().try_for_each(|id| self.graft(id)).map(|()| true)
    }

    fn shadow_parents(&self, parents: &[Id]) -> Option<Vec<Id>> {
        parents.iter().map(|&parent| self.id_map.to_shadow(parent)).collect()
    }

    fn commit(&mut self, id: Id, commit: Commit, tree: Id, cuts: bool) {
        let (text, parents) = (commit.unsigned(), self.shadow_parents(&commit.parents));
        let keeps_parents = parents.as_ref().map_or(!cuts, |parents| *parents == commit.parents);
        let mut shown = Commit { tree, parents: parents.unwrap_or_default(), rest: self.masking.mask_text(&text) };
        // Two commits that differ only in what the agent cannot see must still be two commits in the shadow.
        let is_taken = |shadow| self.id_map.to_real(shadow).is_some_and(|real| real != id);
        let is_same = tree == commit.tree && shown.rest == text && keeps_parents && !is_taken(id);
        if !is_same && is_taken(self.real.format.id_of(Kind::Commit, &shown.bytes())) {
            shown.distinguish(id);
        }
        let twin = self.copy_or_twin(id, Kind::Commit, (!is_same).then(|| shown.bytes()));
        if tree == self.shadow.objects.empty_tree {
            self.shadow.objects.put(Kind::Tree, Vec::new());
        }
        self.ledger.has_twins |= !is_same;
        let (time, authorship) = (commit.time(), shown.authorship());
        self.id_map.add(Fact::Commit(id, Exported { tree, parents: commit.parents, time, twin, authorship }));
    }

    /// Joins a commit at which the history used to end to its parents, if they have all arrived.
    fn graft(&mut self, id: Id) -> Result<()> {
        let Exported { parents, twin, .. } = self.id_map.commits[&id].clone();
        let Some(shown) = self.shadow_parents(&parents) else { return Ok(()) };
        if let Some(twin) = twin {
            let mut graft = Commit { parents: shown, ..self.shadow.objects.commit(twin)? };
            // With nothing to mask, the graft would be the real commit, whose replace ref leads back to the twin.
            graft.distinguish(id);
            self.id_map.add(Fact::Graft(id, self.shadow.objects.put(Kind::Commit, graft.bytes())));
        } else if shown != parents {
            self.outdate();
        }
        Ok(())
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
        let is_there = target.map_or(Ok(false), |target| self.tag(target))?;
        let Some(shown) = target.filter(|_| is_there).and_then(|target| self.id_map.to_shadow(target)) else {
            return Ok(false);
        };
        let data = self.real.objects.read(id, Kind::Tag)?;
        let rest = format::id_line(&data, "object ").map_or(&[][..], |(_, rest)| rest);
        let masked = [format!("object {shown}\n").into_bytes(), self.masking.mask_text(rest)].concat();
        let twin = self.copy_or_twin(id, Kind::Tag, (masked != data).then_some(masked));
        self.id_map.add(Fact::Tag(id, twin));
        Ok(true)
    }
}
