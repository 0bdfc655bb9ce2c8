//! Decides where veilfs looks for the programs that it runs outside the sandbox, such as git.
//!
//! The user's `PATH` may name directories in the project, where an agent could put a program of the same name.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::state;

/// The user's `PATH` without the directories that an agent can write to, such as `node_modules/.bin`.
#[derive(Clone)]
pub(crate) struct TrustedPath(Vec<PathBuf>);

impl TrustedPath {
    pub fn outside(project: &Path) -> Self {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let in_project = |dir: &Path| dir.ancestors().any(|above| state::resolved(above).starts_with(project));
        let dirs = std::env::split_paths(&search).chain(["/usr/bin".into(), "/bin".into()]);
        // Links are followed now, so that redirecting one later changes nothing.
        Self(dirs.filter(|dir| dir.is_absolute() && !in_project(dir)).filter_map(|it| it.canonicalize().ok()).collect())
    }

    /// Returns the value for a child's `PATH` variable.
    pub fn variable(&self) -> OsString {
        std::env::join_paths(&self.0).unwrap_or_else(|_| "/usr/bin:/bin".into())
    }

    pub fn find(&self, program: &str) -> Option<PathBuf> {
        self.0.iter().map(|dir| dir.join(program)).find(|path| path.is_file())
    }
}
