//! Copies bytes from one descriptor to another as they arrive, with or without masking them on the way.
//!
//! `veilfs filter` and a task's runner mask a program's output with [`mask`]. A task's client and its runner pass on
//! the task's input and its masked output with [`copy`].

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, read, retry_on_intr, write};

use crate::detect::Stream;

/// Copies until either side closes. `io::copy` would use splice, which holds the pipe's lock while it waits for input.
pub(crate) fn copy(from: BorrowedFd, to: BorrowedFd) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = when_ready(from, PollFlags::IN, || read(from, &mut buffer[..]))? {
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            rest = &rest[when_ready(to, PollFlags::OUT, || write(to, rest))?..];
        }
    }
    Ok(())
}

/// Repeats `transfer` until `fd` is ready for it. Node leaves the descriptors that it shares with its children
/// non-blocking, so a transfer does not always wait by itself.
fn when_ready(fd: BorrowedFd, ready: PollFlags, mut transfer: impl FnMut() -> Result<usize>) -> Result<usize> {
    loop {
        match transfer() {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&fd, ready)], None),
            result => return result,
        }
    }
}

/// Reads `from` to its end and masks it. `emit` gets each masked piece with the rules of the secrets in it, and returns
/// whether to go on. When no input has come for the first of `pauses`, an unfinished line is emitted too, since it may be a
/// prompt. Its last word waits for the second.
pub(crate) fn mask(
    from: BorrowedFd,
    mut stream: Stream,
    pauses: [Timespec; 2],
    mut emit: impl FnMut(&[u8], Vec<Arc<str>>) -> bool,
) -> Result<()> {
    let (mut buffer, mut masked) = (zeroize::Zeroizing::new(vec![0; 256 << 10]), Vec::new());
    let mut passed = pauses.len();
    loop {
        // After both pauses there is nothing more to release, so the next wait has no time limit.
        let paused = retry_on_intr(|| poll(&mut [PollFd::new(&from, PollFlags::IN)], pauses.get(passed)))? == 0;
        passed = if paused { passed + 1 } else { 0 };
        masked.clear();
        match (!paused).then(|| read(from, &mut buffer[..])) {
            None if passed == 1 => stream.idle(&mut masked),
            None => stream.stalled(&mut masked),
            Some(Ok(length @ 1..)) => stream.push(&buffer[..length], &mut masked),
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            // A terminal reports its end as EIO.
            Some(end @ (Ok(0) | Err(Errno::IO))) => {
                stream.finish(&mut masked);
                emit(&masked, stream.take_alerts());
                return end.map(drop);
            }
            Some(Err(cause)) => return Err(cause),
        }
        if !emit(&masked, stream.take_alerts()) {
            return Ok(());
        }
    }
}
