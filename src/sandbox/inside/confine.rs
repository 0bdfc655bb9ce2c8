//! Takes away what the namespaces alone would still allow.
//!
//! Just before it starts the command, init drops all capabilities, limits its access to files with Landlock, and
//! refuses some system calls with seccomp. Every process in the sandbox inherits these limits.

use std::os::fd::{AsFd, OwnedFd};

use landlock::{ABI, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::SeccompCmpOp::Eq;

use crate::backing;
use crate::error::{Context, Result};
use crate::sandbox::plan::{CONTROL_SOCKET, Plan, What};
use crate::sandbox::seccomp::{X32, refusing, when};

/// The system calls that always fail in a sandbox. The kernel's keyrings are shared with the host, io_uring could
/// create a socket without passing the filter, and Landlock does not see the newer calls that mount.
const REFUSED: [libc::c_long; 14] = [
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_io_uring_setup,
    libc::SYS_bpf,
    libc::SYS_userfaultfd,
    libc::SYS_syslog,
    libc::SYS_open_by_handle_at,
    libc::SYS_mount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_mount_setattr,
];

/// Confines this process and all that it starts. `standard` are the command's standard descriptors.
pub(super) fn apply(plan: &Plan, standard: &[OwnedFd]) -> Result<()> {
    // Where Yama's ptrace_scope is 2, the guard needs this capability. It holds only in the sandbox's user namespace,
    // and no program that init starts inherits it.
    let kept = if plan.rules.is_some() { CapabilitySet::SYS_PTRACE } else { CapabilitySet::empty() };
    drop_privileges(kept).context(|| "cannot drop privileges")?;
    if !plan.kernel.rights().is_empty() {
        restrict_paths(plan, standard).context(|| "cannot apply Landlock")?;
    }
    filter_calls().context(|| "cannot apply the seccomp filter (the kernel needs CONFIG_SECCOMP_FILTER)")
}

fn drop_privileges(kept: CapabilitySet) -> rustix::io::Result<()> {
    // With an empty bounding set, not even uid 0 regains capabilities when it executes a program.
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) if bit > 0 => break,
            result => result?,
        }
    }
    let inheritable = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    rustix::thread::set_no_new_privs(true)
}

fn restrict_paths(plan: &Plan, standard: &[OwnedFd]) -> Result<(), Box<dyn std::error::Error>> {
    let (all, scopes) = (plan.kernel.rights(), plan.kernel.scopes());
    let write = AccessFs::WriteFile | AccessFs::Truncate;
    let rules = Ruleset::default().handle_access(all)?;
    let mut rules = if scopes.is_empty() { rules } else { rules.scope(scopes)? }.create()?;
    let mut allowed: Vec<(&std::path::Path, BitFlags<AccessFs>)> = vec![
        ("/".as_ref(), AccessFs::from_read(ABI::V1)),
        ("/dev".as_ref(), write | AccessFs::IoctlDev),
        ("/proc".as_ref(), write),
        (CONTROL_SOCKET.as_ref(), AccessFs::ResolveUnix.into()),
    ];
    let writable = plan.mounts.iter().filter(|mount| mount.what.is_writable() && mount.what != What::Unmovable);
    allowed.extend(writable.map(|mount| (mount.at.as_ref(), all)));
    for (path, access) in allowed.into_iter().filter(|(_, access)| access.intersects(all)) {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, access & all))?;
    }
    // Opening /dev/stdout opens the host's file anew. Landlock must allow that, but with no more access than the
    // descriptor already has.
    for fd in standard {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode);
        let access = match rustix::fs::fcntl_getfl(fd)? & OFlags::ACCMODE {
            OFlags::RDONLY => AccessFs::ReadFile.into(),
            OFlags::WRONLY => write,
            _ => write | AccessFs::ReadFile,
        };
        // Landlock neither guards nor takes a file that has no place in a filesystem, such as a pipe or a memfd.
        let has_path = rustix::fs::readlink(backing::by_descriptor(fd), [])
            .is_ok_and(|path| path.as_bytes().starts_with(b"/") && !path.as_bytes().starts_with(b"/memfd:"));
        if has_path && kind != FileType::Directory {
            rules = rules.add_rule(PathBeneath::new(fd.as_fd(), (access | AccessFs::IoctlDev) & all))?;
        }
    }
    match rules.restrict_self()?.ruleset {
        RulesetStatus::NotEnforced => Err("the kernel did not enforce it".into()),
        _ => Ok(()),
    }
}

fn filter_calls() -> Result<(), Box<dyn std::error::Error>> {
    /// The second number of ioctl does not follow from its first.
    const X32_IOCTL: i64 = X32 | 514;
    // These two requests would let the command type into the user's terminal.
    let typing = vec![when(1, Eq, libc::TIOCSTI as _)?, when(1, Eq, libc::TIOCLINUX as _)?];
    let mut calls = Vec::from(REFUSED.map(|call| (call, Vec::new())));
    calls.extend([(libc::SYS_ioctl, typing.clone()), (X32_IOCTL, typing)]);
    // A vsock socket leads out of a virtual machine, and no network namespace confines it.
    calls.push((libc::SYS_socket, vec![when(0, Eq, libc::AF_VSOCK as _)?]));
    Ok(seccompiler::apply_filter(&refusing(calls, libc::EPERM)?)?)
}
