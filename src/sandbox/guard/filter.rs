//! Refuses the system calls by which a traced process could escape its tracer, or take over a process that is not
//! traced.

use seccompiler::{BackendError, BpfProgram, SeccompCmpOp};

use crate::sandbox::seccomp::{X32, refusing, when};

/// The second numbers of ptrace and process_vm_writev, which do not follow from their first.
const X32_OWN: [i64; 2] = [X32 | 521, X32 | 540];

/// Returns the seccomp programs for the agent and all that it starts.
pub(super) fn programs() -> Result<[BpfProgram; 2], BackendError> {
    let with_flag = |argument, flag| when(argument, SeccompCmpOp::MaskedEq(flag), flag).map(|rule| vec![rule]);
    let mut refused = vec![
        (libc::SYS_clone, with_flag(0, libc::CLONE_UNTRACED as u64)?),
        // A listener could answer an allowed command's `open` of a library with a file of its own.
        (libc::SYS_seccomp, with_flag(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?),
        (libc::SYS_ptrace, vec![]),
        (libc::SYS_process_vm_writev, vec![]),
        (libc::SYS_pidfd_getfd, vec![]),
    ];
    refused.extend(X32_OWN.map(|number| (number, vec![])));
    // seccomp cannot see the flags of clone3. C libraries fall back to clone when it is absent.
    Ok([refusing(refused, libc::EPERM)?, refusing(vec![(libc::SYS_clone3, vec![])], libc::ENOSYS)?])
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;
    use crate::sys::trace::errno_of;

    #[test]
    fn the_ways_out_of_tracing_are_closed_and_their_neighbours_are_not() {
        // Each call is malformed, so that it fails in another way where the filter lets it through.
        let thread = libc::CLONE_THREAD as u64;
        let calls = [
            (libc::SYS_clone, thread | libc::CLONE_UNTRACED as u64, 0, Errno::EPERM),
            (libc::SYS_clone3, 0, 0, Errno::ENOSYS),
            (libc::SYS_ptrace, libc::PTRACE_SEIZE as u64, 0, Errno::EPERM),
            (libc::SYS_process_vm_writev, 0, 0, Errno::EPERM),
            (libc::SYS_pidfd_getfd, u64::MAX, 0, Errno::EPERM),
            (libc::SYS_seccomp, 1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, Errno::EPERM),
        ];
        let filtered = std::thread::spawn(move || {
            programs().unwrap().iter().for_each(|program| seccompiler::apply_filter(program).unwrap());
            for (number, first, second, errno) in calls {
                assert_eq!(errno_of(number, first, second), Some(errno), "system call {number}");
            }
            assert_eq!(errno_of(libc::SYS_clone, thread, 0), Some(Errno::EINVAL));
            assert_eq!(errno_of(libc::SYS_seccomp, 1, 0), Some(Errno::EFAULT));
        });
        filtered.join().unwrap();
    }
}
