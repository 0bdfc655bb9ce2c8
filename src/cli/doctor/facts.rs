//! Gathers the facts for `veilfs doctor`: what works on this machine when it is tried, and the settings that could
//! explain a refusal.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::thread::CapabilitySet;

use super::rehearsal::rehearse;
use super::trial::{self, Outcome, Trial};
use crate::error::{Context, Result};
use crate::programs;
use crate::project::Project;
use crate::sandbox::{Kernel, apparmor};
use crate::text::shown;

pub(super) struct Facts {
    /// How a real run ends, with what the policy of the current directory asks of the machine.
    pub run: Result<()>,
    pub kernel: String,
    pub openat2: bool,
    /// The errno from opening `/dev/fuse`.
    pub device: Result<(), i32>,
    pub mounting: Mounting,
    /// The first step of a sandbox's start that fails, if the run has failed.
    pub sandbox: Outcome,
    pub layers: Kernel,
    pub git: bool,
    pub allow_other: bool,
    pub settings: Settings,
}

/// How `veilfs mount` would get its mount.
pub(super) enum Mounting {
    /// The process has `CAP_SYS_ADMIN`, and mounts by itself.
    Direct(Outcome),
    Helper {
        setuid: bool,
        outcome: Result<(), String>,
    },
    NoHelper,
}

#[derive(Default)]
pub(super) struct Settings {
    pub container: bool,
    /// `CAP_SYS_ADMIN` is out of the bounding set, so no program that this one starts can have it.
    pub capability_dropped: bool,
    pub no_new_privileges: bool,
    pub seccomp: bool,
    pub apparmor: bool,
    /// The AppArmor profile that confines this process.
    pub profile: Option<String>,
    /// Whether AppArmor takes capabilities from the user namespaces of programs that have no profile.
    pub apparmor_restricts: bool,
    /// The sysctl that turns user namespaces off, with a value that turns them on.
    pub namespaces_off: Option<&'static str>,
    pub ptrace_off: bool,
}

impl Facts {
    pub fn gather() -> Result<Self> {
        let scratch = tempfile::tempdir().context(|| "cannot make a scratch directory; check TMPDIR")?;
        let admin =
            rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
        let mounting = match (admin, on_path("fusermount3").map(|_| programs::fusermount())) {
            (true, _) => Mounting::Direct(Trial::Mount.run(scratch.path())),
            (false, Some(helper)) => Mounting::Helper {
                setuid: helper.metadata().is_ok_and(|file| file.uid() == 0 && file.mode() & libc::S_ISUID != 0),
                outcome: trial::fusermount(scratch.path()),
            },
            (false, None) => Mounting::NoHelper,
        };
        let project = Project::open(Path::new("."), None, None);
        let own_network = project.as_ref().is_ok_and(|project| project.policy.network.hosts().is_some());
        let run = project.and_then(|project| rehearse(&project.policy));
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            openat2: rustix::fs::openat2(rustix::fs::CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty())
                .is_ok(),
            device: trial::open_device().map(drop).map_err(|cause| cause.raw_os_error().unwrap_or(libc::EIO)),
            mounting,
            sandbox: if run.is_ok() { Ok(()) } else { Trial::Sandbox.run(scratch.path()) },
            run,
            layers: Kernel::probe(own_network),
            git: on_path("git").is_some(),
            allow_other: admin || read("/etc/fuse.conf").lines().any(|line| line.trim() == "user_allow_other"),
            settings: Settings::read(),
        })
    }
}

impl Settings {
    fn read() -> Self {
        let apparmor = read("/sys/module/apparmor/parameters/enabled") == "Y";
        let label = ["/proc/self/attr/apparmor/current", "/proc/self/attr/current"].map(read);
        let profile = label.iter().find_map(|label| label.strip_suffix(" (enforce)"));
        // The profile of veilfs itself forbids it nothing.
        let profile = profile.filter(|&name| apparmor && name != "veilfs");
        let switches = [
            ("/proc/sys/user/max_user_namespaces", "user.max_user_namespaces=15000"),
            ("/proc/sys/kernel/unprivileged_userns_clone", "kernel.unprivileged_userns_clone=1"),
        ];
        Self {
            container: ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists()),
            capability_dropped: rustix::thread::capability_is_in_bounding_set(CapabilitySet::SYS_ADMIN) == Ok(false),
            no_new_privileges: rustix::thread::no_new_privs() == Ok(true),
            seccomp: read("/proc/self/status").lines().any(|line| line == "Seccomp:\t2"),
            apparmor,
            profile: profile.map(shown),
            apparmor_restricts: apparmor::restricts(),
            namespaces_off: switches.into_iter().find(|(file, _)| read(file) == "0").map(|(_, setting)| setting),
            ptrace_off: read("/proc/sys/kernel/yama/ptrace_scope").parse().is_ok_and(|scope: u8| scope >= 3),
        }
    }
}

/// Returns the trimmed text of a file, which is empty if the file cannot be read.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Looks for `program` on the user's `PATH`, without running it.
fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}
