//! A dev server that needs `.env` runs as a task, and the agent reaches its port.

use std::io::Write;
use std::net::TcpListener;

use crate::common::{Shop, assert_no_secret, env_key, isolated};
use crate::harness::{Sandboxed, expect_nothing_left};
use crate::{as_both_users, define, digest, prove};

/// Starts a server on ports 3000 and 3001 that answers with the digest of its key, and lets the agent try both.
fn serve_and_ask(shop: &Shop, policy: &str) -> String {
    let server = r#"use IO::Socket::INET; use IO::Select; $answer = <STDIN>;
        $all = IO::Select->new(map IO::Socket::INET->new(LocalAddr => "127.0.0.1:$_", Listen => 5, ReuseAddr => 1), 3001, 3000);
        while (@ready = $all->can_read) { $_->accept->print($answer) for @ready }"#;
    shop.write("server.pl", server);
    define(shop, &format!("{} | perl server.pl", prove("STRIPE_KEY")), policy);
    let script = "veilfs task job & for try in {1..1000}; do cat < /dev/tcp/127.0.0.1/3000 && break; sleep 0.02; done 2>/dev/null
                  sleep 0.2; cat < /dev/tcp/127.0.0.1/3001 || true; cat .env; printenv STRIPE_KEY || true";
    let ran = shop.run(script);
    assert_no_secret(ran.to_string());
    expect_nothing_left();
    ran.ok()
}

as_both_users!(a_dev_server_works_as_a_task_on_any_network);

fn a_dev_server_works_as_a_task_on_any_network(shop: &mut Shop) {
    for policy in ["", "hosts = []", "[network]\nallow = []"] {
        assert_eq!(serve_and_ask(shop, policy), digest(shop, &env_key()).repeat(2), "{policy}");
    }
}

#[test]
fn only_the_listed_ports_are_opened() {
    isolated(|shop| assert_eq!(serve_and_ask(shop, "hosts = []\nports = [3000]"), digest(shop, &env_key())));
}

fn greeter(port: u16) {
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    std::thread::spawn(move || listener.incoming().for_each(|client| drop(writeln!(client.unwrap(), "hello {port}"))));
}

#[test]
fn a_task_reaches_its_own_hosts_only() {
    isolated(|shop| {
        greeter(5001);
        greeter(5002);
        let script = "for port in 5001 5002; do cat < /dev/tcp/127.0.0.1/$port || true; done";
        define(shop, script, "hosts = ['127.0.0.1:5001']\n[network]\nallow = ['127.0.0.1:5002']");
        assert_eq!(shop.run("veilfs task job").ok(), "hello 5001\n");
        assert_eq!(shop.run(script).ok(), "hello 5002\n");
    });
}

#[test]
fn a_tasks_port_never_leads_the_agent_to_a_service_of_the_host() {
    isolated(|shop| {
        greeter(3001);
        assert_eq!(serve_and_ask(shop, "[network]\nallow = []"), digest(shop, &env_key()));
    });
}

#[test]
fn the_example_passes_its_test_as_a_task() {
    isolated(|shop| {
        let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tasks/demo.sh");
        let seen = shop.outside(example).ok();
        assert!(seen.contains("FAIL: PAYMENT_KEY is not set") && seen.contains("PASS: the charge"), "{seen}");
        assert!(!seen.contains("leaked"), "{seen}");
    });
}
