//! Where secrets come from, and what happens when they cannot be had.

use crate::common::{Ran, Shop, assert_no_secret, env_key, isolated, noise, token};
use crate::harness::{Sandboxed, Talk, expect_nothing_left};
use crate::{digest, prove};

fn define_with(shop: &Shop, source: &str, script: &str) {
    shop.configure(&format!(
        "[secrets]\nVALUE = {{ {source} }}\n[tasks.job]\ncommand = ['sh', '-c', '''\n{script}\n''']\nsecrets = ['VALUE']"
    ));
}

#[test]
fn a_host_variable_reaches_the_task_alone() {
    isolated(|shop| {
        define_with(shop, "env = 'CI_TOKEN'", &prove("VALUE"));
        let mut command = shop.sandbox(&[], "CI_TOKEN=mine veilfs task job; echo \"[$CI_TOKEN]\"");
        assert_eq!(Ran::of(command.env("CI_TOKEN", token())).ok(), digest(shop, &token()) + "[]\n");
    });
}

#[test]
fn a_whole_dotenv_file_gives_every_key_however_it_was_saved() {
    isolated(|shop| {
        define_with(shop, "dotenv = '.env'", &format!("{}; echo $DEBUG $PORT; echo $STRIPE_KEY", prove("STRIPE_KEY")));
        let key = env_key();
        for file in [
            format!("STRIPE_KEY={key}\nDEBUG=false\nPORT=3000\n"),
            format!("\u{feff}STRIPE_KEY={key}\r\nDEBUG=false\r\n\r\nPORT=3000"),
            format!("# keys\nSTRIPE_KEY=old\nexport STRIPE_KEY = \"{key}\" # live\nDEBUG='false'\n  PORT=3000  \n"),
        ] {
            shop.write(".env", file);
            let seen = shop.run("veilfs task job").ok();
            assert!(seen.starts_with(&(digest(shop, &key) + "false 3000\n")), "{seen}");
            assert_no_secret(seen);
        }
    });
}

#[test]
fn pass_gives_a_secret_from_a_scratch_store() {
    isolated(|shop| {
        let value = noise(11, 24);
        let store = format!(
            "gpg --batch --passphrase '' --quick-generate-key test@example.com future-default default
             pass init test@example.com; echo {value} | pass insert --echo shop/stripe; gpgconf --kill gpg-agent"
        );
        shop.outside(&store).ok();
        define_with(shop, "command = ['pass', 'show', 'shop/stripe']", &prove("VALUE"));
        assert_eq!(shop.run("veilfs task job; ! pass show shop/stripe").ok(), digest(shop, &value));
    });
}

#[test]
fn a_failure_names_the_secret_and_starts_nothing() {
    isolated(|shop| {
        shop.write_home("vault", &token());
        for (source, reason) in [
            ("env = 'UNSET'", "UNSET is not set"),
            ("dotenv = '.env', key = 'ABSENT'", ".env has no key ABSENT"),
            ("dotenv = '.env.absent'", "cannot read .env.absent"),
            ("command = ['no-such-vault']", "cannot start no-such-vault"),
            ("command = ['sh', '-c', 'cat vault; cat vault >&2; exit 3']", "sh failed (exit status: 3)"),
            ("command = ['true']", "true printed nothing"),
            ("command = ['yes']", "yes printed more than 127 KiB"),
            ("command = ['printf', 'a\\0b']", "a variable cannot hold a NUL byte"),
            ("command = ['sleep', '200'], timeout = 1", "sleep did not finish in 1 s"),
        ] {
            define_with(shop, source, "touch started");
            let ran = shop.run("veilfs task job").fails_with(&format!("cannot get the secret VALUE: {reason}"));
            assert_no_secret(ran.to_string());
            assert!(ran.code == 1 && !shop.real.join("started").exists());
        }
        expect_nothing_left();
    });
}

#[test]
fn a_secret_is_fetched_only_for_its_task_and_only_while_someone_waits() {
    isolated(|shop| {
        define_with(shop, "command = ['sh', '-c', 'touch asked; exec sleep 200'], timeout = 200", "true");
        assert_eq!(shop.run("veilfs task").ok(), "job  sh -c true\\n  (with VALUE)\n");
        assert!(!shop.home.join("asked").exists());
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "veilfs task job & read"));
        crate::common::eventually("the vault is asked", || shop.home.join("asked").exists());
        agent.send("\n");
        assert_eq!(agent.exit_code(), Some(0));
        expect_nothing_left();
    });
}

#[test]
fn the_agent_cannot_supply_the_program_that_fetches() {
    isolated(|shop| {
        shop.write_home("vault", "real-value");
        define_with(shop, "command = ['cat', 'vault']", &prove("VALUE"));
        let plant = "mkdir tools; printf '#!/bin/sh\\necho planted' > tools/cat; chmod +x tools/cat";
        let script = format!("PATH=$PWD/tools:tools:$PATH veilfs run -- sh -c \"{plant}; veilfs task job\"");
        assert_eq!(shop.outside(&script).ok(), digest(shop, "real-value"));

        shop.write("fetch.sh", "echo from-script\n");
        define_with(shop, "command = ['sh', 'fetch.sh']", &prove("VALUE"));
        shop.veilfs(&["task", "--approve", "job"]).ok();
        assert_eq!(shop.run("veilfs task job").ok(), digest(shop, "from-script"));
        shop.run("echo 'touch ~/escaped' >> fetch.sh; veilfs task job").fails_with("fetch.sh changed");
        assert!(!shop.home.join("escaped").exists());
    });
}

#[test]
fn a_bad_policy_names_its_line() {
    isolated(|shop| {
        for (policy, reason) in [
            ("[secrets]\nA = { env = 'A', dotenv = '.env' }", ":2: secret A: give exactly one"),
            (&format!("[secrets]\nA = '{}'", token()), ":2: wrong type of value, expected a table with command"),
            ("[tasks.a]\ncommand = []", ":1: task a: its command is empty"),
            ("[tasks.a]\ncommand = ['x']\nsecrets = ['TYPO']", ":1: task a: TYPO is not a name in [secrets]"),
            ("[tasks.a]\ncommand = ['x']\npinned = ['../x']", "not relative to the project"),
            ("[tasks.a]\ncommand = ['x']\nargs = ['(']", ":3: args is true, false or a list of valid regexes"),
        ] {
            shop.configure(policy);
            let ran = shop.veilfs(&["task", "a"]).fails_with(reason);
            assert_eq!(ran.code, 2);
            assert_no_secret(ran.err);
        }
    });
}
