//! What a release stored is still used: the store, private copies, trust, pins, the audit log and synced files.

use crate::common::Shop;
use crate::upgrade::{after_each_release, values};

crate::as_both_users!(
    placeholders_are_the_same_and_still_restore,
    a_weak_password_with_no_context_stays_masked,
    a_tasks_secret_stays_known,
    values_that_left_are_restored_by_their_old_ids,
    private_copies_are_shown_and_settled_by_their_old_ids,
    trust_holds_until_the_policy_changes,
    pinned_files_are_still_approved_until_they_change,
    the_audit_chain_verifies_and_goes_on,
    the_private_home_and_its_synced_file_carry_on,
);

fn placeholders_are_the_same_and_still_restore(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        for file in ["app.yml", "untouched.yml"] {
            assert!(upgrade.seen(file).contains("REDACTED"));
            assert_eq!(upgrade.agent(&format!("cat {file}")).ok(), upgrade.seen(file));
        }
        // The agent wrote this password itself, so it is not masked.
        assert_eq!(upgrade.agent("cat fixture.yml").ok(), upgrade.seen("fixture.yml"));
        upgrade.assert_real("fixture.yml", &upgrade.seen("fixture.yml"));

        // With the real file gone, only the store knows the value and this path's right to it.
        upgrade.user("rm app.yml").ok();
        let remembered = upgrade.seen("app.yml").replace("4000", "5000");
        upgrade.agent(&format!("printf %s '{remembered}' | tee app.yml > copy.yml")).ok();
        upgrade.assert_real("app.yml", "name: shop\ntoken: $TOKEN\nport: 5000\n");
        upgrade.assert_real("copy.yml", &remembered);
    });
}

fn a_weak_password_with_no_context_stays_masked(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        upgrade.assert_real("db.yml", "host: db\n$WEAK\nport: 5432\n");
        assert_eq!(upgrade.agent("cat db.yml").ok(), upgrade.seen("db.yml"));
        upgrade.user("echo '# edited outside' >> db.yml").ok();
        assert_eq!(upgrade.agent("cat db.yml").ok(), upgrade.seen("db.yml") + "# edited outside\n");
        upgrade.agent("sed -i '2s/^/word: /' db.yml; cat db.yml").ok();
        upgrade.assert_real("db.yml", "host: db\nword: $WEAK\nport: 5432\n# edited outside\n");
    });
}

fn a_tasks_secret_stays_known(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        assert_eq!(upgrade.agent("cat receipt.txt").ok(), upgrade.seen("receipt.txt"));
        upgrade.user("echo \"found $TASK_VALUE again\" > later.txt").ok();
        assert!(upgrade.agent("cat later.txt").ok().contains("REDACTED"));
    });
}

fn values_that_left_are_restored_by_their_old_ids(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        assert_eq!(upgrade.pending(), ["commits main", "edit .env", "edit .envrc", "value ci.yml", "value old.yml"]);
        upgrade.agent("true").ok();
        upgrade
            .user(&format!("veilfs review --restore {} {}", upgrade.old_id("ci.yml"), upgrade.old_id("old.yml")))
            .ok();
        upgrade.assert_real("ci.yml", "name: ci\ntoken: $REMOVED_TOKEN\njobs: 2\n");
        upgrade.assert_real("old.yml", "name: old\ntoken: $DELETED_TOKEN\n");
        assert_eq!(upgrade.pending(), ["commits main", "edit .env", "edit .envrc"]);
    });
}

fn private_copies_are_shown_and_settled_by_their_old_ids(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        assert_eq!(upgrade.agent("cat .env .envrc").ok(), upgrade.seen(".env") + "use nix\n");
        // Only the note of what the agent was first shown tells that its URL line is no edit.
        upgrade.user("sed -i s/@db/@db2/ .env").ok();
        let (env, envrc) = (upgrade.old_id(".env"), upgrade.old_id(".envrc"));
        upgrade.user(&format!("veilfs review --accept {env} --discard {envrc}; test ! -e .envrc")).ok();
        upgrade
            .assert_real(".env", "STRIPE_KEY=$ENV_KEY\nURL=postgres://app:$ENV_WEAK@db2/shop\nDEBUG=true\nCACHE=on\n");
        assert_eq!(upgrade.pending(), ["commits main", "value ci.yml", "value old.yml"]);
    });
}

fn trust_holds_until_the_policy_changes(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        let tasks = || values(&upgrade.user("veilfs task --json").ok())[0]["tasks"].as_array().unwrap().len();
        assert_eq!(tasks(), 2);
        upgrade.user("printf '[tasks.new]\\ncommand = [\"true\"]\\n' >> veilfs.toml").ok();
        upgrade.user("veilfs task new").fails_with("veilfs trust");
    });
}

fn pinned_files_are_still_approved_until_they_change(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        assert_eq!(upgrade.agent("veilfs task check").ok(), "checked\n");
        let refused = upgrade.agent("echo 'echo changed' > scripts/check.sh; veilfs task check");
        assert_eq!(refused.fails_with("scripts/check.sh").out, "");
        assert_eq!(upgrade.agent("echo 'echo checked' > scripts/check.sh; veilfs task check").ok(), "checked\n");
    });
}

fn the_audit_chain_verifies_and_goes_on(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        let (old_events, old_check) = (&upgrade.printed["audit.json"], &upgrade.printed["audit-check.json"][0]);
        upgrade.agent("test ! -e conf/prod").ok();
        let events = values(&upgrade.user("veilfs audit --json").ok());
        let (old, new) = events.split_at(old_events.len());
        assert_eq!(old, old_events);
        assert!(new.iter().any(|event| event["action"] == "hidden" && event["path"] == "conf/prod"), "{new:?}");

        let anchor = old_check["head"].as_str().unwrap();
        let check = values(&upgrade.user(&format!("veilfs audit --check --json --anchor {anchor}")).ok()).remove(0);
        assert!(check["intact"] == true && check["anchor_found"] == true && check["events"] == events.len(), "{check}");
    });
}

fn the_private_home_and_its_synced_file_carry_on(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        // The private copy is the newer file. Only the record of the last sync tells that it has not changed.
        upgrade.user("echo 3 > ~/.robot.json; touch -d 2001-01-01 ~/.robot.json").ok();
        assert_eq!(upgrade.agent("cat ~/memory ~/.robot.json; echo 4 > ~/.robot.json").ok(), "remember\n3\n");
        upgrade.assert_real("~/.robot.json", "4\n");
    });
}
