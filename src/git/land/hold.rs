//! Describes a held change for `veilfs review`, and carries out the user's decision on it.

use std::fmt::Write;

use super::Lander;
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, Edits, HEAD, Id, ShadowId, Target, TreePath, refs};
use crate::git::import::{Rebuilt, Review};
use crate::git::state::{Held, Hold};
use crate::text::{count, shown, shown_bytes};

/// The user's commits that an accepted change takes off a branch are kept under this prefix.
const REPLACED: &str = "refs/veilfs/replaced/";
/// A summary lists at most this many commits, and this many paths for each.
const LISTED: usize = 50;

impl Lander<'_> {
    /// Records in the ledger that the agent's change of `name` to `target` is held, with a masked description.
    pub(super) fn hold(&mut self, name: String, target: Option<Target>, reason: &Error) {
        let id = blake3::hash(format!("{name} {target:?}").as_bytes()).to_hex()[..8].to_owned();
        let summary = match &target {
            Some(Target::Id(tip)) => self.describe(*tip).unwrap_or_else(|_| format!("{} (unreadable)", tip.short())),
            Some(Target::Ref(branch)) => format!("a switch to {}", shown(refs::short(branch))),
            None => "the branch's deletion".into(),
        };
        let masked = |text: &str| {
            String::from_utf8_lossy(&self.masking.masker.known.engine().mask(text.as_bytes())).into_owned()
        };
        let (branch, reason) = (masked(&shown(refs::short(&name))), masked(&reason.to_string()));
        let held = Held { id, branch, reason, summary: masked(summary.trim_end()) };
        self.ledger.holds.push(Hold { held, name, target });
    }

    /// Lists the commits up to `tip` that have not landed, each with the paths that it changes.
    fn describe(&mut self, tip: Id) -> Result<String> {
        let commits = self.shadow.objects.new_commits(tip, |id| Ok(self.id_map.has_landed(id)))?;
        let protected = &self.masking.masker.protected;
        let mut text = if commits.is_empty() { format!("a move to {}", tip.short()) } else { String::new() };
        for (id, commit) in commits.iter().take(LISTED) {
            let subject = commit.subject();
            let _ = writeln!(text, "{} {}", id.short(), shown_bytes(&subject[..subject.len().min(200)]));
            let parent = self.shadow.tree_of(commit.parents.first().copied(), self.id_map)?;
            let mut changes: Vec<_> = self.shadow.objects.diff(parent, commit.tree)?.into_iter().collect();
            // Protected paths come first, so that a long list cannot bury them.
            let is_writable = |path: &TreePath| protected.verdict(path.as_path(), false).read_only.is_none();
            let is_plain = |path: &_| self.masking.shows(path) && is_writable(path);
            changes.sort_by_cached_key(|(path, _)| is_plain(path));
            for (path, change) in changes.iter().take(LISTED) {
                let verb = change.new.map_or("deletes", |_| if change.old.is_none() { "adds" } else { "changes" });
                let _ = writeln!(text, "  {verb} {path}{}", if is_plain(path) { "" } else { " (protected)" });
            }
            if changes.len() > LISTED {
                let _ = writeln!(text, "  and {}", count(changes.len() - LISTED, "more path"));
            }
        }
        if commits.len() > LISTED {
            let _ = writeln!(text, "and {}", count(commits.len() - LISTED, "more commit"));
        }
        Ok(text)
    }

    /// Lands the held change `id` or sets it aside, and returns what to tell the user. It changes only the real
    /// repository and the records. The shadow follows in the next step of any session.
    pub fn decide(mut self, id: &str, review: Review) -> Result<String> {
        let position = self.ledger.holds.iter().position(|hold| hold.held.id == id);
        let position = position.ok_or_else(|| Error::usage(format!("nothing is held as {}", shown(id))))?;
        let Hold { name, target, held: Held { branch, .. } } = self.ledger.holds[position].clone();
        if self.shadow.dir.branches()?.get(&name) != target.as_ref() {
            return Err(Error::failure(format!("the agent has moved {branch} since; run `veilfs review` again")));
        }
        self.real.read_refs()?;
        if review == Review::Accepted {
            self.remarks.push(format!("accepted the agent's change to {branch}"));
            self.land_ref(&name, target.as_ref(), review)?;
        } else {
            self.remarks.push(format!("set aside the agent's change to {branch}"));
            self.remarks.push("the files in the work tree are as the agent left them".into());
        }
        if !self.ledger.is_agreed(&name, target.as_ref(), self.id_map) {
            self.ledger.yielded.insert(name, target);
        }
        self.ledger.holds.remove(position);
        Ok(self.remarks.join("; "))
    }

    /// Gives the commit that `name` points at a ref of its own, before `name` moves away from it.
    pub(super) fn keep_replaced(&mut self, name: &str) -> Result<()> {
        let Some(tip) = refs::resolve(&self.real.refs, name) else { return Ok(()) };
        let kept = format!("{REPLACED}{}", tip.short());
        self.real.write(&mut self.real.git.command(["update-ref", &kept, &tip.to_string()]), b"")?;
        self.remarks.push(format!("what it replaces is kept as {kept}"));
        Ok(())
    }

    /// Brings in commits that have diverged from the user's. They are merged if no file has changed on both sides, and
    /// otherwise they get a branch of their own.
    pub(super) fn join(&mut self, name: &str, tip: ShadowId, rebuilt: Rebuilt) -> Result<()> {
        let theirs = self.write_rebuilt(rebuilt)?;
        let ours = refs::resolve(&self.real.refs, name);
        let top = self.real.tree_of(ours)?;
        let (mut edits, mut is_clean) = (Edits::new(), name != HEAD);
        for (path, change) in self.importer().changed_since_fork(ours, theirs)? {
            is_clean &= [change.old, change.new].contains(&self.real.objects.leaf(top, &path)?);
            edits.insert(path, change.new);
        }
        if let Some((ours, tree)) = ours.zip(self.real.objects.edit(top, &edits).ok()).filter(|_| is_clean) {
            self.importer().write_objects()?;
            let [tree, ours, theirs] = [tree, ours, theirs].map(|id| id.to_string());
            let args = ["commit-tree", "-p", &ours, "-p", &theirs, "-m", "Merge the commits made in the view", &tree];
            let merge = self.real.write(&mut self.real.git.command(args), b"")?;
            let merge = Id::parse(merge.trim_ascii_end()).ok_or_else(|| Error::failure("git made no merge commit"))?;
            self.move_real(name, Target::Id(merge))?;
            self.remarks.push(format!("it is merged with yours in {}", merge.short()));
        } else {
            let branch = format!("veilfs/{}", theirs.short());
            self.real.swap(&format!("{BRANCHES}{branch}"), None, Some(theirs))?;
            self.remarks.push(format!("it does not fit on yours, so it is on the branch {branch}, for you to merge"));
        }
        self.ledger.yielded.insert(name.into(), Some(Target::Id(tip.0)));
        Ok(())
    }
}
