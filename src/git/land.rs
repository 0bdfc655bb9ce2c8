//! Moving the real branches, `HEAD` and index after the agent's.

use std::collections::BTreeSet;
use std::path::Path;

use super::exchange::Exchange;
use super::import::{Rebuilt, unknown_commits};
use super::index;
use super::object::Id;
use super::refs::{self, BRANCHES, HEAD, Refs, Target};
use super::tree::Edits;
use crate::error::{Error, Result};
use crate::text::{count, shown};

/// How the agent's value of a ref stands to the real one.
pub(super) enum Standing {
    /// Nothing of the user's is lost by taking it.
    Safe,
    /// The real one has it all, and more.
    Behind,
    /// Both sides have moved.
    Diverged,
    /// It leaves out these commits of the user's.
    Drops(Vec<Id>),
}

impl Exchange {
    /// Lands every change of the agent's that can land, and returns the others with the reason.
    pub fn land(&mut self, shown: &Refs, agent_is_busy: bool) -> Vec<(String, Error)> {
        let deleted = self.ledger.refs.keys().filter(|name| name.starts_with(BRANCHES) && !shown.contains_key(*name));
        let branches = shown.keys().filter(|name| *name != HEAD).map(String::as_str);
        // In this order, a renamed branch exists before `HEAD` names it, and the old name is free when it goes.
        let names: Vec<String> = branches.chain([HEAD]).chain(deleted.map(String::as_str)).map(Into::into).collect();
        let mut held = Vec::new();
        for name in names {
            let target = shown.get(&name);
            let landed = match target {
                _ if self.is_agreed(&name, target) => Ok(()),
                // A rebase detaches `HEAD` for a while, and `rm -r .git` starts with some of the branches.
                _ if name == HEAD && agent_is_busy => self.come_back(),
                None if !self.agent_is_quiet() => Ok(()),
                _ => self.land_ref(&name, target, false),
            };
            self.real.fresh.clear();
            held.extend(landed.err().map(|reason| (name, reason)));
        }
        held
    }

    /// A reset of the user's reads `HEAD` and later writes it back, which undoes a landing that came in between.
    /// Such commits count as not landed.
    pub fn notice_undone_landings(&mut self) {
        for (name, base) in &mut self.ledger.refs {
            let is_moved = |_: &Id| self.real_refs.get(name).is_some_and(|now| now != base && now.id().is_some());
            let landed = base.id().filter(|tip| self.journal.own.contains(tip)).filter(is_moved);
            if let Some(before) = landed.and_then(|tip| self.repository.reset_from(name, tip)) {
                *base = Target::Id(before);
            }
        }
    }

    /// Gives a branch to commits that were held on a detached `HEAD`, if the agent has since switched away.
    pub fn rescue_detached(&mut self) -> Result<()> {
        let held = self.ledger.holds.iter().find(|hold| hold.name == HEAD).and_then(|hold| hold.target.as_ref()?.id());
        let Some(tip) = held.filter(|&tip| !self.journal.has_landed(tip)) else { return Ok(()) };
        let mut is_reached = false;
        for id in self.dir.branches()?.values().filter_map(Target::id) {
            // Another detached commit is taken for an amended one.
            is_reached |= self.dir.head_of(Path::new("")) == Some(Target::Id(id));
            let _ = unknown_commits(&mut self.shadow, id, |id| {
                is_reached |= id == tip;
                Ok(self.journal.has_landed(id))
            });
        }
        if is_reached {
            Ok(())
        } else {
            self.dir.put(format!("{BRANCHES}veilfs/{}", tip.short()), Target::Id(tip).text().as_bytes())
        }
    }

    /// Whether the shadow's ref has nothing that the real one lacks.
    pub fn is_agreed(&self, name: &str, shown: Option<&Target>) -> bool {
        let base = self.ledger.refs.get(name);
        shown == base
            || shown.is_some_and(|shown| Some(&self.as_real(shown)) == base)
            || self.ledger.yielded.get(name).is_some_and(|yielded| yielded.as_ref() == shown)
    }

    pub fn as_real(&self, shown: &Target) -> Target {
        shown.id().and_then(|id| self.journal.to_real(id)).map_or_else(|| shown.clone(), Target::Id)
    }

    /// `accepted` by the user, it also lands what would be held.
    pub fn land_ref(&mut self, name: &str, target: Option<&Target>, accepted: bool) -> Result<()> {
        let now = self.real_refs.get(name).cloned();
        if target.map(|target| self.as_real(target)) == now {
            refs::set(&mut self.ledger.refs, name, now);
            return Ok(());
        }
        match (target, &now) {
            (Some(Target::Ref(branch)), _) if name == HEAD => self.land_switch(branch, accepted),
            (Some(Target::Ref(_)), _) | (_, Some(Target::Ref(_))) if name != HEAD => {
                Err(Error::failure("the branch is symbolic, or does not name a commit"))
            }
            (Some(Target::Id(tip)), _) => self.land_commits(name, *tip, accepted),
            _ => self.land_deletion(name, accepted),
        }
    }

