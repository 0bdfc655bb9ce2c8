//! In: making real commits from the agent's.
//!
//! No tree of the agent's is copied. Each commit is its real parent plus the changes that the agent made to what it
//! saw of that parent, so whatever it could not see stays as it was.

use rustc_hash::{FxHashMap, FxHashSet};

use super::exchange::Exchange;
use super::journal::Fact;
use super::object::{Commit, Id, Kind, Node};
use super::pack;
use super::path::TreePath;
use super::restore::Origins;
use super::store::Store;
use super::tree::{Change, Changes, Edits};
use crate::error::{Context, Error, Result};
use crate::policy::paths::Cover;

const MAX_COMMITS: usize = 20_000;

/// The commits that `tip` reaches before any that `is_known`, parents first.
pub(super) fn unknown_commits(
    shadow: &mut Store,
    tip: Id,
    mut is_known: impl FnMut(Id) -> Result<bool>,
) -> Result<Vec<(Id, Commit)>> {
    let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
    let mut stack = vec![(tip, None)];
    while let Some((id, read)) = stack.pop() {
        if let Some(commit) = read {
            order.push((id, commit));
        } else if seen.insert(id) && !is_known(id)? {
            let commit = shadow.commit(id)?;
            let parents = commit.parents.clone();
            stack.push((id, Some(commit)));
            stack.extend(parents.into_iter().map(|parent| (parent, None)));
        }
        if seen.len() > MAX_COMMITS {
            return Err(Error::failure(format!("it has over {MAX_COMMITS} new commits")));
        }
    }
    Ok(order)
}

/// The real form of a line of the agent's commits. Its objects are among the real store's fresh ones.
pub(super) struct Rebuilt {
    pub tip: Id,
    /// The real commits that it rests on.
    pub bases: Vec<Id>,
    /// What the journal must say once it lands.
    pub facts: Vec<Fact>,
}

/// A commit on both sides.
#[derive(Clone, Copy)]
struct Parent {
    shadow: Id,
    real: Id,
}

/// A path that another parent of a merge changed, as real nodes.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    pub base: Option<Node>,
    pub theirs: Option<Node>,
    /// What the agent sees of `theirs`.
    shown: Option<Node>,
}

pub(super) struct Import<'a> {
    pub exchange: &'a mut Exchange,
    /// The user has reviewed the commits, so only what git itself cannot take is refused.
    pub accepted: bool,
    pub facts: Vec<Fact>,
}

impl Exchange {
    /// `replaces` is a real commit that the new tip takes the place of, and inherits unseen changes from.
    pub fn import(&mut self, tip: Id, accepted: bool, replaces: Option<Id>) -> Result<Rebuilt> {
        self.real.fresh.clear();
        let (mut real_of, mut bases) = (FxHashMap::default(), Vec::new());
        let commits = unknown_commits(&mut self.shadow, tip, |id| match self.journal.to_real(id) {
            Some(real) if self.real.has(real)? => {
                real_of.insert(id, real);
                bases.push(real);
                Ok(true)
            }
            Some(real) if real == id => Err(Error::failure(format!("the project no longer has commit {}", id.short()))),
            _ => Ok(false),
        })?;
        let mut import = Import { exchange: self, accepted, facts: Vec::new() };
        for (id, commit) in commits {
            let mut parents: Vec<_> =
                commit.parents.iter().map(|&shadow| Parent { shadow, real: real_of[&shadow] }).collect();
            let real_parents = parents.iter().map(|parent| parent.real).collect();
            let replaced = replaces.filter(|_| id == tip).map(|real| Parent { shadow: real, real });
            let first = parents.first().copied();
            parents.extend(replaced);
            let tree = import.tree(commit.tree, first, &parents[usize::from(first.is_some())..]);
            let tree = tree.context(|| format!("commit {}", id.short()))?;
            let real = import.exchange.real.put(Kind::Commit, commit.moved(tree, real_parents).bytes());
            import.facts.push(Fact::Landed(real, id));
            real_of.insert(id, real);
        }
        Ok(Rebuilt { tip: real_of[&tip], bases, facts: import.facts })
    }

    /// Writes the real store's fresh objects to the real repository.
    pub fn write_real(&mut self) -> Result<()> {
        let mut fresh = std::mem::take(&mut self.real.fresh);
        fresh.retain(|&id, _| !self.real.has(id).unwrap_or(false));
        if fresh.is_empty() {
            return Ok(());
        }
        // A commit that the repository had already is not the agent's, however the agent came by it.
        fresh.iter().filter(|(_, it)| it.kind == Kind::Commit).for_each(|(&id, _)| self.journal.add(Fact::Own(id)));
        self.journal.flush()?;
        self.repository.unpack(&pack::pack(self.real.format, &fresh).data)
    }

    /// What `theirs` has changed since it parted from `ours`.
    pub fn changed_since_fork(&mut self, ours: Option<Id>, theirs: Id) -> Result<Changes> {
        self.write_real()?;
        let base = ours.map_or(Ok(None), |ours| self.repository.merge_base(ours, theirs))?;
        let (base, theirs) = (self.real_tree(base)?, self.real_tree(Some(theirs))?);
        self.real.diff(base, theirs)
    }
}

