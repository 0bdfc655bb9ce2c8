//! What the agent cannot choose: the command, its environment, its arguments and its pinned files.

use crate::common::isolated;
use crate::define;
use crate::harness::{Sandboxed, Talk, expect_nothing_left};

#[test]
fn the_environment_and_the_directory_are_the_policys() {
    isolated(|shop| {
        define(shop, "echo \"$MODE[$NODE_OPTIONS]\"; basename $PWD", "env = { MODE = 'test' }");
        assert_eq!(shop.run("cd conf; MODE=mine NODE_OPTIONS=x veilfs task job").ok(), "test[]\nshop\n");
        shop.run("echo > /tmp/mine.toml; veilfs task --policy /tmp/mine.toml job").fails_with("only outside");
        assert_eq!(shop.run("veilfs task other").fails_with("the policy has job").code, 2);
        shop.expect_event("refused", "other");
    });
}

#[test]
fn arguments_pass_only_where_the_task_takes_them() {
    isolated(|shop| {
        let script = "printf '<%s>' \"$@\"";
        define(shop, script, "");
        shop.run("veilfs task job -- x").fails_with("does not take the argument `x`");
        define(shop, script, "args = true");
        assert_eq!(shop.run("veilfs task job -- 'a b' --c").ok(), "<a b><--c>");
        define(shop, script, r"args = ['^tests/\w+$']");
        assert_eq!(shop.run("veilfs task job -- tests/a").ok(), "<tests/a>");
        shop.run("veilfs task job -- tests/a --eval").fails_with("`--eval`");
    });
}

#[test]
fn a_projects_tasks_wait_for_trust() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[tasks.job]\ncommand = ['cat', 'README.md']\npinned = ['README.md']\n");
        shop.run("veilfs task job").fails_with("wait for the user to run `veilfs trust`");
        shop.veilfs(&["trust"]).ok();
        assert_eq!(shop.run("veilfs task job").ok(), "# Shop\n");
    });
}

#[test]
fn a_changed_pinned_file_needs_approval_again() {
    isolated(|shop| {
        shop.write("scripts/a.sh", "echo one\n");
        define(shop, "sh scripts/a.sh", "pinned = ['scripts/', '*.md', 'absent.js']");
        shop.run("veilfs task job").fails_with("have not been approved");
        shop.run("veilfs task --approve job").fails_with("only outside");
        assert!(shop.veilfs(&["task", "--approve", "job"]).ok().contains("approved 2 pinned files"));
        assert_eq!(shop.run("touch scripts/a.sh other; veilfs task job").ok(), "one\n");
        for (change, undo, reason) in [
            ("touch scripts/new", "rm scripts/new", "scripts/new changed"),
            ("touch absent.js", "rm absent.js", "absent.js changed"),
            ("mv README.md README", "mv README README.md", "README.md changed"),
            ("mv scripts old; ln -s old scripts", "rm scripts; mv old scripts", "scripts is a symlink"),
        ] {
            shop.run(&format!("{change}; veilfs task job")).fails_with(reason);
            shop.run(undo).ok();
        }
        shop.run("echo 'echo two' > scripts/a.sh; veilfs task job").fails_with("veilfs task --approve job");
        assert!(shop.veilfs(&["task", "--approve", "job"]).ok().contains("changed: scripts/a.sh"));
        assert_eq!(shop.run("veilfs task job").ok(), "two\n");
        shop.expect_event("refused", "job");
    });
}

#[test]
fn an_approval_names_and_counts_only_files_that_the_user_knows() {
    isolated(|shop| {
        define(shop, "true", "pinned = ['README.md']\n[redact]\nenv_files = 'keys'");
        shop.veilfs(&["task", "--approve", "job"]).ok();
        shop.run("echo CACHE=on >> .env").ok();
        let said = shop.veilfs(&["task", "--approve", "job"]).ok();
        assert_eq!(said, "task job: approved 2 pinned files (changed: the agent's own .env)\n");
    });
}

#[test]
fn the_agents_own_env_file_counts_as_pinned() {
    isolated(|shop| {
        define(shop, ". ./.env; echo \"[$API_URL]\"", "pinned = ['README.md']");
        shop.veilfs(&["task", "--approve", "job"]).ok();
        assert_eq!(shop.run("veilfs task job").ok(), "[]\n");
        shop.run("echo API_URL=mine > .env; veilfs task job").fails_with("the agent's own .env changed");
    });
}

#[test]
fn a_task_ends_when_a_pattern_gains_a_file() {
    isolated(|shop| {
        shop.write("packages/a/other", "");
        define(shop, "echo up; sleep 200", "pinned = ['packages/*/main.js']");
        shop.veilfs(&["task", "--approve", "job"]).ok();
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "veilfs task job"));
        agent.expect("up");
        shop.write("packages/a/main.js", "");
        agent.expect("was stopped");
    });
}

#[test]
fn a_task_ends_when_a_pinned_file_changes_under_it() {
    isolated(|shop| {
        define(shop, "echo up; read; echo on; sleep 200", "pinned = ['conf/dev.txt']");
        shop.veilfs(&["task", "--approve", "job"]).ok();
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "veilfs task job"));
        agent.expect("up");
        shop.write("conf/unpinned.txt", "x");
        agent.send("\n");
        agent.expect("on");
        shop.write("conf/dev.txt", "changed\n");
        agent.expect("was stopped: a pinned file changed");
        assert_eq!(agent.exit_code(), Some(1));
        expect_nothing_left();
    });
}

#[test]
fn a_task_starts_no_other_task() {
    isolated(|shop| {
        define(shop, "veilfs task job", "");
        shop.veilfs(&["task", "job"]).fails_with("a task cannot start tasks");
    });
}

#[test]
fn under_a_command_allow_list_the_agent_starts_a_task_and_the_task_is_free() {
    isolated(|shop| {
        define(shop, "cat README.md", "[commands]\nallow = ['^ls']");
        let ran = shop.run("veilfs task job; cat README.md");
        assert!(ran.code != 0 && ran.out == "# Shop\n", "{ran}");
    });
}
