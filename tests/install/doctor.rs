//! Each test takes one thing away, inside its own namespaces, and `doctor` must name that thing.

use serde_json::Value;

use crate::common::{Shop, isolated};

/// Runs `doctor` at the end of `prefix`, and returns each failed check as "check: cause", with the text report.
fn diagnosis(shop: &Shop, prefix: &str) -> (Vec<String>, String) {
    let json = shop.outside(&format!("{prefix} veilfs doctor --json"));
    let report: Value = serde_json::from_str(&json.out).unwrap_or_else(|_| panic!("{json}"));
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "fail");
    let failed: Vec<_> =
        failed.map(|check| format!("{}: {}", check["check"], check["cause"]).replace('"', "")).collect();
    let runs = shop.outside(&format!("XDG_STATE_HOME=$PWD/../state {prefix} veilfs run veilfs --version")).code == 0;
    assert_eq!((json.code, &report["ready"]), (i32::from(!runs), &runs.into()), "{json}");
    (failed, shop.outside(&format!("{prefix} veilfs doctor")).out)
}

#[test]
fn a_machine_that_runs_these_tests_is_ready_and_is_left_as_it_was() {
    isolated(|shop| {
        let mounts = || shop.outside("cat /proc/self/mountinfo; ls -A ~").ok();
        let before = mounts();
        let (failed, text) = diagnosis(shop, "TMPDIR=~");
        assert!(failed.is_empty() && text.contains("can mount a view"), "{text}");
        assert_eq!(mounts(), before);
    });
}

#[test]
fn a_missing_device_is_the_only_failure() {
    isolated(|shop| {
        shop.outside(
            "mkdir ../dev && touch ../dev/null && mount --bind /dev/null ../dev/null && mount --rbind ../dev /dev",
        )
        .ok();
        let (failed, text) = diagnosis(shop, "");
        assert_eq!(failed, ["device: device"]);
        assert!(text.contains("modprobe fuse") || text.contains("--device /dev/fuse"), "{text}");
    });
}

#[test]
fn a_missing_capability_is_told_from_a_missing_device() {
    isolated(|shop| {
        let (failed, text) = diagnosis(shop, "setpriv --bounding-set -sys_admin --inh-caps -sys_admin");
        assert_eq!(failed, ["mount: capability"]);
        assert!(text.contains("SYS_ADMIN"), "{text}");
    });
}

#[test]
fn user_namespaces_that_are_turned_off_get_their_setting() {
    isolated(|shop| {
        // The limit belongs to the user namespace that unshare makes here, not to the machine.
        let limited =
            r#"unshare --map-root-user --mount sh -c 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"' sh"#;
        let (failed, text) = diagnosis(shop, limited);
        assert_eq!(failed, ["sandbox: user-namespace"]);
        assert!(text.contains("user.max_user_namespaces="), "{text}");
    });
}

#[test]
fn a_proc_that_is_partly_covered_is_named() {
    isolated(|shop| {
        shop.mask_proc();
        assert_eq!(diagnosis(shop, "").0, ["sandbox: masked-proc"]);
    });
}

#[test]
fn an_ordinary_user_with_no_fusermount_is_told_the_package() {
    isolated(|shop| {
        shop.become_ordinary_user();
        let (failed, text) = diagnosis(shop, "PATH=../bin");
        assert_eq!(failed, ["mount: fusermount"]);
        assert!(text.contains("install fuse3"), "{text}");
    });
}

#[test]
fn the_apparmor_profile_names_this_copy_of_the_program() {
    isolated(|shop| {
        let profile = shop.veilfs(&["doctor", "--apparmor-profile"]).ok();
        let attached = format!("profile veilfs \"{}/bin/veilfs\" flags=(", shop.dir.display());
        assert!(profile.contains(&attached) && !profile.contains("/usr/bin"), "{profile}");
        assert!(profile.contains("/** px -> veilfs//&veilfs-child,") && profile.contains("deny userns,"), "{profile}");
        shop.outside("cp ../bin/veilfs 'veil*' && './veil*' doctor --apparmor-profile").fails_with("plainer path");
    });
}
