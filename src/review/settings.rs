//! The agent's changes to its own settings, as items to accept or discard.

use super::{Decision, Item, Subject, displayed, short_id};
use crate::agent::changes;
use crate::error::Result;
use crate::mask::Masker;
use crate::text::shown;

pub(super) fn pending(masker: &Masker) -> Result<Vec<Item>> {
    let item = |change: changes::Change| Item {
        id: short_id(masker.store.hash(&[format!("{:?} {:?}", change.name, change.files).as_bytes()])),
        kind: "settings",
        path: shown(&change.name),
        summary: "changed by the agent; once accepted, it applies in every project and without veilfs".into(),
        details: change.lines.iter().map(|line| displayed(masker, line)).collect(),
        decisions: [Decision::Accept, Decision::Discard],
        subject: Subject::Settings(change.into()),
    };
    Ok(changes::pending(masker)?.into_iter().map(item).collect())
}
