//! Finds out what this kernel can confine a sandbox with, and what takes the place of a layer that it lacks.
//!
//! Each feature is tried. Landlock's version number cannot be trusted, since distributions backport parts of it.

use landlock::{Access, AccessFs, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetError, Scope};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::policy::sandbox::Optional;
use crate::sandbox::supervisor;

/// The layers that a sandbox gets on this kernel.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Kernel {
    /// The bits of the rights to files that Landlock controls here, and of its scopes.
    rights: u64,
    scopes: u64,
    pub sockets: Sockets,
}

/// What keeps a sandbox from the host's abstract sockets.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Sockets {
    /// Landlock does, or the sandbox's own network.
    Kernel,
    Supervisor,
    Open,
}

impl Kernel {
    pub fn probe(own_network: bool) -> Self {
        let newest = landlock::ABI::V9;
        let rights = AccessFs::from_all(newest).iter().filter(|&right| accepts(|rules| rules.handle_access(right)));
        let scopes = Scope::from_all(newest).iter().filter(|&scope| accepts(|rules| rules.scope(scope)));
        let (rights, scopes) = (BitFlags::from_iter(rights), BitFlags::from_iter(scopes));
        // Without this right, Landlock forbids every rename between directories, which would break most tools.
        let (rights, scopes) = if rights.contains(AccessFs::Refer) { (rights, scopes) } else { Default::default() };
        let sockets = match own_network || scopes.contains(Scope::AbstractUnixSocket) {
            true => Sockets::Kernel,
            false if supervisor::is_possible() => Sockets::Supervisor,
            false => Sockets::Open,
        };
        Self { rights: rights.bits(), scopes: scopes.bits(), sockets }
    }

    /// Refuses to leave the host's abstract sockets open, unless the policy accepts that.
    pub fn check(optional: &[Optional], own_network: bool) -> Result<Self> {
        let kernel = Self::probe(own_network);
        if kernel.sockets == Sockets::Open && !optional.contains(&Optional::SocketScope) {
            let fix = match rustix::system::uname().release().to_string_lossy().contains("WSL2") {
                true => "run `wsl --update` in Windows, to get Linux 6.12 or later",
                false => "to leave them open, add [sandbox] optional = [\"socket-scope\"] to your config",
            };
            return Err(Error::failure(format!(
                "cannot shut the host's abstract sockets (X11, some D-Bus): this kernel's Landlock cannot, and another \
                 program has taken the one seccomp listener, as WSL2 does for mirrored networking; {fix}"
            )));
        }
        Ok(kernel)
    }

    /// Whether a hook can be given the TCP connections of a sandbox.
    pub fn can_capture() -> bool {
        // At this setting, no process may look into another.
        let closed = std::fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.starts_with(b"3"));
        !closed && supervisor::is_possible()
    }

    /// There are none if the kernel has no usable Landlock.
    pub fn rights(&self) -> BitFlags<AccessFs> {
        BitFlags::from_bits_truncate(self.rights)
    }

    pub fn scopes(&self) -> BitFlags<Scope> {
        BitFlags::from_bits_truncate(self.scopes)
    }

    /// Words the one thing that a missing or old Landlock leaves possible, and its fix.
    pub fn gap(&self) -> Option<(&'static str, &'static str)> {
        if self.rights().is_empty() {
            Some(("no Landlock, so the command can signal its shell job", "use Linux 6.12 with landlock in lsm="))
        } else if !self.scopes().contains(Scope::Signal) {
            Some(("an old Landlock, so the command can signal its shell job", "use Linux 6.12 or later"))
        } else {
            None
        }
    }

    /// Words what is missing, for the end of the line of the summary that says how the agent is confined.
    pub fn summary(&self) -> String {
        let sockets = if self.sockets == Sockets::Open { "; the host's abstract sockets are open" } else { "" };
        self.gap().map_or_else(|| sockets.into(), |(gap, fix)| format!("{sockets}; {gap} (to stop that, {fix})"))
    }
}

fn accepts(feature: impl FnOnce(Ruleset) -> Result<Ruleset, RulesetError>) -> bool {
    feature(Ruleset::default().set_compatibility(CompatLevel::HardRequirement)).and_then(Ruleset::create).is_ok()
}
