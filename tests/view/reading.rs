//! What the agent sees: hidden paths, emptied files, masked spans, and the log of its attempts.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::common::{app_yml, assert_no_secret, env_key, eventually, isolated, noise, token};

#[test]
fn recursive_readers_get_no_secret_and_are_logged() {
    isolated(|shop| {
        shop.commit_all();
        shop.mount();
        for (reader, script) in
            [("grep", "grep -ra '' ."), ("rg", "rg -uuu --mmap '' . </dev/null"), ("tar", "tar c .")]
        {
            let seen = shop.inside(script).ok();
            assert!(seen.contains("name: shop"), "{seen}");
            assert_no_secret(seen);
            let by_reader = |event: &serde_json::Value| {
                event["command"].as_str().is_some_and(|command| command.starts_with(reader))
            };
            eventually("the read is logged", || {
                shop.events().iter().any(|event| by_reader(event) && event["path"] == "app.yml")
            });
        }
        shop.expect_event("emptied", ".env");
    });
}

#[test]
fn a_hidden_path_is_unlisted_absent_and_not_creatable() {
    isolated(|shop| {
        for path in [".ssh/id_ed25519", "deep/.aws/credentials", "certs/site.P12", "id_rsa"] {
            shop.write(path, "x");
        }
        shop.mount();
        assert_eq!(
            shop.inside("find . | LC_ALL=C sort | xargs").ok(),
            ". ./.env ./.env.example ./README.md ./app.yml ./certs ./conf ./conf/dev.txt ./deep ./veilfs.toml\n"
        );
        shop.inside("cat conf/prod/key").fails_with("No such file");
        shop.inside("stat .ssh").fails_with("No such file");
        for script in [
            "mkdir -p conf/prod",
            "echo x > id_rsa",
            "mkdir certs/.ssh",
            "mv README.md id_rsa",
            "ln -s x conf/prod",
            "echo x > conf/prod",
        ] {
            shop.inside(script).fails_with("Permission denied");
        }
        shop.inside("echo x > conf/prod/k").fails_with("No such file");
        assert_eq!(shop.outside("ls conf/prod; cat id_rsa README.md").ok(), "key\nx# Shop\n");
        assert_eq!(shop.expect_event("hidden", "conf/prod")["rule"], "/conf/prod/");
        assert_eq!(shop.expect_event("refused", "conf/prod")["op"], "mkdir");
    });
}

#[test]
fn env_files_are_empty_at_any_depth_and_their_look_alikes_are_not() {
    isolated(|shop| {
        let emptied =
            ["a/b/.env", ".env.local", "prod.env", "a/.envrc", ".ENV.Production", ".netrc", "line\nbreak/x\n.env"];
        let readable =
            [".env.sample", "venv/.env/pyvenv.cfg", "env.d.ts", ".env.d.ts", "example.env", "node_modules/psl/.env"];
        emptied.iter().chain(&readable).for_each(|path| shop.write(path, "A=1\n"));
        shop.mount();
        for path in emptied {
            assert_eq!(
                (fs::metadata(shop.view.join(path)).unwrap().len(), shop.read_view(path).as_str()),
                (0, ""),
                "{path}"
            );
        }
        readable.iter().for_each(|path| assert_eq!(shop.read_view(path), "A=1\n", "{path}"));
        shop.inside("mkdir -p new/.env && echo home > new/.env/pyvenv.cfg").ok();
        assert_eq!(shop.read_real("new/.env/pyvenv.cfg"), "home\n");
    });
}

#[test]
fn a_token_is_masked_alike_at_any_offset_and_read_size() {
    isolated(|shop| {
        let content = format!("{} {}\n", "x".repeat((128 << 10) - 21), token());
        shop.write("big.txt", &content);
        shop.mount();
        let tail = shop.inside("dd if=big.txt bs=1 skip=131040 iflag=direct status=none").ok();
        let whole = shop.read_view("big.txt");
        assert_no_secret(&whole);
        assert_eq!((whole.len(), &whole[131040..]), (content.len(), tail.as_str()));
        assert!(whole.contains(" ghp_REDACTED"));
        let mut piece = [0; 9];
        fs::File::open(shop.view.join("big.txt")).unwrap().read_exact_at(&mut piece, 131070).unwrap();
        assert_eq!(piece, whole.as_bytes()[131070..131079]);
        shop.remount();
        assert_eq!(shop.inside("rg --mmap -N '' big.txt").ok(), whole);
    });
}

