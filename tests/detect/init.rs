//! `veilfs init`.

use crate::common::{Shop, assert_no_secret, isolated};

fn with_ignore_files(shop: &Shop) {
    shop.outside("rm veilfs.toml").ok();
    shop.write(".cursorignore", "\u{feff}# private\r\nconf/prod/\r\nnode_modules/\r\ndist/**\r\n.env*\r\n../up\r\n");
    shop.write(".aiexclude", "*.sql\n!schema.sql\nconf/prod/\n");
    shop.write(
        ".claude/settings.json",
        r#"{"permissions": {"deny": ["Read(./notes/**)", "Read(~/.ssh/**)", "Bash(curl:*)"]}}"#,
    );
    for path in ["dump.sql", "schema.sql", "notes/a.md", "node_modules/a/index.js"] {
        shop.write(path, "x");
    }
}

fn hidden(shop: &Shop) -> Vec<String> {
    let out = shop.veilfs(&["scan"]).ok();
    out.lines().filter(|line| line.contains("  hidden  ")).map(|line| line.split(' ').next().unwrap().into()).collect()
}

#[test]
fn the_policy_loads_also_with_every_example_uncommented() {
    isolated(|shop| {
        shop.outside("rm veilfs.toml; veilfs init").ok();
        assert!(hidden(shop).is_empty());
        shop.outside("sed -i -E 's/^# ([a-z_]+ = )/\\1/' veilfs.toml; veilfs trust").ok();
        assert_eq!(hidden(shop), ["conf/prod/"]);
    });
}

#[test]
fn an_existing_policy_is_kept() {
    isolated(|shop| {
        let before = shop.read_real("veilfs.toml");
        shop.veilfs(&["init", "--yes"]).fails_with("exists already");
        assert_eq!(shop.read_real("veilfs.toml"), before);
    });
}

#[test]
fn other_tools_patterns_are_previewed_and_taken_over() {
    isolated(|shop| {
        with_ignore_files(shop);
        let out = shop.veilfs(&["init", "--yes"]).ok().split_whitespace().collect::<Vec<_>>().join(" ");
        for line in [
            "conf/prod/ hides conf/prod/",
            "node_modules/ left out: builds",
            "dist/** left out: builds",
            ".env* left out: protected by default",
            "../up left out",
            "*.sql hides dump.sql !schema.sql an exception",
            "~/.ssh/** left out: outside the project",
        ] {
            assert!(out.contains(line), "{line}: {out}");
        }
        assert_eq!(hidden(shop), ["conf/prod/", "dump.sql", "notes/a.md"]);
    });
}

#[test]
fn patterns_stay_comments_unless_the_user_agrees() {
    isolated(|shop| {
        with_ignore_files(shop);
        assert!(shop.veilfs(&["init"]).ok().contains("as comments"));
        assert!(hidden(shop).is_empty() && shop.read_real("veilfs.toml").contains("# \"*.sql\", # from .aiexclude"));
        for (answer, count) in [("n", 0), ("y", 3)] {
            shop.outside(&format!(
                "rm veilfs.toml; printf '%s\\n' {answer} n n n n | script -qec 'veilfs init' /dev/null"
            ))
            .ok();
            assert_eq!(hidden(shop).len(), count);
        }
    });
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    isolated(|shop| {
        shop.write(".aiignore", b"\xff\xfea\0");
        shop.outside("rm veilfs.toml; veilfs init").fails_with(".aiignore: it is not UTF-8");
        shop.write(".claude/settings.json", "{\n\"permissions\": \"hunter22\"}");
        let ran = shop.outside("rm .aiignore; veilfs init").fails_with(".claude/settings.json:2");
        assert!(!ran.err.contains("hunter22") && !shop.real.join("veilfs.toml").exists());
    });
}

/// A committed project with a test key and a test script, whose `.env` is not committed.
fn with_an_app(shop: &Shop) {
    shop.outside("rm veilfs.toml app.yml").ok();
    shop.write("tests/key.pem", crate::key_block());
    shop.write("Makefile", "FLAGS := a:b\ntest deploy: tests\n\t@echo key=$$STRIPE_KEY $${#STRIPE_KEY}\n");
    shop.outside("git init -q; git add tests Makefile; git commit -qm Open").ok();
}

