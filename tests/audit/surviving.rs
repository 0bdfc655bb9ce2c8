//! The log under several writers, crashes, a full disk and a writer that will not give up its turn.

use std::fs::{self, File};
use std::path::Path;
use std::process::Child;

use crate::common::{Shop, eventually, isolated};
use crate::{attempts, log_file, matching};

/// Mounts in the foreground, with the daemon's messages in `stderr` of the scratch directory.
fn serve(shop: &Shop, view: &Path, flags: &[&str]) -> Child {
    let stderr = File::create(shop.dir.join("stderr")).unwrap();
    let daemon = shop.command("veilfs").arg("mount").args(flags).arg(&shop.real).arg(view).stderr(stderr).spawn();
    eventually("the view is mounted", || view.join("README.md").exists());
    daemon.unwrap()
}

fn said(shop: &Shop) -> String {
    fs::read_to_string(shop.dir.join("stderr")).unwrap()
}

#[test]
fn two_mounts_share_one_chain_and_it_survives_kill_9() {
    isolated(|shop| {
        let second = shop.dir.join("second");
        fs::create_dir(&second).unwrap();
        shop.mount();
        let mut daemon = serve(shop, &second, &[]);
        shop.inside("for view in . ../second; do (for _ in {1..100}; do cat $view/.env; done) & done; wait").ok();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
        shop.inside("cat .env").ok();
        assert_eq!(shop.events().len(), 201);
        assert!(shop.veilfs(&["audit", "--check"]).ok().starts_with("intact: 201 events"));
        assert_eq!(matching(shop, &["--run", "last"]).len(), 101);
    });
}

#[test]
fn a_full_disk_is_reported_once_and_loses_nothing() {
    isolated(|shop| {
        shop.outside("mkdir ../small && mount -t tmpfs -o size=64k none ../small").ok();
        let log = ["--audit-log", "../small/log"];
        let mut daemon = serve(shop, &shop.view, &log);
        shop.outside("cat /dev/zero > ../small/ballast").fails_with("No space");
        assert_eq!(shop.inside("for _ in {1..50}; do cat .env; done").ok(), "");
        assert_eq!(said(shop).matches("error: cannot write the audit log").count(), 1, "{}", said(shop));

        shop.outside("rm ../small/ballast").ok();
        eventually("the daemon says that it has caught up", || said(shop).contains("being written again"));
        assert_eq!(attempts(&matching(shop, &log)), 50);
        assert!(shop.veilfs(&["audit", "--check", log[0], log[1]]).ok().starts_with("intact"));
        shop.unmount();
        daemon.wait().unwrap();
    });
}

#[test]
fn a_writer_stopped_in_its_turn_does_not_stop_the_view() {
    isolated(|shop| {
        shop.mount();
        let turn = File::open(log_file(shop)).unwrap();
        turn.lock().unwrap();
        shop.inside("for _ in {1..20}; do cat .env; done").ok();
        assert!(shop.events().is_empty());
        drop(turn);
        eventually("the waiting events are written", || shop.events().len() == 20);
    });
}

#[test]
fn a_log_that_is_deleted_starts_again() {
    isolated(|shop| {
        shop.mount();
        shop.inside("cat .env").ok();
        fs::remove_file(log_file(shop)).unwrap();
        shop.inside("cat app.yml").ok();
        assert_eq!(shop.events().len(), 1);
        shop.veilfs(&["audit", "--check"]).ok();
    });
}

#[test]
fn a_log_below_the_mount_point_does_not_go_through_the_view() {
    isolated(|shop| {
        let log = shop.view.join("log");
        let view = shop.view.to_str().unwrap();
        let mounted = shop.veilfs(&["mount", "--background", "--audit-log", log.to_str().unwrap(), ".", view]);
        mounted.ok();
        shop.inside("cat .env").ok();
        shop.unmount();
        assert_eq!(matching(shop, &["--audit-log", log.to_str().unwrap()]).len(), 1);
        assert!(!shop.real.join("log").exists());
    });
}
