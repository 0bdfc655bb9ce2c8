//! The shadow lasts between sessions, and several share it.

use std::process::{Child, Stdio};

use crate::common::{Ran, Shop, assert_no_secret, eventually, isolated, noise};
use crate::story::mounted;

fn mount_in_foreground(shop: &Shop) -> Child {
    let daemon =
        shop.command("veilfs").arg("mount").arg(&shop.real).arg(&shop.view).stderr(Stdio::null()).spawn().unwrap();
    eventually("the view is served", || shop.view.join("app.yml").exists());
    daemon
}

fn mount_second(shop: &Shop, flags: &[&str]) -> Ran {
    std::fs::create_dir(shop.dir.join("second")).unwrap();
    Ran::of(shop.command("veilfs").args(["mount", "--background"]).args(flags).args([".", "../second"]))
}

#[test]
fn no_commit_is_lost_whenever_veilfs_is_killed() {
    isolated(|shop| {
        shop.commit_all();
        for round in 0..8 {
            let mut daemon = mount_in_foreground(shop);
            shop.inside(&format!("echo {round} >> app.yml && git commit -qam {round}")).ok();
            std::thread::sleep(std::time::Duration::from_millis(round * 20));
            daemon.kill().unwrap();
            daemon.wait().unwrap();
            shop.outside("umount -l ../safe").ok();
        }
        shop.mount();
        shop.await_outside("git log -8 --format=%s | xargs", "7 6 5 4 3 2 1 0");
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn two_sessions_share_the_shadow() {
    mounted("", |shop| {
        mount_second(shop, &[]).ok();
        for (n, view) in ["second", "safe", "second"].into_iter().enumerate() {
            shop.shell(&shop.dir.join(view), &format!("echo {n} >> app.yml && git commit -qam {n}")).ok();
            shop.await_outside("git log -1 --format=%s", &n.to_string());
            shop.await_same_head();
        }
        shop.outside("veilfs unmount ../second && git commit -q --allow-empty -m User").ok();
        shop.await_same_head();
        assert_eq!(shop.outside("git rev-list --count HEAD").ok(), "5\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_second_session_with_a_looser_policy_gets_no_git() {
    mounted("", |shop| {
        let second = mount_second(shop, &["--no-redact"]);
        assert!(second.code == 0 && second.err.contains("different policy"), "{second}");
        assert!(!shop.dir.join("second/.git").exists());
        assert_no_secret(shop.dump());
    });
}

#[test]
fn a_read_only_view_follows_the_user() {
    isolated(|shop| {
        shop.commit_all();
        shop.mount_with(&["--read-only"]);
        shop.outside("echo a >> app.yml && git commit -qam User").ok();
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn records_of_a_newer_version_are_left_alone() {
    mounted("", |shop| {
        shop.unmount();
        let ledger = shop.state().join("git/ledger.json");
        std::fs::write(&ledger, r#"{"version":99,"content":7}"#).unwrap();
        assert!(mount_second(shop, &[]).err.contains("newer veilfs"));
        assert!(std::fs::read_to_string(ledger).unwrap().contains("99"));
    });
}

#[test]
fn a_first_run_starts_before_the_shadow_is_made_but_knows_the_values_in_history() {
    isolated(|shop| {
        let old = noise(91, 32);
        shop.outside("git init -q; for _ in {1..210}; do git commit -qm Early --allow-empty; done").ok();
        shop.write("old/.env", format!("API_KEY={old}\n"));
        shop.commit_all();
        shop.outside("git rm -qr old && git commit -qm Second").ok();
        shop.write("notes.txt", format!("{old}\n"));
        // This git looks for no tag and copies no object until the agent has started.
        let wait = format!("until [ -e {}/started ]; do sleep 0.05; done", shop.real.display());
        let git =
            format!("#!/bin/sh\ncase \"$*\" in *describe*|*pack-objects*) {wait};; esac\nexec /usr/bin/git \"$@\"\n");
        shop.shell(&shop.dir, &format!("mkdir -p bin && cat > bin/git <<'EOF'\n{git}EOF\nchmod +x bin/git")).ok();
        let script = "cat notes.txt; test -d .git; /usr/bin/git log -1 --format=%s & touch started; wait $!";
        let out = shop.run(script).ok();
        assert!(!out.contains(&old) && out.contains("REDACTED") && out.ends_with("\nSecond\n"), "{out}");
    });
}
