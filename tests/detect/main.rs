//! Detection as users meet it: `scan`, `filter`, `init`, the `[redact]` keys and the mounted view.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod baseline;
mod filter;
mod init;
mod inside;
mod policy;
mod scan;
mod view;

/// A private key block with a random body.
fn key_block() -> String {
    let body: String = (0..5).map(|line| common::noise(100 + line, 64) + "\n").collect();
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("-----{word} PRIVATE KEY-----\n"));
    begin + &body + &end
}
