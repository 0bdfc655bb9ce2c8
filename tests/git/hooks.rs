//! The user's hooks run on the agent's commits, in the sandbox, and landed commits are signed if the user asks.

use crate::common::{Shop, assert_no_secret, isolated, token};

const REJECT: &str = "#!/bin/sh\ntouch ~/hook-ran\n! git diff --cached | grep TODO\n";

/// Checks that the hook in `REJECT` is in force for the agent, and has run only in the sandbox.
#[track_caller]
fn is_enforced(shop: &Shop, first: &str) {
    let ran = shop.run(&format!(
        "{first}
        echo TODO >> README.md; if git commit -qam Bad; then exit 9; fi
        git restore README.md; echo fine >> README.md; git commit -qam Good
        cp app.yml copy.yml; git add copy.yml; git commit -qm Held"
    ));
    assert!(ran.code == 0 && ran.err.contains("ask the user to run `veilfs review`"), "{ran}");
    assert_eq!(shop.outside("git log -1 --format=%s; git log --format=%s --grep Bad").ok(), "Good\n");
    assert!(!shop.home.join("hook-ran").exists());
}

#[test]
fn a_plain_hook_runs_with_its_secrets_masked() {
    isolated(|shop| {
        shop.commit_all();
        shop.write(".git/hooks/pre-commit", REJECT.replace("touch", &format!("TOKEN={} touch", token())));
        shop.outside("chmod +x .git/hooks/pre-commit").ok();
        is_enforced(shop, "");
        assert_no_secret(shop.run("grep -r TOKEN .git").ok());
    });
}

#[test]
fn a_hook_that_is_a_link_into_the_project_is_followed_only_in_the_view() {
    isolated(|shop| {
        shop.write("scripts/check", REJECT);
        shop.outside("chmod +x scripts/check").ok();
        shop.commit_all();
        shop.outside("ln -s ../../scripts/check .git/hooks/pre-commit").ok();
        is_enforced(shop, "");
        shop.run("ln -sf ../conf/prod/key scripts/check").ok();
        assert_no_secret(shop.run("cat .git/*hooks/* || true").ok());
    });
}

#[test]
fn hooks_in_the_project_as_husky_has_them() {
    isolated(|shop| {
        shop.write(".husky/pre-commit", REJECT);
        shop.commit_all();
        shop.write(".husky/_/.gitignore", "*");
        shop.write(".husky/_/pre-commit", "#!/bin/sh\nsh -e \"$(dirname \"$(dirname \"$0\")\")/$(basename \"$0\")\"\n");
        shop.outside("chmod +x .husky/_/pre-commit && git config core.hooksPath .husky/_").ok();
        // Each `npm install` sets this again.
        is_enforced(shop, "git config core.hooksPath .husky/_; while git config core.hooksPath; do sleep 0.05; done");
    });
}

#[test]
fn hooks_in_a_directory_of_the_users() {
    isolated(|shop| {
        shop.commit_all();
        std::fs::write(shop.dir.join("hook"), REJECT).unwrap();
        shop.outside("install -D ../hook ~/hooks/pre-commit && git config --global core.hooksPath '~/hooks'").ok();
        is_enforced(shop, "");
    });
}

#[test]
fn the_pre_commit_framework() {
    isolated(|shop| {
        shop.write("check.sh", REJECT);
        let hook = "{id: todo, name: todo, entry: sh check.sh, language: system, pass_filenames: false}";
        shop.write(".pre-commit-config.yaml", format!("repos: [{{repo: local, hooks: [{hook}]}}]\n"));
        shop.commit_all();
        shop.outside("/usr/bin/pre-commit install").ok();
        is_enforced(shop, "");
    });
}

#[test]
fn commits_are_signed_outside_if_the_user_opts_in() {
    isolated(|shop| {
        shop.commit_all();
        shop.outside(
            "ssh-keygen -qt ed25519 -N '' -f ~/key && echo \"* $(cat ~/key.pub)\" > ~/signers
            git config commit.gpgSign true && git config gpg.format ssh && git config user.signingKey ~/key
            git config gpg.ssh.allowedSignersFile ~/signers",
        )
        .ok();
        let commit = |name: &str| {
            format!("echo {name} >> app.yml && git commit -qam {name} --author 'A <a@b.c>' --date '@5 +0130'")
        };
        let ran = shop.run(&commit("Plain"));
        assert!(ran.code == 0 && ran.err.contains("will not be signed"), "{ran}");
        shop.set_policy("[git]\nsign = true\n");
        let ran = shop.run(&format!("{} && {} && git commit -q --amend -m Three", commit("One"), commit("Two")));
        assert!(ran.code == 0 && !ran.err.contains("signed"), "{ran}");
        let log = shop.outside("git log -3 --format='%s %G? %an %ad' --date=raw; git status --porcelain").ok();
        assert_eq!(log, "Three G A 5 +0130\nOne G A 5 +0130\nPlain N A 5 +0130\n");

        shop.outside("git config gpg.ssh.program $PWD/sign.sh").ok();
        shop.run(&commit("Four")).ok();
        shop.await_held("names a file that the agent can write");
    });
}
