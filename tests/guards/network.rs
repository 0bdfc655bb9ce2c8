//! The network list. Each test has a network namespace that holds only its own loopback servers.

use std::fs;
use std::net::UdpSocket;

use crate::common::{self, Ran, Shop, isolated};
use crate::servers::Server;
use crate::{agent, install, refusals, sandboxed};

/// curl, through the proxy even for loopback.
const PROXIED: &str = "curl -sS --noproxy ''";

/// Makes names lead to the test's loopback, and lists them with that address.
pub fn named(shop: &Shop, names: &str, entries: &[&str], port: u16) -> String {
    let hosts = shop.dir.join("hosts");
    fs::write(&hosts, format!("127.0.0.1 localhost {names}\n")).unwrap();
    rustix::mount::mount_bind(&hosts, "/etc/hosts").unwrap();
    let entries: Vec<_> = entries.iter().chain(&["127.0.0.1"]).map(|entry| format!("{entry}:{port}")).collect();
    format!("network.allow = {entries:?}")
}

#[test]
fn a_listed_host_is_reached_by_http_and_by_connect() {
    isolated(|shop| {
        let server = Server::start();
        let port = server.port;
        let policy = named(shop, "api.test a.b.cdn.test", &["api.test", "*.cdn.test"], port);
        shop.become_ordinary_user();
        let script = format!("curl -sS 'http://API.test:{port}/a?b=c'; curl -sS -p http://a.b.cdn.test:{port}/");
        assert_eq!(agent(shop, &policy, &script).ok(), "hello\nhello\n");
        let head = &server.heads()[0];
        assert!(head.starts_with("get /a?b=c http/1.1") && !head.contains("proxy"), "{head}");
        assert!(refusals(shop, "connect").is_empty());
    });
}

#[test]
fn another_host_or_port_is_refused_explained_and_logged() {
    isolated(|shop| {
        let policy = "network.allow = ['api.test']";
        let ran =
            agent(shop, policy, &format!("curl -sS -w '%{{http_code}}' http://other.invalid/{}", common::token()));
        assert_eq!(ran.ok(), "veilfs: refused other.invalid:80: it is not on the policy's list of hosts\n403");
        agent(shop, policy, "curl -v https://api.test.invalid/").fails_with("403 veilfs: refused api.test.invalid:443");
        agent(shop, policy, "curl -v https://api.test:8443/").fails_with("403 veilfs: refused api.test:8443");
        let events = refusals(shop, "connect");
        let paths: Vec<_> = events.iter().map(|event| event["path"].as_str().unwrap()).collect();
        assert_eq!(paths, ["other.invalid:80", "api.test.invalid:443", "api.test:8443"]);
        common::assert_no_secret(format!("{events:?}"));
    });
}

#[test]
fn a_listed_loopback_port_is_forwarded_and_no_other_is_reached() {
    isolated(|shop| {
        let (listed, other) = (Server::start(), Server::start());
        let datagrams = UdpSocket::bind(("127.0.0.1", listed.port)).unwrap();
        datagrams.set_nonblocking(true).unwrap();
        let policy = format!("network.allow = ['127.0.0.1:{0}', 'localhost:{0}']", listed.port);
        let script = format!(
            "curl -sS 127.0.0.1:{0} localhost:{0}; echo x > /dev/udp/127.0.0.1/{0}
             curl -s 127.0.0.1:{1}; echo $?
             for host in 127.0.0.1 localhost '[::1]' '[::ffff:127.0.0.1]'; do
               {PROXIED} -o /dev/null -w '%{{http_code}} ' $host:{1}; {PROXIED} -p -w '%{{http_connect}} ' $host:{1}
             done; true",
            listed.port, other.port
        );
        assert_eq!(agent(shop, &policy, &script).ok(), format!("hello\nhello\n7\n{}", "403 ".repeat(8)));
        assert!(other.heads().is_empty() && datagrams.recv(&mut [0; 8]).is_err());
    });
}

#[test]
fn the_sandbox_has_a_network_of_its_own_only_with_a_list() {
    isolated(|shop| {
        let ours = format!("{}\n", fs::read_link("/proc/self/ns/net").unwrap().display());
        assert_eq!(agent(shop, "", "readlink /proc/self/ns/net").ok(), ours);
        assert_ne!(agent(shop, "network.allow = []", "readlink /proc/self/ns/net").ok(), ours);
        assert_eq!(agent(shop, "network.allow = []", "tail -n +2 /proc/net/route").ok(), "");
    });
}

