//! The user hears of each file that the agent has left with a literal placeholder.

use rustix::process::Signal;

use crate::common::{Ran, Shop, isolated};
use crate::harness::Sandboxed;
use crate::mount_in_foreground;

fn listed(shop: &Shop) -> Vec<String> {
    let items: Vec<serde_json::Value> = serde_json::from_str(&shop.veilfs(&["review", "--json"]).ok()).unwrap();
    let literals = items.iter().filter(|item| item["kind"] == "placeholder");
    literals.map(|item| item["path"].as_str().unwrap().into()).collect()
}

#[test]
fn review_and_the_summary_name_each_for_as_long_as_it_holds_one() {
    isolated(|shop| {
        let script = "sed -i s/3000/4000/ app.yml; echo plain > plain; cp app.yml gone; rm gone
            mkdir a; cp app.yml a/draft; mv a/draft a/copy; mv a b; (head -c 5M /dev/zero; cat app.yml) > big";
        let said = Ran::of(&mut shop.sandbox(&[], script)).err;
        assert!(said.contains("a placeholder in 2 files: b/copy, big\n"), "{said}");
        assert_eq!(listed(shop), ["b/copy", "big"]);

        shop.outside("echo more >> big; echo mended > b/copy").ok();
        assert_eq!(listed(shop), ["big"]);
        assert!(shop.run("true").err.contains("a placeholder in 1 file: big\n"));
        shop.veilfs(&["review", "--discard", "all"]).ok();
        assert_eq!(listed(shop), ["big"]);
        shop.veilfs(&["review", "--discard", "big"]).fails_with("which takes --keep");
        shop.veilfs(&["review", "--accept", "big"]).ok();
        assert_eq!((listed(shop).len(), &*shop.run("test -s big").err), (0, ""));
    });
}

#[test]
fn a_mount_names_them_while_it_runs_when_it_ends_and_after_a_kill() {
    isolated(|shop| {
        shop.mount();
        shop.inside("cp app.yml first").ok();
        assert_eq!(listed(shop), ["first"]);
        let said = Ran::of(shop.command("veilfs").arg("unmount").arg(&shop.view)).err;
        assert!(said.contains("a placeholder in 1 file: first\n"), "{said}");

        let mut daemon = mount_in_foreground(shop);
        shop.inside("cp app.yml second").ok();
        daemon.signal(Signal::KILL);
        daemon.exit_code();
        assert_eq!(listed(shop), ["first", "second"]);
        assert!(shop.run("true").err.contains("first, second"));
    });
}

#[test]
fn the_summary_of_many_is_one_short_line() {
    isolated(|shop| {
        let said = shop.run("for n in $(seq 100); do cp app.yml copy$n; done").err;
        assert!(said.contains("in 100 files") && said.contains(" and 80 more\n"), "{said}");
        assert_eq!(listed(shop).len(), 100);
    });
}
