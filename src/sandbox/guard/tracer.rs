//! Starts the agent under ptrace, and handles each stop of the processes that are traced.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use bstr::ByteSlice;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use rustix::fs::StatVfsMountFlags;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::judge::{Judge, Refusal, Verdict};
use super::program::Program;
use super::report::Report;
use super::{Rules, filter};
use crate::error::{Context, Error, Result};
use crate::sys::trace::{self, Resume};
use crate::text::{shown, shown_bytes};

/// What shells return for a command that exists and cannot be run.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const SYSTEM_CALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// A refusal's message repeats an argument only if it has at most this many bytes.
const QUOTED: usize = 16;

/// The next step in ending a refused program.
///
/// Such a program never gets to make a system call of its own. The tracer turns its first call into a write of the
/// message, and its second into an exit. So it fails like any other command, and if its standard error is a full pipe,
/// the program waits and the tracer does not.
enum Ending {
    Tell(String),
    Exit,
    Kill,
}

/// The tracer of an agent. When its process dies, the kernel kills all that it traces.
pub(crate) struct Guard {
    pub agent: Pid,
    /// Whether the next program that the agent's process executes is still part of the command that the user gave.
    launching: bool,
    /// Whether the agent's process has executed an allowed command, and so is no longer traced.
    released: bool,
    judge: Judge,
    endings: FxHashMap<Pid, Ending>,
    reports: File,
}

impl Guard {
    /// Starts `command`. All later calls must come from this thread, and nothing else may wait for children.
    pub fn spawn(mut command: Command, rules: Rules, reports: OwnedFd) -> Result<Self> {
        let failed = || "cannot enforce the command list";
        if !rustix::fs::statvfs("/proc").context(failed)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Err(Error::failure(format!("{}: /proc is writable, and so is each process's memory", failed())));
        }
        let judge = Judge::new(rules)?;
        let filters = filter::programs().context(failed)?;
        let (mut ours, mut theirs) = UnixStream::pair().context(failed)?;
        let agent = trace::fork(|| {
            let mut prepare = || -> io::Result<()> {
                // Init has made itself undumpable so that it cannot be traced. This child inherits that, and must undo
                // it.
                set_dumpable_behavior(DumpableBehavior::Dumpable)?;
                theirs.write_all(&[0])?;
                theirs.read_exact(&mut [0])?;
                filters.iter().try_for_each(|filter| seccompiler::apply_filter(filter)).map_err(io::Error::other)
            };
            let cause = prepare().err().unwrap_or_else(|| command.exec());
            report_failed_start(&command, &cause)
        })
        .context(failed)?;
        drop(theirs);
        let options = Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_EXITKILL;
        let mut attach = || -> io::Result<()> {
            ours.read_exact(&mut [0])?;
            ptrace::seize(agent, options)?;
            ours.write_all(&[0])
        };
        if let Err(cause) = attach() {
            let _ = kill(agent, Signal::SIGKILL);
            return Err(Error::failure(format!(
                "{}: ptrace: {cause}; a debugger, a container's seccomp profile or kernel.yama.ptrace_scope \
                 = 3 prevents it",
                failed()
            )));
        }
        let endings = FxHashMap::default();
        Ok(Self { agent, launching: true, released: false, judge, endings, reports: reports.into() })
    }

    /// Handles every pending stop and reaps orphans. Returns the agent's status if it has ended or stopped, or `None`
    /// if there is nothing to do until the next SIGCHLD.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        while let Some((thread, status)) = trace::next_change().context(|| "cannot wait for the agent")? {
            let is_agent = thread == self.agent;
            let Some(signal) = status.stopped_signal().filter(|_| !(is_agent && self.released)) else {
                self.endings.remove(&thread);
                if is_agent {
                    return Ok(Some(status));
                }
                continue;
            };
            let event = status.into_raw() >> 16;
            let job_stop = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
            let (how, signal_to_deliver) = match event {
                _ if job_stop => (Resume::StayStopped, 0),
                libc::PTRACE_EVENT_EXEC => (self.on_exec(thread), 0),
                0 if signal == SYSTEM_CALL_STOP => (self.on_system_call(thread), 0),
                0 => (self.onward(thread), signal),
                _ => (self.onward(thread), 0),
            };
            // This fails for a thread that was just killed, and for an untraced orphan that was stopped.
            let _ = trace::resume(thread, how, signal_to_deliver);
            if job_stop && is_agent {
                return Ok(Some(ExitStatus::from_raw(status.into_raw() & 0xffff)));
            }
        }
        Ok(None)
    }

    /// Returns how to resume `thread`. One that is being ended must stop again at its next system call.
    fn onward(&self, thread: Pid) -> Resume {
        if self.endings.contains_key(&thread) { Resume::UntilSystemCall } else { Resume::Run }
    }

    fn on_exec(&mut self, process: Pid) -> Resume {
        let mut program = Program::of(process);
        if process == self.agent && self.launching {
            self.launching = program.is_ok_and(|program| self.judge.admit_agent(&program));
            return Resume::Run;
        }
        let refused = |reason| {
            let line = std::fs::read(format!("/proc/{process}/comm")).unwrap_or_default().trim_ascii().to_vec();
            Verdict::Refused(Refusal { line, reason })
        };
        let verdict = match program.as_mut().map(|it| (self.judge.take_helpers_off(it), self.judge.judge(it))) {
            // A program that stays traced may keep the helpers, since whatever it starts is judged.
            Ok((changes, Verdict::Free)) => match change_environment(process, &changes) {
                Ok(()) => Verdict::Free,
                Err(cause) => refused(format!("cannot take the agent's helpers off its PATH: {cause}")),
            },
            Ok((_, verdict)) => verdict,
            // Either the process was killed a moment ago, or its program file may be executed but not read.
            Err(cause) => refused(format!("cannot tell which program it is: {cause}")),
        };
        match verdict {
            Verdict::Supervised => Resume::Run,
            Verdict::Free => {
                self.released |= process == self.agent;
                Resume::Untraced
            }
            Verdict::Refused(Refusal { line, reason }) => {
                self.endings.insert(process, Ending::Tell(message(&line, &reason)));
                let program = program.map_or(line.clone(), |program| program.path.into_os_string().into_vec());
                let report = Report { program, line };
                if let Err(cause) = report.send(&mut self.reports) {
                    tracing::warn!("cannot log a refused command: {cause}");
                }
                Resume::UntilSystemCall
            }
        }
    }

    fn on_system_call(&mut self, process: Pid) -> Resume {
        if self.end(process).is_err() {
            // If a process is killed as it enters a system call, the kernel does not make the call.
            let _ = kill(process, Signal::SIGKILL);
        }
        Resume::UntilSystemCall
    }

    /// Takes the next step in ending a refused process, which is stopped at a system call.
    fn end(&mut self, process: Pid) -> io::Result<()> {
        if !trace::entering_system_call(process)? {
            return Ok(());
        }
        match self.endings.insert(process, Ending::Kill) {
            Some(Ending::Tell(message)) => {
                self.endings.insert(process, Ending::Exit);
                let at = trace::stack_pointer(process)?.wrapping_sub(message.len() as u64);
                let place = RemoteIoVec { base: at as usize, len: message.len() };
                let written = process_vm_writev(process, &[IoSlice::new(message.as_bytes())], &[place])?;
                trace::replace_system_call(process, libc::SYS_write, [2, at, written as u64])
            }
            Some(Ending::Exit) => trace::replace_system_call(process, libc::SYS_exit_group, [CANNOT_RUN as u64, 0, 0]),
            // An inherited seccomp filter can make even the exit fail.
            Some(Ending::Kill) | None => Err(ErrorKind::PermissionDenied.into()),
        }
    }
}

