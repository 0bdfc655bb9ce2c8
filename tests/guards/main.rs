//! The command and network allow-lists, through the real sandbox.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod commands;
mod disguises;
mod network;
mod processes;
mod servers;
mod upstream;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use common::{Ran, Shop};

/// `veilfs run` under a trusted policy, with `tools/` as one more directory of installed programs.
fn sandboxed(shop: &Shop, policy: &str) -> Command {
    let tools = shop.dir.join("tools");
    fs::create_dir_all(&tools).unwrap();
    let file = shop.dir.join("policy.toml");
    fs::write(&file, format!("sandbox.read = [{tools:?}]\n{policy}\n")).unwrap();
    let mut command = shop.command("veilfs");
    command.env("PATH", format!("{}:{}", tools.display(), std::env::var("PATH").unwrap()));
    command.args(["run", "--policy"]).arg(file).arg("--");
    command
}

/// Runs a script as the agent.
fn agent(shop: &Shop, policy: &str, script: &str) -> Ran {
    Ran::of(sandboxed(shop, policy).args(["bash", "-c", script]))
}

/// Puts a program where the agent can run it and cannot change it.
fn install(shop: &Shop, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    executable(shop.dir.join("tools").join(name), content)
}

fn executable(path: PathBuf, content: impl AsRef<[u8]>) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// The logged refusals of one kind of operation.
fn refusals(shop: &Shop, op: &str) -> Vec<serde_json::Value> {
    shop.events().into_iter().filter(|event| event["action"] == "refused" && event["op"] == op).collect()
}

/// Asserts that the script's last command was refused for `reason`, and printed nothing.
#[track_caller]
fn assert_refused(shop: &Shop, policy: &str, script: &str, reason: &str) {
    let ran = agent(shop, policy, script);
    let told = ran.err.lines().any(|line| line.starts_with("veilfs: refused `") && line.contains(reason));
    assert!(ran.code == 126 && ran.out.is_empty() && told, "{script}: expected {reason:?}: {ran}");
}
