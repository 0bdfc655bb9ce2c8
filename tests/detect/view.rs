//! What the mounted view masks, and what it leaves byte for byte.

use std::fs;

use crate::common::{assert_no_secret, env_key, eventually, isolated, noise, token};

#[test]
fn code_and_settings_stay_byte_identical() {
    isolated(|shop| {
        let files = [
            ("a.py", "TOKEN = os.getenv(\"T\")\nMAX_TOKENS = 4096\nh = f\"Bearer {t}\"\nMIN = argon2id.PASSWD_MIN\n"),
            ("reply.json", "{\"ok\": false}"),
            ("pem.rs", concat!("// Keys start with -----BEGIN RSA", " PRIVATE KEY-----\nfn parse() {}\n")),
        ];
        files.iter().for_each(|(path, text)| shop.write(path, text));
        shop.mount();
        files.iter().for_each(|(path, text)| assert_eq!(shop.read_view(path), *text));
    });
}

#[test]
fn the_env_password_is_masked_in_a_log_a_dump_and_a_binary() {
    isolated(|shop| {
        let password = format!("{}!{}", noise(20, 6), noise(21, 7));
        shop.write(".env", format!("DB_PASSWORD='{password}'\n"));
        shop.write("app.log", format!("login with {password} failed\n"));
        shop.write("node_modules/a/addon.node", format!("\x7fELF\0\0x{password}x\0"));
        shop.outside("base64 .env > dump.txt").ok();
        shop.mount();
        let seen = shop.inside("cat app.log node_modules/a/addon.node; base64 -d dump.txt").ok();
        assert!(seen.starts_with("login with XX") && !seen.contains(&password[1..13]), "{seen}");
    });
}

#[test]
fn cached_files_follow_the_env_file() {
    isolated(|shop| {
        let value = noise(22, 24);
        shop.write("app.log", format!("saw {value}\n"));
        shop.mount();
        assert!(shop.read_view("app.log").contains(&value));
        shop.outside(&format!("echo NEW_TOKEN={value} >> .env")).ok();
        eventually("the new value is masked", || !shop.read_view("app.log").contains(&value));
    });
}

#[test]
fn a_binary_key_store_is_masked_in_its_copy() {
    isolated(|shop| {
        let mut store = vec![0; 2000];
        fastrand::Rng::with_seed(1).fill(&mut store);
        shop.write("signing.p12", &store);
        shop.write("backup.bin", &store);
        shop.mount();
        assert!(fs::read(shop.view.join("backup.bin")).unwrap().starts_with(b"REDACTED"));
    });
}

#[test]
fn keys_mode_keeps_an_env_file_usable() {
    isolated(|shop| {
        shop.write("veilfs.toml", "[redact]\nenv_files = 'keys'\n");
        shop.write(
            ".env",
            format!("# was {}\nPORT=3000\nSTRIPE_KEY={}\nDB_PASSWORD='open sesame'\n", token(), env_key()),
        );
        shop.write(".netrc", "machine a.example login me password swordfish\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        let seen = shop.inside(". ./.env; echo $PORT $STRIPE_KEY; cat .env .netrc").ok();
        assert_no_secret(&seen);
        assert!(
            seen.starts_with("3000 sk_live_REDACTED") && !seen.contains("sesame") && !seen.contains("swordfish"),
            "{seen}"
        );
    });
}

#[test]
fn a_utf16_file_is_masked_and_saved_with_its_secrets() {
    isolated(|shop| {
        let text = |port| format!("\u{feff}password: hunter22\r\ntoken: {}\r\nport: {port}\r\n", token());
        let encoded = |port| text(port).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        shop.write("win.yml", encoded(1));
        shop.mount();
        let seen = shop.inside("iconv -f utf-16 -t utf-8 win.yml").ok();
        assert!(seen.contains("ghp_REDACTED") && !seen.contains("hunter22"), "{seen}");
        shop.inside(
            "iconv -f utf-16le -t utf-8 win.yml | sed 's/port: 1/port: 22/' | iconv -t utf-16le > new; mv new win.yml",
        )
        .ok();
        assert_eq!(fs::read(shop.real.join("win.yml")).unwrap(), encoded(22));
    });
}

#[test]
fn every_kind_of_placeholder_survives_a_save() {
    isolated(|shop| {
        let indented = crate::key_block().replace('\n', "\n  ");
        let files = [
            (
                "a.yml",
                format!(
                    "port: 1\na:\n  password: abcd\nb:\n  password: wxyz\nurl: redis://:hunter22@db\npem: |\n  {indented}"
                ),
            ),
            ("a.json", "{\"port\": 1, \"password\": 123456, \"db\": {\"pwd\": 1234}}".to_owned()),
        ];
        files.iter().for_each(|(path, text)| shop.write(path, text));
        shop.mount();
        let seen = shop.inside("sed -i -E '1s/: 1/: 22/' a.yml a.json; cat a.yml a.json").ok();
        assert!(
            ["abcd", "wxyz", "hunter22", "1234", &noise(100, 64)].iter().all(|value| !seen.contains(value)),
            "{seen}"
        );
        files.iter().for_each(|(path, text)| assert_eq!(shop.read_real(path), text.replacen(": 1", ": 22", 1)));
    });
}

#[test]
fn programs_and_installed_packages_work_after_a_remount() {
    isolated(|shop| {
        shop.write("node_modules/tls/test/key.pem", crate::key_block());
        shop.mount();
        shop.inside("mkdir target; cp /bin/bash /usr/bin/git target").ok();
        shop.remount();
        shop.inside("cmp target/bash /bin/bash; cmp target/git /usr/bin/git; target/bash -c true").ok();
        assert_eq!(shop.read_view("node_modules/tls/test/key.pem"), crate::key_block());
    });
}
