//! Known values are there before the first read, and stay complete when files cannot be watched or read.

use crate::assert_masked;
use crate::common::{Shop, env_key, eventually, isolated, noise};

#[test]
fn the_end_of_a_large_protected_file_gives_values_too() {
    isolated(|shop| {
        let [first, second] = [30, 31].map(|seed| noise(seed, 30));
        let padding = "# nothing here\n".repeat(150_000);
        shop.write(".env", format!("{padding}LATE_KEY={first}\n"));
        shop.write("conf/prod/all.yml", format!("{padding}token: {second}\n"));
        shop.write("out.txt", format!("{first} {second}\n"));
        shop.mount();
        assert_masked(shop, "out.txt", &first);
        assert_masked(shop, "out.txt", &second);
    });
}

#[test]
fn a_change_while_descriptors_are_exhausted_is_learnt_afterwards() {
    isolated(|shop| {
        let [changed, new] = [32, 33].map(|seed| noise(seed, 30));
        shop.outside("ulimit -n 80; veilfs mount --background . ../safe").ok();
        let open = || std::fs::File::open(shop.view.join("README.md")).ok();
        let held: Vec<_> = std::iter::from_fn(open).take(100).collect();
        assert!(held.len() < 80);
        shop.write(".env", format!("API_KEY={changed}\n"));
        shop.write("svc/.env", format!("API_KEY={new}\n"));
        shop.write("out.txt", format!("{changed} {new}\n"));
        // An open acts on the events so far.
        assert!(open().is_none());
        drop(held);
        eventually("files open again", || std::fs::read(shop.view.join("out.txt")).is_ok());
        assert_masked(shop, "out.txt", &changed);
        assert_masked(shop, "out.txt", &new);
    });
}

/// Serves the project from another filesystem, which `script` mounts on it.
fn without_events(shop: &Shop, script: &str) {
    shop.shell(&shop.dir, &format!("mv shop lower; mkdir shop; {script}")).ok();
    shop.mount();
    let value = noise(34, 30);
    shop.write("svc/deep/.env", format!("API_KEY={value}\n"));
    shop.write("out.txt", format!("{value}\n"));
    assert_masked(shop, "out.txt", &value);

    shop.outside("mv .env old.txt; mv svc/deep/.env svc/old.txt").ok();
    assert_eq!((shop.read_view("old.txt"), shop.read_view("svc/old.txt")), (String::new(), String::new()));
    assert!(shop.read_real("old.txt").contains(&env_key()));
}

#[test]
fn new_and_renamed_files_are_followed_on_overlayfs() {
    isolated(|shop| {
        let options = "lowerdir=lower,upperdir=upper,workdir=work";
        without_events(shop, &format!("mkdir upper work; mount -t overlay -o {options} none shop"));
    });
}

#[test]
fn new_and_renamed_files_are_followed_on_bindfs() {
    isolated(|shop| without_events(shop, "bindfs --no-allow-other lower shop"));
}

#[test]
fn a_value_of_the_policys_secrets_is_masked_in_git_from_the_start() {
    isolated(|shop| {
        let value = noise(35, 30);
        std::fs::write(shop.home.join("keys.env"), format!("CRM={value}\n")).unwrap();
        shop.write("veilfs.toml", "[secrets]\nCRM = { dotenv = \"~/keys.env\" }\n");
        shop.write("notes.txt", format!("{value}\n"));
        shop.commit_all();
        shop.veilfs(&["trust"]).ok();
        for _ in 0..2 {
            let shown = shop.veilfs(&["run", "--", "git", "show", "HEAD:notes.txt"]).ok();
            assert!(shown.len() == 31 && !shown.contains(&value), "{shown}");
        }
        shop.mount();
        assert_masked(shop, "notes.txt", &value);
    });
}
