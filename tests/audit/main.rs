//! The audit log, written through a real mount and read with `veilfs audit`.

#[path = "../common/mod.rs"]
mod common;

mod reading;
mod recording;
mod surviving;

use std::path::PathBuf;

use serde_json::Value;

use common::Shop;

fn log_file(shop: &Shop) -> PathBuf {
    shop.state().join("audit.jsonl")
}

/// The events that `veilfs audit` finds with these flags.
#[track_caller]
fn matching(shop: &Shop, flags: &[&str]) -> Vec<Value> {
    let lines = shop.veilfs(&[&["audit", "--json"], flags].concat()).ok();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn attempts(events: &[Value]) -> u64 {
    events.iter().map(|event| event["count"].as_u64().unwrap()).sum()
}
