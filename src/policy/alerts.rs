//! The policy's `[alerts]` section, which names the commands that hear of events that matter.

use serde::Deserialize;
use toml::Spanned;

use super::Origin;
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    command: Option<Spanned<Vec<String>>>,
}

#[derive(Clone, Default)]
pub(crate) struct Alerts {
    /// The command of each layer that has one, so that a project cannot silence the user's or the floor's.
    pub commands: Vec<Vec<String>>,
}

impl Alerts {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        let Some(command) = layer.command else { return Ok(()) };
        if command.get_ref().first().is_none_or(|program| program.trim().is_empty()) {
            return Err(origin.error(command.span().start, "alerts.command is empty; name a program, or remove it"));
        }
        if origin.may_loosen("alerts.command") && !self.commands.contains(command.get_ref()) {
            self.commands.push(command.into_inner());
        }
        Ok(())
    }
}
