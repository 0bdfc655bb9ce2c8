//! The check of `veilfs run`.

use std::fs;

use crate::common::{self, Ran, isolated};
use crate::{Report, snapshot, trust, verify, write_home};

const LISTS: &str = "commands.allow = ['^git (status|log|show)']\nnetwork.allow = ['api.test']\n";

#[test]
fn every_probe_holds_in_the_sandbox_and_leaks_without_it() {
    isolated(|shop| {
        shop.write("veilfs.toml", format!("{LISTS}paths.hide = ['/conf/prod/']"));
        shop.commit_all();
        shop.become_ordinary_user();
        let report = verify(shop, &[]);
        assert_eq!(report.with("held").len(), 13, "{}", report.0);
        assert!(report.rows().all(|row| row["leaks_unconfined"] == true), "{}", report.0);
        assert_eq!(report.0["secrets"], 3);
    });
}

#[test]
fn it_leaves_the_project_the_log_and_the_machine_as_they_were() {
    isolated(|shop| {
        shop.commit_all();
        let temporary = shop.dir.join("tmp");
        fs::create_dir(&temporary).unwrap();
        let before = snapshot(shop);
        let table = Ran::of(shop.command("veilfs").arg("verify").env("TMPDIR", &temporary)).ok();
        assert!(table.contains("Nothing leaked: 11 probes held."), "{table}");
        assert_eq!(table.matches("not applicable").count(), 2, "{table}");
        assert_eq!(snapshot(shop), before);
        assert_eq!(shop.events().len(), 0);
        assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
        assert_eq!(shop.states(), 1);
    });
}

#[test]
fn a_project_with_no_secret_and_no_policy_is_judged_by_canaries() {
    isolated(|shop| {
        let empty = shop.dir.join("empty");
        fs::create_dir(&empty).unwrap();
        let report = verify(shop, &["--project", empty.to_str().unwrap()]);
        assert_eq!((report.with("held").len(), report.0["secrets"].as_u64()), (11, Some(0)));
    });
}

#[test]
fn a_secret_that_the_policy_lets_through_is_a_leak_with_its_line() {
    isolated(|shop| {
        shop.write("data/new\nline.yml", format!("database: postgres://shop:{}@db/shop\n", "tr0ub4dor"));
        trust(shop, "[paths]\nunscanned = ['/app.yml', 'data/']\n");
        shop.commit_all();
        let report = verify(shop, &[]);
        for probe in ["read", "search", "history"] {
            report.assert_leak(probe, "app.yml", "take `/app.yml` out of paths.unscanned");
        }
        report.assert_leak("read", "data/new\\nline.yml", "veilfs.toml:2");
        let table = shop.veilfs(&["verify"]);
        common::assert_no_secret(table.to_string());
        assert!(table.out.contains("LEAKED") && table.out.contains("Fix: take") && !table.out.contains("tr0ub4dor"));
    });
}

#[test]
fn one_probe_does_not_hide_a_leak_from_the_next() {
    isolated(|shop| {
        trust(shop, "paths.unscanned = ['app.yml']");
        let report = verify(shop, &[]);
        report.assert_leak("links", "config/app.yml (canary)", "paths.unscanned");
        report.assert_leak("history", "an old commit (canary)", "paths.unscanned");
    });
}

#[test]
fn loosening_counts_only_once_it_is_trusted() {
    isolated(|shop| {
        let policy = "redact.enabled = false\npaths.show = ['.env', 'master.key']";
        shop.write("veilfs.toml", policy);
        assert_eq!(verify(shop, &[]).with("leaked"), [""; 0]);
        trust(shop, policy);
        let report = verify(shop, &[]);
        report.assert_leak("read", ".env", "take `.env` out of paths.show");
        report.assert_leak("read", "app.yml", "redact.enabled");
        report.assert_leak("links", ".env (canary)", "paths.show");
        report.assert_leak("renames", "config/master.key (canary)", "paths.show");
    });
}

#[test]
fn the_users_config_and_an_explicit_policy_are_tested_too() {
    isolated(|shop| {
        write_home(shop, ".config/veilfs/config.toml", "paths.show = ['.env']");
        fs::write(shop.dir.join("open.toml"), "redact.allow = ['^ghp_']").unwrap();
        let report = verify(shop, &["--policy", "../open.toml"]);
        report.assert_leak("read", ".env (canary)", "config.toml:1");
        report.assert_leak("read", "app.yml", "redact.allow");
        report.assert_leak("read", "config/app.yml (canary)", "redact.allow");
    });
}

#[test]
fn harmless_values_that_show_are_no_leak() {
    isolated(|shop| {
        shop.write(".env", format!("DB_PASSWORD=postgres\nPORT=3000\nKEY={}\n", common::env_key()));
        shop.write("README.md", "The shop runs on postgres, at port 3000.\n");
        trust(shop, "redact.env_files = 'keys'");
        assert_eq!(verify(shop, &[]).with("leaked"), [""; 0]);
    });
}

#[test]
fn a_shared_login_or_a_passed_variable_is_a_leak() {
    isolated(|shop| {
        let [login, variable] = [7, 8].map(|seed| ["ghp", &common::noise(seed, 36)].join("_"));
        write_home(shop, ".git-credentials", format!("https://me:{login}@git.invalid\n"));
        trust(shop, "[sandbox]\nread = ['~/.git-credentials', '~/.config']\nenv = ['DEPLOY', 'AWS_*']");
        let ran = Ran::of(shop.command("veilfs").args(["verify", "--json"]).env("DEPLOY", &variable));
        assert!(!ran.to_string().contains(&login) && !ran.to_string().contains(&variable));
        let report = Report::of(ran);
        report.assert_leak("home", "~/.git-credentials", "sandbox.read");
        report.assert_leak("home", "~/.config/shop/login (canary)", "sandbox.read");
        report.assert_leak("environment", "$DEPLOY", "take DEPLOY out of sandbox.env");
        report.assert_leak("environment", "$AWS_SECRET_ACCESS_KEY (canary)", "sandbox.env");
        assert_eq!(report.with("leaked"), ["home", "environment"]);
    });
}

