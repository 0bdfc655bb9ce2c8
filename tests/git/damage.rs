//! A damaged shadow or record is made anew, and a stale operation is ended. Neither costs the user anything.

use crate::common::{Ran, Shop, isolated};
use crate::story::mounted;

const BRANCHES: &str = "git branch --format='%(refname:short) %(subject)'";

#[track_caller]
fn recovers_from(damage: &str) {
    mounted("git branch keep", |shop| {
        shop.inside("git switch -qc work && echo a >> app.yml && git commit -qam Work && git switch -q main").ok();
        shop.await_same_head();
        let before = shop.outside(BRANCHES).ok();
        assert!(before.contains("work Work"));
        shop.inside(damage).ok();
        shop.await_inside(&format!("{BRANCHES}; git --no-optional-locks status --porcelain"), before.trim_end());
        shop.remount();
        assert_eq!(shop.outside(BRANCHES).ok(), before);
        assert_eq!(shop.held(), []);
        shop.inside("git log -p --branches").ok();
        shop.assert_all_is_well();
    });
}

#[test]
fn lost_refs() {
    recovers_from("rm -rf .git/refs .git/packed-refs");
}

#[test]
fn one_lost_ref_file() {
    recovers_from("rm .git/refs/heads/work");
}

#[test]
fn lost_objects() {
    recovers_from("rm -rf .git/objects/??");
}

#[test]
fn a_slow_removal() {
    recovers_from("rm .git/refs/heads/work; sleep 2; rm -rf .git/logs; sleep 2; rm -rf .git || rm -rf .git");
}

#[test]
fn garbage_collection() {
    recovers_from("git reflog expire --expire=now --all && git gc -q --prune=now");
}

#[test]
fn removing_the_shadow_while_steps_write_to_it() {
    mounted("git branch keep", |shop| {
        shop.inside("git switch -qc work && echo a >> app.yml && git commit -qam Work").ok();
        shop.await_landing();
        std::thread::scope(|scope| {
            scope.spawn(|| shop.outside("for n in $(seq 30); do git tag t$n; git branch b$n; done").ok());
            // As in any directory that another process writes to, `rm` may have to be repeated.
            shop.inside("until rm -rf .git; do :; done").ok();
        });
        shop.await_inside("git branch | wc -l", "33");
        shop.await_same_head();
        assert_eq!(shop.outside("git branch | wc -l").ok(), "33\n");
        shop.await_inside("git --no-optional-locks status --porcelain", "");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_damaged_record_says_what_is_lost_and_the_next_session_goes_on() {
    isolated(|shop| {
        shop.commit_all();
        shop.run("true").ok();
        for (n, (record, said)) in [
            ("ledger.json", "which of the agent's commits have yet to land"),
            ("journal.jsonl", "which of the agent's commits have yet to land"),
            ("index.json", "No file or commit is lost"),
        ]
        .into_iter()
        .enumerate()
        {
            std::fs::write(shop.state().join("git").join(record), "{\"vers\n").unwrap();
            if n == 0 {
                shop.veilfs(&["review"]).fails_with("ledger.json is damaged").fails_with("`veilfs run`");
            }
            let ran = shop.run(&format!("echo {n} >> app.yml && git commit -qam {n}"));
            assert!(ran.code == 0 && ran.err.contains(record) && ran.err.contains(said), "{ran}");
            assert_eq!(shop.outside("git log -1 --format=%s; git status --porcelain").ok(), format!("{n}\n"));
        }
        shop.assert_sound();
    });
}

const STOP_IN_REBASE: &str =
    "echo b >> README.md && git commit -qam Second && GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~
    echo c > half && git add half && git commit -qm Half";

fn user_commits(shop: &Shop) {
    shop.outside("git reset -q --hard && echo mine >> README.md && git commit -qam User").ok();
}

#[test]
fn a_rebase_left_by_an_earlier_run_does_not_undo_the_users_commit() {
    isolated(|shop| {
        shop.commit_all();
        assert!(shop.run(STOP_IN_REBASE).err.contains("has not finished a rebase"));
        user_commits(shop);
        let ran: Ran = shop.run("git rebase --abort || true; echo a >> app.yml; git commit -qam Agent");
        assert!(ran.code == 0 && ran.err.contains("so it is ended"), "{ran}");
        assert_eq!(shop.outside("git show --name-only --format=%s").ok(), "Agent\n\napp.yml\n");
        assert!(shop.read_real("README.md").ends_with("mine\n"));
        assert_eq!(shop.outside("git for-each-ref --format='%(subject)' refs/veilfs/unfinished").ok(), "Half\n");
    });
}

#[test]
fn a_rebase_that_is_aborted_before_veilfs_can_end_it_has_the_next_commit_held() {
    mounted("", |shop| {
        shop.inside(STOP_IN_REBASE).ok();
        let ledger = shop.state().join("git/ledger.json");
        let stay_busy = format!(
            "until grep -q '\"overtaken\":\\[' {}; do touch .git/busy; rm .git/busy; sleep 0.05; done; git rebase --abort",
            ledger.display()
        );
        std::thread::scope(|scope| {
            scope.spawn(|| shop.inside(&stay_busy).ok());
            user_commits(shop);
        });
        shop.await_same_head();
        shop.inside("git commit -qam Agent").ok();
        shop.await_held("may undo your change to README.md");
    });
}
