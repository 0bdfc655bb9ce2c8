//! The layered policy, trust, and policy files as people write them.

use std::fs;

use crate::common::{Shop, app_yml, assert_no_secret, isolated, token};

fn verdict(shop: &Shop, path: &str) -> String {
    let json: serde_json::Value = serde_json::from_str(&shop.veilfs(&["explain", "--json", path]).ok()).unwrap();
    json["verdict"].as_str().unwrap().to_owned()
}

#[test]
fn a_projects_policy_loosens_only_while_it_is_trusted() {
    isolated(|shop| {
        let loose = "[paths]\nhide = ['README.md', '!.ssh']\nshow = ['.env']\nunscanned = ['app.yml']\n";
        shop.write("veilfs.toml", loose);
        let verdicts = || ["README.md", ".ssh", ".env", "app.yml"].map(|path| verdict(shop, path));
        assert_eq!(verdicts(), ["hidden", "hidden", "emptied", "masked"]);
        assert!(shop.veilfs(&["explain", ".env"]).err.contains("ignoring paths.show, paths.unscanned"));
        assert!(shop.veilfs(&["trust"]).ok().contains("paths.show, paths.unscanned"));
        assert_eq!(verdicts(), ["hidden", "hidden", "masked", "unscanned"]);
        shop.mount();
        assert_eq!(shop.read_view("app.yml"), app_yml());
        assert!(shop.read_view(".env").contains("DEBUG=false"));
        assert_no_secret(shop.read_view(".env"));
        shop.write("veilfs.toml", format!("# A comment.\n{}", loose.replace(" = ", "=").replace('\n', "\r\n")));
        assert_eq!(verdict(shop, ".env"), "masked");
        shop.write("veilfs.toml", format!("{loose}private = ['edited/']\n"));
        assert_eq!(verdict(shop, ".env"), "emptied");
        shop.outside("veilfs trust; veilfs trust --revoke").ok();
        assert_eq!(verdict(shop, ".env"), "emptied");
    });
}

#[test]
fn later_layers_win_and_a_policy_flag_replaces_the_projects_file() {
    isolated(|shop| {
        fs::create_dir_all(shop.home.join(".config/veilfs")).unwrap();
        fs::write(shop.home.join(".config/veilfs/config.toml"), "[paths]\nshow = ['*.p12']\nempty = ['*.md']\n")
            .unwrap();
        shop.write("veilfs.toml", "[paths]\nhide = ['prod.p12']\n");
        assert_eq!(
            ["dev.p12", "prod.p12", "README.md"].map(|path| verdict(shop, path)),
            ["visible", "hidden", "emptied"]
        );
        shop.write("conf/agent.toml", "[paths]\nshow = ['README.md']\n");
        shop.write("prod.p12", "x");
        shop.mount_with(&["--policy", "conf/agent.toml"]);
        assert_eq!(shop.inside("cat README.md prod.p12").ok(), "# Shop\nx");
        shop.inside("echo >> conf/agent.toml").fails_with("Permission denied");
        shop.inside("mv conf c2").fails_with("not permitted");
    });
}

#[test]
fn policy_files_and_read_only_paths_cannot_be_changed() {
    isolated(|shop| {
        let policy = "[paths]\nread_only = ['/scripts/']\n";
        shop.write("veilfs.toml", policy);
        shop.write("scripts/deploy", "x");
        shop.outside("ln veilfs.toml alias").ok();
        shop.mount();
        for script in [
            "echo > veilfs.toml",
            "echo > alias",
            "mv README.md veilfs.toml",
            "mv veilfs.toml x",
            "rm veilfs.toml",
            "ln veilfs.toml x",
            "chmod 777 veilfs.toml",
            "truncate -s 0 veilfs.toml",
            "touch conf/veilfs.toml",
            "touch scripts/new",
            "rm scripts/deploy",
            "mv scripts s",
        ] {
            let ran = shop.inside(script);
            assert!(ran.err.contains("not permitted") || ran.err.contains("Permission denied"), "{script}: {ran}");
        }
        assert_eq!(shop.inside("cat veilfs.toml scripts/deploy").ok(), format!("{policy}x"));
        shop.expect_event("refused", "veilfs.toml");
    });
}

#[test]
fn a_bad_policy_names_its_file_its_line_and_the_cause() {
    isolated(|shop| {
        let leaky = format!("[paths]\nhide = '{}'\n", token());
        for (policy, reason) in [
            ("[paths]\nhyde = []\n", "veilfs.toml:2: unknown key `hyde`; the nearest valid key is `hide`"),
            ("\n\n[Redact]\n", "veilfs.toml:3: unknown key `Redact`; the nearest valid key is `redact`"),
            ("[paths]\nhide = [\n'ok',\n'a[b',\n]\n", "veilfs.toml:4: bad glob in paths.hide"),
            ("[paths]\nhide = ['conf\\prod']\n", "separate directories with /"),
            ("[paths]\nhide = ['~/.ssh']\n", "relative to the project"),
            ("[redact]\nallow = ['(a']\n", "veilfs.toml:2: "),
            ("[paths\n", "veilfs.toml:1: "),
            (&leaky, "veilfs.toml:2: wrong type"),
            ("[\0p\0", "save it as UTF-8"),
        ] {
            shop.write("veilfs.toml", policy);
            for command in [&["mount", ".", "../safe"][..], &["trust"]] {
                let ran = shop.veilfs(command).fails_with(reason);
                assert_eq!(ran.code, 2);
                assert_no_secret(ran.err);
            }
        }
        shop.veilfs(&["mount", "--policy", "none.toml", ".", "../safe"]).fails_with("does not exist");
        assert!(!shop.home.join(".local").exists());
    });
}

#[test]
fn a_pattern_means_the_same_however_it_is_typed() {
    isolated(|shop| {
        let absolute = format!("{}/conf/prod", shop.real.display());
        for pattern in ["./conf/prod", " conf/prod/ ", "Conf/Prod", "conf/prod/**", "conf/{prod,stage}", &absolute] {
            shop.write("veilfs.toml", format!("\u{feff}[paths]\r\nhide = ['{pattern}']\r\n"));
            assert_eq!(
                [verdict(shop, "conf/prod/key"), verdict(shop, "conf/dev.txt")],
                ["hidden", "visible"],
                "{pattern}"
            );
        }
    });
}
