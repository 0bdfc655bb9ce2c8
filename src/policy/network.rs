//! `[network]`: the hosts that a sandbox may reach.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {}

#[derive(Clone, Default)]
pub(crate) struct Network {}

impl Network {
    pub(super) fn apply(&mut self, _layer: Layer, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }
}
