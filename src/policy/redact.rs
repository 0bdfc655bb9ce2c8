//! `[redact]`: what is masked.

use serde::Deserialize;

use super::Origin;
use crate::error::Result;
use crate::redact::Engine;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    enabled: Option<bool>,
    env_files: Option<EnvFiles>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum EnvFiles {
    Empty,
    Keys,
}

#[derive(Clone)]
pub(crate) struct Redact {
    pub enabled: bool,
    /// `env_files = "keys"`.
    pub env_keys: bool,
}

impl Default for Redact {
    fn default() -> Self {
        Self { enabled: true, env_keys: false }
    }
}

impl Redact {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        if let Some(enabled) = layer.enabled
            && (enabled || origin.may_loosen("redact.enabled"))
        {
            self.enabled = enabled;
        }
        match layer.env_files {
            Some(EnvFiles::Empty) => self.env_keys = false,
            Some(EnvFiles::Keys) => self.env_keys |= origin.may_loosen("redact.env_files"),
            None => {}
        }
        Ok(())
    }

    /// An engine with every rule of the policy. `key` keys the hash in strong placeholders.
    pub fn engine(&self, key: [u8; 32]) -> Result<Engine> {
        Ok(Engine::new(key))
    }

    /// Other files that these settings were read from. The view makes them read-only.
    pub fn files(&self) -> Vec<std::path::PathBuf> {
        Vec::new()
    }
}
