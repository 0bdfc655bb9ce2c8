//! Fetches the secrets that a sandbox may use through the broker, and binds each to its hosts.
//!
//! A name is looked up in `[secrets]`, and else in the project's real `.env`. Whoever can edit a secret's source could
//! choose its value and its host, so no source may be a file that the agent can edit.

use std::path::Path;

use super::secrets::{self, Fetcher};
use crate::broker::Bound;
use crate::error::{Error, Result};
use crate::policy::broker::{Binding, SecretName};
use crate::policy::paths::Cover;
use crate::policy::places::Places;
use crate::policy::sandbox::Place;
use crate::policy::tasks::Source;
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::secret::Secret;
use crate::state;
use crate::text::shown;

const USUAL_FILE: &str = ".env";

/// Returns the secrets that the policy lets an agent use.
pub(crate) fn brokered_for_agent(project: &Project) -> Result<Vec<Bound>> {
    if project.policy.broker.names.is_empty() {
        return Ok(Vec::new());
    }
    let places = &Places::new(&project.root)?;
    Fetcher { project, places, client: None, for_agent: false }.brokered(&project.policy.broker.names)
}

/// Binds the canary of `veilfs verify`, which is in the variable `name`, to a port of the loopback.
pub(crate) fn brokered_canary(project: &Project, name: &str, port: u16) -> Result<Bound> {
    let hosts = vec![format!("localhost:{port}").parse().map_err(Error::usage)?];
    let value = Secret::new(std::env::var(name).unwrap_or_default());
    Bound::new(name, value, Binding { hosts, ..Binding::default() }, "", &project.root)
}

impl Fetcher<'_> {
    pub(super) fn brokered(&self, names: &[SecretName]) -> Result<Vec<Bound>> {
        let names = names.iter().enumerate().filter(|(index, name)| !names[..*index].contains(name));
        names.map(|(_, name)| self.bind(&name.0)).collect()
    }

    fn bind(&self, name: &str) -> Result<Bound> {
        let tasks = &self.project.policy.tasks;
        let usual = Source::Dotenv { file: Place(USUAL_FILE.into()), key: None };
        let source = match tasks.secrets.get(name).unwrap_or(&usual).clone() {
            Source::Dotenv { file, key } => Source::Dotenv { file, key: key.or_else(|| Some(name.into())) },
            other => other,
        };
        if let Some(file) = secrets::files_of(self.project, self.places, &source).iter().find(|it| self.can_edit(it)) {
            let file = shown(file.strip_prefix(&self.project.root).unwrap_or(file));
            return Err(Error::usage(format!(
                "cannot broker {name}: it comes from {file}, which the agent can edit; list that under [paths] read_only"
            )));
        }
        let is_listed = tasks.secrets.contains_key(name);
        let mut found = self.fetch_one(name, &source).map_err(|error| match is_listed {
            true => error,
            false => Error::usage(format!(
                "{error}; add it there, or say under [secrets] in veilfs.toml where it comes from, as in\n\
                 {name} = {{ dotenv = \".env.local\" }}"
            )),
        })?;
        let value = found.pop().ok_or_else(|| Error::failure(format!("the secret {name} has no value")))?.given.value;
        let binding: Binding = tasks.bindings.get(name).cloned().unwrap_or_default();
        let written = match &source {
            Source::Dotenv { file, key } => {
                let key = key.iter().filter(|key| *key != name).map(|key| format!(", key = {key:?}"));
                format!("dotenv = {:?}{}", file.0, String::from_iter(key))
            }
            Source::Variable(variable) => format!("env = {variable:?}"),
            Source::Command { .. } => "command = […]".into(),
        };
        Bound::new(name, value, binding, &written, &self.project.root)
    }

    /// Whether an agent could change what is read at `file`, either there or where a link leads.
    fn can_edit(&self, file: &Path) -> bool {
        let Project { root, policy, .. } = self.project;
        let is_open = |inside: &Path| {
            let verdict = policy.paths.verdict(inside, false);
            verdict.cover == Cover::Visible && verdict.read_only.is_none()
        };
        let is_linked =
            |inside: &Path| inside.ancestors().skip(1).any(|dir| root.join(dir).is_symlink() && is_open(dir));
        let target = state::resolved(file);
        match file.strip_prefix(root) {
            // The view protects the file in the project that a protected link leads to.
            Ok(inside) if is_open(inside) || is_linked(inside) => true,
            Ok(_) => !target.starts_with(root) && TrustedPath::of(self.project).is_exposed(&target),
            Err(_) => TrustedPath::of(self.project).is_exposed(file),
        }
    }
}
