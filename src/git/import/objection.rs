//! The reasons for which a change is held that the user can overrule in `veilfs review`.
//!
//! What git itself cannot take, such as a missing object or an unsafe path, is not an objection but an ordinary error,
//! and accepting the change does not help.

use crate::error::{Error, Result};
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
    Diverged,
    DropsCommits(Vec<Id>),
    DeletesBranch,
    NeedsCheckout(TreePath),
}

impl Objection {
    /// Words the objection for the user. "It" is the commit or the change.
    fn reason(&self) -> String {
        match self {
            Self::ChangesProtected(path) => format!("it changes {path}, which is protected"),
            Self::ChangesReadOnly(path) => format!("it changes {path}, which is read-only"),
            Self::MergesUnseen(path) => format!("both sides of its merge change {path}, which the agent cannot see"),
            Self::MergesMaskedValue(path) => format!("both sides of its merge change a masked value in {path}"),
            Self::CommitsSecret(path) => format!("it puts a secret in {path}, where it was never committed"),
            Self::ExposesSecret(path) => format!("it moves a secret in {path} to where it would not be masked"),
            Self::StrayPlaceholder(at) => format!("it has a placeholder in {at} that stands for no value of that file"),
            Self::Diverged => "the project has moved on too".into(),
            Self::DropsCommits(commits) => {
                let ids: Vec<String> = commits.iter().take(3).map(Id::short).collect();
                format!("it drops or rewrites {} of yours ({})", count(commits.len(), "commit"), ids.join(", "))
            }
            Self::DeletesBranch => "it deletes a branch of yours".into(),
            Self::NeedsCheckout(path) => format!("it needs a checkout of {path}, which is outside the project"),
        }
    }
}

/// What the user has said about a change.
#[derive(Clone, Copy, PartialEq)]
pub enum Review {
    Pending,
    Accepted,
    Rejected,
}

/// The objections to one change, in the order in which they were found.
pub struct Objections {
    review: Review,
    raised: Vec<Objection>,
}

impl Objections {
    pub fn new(review: Review) -> Self {
        Self { review, raised: Vec::new() }
    }

    pub fn raise(&mut self, objection: Objection) {
        self.raised.push(objection);
    }

    pub fn are_overruled(&self) -> bool {
        self.review == Review::Accepted
    }

    /// Fails with the first objection, unless there is none or the user has accepted the change.
    pub fn check(&self) -> Result<()> {
        let first = self.raised.first().filter(|_| !self.are_overruled());
        first.map_or(Ok(()), |first| Err(Error::failure(first.reason())))
    }

    /// Raises an objection and checks at once, for a caller whose next action would change the real repository.
    pub fn stop_for(&mut self, objection: Objection) -> Result<()> {
        self.raise(objection);
        self.check()
    }
}
