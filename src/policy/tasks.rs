//! The policy's `[tasks]` and `[secrets]` sections, which define the approved commands and the secrets that they get.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::broker::{Binding, Call, SecretName, Slot};
use super::network::Host;
use super::sandbox::{Name, Place, is_variable_name};
use super::{Origin, Pattern, Policy};
use crate::error::{Error, Result};
use crate::text::shown;

const DEFAULT_TIMEOUT_SECONDS: u16 = 30;

pub(super) type Layer = BTreeMap<Name, Spanned<Task>>;
pub(super) type SecretsLayer = BTreeMap<String, Spanned<RawSource>>;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Task {
    pub command: Vec<String>,
    #[serde(default)]
    pub secrets: Vec<String>,
    /// The secrets for which the task gets placeholders, and which the broker sends for it.
    #[serde(default)]
    pub r#use: Vec<SecretName>,
    /// The files whose real content the task can read.
    #[serde(default)]
    pub files: Vec<Place>,
    /// The directory in which the command starts.
    pub cwd: Option<Place>,
    /// Environment variables that are not secret.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    args: Arguments,
    /// `false` gives the task no input.
    pub stdin: Option<bool>,
    /// The hosts that the task may reach, in place of those in `[network] allow`.
    pub hosts: Option<Vec<Host>>,
    /// The ports of the task that its caller may reach. With `None`, the caller may reach every port on which the task
    /// listens.
    pub ports: Option<Vec<u16>>,
    #[serde(default)]
    pub pinned: Vec<Place>,
}

/// What a caller may add to the command.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "args is true, false or a list of valid regexes")]
enum Arguments {
    Any(bool),
    /// Each argument must match one of these.
    Matching(Vec<Pattern>),
}

impl Default for Arguments {
    fn default() -> Self {
        Self::Any(false)
    }
}

impl Place {
    /// Reads this as a path in the project. As in `[paths]`, a leading / stands for the project.
    pub fn inside(&self) -> PathBuf {
        self.0.split('/').filter(|part| !["", "."].contains(part)).collect()
    }
}

