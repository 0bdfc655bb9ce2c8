//! Nothing secret reaches the shadow.

use crate::common::{assert_no_secret, env_key, hidden_value, isolated, noise, token};
use crate::story::mounted;

#[test]
fn history_remotes_messages_and_tags_show_no_secret() {
    let (token, key) = (token(), env_key());
    let prepare = format!(
        "git rm -q --cached .env && echo .env > .gitignore && git add .gitignore && git commit -qm 'Untrack {key}'
        git tag -a v1 -m 'Signed with {token}' && git branch 'try-{token}'
        git remote add origin https://me:{token}@example.com/shop.git
        git config http.extraHeader 'Authorization: {token}'
        echo '# {token}' >> README.md && git stash -q && git notes add -m '{token}'"
    );
    mounted(&prepare, |shop| {
        shop.inside("git show HEAD~:.env").fails_with("'.env'");
        let log = shop.inside("git log -p --all; git show v1; git branch -a; git reflog; git config --list").ok();
        assert!(log.contains("+name: shop") && log.contains("Signed with ghp_"), "{log}");
        assert_no_secret(&log);
        assert_no_secret(shop.inside("git archive HEAD~; git --no-replace-objects log -p || true").ok());
        assert!(shop.inside("git remote -v").ok().contains("origin\thttps://example.com/shop.git (fetch)"));
        assert!(!shop.dump().contains("conf/prod/key"));
        shop.assert_all_is_well();
    });
}

#[test]
fn commit_ids_are_the_real_ones() {
    mounted("echo more >> app.yml && git commit -qam Second && git tag v1", |shop| {
        for script in ["git log --format='%H %P %an %s %d'", "git blame -s README.md", "git describe --tags"] {
            assert_eq!(shop.inside(script).ok(), shop.outside(script).ok());
        }
        let short = shop.outside("git rev-parse --short HEAD~").ok();
        assert_eq!(shop.inside(&format!("git show -s --format=%s {short}")).ok(), "Open the shop\n");
        assert_eq!(shop.inside("git grep -l rotate HEAD~").ok(), "HEAD~:app.yml\n");
    });
}

#[test]
fn a_value_from_an_env_file_that_is_only_in_history_is_masked_everywhere() {
    let value = noise(20, 30);
    let prepare = format!(
        "echo OLD={value} > old.env && echo 'we once used {value} here' > notes.txt && git add -A && git commit -qm Old
        git rm -q old.env && git commit -qm 'Drop it'"
    );
    mounted(&prepare, |shop| {
        for _ in 0..2 {
            assert!(!shop.dump().contains(&value) && !shop.read_view("notes.txt").contains(&value));
            shop.inside("touch notes.txt").ok();
            shop.assert_all_is_well();
            shop.remount();
        }
    });
}

#[test]
fn a_file_that_was_moved_out_of_sight_is_not_in_history_under_its_old_name() {
    let prepare = "echo 'the door opens to sesame' > door.txt && git add -A && git commit -qm Door
        git mv door.txt conf/prod/ && git commit -qm 'Hide the door'";
    mounted(prepare, |shop| assert!(!shop.dump().contains("sesame")));
}

#[test]
fn a_new_policy_purges_the_shadow_and_keeps_the_agents_work() {
    let prepare = "echo 'the plan is acme_tango' > plan.txt && echo 'top secret' > memo.txt && git add -A && git commit -qm Plans";
    mounted(prepare, |shop| {
        shop.inside("echo step >> plan.txt && git stash -q && echo staged > new.txt && git add new.txt && git tag -am mine mine").ok();
        assert!(shop.dump().contains("acme_tango") && shop.dump().contains("top secret"));
        shop.unmount();
        let policy =
            "[paths]\nhide = ['/conf/prod/', 'memo.txt']\n[redact]\nrules = [{ id = 'acme', regex = 'acme_[a-z]+' }]\n";
        std::fs::write(shop.dir.join("strict.toml"), policy).unwrap();
        shop.mount_with(&["--policy", shop.dir.join("strict.toml").to_str().unwrap()]);
        assert!(!shop.dump().contains("acme_tango") && !shop.dump().contains("top secret"));
        shop.inside("git show mine && git stash pop && git commit -qam 'Add a step'").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git show HEAD:plan.txt HEAD:new.txt").ok(), "the plan is acme_tango\nstep\nstaged\n");
        assert_eq!(shop.outside("git status --porcelain").ok(), "");

        shop.remount();
        assert_eq!(shop.inside("git ls-files memo.txt").ok(), "memo.txt\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_value_that_becomes_known_while_mounted_leaves_the_shadow() {
    let value = noise(21, 30);
    mounted(&format!("echo 'see {value} there' > notes.txt && git add -A && git commit -qm Notes"), |shop| {
        assert!(shop.dump().contains(&value));
        shop.write("late.env", format!("LATE={value}\n"));
        shop.await_inside(&format!("git cat-file --batch-all-objects --batch | grep -ac {value}"), "0");
        assert_eq!(shop.inside("touch notes.txt && git status --porcelain").ok(), "");
    });
}

#[test]
fn what_no_redact_showed_is_gone_at_the_next_mount() {
    isolated(|shop| {
        shop.commit_all();
        shop.mount_with(&["--no-redact"]);
        assert!(shop.dump().contains(&token()) && !shop.dump().contains(&hidden_value()));
        shop.inside("echo a >> app.yml && git commit -qam One && echo b >> app.yml && git stash -q").ok();
        shop.remount();
        assert_no_secret(shop.dump());
        shop.inside("git stash pop -q && git commit -qam Two").ok();
        shop.await_landing();
        assert!(shop.read_real("app.yml").contains(&token()));
        shop.assert_all_is_well();
    });
}

#[test]
fn deep_history_arrives_in_the_background_up_to_the_limit() {
    let prepare = "for n in $(seq 400); do
            printf 'commit refs/heads/main\\ncommitter T <t@example.com> %d +0000\\ndata 1\\nx\\n' $((2000000000 + n))
            [ $n != 1 ] || echo 'from refs/heads/main^0'
            printf 'M 644 inline count\\ndata 3\\n%03d\\n' $n
        done | git fast-import --quiet && git reset -q --hard
        mkdir -p ~/.config/veilfs && printf '[git]\\nhistory = 300\\n' > ~/.config/veilfs/config.toml";
    mounted(prepare, |shop| {
        shop.await_inside("git rev-list --count HEAD", "300");
        assert_eq!(shop.inside("git rev-list -300 HEAD").ok(), shop.outside("git rev-list -300 HEAD").ok());
        shop.inside("git log --all -p && git blame README.md").ok();
        shop.assert_all_is_well();
    });
}
