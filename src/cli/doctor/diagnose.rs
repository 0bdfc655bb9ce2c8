//! Turns the facts that `veilfs doctor` has gathered into findings, each with its cause and its fix.
//!
//! The errno often tells the cause. AppArmor refuses a mount with EACCES, while a missing capability and seccomp give
//! EPERM.

use libc::{EACCES, ENODEV, ENOENT, ENXIO, EPERM};
use serde::Serialize;

use super::facts::{Facts, Mounting, Settings};
use super::trial::{Failure, Step};
use crate::sandbox::Sockets;
use crate::sandbox::apparmor;

const ON_THE_HOST: &str = "or mount the view on the host and give the container only that, which needs no privilege";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Something is missing that only some uses need.
    Note,
    Fail,
    /// It cannot be tried until an earlier failure is fixed.
    Skip,
}

impl Status {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Fail => "FAIL",
            Self::Skip => "skip",
        }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub check: &'static str,
    pub status: Status,
    /// A word for the cause that scripts can rely on, since it does not change between releases.
    pub cause: Option<&'static str>,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { check: "", status: Status::Ok, cause: None, detail: detail.into(), fix: None }
    }

    fn fail(cause: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Fail, cause: Some(cause), fix: Some(fix.into()), ..Self::ok(detail) }
    }

    fn note(missing: &str, fix: &str) -> Self {
        Self { status: Status::Note, fix: Some(fix.into()), ..Self::ok(missing) }
    }

    fn note_unless(present: bool, ok: &str, missing: &str, fix: &str) -> Self {
        if present { Self::ok(ok) } else { Self::note(missing, fix) }
    }

    fn after_device() -> Self {
        Self { status: Status::Skip, ..Self::ok("needs /dev/fuse") }
    }
}

pub(super) fn diagnose(facts: &Facts) -> Vec<Finding> {
    let ptrace = Finding::note_unless(
        !facts.settings.ptrace_off,
        "allowed",
        "turned off, and a [commands] allow-list needs it",
        "set kernel.yama.ptrace_scope to 1 in /etc/sysctl.d, and reboot",
    );
    let git = Finding::note_unless(facts.git, "found", "not found, so the view hides .git", "install git");
    let allow_other = Finding::note_unless(
        facts.allow_other,
        "permitted",
        "not permitted; only a view for Docker or for another user needs it",
        "echo user_allow_other | sudo tee -a /etc/fuse.conf",
    );
    let findings = [
        ("kernel", kernel(facts)),
        ("device", device(facts)),
        ("mount", mount(facts)),
        ("sandbox", sandbox(facts)),
        ("landlock", landlock(facts)),
        ("ptrace", ptrace),
        ("git", git),
        ("allow-other", allow_other),
    ];
    findings.into_iter().map(|(check, finding)| Finding { check, ..finding }).collect()
}

fn kernel(facts: &Facts) -> Finding {
    match facts.openat2 {
        true => Finding::ok(format!("Linux {}", facts.kernel)),
        false => Finding::fail(
            "kernel",
            format!("Linux {} does not offer openat2 here", facts.kernel),
            "use Linux 5.13 or later, and a container runtime whose seccomp profile knows the call",
        ),
    }
}

/// Missing Landlock gives a note and not a failure, since other layers take its place.
fn landlock(facts: &Facts) -> Finding {
    let sockets = match facts.layers.sockets {
        Sockets::Kernel => "",
        Sockets::Supervisor => "; veilfs shuts the host's abstract sockets itself",
        Sockets::Open => "; the host's abstract sockets cannot be shut",
    };
    match facts.layers.gap() {
        Some((gap, fix)) => Finding::note(&format!("{gap}{sockets}"), fix),
        None => Finding::ok(format!("available{sockets}")),
    }
}

