//! The administrator's floor.

use crate::common::{Shop, assert_no_secret, isolated};
use crate::harness::Sandboxed;
use crate::verdict;

/// Writes the floor. The test's own mount namespace gets an /etc in memory, with links to the real one's entries.
pub fn set_floor(shop: &Shop, policy: &str) {
    let script = "mkdir etc; mount --rbind /etc etc; mount -t tmpfs none /etc
                  for entry in \"$PWD\"/etc/*; do case $entry in */veilfs) ;; *) /bin/ln -s \"$entry\" /etc;; esac; done
                  mkdir /etc/veilfs";
    if !shop.dir.join("etc").exists() {
        shop.shell(&shop.dir, script).ok();
    }
    std::fs::write("/etc/veilfs/policy.toml", policy).unwrap();
}

const LOOSE: &str = "[paths]\nshow = ['*', '.env']\nunscanned = ['*']\n\
                     [redact]\nenabled = false\nenv_files = 'keys'\nallow = ['^ghp']\n[git]\nmode = 'shadow'\n";

#[test]
fn no_layer_and_no_flag_loosens_the_floor() {
    isolated(|shop| {
        let floor = "[paths]\nhide = ['/conf/prod/', '*.md']\nshow = ['OPEN.md']\nempty = ['.env']\n\
                     [redact]\nenabled = true\n[git]\nmode = 'hidden'\n";
        set_floor(shop, floor);
        shop.write("OPEN.md", "open\n");
        shop.write("veilfs.toml", LOOSE);
        shop.commit_all();
        shop.configure(LOOSE);
        shop.veilfs(&["trust"]).ok();
        for flags in [&[][..], &["--policy", "veilfs.toml"]] {
            let script = "cat app.yml OPEN.md; test ! -s .env -a ! -e conf/prod -a ! -e README.md -a ! -e .git";
            let ran = crate::common::Ran::of(&mut shop.sandbox(flags, script));
            let closed = "ignoring git.mode, paths.unscanned, redact.allow, redact.enabled in";
            assert!(ran.err.contains(closed) && ran.err.contains("/etc/veilfs/policy.toml forbids"), "{ran}");
            assert_no_secret(ran.ok());
        }
        shop.outside("veilfs mount --no-redact . ../safe").fails_with("does not allow --no-redact");
        assert_eq!(verdict(shop, "conf", "prod/key"), "hidden");
    });
}

#[test]
fn what_the_floor_does_not_mention_is_left_to_the_user() {
    isolated(|shop| {
        set_floor(shop, "paths.hide = ['README.md']\n");
        shop.configure("paths.unscanned = ['app.yml']\nredact.env_files = 'keys'\ntasks.job.command = ['true']\n");
        assert!(shop.run("veilfs task job; cat .env").ok().contains("DEBUG=false"));
        assert_eq!(verdict(shop, ".", "app.yml"), "unscanned");

        set_floor(shop, "paths.hid = []\n");
        shop.run("true").fails_with("/etc/veilfs/policy.toml:1: unknown key `hid`");
    });
}

#[test]
fn a_command_must_pass_the_floors_list_and_the_users() {
    isolated(|shop| {
        set_floor(shop, "commands = { allow = ['^ls', '^id'], supervised = ['^timeout '] }\n");
        let script = "for it in ls id date 'timeout 9 date'; do $it > /dev/null && echo $it || true; done";
        assert_eq!(shop.run(script).ok(), "ls\nid\n");
        shop.configure("commands.allow = ['^ls', '^date', '^timeout ']\nagents.bash.commands = ['^date']\n");
        assert_eq!(shop.run(script).ok(), "ls\n");
    });
}
