//! What an edit costs grows with what it changes. These tests count bytes, never time.

use std::fs;
use std::io::Write;

use crate::common::{Shop, app_yml, assert_no_secret, isolated, token};
use crate::{daemon_bytes, weak_password};

fn passwords(count: usize) -> String {
    (0..count).map(|n| format!("db{n:05}:\n  password: tulip{n:05}rose\n")).collect()
}

/// The bytes that the daemon reads and writes while `work` runs.
fn cost(shop: &Shop, work: impl FnOnce()) -> u64 {
    let total = || daemon_bytes(shop, "rchar") + daemon_bytes(shop, "wchar");
    let before = total();
    work();
    total() - before
}

#[test]
fn what_a_save_writes_is_linear_in_the_number_of_secrets() {
    isolated(|shop| {
        for save in ["sed -i s/db/db/ db.yml", "cp db.yml ~/seen; dd if=~/seen of=db.yml bs=256"] {
            let [few, many] = [200, 2000].map(|count| {
                shop.outside("rm -rf ~/.local").ok();
                shop.write("db.yml", passwords(count));
                shop.mount();
                shop.inside(save).ok();
                let written = daemon_bytes(shop, "wchar");
                shop.unmount();
                assert!(shop.read_real("db.yml") == passwords(count), "{save}");
                written
            });
            // The store is written anew each time that it has doubled, which adds up to twice its size.
            assert!(many < 30 * few, "{save}: {few} bytes for 200, and {many} for 2,000");
        }
    });
}

#[test]
fn a_session_does_not_read_the_files_of_earlier_edits() {
    isolated(|shop| {
        shop.write("db.yml", passwords(10));
        shop.mount();
        shop.inside("sed -i 1,2d db.yml").ok();
        shop.unmount();
        let left = "db.yml: 1 value left the file";
        let was_read = || {
            shop.outside("sleep 0.1; veilfs mount --background . ../safe").ok();
            let events = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::NONBLOCK).unwrap();
            rustix::fs::inotify::add_watch(&events, shop.real.join("db.yml"), rustix::fs::inotify::WatchFlags::ACCESS)
                .unwrap();
            assert!(shop.veilfs(&["unmount", "../safe"]).err.contains("1 item"));
            rustix::io::read(&events, &mut [0; 256]).is_ok()
        };
        // The first exit may have come too soon after the edit to trust the file's times.
        was_read();
        assert!(!was_read());
        assert!(shop.veilfs(&["review"]).ok().contains(left));
        shop.write("db.yml", passwords(10));
        assert_eq!(shop.veilfs(&["review"]).ok(), "Nothing awaits review.\n");
    });
}

#[test]
fn a_large_log_with_secrets_is_not_scanned_again_when_either_side_appends() {
    isolated(|shop| {
        const SIZE: u64 = 24 << 20;
        let start = format!("{}password: {}\n{}", app_yml(), weak_password(), "GET / 200\n".repeat(SIZE as usize / 10));
        shop.write("app.log", &start);
        shop.mount();
        shop.inside("echo first >> app.log").ok();
        let mut expected = "first\n".to_owned();
        let spent = cost(shop, || {
            for round in 0..4 {
                let line = format!("outside {round} {}\n", token());
                fs::File::options()
                    .append(true)
                    .open(shop.real.join("app.log"))
                    .unwrap()
                    .write_all(line.as_bytes())
                    .unwrap();
                let last = shop.inside(&format!("tail -n 1 app.log; echo inside {round} >> app.log")).ok();
                assert!(last.starts_with(&format!("outside {round} ghp_REDACTED")), "{last}");
                expected += &format!("{line}inside {round}\n");
            }
        });
        assert!(spent < SIZE, "{spent} bytes");
        assert!(shop.read_real("app.log") == start + &expected);

        // An edit at the start still finds every value, after a crash too.
        shop.inside(
            "printf 'no context' | dd of=app.log bs=1 seek=$(grep -bom1 password app.log | cut -d: -f1) conv=notrunc",
        )
        .ok();
        crate::crash(shop);
        shop.mount();
        let seen = shop.inside("head app.log; tail app.log").ok();
        assert_no_secret(&seen);
        assert!(seen.contains("no context") && !seen.contains(&weak_password()), "{seen}");
    });
}
