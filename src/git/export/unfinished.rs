//! Ends a rebase or merge of the agent's that the user's work has overtaken.
//!
//! The shadow does not follow the user while the agent is in such an operation. If the user commits meanwhile, then
//! continuing or aborting it would write the files as they were before, and the agent's next commit would undo the
//! user's. So the operation is ended as soon as the agent's git is quiet. Until then the ledger names the files at risk.

use std::path::Path;

use bstr::ByteSlice;

use super::Exporter;
use crate::error::Result;
use crate::git::format::{BRANCHES, HEAD, Id, OPERATIONS, Refs, Target, refs};
use crate::git::pace::Audience;
use crate::git::repo::UNFINISHED;

/// What git keeps during an operation, besides the files in `OPERATIONS`. The index may hold its conflicts.
const STATE: [&str; 10] = [
    "sequencer",
    "AUTO_MERGE",
    "MERGE_MODE",
    "MERGE_MSG",
    "MERGE_AUTOSTASH",
    "REBASE_HEAD",
    "BISECT_START",
    "BISECT_TERMS",
    "refs/bisect",
    "index",
];
/// The files that name commits which only the operation has.
const COMMITS: [&str; 4] = [HEAD, "rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH"];

impl Exporter<'_> {
    pub fn end_overtaken_operation(&mut self) -> Result<()> {
        let (dir, ledger) = (self.shadow.dir.clone(), &mut *self.ledger);
        let local = self.real.refs.iter().filter(|(name, _)| *name == HEAD || name.starts_with(BRANCHES));
        let moved = local.filter(|(name, target)| ledger.refs.get(*name) != Some(target));
        let moved: Refs = moved.map(|(name, target)| (name.clone(), target.clone())).collect();
        let head = refs::resolve(&self.real.refs, HEAD);
        ledger.overtaken.take_if(|(then, _)| head.is_none_or(|head| head != *then && !self.id_map.own.contains(&head)));
        let Some(operation) = dir.operation(Path::new("")) else {
            ledger.moved_before = moved;
            return Ok(());
        };

        let text = |file: &str| dir.read(file).ok().flatten().unwrap_or_default();
        let rebased = ["rebase-merge/head-name", "rebase-apply/head-name"].map(text);
        let matters = |name: &str| self.real.is_current(name) || rebased.iter().any(|it| it.trim() == name.as_bytes());
        if !moved.iter().any(|(name, target)| matters(name) && ledger.moved_before.get(name) != Some(target)) {
            return Ok(());
        }
        if !self.pace.agent_is_quiet() {
            let (old, new) = (self.real.tree_of(refs::resolve(&ledger.refs, HEAD))?, self.real.tree_of(head)?);
            let changes = self.real.objects.diff(old, new)?;
            ledger.overtaken = head.map(|head| (head, changes.keys().filter_map(|it| self.real.inside(it)).collect()));
            return Ok(());
        }

        let commits = COMMITS.iter().filter_map(|file| Id::parse(text(file).trim()));
        for id in commits.filter(|&id| !self.id_map.has_landed(id)) {
            dir.set_ref(&format!("{UNFINISHED}{}", id.short()), &Target::Id(id))?;
        }
        if let Some(agreed) = ledger.refs.get(HEAD) {
            dir.set_ref(HEAD, &self.id_map.shadow_target(agreed))?;
        }
        OPERATIONS.iter().map(|(file, _)| file).chain(&STATE).try_for_each(|file| dir.remove(file))?;
        // The agent is known to be quiet, although the changes above make the shadow look as if it were not.
        (ledger.overtaken, self.pace.audience) = (None, Audience::Nobody);
        tracing::warn!(
            "{}: you have moved on since the agent began a {operation}, so it is ended; any commits that it made are under \
             {UNFINISHED}",
            self.masking.label()
        );
        Ok(())
    }
}
