//! `veilfs filter`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::shared::{LogFlag, PolicyFlag, open_project};
use crate::audit::{Action, Event, Log};
use crate::detect::{Engine, Stream};
use crate::error::{Context, Result};
use crate::project::Project;
use crate::text::{count, shown};
use crate::{mask, state};

/// After this long with no input, an unfinished line is taken for a prompt.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// Later alerts go only to the log, and into a total at the end.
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
    /// Opened at the first alert, so that a clean run leaves no state behind.
    log: Option<Result<Log>>,
    count: usize,
}

impl Alerts<'_> {
    fn raise(&mut self, rule: &str) {
        self.count += 1;
        if self.count <= MAX_PRINTED {
            tracing::warn!("masked a secret in the output ({})", shown(rule));
        }
        if let Ok(log) = self.log.get_or_insert_with(|| Log::open(&self.project.audit_log, self.engine.clone())) {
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

enum Input {
    Bytes(usize),
    Pause,
    End,
}

/// Waits for input; `patient` says to do so without a limit.
fn next(buffer: &mut [u8], patient: bool) -> Result<Input, Errno> {
    let input = rustix::stdio::stdin();
    let mut waited = [PollFd::new(&input, PollFlags::IN)];
    if rustix::io::retry_on_intr(|| poll(&mut waited, (!patient).then_some(&PAUSE)))? == 0 {
        return Ok(Input::Pause);
    }
    match rustix::io::read(input, buffer) {
        Ok(0) => Ok(Input::End),
        Err(Errno::AGAIN | Errno::INTR) => Ok(Input::Bytes(0)),
        other => other.map(Input::Bytes),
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
    let (mut stream, mut output) = (Stream::new(&engine, &[]), std::io::stdout().lock());
    let (mut buffer, mut masked) = (vec![0; 256 << 10], Vec::new());
    let mut input = Input::Pause;
    while !matches!(input, Input::End) {
        input = next(&mut buffer, matches!(input, Input::Pause)).context(|| "cannot read standard input")?;
        masked.clear();
        match input {
            Input::Bytes(len) => stream.push(&buffer[..len], &mut masked),
            Input::Pause => stream.idle(&mut masked),
            Input::End => stream.finish(&mut masked),
        }
        let written = output.write_all(&masked).and_then(|()| output.flush());
        stream.take_alerts().iter().for_each(|rule| alerts.raise(rule));
        match written {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => break,
            written => written.context(|| "cannot write to standard output")?,
        }
    }
    Ok(if alerts.finish()? > 0 && args.fail { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
