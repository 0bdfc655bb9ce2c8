//! What is held: describing it, and settling it as the user decides.

use std::fmt::Write;

use super::Held;
use super::exchange::Exchange;
use super::import::{Rebuilt, unknown_commits};
use super::ledger::Hold;
use super::object::Id;
use super::refs::{self, BRANCHES, HEAD, Target};
use super::tree::Edits;
use crate::error::{Error, Result};
use crate::text::{count, shown, shown_bytes};

/// Keeps the user's commits that an accepted change takes off a branch.
const REPLACED: &str = "refs/veilfs/replaced/";
const LISTED: usize = 50;

impl Exchange {
    pub fn hold(&mut self, name: String, target: Option<Target>, reason: &Error) -> Hold {
        let id = blake3::hash(format!("{name} {target:?}").as_bytes()).to_hex()[..8].to_owned();
        let summary = match &target {
            Some(Target::Id(tip)) => self.describe(*tip).unwrap_or_else(|_| format!("{} (unreadable)", tip.short())),
            Some(Target::Ref(branch)) => format!("a switch to {}", shown(refs::short(branch))),
            None => "the branch's deletion".into(),
        };
        let masked =
            |text: &str| String::from_utf8_lossy(&self.masker.known.engine().mask(text.as_bytes())).into_owned();
        let (branch, reason) = (masked(&shown(refs::short(&name))), masked(&reason.to_string()));
        Hold { held: Held { id, branch, reason, summary: masked(summary.trim_end()) }, name, target }
    }

    /// The new commits, each with every path that it changes.
    fn describe(&mut self, tip: Id) -> Result<String> {
        let commits = unknown_commits(&mut self.shadow, tip, |id| Ok(self.journal.has_landed(id)))?;
        let mut text = if commits.is_empty() { format!("a move to {}", tip.short()) } else { String::new() };
        for (id, commit) in commits.iter().take(LISTED) {
            let subject = commit.subject();
            let _ = writeln!(text, "{} {}", id.short(), shown_bytes(&subject[..subject.len().min(200)]));
            let parent = self.shadow_tree(commit.parents.first().copied())?;
            let mut changes: Vec<_> = self.shadow.diff(parent, commit.tree)?.into_iter().collect();
            // Protected paths first, so that a long list cannot bury them.
            let is_plain =
                |path: &_| self.shows(path) && self.masker.protected.verdict(path.as_path(), false).read_only.is_none();
            changes.sort_by_cached_key(|(path, _)| is_plain(path));
            for (path, change) in changes.iter().take(LISTED) {
                let verb = if change.new.is_none() {
                    "deletes"
                } else if change.old.is_none() {
                    "adds"
                } else {
                    "changes"
                };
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

    /// Changes only the real repository and the ledger. The shadow follows in the next step of any session.
    pub fn settle(&mut self, id: &str, accept: bool) -> Result<String> {
        let position = self.ledger.holds.iter().position(|hold| hold.held.id == id);
        let position = position.ok_or_else(|| Error::usage(format!("nothing is held as {}", shown(id))))?;
        let Hold { name, target, held } = self.ledger.holds[position].clone();
        if self.dir.branches()?.get(&name) != target.as_ref() {
            return Err(Error::failure(format!(
                "the agent has moved {} since; run `veilfs review` again",
                held.branch
            )));
        }
        self.real_refs = self.repository.refs()?;
        self.told.clear();
        if accept {
            self.land_ref(&name, target.as_ref(), true)?;
        } else {
            self.told.push("the files in the work tree are as the agent left them".into());
        }
        if !self.is_agreed(&name, target.as_ref()) {
            self.ledger.yielded.insert(name, target);
        }
        self.ledger.holds.remove(position);
        let what = format!("{} the agent's change to {}", if accept { "accepted" } else { "set aside" }, held.branch);
        Ok([what].into_iter().chain(self.told.drain(..)).collect::<Vec<_>>().join("; "))
    }

    pub fn keep_replaced(&mut self, name: &str) -> Result<()> {
        let Some(tip) = refs::resolve(&self.real_refs, name) else { return Ok(()) };
        let keeper = format!("{REPLACED}{}", tip.short());
        self.repository.write(&mut self.repository.git.command(["update-ref", &keeper, &tip.to_string()]), b"")?;
        self.told.push(format!("what it replaces is kept as {keeper}"));
        Ok(())
    }

    /// Brings in commits that have diverged from the user's: by a merge if no file changed on both sides, or else
    /// as a branch of their own.
    pub fn join(&mut self, name: &str, shown_tip: Id, rebuilt: Rebuilt) -> Result<()> {
        let theirs = self.write_rebuilt(rebuilt)?;
        let ours = refs::resolve(&self.real_refs, name);
        let top = self.real_tree(ours)?;
        let (mut edits, mut is_clean) = (Edits::new(), name != HEAD);
        for (path, change) in self.changed_since_fork(ours, theirs)? {
            is_clean &= [change.old, change.new].contains(&self.real.leaf(top, &path)?);
            edits.insert(path, change.new);
        }
        if let Some((ours, tree)) = ours.zip(self.real.edit(top, &edits).ok()).filter(|_| is_clean) {
            self.write_real()?;
            let [tree, ours, theirs] = [tree, ours, theirs].map(|id| id.to_string());
            let message = "Merge the commits made in the view";
            let mut merge =
                self.repository.git.command(["commit-tree", "-p", &ours, "-p", &theirs, "-m", message, &tree]);
            let merge = self.repository.write(&mut merge, b"")?;
            let merge = Id::parse(merge.trim_ascii_end()).ok_or_else(|| Error::failure("git made no merge commit"))?;
            self.move_real(name, Target::Id(merge), true)?;
            self.told.push(format!("it is merged with yours in {}", merge.short()));
        } else {
            let branch = format!("veilfs/{}", theirs.short());
            self.repository.swap(&format!("{BRANCHES}{branch}"), None, Some(theirs))?;
            self.told.push(format!("it does not fit on yours, so it is on the branch {branch}, for you to merge"));
        }
        self.ledger.yielded.insert(name.into(), Some(Target::Id(shown_tip)));
        Ok(())
    }
}
