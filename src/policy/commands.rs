//! `[commands]`: the programs that an agent may start.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {}

#[derive(Clone, Default)]
pub(crate) struct Commands {}

impl Commands {
    pub(super) fn apply(&mut self, _layer: Layer, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }
}
