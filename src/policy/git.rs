//! The policy's `[git]` section, which says whether the agent gets a shadow repository, and with how much history.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    mode: Option<Mode>,
    history: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    #[default]
    Shadow,
    Hidden,
}

#[derive(Clone)]
pub(crate) struct Git {
    pub mode: Mode,
    /// How many of the newest commits the shadow gets.
    pub history: usize,
}

impl Default for Git {
    fn default() -> Self {
        Self { mode: Mode::default(), history: 2000 }
    }
}

impl Git {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        if let Some(mode) = layer.mode.filter(|&mode| mode != self.mode)
            && (mode == Mode::Hidden || origin.may_loosen("git.mode"))
        {
            self.mode = mode;
        }
        self.history = layer.history.map_or(self.history, NonZeroUsize::get);
        Ok(())
    }
}
