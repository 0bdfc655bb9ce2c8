//! Repositories as people have them.

use crate::common::{Ran, Shop, assert_no_secret, isolated, token};
use crate::story::mounted;

/// Mounts, and has each side commit on top of the other.
#[track_caller]
fn works(shop: &Shop) {
    shop.mount();
    shop.assert_all_is_well();
    shop.inside("echo 'a: 1' >> app.yml && git commit -qam Agent").ok();
    shop.await_landing();
    assert!(shop.outside("git show HEAD:./app.yml").ok().contains(&token()));
    shop.outside("echo 'b: 2' >> app.yml && git commit -qam User").ok();
    shop.await_same_head();
    shop.assert_all_is_well();
}

/// The mount succeeds, says `cause`, and has no `.git`.
#[track_caller]
fn falls_back(shop: &Shop, cause: &str) {
    let mount = Ran::of(shop.command("veilfs").args(["mount", "--background"]).arg(&shop.real).arg(&shop.view));
    assert!(mount.code == 0 && mount.err.contains(cause), "{mount}");
    assert!(!shop.view.join(".git").exists());
    assert_no_secret(shop.read_view("app.yml"));
}

/// Runs `script` in the scratch directory, with the committed shop moved to `origin`.
fn from_origin(shop: &Shop, script: &str) {
    shop.commit_all();
    shop.outside("echo two >> README.md && git commit -qam Second").ok();
    shop.shell(&shop.dir, &format!("mv shop origin\n{script}")).ok();
}

#[test]
fn empty() {
    isolated(|shop| {
        shop.outside("git init -q").ok();
        shop.mount();
        shop.inside("git switch -qc trunk && git add README.md && git commit -qm First").ok();
        shop.await_landing();
        assert_eq!(shop.outside("git ls-files && git diff --cached").ok(), "README.md\n");
        shop.assert_sound();
    });
}

#[test]
fn with_no_secret_the_agents_commit_keeps_its_id() {
    isolated(|shop| {
        shop.outside("git init -q && git add README.md && git commit -qm First").ok();
        shop.mount();
        let id =
            shop.inside("echo a >> README.md && git commit -qam Agent && git fsck --strict && git rev-parse HEAD").ok();
        shop.await_outside("git rev-parse HEAD", id.trim());
    });
}

#[test]
fn over_a_thousand_files() {
    isolated(|shop| {
        (0..1100).for_each(|n| shop.write(format!("many/{}/{n}", n % 10), n.to_string()));
        shop.commit_all();
        works(shop);
        assert_eq!(shop.inside("git grep -c . HEAD -- many | wc -l").ok(), "1100\n");
    });
}

#[test]
fn shallow() {
    isolated(|shop| {
        from_origin(shop, "git clone -q --depth 1 file://$PWD/origin shop");
        works(shop);
        assert_eq!(shop.inside("git log --format=%s").ok(), "User\nAgent\nSecond\n");
    });
}

#[test]
fn detached() {
    isolated(|shop| {
        shop.commit_all();
        shop.outside("git switch -q --detach").ok();
        works(shop);
        assert_eq!(shop.outside("git rev-list --count main").ok(), "1\n");
    });
}

#[test]
fn sha256() {
    isolated(|shop| {
        shop.outside("git init -q --object-format=sha256").ok();
        shop.commit_all();
        works(shop);
    });
}

#[test]
fn split_index_and_crlf() {
    isolated(|shop| {
        shop.outside("sed -i 's/$/\\r/' app.yml && git init -q && git config core.autocrlf true && git config core.splitIndex true").ok();
        shop.commit_all();
        works(shop);
        assert!(!shop.outside("git cat-file -p HEAD:app.yml").ok().contains('\r'));
    });
}

#[test]
fn an_added_work_tree_whose_git_is_a_file() {
    isolated(|shop| {
        from_origin(shop, "git -C origin worktree add -q ../shop");
        works(shop);
        shop.inside("git branch -f main HEAD").ok();
        shop.await_held("checked out in another work tree");
    });
}

#[test]
fn a_subdirectory_of_a_repository() {
    isolated(|shop| {
        let top = "printf '/*\\n!/shop\\n!/.gitignore\\n!/other\\n/shop/out/\\n' > .gitignore && echo 'of the neighbour' > other
            mkdir shop/out && touch shop/out/built && git init -q && git add -A && git commit -qm All
            git switch -qc wide && echo more >> other && git commit -qam Wide && git switch -q main";
        shop.shell(&shop.dir, top).ok();
        works(shop);
        assert!(!shop.dump().contains("of the neighbour"));
        assert_eq!(shop.outside("git show HEAD:other").ok(), "of the neighbour\n");
        shop.inside("git switch -q wide").ok();
        shop.await_held("other, which is outside the project");
    });
}

#[test]
fn an_ordinary_user() {
    isolated(|shop| {
        shop.commit_all();
        shop.become_ordinary_user();
        let script = "git status --porcelain && echo a >> app.yml && git commit -qam Agent";
        assert_eq!(shop.veilfs(&["run", "--", "sh", "-c", script]).ok(), "");
        assert_eq!(shop.outside("git status --porcelain && git log -1 --format='%an: %s'").ok(), "Test: Agent\n");
        shop.assert_sound();
    });
}

