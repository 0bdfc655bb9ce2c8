//! `veilfs allow`.

use crate::agent::{Agent, fetch, status};
use crate::common::{Shop, assert_no_secret, isolated};
use crate::floor::set_floor;
use crate::harness::Sandboxed;
use crate::servers::Server;

crate::as_both_users!(a_host_is_in_reach_until_the_sandbox_ends, a_path_is_shared_until_the_sandbox_ends);

fn a_host_is_in_reach_until_the_sandbox_ends(shop: &mut Shop) {
    let port = Server::start().port;
    let host = format!("localhost:{port}");
    shop.configure("network.allow = []\n");
    shop.veilfs(&["allow", &host]).fails_with("no sandbox is running");
    let (mut agent, mut other) = (Agent::start(shop, &[]), Agent::start(shop, &[]));
    assert!(agent.says(&format!("veilfs allow {host}")).contains("outside the sandbox"));
    shop.veilfs(&["allow", &host]).fails_with("choose one with --run");
    assert!(!agent.says(&fetch(port)).contains("hello"));

    let id = status(shop)["views"][0]["run"].as_str().unwrap().to_owned();
    assert!(shop.veilfs(&["allow", "--run", &id, &host]).ok().ends_with(&format!("can reach {host} until it ends\n")));
    shop.write("veilfs.toml", "paths.hide = ['/conf/', '/conf/prod/']\n");
    assert_eq!(status(shop)["views"][0]["allowed"][0], host);
    assert!(agent.says(&fetch(port)).contains("hello") && !other.says(&fetch(port)).contains("hello"));
    agent.end();
    other.end();
    assert_ne!(shop.run(&fetch(port)).code, 0);
}

fn a_path_is_shared_until_the_sandbox_ends(shop: &mut Shop) {
    shop.write_home("data/table", "rows\n");
    shop.write_home("one file", "line\n");
    shop.write_home(".config/tool/settings", "plain\n");
    shop.write_home(".config/gcloud/credentials.db", "login\n");
    shop.configure("");
    let mut agent = Agent::start(shop, &[]);
    // What the agent has put in the way leads the mount nowhere else.
    agent.says("ln -s $PWD/conf ~/data");
    for path in ["../home/data", "~/one file", "~/.config"] {
        assert!(shop.veilfs(&["allow", path]).ok().contains("can read"));
    }
    assert_eq!(agent.says("cat ~/data/table ~/'one file' ~/.config/tool/*; ls conf"), "rows\nline\nplain\ndev.txt");
    assert_eq!(agent.says("find ~/.config -type f ! -name settings"), "");
    assert!(agent.says("touch ~/data/new").contains("Read-only"));

    shop.veilfs(&["allow", "--write", "~/data"]).ok();
    assert_eq!(agent.says("echo new > ~/data/new"), "");
    assert!(shop.home.join("data/new").exists());
    assert!(agent.says("touch /new").contains("Read-only"));
    agent.end();
    shop.run("test ! -e ~/data/table").ok();
}

#[test]
fn a_path_outside_the_home_can_be_read() {
    isolated(|shop| {
        shop.shell(&shop.dir, "mount -t tmpfs none /mnt; mkdir -p /mnt/sets/one; echo rows > /mnt/sets/one/table").ok();
        let mut agent = Agent::start(shop, &[]);
        shop.veilfs(&["allow", "/mnt/sets/one"]).ok();
        assert_eq!(agent.says("cat /mnt/sets/one/table"), "rows");
        assert!(agent.says("mkdir /mnt/sets/two").contains("Read-only"));
        // Whether it can be written depends on the kernel's Landlock, and the answer must be true either way.
        let is_allowed = shop.veilfs(&["allow", "--write", "/mnt/sets/one"]).code == 0;
        assert_eq!(agent.says("touch /mnt/sets/one/new").is_empty(), is_allowed);
        agent.end();
    });
}

#[test]
fn nothing_opens_the_project_the_state_or_the_users_programs() {
    isolated(|shop| {
        shop.write_home("out/.keep", "");
        shop.write_home("private/notes", "");
        let mut agent = Agent::start(shop, &["--write", "~/out"]);
        agent.says("ln -s ~/private ~/out/link");
        for (path, why) in [
            ("./.env", "it is in the project"),
            ("..", "the sandbox has its own"),
            ("~", "the sandbox has its own"),
            ("/", "the sandbox has its own"),
            ("~/.local/state/veilfs", "veilfs's own files"),
            ("~/out/link", "an agent could have made a link"),
            ("~/missing", "No such file"),
            ("README.md", "could be a host or a path"),
            ("https://localhost/simple", "write the host alone"),
        ] {
            shop.veilfs(&["allow", path]).fails_with(why);
        }
        shop.veilfs(&["allow", "--write", "../bin"]).fails_with("veilfs runs programs from there");
        shop.outside("unshare --pid --fork veilfs allow ~/private").fails_with("outside any sandbox");
        shop.veilfs(&["allow", "~/.local"]).ok();
        assert_eq!(agent.says("ls ~/.local/state/veilfs; test ! -e ~/private/notes || echo found"), "");
        assert_no_secret(agent.says("cat .env app.yml conf/prod/key"));
        agent.end();
    });
}

#[test]
fn the_floor_holds() {
    isolated(|shop| {
        let [listed, other] = [Server::start().port, Server::start().port];
        set_floor(shop, &format!("network.allow = ['localhost:{listed}']\nsandbox.read = []\n"));
        shop.configure(&format!("network.allow = []\nagents.mine.hosts = ['localhost:{other}']\n"));
        let mut agent = Agent::start(shop, &["--agent", "mine"]);
        shop.veilfs(&["allow", &format!("localhost:{other}")]).fails_with("/etc/veilfs/policy.toml does not allow");
        shop.veilfs(&["allow", "../bin"]).fails_with("/etc/veilfs/policy.toml does not allow");
        assert!(!agent.says(&fetch(other)).contains("hello"));
        shop.veilfs(&["allow", &format!("localhost:{listed}")]).ok();
        assert_eq!([listed, other].map(|port| agent.says(&fetch(port)).contains("hello")), [true, false]);
        agent.end();
    });
}
