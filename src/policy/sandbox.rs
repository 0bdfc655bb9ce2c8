//! The policy's `[sandbox]` and `[agents]` sections, which say what a sandbox holds besides the view.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::network::Host;
use super::source::Source;
use super::{Origin, Pattern, Policy};
use crate::error::{Context, Error, Result};
use crate::text::shown;

/// A path as a policy writes it: absolute, below `~` or a variable, or relative to the project.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub(crate) struct Place(pub String);

impl TryFrom<String> for Place {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let problem = if text.is_empty() || text.contains('\0') {
            "it names nothing"
        } else if text.starts_with('~') && text != "~" && !text.starts_with("~/") {
            "write ~/ for your home directory"
        } else if text.starts_with("${") && !text.contains('}') {
            "the closing } is missing"
        } else if text.contains('\\') {
            "separate directories with /, not \\"
        } else {
            return Ok(Self(text.into()));
        };
        Err(format!("bad path `{}`: {problem}", shown(text)))
    }
}

/// A variable's name, or the start of one followed by `*`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Variable(String);

impl TryFrom<String> for Variable {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        // The message leaves the text out: it may be NAME=secret.
        is_variable_name(text.strip_suffix('*').unwrap_or(text))
            .then(|| Self(text.into()))
            .ok_or("expected a variable's name, such as MY_FLAG or MY_*, with no $ and no value")
    }
}

impl Variable {
    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(name == self.0, |start| name.starts_with(start))
    }
}

pub(crate) fn is_variable_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The name of a profile or a task. It also names a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let plain = text.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
        if plain && text.starts_with(char::is_alphanumeric) && text.len() <= 64 {
            return Ok(Self(text));
        }
        Err(format!("bad name `{}`: use at most 64 letters, digits and - _ . :", shown(&text)))
    }
}

/// A layer of confinement that an older kernel lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Optional {
    Landlock,
    SocketScope,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    also: Vec<Place>,
    read: Vec<Place>,
    write: Vec<Place>,
    env: Vec<Variable>,
    optional: Vec<Optional>,
    caches: Option<bool>,
}

pub(super) type AgentsLayer = BTreeMap<Name, Profile>;

/// What one agent needs from the host, such as its login directory and its API's hosts.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Profile {
    /// The commands that pick this profile, besides the one of its own name.
    pub programs: Vec<String>,
    /// The agent's directories, of which it gets its own versions.
    pub dirs: Vec<Dir>,
    /// Read-only files that the sandbox has for this agent, by their paths. `{note}` in one stands for the note on veilfs.
    pub files: BTreeMap<PathBuf, String>,
    /// Variables that are set for this agent.
    pub set: BTreeMap<String, String>,
    pub read: Vec<Place>,
    /// Paths that are shared writable. One that ends in `/` is created if it is missing.
    pub write: Vec<Place>,
    /// Files that are copied in both directions. They cannot be mounted, because the agent replaces them by renaming.
    pub sync: Vec<Place>,
    pub hide: Vec<Place>,
    /// Settings that run commands when the agent next starts with no sandbox.
    pub watch: Vec<Place>,
    /// In a watched JSON or TOML file, the keys that matter.
    pub watch_keys: Vec<String>,
    pub env: Vec<Variable>,
    pub hosts: Vec<Host>,
    pub commands: Vec<Pattern>,
    /// The agent's own API keys, by the variables that hold them.
    pub keys: BTreeMap<String, Key>,
}

/// One of an agent's directories, and what crosses between it and the agent's own version. Paths are relative to it.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Dir {
    pub path: Place,
    /// The login files, each with the keys of it that are the login. `*` alone stands for the whole file.
    #[serde(default)]
    pub logins: BTreeMap<PathBuf, Vec<String>>,
    /// Regexes for values that are no part of a login under any key, because they make the agent run something.
    #[serde(default)]
    pub not_login: Vec<String>,
    /// Among the other keys of the login files, those whose changes `review` offers.
    #[serde(default)]
    pub reviewed: Vec<String>,
    #[serde(default)]
    pub settings: Vec<String>,
    /// Paths that come in as settings do, but that the agent changes by itself. Those changes are never offered.
    #[serde(default)]
    pub caches: Vec<PathBuf>,
    /// The keys of settings that hold the agent's own login, and so are not masked.
    #[serde(default)]
    pub unmasked: Vec<String>,
    #[serde(default)]
    pub conversations: Vec<String>,
    /// Files of instructions. The note goes in the first that the user has, or else in the last.
    #[serde(default)]
    pub note: Vec<PathBuf>,
}

impl Dir {
    fn extend(&mut self, more: Self) {
        more.logins.into_iter().for_each(|(file, keys)| self.logins.entry(file).or_default().extend(keys));
        self.not_login.extend(more.not_login);
        self.reviewed.extend(more.reviewed);
        self.settings.extend(more.settings);
        self.caches.extend(more.caches);
        self.unmasked.extend(more.unmasked);
        self.conversations.extend(more.conversations);
        self.note.extend(more.note);
    }

    /// A path of this directory's that does not lie in it, if there is one.
    fn stray_path(&self) -> Option<&Path> {
        let patterns = self.settings.iter().chain(&self.conversations).map(Path::new);
        let is_below =
            |path: &Path| path.file_name().is_some() && path.components().all(|it| matches!(it, Component::Normal(_)));
        patterns
            .chain(self.logins.keys().chain(&self.note).chain(&self.caches).map(PathBuf::as_path))
            .find(|path| !is_below(path) || path.starts_with("~"))
    }

