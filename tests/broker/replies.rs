//! What comes back: scrubbed, whole, and as it arrives.

use crate::NETWORKS;
use crate::common::{env_key, isolated};
use crate::internet::Internet;

#[test]
fn a_key_that_the_server_repeats_comes_back_as_its_placeholder() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = r#"for version in --http1.1 --http2; do
              for path in /echo /split /gzip; do stripe $path $version --compressed -D /dev/stderr; done
            done | sed "s/$STRIPE_KEY/PLACEHOLDER/" | uniq -c"#;
        let ran = net.run("", "STRIPE_KEY", script);
        assert_eq!(ran.err.matches("x-echo: sk_live_REDACTED").count(), 6, "{ran}");
        assert!(!ran.err.contains("named"), "{ran}");
        let out = ran.ok();
        let (hex, base64) = ("0".repeat(2 * env_key().len()), "0".repeat(env_key().len() * 8 / 6));
        assert!(
            out.trim().starts_with(&format!("6004 is PLACEHOLDER {hex} {base64}")) && out.lines().count() == 1,
            "{out}"
        );
    });
}

#[test]
fn a_reply_that_cannot_be_searched_is_not_passed_on() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let out = net.run("", "STRIPE_KEY", "stripe /brotli -H 'Accept-Encoding: br' -w '%{http_code}'").ok();
        assert!(out.contains("cannot be searched for secrets") && out.ends_with("502"), "{out}");
        assert!(net.api.take_seen()[0].contains(r#""accept-encoding": "identity""#));
    });
}

#[test]
fn an_event_arrives_before_the_server_sends_the_next() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let script = "for version in --http1.1 --http2; do
              stripe /events -N $version | { read -r first; echo $first; stripe /go-on; grep last; }; done";
        for network in NETWORKS {
            assert_eq!(net.run(network, "STRIPE_KEY", script).ok(), "data: first\ndata: last\n".repeat(2));
        }
    });
}

#[test]
fn a_message_of_the_connect_protocol_arrives_whole_before_the_next() {
    isolated(|shop| {
        let script = "stripe /messages -N | { head -c 10; stripe /go-on; cat; } | tr -cd a-z";
        assert_eq!(Internet::start(shop).run("", "STRIPE_KEY", script).ok(), "firstlast");
    });
}

#[test]
fn an_empty_body_may_call_itself_gzip() {
    isolated(|shop| {
        let script =
            "for version in --http1.1 --http2; do stripe /empty $version --compressed -w '%{http_code} '; done";
        assert_eq!(Internet::start(shop).run("", "STRIPE_KEY", script).ok(), "200 200 ");
    });
}

#[test]
fn large_bodies_and_many_requests_arrive_whole() {
    isolated(|shop| {
        let script = "seq 1000000 > /tmp/body
            for version in --http1.1 --http2; do
              stripe /body $version --data-binary @/tmp/body | cmp - /tmp/body
              stripe '/[1-200]' $version -Z --parallel-max 50 2> /dev/null | grep -c welcome
            done";
        assert_eq!(Internet::start(shop).run("", "STRIPE_KEY", script).ok(), "200\n200\n");
        let uses = shop.events().into_iter().filter(|event| event["action"] == "used");
        assert_eq!(uses.map(|event| event["count"].as_u64().unwrap()).sum::<u64>(), 402);
    });
}

#[test]
fn a_websocket_works_and_its_messages_are_scrubbed() {
    isolated(|shop| {
        let program = r#"import aiohttp, asyncio, os
key = os.environ["OPENAI_API_KEY"]
async def main() -> None:
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer " + key}) as session:
        async with session.ws_connect("wss://api.openai.com/socket", compress=15) as socket:
            await socket.send_str("ping")
            print((await socket.receive_str()).replace(key, "PLACEHOLDER"))
asyncio.run(main())"#;
        let net = Internet::start(shop);
        let out = net.run("", "OPENAI_API_KEY", &format!("/usr/bin/python3 -c '{program}'")).ok();
        assert_eq!(out, "ping PLACEHOLDER\n");
        assert!(!net.api.take_seen()[0].contains("deflate"));
    });
}

#[test]
fn a_grpc_stream_goes_back_and_forth_and_its_trailers_are_scrubbed() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let program = r#"const grpc = require("@grpc/grpc-js"), key = process.env.OPENAI_API_KEY, login = new grpc.Metadata();
            const show = (text) => console.log(text.replace(key, "PLACEHOLDER"));
            login.set("authorization", `Bearer ${key}`);
            const client = new grpc.Client("api.openai.com:443", grpc.credentials.createSsl());
            const call = client.makeBidiStreamRequest("/Chat/Talk", Buffer.from, String, login), words = ["two"];
            call.on("data", (text) => { show(text); words.length ? call.write(words.pop()) : call.end(); });
            call.on("status", (status) => { show(`${status.code} ${status.metadata.get("x-echo")}`); client.close(); });
            call.write("one");"#;
        let packages = net.share_packages();
        for network in NETWORKS {
            let out = net.run(&format!("{network}{packages}"), "OPENAI_API_KEY", &format!("node -e '{program}'")).ok();
            assert_eq!(out, "one PLACEHOLDER\ntwo PLACEHOLDER\n0 PLACEHOLDER\n");
        }
    });
}
