//! The layers on top of the namespaces: no capabilities, no new privileges, Landlock and seccomp.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    Scope,
};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::inside::CONTROL_SOCKET;
use super::plan::{Plan, What};
use crate::error::{Context, Error, Result};
use crate::policy::sandbox::Optional;
use crate::sys::process::landlock_version;

const NEWEST: ABI = ABI::V9;
/// Version 1 forbids every rename between directories.
const USABLE_VERSION: u32 = 2;
const SCOPE_VERSION: u32 = 6;

/// The kernel's keyrings are shared with the host, io_uring would pass the filter on sockets, and Landlock watches
/// only the old way to mount.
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

/// What this kernel's Landlock gives a sandbox.
pub(super) struct Kernel {
    pub landlock: bool,
    /// The host's abstract sockets are in reach.
    pub sockets_open: bool,
}

impl Kernel {
    /// Refuses a kernel that lacks a layer, unless the policy calls that layer optional.
    pub fn check(optional: &[Optional], own_network: bool) -> Result<Self> {
        let version = landlock_version();
        let kernel =
            Self { landlock: version >= USABLE_VERSION, sockets_open: version < SCOPE_VERSION && !own_network };
        if !kernel.landlock && !optional.contains(&Optional::Landlock) {
            return Err(Error::failure(
                "this kernel has no usable Landlock. Use Linux 5.19 or later with landlock in its lsm= list, or run \
                 without that layer: [sandbox] optional = [\"landlock\"]",
            ));
        }
        if kernel.sockets_open && !optional.contains(&Optional::SocketScope) {
            return Err(Error::failure(
                "this kernel cannot keep the host's abstract sockets (X11, some D-Bus) from a sandbox that shares the \
                 host's network. Use Linux 6.12 or later, or set [network] allow, or leave them open: [sandbox] \
                 optional = [\"socket-scope\"]",
            ));
        }
        Ok(kernel)
    }
}

/// Confines this process and all that it starts. `standard` are the command's standard descriptors.
pub(super) fn apply(plan: &Plan, standard: &[OwnedFd]) -> Result<()> {
    drop_privileges().context(|| "cannot drop privileges")?;
    if plan.landlock {
        restrict_paths(plan, standard).context(|| "cannot apply Landlock")?;
    }
    filter_calls().context(|| "cannot apply the seccomp filter (the kernel needs CONFIG_SECCOMP_FILTER)")
}

fn drop_privileges() -> rustix::io::Result<()> {
    // With an empty bounding set, not even uid 0 gets them back at exec.
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) if bit > 0 => break,
            result => result?,
        }
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    rustix::thread::set_no_new_privs(true)
}

fn restrict_paths(plan: &Plan, standard: &[OwnedFd]) -> Result<(), Box<dyn std::error::Error>> {
    let all = AccessFs::from_all(NEWEST);
    let write = AccessFs::WriteFile | AccessFs::Truncate;
    let mut rules = Ruleset::default().handle_access(all)?.scope(Scope::from_all(NEWEST))?.create()?;
    let mut allowed: Vec<(&std::path::Path, BitFlags<AccessFs>)> = vec![
        ("/".as_ref(), AccessFs::from_read(NEWEST)),
        ("/dev".as_ref(), write | AccessFs::IoctlDev),
        ("/proc".as_ref(), write),
        (CONTROL_SOCKET.as_ref(), AccessFs::ResolveUnix.into()),
    ];
    let writable = plan.mounts.iter().filter(|mount| mount.what.is_writable() && mount.what != What::Pin);
    allowed.extend(writable.map(|mount| (mount.at.as_path(), all)));
    for (path, access) in allowed {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    // /dev/stdout opens the host's file again. That may give no more than the descriptor does.
    for fd in standard {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode);
        let access = match rustix::fs::fcntl_getfl(fd)? & OFlags::ACCMODE {
            OFlags::RDONLY => AccessFs::ReadFile.into(),
            OFlags::WRONLY => write,
            _ => write | AccessFs::ReadFile,
        };
        // Landlock neither guards nor takes a file that has no place in a filesystem, such as a pipe or a memfd.
        let has_path = rustix::fs::readlink(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(fd)), [])
            .is_ok_and(|path| path.as_bytes().starts_with(b"/") && !path.as_bytes().starts_with(b"/memfd:"));
        if has_path && kind != FileType::Directory {
            rules = rules.add_rule(PathBeneath::new(fd.as_fd(), access | AccessFs::IoctlDev))?;
        }
    }
    match rules.restrict_self()?.ruleset {
        RulesetStatus::NotEnforced => Err("the kernel did not enforce it".into()),
        _ => Ok(()),
    }
}

fn filter_calls() -> Result<(), Box<dyn std::error::Error>> {
    // The kernel reads 32 bits of these arguments, so the filter must not compare more.
    let when = |argument, value| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)?])
    };
    let typing = vec![when(1, libc::TIOCSTI as _)?, when(1, libc::TIOCLINUX as _)?];
    let mut calls: BTreeMap<_, _> = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
    calls.insert(libc::SYS_ioctl, typing.clone());
    // No network namespace covers the sockets that lead out of a virtual machine.
    calls.insert(libc::SYS_socket, vec![when(0, libc::AF_VSOCK as _)?]);
    if cfg!(target_arch = "x86_64") {
        // The x32 calls come under the same architecture, with other numbers.
        const X32: libc::c_long = 0x4000_0000;
        const X32_IOCTL: libc::c_long = X32 | 514;
        calls.extend(calls.clone().into_iter().map(|(call, rules)| (call | X32, rules)));
        calls.insert(X32_IOCTL, typing);
    }
    let refuse = SeccompAction::Errno(libc::EPERM as _);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
