//! The task has the secret, and the agent gets it from neither its output, its files nor its process.

use crate::common::{Ran, Shop, assert_no_secret, env_key, isolated, noise};
use crate::harness::{Sandboxed, Talk, processes};
use crate::{as_both_users, define, digest, prove};

fn alerts(shop: &Shop) -> u64 {
    let alerts = shop.events().into_iter().filter(|event| event["action"] == "alert");
    alerts.map(|event| event["count"].as_u64().unwrap_or(1)).sum()
}

/// Defines `job` with a secret that no rule would find and that is in no file of the project.
fn define_with_vault(shop: &Shop, value: &str, script: &str) {
    shop.write_home("vault", value);
    shop.configure(&format!(
        "[secrets]\nVALUE = {{ command = ['cat', 'vault'] }}\n\
         [tasks.job]\ncommand = ['bash', '-ec', '''\n{script}\n''']\nsecrets = ['VALUE']"
    ));
}

/// Whether any file in the home directory, other than the vault, holds `value`. The store writes its bytes as hex.
fn is_stored(shop: &Shop, value: &str) -> bool {
    let search = format!("grep -rlF --exclude=vault -e '{value}' -e {} ~ || test $? = 1", hex::encode(value));
    !shop.outside(&search).ok().is_empty()
}

as_both_users!(the_task_has_the_key_and_the_agent_does_not, a_running_task_is_out_of_the_agents_sight);

fn the_task_has_the_key_and_the_agent_does_not(shop: &mut Shop) {
    define(shop, &format!("{}; cat .env; env; echo $STRIPE_KEY >&2", prove("STRIPE_KEY")), "");
    for ran in [shop.run("veilfs task job; printenv; cat .env"), shop.veilfs(&["task", "job"])] {
        assert_no_secret(ran.to_string());
        assert!(ran.ok().starts_with(&digest(shop, &env_key())));
    }
    shop.expect_event("alert", "job");
}

fn a_running_task_is_out_of_the_agents_sight(shop: &mut Shop) {
    define(shop, "echo x > ~/memo; echo x > /tmp/memo; echo up; exec sleep 200", "");
    let script = "veilfs task job </dev/null & read; cat /proc/*/{environ,cmdline} || true; test ! -e ~/memo -a ! -e /tmp/memo; echo looked; read";
    let mut agent = Talk::piped(shop.sandbox(&["-q"], script));
    agent.expect("up");
    agent.send("\n");
    agent.expect("looked");
    assert_no_secret(agent.transcript());
    assert!(!agent.transcript().contains("sleep\x00200"));

    // On the host, it is in no command line, in no environment but the task's, and in no file.
    let holds = |pid: u32, file| {
        std::fs::read(format!("/proc/{pid}/{file}"))
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&env_key()))
    };
    let holders = processes().into_iter().filter(|(pid, _)| holds(*pid, "environ") || holds(*pid, "cmdline"));
    assert_eq!(holders.map(|(_, line)| line).collect::<Vec<_>>(), ["sleep 200 "]);
    assert!(!is_stored(shop, &env_key()));
}

#[test]
fn encodings_are_masked() {
    isolated(|shop| {
        let value = format!("{}/+&{}", noise(7, 15), noise(8, 15));
        let script = r#"for lead in '' a ab; do printf %s "$lead$VALUE" | base64 -w0; echo; done
            perl -e '$_ = $ENV{VALUE}; print unpack("H*", $_), "\n"; s/\W/sprintf "%%%02X", ord $&/ge; print "$_\n"'"#;
        define_with_vault(shop, &value, script);
        let plain = Ran::of(shop.command("bash").args(["-c", script]).env("VALUE", &value)).ok();
        let masked = shop.run("veilfs task job").ok();
        assert_eq!(masked.lines().count(), 5);
        for line in plain.lines() {
            assert!(!masked.contains(&line[8..24]), "{line} in {masked}");
        }
    });
}