/// Writes each of `changes` at its offset in the environment of a process that has not yet run.
fn change_environment(process: Pid, changes: &[(usize, Vec<u8>)]) -> io::Result<()> {
    for (offset, bytes) in changes {
        // The environment's address is field 50, and field 3 is the first after the program's name.
        let stat = std::fs::read(format!("/proc/{process}/stat"))?;
        let field = stat.rsplit_str(") ").next().and_then(|fields| fields.fields().nth(50 - 3)?.to_str().ok());
        let start: usize = field.and_then(|field| field.parse().ok()).ok_or(ErrorKind::InvalidData)?;
        let place = RemoteIoVec { base: start + offset, len: bytes.len() };
        if process_vm_writev(process, &[IoSlice::new(bytes)], &[place])? < bytes.len() {
            return Err(ErrorKind::WriteZero.into());
        }
    }
    Ok(())
}

/// Tells the user why `command` could not be started, and returns the exit code that a shell would give.
pub(crate) fn report_failed_start(command: &Command, cause: &io::Error) -> i32 {
    let missing = cause.kind() == ErrorKind::NotFound;
    let fix = if missing { "; if it is installed, add its directory to [sandbox] read" } else { "" };
    tracing::error!("cannot start {} in the sandbox: {cause}{fix}", shown(command.get_program()));
    if missing { NOT_FOUND } else { CANNOT_RUN }
}

/// Words a refusal. The tracer has no means to mask secrets in a command line, so it repeats only the program's name,
/// and the first argument if that is a short word.
fn message(line: &[u8], reason: &str) -> String {
    let mut words = line.split(|&byte| byte == b' ').peekable();
    let is_plain = |word: &&[u8]| word.len() <= QUOTED && !word.iter().any(|byte| b"'=:@".contains(byte));
    let name = words.next().map(|name| &name[..name.len().min(libc::NAME_MAX as usize)]);
    let said = shown_bytes(&bstr::join(" ", name.into_iter().chain(words.next_if(is_plain))));
    format!("veilfs: refused `{said}{}`: {reason}\n", if words.peek().is_some() { " …" } else { "" })
}
