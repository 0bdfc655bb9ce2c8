//! `veilfs mount`.

use std::io::{IsTerminal, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::shared::{LogFlag, PolicyFlag, outside_only, print};
use crate::error::{Context, Result};
use crate::messages;
use crate::mount::{Mount, MountOptions};
use crate::sandbox::job;

/// Set for the process that `--background` starts.
const DAEMON: &str = "VEILFS_DAEMON";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The project's real directory
    source: PathBuf,
    /// An empty directory outside the project
    mountpoint: PathBuf,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Hide and empty files, but mask nothing in the others
    #[arg(long)]
    no_redact: bool,
    /// Let other users, such as a container's, enter the view
    #[arg(long)]
    allow_other: bool,
    /// Return as soon as the view is ready
    #[arg(long)]
    background: bool,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("mount")?;
    let is_daemon = args.background && std::env::var_os(DAEMON).is_some();
    if args.background && !is_daemon {
        return start_daemon();
    }
    // From before the mount, so that no signal can leave it behind.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).context(|| "cannot handle signals")?;
    let Args { read_only, no_redact, allow_other, .. } = args;
    let options =
        MountOptions { read_only, no_redact, allow_other, policy: args.policy.policy, audit_log: args.log.audit_log };
    let mount = Mount::new(&args.source, &args.mountpoint, &options)?;
    print(mount.summary())?;
    if is_daemon {
        detach(&mount).context(|| "cannot go into the background")?;
    }

    // A job in the background shares its terminal with whatever the user starts next.
    let keeping = messages::keep(std::io::stderr().is_terminal() && !job::in_foreground());
    let waiting = signals.handle();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            mount.wait();
            waiting.close();
        });
        signals.forever().next();
        drop(keeping);
        let code = report(&mount);
        // The waiting thread outlives a view that is detached but still in use.
        std::process::exit(code)
    })
}

fn report(mount: &Mount) -> i32 {
    match mount.finish() {
        Ok(_) => {
            mount.print_summary();
            0
        }
        Err(error) => {
            tracing::error!("{error}");
            error.exit_code().into()
        }
    }
}

/// Starts this command again as a daemon, which prints its summary and closes its output when the view is ready.
fn start_daemon() -> Result<ExitCode> {
    let fail = || "cannot start the daemon";
    let mut command = Command::new(std::env::current_exe().context(fail)?);
    command
        .arg0("veilfs")
        .args(std::env::args_os().skip(1))
        .env(DAEMON, "1")
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    let mut daemon = command.spawn().context(fail)?;
    let mut summary = String::new();
    if let Some(mut output) = daemon.stdout.take() {
        output.read_to_string(&mut summary).context(fail)?;
    }
    if summary.is_empty() {
        return Ok(ExitCode::from(daemon.wait().context(fail)?.code().map_or(1, |code| code.max(1) as u8)));
    }
    print(summary.trim_end()).map(|()| ExitCode::SUCCESS)
}

fn detach(mount: &Mount) -> std::io::Result<()> {
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    // An agent may soon be drawing on the terminal. A pipe must close, or whoever reads it would wait for ever.
    rustix::stdio::dup2_stderr(mount.messages())?;
    Ok(rustix::stdio::dup2_stdout(std::fs::File::options().write(true).open("/dev/null")?)?)
}
