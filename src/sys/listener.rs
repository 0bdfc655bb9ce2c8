//! Wraps the calls with which one process answers the system calls of others. See seccomp_unotify(2).

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use seccompiler::sock_filter;

/// Gets the calls for which a seccomp filter returns `SECCOMP_RET_USER_NOTIF`. Each caller waits until it is answered.
pub(crate) struct Listener(pub OwnedFd);

/// A system call that waits for its answer.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    id: u64,
    /// The calling thread, as this process sees it.
    pub thread: u32,
    pub number: i64,
    pub arguments: [u64; 6],
}

pub(crate) enum Reply {
    /// The kernel makes the call, with whatever its pointers and descriptors lead to by then.
    Continue,
    /// The call is not made, and has this result.
    Return(Result<i32>),
}

fn checked(result: libc::c_long) -> Result<i32> {
    let result = nix::errno::Errno::result(result).map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
    Ok(result as i32)
}

impl Listener {
    /// Applies `filter` to this thread and all that it starts. Fails with EBUSY if the thread has a listener already.
    pub fn install(filter: &[sock_filter]) -> Result<Self> {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
        let install = |flags: libc::c_ulong| {
            let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            // SAFETY: `program` describes `filter`, which has the kernel's layout, is only read, and outlives the call.
            checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
        };
        // This flag keeps a signal from interrupting a call that is being answered. Linux has it since 5.19.
        let fd = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(Errno::INVAL) => install(0),
            result => result,
        }?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Makes a caller and whoever answers it take turns on one processor, which is quicker than waking another. A kernel
    /// before Linux 6.6 does without.
    pub fn take_turns(&self) {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    }

    /// Takes the next call. Fails with ENOENT if its caller has been interrupted meanwhile.
    pub fn receive(&self) -> Result<Call> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: this request takes a zeroed `seccomp_notif`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }?;
        Ok(Call { id: call.id, thread: call.pid, number: call.data.nr.into(), arguments: call.data.args })
    }

    /// Fails unless the caller still waits. If it does, its id has not passed to another thread since the call came.
    pub fn check(&self, call: &Call) -> Result<()> {
        // SAFETY: this request takes a `u64`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.map(drop)
    }

    /// Gives the caller a copy of `fd`, and returns the number that it has there.
    pub fn give(&self, call: &Call, fd: BorrowedFd, close_on_exec: bool) -> Result<i32> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let mut gift =
            libc::seccomp_notif_addfd { id: call.id, flags: 0, srcfd: fd.as_raw_fd() as u32, newfd: 0, newfd_flags };
        // SAFETY: this request takes a `seccomp_notif_addfd`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut gift) }
    }

    /// Ends the call, unless its caller has been interrupted or killed.
    pub fn reply(&self, call: &Call, reply: Reply) {
        let (val, error, flags) = match reply {
            Reply::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Return(Ok(value)) => (value.into(), 0, 0),
            Reply::Return(Err(errno)) => (0, -errno.raw_os_error(), 0),
        };
        let mut reply = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: this request takes a `seccomp_notif_resp`.
        let _ = unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) };
    }

    /// # Safety
    /// `T` must be the type that `request` takes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        rustix::io::retry_on_intr(|| {
            // SAFETY: the argument has the right type, and outlives the call.
            checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) }.into())
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
