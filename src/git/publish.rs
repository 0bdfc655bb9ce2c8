//! Moving the shadow's refs and index after the real ones.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::exchange::{Exchange, Moment};
use super::export::Export;
use super::index::{self, Entry, Index, Snapshot};
use super::ledger;
use super::object::Id;
use super::path::TreePath;
use super::refs::{self, BRANCHES, HEAD, Refs, Target};
use crate::error::Result;

/// The real index when the shadow's last caught up with it.
pub(super) const SEEN_INDEX: &str = "index.json";
/// Where the agent finds the real branch when its own is held, to merge or rebase on.
const AHEAD: &str = "refs/remotes/veilfs/";
const SET_ASIDE: &str = "refs/veilfs/set-aside/";
const TAGS: &str = "refs/tags/";
/// How many remote-tracking branches one step takes in.
const REMOTE_TIPS: usize = 10;

impl Exchange {
    /// The real commits that the shadow's refs need and the shadow lacks.
    fn missing_tips(&self) -> impl Iterator<Item = (&String, Id)> {
        let tips = self.real_refs.iter().filter_map(|(name, target)| Some((name, target.id()?)));
        tips.filter(|(name, id)| {
            !name.starts_with(TAGS) && !self.journal.commits.contains_key(id) && !self.no_commits.contains(id)
        })
    }

    /// Those of the missing tips that this step takes in: other people's branches never hold up a start.
    pub fn next_tips(&self) -> Vec<Id> {
        let is_needed = |name: &str| match name.strip_prefix("refs/remotes/").and_then(|name| name.split_once('/')) {
            Some((_, branch)) => self.real_refs.contains_key(&format!("{BRANCHES}{branch}")),
            None => true,
        };
        let (needed, others): (Vec<_>, Vec<_>) = self.missing_tips().partition(|(name, _)| is_needed(name));
        let others = others.into_iter().take(if self.moment == Moment::Running { REMOTE_TIPS } else { 0 });
        needed.into_iter().chain(others).map(|(_, id)| id).collect()
    }

    /// How many commits one step takes in behind new tips: the more files, the fewer. Deepening does the rest.
    pub fn first_depth(&self) -> usize {
        let index_bytes = fs::metadata(self.repository.index_file()).map_or(0, |it| it.len());
        (10_000_000 / (index_bytes + 1)).clamp(20, 200) as usize
    }

