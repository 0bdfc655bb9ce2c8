//! When something that veilfs needs is damaged or missing, it says what is lost and how to go on.

use std::fs;

use crate::common::{Shop, eventually, isolated};
use crate::harness::{Sandboxed, Talk};
use crate::{as_both_users, assert_masked, work_in};

as_both_users!(a_low_limit_of_open_files_is_raised_or_named, state_that_is_removed_while_mounted_unmasks_nothing);

fn a_low_limit_of_open_files_is_raised_or_named(shop: &mut Shop) {
    shop.commit_all();
    let mount = "veilfs mount --background . ../safe; cat ../safe/conf/dev.txt; veilfs unmount ../safe";
    for command in [mount, "veilfs run -q -- cat conf/dev.txt"] {
        shop.outside(&format!("ulimit -n 16; {command}")).fails_with("may open only 16 files");
        for enough in ["-Sn 16", "-n 64"] {
            assert!(shop.outside(&format!("ulimit {enough}; {command}")).ok().ends_with("dev\n"));
        }
    }
}

/// Ways in which a file is damaged: it is cut short, or overwritten with bytes that are not text.
const DAMAGE: [&str; 2] = ["truncate -s 9", "printf '\\377%.0s' {1..200} >"];

#[test]
fn a_damaged_approval_is_named_and_can_be_given_again() {
    isolated(|shop| {
        work_in(shop);
        for (file, damage) in ["trust", "pins/job"].into_iter().flat_map(|file| DAMAGE.map(|it| (file, it))) {
            let file = shop.state().join(file).display().to_string();
            shop.outside(&format!("{damage} {file}; veilfs task job")).fails_with(&format!("{file} is damaged"));
            assert!(shop.outside("veilfs trust; veilfs task job").ok().ends_with("ran\n"));
        }
    });
}

#[test]
fn a_damaged_record_of_the_project_stops_veilfs_until_the_user_says_whose_it_is() {
    isolated(|shop| {
        work_in(shop);
        for damage in DAMAGE {
            shop.outside(&format!("{damage} {}/project", shop.state().display())).ok();
            let told = shop.run("cat db.yml").fails_with("project is damaged").err;
            shop.outside(told.split('`').nth(1).unwrap()).ok();
            assert_masked(&shop.run("cat db.yml").ok());
        }
    });
}

#[test]
fn a_damaged_record_of_a_synced_file_keeps_the_newer_side() {
    isolated(|shop| {
        shop.configure("[agents.robot]\nsync = ['~/.login']");
        let agent = "veilfs run -q --agent robot -- sh -c 'cat ~/.login'";
        shop.outside(&format!("echo first > ~/.login; {agent}")).ok();
        for (round, damage) in DAMAGE.into_iter().enumerate() {
            let state = shop.state().display().to_string();
            let ran = shop.outside(&format!("{damage} {state}/synced/*; echo {round} > ~/.login; {agent}"));
            assert!(ran.err.contains("is damaged, so the newer of"), "{ran}");
            assert_eq!(ran.ok(), format!("{round}\n"));
            assert_eq!(shop.outside(agent).err, "");
        }
    });
}

#[test]
fn each_missing_part_is_named_once_with_what_is_lost() {
    isolated(|shop| {
        work_in(shop);
        for (part, loss) in [("audit.jsonl", "events"), ("overlay", "own copies"), ("store/journal", "veilfs scan")] {
            let part = shop.state().join(part).display().to_string();
            let ran = shop.outside(&format!("rm -r {part}; veilfs run -q -- true"));
            assert!(
                ran.code == 0 && ran.err.contains(&format!("{part} is missing")) && ran.err.contains(loss),
                "{ran}"
            );
            assert!(!shop.run("true").err.contains("missing"));
        }
    });
}

#[test]
fn a_part_that_cannot_be_used_is_named_with_the_way_on() {
    isolated(|shop| {
        work_in(shop);
        for (part, advice) in
            [("audit.jsonl", "move it away"), ("overlay", "move the file"), ("homes", "move the file")]
        {
            let part = shop.state().join(part).display().to_string();
            shop.outside(&format!("rm -r {part}; echo junk > {part}")).ok();
            shop.run("true").fails_with(advice).fails_with(&part);
            assert_masked(&shop.outside(&format!("rm {part}; veilfs run -q -- cat db.yml")).ok());
        }
    });
}

fn mounted(shop: &Shop) -> Talk {
    let mut command = shop.command("veilfs");
    command.args(["mount", ".", "../safe"]);
    let mut daemon = Talk::piped(command);
    daemon.expect("audit log");
    daemon
}

/// Removes all state while the daemon is stopped, runs `meanwhile`, and lets the daemon go on.
fn remove_state(shop: &Shop, daemon: &Talk, meanwhile: &str) {
    let pid = daemon.child.id();
    shop.outside(&format!("kill -STOP {pid}; rm -r ~/.local; {meanwhile}; kill -CONT {pid}")).ok();
}

fn state_that_is_removed_while_mounted_unmasks_nothing(shop: &mut Shop) {
    work_in(shop);
    let (mut daemon, state) = (mounted(shop), shop.state());
    remove_state(shop, &daemon, "true");
    assert_masked(&shop.inside("echo '# more' >> db.yml; sed -i s/3000/4000/ app.yml; cat db.yml").ok());
    assert_eq!(shop.read_real("app.yml"), crate::common::app_yml().replace("3000", "4000"));
    daemon.expect("was removed while it was in use");
    shop.inside("echo CACHE=off > .env").fails_with("Input/output error");
    daemon.expect("start the view again");
    shop.inside("! rm veilfs.toml").ok();
    shop.unmount();
    assert_eq!(daemon.exit_code(), Some(0));

    assert_eq!(shop.state(), state);
    assert_masked(&shop.run("cat db.yml; echo CACHE=off > .env").ok());
    shop.expect_event("hidden", "conf/prod");
    shop.expect_event("refused", "veilfs.toml");
    shop.veilfs(&["audit", "--check"]).ok();
}

#[test]
fn an_idle_view_brings_a_removed_store_back_before_it_is_killed() {
    isolated(|shop| {
        work_in(shop);
        let (mut daemon, journal) = (mounted(shop), shop.state().join("store/journal"));
        remove_state(shop, &daemon, "true");
        eventually("the store is back", || journal.exists());
        daemon.child.kill().unwrap();
        assert_masked(&shop.run("cat db.yml").ok());
    });
}

#[test]
fn a_view_never_takes_an_empty_store_in_place_of_its_own() {
    isolated(|shop| {
        work_in(shop);
        let (mut daemon, store) = (mounted(shop), shop.state().join("store"));
        remove_state(shop, &daemon, "veilfs review --list");
        shop.inside("cat db.yml").fails_with("Input/output error");
        daemon.expect("journal.replaced to journal");
        shop.unmount();
        daemon.exit_code();
        fs::rename(store.join("journal.replaced"), store.join("journal")).unwrap();
        assert_masked(&shop.run("cat db.yml").ok());
    });
}
