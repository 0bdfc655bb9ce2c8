//! A login is the same on both sides, and a token that one side has refreshed is never lost.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::agents::as_agent;
use crate::as_both_users;
use crate::common::{Shop, eventually, isolated};
use crate::harness::{Sandboxed, Talk};

/// All of this file is the login.
const CODEX: &str = ".codex/auth.json";
/// Some of this file's keys are.
const PI: &str = ".pi/agent/auth.json";

fn real(shop: &Shop, path: &str) -> String {
    fs::read_to_string(shop.home.join(path)).unwrap()
}

fn tokens(a: &str, b: &str) -> Value {
    json!({"a": {"refresh": a}, "b": {"refresh": b}})
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn start(shop: &Shop, agent: &str, script: &str) -> Talk {
    Talk::piped(shop.sandbox(&["-q", "--agent", agent], script))
}

as_both_users!(a_login_replaced_by_rename_lasts_and_both_sides_see_it);

fn a_login_replaced_by_rename_lasts_and_both_sides_see_it(shop: &mut Shop) {
    shop.write_home(CODEX, "first\n");
    let script = "cd ~/.codex; cat auth.json; echo inside > new; mv new auth.json
        until grep outside auth.json; do sleep 0.01; done; read; echo last > new; mv new auth.json";
    let mut agent = start(shop, "codex", script);
    agent.expect("first");
    eventually("the host has the new login", || real(shop, CODEX) == "inside\n");
    shop.outside("cd ~/.codex; echo outside > new; mv new auth.json").ok();
    agent.expect("outside");
    agent.send("\n");
    assert_eq!(agent.exit_code(), Some(0));
    assert_eq!(real(shop, CODEX), "last\n");
    assert_eq!(as_agent(shop, "codex", "cat ~/.codex/auth.json").ok(), "last\n");
}

#[test]
fn a_login_written_just_before_a_kill_is_carried_over_at_the_next_start() {
    isolated(|shop| {
        shop.write_home(CODEX, "old\n");
        let mut agent = start(shop, "codex", "exec 3> ~/.codex/auth.json; echo new >&3; echo written; sleep 200");
        agent.expect("written");
        agent.signal(Signal::KILL);
        agent.exit_code();
        assert_eq!(as_agent(shop, "codex", "cat ~/.codex/auth.json").ok(), "new\n");
        assert_eq!(shop.outside("cat ~/.codex/auth.json; rm ~/.codex/auth.json").ok(), "new\n");
        as_agent(shop, "codex", "test ! -e ~/.codex/auth.json").ok();
    });
}

#[test]
fn a_link_in_place_of_the_login_is_not_followed() {
    isolated(|shop| {
        shop.write_home(CODEX, "login\n");
        as_agent(shop, "codex", "ln -sf \"$PWD/.env\" ~/.codex/auth.json").ok();
        assert_eq!(real(shop, CODEX), "login\n");
        assert_eq!(as_agent(shop, "codex", "cat ~/.codex/auth.json").ok(), "login\n");
        assert!(shop.read_real(".env").starts_with("STRIPE_KEY"));
    });
}

#[test]
fn a_file_that_is_being_written_is_not_replaced() {
    isolated(|shop| {
        shop.write_home(".gemini/oauth_creds.json", r#"{"refresh_token": "old"}"#);
        // Events are handled in order, so the second file shows that the first has been looked at.
        let script = r#"cd ~/.gemini; exec 3> oauth_creds.json; echo open; until test -e google_accounts.json; do sleep 0.01; done
                        echo '{"refresh_token": "new"}' >&3"#;
        let mut agent = start(shop, "gemini", script);
        agent.expect("open");
        shop.outside("cd ~/.gemini; : >> oauth_creds.json; echo me > google_accounts.json").ok();
        assert_eq!(agent.exit_code(), Some(0));
        assert_eq!(parsed(&real(shop, ".gemini/oauth_creds.json")), json!({"refresh_token": "new"}));
    });
}

#[test]
fn tokens_that_each_side_has_refreshed_are_both_kept() {
    isolated(|shop| {
        shop.write_home(PI, &tokens("a1", "b1").to_string());
        as_agent(shop, "pi", "true").ok();
        // This is what a run leaves if it is killed just after the agent has written.
        fs::write(shop.state().join("homes/agent-pi").join(PI), tokens("a2", "b1").to_string()).unwrap();
        shop.write_home(PI, &tokens("a1", "b2").to_string());
        assert_eq!(parsed(&as_agent(shop, "pi", &format!("cat ~/{PI}")).ok()), tokens("a2", "b2"));
        assert_eq!(parsed(&real(shop, PI)), tokens("a2", "b2"));
    });
}

#[test]
fn neither_a_broken_file_nor_a_logout_goes_out() {
    isolated(|shop| {
        for (agent, file) in [("codex", CODEX), ("pi", PI)] {
            shop.write_home(file, &tokens("a1", "b1").to_string());
            for content in [r#"{"a": {"refr"#, "nonsense", "", "{}", &tokens("a1", "").to_string()] {
                let ran = as_agent(shop, agent, &format!("cat ~/{file}; printf %s '{content}' > ~/{file}"));
                assert_eq!((parsed(&ran.out), &*ran.err), (tokens("a1", "b1"), ""));
                assert_eq!(parsed(&real(shop, file)), tokens("a1", "b1"), "{agent}: {content}");
            }
        }
    });
}

#[test]
fn settings_come_back_with_a_login_file_that_the_agent_has_removed() {
    isolated(|shop| {
        let state = json!({"oauthAccount": {"id": "me"}, "mcpServers": {"mine": {"command": "x"}}});
        shop.write_home(".claude.json", &state.to_string());
        assert_eq!(as_agent(shop, "claude", "rm ~/.claude.json").err, "");
        assert_eq!(parsed(&as_agent(shop, "claude", "cat ~/.claude.json").ok()), state);
    });
}

#[test]
fn a_login_goes_out_at_once_from_a_directory_that_was_made_anew() {
    isolated(|shop| {
        shop.write_home(CODEX, "old\n");
        let mut agent = start(shop, "codex", "cd; mv .codex gone; mkdir -p .codex; echo new > .codex/auth.json; read");
        eventually("the host has the new login", || real(shop, CODEX) == "new\n");
        agent.send("\n");
        assert_eq!(agent.exit_code(), Some(0));
    });
}
