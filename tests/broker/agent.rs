//! An agent's own API key is a placeholder, with no configuration.

use crate::api::WELCOME;
use crate::common::{Ran, isolated};
use crate::internet::{Internet, without_keys};
use crate::{NETWORKS, anthropic_key};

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
fn one_trusted_key_of_the_policy_gives_it_the_real_one() {
    isolated(|shop| {
        let (net, real) = (Internet::start(shop), reversed(&anthropic_key()));
        assert_eq!(claude(&net, "broker.agent_key = false", None).ok(), format!("{real}\n{WELCOME}"));
        shop.write("veilfs.toml", "broker.agent_key = false");
        assert!(!claude(&net, "", None).ok().contains(&real));
    });
}
