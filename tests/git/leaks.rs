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
        let real = shop.outside("git rev-list -300 HEAD | sed s,^,refs/replace/, | xargs").ok();
        assert_eq!(shop.inside("git rev-list -300 HEAD").ok(), shop.inside(&format!("git rev-parse {real}")).ok());
        shop.inside("git log --all -p && git blame README.md").ok();
        shop.assert_all_is_well();
    });
}

#[test]
fn a_store_of_any_name_shows_no_secret() {
    let prepare = "git clone -q --bare . backup.git && mkdir old && cp -r .git old/repo
        for store in .jj .hg .svn; do mkdir $store && gzip < app.yml > $store/data; done
        git rev-parse HEAD | tee .svn/base > id.txt";
    mounted(prepare, |shop| {
        shop.outside("git clone -q --mirror . late").ok();
        shop.await_inside("ls -A . old | grep -cE '^(backup.git|repo|late|.jj|.hg|.svn)$'", "0");
        assert_eq!(shop.read_view("id.txt"), shop.real_head());
        shop.inside("git -C backup.git show main:app.yml").fails_with("backup.git");
        assert!(shop.veilfs(&["explain", "backup.git/HEAD"]).ok().contains("a git repository"));
        shop.inside("git init -q --bare own.git && git -C own.git fetch -q .. main:main && git -C own.git fsck").ok();
    });
}

#[test]
fn a_store_that_was_once_committed_is_not_in_the_history() {
    let prepare = "cp -r .git fixture && git add -A && git commit -qm Add && git rm -rq fixture && git commit -qm Drop";
    mounted(prepare, |shop| {
        let listed = shop.inside("git ls-tree -r --name-only HEAD~").ok();
        assert!(listed.contains("fixture/HEAD") && !listed.contains("fixture/objects"), "{listed}");
    });
}

#[test]
fn files_under_git_crypt_are_protected_and_git_works() {
    let encrypt = "git-crypt init && echo 'vault/** filter=git-crypt diff=git-crypt' > .gitattributes
        mkdir vault && echo 'the door opens to sesame' > vault/door.txt && git add -A && git commit -qm Vault";
    let prepare = format!("{encrypt}\necho inner >> .git/info/exclude && git init -q inner && cd inner\n{encrypt}");
    mounted(&prepare, |shop| {
        assert_eq!(shop.read_view("vault/door.txt") + &shop.read_view("inner/vault/door.txt"), "");
        shop.inside("echo > .gitattributes").fails_with("ermi");
        shop.inside("echo a >> README.md && git commit -qam Agent").ok();
        shop.await_landing();
        assert!(!shop.dump().contains("sesame") && !shop.dump().contains("GITCRYPT"));
        assert!(shop.outside("git cat-file -p HEAD:vault/door.txt").ok().contains("GITCRYPT"));
        shop.assert_all_is_well();
    });
}

#[test]
fn a_repository_that_takes_the_place_of_a_moved_project_is_not_read() {
    mounted("", |shop| {
        let other = "git init -q shop && cd shop && git commit -q --allow-empty -m Stranger";
        shop.shell(&shop.dir, &format!("mv shop moved && {other}")).ok();
        // The commit waits for a step.
        shop.inside("git commit -q --allow-empty -m Agent").ok();
        assert!(!shop.dump().contains("Stranger"));
        shop.shell(&shop.dir, "veilfs unmount safe").ok();
        assert_eq!(shop.outside("git log --all --format=%s").ok(), "Stranger\n");
    });
}

#[test]
fn a_withheld_archive_is_in_no_commit_of_the_view_and_is_never_overwritten() {
    let prepare = "gzip < README.md > data.gz && git add -A && git commit -qm Clean
        gzip < app.yml > data.gz && git commit -qam Secret";
    mounted(prepare, |shop| {
        let real = std::fs::read(shop.real.join("data.gz")).unwrap();
        assert_eq!(shop.inside("git log --format= --name-only -- data.gz").ok(), "");
        shop.assert_all_is_well();
        shop.inside(
            "git switch -q --detach HEAD~ && git switch -q main && git clean -fdq && echo a > a && git stash -qu",
        )
        .ok();
        shop.inside("echo b > b && git add -A && git commit -qm Agent").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git show --name-only --format=").ok(), "b\n");
        assert_eq!(std::fs::read(shop.real.join("data.gz")).unwrap(), real);
        shop.assert_all_is_well();
    });
}

#[test]
fn an_untracked_withheld_file_does_not_stop_git_add() {
    mounted("gzip < app.yml > old.gz && gzip < README.md > clean.gz", |shop| {
        shop.await_inside("git status --porcelain", "?? clean.gz");
        shop.outside("gzip < app.yml > dump").ok();
        shop.inside("cat dump").fails_with("Permission denied");
        shop.await_inside("git status --porcelain", "?? clean.gz");
        shop.inside("git add -A && git commit -qm Agent").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git show --name-only --format=").ok(), "clean.gz\n");
    });
}