const LOOK: &str = "veilfs run -q -- sh -c 'cat .env tests/key.pem; veilfs task test; true'";

#[test]
fn one_command_sets_everything_up() {
    isolated(|shop| {
        with_an_app(shop);
        shop.become_ordinary_user();
        let out = shop.veilfs(&["init", "--all"]).ok();
        for line in
            [".env would read:\n  STRIPE_KEY=sk_live_REDACTED", "tests/key.pem  1 private-key", "test  make test"]
        {
            assert!(out.contains(line), "{line}: {out}");
        }
        assert!(out.contains("and trusted it") && !out.contains("deploy"), "{out}");
        let ran = shop.outside(LOOK);
        assert!(
            ran.out.contains("DEBUG=false") && ran.out.contains(&crate::key_block()) && ran.out.ends_with(" 40\n"),
            "{ran}"
        );
        assert_no_secret(out + &ran.out);
    });
}

#[test]
fn nothing_is_loosened_by_yes_or_without_a_terminal() {
    isolated(|shop| {
        with_an_app(shop);
        for command in
            ["veilfs init --yes", "veilfs init", "printf 'n\\nn\\nn\\n' | script -qec 'veilfs init' /dev/null"]
        {
            shop.outside(&format!("rm -f veilfs.toml; {command}; veilfs trust")).ok();
            let ran = shop.outside(LOOK);
            assert!(
                ran.out.starts_with("-----BEGIN") && ran.out.contains("REDACTED") && ran.err.contains("no task"),
                "{ran}"
            );
        }
        shop.outside("sed -i -E 's/^# (\\w+ = )/\\1/' veilfs.toml; veilfs trust").ok();
        assert!(shop.outside(LOOK).ok().ends_with(" 40\n"));
    });
}

#[test]
fn enter_takes_keys_mode_and_the_baseline_but_gives_no_task_a_secret() {
    isolated(|shop| {
        with_an_app(shop);
        shop.outside("printf '\\n\\n\\n' | script -qec 'veilfs init' /dev/null").ok();
        let ran = shop.outside(LOOK);
        assert!(
            ran.out.contains("DEBUG=false") && ran.out.ends_with(&crate::key_block()) && ran.err.contains("no task")
        );
    });
}

#[test]
fn tasks_come_from_each_kind_of_file() {
    isolated(|shop| {
        shop.write("web/package.json", "\u{feff}{\"scripts\": {\"db:migrate\": \"x\", \"publish\": \"y\"}}\r\n");
        shop.write("pnpm-lock.yaml", "");
        shop.write("api/pyproject.toml", "[tool.pytest.ini_options]\n");
        shop.write("api/uv.lock", "");
        shop.write("core/Cargo.toml", "[package]\nname = \"core\"\n");
        shop.write("broken/package.json", "{");
        let services = "services:\r\n  db: {image: postgres, command: postgres}\r\n  worker: {build: ., command: 'sh \"a b\"'}\r\n";
        shop.write("compose.yml", services);
        let ran =
            shop.outside("rm veilfs.toml; veilfs init --all > /dev/null; grep '^[a-z-]* = { command' veilfs.toml");
        let tasks = [
            r#"worker = { command = ["sh", "a b"], secrets = ["FROM_ENV"] }"#,
            r#"api-test = { command = ["env", "-C", "api", "uv", "run", "python", "-m", "pytest"], secrets = ["FROM_ENV"] }"#,
            r#"core-test = { command = ["env", "-C", "core", "cargo", "test"], secrets = ["FROM_ENV"] }"#,
            r#"web-db-migrate = { command = ["env", "-C", "web", "pnpm", "run", "db:migrate"], secrets = ["FROM_ENV"] }"#,
        ];
        assert!(ran.err.contains("broken/package.json gives no task"), "{ran}");
        assert_eq!(ran.ok().lines().collect::<Vec<_>>(), tasks);
    });
}

#[test]
fn only_the_first_run_without_a_policy_points_to_init() {
    isolated(|shop| {
        let hints = || shop.veilfs(&["run", "--", "true"]).err.matches("`veilfs init`").count();
        shop.outside("rm veilfs.toml").ok();
        assert_eq!([hints(), hints()], [1, 0]);
    });
}
