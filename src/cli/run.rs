//! `veilfs run` starts a command, usually an agent, in a sandbox that holds the view in place of the project.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use super::shared::{self, LogFlag, PolicyFlag, ProjectFlag};
use crate::error::{Error, Result};
use crate::policy::sandbox::Variable;
use crate::sandbox::{self, Run, job};
use crate::task::{self, Dispatcher};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    /// The profile whose login and variables to share, or `none` [default: the command's name]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Also serve this directory as a view, such as a sibling repository; can be repeated
    #[arg(long, value_name = "DIR")]
    also: Vec<PathBuf>,
    /// Let the sandbox read this path of the host, for this run; can be repeated
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the sandbox read and change this path of the host, for this run; can be repeated
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Pass this variable in as it is, for this run; a final * stands for any ending; can be repeated
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// Let programs use this secret of [secrets] or .env, while they see only a placeholder; can be repeated
    #[arg(long = "use", value_name = "NAME")]
    used: Vec<String>,
    /// The project is one that `verify` has made, and so lacks the secrets that the policy brokers
    #[arg(long, hide = true)]
    scratch: bool,
    /// Broker the canary of `verify` to this port
    #[arg(long, hide = true, requires = "scratch")]
    canary_port: Option<u16>,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
    /// Print no summary at the start and the end
    #[arg(long, short)]
    quiet: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    if sandbox::is_inside() {
        return Err(Error::usage("this is a veilfs sandbox already; run the command directly"));
    }
    shared::not_a_view(&args.project.project)?;
    let mut project = shared::open_project(&args.project.project, &args.policy, Some(&args.log))?;
    // Every run leaves an audit log, so a project without one has had no run.
    if !args.quiet && !project.policy.has_project_file() && !project.audit_log.exists() {
        tracing::info!(
            "this project has no policy, so env files are empty and test keys are masked; `veilfs init` sets it up"
        );
    }
    for (flag, key, paths) in [("--read", "sandbox.read", args.read), ("--write", "sandbox.write", args.write)] {
        project.add_flag(flag, key, paths.iter().map(|path| shared::place(path)).collect::<Result<_>>()?)?;
    }
    args.env.iter().try_for_each(|name| check_variable(name))?;
    project.add_flag("--env", "sandbox.env", args.env)?;
    project.add_flag("--use", "broker.use", args.used)?;
    let brokered = match args.canary_port {
        Some(port) => vec![task::brokered_canary(&project, crate::verify::BROKERED_VARIABLE, port)?],
        None if args.scratch => Vec::new(),
        None => task::brokered_for_agent(&project)?,
    };
    let dispatcher = Dispatcher::new(&project, args.policy.policy.as_deref(), true);
    let run = Run {
        agent: args.agent.as_deref(),
        command: args.command,
        quiet: args.quiet,
        also: args.also,
        brokered,
        known: task::readable_secrets(&project),
        tasks: &|client, gateway, listener| dispatcher.serve(client, gateway, listener),
    };
    sandbox::run(&project, run).map(job::exit_like)
}

fn check_variable(name: &str) -> Result<()> {
    let variable = Variable::try_from(name.to_owned()).map_err(|cause| Error::usage(format!("--env: {cause}")))?;
    if !std::env::vars_os().any(|(name, _)| name.to_str().is_some_and(|name| variable.matches(name))) {
        // What does not look like a name may be a value, given with a $ by mistake.
        let name = if name == name.to_uppercase() { name.trim() } else { "a variable that it names" };
        tracing::warn!("--env: {name} is not set here; export it first");
    }
    Ok(())
}
