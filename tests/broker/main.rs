//! The broker, through the real sandbox. Every server is the test's own, in a network that has no way out.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod agent;
mod api;
mod clients;
mod internet;
mod postgres;
mod refusals;
mod replies;
mod requests;
mod sources;
mod tasks;

use common::{Shop, noise};

/// A policy that gives the sandbox a network of its own, and one that does not.
const NETWORKS: [&str; 2] = ["network.allow = []\n", ""];

fn openai_key() -> String {
    ["sk", "proj", &noise(21, 64)].join("-")
}

fn anthropic_key() -> String {
    ["sk", "ant", "api03", &noise(22, 80)].join("-")
}

/// A key in no provider's format.
fn crm_key() -> String {
    format!("{}+/{}", noise(23, 15), noise(24, 15))
}

fn keys() -> [String; 5] {
    [common::env_key(), common::token(), openai_key(), anthropic_key(), crm_key()]
}

/// The events of one action, each as its operation, host and rule.
fn logged(shop: &Shop, action: &str) -> Vec<String> {
    let events = shop.events().into_iter().filter(|event| event["action"] == action);
    events.map(|event| ["op", "path", "rule"].map(|field| event[field].as_str().unwrap()).join(" ")).collect()
}
