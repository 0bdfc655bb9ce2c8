//! Reads the policy, which says what is protected and what a sandbox may do.
//!
//! The policy is built in *layers*: first the built-in defaults, then the administrator's [`floor`], the user's config,
//! and last the `veilfs.toml` files from the top of the repository down to the project, or the `--policy` file. Each
//! section has a module here, with a `Layer` type for what one file says and an `apply` method that adds it to the policy.
//!
//! A cloned project could bring a hostile policy. So the project's own file can only tighten protection until the user
//! has approved it with `veilfs trust`.

mod alerts;
pub(crate) mod baseline;
pub(crate) mod broker;
mod change;
pub(crate) mod commands;
mod encrypted;
pub(crate) mod floor;
pub(crate) mod git;
pub(crate) mod network;
mod parse;
pub(crate) mod paths;
pub(crate) mod places;
pub(crate) mod redact;
pub(crate) mod sandbox;
pub(crate) mod source;
pub(crate) mod tasks;
pub(crate) mod trust;
mod unmatched;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::state::{self, State};
use crate::text::shown;

pub(crate) use parse::Pattern;
use source::{Source, Standing};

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
    pub broker: broker::Broker,
    pub alerts: alerts::Alerts,
    pub floor: floor::Floor,
    /// The user's policy files as they were read, including those that could exist and do not.
    pub sources: Vec<Source>,
    /// The earlier versions of those files whose protection still applies.
    pub earlier: Vec<Source>,
    /// The files that the layers came from.
    pub files: Vec<PathBuf>,
    /// The attributes files whose encrypted files are protected, each with the layer that does so.
    encrypted: Vec<(PathBuf, String)>,
    /// Keys of the project's file that have no effect until `veilfs trust`.
    pub untrusted: Vec<&'static str>,
    /// For each policy file, a sentence on the keys in it that have no effect, and what to do about that.
    pub ignored: Vec<String>,
    /// The keys from which the user has removed something that still applies, until `veilfs trust`.
    pub kept: BTreeSet<String>,
    /// The directories in which tasks run, for those that a policy above the project defines.
    pub task_dirs: BTreeMap<String, PathBuf>,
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
    broker: broker::Layer,
    alerts: alerts::Layer,
}

