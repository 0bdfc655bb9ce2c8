//! Nothing that the agent has made stays behind in silence.

use crate::common::{isolated, noise, token};

#[test]
fn stashes_and_tags_reach_the_project_with_their_real_values() {
    isolated(|shop| {
        shop.commit_all();
        let local = format!("token: {}\n", ["ghp", &noise(60, 36)].join("_"));
        shop.write("local.yml", &local);
        let ran = shop.run("echo a >> app.yml && git stash -qu && git tag light && git tag -am Note heavy");
        assert!(ran.code == 0 && ran.err.contains("git stash apply refs/veilfs/stash/"), "{ran}");
        assert!(ran.err.contains("refs/veilfs/tags/heavy") && !shop.real.join("local.yml").exists());
        let tags = shop.outside("git tag; git rev-parse refs/veilfs/tags/light refs/veilfs/tags/heavy^{}").ok();
        assert_eq!(tags, shop.real_head().repeat(2));
        shop.outside("git stash apply -q $(git for-each-ref --format='%(refname)' refs/veilfs/stash)").ok();
        assert_eq!(shop.read_real("local.yml"), local);
        assert!(shop.read_real("app.yml").contains(&token()) && shop.read_real("app.yml").ends_with("a\n"));

        // Having been copied does not let the same commit onto a branch.
        shop.run("git branch sneak stash^3 && git stash drop -q && git tag -d light heavy").ok();
        shop.await_held("puts a secret in local.yml");
        assert_eq!(shop.outside("git for-each-ref refs/veilfs").ok(), "");
    });
}

#[test]
fn what_cannot_cross_is_named_at_exit_and_in_review() {
    isolated(|shop| {
        shop.commit_all();
        let ran = shop.run(
            "git init -q new && git -C new commit -q --allow-empty -m New
            git worktree add -q --detach /tmp/side && git -C /tmp/side commit -q --allow-empty -m Detached
            cp app.yml copy.yml && git add copy.yml && git tag odd $(git commit-tree -m Odd $(git write-tree))
            git bisect start",
        );
        assert!(ran.code == 0 && ran.err.contains("refs/veilfs/worktrees/side"), "{ran}");
        for said in [ran.err, shop.veilfs(&["review"]).ok(), shop.veilfs(&["review", "--json"]).ok()] {
            for expected in [
                "new/.git",
                "the agent made this repository",
                "outside the project, at /tmp/side",
                "staged 1 file (copy.yml)",
                "tags/odd is only in the view",
                "has not finished a bisection",
            ] {
                assert!(said.contains(expected), "{expected} is not in:\n{said}");
            }
        }
        let fetch =
            format!("git fetch -q {}/overlay/new/.git main && git log --format=%s FETCH_HEAD", shop.state().display());
        assert_eq!(shop.outside(&fetch).ok(), "New\n");
    });
}

#[test]
fn what_the_user_has_staged_is_no_leftover() {
    isolated(|shop| {
        shop.commit_all();
        shop.outside("echo a >> app.yml && git add app.yml && git rm -q README.md").ok();
        let ran = shop.veilfs(&["run", "--quiet", "--", "sh", "-c", "touch conf/dev.txt; git status"]);
        assert_eq!((ran.code, ran.err.as_str()), (0, ""));
    });
}