#[test]
fn the_first_formats_are_masked() {
    isolated(|shop| {
        let body = |seed, length| noise(seed, length);
        let secrets = [
            env_key(),
            format!("{}{}", "AKIA", body(4, 16).to_uppercase().replace(['0', '1', '8', '9'], "Q")),
            format!("{}-1234567890-1234567890123-{}", "xoxb", body(5, 24)),
            format!("{}hbGciOiJIUzI1NiJ9.eyJzdWIiOiI0MiJ9.{}", "eyJ", body(6, 43)),
        ];
        let pem = format!(
            "-----BEGIN RSA {0}-----\n{1}\n{2}\n-----END RSA {0}-----\n",
            "PRIVATE KEY",
            body(7, 64),
            body(8, 64)
        );
        shop.write(
            "notes.txt",
            format!("{}\n{pem}postgres://app:{}@db/x\n", secrets.join("\n"), crate::weak_password()),
        );
        shop.mount();
        let seen = shop.read_view("notes.txt");
        for secret in secrets.into_iter().chain([body(7, 64), body(8, 64), crate::weak_password()]) {
            assert!(!seen.contains(&secret[secret.len() - 12..]), "{seen}");
        }
    });
}

#[test]
fn no_redact_turns_only_masking_off() {
    isolated(|shop| {
        shop.mount_with(&["--no-redact"]);
        assert_eq!((shop.read_view("app.yml"), shop.read_view(".env")), (app_yml(), String::new()));
        assert!(!shop.view.join("conf/prod").exists());
        // What is saved without masking does not become the agent's own.
        shop.inside("sed -i s/3000/4000/ app.yml").ok();
        shop.remount();
        assert_no_secret(shop.read_view("app.yml"));
    });
}

#[test]
fn every_reader_is_logged_although_the_kernel_caches() {
    isolated(|shop| {
        shop.mount();
        shop.inside(&format!(
            "for i in 1 2 3; do cat app.yml .env; ls .ssh 2>&1 || true; done; grep -c {} app.yml || true",
            env_key()
        ))
        .ok();
        shop.unmount();
        let events = shop.events();
        for (action, readers) in [("redacted", 4), ("emptied", 3), ("hidden", 3)] {
            let pids: std::collections::BTreeSet<_> =
                events.iter().filter(|event| event["action"] == action).map(|event| event["pid"].as_u64()).collect();
            assert_eq!(pids.len(), readers, "{action}");
        }
        assert!(
            ["v", "time", "action", "op", "path", "rule", "pid", "uid", "command"]
                .iter()
                .all(|key| !events[0][key].is_null())
        );
        let log = shop.state().join("audit.jsonl");
        assert_no_secret(fs::read(&log).unwrap());
        assert_eq!(fs::metadata(log).unwrap().permissions().mode() & 0o777, 0o600);
    });
}

#[test]
fn a_log_inside_the_project_is_hidden() {
    isolated(|shop| {
        shop.mount_with(&["--audit-log", "logs/my [audit].jsonl"]);
        shop.read_view("app.yml");
        assert_eq!(shop.inside("ls -A logs").ok(), "");
        shop.inside("mv logs old").fails_with("not permitted");
        assert!(shop.read_real("logs/my [audit].jsonl").contains("redacted"));
    });
}

#[test]
fn names_that_are_not_utf8_just_work() {
    isolated(|shop| {
        let name = OsStr::from_bytes(b"caf\xe9 100%.yml");
        shop.write(name, app_yml());
        shop.write(OsStr::from_bytes(b"\xff/\xfe.env"), "A=1");
        shop.mount();
        let seen = fs::read_to_string(shop.view.join(name)).unwrap();
        assert_no_secret(&seen);
        assert_eq!(fs::read(shop.view.join(OsStr::from_bytes(b"\xff/\xfe.env"))).unwrap(), b"");
        fs::remove_file(shop.view.join(name)).unwrap();
        shop.remount();
        fs::write(shop.view.join(name), seen).unwrap();
        assert_eq!(fs::read_to_string(shop.real.join(name)).unwrap(), app_yml());
    });
}

#[test]
fn a_large_file_is_scanned_to_its_end() {
    isolated(|shop| {
        shop.write("big.log", format!("{}{}\n", "an ordinary line of a log\n".repeat(400_000), token()));
        shop.mount();
        let end = shop.inside("tail -n 1 big.log").ok();
        assert!(end.starts_with("ghp_REDACTED"), "{end}");
    });
}