/// Where a layer came from, and whether it may loosen the policy.
pub(crate) struct Origin<'a> {
    pub file: &'a Path,
    /// The directory that the layer's relative paths start from: the project, or a directory above it.
    pub root: &'a Path,
    /// The way from that directory down to the project.
    pub prefix: &'a Path,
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
        Self::layered(root, Source::of_project(root, explicit, state)?, &[])
    }

    /// Builds the policy of the project at `root` from its own `sources` and the layers below them. What the `earlier`
    /// versions of the files protected stays protected.
    pub fn layered(root: &Path, mut sources: Vec<Source>, earlier: &[Source]) -> Result<Self> {
        let mut policy = Self::defaults()?;
        policy.apply_floor(root)?;
        let config = Source::user_config(root)?;
        policy.apply_source(&config, root, earlier)?;
        if let Some(prefix) = source::top_above(root).and_then(|top| root.strip_prefix(top).ok()) {
            policy.paths.also_from_above(prefix);
        }
        sources.iter().try_for_each(|source| policy.apply_source(source, root, earlier))?;
        sources.insert(0, config);
        for gone in earlier.iter().filter(|old| sources.iter().all(|source| source.file != old.file)) {
            policy.keep_removed(gone, None, root);
        }
        let own = sources.iter().map(|source| source.file.clone()).chain(policy.redact.files());
        for file in own.flat_map(|file| [state::resolved(&file), std::path::absolute(&file).unwrap_or(file)]) {
            if let Ok(inside) = file.strip_prefix(root) {
                policy.paths.make_read_only(inside)?;
            }
        }
        (policy.sources, policy.earlier) = (sources, earlier.to_vec());
        policy.network.allow = policy.floor.limit(policy.network.allow.take());
        policy.protect_encrypted(root, root.ancestors().find(|dir| dir.join(".git").exists()).map(Path::to_owned))?;
        Ok(policy)
    }

    /// Checks `text` as the project's own policy, and returns the keys in it that need trust.
    fn keys_to_trust(root: &Path, state: &State, text: &str) -> Result<Vec<&'static str>> {
        let mut above = Source::of_project(root, None, state)?;
        above.pop();
        let (mut below, file) = (Self::layered(root, above, &[])?, root.join(FILE_NAME));
        let origin = |trusted| Origin { file: &file, root, prefix: Path::new(""), text, trusted, ignored: Vec::new() };
        below.clone().apply_from(&mut origin(true))?;
        let mut untrusted = origin(false);
        below.apply_from(&mut untrusted).map(|_| untrusted.ignored)
    }

    fn apply_source(&mut self, source: &Source, root: &Path, earlier: &[Source]) -> Result<()> {
        for old in earlier.iter().filter(|old| old.file == source.file) {
            self.keep_removed(old, Some(source), root);
        }
        let Some(text) = &source.text else { return Ok(()) };
        let (prefix, trusted) = (source.prefix(root), source.standing != Standing::Untrusted);
        let origin = &mut Origin { file: &source.file, root: &source.dir, prefix, text, trusted, ignored: Vec::new() };
        let closed = self.apply_from(origin)?;
        let file = shown(&source.file);
        if !origin.ignored.is_empty() {
            let place = if source.dir == root { "the project".into() } else { shown(&source.dir) };
            let keys = origin.ignored.join(", ");
            self.ignored.push(format!("ignoring {keys} in {file}; read the file, then run `veilfs trust` in {place}"));
        }
        if !closed.is_empty() {
            self.ignored.push(format!("ignoring {} in {file}, since {} forbids it", closed.join(", "), floor::FILE));
        }
        self.untrusted.append(&mut origin.ignored);
        self.files.push(source.file.clone());
        Ok(())
    }

    /// Applies what `old` has and `now` lacks, as far as that tightens the policy.
    fn keep_removed(&mut self, old: &Source, now: Option<&Source>, root: &Path) {
        let file = PathBuf::from(format!("an earlier {}", old.file.display()));
        // A list of hosts or commands is no tighter for having more entries. The sandbox itself holds on to those.
        let is_list = |key: &str| key.starts_with("network.") || key.starts_with("commands.");
        for (key, text) in old.removed_in(now).into_iter().filter(|(key, _)| !is_list(key) && key != "git.history") {
            let (prefix, ignored) = (old.prefix(root), Vec::new());
            let origin = &mut Origin { file: &file, root: &old.dir, prefix, text: &text, trusted: false, ignored };
            // The whole file was applied before. A key fails alone only if it needs what is gone, such as a task's secret.
            if self.apply_from(origin).is_ok_and(|closed| closed.is_empty()) && origin.ignored.is_empty() {
                self.kept.insert(key);
            }
        }
    }

    /// Whether the agent sees the names and the harmless values of the emptied file at `path`.
    pub fn shows_keys(&self, path: &Path) -> bool {
        self.redact.env_keys && crate::detect::is_env_file(path) && !self.paths.is_covered_by_floor(path, false)
    }

    /// Empties the files that the repositories at `tops` store encrypted. Returns whether that added a rule.
    pub fn protect_encrypted(&mut self, root: &Path, tops: impl IntoIterator<Item = PathBuf>) -> Result<bool> {
        let before = self.encrypted.len();
        let mut layers = tops.into_iter().flat_map(|top| encrypted::layers(root, &top));
        layers.try_for_each(|layer| self.add_encrypted(layer, root))?;
        Ok(self.encrypted.len() > before)
    }

    fn add_encrypted(&mut self, layer: (PathBuf, String), root: &Path) -> Result<()> {
        if !self.encrypted.contains(&layer) {
            self.apply(&layer.1, &layer.0, root, true)?;
            self.encrypted.push(layer);
        }
        Ok(())
    }

    /// Puts the policy text of `file` on top of this policy.
    pub fn apply(&mut self, text: &str, file: &Path, root: &Path, trusted: bool) -> Result<()> {
        let origin = &mut Origin { file, root, prefix: Path::new(""), text, trusted, ignored: Vec::new() };
        let closed = self.apply_from(origin)?;
        self.untrusted.append(&mut origin.ignored);
        closed.first().map_or(Ok(()), |key| Err(floor::Floor::refusal(&format!("{}, which sets {key}", shown(file)))))
    }

    /// Applies one layer, and returns the keys that the floor has closed.
    fn apply_from(&mut self, origin: &mut Origin) -> Result<Vec<String>> {
        let (mut layer, mut closed): (Layer, _) = (parse::toml(origin, |_| {})?, Vec::new());
        if self.floor.is_set() {
            layer = parse::toml(origin, |table| closed = self.floor.close(table))?;
        }
        let tasks: Vec<String> = layer.tasks.keys().map(|name| name.0.clone()).collect();
        let (secrets, shares) = (Vec::from_iter(layer.secrets.keys().cloned()), &self.sandbox);
        let (reads, writes) = (shares.read.len(), shares.write.len());
        self.paths.apply(layer.paths, origin)?;
        self.redact.apply(layer.redact, origin)?;
        self.git.apply(layer.git, origin)?;
        self.sandbox.apply(layer.sandbox, layer.agents, origin)?;
        self.network.apply(layer.network, origin)?;
        self.commands.apply(layer.commands, origin)?;
        self.broker.apply(layer.broker, origin);
        self.tasks.apply(layer.tasks, layer.secrets, origin)?;
        self.alerts.apply(layer.alerts, origin)?;
        if origin.trusted {
            // The paths that this layer has added start from its own directory.
            let sources = self.tasks.secrets.iter_mut().filter(|(name, _)| secrets.contains(name));
            let of_secrets = sources.filter_map(|(_, source)| match source {
                tasks::Source::Dotenv { file, .. } => Some(file),
                tasks::Source::Command { directory, .. } => directory.as_mut(),
                _ => None,
            });
            let places = self.sandbox.read[reads..].iter_mut().chain(&mut self.sandbox.write[writes..]);
            for place in places.chain(of_secrets).filter(|place| !place.0.starts_with(['/', '~', '$'])) {
                place.0.insert_str(0, &"../".repeat(origin.prefix.iter().count()));
            }
            self.task_dirs.retain(|name, _| !tasks.contains(name));
            let from_above = tasks.into_iter().filter(|_| origin.prefix != Path::new(""));
            self.task_dirs.extend(from_above.map(|name| (name, origin.root.to_owned())));
        }
        Ok(closed)
    }
}
