//! Checks, before a sandbox starts, that the kernel has the Landlock features which confine it.

use crate::error::{Error, Result};
use crate::policy::sandbox::Optional;
use crate::sys::process::landlock_version;

/// Version 1 of Landlock forbids every rename between directories, which would break most tools.
const USABLE_VERSION: u32 = 2;
/// From this version on, Landlock can keep a sandbox from the host's abstract sockets.
const SCOPE_VERSION: u32 = 6;

/// What this kernel's Landlock gives a sandbox.
pub(super) struct Kernel {
    pub landlock: bool,
    /// Whether the sandbox can connect to the host's abstract sockets.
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
