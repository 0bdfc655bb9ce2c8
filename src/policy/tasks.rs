//! `[tasks]` and `[secrets]`: approved commands and the values they get.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {}
#[derive(Default, Deserialize)]
pub(super) struct SecretsLayer {}
#[derive(Clone, Default)]
pub(crate) struct Tasks {}

impl Tasks {
    pub(super) fn apply(&mut self, _layer: Layer, _secrets: SecretsLayer, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }
}
