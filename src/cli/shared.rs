//! Flags and output that several commands share.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::project::Project;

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
    project.warn_untrusted();
    Ok(project)
}

/// Prints a line on standard output. A reader that has gone, such as `head`, is no failure.
pub(super) fn print(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context(|| "cannot write to standard output"),
    }
}

/// Refuses a command that needs the real project or its state, where a sandbox has neither.
pub(super) fn outside_only(command: &str) -> Result<()> {
    match crate::sandbox::is_inside() {
        true => Err(Error::usage(format!("`veilfs {command}` is for the user, outside the sandbox"))),
        false => Ok(()),
    }
}

/// Refuses a view as the project of a command that makes the user's decisions.
pub(super) fn not_a_view(dir: &Path) -> Result<()> {
    match crate::fuse::mountpoint::view_around(&crate::state::resolved(dir))? {
        Some((at, _)) => {
            Err(Error::usage(format!("{} is a view; the user runs this in the real project", crate::text::shown(at))))
        }
        None => Ok(()),
    }
}
