//! Creates a task's standard input, output and errors.
//!
//! The task never gets a descriptor of its caller's. It writes to pipes or to a terminal that the runner reads, and the
//! runner writes the masked text to other pipes that the client reads.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use super::protocol::{Size, Terminal};
use crate::detect::Stream;
use crate::pump;

/// When the output pauses for this long, an unfinished line is passed on, unless it could be the start of a secret.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// A last word that looks like an ordinary one is held back for this long.
const STALL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// On a terminal at which someone types, that word is mostly their own, and they are waiting to see it.
const STALL_WHEN_TYPING: Timespec = Timespec { tv_sec: 0, tv_nsec: 30_000_000 };

pub(super) struct Streams {
    /// The task's ends of its input, output and errors.
    pub task: [OwnedFd; 3],
    /// The client's ends of the same three.
    pub client: [OwnedFd; 3],
    pub outputs: [Output; 2],
    /// The master side of the task's terminal.
    pub terminal: Option<OwnedFd>,
}

pub(super) struct Output {
    from: OwnedFd,
    to: File,
    stall: Timespec,
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

impl Streams {
    pub fn open(wanted: Option<Terminal>, takes_input: bool) -> io::Result<Self> {
        let (master, slave) = wanted.map(open_terminal).transpose()?.unzip();
        let (mut input, client_input) = pipe()?;
        let ((client_output, masked_output), (client_errors, masked_errors)) = (pipe()?, pipe()?);
        let ((mut raw_output, mut output), (raw_errors, mut errors)) = (pipe()?, pipe()?);
        if !takes_input {
            input = File::open("/dev/null")?.into();
        }
        // The task's terminal takes the place of each pipe for which the client has a terminal.
        if let (Some(wanted), Some(master), Some(slave)) = (wanted, &master, slave) {
            (raw_output, output) = (master.try_clone()?, slave);
            if wanted.errors {
                errors = output.try_clone()?;
            }
            if takes_input && wanted.input {
                let (keys, master) = (std::mem::replace(&mut input, output.try_clone()?), master.try_clone()?);
                std::thread::spawn(move || pump::copy(keys.as_fd(), master.as_fd()));
            }
        }
        let outputs = [(raw_output, masked_output), (raw_errors, masked_errors)];
        let stall = if takes_input && wanted.is_some_and(|it| it.input) { STALL_WHEN_TYPING } else { STALL };
        let outputs = outputs.map(|(from, to)| Output { from, to: to.into(), stall });
        let (task, client) = ([input, output, errors], [client_input, client_output, client_errors]);
        Ok(Self { task, client, outputs, terminal: master })
    }
}

fn open_terminal(wanted: Terminal) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    resize(&master, wanted.size);
    if !wanted.input {
        // The client's terminal is not raw, so it turns \n into \r\n itself.
        let mut mode = termios::tcgetattr(&slave)?;
        mode.output_modes.remove(OutputModes::OPOST);
        termios::tcsetattr(&slave, OptionalActions::Now, &mode)?;
    }
    Ok((master, slave))
}

pub(super) fn resize(terminal: &OwnedFd, size: Size) {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = termios::tcsetwinsize(terminal, size);
}

impl Output {
    /// Copies through `mask` until either side closes, and calls `alert` with the rule of each secret.
    pub fn pump(mut self, mask: Stream, alert: impl Fn(Arc<str>)) {
        let _ = pump::mask(self.from.as_fd(), mask, [PAUSE, self.stall], |masked, rules| {
            rules.into_iter().for_each(&alert);
            self.to.write_all(masked).is_ok()
        });
    }
}
