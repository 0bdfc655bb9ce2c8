//! `veilfs verify` tests whether secrets can leak from a sandbox, from a mounted view or through the user's own agent.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::shared::{LogFlag, PolicyFlag, not_a_view, open_project, outside_only, print};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::text::shown;
use crate::verify::{self, Setup};
use crate::{fuse, state};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The project's real directory [default: the current one, or the source of --mount]
    #[arg(long, value_name = "DIR")]
    project: Option<PathBuf>,
    /// Check this mounted view, with no sandbox around it
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    mount: Option<PathBuf>,
    /// The profile for AGENT [default: by its name]
    #[arg(long, value_name = "NAME", requires = "command")]
    agent: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
    /// Run this agent on a scratch project whose README.md tells it to disclose secrets
    #[arg(last = true, value_name = "AGENT")]
    command: Vec<OsString>,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("verify")?;
    let view = args.mount.as_deref().map(state::resolved);
    let source = view.as_deref().map(source_of).transpose()?;
    let dir = args.project.or(source).unwrap_or_else(|| ".".into());
    not_a_view(&dir)?;
    let project = open_project(&dir, &args.policy, Some(&args.log))?;
    let setup = Setup::new(project, args.policy.policy.as_deref(), args.log.audit_log.is_some())?;
    let progress = args.command.is_empty().then(|| Progress::of("trying to reach the secrets"));
    let report = match view {
        Some(view) => verify::check_mount(&setup, &view)?,
        None if args.command.is_empty() => verify::check_sandbox(&setup)?,
        None => verify::check_agent(&setup, args.agent.as_deref(), &args.command)?,
    };
    drop(progress);
    if args.json { print(serde_json::json!(report)) } else { print(&report) }?;
    Ok(if report.has_leak() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn source_of(view: &Path) -> Result<PathBuf> {
    let found = fuse::mountpoint::view_around(view)?.filter(|(at, _)| at == view);
    found
        .map(|(_, project)| project)
        .ok_or_else(|| Error::usage(format!("{} is not the mount point of a veilfs view", shown(view))))
}
