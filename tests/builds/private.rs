//! The agent's own cache directories.

use crate::common::{assert_no_secret, env_key, eventually, isolated, token};
use crate::harness::{Sandboxed, as_ordinary_user};
use crate::put;

const TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

#[test]
fn each_side_has_its_own_and_keeps_it() {
    as_ordinary_user(|shop| {
        put(shop, "veilfs.toml", "[paths]\nprivate = [\"/scratch/\"]\n");
        put(shop, "tagged/CACHEDIR.TAG", TAG);
        let dirs = "scratch tagged __pycache__ conf/__pycache__ node_modules/.cache";
        shop.outside(&format!("for dir in {dirs}; do mkdir -p $dir; echo user > $dir/users; done")).ok();
        shop.run(&format!("test -d scratch; for dir in {dirs}; do mkdir -p $dir/a; cp app.yml $dir/a/.env; done")).ok();

        let list = format!("find {dirs} -type f ! -name CACHEDIR.TAG -printf '%f '");
        assert_eq!(shop.run(&list).ok(), ".env ".repeat(5));
        assert_eq!(shop.outside(&list).ok(), "users ".repeat(5));
        assert_eq!(shop.veilfs(&["review"]).ok(), "Nothing awaits review.\n");
        for (path, rule) in
            [("scratch", "`/scratch/`"), ("tagged/users", "CACHEDIR.TAG"), ("__pycache__/x", "built-in")]
        {
            for said in [shop.veilfs(&["explain", path]).ok(), shop.run(&format!("veilfs explain {path}")).ok()] {
                assert!(said.contains(": private") && said.contains(rule), "{said}");
            }
        }
    });
}

#[test]
fn what_is_no_cache_stays_shared() {
    isolated(|shop| {
        put(shop, "veilfs.toml", "[paths]\nprivate = [\"conf/\"]\n");
        put(shop, "pkg/__pycache__/kept.pyc", "tracked");
        shop.commit_all();
        put(shop, ".venv/CACHEDIR.TAG", TAG);
        put(shop, ".venv/pyvenv.cfg", "home = /usr/bin\n");
        shop.run(
            "git diff --quiet; mv pkg lib; sleep 0.3; cat lib/__pycache__/kept.pyc conf/dev.txt .venv/pyvenv.cfg
            mkdir -p src/target; touch src/target/mod.rs .venv/new __pycache__",
        )
        .ok();
        shop.outside("ls src/target/mod.rs .venv/new; test -f __pycache__").ok();
    });
}

#[test]
fn the_agent_does_not_commit_them_by_accident() {
    isolated(|shop| {
        shop.commit_all();
        assert_eq!(shop.run("mkdir __pycache__; touch __pycache__/a.pyc; git status --short").ok(), "");
    });
}

#[test]
fn cleaning_removes_the_agents_and_leaves_the_users() {
    isolated(|shop| {
        shop.commit_all();
        put(shop, "__pycache__/users", "user");
        shop.mount();
        for clean in ["rm -rf __pycache__", "git clean -qfdx -e .env", "mv __pycache__ old; rm -r old"] {
            shop.inside(&format!("mkdir -p __pycache__/a/b; touch __pycache__/a/b/c; {clean}; test ! -e __pycache__"))
                .ok();
            assert_eq!(shop.outside("ls __pycache__").ok(), "users\n");
        }
    });
}

#[test]
fn a_parent_can_be_renamed_replaced_and_removed() {
    as_ordinary_user(|shop| {
        shop.configure("[paths]\nprivate = [\"data/\"]\n");
        shop.outside(
            "mkdir -p a/b/__pycache__ a/data c/__pycache__; touch a/b/__pycache__/users; echo mine > a/data/db",
        )
        .ok();
        shop.mount();
        let moved = shop.inside("mkdir a/b/__pycache__; touch a/b/__pycache__/agents; mv -T a c; ls c/b/__pycache__");
        assert_eq!(moved.ok(), "agents\n");
        assert_eq!(shop.outside("ls c/b/__pycache__").ok(), "users\n");
        shop.inside("rmdir c/b").fails_with("not empty");
        assert_eq!(shop.inside("rm -rf c; test ! -e c; mkdir -p c/b; ls -A c/b").ok(), "");
        assert_eq!(shop.outside(&format!("cat {}/removed/*/c/data/db", shop.state().display())).ok(), "mine\n");
    });
}

#[test]
fn pytest_can_rename_a_filled_directory_to_its_cache() {
    as_ordinary_user(|shop| {
        shop.outside("mkdir .pytest_cache; touch .pytest_cache/users").ok();
        let script = "new=$(mktemp -d pytest-cache-files-XXXX); touch $new/README.md
            perl -e 'rename $ARGV[0], \".pytest_cache\" or die $!' $new; touch .pytest_cache/v; ls .pytest_cache";
        assert_eq!(shop.run(script).ok(), "README.md\nv\n");
        assert_eq!(shop.outside("ls .pytest_cache; ls | grep -c pytest || true").ok(), "users\n0\n");
    });
}

#[test]
fn no_real_value_gets_into_the_agents() {
    isolated(|shop| {
        let command =
            r#"["sh", "-c", "mkdir -p __pycache__; echo $KEY | rev >> __pycache__/key; wc -l __pycache__/key"]"#;
        let secret = "[secrets]\nKEY = { dotenv = \".env\", key = \"STRIPE_KEY\" }\n";
        shop.configure(&format!("{secret}[tasks.test]\ncommand = {command}\nsecrets = [\"KEY\"]\n"));
        shop.veilfs(&["task", "test"]).ok();
        assert_eq!(shop.veilfs(&["task", "test"]).ok(), "2 __pycache__/key\n");
        shop.mount_with(&["--no-redact"]);
        assert!(shop.inside("mkdir __pycache__; cp app.yml __pycache__; cat __pycache__/*").ok().contains(&token()));
        shop.remount();

        shop.inside("mkdir __pycache__ deep; cp README.md deep; mv README.md deep __pycache__").ok();
        shop.inside("mv app.yml __pycache__").fails_with("not permitted");
        shop.inside("mv conf __pycache__").fails_with("not permitted");
        shop.inside("ln app.yml __pycache__").fails_with("cross-device");
        assert_no_secret(shop.inside("cp app.yml .env __pycache__; find __pycache__ -type f -exec cat {} +").ok());
        assert!(shop.read_real(".env").contains(&env_key()) && shop.read_real("app.yml").contains(&token()));
    });
}

#[test]
fn a_value_in_the_users_is_still_known() {
    isolated(|shop| {
        let value = crate::common::noise(9, 32);
        put(shop, "__pycache__/users", "");
        put(shop, "notes", format!("{value}\n"));
        shop.mount();
        put(shop, "__pycache__/.env", format!("API_KEY={value}\n"));
        assert!(!shop.read_view("notes").contains(&value));
    });
}

#[test]
fn two_sessions_share_the_agents() {
    isolated(|shop| {
        shop.mount();
        for (script, listed) in [
            ("mkdir __pycache__; echo 1 > __pycache__/a", "a\n1\n"),
            ("echo 22 > __pycache__/a; touch __pycache__/b", "a\nb\n22\n"),
            ("rm -r __pycache__", ""),
        ] {
            shop.run(script).ok();
            eventually(script, || shop.inside("ls __pycache__; cat __pycache__/a").out == listed);
        }
    });
}
