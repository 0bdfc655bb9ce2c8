//! The policy changes while the agent runs.

use std::fs::File;
use std::io::Read;

use crate::agent::{Agent, fetch, status};
use crate::common::{Shop, env_key, eventually, isolated, noise, token};
use crate::floor::set_floor;
use crate::harness::Sandboxed;
use crate::places::monorepo;
use crate::servers::Server;
use crate::verdict;

crate::as_both_users!(a_tightened_policy_takes_back_names_pages_and_open_files);

fn notes(shop: &Shop) -> String {
    status(shop)["views"][0]["notes"].to_string()
}

fn a_tightened_policy_takes_back_names_pages_and_open_files(shop: &mut Shop) {
    let value = noise(9, 32);
    let files =
        format!("echo plan-{value} > plan.txt; mkdir -m 777 docs; echo TICKET-4711 > docs/a; echo {value} > log");
    shop.outside(&format!("{files}; echo {value} > local.cfg")).ok();
    let mut agent = Agent::start(shop, &[]);
    let warm = "cat plan.txt docs/a log local.cfg; ls . docs; exec 5< plan.txt 6< docs/a 7>> README.md 8< local.cfg";
    assert!(agent.says(warm).contains("TICKET-4711"));

    shop.write(
        "veilfs.toml",
        "paths = { hide = ['/conf/prod/', 'plan.txt'], empty = ['local.cfg'], read_only = ['README.md'] }\n\
         redact.rules = [{ id = 'ticket', regex = 'TICKET-[0-9]+' }]\n",
    );
    // No command of the user's is needed for it.
    eventually("the file is hidden", || agent.says("ls plan.txt").contains("No such file"));
    assert_eq!(verdict(shop, ".", "plan.txt"), "hidden");
    let said =
        agent.says("ls; sh -c 'cat <&5; cat <&6; cat <&8'; cat /proc/self/fd/5 docs/a log local.cfg; echo more >&7");
    assert!(!said.contains(&value) && !said.contains("4711") && !said.contains("plan.txt"), "{said}");
    assert_eq!(agent.says("wc -c < docs/a; wc -c < local.cfg"), "12\n0");
    assert_eq!(shop.read_real("README.md"), "# Shop\n");
    assert!(agent.says("veilfs explain plan.txt").starts_with("plan.txt: hidden"));
    agent.end();
}

#[test]
fn a_mapped_file_is_taken_back_too() {
    isolated(|shop| {
        shop.write("plan.txt", "the plan\n");
        shop.mount();
        let script = r#"
import mmap, subprocess
file = open("plan.txt")
pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(pages[:8], flush=True)
open("../shop/veilfs.toml", "w").write("paths.hide = ['plan.txt', '/conf/prod/']")
subprocess.run(["veilfs", "status"], stdout=subprocess.DEVNULL, check=True)
print(pages[:8], flush=True)"#;
        let ran = shop.inside(&format!("ulimit -c 0; python3 - <<'END' || echo $?{script}\nEND"));
        assert_eq!(ran.ok(), format!("b'the plan'\n{}\n", 128 + libc::SIGBUS));
        shop.unmount();
    });
}

#[test]
fn a_loosened_policy_waits_for_trust() {
    isolated(|shop| {
        shop.write(".gitleaks.toml", "[[rules]]\nid = 'ticket'\nregex = 'TICKET-[0-9]+'\n");
        shop.write("ticket", "TICKET-4711\n");
        shop.write("veilfs.toml", "paths.hide = ['/conf/prod/']\nredact.gitleaks = '.gitleaks.toml'\n");
        let mut agent = Agent::start(shop, &[]);
        let look = "cat conf/prod/key .env app.yml ticket";
        let before = agent.says(look);

        shop.write(".gitleaks.toml", "");
        let loose = "paths.unscanned = ['app.yml']\nredact = { env_files = 'keys', gitleaks = '.gitleaks.toml' }\n";
        shop.write("veilfs.toml", loose);
        assert!(notes(shop).contains("removed from paths.hide, redact.gitleaks still applies"), "{}", notes(shop));
        assert_eq!(agent.says(look), before);
        shop.write("veilfs.toml", "[paths\n");
        shop.veilfs(&["status"]).fails_with("veilfs.toml:1");
        assert_eq!(agent.says(look), before);

        shop.write("veilfs.toml", loose);
        assert!(shop.veilfs(&["trust"]).ok().ends_with("follows the policy\n"));
        let after = agent.says(look);
        assert_eq!(after, shop.run(look).ok().trim_end(), "a view that starts now shows the same");
        assert!(["DEBUG=false", &token(), "TICKET-4711"].iter().all(|it| after.contains(it)), "{after}");
        assert!(!after.contains(&env_key()));

        agent.says("exec 5< .env");
        shop.veilfs(&["trust", "--revoke"]).ok();
        let revoked = agent.says("cat - .env app.yml <&5");
        assert!(!revoked.contains("DEBUG") && !revoked.contains(&token()), "{revoked}");
        agent.end();
    });
}

