//! The user's own proxy, which the daemon uses and the agent never sees.

use crate::common::{Ran, Shop, isolated};
use crate::sandboxed;
use crate::servers::Server;

fn behind(shop: &Shop, proxy: &str, policy: &str, script: &str) -> Ran {
    Ran::of(sandboxed(shop, policy).env("http_proxy", proxy).env("HTTPS_PROXY", proxy).args(["bash", "-c", script]))
}

#[test]
fn listed_hosts_go_through_it_with_its_credentials() {
    isolated(|shop| {
        let (proxy, local) = (Server::start(), Server::start());
        let policy = format!("network.allow = ['api.test', 'denied.test', '127.0.0.1:{}']", local.port);
        let script = format!(
            "curl -sS api.test/a; curl -sS -p api.test/b; curl -sS --noproxy '' 127.0.0.1:{}
             curl -sf other.invalid; curl -sf -X TRACE api.test; env | grep -c pass-word; curl -v -p denied.test",
            local.port
        );
        let ran = behind(shop, &format!("http://me:pass-word@127.0.0.1:{}", proxy.port), &policy, &script);
        assert_eq!(ran.fails_with("the upstream proxy answered 407").out, "hello\nhello\nhello\n0\n");

        let heads = proxy.heads();
        let requests: Vec<_> = heads.iter().map(|head| head.split(" http/").next().unwrap()).collect();
        assert_eq!(requests, ["get http://api.test/a", "connect api.test:80", "get /b", "connect denied.test:80"]);
        let signed: Vec<_> = heads.iter().map(|head| head.contains("proxy-authorization: basic ")).collect();
        assert_eq!(signed, [true, true, false, true]);
    });
}

#[test]
fn a_kind_of_proxy_that_cannot_be_used_is_not_gone_round() {
    isolated(|shop| {
        let proxy = Server::start();
        let address = format!("socks5://127.0.0.1:{}", proxy.port);
        let out = behind(shop, &address, "network.allow = ['api.test']", "curl -sS api.test").ok();
        assert!(out.contains("starts with http://") && proxy.heads().is_empty(), "{out}");
    });
}

#[test]
fn no_proxy_takes_wildcards_and_ports() {
    isolated(|shop| {
        let (proxy, direct) = (Server::start(), Server::start());
        let policy = crate::network::named(shop, "a.corp", &["a.corp"], direct.port);
        let goes_direct = |list: &str| {
            let mut command = sandboxed(shop, &policy);
            command.env("http_proxy", format!("http://127.0.0.1:{}", proxy.port)).env("NO_PROXY", list);
            let before = direct.heads().len();
            assert_eq!(Ran::of(command.args(["curl", "-sS", &format!("a.corp:{}", direct.port)])).ok(), "hello\n");
            direct.heads().len() > before
        };
        for list in ["x.test, *.CORP", &format!("a.corp:{}", direct.port), &format!("*.corp:{}", direct.port), "*"] {
            assert!(goes_direct(list), "{list}");
        }
        assert!(!goes_direct("a.corp:1,*.b.corp,*orp"));
    });
}
