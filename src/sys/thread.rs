//! Gives a thread a descriptor table of its own.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::thread::JoinHandle;

use nix::errno::Errno;

/// Runs `work` on a new thread that holds none of the process's descriptors, except that it has each of `kept` under
/// the number that is given with it.
///
/// A thread that waits on this process's own FUSE mount cannot be killed. If it shared the descriptor from which
/// requests are read, those requests would outlive a kill -9, and the thread would wait for ever.
///
/// `work` must use no other descriptor of the process, and must close only those that it opens itself.
pub(crate) fn spawn_with_descriptors(
    name: &str,
    kept: &[(BorrowedFd, RawFd)],
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let kept: Vec<(RawFd, RawFd)> = kept.iter().map(|(fd, number)| (fd.as_raw_fd(), *number)).collect();
    let (report, separated) = std::sync::mpsc::channel();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        // A signal handler writes to a descriptor, which this thread will not have.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        let separation = separate(&kept);
        let _ = report.send(separation);
        if separation.is_ok() {
            // The standard three stay taken, so that a panic's message cannot land in a file.
            let _standard = [(); 3].map(|()| std::fs::File::open("/dev/null"));
            work();
        }
    })?;
    separated.recv().map_err(io::Error::other)??;
    Ok(thread)
}

fn separate(kept: &[(RawFd, RawFd)]) -> nix::Result<()> {
    let unneeded = kept.iter().map(|&(fd, number)| fd.max(number) + 1).max().unwrap_or(0);
    // SAFETY: with CLOSE_RANGE_UNSHARE this thread gets a copy of the table, and only that copy is changed from here
    // on. So every other thread's descriptors stay valid, and this one has none yet.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_close_range, unneeded, u32::MAX, libc::CLOSE_RANGE_UNSHARE))?;
        for &(fd, number) in kept {
            Errno::result(libc::dup2(fd, number))?;
        }
        close_all_but(kept.iter().map(|&(_, number)| number));
    }
    Ok(())
}

/// Closes every descriptor of the calling thread's table that is not `kept`. It does not allocate.
///
/// # Safety
/// Nothing that runs with this table may use or close those descriptors afterwards.
pub(super) unsafe fn close_all_but(kept: impl Iterator<Item = RawFd> + Clone) {
    // SAFETY: it takes no pointer, and the caller has given the descriptors up.
    let close = |first: RawFd, last: RawFd| unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    let mut first = 0;
    while let Some(next) = kept.clone().filter(|&fd| fd >= first).min() {
        if next > first {
            close(first, next - 1);
        }
        first = next + 1;
    }
    close(first, RawFd::MAX);
}
