//! `run --read`, `--write` and `--env`.

use crate::common::{Ran, Shop, assert_no_secret, isolated};
use crate::floor::set_floor;
use crate::harness::Sandboxed;

crate::as_both_users!(flags_widen_one_run, flags_leave_the_project_the_state_and_logins_out_of_reach);

fn flags_widen_one_run(shop: &mut Shop) {
    shop.write_home("my data/table", "rows\n");
    shop.write_home("out/.keep", "");
    let script = "cat ~/'my data/table'; touch ~/'my data/new' || echo $REGION $APP_MODE $OTHER > ~/out/result";
    let flags = ["--read", "../home/my data", "--write=~/out", "--env", "REGION", "--env", "APP_*"];
    let variables = [("REGION", "north"), ("APP_MODE", "dev"), ("OTHER", "other")];
    let ran = Ran::of(shop.sandbox(&flags, script).envs(variables));
    assert!(ran.err.contains("write ~/out; read ~/my data") && ran.err.contains("variables APP_MODE, REGION"), "{ran}");
    assert_eq!(ran.ok(), "rows\n");
    assert_eq!(std::fs::read_to_string(shop.home.join("out/result")).unwrap(), "north dev\n");

    let script = "test ! -e ~/'my data/table' -a ! -e ~/out/result -a -z \"$REGION\"";
    Ran::of(shop.sandbox(&[], script).envs(variables)).ok();
}

fn flags_leave_the_project_the_state_and_logins_out_of_reach(shop: &mut Shop) {
    shop.write_home(".ssh/id_ed25519", "key");
    let (dir, state) = (shop.dir.to_str().unwrap(), shop.home.join(".local/state/veilfs"));
    let flags = ["--write", dir, "--write", "~", "--read", ".env", "--write", "conf/prod"];
    let script = "cat .env app.yml; test ! -e conf/prod -a ! -e ~/.ssh/id_ed25519 -a -f ~/.gitconfig
                  test -z \"$(ls ~/.local/state/veilfs)\"";
    let ran = Ran::of(&mut shop.sandbox(&flags, script));
    assert!(ran.err.contains(".env: it is part of the real project"), "{ran}");
    assert_no_secret(ran.ok());
    let script = "test ! -e ~/.local/state/veilfs/running";
    Ran::of(&mut shop.sandbox(&["--read", state.to_str().unwrap()], script)).ok();
}

#[test]
fn a_bad_or_closed_flag_is_refused_with_its_cause() {
    isolated(|shop| {
        let run = |flags: &[&str]| Ran::of(&mut shop.sandbox(flags, "true"));
        run(&["--read", "../missing"]).fails_with("cannot share ../missing: No such file");
        let ran = run(&["--env", "KEY=hunter2"]).fails_with("--env: expected a variable's name");
        assert!(!ran.err.contains("hunter2"), "{ran}");
        assert!(run(&["--env", "UNSET"]).err.contains("UNSET is not set here"));

        set_floor(shop, "sandbox.write = []\nsandbox.env = []\n");
        run(&["--write", "../home"]).fails_with("/etc/veilfs/policy.toml does not allow --write");
        run(&["--env", "HOME"]).fails_with("does not allow --env");
        run(&["--read", "../home"]).ok();
        set_floor(shop, "sandbox.read = []\n");
        run(&["--read", "../home"]).fails_with("does not allow --read");
    });
}
