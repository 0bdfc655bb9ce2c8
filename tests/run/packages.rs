//! The user's registries and package caches, with the real package managers where the tests have them.

use std::path::Path;

use crate::as_both_users;
use crate::common::{Ran, Shop, isolated, noise};
use crate::harness::{Sandboxed, Talk};

as_both_users!(a_cache_is_used_but_never_written);

/// A password that no rule would find.
fn password() -> String {
    ["hunter", "two"].concat()
}

/// For each settings file: its text, with SECRET for each secret, and what the sandbox must have in its place.
const SETTINGS: [(&str, &str, &str); 8] = [
    (
        ".npmrc",
        "; SECRET\nregistry=https://npm.test/all/\n@shop:registry = \"https://me:SECRET@npm.test/@shop/\" # SECRET\n\
         //npm.test/:_authToken=SECRET\n//npm.test/:_password=SECRET\n//other.test/:_authToken=${UNSET}\nkey=SECRET\n",
        "registry=https://npm.test/all/\n@shop:registry = \"https://npm.test/@shop/\"\n",
    ),
    (".yarnrc", "registry \"https://SECRET@npm.test\"\n\"_auth\" SECRET\n", "registry \"https://npm.test\"\n"),
    (
        ".yarnrc.yml",
        "npmAuthToken: SECRET\nnpmScopes:\n  shop:\n    npmRegistryServer: 'https://npm.test'\n    npmAuthIdent: SECRET\n",
        r#"{"npmScopes":{"shop":{"npmRegistryServer":"https://npm.test"}}}"#,
    ),
    (
        ".config/pip/pip.conf",
        "[global]\nindex_url: https://me@corp:SE/C@SECRET@pypi.test:8443/simple\nproxy = http://me:SECRET@proxy.test\n\
         extra-index-url =\n    https://a.test/RANDOM/simple\n    https://b.test/simple?key=SECRET\npassword =\n  SECRET\n",
        "[global]\nindex_url: https://pypi.test:8443/simple\nextra-index-url =\n\
         https://a.test/token-left-out/simple\nhttps://b.test/simple\n",
    ),
    (
        ".config/uv/uv.toml",
        "publish-url = 'SECRET'\n[[index]]\nurl = 'https://me:SECRET@pypi.test/simple'\ndefault = true\n",
        "[[index]]\ndefault = true\nurl = \"https://pypi.test/simple\"\n",
    ),
    (
        ".cargo/config.toml",
        "env.KEY = 'SECRET'\n[registries.shop]\nindex = 'sparse+https://crates.test/'\ntoken = 'SECRET'\n",
        "[registries.shop]\nindex = \"sparse+https://crates.test/\"\n",
    ),
    (
        ".m2/settings.xml",
        "<?xml version='1.0'?>\n<settings xmlns='http://maven.apache.org/SETTINGS/1.0.0'><!-- SECRET -->\n\
         <servers><server><id>a</id><password>SECRET</password></server></servers>\n\
         <mirrors><mirror><id>a</id><url>https://me:SECRET@maven.test/</url><mirrorOf>*</mirrorOf></mirror></mirrors>\n\
         <profiles><profile><id>b</id><properties><gpg.passphrase>SECRET</gpg.passphrase></properties></profile></profiles>\n\
         </settings>\n",
        "<settings><mirrors><mirror><id>a</id><url>https://maven.test/</url><mirrorOf>*</mirrorOf></mirror></mirrors>\
         <profiles><profile><id>b</id></profile></profiles></settings>",
    ),
    (
        ".config/go/env",
        "GOPROXY=https://me:SECRET@a.test,https://me:SECRET@b.test|direct\nGOPRIVATE=*.corp\nGOAUTH=SECRET\n",
        "GOPROXY=https://a.test,https://b.test|direct\nGOPRIVATE=*.corp\n",
    ),
];

#[test]
fn registry_settings_cross_without_their_tokens() {
    isolated(|shop| {
        let packed = |text: &str| text.split_whitespace().collect::<String>();
        let as_windows_saves = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for save in [|text| text, as_windows_saves] {
            for (path, text, _) in SETTINGS {
                shop.write_home(path, &save(text.replace("SECRET", &password()).replace("RANDOM", &noise(9, 16))));
            }
            let ran = shop.run(&SETTINGS.map(|(path, ..)| format!("cat ~/{path}; echo ---;")).concat());
            assert_eq!(ran.err, "");
            assert_eq!(Vec::from_iter(packed(&ran.ok()).split_terminator("---")), SETTINGS.map(|it| packed(it.2)));
        }
        shop.outside("rm ~/.m2/settings.xml").ok();
        shop.run("test ! -e ~/.m2/settings.xml").ok();
    });
}

#[test]
fn a_registry_in_a_variable_crosses_without_its_login() {
    isolated(|shop| {
        let mut command = shop.sandbox(&[], "echo $PIP_INDEX_URL $NPM_CONFIG_REGISTRY $CARGO_REGISTRIES_SHOP_TOKEN");
        command.env("PIP_INDEX_URL", format!("https://me:{}@pypi.test/simple", password()));
        command.env("NPM_CONFIG_REGISTRY", "https://npm.test").env("CARGO_REGISTRIES_SHOP_TOKEN", password());
        assert_eq!(Ran::of(&mut command).ok(), "https://pypi.test/simple https://npm.test\n");
    });
}