impl Import<'_> {
    /// Holds the commit, unless the user has accepted it.
    pub fn object(&self, reason: String) -> Result<()> {
        if self.accepted { Ok(()) } else { Err(Error::failure(reason)) }
    }

    fn tree(&mut self, tree: Id, first: Option<Parent>, others: &[Parent]) -> Result<Id> {
        let seen = self.exchange.shadow_tree(first.map(|parent| parent.shadow))?;
        let mut changes = self.exchange.shadow.diff(seen, tree)?;
        let top = self.exchange.real_tree(first.map(|parent| parent.real))?;
        let ours = self.exchange.project_tree(top)?;
        let (mut edits, mut incoming) = (Edits::new(), FxHashMap::default());
        for other in others {
            self.merge(top, first, *other, &mut edits, &mut incoming)?;
        }
        let mut refused_all = changes.is_empty();
        let mut offered = false;
        for (path, merged) in &incoming {
            let shown = self.exchange.shadow.leaf(seen, path)?;
            offered |= shown != merged.shown;
            refused_all &= shown == merged.shown || self.exchange.real.leaf(ours, path)? == merged.base;
            // The two sides can differ in a weak value alone, which no diff of the shadow shows.
            changes.entry(path.clone()).or_insert(Change { old: shown, new: shown });
        }
        if offered && refused_all {
            return Ok(top); // As from `git merge -s ours`.
        }

        let mut renamed = Vec::new();
        for (path, change) in changes.iter().filter(|(_, change)| change.new.is_none()) {
            let real = self.exchange.real.leaf(ours, path)?.filter(|node| node.is_blob());
            let masked = real.zip(change.old).filter(|(real, old)| real.id != old.id);
            renamed.extend(masked.map(|(real, old)| (path.clone(), real.id, old.id)));
        }
        for (path, change) in &changes {
            let ours = self.exchange.real.leaf(ours, path)?;
            let origins = Origins { ours, seen: change.old, incoming: incoming.get(path).copied(), renamed: &renamed };
            let node = self.node(path, change.new, &origins)?;
            if node != ours {
                edits.insert(self.exchange.repository.prefix.join(path.bytes()), node);
            }
        }
        if top == self.exchange.real.empty_tree {
            self.exchange.real.put(Kind::Tree, Vec::new());
        }
        self.exchange.real.edit(top, &edits)
    }

    /// Merges what the agent cannot see of `other` into `edits`, and notes the rest of its changes in `incoming`.
    fn merge(
        &mut self,
        top: Id,
        first: Option<Parent>,
        other: Parent,
        edits: &mut Edits,
        incoming: &mut FxHashMap<TreePath, Incoming>,
    ) -> Result<()> {
        let seen = self.exchange.shadow_tree(Some(other.shadow))?;
        for (full, change) in self.exchange.changed_since_fork(first.map(|parent| parent.real), other.real)? {
            let ours = edits.get(&full).copied().map_or_else(|| self.exchange.real.leaf(top, &full), Ok)?;
            if ours == change.new {
                continue;
            }
            let path = self.exchange.repository.prefix.below(&full).map(TreePath::new);
            if let Some(path) = path.filter(|path| self.exchange.shows(path)) {
                let shown = self.exchange.shadow.leaf(seen, &path)?;
                if shown.is_some() == change.new.is_some() {
                    incoming.insert(path, Incoming { base: change.old, theirs: change.new, shown });
                    continue;
                }
            }
            if ours == change.old {
                edits.insert(full, change.new);
            } else {
                self.object(format!("both sides of its merge change {full}, which the agent cannot see"))?;
            }
        }
        Ok(())
    }

    /// The real node for the agent's `new` at `path`.
    fn node(&mut self, path: &TreePath, new: Option<Node>, origins: &Origins) -> Result<Option<Node>> {
        if !path.is_safe() {
            return Err(Error::failure(format!("it has the path {path}, which git cannot check out safely")));
        }
        match origins.incoming {
            Some(merged) if merged.base == origins.ours && merged.shown == new => return Ok(merged.theirs),
            None if new.is_none() && !self.exchange.shows(path) => return Ok(origins.ours),
            _ => {}
        }
        let verdict = self.exchange.masker.protected.verdict(path.as_path(), false);
        let is_empty = new.is_some_and(|node| node.id == self.exchange.real.format.id_of(Kind::Blob, b""));
        if verdict.cover == Cover::Emptied && is_empty {
            return Ok(origins.ours); // It is how the view shows the file, and no change to it.
        }
        if let Some(protected) = new.and_then(|node| self.protected(path, node)) {
            self.object(format!("it changes {protected}, which is protected"))?;
        }
        let (node, content) = match new.filter(|node| node.is_blob()) {
            Some(node) => {
                let content = self.restore(path, node.id, origins)?;
                (Some(Node { id: self.exchange.real.put(Kind::Blob, content.clone()), ..node }), Some(content))
            }
            None => (new, None),
        };
        // The user's own uncommitted change to a read-only file is no change of the agent's.
        let as_on_disk =
            || new.is_none_or(Node::is_blob) && self.exchange.work_file(path).is_ok_and(|it| it == content);
        let is_link = new.is_some_and(|node| node.mode == super::object::SYMLINK);
        if verdict.read_only.is_some() && node != origins.ours && (is_link || !as_on_disk()) {
            self.object(format!("it changes {path}, which is read-only"))?;
        }
        Ok(node)
    }

    /// The protected path that a checkout of `node` at `path` would write or replace.
    fn protected(&self, path: &TreePath, node: Node) -> Option<TreePath> {
        let masker = &self.exchange.masker;
        let on_disk = |path: &TreePath| self.exchange.project.root.join(path.as_path()).symlink_metadata().ok();
        let guarded = |path: &TreePath, is_dir| {
            let verdict = masker.protected.verdict(path.as_path(), is_dir);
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
        (as_dir || !self.exchange.shows(path)).then_some(above)
    }
}
