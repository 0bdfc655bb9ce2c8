//! A long wait is shown on the terminal, but never over a full-screen agent.

use crate::common::{Shop, isolated};
use crate::harness::Talk;

/// A terminal whose git stops at `subcommand` until the project has a file called `go`.
fn with_slow_git(shop: &Shop, subcommand: &str) -> Talk {
    shop.commit_all();
    let wait = format!("until [ -e {}/go ]; do sleep 0.05; done", shop.real.display());
    let git = format!("#!/bin/sh\ncase \"$*\" in *{subcommand}*) {wait};; esac\nexec /usr/bin/git \"$@\"\n");
    shop.shell(&shop.dir, &format!("mkdir -p bin && cat > bin/git <<'EOF'\n{git}EOF\nchmod +x bin/git")).ok();
    Talk::shell(shop)
}

#[test]
fn a_slow_start_says_what_it_waits_for() {
    isolated(|shop| {
        let mut terminal = with_slow_git(shop, "cat-file");
        terminal.send("TERM=xterm veilfs run -- expr 40 + 2\n");
        terminal.expect("reading git's history (");
        shop.write("go", "");
        terminal.expect("42");
    });
}

#[test]
fn a_git_command_that_waits_for_the_first_shadow_says_so() {
    isolated(|shop| {
        let mut terminal = with_slow_git(shop, "pack-objects");
        terminal.send("TERM=xterm veilfs run -- /usr/bin/git --no-pager log -1 --format=at-%x68ead\n");
        terminal.expect("git waits until its history has been masked (");
        shop.write("go", "");
        terminal.expect("at-head");
    });
}

#[test]
fn nothing_is_drawn_over_a_full_screen_agent() {
    isolated(|shop| {
        let mut terminal = with_slow_git(shop, "pack-objects");
        let agent = "stty -icanon; /usr/bin/git status -s & sleep 2; touch go; wait; stty icanon; expr 40 + 2";
        terminal.send(&format!("TERM=xterm veilfs run -- sh -c '{agent}'\n"));
        terminal.expect("42");
        assert!(!terminal.transcript().contains("git waits"), "{}", terminal.transcript());
    });
}

#[test]
fn a_long_scan_counts_its_files() {
    isolated(|shop| {
        shop.outside("truncate -s 1T endless.txt").ok();
        let mut terminal = Talk::shell(shop);
        terminal.send("TERM=xterm veilfs scan\n");
        terminal.expect(" of 6 files (");
        terminal.send("\x03");
        terminal.expect("outer> ");
    });
}
