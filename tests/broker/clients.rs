//! Real clients work unmodified, on a shared network and on an own one.

use crate::NETWORKS;
use crate::api::WELCOME;
use crate::common::{Ran, Shop, isolated};
use crate::internet::{ADDRESS, Internet};

const ALL: &str = "STRIPE_KEY GH_TOKEN OPENAI_API_KEY ANTHROPIC_API_KEY";

#[track_caller]
fn assert_prints(net: &Internet, policy: &str, script: &str, expected: &str) {
    for network in NETWORKS {
        assert_eq!(net.run(&format!("{network}{policy}"), ALL, script).ok(), expected, "with {network:?}");
    }
}

crate::as_both_users!(curl_git_and_gh);

fn curl_git_and_gh(shop: &mut Shop) {
    let net = Internet::start(shop);
    shop.outside("git init -q ../seed; git -C ../seed commit -q --allow-empty -m cloned").ok();
    shop.outside("git clone -q --bare ../seed ../shop.git; git -C ../shop.git update-server-info").ok();
    let script = r#"stripe /v1/charges --http1.1; stripe /v1/charges --http2 -w '%{http_version}\n'
        curl -sS -u "$STRIPE_KEY:" https://api.stripe.com/v1/charges
        git clone -q "https://x-access-token:$GH_TOKEN@github.com/shop.git" /tmp/clone; git -C /tmp/clone log --format=%s
        GH_NO_UPDATE_NOTIFIER=1 gh api user --jq .id"#;
    assert_prints(&net, "", script, &format!("{WELCOME}{WELCOME}2\n{WELCOME}cloned\nwelcome\n"));
}

#[test]
fn nodes_fetch_and_the_sdks_of_stripe_openai_and_anthropic() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let program = r#"import Stripe from "stripe"; import OpenAI from "openai"; import Anthropic from "@anthropic-ai/sdk";
            const headers = { authorization: `Bearer ${process.env.STRIPE_KEY}` }, stripe = new Stripe(process.env.STRIPE_KEY);
            const answers = [
                await (await fetch("https://api.stripe.com/v1/charges", { headers })).json(),
                await stripe.charges.create({ amount: 1 }),
                await new OpenAI().chat.completions.create({ model: "m", messages: [] }),
                await new Anthropic().messages.create({ model: "m", max_tokens: 1, messages: [] }),
            ];
            console.log(answers.map((answer) => answer.id).join());
            await stripe.ephemeralKeys.create({}, { apiVersion: "1" }).catch((error) => console.log(error.message.slice(0, 15)));"#;
        let script = format!("node --input-type=module -e '{program}'");
        assert_prints(&net, &net.share_packages(), &script, "welcome,welcome,welcome,welcome\nveilfs: refused\n");
    });
}

#[test]
fn pythons_requests_httpx_and_aiohttp() {
    isolated(|shop| {
        let program = r#"import aiohttp, asyncio, httpx, os, requests
url, headers = "https://api.stripe.com/v1/charges", {"Authorization": "Bearer " + os.environ["STRIPE_KEY"]}
async def main() -> None:
    async with aiohttp.ClientSession(headers=headers) as session:
        print((await (await session.get(url)).json())["id"])
print(requests.get(url, headers=headers).json()["id"])
print(httpx.get(url, headers=headers).json()["id"])
print(httpx.Client(http2=True).get(url, headers=headers).json()["id"])
asyncio.run(main())"#;
        assert_prints(&Internet::start(shop), "", &format!("/usr/bin/python3 -c '{program}'"), &"welcome\n".repeat(4));
    });
}

#[test]
fn go_and_java() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let go = r#"package main
            import ("io"; "net/http"; "os")
            func main() {
                request, _ := http.NewRequest("GET", "https://api.stripe.com/v1/charges", nil)
                request.SetBasicAuth(os.Getenv("STRIPE_KEY"), "")
                response, err := http.DefaultClient.Do(request)
                if err != nil { panic(err) }
                io.Copy(os.Stdout, response.Body)
            }"#;
        let java = r#"import java.net.http.*;
            class Call { public static void main(String[] none) throws Exception {
                var request = HttpRequest.newBuilder(java.net.URI.create("https://api.stripe.com/v1/charges"))
                    .header("Authorization", "Bearer " + System.getenv("STRIPE_KEY")).build();
                System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
            } }"#;
        shop.write("call.go", go);
        shop.write("Call.java", java);
        shop.outside("go build call.go && javac Call.java").ok();
        assert_prints(&net, "", "./call; java Call", &WELCOME.repeat(2));
    });
}

#[test]
fn a_listed_host_is_reached_with_no_proxy_support_and_a_refusal_names_its_program() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let policy = format!("network.allow = ['*.crm.test', '{ADDRESS}']");
        let program = r#"for (const host of ["eu.crm.test", "other.test"])
            await fetch(`https://${host}/open`).then((it) => it.text(), (it) => it.cause.code).then(console.log)"#;
        let script = format!(
            "unset ${{!HTTP*}} ${{!http*}} ALL_PROXY all_proxy; node --input-type=module -e '{program}'
             curl -sS http://{ADDRESS}/open; psql -h db.test || curl -x 127.0.0.1:13128 https://crm.test || true"
        );
        let ran = Ran::of(net.sandbox(&policy, "", &script).env("NODE_EXTRA_CA_CERTS", &net.authority));
        assert_eq!(ran.ok(), "open\n\nEACCES\nopen\n");
        for (host, program) in [("other.test:443", "node "), ("db.test:5432", "psql "), ("crm.test:443", "curl ")] {
            let event = shop.expect_event("refused", host);
            assert!(event["command"].as_str().unwrap().contains(program) && event["pid"] != 0, "{event}");
        }
    });
}

#[test]
fn an_mcp_server_and_a_private_registry_work_with_the_placeholders_in_their_settings() {
    isolated(|shop| {
        let net = Internet::start(shop);
        let server = serde_json::json!({ "url": "https://api.github.com/mcp", "token": crate::common::token() });
        shop.write(".mcp.json", serde_json::json!({ "mcpServers": { "github": server } }).to_string());
        shop.write(".npmrc", "registry=https://crm.test/\n//crm.test/:_authToken=${CRM}\nupdate-notifier=false\n");
        let policy = "broker.use = ['CRM']\nsecrets.CRM = { dotenv = '.env', hosts = ['crm.test'] }";
        let script = r#"npm whoami; node -e 'const { url, token } = require("./.mcp.json").mcpServers.github;
            fetch(url, { method: "POST", headers: { authorization: `Bearer ${token}` } }).then((it) => console.log(it.status))'"#;
        assert_prints(&net, policy, script, "welcome\n200\n");
    });
}
