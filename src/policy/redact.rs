//! `[redact]`: what is masked.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {}

#[derive(Clone, Default)]
pub(crate) struct Redact {}

impl Redact {
    pub(super) fn apply(&mut self, _layer: Layer, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }

    /// Other files that these settings were read from. The view makes them read-only.
    pub fn files(&self) -> Vec<std::path::PathBuf> {
        Vec::new()
    }
}