#[test]
fn root_serves_another_users_project_and_leaves_it_theirs() {
    isolated(|shop| {
        shop.commit_all();
        shop.become_ordinary_user();
        // Tests that root did not start have a single user id, and then check only that this changes nothing.
        let mut mount = std::process::Command::new("veilfs");
        mount.env("XDG_STATE_HOME", shop.dir.join("root")).args(["mount", "--background", "--allow-other"]);
        Ran::of(mount.arg(&shop.real).arg(&shop.view)).ok();
        shop.outside("echo u >> app.yml && git commit -qam User").ok();
        shop.await_same_head();
        shop.inside("git switch -qc topic/a && echo a >> app.yml && git commit -qam Agent").ok();
        shop.await_landing();
        shop.await_same_head();
        let foreign = "find .git ! -user $(id -u)";
        assert_eq!(shop.outside(foreign).ok() + &shop.inside(foreign).ok(), "");
        shop.assert_all_is_well();
    });
}

#[test]
fn reftable() {
    isolated(|shop| {
        // Git has had this format since 2.45. An older one ignores the variable, and the test repeats the plain case.
        shop.outside("GIT_DEFAULT_REF_FORMAT=reftable git init -q").ok();
        shop.commit_all();
        works(shop);
    });
}

#[test]
fn another_filter_falls_back() {
    isolated(|shop| {
        shop.write(".gitattributes", "*.txt filter=strip\n");
        shop.commit_all();
        shop.outside("git config filter.strip.clean cat").ok();
        falls_back(shop, "the strip filter");
    });
}

#[test]
fn lfs() {
    isolated(|shop| {
        shop.write("big.bin", "one\n");
        shop.write("dump.bin", format!("token: {}\n", token()));
        shop.outside("git lfs install && git init -q && git lfs track '*.bin'").ok();
        from_origin(
            shop,
            "git clone -q --bare origin up.git && git -C origin lfs push --all file://$PWD/up.git; git clone -q file://$PWD/up.git shop",
        );
        shop.set_policy("[git]\npush = ['main']\n");
        shop.outside("echo two > big.bin && git commit -qam Two").ok();
        works(shop);
        shop.inside(
            "touch *.bin && git restore -s HEAD~3 big.bin && grep one big.bin && echo new | tee -a big.bin dump.bin",
        )
        .ok();
        shop.inside("git commit -qam Large && git push -q origin main").ok();
        shop.inside("rm dump.bin && git restore dump.bin && git switch -q --detach HEAD~ && git switch -q main").ok();
        shop.await_landing();
        let expected = format!("one\nnew\ntoken: {}\nnew\n", token());
        assert_eq!(shop.outside("cat big.bin dump.bin").ok(), expected);
        assert_eq!(
            shop.outside("git clone -q file://$PWD/../up.git ../copy && cd ../copy && cat big.bin dump.bin").ok(),
            expected
        );
        assert!(shop.outside("git cat-file -p HEAD:big.bin").ok().starts_with("version https://git-lfs"));
        shop.assert_all_is_well();
    });
}

const PARTIAL: &str =
    "git -C origin config uploadpack.allowFilter true && git clone -q --filter=blob:none file://$PWD/origin shop";
const UPSTREAM_COMMITS: &str =
    "cd ../origin && for n in 1 2; do echo $n | tee -a README.md >> conf/dev.txt; git commit -qam Up$n; done";

#[test]
fn a_partial_clone_ends_where_its_files_do() {
    isolated(|shop| {
        from_origin(shop, PARTIAL);
        shop.mount();
        assert_eq!(shop.inside("git log --format=%s").ok(), "Second\n");
        shop.inside("echo a >> app.yml && git commit -qam Agent").ok();
        shop.outside(UPSTREAM_COMMITS).ok();
        shop.inside("git pull -q --no-rebase --no-edit && git log -p").ok();
        shop.await_landing_of_head();
        assert_eq!(shop.read_real("conf/dev.txt"), "dev\n1\n2\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_sparse_checkout_keeps_its_absent_files() {
    works_sparsely("git clone -q origin shop && git -C shop sparse-checkout set docs");
}

#[test]
fn a_sparse_partial_clone() {
    works_sparsely(&PARTIAL.replace("--filter", "--sparse --filter"));
}

fn works_sparsely(clone: &str) {
    isolated(|shop| {
        from_origin(shop, clone);
        works(shop);
        shop.outside(UPSTREAM_COMMITS).ok();
        shop.inside("git pull -q --no-rebase --no-edit").ok();
        shop.await_landing_of_head();
        assert!(!shop.real.join("conf").exists());
        assert_eq!(shop.outside("git show HEAD:conf/dev.txt").ok(), "dev\n1\n2\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_broken_repository_falls_back() {
    isolated(|shop| {
        shop.write(".git", "gitdir: /nowhere\n");
        falls_back(shop, "not a git repository");
    });
}

#[test]
fn hidden_mode_turns_it_all_off_even_after_a_shadow_was_made() {
    mounted("", |shop| {
        shop.write("veilfs.toml", "[git]\nmode = \"hidden\"\n");
        shop.remount();
        shop.inside("git status").fails_with("not a git repository");
        assert!(!shop.view.join(".git").exists());
    });
}

#[test]
fn the_agent_makes_repositories_of_its_own() {
    mounted("git init -q ../upstream && git -C ../upstream commit -q --allow-empty -m Upstream", |shop| {
        shop.inside("git init -q new && git -C new commit -q --allow-empty -m New && git clone -q ../upstream copy")
            .ok();
        shop.remount();
        assert_eq!(shop.inside("git -C new log --format=%s && git -C copy log --format=%s").ok(), "New\nUpstream\n");
        assert!(!shop.real.join("new/.git").exists() && !shop.real.join("copy/.git").exists());
    });
}

#[test]
fn a_project_that_the_agent_made_look_like_a_bare_repository_is_none() {
    isolated(|shop| {
        shop.mount();
        shop.inside("git init -q --bare . && git init -q . && git add README.md && git commit -qm Own").ok();
        shop.remount();
        assert_eq!(shop.inside("git log --format=%s").ok(), "Own\n");
    });
}
