//! The shadow repository that the agent gets in place of the real `.git`, and the exchange between the two.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::project::Project;

/// A session's handle on the exchange.
#[derive(Clone)]
pub(crate) struct Shadow {}

/// A change of the agent's that waits for `veilfs review`.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Held {
    pub id: String,
    pub branch: String,
    pub reason: String,
    /// The commits and their paths, masked, on several lines.
    pub summary: String,
}

impl Shadow {
    /// Brings the shadow up to date and keeps it so. `None` if the project is in no repository.
    pub fn start<S, L>(project: &Project, _sanitizer: Arc<S>, _log: L) -> Result<Option<Self>> {
        if project.root.join(".git").exists() { Err(Error::failure("not implemented")) } else { Ok(None) }
    }

    /// Says that the agent changed something below a `.git`, or that the sanitizer's fingerprint changed.
    pub fn poke(&self) {}

    /// Lands what is left and stops the exchange.
    pub fn finish(&self) {}
}

/// What waits for review.
pub(crate) fn held(_project: &Project) -> Result<Vec<Held>> {
    Ok(Vec::new())
}

/// Lands a held change or sets it aside, and says what it did.
pub(crate) fn settle<S>(_project: &Project, _sanitizer: Arc<S>, _id: &str, _accept: bool) -> Result<String> {
    Err(Error::failure("not implemented"))
}
