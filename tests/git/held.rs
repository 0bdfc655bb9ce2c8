//! What cannot land safely waits for the user, and nothing is lost meanwhile.

use crate::common::{Shop, assert_no_secret, env_key, noise, token};
use crate::story::mounted;

/// Commits `content` at `path` without going through the work tree.
pub fn plant(path: &str, content: &str) -> String {
    format!(
        "git update-index --add --cacheinfo 100644,$({content} | git hash-object -w --stdin),{path} && git commit -qm Planted"
    )
}

/// Runs `script` as the agent, sees it held, sets it aside and sees the view follow.
#[track_caller]
fn is_held(shop: &Shop, script: &str, reason: &str) {
    let before = shop.real_head();
    shop.inside(script).ok();
    let id = shop.await_held(reason);
    assert_eq!(shop.real_head(), before);
    assert_no_secret(shop.veilfs(&["review"]).out);
    shop.reject(&id);
    shop.await_same_head();
    assert_eq!(shop.real_head(), before);
}

#[test]
fn a_commit_cannot_change_what_the_view_protects() {
    mounted("", |shop| {
        is_held(shop, &plant(".env", "echo NODE_OPTIONS=x"), "changes .env, which is protected");
        is_held(shop, &plant("conf/prod/new", "echo x"), "conf/prod/new, which is protected");
        is_held(shop, &plant(".env/inside", "echo x"), "changes .env, which is protected");
        is_held(shop, &plant("veilfs.toml", "echo"), "veilfs.toml, which is read-only");
        is_held(shop, "git rm -q --cached veilfs.toml && git commit -qm Drop", "veilfs.toml, which is read-only");
        is_held(
            shop,
            &format!("git rm -q --cached conf/dev.txt && {}", plant("conf", "echo")),
            "a file and a directory",
        );
        shop.assert_all_is_well();
        assert_eq!(shop.inside("git for-each-ref refs/veilfs/set-aside | wc -l").ok(), "6\n");
    });
}

#[test]
fn a_held_commit_is_logged_and_lands_once_accepted() {
    mounted("", |shop| {
        shop.inside(&plant("conf/prod/new", "echo x")).ok();
        shop.expect_event("refused", ".git");
        shop.unmount();
        shop.accept(&shop.await_held("protected"));
        assert_eq!(shop.outside("git show HEAD:conf/prod/new").ok(), "x\n");
        shop.mount();
        shop.await_same_head();
        assert_eq!(shop.held(), []);
    });
}

#[test]
fn the_users_own_edit_of_a_read_only_file_may_be_committed() {
    mounted("echo '# a note' >> veilfs.toml", |shop| {
        shop.inside("git commit -qam 'Commit everything'").ok();
        shop.await_landing();
        shop.assert_all_is_well();
    });
}

#[test]
fn a_secret_that_was_never_committed_is_held() {
    let new = ["ghp", &noise(50, 36)].join("_");
    mounted(&format!("echo 'token: {new}' > local.yml"), |shop| {
        is_held(shop, "git add -A && git commit -qm All", "puts a secret in local.yml");
        shop.outside("git add local.yml").ok();
        shop.await_inside("git diff --cached --name-only", "local.yml");
        shop.inside("git commit -qm Staged").ok();
        shop.accept(&shop.await_held("puts a secret in local.yml"));
        assert!(shop.outside("git show HEAD:local.yml").ok().contains(&new));
        shop.await_same_head();
        assert!(!shop.dump().contains(&new));
        shop.assert_all_is_well();
    });
}

#[test]
fn a_copied_placeholder_is_held() {
    mounted("", |shop| {
        is_held(shop, "cp app.yml copy.yml && git add -A && git commit -qm Copy", "placeholder in copy.yml")
    });
}

