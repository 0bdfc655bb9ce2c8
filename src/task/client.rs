//! The client, which is the `veilfs task` process that the user or the agent starts.
//!
//! It sends the runner its request, its input, its signals and its terminal's size, and prints the masked output that
//! comes back.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

use super::Dispatcher;
use super::protocol::{Control, Listed, Reply, Request, Size, Terminal};
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::pump;
use crate::sandbox::{self, job};

/// Runs a task and returns its exit status. Outside a sandbox, `local` starts the runner. Inside one it is `None`, and
/// the sandbox's host starts the runner.
pub(crate) fn call(local: Option<Dispatcher>, name: String, arguments: Vec<OsString>) -> Result<ExitStatus> {
    // A background process that reads the terminal is stopped, which would also hold up the output of a server.
    let may_read = !stdin().is_terminal() || job::in_foreground();
    let terminal = stdout().is_terminal().then(|| Terminal {
        size: size(),
        input: may_read && stdin().is_terminal(),
        errors: stderr().is_terminal(),
    });
    with_runner(local, &Request::Call { name, arguments, terminal }, |runner| {
        let (_, pipes) = receive(runner)?;
        let pipes = pipes.try_into().map_err(|_| Error::failure("the task's runner answered out of turn"))?;
        relay(runner, pipes, may_read, terminal.is_some_and(|terminal| terminal.input))
    })
}

pub(crate) fn list(local: Option<Dispatcher>) -> Result<Vec<Listed>> {
    with_runner(local, &Request::List, |runner| match receive(runner)?.0 {
        Reply::Tasks(tasks) => Ok(tasks),
        _ => Err(Error::failure("the task's runner answered out of turn")),
    })
}

/// Has a runner started, sends it `request`, and lets `talk` handle the rest of the conversation.
fn with_runner<T>(local: Option<Dispatcher>, request: &Request, talk: impl FnOnce(&Channel) -> Result<T>) -> Result<T> {
    std::thread::scope(|scope| {
        let runner = match local {
            Some(dispatcher) => {
                let (ours, theirs) = Channel::pair().context(|| "cannot start the task")?;
                scope.spawn(move || dispatcher.serve_alone(theirs));
                ours
            }
            None => sandbox::ask_for_task()?,
        };
        // If this fails, so does receiving the reply, which gives the better message.
        let _ = runner.send(request, &[]);
        talk(&runner)
    })
}

fn receive(runner: &Channel) -> Result<(Reply, Vec<OwnedFd>)> {
    match runner.receive() {
        Ok((Reply::Failed { message, usage: true }, _)) => Err(Error::usage(message)),
        Ok((Reply::Failed { message, .. }, _)) => Err(Error::failure(message)),
        Ok(reply) => Ok(reply),
        Err(_) => Err(Error::failure("the task's runner has gone (a task cannot start tasks, and 64 may run at once)")),
    }
}

fn relay(runner: &Channel, [input, output, errors]: [OwnedFd; 3], may_read: bool, raw: bool) -> Result<ExitStatus> {
    let (mut signals, asked_to_stop) = job::catch_signals(Some(libc::SIGWINCH))?;
    let catching = signals.handle();
    let mut mode = RawMode::enter(raw);
    if may_read {
        // This thread is never joined, because it may wait for input for ever.
        std::thread::spawn(move || pump::copy(stdin(), input.as_fd()));
    }
    let status = std::thread::scope(|scope| {
        scope.spawn(move || pump::copy(output.as_fd(), stdout()));
        scope.spawn(move || pump::copy(errors.as_fd(), stderr()));
        scope.spawn(|| {
            for signal in &mut signals {
                let control = if signal == libc::SIGWINCH { Control::Resize(size()) } else { Control::Signal(signal) };
                let _ = runner.send(&control, &[]);
            }
        });
        let status = loop {
            match receive(runner) {
                Ok((Reply::Status(status), _)) if ExitStatus::from_raw(status).stopped_signal().is_some() => {
                    drop(mode.take());
                    job::stop_like(ExitStatus::from_raw(status), &asked_to_stop);
                    mode = RawMode::enter(raw && job::in_foreground());
                }
                Ok((Reply::Status(status), _)) => break Ok(ExitStatus::from_raw(status)),
                Ok((Reply::Warning(warning), _)) => tracing::warn!("{warning}"),
                Ok(_) => {}
                Err(error) => break Err(error),
            }
        };
        catching.close();
        status
    });
    drop(mode);
    status
}

fn size() -> Size {
    termios::tcgetwinsize(stdout())
        .map_or(Size { rows: 24, columns: 80 }, |size| Size { rows: size.ws_row, columns: size.ws_col })
}

/// Holds the client's terminal in raw mode, so that the task's own terminal does the echoing and line editing. Dropping
/// it restores the mode that it holds.
struct RawMode(Termios);

impl RawMode {
    fn enter(wanted: bool) -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok().filter(|_| wanted)?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
