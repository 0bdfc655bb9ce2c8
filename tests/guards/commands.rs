//! The command list in everyday use.

use std::fs;

use crate::common::{self, Ran, isolated};
use crate::{agent, assert_refused, executable, install, refusals, sandboxed};

const LIST: &str = "commands.allow = ['^ls( |$)', '^git (status|diff|log)', '^build test']";
const NOT_LISTED: &str = "not on the policy's list";

#[test]
fn a_refused_command_gets_one_line_an_exit_code_and_an_event() {
    isolated(|shop| {
        shop.become_ordinary_user();
        let ran = agent(shop, LIST, "for c in 'cat .env' printenv 'curl --version' env; do $c 2>&1; echo $?; done");
        let expected = ["cat .env", "printenv", "curl --version", "env"]
            .map(|line| format!("veilfs: refused `{line}`: it is not on the policy's list of commands\n126\n"));
        assert_eq!(ran.ok(), expected.concat());
        let events = refusals(shop, "exec");
        assert_eq!(events.len(), 4, "{events:?}");
        assert!(events[0]["path"].as_str().unwrap().ends_with("/cat"), "{events:?}");
        assert_eq!(events[0]["command"], "cat .env");
    });
}

#[test]
fn a_sequence_runs_only_its_allowed_half() {
    isolated(|shop| {
        shop.commit_all();
        let ran = agent(shop, LIST, "git status; cat README.md").fails_with("refused `cat README.md`");
        assert!(ran.out.contains("On branch main") && !ran.out.contains("# Shop"), "{ran}");
    });
}

#[test]
fn a_refused_program_is_refused_however_it_is_launched() {
    isolated(|shop| {
        let ways = [
            "env cat README.md",
            "env -i -S '/bin/cat README.md'",
            "sh -c 'cat README.md'",
            "/bin/cat README.md",
            "exec cat README.md",
            "(bash -c \"sh -c 'cat README.md'\") & wait $!",
            "x=$(cat README.md) && echo \"$x\"",
            "echo 'cat README.md' > s.sh; sh s.sh",
        ];
        for script in ways {
            assert_refused(shop, LIST, script, NOT_LISTED);
        }
        assert_eq!(refusals(shop, "exec").len(), ways.len());
    });
}

#[test]
fn an_allowed_script_starts_what_it_likes() {
    isolated(|shop| {
        for first_line in ["#!/bin/sh", "#!/bin/bash -eu", "#!/usr/bin/env bash", "#!/usr/bin/env -S bash -e"] {
            install(shop, "build", format!("{first_line}\ncat README.md | tr S s\n"));
            assert_eq!(agent(shop, LIST, "build test; true").ok(), "# shop\n", "{first_line}");
            assert_eq!(agent(shop, LIST, "build test").ok(), "# shop\n", "{first_line}");
            assert_refused(shop, LIST, "build deploy", NOT_LISTED);
        }
    });
}

#[test]
fn a_script_is_known_by_its_own_name_and_does_not_admit_its_interpreter() {
    isolated(|shop| {
        // `head` stands in for an interpreter: it prints the script.
        let script = install(shop, "build", "#!/usr/bin/env -S head -qn1\n");
        shop.write("test", "");
        assert_eq!(agent(shop, LIST, "build test").ok(), "#!/usr/bin/env -S head -qn1\n");
        assert_refused(shop, LIST, "build deploy", "`build deploy`");
        assert_refused(shop, LIST, "head -qn1 README.md", NOT_LISTED);
        assert_refused(shop, LIST, &format!("head -qn1 README.md {} test", script.display()), NOT_LISTED);
        assert_refused(shop, LIST, &format!("tail -qn1 {} test", script.display()), NOT_LISTED);
    });
}

#[test]
fn what_a_supervised_command_starts_is_judged() {
    isolated(|shop| {
        let policy = format!("{LIST}\ncommands.supervised = ['^timeout ']");
        assert_eq!(agent(shop, &policy, "timeout 60 ls README.md").ok(), "README.md\n");
        assert_refused(shop, &policy, "timeout 60 cat README.md", NOT_LISTED);
    });
}

