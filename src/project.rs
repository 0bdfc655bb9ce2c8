//! A project as every command first needs it: its directory, its policy and where its state is.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::policy::paths::Cover;
use crate::policy::source::Source;
use crate::state::{self, State};
use crate::text::shown;

#[derive(Clone)]
pub(crate) struct Project {
    /// The real directory, canonical.
    pub root: PathBuf,
    /// The policy as it was when the project was opened. While a view runs, its masker has the one that is in force.
    pub policy: Policy,
    pub state: State,
    pub audit_log: PathBuf,
    /// The `--policy` file.
    pub policy_file: Option<PathBuf>,
    /// What each flag of this command adds to the policy, as the flag's name and a layer.
    pub flags: Vec<(&'static str, String)>,
}

impl Project {
    /// Reads and checks the policy, and changes nothing on disk.
    pub fn open(dir: &Path, policy_file: Option<&Path>, audit_log: Option<&Path>) -> Result<Self> {
        let root = Self::root(dir)?;
        let state = State::of(&root)?;
        let audit_log = state::resolved(audit_log.unwrap_or(&state.audit_log()));
        let policy = Policy::load(&root, policy_file, &state).map_err(Error::in_policy)?;
        let policy_file = policy_file.map(|file| std::path::absolute(file).unwrap_or_else(|_| file.into()));
        let project = Self { root, policy: Policy::default(), state, audit_log, policy_file, flags: Vec::new() };
        let policy = project.completed(policy)?;
        let verdict = policy.paths.verdict(Path::new(""), true);
        if let Some(rule) = verdict.rule.filter(|_| verdict.cover == Cover::Hidden) {
            let (root, pattern) = (shown(&project.root), shown(&rule.pattern));
            let message = format!("{root} is hidden by `{pattern}` ({}); start further up", rule.source);
            return Err(Error::usage(message));
        }
        Ok(Self { policy, ..project })
    }

    /// Reads the policy that is to follow `old` in a running view. What `old` protects stays protected, unless the
    /// user has just `trusted` the directory whose policy has let it go.
    pub fn next_policy(&self, old: &Policy, trusted: Option<&Path>) -> Result<Policy> {
        let sources = Source::of_project(&self.root, self.policy_file.as_deref(), &self.state)?;
        let earlier = old.versions_to_keep(&self.root, &sources, trusted)?;
        let mut policy = self.completed(Policy::layered(&self.root, sources, &earlier)?)?;
        policy.carry_over(old, &self.root, trusted.is_some())?;
        Ok(policy)
    }

    /// Adds what does not come from a policy file.
    fn completed(&self, mut policy: Policy) -> Result<Policy> {
        if let Ok(inside) = self.audit_log.strip_prefix(&self.root) {
            policy.paths.hide_own(inside, "*", "the audit log")?;
        }
        if let Ok(inside) = state::resolved(&state::home()?).strip_prefix(&self.root) {
            policy.paths.hide_own(inside, "", "the state directory")?;
        }
        policy.load_baseline(&self.root, &self.state)?;
        for (flag, layer) in &self.flags {
            // This worked when the flag was given, so only a floor that has closed its key since can refuse it.
            if let Err(error) = policy.apply(layer, Path::new(flag), &self.root, true) {
                policy.ignored.push(error.to_string());
            }
        }
        Ok(policy)
    }

    /// Adds `entries` to the list `key` of the policy, for as long as this command runs.
    pub fn add_flag(&mut self, flag: &'static str, key: &str, entries: Vec<String>) -> Result<()> {
        if !entries.is_empty() {
            self.policy.floor.check(key, flag)?;
            let layer = format!("{key} = {}", toml::Value::from(entries));
            self.policy.apply(&layer, Path::new(flag), &self.root, true)?;
            self.flags.push((flag, layer));
        }
        Ok(())
    }

    /// Warns of policy keys that wait for `veilfs trust`, or that the floor forbids.
    pub fn warn_untrusted(&self) {
        self.policy.ignored.iter().for_each(|sentence| tracing::warn!("{sentence}"));
    }

    /// The canonical path of the project at `dir`.
    pub fn root(dir: &Path) -> Result<PathBuf> {
        let root = dir
            .canonicalize()
            .map_err(|cause| Error::usage(format!("cannot open the project {}: {cause}", shown(dir))))?;
        if !root.is_dir() {
            return Err(Error::usage(format!("the project {} is not a directory", shown(dir))));
        }
        Ok(root)
    }
}
