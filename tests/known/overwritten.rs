//! A file that another process overwrites in place, so that new bytes are followed by old ones.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use crate::common::{Shop, assert_no_secret, eventually, isolated, token};

/// Veilfs takes a writer that has paused for 500 ms to be done.
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Reads `path` in the view while a writer calls `step` again and again, until that returns false and the file is closed.
/// The file holds `old` before. If the machine holds the writer up for too long, all is done again.
fn read_while(shop: &Shop, path: &str, old: &str, step: impl Fn(&File, usize) -> bool) -> io::Result<String> {
    let mut read = None;
    eventually("the writer is not held up", || {
        shop.write(path, old);
        let (file, mut last) = (File::options().write(true).open(shop.real.join(path)).unwrap(), Instant::now());
        step(&file, 0);
        std::thread::scope(|scope| {
            let (reader, mut is_steady) = (scope.spawn(|| fs::read_to_string(shop.view.join(path))), true);
            for count in 1.. {
                std::thread::sleep(Duration::from_millis(5));
                let (began, goes_on) = (Instant::now(), !reader.is_finished() && step(&file, count));
                is_steady &= std::mem::replace(&mut last, began).elapsed() < LONGEST_PAUSE;
                if !goes_on {
                    break;
                }
            }
            drop(file);
            read = Some(reader.join().unwrap());
            is_steady
        })
    });
    read.unwrap()
}

/// Writes the first `cut` bytes of `new`, and a while later the rest.
fn in_two_pieces(new: &str, cut: usize) -> impl Fn(&File, usize) -> bool {
    move |file, count| {
        let is_last = count == 20;
        file.write_all_at(if is_last { new.as_bytes() } else { &new.as_bytes()[..cut] }, 0).unwrap();
        !is_last
    }
}

#[test]
fn a_read_waits_until_the_overwrite_is_done() {
    isolated(|shop| {
        shop.mount();
        let password = ["tulip", "garden", "42"].concat();
        for (path, name, value) in [("a.yml", "token: ", token()), ("b.yml", "password: ", password)] {
            let (old, new) = (format!("{name}{value}\n# a comment\n"), format!("# a comment\n{name}{value}\n"));
            let view = read_while(shop, path, &old, in_two_pieces(&new, 11)).unwrap();
            assert!(view.starts_with(&format!("# a comment\n{name}")) && !view.contains(&value[5..11]), "{view}");
        }
    });
}

#[test]
fn a_password_does_not_show_under_the_name_of_a_setting_in_keys_mode() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[redact]\nenv_files = \"keys\"\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        let (old, new) = ("PASSWORD=garden\nAPP_HOST=db\n", "APP_HOST=db\nPASSWORD=garden\n");
        let view = read_while(shop, ".env", old, in_two_pieces(new, 9)).unwrap();
        assert!(view.starts_with("APP_HOST=db\nPASSWORD=") && !view.contains("garden"), "{view}");
    });
}

#[test]
fn a_masked_file_that_never_comes_to_rest_is_refused() {
    isolated(|shop| {
        let old = format!("token: {}\n", token());
        shop.write("a.yml", &old);
        shop.mount();
        assert_no_secret(shop.read_view("a.yml"));
        let read = read_while(shop, "a.yml", &old, |file, _| file.write_all_at(b"# a comment", 0).is_ok());
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    });
}

#[test]
fn a_writer_that_stays_does_not_keep_a_log_or_a_plain_file_from_being_read() {
    isolated(|shop| {
        shop.mount();
        let count_in_place = |file: &File, count| file.write_all_at(format!("{count:06}").as_bytes(), 5).is_ok();
        assert!(read_while(shop, "progress", "done 000000\n", count_in_place).unwrap().starts_with("done "));

        let append = |mut file: &File, _| writeln!(file, "sent {}", token()).is_ok();
        let view = read_while(shop, "output", "", append).unwrap();
        assert!(view.starts_with("sent "), "{view}");
        assert_no_secret(view);
    });
}