#[test]
fn a_password_cannot_be_moved_to_where_it_would_show() {
    mounted("echo 'password: hunter22x' > db.yml && git add -A && git commit -qm Db", |shop| {
        is_held(shop, &plant("db.yml", "sed s/password/remark/ db.yml"), "would not be masked");
        assert!(!shop.dump().contains("hunter22x"));
    });
}

#[test]
fn amending_the_users_commit_is_held_and_keeps_its_hidden_file() {
    mounted("echo k > conf/prod/second && echo a >> README.md && git add -A && git commit -qm Mine", |shop| {
        let old = shop.real_head();
        is_held(shop, "git reset -q --soft HEAD~", "rewrites 1 commit of yours");
        shop.inside("echo b >> README.md && git commit -qa --amend -m Amended").ok();
        assert!(shop.accept(&shop.await_held("rewrites 1 commit of yours")).contains("refs/veilfs/replaced/"));
        assert_eq!(shop.outside("git show --name-only --format=%s").ok(), "Amended\n\nREADME.md\nconf/prod/second\n");
        assert_eq!(shop.outside("git for-each-ref --format='%(objectname)' refs/veilfs").ok(), old);
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn deleting_the_users_branch_is_held() {
    mounted("git branch keep", |shop| {
        is_held(shop, "git branch -qD keep", "deletes a branch of yours");
        shop.await_inside("git branch --list keep", "  keep");
    });
}

/// The user commits while the agent's commit cannot land yet.
fn commit_on_both_sides(shop: &Shop, agents_file: &str, users_file: &str) -> String {
    shop.outside("touch .git/index.lock").ok();
    shop.inside(&format!("echo a >> {agents_file} && git add {agents_file} && git commit -qm Agent")).ok();
    shop.await_held("index is locked");
    let commit = format!("echo u >> {users_file} && git add {users_file} && git commit -qm User");
    shop.outside(&format!("cp .git/index .git/mine && (export GIT_INDEX_FILE=.git/mine; {commit}) && mv .git/mine .git/index; rm .git/index.lock")).ok();
    shop.await_held("has moved on too")
}

#[test]
fn commits_made_at_once_are_merged_on_accept() {
    mounted("", |shop| {
        shop.accept(&commit_on_both_sides(shop, "app.yml", "user.txt"));
        assert_eq!(shop.outside("git show -s --format=%s HEAD^1 HEAD^2").ok(), "User\nAgent\n");
        assert!(shop.outside("git show HEAD:app.yml").ok().contains(&token()));
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn commits_that_clash_end_on_a_branch_of_their_own() {
    mounted("", |shop| {
        assert!(shop.accept(&commit_on_both_sides(shop, "README.md", "README.md")).contains("on the branch veilfs/"));
        assert_eq!(shop.outside("git branch --format='%(subject)'").ok(), "User\nAgent\n");
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn the_agent_can_rebase_a_diverged_branch_itself() {
    mounted("", |shop| {
        commit_on_both_sides(shop, "app.yml", "user.txt");
        shop.await_inside("git show -s --format=%s veilfs/main", "User");
        shop.inside("rm user.txt && git rebase -q veilfs/main").ok();
        shop.await_outside("git log -2 --format=%s", "Agent\nUser");
        shop.await_inside("git branch -r", "");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_commit_during_the_users_rebase_waits_and_is_not_lost() {
    mounted("echo a >> README.md && git commit -qam Second", |shop| {
        shop.outside("GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~").ok();
        shop.await_same_head();
        shop.inside("echo x > x && git add x && git commit -qm Agent").ok();
        shop.await_held("a rebase is under way");
        shop.outside("git rebase --continue").ok();
        shop.accept(&shop.await_held("has moved on too"));
        assert_eq!(shop.outside("git branch --format='%(subject)'").ok(), "Second\nAgent\n");
        assert!(shop.outside("git show HEAD:.env").ok().contains(&env_key()));
        shop.await_same_head();
    });
}

#[test]
fn a_held_detached_commit_gets_a_branch_when_the_agent_switches_away() {
    mounted("git switch -q --detach && touch .git/index.lock", |shop| {
        shop.inside("echo a >> README.md && git commit -qam Agent").ok();
        shop.await_held("index is locked");
        shop.inside("git switch -q main").ok();
        shop.await_outside("git branch --list 'veilfs/*' --format='%(subject)'", "Agent");
    });
}

#[test]
fn a_commit_lands_by_itself_once_the_users_index_is_free() {
    mounted("touch .git/index.lock", |shop| {
        shop.inside("echo a >> README.md && git commit -qam Agent").ok();
        shop.await_held("index is locked");
        shop.outside("rm .git/index.lock").ok();
        shop.await_landing();
        shop.assert_all_is_well();
    });
}

#[test]
fn review_shows_every_objection_and_the_masked_diff_and_the_agent_is_told() {
    let new = ["ghp", &noise(51, 36)].join("_");
    mounted(&format!("echo 'token: {new}' > local.yml"), |shop| {
        let told = shop.inside("cp app.yml example.yml && git add -A && git commit -qm All").err;
        assert!(told.contains("the change to main is held") && told.contains("local.yml"), "{told}");
        let shown = shop.veilfs(&["review"]).ok();
        for expected in ["placeholder in example.yml", "puts a secret in local.yml", "+name: shop", "+token: ghp_"] {
            assert!(shown.contains(expected), "{expected} is not in:\n{shown}");
        }
        assert!(!shown.contains(&new));
        assert_no_secret(shown);
    });
}

#[test]
fn accepting_lands_only_what_was_shown() {
    mounted("", |shop| {
        shop.inside("cp app.yml copy.yml && git add -A && git commit -qm Copy").ok();
        let (first, before) = (shop.await_held("copy.yml"), shop.real_head());
        assert_eq!(first.len(), 16);
        shop.inside("echo other >> copy.yml && git commit -qa --amend -m Other").ok();
        shop.veilfs(&["review", "--accept", &first]).fails_with("nothing called");
        shop.veilfs(&["review", "--accept", "main"]).fails_with("has changed since it was shown");

        // An objection that arises after the listing is not overruled with the others.
        let second = shop.await_held("copy.yml");
        shop.unmount();
        shop.outside("git commit -q --allow-empty -m User").ok();
        shop.veilfs(&["review", "--accept", &second]).fails_with("more objections");
        assert_eq!(shop.outside("git rev-parse HEAD~").ok(), before);
        shop.accept(&shop.await_held("has moved on too"));
    });
}

#[test]
fn a_revert_or_cherry_pick_without_its_protected_part_is_held_and_completed() {
    let prepare = "git switch -qc topic && echo B=2 >> .env && echo b > b && git add -A && git commit -qm Topic
        git switch -q main && echo A=1 >> .env && echo a >> README.md && git commit -qam Both";
    mounted(prepare, |shop| {
        let told = shop.inside("git revert --no-edit HEAD").err;
        assert!(told.contains("is held") && !told.contains(".env"), "{told}");
        shop.accept(&shop.await_held("without its change to .env"));
        assert_eq!(shop.outside("git diff HEAD~2 HEAD").ok(), "");
        shop.await_same_head();
        shop.inside("git cherry-pick topic").ok();
        shop.accept(&shop.await_held("without its change to .env"));
        assert_eq!(shop.outside("git diff topic HEAD").ok(), "");
    });
}

#[test]
fn a_moved_directory_takes_its_env_file_along_or_is_held() {
    let prepare = "mkdir -p web/src && echo A=1 > web/.env && echo x > web/src/x && git add -A && git commit -qm Web";
    mounted(prepare, |shop| {
        shop.inside("git mv web frontend && git commit -qm Move").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git ls-files web frontend").ok(), "frontend/.env\nfrontend/src/x\n");
        shop.assert_all_is_well();
        is_held(shop, "mkdir app && git mv frontend/src app && git commit -qm Part", "leaves frontend/.env behind");
    });
}
