//! The end of a file that another process is still writing.

use std::io::Write;

use crate::common::{env_key, hidden_value, isolated, token};

#[test]
fn a_flush_in_mid_secret_shows_at_most_three_characters() {
    isolated(|shop| {
        shop.mount();
        let weak = ["tulip", "garden", "42"].concat();
        let lines = [
            ("app.log", "sent ", token(), "\n"),
            ("app.log", "sent ", hidden_value(), "\n"),
            ("trace", "sent ", env_key(), " ok\n"),
            ("db.json", "{\"password\": \"", weak.clone(), "\"}\n"),
            ("db.txt", "postgres://app:", weak, "@db/shop\n"),
        ];
        for (path, before, secret, after) in lines {
            let mut file = std::fs::File::create(shop.real.join(path)).unwrap();
            file.write_all(before.as_bytes()).unwrap();
            for (index, byte) in secret.bytes().enumerate() {
                file.write_all(&[byte]).unwrap();
                let view = shop.read_view(path);
                // A token's placeholder keeps the provider's prefix.
                let shown = secret.find('_').map_or(4, |_| secret.rfind('_').unwrap() + 4);
                assert!(index < shown || !view.contains(&secret[..shown + 1]), "{path}: {view}");
            }
            file.write_all(after.as_bytes()).unwrap();
            let view = shop.read_view(path);
            assert!(view.starts_with(before) && view.ends_with(after) && !view.contains(&secret), "{view}");
        }
    });
}

#[test]
fn a_log_that_is_opened_for_each_write_is_held_back_too() {
    isolated(|shop| {
        shop.write("app.log", format!("started\nsent {}", &token()[..39]));
        shop.mount();
        assert!(!shop.read_view("app.log").contains(&token()[4..12]));
    });
}

#[test]
fn a_finished_file_needs_no_line_end() {
    isolated(|shop| {
        shop.mount();
        let mut file = std::fs::File::create(shop.real.join("BUILD_ID")).unwrap();
        file.write_all(b"build 7f3a9c21d4").unwrap();
        assert_ne!(shop.read_view("BUILD_ID"), "build 7f3a9c21d4");
        drop(file);
        assert_eq!(shop.read_view("BUILD_ID"), "build 7f3a9c21d4");
    });
}

#[test]
fn the_agent_cannot_uncover_or_damage_an_unfinished_end() {
    isolated(|shop| {
        shop.mount();
        let start = &token()[..30];
        let mut file = std::fs::File::create(shop.real.join("app.log")).unwrap();
        write!(file, "sent {start}").unwrap();
        shop.inside("echo ' and more' >> app.log; sed -i s/sent/gave/ app.log").ok();
        assert!(!shop.read_view("app.log").contains(&start[4..12]));
        assert_eq!(shop.read_real("app.log"), format!("gave {start} and more\n"));
    });
}

#[test]
fn a_rewrite_that_races_a_read_shows_no_secret() {
    isolated(|shop| {
        shop.mount();
        let (path, done) = (shop.real.join("db.json"), std::sync::atomic::AtomicBool::new(false));
        let text = format!("{{\"token\": \"{}\", \"password\": \"tulipgarden42\"}}\n", token());
        std::fs::write(&path, &text).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for cut in (1..text.len()).cycle().take(3000) {
                    let mut file = std::fs::File::create(&path).unwrap();
                    file.write_all(&text.as_bytes()[..cut]).unwrap();
                    std::thread::sleep(std::time::Duration::from_micros(200));
                    file.write_all(&text.as_bytes()[cut..]).unwrap();
                }
                done.store(true, std::sync::atomic::Ordering::Relaxed);
            });
            while !done.load(std::sync::atomic::Ordering::Relaxed) {
                let view = shop.read_view("db.json");
                assert!(!view.contains(&token()[4..8]) && !view.contains("tuli"), "{view}");
            }
        });
    });
}
