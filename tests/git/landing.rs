//! The agent's work reaches the real repository whole.

use crate::common::{app_yml, assert_no_secret, env_key, hidden_value, noise, token};
use crate::story::mounted;

const WITH_PASSWORD: &str =
    "printf 'host: db\\npassword: hunter22x\\na\\nb\\nc\\nd\\n' > db.yml && git add -A && git commit -qm Db";

#[test]
fn touching_a_masked_file_commits_only_the_readme() {
    mounted("", |shop| {
        shop.inside("touch app.yml && echo more >> README.md && git add -A && git commit -qm 'Say more'").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git show --name-only --format=%s").ok(), "Say more\n\nREADME.md\n");
        assert_eq!(shop.outside("git show HEAD:conf/prod/key").ok(), hidden_value());
        assert!(shop.outside("git show HEAD:.env").ok().contains(&env_key()));
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn an_edit_beside_a_token_lands_with_the_token_before_unmount_returns() {
    mounted("", |shop| {
        shop.inside("sed -i s/3000/4000/ app.yml && git commit -qam 'Change the port'").ok();
        shop.unmount();
        assert_eq!(shop.outside("git show HEAD:app.yml").ok(), app_yml().replace("3000", "4000"));
        shop.mount();
        assert_eq!(shop.inside("git rev-parse HEAD").ok(), shop.shown_id(".", &shop.real_head()));
        shop.assert_all_is_well();
    });
}

#[test]
fn the_agent_amends_and_resets_its_own_commits() {
    mounted("", |shop| {
        for step in [
            "echo a >> app.yml && git commit -qam One",
            "echo b >> app.yml && git commit -qa --amend -m Two",
            "echo c > c && git add c && git commit -qm Three",
            "git reset -q --hard HEAD~2",
        ] {
            shop.inside(step).ok();
            shop.await_landing();
            shop.assert_all_is_well();
        }
        assert_eq!(shop.read_real("app.yml"), app_yml());
    });
}

#[test]
fn branches_switches_stashes_merges_and_rebases_land() {
    mounted("", |shop| {
        for step in [
            "git switch -qc feature && sed -i 's/name: shop/name: store/' app.yml && git commit -qam Rename",
            "git switch -q main && echo 'debug: no' >> app.yml && git stash -q && git stash pop -q && git commit -qam Debug",
            "git switch -q feature && git rebase -q main",
            "git switch -q main && echo x > x && git add x && git commit -qm X && git merge -q --no-edit feature",
            "git switch -q --detach HEAD~2",
            "git switch -q main && git revert --no-edit HEAD~ && git branch -d feature",
        ] {
            shop.inside(step).ok();
            shop.await_landing();
            shop.assert_all_is_well();
            assert!(shop.read_real("app.yml").contains(&token()), "{step}");
        }
        shop.await_outside("git branch --format='%(refname:short)'", "main");
    });
}

#[test]
fn clean_and_removing_a_directory_leave_protected_files_committed() {
    mounted("", |shop| {
        shop.inside("git clean -fdx || true; git rm -rq conf; git commit -qm 'Drop conf'").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git ls-tree -r --name-only HEAD conf .env").ok(), ".env\nconf/prod/key\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_renamed_file_keeps_its_token() {
    mounted("", |shop| {
        for step in
            ["git mv app.yml conf/shop.yml && git commit -qm Move", "echo a >> conf/shop.yml && git commit -qam Edit"]
        {
            shop.inside(step).ok();
            shop.await_landing();
            assert!(shop.outside("git show HEAD:conf/shop.yml").ok().starts_with(&app_yml()));
            shop.assert_all_is_well();
        }
    });
}

#[test]
fn a_fake_token_that_the_agent_wrote_stays_as_written() {
    let fake = ["ghp", &noise(30, 36)].join("_");
    mounted("", |shop| {
        shop.inside(&format!("echo 'token = \"{fake}\"' > test.py && git add -A && git commit -qm Test")).ok();
        shop.await_landing();
        shop.await_same_head();
        assert!(shop.inside("touch test.py && git show HEAD:test.py").ok().contains(&fake));
        assert!(shop.outside("git show HEAD:test.py").ok().contains(&fake));
        shop.assert_all_is_well();
    });
}

#[test]
fn checking_out_an_old_version_restores_its_token_after_a_remount() {
    mounted("echo 'name: shop' > app.yml && git commit -qam 'Drop the token'", |shop| {
        shop.remount();
        assert_no_secret(shop.inside("git revert --no-edit HEAD && cat app.yml").ok());
        shop.await_landing();
        assert_eq!(shop.read_real("app.yml"), app_yml());
        shop.assert_all_is_well();
    });
}

#[test]
fn a_merge_brings_in_changes_that_the_agent_cannot_see() {
    let prepare = format!(
        "{WITH_PASSWORD}
        git switch -qc rotate && echo new > conf/prod/key && sed -i s/hunter22x/hunter33y/ db.yml && git commit -qam Rotate
        git switch -q main"
    );
    mounted(&prepare, |shop| {
        shop.inside("echo e >> db.yml && git commit -qam Edit && git merge -q --no-edit rotate").ok();
        shop.await_landing();
        let merged = shop.outside("git show HEAD:conf/prod/key HEAD:db.yml").ok();
        assert_eq!(merged, "new\nhost: db\npassword: hunter33y\na\nb\nc\nd\ne\n");
        assert!(!shop.dump().contains("hunter"));
    });
}

#[test]
fn a_password_that_the_user_has_not_committed_stays_uncommitted() {
    mounted(&format!("{WITH_PASSWORD} && sed -i s/hunter22x/hunter33y/ db.yml"), |shop| {
        shop.inside("echo e >> db.yml && git commit -qam Edit").ok();
        shop.await_landing();
        assert!(shop.outside("git show HEAD:db.yml").ok().contains("hunter22x"));
        assert!(shop.read_real("db.yml").contains("hunter33y"));
    });
}

#[test]
fn odd_names_modes_and_links_land() {
    mounted("", |shop| {
        shop.inside(
            "mkdir -p a/b && echo 1 > $'a/b/line\\nbreak \\xff%41' && echo 2 > a.b && ln -s README.md link
            chmod +x app.yml && git rm -q README.md && mkdir README.md && echo 3 > README.md/x
            git add -A && git commit -qm Odd",
        )
        .ok();
        shop.await_landing();
        shop.remount();
        shop.assert_all_is_well();
    });
}

#[test]
fn a_commit_in_a_work_tree_that_the_agent_added_lands_on_its_branch() {
    mounted("", |shop| {
        shop.inside(
            "git worktree add -q ../side && cd ../side && echo a >> app.yml && git commit -qam Aside && git gc -q",
        )
        .ok();
        shop.await_outside("git show side:app.yml", &(app_yml() + "a"));
        shop.assert_all_is_well();
    });
}

#[test]
fn an_emptied_file_that_is_added_by_force_is_left_out() {
    mounted("", |shop| {
        shop.inside("git add -f .env && echo a >> README.md && git commit -qam Both").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git show --name-only --format=").ok(), "README.md\n");
        shop.await_same_head();
        shop.assert_all_is_well();
    });
}

#[test]
fn pushing_commits_that_lack_the_protected_files_is_refused() {
    mounted("git init -q --bare ../remote.git && git remote add origin ../remote.git", |shop| {
        shop.inside("git push origin main").fails_with("the user pushes from there");
    });
}
