//! Wraps the system calls that create the processes of a sandbox and set up their namespaces.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::{Pid, Signal};

/// Returns this process's user id and group id.
pub(crate) fn ids() -> (u32, u32) {
    (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw())
}

/// Gives this process the ids `inside` in the user namespace that it has just created. `outside` must be what [`ids`]
/// returned before the namespace was created.
pub(crate) fn map_ids(inside: (u32, u32), outside: (u32, u32)) -> io::Result<()> {
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{} {} 1", inside.0, outside.0))?;
    std::fs::write("/proc/self/gid_map", format!("{} {} 1", inside.1, outside.1))
}

/// Keeps whatever is mounted in this mount namespace from now on from showing up in any other.
pub(crate) fn make_mounts_private() -> io::Result<()> {
    Ok(rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Forks this process, which must have a single thread. The parent gets the child's id, and the child gets `None`.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("the process has more than one thread"));
    }
    // SAFETY: with one thread, no lock is held in the child's copy of memory.
    Ok(Pid::from_raw(Errno::result(unsafe { libc::fork() })?))
}

/// Forks a child that runs `work` and exits. It has a session of its own, and no descriptor other than `kept`.
///
/// This process may have other threads, whose locks stay held in the child. So `work` must make system calls only, and
/// neither allocate nor lock.
pub(crate) fn fork_to(kept: &[BorrowedFd], work: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: the child makes system calls only, and never returns to the caller.
    if let Some(child) = Pid::from_raw(Errno::result(unsafe { libc::fork() })?) {
        return Ok(child);
    }
    // SAFETY: the child exits before anything that owns one of the other descriptors is used or dropped.
    unsafe { super::thread::close_all_but(kept.iter().map(AsRawFd::as_raw_fd)) };
    let _ = (SigSet::all().thread_block(), rustix::process::setsid(), rustix::process::chdir(c"/"));
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    // SAFETY: it takes no pointer, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(0) }
}

/// Keeps every inherited descriptor but the standard three from the programs that this process starts.
pub(crate) fn close_inherited_on_exec() -> io::Result<()> {
    // SAFETY: it takes no pointer, and sets a flag without closing anything.
    Ok(Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
        .map(drop)?)
}

/// Adds `flags` to a mount, and to those below it if `recursive`.
pub(crate) fn restrict_mount(mount: BorrowedFd, flags: MountAttrFlags, recursive: bool) -> io::Result<()> {
    change_mount(mount, flags, MountAttrFlags::empty(), recursive)
}

/// Makes a read-only mount writable. Those below it stay as they are.
pub(crate) fn make_mount_writable(mount: BorrowedFd) -> io::Result<()> {
    change_mount(mount, MountAttrFlags::empty(), MountAttrFlags::MOUNT_ATTR_RDONLY, false)
}

fn change_mount(mount: BorrowedFd, set: MountAttrFlags, clear: MountAttrFlags, recursive: bool) -> io::Result<()> {
    let (attr_set, attr_clr) = (set.bits().into(), clear.bits().into());
    let attr = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    let how = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and `attr` outlive the call, and the size is `attr`'s own.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), how, &attr, size_of_val(&attr))
    })?;
    Ok(())
}

/// Makes `command` start with no signal blocked. If `terminal` is given, the command's process group is first made the
/// foreground of the terminal on that standard descriptor. That must come first because it needs SIGTTOU to be blocked.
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

/// Keeps a statically linked program from loading the name services that /etc/nsswitch.conf lists, such as systemd's.
/// They are built for the machine's own C library, and could crash this one. Call it before any thread is started.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub(crate) fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
    }
    for (database, services) in [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")] {
        // SAFETY: both strings end in a zero byte and last for ever, and no look-up is under way.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