#[test]
fn the_users_own_command_runs_through_its_launchers_and_stays_traced() {
    isolated(|shop| {
        install(shop, "launcher", "#!/usr/bin/env sh\nexec timeout 60 \"$@\"\n");
        let launch = |command: &[&str]| Ran::of(sandboxed(shop, LIST).arg("launcher").args(command));
        assert_eq!(launch(&["ls", "README.md"]).ok(), "README.md\n");
        launch(&["cat", "README.md"]).fails_with("refused `cat README.md`");
        assert_eq!(Ran::of(sandboxed(shop, LIST).args(["cat", "README.md"])).ok(), "# Shop\n");
        assert_eq!(Ran::of(sandboxed(shop, LIST).arg("no-such-program")).fails_with("no-such-program").code, 127);
    });
}

#[test]
fn a_profile_adds_its_agents_commands_without_freeing_their_children() {
    isolated(|shop| {
        install(shop, "helper", "#!/bin/sh\nuname -s; nice cat README.md\n");
        let policy = format!("{LIST}\n[agents.helper]\ncommands = ['^uname ', '^nice ']");
        let ran = Ran::of(sandboxed(shop, &policy).arg("helper")).fails_with("refused `cat README.md`");
        assert_eq!(ran.out, "Linux\n");
    });
}

#[test]
fn the_agent_may_ask_veilfs_and_may_not_start_more_of_it() {
    isolated(|shop| {
        assert_eq!(agent(shop, "commands.allow = []", "veilfs explain .env").ok().split(':').next(), Some(".env"));
        assert_refused(shop, "commands.allow = []", "veilfs run -- cat README.md", "veilfs run");
    });
}

#[test]
fn a_pattern_can_name_a_program_in_the_project() {
    isolated(|shop| {
        executable(shop.real.join("tools/check"), "#!/bin/sh\ncat README.md\n");
        executable(shop.real.join("tools/show"), fs::read("/bin/cat").unwrap());
        let policy = r"paths.read_only = ['/tools/']
                       commands.allow = ['^\./tools/check$', '^\./tools/show README']";
        let ran = agent(shop, policy, "./tools/check; tools/check; $PWD/tools/check; tools/show README.md");
        assert!(!ran.err.contains("commands.allow"), "{ran}");
        assert_eq!(ran.ok(), "# Shop\n".repeat(4));
        assert_refused(shop, policy, "tools/check more", NOT_LISTED);
        assert_refused(shop, policy, "tools/show app.yml", "not an installed one");
    });
}

#[test]
fn a_path_in_a_pattern_means_that_path_in_the_project() {
    isolated(|shop| {
        shop.write("docs/a", "a\n");
        shop.write("conf/docs/a", "other\n");
        let policy = "commands.allow = ['^cat docs/']";
        assert_eq!(agent(shop, policy, "cat docs/a").ok(), "a\n");
        assert_refused(shop, policy, "cat docs/../README.md", "leaves the directory");
        assert_refused(shop, policy, "cd conf; cat docs/a", "top directory");
    });
}

#[test]
fn a_loose_pattern_is_warned_of_at_start() {
    isolated(|shop| {
        let ran = agent(shop, "commands.allow = ['^node scripts/', '^git', '^git status']", "true");
        assert_eq!(ran.err.matches("warning: commands.allow").count(), 2, "{ran}");
        assert!(ran.err.contains("paths.read_only") && ran.err.contains("alias"), "{ran}");
    });
}

#[test]
fn a_cloned_project_cannot_widen_the_users_list() {
    isolated(|shop| {
        let cat = || shop.veilfs(&["run", "--", "sh", "-c", "cat README.md"]);
        shop.write("veilfs.toml", "commands.allow = ['^ls']");
        cat().fails_with(NOT_LISTED);
        fs::create_dir_all(shop.home.join(".config/veilfs")).unwrap();
        fs::write(shop.home.join(".config/veilfs/config.toml"), LIST).unwrap();
        shop.write("veilfs.toml", "commands.allow = ['^cat ']");
        cat().fails_with(NOT_LISTED).fails_with("ignoring commands.allow");
        shop.veilfs(&["trust"]).ok();
        assert_eq!(cat().ok(), "# Shop\n");
    });
}

#[test]
fn a_hostile_command_line_stays_out_of_the_message_and_the_log() {
    isolated(|shop| {
        let script = format!("cat {} $'\\e[2J\\n\\xff' {} 2>&1", common::token(), "x".repeat(50_000));
        let ran = agent(shop, LIST, &script);
        assert!(ran.out.lines().count() == 1 && ran.out.len() < 300 && !ran.out.contains('\x1b'), "{ran}");
        assert!(ran.out.starts_with("veilfs: refused `cat …`"), "{ran}");
        common::assert_no_secret(refusals(shop, "exec")[0].to_string());
    });
}
