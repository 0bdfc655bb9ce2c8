//! Flags and output that several commands share.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::policy::FILE_NAME;
use crate::project::Project;
use crate::text::shown;

#[derive(clap::Args)]
pub(super) struct PolicyFlag {
    /// Use this policy in place of the project's veilfs.toml
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct LogFlag {
    /// The audit log [default: in the project's state directory]
    #[arg(long, value_name = "FILE")]
    pub audit_log: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct ProjectFlag {
    /// The project's real directory
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub project: PathBuf,
}

/// Opens the project, and warns of policy keys that wait for `veilfs trust`.
pub(super) fn open_project(dir: &Path, policy: &PolicyFlag, log: Option<&LogFlag>) -> Result<Project> {
    let project = Project::open(dir, policy.policy.as_deref(), log.and_then(|log| log.audit_log.as_deref()))?;
    if !project.policy.untrusted.is_empty() {
        tracing::warn!(
            "ignoring {} in {}; read the file, then run `veilfs trust` in the project",
            project.policy.untrusted.join(", "),
            shown(project.root.join(FILE_NAME)),
        );
    }
    Ok(project)
}

/// Prints a line on standard output. A reader that has gone, such as `head`, is no failure.
pub(super) fn print(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context(|| "cannot write to standard output"),
    }
}
