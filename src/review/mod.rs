//! What awaits the user's decision: edits to emptied files, values that left a file, held commits, files that
//! hold a placeholder, and the agent's changes to its own settings.

mod edits;
mod given;
mod left;
mod literals;
mod merge;
mod settings;

use std::sync::Arc;

use serde::Serialize;

use crate::agent::changes;
use crate::error::{Error, Result};
use crate::git;
use crate::mask::Masker;
use crate::project::Project;
use crate::text::{shown, shown_bytes};
pub(crate) use literals::summary as placeholder_summary;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Decision {
    Accept,
    Discard,
    Keep,
    Restore,
    Prune,
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Accept => "accept",
            Self::Discard => "discard",
            Self::Keep => "keep",
            Self::Restore => "restore",
            Self::Prune => "prune",
        }
    }
}

enum Subject {
    Edit(edits::Edit),
    Left(left::Left),
    Commits,
    Literal(literals::Literal),
    Settings(Box<changes::Change>),
}

/// One thing to decide. Nothing that it shows holds a secret.
#[derive(Serialize)]
pub(crate) struct Item {
    /// It changes with the item's content, so a decision by id applies only to what was shown.
    pub id: String,
    /// `edit`, `value`, `commits`, `placeholder` or `settings`.
    pub kind: &'static str,
    /// The file, or the branch.
    pub path: String,
    pub summary: String,
    pub details: Vec<String>,
    /// The decisions that the JSON lists. An edit can also be kept.
    decisions: [Decision; 2],
    #[serde(skip)]
    subject: Subject,
}

fn short_id(hash: u64) -> String {
    format!("{:08x}", hash as u32)
}

/// A line of a user's or an agent's file, masked and inert.
fn displayed(masker: &Masker, line: &[u8]) -> String {
    shown_bytes(&masker.known.engine().mask(line.trim_ascii_end()))
}

pub(crate) fn pending(project: &Project, masker: &Masker) -> Result<Vec<Item>> {
    let mut items = edits::changed(project, masker, false)?;
    items.extend(left::pending(masker)?);
    items.extend(git::held(project)?.into_iter().map(|held| Item {
        id: held.id,
        kind: "commits",
        path: shown(&held.branch),
        summary: format!("held: {}", shown(&held.reason)),
        details: held.summary.lines().map(shown).collect(),
        decisions: [Decision::Accept, Decision::Discard],
        subject: Subject::Commits,
    }));
    items.extend(literals::pending(project, masker)?);
    items.extend(settings::pending(masker)?);
    Ok(items)
}

/// The private copies that the user has chosen to keep. They await nothing, but can still be accepted or discarded.
pub(crate) fn kept(project: &Project, masker: &Masker) -> Result<Vec<Item>> {
    edits::changed(project, masker, true)
}

/// Forgets the stored values that masking does not need, and returns how many there were.
pub(crate) fn prune_unneeded(masker: &Masker) -> Result<usize> {
    Ok(left::prune_unneeded(masker)? + given::prune(masker)?)
}

impl Item {
    /// Whether the user's word is this item's id or path.
    pub fn is_named(&self, word: &str) -> bool {
        self.id == word || self.path == word.strip_prefix("./").unwrap_or(word) || changes::is_named(&self.path, word)
    }

    /// Carries out a decision, and says what was done.
    pub fn decide(&self, project: &Project, masker: &Arc<Masker>, decision: Decision) -> Result<String> {
        match (&self.subject, decision) {
            (Subject::Edit(edit), Decision::Accept) => edit.accept(project, masker),
            (Subject::Edit(edit), Decision::Discard) => edit.discard(project, masker),
            (Subject::Edit(edit), Decision::Keep) => edit.keep(project),
            (Subject::Settings(change), Decision::Accept) => change.accept(masker),
            (Subject::Settings(change), Decision::Discard) => change.discard(masker),
            (Subject::Left(left), Decision::Restore) => left.restore(masker),
            (Subject::Left(left), Decision::Prune) => left.prune(masker),
            (Subject::Commits, Decision::Accept | Decision::Discard) => {
                git::settle(project, masker.clone(), &self.id, decision == Decision::Accept)
            }
            (Subject::Literal(literal), Decision::Keep | Decision::Accept) => literal.keep(project, &self.path),
            _ => Err(Error::usage(format!("{} takes {}", self.id, self.flags()))),
        }
    }

    /// The decisions that the user is offered.
    pub fn choices(&self) -> &[Decision] {
        match self.subject {
            Subject::Edit(_) => &[Decision::Accept, Decision::Discard, Decision::Keep],
            Subject::Literal(_) => &[Decision::Keep],
            _ => &self.decisions,
        }
    }

    pub fn takes(&self, decision: Decision) -> bool {
        self.decisions.contains(&decision) || self.choices().contains(&decision)
    }

    /// The flags that settle this item, as in "--restore or --prune".
    pub fn flags(&self) -> String {
        Vec::from_iter(self.choices().iter().map(|decision| format!("--{}", decision.name()))).join(" or ")
    }
}
