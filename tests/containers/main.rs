//! Archives, compressed files and SQLite databases, through a real mount.

#[path = "../common/mod.rs"]
mod common;

mod archives;
mod both_sides;
mod changes;
mod databases;
mod limits;

use common::Shop;

/// Runs a script in a scratch directory, with the fake token in `$T` and the real project in `$P`.
#[track_caller]
fn prepare(shop: &Shop, script: &str) {
    let variables = format!("T={} P={}", common::token(), shop.real.display());
    shop.shell(&shop.dir, &format!("{variables}; cd \"$(mktemp -d -p .)\"\n{script}")).ok();
}

/// Asserts that the view lists `path` with its real size and refuses to open it, and that `explain` gives `reason`.
#[track_caller]
fn assert_withheld(shop: &Shop, path: &str, reason: &str) {
    let size = |dir: &std::path::Path| dir.join(path).metadata().unwrap().len();
    common::eventually(&format!("{path} has its real size"), || size(&shop.view) == size(&shop.real));
    let opened = std::fs::File::open(shop.view.join(path));
    assert_eq!(opened.err().map(|cause| cause.kind()), Some(std::io::ErrorKind::PermissionDenied), "{path}");
    let explained = shop.veilfs(&["explain", path]).out;
    assert!([": withheld", reason, "paths.unscanned"].iter().all(|part| explained.contains(part)), "{explained}");
    common::assert_no_secret(explained);
}

#[track_caller]
fn assert_served(shop: &Shop, path: &str) {
    let read = |dir: &std::path::Path| std::fs::read(dir.join(path)).unwrap_or_else(|cause| panic!("{path}: {cause}"));
    assert!(read(&shop.view) == read(&shop.real), "{path} differs");
}
