//! Fetches and pushes for the agent, and tells its git what a remote has.

use super::{Next, Responder};
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, Format, HEAD, Id, TAGS, Target, refs};
use crate::git::repo::Transfer;
use crate::text::shown;

/// With these flags a fetch starts nothing else, and does not disturb a `git pull` of the user's.
const FETCH: [&str; 4] = ["fetch", "--no-recurse-submodules", "--no-write-fetch-head", "--no-auto-gc"];

/// Maps `name` by one side of a refspec to the other side.
fn mapped(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((start, end)) = from.split_once('*') else { return (name == from).then(|| to.into()) };
    Some(to.replacen('*', name.strip_prefix(start)?.strip_suffix(end)?, 1))
}

impl Responder<'_> {
    /// Returns the remote's branches as the real repository last saw them, each with its local ref and its commit.
    fn branches(&self, remote: &str) -> Vec<(String, &String, Id)> {
        let real = &self.repos.real;
        let refspecs = real.config.all(&format!("remote.{remote}.fetch")).collect::<Vec<_>>();
        let refspecs: Vec<_> = refspecs.iter().filter_map(|it| it.trim_start_matches('+').split_once(':')).collect();
        let tracking = real.refs.iter().filter_map(|(local, target)| {
            Some((refspecs.iter().find_map(|(theirs, ours)| mapped(local, ours, theirs))?, local, target.id()?))
        });
        tracking.filter(|(name, ..)| !name.starts_with(TAGS)).collect()
    }

    /// Returns a remote helper's list of the remote's refs, with the shadow's ids. It has only refs that the shadow has.
    pub(super) fn list(&self, remote: &str) -> Vec<String> {
        let (real, ledger, mut branches) = (&self.repos.real, &self.records.ledger, self.branches(remote));
        branches.retain(|(_, local, _)| ledger.refs.contains_key(*local));
        let default = real.refs.get(&format!("refs/remotes/{remote}/{HEAD}"));
        let default = branches.iter().find(|(_, local, _)| default == Some(&Target::Ref((*local).clone())));
        let tags = ledger.refs.iter().filter(|(name, _)| name.starts_with(TAGS));
        let all = branches
            .iter()
            .map(|(name, _, id)| (name, *id))
            .chain(tags.filter_map(|(name, it)| Some((name, it.id()?))));
        let lines = all.filter_map(|(name, id)| Some(format!("out {} {name}", self.records.id_map.to_shadow(id)?)));
        let format = (real.format == Format::Sha256).then(|| "out :object-format sha256".to_owned());
        format.into_iter().chain(default.map(|(name, ..)| format!("out @{name} {HEAD}"))).chain(lines).collect()
    }

    pub(super) fn fetch(&mut self, remote: &str, round: usize) -> Result<Next> {
        let real = &self.repos.real;
        if round == 0 {
            return Transfer::default()
                .then(real, remote, &[&FETCH[..], &[remote]].concat(), Vec::new())
                .map(Next::Run);
        }
        // The shadow can show only commits whose files are all there. A partial clone is given those of the branches
        // that it also has locally.
        let promisor = real.config.promisor().filter(|_| round == 1);
        let Some((promisor, head)) = promisor.zip(refs::resolve(&real.refs, HEAD)) else {
            return Ok(Next::Answer(self.list(remote)));
        };
        let is_followed =
            |name: &String| real.refs.contains_key(name) || real.config.0.iter().any(|(_, it)| it == name);
        let tips =
            self.branches(remote).into_iter().filter(|(name, ..)| is_followed(name)).map(|(.., id)| id.to_string());
        let missing = real.missing(&[], tips.chain([format!("^{head}")]))?;
        if missing.is_empty() {
            return Ok(Next::Answer(self.list(remote)));
        }
        let input: String = missing.iter().map(|id| format!("{id}\n")).collect();
        let args = [
            &["-c", "fetch.negotiationAlgorithm=noop"],
            &FETCH[..],
            &["-q", "--no-tags", "--no-filter", "--stdin", promisor],
        ];
        Transfer::default().then(real, promisor, &args.concat(), input.into()).map(Next::Run)
    }

    /// Prepares to push the real commit that the shadow's commit `id` stands for, as the remote's ref `name`.
    pub(super) fn push(&mut self, remote: &str, id: &str, name: &str) -> Result<Transfer> {
        let (real, id_map) = (&self.repos.real, &self.records.id_map);
        let refuse = |why: String| Err(Error::failure(why));
        let branch = name.strip_prefix(BRANCHES).filter(|_| refs::is_valid(name));
        let Some((branch, id)) = branch.zip(Id::parse(id)) else {
            return refuse("only branches can be pushed from the view, and none can be deleted".into());
        };
        if !self.masking.masker.policy().git.may_push(branch) {
            let line = toml::Value::from(vec![branch]);
            return refuse(format!(
                "the policy does not let the agent push {}. Commits land in the project, and the user pushes from there. \
                 `push = {}` under [git] in veilfs.toml, and then `veilfs trust`, would allow it",
                shown(branch),
                shown(line.to_string())
            ));
        }
        let Some(commit) = id_map.to_real(id).filter(|_| id_map.has_landed(id)) else {
            return refuse(format!("commit {} has not reached the project; it is held, or on no branch", id.short()));
        };
        let mut args =
            ["push", "--no-verify", "--no-follow-tags", "--recurse-submodules=no"].map(String::from).to_vec();
        if let Some((.., old)) = self.branches(remote).into_iter().find(|(theirs, ..)| theirs == name) {
            let dropped = real.only_in(old, [commit])?;
            if !dropped.iter().all(|commit| id_map.own.contains(commit)) {
                return refuse(format!("the push would drop commits from {} that are not the agent's", shown(branch)));
            }
            args.extend((!dropped.is_empty()).then(|| format!("--force-with-lease={name}:{old}")));
        }
        args.extend([remote.into(), format!("{commit}:{name}")]);
        let mut transfer = Transfer::default();
        // LFS uploads from a hook, and no hook runs outside the view.
        if real.config.has_lfs() && !id_map.large.is_empty() {
            transfer = transfer.then(real, remote, &["lfs", "push", remote, &commit.to_string()], Vec::new())?;
        }
        transfer.then(real, remote, &args.iter().map(String::as_str).collect::<Vec<_>>(), Vec::new())
    }
}
