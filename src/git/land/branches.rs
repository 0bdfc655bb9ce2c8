//! Decides how each ref of the agent's relates to the real one, and moves the real one if nothing of the user's is
//! lost.
//!
//! Each ref has three values: the shadow's, the real one, and the one in the ledger that both last agreed on.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Lander, Landing};
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, Changes, Edits, HEAD, Id, IndexEntry, Kind, ShadowId, Target, TreePath, refs};
use crate::git::import::{Objection, Objections, Rebuilt};
use crate::git::pace::Pace;
use crate::git::repo::ShadowRefs;
use crate::text::{count, shown};

/// How the agent's value of a ref relates to the real one.
enum Standing {
    /// The real ref can take the agent's value without losing anything of the user's.
    Safe,
    /// The real ref already has all of the agent's commits, and more.
    Behind,
    /// Both sides have moved.
    Diverged,
    /// The agent's value leaves out these commits of the user's.
    Drops(Vec<Id>),
}

impl Lander<'_> {
    /// Lands every change of the agent's that can land, and records the others in the ledger as held.
    pub fn land(&mut self, ShadowRefs { refs: current, is_busy }: &ShadowRefs, pace: &mut Pace) {
        let deleted = self.ledger.refs.keys().filter(|name| name.starts_with(BRANCHES) && !current.contains_key(*name));
        let branches = current.keys().filter(|name| *name != HEAD).map(String::as_str);
        // The order matters when a branch is renamed. The new name must exist before `HEAD` can point at it, and `HEAD`
        // must have left the old name before that can be deleted.
        let names: Vec<String> = branches.chain([HEAD]).chain(deleted.map(String::as_str)).map(Into::into).collect();
        let earlier = std::mem::take(&mut self.ledger.holds);
        for name in names {
            let target = current.get(&name);
            match target {
                _ if self.ledger.is_agreed(&name, target, self.id_map) => {}
                // A rebase detaches `HEAD` for a while, which the real one must not follow.
                _ if name == HEAD && *is_busy => pace.come_back(),
                // A missing branch may only be the first sign of `rm -r .git`, so a deletion waits for a quiet moment.
                None if !pace.agent_is_quiet() => {}
                _ => {
                    let landed = self.land_ref(&name, target);
                    self.real.objects.unwritten.clear();
                    landed.unwrap_or_else(|stop| self.hold(name, target.cloned(), &stop, &earlier));
                }
            }
        }
    }

    /// Marks commits as not landed if a reset of the user's has undone their landing by accident. `git reset --hard`
    /// reads `HEAD` and later writes it back, which overwrites a landing that came in between.
    pub fn notice_undone_landings(&mut self) {
        for (name, base) in &mut self.ledger.refs {
            let is_moved = |_: &Id| self.real.refs.get(name).is_some_and(|now| now != base && now.id().is_some());
            let landed = base.id().filter(|tip| self.id_map.own.contains(tip)).filter(is_moved);
            if let Some(before) = landed.and_then(|tip| self.real.reset_from(name, tip)) {
                *base = Target::Id(before);
            }
        }
    }

    /// Gives a branch to commits that were held on a detached `HEAD`, if the agent has since switched away.
    pub fn rescue_detached(&mut self) -> Result<()> {
        let held = self.ledger.holds.iter().find(|hold| hold.name == HEAD).and_then(|hold| hold.target.as_ref()?.id());
        let Some(tip) = held.filter(|&tip| !self.id_map.has_landed(tip)) else { return Ok(()) };
        let mut is_reached = false;
        for id in self.shadow.dir.branches()?.values().filter_map(Target::id) {
            // If `HEAD` is still detached, on whichever commit, the agent is taken to have amended the held one.
            is_reached |= self.shadow.dir.head_of(Path::new("")) == Some(Target::Id(id));
            let _ = self.shadow.objects.new_commits(id, |id| {
                is_reached |= id == tip;
                Ok(self.id_map.has_landed(id))
            });
        }
        let branch = format!("{BRANCHES}veilfs/{}", tip.short());
        if is_reached { Ok(()) } else { self.shadow.dir.set_ref(&branch, &Target::Id(tip)) }
    }

    /// Makes the real ref `name` follow the shadow's, which points at `target` or has been deleted.
    /// Every objection is found before anything real changes, so that the user can be shown them all.
    pub(super) fn land_ref(&mut self, name: &str, target: Option<&Target>) -> Landing {
        self.objections = Objections::default();
        let now = self.real.refs.get(name).cloned();
        if target.map(|target| self.id_map.real_target(target)) == now {
            refs::set(&mut self.ledger.refs, name, now);
            return Ok(());
        }
        match (target, &now) {
            (Some(Target::Ref(branch)), _) if name == HEAD => self.land_switch(branch),
            (Some(Target::Ref(_)), _) | (_, Some(Target::Ref(_))) if name != HEAD => {
                Err(Error::failure("the branch is symbolic, or does not name a commit").into())
            }
            (Some(Target::Id(tip)), _) => self.land_commits(name, ShadowId(*tip)),
            _ => self.land_deletion(name),
        }
    }

    fn land_commits(&mut self, name: &str, tip: ShadowId) -> Landing {
        self.real.check_free(name)?;
        let mut rebuilt = self.importer().import(tip, None)?;
        let mut drops = false;
        match self.standing(name, &rebuilt)? {
            Standing::Safe => {}
            Standing::Behind => {
                self.ledger.yielded.insert(name.into(), Some(Target::Id(tip.0)));
                return Ok(());
            }
            Standing::Diverged => {
                self.objections.raise(Objection::Diverged);
                self.check()?;
                return self.join(name, tip, rebuilt);
            }
            Standing::Drops(commits) => {
                (self.objections, drops) = (Objections::default(), true);
                self.objections.raise(Objection::DropsCommits(commits));
                let replaced = refs::resolve(&self.real.refs, name);
                rebuilt = self.importer().import(tip, replaced)?;
            }
        }
        if self.real.is_current(name) {
            let changes = self.changes_to(Some(rebuilt.tip))?;
            let at_risk = self.ledger.overtaken.iter().flat_map(|(_, paths)| paths);
            let undone = at_risk.filter(|path| changes.contains_key(&self.real.prefix.join(path.bytes())));
            undone.for_each(|path| self.objections.raise(Objection::MayUndo(path.clone())));
        }
        self.check()?;
        if drops {
            self.keep_replaced(name)?;
        }
        let tip = self.importer().write(rebuilt)?;
        self.move_real(name, Target::Id(tip))
    }

    /// Returns what changes if the real `HEAD` goes to the commit `new`, and objects if that is not all in the project.
    fn changes_to(&mut self, new: Option<Id>) -> Result<Changes> {
        let (old, new) = (self.real.tree_of(refs::resolve(&self.real.refs, HEAD))?, self.real.tree_of(new)?);
        let changes = self.real.objects.diff(old, new)?;
        if let Some(path) = changes.keys().find(|path| self.real.inside(path).is_none()) {
            self.objections.raise(Objection::NeedsCheckout(path.clone()));
        }
        Ok(changes)
    }

    fn standing(&mut self, name: &str, rebuilt: &Rebuilt) -> Result<Standing> {
        let (now, base) = (self.real.refs.get(name), self.ledger.refs.get(name));
        let Some(tip) = now.and_then(Target::id).filter(|&tip| tip != rebuilt.tip) else {
            // Detaching `HEAD` from a branch loses nothing, unless the user has only just switched to it.
            return Ok(match name == HEAD && now != base {
                false => Standing::Safe,
                true if rebuilt.bases == [rebuilt.tip] && !self.id_map.own.contains(&rebuilt.tip) => Standing::Behind,
                true => Standing::Diverged,
            });
        };
        if now == base {
            let lost = self.lost(name, tip, &rebuilt.bases)?;
            return Ok(if lost.is_empty() { Standing::Safe } else { Standing::Drops(lost) });
        }
        let base = base.and_then(Target::id);
        let has_base = base.map_or(Ok(false), |base| self.real.objects.has(base))?;
        let reaches = |from: &[Id], commit| Ok::<_, Error>(self.real.only_in(commit, from.to_vec())?.is_empty());
        if rebuilt.bases == [rebuilt.tip] && reaches(&[tip], rebuilt.tip)? {
            return Ok(Standing::Behind);
        }
        // What the user has taken off the branch must not come back with the agent's next commit.
        let revives = |base| Ok::<_, Error>(has_base && !reaches(&[tip], base)? && reaches(&rebuilt.bases, base)?);
        let revived = base.map_or(Ok(false), revives)?;
        Ok(if !revived && reaches(&rebuilt.bases, tip)? { Standing::Safe } else { Standing::Diverged })
    }

    /// Returns the user's commits that `name` would lose by going from `tip` to commits that are based on `bases`.
    fn lost(&self, name: &str, tip: Id, bases: &[Id]) -> Result<Vec<Id>> {
        // A branch of the user's must keep all of the user's commits. `HEAD` or a branch that the agent made may drop a
        // commit as long as another ref still reaches it.
        let is_agents = name == HEAD || self.ledger.created.contains(name);
        let others = self.real.refs.iter().filter(|(other, _)| is_agents && *other != name);
        let mut lost = self.real.only_in(tip, others.filter_map(|(_, it)| it.id()).chain(bases.to_vec()))?;
        lost.retain(|commit| !self.id_map.own.contains(commit));
        Ok(lost)
    }

    fn land_switch(&mut self, branch: &str) -> Landing {
        let target = Target::Ref(branch.into());
        if self.real.refs.get(HEAD) != self.ledger.refs.get(HEAD) {
            self.ledger.yielded.insert(HEAD.into(), Some(target));
            return Ok(());
        }
        // A branch with no commit yet, or a held one, is followed once it has landed.
        if !branch.starts_with(BRANCHES) || !self.real.refs.contains_key(branch) {
            return Ok(());
        }
        self.real.check_free(HEAD)?;
        self.real.check_free(branch)?;
        self.changes_to(refs::resolve(&self.real.refs, branch))?;
        if let Some(detached) = self.real.refs.get(HEAD).and_then(Target::id) {
            self.leave_commit(HEAD, detached)?;
        }
        self.move_real(HEAD, target)
    }

    fn land_deletion(&mut self, name: &str) -> Landing {
        let Some(tip) = refs::resolve(&self.real.refs, name) else { return Ok(()) };
        if self.real.is_current(name) {
            return Err(Error::failure("it deletes the branch that the project is on").into());
        }
        if !self.ledger.created.contains(name) || self.real.refs.get(name) != self.ledger.refs.get(name) {
            self.objections.raise(Objection::DeletesBranch);
        }
        self.real.check_free(name)?;
        self.leave_commit(name, tip)?;
        self.real.swap(name, Some(tip), None)?;
        let (label, branch) = (self.masking.label(), shown(refs::short(name)));
        tracing::info!("{label}: the agent deleted the branch {branch}, which was at {}", tip.short());
        self.real.refs.remove(name);
        self.ledger.refs.remove(name);
        self.ledger.created.remove(name);
        Ok(())
    }

    /// Checks that `name` can leave `tip` for good. If that leaves commits that no other ref reaches, they are kept. That
    /// goes for the agent's own on a deleted branch too, since damage to the shadow can look like a deletion.
    fn leave_commit(&mut self, name: &str, tip: Id) -> Landing {
        let lost = self.lost(name, tip, &[])?;
        let others = self.real.refs.iter().filter(|(other, _)| *other != name).filter_map(|(_, it)| it.id());
        let keeps = !lost.is_empty() || name != HEAD && !self.real.only_in(tip, others)?.is_empty();
        if !lost.is_empty() {
            self.objections.raise(Objection::DropsCommits(lost));
        }
        self.check()?;
        if keeps { Ok(self.keep_replaced(name)?) } else { Ok(()) }
    }

    /// Points the real ref `name` at `target`, and updates the real index if the user is on that ref.
    pub(super) fn move_real(&mut self, name: &str, target: Target) -> Landing {
        let mut after = self.real.refs.clone();
        let is_new = after.insert(name.into(), target.clone()).is_none();
        let (old, new) = (refs::resolve(&self.real.refs, name), refs::resolve(&after, name));
        let is_current = self.real.is_current(name);
        let changes = if is_current { self.changes_to(new)? } else { Changes::new() };
        self.check()?;
        if is_current {
            self.real.check_index_free()?;
        }
        // The ref stays locked while the index changes, or a commit or reset of the user's could undo half the move.
        let prepared = target.id().map(|_| self.real.prepare(name, old, new)).transpose()?;
        if is_current {
            self.move_index(&changes)?;
            self.real.check_index_free()?;
        }
        prepared.map_or(Ok(()), |prepared| self.real.complete(prepared))?;
        if let Target::Ref(branch) = &target {
            self.real.switch_to(branch)?;
        }
        self.ledger.created.extend(is_new.then(|| name.into()));
        self.real.refs = after;
        self.ledger.refs.insert(name.into(), target);
        Ok(())
    }

    /// Makes `changes` in the real index.
    fn move_index(&mut self, changes: &Changes) -> Result<()> {
        let prefix = self.real.prefix.clone();
        let inside = |path: &TreePath| prefix.below(path).map(TreePath::new);
        let index = self.real.read_index()?;
        let staged = |path| index.get(path).map(|entries| entries.iter().map(|entry| entry.node()).collect::<Vec<_>>());
        let due = changes.iter().filter(|(path, change)| staged(*path) != change.new.map(|node| vec![node]));
        let edits: Edits = due.map(|(path, change)| (path.clone(), change.new)).collect();
        if edits.is_empty() {
            return Ok(());
        }
        // In a sparse checkout, git must go on knowing that the files which are not there have not been deleted.
        let is_sparse = self.real.config.is_on("core.sparsecheckout");
        let is_absent = |path: &&TreePath| self.real.git.start_in.join(path.as_path()).symlink_metadata().is_err();
        let was_skipped = |path: &&TreePath| index.get(*path).is_none_or(|all| all.iter().any(IndexEntry::is_skipped));
        let kept = edits.iter().filter(|(_, node)| is_sparse && node.is_some()).map(|(path, _)| path);
        let skipped: Vec<&TreePath> = kept.filter(was_skipped).filter(is_absent).collect();
        self.real.update_index(&edits, &skipped, &self.shadow.dir.scratch_repository(self.real.format)?.git_dir)?;

        // The seen index gets the same edits. Otherwise they would look like the user's, and would be exported over
        // whatever the agent has staged since.
        let mut seen = self.record_dir.seen_index()?;
        for (path, node) in edits.iter().filter_map(|(full, node)| Some((inside(full)?, node))) {
            match node {
                Some(node) => seen.insert(path, vec![IndexEntry::of(*node)]),
                None => seen.remove(&path),
            };
        }
        let unseen = edits.keys().filter(|full| inside(full).is_none_or(|path| !self.masking.is_ordinary(&path)));
        // A file that has moved along with its directory is as it should be.
        let is_stale = |full: &&TreePath| {
            let on_disk = inside(full).and_then(|path| self.real.work_file(&path).ok());
            let id = on_disk.map(|content| content.map(|content| self.real.format.id_of(Kind::Blob, &content)));
            !skipped.contains(full) && id != Some(edits[*full].map(|node| node.id))
        };
        let unseen: BTreeSet<&Path> = unseen.filter(is_stale).map(TreePath::as_path).collect();
        if let Some(first) = unseen.first() {
            let (files, first) = (count(unseen.len(), "protected file"), shown(first));
            let label = self.masking.label();
            tracing::warn!(
                "{label}: HEAD has moved, but the agent cannot check out {files} ({first}); `git restore` brings such a file up to date"
            );
        }
        self.record_dir.save_seen_index(&seen)
    }
}
