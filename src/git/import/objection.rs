//! The reasons for which a change is held that the user can overrule in `veilfs review`.
//!
//! What git itself cannot take, such as a missing object or an unsafe path, is not an objection but an ordinary error,
//! and accepting the change does not help.

use rustc_hash::FxHashSet;

use crate::git::format::{Id, TreePath};
use crate::text::count;

/// A reason why a change of the agent's must not land until the user has accepted it.
pub enum Objection {
    ChangesProtected(TreePath),
    ChangesReadOnly(TreePath),
    MergesUnseen(TreePath),
    MergesMaskedValue(TreePath),
    CommitsSecret(TreePath),
    ExposesSecret(TreePath),
    StrayPlaceholder(TreePath),
    /// The commit repeats or reverts one that also changed this path, which the agent cannot see.
    LeavesOut(TreePath),
    /// The commit moves a directory without this path in it, which the agent cannot see.
    LeavesBehind(TreePath),
    UnknownSubmodule(TreePath),
    MayUndo(TreePath),
    Diverged,
    DropsCommits(Vec<Id>),
    DeletesBranch,
    NeedsCheckout(TreePath),
}

impl Objection {
    /// Words the objection for the user. "It" is the commit or the change.
    pub fn reason(&self) -> String {
        match self {
            Self::ChangesProtected(path) => format!("it changes {path}, which is protected"),
            Self::ChangesReadOnly(path) => format!("it changes {path}, which is read-only"),
            Self::MergesUnseen(path) => format!("both sides of its merge change {path}, which the agent cannot see"),
            Self::MergesMaskedValue(path) => format!("both sides of its merge change a masked value in {path}"),
            Self::CommitsSecret(path) => format!("it puts a secret in {path}, where it was never committed"),
            Self::ExposesSecret(path) => format!("it moves a secret in {path} to where it would not be masked"),
            Self::StrayPlaceholder(at) => format!("it has a placeholder in {at} that stands for no value of that file"),
            Self::LeavesOut(path) => {
                format!("it repeats or reverts a commit without its change to {path}, which accepting adds")
            }
            Self::LeavesBehind(path) => format!("it moves a directory and leaves {path} behind"),
            Self::UnknownSubmodule(path) => format!("it puts {path} on a commit that your copy of it may not have"),
            Self::MayUndo(path) => {
                format!("it may undo your change to {path}, made during the agent's rebase or merge")
            }
            Self::Diverged => "the project has moved on too".into(),
            Self::DropsCommits(commits) => {
                let ids: Vec<String> = commits.iter().take(3).map(Id::short).collect();
                format!("it drops or rewrites {} of yours ({})", count(commits.len(), "commit"), ids.join(", "))
            }
            Self::DeletesBranch => "it deletes a branch of yours".into(),
            Self::NeedsCheckout(path) => format!("it needs a checkout of {path}, which is outside the project"),
        }
    }

    /// Words the objection without naming a path that the agent cannot see.
    pub fn for_agent(&self) -> String {
        match self {
            Self::MergesUnseen(_) | Self::LeavesOut(_) | Self::LeavesBehind(_) | Self::NeedsCheckout(_) => {
                "it involves a file that the view does not show".into()
            }
            Self::DropsCommits(_) => "it drops or rewrites commits of the user's".into(),
            Self::DeletesBranch => "it deletes a branch of the user's".into(),
            Self::MayUndo(path) => format!("it may undo the user's change to {path}"),
            Self::UnknownSubmodule(path) => format!("it puts {path} on a commit that has not landed there"),
            other => other.reason(),
        }
    }

    /// Whether this also speaks against a stash, which only puts files back where they were and is not pushed.
    pub fn applies_to_stash(&self) -> bool {
        !matches!(
            self,
            Self::CommitsSecret(_) | Self::StrayPlaceholder(_) | Self::UnknownSubmodule(_) | Self::LeavesBehind(_)
        )
    }
}

/// The objections to one change, in the order in which they were found, each with the commit that first raised it.
#[derive(Default)]
pub struct Objections {
    pub raised: Vec<(Option<Id>, Objection)>,
    /// The agent's commit that is being rebuilt.
    pub(super) commit: Option<Id>,
    reasons: FxHashSet<String>,
}

impl Objections {
    pub fn raise(&mut self, objection: Objection) {
        if self.reasons.insert(objection.reason()) {
            self.raised.push((self.commit, objection));
        }
    }
}