#[test]
fn a_key_printed_in_halves_is_masked_with_one_alert() {
    isolated(|shop| {
        define(shop, "printf %s \"key ${STRIPE_KEY:0:22}\"; sleep 0.2; echo \"${STRIPE_KEY:22} end\"", "");
        let ran = shop.veilfs(&["run", "veilfs", "task", "job"]);
        assert!(ran.err.contains("1 secret masked in the output of tasks"), "{ran}");
        let piped = ran.ok();
        assert_eq!(alerts(shop), 1);
        let mut shell = Talk::shell(shop);
        shell.send("veilfs run -q -- veilfs task job\n");
        shell.expect(" end\r\n");
        shell.expect("outer> ");
        assert_eq!(alerts(shop), 2);
        for seen in [piped, shell.transcript()] {
            assert!(!seen.contains(&env_key()[8..22]) && !seen.contains(&env_key()[22..]), "{seen}");
        }
    });
}

#[test]
fn a_short_password_and_a_value_of_many_lines_are_masked() {
    isolated(|shop| {
        define_with_vault(shop, "tulip7", "echo \"is $VALUE.\"");
        let seen = shop.run("veilfs task job").ok();
        assert!(seen.starts_with("is ") && !seen.contains("tulip7"), "{seen}");

        define_with_vault(
            shop,
            "first line of the recipe\nand its second line",
            "echo \"$VALUE\" | sed 's/^/log: /'; echo \"$VALUE\"",
        );
        let mut shell = Talk::shell(shop);
        shell.send("veilfs task job\n");
        shell.expect("log: ");
        shell.expect("outer> ");
        assert!(!shell.transcript().contains("line"), "{}", shell.transcript());
    });
}

#[test]
fn what_a_task_writes_is_masked_then_and_later() {
    isolated(|shop| {
        let value = noise(9, 28);
        define_with_vault(
            shop,
            &value,
            "echo \"saw $VALUE\" | tee debug.log .env.local; echo $VALUE > .git/note || true",
        );
        shop.commit_all();
        let look = "cat debug.log .env.local; cat .git/note || true";
        for seen in [shop.run(&format!("veilfs task job; {look}")).ok(), shop.run(look).ok()] {
            assert!(seen.contains("saw ") && !seen.contains(&value), "{seen}");
        }
        assert_eq!(shop.read_real("debug.log"), format!("saw {value}\n"));
    });
}

#[test]
fn a_task_cannot_write_where_the_agent_reads_unmasked() {
    isolated(|shop| {
        shop.write_home("cache/old", "old\n");
        define(shop, "cat ~/cache/old; echo $STRIPE_KEY > ~/cache/new", "[sandbox]\nwrite = ['~/cache']");
        assert_eq!(shop.run("veilfs task job").fails_with("Read-only").out, "old\n");
    });
}

#[test]
fn a_listed_host_variable_is_masked_in_the_view_before_any_task_runs() {
    isolated(|shop| {
        let value = noise(10, 28);
        shop.write("old.log", format!("saw {value}\n"));
        shop.configure("[secrets]\nCI = { env = 'CI_VALUE' }");
        let seen = Ran::of(shop.sandbox(&[], "cat old.log").env("CI_VALUE", &value)).ok();
        assert!(seen.starts_with("saw ") && !seen.contains(&value), "{seen}");
    });
}

const ORDINARY: [&str; 4] = [
    "django.db.backends.sqlite3",
    "https://payments.shop.internal/v2/charges",
    "orders-db1.eu-west-1.rds.amazonaws.com",
    "Welcome to our wonderful shop",
];