#[test]
fn a_removed_policy_holds_until_trust_and_a_rotated_key_stays_known() {
    isolated(|shop| {
        let old = noise(8, 32);
        shop.write(".env", format!("LICENCE={old}\n"));
        shop.write("log", &old);
        let mut agent = Agent::start(shop, &[]);
        shop.write(".env", "LICENCE=\n");
        shop.outside("rm veilfs.toml; veilfs status").ok();
        assert_eq!(agent.says("ls conf"), "dev.txt");
        shop.veilfs(&["trust"]).ok();
        assert_eq!(agent.says("ls conf"), "dev.txt\nprod");
        assert!(!agent.says("cat log").contains(&old));
        agent.end();
    });
}

#[test]
fn a_baseline_and_the_floor_apply_to_a_running_view() {
    isolated(|shop| {
        set_floor(shop, "");
        shop.commit_all();
        let mut agent = Agent::start(shop, &[]);
        assert!(!agent.says("cat app.yml").contains(&token()));
        shop.outside("veilfs baseline --yes app.yml; veilfs status").ok();
        assert_eq!(agent.says("cat app.yml; git show HEAD:app.yml").matches(&token()).count(), 2);
        set_floor(shop, "redact.enabled = true\n");
        eventually("the floor applies", || !agent.says("cat app.yml").contains(&token()));
        agent.end();
    });
}

#[test]
fn gits_shadow_follows_although_the_agent_keeps_git_busy() {
    isolated(|shop| {
        shop.write("plan.txt", "the plan\n");
        shop.commit_all();
        shop.mount();
        let blob = shop.inside("git rev-parse HEAD:plan.txt").ok();
        let objects = shop.inside("find .git/objects -type f ! -path '*/info/*' -size +0").ok();
        let mut open = Vec::from_iter(objects.lines().map(|it| (it, File::open(shop.view.join(it)).unwrap())));
        open.iter().for_each(|(path, _)| drop(std::fs::read(shop.view.join(path)).unwrap()));
        let busy = "while test ! -e ../done; do touch .git/busy; rm .git/busy; sleep 0.1; done";
        let mut busy = shop.command("sh").args(["-c", busy]).current_dir(&shop.view).spawn().unwrap();

        shop.write("veilfs.toml", "paths.hide = ['/conf/prod/', 'plan.txt']\n");
        eventually("git follows", || notes(shop) == "[]");
        assert_eq!(verdict(shop, ".", "plan.txt"), "hidden");
        assert_ne!(shop.inside(&format!("git cat-file -p {blob}")).code, 0);
        assert!(!shop.inside("git log -p --all").ok().contains("the plan"));
        open.retain(|(path, _)| !shop.view.join(path).exists());
        assert!(!open.is_empty());
        for (path, mut file) in open {
            assert_eq!(file.read(&mut [0; 16]).unwrap_or(0), 0, "{path} can still be read");
        }
        std::fs::write(shop.dir.join("done"), "").unwrap();
        busy.wait().unwrap();

        shop.inside("echo more >> README.md; git commit -qm More README.md").ok();
        shop.unmount();
        assert_eq!(shop.outside("git log -1 --format=%s; git show HEAD:plan.txt").ok(), "More\nthe plan\n");
    });
}

