//! The store under damage, a full disk, kill -9 and two mounts.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::common::{Ran, app_yml, assert_no_secret, eventually, isolated, token};
use crate::weak_password;

#[test]
fn a_damaged_store_refuses_the_mount_and_says_how_to_recover() {
    isolated(|shop| {
        shop.mount();
        shop.inside("sed -i s/3000/4000/ app.yml").ok();
        shop.unmount();
        let journal = shop.state().join("store/journal");
        let good = fs::read_to_string(&journal).unwrap();
        assert_eq!(fs::metadata(&journal).unwrap().permissions().mode() & 0o777, 0o600);
        let mount = || Ran::of(shop.command("veilfs").args(["mount", "--background", ".", "../safe"]));
        let newer = r#"{"store":{"version":2,"key":"00"}}"#;
        let newer = format!("{:016x} {newer}\n", xxhash_rust::xxh3::xxh3_64(newer.as_bytes()));
        for (bad, reason) in [
            (good.replacen("github", "gitHub", 1), "To recover"),
            (String::new(), "damaged at line 1"),
            (newer, "upgrade veilfs"),
        ] {
            fs::write(&journal, bad).unwrap();
            assert_no_secret(mount().fails_with(reason).err);
            assert_eq!(fs::read_dir(&shop.view).unwrap().count(), 0);
        }
        // A line that a crash cut short is no damage.
        fs::write(&journal, format!("{good}0123 {{\"fi")).unwrap();
        mount().ok();
        shop.inside("sed -i s/4000/3000/ app.yml").ok();
        assert_eq!(shop.read_real("app.yml"), app_yml());
    });
}