impl Task {
    /// The first argument that the task does not take.
    pub fn refused<'a>(&self, arguments: &'a [OsString]) -> Option<&'a OsString> {
        arguments.iter().find(|argument| match &self.args {
            Arguments::Any(any) => !any,
            Arguments::Matching(patterns) => {
                !patterns.iter().any(|pattern| pattern.0.is_match(argument.as_encoded_bytes()))
            }
        })
    }

    fn problem(&self, secrets: &BTreeMap<String, Source>) -> Option<String> {
        let outside = |place: &&Place| place.0.starts_with(['~', '$']) || place.0.split('/').any(|part| part == "..");
        if self.command.first().is_none_or(String::is_empty) {
            Some("its command is empty".into())
        } else if let Some(name) = self.secrets.iter().find(|name| !secrets.contains_key(*name)) {
            // An entry that does not look like a name may be a secret's value, written here by mistake, so it is not
            // repeated.
            let name = if is_variable_name(name) && *name == name.to_uppercase() { name } else { "one of its secrets" };
            Some(format!("{name} is not a name in [secrets]"))
        } else if !self.env.keys().all(|name| is_variable_name(name)) {
            Some("a key of env is not a variable's name".into())
        } else if let Some(name) = self.r#use.iter().find(|name| self.secrets.contains(&name.0)) {
            Some(format!("{} is in both secrets and use; the task gets either its value or a placeholder", name.0))
        } else if let Some(place) = self.files.iter().chain(&self.cwd).find(|it| outside(it) || it.0.contains('*')) {
            Some(format!("files and cwd take paths in the project, with no * or .., and not `{}`", shown(&place.0)))
        } else if let Some(place) = self.pinned.iter().find(outside) {
            Some(format!("the pinned path `{}` is not relative to the project", shown(&place.0)))
        } else {
            let place = self.pinned.iter().find(|place| place.0.contains("**") || place.0.starts_with('!'))?;
            Some(format!("pinned takes files, directories and *, not `{}`", shown(&place.0)))
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with command, dotenv or env")]
pub(super) struct RawSource {
    command: Option<Vec<String>>,
    directory: Option<Place>,
    timeout: Option<u16>,
    dotenv: Option<Place>,
    key: Option<String>,
    env: Option<String>,
    hosts: Option<Vec<Host>>,
    #[serde(default)]
    send: Vec<Slot>,
    allow: Option<Vec<Call>>,
}

/// Where a secret comes from.
#[derive(Clone)]
pub(crate) enum Source {
    Command { command: Vec<String>, directory: Option<Place>, timeout: Duration },
    Dotenv { file: Place, key: Option<String> },
    Variable(String),
}

impl RawSource {
    fn checked(mut self) -> Result<(Source, Binding), &'static str> {
        if self.hosts.as_ref().is_some_and(Vec::is_empty) {
            return Err("its list of hosts is empty; name one, or leave the key out");
        }
        let (hosts, send) = (self.hosts.take().unwrap_or_default(), std::mem::take(&mut self.send));
        let binding = Binding { hosts, send, allow: self.allow.take() };
        Ok((self.source()?, binding))
    }

    fn source(self) -> Result<Source, &'static str> {
        if self.command.is_none() && (self.directory.is_some() || self.timeout.is_some()) {
            return Err("directory and timeout go with command");
        }
        match (self.command, self.dotenv, self.key, self.env) {
            (Some(command), None, None, None) if command.is_empty() => Err("its command is empty"),
            (Some(command), None, None, None) => {
                let timeout = Duration::from_secs(self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());
                Ok(Source::Command { command, directory: self.directory, timeout })
            }
            (None, Some(file), key, None) => Ok(Source::Dotenv { file, key }),
            (None, None, None, Some(name)) if is_variable_name(&name) => Ok(Source::Variable(name)),
            (None, None, None, Some(_)) => Err("env is a variable's name, with no $"),
            _ => Err("give exactly one of command, dotenv (with or without key) and env"),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Tasks {
    pub tasks: BTreeMap<Name, Task>,
    pub secrets: BTreeMap<String, Source>,
    /// Where each of those may be sent when it is brokered.
    pub bindings: BTreeMap<String, Binding>,
}

impl Tasks {
    pub(super) fn apply(&mut self, layer: Layer, secrets: SecretsLayer, origin: &mut Origin) -> Result<()> {
        // An untrusted layer is checked like any other, and then dropped.
        let mut merged = self.clone();
        let mut trusted = secrets.is_empty() || origin.may_loosen("secrets");
        trusted &= layer.is_empty() || origin.may_loosen("tasks");
        for (name, source) in secrets {
            let at = source.span().start;
            let checked =
                if is_variable_name(&name) { source.into_inner().checked() } else { Err("not a variable's name") };
            let (source, binding) =
                checked.map_err(|problem| origin.error(at, format!("secret {}: {problem}", shown(&name))))?;
            merged.secrets.insert(name.clone(), source);
            merged.bindings.insert(name, binding);
        }
        for (name, task) in layer {
            if let Some(problem) = task.get_ref().problem(&merged.secrets) {
                return Err(origin.error(task.span().start, format!("task {}: {problem}", name.0)));
            }
            merged.tasks.insert(name, task.into_inner());
        }
        if trusted {
            *self = merged;
        }
        Ok(())
    }
}

impl Policy {
    /// Returns the task called `name`. If there is none, the error says which tasks there are.
    pub fn task(&self, name: &str) -> Result<(&Name, &Task)> {
        let tasks = &self.tasks.tasks;
        tasks.get_key_value(&Name(name.into())).ok_or_else(|| {
            let names: Vec<_> = tasks.keys().map(|name| name.0.as_str()).collect();
            let hint = if self.untrusted.contains(&"tasks") {
                "the project's tasks wait for the user to run `veilfs trust`".into()
            } else if names.is_empty() {
                "the policy has no [tasks]. The user adds one to veilfs.toml, or lets `veilfs init` propose some, and \
                 then runs `veilfs trust` outside the sandbox"
                    .into()
            } else {
                format!("the policy has {}", names.join(", "))
            };
            Error::usage(format!("there is no task `{}`; {hint}", shown(name)))
        })
    }
}
