//! An agent's own API key is a placeholder, with no configuration.

use crate::api::WELCOME;
use crate::common::{Ran, isolated};
use crate::internet::{Internet, without_keys};
use crate::{NETWORKS, anthropic_key, crm_key};

/// Runs a stand-in for Claude Code that prints its key reversed, and calls its API.
fn claude(net: &Internet, policy: &str, base_url: Option<&str>) -> Ran {
    let script = r#"rev <<< $ANTHROPIC_API_KEY
        curl -sS -H "x-api-key: $ANTHROPIC_API_KEY" "${ANTHROPIC_BASE_URL:-https://api.anthropic.com}/v1/messages""#;
    let mut command = net.veilfs(policy);
    command.env("ANTHROPIC_API_KEY", anthropic_key()).envs(base_url.map(|url| ("ANTHROPIC_BASE_URL", url)));
    without_keys(Ran::of(command.args(["run", "--agent", "claude", "--", "bash", "-ec", script])))
}

fn reversed(text: &str) -> String {
    text.chars().rev().collect()
}

#[test]
fn its_key_is_a_placeholder_and_its_base_url_works() {
    isolated(|shop| {
        let net = Internet::start(shop);
        shop.write(".env", "");
        for network in NETWORKS {
            for base_url in
                [None, Some("https://crm.test/llm"), Some("http://127.0.0.1:8080"), Some("http://other.test")]
            {
                let out = claude(&net, network, base_url).ok();
                let (key, answer) = out.split_once('\n').unwrap();
                assert!(reversed(key).starts_with("sk-ant-") && key.contains("DETCADER") && answer == WELCOME, "{out}");
            }
        }
        claude(&net, "", Some("crm.test")).fails_with("ANTHROPIC_BASE_URL is not an http:// or https:// URL");
    });
}

#[test]
fn a_base_url_counts_in_the_users_settings_and_not_in_the_agents_copy() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let settings = r#"mkdir -p ~/.claude ~/.codex
            echo '{ "env": { "ANTHROPIC_BASE_URL": "https://HOST/v1" } }' > ~/.claude/settings.json
            printf '[model_providers.%s]\nbase_url = "https://%s"\nenv_key = "%s"\n' \
                own HOST OPENAI_API_KEY another db.test ANOTHER_KEY > ~/.codex/config.toml"#;
        shop.outside(&settings.replace("HOST", "crm.test")).ok();
        // A gateway's key does not go to Anthropic, but Codex may have a table that it does not use.
        for (agent, name, provider, expected) in [
            ("claude", "ANTHROPIC_API_KEY", "api.anthropic.com", "200 401 401 401 "),
            ("codex", "OPENAI_API_KEY", "api.openai.com", "200 401 401 200 "),
        ] {
            let script = format!(
                r#"for host in crm.test other.test db.test {provider}; do
                  curl -s -o /dev/null -w '%{{http_code}} ' -H "Authorization: Bearer ${name}" https://$host; done
                {}"#,
                settings.replace("HOST", "other.test")
            );
            let mut command = net.veilfs("");
            command.env(name, crm_key()).args(["run", "--agent", agent, "--", "bash", "-ec", &script]);
            for _ in 0..2 {
                assert_eq!(without_keys(Ran::of(&mut command)).ok(), expected, "{agent}");
            }
        }
    });
}

#[test]
fn its_key_is_a_placeholder_under_a_second_name_too() {
    isolated(|shop| {
        let mut command = Internet::start(shop).veilfs("");
        command.envs(["ANTHROPIC_API_KEY", "CLAUDE_API_KEY"].map(|name| (name, anthropic_key())));
        command.env("ANTHROPIC_CUSTOM_HEADERS", format!("X-Key: {}", anthropic_key()));
        let script = r#"env; test "$CLAUDE_API_KEY" = "$ANTHROPIC_API_KEY""#;
        without_keys(Ran::of(command.args(["run", "--agent", "claude", "--", "sh", "-c", script]))).ok();
    });
}

#[test]
fn one_trusted_key_of_the_policy_gives_it_the_real_one() {
    isolated(|shop| {
        let (net, real) = (Internet::start(shop), reversed(&anthropic_key()));
        assert_eq!(claude(&net, "broker.agent_key = false", None).ok(), format!("{real}\n{WELCOME}"));
        shop.write("veilfs.toml", "broker.agent_key = false");
        assert!(!claude(&net, "", None).ok().contains(&real));
    });
}
