//! The AppArmor profile that `veilfs run` needs on Ubuntu 24.04 and later, where only a program with a profile may use
//! a user namespace.

use std::path::{Path, PathBuf};

use crate::backing::Tree;
use crate::error::{Context, Error, Result};
use crate::programs::TrustedPath;
use crate::text::{shown, shown_bytes};

const PROFILE: &str = include_str!("../../packaging/apparmor/veilfs");
const PACKAGED_PROGRAM: &str = "/usr/bin/veilfs";
const PROFILES: &str = "/etc/apparmor.d";

fn program() -> Result<PathBuf> {
    std::env::current_exe().context(|| "cannot find this program; is /proc mounted?")
}

/// Whether user namespaces are restricted on this machine.
pub(crate) fn restricts() -> bool {
    std::fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").is_ok_and(|value| value.starts_with(b"1"))
}

/// The command that installs the profile. It has the program's whole path, because sudo has a `PATH` of its own.
pub(crate) fn install_command() -> String {
    let program = program().map_or_else(|_| "veilfs".into(), shown);
    format!("sudo {} doctor --install-apparmor-profile", shlex::try_quote(&program).unwrap_or("veilfs".into()))
}

/// The packaged profile, for the path that this program has.
pub(crate) fn profile() -> Result<String> {
    let program = program()?;
    // AppArmor reads a path as a pattern, and a wider one would cover other programs.
    let plain = |path: &&str| !path.contains(|c: char| c.is_control() || r#"\"*?[]{}^@"#.contains(c));
    let path = program.to_str().filter(plain).ok_or_else(|| {
        Error::failure(format!("AppArmor cannot name {}; install veilfs at a plainer path", shown(&program)))
    })?;
    Ok(PROFILE.replace(PACKAGED_PROGRAM, path))
}

/// Loads the profile, and stores it so that it is loaded at each boot. Returns where it is stored.
pub(crate) fn install() -> Result<PathBuf> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::usage(format!("only root can install the profile; run `{}`", install_command())));
    }
    let (profile, file) = (profile()?, Path::new(PROFILES).join("veilfs"));
    // It is loaded first, since a stored profile that this AppArmor cannot read would fail at every boot.
    let load = || {
        let draft = tempfile::NamedTempFile::new()?;
        std::fs::write(&draft, &profile)?;
        let mut parser = TrustedPath::without(Vec::new()).command("apparmor_parser");
        parser.args(["--replace", "--skip-cache"]).arg(draft.path()).output()
    };
    let loaded = load().context(|| "cannot run apparmor_parser; a machine without AppArmor needs no profile")?;
    if !loaded.status.success() {
        let said = shown_bytes(loaded.stderr.trim_ascii());
        return Err(Error::failure(format!("cannot load the profile, which needs AppArmor 4.0 or later: {said}")));
    }
    let stored =
        Tree::at(Path::new(PROFILES)).and_then(|dir| dir.replace("veilfs".as_ref(), profile.as_bytes(), 0o644));
    stored.context(|| format!("cannot write {}", shown(&file)))?;
    Ok(file)
}
