//! Makes a real `veilfs run` on a scratch project, so that `veilfs doctor` succeeds exactly when a run would.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::text::shown;

/// The error of a failed run is the one that it printed. The user's own config applies as in any run.
pub(super) fn rehearse(policy: &Policy) -> Result<()> {
    let scratch = tempfile::tempdir().context(|| "cannot make a scratch directory; check TMPDIR")?;
    let [project, state, file] = ["project", "state", "policy.toml"].map(|name| scratch.path().join(name));
    let attempt = || {
        std::fs::create_dir(&project)?;
        std::fs::write(&file, needs(policy).to_string())?;
        let mut run = Command::new("/proc/self/exe");
        run.args(["run", "--quiet", "--agent", "none", "--policy"]).arg(&file).args(["--", "veilfs", "--version"]);
        run.current_dir(&project).env("XDG_STATE_HOME", &state).stdin(Stdio::null()).output()
    };
    let ran = attempt().context(|| "cannot try a run")?;
    if ran.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&ran.stderr);
    let last = said.lines().last().map(|line| line.trim_start_matches("veilfs: ").trim_start_matches("error: "));
    Err(Error::failure(last.map_or_else(|| format!("a run ended with {}", ran.status), |line| shown(Path::new(line)))))
}

/// Returns a policy that asks as much of the machine as `policy` does, but shares nothing and allows nothing.
fn needs(policy: &Policy) -> toml::Table {
    let optional = toml::Value::try_from(&policy.sandbox.optional).unwrap_or(toml::Value::Array(Vec::new()));
    let mut needs = toml::toml! { [sandbox] optional = optional };
    if policy.network.hosts().is_some() {
        needs.extend(toml::toml! { [network] allow = [] });
    }
    if policy.commands.is_set() {
        needs.extend(toml::toml! { [commands] allow = ["^true$"] });
    }
    needs
}
