//! Outside tools on a mount with default caching. `.ci/run` installs them and runs these.

use std::fs;

use crate::common::{Shop, isolated};

/// The tools' directory, where `.ci/run` puts them.
fn tool(name: &str) -> String {
    let path = format!("{}/tools/bin/{name}", env!("CARGO_TARGET_TMPDIR"));
    assert!(fs::exists(&path).unwrap(), "{path} is missing; .ci/run installs it");
    path
}

fn with_config(shop: &Shop, config: &str, script: &str) -> String {
    fs::write(shop.home.join("config.toml"), config).unwrap();
    shop.mount_with(&["--allow-other"]);
    shop.inside(script).ok()
}

#[test]
#[ignore = "needs root and pjdfstest"]
fn pjdfstest_has_no_failure() {
    isolated(|shop| {
        let config = "features = { posix_fallocate = {}, utime_now = {}, utimensat = {}, rename_ctime = {} }
            settings = { naptime = 0.02, allow_remount = false }
            dummy_auth = { entries = [['nobody', 'nogroup'], ['daemon', 'daemon']] }";
        let report =
            with_config(shop, config, &format!("mkdir t; cd t; {} -c ~/config.toml -p $PWD", tool("pjdfstest")));
        // One fewer than on ext4: libc knows no LINK_MAX for FUSE, so that case is skipped.
        let summary = report.lines().rfind(|line| line.contains("passed")).unwrap_or_default();
        let failures: Vec<&str> = report.lines().filter(|line| !line.ends_with(" ok")).collect();
        assert!(summary.contains(" 0 failed") && summary.contains(" 382 passed"), "{}", failures.join("\n"));
    });
}

#[test]
#[ignore = "needs root and fsx"]
fn fsx_passes_with_mmap_hole_punching_and_copy_file_range() {
    isolated(|shop| {
        let operations = "read write mapread mapwrite close_open invalidate truncate fsync posix_fallocate punch_hole sendfile copy_file_range";
        let weights: String = operations.split(' ').map(|operation| format!("{operation} = 1\n")).collect();
        // The second file has had a secret, so every write to it takes the path that restores placeholders.
        let script =
            format!("for file in plain app.yml; do {} -f ~/config.toml -N 4000 -S 7 -P ~ $file; done", tool("fsx"));
        let report = with_config(shop, &format!("flen = 4194304\n[weights]\n{weights}"), &script);
        assert_eq!(report.matches("All operations completed A-OK").count(), 2, "{report}");
    });
}

#[test]
#[ignore = "needs pnpm"]
fn pnpm_installs_the_same_tree_from_local_tarballs() {
    isolated(|shop| {
        let pack = r#"mkdir -p ~/pack/package; cd ~/pack
            for name in left right; do
                echo "{\"name\":\"$name\",\"version\":\"1.0.0\",\"bin\":\"cli.js\"}" > package/package.json
                echo "console.log('$name')" | tee package/index.js > package/cli.js; echo A=1 > package/.env; echo x > package/id_rsa
                tar czf ~/$name.tgz package
            done"#;
        shop.outside(pack).ok();
        let install = format!(
            r#"mkdir app; cd app; cp ~/*.tgz .
            echo '{{"dependencies":{{"left":"file:left.tgz","right":"file:right.tgz"}}}}' > package.json
            {} install --offline --store-dir ../store >&2; node -e 'require("left")'
            find node_modules -printf '%p %y %m %l\n' | LC_ALL=C sort; cat pnpm-lock.yaml node_modules/left/.env"#,
            tool("pnpm")
        );
        shop.mount();
        assert_eq!(shop.inside(&install).ok(), shop.shell(&shop.home, &install).ok());
    });
}

#[test]
#[ignore = "needs node"]
fn a_node_watcher_on_one_file_hears_of_an_outside_save() {
    isolated(|shop| {
        shop.mount();
        for save in ["echo more >> ../shop/README.md", "sed -i s/more/less/ ../shop/README.md"] {
            let watch = format!(
                "fs.watch('README.md', () => {{ console.log('heard'); process.exit() }}); child_process.exec('{save}')"
            );
            assert_eq!(
                shop.inside(&format!("cat README.md >/dev/null; timeout 30 node -e \"{watch}\"")).ok(),
                "heard\n"
            );
        }
    });
}