fn device(facts: &Facts) -> Finding {
    let pass_it_in = format!("start the container with --device /dev/fuse\n{ON_THE_HOST}");
    match facts.device {
        Ok(()) => Finding::ok("/dev/fuse opens"),
        Err(ENOENT) if facts.settings.container => {
            Finding::fail("device", "the container has no /dev/fuse", pass_it_in)
        }
        Err(ENOENT | ENODEV | ENXIO) => Finding::fail("device", "there is no FUSE device", "sudo modprobe fuse"),
        Err(EPERM) => Finding::fail(
            "device",
            "a device filter forbids /dev/fuse",
            if facts.settings.container { &pass_it_in } else { "give the service DeviceAllow=/dev/fuse rw" },
        ),
        Err(errno) => Finding::fail(
            "device-permission",
            format!("this user cannot open /dev/fuse: {}", said(errno)),
            "sudo chmod 666 /dev/fuse (the mode that distributions give it)",
        ),
    }
}

fn mount(facts: &Facts) -> Finding {
    let settings = &facts.settings;
    match &facts.mounting {
        Mounting::Direct(Ok(())) => Finding::ok("mounts directly"),
        Mounting::Helper { outcome: Ok(()), .. } => Finding::ok("mounts through fusermount3"),
        Mounting::Direct(Err(failure)) if failure.step == Step::Fuse && facts.device.is_err() => {
            Finding::after_device()
        }
        Mounting::Direct(Err(failure)) => refusal(*failure, settings),
        _ if settings.capability_dropped => Finding::fail(
            "capability",
            "mounting needs CAP_SYS_ADMIN, which no program here can have",
            match settings.container {
                true => format!("start the container with --cap-add SYS_ADMIN\n{ON_THE_HOST}"),
                false => "add CAP_SYS_ADMIN to the bounding set (for a service, CapabilityBoundingSet=)".into(),
            },
        ),
        Mounting::NoHelper => Finding::fail(
            "fusermount",
            "an ordinary user mounts through fusermount3, which is not on PATH",
            "sudo apt install fuse3 (or dnf install fuse3)",
        ),
        Mounting::Helper { .. } if settings.no_new_privileges => Finding::fail(
            "capability",
            "no_new_privs keeps fusermount3 from gaining CAP_SYS_ADMIN",
            "remove --security-opt no-new-privileges from the container, or NoNewPrivileges= from the service",
        ),
        Mounting::Helper { setuid: false, .. } => Finding::fail(
            "fusermount",
            "fusermount3 is not setuid root",
            "install the distribution's fuse3 package again",
        ),
        Mounting::Helper { .. } if facts.device.is_err() => Finding::after_device(),
        Mounting::Helper { outcome: Err(said), .. } => match &settings.profile {
            Some(profile) => confined(profile),
            None if settings.apparmor => Finding::fail(
                "apparmor",
                format!("{said}; AppArmor may be confining fusermount3"),
                "find the denial with `sudo journalctl -k -g fusermount3`, and allow it in /etc/apparmor.d/local/fusermount3",
            ),
            None => Finding::fail("fusermount", said, "look for a denial in `sudo dmesg`"),
        },
    }
}

fn sandbox(facts: &Facts) -> Finding {
    let failure = match (&facts.run, facts.sandbox) {
        (Ok(()), _) => return Finding::ok("`veilfs run` starts a command"),
        (Err(error), Ok(())) => {
            // An error says what has happened, and then what to do.
            let said = error.to_string();
            let (detail, fix) =
                said.split_once("; ").map_or((&*said, None), |(detail, fix)| (detail, Some(fix.into())));
            return Finding { fix, ..Finding::fail("run", detail, "") };
        }
        (Err(_), Err(failure)) => failure,
    };
    let settings = &facts.settings;
    let denied = matches!(failure.errno, EPERM | EACCES);
    match (failure.step, settings.namespaces_off) {
        (Step::Fuse, _) if facts.device.is_err() => Finding::after_device(),
        (Step::UserNamespace, Some(setting)) => Finding::fail(
            "user-namespace",
            "user namespaces are turned off",
            format!("echo {setting} | sudo tee /etc/sysctl.d/60-veilfs.conf && sudo sysctl --system"),
        ),
        (Step::Proc, _) if failure.errno == EPERM => Finding::fail(
            "masked-proc",
            "parts of /proc are covered, so the kernel allows the sandbox no /proc of its own",
            "start the container with --security-opt systempaths=unconfined (Docker) or unmask=ALL (Podman)\n\
             `veilfs mount` works without that",
        ),
        _ if denied && settings.apparmor_restricts && settings.profile.is_none() && !settings.container => {
            Finding::fail(
                "apparmor",
                "AppArmor lets only programs with a profile use a user namespace",
                apparmor::install_command(),
            )
        }
        (Step::UserNamespace, None) if !(denied && (settings.seccomp || settings.profile.is_some())) => Finding::fail(
            "user-namespace",
            format!("cannot make a user namespace: {}", said(failure.errno)),
            "run outside any chroot, on a kernel with CONFIG_USER_NS, below the user.max_user_namespaces limit",
        ),
        _ => refusal(failure, settings),
    }
}

