//! Under `run`, a private directory that is there at the start is a native mount.

use crate::common::{Shop, assert_no_secret, token};
use crate::harness::{Sandboxed, as_ordinary_user};
use crate::put;

/// Prints `native` or `view` for each of its arguments.
const WHERE: &str = r#"where() { for dir; do [ "$(stat -c %d "$dir")" = "$(stat -c %d "$top")" ] && echo view || echo native; done; }
    top=$PWD
    "#;

fn with_a_build_directory(shop: &Shop) {
    put(shop, "Cargo.toml", "");
    put(shop, "target/users", "user");
}

#[test]
fn it_is_native_from_the_first_run_and_keeps_the_agents_files() {
    as_ordinary_user(|shop| {
        with_a_build_directory(shop);
        let script = "where target; ls target; cp app.yml target; cp /bin/true target; target/true
            mkdir -p conf/__pycache__; where conf/__pycache__";
        assert_eq!(shop.run(&format!("{WHERE}{script}")).ok(), "native\nview\n");
        assert_eq!(shop.run(&format!("{WHERE}where conf/__pycache__; ls target")).ok(), "native\napp.yml\ntrue\n");
        shop.mount();
        assert_no_secret(shop.inside("cat target/app.yml").ok());
        assert_eq!(shop.outside("ls target").ok(), "users\n");
    });
}

#[test]
fn it_can_be_removed_renamed_and_replaced() {
    as_ordinary_user(|shop| {
        with_a_build_directory(shop);
        put(shop, ".gitignore", "target\n");
        shop.outside("git init -q; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm start").ok();
        for change in [
            "rm -rf target",
            "rm -rf \"$PWD/target/\"",
            "git clean -qfdx -e .env",
            "ln -s \"$PWD\" /tmp/link; rm -r target/a; (cd /; rmdir /tmp/link/conf/../target)",
            "perl -e 'rmdir \"target\" and die; $!{ENOTEMPTY} or die $!'; rm -r target",
            "mv target old; test -f old/a/b; rm -r old",
            "rm -r target/a; mkdir new; perl -e 'rename \"new\", \"target\" or die $!'; rmdir target",
        ] {
            let script = format!("{WHERE}mkdir target/a; touch target/a/b; where target; {change}; test ! -e target");
            assert_eq!(shop.run(&script).ok(), "native\n", "{change}");
            assert_eq!(shop.outside("ls target").ok(), "users\n");
        }
    });
}

#[test]
fn it_stays_when_another_of_its_name_goes_or_the_users_does() {
    as_ordinary_user(|shop| {
        with_a_build_directory(shop);
        let script = "mkdir -p /tmp/target conf/target target/target target/a; rmdir /tmp/target conf/target
            cd target; mv target a; rmdir a/target; echo ready; read; until test -e ../done; do sleep 0.05; done
            sleep 0.3; where $top/target; pwd -P";
        let mut agent = crate::Talk::piped(shop.sandbox(&[], &format!("{WHERE}{script}")));
        agent.expect("ready");
        shop.outside("rm -r target; mkdir target; touch done").ok();
        agent.send("\n");
        agent.expect(&format!("native\n{}/target\n", shop.real.display()));
        assert_eq!(agent.exit_code(), Some(0));
    });
}

#[test]
fn nothing_protected_can_be_moved_into_it() {
    as_ordinary_user(|shop| {
        with_a_build_directory(shop);
        for script in ["mv app.yml target", "mv .env target", "mv conf target", "cd target; mv ../app.yml ."] {
            shop.run(script).fails_with("not permitted");
        }
        assert!(shop.read_real("app.yml").contains(&token()));
        shop.outside("test -f conf/dev.txt").ok();
        shop.expect_event("refused", "app.yml");
        assert_eq!(shop.run(&format!("{WHERE}cd target; mv ../README.md .; where .; ls")).ok(), "native\nREADME.md\n");
    });
}
