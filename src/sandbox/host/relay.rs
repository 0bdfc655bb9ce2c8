//! Puts a pipe between the command and a file that the user has redirected to it, on a kernel that needs that.
//!
//! A process can open one of its descriptors anew through /proc, with other rights. So it could overwrite the file that
//! is its input, or read the log that its output is appended to. Landlock prevents both from Linux 6.2 on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use landlock::AccessFs;
use rustix::fs::FileType;

use crate::pump;
use crate::sandbox::Kernel;

/// The threads that copy the command's output to files. Dropping this waits until every pipe has been closed and
/// all output is in its file.
pub(super) struct Relays(Vec<JoinHandle<()>>);

impl Relays {
    /// Returns the descriptors that the command gets in place of `standard`.
    pub fn start(standard: [BorrowedFd; 3], kernel: &Kernel) -> io::Result<(Self, Vec<OwnedFd>)> {
        let files = standard.map(|fd| {
            let stat = rustix::fs::fstat(fd).ok().filter(|_| !kernel.rights().contains(AccessFs::Truncate))?;
            (FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile).then_some((stat.st_dev, stat.st_ino))
        });
        let (mut threads, mut given) = (Vec::new(), Vec::<OwnedFd>::new());
        for (number, fd) in standard.into_iter().enumerate() {
            let fd = fd.try_clone_to_owned()?;
            let is_input = number == 0;
            // An older Landlock lets any file be truncated, but it does keep an output from being read.
            if files[number].is_none() || !is_input && !kernel.rights().is_empty() {
                given.push(fd);
            } else if number == 2 && files[1] == files[2] {
                // With one pipe for both, output and errors keep their order.
                given.push(given[1].try_clone()?);
            } else {
                let (reader, writer) = io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?;
                let (from, to, theirs) = if is_input { (fd, writer, reader) } else { (reader, fd, writer) };
                let copy = move || match pump::copy(from.as_fd(), to.as_fd()) {
                    Ok(()) | Err(rustix::io::Errno::PIPE) => {}
                    Err(cause) => tracing::error!("cannot pass on the command's input or output: {cause}"),
                };
                let thread = std::thread::Builder::new().name("relay".into()).spawn(copy)?;
                threads.extend((!is_input).then_some(thread));
                given.push(theirs);
            }
        }
        Ok((Self(threads), given))
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
