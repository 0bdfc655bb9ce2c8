//! `mount`, `unmount` and `explain` as a user runs them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::common::{Shop, assert_no_secret, isolated};

fn is_mounted(shop: &Shop) -> bool {
    std::fs::read_to_string("/proc/self/mounts").unwrap().contains(shop.view.to_str().unwrap())
}

#[test]
fn mount_prints_one_line_and_unmounts_on_a_signal() {
    isolated(|shop| {
        for signal in ["INT", "TERM"] {
            let mut daemon =
                shop.command("veilfs").args(["mount", ".", "../safe"]).stdout(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(daemon.stdout.take().unwrap()).lines();
            let summary = lines.next().unwrap().unwrap();
            assert!(
                summary.contains("1 path hidden, 1 file emptied, secrets masked") && summary.ends_with("audit.jsonl"),
                "{summary}"
            );
            let _in_use = (signal == "TERM").then(|| std::fs::File::open(shop.view.join("README.md")).unwrap());
            shop.outside(&format!("kill -{signal} {}", daemon.id())).ok();
            assert!(daemon.wait().unwrap().success() && lines.next().is_none() && !is_mounted(shop));
        }
    });
}

#[test]
fn a_stale_mount_is_cleared_by_mount_and_by_unmount() {
    isolated(|shop| {
        shop.mount();
        crate::crash(shop);
        shop.mount();
        assert_eq!(shop.read_view("README.md"), "# Shop\n");
        crate::crash(shop);
        shop.unmount();
        assert!(!is_mounted(shop));
    });
}

#[test]
fn unmount_refuses_a_view_in_use_and_anything_that_is_no_view() {
    isolated(|shop| {
        shop.veilfs(&["unmount", "/proc"]).fails_with("no view is mounted");
        shop.mount();
        shop.inside("veilfs unmount ../safe").fails_with("in use");
        shop.inside("veilfs unmount --lazy ../safe").ok();
        assert!(!is_mounted(shop));
    });
}

#[test]
fn a_view_can_be_unmounted_while_it_is_warming_up() {
    isolated(|shop| {
        shop.outside("mount -t tmpfs none conf; cd conf; seq 40000 | xargs mkdir").ok();
        shop.mount();
        shop.unmount();
        assert!(!is_mounted(shop));
    });
}

#[test]
fn a_read_only_view_refuses_and_logs_every_change() {
    isolated(|shop| {
        shop.mount_with(&["--read-only"]);
        for script in [
            "touch new",
            "echo x >> README.md",
            "rm README.md",
            "mv README.md x",
            "chmod 600 app.yml",
            "echo A=1 > .env",
            "mkdir d",
        ] {
            shop.inside(script).fails_with("Read-only");
        }
        assert_eq!(shop.read_view("README.md"), "# Shop\n");
        shop.expect_event("refused", "new");
    });
}

#[test]
#[ignore = "needs root, to act as another user"]
fn allow_other_admits_other_users_as_themselves() {
    isolated(|shop| {
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        shop.outside("chmod 777 .").ok();
        shop.mount();
        shop.outside(&format!("{as_nobody} ls ../safe")).fails_with("Permission denied");
        shop.unmount();
        shop.mount_with(&["--allow-other"]);
        assert_no_secret(shop.inside(&format!("{as_nobody} sh -c 'cat app.yml; touch mine'")).ok());
        shop.inside(&format!("{as_nobody} sh -c 'echo x >> README.md'")).fails_with("Permission denied");
        assert_eq!(shop.outside("stat -c %u:%g mine").ok(), "65534:65534\n");
        assert_eq!(shop.expect_event("redacted", "app.yml")["uid"], 65534);
    });
}

#[test]
fn bad_places_get_a_clear_error_and_change_nothing() {
    isolated(|shop| {
        for (source, at, reason) in [
            ("../missing", "../safe", "cannot open the project ../missing"),
            ("README.md", "../safe", "not a directory"),
            (".", "conf", "inside the project"),
            (".", "..", "would cover the project"),
            (".", "../bin", "busy"),
            (".", "../nowhere", "does not exist"),
        ] {
            assert_eq!(shop.veilfs(&["mount", "--background", source, at]).fails_with(reason).code, 2);
        }
        assert!(!shop.home.join(".local").exists());
        shop.mount();
        shop.veilfs(&["mount", ".", "../safe"]).fails_with("busy with the view of");
    });
}

#[test]
fn a_missing_device_is_named_with_its_fix() {
    isolated(|shop| {
        shop.outside("mount -t tmpfs none /dev; veilfs mount . ../safe").fails_with("modprobe fuse");
    });
}

#[test]
#[ignore = "needs root, to act as another user"]
fn a_missing_helper_is_named_with_its_fix() {
    isolated(|shop| {
        shop.outside("for helper in /usr/bin/fusermount3 /bin/fusermount3; do mount --bind /dev/null $helper; done")
            .ok();
        shop.become_ordinary_user();
        shop.veilfs(&["mount", ".", "../safe"]).fails_with("install fuse3");
    });
}

#[test]
fn a_log_that_cannot_be_written_is_said_loudly() {
    isolated(|shop| {
        shop.veilfs(&["mount", "--audit-log", "/proc/none/log", ".", "../safe"]).fails_with("/proc/none");
        shop.shell(&shop.dir, "mkdir logs; mount -t tmpfs -o size=16k none logs").ok();
        shop.mount_with(&["--audit-log", "../logs/audit.jsonl"]);
        shop.outside("cat /dev/zero > ../logs/filler").fails_with("No space");
        shop.inside("for i in $(seq 30); do cat app.yml; done").ok();
        let said = shop.veilfs(&["unmount", "../safe"]).err;
        assert!(said.contains("error") && said.contains("audit log"), "{said}");
    });
}

#[test]
fn explain_names_the_verdict_the_rule_and_its_file() {
    isolated(|shop| {
        let explain = |path| shop.veilfs(&["explain", path]).ok();
        assert!(explain("conf/prod/key").starts_with(&format!(
            "conf/prod/key: hidden\n  rule: `/conf/prod/` ({}/veilfs.toml:2)",
            shop.real.display()
        )));
        assert!(explain("new/.env").starts_with("new/.env: emptied\n  rule: `.env` (built-in defaults"));
        assert!(explain("app.yml").starts_with("app.yml: masked\n  rule: github"));
        assert!(explain("./README.md").starts_with("README.md: visible"));
        assert!(explain("veilfs.toml").contains("read-only: `veilfs.toml`"));
        shop.veilfs(&["explain", "/etc/passwd"]).fails_with("not in the project");
        shop.mount();
        let json: serde_json::Value =
            serde_json::from_str(&shop.inside("cd conf; veilfs explain --json prod").ok()).unwrap();
        assert_eq!(
            (&json["path"], &json["verdict"], &json["rule"]),
            (&"conf/prod".into(), &"hidden".into(), &"/conf/prod/".into())
        );
    });
}

#[test]
fn the_library_mounts_a_view_and_unmounts_it_on_drop() {
    isolated(|shop| {
        let mut options = veilfs::MountOptions::default();
        options.read_only = true;
        let mount = veilfs::Mount::new(&shop.real, &shop.view, &options).unwrap();
        assert!(mount.summary().contains("read-only"));
        assert_no_secret(shop.inside("cat app.yml .env").ok());
        assert_eq!(veilfs::Mount::new(&shop.real, &shop.view, &options).err().map(|error| error.exit_code()), Some(2));
        drop(mount);
        assert!(!is_mounted(shop));
    });
}

#[test]
fn the_library_tells_the_kind_of_an_error_and_the_outcome_of_a_mount() {
    use veilfs::{ErrorKind, Mount, MountOptions};
    isolated(|shop| {
        let kind =
            |project: &std::path::Path, at| Mount::new(project, at, &MountOptions::default()).err().map(|it| it.kind());
        assert_eq!(kind(&shop.dir.join("missing"), &shop.view), Some(ErrorKind::Usage));
        assert_eq!(kind(&shop.real, &shop.real), Some(ErrorKind::MountPoint));

        let mount = Mount::new(&shop.real, &shop.view, &MountOptions::default()).unwrap();
        shop.inside("cat app.yml; echo A=1 > .env; ! rm .env").ok();
        let outcome = mount.finish().unwrap();
        assert_eq!((outcome.counts.redacted, outcome.counts.refused, outcome.pending), (1, 1, 1));
        assert_eq!(mount.finish().unwrap().counts, outcome.counts);
        drop(mount);

        std::fs::write(shop.state().join("store/journal"), "damaged\n").unwrap();
        assert_eq!(kind(&shop.real, &shop.view), Some(ErrorKind::State));
        shop.write("veilfs.toml", "[nonsense]\n");
        assert_eq!(kind(&shop.real, &shop.view), Some(ErrorKind::Policy));
    });
}

#[test]
fn the_debug_log_names_each_failed_request_once_with_its_path_and_reason() {
    isolated(|shop| {
        shop.write(format!("{}/file", crate::common::token()), "");
        shop.outside("VEILFS_LOG=debug veilfs mount --background . ../safe").ok();
        shop.inside("! cat conf/prod/key; ! unlink .env; ! rmdir ghp_*; ! ln app.yml link").ok();
        let log = shop.veilfs(&["unmount", "../safe"]).err;
        assert_no_secret(&log);
        for (request, reason) in [
            ("lookup ./conf/prod:", "(os error 2): hidden by the rule `/conf/prod/`"),
            ("remove ./.env:", "(os error 1): refused by the rule `.env"),
            ("remove ./ghp_REDACTED", "(os error 39): the real filesystem gave this error"),
            ("link ./app.yml:", "(os error 1): refused by the rule `github"),
        ] {
            let lines: Vec<&str> = log.lines().filter(|line| line.contains(request)).collect();
            assert!(matches!(lines[..], [line] if line.contains(reason)), "{request} {reason} in:\n{log}");
        }
    });
}
