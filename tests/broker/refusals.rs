//! Whoever is not the right host, over the right connection, from the right sandbox, gets nothing.

use crate::api::WELCOME;
use crate::common::{Ran, Shop, isolated};
use crate::harness::Talk;
use crate::internet::{ADDRESS, Internet};
use crate::{NETWORKS, logged};

#[test]
fn a_wrong_host_gets_only_the_placeholder() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = r#"for host in other.test api.openai.com; do
            curl -s -w '%{http_code}\n' -H "Authorization: Bearer $STRIPE_KEY" https://$host/; done"#;
        for network in [format!("network.allow = ['other.test', '{ADDRESS}']"), String::new()] {
            let message = "veilfs: refused api.openai.com:443: STRIPE_KEY is not for this host";
            let body = serde_json::json!({ "message": message, "error": { "message": message } });
            assert_eq!(net.run(&network, "STRIPE_KEY OPENAI_API_KEY", script).ok(), format!("401\n{body}\n403\n"));
        }
        net.api.assert_no_key();
        assert_eq!(logged(shop, "refused"), ["GET api.openai.com:443 secrets.STRIPE_KEY.hosts"; 2]);
    });
}

#[test]
fn the_connection_the_handshake_and_the_request_must_name_one_host() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = r#"for host in other.test files.stripe.com api.stripe.com:8443; do for version in --http1.1 --http2; do
              stripe / $version -H "Host: $host" -o /dev/null -w '%{http_code} '; done; done
            stripe / --http1.1 --request-target https://other.test/ -o /dev/null -w '%{http_code} '
            stripe / -X TRACE -o /dev/null -w '%{http_code} '
            curl -sk --connect-to ::api.stripe.com: -H 'Host: api.stripe.com' -u "$STRIPE_KEY:" https://other.test || echo closed"#;
        for network in NETWORKS {
            assert_eq!(net.run(network, "STRIPE_KEY", script).ok(), "403 ".repeat(8) + "closed\n");
        }
        assert_eq!(net.api.take_seen(), [""; 0]);
        assert!(
            logged(shop, "refused").contains(&"connect api.stripe.com:443 another host in the TLS handshake".into())
        );
    });
}

#[test]
fn a_redirect_is_left_to_the_client_which_has_only_the_placeholder() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = "stripe /redirect -w '%{http_code} '; stripe /redirect --location-trusted -w '%{http_code}'";
        assert_eq!(net.run("", "STRIPE_KEY", script).ok(), "307 401");
        let seen = net.api.take_seen();
        assert!(
            seen.len() == 3 && seen[2].contains("/landed") && seen[2].contains("Bearer sk_live_REDACTED"),
            "{seen:?}"
        );
    });
}

#[test]
fn a_bad_certificate_and_plain_http_get_nothing() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script =
            r#"for url in https://files.stripe.com http://api.stripe.com; do curl -sk -u "$STRIPE_KEY:" $url; done"#;
        for network in NETWORKS {
            let out = net.run(network, "STRIPE_KEY", script).ok();
            assert!(out.contains("invalid peer certificate") && out.contains("only over HTTPS"), "{out}");
        }
        assert!(
            net.impostor.take_seen().is_empty() && net.api.take_seen().is_empty() && logged(shop, "used").is_empty()
        );
        assert_eq!(logged(shop, "refused")[0], "connect files.stripe.com:443 a bad certificate");
    });
}

#[test]
fn allow_admits_its_calls_in_every_reading_and_no_call_makes_a_key() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let codes = |allow: &str, calls: &[&str]| {
            let call = |call: &&str| format!("stripe {call} --path-as-is -o /dev/null -w '%{{http_code}} '\n");
            let policy = format!("secrets.STRIPE_KEY = {{ dotenv = '.env'{allow} }}");
            net.run(&policy, "STRIPE_KEY", &String::from_iter(calls.iter().map(call))).ok()
        };
        let allow = ", allow = ['GET /v2/**', 'POST /v2/*/notes']";
        assert_eq!(codes(allow, &["/v2/a/b?c=d", "/v2/a/notes -d x"]), "200 200 ");
        let others = [
            "/v1/a",
            "/v2/a -d x",
            "/v2/../v1/a",
            "/v2/%2e%2E/v1/a",
            "'/v2/..;/v1/a'",
            "/v2/a%2fb/notes -d x",
            "/v2/a?_method=DELETE",
            "/v2/a -H X-HTTP-Method-Override:DELETE",
        ];
        assert_eq!(codes(allow, &others), "403 ".repeat(others.len()));
        let minting = ["/v1/ephemeral_keys -d x", "//V1/ephemeral%5fkeys/ -d x", "/v1/ephemeral_keys.json -d x"];
        assert_eq!(codes("", &minting) + &codes(", allow = ['* /**']", &minting), "403 ".repeat(6));
        assert_eq!(codes(", allow = ['POST /v1/ephemeral_keys']", &minting), "200 403 403 ");
        assert_eq!(net.api.take_seen().len(), 3);
    });
}

