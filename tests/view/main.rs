//! The view, through a real mount.

#[path = "../common/mod.rs"]
mod common;

mod commands;
mod costs;
mod following;
mod live;
mod manual;
mod model;
mod mounted_model;
mod ordinary;
mod policy;
mod reading;
mod restoring;
mod review;
mod saves;
mod secrecy;
mod store;
mod stress;
mod suites;
mod waiting;

use common::Shop;

/// The process id of the daemon that serves `mountpoint`, in the test's own PID namespace.
fn daemon_of(shop: &Shop, mountpoint: &std::path::Path) -> String {
    let script = format!("grep -lza -- '^{}$' /proc/[0-9]*/cmdline 2>/dev/null || true", mountpoint.display());
    let found = shop.shell(&shop.dir, &script).ok();
    let is_daemon =
        |pid: &&str| std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "veilfs\n");
    found.lines().filter_map(|line| line.split('/').nth(2)).find(is_daemon).expect("a daemon").to_owned()
}

/// How many bytes the daemon of the view has read (`rchar`) or written (`wchar`) so far.
fn daemon_bytes(shop: &Shop, counter: &str) -> u64 {
    let counters = std::fs::read_to_string(format!("/proc/{}/io", daemon_of(shop, &shop.view))).unwrap();
    counters.lines().find_map(|line| line.strip_prefix(counter)?.strip_prefix(": ")).unwrap().parse().unwrap()
}

/// Kills the daemon with no chance to clean up, and leaves its mount stale.
fn crash(shop: &Shop) {
    shop.shell(&shop.dir, &format!("kill -9 {}", daemon_of(shop, &shop.view))).ok();
    common::eventually("the mount is stale", || rustix::fs::statfs(&shop.view).is_err());
}

/// A password that only its context gives away.
fn weak_password() -> String {
    ["tulip", "garden", "42"].concat()
}