    pub fn publish(&mut self, shown: &Refs, agent_is_busy: bool) -> Result<()> {
        let wanted = self.export_refs()?;
        self.publish_copies(shown, &wanted)?;
        if agent_is_busy {
            return self.come_back();
        }
        let moves = self.moves(shown, &wanted)?;
        let mut after = shown.clone();
        moves.iter().for_each(|name| refs::set(&mut after, name, wanted.get(name).cloned()));
        // The index goes first, for the same reason as on the way in.
        if !self.publish_index(shown, &after)? || self.dir.is_busy(Path::new("")) {
            return self.come_back();
        }

        // A git command may have started while the index was being compared.
        let is_quiet = moves.is_empty() || self.agent_is_quiet();
        let (new, old): (Vec<_>, Vec<_>) = moves.iter().partition(|name| !shown.contains_key(*name));
        if !new.is_empty() {
            let direct = new.iter().filter_map(|name| Some(((*name).clone(), wanted.get(*name)?.id()?)));
            self.dir.edit_packed(|packed| packed.extend(direct))?;
        }
        for name in new.into_iter().chain(old) {
            let moved = match (shown.get(name), wanted.get(name)) {
                (Some(old), Some(new)) if !is_quiet && self.as_real(old) == *new => false,
                (Some(old), new) => self.move_shadow(name, old, new)?,
                (None, Some(symbolic @ Target::Ref(_))) => self.dir.put(name, symbolic.text().as_bytes()).is_ok(),
                (None, _) => true,
            };
            if moved {
                self.agree(name, wanted.get(name));
            } else {
                refs::set(&mut after, name, shown.get(name).cloned());
                self.come_back()?;
            }
        }
        for name in moves.iter().map(String::as_str).chain([HEAD]).collect::<BTreeSet<_>>() {
            let (old, new) = (refs::resolve(shown, name), refs::resolve(&after, name));
            if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
                self.dir.log_move(name, old, new)?;
            }
        }
        Ok(())
    }

    /// Exports what the real refs point at, and returns those that the shadow can have.
    fn export_refs(&mut self) -> Result<Refs> {
        let (tips, mut wanted) = (self.next_tips(), self.real_refs.clone());
        let budget = self.first_depth() + tips.len();
        let mut export = Export::new(self);
        export.history(tips.clone(), budget)?;
        let Exchange { no_commits, journal, .. } = &mut *export.exchange;
        no_commits.extend(tips.iter().filter(|tip| !journal.commits.contains_key(tip)));
        let mut left_out = Vec::new();
        for (name, id) in wanted.iter().filter_map(|(name, target)| Some((name, target.id()?))) {
            let is_there = if name.starts_with(TAGS) {
                export.tag(id)?
            } else {
                export.exchange.journal.commits.contains_key(&id)
            };
            let is_new = !export.exchange.ledger.refs.contains_key(name);
            if !is_there || is_new && export.exchange.mask_text(name.as_bytes()) != name.as_bytes() {
                left_out.push(name.clone());
            }
        }
        export.finish()?;
        if self.missing_tips().next().is_some() {
            self.wake_in(std::time::Duration::ZERO);
        }
        left_out.iter().for_each(|name| drop(wanted.remove(name)));
        let direct: BTreeSet<String> = wanted.keys().cloned().collect();
        wanted.retain(|name, target| !matches!(target, Target::Ref(to) if name != HEAD && !direct.contains(to)));
        Ok(wanted)
    }

    /// Remote-tracking branches and tags go one way only, and are copied whenever the real ones change.
    fn publish_copies(&mut self, shown: &Refs, wanted: &Refs) -> Result<()> {
        let mut wanted = wanted.clone();
        for name in shown.keys().filter(|name| name.starts_with(BRANCHES) && !self.is_agreed(name, shown.get(*name))) {
            let ahead = wanted.get(name).filter(|&real| Some(real) != self.ledger.refs.get(name)).cloned();
            refs::set(&mut wanted, &format!("{AHEAD}{}", refs::short(name)), ahead);
        }
        let names: BTreeSet<String> = wanted.keys().chain(self.ledger.refs.keys()).cloned().collect();
        let copies = names.iter().filter(|name| *name != HEAD && !name.starts_with(BRANCHES));
        let changed = copies.filter(|name| wanted.get(*name) != self.ledger.refs.get(*name));
        let changed: Vec<_> = changed.map(|name| (name.as_str(), wanted.get(name))).collect();
        self.dir.overwrite(&changed)?;
        changed.into_iter().for_each(|(name, target)| self.agree(name, target));
        Ok(())
    }

    /// The branches, and perhaps `HEAD`, that the shadow should take from `wanted` now.
    fn moves(&mut self, shown: &Refs, wanted: &Refs) -> Result<Vec<String>> {
        let added: Vec<_> = self.dir.work_trees()?.into_iter().skip(1).collect();
        let known = shown.keys().chain(wanted.keys()).chain(self.ledger.refs.keys());
        let names: BTreeSet<String> =
            known.filter(|name| *name == HEAD || name.starts_with(BRANCHES)).cloned().collect();
        let mut moves = Vec::new();
        for name in names {
            let (old, new) = (shown.get(&name), wanted.get(&name));
            if old == new {
                self.agree(&name, new);
                continue;
            }
            let may_move = if !self.is_agreed(&name, old) {
                false
            } else if old.is_some_and(|old| Some(&self.as_real(old)) == new) {
                // The commit only takes its real id, which a git command under way would trip over.
                !added.iter().any(|tree| self.dir.is_busy(tree)) && self.agent_is_quiet()
            } else {
                !added.iter().any(|tree| self.dir.head_of(tree) == Some(Target::Ref(name.clone())))
            };
            moves.extend(may_move.then_some(name));
        }
        let is_deleted = |branch| moves.contains(branch) && !wanted.contains_key(branch);
        if matches!(shown.get(HEAD), Some(Target::Ref(branch)) if is_deleted(branch)) && !moves.contains(&HEAD.into()) {
            moves.push(HEAD.into());
        }
        Ok(moves)
    }

    fn move_shadow(&mut self, name: &str, old: &Target, new: Option<&Target>) -> Result<bool> {
        if let Some(id) = old.id().filter(|&id| !self.journal.has_landed(id) && Some(&self.as_real(old)) != new) {
            self.dir.put(format!("{SET_ASIDE}{}", id.short()), old.text().as_bytes())?;
        }
        self.dir.swap(name, old, new)
    }

    fn agree(&mut self, name: &str, target: Option<&Target>) {
        refs::set(&mut self.ledger.refs, name, target.cloned());
        self.ledger.yielded.remove(name);
        if target.is_none() {
            self.ledger.created.remove(name);
        }
    }

    /// Stages in the shadow what the user has staged, and what the coming move of its `HEAD` changes. Everything
    /// else that the agent has staged stays. False if the agent's git is using the index.
    fn publish_index(&mut self, shown: &Refs, after: &Refs) -> Result<bool> {
        let (old, new) = (refs::resolve(shown, HEAD), refs::resolve(after, HEAD));
        let mut moved = Default::default();
        if old != new {
            // If the agent's `HEAD` cannot be read, every path counts as changed.
            let (old, new) = (self.shadow_tree(old).unwrap_or(self.shadow.empty_tree), self.shadow_tree(new)?);
            moved = self.shadow.diff(old, new).or_else(|_| self.shadow.diff(self.shadow.empty_tree, new))?;
        }
        let in_step = new.and_then(|id| self.journal.to_real(id)) == refs::resolve(&self.real_refs, HEAD);
        let file = self.repository.index_file();
        let stamp = fs::metadata(&file).ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
        let is_missing = !self.dir.has("index") && self.agent_is_quiet();
        if moved.is_empty()
            && !is_missing
            && (!in_step || stamp.is_some() && [self.index_stamp, self.ledger.index_stamp].contains(&stamp))
        {
            return Ok(true);
        }

        let inside =
            |(full, entries): (TreePath, _)| Some((TreePath::new(self.repository.prefix.below(&full)?), entries));
        let real: Index = index::read(&self.repository.git, &file)?.into_iter().filter_map(inside).collect();
        let seen = self.seen_index()?;
        let staged = real.keys().chain(seen.keys()).filter(|path| in_step && real.get(*path) != seen.get(*path));
        let mut paths: BTreeSet<&TreePath> = staged.chain(moved.keys()).collect();
        if !paths.is_empty() || is_missing {
            let snapshot = Snapshot::take(&self.dir, Path::new("index"), self.shadow.format)?;
            let mut index = snapshot.entries.clone().unwrap_or_default();
            if snapshot.entries.is_none() {
                paths.extend(real.keys());
            }
            let mut export = Export::new(self);
            for path in paths {
                let mut entries = Vec::new();
                match moved.get(path).filter(|_| !in_step) {
                    Some(change) => entries.extend(change.new.map(Entry::of)),
                    None => {
                        for entry in real.get(path).into_iter().flatten() {
                            entries.extend(export.staged(path, entry.node())?.map(|node| entry.with(node.id)));
                        }
                    }
                }
                index.insert(path.clone(), entries);
            }
            export.finish()?;
            index.retain(|_, entries| !entries.is_empty());
            let is_same = snapshot.entries.as_ref() == Some(&index);
            if !is_same && !snapshot.replace(&self.dir, Path::new("index"), &index, self.shadow.format)? {
                return Ok(false);
            }
        }
        if in_step {
            self.index_stamp = stamp;
            // Each `git status` of the user's may rewrite the file, which is not worth a write of the ledger.
            if real != seen || self.moment != Moment::Running {
                self.ledger.index_stamp = stamp;
            }
            if real != seen {
                self.save_seen_index(&real)?;
            }
        }
        Ok(true)
    }

    pub fn seen_index(&self) -> Result<Index> {
        ledger::load(&self.home.join(SEEN_INDEX))
    }

    pub fn save_seen_index(&self, index: &Index) -> Result<()> {
        ledger::save(&self.home.join(SEEN_INDEX), index)
    }
}
