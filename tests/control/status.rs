//! `veilfs status`.

use rustix::process::Signal;

use crate::agent::{Agent, status};
use crate::common::{Shop, eventually, isolated};

crate::as_both_users!(status_lists_the_running_views_and_what_awaits_review);

fn status_lists_the_running_views_and_what_awaits_review(shop: &mut Shop) {
    assert_eq!(shop.veilfs(&["status"]).ok(), "No view is running.\nNothing awaits review.\n");
    assert!(!shop.home.join(".local").exists());
    let mut agent = Agent::start(shop, &[]);
    shop.mount();
    agent.says("echo NEW=1 >> .env; ls conf/prod");
    assert!(agent.says("veilfs status").contains("outside the sandbox"));

    let json = status(shop);
    let [run, mount] = &json["views"].as_array().unwrap()[..] else { panic!("{json}") };
    assert_eq!((&run["kind"], &run["subject"], &run["state"]), (&"run".into(), &"bash".into(), &"running".into()));
    assert_eq!((&run["pid"], &run["run"]), (&agent.talk.child.id().into(), &shop.events()[0]["run"]));
    assert_eq!((&mount["subject"], &json["review"][0]["path"]), (&shop.view.to_str().into(), &".env".into()));
    for text in [shop.veilfs(&["status"]).ok(), shop.inside("veilfs status").ok()] {
        assert!(text.starts_with("2 views running:\n  run bash (") && text.contains(" hidden"), "{text}");
        assert!(text.contains("1 item awaiting `veilfs review`:\n") && text.ends_with(".env: edited by the agent\n"));
    }
    assert!(shop.outside("mkdir ../other; cd ../other; veilfs status").ok().starts_with("No view is running."));

    shop.unmount();
    agent.end();
    assert_eq!(shop.home.join(".local/state/veilfs/running").read_dir().unwrap().count(), 0);
}

#[test]
fn a_suspended_view_is_not_waited_for_and_a_killed_one_is_gone() {
    isolated(|shop| {
        shop.write("veilfs.toml", "paths.hide = ['README.md']\n");
        let mut agent = Agent::start(shop, &[]);
        agent.talk.signal(Signal::STOP);
        let state = format!("/proc/{}/status", agent.talk.child.id());
        eventually("it has stopped", || std::fs::read_to_string(&state).unwrap().contains("T (stopped)"));
        assert_eq!(status(shop)["views"][0]["state"], "suspended");
        shop.veilfs(&["allow", "localhost:81"]).fails_with("is suspended");
        shop.write("veilfs.toml", "");
        assert!(shop.veilfs(&["trust"]).ok().contains("gets the policy when it continues"));
        agent.talk.signal(Signal::CONT);
        eventually("the trust has arrived", || agent.says("cat README.md") == "# Shop");

        std::fs::remove_dir_all(shop.home.join(".local/state/veilfs/running")).unwrap();
        eventually("the view is listed again", || status(shop)["views"][0]["state"] == "running");
        agent.talk.signal(Signal::KILL);
        agent.talk.exit_code();
        assert_eq!(status(shop)["views"], serde_json::json!([]));
    });
}
