//! State follows its project, and no other project gets it.

use crate::common::{Ran, Shop, isolated};
use crate::harness::{Sandboxed, Talk};
use crate::{as_both_users, assert_masked, work_in};

as_both_users!(state_follows_a_rename_and_a_newcomer_gets_none);

/// Runs a script in `dir`, which is relative to the scratch directory.
fn at(shop: &Shop, dir: &str, script: &str) -> Ran {
    Ran::of(shop.command("bash").args(["-ec", script]).current_dir(shop.dir.join(dir)))
}

/// Asserts that the project in `dir` has what [`work_in`] left, apart from trust. Returns whether the user was warned.
#[track_caller]
fn assert_has_the_state(shop: &Shop, dir: &str) -> bool {
    let ran = at(shop, dir, "veilfs run -q -- cat db.yml .env; veilfs review --list; veilfs audit");
    assert_masked(&ran.out);
    assert!(ran.code == 0 && ["CACHE=on", "  .env: ", "conf/prod"].iter().all(|it| ran.out.contains(it)), "{ran}");
    ran.err.contains("warning")
}

/// Asserts that the project in `dir` has none of it.
#[track_caller]
fn assert_starts_afresh(shop: &Shop, dir: &str) {
    at(shop, dir, "veilfs task job").fails_with("veilfs trust");
    let ran = at(shop, dir, "veilfs run -q -- sh -c 'cat .env 2>/dev/null; true'; veilfs review --list");
    assert_eq!((ran.code, ran.out.as_str()), (0, "Nothing awaits review.\n"), "{ran}");
    assert!(!at(shop, dir, "veilfs audit").out.contains("conf/prod"));
}

#[track_caller]
fn assert_trusted(shop: &Shop, dir: &str) {
    assert_eq!(at(shop, dir, "veilfs task job").ok(), "ran\n");
}

fn state_follows_a_rename_and_a_newcomer_gets_none(shop: &mut Shop) {
    work_in(shop);
    let state = shop.state();
    at(shop, "", "mkdir -p work/old; mv shop work/old/store; mv work/old work/new").ok();
    at(shop, "", "mkdir shop; cp work/new/store/{veilfs.toml,README.md} shop").ok();
    let told = at(shop, "shop", "veilfs run -q -- true").err;
    assert!(told.contains(&format!("{} keeps that of the project that was here before", state.display())), "{told}");
    assert_starts_afresh(shop, "shop");
    assert!(!assert_has_the_state(shop, "work/new/store"));
    assert_trusted(shop, "work/new/store");
}

fn a_fresh_clone_gets_no_state_after(shop: &Shop, removal: &str) {
    shop.commit_all();
    work_in(shop);
    let state = shop.state();
    shop.outside("git commit -qm Tasks veilfs.toml").ok();
    at(shop, "", &format!("git clone -q --bare shop origin; {removal}; git clone -q origin shop")).ok();
    assert_starts_afresh(shop, "shop");
    assert!(state.join("overlay/.env").exists());
}

#[test]
fn a_fresh_clone_at_the_same_path_gets_no_state() {
    isolated(|shop| a_fresh_clone_gets_no_state_after(shop, "rm -rf shop"));
}

#[test]
fn a_fresh_clone_in_the_same_directory_gets_no_state() {
    isolated(|shop| a_fresh_clone_gets_no_state_after(shop, "find shop -mindepth 1 -delete"));
}

#[test]
fn a_copy_neither_shares_nor_takes_the_state() {
    isolated(|shop| {
        work_in(shop);
        at(shop, "", "mkdir copies; cp -a shop copies; mv shop renamed; cp -a renamed shop").ok();
        for copy in ["copies/shop", "shop"] {
            let told = at(shop, copy, "veilfs run -q -- true").err;
            assert!(told.contains("starts with no state") && told.contains("/renamed, so a password"), "{told}");
            assert_starts_afresh(shop, copy);
        }
        assert_has_the_state(shop, "renamed");
        assert_trusted(shop, "renamed");
    });
}

