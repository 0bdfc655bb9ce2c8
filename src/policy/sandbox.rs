//! `[sandbox]` and `[agents]`: what a sandbox holds beside the view.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {}
#[derive(Default, Deserialize)]
pub(super) struct AgentsLayer {}
#[derive(Clone, Default)]
pub(crate) struct Sandbox {}

impl Sandbox {
    pub(super) fn apply(&mut self, _layer: Layer, _agents: AgentsLayer, _origin: &mut Origin) -> Result<()> {
        Ok(())
    }
}
