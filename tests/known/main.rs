//! Where known values come from, that none is lost, and files that are still being written.

#[path = "../common/mod.rs"]
mod common;

mod completeness;
mod growing;
mod overwritten;
mod passwords;
mod sources;

/// Asserts that the view has `path` with its real size and without `value`.
#[track_caller]
fn assert_masked(shop: &common::Shop, path: &str, value: &str) {
    let (real, view) = (shop.read_real(path), shop.read_view(path));
    assert!(real.contains(value) && !view.contains(value) && view.len() == real.len(), "{path}: {view}");
}
