//! The policy's `[git]` section, which says whether the agent gets a shadow repository, with how much history, and what
//! it may do with the user's credentials.

use std::num::NonZeroUsize;

use serde::Deserialize;
use toml::Spanned;

use super::Origin;
use crate::error::Result;
use crate::text::shown;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    mode: Option<Mode>,
    history: Option<NonZeroUsize>,
    push: Vec<Spanned<String>>,
    sign: Option<bool>,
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
    /// Globs for the branches that the agent may push.
    pub push: Vec<String>,
    /// Whether the agent's commits are signed with the user's key, where git's `commit.gpgsign` is set.
    pub sign: bool,
}

impl Default for Git {
    fn default() -> Self {
        Self { mode: Mode::default(), history: 2000, push: Vec::new(), sign: false }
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
        for pattern in &layer.push {
            let glob = pattern.get_ref().trim();
            let glob = glob.strip_prefix("refs/heads/").unwrap_or(glob);
            if let Err(cause) = globset::Glob::new(glob) {
                return Err(
                    origin.error(pattern.span().start, format!("bad glob in git.push: {}", shown(cause.to_string())))
                );
            }
            self.push.extend(origin.may_loosen("git.push").then(|| glob.into()));
        }
        if let Some(sign) = layer.sign.filter(|&sign| !sign || origin.may_loosen("git.sign")) {
            self.sign = sign;
        }
        Ok(())
    }

    pub fn may_push(&self, branch: &str) -> bool {
        self.push.iter().any(|glob| globset::Glob::new(glob).is_ok_and(|glob| glob.compile_matcher().is_match(branch)))
    }
}
