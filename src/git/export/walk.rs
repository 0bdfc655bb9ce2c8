//! Chooses the commits to export: the newest ones, as many as `git describe` needs, and only those with all their files.

use std::collections::BinaryHeap;

use bstr::ByteSlice;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Exporter;
use crate::error::Result;
use crate::git::format::{Commit, HEAD, Id, Kind, Object, Placed, SUBMODULE, TreePath, refs};
use crate::git::repo::{Found, MAX_DEPTH};
use crate::git::state::Fact;

/// At most this many commits are taken in for the sake of `git describe`.
const DESCRIBED: usize = 5000;

/// What a partial clone lacks.
struct Gaps {
    missing: FxHashSet<Id>,
    /// The paths outside the sparse checkout, whose files git does not need.
    skipped: FxHashSet<TreePath>,
    whole: FxHashMap<Placed, bool>,
}

impl Exporter<'_> {
    /// Returns `tips` and about `budget` commits behind them, parents first.
    pub(super) fn walk(&mut self, tips: Vec<Id>, budget: usize) -> Result<Vec<(Id, Commit)>> {
        let behind = tips.iter().filter_map(|id| self.id_map.commits.get(id)).flat_map(|it| it.parents.clone());
        let starts: Vec<Id> = behind.chain(tips.clone()).collect();
        let mut found = self.newest(tips, budget)?;
        if self.real.config.is_partial() && !found.is_empty() {
            self.drop_incomplete(&mut found)?;
        }
        let (mut order, mut stack) = (Vec::new(), Vec::from_iter(starts.into_iter().map(|id| (id, None))));
        while let Some((id, visited)) = stack.pop() {
            if let Some(commit) = visited {
                order.push((id, commit));
            } else if let Some(commit) = found.remove(&id) {
                let parents = commit.parents.clone();
                stack.push((id, Some(commit)));
                stack.extend(parents.into_iter().map(|parent| (parent, None)));
            }
        }
        Ok(order)
    }

    /// Reads commits, newest first. It takes either all parents of a commit or none, because git treats a commit at
    /// the end of a shallow history as having no parents at all.
    fn newest(&mut self, mut next: Vec<Id>, budget: usize) -> Result<FxHashMap<Id, Commit>> {
        let (mut found, mut seen, mut queue) = (FxHashMap::default(), FxHashSet::default(), BinaryHeap::new());
        queue.extend(next.iter().filter_map(|id| self.id_map.commits.get(id)).map(|it| (it.time, it.parents.clone())));
        let (head, mut needed_since) = (refs::resolve(&self.real.refs, HEAD), None);
        loop {
            let Self { id_map, real, progress, .. } = self;
            let is_new = |id: &Id| !id_map.commits.contains_key(id) && !progress.no_commits.contains(id);
            for id in next.into_iter().filter(|id| is_new(id) && seen.insert(*id)) {
                // A shallow clone lacks the parents of its oldest commits.
                if let Found::Object(Object { kind: Kind::Commit, data }) = real.objects.find(id)? {
                    let commit = Commit::parse(id, &data)?;
                    queue.push((commit.time(), commit.parents.clone()));
                    found.insert(id, commit);
                }
            }
            let Some((time, parents)) = queue.pop() else { return Ok(found) };
            let has_room = self.id_map.commits.len() + found.len() < self.masking.masker.policy().git.history;
            let is_recent = has_room || self.ledger.horizon.is_none_or(|horizon| time >= horizon);
            if found.len() >= budget || !is_recent {
                let Some(head) = head.filter(|head| found.contains_key(head)) else { return Ok(found) };
                // The search for a tag is slow, and only git's commands need its result.
                if self.progress.on_learnt.is_some() && !self.real.config.is_partial() {
                    let tops = found.values().map(|commit| self.real.project_tree(commit.tree));
                    let tops = tops.collect::<Result<Vec<_>>>()?;
                    self.learn_from_trees(&tops)?;
                }
                if time < *needed_since.get_or_insert_with(|| self.described_since(head).unwrap_or(i64::MAX)) {
                    return Ok(found);
                }
            }
            self.ledger.horizon = Some(time.min(self.ledger.horizon.unwrap_or(time)));
            next = parents;
        }
    }

    /// Returns how far back in time the history must reach for `git describe` to count as it does outside. It asks
    /// for the nearest annotated tag, and for the nearest tag with a digit, which is what setuptools-scm looks for.
    fn described_since(&self, head: Id) -> Option<i64> {
        let (git, head) = (&self.real.git, head.to_string());
        let number = |text: &[u8]| text.fields().next()?.to_str().ok()?.parse::<i64>().ok();
        let mut times = Vec::new();
        for flags in [&[][..], &["--tags", "--match=*[0-9]*"]] {
            let Ok(tag) = git.run([&["describe", "--abbrev=0"], flags, &[&head]].concat()) else { continue };
            let tag = format!("refs/tags/{}", tag.trim_end().as_bstr());
            // The count is right only if the commits at which side branches began are seen to be behind the tag.
            let since = git.run(["rev-list", "--timestamp", "--boundary", &format!("{tag}..{head}")]).ok()?;
            times.extend(since.lines().filter_map(number).min());
            times.extend(number(&git.run(["rev-list", "--timestamp", "-1", &tag]).ok()?));
        }
        let listing = git.run(["rev-list", "--timestamp", &format!("--skip={DESCRIBED}"), "-1", &head]);
        let limit = listing.ok().filter(|_| !times.is_empty()).and_then(|listing| number(&listing));
        let reached = times.iter().copied().filter(|&time| limit.is_none_or(|limit| time > limit)).min();
        if reached.is_none() && !times.is_empty() {
            let label = self.masking.label();
            tracing::warn!(
                "{label}: the nearest tag is over {DESCRIBED} commits back, so `git describe` in the view finds it only \
                 if git.history reaches that far"
            );
        }
        reached
    }

    /// Takes out the commits of a partial clone that lack a file, since checking one out would delete that file.
    fn drop_incomplete(&mut self, commits: &mut FxHashMap<Id, Commit>) -> Result<()> {
        let missing = self.real.missing(&["--no-walk"], commits.keys().map(Id::to_string))?;
        if missing.is_empty() {
            return Ok(());
        }
        let index = self.real.read_index()?.into_iter().filter(|(_, entries)| entries.iter().any(|it| it.is_skipped()));
        let skipped = index.filter_map(|(full, _)| self.real.inside(&full)).collect();
        let mut gaps = Gaps { missing, skipped, whole: FxHashMap::default() };
        commits.retain(|&id, commit| {
            // Reading a tree that is missing is an error, which also means that the commit is not whole.
            let top = self.real.project_tree(commit.tree);
            let is_whole = top.and_then(|top| self.is_whole((TreePath::default(), top), 0, &mut gaps)).unwrap_or(false);
            self.progress.no_commits.extend((!is_whole).then_some(id));
            is_whole
        });
        Ok(())
    }

    /// Whether the repository has each file below `tree` that the agent would see. The other missing ones are recorded
    /// as left out.
    fn is_whole(&mut self, tree: Placed, depth: usize, gaps: &mut Gaps) -> Result<bool> {
        if let Some(&is_whole) = gaps.whole.get(&tree) {
            return Ok(is_whole);
        }
        if gaps.missing.contains(&tree.1) || depth > MAX_DEPTH {
            return Ok(false);
        }
        let mut is_whole = true;
        for (name, node) in self.real.objects.tree(tree.1)?.iter().filter(|(_, node)| node.mode != SUBMODULE) {
            let entry = (tree.0.join(name), node.id);
            if self.id_map.entries.contains_key(&entry) {
                continue;
            } else if node.is_tree() {
                is_whole = self.is_whole(entry, depth + 1, gaps)?;
            } else if gaps.missing.contains(&node.id) {
                is_whole = gaps.skipped.contains(&entry.0) || !self.masking.shows(&entry.0);
                is_whole.then(|| self.id_map.add(Fact::Blob(entry.0, node.id, None)));
            }
            if !is_whole {
                break;
            }
        }
        gaps.whole.insert(tree, is_whole);
        Ok(is_whole)
    }
}
