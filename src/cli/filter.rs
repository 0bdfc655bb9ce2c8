//! `veilfs filter` copies standard input to standard output and masks the secrets in it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use rustix::event::Timespec;

use super::shared::{LogFlag, PolicyFlag, check_written, open_project};
use crate::audit::{Action, Event, Log, Witness};
use crate::detect::{Engine, Stream};
use crate::error::{Context, Result};
use crate::project::Project;
use crate::text::{count, shown};
use crate::{mask, pump, state};

/// After this long with no input, an unfinished line is taken for a prompt.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// After this much longer, so is its last word.
const STALL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// Only this many alerts are printed. Later ones go to the log, and are counted in a total at the end.
const MAX_PRINTED: usize = 20;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Exit with 1 if anything was masked
    #[arg(long)]
    fail: bool,
    /// The project whose policy and known values apply [default: the current directory]
    #[arg(long, value_name = "DIR")]
    project: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
}

struct Alerts<'a> {
    project: &'a Project,
    engine: &'a Engine,
    /// The log is opened at the first alert, so that a run with none leaves no state behind.
    log: Option<Result<Log>>,
    count: usize,
}

impl Alerts<'_> {
    fn raise(&mut self, rule: &str) {
        self.count += 1;
        if self.count <= MAX_PRINTED {
            tracing::warn!("masked a secret in the output ({})", shown(rule));
        }
        let Self { project, engine, .. } = *self;
        let listened = |log: &Log| log.tell(Arc::new(Witness::new(project)), &project.root);
        if let Ok(log) = self.log.get_or_insert_with(|| Log::open(&project.audit_log, engine.clone()).inspect(listened))
        {
            let (pid, uid) = (std::process::id(), rustix::process::getuid().as_raw());
            let path = Path::new("-");
            log.record(Event { action: Action::Alert, op: "filter", path, rule, pid, uid, command: None });
        }
    }

    fn finish(self) -> Result<usize> {
        if self.count > MAX_PRINTED {
            tracing::warn!("masked {} in all", count(self.count, "secret"));
        }
        self.log.transpose()?.inspect(Log::flush);
        Ok(self.count)
    }
}

fn engine(project: &Project, named: bool) -> Result<Engine> {
    let is_home = std::env::home_dir().is_some_and(|home| state::resolved(&home) == project.root);
    if named || !is_home && project.root.parent().is_some() {
        return mask::engine_for(project);
    }
    // Walking a whole home or machine for known values would hold the output back for minutes.
    tracing::info!("{} is not a project, so only rules apply; name one with --project", shown(&project.root));
    project.policy.redact.engine(crate::backing::random().context(|| "cannot get random bytes")?)
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let project = open_project(args.project.as_deref().unwrap_or(Path::new(".")), &args.policy, Some(&args.log))?;
    let engine = engine(&project, args.project.is_some())?;
    let mut alerts = Alerts { project: &project, engine: &engine, log: None, count: 0 };
    let (mut output, mut written) = (std::io::stdout().lock(), Ok(()));
    let read = pump::mask(rustix::stdio::stdin(), Stream::new(&engine, &[]), [PAUSE, STALL], |masked, rules| {
        written = output.write_all(masked).and_then(|()| output.flush());
        rules.iter().for_each(|rule| alerts.raise(rule));
        written.is_ok()
    });
    read.context(|| "cannot read standard input")?;
    check_written(written)?;
    Ok(if alerts.finish()? > 0 && args.fail { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
