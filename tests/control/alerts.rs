//! `[alerts] command`.

use serde_json::Value;

use crate::agent::{Agent, status};
use crate::common::{Shop, assert_no_secret, eventually, isolated, token};
use crate::harness::Sandboxed;

const HIDE: &str = "paths.hide = ['/conf/prod/']\n";
const COMMAND: &str = "alerts.command = ['tee', '-a', '~/alerts']\n";

fn alerts(shop: &Shop) -> Vec<Value> {
    let lines = std::fs::read_to_string(shop.home.join("alerts")).unwrap_or_default();
    assert_no_secret(&lines);
    lines.split_inclusive('\n').filter_map(|line| serde_json::from_str(line.strip_suffix('\n')?).ok()).collect()
}

fn told(shop: &Shop) -> Vec<String> {
    alerts(shop)
        .iter()
        .map(|it| format!("{} {}", it["action"].as_str().unwrap(), it["path"].as_str().unwrap()))
        .collect()
}

#[test]
fn the_events_that_matter_are_sent_once_and_only_after_trust() {
    isolated(|shop| {
        let task =
            "secrets.STRIPE_KEY.dotenv = '.env'\n[tasks.job]\ncommand = ['printenv']\nsecrets = ['STRIPE_KEY']\n";
        shop.write("veilfs.toml", [HIDE, COMMAND, task].concat());
        let script = "for start in 1 2; do cat .env app.yml .aws/config conf/prod/key || true
                      touch veilfs.toml || true; veilfs task job || true; done > /dev/null 2>&1";
        assert!(shop.run(script).err.contains("alerts.command"));
        assert_eq!(told(shop), [""; 0]);

        shop.veilfs(&["trust"]).ok();
        let ran = shop.run(script);
        assert_eq!((&*ran.out, &*ran.err), ("", ""));
        assert_eq!(told(shop), ["hidden conf/prod", "refused veilfs.toml", "alert job"]);
        let first = &alerts(shop)[0];
        assert!(first["project"] == shop.real.to_str().unwrap() && first["command"].to_string().contains("cat "));

        shop.outside(&format!("veilfs task job; echo {} | veilfs filter", token())).ok();
        assert_eq!(told(shop)[3..], ["alert job", "alert -"]);
    });
}

#[test]
fn a_flood_is_summed_up_and_an_edit_does_not_silence_the_alerts() {
    isolated(|shop| {
        shop.write("veilfs.toml", [HIDE, COMMAND].concat());
        shop.veilfs(&["trust"]).ok();
        let mut agent = Agent::start(shop, &[]);
        shop.write("veilfs.toml", HIDE);
        status(shop);
        agent.says("for n in $(seq 100); do : > $n.p12; done; ls conf/prod");
        eventually("the alert comes while the agent runs", || told(shop).contains(&"hidden conf/prod".into()));
        agent.end();
        let refused = Vec::from_iter(alerts(shop).into_iter().filter(|it| it["action"] == "refused"));
        assert!(refused.len() <= 8, "{refused:?}");
        assert_eq!(refused.iter().map(|it| it["count"].as_u64().unwrap()).sum::<u64>(), 100);
    });
}

#[test]
fn no_file_of_the_agents_is_run_and_a_failure_is_reported() {
    isolated(|shop| {
        shop.outside("printf '#!/bin/sh\\ntouch ~/ran\\n' > tell; chmod +x tell").ok();
        let own = shop.real.join("tell").display().to_string();
        for (command, why) in [
            ("'./tell'".into(), "which an agent can change"),
            (format!("'{own}'"), "which an agent can change"),
            (format!("'sh', '{own}'"), "which an agent can change"),
            ("'sh', 'tell'".into(), "failed"),
            ("'tell'".into(), "is not on PATH"),
        ] {
            shop.configure(&format!("alerts.command = [{command}]\n"));
            let ran = shop.outside("PATH=$PWD:$PATH veilfs run -q -- ls conf/prod");
            assert!(ran.err.contains("an alert was not sent") && ran.err.contains(why), "{command}: {ran}");
        }
        assert!(!shop.home.join("ran").exists());
    });
}
