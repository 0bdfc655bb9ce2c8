//! `veilfs baseline`.

use crate::common::{Shop, assert_no_secret, env_key, isolated, noise, token};
use crate::key_block;

const DEFAULTS: &str = "# for development\nDB_PASSWORD=tulip\nMAIL_FROM=shop@shop.io\nPORT=3000\n";

/// Commits a test key, a key store, a sample password and an env file of defaults. `.env` and `app.yml` stay uncommitted.
fn with_fixtures(shop: &Shop) {
    shop.write("tests/key.pem", key_block());
    shop.write("tests/store.p12", [&[0, 255][..], noise(9, 60).as_bytes()].concat());
    shop.write("tests/db.yml", "password: daffodil\n");
    shop.write("web/.env", DEFAULTS);
    shop.outside("git init -q; git add tests web README.md veilfs.toml; git commit -qm 'Open the shop'").ok();
}

fn run(shop: &Shop, script: &str) -> String {
    shop.veilfs(&["run", "--quiet", "--", "bash", "-ec", script]).ok()
}

const READ_ALL: &str =
    "git rev-parse HEAD; git status --short tests web; sha1sum tests/* web/.env; git show HEAD:web/.env";

#[test]
fn accepted_findings_are_served_as_they_are_and_make_no_twins() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.become_ordinary_user();
        let (real, masked) = (shop.outside(READ_ALL).ok(), run(shop, "git rev-parse HEAD; cat tests/* web/.env"));
        assert!(!masked.contains(&real[..40]) && !masked.contains("daffodil") && !masked.contains("PORT"));

        let listed = shop.veilfs(&["baseline"]).ok();
        let words = listed.split_whitespace().collect::<Vec<_>>().join(" ");
        let tests = "examples: tests/db.yml 1 password tests/key.pem 1 private-key tests/store.p12 1 protected-file";
        assert!(
            words.contains(tests) && words.contains("development: web/.env 1 comment, 1 env-value, 1 password"),
            "{listed}"
        );
        assert!(!listed.contains("daffodil") && !listed.contains("app.yml"), "{listed}");
        assert_eq!(shop.veilfs(&["baseline", "--list"]).ok(), "Nothing is accepted.\n");

        shop.veilfs(&["baseline", "--yes"]).ok();
        assert_eq!(run(shop, READ_ALL), real);
        assert_no_secret(run(shop, "cat .env app.yml"));
        assert!(shop.veilfs(&["baseline", "--list"]).ok().contains("tests/key.pem: 5 values\n"));
        assert_eq!(shop.outside("git status --short").ok().lines().filter(|line| line.contains("veilfs")).count(), 0);

        shop.veilfs(&["verify"]).ok();

        shop.veilfs(&["baseline", "--revoke"]).ok();
        let again =
            run(shop, "git rev-parse HEAD; cat tests/* web/.env; git cat-file --batch-all-objects --batch | strings");
        assert!(again.starts_with(&masked) && !again.contains("daffodil") && !again.contains("tulip"), "{again}");
    });
}

#[test]
fn an_env_file_with_only_harmless_values_is_accepted_too() {
    isolated(|shop| {
        shop.write("web/.env", "PORT=3000\n");
        shop.outside("git init -q; git add web; git commit -qm Open; veilfs baseline --yes").ok();
        assert_eq!(
            run(shop, "cat web/.env; git rev-parse HEAD"),
            shop.outside("cat web/.env; git rev-parse HEAD").ok()
        );
    });
}

#[test]
fn a_new_changed_or_copied_value_stays_masked() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside("veilfs baseline --yes tests web").ok();
        shop.mount();
        shop.write("tests/db.yml", "password: daffodil\nadmin_password: marigold\n");
        shop.write("prod.yml", "password: daffodil\n");
        shop.write("tests/store.p12", [&[0, 255][..], noise(10, 60).as_bytes()].concat());
        shop.write("web/.env", format!("{}CRM={}\n", DEFAULTS.replace("tulip", "aster"), noise(11, 32)));
        shop.write("web/debug.log", noise(11, 32) + "\n");
        shop.remount();
        let seen = shop.inside("cat prod.yml tests/store.p12 web/.env web/debug.log; git diff").ok();
        for value in ["aster", "marigold", &noise(10, 60), &noise(11, 32)] {
            assert!(!seen.contains(value), "{value}: {seen}");
        }
        assert!(
            !shop.read_view("prod.yml").contains("daffodil") && shop.read_view("tests/db.yml").contains("daffodil")
        );
        assert!(shop.read_view("web/.env").contains("MAIL_FROM=shop@shop.io"));
        assert!(shop.veilfs(&["baseline", "tests"]).ok().contains("No committed finding awaits"));
    });
}

