//! Nothing that the agent puts in the shadow or the work tree makes veilfs run, read or write anything outside.

use crate::common::{Shop, assert_no_secret, isolated};
use crate::story::mounted;

/// Makes a script that leaves `ran` in the scratch directory, and returns its path.
fn tripwire(shop: &Shop) -> String {
    let script = shop.dir.join("tripwire").display().to_string();
    shop.outside(&format!(
        "printf '#!/bin/sh\\ntouch {}/ran\\ncat\\n' > {script} && chmod +x {script}",
        shop.dir.display()
    ))
    .ok();
    script
}

/// Moves the branch to a commit whose tree has one more entry, which git's own commands would refuse.
fn commit_entry(mode: &str, name: &str, id: &str) -> String {
    format!(
        "blob=$(echo x | git hash-object -w --stdin); sub=$(printf '100644 blob %s\\tx\\n' $blob | git mktree)
        tree=$( (git cat-file tree HEAD^{{tree}}; printf '{mode} {name}\\0'; printf $(echo {id} | sed 's/../\\\\x&/g')) |
            git hash-object -w -t tree --literally --stdin)
        git commit-tree -p HEAD -m Crafted $tree > .git/next && mv .git/next .git/refs/heads/main"
    )
}

#[test]
fn hooks_and_config_in_the_shadow_never_run_and_never_reach_the_project() {
    mounted("", |shop| {
        let (wire, settings) = (tripwire(shop), "cat .git/config; ls .git/hooks");
        let before = shop.outside(settings).ok();
        shop.inside(&format!(
            "echo a >> README.md && git commit -qam Edit
            for hook in reference-transaction post-index-change post-commit; do cp {wire} .git/hooks/$hook; done
            git config core.fsmonitor {wire} && mkfifo ../pipe && git config --add include.path {}/pipe",
            shop.dir.display()
        ))
        .ok();
        shop.await_outside("git log -1 --format=%s", "Edit");
        shop.outside("echo b >> README.md && git commit -qam User").ok();
        shop.remount();
        let twin = format!("{} refs/replace/{}", shop.read_view(".git/refs/heads/main").trim(), shop.real_head());
        assert!(shop.read_view(".git/packed-refs").contains(&twin));
        assert!(!shop.dir.join("ran").exists());
        assert_eq!(shop.outside(settings).ok(), before);
    });
}

#[test]
fn landing_runs_none_of_the_users_hooks_or_filters() {
    mounted("", |shop| {
        let wire = tripwire(shop);
        shop.outside(&format!(
            "touch -d '1 hour' README.md && git add README.md && git config filter.mine.clean {wire} && git config core.fsmonitor {wire}
            for hook in reference-transaction post-index-change; do cp {wire} .git/hooks/$hook; done"
        ))
        .ok();
        shop.inside("echo '* filter=mine' > .gitattributes && git add .gitattributes && git commit -qm Attributes")
            .ok();
        shop.unmount();
        assert!(!shop.dir.join("ran").exists());
        assert_eq!(shop.outside("git log -1 --format=%s").ok(), "Attributes\n");
    });
}

#[test]
fn a_program_in_the_project_is_not_run_from_the_users_path() {
    mounted("", |shop| {
        let wire = tripwire(shop);
        shop.inside(&format!("mkdir bin && for name in git mv; do cp {wire} bin/$name; done")).ok();
        shop.unmount();
        shop.outside("echo a >> README.md && git commit -qam User && PATH=$PWD/bin:bin:$PATH veilfs mount --background . ../safe").ok();
        shop.await_same_head();
        assert!(!shop.dir.join("ran").exists());
    });
}

#[test]
fn alternates_and_links_do_not_fetch_real_objects() {
    mounted("", |shop| {
        let id = shop.outside("git rev-parse HEAD:.env").ok().trim().to_owned();
        let (objects, loose) =
            (shop.real.join(".git/objects").display().to_string(), format!("{}/{}", &id[..2], &id[2..]));
        shop.inside(&format!("{}\necho {objects} > .git/objects/info/alternates", commit_entry("100644", "z", &id)))
            .ok();
        let held = shop.await_held("is missing");
        shop.veilfs(&["review", "--accept", &held]).fails_with("is missing");
        shop.inside(&format!(
            "rm .git/objects/info/alternates; mkdir -p .git/objects/{}; ln -s {objects}/{loose} .git/objects/{loose}",
            &id[..2]
        ))
        .ok();
        shop.veilfs(&["review", "--accept", &held]).fails_with("symlink");
        assert_eq!(shop.outside("git rev-list --count --all").ok(), "1\n");
        shop.inside(&format!("rm .git/objects/{loose}")).ok();
        assert_no_secret(shop.dump());
    });
}

