//! Protected files look newer than the agent's outputs from outside, and unchanged from inside.

use std::time::{Duration, Instant, SystemTime};

use rustix::process::Signal;

use crate::common::{Shop, env_key, eventually, isolated, token};
use crate::harness::{Sandboxed, Talk};
use crate::{mount_in_foreground, put};

const MAKEFILE: &str = "out.gz: app.yml .env\n\tcat app.yml .env | gzip > $@\n";
const TIMES: &str = "stat -c '%n %y %z' app.yml .env";

fn users_build_is_true(shop: &Shop) {
    let built = shop.outside("make -s; zcat out.gz").ok();
    assert!(built.contains(&token()) && built.contains(&env_key()), "{built}");
}

fn modified(shop: &Shop, path: &str) -> SystemTime {
    shop.real.join(path).metadata().unwrap().modified().unwrap()
}

#[test]
fn a_killed_daemon_leaves_the_outputs_stale() {
    isolated(|shop| {
        put(shop, "Makefile", MAKEFILE);
        let mut daemon = mount_in_foreground(shop);
        let times = shop.inside(&format!("make -s; {TIMES}")).ok();
        daemon.signal(Signal::KILL);
        daemon.exit_code();
        assert_eq!(shop.run(&format!("make -q; {TIMES}")).ok(), times);
        users_build_is_true(shop);
    });
}

#[test]
fn each_side_builds_once() {
    isolated(|shop| {
        put(shop, "Makefile", MAKEFILE);
        shop.commit_all();
        let (times, status) = (shop.outside(TIMES).ok(), shop.outside("git status --short").ok());
        assert_eq!(shop.run(&format!("make -s; make -q; git diff --quiet; {TIMES}")).ok(), times);
        assert_eq!(shop.run(&format!("make -q; {TIMES}")).ok(), times);
        assert!(modified(shop, "app.yml") <= SystemTime::now());
        shop.outside("test $(stat -c %Y app.yml) -gt $(stat -c %Y out.gz)").ok();
        users_build_is_true(shop);
        assert_eq!(shop.outside("make -q; rm out.gz; git status --short").ok(), status);

        // A true edit shows inside.
        shop.run("make -s").ok();
        shop.outside("echo 'open: yes' >> app.yml").ok();
        shop.run("! make -q").ok();
    });
}

#[test]
fn a_later_output_counts_although_the_source_is_not_read_again() {
    isolated(|shop| {
        put(shop, "Makefile", "out: app.yml\n\tcp __pycache__/kept $@\n");
        shop.run("sed -i s/3000/4000/ app.yml; mkdir __pycache__; cp app.yml __pycache__/kept").ok();
        shop.run("make -s").ok();
        assert_eq!(shop.outside("make -q").code, 1);

        shop.mount();
        for _ in 0..2 {
            eventually("the source's time has passed", || modified(shop, "app.yml") < SystemTime::now());
            shop.inside("cat app.yml > out").ok();
            assert_eq!(shop.outside("make -q").code, 1);
        }
    });
}

#[test]
fn a_source_that_is_hidden_linked_or_renamed_counts() {
    isolated(|shop| {
        shop.outside("echo key > store.p12; mv .env ~/env; ln -s ~/env .env; mkdir a; mv app.yml a").ok();
        shop.run("cat a/app.yml .env > /dev/null; test ! -e store.p12; mv a b; touch out").ok();
        shop.outside("for source in store.p12 .env b/app.yml; do test $source -nt out; done").ok();
    });
}

#[test]
fn a_generated_file_with_a_secret_is_not_made_to_look_fresh() {
    isolated(|shop| {
        put(shop, "Makefile", "all: copy.yml dist/copy.yml\ncopy.yml dist/copy.yml: app.yml\n\tcp $< $@\n");
        shop.outside("mkdir dist; touch -d '1 hour ago' app.yml; make -s").ok();
        shop.run("cat copy.yml dist/copy.yml; sed -i s/3000/4000/ app.yml").ok();
        assert_eq!(shop.outside("make -s; cat copy.yml dist/copy.yml | grep -c 4000").ok(), "2\n");
        shop.run("cat copy.yml dist/copy.yml; touch notes; echo '# 5000' >> app.yml").ok();
        assert_eq!(shop.outside("make -s; cat copy.yml dist/copy.yml | grep -c 5000").ok(), "2\n");
    });
}

#[test]
fn no_time_changes_without_both_a_read_and_an_output() {
    isolated(|shop| {
        shop.commit_all();
        let times = shop.outside(TIMES).ok();
        shop.run("rg -uu token; git status; echo more >> README.md").ok();
        shop.run("cat app.yml .env; echo started > server.log; mkdir __pycache__; cp app.yml __pycache__").ok();
        shop.run("vim -Nes -c 'normal ox' -c wq README.md; git checkout -q README.md").ok();
        shop.mount_with(&["--read-only"]);
        shop.inside("cat app.yml .env; touch out").fails_with("Read-only");
        shop.unmount();
        assert_eq!(shop.outside(TIMES).ok(), times);
    });
}

#[test]
fn watchers_in_no_view_hear_of_it() {
    isolated(|shop| {
        shop.mount();
        let times = shop.inside(TIMES).ok();
        let mut watch = shop.command("inotifywait");
        watch.args(["-m", "-e", "modify,attrib,close_write", "--format", "%f"]).arg(&shop.view);
        let mut watcher = Talk::piped(watch);
        watcher.expect("Watches established");
        shop.inside("cat app.yml > one").ok();
        shop.run("cat app.yml .env > two").ok();
        shop.outside("echo > last").ok();
        watcher.expect("last");
        assert!(!watcher.transcript().contains("app.yml"), "{}", watcher.transcript());
        assert_eq!(shop.inside(TIMES).ok(), times);
    });
}

#[test]
fn two_watchers_that_feed_each_other_come_to_rest() {
    isolated(|shop| {
        shop.mount();
        // The user's watcher makes `middle` whenever the source is touched, and the agent's makes `out` from that.
        let mut rounds = 0;
        let mut seen = None;
        while seen.replace(modified(shop, "app.yml")) != Some(modified(shop, "app.yml")) {
            let started = Instant::now();
            shop.outside("date > middle").ok();
            eventually("a slow build has ended", || started.elapsed() > Duration::from_millis(1100));
            shop.inside("cat app.yml middle > out").ok();
            rounds += 1;
            assert!(rounds < 12, "the watchers loop");
        }
        shop.unmount();
        assert!(modified(shop, "out") < modified(shop, "app.yml") && modified(shop, "app.yml") <= SystemTime::now());
    });
}

#[test]
fn a_task_is_not_stopped_for_a_pinned_source() {
    isolated(|shop| {
        let command = r#"["sh", "-c", "cat app.yml > out; sleep 0.5"]"#;
        shop.configure(&format!("[tasks.build]\ncommand = {command}\npinned = [\"app.yml\"]\n"));
        shop.veilfs(&["task", "--approve", "build"]).ok();
        shop.veilfs(&["task", "build"]).ok();
        shop.outside("test app.yml -nt out").ok();
    });
}