    /// Joins the entries of `dirs` that name the same directory, and gives each with that directory.
    pub fn joined(dirs: &[Self], expand: impl Fn(&Place) -> Vec<PathBuf>) -> BTreeMap<PathBuf, Self> {
        let mut joined = BTreeMap::<PathBuf, Self>::new();
        for (path, dir) in dirs.iter().flat_map(|dir| expand(&dir.path).into_iter().map(move |path| (path, dir))) {
            joined.entry(path).and_modify(|it| it.extend(dir.clone())).or_insert_with(|| dir.clone());
        }
        joined
    }
}

/// Where an agent sends one of its API keys.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Key {
    pub hosts: Vec<Host>,
    /// The variables that can point the agent at another host.
    pub base_url: Vec<String>,
    /// The places in a request, besides `Authorization`, in which the key is sent.
    pub send: Vec<String>,
}

impl Profile {
    /// The variables of `set` that the user has not set.
    pub fn variables_to_set(&self) -> Vec<(OsString, OsString)> {
        let unset = self.set.iter().filter(|(name, _)| std::env::var_os(name).is_none());
        unset.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn extend(&mut self, more: Self) {
        self.programs.extend(more.programs);
        self.dirs.extend(more.dirs);
        self.files.extend(more.files);
        self.set.extend(more.set);
        self.read.extend(more.read);
        self.write.extend(more.write);
        self.sync.extend(more.sync);
        self.hide.extend(more.hide);
        self.watch.extend(more.watch);
        self.watch_keys.extend(more.watch_keys);
        self.env.extend(more.env);
        self.hosts.extend(more.hosts);
        self.commands.extend(more.commands);
        self.keys.extend(more.keys);
    }
}

/// The paths and variables of every sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Base {
    pub read: Vec<Place>,
    pub hide: Vec<Place>,
    pub env: Vec<Variable>,
}

impl Base {
    pub fn load() -> Result<Self> {
        toml::from_str(include_str!("../../config/sandbox.toml")).context(|| "config/sandbox.toml")
    }
}

#[derive(Clone, Default)]
pub(crate) struct Sandbox {
    /// Further directories, each of which is served as a view.
    pub also: Vec<Place>,
    pub read: Vec<Place>,
    pub write: Vec<Place>,
    pub env: Vec<Variable>,
    pub optional: Vec<Optional>,
    /// Whether any layer keeps the user's package caches out. No other can let them in again.
    pub no_caches: bool,
    agents: Vec<(Name, Profile)>,
}

impl Sandbox {
    pub(super) fn apply(&mut self, layer: Layer, agents: AgentsLayer, origin: &mut Origin) -> Result<()> {
        if let Some(path) = agents.values().flat_map(|profile| &profile.dirs).find_map(Dir::stray_path) {
            let (file, path) = (shown(origin.file), shown(path));
            return Err(Error::usage(format!("{file}: write `{path}` relative to the `path` of its entry in `dirs`")));
        }
        origin.widen("sandbox.also", &mut self.also, layer.also);
        origin.widen("sandbox.read", &mut self.read, layer.read);
        origin.widen("sandbox.write", &mut self.write, layer.write);
        origin.widen("sandbox.env", &mut self.env, layer.env);
        self.no_caches |= layer.caches == Some(false);
        origin.widen("sandbox.optional", &mut self.optional, layer.optional);
        origin.widen("agents", &mut self.agents, agents.into_iter().collect());
        Ok(())
    }

    /// The built-in profiles with the policy's additions. They are read on demand, since only a sandbox needs them.
    /// Their regexes take milliseconds to compile, so the built-in `commands` are left out unless asked for.
    pub fn profiles(&self, with_commands: bool) -> Result<BTreeMap<Name, Profile>> {
        #[derive(Deserialize)]
        struct BuiltIn {
            agents: BTreeMap<Name, toml::Table>,
        }
        let failed = || "config/agents.toml";
        let built_in: BuiltIn = toml::from_str(include_str!("../../config/agents.toml")).context(failed)?;
        let mut agents = AgentsLayer::new();
        for (name, mut profile) in built_in.agents {
            profile.retain(|key, _| with_commands || key != "commands");
            agents.insert(name, profile.try_into().context(failed)?);
        }
        for (name, more) in self.agents.iter().cloned() {
            agents.entry(name).or_default().extend(more);
        }
        Ok(agents)
    }
}

impl Policy {
    /// Adds what the project's policy, `other`, protects to this policy, which is that of the further directory `root`.
    /// What the project's policy loosens was approved for the project alone, and is left out.
    pub fn tighten_by(&mut self, other: &Self, root: &Path) -> Result<()> {
        for Source { file, dir, text, .. } in other.earlier.iter().chain(&other.sources) {
            if let Some(text) = text.as_ref().filter(|_| !self.files.contains(file)) {
                let (prefix, ignored) = (Path::new(""), Vec::new());
                self.apply_from(&mut Origin { file, root: dir, prefix, text, trusted: false, ignored })?;
            }
        }
        for file in other.files.iter().cloned().chain(other.redact.files()) {
            if let Ok(inside) = crate::state::resolved(&file).strip_prefix(root) {
                self.paths.make_read_only(inside)?;
            }
        }
        Ok(())
    }
}

impl Origin<'_> {
    fn widen<T>(&mut self, key: &'static str, list: &mut Vec<T>, more: Vec<T>) {
        if !more.is_empty() && self.may_loosen(key) {
            list.extend(more);
        }
    }
}