#[test]
fn trees_that_would_escape_a_checkout_never_land() {
    mounted("", |shop| {
        for (mode, name, id, reason) in [
            ("40000", "..", "$sub", "cannot check out safely"),
            ("40000", ".git", "$sub", "cannot check out safely"),
            ("40000", ".GIT", "$sub", "cannot check out safely"),
            ("40000", "git~1", "$sub", "unpack-objects failed"),
            ("120000", ".gitmodules", "$blob", "unpack-objects failed"),
            ("100644", "conf/prod/key", "$blob", "bad or repeated name"),
            ("100644", "README.md", "$blob", "bad or repeated name"),
            ("100644", "z", "$sub", "has another type"),
        ] {
            shop.inside(&commit_entry(mode, name, id)).ok();
            let held = shop.await_held(reason);
            shop.veilfs(&["review", "--accept", &held]).fails_with(reason);
            shop.reject(&held);
            shop.await_same_head();
        }
        assert_eq!(shop.outside("git rev-list --count --all").ok(), "1\n");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_tree_of_a_billion_paths_is_refused() {
    mounted("", |shop| {
        shop.inside(
            "entry=\"100644 blob $(echo x | git hash-object -w --stdin)\"
            for level in $(seq 300); do tree=$(printf \"$entry\\t%s\\n\" a b | git mktree); entry=\"40000 tree $tree\"; done
            git branch bomb $(git commit-tree -m Bomb $tree)",
        )
        .ok();
        shop.await_held("2 million paths or 256 levels");
    });
}

#[test]
fn symlinks_in_the_shadow_do_not_redirect_veilfs() {
    mounted("mkdir ../victim && echo mine > ../victim/file", |shop| {
        let victim = shop.dir.join("victim").display().to_string();
        for (path, target) in [
            ("index", "/file"),
            ("packed-refs", "/file"),
            ("info", ""),
            ("logs", ""),
            ("refs/heads", ""),
            ("objects/pack", ""),
            ("objects", ""),
        ] {
            shop.inside(&format!("rm -rf .git/{path} && ln -s {victim}{target} .git/{path}")).ok();
            shop.outside("date +%N >> app.yml && git commit -qam User").ok();
            shop.remount();
            assert_eq!(shop.shell(&shop.dir, "ls victim; cat victim/file").ok(), "file\nmine\n", "{path}");
            shop.await_same_head();
            shop.assert_all_is_well();
        }
    });
}

#[test]
fn removing_the_shadow_deletes_nothing_real_and_it_comes_back() {
    mounted("git branch keep", |shop| {
        shop.inside("git switch -qc work && echo a >> app.yml && git commit -qam Work").ok();
        shop.await_landing();
        shop.inside("rm -rf .git").ok();
        shop.await_same_head();
        assert_eq!(shop.outside("git branch --format='%(refname:short)'").ok(), "keep\nmain\nwork\n");
        shop.await_inside("git --no-optional-locks status --porcelain", "");
        shop.assert_all_is_well();
    });
}

#[test]
fn a_program_in_a_shared_directory_is_not_run_even_after_the_sharing_has_ended() {
    isolated(|shop| {
        shop.commit_all();
        let wire = tripwire(shop);
        shop.outside("mkdir ~/tools ~/links && ln -s ~/tools/git ~/links/git").ok();
        std::fs::write(shop.dir.join("wide.toml"), "[sandbox]\nwrite = ['~/tools']\n").unwrap();
        shop.write("wire", std::fs::read(wire).unwrap());
        let run = "PATH=~/links:~/tools:$PATH veilfs run";
        let commit = "/usr/bin/git commit -q --allow-empty -m";
        shop.outside(&format!("{run} --policy ../wide.toml -- sh -c 'install wire ~/tools/git; {commit} One'")).ok();
        shop.outside(&format!("{run} -- {commit} Two")).ok();
        assert_eq!(shop.outside("git log -2 --format=%s").ok(), "Two\nOne\n");
        assert!(!shop.dir.join("ran").exists());
    });
}

#[test]
#[ignore = "needs root, to act as another user through fusermount3"]
fn fusermount_is_not_taken_from_the_project() {
    isolated(|shop| {
        let wire = tripwire(shop);
        shop.outside(&format!("mkdir bin && cp {wire} bin/fusermount3 && cp {wire} bin/fusermount")).ok();
        shop.become_ordinary_user();
        shop.outside(
            "PATH=$PWD/bin:$PATH; veilfs doctor || true; veilfs mount --background . ../safe; veilfs unmount ../safe",
        )
        .ok();
        assert!(!shop.dir.join("ran").exists());
    });
}