#[test]
fn a_setting_that_names_a_variable_crosses_with_that_variable() {
    isolated(|shop| {
        let npmrc = "registry=${MIRROR}\n//npm.test/:_authToken=${NPM_TOKEN}\n";
        shop.write_home(".npmrc", npmrc);
        let run = || shop.outside("MIRROR=a NPM_TOKEN=b veilfs run -q cat ~/.npmrc");
        run().fails_with("it needs $MIRROR");
        shop.configure("[sandbox]\nenv = ['MIRROR', 'NPM_TOKEN']");
        assert_eq!(run().ok(), npmrc);
    });
}

#[test]
fn settings_that_cannot_be_read_are_named_but_not_quoted() {
    isolated(|shop| {
        shop.write_home(".cargo/config.toml", &format!("token = {}", password()));
        let ran = shop.run("cat ~/.cargo/config.toml").fails_with(".cargo/config.toml do not apply");
        assert!(!ran.err.contains(&password()), "{ran}");
    });
}

fn a_cache_is_used_but_never_written(shop: &mut Shop) {
    shop.write_home(".npm/_cacache/package", "downloaded\n");
    shop.write_home(".npm/_logs/last", "private\n");
    shop.run("cd ~/.npm; test ! -e _logs; grep downloaded _cacache/package; echo own | tee _cacache/{package,new}")
        .ok();
    assert_eq!(shop.outside("cat ~/.npm/_cacache/*").ok(), "downloaded\n");

    let mut first = Talk::piped(shop.sandbox(&["-q"], "cat ~/.npm/_cacache/new; read"));
    first.expect("own");
    assert_eq!(shop.run("cat ~/.npm/_cacache/*").ok(), "downloaded\n", "a second run has its own changes");
    first.send("\n");
    assert_eq!(first.exit_code(), Some(0));

    shop.configure("[sandbox]\ncaches = false");
    shop.run("cat ~/.npm/_cacache/package").fails_with("No such file");
    shop.outside("rm -r ~/.local/state/veilfs").ok();
}

#[test]
fn a_cache_is_used_where_the_state_cannot_hold_an_overlay() {
    isolated(|shop| {
        shop.write_home(".cache/pip/package", "downloaded\n");
        shop.write_home(".local/file", "");
        shop.own_system(&[shop.home.join(".local").to_str().unwrap()]);
        assert_eq!(shop.run("cd ~/.cache/pip; echo own > new; cat *").ok(), "own\ndownloaded\n");
    });
}

#[test]
fn what_the_user_has_built_into_a_cache_stays_out() {
    isolated(|shop| {
        shop.write("pom.xml", "<project/>");
        for built in [".m2/repository/com/shop/app/1/app.jar", ".cache/uv/archive-v0/own/settings.py"] {
            shop.write_home(built, "built\n");
        }
        for fetched in [".m2/repository/com/other/lib/1/lib.jar", ".cache/uv/archive-v0/other/lib.py"] {
            shop.write_home(fetched, "fetched\n");
        }
        shop.write_home(".m2/repository/com/shop/app/maven-metadata-local.xml", "");
        shop.outside("mkdir -p ~/.cache/uv/sdists-v9/path/a/b; ln -s ~/.cache/uv/archive-v0/own $_/app-1").ok();
        assert_eq!(shop.run("grep -rh . ~/.m2 ~/.cache/uv").ok(), "fetched\nfetched\n");
    });
}

#[test]
fn cargo_builds_offline_from_the_users_mirror() {
    isolated(|shop| {
        shop.write("Cargo.toml", "[package]\nname = 'shop'\nedition = '2021'\n[dependencies]\nleaf = '1'\n");
        shop.write("src/lib.rs", "pub use leaf::LEAF;");
        let script = format!(
            r#"PATH={tools}:$PATH; mkdir -p ../mirror/le/af ~/.cargo; cd ../mirror; mkdir -p leaf-1.0.0/src
            printf '[package]\nname = "leaf"\nversion = "1.0.0"\n' > leaf-1.0.0/Cargo.toml
            echo 'pub const LEAF: u8 = 1;' > leaf-1.0.0/src/lib.rs; tar czf leaf.crate leaf-1.0.0
            echo '{{"dl": "http://127.0.0.1:8000/{{crate}}.crate"}}' > config.json
            echo '{{"name":"leaf","vers":"1.0.0","deps":[],"features":{{}},"cksum":"'$(sha256sum leaf.crate | cut -c -64)'"}}' > le/af/leaf
            /usr/bin/python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
            until curl -s 127.0.0.1:8000 >/dev/null; do sleep 0.05; done
            printf 'source.crates-io.replace-with = "mirror"\nsource.mirror.registry = "sparse+http://127.0.0.1:8000/"\n' > ~/.cargo/config.toml
            cd ../shop; cargo fetch; kill $!
            veilfs run -- cargo check --offline"#,
            tools = Path::new(env!("CARGO")).parent().unwrap().display()
        );
        let ran = shop.outside(&script);
        assert!(ran.code == 0 && ran.err.contains("Checking leaf v1.0.0"), "{ran}");
    });
}
