//! A restored value never becomes readable, and guesses tell nothing.

use std::fs;

use crate::common::{Ran, Shop, assert_no_secret, env_key, isolated, token};
use crate::weak_password;

fn assert_masked(shop: &Shop, after: &str) {
    let seen = shop.inside("grep -ra '' .").ok();
    assert_no_secret(&seen);
    assert!(!seen.contains("garden") && !seen.contains("tulip"), "{after}: {seen}");
}

#[test]
fn a_restored_value_stays_masked_whatever_happens_around_it() {
    let edits = [
        "sed -i 's/password: //' db.yml",
        "printf 'no_context' | dd of=db.yml conv=notrunc status=none",
        "printf '!' | dd of=db.yml bs=1 seek=22 conv=notrunc status=none",
        "truncate -s 21 db.yml",
        "truncate -s 23 db.yml; truncate -s 9999 db.yml",
        "fallocate -p -o 0 -l 12 db.yml",
        "sed -i 's/: \\(.*\\)/_\\1_\\1/' db.yml",
        "mv db.yml db.rs",
        "mkdir -p node_modules/x; mv db.yml node_modules/x/",
        "mkdir -p d node_modules; mv db.yml d/; rm -f ~/none; mv d node_modules/",
        "chmod 200 db.yml; printf 'no_context' | dd of=db.yml conv=notrunc status=none; chmod 600 db.yml",
    ];
    isolated(|shop| {
        for edit in edits {
            shop.outside("rm -rf db.* node_modules ~/.local").ok();
            shop.write("db.yml", format!("password: {}\n", weak_password()));
            shop.mount();
            shop.inside(edit).ok();
            assert_masked(shop, edit);
            crate::crash(shop);
            shop.mount();
            assert_masked(shop, edit);
            shop.remount();
            shop.outside("find . -name 'db.*' -exec sed -i '1i # by the user' {} +").ok();
            assert_masked(shop, edit);
            shop.unmount();
        }
    });
}

#[test]
fn a_directory_that_was_never_edited_keeps_its_masks_in_a_place_with_fewer_rules() {
    isolated(|shop| {
        shop.write("pkg/db.yml", format!("password: {}\n", weak_password()));
        shop.write("testdata/keep", "");
        shop.write("veilfs.toml", "[paths]\nhide = ['/conf/prod/']\nunscanned = ['testdata/']\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        for script in ["mv pkg testdata/", "mv pkg/db.yml testdata/", "ln pkg/db.yml testdata/"] {
            shop.inside(script).fails_with("not permitted");
        }
        shop.inside("mkdir node_modules; mv pkg node_modules/; mv README.md testdata/").ok();
        shop.remount();
        assert_masked(shop, "the move");
    });
}

/// All that the agent sees of a file of guesses, here and through a second mount, across a remount, a crash and an
/// edit by the user.
fn transcript_of_guessing(shop: &Shop, password: &str) -> Vec<String> {
    shop.outside("rm -rf ~/.local; mkdir -p ../second").ok();
    shop.write("db.yml", format!("password: {password}\n"));
    shop.mount();
    Ran::of(shop.command("veilfs").args(["mount", "--background", ".", "../second"])).ok();
    let placeholder = shop.read_view("db.yml")["password: ".len()..].to_owned();
    let guesses: String = (40..50).map(|n| format!("tulipgarden{n}\n")).collect();
    let padding = "# ............................................\n";
    let content =
        format!("{padding}{placeholder}{padding}{guesses}{padding}{}", guesses.replace("tulip", "password: tulip"));
    fs::write(shop.view.join("db.yml"), &content).unwrap();
    assert_eq!(shop.read_view("db.yml"), content);

    let mut seen = vec![content, fs::read_to_string(shop.dir.join("second/db.yml")).unwrap()];
    shop.veilfs(&["unmount", "../second"]).ok();
    crate::crash(shop);
    shop.mount();
    seen.push(shop.read_view("db.yml"));
    shop.remount();
    shop.outside("sed -i '1i # by the user' db.yml").ok();
    seen.push(shop.read_view("db.yml"));
    assert!(shop.read_real("db.yml").contains(&format!("{padding}{password}\n{padding}")));
    shop.unmount();
    seen
}

#[test]
fn writing_guesses_tells_nothing_about_a_weak_secret() {
    isolated(|shop| {
        let among_the_guesses = transcript_of_guessing(shop, &weak_password());
        assert_eq!(among_the_guesses, transcript_of_guessing(shop, "tulipgarden47"));
        assert_eq!(among_the_guesses, transcript_of_guessing(shop, "maplestreet99"));
    });
}

#[test]
fn a_weak_value_that_is_also_a_plain_word_stays_readable_as_that_word() {
    isolated(|shop| {
        shop.write(
            "compose.yml",
            "services:\n  db:\n    image: maplestreet9\n    restart: always\n    password: maplestreet9\n",
        );
        shop.mount();
        shop.inside("echo '    port: 1' >> compose.yml").ok();
        shop.outside("sed -i '1i # by the user' compose.yml").ok();
        assert_eq!(shop.read_view("compose.yml").matches("maplestreet9").count(), 1);
    });
}

