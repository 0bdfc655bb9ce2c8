//! The shadow repository that a release left: its held commit, its stash and its history carry on.

use crate::common::Shop;
use crate::upgrade::{Upgrade, after_each_release};

crate::as_both_users!(
    the_held_commit_is_accepted_by_its_old_id,
    the_old_id_outlasts_a_session,
    the_agents_work_outlasts_a_session_and_a_rebuild,
    the_agent_can_still_rewrite_its_own_landed_commit,
    what_the_user_unstages_is_unstaged_in_the_view,
);

const SUBJECTS: &str = "git log --format=%s";
const WITH_THE_HELD_COMMIT: &str = "Add local settings\nChange the port\nOpen the shop\n";

/// Checks that the real history has the real values and the protected files, and that the shadow has no secret.
#[track_caller]
fn assert_landed(upgrade: &Upgrade) {
    assert_eq!(upgrade.user(SUBJECTS).ok(), WITH_THE_HELD_COMMIT);
    upgrade.assert_real("<(git show HEAD:local.yml)", "token: $UNCOMMITTED_TOKEN\n");
    assert_eq!(upgrade.user("git fsck --strict --no-dangling; git diff --name-only HEAD~ HEAD").ok(), "local.yml\n");
    assert_eq!(upgrade.agent(SUBJECTS).ok(), WITH_THE_HELD_COMMIT);
    upgrade.agent("git --no-replace-objects cat-file --batch-all-objects --batch").ok();
    assert!(!upgrade.pending().contains(&"commits main".into()));
}

fn the_held_commit_is_accepted_by_its_old_id(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        upgrade.user(&format!("veilfs review --accept {}", upgrade.old_id("main"))).ok();
        assert_landed(upgrade);

        upgrade.agent("sed -i s/4000/5000/ app.yml; git commit -qm 'Change it again' app.yml").ok();
        upgrade.assert_real("<(git show HEAD:app.yml)", "name: shop\ntoken: $TOKEN\nport: 5000\n");
    });
}

fn the_old_id_outlasts_a_session(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        upgrade.agent("true").ok();
        upgrade.user(&format!("veilfs review --accept {}", upgrade.old_id("main"))).ok();
        assert_landed(upgrade);
    });
}

fn the_agents_work_outlasts_a_session_and_a_rebuild(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        let assert_whole = || {
            assert_eq!(upgrade.agent(SUBJECTS).ok(), WITH_THE_HELD_COMMIT);
            // The release showed real ids. Each still resolves, and leads to the commit that is now in its place.
            let twins = "while read -r id _; do git log -1 --format='%H %s' refs/replace/$id; done";
            let expected = upgrade.agent(&format!("{twins} <<< '{}'", upgrade.seen("log").trim_end())).ok();
            assert_eq!(upgrade.agent("git log --format='%H %s' HEAD~").ok(), expected);
            assert_eq!(upgrade.agent("git show HEAD:app.yml").ok(), upgrade.seen("app.yml"));
            assert_eq!(upgrade.agent("git show stash:README.md").ok(), "# Shop\nunfinished\n");
            assert_eq!(upgrade.user(SUBJECTS).ok(), "Change the port\nOpen the shop\n");
        };
        assert_whole();
        // A new known value makes veilfs rebuild the shadow.
        upgrade.user("echo \"API_SECRET=$(noise new)\" > .env.local").ok();
        assert_whole();
        upgrade.user("veilfs review --accept main").ok();
        assert_landed(upgrade);
    });
}

fn the_agent_can_still_rewrite_its_own_landed_commit(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        // Only the stored journal tells that the landed commit is the agent's, and not the user's.
        upgrade.agent("git reset -q HEAD~; git commit -q --amend -m 'Move to port 4000'").ok();
        assert_eq!(upgrade.user(SUBJECTS).ok(), "Move to port 4000\nOpen the shop\n");
        upgrade.assert_real("<(git show HEAD:app.yml)", "name: shop\ntoken: $TOKEN\nport: 4000\n");
        assert!(!upgrade.pending().contains(&"commits main".into()));
    });
}

fn what_the_user_unstages_is_unstaged_in_the_view(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        // Only the stored copy of the real index tells that the user staged note.txt, and not the agent.
        upgrade.user("git rm -q --cached note.txt; git add receipt.txt; veilfs review --accept main").ok();
        assert_eq!(upgrade.agent("git diff --cached --name-only").ok(), "receipt.txt\n");
    });
}
