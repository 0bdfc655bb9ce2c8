//! `veilfs task` itself: carries input, masked output, signals and the terminal's size to and from the runner.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::iterator::Signals;

use super::Dispatcher;
use super::protocol::{Control, Listed, Reply, Request, Size, Terminal};
use crate::error::{Context, Error, Result};
use crate::sandbox::{self, Channel, job};

/// Runs a task. `local` is `None` inside a sandbox, whose host starts the runner.
pub(crate) fn call(local: Option<Dispatcher>, name: String, arguments: Vec<OsString>) -> Result<ExitStatus> {
    // To read the terminal from the background would stop this process, and with it a server's output.
    let may_read = !stdin().is_terminal() || job::in_foreground();
    let terminal = stdout().is_terminal().then(|| Terminal {
        size: size(),
        input: may_read && stdin().is_terminal(),
        errors: stderr().is_terminal(),
    });
    converse(local, &Request::Call { name, arguments, terminal }, |runner| {
        let (_, pipes) = receive(runner)?;
        let pipes = pipes.try_into().map_err(|_| Error::failure("the task's runner answered out of turn"))?;
        attend(runner, pipes, may_read, terminal.is_some_and(|terminal| terminal.input))
    })
}

pub(crate) fn list(local: Option<Dispatcher>) -> Result<Vec<Listed>> {
    converse(local, &Request::List, |runner| match receive(runner)?.0 {
        Reply::Tasks(tasks) => Ok(tasks),
        _ => Err(Error::failure("the task's runner answered out of turn")),
    })
}

fn converse<T>(local: Option<Dispatcher>, request: &Request, talk: impl FnOnce(&Channel) -> Result<T>) -> Result<T> {
    std::thread::scope(|scope| {
        let runner = match local {
            Some(dispatcher) => {
                let (ours, theirs) = Channel::pair().context(|| "cannot start the task")?;
                scope.spawn(move || dispatcher.serve(theirs, None));
                ours
            }
            None => sandbox::ask_for_task()?,
        };
        // If nobody listens, the reply says so.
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

fn attend(runner: &Channel, [input, output, errors]: [OwnedFd; 3], may_read: bool, raw: bool) -> Result<ExitStatus> {
    let asked_to_stop = Arc::new(AtomicBool::new(false));
    let mut signals = signal_hook::flag::register(libc::SIGTSTP, asked_to_stop.clone())
        .and_then(|_| Signals::new(job::PASSED_ON.into_iter().chain([libc::SIGWINCH])))
        .context(|| "cannot catch signals")?;
    let catching = signals.handle();
    let mut mode = RawMode::enter(raw);
    if may_read {
        // Never joined: it may wait for input for ever.
        std::thread::spawn(move || carry(stdin(), input.as_fd()));
    }
    let status = std::thread::scope(|scope| {
        scope.spawn(move || carry(output.as_fd(), stdout()));
        scope.spawn(move || carry(errors.as_fd(), stderr()));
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
                    job::stop_like(ExitStatus::from_raw(status), asked_to_stop.swap(false, Ordering::Relaxed));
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

/// Copies until either side closes. `io::copy` would splice, which holds the pipe's lock while it waits for input.
pub(super) fn carry(from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    let (mut from, mut to) = (File::from(from.try_clone_to_owned()?), File::from(to.try_clone_to_owned()?));
    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = patiently(&mut from, rustix::event::PollFlags::IN, |from| from.read(&mut buffer))?;
        if length == 0 {
            return Ok(());
        }
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            rest = &rest[patiently(&mut to, rustix::event::PollFlags::OUT, |to| to.write(rest))?..];
        }
    }
}

/// Node leaves the descriptors that it shares with its children non-blocking.
fn patiently(
    file: &mut File,
    ready: rustix::event::PollFlags,
    mut transfer: impl FnMut(&mut File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(file) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                let _ = rustix::event::poll(&mut [rustix::event::PollFd::new(file, ready)], None);
            }
            result => return result,
        }
    }
}

fn size() -> Size {
    termios::tcgetwinsize(stdout())
        .map_or(Size { rows: 24, columns: 80 }, |size| Size { rows: size.ws_row, columns: size.ws_col })
}

/// While it lasts, the task's own terminal does the echoing and line editing.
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
