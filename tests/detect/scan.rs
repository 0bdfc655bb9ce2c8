//! `veilfs scan`.

use serde_json::{Value, json};

use crate::common::{assert_no_secret, env_key, isolated, token};

#[test]
fn the_table_lists_paths_lines_and_rules_but_no_value() {
    isolated(|shop| {
        shop.commit_all();
        shop.write("tls/server.pem", format!("# two keys\n{0}{0}", crate::key_block()));
        shop.write(format!("{}\x1b[2J.log", token()), format!("\n\n{}", env_key()));
        let out = shop.veilfs(&["scan"]).ok();
        assert_no_secret(&out);
        let rows: Vec<_> = out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(
            rows[..4],
            [
                "PATH LINE VERDICT RULE",
                ".env - emptied .env",
                "app.yml 3 masked github-token",
                "conf/prod/ - hidden /conf/prod/"
            ]
        );
        assert!(rows[4].ends_with("\\u{1b}[2J.log 3 masked stripe-key"), "{out}");
        assert_eq!(rows[5..7], ["tls/server.pem 3 masked private-key", "tls/server.pem 10 masked private-key"]);
        assert!(rows[8].starts_with("1 hidden, 1 emptied, 4 masked; scanned 7 files"), "{out}");
        assert!(!shop.home.join(".local").exists(), "a scan leaves no state");
    });
}

#[test]
fn json_has_the_same_findings_and_fail_sets_the_exit_code() {
    isolated(|shop| {
        shop.write("big.log", format!("{}{}\n", "a line\n".repeat(100_000), token()));
        let ran = shop.veilfs(&["scan", "--json", "--fail"]);
        let report: Value = serde_json::from_str(&ran.out).unwrap();
        assert_eq!((ran.code, &report["version"], ran.err.as_str()), (1, &json!(1), ""));
        assert_eq!(report["findings"][0], json!({"path": ".env", "line": null, "verdict": "emptied", "rule": ".env"}));
        assert_eq!(
            report["findings"][2],
            json!({"path": "big.log", "line": 100_001, "verdict": "masked", "rule": "github-token"})
        );
        shop.outside("rm app.yml big.log; veilfs scan --fail").ok();
    });
}

#[test]
fn links_and_pipes_are_not_followed_and_an_unreadable_file_is_a_failure() {
    isolated(|shop| {
        shop.outside(&format!("echo {} > ../outside; ln -s ../outside link; mkfifo pipe; ln .env copy", token())).ok();
        shop.become_ordinary_user();
        let out = shop.veilfs(&["scan"]).ok();
        assert!(!out.contains("link") && !out.contains("pipe"), "{out}");
        assert!(out.lines().any(|line| line.starts_with("copy") && line.contains("emptied")), "{out}");
        let ran = shop.outside("chmod 0 README.md; veilfs scan").fails_with("could not read 1 path");
        assert!(ran.out.contains("unreadable"), "{ran}");
    });
}

#[test]
fn copies_of_env_files_are_emptied_and_templates_are_not() {
    isolated(|shop| {
        let copies = [".env copy", ".env 2", ".env (1)", ".env2", "prod.env.old", "prod.env-2026-01-02", ".netrc.bak"];
        let others = [".env.example-e2e", ".env.sample.ci", ".env.e2e-example", "prod.env.js", "app.env.example"];
        copies.iter().chain(&others).for_each(|name| shop.write(name, "DB_PASSWORD=postgres\n"));
        let report: Value = serde_json::from_str(&shop.veilfs(&["scan", "--json"]).ok()).unwrap();
        let verdict = |name: &str| {
            let findings = report["findings"].as_array().unwrap();
            findings.iter().find(|one| one["path"] == name).map(|one| one["verdict"].clone())
        };
        copies.iter().for_each(|name| assert_eq!(verdict(name), Some(json!("emptied")), "{name}"));
        others.iter().for_each(|name| assert_eq!(verdict(name), None, "{name}"));
    });
}

#[test]
fn a_copy_of_a_known_password_is_listed() {
    isolated(|shop| {
        shop.write(".env", "DB_PASSWORD=Summer2026!\n");
        shop.write("health.sh", "#!/bin/sh\ncheck shop Summer2026!\n");
        let report: Value = serde_json::from_str(&shop.veilfs(&["scan", "--json"]).ok()).unwrap();
        assert_eq!(
            report["findings"][3],
            json!({"path": "health.sh", "line": 2, "verdict": "masked", "rule": "known-password"})
        );
    });
}

#[test]
fn explain_names_the_masked_keys_and_the_next_step() {
    isolated(|shop| {
        shop.outside("rm veilfs.toml").ok();
        let explain = |path| shop.veilfs(&["run", "-q", "--", "veilfs", "explain", path]).ok();
        assert!(explain(".env").contains("in an env file: run `veilfs init`"));
        assert!(explain("app.yml").contains("run `veilfs baseline`") && !explain("README.md").contains("the user"));
        shop.write("Makefile", "test:\n\ttrue\n");
        shop.outside("veilfs init --all").ok();
        let explained = explain(".env");
        assert!(explained.contains("placeholders for STRIPE_KEY.") && explained.contains("runs: test"), "{explained}");
    });
}
