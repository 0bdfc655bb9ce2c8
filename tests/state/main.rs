//! What happens around a view: its daemon is killed, its project moves, or its state is damaged.

#[path = "../common/mod.rs"]
mod common;
#[path = "../run/harness.rs"]
mod harness;

mod damage;
mod killing;
mod moving;

use common::Shop;
use harness::Sandboxed;

/// A password that only its context gives away.
fn password() -> String {
    ["tulip", "garden", "42"].concat()
}

/// Leaves the project with something of each kind in its state: a password that only the store masks, an edit that
/// awaits review, a trusted task with a pinned file, and an attempt in the audit log.
fn work_in(shop: &Shop) {
    let policy = "[tasks.job]\ncommand = ['echo', 'ran']\npinned = ['README.md']\n";
    shop.outside(&format!("echo 'password: {}' > db.yml; printf %s \"{policy}\" >> veilfs.toml", password())).ok();
    shop.run("sed -i s/password/login/ db.yml; echo CACHE=on > .env; ! cat conf/prod/key").ok();
    shop.veilfs(&["trust"]).ok();
    assert_eq!(shop.read_real("db.yml"), format!("login: {}\n", password()));
}

/// Asserts that the agent has been shown `db.yml`, without the password.
#[track_caller]
fn assert_masked(seen: &str) {
    assert!(seen.contains("login: ") && !seen.contains(&password()), "{seen}");
}
