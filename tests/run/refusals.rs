//! When a layer cannot be set up, nothing runs, and the message names the cause and the fix.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::common::{Shop, isolated};
use crate::harness::{Sandboxed, expect_nothing_left};

/// From here on, the test and what it starts meet a kernel without this call.
pub fn without(call: libc::c_long) {
    let missing = SeccompAction::Errno(libc::ENOSYS as u32);
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new([(call, Vec::new())].into(), SeccompAction::Allow, missing, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[track_caller]
fn assert_refused(shop: &Shop, reason: &str) {
    let ran = shop.run("echo ran").fails_with(reason);
    assert_eq!((ran.code, ran.out.as_str(), ran.err.lines().count()), (1, "", 1), "{ran}");
    expect_nothing_left();
}

#[test]
fn a_missing_call_stops_the_start() {
    isolated(|shop| {
        // Each fails earlier than the one before it.
        for (call, reason) in [
            (libc::SYS_landlock_restrict_self, "cannot apply Landlock"),
            (libc::SYS_pivot_root, "must allow pivot_root"),
            (libc::SYS_fsopen, "cannot mount the view"),
            (libc::SYS_unshare, "unprivileged user namespaces"),
        ] {
            without(call);
            assert_refused(shop, reason);
        }
    });
}

#[test]
fn a_kernel_without_seccomp_is_refused() {
    isolated(|shop| {
        without(libc::SYS_seccomp);
        assert_refused(shop, "CONFIG_SECCOMP_FILTER");
    });
}

#[test]
fn only_the_policy_can_leave_abstract_sockets_open() {
    isolated(|shop| {
        without(libc::SYS_landlock_create_ruleset);
        let run = format!("{} veilfs run", crate::kernels::under_a_listener());
        let ran = shop.outside(&format!("{run} echo ran")).fails_with("cannot shut the host's abstract sockets");
        assert_eq!((ran.code, ran.out.as_str(), ran.err.lines().count()), (1, "", 1), "{ran}");
        shop.configure("[sandbox]\noptional = ['socket-scope']");
        let ran = shop.outside(&format!(r#"{run} sh -c 'cd /; unshare -Urm umount -l "$OLDPWD"; cat "$OLDPWD/.env"'"#));
        assert!(ran.err.contains("the host's abstract sockets are open; no Landlock"), "{ran}");
        assert_eq!(ran.ok(), "");
    });
}

#[test]
fn a_closed_fuse_device_is_named() {
    isolated(|shop| {
        if crate::common::started_by_root() {
            shop.become_ordinary_user();
            shop.write("../closed", "");
            rustix::mount::mount_bind(shop.dir.join("closed"), "/dev/fuse").unwrap();
        } else {
            // No mode closes a user's own file to them in their own namespace.
            shop.outside("mount --bind /dev/fuse /dev/fuse; mount -o remount,bind,nodev /dev/fuse").ok();
            shop.become_ordinary_user();
        }
        assert_refused(shop, "mode 0666");
    });
}

#[test]
fn a_masked_proc_is_named() {
    isolated(|shop| {
        shop.mask_proc();
        shop.become_ordinary_user();
        assert_refused(shop, "unmask /proc");
    });
}

#[test]
fn the_root_and_the_home_are_no_projects() {
    isolated(|shop| {
        for (dir, reason) in
            [("/", "holds your home"), ("~", "is your home"), ("..", "holds your home"), ("/usr", "system")]
        {
            assert_eq!(shop.outside(&format!("veilfs run --project {dir} -- true")).fails_with(reason).code, 2);
        }
        shop.run("veilfs run -- true").fails_with("a veilfs sandbox already");
    });
}

#[test]
fn a_bad_policy_names_its_line() {
    isolated(|shop| {
        for (policy, reason) in [
            ("read = ['~other/x']", "config.toml:2: bad path"),
            ("env = ['TOKEN=value']", "config.toml:2: expected a variable's name"),
            ("env = ['*']", "config.toml:2: expected a variable's name"),
            ("read = ['/']", "cannot share /"),
            ("write = ['/proc/1']", "cannot share /proc/1"),
            ("[agents.'../x']", "bad name"),
        ] {
            shop.configure(&format!("[sandbox]\n{policy}"));
            assert_eq!(shop.run("true").fails_with(reason).code, 2);
        }
        shop.configure("[sandbox]\nread = ['..']");
        shop.veilfs(&["run", "--audit-log", "../log", "true"]).fails_with("a directory of its own");
    });
}