    fn land_commits(&mut self, name: &str, tip: Id, accepted: bool) -> Result<()> {
        self.repository.check_free(name, self.is_current(name))?;
        let mut rebuilt = self.import(tip, accepted, None)?;
        match self.standing(name, &rebuilt)? {
            Standing::Safe => {}
            Standing::Behind => {
                self.ledger.yielded.insert(name.into(), Some(Target::Id(tip)));
                return Ok(());
            }
            Standing::Diverged if accepted => return self.join(name, tip, rebuilt),
            Standing::Diverged => return Err(Error::failure("the project has moved on too")),
            Standing::Drops(_) if accepted => {
                self.keep_replaced(name)?;
                rebuilt = self.import(tip, accepted, refs::resolve(&self.real_refs, name))?;
            }
            Standing::Drops(commits) => return Err(drops(&commits)),
        }
        let tip = self.write_rebuilt(rebuilt)?;
        self.move_real(name, Target::Id(tip), accepted)
    }

    pub fn write_rebuilt(&mut self, rebuilt: Rebuilt) -> Result<Id> {
        self.write_real()?;
        rebuilt.facts.into_iter().for_each(|fact| self.journal.add(fact));
        self.journal.flush().map(|()| rebuilt.tip)
    }

    fn standing(&mut self, name: &str, rebuilt: &Rebuilt) -> Result<Standing> {
        let (now, base) = (self.real_refs.get(name), self.ledger.refs.get(name));
        let Some(tip) = now.and_then(Target::id).filter(|&tip| tip != rebuilt.tip) else {
            // Detaching `HEAD` from a branch loses nothing, unless the user has only just switched to it.
            return Ok(match name == HEAD && now != base {
                false => Standing::Safe,
                true if rebuilt.bases == [rebuilt.tip] && !self.journal.own.contains(&rebuilt.tip) => Standing::Behind,
                true => Standing::Diverged,
            });
        };
        if now == base {
            let lost = self.lost(name, tip, &rebuilt.bases)?;
            return Ok(if lost.is_empty() { Standing::Safe } else { Standing::Drops(lost) });
        }
        let reaches = |from: &[Id], commit| Ok::<_, Error>(self.repository.only_in(commit, from.to_vec())?.is_empty());
        if rebuilt.bases == [rebuilt.tip] && reaches(&[tip], rebuilt.tip)? {
            return Ok(Standing::Behind);
        }
        // What the user has taken off the branch must not come back with the agent's next commit.
        let revived = match base.and_then(Target::id) {
            Some(base) if self.real.has(base)? => !reaches(&[tip], base)? && reaches(&rebuilt.bases, base)?,
            _ => false,
        };
        Ok(if !revived && reaches(&rebuilt.bases, tip)? { Standing::Safe } else { Standing::Diverged })
    }

    /// The user's commits that `name` loses in going from `tip` to a line that rests on `bases`.
    fn lost(&self, name: &str, tip: Id, bases: &[Id]) -> Result<Vec<Id>> {
        // A branch of the user's keeps all of the user's commits. Any other ref only must not be their last.
        let is_agents = name == HEAD || self.ledger.created.contains(name);
        let others = self.real_refs.iter().filter(|(other, _)| is_agents && *other != name);
        let mut lost = self.repository.only_in(tip, others.filter_map(|(_, it)| it.id()).chain(bases.to_vec()))?;
        lost.retain(|commit| !self.journal.own.contains(commit));
        Ok(lost)
    }

    fn land_switch(&mut self, branch: &str, accepted: bool) -> Result<()> {
        let target = Target::Ref(branch.into());
        if self.real_refs.get(HEAD) != self.ledger.refs.get(HEAD) {
            self.ledger.yielded.insert(HEAD.into(), Some(target));
            return Ok(());
        }
        // A branch with no commit yet, or a held one, is followed once it has landed.
        if !branch.starts_with(BRANCHES) || !self.real_refs.contains_key(branch) {
            return Ok(());
        }
        self.repository.check_free(HEAD, true)?;
        self.repository.check_free(branch, false)?;
        if let Some(detached) = self.real_refs.get(HEAD).and_then(Target::id) {
            self.let_go(HEAD, detached, accepted)?;
        }
        self.move_real(HEAD, target, accepted)
    }

