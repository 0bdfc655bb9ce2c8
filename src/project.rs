//! A project as every command first needs it: its directory, its policy and where its state is.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::policy::Policy;
use crate::state::{self, State};
use crate::text::shown;

#[derive(Clone)]
pub(crate) struct Project {
    /// The real directory, canonical.
    pub root: PathBuf,
    pub policy: Policy,
    pub state: State,
    pub audit_log: PathBuf,
}

impl Project {
    /// Reads and checks the policy, and changes nothing on disk.
    pub fn open(dir: &Path, policy_file: Option<&Path>, audit_log: Option<&Path>) -> Result<Self> {
        let root = Self::root(dir)?;
        let state = State::of(&root)?;
        let audit_log = state::resolved(audit_log.unwrap_or(&state.audit_log()));
        let mut policy = Policy::load(&root, policy_file, &state).map_err(Error::in_policy)?;
        if let Ok(inside) = audit_log.strip_prefix(&root) {
            policy.paths.hide_own(inside, "*", "the audit log")?;
        }
        if let Ok(inside) = state::resolved(&state::home()?).strip_prefix(&root) {
            policy.paths.hide_own(inside, "", "the state directory")?;
        }
        Ok(Self { root, policy, state, audit_log })
    }

    /// Warns of policy keys that wait for `veilfs trust`.
    pub fn warn_untrusted(&self) {
        if !self.policy.untrusted.is_empty() {
            let (keys, file) = (self.policy.untrusted.join(", "), shown(self.root.join(crate::policy::FILE_NAME)));
            tracing::warn!("ignoring {keys} in {file}; read the file, then run `veilfs trust` in the project");
        }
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