#[test]
fn on_new_inodes_the_masks_carry_on_and_trust_is_asked_again() {
    isolated(|shop| {
        shop.commit_all();
        work_in(shop);
        let restore = "tar -cf backup shop; rm -rf shop; mkdir taken; tar -xf backup";
        let to_another_filesystem = "mkdir disk; mount -t tmpfs none disk; mv shop disk";
        for (change, dir) in [(restore, "shop"), (to_another_filesystem, "disk/shop")] {
            at(shop, "", change).ok();
            at(shop, dir, "veilfs task --json").ok();
            at(shop, dir, "veilfs task job").fails_with("veilfs trust");
            assert_has_the_state(shop, dir);
            at(shop, dir, "veilfs trust").ok();
            assert_trusted(shop, dir);
        }
    });
}

#[test]
fn a_project_that_is_not_recognised_is_told_how_to_get_its_state_back() {
    isolated(|shop| {
        work_in(shop);
        let state = shop.state();
        at(shop, "", "mv shop old; cp -r old shop; rm -rf old").ok();
        let told = at(shop, "shop", "veilfs run -q -- sh -c 'echo MEANWHILE=1 > .env'").err;
        let advice = told.split('`').find(|words| words.starts_with("veilfs state --adopt")).expect(&told);
        let meanwhile = shop.veilfs(&["state"]).ok();
        let adopted = at(shop, "shop", advice);
        assert!(adopted.err.contains(meanwhile.trim()) && adopted.err.contains("set aside in"), "{adopted}");
        assert_eq!(adopted.ok().trim(), state.to_str().unwrap());
        assert_has_the_state(shop, "shop");
        at(shop, "shop", "veilfs task job").fails_with("veilfs trust");
        assert_eq!(at(shop, "", &format!("cat {}/overlay/.env", meanwhile.trim())).ok(), "MEANWHILE=1\n");
    });
}

#[test]
fn a_project_with_two_paths_has_one_state() {
    isolated(|shop| {
        work_in(shop);
        at(shop, "", "mkdir workspace; mount --bind shop workspace").ok();
        for dir in ["workspace", "shop", "workspace"] {
            assert!(!assert_has_the_state(shop, dir));
            assert_trusted(shop, dir);
        }
    });
}

#[test]
fn a_filesystem_with_no_birth_times_is_followed_too() {
    isolated(|shop| {
        at(shop, "", "mkdir ram; mount -t ramfs none ram; mv shop ram").ok();
        shop.real = shop.dir.join("ram/shop");
        assert_eq!(shop.outside("stat -c %W .").ok(), "0\n");
        work_in(shop);
        at(shop, "ram", "mv shop store; mkdir shop; cp store/{veilfs.toml,README.md} shop").ok();
        assert_starts_afresh(shop, "ram/shop");
        assert_has_the_state(shop, "ram/store");
        assert_trusted(shop, "ram/store");
    });
}

#[test]
fn a_project_that_moves_while_it_is_in_use_keeps_its_state_and_gets_no_other_projects_tasks() {
    isolated(|shop| {
        work_in(shop);
        shop.mount();
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "echo up; read; veilfs task job"));
        agent.expect("up");
        at(shop, "", "mv shop store; mkdir shop; cp store/{veilfs.toml,README.md} shop; cd shop; veilfs trust").ok();
        agent.send("\n");
        agent.expect("the project is no longer at");
        assert_ne!(agent.exit_code(), Some(0));
        assert_masked(&shop.inside("sed -i s/login/word/ db.yml; sed -i s/word/login/ db.yml; cat db.yml").ok());
        assert_has_the_state(shop, "store");
        shop.unmount();
        assert_has_the_state(shop, "store");
    });
}

#[test]
fn commands_that_start_at_once_agree_and_those_that_only_look_create_nothing() {
    isolated(|shop| {
        work_in(shop);
        at(shop, "", "mv shop store; mkdir shop; echo new > shop/README.md").ok();
        at(shop, "shop", "veilfs scan; echo | veilfs filter; ! veilfs audit; veilfs state").ok();
        assert_eq!(shop.states(), 1);
        let together =
            "for dir in shop store shop store shop store; do (cd $dir; veilfs run -q -- true) & all+=($!); done
                        for one in ${all[@]}; do wait $one; done";
        at(shop, "", together).ok();
        assert_eq!(shop.states(), 2);
        assert_has_the_state(shop, "store");
    });
}
