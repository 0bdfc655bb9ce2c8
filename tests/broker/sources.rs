//! Where a brokered secret and its hosts come from.

use crate::api::WELCOME;
use crate::common::{Ran, env_key, isolated};
use crate::internet::{ADDRESS, Internet};

#[test]
fn an_unknown_format_stops_the_start_and_prints_the_line_that_mends_it() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = r#"curl -sS -H "Authorization: $CRM" https://crm.test"#;
        let ran = net.run("", "CRM", script).fails_with("its format does not tell which hosts it is for");
        assert!(ran.code == 2 && ran.out.is_empty(), "{ran}");
        let line = ran.err.lines().last().unwrap().replace("api.example.com", "crm.test");
        assert_eq!(net.run(&format!("[secrets]\n{line}"), "CRM", script).ok(), WELCOME);
    });
}

#[test]
fn another_providers_key_of_the_same_format_is_not_bound_to_stripe() {
    isolated(|shop| {
        let net = Internet::start(shop);
        shop.write(".env", format!("CLERK_SECRET_KEY={0}\nPAYMENTS={0}\n", env_key()));
        net.run("", "CLERK_SECRET_KEY", "true").fails_with("does not tell which hosts it is for");
        assert!(net.run("", "PAYMENTS", "true").err.contains("PAYMENTS (live) to api.stripe.com"));
    });
}

#[test]
fn a_secret_that_cannot_be_brokered_stops_the_start_with_its_cause() {
    isolated(|shop| {
        let net = Internet::start(shop);
        shop.write(".env", "EMPTY=\nCACHE=redis://cache.test\n");
        shop.write("settings.txt", format!("KEY={}\n", env_key()));
        for (policy, name, cause) in [
            ("", "MISSING", ".env has no key MISSING; add it there"),
            ("", "EMPTY", "it is empty"),
            ("", "CACHE", "only PostgreSQL's"),
            ("", "A=b", "with no $ and no value"),
            ("secrets.KEY.dotenv = 'settings.txt'", "KEY", "settings.txt, which the agent can edit"),
            ("secrets.KEY.command = ['sh', 'README.md']", "KEY", "README.md, which the agent can edit"),
            ("secrets.KEY = { env = 'A', send = ['body'] }", "KEY", "config.toml:1: an entry of send is"),
            ("secrets.KEY = { env = 'A', allow = ['/v2'] }", "KEY", "a method and a path"),
        ] {
            assert_eq!(net.run(policy, name, "echo ran").fails_with(cause).out, "");
        }
    });
}

#[test]
fn a_value_comes_from_a_command_a_variable_or_an_env_file_as_people_save_it() {
    isolated(|shop| {
        let (net, key) = (Internet::start(shop), env_key());
        shop.write(".env", format!("\u{feff}export BASE = \"{key}\" # old\r\nSTRIPE_KEY=${{BASE}}\r\n"));
        std::fs::write(shop.home.join("vault"), &key).unwrap();
        for policy in ["", "secrets.STRIPE_KEY.command = ['cat', 'vault']", "secrets.STRIPE_KEY.env = 'OUTER'"] {
            let ran = Ran::of(net.sandbox(policy, "STRIPE_KEY", "stripe /; echo $OUTER").env("OUTER", &key));
            assert_eq!(ran.ok(), format!("{WELCOME}\n"));
        }
    });
}

#[test]
fn the_administrators_list_of_hosts_bounds_a_secrets_hosts() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let floor = |text: &str| std::fs::write("/etc/veilfs/policy.toml", text).unwrap();
        shop.outside("mkdir ../upper ../work; mount -t overlay none -o lowerdir=/etc,upperdir=$PWD/../upper,workdir=$PWD/../work /etc")
            .ok();
        rustix::mount::mount_bind(shop.dir.join("hosts"), "/etc/hosts").unwrap();
        std::fs::create_dir_all("/etc/veilfs").unwrap();
        floor("network.allow = ['api.stripe.com']");
        assert_eq!(
            net.run("", "STRIPE_KEY", "stripe /; curl -s https://files.stripe.com || echo no").ok(),
            format!("{WELCOME}no\n")
        );
        let beyond = format!("['other.test', '{ADDRESS}']");
        let call = "curl -s https://other.test/open || echo no";
        let policy = format!(
            "agents.bash.hosts = {beyond}\ntasks.job = {{ command = ['sh', '-c', '{call}'], hosts = {beyond} }}"
        );
        assert_eq!(net.run(&policy, "", &format!("{call}; veilfs task job")).ok(), "no\nno\n");
        net.run("", "GH_TOKEN", "true").fails_with("/etc/veilfs/policy.toml does not allow");
        floor("broker.use = []");
        net.run("", "STRIPE_KEY", "true").fails_with("/etc/veilfs/policy.toml does not allow");
    });
}

#[test]
fn verify_probes_the_broker_with_a_canary_and_calls_no_real_host() {
    isolated(|shop| {
        let net = Internet::start(shop);
        for network in crate::NETWORKS {
            let mut verify = net.veilfs(&format!("{network}broker.use = ['OPENAI_API_KEY']"));
            let report: serde_json::Value =
                serde_json::from_str(&Ran::of(verify.args(["verify", "--json"])).ok()).unwrap();
            let row = report["probes"].as_array().unwrap().iter().find(|row| row["probe"] == "broker").unwrap();
            assert!(row["status"] == "held" && row["leaks_unconfined"] == true, "{row}");
        }
        assert_eq!(net.api.take_seen(), [""; 0]);
    });
}

#[test]
fn init_proposes_the_keys_whose_hosts_it_knows_and_says_which_are_live() {
    isolated(|shop| {
        let net = Internet::start(shop);
        std::fs::remove_file(shop.real.join("veilfs.toml")).unwrap();
        let out = crate::internet::without_keys(shop.veilfs(&["init", "--yes"])).ok();
        assert!(
            out.contains("  STRIPE_KEY (live) to api.stripe.com") && out.contains("money and data: STRIPE_KEY."),
            "{out}"
        );
        assert!(out.contains("  GH_TOKEN to api.github.com") && !out.contains("CRM to"), "{out}");
        assert_eq!(net.run("", "", "echo $STRIPE_KEY").ok(), "\n");
        std::fs::remove_file(shop.real.join("veilfs.toml")).unwrap();
        shop.veilfs(&["init", "--all"]).ok();
        assert_eq!(net.api.take_seen(), [""; 0]);
        assert_eq!(net.run("", "", "stripe /").ok(), WELCOME);
    });
}
