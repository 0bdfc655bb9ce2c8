//! `veilfs task` runs a task, lists the tasks, or approves a task's pinned files.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use super::shared::{self, LogFlag, PolicyFlag, ProjectFlag, print};
use crate::error::{Error, Result};
use crate::sandbox::{self, job};
use crate::task::{self, Dispatcher};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The task to run; without it, the tasks are listed
    name: Option<String>,
    /// More arguments, if the task takes them
    #[arg(last = true, requires = "name")]
    args: Vec<OsString>,
    /// Approve the task's pinned files as they are now, and do not run it
    #[arg(long, requires = "name", conflicts_with = "args")]
    approve: bool,
    /// List the tasks as JSON
    #[arg(long, conflicts_with = "name")]
    json: bool,
    #[command(flatten)]
    project: ProjectFlag,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let local = if sandbox::is_inside() {
        let names_project = args.project.project != Path::new(".");
        if args.approve || names_project || args.policy.policy.is_some() || args.log.audit_log.is_some() {
            return Err(Error::usage("--approve, --project, --policy and --audit-log work only outside the sandbox"));
        }
        None
    } else {
        shared::not_a_view(&args.project.project)?;
        let project = shared::open_project(&args.project.project, &args.policy, Some(&args.log))?;
        if let Some(name) = args.name.as_deref().filter(|_| args.approve) {
            print(task::approve_one(&project, name)?.unwrap_or_else(|| format!("task {name} pins nothing")))?;
            return Ok(ExitCode::SUCCESS);
        }
        Some(Dispatcher::new(&project, args.policy.policy.as_deref(), false))
    };
    match args.name {
        Some(name) => task::call(local, name, args.args).map(job::exit_like),
        None => list(local, args.json).map(|()| ExitCode::SUCCESS),
    }
}

fn list(local: Option<Dispatcher>, json: bool) -> Result<()> {
    let tasks = task::list(local)?;
    if json {
        return print(serde_json::json!({ "version": 1, "tasks": tasks }));
    }
    if tasks.is_empty() {
        tracing::info!(
            "there are no tasks yet. A task runs one approved command, such as the tests, with real secrets. The user \
             adds it to veilfs.toml as [tasks.NAME], or lets `veilfs init` propose it, and then runs `veilfs trust` \
             outside the sandbox. Tasks that the file has already wait for that too"
        );
    }
    let width = tasks.iter().map(|task| task.name.chars().count()).max().unwrap_or(0);
    for task in tasks {
        let secrets =
            if task.secrets.is_empty() { String::new() } else { format!("  (with {})", task.secrets.join(", ")) };
        print(format!("{:width$}  {}{secrets}", task.name, task.command))?;
    }
    Ok(())
}