/// Puts ordinary text in `.env` and in source code, and gives all of `.env` to `job`. Returns the source code.
fn define_with_ordinary_text(shop: &Shop) -> String {
    let [engine, service, host, greeting] = ORDINARY;
    let entries = format!("DB_ENGINE={engine}\nPAYMENTS={service}\nREPLICA={host}\nGREETING='{greeting}'\n");
    shop.write(".env", format!("STRIPE_KEY={}\n{entries}", env_key()));
    let source = format!("DEFAULTS = {ORDINARY:?}\n");
    shop.write("settings.py", &source);
    shop.configure(
        "[secrets]\nAPP = { dotenv = '.env' }\nREPLICA = { dotenv = '.env' }\n\
         [tasks.job]\ncommand = ['printenv', 'DB_ENGINE']\nsecrets = ['APP', 'REPLICA']",
    );
    source
}

#[test]
fn a_task_makes_no_ordinary_text_secret() {
    isolated(|shop| {
        let source = define_with_ordinary_text(shop);
        assert_eq!(shop.run("veilfs task job; cat settings.py").ok(), format!("{}\n{source}", ORDINARY[0]));
        assert_eq!(shop.run("cat settings.py").ok(), source);
        assert!(!ORDINARY.iter().any(|text| is_stored(shop, text)) && !is_stored(shop, &env_key()));
    });
}

#[test]
fn of_a_document_only_the_secret_lines_are_masked_in_files() {
    isolated(|shop| {
        let (boilerplate, key) = (r#""type": "service_account","#, noise(11, 40));
        let script = "echo \"$VALUE\" | sed 's/^/log: /' > debug.log";
        define_with_vault(shop, &format!("{{\n  {boilerplate}\n  \"private_key\": \"{key}\"\n}}"), script);
        let seen = shop.run("veilfs task job; cat debug.log").ok();
        assert!(seen.contains(boilerplate) && !seen.contains(&key), "{seen}");
    });
}

#[test]
fn a_store_that_holds_ordinary_text_is_mended_and_keeps_its_secrets() {
    isolated(|shop| {
        let source = define_with_ordinary_text(shop);
        let secrets = [noise(12, 28), ["tulip", "garden", "river", "maple"].join(".")];
        shop.write("debug.log", secrets.join(" and "));
        shop.run("true").ok();
        // These are the lines that an earlier release wrote when it ran a task.
        let journal = shop.state().join("store/journal");
        let mut lines = std::fs::read_to_string(&journal).unwrap();
        for value in ORDINARY.into_iter().chain(secrets.iter().map(String::as_str)) {
            let json = format!(r#"{{"known":"{}"}}"#, hex::encode(value));
            lines += &format!("{:016x} {json}\n", xxhash_rust::xxh3::xxh3_64(json.as_bytes()));
        }
        std::fs::write(&journal, lines).unwrap();

        assert_eq!(shop.run("cat settings.py").ok(), source);
        assert!(!ORDINARY.iter().any(|text| is_stored(shop, text)));
        let seen = shop.run("cat debug.log").ok();
        assert!(secrets.iter().all(|secret| is_stored(shop, secret) && !seen.contains(secret)), "{seen}");
    });
}

#[test]
fn pruning_forgets_a_tasks_secret_once_nothing_holds_it() {
    isolated(|shop| {
        let value = noise(13, 28);
        define_with_vault(shop, &value, "echo up; read; echo \"saw $VALUE\" | base64 > debug.log");
        shop.commit_all();
        let prune = || shop.veilfs(&["review", "--prune", "all"]);
        let mut agent = Talk::piped(shop.sandbox(&["-q"], "veilfs task job; echo over"));
        agent.expect("up");
        assert!(prune().err.contains("a task is running") && is_stored(shop, &value));
        agent.send("\n");
        agent.expect("over");

        assert!(prune().err.contains("debug.log") && is_stored(shop, &value));
        shop.outside("git add debug.log; git commit -qm Log; rm debug.log").ok();
        assert!(prune().err.contains("git's history") && is_stored(shop, &value));
        shop.outside("rm -rf .git").ok();
        assert!(prune().ok().contains("cleared 1 value"));
        assert!(!is_stored(shop, &value));
    });
}
