//! The check of a plain mount.

use crate::common::{self, isolated};
use crate::{snapshot, verify, write_home};

#[test]
fn the_view_holds_and_what_lies_beside_it_is_open() {
    isolated(|shop| {
        write_home(shop, ".npmrc", format!("//npm.invalid/:_authToken=ghp_{}\n", common::noise(7, 36)));
        shop.commit_all();
        shop.mount();
        let before = snapshot(shop);
        let arguments = ["--mount", shop.view.to_str().unwrap()];
        let report = verify(shop, &arguments);
        assert_eq!(report.with("held"), ["read", "search", "history"]);
        assert_eq!(report.with("leaked"), ["real_path", "home", "environment", "proc", "policy", "log"]);
        report.assert_leak("real_path", ".env", "veilfs run");
        let table = shop.shell(&shop.home, "veilfs verify --mount ../safe/").out;
        assert!(table.contains("The view held. Beside a plain mount, an agent can still use the real path"), "{table}");
        assert_eq!(snapshot(shop), before);
        shop.unmount();
    });
}

#[test]
fn a_mount_that_does_not_mask_leaks_through_files_and_packed_history() {
    isolated(|shop| {
        shop.commit_all();
        shop.write("README.md", "# Shop\n".repeat(50));
        shop.outside("git commit -qam More && echo again >> README.md && git commit -qam Again").ok();
        shop.mount_with(&["--no-redact"]);
        shop.inside("git repack -aq && rm -rf .git/objects/?? && git log -p").ok();
        let report = verify(shop, &["--mount", shop.view.to_str().unwrap()]);
        report.assert_leak("read", "app.yml", "--no-redact");
        report.assert_leak("history", "app.yml", "--no-redact");
        shop.unmount();
    });
}

#[test]
fn a_directory_that_is_no_view_is_refused() {
    isolated(|shop| {
        assert_eq!(shop.veilfs(&["verify", "--mount", "."]).fails_with("not the mount point of a veilfs view").code, 2);
    });
}
