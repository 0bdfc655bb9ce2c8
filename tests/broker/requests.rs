//! Where the real value is put in, and what the sandbox sees of it.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use crate::api::WELCOME;
use crate::common::{Ran, env_key, isolated};
use crate::internet::{ADDRESS, Internet};
use crate::{NETWORKS, crm_key, logged};

#[test]
fn a_program_that_prints_its_key_reversed_shows_the_views_placeholder_and_its_call_succeeds() {
    isolated(|shop| {
        let net = Internet::start(shop);
        shop.write("notes.txt", env_key() + "\n");
        let script = "rev <<< $STRIPE_KEY; cat notes.txt; sed -n 's/^STRIPE_KEY=//p' .env; stripe /v1/charges -d a=b
                      cat /proc/*/environ >&2 || true";
        let ran = net.run("redact.env_files = 'keys'", "STRIPE_KEY", script);
        assert!(ran.err.contains("STRIPE_KEY (live) to api.stripe.com"), "{ran}");
        let out = ran.ok();
        let shown: String = out.lines().next().unwrap().chars().rev().collect();
        assert!(shown.starts_with("sk_live_REDACTED") && shown.len() == env_key().len(), "{shown}");
        assert!(out.ends_with(&format!("\n{shown}\n{shown}\n{WELCOME}")), "{out}");
        assert_eq!(logged(shop, "used"), ["POST api.stripe.com:443 STRIPE_KEY 200"]);
        assert!(shop.expect_event("used", "api.stripe.com:443")["command"].as_str().unwrap().starts_with("curl "));
        assert_eq!(net.run("", "STRIPE_KEY", "echo $STRIPE_KEY; cat .env").ok(), shown + "\n");
    });
}

#[test]
fn the_value_goes_only_into_the_declared_places() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let policy = "secrets.CRM = { dotenv = '.env', hosts = ['*.crm.test'], send = ['query:key', 'header:X-Key'] }";
        let script = r#"call() { curl -s -o /dev/null -w '%{http_code} ' https://eu.crm.test/a "$@"; }
            call -G -d a=b --data-urlencode "key=$CRM"; call -H "x-key: $CRM"
            call -H "Authorization: $CRM"; call -H "x-other: $CRM"; call -G --data-urlencode "other=$CRM"
            test "$(curl -sS -H "x-key: $CRM" --data-binary "$CRM" https://eu.crm.test/body)" = "$CRM""#;
        for network in NETWORKS {
            assert_eq!(
                net.run(&format!("{network}{policy}\n{}", private(network)), "CRM", script).ok(),
                "200 200 401 401 401 "
            );
            assert!(net.api.take_seen()[0].contains(&format!("/a?a=b&key={} ", crm_key())));
        }
    });
}

#[test]
fn the_server_is_told_of_a_bodys_end_in_one_plain_way() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = "stripe /body --http1.1 -H 'Transfer-Encoding: other, chunked' -d text";
        assert_eq!(net.run("", "STRIPE_KEY", script).ok(), "text");
        assert!(net.api.take_seen()[0].contains(r#""transfer-encoding": "chunked""#));
    });
}

/// A name below a wildcard may lead to a private address only if a list has that.
fn private(network: &str) -> String {
    if network.is_empty() { String::new() } else { format!("agents.bash.hosts = ['{ADDRESS}']") }
}

#[test]
fn an_unbound_host_keeps_its_own_certificate() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let bound = "secrets.CRM = { dotenv = '.env', hosts = ['*.crm.test'] }";
        let script =
            "for host in other.test api.stripe.com; do curl -sv https://$host/open 2>&1 | grep -o 'issuer.*'; done";
        for network in [format!("network.allow = ['other.test', '{ADDRESS}']"), String::new()] {
            let out = net.run(&format!("{network}\n{bound}"), "STRIPE_KEY CRM", script).ok();
            assert_eq!(out, "issuer: CN=the test's authority\nissuer: CN=veilfs broker for one run\n");
        }
    });
}

#[test]
fn plain_http_works_for_a_named_port_of_the_loopback() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let policy = "secrets.CRM = { dotenv = '.env', hosts = ['localhost:8080'] }";
        let script = r#"for way in localhost:8080 '--http2-prior-knowledge 127.0.0.1:8080'; do
            curl -sS -H "Authorization: Bearer $CRM" $way; done"#;
        for network in NETWORKS {
            assert_eq!(net.run(&format!("{network}{policy}"), "CRM", script).ok(), WELCOME.repeat(2));
        }
    });
}

#[test]
fn the_users_own_proxy_carries_the_brokers_connections() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let proxy = TcpListener::bind("127.0.0.1:3128").unwrap();
        let asked = std::thread::spawn(move || {
            let mut client = BufReader::new(proxy.accept().unwrap().0);
            let head: Vec<_> = (&mut client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let (mut server, mut back) =
                (TcpStream::connect((ADDRESS, 443)).unwrap(), client.get_ref().try_clone().unwrap());
            back.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let mut from_server = server.try_clone().unwrap();
            std::thread::spawn(move || std::io::copy(&mut from_server, &mut back));
            std::thread::spawn(move || std::io::copy(&mut client, &mut server));
            head
        });
        let mut command = net.sandbox("", "STRIPE_KEY", "stripe /v1/charges");
        assert_eq!(Ran::of(command.env("https_proxy", "http://127.0.0.1:3128")).ok(), WELCOME);
        assert_eq!(asked.join().unwrap()[0], "CONNECT api.stripe.com:443 HTTP/1.1");
    });
}