#[test]
fn a_store_of_version_1_opens() {
    isolated(|shop| {
        shop.veilfs(&["explain", "app.yml"]).ok();
        let secret = hex::encode(weak_password());
        let lines = [
            r#"{"store":{"version":1,"key":"0102"}}"#.to_owned(),
            format!(r#"{{"text":{{"id":5,"bytes":"{}"}}}}"#, hex::encode("pin REDACTEDabcde\n")),
            format!(
                r#"{{"value":{{"id":7,"origin":"a%25.txt","placeholder":"{}","secret":"{secret}","rule":"password","strong":false,"quiet":false,"time":"2026-01-01T00:00:00Z","text":5,"whole":true}}}}"#,
                hex::encode("REDACTEDabcde")
            ),
            r#"{"file":{"at":{"path":"a%25.txt"},"record":{"rights":[7],"holder":[[3,4],384],"marks":[[[9,true]]],"torn":[[0,7]],"own":[1],"exact":{"digest":2,"masked":[[4,7]],"own":[[20,30]]}}}}"#.to_owned(),
            r#"{"file":{"at":{"inode":[3,4]},"record":{"rights":[7]}}}"#.to_owned(),
            format!(r#"{{"known":"{}"}}"#, hex::encode(crate::common::noise(11, 32))),
        ];
        let journal: String =
            lines.iter().map(|line| format!("{:016x} {line}\n", xxhash_rust::xxh3::xxh3_64(line.as_bytes()))).collect();
        fs::write(shop.state().join("store/journal"), journal).unwrap();
        shop.write("a%.txt", format!("pin {}\n{}\n", weak_password(), crate::common::noise(11, 32)));
        shop.mount();
        assert!(shop.read_view("a%.txt").starts_with("pin REDACTEDabcde\nREDACTED"));
    });
}

#[test]
fn a_full_state_disk_refuses_the_change_and_loses_nothing() {
    isolated(|shop| {
        shop.shell(&shop.home, "mkdir .local; mount -t tmpfs -o size=256k none .local").ok();
        // Large enough that its stored text needs a new page.
        let content = app_yml() + &"# comment\n".repeat(1000);
        shop.write("app.yml", &content);
        shop.mount();
        shop.shell(&shop.home, "cat /dev/zero > .local/filler").fails_with("No space");
        for script in ["echo x > app.yml", "rm app.yml", "mv README.md app.yml", "truncate -s 40 app.yml"] {
            shop.inside(script).fails_with("No space");
        }
        assert_eq!(shop.read_real("app.yml"), content);
        shop.inside("echo fine > other.txt; rm ~/.local/filler").ok();
        shop.remount();
        shop.inside("sed -i s/3000/4000/ app.yml").ok();
        assert_eq!(shop.read_real("app.yml"), content.replace("3000", "4000"));
    });
}

#[test]
fn a_write_cut_short_by_a_full_disk_shows_no_part_of_a_value() {
    isolated(|shop| {
        shop.shell(&shop.dir, "mount -t tmpfs -o size=64k none shop").ok();
        shop.write("app.yml", app_yml());
        shop.mount();
        let seen = shop.read_view("app.yml");
        shop.outside("cat /dev/zero > filler").fails_with("No space");
        // The token's first 30 bytes end the one page that the file can have.
        let padded = "\n".repeat(4096 - 30 - seen.find("ghp_").unwrap()) + &seen;
        assert!(fs::write(shop.view.join("app.yml"), padded).is_err());
        for _ in 0..2 {
            assert!(!shop.read_view("app.yml").contains(&token()[4..20]));
            shop.remount();
        }
        shop.outside("rm filler").ok();
        fs::write(shop.view.join("app.yml"), seen).unwrap();
        assert_eq!(shop.read_real("app.yml"), app_yml());
    });
}

#[test]
fn a_kill_at_any_point_loses_no_secret_and_no_acknowledged_write() {
    isolated(|shop| {
        shop.write("app.yml", format!("{}password: {}\n", app_yml(), weak_password()));
        shop.mount();
        let bare = shop.read_view("app.yml").replace("password: ", "").replace("token: ", "");
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..15 {
            let view = shop.view.clone();
            let text = bare.clone();
            let writer = std::thread::spawn(move || {
                let save = |n: usize| {
                    let content = format!("{}{text}", "\n".repeat(n * 37 % 600));
                    match n % 3 {
                        0 => fs::write(view.join("app.yml"), content)?,
                        1 => fs::write(view.join("t"), content)
                            .and_then(|()| fs::rename(view.join("t"), view.join("app.yml")))?,
                        _ => fs::remove_file(view.join("app.yml"))
                            .and_then(|()| fs::write(view.join("app.yml"), content))?,
                    }
                    fs::write(view.join(format!("done-{round}-{n}")), "acknowledged")
                };
                (0..100_000).take_while(|&n| save(n).is_ok()).count()
            });
            std::thread::sleep(std::time::Duration::from_micros(rng.u64(..30_000)));
            crate::crash(shop);
            let acknowledged = writer.join().unwrap();
            shop.mount();
            (0..acknowledged).for_each(|n| assert_eq!(shop.read_view(&format!("done-{round}-{n}")), "acknowledged"));
            let seen = shop.inside("rm -f done-*; grep -ra '' .").ok();
            assert_no_secret(&seen);
            assert!(!seen.contains(&weak_password()), "{seen}");
            fs::write(shop.view.join("app.yml"), &bare).unwrap();
            assert!([token(), weak_password()].iter().all(|secret| shop.read_real("app.yml").contains(secret)));
        }
    });
}

#[test]
fn two_mounts_of_one_project_share_their_values() {
    isolated(|shop| {
        shop.write("db.yml", format!("password: {}\n", weak_password()));
        shop.mount();
        shop.outside("mkdir ../second; veilfs mount --background . ../second").ok();
        let second = shop.dir.join("second");
        let script = "for side in safe second; do (cd ../$side; for n in $(seq 40); do echo \"# $side $n\" >> app.yml; done) & done; wait";
        assert_eq!(shop.inside(script).err, "");
        assert!(shop.read_real("app.yml").starts_with(&app_yml()));
        assert_eq!(shop.read_real("app.yml").lines().count(), 84);

        shop.inside("sed -i 's/password: //' db.yml; echo A=1 >> .env; echo B=1 > .envrc").ok();
        let seen = fs::read_to_string(second.join("db.yml")).unwrap();
        assert_eq!(seen, shop.read_view("db.yml"));
        fs::write(second.join("db.yml"), format!("key: {seen}")).unwrap();
        assert_eq!(shop.read_real("db.yml"), format!("key: {}\n", weak_password()));
        assert!(!shop.read_view("db.yml").contains(&weak_password()));
        eventually("the private copies show", || {
            shop.shell(&second, "ls -A | grep -q envrc; cat .env .envrc").out == "A=1\nB=1\n"
        });
    });
}
