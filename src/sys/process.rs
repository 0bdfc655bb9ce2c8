//! Calls that create and shape the processes of a sandbox.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SigSet;
use rustix::mount::MountAttrFlags;
use rustix::process::{Pid, Signal};

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Forks a process that has a single thread. The parent gets the child's id.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the process has more than one thread"));
    }
    // SAFETY: with one thread, no lock is held in the child's copy of memory.
    let pid = unsafe { libc::fork() };
    checked(pid.into())?;
    Ok(Pid::from_raw(pid))
}

/// Keeps every inherited descriptor but the standard three from the programs that this process starts.
pub(crate) fn close_inherited_on_exec() -> io::Result<()> {
    // SAFETY: it takes no pointer, and sets a flag without closing anything.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }).map(drop)
}

/// Adds `flags` to a mount, and to those below it if `recursive`.
pub(crate) fn restrict_mount(mount: BorrowedFd, flags: MountAttrFlags, recursive: bool) -> io::Result<()> {
    let attr = libc::mount_attr { attr_set: flags.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let how = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and `attr` outlive the call, and the size is `attr`'s own.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), how, &attr, size_of_val(&attr))
    })
    .map(drop)
}

/// The version of Landlock that the kernel offers, or 0.
pub(crate) fn landlock_version() -> u32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel wants a null pointer and reads nothing.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0, ASK_VERSION) };
    version.try_into().unwrap_or(0)
}

/// Starts `command` with no signal blocked. With `terminal`, its process group first becomes the foreground of the
/// terminal on that standard descriptor, which needs SIGTTOU to be blocked still.
pub(crate) fn unblock_signals(command: &mut Command, terminal: Option<BorrowedFd<'static>>) {
    let hook = move || {
        if let Some(terminal) = terminal {
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the hook makes system calls only, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
}

/// Has the kernel kill `command` when the thread that starts it ends.
pub(crate) fn die_with_parent(command: &mut Command) {
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}
