//! Moves the shadow's refs after the real ones.
//!
//! A branch moves only if the agent has no change on it that has yet to land, so the agent's work is never overwritten.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use super::Exporter;
use crate::error::Result;
use crate::git::format::{BRANCHES, HEAD, Id, Refs, TAGS, Target, refs};
use crate::git::pace::Audience;
use crate::git::repo::ShadowRefs;

/// When a branch of the agent's is held and the real one has moved, the agent finds the real one here.
const AHEAD: &str = "refs/remotes/veilfs/";
/// Commits of the agent's that never landed are kept here when their branch is moved away from them.
const SET_ASIDE: &str = "refs/veilfs/set-aside/";
/// How many remote-tracking branches one step takes in.
const REMOTE_TIPS: usize = 10;

impl Exporter<'_> {
    /// Returns the commits that real branches point at and that the shadow lacks.
    pub fn missing_tips(&self) -> impl Iterator<Item = (&String, Id)> {
        let tips = self.real.refs.iter().filter_map(|(name, target)| Some((name, target.id()?)));
        tips.filter(|(name, id)| {
            !name.starts_with(TAGS) && !self.id_map.commits.contains_key(id) && !self.progress.no_commits.contains(id)
        })
    }

    /// Returns the missing tips that this step takes in. Remote-tracking branches with no local branch are left for
    /// later steps, so that other people's branches never delay the start of a session.
    pub(super) fn next_tips(&self) -> Vec<Id> {
        let is_needed = |name: &str| {
            let remote = name.strip_prefix("refs/remotes/").and_then(|name| name.split_once('/'));
            remote.is_none_or(|(_, branch)| self.real.refs.contains_key(&format!("{BRANCHES}{branch}")))
        };
        let (needed, others): (Vec<_>, Vec<_>) = self.missing_tips().partition(|(name, _)| is_needed(name));
        let others = others.into_iter().take(if self.pace.audience == Audience::ThisSession { REMOTE_TIPS } else { 0 });
        needed.into_iter().chain(others).map(|(_, id)| id).collect()
    }

    /// Returns how many commits one step takes in behind new tips. The more files the project has, the fewer it is.
    /// Deepening takes in the rest later.
    pub(super) fn first_depth(&self) -> usize {
        let index_bytes = fs::metadata(self.real.index_file()).map_or(0, |it| it.len());
        (10_000_000 / (index_bytes + 1)).clamp(20, 200) as usize
    }

    /// Brings the shadow's refs and index up to date. `current` holds the shadow's refs as this step found them.
    pub fn export_refs(&mut self, ShadowRefs { refs: current, is_busy }: &ShadowRefs) -> Result<()> {
        // The user's git may have fetched what a partial clone lacked.
        if self.progress.refs_then != self.real.refs {
            (self.progress.no_commits, self.progress.refs_then) = (Default::default(), self.real.refs.clone());
        }
        let wanted = self.export_targets()?;
        self.export_one_way_refs(current, &wanted)?;
        if *is_busy || !self.move_branches(current, &wanted)? {
            self.pace.come_back();
        }
        Ok(())
    }

    /// Moves the index, the branches and `HEAD` towards `wanted`. Returns false if the agent's git was in the way.
    fn move_branches(&mut self, current: &Refs, wanted: &Refs) -> Result<bool> {
        let moves = self.moves(current, wanted)?;
        let mut after = current.clone();
        moves.iter().for_each(|name| refs::set(&mut after, name, wanted.get(name).cloned()));
        // The index is updated before the refs. Otherwise a commit of the agent's in between would have the new parent
        // and the old index, and would undo the user's change.
        if !self.export_index(current, &after)? || self.shadow.dir.is_busy(Path::new("")) {
            return Ok(false);
        }

        // A git command may have started while the index was being compared.
        let is_quiet = moves.is_empty() || self.pace.agent_is_quiet();
        let (new, old): (Vec<_>, Vec<_>) = moves.iter().partition(|name| !current.contains_key(*name));
        if !new.is_empty() {
            let direct = new.iter().filter_map(|name| Some(((*name).clone(), wanted.get(*name)?.id()?)));
            self.shadow.dir.edit_packed(|packed| packed.extend(direct))?;
        }
        for name in new.into_iter().chain(old) {
            let moved = match (current.get(name), wanted.get(name)) {
                (Some(old), Some(new)) if !is_quiet && self.is_same_commit(old, Some(new)) => false,
                (Some(old), new) => self.move_shadow(name, old, new)?,
                (None, Some(symbolic @ Target::Ref(_))) => self.shadow.dir.set_ref(name, symbolic).is_ok(),
                (None, _) => true,
            };
            if moved {
                self.agree(name, wanted.get(name));
            } else {
                refs::set(&mut after, name, current.get(name).cloned());
                self.pace.come_back();
            }
        }
        for name in moves.iter().map(String::as_str).chain([HEAD]).collect::<BTreeSet<_>>() {
            let (old, new) = (refs::resolve(current, name), refs::resolve(&after, name));
            // A branch that may be deleted without review needs a reflog, whose removal shows that git deleted it.
            let old = old.or(self.ledger.created.contains(name).then(|| self.real.format.null()));
            if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
                self.shadow.dir.log_move(name, old, new)?;
            }
        }
        Ok(true)
    }

    /// Exports what the real refs point at, and returns the refs that the shadow may have, with its ids. A ref is left out if its
    /// target is not in the shadow, or if its name holds a secret.
    fn export_targets(&mut self) -> Result<Refs> {
        let (tips, mut wanted) = (self.next_tips(), self.real.refs.clone());
        let budget = self.first_depth() + tips.len();
        self.history(tips.clone(), budget)?;
        self.progress.no_commits.extend(tips.iter().filter(|tip| !self.id_map.commits.contains_key(tip)));
        let mut left_out = Vec::new();
        for (name, id) in wanted.iter().filter_map(|(name, target)| Some((name, target.id()?))) {
            let is_there = if name.starts_with(TAGS) { self.tag(id)? } else { self.id_map.commits.contains_key(&id) };
            let is_new = !self.ledger.refs.contains_key(name);
            if !is_there || is_new && self.masking.mask_text(name.as_bytes()) != name.as_bytes() {
                left_out.push(name.clone());
            }
        }
        self.install()?;
        if self.missing_tips().next().is_some() {
            self.pace.wake_in(Duration::ZERO);
        }
        left_out.iter().for_each(|name| drop(wanted.remove(name)));
        let direct: BTreeSet<String> = wanted.keys().cloned().collect();
        wanted.retain(|name, target| !matches!(target, Target::Ref(to) if name != HEAD && !direct.contains(to)));
        Ok(wanted.into_iter().map(|(name, target)| (name, self.id_map.shadow_target(&target))).collect())
    }

    /// Copies the remote-tracking branches and tags that have changed. They never cross in the other direction.
    fn export_one_way_refs(&mut self, current: &Refs, wanted: &Refs) -> Result<()> {
        let mut wanted = wanted.clone();
        let unlanded = current.iter().filter(|(name, target)| !self.ledger.is_agreed(name, Some(target), self.id_map));
        for (name, _) in unlanded.filter(|(name, _)| name.starts_with(BRANCHES)) {
            let ahead = wanted.get(name).filter(|_| self.real.refs.get(name) != self.ledger.refs.get(name)).cloned();
            refs::set(&mut wanted, &format!("{AHEAD}{}", refs::short(name)), ahead);
        }
        let names: BTreeSet<String> = wanted.keys().chain(self.ledger.refs.keys()).cloned().collect();
        let copies = names.iter().filter(|name| *name != HEAD && !name.starts_with(BRANCHES));
        let agreed = |name: &String| self.ledger.refs.get(name).map(|real| self.id_map.shadow_target(real));
        let changed = copies.filter(|name| wanted.get(*name) != agreed(name).as_ref());
        let changed: Vec<_> = changed.map(|name| (name.as_str(), wanted.get(name))).collect();
        self.shadow.dir.overwrite(&changed)?;
        changed.into_iter().for_each(|(name, target)| self.agree(name, target));
        Ok(())
    }

    /// Returns the branches, and perhaps `HEAD`, that the shadow should now take from `wanted`.
    fn moves(&mut self, current: &Refs, wanted: &Refs) -> Result<Vec<String>> {
        let added: Vec<_> = self.shadow.dir.work_trees()?.into_iter().skip(1).collect();
        let known = current.keys().chain(wanted.keys()).chain(self.ledger.refs.keys());
        let names: BTreeSet<String> =
            known.filter(|name| *name == HEAD || name.starts_with(BRANCHES)).cloned().collect();
        let mut moves = Vec::new();
        for name in names {
            let (old, new) = (current.get(&name), wanted.get(&name));
            if old == new {
                self.agree(&name, new);
                continue;
            }
            let may_move = if !self.ledger.is_agreed(&name, old, self.id_map) {
                false
            } else if old.is_some_and(|old| self.is_same_commit(old, new)) {
                // The ref would only go from the agent's id for a commit to the exported one. That can wait, and it would
                // confuse a git command that is under way.
                !added.iter().any(|tree| self.shadow.dir.is_busy(tree)) && self.pace.agent_is_quiet()
            } else {
                !added.iter().any(|tree| self.shadow.dir.head_of(tree) == Some(Target::Ref(name.clone())))
            };
            moves.extend(may_move.then_some(name));
        }
        let is_deleted = |branch| moves.contains(branch) && !wanted.contains_key(branch);
        let loses_branch = matches!(current.get(HEAD), Some(Target::Ref(branch)) if is_deleted(branch));
        moves.extend((loses_branch && !moves.contains(&HEAD.into())).then(|| HEAD.into()));
        Ok(moves)
    }

    fn move_shadow(&mut self, name: &str, old: &Target, new: Option<&Target>) -> Result<bool> {
        let is_left = !self.is_same_commit(old, new);
        if let Some(id) = old.id().filter(|&id| is_left && !self.id_map.has_landed(id)) {
            self.shadow.dir.set_ref(&format!("{SET_ASIDE}{}", id.short()), old)?;
        }
        self.shadow.dir.swap(name, old, new)
    }

    fn is_same_commit(&self, old: &Target, new: Option<&Target>) -> bool {
        new.is_some_and(|new| self.id_map.real_target(old) == self.id_map.real_target(new))
    }

    /// Records that the shadow now has `name` at `target`, which stands for what the real ref points at.
    fn agree(&mut self, name: &str, target: Option<&Target>) {
        let tag = self.real.refs.get(name).filter(|_| name.starts_with(TAGS)).cloned();
        refs::set(
            &mut self.ledger.refs,
            name,
            target.map(|target| tag.unwrap_or_else(|| self.id_map.real_target(target))),
        );
        self.ledger.yielded.remove(name);
        if target.is_none() {
            self.ledger.created.remove(name);
        }
    }
}