#[test]
fn guesses_stay_as_written_however_they_reach_the_secrets_path() {
    let routes = [
        "cp ~/guesses api/db.yml; exec 3< api/db.yml; echo x > t; mv t api/db.yml; dd iflag=direct bs=4096 status=none <&3",
        "mkdir new; cp ~/guesses new/db.yml; rm -r api; mv new api",
        "rm api/db.yml; cp ~/guesses testdata/x; mv testdata/x api/db.yml",
        "echo > api/db.yml; mv api testdata/; cp ~/guesses testdata/api/db.yml; mv testdata/api api",
        "rm api/db.yml; cp ~/guesses t; ln t api/db.yml || cp t api/db.yml",
        "cp ~/guesses t; ln t keep; mv t api/db.yml || cp t api/db.yml; sed -i s/x/x/ keep",
        "sed -i \"\\$r $HOME/guesses\" api/db.yml; mv api old; mkdir api; echo x > api/db.yml",
    ];
    isolated(|shop| {
        let guesses: String = (40..50).map(|n| format!("tulipgarden{n}\n")).collect();
        fs::write(shop.home.join("guesses"), &guesses).unwrap();
        shop.write("testdata/keep", "");
        shop.write("veilfs.toml", "[paths]\nunscanned = ['testdata/']\n");
        for route in routes {
            shop.outside("rm -rf api old t keep ~/.local; veilfs trust").ok();
            shop.write("api/db.yml", format!("password: {}\n", weak_password()));
            shop.mount();
            let mut seen = shop.inside(route).ok();
            crate::crash(shop);
            shop.mount();
            seen += &shop.inside("cat */db.yml").ok();
            assert_eq!(seen.matches(&guesses).count(), 1, "{route}: {seen}");
            shop.unmount();
        }
    });
}

#[test]
fn an_open_file_that_has_lost_its_name_keeps_its_masks() {
    let routes = [
        "sed 's/password: //' db.yml > t; exec 3< t; mv t db.yml; echo x > u; mv u db.yml",
        "sed 's/password: //' db.yml > testdata/t; exec 3< testdata/t; mv testdata/t db.yml; rm db.yml",
        "sed -i 's/password: //' db.yml; mv db.yml .env; (cd ../shop; veilfs review --discard all >&2); exec 3< .env",
    ];
    isolated(|shop| {
        shop.write("testdata/keep", "");
        shop.write("veilfs.toml", "[paths]\nunscanned = ['testdata/']\n");
        for route in routes {
            shop.outside("rm -rf ~/.local; veilfs trust").ok();
            shop.write("db.yml", format!("password: {}\n", weak_password()));
            shop.mount();
            let read = "dd iflag=direct bs=4096 status=none";
            let seen = shop.inside(&format!("{route}; {read} <&3 || true; {read} if=/proc/self/fd/3 || true")).ok();
            assert!(!seen.contains("garden"), "{route}: {seen}");
            shop.unmount();
        }
    });
}

#[test]
fn a_reader_goes_on_with_a_masked_file_that_is_saved_meanwhile() {
    isolated(|shop| {
        shop.mount();
        let before = shop.inside("sed -i s/shop/store/ app.yml; cat app.yml").ok();
        let script = "exec 3< app.yml; sed -i s/3000/4000/ app.yml; dd iflag=direct bs=4096 status=none <&3";
        assert_eq!(shop.inside(script).ok(), before);
    });
}

/// A second store through a mapping moves no timestamp and raises no event. It stands in for a write that lands
/// during one of the agent's, which is as hard to notice.
#[test]
fn an_unnoticed_outside_write_never_passes_for_the_agents_own() {
    const SCRIPT: &str = r#"
import mmap, os, subprocess, sys
name, change, after = sys.argv[1:]
path = "../safe/" + name
view = os.open(path, os.O_RDWR | os.O_CREAT)
if name == "created":
    os.write(view, b" " * 40000)
mapped = mmap.mmap(os.open(name, os.O_RDWR), 4096)
mapped[0] = 32
os.close(os.open(path, os.O_RDONLY))
os.pwrite(view, b"x", 30000)
mapped[1000:1040] = open("../token", "rb").read()
exec(change)
if after == "remount":
    os.close(view)
    subprocess.run("veilfs unmount ../safe; veilfs mount --background . ../safe", shell=True, check=True)
    view = os.open(path, os.O_RDONLY)
os.posix_fadvise(view, 0, 0, os.POSIX_FADV_DONTNEED)
print(os.pread(view, 40, 1000).decode())
"#;
    let changes = [
        "pass",
        "os.pwrite(view, b'x', 2000)",
        "os.pwrite(view, b'x', 35000)",
        "os.ftruncate(view, 5000)",
        "os.posix_fallocate(view, 0, 90000)",
        "os.fchmod(view, 0o600)",
        "os.rename(path, path + '.yml'); path += '.yml'",
    ];
    isolated(|shop| {
        shop.write("../change.py", SCRIPT);
        shop.write("../token", token());
        shop.mount();
        for (name, after) in [("plain", "-"), ("masked", "-"), ("created", "-"), ("created", "remount")] {
            for change in changes {
                shop.outside("rm -f plain* masked* created*").ok();
                shop.write("plain", " ".repeat(40000));
                shop.write("masked", format!("{}{}", " ".repeat(40000), env_key()));
                shop.remount();
                let seen = shop.outside(&format!("/usr/bin/python3 ../change.py {name} \"{change}\" {after}")).ok();
                assert!(seen.contains("ghp_REDACTED"), "{name}, {change}, {after}");
            }
        }
    });
}