/// Explains a step that failed although the process had the capability for it.
fn refusal(Failure { step, errno }: Failure, settings: &Settings) -> Finding {
    let doing = match step {
        Step::Start => "start a trial",
        Step::UserNamespace => "make a user namespace",
        Step::MapUser => "map the user into a namespace",
        Step::Namespaces => "make namespaces",
        Step::Mount | Step::Fuse | Step::Proc => "mount",
        Step::PivotRoot => "change the root directory",
    };
    match (errno, &settings.profile) {
        (EACCES, Some(profile)) => confined(profile),
        (EPERM | libc::ENOSYS, _) if settings.seccomp && step != Step::MapUser => Finding::fail(
            if step == Step::UserNamespace { "user-namespace" } else { "seccomp" },
            format!("a seccomp filter does not let veilfs {doing}"),
            "in a container, start it with --security-opt seccomp=unconfined; `veilfs mount` works without that",
        ),
        _ => Finding::fail("other", format!("cannot {doing}: {}", said(errno)), "look for a denial in `sudo dmesg`"),
    }
}

fn confined(profile: &str) -> Finding {
    Finding::fail(
        "apparmor",
        format!("the AppArmor profile {profile} forbids mounts"),
        format!("start the container with --security-opt apparmor=unconfined\n{ON_THE_HOST}"),
    )
}

fn said(errno: i32) -> &'static str {
    nix::errno::Errno::from_raw(errno).desc()
}

/// The causes that a test cannot bring about without AppArmor. `tests/install` brings about the others.
#[cfg(test)]
mod tests {
    use super::*;

    fn failures(mounting: Mounting, sandbox: Failure, settings: Settings) -> Vec<Finding> {
        let facts = Facts {
            run: Err(crate::Error::failure("cannot create the sandbox")),
            kernel: "6.8.0".into(),
            openat2: true,
            device: Ok(()),
            mounting,
            sandbox: Err(sandbox),
            layers: crate::sandbox::Kernel::probe(true),
            git: true,
            allow_other: true,
            settings: Settings { apparmor: true, apparmor_restricts: true, ..settings },
        };
        diagnose(&facts)
            .into_iter()
            .filter(|finding| finding.status != Status::Ok && finding.check != "landlock")
            .collect()
    }

    #[test]
    fn ubuntu_is_told_to_install_the_profile_whichever_step_it_refuses() {
        for (step, errno) in [(Step::UserNamespace, EACCES), (Step::MapUser, EPERM), (Step::Namespaces, EPERM)] {
            let helper = Mounting::Helper { setuid: true, outcome: Ok(()) };
            let [finding] = &failures(helper, Failure { step, errno }, Settings::default())[..] else { panic!() };
            assert_eq!((finding.check, finding.cause), ("sandbox", Some("apparmor")));
            let program = std::env::current_exe().unwrap();
            assert_eq!(finding.fix, Some(format!("sudo {} doctor --install-apparmor-profile", program.display())));
        }
    }

    #[test]
    fn a_container_with_the_capability_is_told_of_its_profile() {
        let refused = Failure { step: Step::Mount, errno: EACCES };
        let docker =
            Settings { container: true, seccomp: true, profile: Some("docker-default".into()), ..Settings::default() };
        let findings = failures(Mounting::Direct(Err(refused)), refused, docker);
        assert_eq!(findings.len(), 2);
        assert!(findings.iter().all(|finding| finding.fix.as_ref().unwrap().contains("apparmor=unconfined")));
    }
}
