//! What the agent builds never passes for the user's own build.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;
mod native;
mod placeholders;
mod private;
mod sources;
mod storage;
mod tools;

use common::Shop;
use harness::Talk;

/// Mounts the view with a daemon that the test can signal, and whose messages it can read.
fn mount_in_foreground(shop: &Shop) -> Talk {
    let mut command = shop.command("veilfs");
    command.arg("mount").arg(&shop.real).arg(&shop.view);
    let mut daemon = Talk::piped(command);
    daemon.expect("audit log");
    daemon
}

/// Writes a file in the real project, as the current user.
fn put(shop: &Shop, path: &str, content: impl AsRef<str>) {
    let script = r#"mkdir -p "$(dirname "$0")" && printf %s "$1" > "$0""#;
    common::Ran::of(shop.command("sh").args(["-c", script, path, content.as_ref()])).ok();
}
