//! Rebuilds the agent's commits on their real parents.
//!
//! No tree of the agent's is copied. Each commit becomes its real parent plus the changes that the agent made to what
//! it saw of that parent, so whatever it could not see stays as it was.

use rustc_hash::FxHashMap;

use super::restore::{Incoming, Origins};
use super::{Importer, Rebuilt, objection::Objection};
use crate::error::{Context, Error, Result};
use crate::git::format::{Change, Changes, Commit, Edits, Id, Kind, Node, SUBMODULE, SYMLINK, ShadowId, TreePath};
use crate::policy::paths::Cover;

/// A parent commit, by its id in each repository.
#[derive(Clone, Copy)]
struct Parent {
    shadow: ShadowId,
    real: Id,
}

/// What the other parents of a merge bring.
#[derive(Default)]
struct Merged {
    /// Their changes that the agent could not see.
    edits: Edits,
    /// Their changes that the agent saw, and so may have resolved in its own way.
    incoming: FxHashMap<TreePath, Incoming>,
}

impl Importer<'_> {
    /// Makes the real commits for everything new that `tip` reaches. If `tip` takes the place of the real commit
    /// `replaces`, it inherits those of that commit's changes that the agent could not see.
    pub fn import(mut self, ShadowId(tip): ShadowId, replaces: Option<Id>) -> Result<Rebuilt> {
        self.real.objects.unwritten.clear();
        let (mut real_of, mut bases) = (FxHashMap::default(), Vec::new());
        let commits = self.shadow.objects.new_commits(tip, |id| match self.id_map.to_real(id) {
            Some(real) if self.real.objects.has(real)? => {
                real_of.insert(id, real);
                bases.push(real);
                Ok(true)
            }
            Some(real) if real == id => Err(Error::failure(format!("the project no longer has commit {}", id.short()))),
            _ => Ok(false),
        })?;
        for (id, commit) in commits {
            let mut parents: Vec<_> =
                commit.parents.iter().map(|&id| Parent { shadow: ShadowId(id), real: real_of[&id] }).collect();
            let real_parents = parents.iter().map(|parent| parent.real).collect();
            let replaced = replaces.filter(|_| id == tip).map(|real| Parent { shadow: ShadowId(real), real });
            let first = parents.first().copied();
            parents.extend(replaced);
            self.objections.commit = Some(id);
            let tree = self.tree(&commit, first, &parents[usize::from(first.is_some())..]);
            self.objections.commit = None;
            let made = commit.moved(tree.context(|| format!("commit {}", id.short()))?, real_parents);
            let real = self.real.objects.put(Kind::Commit, made.bytes());
            self.made.commits.push((real, made, ShadowId(id)));
            real_of.insert(id, real);
        }
        Ok(Rebuilt { tip: real_of[&tip], bases, made: self.made })
    }

    /// Returns what the real commit `theirs` has changed since its history parted from that of `ours`.
    pub fn changed_since_fork(&mut self, ours: Option<Id>, theirs: Id) -> Result<Changes> {
        // The new commits may yet be held, so git is shown them in a scratch repository.
        let scratch = self.shadow.dir.scratch_repository(self.real.format)?;
        scratch.write_loose(self.real.objects.unwritten.iter().filter(|(_, object)| object.kind == Kind::Commit))?;
        let base =
            ours.map_or(Ok(None), |ours| self.real.merge_base(ours, theirs, &scratch.git_dir.join("objects")))?;
        let (base, theirs) = (self.real.tree_of(base)?, self.real.tree_of(Some(theirs))?);
        self.real.objects.diff(base, theirs)
    }

    /// Returns the real tree for a commit of the agent's that has the parents `first` and `others`.
    fn tree(&mut self, commit: &Commit, first: Option<Parent>, others: &[Parent]) -> Result<Id> {
        let seen = self.shadow.tree_of(first.map(|parent| parent.shadow.0), self.id_map)?;
        let mut changes = self.shadow.objects.diff(seen, commit.tree)?;
        let top = self.real.tree_of(first.map(|parent| parent.real))?;
        let ours = self.real.project_tree(top)?;
        let mut merged = Merged::default();
        others.iter().try_for_each(|other| self.merge(top, first, *other, &mut merged))?;
        let Merged { mut edits, incoming } = merged;
        let (mut offered, mut refused_all) = (false, changes.is_empty());
        for (path, merged) in &incoming {
            let shown = self.shadow.objects.leaf(seen, path)?;
            offered |= shown != merged.shown;
            refused_all &= shown == merged.shown || self.real.objects.leaf(ours, path)? == merged.base;
            // The path is always revisited, because the sides can differ in a weak value alone, which the shadow hides.
            changes.entry(path.clone()).or_insert(Change { old: shown, new: shown });
        }
        if offered && refused_all {
            // The agent took none of the changes that it saw, as `git merge -s ours` does, so it takes no unseen ones.
            return Ok(top);
        }

        if commit.parents.len() == 1 {
            self.repeat_unseen(commit, top, &mut edits)?;
            self.move_unseen(&changes, commit.tree, ours, &mut edits)?;
        }
        let mut renamed = Vec::new();
        for (path, change) in changes.iter().filter(|(_, change)| change.new.is_none()) {
            let real = self.real.objects.leaf(ours, path)?.filter(|node| node.is_blob());
            let masked = real.zip(change.old).filter(|(real, old)| real.id != old.id);
            renamed.extend(masked.map(|(real, old)| (path.clone(), real.id, ShadowId(old.id))));
        }
        for (path, change) in &changes {
            let ours = self.real.objects.leaf(ours, path)?;
            let origins = Origins { ours, seen: change.old, incoming: incoming.get(path).copied(), renamed: &renamed };
            let node = self.node(path, change.new, &origins)?;
            if node != ours {
                edits.insert(self.real.prefix.join(path.bytes()), node);
            }
        }
        let tree = self.real.objects.edit(top, &edits)?;
        // Editing makes the empty tree for each directory that it removes, but only a commit can refer to that.
        let empty = self.real.objects.empty_tree;
        if tree == empty || self.made.commits.iter().any(|(_, commit, _)| commit.tree == empty) {
            self.real.objects.put(Kind::Tree, Vec::new());
        } else {
            self.real.objects.unwritten.remove(&empty);
        }
        Ok(tree)
    }

    /// Adds what the parent `other` has changed to `merged`. `top` is the real tree of the parent `first`.
    fn merge(&mut self, top: Id, first: Option<Parent>, other: Parent, merged: &mut Merged) -> Result<()> {
        let Merged { edits, incoming } = merged;
        let seen = self.shadow.tree_of(Some(other.shadow.0), self.id_map)?;
        for (full, change) in self.changed_since_fork(first.map(|parent| parent.real), other.real)? {
            let ours = edits.get(&full).copied().map_or_else(|| self.real.objects.leaf(top, &full), Ok)?;
            if ours == change.new {
                continue;
            }
            let path = self.real.inside(&full);
            if let Some(path) = path.filter(|path| self.masking.shows(path)) {
                let shown = self.shadow.objects.leaf(seen, &path)?;
                if shown.is_some() == change.new.is_some() {
                    incoming.insert(path, Incoming { base: change.old, theirs: change.new, shown });
                    continue;
                }
            }
            if ours == change.old {
                edits.insert(full, change.new);
            } else {
                self.objections.raise(Objection::MergesUnseen(full));
            }
        }
        Ok(())
    }

    /// Returns the real entry for the entry `new` that the agent has at `path`.
    fn node(&mut self, path: &TreePath, new: Option<Node>, origins: &Origins) -> Result<Option<Node>> {
        if !path.is_safe() {
            return Err(Error::failure(format!("it has the path {path}, which git cannot check out safely")));
        }
        match origins.incoming {
            Some(merged) if merged.base == origins.ours && merged.shown == new => return Ok(merged.theirs),
            None if new.is_none() && !self.masking.shows(path) => return Ok(origins.ours),
            _ => {}
        }
        let verdict = self.masking.verdict(path, false);
        let is_empty = new.is_some_and(|node| node.id == self.real.objects.format.id_of(Kind::Blob, b""));
        if verdict.cover == Cover::Emptied && is_empty || verdict.in_baseline && self.is_as_shown(path, new) {
            // Committing an emptied file just as the view shows it is not a change.
            return Ok(origins.ours);
        }
        if verdict.in_baseline && new.is_none() {
            self.objections.raise(Objection::ChangesProtected(path.clone()));
        }
        if let Some(protected) = new.and_then(|node| self.protected(path, node)) {
            self.objections.raise(Objection::ChangesProtected(protected));
        }
        let content = new.filter(|node| node.is_blob()).map(|node| self.restore(path, node.id, origins)).transpose()?;
        let id = content.clone().map(|content| self.real.objects.put(Kind::Blob, content));
        let id = id.or_else(|| new.filter(|node| node.mode == SUBMODULE).map(|node| self.submodule(path, node.id)));
        let node = new.map(|node| Node { id: id.unwrap_or(node.id), ..node });
        // The agent may commit a read-only file as it is on disk, because that change is the user's own.
        let as_on_disk = || new.is_none_or(Node::is_blob) && self.real.work_file(path).is_ok_and(|it| it == content);
        let is_link = new.is_some_and(|node| node.mode == SYMLINK);
        if verdict.read_only.is_some() && node != origins.ours && (is_link || !as_on_disk()) {
            self.objections.raise(Objection::ChangesReadOnly(path.clone()));
        }
        Ok(node)
    }

    /// Whether `node` has the content that the view shows for the real file at `path`.
    fn is_as_shown(&self, path: &TreePath, node: Option<Node>) -> bool {
        let Some((real, node)) = self.real.work_file(path).ok().flatten().zip(node) else { return false };
        node.id == self.real.objects.format.id_of(Kind::Blob, &self.masking.render(path, &real).unwrap_or(real))
    }

    /// Returns the real commit for the commit `id` that the agent has given the submodule at `path`.
    fn submodule(&mut self, path: &TreePath, id: Id) -> Id {
        let named = self.id_map.submodules.iter().find(|((at, _), shown)| at == path && **shown == id);
        let nested = self.submodules.id_map(path);
        let real = named.map(|((_, real), _)| *real).or_else(|| nested.to_real(id).filter(|_| nested.has_landed(id)));
        real.unwrap_or_else(|| {
            self.objections.raise(Objection::UnknownSubmodule(path.clone()));
            id
        })
    }

    /// Returns the protected path that a checkout of `node` at `path` would write or replace, if there is one.
    fn protected(&self, path: &TreePath, node: Node) -> Option<TreePath> {
        let on_disk = |path: &TreePath| self.real.project_root.join(path.as_path()).symlink_metadata().ok();
        let guarded = |path: &TreePath, is_dir| {
            let verdict = self.masking.verdict(path, is_dir);
            verdict.cover != Cover::Visible || verdict.read_only.is_some()
        };
        let mut above = TreePath::default();
        for name in path.names() {
            if !above.is_top() && guarded(&above, false) && on_disk(&above).is_some_and(|it| !it.is_dir()) {
                return Some(above);
            }
            above = above.join(name);
        }
        let may_be_dir = node.mode & 0o170000 != 0o100000 || on_disk(path).is_some_and(|it| it.is_dir());
        let as_dir = may_be_dir && guarded(path, true) && !guarded(path, false);
        (as_dir || !self.masking.is_ordinary(path)).then_some(above)
    }
}
