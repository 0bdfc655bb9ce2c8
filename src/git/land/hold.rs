//! Records a held change, and carries out the user's decision on it.

use super::{Lander, Landing, Stop};
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, Edits, HEAD, Id, ShadowId, Target, refs};
use crate::git::import::{Objection, Rebuilt};
use crate::git::state::{Held, Hold};
use crate::text::{count, shown};

/// The commits that a change takes off a branch for good are kept under this prefix.
const REPLACED: &str = "refs/veilfs/replaced/";
/// The one line about a hold gives this many reasons. The description below it gives the rest.
const REASONS_IN_LINE: usize = 4;

impl Lander<'_> {
    fn hash_of(&self, objection: &Objection) -> u64 {
        self.masking.masker.store.hash(&[b"objection", objection.reason().as_bytes()])
    }

    /// Whether the user was shown every objection that has been raised, in the description of `hold`.
    fn has_shown_all(&self, hold: &Hold) -> bool {
        self.objections.raised.iter().all(|(_, objection)| match &hold.objections {
            Some(shown) => shown.contains(&self.hash_of(objection)),
            None => hold.held.reason.ends_with(&objection.reason()),
        })
    }

    /// Stops a change if there is an objection to it that the user has not seen and overruled.
    pub(super) fn check(&self) -> Landing {
        let is_overruled = self.accepted.as_ref().is_some_and(|hold| self.has_shown_all(hold));
        if self.objections.raised.is_empty() || is_overruled { Ok(()) } else { Err(Stop::Objected) }
    }

    /// Returns each reason for which a change has stopped, for the user and for the agent.
    pub(super) fn reasons(&self, stop: &Stop) -> (Vec<String>, Vec<String>) {
        let failure = if let Stop::Failed(error) = stop { Some((error.to_string(), error.to_string())) } else { None };
        let objections = self.objections.raised.iter().map(|(commit, objection)| {
            let commit = commit.map_or_else(String::new, |id| format!("commit {}: ", id.short()));
            (commit.clone() + &objection.reason(), commit + &objection.for_agent())
        });
        let masked =
            |(user, agent): (String, String)| (self.masking.mask_message(&user), self.masking.mask_message(&agent));
        failure.into_iter().chain(objections).map(masked).unzip()
    }

    /// Records in the ledger that the agent's change of `name` to `target` is held. `earlier` are the holds as they were.
    pub(super) fn hold(&mut self, name: String, target: Option<Target>, stop: &Stop, earlier: &[Hold]) {
        let objections: Vec<u64> =
            self.objections.raised.iter().map(|(_, objection)| self.hash_of(objection)).collect();
        let (reasons, mut for_agent) = self.reasons(stop);
        // The hash is keyed, so that the agent cannot search for another change with the same id.
        let change = format!("{:?} {name} {target:?} {objections:?}", self.masking.place);
        let id = format!("{:016x}", self.masking.masker.store.hash(&[b"hold", change.as_bytes()]));
        // The same change keeps its id through a rebuild or an upgrade, as long as no objection is added.
        let same = earlier.iter().find(|hold| hold.name == name && hold.target == target && self.has_shown_all(hold));
        let (line, rest) = reasons.split_at(reasons.len().min(REASONS_IN_LINE));
        let more = (!rest.is_empty()).then(|| format!("and {} below", count(rest.len(), "more reason")));
        let reason = line.iter().cloned().chain(more).collect::<Vec<_>>().join("; ");
        let summary = match (&target, same.filter(|hold| hold.objections.is_some() && hold.held.reason == reason)) {
            (_, Some(described)) => described.held.summary.clone(),
            (Some(Target::Id(tip)), _) => {
                let commits = self.describe(*tip).unwrap_or_else(|_| format!("{} (unreadable)", tip.short()));
                rest.iter().map(|reason| format!("{reason}\n")).collect::<String>() + commits.trim_end()
            }
            (Some(Target::Ref(branch)), _) => format!("a switch to {}", shown(refs::short(branch))),
            (None, _) => "the branch's deletion".into(),
        };
        let place = &self.masking.place;
        let place = if place.as_os_str().is_empty() { String::new() } else { shown(place) + ":" };
        let branch = self.masking.mask_message(&(place + &shown(refs::short(&name))));
        let id = same.map_or(id, |hold| hold.held.id.clone());
        let held = Held { id, branch, reason, summary: self.masking.mask_message(&summary) };
        for_agent.dedup();
        for_agent.truncate(REASONS_IN_LINE);
        self.ledger.holds.push(Hold {
            held,
            name,
            target,
            objections: Some(objections),
            for_agent: for_agent.join("; "),
        });
    }

    /// Lands the held change `id` or sets it aside, and returns what to tell the user. It changes only the real
    /// repository and the records. The shadow follows in the next step of any session.
    pub fn decide(mut self, id: &str, accepts: bool) -> Result<String> {
        let position = self.ledger.holds.iter().position(|hold| hold.held.id == id);
        let position = position.ok_or_else(|| Error::usage(format!("nothing is held as {}", shown(id))))?;
        let hold = self.ledger.holds[position].clone();
        let Hold { name, target, held: Held { branch, .. }, .. } = hold.clone();
        if self.shadow.dir.branches()?.get(&name) != target.as_ref() {
            return Err(Error::failure(format!("the agent has moved {branch} since; run `veilfs review` again")));
        }
        self.real.read_refs()?;
        if accepts {
            self.accepted = Some(hold);
            self.remarks.push(format!("accepted the agent's change to {branch}"));
            match self.land_ref(&name, target.as_ref()) {
                Ok(()) => self.ledger.overtaken = None,
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Objected) => {
                    self.ledger.holds.remove(position);
                    self.hold(name, target, &Stop::Objected, &[]);
                    let message =
                        format!("there are more objections to {branch} than were shown; run `veilfs review` again");
                    return Err(Error::failure(message));
                }
            }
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
        self.real.set_ref(&kept, Some(tip))?;
        self.remarks.push(format!("what it replaces is kept as {kept}"));
        Ok(())
    }

    /// Brings in commits that have diverged from the user's. They are merged if no file has changed on both sides, and
    /// otherwise they get a branch of their own.
    pub(super) fn join(&mut self, name: &str, tip: ShadowId, rebuilt: Rebuilt) -> Landing {
        let theirs = self.importer().write(rebuilt)?;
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
            let signed = self.importer().signs().then(|| self.real.as_user(&[&args[..], &["-S"]].concat()));
            let merge = self.real.write(&mut signed.unwrap_or_else(|| Ok(self.real.git.command(args)))?, b"")?;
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
