//! Holds the flags, checks and output functions that several commands share.

use std::io::{ErrorKind, IsTerminal, Write};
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

/// Spells a path of the command line as the policy would, to share it with a sandbox.
pub(super) fn place(path: &Path) -> Result<String> {
    let refused = |why: &str| Error::usage(format!("cannot share {}: {why}", crate::text::shown(path)));
    // A shell does not expand the ~ in --read=~/data.
    let home = std::env::home_dir().zip(path.strip_prefix("~").ok()).map(|(home, rest)| home.join(rest));
    let whole = std::path::absolute(home.as_deref().unwrap_or(path)).map_err(|_| refused("it names nothing"))?;
    whole.metadata().map_err(|cause| refused(&cause.to_string()))?;
    // The policy would take such a name for another path, or for several.
    let is_plain = |text: &&str| !text.contains(['*', '\\']) && text.trim() == *text;
    let odd = "its name has a *, a backslash, a space at its end or bytes that are not UTF-8; name a link to it";
    whole.to_str().filter(is_plain).map(String::from).ok_or_else(|| refused(odd))
}

/// The real project for `dir`, which may be in a mounted view.
pub(super) fn real_root(dir: &Path) -> Result<PathBuf> {
    let dir = Project::root(dir)?;
    Ok(crate::fuse::mountpoint::view_around(&dir)?.map_or(dir, |(_, real)| real))
}

/// Prints a line on standard output. A reader that has gone, such as `head`, is no failure.
pub(super) fn print(line: impl std::fmt::Display) -> Result<()> {
    check_written(writeln!(std::io::stdout(), "{line}")).map(drop)
}

/// Checks the result of a write to standard output, and returns whether anyone still reads it. It is not a failure if
/// the reader has gone, as `head` does.
pub(super) fn check_written(result: std::io::Result<()>) -> Result<bool> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context(|| "cannot write to standard output"),
    }
}

/// Asks the user a question, to which Enter gives the `usual` answer. With no terminal the answer is no.
pub(super) fn agrees(question: &str, usual: bool) -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Ok(false);
    }
    eprint!("{question} {} ", if usual { "[Y/n]" } else { "[y/N]" });
    let mut answer = String::new();
    let len = std::io::stdin().read_line(&mut answer).context(|| "cannot read the answer")?;
    let answer = answer.trim().to_lowercase();
    Ok(len > 0 && if answer.is_empty() { usual } else { "yes".starts_with(&answer) })
}

/// Refuses a command that needs the real project or its state, where a sandbox has neither.
pub(super) fn outside_only(command: &str) -> Result<()> {
    match crate::sandbox::is_inside() {
        true => Err(Error::usage(format!("`veilfs {command}` is for the user, outside the sandbox"))),
        false => Ok(()),
    }
}

/// Refuses a directory in a view. Commands that record the user's decisions must run in the real project.
pub(super) fn not_a_view(dir: &Path) -> Result<()> {
    match crate::fuse::mountpoint::view_around(&crate::state::resolved(dir))? {
        Some((at, _)) => {
            Err(Error::usage(format!("{} is a view; the user runs this in the real project", crate::text::shown(at))))
        }
        None => Ok(()),
    }
}
