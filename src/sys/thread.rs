//! Gives a thread a descriptor table of its own.

/// Runs `work` on a new thread that holds none of the process's descriptors.
///
/// A thread that waits on this process's own FUSE mount cannot be killed. If it shared the descriptor of /dev/fuse,
/// the connection would outlive a kill -9, and the thread would wait for ever.
///
/// `work` must use and drop only descriptors that it opens itself. The crate's one caller passes paths and a channel.
pub(crate) fn spawn_without_descriptors(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        // A signal handler writes to a descriptor, which this thread will not have.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        // SAFETY: with CLOSE_RANGE_UNSHARE only this thread's new copy of the table is closed, so every other thread's
        // descriptors stay valid, and this one has none yet.
        if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } == 0 {
            // The standard three stay taken, so that a panic's message cannot land in a file.
            let _standard = [(); 3].map(|()| std::fs::File::open("/dev/null"));
            work();
        }
    });
    thread.map(drop)
}
