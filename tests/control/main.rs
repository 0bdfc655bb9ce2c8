//! The user stays in control: of which policy applies, and of a session while it runs.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;
#[path = "../guards/servers.rs"]
#[allow(dead_code, reason = "the tests of the allow-lists use the rest")]
mod servers;

mod agent;
mod alerts;
mod allow;
mod flags;
mod floor;
mod live;
mod places;
mod progress;
mod status;
mod summary;

use common::Shop;

/// The verdict that `veilfs explain` gives for `path` when it is started in `dir`.
#[track_caller]
fn verdict(shop: &Shop, dir: &str, path: &str) -> String {
    let json = shop.outside(&format!("cd {dir}; veilfs explain --json {path}")).ok();
    serde_json::from_str::<serde_json::Value>(&json).unwrap()["verdict"].as_str().unwrap().into()
}