#[test]
fn a_value_that_a_protected_file_has_not_committed_stays_masked() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside("veilfs baseline --yes").ok();
        shop.mount();
        assert!(shop.read_view("tests/db.yml").contains("daffodil"));
        shop.outside("echo DB_PASSWORD=daffodil > .env.local; cp tests/key.pem id_rsa; cp tests/store.p12 prod.p12")
            .ok();
        crate::common::eventually("the values are masked again", || {
            let seen = shop.inside("cat tests/*; git show HEAD | strings").out;
            seen.contains("+password")
                && ["daffodil", &noise(104, 64), &noise(9, 60)].iter().all(|it| !seen.contains(it))
        });
        let listed = shop.veilfs(&["baseline"]).ok();
        assert!(listed.starts_with("Stay masked, because a file that is not committed") && listed.lines().count() == 5);
    });
}

#[test]
fn what_may_be_real_is_accepted_only_by_name_and_what_the_policy_hides_never() {
    isolated(|shop| {
        shop.write("tests/sample.txt", token());
        shop.write("tests/own.p12", "x");
        shop.write("veilfs.toml", "[paths]\nhide = [\"/conf/prod/\", \"own.p12\"]\n");
        shop.commit_all();
        let listed = shop.veilfs(&["baseline", "--yes"]).ok();
        assert!(listed.starts_with("May be real:") && listed.contains("Still masked: 3 findings"), "{listed}");
        assert_no_secret(listed + &run(shop, "cat .env app.yml tests/*"));
        for path in ["conf", "tests/own.p12", "README.md"] {
            shop.veilfs(&["baseline", "--yes", path]).fails_with("has no committed finding");
        }
        shop.veilfs(&["baseline", "--yes", "tests/sample.txt"]).ok();
        assert_eq!(run(shop, "cat tests/*"), token());
        assert_no_secret(run(shop, "cat .env app.yml"));
    });
}

#[test]
fn an_archive_is_judged_with_the_baseline() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.write("other/key.pem", key_block());
        shop.write("leak.txt", env_key());
        let pack = "git archive --prefix=shop-1/ -o source.tgz HEAD; tar czf tests/keys.tgz other; tar czf tests/leak.tgz leak.txt
            cp tests/keys.tgz keys.tgz; git add tests; git commit -qm Pack; veilfs baseline --yes tests web";
        shop.outside(pack).ok();
        let opened = run(
            shop,
            "for file in source keys tests/keys tests/leak; do tar tf $file.tgz >&2 && echo $file; done; true",
        );
        assert_eq!(opened, "source\ntests/keys\n");
    });
}

#[test]
fn the_agent_edits_and_checks_out_an_accepted_env_file_only_in_its_own_copy() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside("git checkout -qb next; echo DEBUG=true >> web/.env; git commit -qam Debug; git checkout -q main")
            .ok();
        shop.outside("veilfs baseline --yes").ok();
        let there_and_back = "git checkout -q next; tail -1 web/.env; git checkout -q main; git status --short web";
        assert_eq!(run(shop, there_and_back), "DEBUG=true\n");
        assert_eq!((&*shop.read_real("web/.env"), &*shop.veilfs(&["review", "--json"]).ok()), (DEFAULTS, "[]\n"));

        run(shop, "echo NODE_OPTIONS=x >> web/.env; git commit -qam Options");
        assert!(shop.veilfs(&["review"]).ok().contains("it changes web/.env, which is protected"));
        assert_eq!(shop.outside("git show HEAD:web/.env; cat web/.env").ok(), DEFAULTS.repeat(2));
    });
}

