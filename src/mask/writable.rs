//! The proof that the agent may change a path.

use std::path::{Path, PathBuf};

use crate::policy::paths::Verdict;

/// Whatever changes a file or a name takes one of these, and only [`Self::check`] makes one.
pub(crate) struct Writable(PathBuf);

impl Writable {
    /// Fails with the rule that forbids the change. `closed_by` names what makes this whole part of the view
    /// read-only, if anything does.
    pub fn check<'a>(path: &Path, verdict: &'a Verdict, closed_by: Option<&'a str>) -> Result<Self, &'a str> {
        match closed_by.or(verdict.read_only.as_ref().map(|rule| &*rule.pattern)) {
            Some(rule) => Err(rule),
            None => Ok(Self(path.to_owned())),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}
