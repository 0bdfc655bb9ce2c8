//! Every repository in the project keeps its boundary, and has a shadow of its own.

use crate::common::{Shop, assert_no_secret, isolated, token};
use crate::story::mounted;

const SUBMODULE: &str = "git clone -q . ../lib
    git -c protocol.file.allow=always submodule -q add ../lib lib && git commit -qm Lib && git -C lib switch -q main";

/// Has the agent commit in the repository at `dir`, and checks that the commit lands there and nowhere else.
#[track_caller]
fn commits_in(shop: &Shop, dir: &str) {
    let outer = shop.outside("git rev-parse HEAD").out;
    assert_eq!(shop.inside(&format!("git -C {dir} status --porcelain")).ok(), "");
    shop.inside(&format!("cd {dir} && echo a >> app.yml && git commit -qam Inner")).ok();
    shop.await_outside(&format!("git -C {dir} log -1 --format=%s"), "Inner");
    assert!(shop.outside(&format!("git -C {dir} show HEAD:app.yml")).ok().contains(&token()));
    assert_eq!(shop.outside(&format!("git -C {dir} status --porcelain")).ok(), "");
    assert_eq!(shop.outside("git rev-parse HEAD").out, outer);
    assert_no_secret(shop.inside(&format!("git -C {dir} cat-file --batch-all-objects --batch")).ok());
}

#[test]
fn a_nested_clone_and_a_work_tree_survive_clean_and_take_their_own_commits() {
    mounted("git clone -q . vendor/copy && git worktree add -q side", |shop| {
        shop.inside("git clean -fdq").ok();
        for dir in ["vendor/copy", "side"] {
            assert!(shop.real.join(dir).join("README.md").exists());
            commits_in(shop, dir);
        }
    });
}

#[test]
fn a_project_may_be_a_directory_of_repositories() {
    isolated(|shop| {
        shop.commit_all();
        shop.shell(&shop.dir, "mv shop origin && mkdir shop && for n in a b c; do git clone -q origin shop/$n; done")
            .ok();
        shop.set_policy("[paths]\nhide = ['/*/conf/prod/']\n");
        shop.mount();
        ["a", "b", "c"].into_iter().for_each(|dir| commits_in(shop, dir));
        shop.inside("cd b && cp app.yml copy.yml && git add -A && git commit -qm Copy").ok();
        shop.await_held("placeholder in copy.yml");
        shop.accept("b:main");
        assert_eq!(shop.outside("git -C b log -1 --format=%s").ok(), "Copy\n");
    });
}

#[test]
fn a_clone_made_while_mounted_has_a_boundary_at_once_and_then_a_shadow() {
    mounted("", |shop| {
        shop.outside("git clone -q . late").ok();
        shop.inside("git clean -fdq; git -C late clean -fdq").ok();
        assert!(shop.real.join("late/README.md").exists());
        shop.await_inside("git -C late rev-parse --is-inside-work-tree", "true");
        commits_in(shop, "late");
        shop.outside("rm -rf late/.git").ok();
        shop.await_inside("ls -A late | grep -c '^.git$'", "0");
    });
}

#[test]
fn a_submodule_with_twins_is_clean_and_its_bump_lands_with_the_real_id() {
    mounted(SUBMODULE, |shop| {
        shop.assert_all_is_well();
        commits_in(shop, "lib");
        shop.inside("git commit -qam Bump").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git rev-parse HEAD:lib").ok(), shop.outside("git -C lib rev-parse HEAD").ok());
        shop.assert_all_is_well();
        shop.outside("git -C lib commit -q --allow-empty -m User && git commit -qam 'Bump again'").ok();
        shop.await_same_head();
        shop.await_inside("git --no-optional-locks status --porcelain", "");
        shop.inside("git switch -q --detach HEAD~2 && git submodule -q update").ok();
        shop.await_outside(
            "git -C lib log -1 --format=%s; git --no-optional-locks status --porcelain",
            "Open the shop",
        );
    });
}

#[test]
fn a_bump_to_a_commit_that_has_not_landed_is_held() {
    mounted(SUBMODULE, |shop| {
        shop.inside(
            "cd lib && cp app.yml copy.yml && git add -A && git commit -qm Copy && cd .. && git commit -qam Bump",
        )
        .ok();
        shop.await_held("puts lib on a commit that your copy of it may not have");
        shop.accept(&shop.await_held("placeholder in copy.yml"));
        shop.await_outside("git rev-parse HEAD:lib", shop.outside("git -C lib rev-parse HEAD").ok().trim());
    });
}

#[test]
fn a_repository_that_cannot_have_a_shadow_still_has_a_boundary() {
    let prepare = "git clone -q . odd && echo '* filter=odd' > odd/.git/info/attributes && git -C odd config filter.odd.clean cat";
    mounted(prepare, |shop| {
        shop.inside("git clean -fdq; git add -A; git -C odd clean -fdxq").ok();
        assert!(shop.real.join("odd/README.md").exists());
        assert_ne!(shop.inside("echo a >> README.md && cd odd && git commit -qam Inner").code, 0);
        shop.outside("git -C odd config --unset filter.odd.clean").ok();
        shop.remount();
        assert_eq!(shop.outside("git rev-list --count HEAD").ok(), "1\n");
        commits_in(shop, "odd");
    });
}

#[test]
fn a_directory_that_holds_a_repository_cannot_be_moved() {
    mounted("git clone -q . vendor/copy", |shop| {
        shop.inside("mv vendor other").fails_with("not permitted");
        assert_eq!(shop.expect_event("refused", "vendor")["rule"], "holds a git repository");
    });
}

#[test]
fn the_agents_work_tree_is_not_staged_by_the_user_and_works_under_run_and_mount() {
    isolated(|shop| {
        shop.commit_all();
        let commit =
            |name: &str| format!("cd '.claude/work trees/fix' && echo {name} >> app.yml && git commit -qam {name}");
        let ran = shop.run(&format!("git worktree add -q '.claude/work trees/fix' && {}", commit("One")));
        assert!(ran.code == 0 && ran.err.contains("a work tree in .claude/work trees/fix"), "{ran}");
        assert_eq!(shop.outside("git add -A && git status --porcelain").ok(), "");
        shop.mount();
        shop.inside(&format!("git worktree prune && {}", commit("Two"))).ok();
        shop.unmount();
        shop.run(&format!("({}) && git worktree remove '.claude/work trees/fix'", commit("Three"))).ok();
        assert_eq!(shop.outside("git log -3 --format=%s fix").ok(), "Three\nTwo\nOne\n");
        assert!(shop.outside("git show fix:app.yml").ok().contains(&token()));
        assert!(!shop.read_real(".git/info/exclude").contains("veilfs"));
    });
}

#[test]
fn a_git_file_does_not_make_a_read_only_file_writable() {
    mounted("cp veilfs.toml conf/", |shop| {
        shop.inside("echo 'gitdir: x' > conf/.git; echo >> conf/veilfs.toml").fails_with("ermi");
        shop.set_policy("[paths]\nread_only = ['**/.vscode/tasks.json']\n");
        shop.remount();
        shop.inside("mkdir .vscode; echo 'gitdir: x' > .vscode/.git; echo > .vscode/tasks.json").fails_with("ermi");
    });
}
