//! Wraps the ptrace calls with which the command guard traces a process.
//!
//! nix's own wrappers would not do: their `Signal` type cannot name a real-time signal, and they lack `PTRACE_LISTEN`.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid};

const PTRACE_GET_SYSCALL_INFO: u32 = 0x420e;
const PTRACE_SYSCALL_INFO_ENTRY: u8 = 1;

/// Forks a child that runs `child` and exits with its result, unless it executes a program first.
pub(crate) fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: the child has its own copy of memory and never returns from here. The C library keeps its allocator
    // usable across a fork, and a lock that another thread held could at worst stall the child.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let code = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(1);
            // SAFETY: `_exit` takes no pointer, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(code) }
        }
    }
}

/// The next change of state of any child or traced thread, if there is one.
pub(crate) fn next_change() -> io::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the one integer that the call writes.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::WUNTRACED | libc::WNOHANG) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// How a stopped thread goes on.
#[derive(Clone, Copy)]
pub(crate) enum Resume {
    Run,
    UntilSystemCall,
    /// Stays stopped, as job control wants, until it gets SIGCONT.
    StayStopped,
    Untraced,
}

/// Ends a thread's trace stop, and delivers `signal` unless it is 0.
pub(crate) fn resume(thread: Pid, how: Resume, signal: i32) -> io::Result<()> {
    let request = match how {
        Resume::Run => libc::PTRACE_CONT,
        Resume::UntilSystemCall => libc::PTRACE_SYSCALL,
        Resume::StayStopped => libc::PTRACE_LISTEN,
        Resume::Untraced => libc::PTRACE_DETACH,
    };
    // SAFETY: these requests take a signal number and no pointer.
    Errno::result(unsafe { libc::ptrace(request, thread.as_raw(), 0usize, signal as usize) })?;
    Ok(())
}

/// Whether a thread in a system call stop is about to make the call, as opposed to returning from it.
pub(crate) fn entering_system_call(thread: Pid) -> io::Result<bool> {
    let mut kind = 0u8;
    // SAFETY: the kernel writes at most the one byte that it is told there is room for.
    Errno::result(unsafe { libc::ptrace(PTRACE_GET_SYSCALL_INFO as _, thread.as_raw(), 1usize, &raw mut kind) })?;
    Ok(kind == PTRACE_SYSCALL_INFO_ENTRY)
}

/// The stack pointer of a stopped thread.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) fn stack_pointer(thread: Pid) -> io::Result<u64> {
    let registers = nix::sys::ptrace::getregs(thread)?;
    #[cfg(target_arch = "x86_64")]
    return Ok(registers.rsp);
    #[cfg(target_arch = "aarch64")]
    return Ok(registers.sp);
}

/// Makes a thread that is entering a system call make this one instead.
#[cfg(target_arch = "x86_64")]
pub(crate) fn replace_system_call(thread: Pid, number: libc::c_long, arguments: [u64; 3]) -> io::Result<()> {
    let mut registers = nix::sys::ptrace::getregs(thread)?;
    registers.orig_rax = number as u64;
    [registers.rdi, registers.rsi, registers.rdx] = arguments;
    Ok(nix::sys::ptrace::setregs(thread, registers)?)
}

/// Makes a thread that is entering a system call make this one instead.
#[cfg(target_arch = "aarch64")]
pub(crate) fn replace_system_call(thread: Pid, number: libc::c_long, arguments: [u64; 3]) -> io::Result<()> {
    const NT_ARM_SYSTEM_CALL: usize = 0x404;
    let mut registers = nix::sys::ptrace::getregs(thread)?;
    registers.regs[..3].copy_from_slice(&arguments);
    nix::sys::ptrace::setregs(thread, registers)?;
    let mut number = number as libc::c_int;
    let mut vector = libc::iovec { iov_base: (&raw mut number).cast(), iov_len: size_of_val(&number) };
    // SAFETY: `vector` describes `number`, and both outlive the call.
    Errno::result(unsafe {
        libc::ptrace(libc::PTRACE_SETREGSET, thread.as_raw(), NT_ARM_SYSTEM_CALL, &raw mut vector)
    })?;
    Ok(())
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn stack_pointer(_: Pid) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn replace_system_call(_: Pid, _: libc::c_long, _: [u64; 3]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// How a system call fails when it is given these two numbers and otherwise null pointers.
#[cfg(test)]
pub(crate) fn errno_of(number: libc::c_long, first: u64, second: u64) -> Option<Errno> {
    // SAFETY: the tests pass arguments that make each call fail before it has any effect.
    Errno::result(unsafe { libc::syscall(number, first, second, 0usize, 0usize, 0usize, 0usize) }).err()
}