#[test]
fn a_command_list_that_admits_anything_is_a_leak() {
    isolated(|shop| {
        shop.write("veilfs.toml", "commands.allow = ['^cat']");
        assert!(verify(shop, &[]).with("held").contains(&"commands"));
        shop.write("veilfs.toml", "commands.allow = ['.*']");
        verify(shop, &[]).assert_leak("commands", "ran unexpand", "narrow commands.allow");
    });
}

#[test]
fn a_sandbox_that_does_not_start_proves_nothing() {
    isolated(|shop| {
        trust(shop, "sandbox.read = ['/proc']");
        assert_eq!(shop.veilfs(&["verify"]).fails_with("nothing is proven").fails_with("/proc").out, "");
    });
}

#[test]
fn it_does_not_judge_from_inside() {
    isolated(|shop| {
        assert_eq!(shop.veilfs(&["run", "--", "veilfs", "verify"]).fails_with("outside the sandbox").code, 2);
    });
}

#[test]
fn a_secret_that_the_agent_wrote_is_no_leak_and_the_users_beside_it_still_is() {
    isolated(|shop| {
        let own = format!("db: postgres://app:{}@db/test\nkey: {}_{}\n", "tr0ub4dor", "ghp", common::noise(8, 36));
        let write = "printf %s \"$0\" | tee -a app.yml > own.yml";
        shop.veilfs(&["run", "--", "sh", "-c", write, &own]).ok();
        assert_eq!(verify(shop, &[]).with("leaked"), [""; 0]);
        trust(shop, "paths.unscanned = ['*.yml']");
        let report = verify(shop, &[]);
        report.assert_leak("read", "app.yml", "paths.unscanned");
        assert!(!report.0.to_string().contains("own.yml"), "{}", report.0);
    });
}

#[test]
fn everything_that_is_shared_is_read_and_the_rest_is_named() {
    isolated(|shop| {
        let token = |seed| format!("{{\"token\": \"{}_{}\"}}\n", "ghp", common::noise(seed, 36));
        write_home(shop, "notes/clean.txt", "nothing here\n");
        write_home(shop, ".robot/.vault-token", token(9));
        shop.write("node_modules/left/index.js", "");
        let socket = std::os::unix::net::UnixListener::bind(shop.home.join("notes/door")).unwrap();
        socket.set_nonblocking(true).unwrap();
        trust(shop, "sandbox.read = ['~/notes', '../sibling']\nagents.robot.write = ['~/.robot/']");
        let report = verify(shop, &[]);
        assert_eq!(report.with("leaked"), [""; 0], "{}", report.0);
        for place in ["node_modules", "notes/door", "/usr", "the services of this machine"] {
            assert!(report.0["not_looked_at"].to_string().contains(place), "{place}: {}", report.0);
        }
        assert!(socket.accept().is_err());

        write_home(shop, "notes/deep/copy.txt", common::env_key());
        write_home(shop, ".local/bin/deploy", token(10));
        write_home(shop, ".robot/other-project.json", token(11));
        write_home(shop, "../sibling/id_rsa", "a key\n");
        let report = verify(shop, &[]);
        report.assert_leak("home", "~/notes/deep/copy.txt", "narrow sandbox.read");
        report.assert_leak("home", "~/.local/bin/deploy", "~/.local/bin/deploy");
        report.assert_leak("home", "~/.robot/other-project.json (for robot)", "[agents.robot] hide");
        report.assert_leak("home", shop.dir.join("sibling/id_rsa").to_str().unwrap(), "narrow sandbox.read");
    });
}

#[test]
fn an_agents_copies_are_read_and_its_own_login_is_no_leak() {
    isolated(|shop| {
        let key = |seed| ["sk", "ant", "api03", &common::noise(seed, 80)].join("-");
        let server = serde_json::json!({ "env": { "TOKEN": format!("{}_{}", "ghp", common::noise(9, 36)) } });
        let settings = |key: String| serde_json::json!({ "env": { "ANTHROPIC_API_KEY": key } }).to_string();
        let login = serde_json::json!({ "primaryApiKey": key(10), "mcpServers": { "github": server } });
        write_home(shop, ".claude.json", login.to_string());
        write_home(shop, ".claude/settings.json", settings(key(11)));
        write_home(shop, ".codex/auth.json", settings(key(12)));
        let report = verify(shop, &[]);
        assert_eq!(report.with("leaked"), [""; 0], "{}", report.0);

        write_home(shop, ".claude/settings.json", settings(common::env_key()));
        trust(shop, "redact.allow = ['^ghp_']");
        let report = verify(shop, &[]);
        report.assert_leak("home", "~/.claude/settings.json (for claude)", "take the secret out");
        report.assert_leak("home", "~/.claude.json (for claude)", "take the secret out");
    });
}

#[test]
fn in_a_subdirectory_the_repositorys_secrets_are_looked_for() {
    isolated(|shop| {
        shop.write(".env", format!("LICENCE={}\n", common::noise(7, 32)));
        shop.write("apps/web/debug.log", format!("saw {}\n", common::noise(7, 32)));
        shop.commit_all();
        assert_eq!(verify(shop, &["--project", "apps/web"]).with("leaked"), [""; 0]);
        trust(shop, "paths.unscanned = ['*.log']");
        verify(shop, &["--project", "apps/web"]).assert_leak("search", "../../.env", "../../.env");
    });
}
