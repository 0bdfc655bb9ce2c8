//! A task's standard descriptors. The task never gets one of its caller's: all that it prints passes the mask.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use super::protocol::{Size, Terminal};
use crate::detect::Stream;

/// How long output must pause before the mask lets go of what cannot be the start of a secret.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

pub(super) struct Streams {
    /// Input, output and errors as the task has them.
    pub task: [OwnedFd; 3],
    /// The same as the client has them.
    pub client: [OwnedFd; 3],
    pub outputs: Vec<Output>,
    /// The master side of the task's terminal.
    pub terminal: Option<OwnedFd>,
}

pub(super) struct Output {
    from: File,
    to: File,
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

impl Streams {
    pub fn open(wanted: Option<Terminal>, takes_input: bool) -> io::Result<Self> {
        let terminal = wanted.map(open_terminal).transpose()?;
        let (mut input, client_input) = pipe()?;
        let mut outputs = Vec::new();
        let mut output = |from: Option<OwnedFd>| -> io::Result<(Option<OwnedFd>, OwnedFd)> {
            let (client, to) = pipe()?;
            let (from, task) = match from {
                Some(from) => (from, None),
                None => pipe().map(|(from, task)| (from, Some(task)))?,
            };
            outputs.push(Output { from: from.into(), to: to.into() });
            Ok((task, client))
        };
        let (piped_output, client_output) =
            output(terminal.as_ref().map(|(master, _)| master.try_clone()).transpose()?)?;
        let (piped_errors, client_errors) = output(None)?;
        let piped_errors = piped_errors.filter(|_| !wanted.is_some_and(|terminal| terminal.errors));
        let (master, slave) = terminal.unzip();
        let or_terminal = |piped: Option<OwnedFd>| match (piped, &slave) {
            (Some(piped), _) => Ok(piped),
            (None, Some(slave)) => slave.try_clone(),
            (None, None) => Err(io::ErrorKind::NotFound.into()),
        };
        if !takes_input {
            input = File::open("/dev/null")?.into();
        }
        if let Some(master) = master.as_ref().filter(|_| takes_input && wanted.is_some_and(|terminal| terminal.input)) {
            let (keys, master) = (std::mem::replace(&mut input, or_terminal(None)?), master.try_clone()?);
            std::thread::spawn(move || super::client::carry(keys.as_fd(), master.as_fd()));
        }
        Ok(Self {
            task: [input, or_terminal(piped_output)?, or_terminal(piped_errors)?],
            client: [client_input, client_output, client_errors],
            outputs,
            terminal: master,
        })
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
    let _ = termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

impl Output {
    /// Copies through `mask` until either side closes, and calls `alert` with the rule of each secret.
    pub fn pump(mut self, mut mask: Stream, alert: impl Fn(Arc<str>)) {
        let mut buffer = zeroize::Zeroizing::new(vec![0; 64 << 10]);
        let mut masked = Vec::new();
        let mut holding = false;
        loop {
            let mut ready = [PollFd::new(&self.from, PollFlags::IN)];
            let paused = holding && rustix::event::poll(&mut ready, Some(&PAUSE)) == Ok(0);
            holding = !paused;
            let mut ended = false;
            if paused {
                mask.idle(&mut masked);
            } else {
                match self.from.read(&mut buffer) {
                    Ok(length @ 1..) => mask.push(&buffer[..length], &mut masked),
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    // A terminal ends with EIO.
                    _ => {
                        mask.finish(&mut masked);
                        ended = true;
                    }
                }
            }
            mask.take_alerts().into_iter().for_each(&alert);
            if self.to.write_all(&masked).is_err() || ended {
                return;
            }
            masked.clear();
        }
    }
}