#[test]
fn explain_tells_of_a_running_view_that_shows_more() {
    isolated(|shop| {
        std::fs::write(shop.dir.join("other.toml"), "").unwrap();
        let agent = Agent::start(shop, &["--policy", "../other.toml"]);
        let ran = shop.veilfs(&["explain", "conf/prod/key"]);
        assert!(ran.err.contains("a view that starts now has it as: hidden") && !ran.out.contains("hidden"), "{ran}");
        assert_ne!(verdict(shop, ".", "conf/prod/key"), "hidden");
        agent.end();
        assert_eq!(verdict(shop, ".", "conf/prod/key"), "hidden");
    });
}

#[test]
fn hosts_follow_and_what_needs_a_new_start_is_said() {
    isolated(|shop| {
        let [one, two] = [Server::start().port, Server::start().port];
        let policy = |port, more| format!("paths.hide = ['/conf/prod/']\nnetwork.allow = ['localhost:{port}']\n{more}");
        shop.write("veilfs.toml", policy(one, ""));
        let mut agent = Agent::start(shop, &[]);
        let reaches = |agent: &mut Agent| [one, two].map(|port| agent.says(&fetch(port)).contains("hello"));
        assert_eq!(reaches(&mut agent), [true, false]);
        // The server echoes after an upgrade, so the connection stays open.
        let upgrade = "printf 'GET / HTTP/1.1\\r\\nUpgrade: websocket\\r\\n\\r\\n' >&4; head -n 1 <&4";
        assert!(agent.says(&format!("exec 4<>/dev/tcp/127.0.0.1/{one}; {upgrade}")).contains("101"));

        shop.write("veilfs.toml", policy(two, "sandbox.read = ['../home']"));
        assert!(notes(shop).contains("added to network.allow reaches the running sandbox after `veilfs trust`"));
        assert_eq!(reaches(&mut agent), [false, false]);
        agent.says("cat <&4");
        let said = shop.veilfs(&["trust"]).ok();
        assert!(said.contains("cannot take up the change to sandbox.read; start the agent again"), "{said}");
        assert_eq!(reaches(&mut agent), [false, true]);

        shop.write("veilfs.toml", "");
        assert!(shop.veilfs(&["trust"]).ok().contains("the change to network.allow; start the agent again"));
        assert_eq!(reaches(&mut agent), [false, true]);
        agent.end();
    });
}

#[test]
fn a_subdirectory_follows_the_top_and_is_trusted_from_below() {
    isolated(|shop| {
        monorepo(shop, "");
        let value = noise(11, 32);
        shop.write("apps/web/later.log", format!("{value}\n"));
        let mut agent = Agent::start(shop, &["--project", "apps/web"]);
        assert_eq!(agent.says("cat later.log"), value);
        shop.write(".env.local", format!("NEW_KEY={value}\n"));
        eventually("the top's new value is known", || agent.says("cat later.log") != value);

        shop.write("veilfs.toml", "paths.hide = ['/conf/prod/', '*.log']\n");
        eventually("the top's rule applies", || agent.says("ls") == "README.md");
        assert!(shop.outside("cd apps/web; veilfs trust").ok().contains("shop/veilfs.toml"));
        assert_eq!(agent.says("ls"), "README.md\nprivate.txt");
        agent.end();
    });
}

#[test]
fn a_further_directory_and_a_running_task_follow() {
    isolated(|shop| {
        shop.outside("mkdir ../lib; echo plan | tee ../lib/plan.txt > plan.txt").ok();
        let job = "['sh', '-c', 'cat plan.txt; until test -e go; do sleep 0.05; done; cat plan.txt .env | wc -l']";
        shop.configure(&format!("[tasks.job]\ncommand = {job}\nfiles = ['.env']\n"));
        let mut agent = Agent::start(shop, &["--also", "../lib"]);
        agent.says("veilfs task job > /tmp/job 2>&1 < /dev/null &");
        eventually("the task runs", || agent.says("cat /tmp/job ../lib/plan.txt") == "plan\nplan");
        shop.write("veilfs.toml", "paths.hide = ['/conf/prod/', 'plan.txt']\n");
        assert_eq!(status(shop)["views"][1]["subject"], "job");
        let said = agent.says("touch go; wait; ls ../lib; cat /tmp/job");
        assert!(said.starts_with("plan\ncat: plan.txt: No such file") && said.ends_with("\n2"), "{said}");
        agent.end();
    });
}