#[test]
fn a_commit_of_everything_leaves_out_the_users_own_change_to_an_accepted_env_file() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside(&format!("veilfs baseline --yes; echo STRIPE_KEY={} >> web/.env", env_key())).ok();
        run(shop, "echo more >> README.md; git commit -qam More");
        assert_eq!(shop.outside("git show --format=%s --name-only").ok(), "More\n\nREADME.md\n");
        assert_no_secret(run(shop, "cat web/.env; git log -p --all; git diff"));
    });
}

#[test]
fn the_agent_cannot_dress_a_secret_up_as_test_data() {
    isolated(|shop| {
        shop.write("conf/one.yml", "password: marigold\n");
        shop.write("conf/two.yml", "password: daffodil\n");
        shop.commit_all();
        run(shop, "mkdir tests; git mv conf/one.yml tests/; git commit -qm Tidy; mv conf/two.yml tests/");
        shop.outside("git add -A tests conf; git commit -qm 'Take the rest'; test -e tests/one.yml").ok();
        let listed = shop.veilfs(&["baseline", "--yes"]).ok();
        assert!(listed.contains("the agent has moved them here") && !listed.contains("Accepted"), "{listed}");
        let tries = "! veilfs baseline --yes .; ! veilfs trust; ! touch veilfs.baseline; cat tests/*";
        let seen = run(shop, tries);
        assert!(
            !seen.contains("marigold") && !seen.contains("daffodil") && !shop.real.join("veilfs.baseline").exists()
        );
    });
}

#[test]
fn a_file_that_the_agent_has_edited_is_served_once_it_is_accepted() {
    isolated(|shop| {
        with_fixtures(shop);
        run(shop, "sed -i '1i user: shop' tests/db.yml; git commit -qam User");
        shop.outside("veilfs baseline --yes").ok();
        assert_eq!(
            run(shop, "cat tests/db.yml; git show HEAD:tests/db.yml"),
            "user: shop\npassword: daffodil\n".repeat(2)
        );
    });
}

#[test]
fn a_teams_baseline_waits_for_trust_and_gives_no_weak_value_away() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside("veilfs baseline --yes; veilfs baseline --share; git add veilfs.baseline; git commit -qm Share")
            .ok();
        let shared = shop.read_real("veilfs.baseline");
        let other =
            "git clone -q . ../other; cd ../other; sed -i s/daffodil/marigold/ tests/db.yml; git commit -qam Other
            veilfs baseline --yes > /dev/null; veilfs baseline --share > /dev/null; cat veilfs.baseline";
        assert_eq!(shop.outside(other).ok(), shared);

        shop.outside("git clone -q . ../mate; sed -i 's/$/\\r/' ../mate/veilfs.baseline").ok();
        let mate = |script: &str| shop.shell(&shop.dir.join("mate"), script);
        let read = "veilfs run -q -- cat tests/db.yml tests/key.pem";
        let waiting = mate(read);
        assert!(waiting.err.contains("veilfs.baseline; read the file, then run `veilfs trust`"), "{waiting}");
        assert!(!waiting.out.contains("daffodil") && !waiting.out.contains(&noise(104, 64)));
        assert!(mate("veilfs trust").ok().contains("accepts 6 findings in 4 files"));
        assert_eq!(mate(read).ok(), format!("password: daffodil\n{}", key_block()));

        mate("sed -i s/daffodil/marigold/ tests/db.yml; git commit -qm Rotate tests; veilfs trust").ok();
        assert!(!mate(read).ok().contains("marigold"));
        mate("sed -i /store.p12/d veilfs.baseline").ok();
        assert!(!mate(read).ok().contains(&noise(104, 64)));
        mate("echo nonsense >> veilfs.baseline; veilfs trust").fails_with("line 8 is not a tag and a path");
    });
}

#[test]
fn the_baseline_holds_in_a_subdirectory_and_in_another_work_tree() {
    isolated(|shop| {
        with_fixtures(shop);
        shop.outside("veilfs baseline --yes; git worktree add -q ../second").ok();
        assert_eq!(shop.outside("cd web; veilfs run -q -- cat .env").ok(), DEFAULTS);
        let read = "cd ../second; veilfs run -q -- cat web/.env";
        assert_eq!(shop.outside(read).ok(), DEFAULTS);
        shop.outside("cd ../second; veilfs baseline --revoke web").ok();
        assert_eq!(shop.outside(read).ok(), "");
    });
}
