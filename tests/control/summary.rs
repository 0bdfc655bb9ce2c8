//! What a session says when it ends, and that it says nothing before.

use crate::agent::{Agent, fetch, status};
use crate::common::{Ran, assert_no_secret, eventually, isolated, token};
use crate::floor::set_floor;
use crate::harness::{Sandboxed, Talk};

#[test]
fn the_summary_names_the_files_and_what_needs_the_user() {
    isolated(|shop| {
        shop.configure(
            "secrets.STRIPE_KEY.dotenv = '.env'\n[tasks.job]\ncommand = ['printenv']\nsecrets = ['STRIPE_KEY']\n",
        );
        let script = "cat .env app.yml; ls conf/prod .aws .hg || true; echo NEW=1 >> .env; veilfs task job
                      veilfs task deploy || true";
        let ran = Ran::of(&mut shop.sandbox(&[], script));
        for line in [
            "veilfs: opened with the secrets taken out, which needs nothing from you: .env, app.yml\n",
            "veilfs: looked for, and stayed hidden: conf/prod\n",
            "veilfs: 1 secret masked in the output of tasks: job\n",
            "veilfs: refused: task deploy; to allow it, define its `command` under [tasks.deploy]\n",
        ] {
            assert!(ran.err.contains(line), "{line}{ran}");
        }
        let needs = "veilfs: needs you: 1 item awaiting `veilfs review`: .env (edit)\n";
        assert!(ran.err.ends_with(needs), "{ran}");
        assert_eq!(shop.run("cat app.yml").err, needs);

        shop.mount();
        shop.inside("cat app.yml").ok();
        let said = shop.veilfs(&["unmount", "../safe"]).err;
        assert!(said.contains("needs nothing from you: app.yml\n") && said.ends_with(needs), "{said}");
    });
}

#[test]
fn each_line_that_the_summary_proposes_allows_what_was_refused() {
    isolated(|shop| {
        let server = crate::servers::Server::start();
        shop.outside("tar czf old.tgz app.yml").ok();
        shop.configure("network.allow = []\ncommands.supervised = ['^cat( |$)', '^curl ']\n");
        let url = format!("curl -sf --noproxy '' -x $HTTP_PROXY http://localhost:{}", server.port);
        let tries = ["cat old.tgz", "echo > 'my [1].p12'", "ls -d 'a b' . || ls -d .", &url];
        let script = tries.map(|it| format!("({it}) > /dev/null && echo yes || echo no")).join("\n");
        let ran = Ran::of(&mut shop.sandbox(&[], &script));
        assert_eq!(ran.out, "no\nno\nno\nno\n", "{ran}");

        let mut policy = toml::Table::new();
        for (_, line) in ran.err.lines().filter_map(|line| line.split_once("to allow it: ")) {
            for (section, keys) in line.replacen("] ", "]\n", 1).parse::<toml::Table>().unwrap() {
                let own = policy.entry(section).or_insert(toml::Table::new().into()).as_table_mut().unwrap();
                for (key, entries) in keys.as_table().unwrap() {
                    let list = own.entry(key).or_insert(toml::Value::Array(Vec::new())).as_array_mut().unwrap();
                    list.extend(entries.as_array().unwrap().clone());
                }
            }
        }
        shop.write("veilfs.toml", policy.to_string());
        shop.veilfs(&["trust"]).ok();
        assert_eq!(shop.run(&script).ok(), "yes\nyes\nyes\nyes\n", "{ran}");
        assert!(!shop.run(&fetch(server.port)).ok().is_empty());
    });
}

#[test]
fn the_summary_proposes_nothing_that_cannot_work_and_repeats_no_secret() {
    isolated(|shop| {
        set_floor(shop, "paths.read_only = ['README.md']\n");
        shop.configure("paths.read_only = ['dev.txt']\ncommands.allow = []\n");
        let script =
            "for file in README.md conf/dev.txt veilfs.toml; do echo >> $file || true; done; ls $1 $'\\e[2J' || true";
        let ran = Ran::of(shop.sandbox(&[], script).args(["bash", &token()]));
        let said = ran.err.split_once("veilfs: refused: ").unwrap().1;
        assert!(said.starts_with("open README.md; /etc/veilfs/policy.toml forbids it\n"), "{ran}");
        assert!(
            said.contains("take `dev.txt` out of paths.read_only at ") && said.contains("config.toml:1\n"),
            "{ran}"
        );
        assert!(said.contains("open veilfs.toml; only you can change it") && !said.contains('\x1b'), "{ran}");
        assert_no_secret(said);
    });
}

#[test]
fn warnings_wait_until_the_agent_has_left_the_terminal() {
    isolated(|shop| {
        shop.commit_all();
        let mut shell = Talk::shell(shop);
        let script = "cp app.yml copy.yml; git add -A; git commit -qm Copy; read; echo last\"\"-word";
        shell.send(&format!("veilfs run -- bash -c '{script}'\n"));
        let has_warned = || status(shop)["views"][0]["messages"].to_string().contains("holding a change");
        eventually("the warning shows in the status", has_warned);
        shell.send("\n");
        shell.expect("last-word");
        shell.expect("warning: git: holding a change to main");
        shell.expect("needs you: ");
        assert_eq!(shell.transcript().matches("holding a change").count(), 1);

        shell.send("veilfs mount --background . ../safe; echo is\"\"-up\n");
        shell.expect("is-up");
        shop.write("veilfs.toml", "paths.hid = []\n");
        shop.veilfs(&["status"]).fails_with("unknown key `hid`");
        shell.send("echo un\"\"mounting; veilfs unmount ../safe\n");
        shell.expect("unmounting");
        shell.expect("unknown key `hid`");
        assert_eq!(shell.transcript().matches("unknown key").count(), 1);
    });
}

#[test]
fn the_first_run_points_to_init_and_a_missing_task_says_what_comes_next() {
    isolated(|shop| {
        shop.outside("rm veilfs.toml").ok();
        assert_eq!(Agent::start(shop, &[]).end().matches("`veilfs init`").count(), 1);
        assert!(!Ran::of(&mut shop.sandbox(&[], "true")).err.contains("veilfs init"));
        shop.run("veilfs task test").fails_with("lets `veilfs init` propose some, and then runs `veilfs trust`");
    });
}
