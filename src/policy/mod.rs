//! Reads the policy, which says what is protected and what a sandbox may do.
//!
//! The policy is built in *layers*: first the built-in defaults, then the user's config, then the project's
//! `veilfs.toml` or the `--policy` file. Each section has a module here, with a `Layer` type for what one file says and
//! an `apply` method that adds it to the policy.
//!
//! A cloned project could bring a hostile policy. So the project's own file can only tighten protection until the user
//! has approved it with `veilfs trust`.

pub(crate) mod commands;
mod encrypted;
pub(crate) mod git;
pub(crate) mod network;
mod parse;
pub(crate) mod paths;
pub(crate) mod places;
pub(crate) mod redact;
pub(crate) mod sandbox;
pub(crate) mod tasks;
pub(crate) mod trust;
mod unmatched;

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::state::{self, State};
use crate::text::shown;

pub(crate) use parse::Pattern;

/// The name of a project's own policy file.
pub(crate) const FILE_NAME: &str = "veilfs.toml";

/// The checked policy, with every layer applied.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    pub paths: paths::Paths,
    pub redact: redact::Redact,
    pub git: git::Git,
    pub sandbox: sandbox::Sandbox,
    pub network: network::Network,
    pub commands: commands::Commands,
    pub tasks: tasks::Tasks,
    /// The files that the layers came from.
    pub files: Vec<PathBuf>,
    /// The attributes files whose encrypted files are protected.
    encrypted: Vec<PathBuf>,
    /// Keys of the project's file that have no effect until `veilfs trust`.
    pub untrusted: Vec<&'static str>,
}

/// One policy file, parsed but not yet applied.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    paths: paths::Layer,
    redact: redact::Layer,
    git: git::Layer,
    sandbox: sandbox::Layer,
    agents: sandbox::AgentsLayer,
    network: network::Layer,
    commands: commands::Layer,
    secrets: tasks::SecretsLayer,
    tasks: tasks::Layer,
}

/// Where a layer came from, and whether it may loosen the policy.
pub(crate) struct Origin<'a> {
    pub file: &'a Path,
    /// The project's directory.
    pub root: &'a Path,
    text: &'a str,
    trusted: bool,
    ignored: Vec<&'static str>,
}

impl Origin<'_> {
    /// Whether `key`, which loosens the policy or runs a command, takes effect. Call this only if the layer sets the
    /// key, because each refused key is reported to the user.
    pub fn may_loosen(&mut self, key: &'static str) -> bool {
        if !self.trusted && !self.ignored.contains(&key) {
            self.ignored.push(key);
        }
        self.trusted
    }

    /// `file:line` for a byte offset, as `toml::Spanned` gives it.
    pub fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}:{line}", shown(self.file))
    }

    /// A policy error at a byte offset.
    pub fn error(&self, offset: usize, message: impl std::fmt::Display) -> Error {
        Error::usage(format!("{}: {message}", self.place(offset)))
    }
}

impl Policy {
    /// The built-in defaults alone.
    pub fn defaults() -> Result<Self> {
        let mut policy = Self::default();
        policy.apply(include_str!("../../config/paths.toml"), Path::new("built-in defaults"), Path::new("/"), true)?;
        Ok(policy)
    }

    /// `explicit` is the `--policy` file, which takes the place of the project's own.
    pub fn load(root: &Path, explicit: Option<&Path>, state: &State) -> Result<Self> {
        let mut policy = Self::defaults()?;
        let user = state::user_config()?;
        if let Some(text) = parse::read(&user)? {
            policy.apply(&text, &user, root, true)?;
            policy.files.push(user.clone());
        }
        let file = explicit.map_or_else(|| root.join(FILE_NAME), Path::to_owned);
        match parse::read(&file)? {
            Some(text) => {
                policy.apply(&text, &file, root, explicit.is_some() || trust::is_trusted(state, &text))?;
                policy.files.push(file.clone());
            }
            None if explicit.is_some() => {
                return Err(Error::usage(format!("the policy file {} does not exist", shown(&file))));
            }
            None => {}
        }
        let own = [user, file].into_iter().chain(policy.redact.files());
        for file in own.flat_map(|file| [state::resolved(&file), std::path::absolute(&file).unwrap_or(file)]) {
            if let Ok(inside) = file.strip_prefix(root) {
                policy.paths.make_read_only(inside)?;
            }
        }
        policy.protect_encrypted(root, root.ancestors().find(|dir| dir.join(".git").exists()).map(Path::to_owned))?;
        Ok(policy)
    }

    /// Empties the files that the repositories at `tops` store encrypted. Returns whether that added a rule.
    pub fn protect_encrypted(&mut self, root: &Path, tops: impl IntoIterator<Item = PathBuf>) -> Result<bool> {
        let before = self.encrypted.len();
        for (file, text) in tops.into_iter().flat_map(|top| encrypted::layers(root, &top)) {
            if !self.encrypted.contains(&file) {
                self.apply(&text, &file, root, true)?;
                self.encrypted.push(file);
            }
        }
        Ok(self.encrypted.len() > before)
    }

    /// Puts the policy text of `file` on top of this policy.
    pub fn apply(&mut self, text: &str, file: &Path, root: &Path, trusted: bool) -> Result<()> {
        let origin = &mut Origin { file, root, text, trusted, ignored: Vec::new() };
        let layer: Layer = parse::toml(origin)?;
        self.paths.apply(layer.paths, origin)?;
        self.redact.apply(layer.redact, origin)?;
        self.git.apply(layer.git, origin)?;
        self.sandbox.apply(layer.sandbox, layer.agents, origin)?;
        self.network.apply(layer.network, origin)?;
        self.commands.apply(layer.commands, origin)?;
        self.tasks.apply(layer.tasks, layer.secrets, origin)?;
        self.untrusted.append(&mut origin.ignored);
        Ok(())
    }
}
