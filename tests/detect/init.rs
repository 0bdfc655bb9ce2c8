//! `veilfs init`.

use crate::common::{Shop, isolated};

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
            shop.outside(&format!("rm veilfs.toml; echo {answer} | script -qec 'veilfs init' /dev/null")).ok();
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