    fn land_deletion(&mut self, name: &str, accepted: bool) -> Result<()> {
        let Some(tip) = refs::resolve(&self.real_refs, name) else { return Ok(()) };
        if self.is_current(name) {
            return Err(Error::failure("it deletes the branch that the project is on"));
        }
        if !accepted && (!self.ledger.created.contains(name) || self.real_refs.get(name) != self.ledger.refs.get(name))
        {
            return Err(Error::failure("it deletes a branch of yours"));
        }
        self.repository.check_free(name, false)?;
        self.let_go(name, tip, accepted)?;
        self.repository.swap(name, Some(tip), None)?;
        tracing::info!("git: the agent deleted the branch {}, which was at {}", shown(refs::short(name)), tip.short());
        self.real_refs.remove(name);
        self.ledger.refs.remove(name);
        self.ledger.created.remove(name);
        Ok(())
    }

    /// Checks that `name` can leave `tip` for good.
    fn let_go(&mut self, name: &str, tip: Id, accepted: bool) -> Result<()> {
        match self.lost(name, tip, &[])? {
            lost if lost.is_empty() => Ok(()),
            _ if accepted => self.keep_replaced(name),
            lost => Err(drops(&lost)),
        }
    }

    fn is_current(&self, name: &str) -> bool {
        name == HEAD || matches!(self.real_refs.get(HEAD), Some(Target::Ref(branch)) if branch == name)
    }

    pub fn move_real(&mut self, name: &str, target: Target, accepted: bool) -> Result<()> {
        let mut after = self.real_refs.clone();
        let is_new = after.insert(name.into(), target.clone()).is_none();
        let (old, new) = (refs::resolve(&self.real_refs, name), refs::resolve(&after, name));
        let is_current = self.is_current(name);
        if is_current {
            self.repository.check_index_free()?;
        }
        // The ref stays locked while the index changes, or a commit or reset of the user's could undo half the move.
        let prepared = target.id().map(|_| self.repository.prepare(name, old, new)).transpose()?;
        if is_current {
            self.follow(old, new, accepted)?;
            self.repository.check_index_free()?;
        }
        prepared.map_or(Ok(()), |prepared| self.repository.complete(prepared))?;
        if let Target::Ref(branch) = &target {
            self.repository.switch_to(branch)?;
        }
        if is_new {
            self.ledger.created.insert(name.into());
        }
        self.real_refs = after;
        self.ledger.refs.insert(name.into(), target);
        Ok(())
    }

    /// Brings the real index from one commit to another. The agent's git has seen to the files.
    fn follow(&mut self, old: Option<Id>, new: Option<Id>, accepted: bool) -> Result<()> {
        let (old, new) = (self.real_tree(old)?, self.real_tree(new)?);
        let changes = self.real.diff(old, new)?;
        let prefix = self.repository.prefix.clone();
        let inside = |path| prefix.below(path).map(super::path::TreePath::new);
        if let Some(path) = changes.keys().find(|path| inside(path).is_none()).filter(|_| !accepted) {
            return Err(Error::failure(format!("it needs a checkout of {path}, which is outside the project")));
        }
        let index = index::read(&self.repository.git, &self.repository.index_file())?;
        let staged = |path| index.get(path).map(|entries| entries.iter().map(|entry| entry.node()).collect::<Vec<_>>());
        let due = changes.iter().filter(|(path, change)| staged(*path) != change.new.map(|node| vec![node]));
        let edits: Edits = due.map(|(path, change)| (path.clone(), change.new)).collect();
        if edits.is_empty() {
            return Ok(());
        }
        self.repository.update_index(&edits)?;

        // Or the change would go back out, over what the agent has staged since.
        let mut seen = self.seen_index()?;
        let mut unseen = BTreeSet::new();
        for (full, node) in &edits {
            match (inside(full), node) {
                (Some(path), Some(node)) => drop(seen.insert(path, vec![index::Entry::of(*node)])),
                (Some(path), None) => drop(seen.remove(&path)),
                (None, _) => {}
            }
            unseen.extend(inside(full).is_none_or(|path| !self.shows(&path)).then(|| full.as_path()));
        }
        if let Some(first) = unseen.first().map(Path::new).filter(|_| !accepted) {
            tracing::warn!(
                "git: HEAD has moved, but the agent cannot check out {} ({}); `git restore` brings such a file up to date",
                count(unseen.len(), "protected file"),
                shown(first),
            );
        }
        self.save_seen_index(&seen)
    }
}

fn drops(commits: &[Id]) -> Error {
    let ids: Vec<String> = commits.iter().take(3).map(Id::short).collect();
    Error::failure(format!("it drops or rewrites {} of yours ({})", count(commits.len(), "commit"), ids.join(", ")))
}