#[test]
fn each_request_on_a_connection_is_checked_and_names_the_checked_host() {
    isolated(|shop| {
        let server = Server::start();
        let port = server.port;
        let policy = named(shop, "api.test", &["api.test"], port);
        let script = format!(
            "curl -sS -H 'Host: other.invalid' -w '%{{http_code}} %{{num_connects}}\\n' \
             -o /dev/null api.test:{port} -o /dev/null other.invalid:{port} -o /dev/null api.test:{port}"
        );
        assert_eq!(agent(shop, &policy, &script).ok(), "200 1\n403 0\n200 0\n");
        assert!(server.heads().iter().all(|head| head.contains(&format!("host: api.test:{port}"))));
    });
}

#[test]
fn large_bodies_and_many_clients_arrive_whole() {
    isolated(|shop| {
        let server = Server::start();
        shop.write("body", "0123456789 abcdef\n".repeat(200_000));
        let script = format!(
            "for way in curl 'curl --noproxy none.invalid' 'curl -p --noproxy none.invalid'; do
               $way -sS -H Expect: --data-binary @body 127.0.0.1:{0} | cmp - body
               $way -s -Z --parallel-immediate --parallel-max 300 '127.0.0.1:{0}/[1-400]' 2> /dev/null | grep -c hello
             done",
            server.port
        );
        let ran = agent(shop, &format!("network.allow = ['127.0.0.1:{}']", server.port), &script);
        assert!(!ran.err.contains("cmp"), "{ran}");
        assert_eq!(ran.ok(), "400\n400\n400\n");
    });
}

#[test]
fn a_websocket_passes_and_a_malformed_request_does_not() {
    isolated(|shop| {
        let server = Server::start();
        let port = server.port;
        let script = format!(
            r#"ask() {{ exec 3<> /dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; printf "$1\r\n\r\n" >&3; read -r _ code _ <&3; echo $code; }}
               ask 'GET / HTTP/1.1\r\nHost: 127.0.0.1:{port}'
               ask 'GET https://127.0.0.1:{port}/ HTTP/1.1'
               ask 'GET http://127.0.0.1:{port}@other.invalid/ HTTP/1.1'
               ask 'CONNECT other.invalid HTTP/1.1'
               ask 'nonsense'
               ask 'GET http://127.0.0.1:{port}/ HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket'
               echo ping >&3; grep -m1 ping <&3"#
        );
        let out = agent(shop, &format!("network.allow = ['127.0.0.1:{port}']"), &script).ok();
        assert_eq!(out, "403\n403\n403\n403\n400\n101\nping\n");
        assert_eq!(server.heads().len(), 1);
    });
}

#[test]
fn a_listed_port_with_no_server_fails_at_once() {
    isolated(|shop| {
        let policy = "network.allow = ['127.0.0.1:5432']";
        agent(shop, policy, "curl -sS 127.0.0.1:5432").fails_with("curl: (");
        let out = agent(shop, policy, &format!("{PROXIED} -w '%{{http_code}}' 127.0.0.1:5432")).ok();
        assert!(out.starts_with("veilfs: cannot reach localhost:5432: Connection refused") && out.ends_with("502"));
    });
}

#[test]
fn a_profile_adds_its_agents_hosts() {
    isolated(|shop| {
        let server = Server::start();
        install(shop, "helper", format!("#!/bin/sh\ncurl -sS 127.0.0.1:{}\n", server.port));
        let policy = format!("network.allow = []\nagents.helper.hosts = ['127.0.0.1:{}']", server.port);
        assert_eq!(Ran::of(sandboxed(shop, &policy).arg("helper")).ok(), "hello\n");
        agent(shop, &policy, "helper").fails_with("curl: (7)");
    });
}

#[test]
fn both_lists_hold_together() {
    isolated(|shop| {
        let server = Server::start();
        let policy = format!("network.allow = ['127.0.0.1:{}']\ncommands.allow = ['^curl -s ']", server.port);
        let ran = agent(shop, &policy, &format!("curl -s 127.0.0.1:{} other.invalid; cat .env", server.port));
        assert!(ran.out.starts_with("hello\nveilfs: refused other.invalid") && ran.code == 126, "{ran}");
    });
}

#[test]
fn a_bad_entry_stops_the_run_and_names_its_line() {
    isolated(|shop| {
        let ran = agent(shop, "network.allow = [\n'api.test',\n'https://api.test/v1']", "echo ran");
        assert_eq!(ran.fails_with("policy.toml:4: bad host `api.test`: write the host alone").code, 2);
    });
}
