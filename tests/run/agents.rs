//! Profiles: each agent gets its own login and variables, and no other's.

use crate::common::{Ran, Shop, isolated};
use crate::harness::{Sandboxed, Talk};

pub fn as_agent(shop: &Shop, agent: &str, script: &str) -> Ran {
    Ran::of(&mut shop.sandbox(&["-q", "--agent", agent], script))
}

#[test]
fn each_agent_gets_only_its_own_login_and_variables() {
    isolated(|shop| {
        for (login, key) in [
            (".claude/.credentials.json", "claudeAiOauth"),
            (".claude.json", "oauthAccount"),
            (".codex/auth.json", "tokens"),
            (".gemini/oauth_creds.json", "scope"),
            (".aider.conf.yml", "model"),
            (".local/share/opencode/auth.json", "provider"),
        ] {
            shop.write_home(login, &format!(r#"{{"{key}": {{"key": "login={login}"}}}}"#));
        }
        let variables =
            ["CLAUDE_X", "CODEX_X", "GEMINI_X", "AIDER_X", "OPENCODE_X", "CURSOR_X"].map(|name| (name, "1"));
        for (agent, expected) in [
            ("claude", "CLAUDE_X=1 login=.claude.json login=.claude/.credentials.json"),
            ("codex", "CODEX_X=1 login=.codex/auth.json"),
            ("gemini", "GEMINI_X=1 login=.gemini/oauth_creds.json"),
            ("aider", "AIDER_X=1 login=.aider.conf.yml"),
            ("opencode", "OPENCODE_X=1 login=.local/share/opencode/auth.json"),
            ("cursor-agent", "CURSOR_X=1"),
            ("other", ""),
        ] {
            // The profile goes by the command's name.
            shop.write(agent, "#!/bin/sh\necho $( (env | grep _X=; grep -rho 'login=[a-z./_]*' ~) | LC_ALL=C sort)\n");
            shop.outside(&format!("chmod +x {agent}")).ok();
            let seen = Ran::of(shop.command("veilfs").args(["run", &format!("./{agent}")]).envs(variables)).ok();
            assert_eq!(seen.trim(), expected);
        }
        assert_eq!(shop.veilfs(&["run", "--agent", "none", "./claude"]).ok(), "\n");
        assert_eq!(as_agent(shop, "clod", "true").fails_with("choose aider, amp, claude, cline, codex").code, 2);
    });
}

#[test]
fn an_editors_lock_file_stays_hidden_even_if_it_comes_later() {
    isolated(|shop| {
        let mut agent =
            Talk::piped(shop.sandbox(&["-q", "--agent", "claude"], "echo up; read; echo \"[$(ls ~/.claude/ide)]\""));
        agent.expect("up");
        shop.write_home(".claude/ide/4000.lock", "token");
        agent.send("\n");
        agent.expect("[]");
    });
}

#[test]
fn the_user_extends_a_profile_or_adds_one() {
    isolated(|shop| {
        shop.configure("[agents.codex]\nenv = ['EXTRA']\n[agents.mine]\nwrite = ['~/.mine/']\n");
        let mut command = shop.sandbox(&["--agent", "codex"], "echo $EXTRA; echo x > $CODEX_HOME/auth.json");
        assert_eq!(Ran::of(command.env("EXTRA", "1").env("CODEX_HOME", shop.dir.join("moved"))).ok(), "1\n");
        as_agent(shop, "mine", "echo y > ~/.mine/login").ok();
        assert_eq!(shop.outside("cat ../moved/auth.json ~/.mine/login").ok(), "x\ny\n");
    });
}

#[test]
fn a_new_hook_is_reported_and_a_new_preference_is_not() {
    isolated(|shop| {
        // This is the form of a profile that shares the real files.
        shop.configure(
            "[agents.old]\nwrite = ['~/.claude/', '~/.codex/']\nread = ['~/.claude/hooks']\nsync = ['~/.claude.json']
             watch = ['~/.claude.json', '~/.claude/settings*.json', '~/.codex/*.toml']
             watch_keys = ['apiKeyHelper', 'mcpServers', 'notify']",
        );
        shop.write_home(".claude/hooks/check.sh", "true\n");
        let harmless = r#"echo '{"theme": "dark"}' > ~/.claude/settings.json
                          echo '{"projects": {"/p": {"mcpServers": {}}}}' > ~/.claude.json"#;
        assert_eq!(as_agent(shop, "old", harmless).err, "");
        let ran = as_agent(shop, "old", &harmless.replace("theme", "apiKeyHelper").replace("{}", r#"{"x": 1}"#));
        assert!(ran.err.contains("settings.json, ") && ran.err.contains(".claude.json changed"), "{ran}");
        as_agent(shop, "old", "echo x >> ~/.claude/hooks/check.sh").fails_with("Read-only");
        let ran = as_agent(shop, "old", "echo 'notify = [\"x\"]' > ~/.codex/config.toml");
        assert!(ran.err.contains("config.toml changed"), "{ran}");
    });
}
