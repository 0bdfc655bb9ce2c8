//! Asks the kernel whether any process has a file open for writing.

use std::fs::File;
use std::os::fd::AsRawFd;

/// `F_SETSIG`, which the libc crate does not name on every target.
const SET_SIGNAL: i32 = 10;

/// The answer for a `file` that is itself open only for reading. It is `None` if the file belongs to another user, or if
/// its filesystem cannot tell.
///
/// A read lease is granted only while there is no writer, so one is taken and given back at once.
pub(crate) fn has_writer(file: &File) -> Option<bool> {
    // SAFETY: these commands take a number and touch no memory, and the descriptor is open.
    let call = |command: i32, number: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, number) } == 0;
    // A writer that comes in between makes the kernel send a signal. The usual one would end this process.
    if !call(SET_SIGNAL, libc::SIGURG) {
        return None;
    }
    if call(libc::F_SETLEASE, libc::F_RDLCK) {
        call(libc::F_SETLEASE, libc::F_UNLCK);
        return Some(false);
    }
    (std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)).then_some(true)
}
