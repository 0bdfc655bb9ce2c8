//! Known values: which a protected file gives, and where they are found.

use base64::prelude::BASE64_URL_SAFE;
use bstr::ByteSlice;

use super::*;
use crate::secret::Secret;

fn values(path: &str, content: impl AsRef<[u8]>) -> Vec<String> {
    let values = engine().strong_values(Path::new(path), content.as_ref());
    values.iter().map(|value| value.expose().to_str_lossy().into()).collect()
}

fn knowing(value: impl Into<Vec<u8>>) -> Engine {
    engine().with_known(&[Secret::new(value)])
}

#[test]
fn an_env_file_gives_its_secrets_and_not_its_settings() {
    let text = expand(
        "DEBUG=false\nDB_PASSWORD=postgres\nAPP_NAME=the-shop-production-service\nAPI=https://api.acme.io/v1/items\n\
         CLIENT_ID={uuid:36}\nNEXT_PUBLIC_KEY={b62:30}\nAPI_KEY=your-api-key-goes-right-here\nKEY_FILE=./keys/prod-2026.pem\n\
         SMTP_PASS='«Tr0ub4dor&3-xkcd»'\nOPAQUE=«{hex:32}»\nDB=postgres://app:«{b62:14}»@db/shop\n\
         RPC=https://node.acme.io/v2/«{b62:32}»\n# OLD_TOKEN=«{b62:24}»\n",
    );
    let mut expected: Vec<_> = text.split(['«', '»']).skip(1).step_by(2).collect();
    expected.sort_unstable();
    let text = text.replace(['«', '»'], "");
    assert_eq!(values(".env", &text), expected);
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(values(".env", &saved), expected);
    assert_eq!(values(".env", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
}

#[test]
fn other_credential_files_give_theirs() {
    let value = expand("{b62:32}");
    for (path, content) in [
        ("config/master.key", "{}\n"),
        (".pgpass", "db:5432:shop:app:{}\n"),
        (".netrc", "machine a.io login me password {}\n"),
        (".aws/credentials", "[default]\naws_secret_access_key = {}\nregion = eu-west-1\n"),
        (".git-credentials", "https://me:{}@a.io\n"),
        ("conf/prod/db.json", "{\"host\": \"db\", \"password\": \"{}\"}"),
    ] {
        assert_eq!(values(path, content.replace("{}", &value)), [value.as_str()], "{path}");
    }
}

#[test]
fn a_known_value_is_masked_in_every_encoding() {
    let value = expand("{b62:12}/?>~ \"é&{b62:12}");
    let mut spellings = vec![
        value.clone().into_bytes(),
        hex::encode(&value).into(),
        hex::encode_upper(&value).into(),
        percent_encoding::utf8_percent_encode(&value, percent_encoding::NON_ALPHANUMERIC)
            .to_string()
            .replace("%7E", "~")
            .into(),
        serde_json::to_vec(&value).unwrap(),
        serde_json::to_string(&value).unwrap().replace('é', "\\u00e9").into(),
        value.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for lead in ["", "K", "K="] {
        spellings
            .extend([BASE64_STANDARD, BASE64_URL_SAFE].map(|base64| base64.encode(format!("{lead}{value}\n")).into()));
    }
    for (spelling, path) in
        spellings.iter().flat_map(|spelling| ["a.log", "node_modules/a/b.node"].map(|path| (spelling, path)))
    {
        let spans = knowing(&*value).scan(Path::new(path), &[b"\0\xff", &spelling[..], b"\0"].concat());
        assert!(spans.len() == 1 && spans[0].placeholder.len() + 9 >= spelling.len(), "{}", spelling.as_bstr());
    }
}

#[test]
fn base64_is_masked_wherever_its_lines_break() {
    let value = expand("{b62:40}");
    for lead in 0..60 {
        let encoded = BASE64_STANDARD.encode(" ".repeat(lead) + &value);
        let wrapped = encoded.as_bytes().chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
        let spans = knowing(&*value).scan(Path::new("dump"), &wrapped);
        assert!(spans.iter().map(|span| span.placeholder.len()).sum::<usize>() >= 49, "{lead}");
        assert_eq!(masked_bytes(&knowing(&*value), "dump", &wrapped).lines().count(), wrapped.lines().count());
    }
}

#[test]
fn a_binary_key_is_masked_in_its_copies() {
    let mut key = vec![0; 300];
    fastrand::Rng::with_seed(1).fill(&mut key[40..]);
    let engine = engine().with_known(&engine().strong_values(Path::new("a.p12"), &key));
    assert_eq!(engine.scan(Path::new("copy.bin"), &key)[0].placeholder.len(), 300);
    assert_eq!(engine.scan(Path::new("a.js"), BASE64_STANDARD.encode(&key).as_bytes())[0].placeholder.len(), 400);
}

#[test]
fn weak_values_are_not_known() {
    for value in [
        "false",
        "postgres",
        "Summer2026!",
        "password12345678",
        "my_app_development",
        "123456789012",
        &"\0".repeat(512),
    ] {
        assert_eq!(knowing(value).fingerprint(), engine().fingerprint(), "{value}");
    }
}

#[test]
fn the_fingerprint_follows_the_values_and_not_their_order() {
    let [a, b] = [1, 2].map(|seed| Secret::new(expand_with(seed, "{b62:24}")));
    let of =
        |values: &[&Secret]| engine().with_known(&values.iter().copied().cloned().collect::<Vec<_>>()).fingerprint();
    assert_eq!(of(&[&a, &b]), of(&[&b, &a, &a]));
    assert_ne!(of(&[&a, &b]), of(&[&a]));
}

#[test]
fn a_token_keeps_its_placeholder_once_it_is_known() {
    let token = expand("ghp_{b62:36}");
    assert_eq!(masked(&knowing(&*token), "a.js", &token), masked(&engine(), "a.js", &token));
}
