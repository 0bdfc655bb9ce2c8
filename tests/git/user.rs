//! What the user does in the project shows in the view.

use crate::common::{assert_no_secret, noise};
use crate::story::mounted;

const STATUS: &str = "git --no-optional-locks status --porcelain";

#[test]
fn uncommitted_changes_show_as_they_are() {
    let prepare = "echo a >> app.yml && git add app.yml && echo b >> app.yml && git rm -q conf/dev.txt
        echo c > new && echo d > soon && git add -N soon
        echo e > mine.tmp && echo '*.tmp' >> .git/info/exclude
        echo f > mine.swp && mkdir -p ~/.config/git && echo '*.swp' > ~/.config/git/ignore";
    mounted(prepare, |shop| {
        assert_eq!(shop.inside(&format!("HOME=/ {STATUS}")).ok(), shop.outside(STATUS).ok());
        shop.outside("git add -A").ok();
        shop.await_inside(STATUS, shop.outside(STATUS).ok().trim_end());
        shop.outside("git reset -q").ok();
        shop.await_inside(STATUS, shop.outside(STATUS).ok().trim_end());
        assert_no_secret(shop.dump());
    });
}

#[test]
fn commits_switches_and_rewrites_show_inside() {
    mounted("", |shop| {
        for step in [
            "echo a >> app.yml && git commit -qam One",
            "git switch -qc topic/x && echo b > b && git add b && git commit -qm Two",
            "git commit -q --amend -m Three && git pack-refs --all",
            "git switch -q --detach main~",
            "git switch -q main && git branch -qD topic/x && git gc -q --prune=now",
        ] {
            shop.outside(step).ok();
            shop.await_same_head();
            shop.await_inside(STATUS, "");
            shop.assert_all_is_well();
        }
        shop.await_inside("git branch", "* main");
    });
}

#[test]
fn a_fetch_shows_inside_and_the_agent_can_merge_it() {
    let prepare =
        "git clone -q . ../upstream && git remote add origin ../upstream && git fetch -q && git branch -qu origin/main";
    mounted(prepare, |shop| {
        shop.outside(
            "(cd ../upstream && echo a >> app.yml && git commit -qam Upstream && git tag -am v v2) && git fetch -q",
        )
        .ok();
        shop.await_inside("git status -sb && git tag", "## main...origin/main [behind 1]\nv2");
        shop.inside("git merge -q --ff-only").ok();
        shop.await_landing();
        assert_eq!(shop.real_head(), shop.outside("git rev-parse origin/main").ok());
        shop.assert_all_is_well();
    });
}

#[test]
fn what_each_side_has_staged_survives_the_others_commit() {
    mounted("", |shop| {
        shop.inside("echo a > agent && git add agent").ok();
        shop.outside("echo u > user && git add user && git commit -qm User && echo v > staged && git add staged").ok();
        shop.await_inside(STATUS, "A  agent\nA  staged");
        shop.inside("git commit -qm Agent agent").ok();
        shop.await_landing();
        assert_eq!(shop.outside(STATUS).ok(), "A  staged\n");
    });
}

#[test]
fn the_user_can_take_back_a_landed_commit_but_a_racing_reset_cannot() {
    mounted("", |shop| {
        shop.inside("echo a >> app.yml && git commit -qam Agent").ok();
        shop.await_landing();
        // What `git stash` writes if the commit lands while it runs.
        shop.outside("git update-ref -m 'reset: moving to HEAD' HEAD HEAD~").ok();
        shop.await_outside("git log -1 --format=%s", "Agent");
        shop.outside("git reset -q --hard HEAD~").ok();
        shop.await_inside("git log --format=%s", "Open the shop");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_late_env_file_is_no_untracked_file() {
    mounted("", |shop| {
        shop.write("conf/.env.local", format!("KEY={}\n", noise(40, 30)));
        shop.inside("echo A=1 > .env.test").ok();
        assert_eq!(shop.inside(STATUS).ok(), "");
    });
}

#[test]
fn ignore_rules_saved_with_a_bom_and_crlf_apply() {
    mounted(
        "printf '\\xef\\xbb\\xbf*.tmp\\r\\n# a note\\r\\nmy notes' > .git/info/exclude && touch a.tmp 'my notes' b",
        |shop| {
            assert_eq!(shop.inside(STATUS).ok(), "?? b\n");
        },
    );
}