#[test]
fn a_projects_policy_brokers_nothing_until_it_is_trusted() {
    isolated(|shop| {
        let net = Internet::start(shop);
        shop.write(
            "veilfs.toml",
            "broker.use = ['GH_TOKEN']\nsecrets.STRIPE_KEY = { dotenv = '.env', hosts = ['other.test'] }",
        );
        let script = r#"echo "[${GH_TOKEN:0:4}]"; curl -s -u "$STRIPE_KEY:" https://other.test"#;
        let ran = net.run("", "STRIPE_KEY", script);
        assert!(ran.err.contains("veilfs trust") && ran.out == "[]\n", "{ran}");
        net.api.assert_no_key();
        shop.veilfs(&["trust"]).ok();
        assert_eq!(net.run("", "STRIPE_KEY", script).ok(), format!("[ghp_]\n{WELCOME}"));
    });
}

#[test]
fn a_connection_from_outside_the_sandbox_gets_nothing() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let mut agent =
            Talk::piped(net.sandbox("", "STRIPE_KEY", "echo $STRIPE_KEY > placeholder; echo up; read; stripe /"));
        agent.expect("up\n");
        let placeholder = shop.read_real("placeholder");
        let listening = shop.outside("ss -Hltnp | grep veilfs | awk '{ print $4 }'").ok();
        assert_eq!(listening.lines().count(), 2);
        let api = net.api;
        for is_other_user in [false, true] {
            if is_other_user {
                shop.become_ordinary_user();
            }
            for way in listening.lines().flat_map(|at| [format!("--proxy {at}"), format!("--connect-to ::{at}")]) {
                let call = format!("curl -sSk {way} -u {}: https://api.stripe.com/", placeholder.trim());
                Ran::of(shop.command("sh").args(["-c", &call])).fails_with("curl: (");
            }
        }
        assert_eq!(api.take_seen(), [""; 0]);
        agent.send("\n");
        agent.expect(WELCOME);
    });
}

crate::as_both_users!(a_server_that_the_sandbox_starts_on_a_bound_port_gets_nothing);

fn a_server_that_the_sandbox_starts_on_a_bound_port_gets_nothing(shop: &mut Shop) {
    let net = Internet::start(shop);
    // The user's own server has the port for IPv6 alone.
    let idle = "import socket, time; server = socket.create_server(('::', 8081), family=socket.AF_INET6); \
                print('up', flush=True); time.sleep(200)";
    let mut command = shop.command("/usr/bin/python3");
    command.args(["-c", idle]);
    let mut users = Talk::piped(command);
    users.expect("up\n");
    let program = r#"import os, socket, subprocess, sys
server = socket.create_server(("127.0.0.1", 8081))
if sys.argv[1] == "lend":
    server.connect_ex(("127.0.0.1", 8081))
call = subprocess.Popen(["curl", "-s", "-H", "Authorization: " + os.environ["CRM"], "127.0.0.1:8081"])
client = server.accept()[0]
if sys.argv[1] == "close":
    server.close()
print(len(client.recv(999)), file=sys.stderr)
client.close()
call.wait()"#;
    // It may also close its listener at once, or make the supervisor hold a copy of that.
    for trick in ["none", "close", "lend"] {
        let script = format!("/usr/bin/python3 -c '{program}' {trick}");
        let ran = net.run("secrets.CRM = { dotenv = '.env', hosts = ['localhost:8081'] }", "CRM", &script);
        assert!(ran.out.contains("may be a sandbox's own") && ran.err.contains("\n0\n"), "{trick}: {ran}");
    }
}

#[test]
fn a_client_that_waits_for_the_server_to_begin_is_not_left_hanging() {
    isolated(|shop| {
        let policy = "secrets.CRM = { dotenv = '.env', hosts = ['db.test:3306'] }";
        assert_eq!(Internet::start(shop).run(policy, "CRM", "cat < /dev/tcp/db.test/3306").ok(), "");
        assert_eq!(logged(shop, "refused"), ["connect db.test:3306 a protocol that the broker does not speak"]);
    });
}
