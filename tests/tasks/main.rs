//! `veilfs task`, from inside a sandbox and from outside.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod inputs;
mod limits;
mod masking;
mod process;
mod servers;
mod sources;

use common::Shop;
use harness::Sandboxed;

/// Defines the task `job`: a bash script that gets the key in `.env`. `more` goes on in the task's table.
fn define(shop: &Shop, script: &str, more: &str) {
    shop.configure(&format!(
        "[secrets]\nSTRIPE_KEY = {{ dotenv = '.env', key = 'STRIPE_KEY' }}\n\
         [tasks.job]\ncommand = ['bash', '-ec', '''\n{script}\n''', 'job']\nsecrets = ['STRIPE_KEY']\n{more}"
    ));
}

/// What `sha256sum` prints for a value, by which a task shows that it has the real one.
fn digest(shop: &Shop, value: &str) -> String {
    common::Ran::of(shop.command("sh").args(["-c", "printf %s \"$0\" | sha256sum | cut -c-12", value])).ok()
}

/// A command that prints the digest of a variable.
fn prove(variable: &str) -> String {
    format!("printf %s \"${variable}\" | sha256sum | cut -c-12")
}
