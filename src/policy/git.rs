//! `[git]`: whether the agent gets a shadow repository.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    #[default]
    Shadow,
    Hidden,
}

#[derive(Clone, Default)]
pub(crate) struct Git {
    pub mode: Mode,
}

impl Git {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        if let Some(mode) = layer.mode.filter(|&mode| mode != self.mode)
            && (mode == Mode::Hidden || origin.may_loosen("git.mode"))
        {
            self.mode = mode;
        }
        Ok(())
    }
}
