//! `veilfs review`: private copies and values that left a file.

use std::fs;

use crate::common::{Ran, app_yml, assert_no_secret, env_key, eventually, isolated, noise, token};
use crate::weak_password;

#[test]
fn accepting_merges_by_key_and_keeps_the_users_lines() {
    isolated(|shop| {
        shop.write(
            ".env",
            format!("\u{feff}# keys\r\nSTRIPE_KEY={}\r\nexport DEBUG=false # noisy\r\nPORT=1", env_key()),
        );
        shop.outside("chmod 640 .env").ok();
        shop.mount();
        shop.inside(&format!("cp .env.example .env; echo 'NEW=\"a b\"' >> .env; echo GH={} >> .env", token())).ok();
        let listed = shop.veilfs(&["review"]).ok();
        assert_no_secret(&listed);
        assert!(
            listed.contains("~ DEBUG=true") && listed.contains("+ NEW=\"a b\"") && listed.contains("= STRIPE_KEY="),
            "{listed}"
        );
        shop.veilfs(&["review", "--accept", ".env"]).ok();
        let merged = format!(
            "\u{feff}# keys\r\nSTRIPE_KEY={}\r\nexport DEBUG=true # noisy\r\nPORT=1\r\nNEW=\"a b\"\r\nGH={}\r\n",
            env_key(),
            token()
        );
        assert_eq!((shop.read_real(".env"), shop.outside("stat -c %a .env").ok().as_str()), (merged, "640\n"));
        assert_eq!((shop.read_view(".env").as_str(), shop.veilfs(&["review", "--json"]).ok().as_str()), ("", "[]\n"));
    });
}

#[test]
fn accepting_never_loses_a_real_secret() {
    isolated(|shop| {
        shop.write(".env.example", "STRIPE_KEY=your-key-here\n");
        shop.mount();
        shop.inside("cp .env.example .env").ok();
        shop.veilfs(&["review", "--accept", "all"]).ok();
        assert_eq!(shop.read_real(".env"), format!("STRIPE_KEY={}\nDEBUG=false\n", env_key()));
        shop.inside("echo STRIPE_KEY=other > .env").ok();
        shop.veilfs(&["review", "--accept", "all"]).ok();
        assert_eq!(
            shop.read_real(".env"),
            format!("# replaced: STRIPE_KEY={}\nSTRIPE_KEY=other\nDEBUG=false\n", env_key())
        );
    });
}

#[test]
fn with_keys_shown_only_the_agents_changes_are_merged() {
    isolated(|shop| {
        let env = |host: &str, debug: &str| {
            format!("STRIPE_KEY={}\nURL=postgres://app:{}@{host}/x\nDEBUG={debug}\n", env_key(), weak_password())
        };
        shop.write(".env", env("db", "false"));
        shop.write("veilfs.toml", "[redact]\nenv_files = 'keys'\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        shop.inside("sed -i s/false/true/ .env").ok();
        assert_no_secret(shop.read_view(".env"));
        shop.outside("sed -i s/@db/@db2/ .env").ok();
        shop.veilfs(&["review", "--accept", "all"]).ok();
        assert_eq!(shop.read_real(".env"), env("db2", "true"));
    });
}

#[test]
fn a_placeholder_never_reaches_a_real_env_file_and_a_secret_never_reaches_a_harmless_name() {
    isolated(|shop| {
        let real = format!("SIGNING_KEY={}\nDB_PASSWORD=tulip\nACCOUNT=4821\n", hex::encode(noise(5, 16)));
        shop.write(".env", &real);
        shop.write("veilfs.toml", "[redact]\nenv_files = 'keys'\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        shop.inside(". ./.env; head -2 .env > .env.test; echo PORT=1 >> .env.test").ok();
        shop.inside(
            ". ./.env; printf 'HOST=%s\\nTIMEOUT=%s\\nOLD_KEY=%s\\n' $DB_PASSWORD $ACCOUNT $SIGNING_KEY >> .env",
        )
        .ok();
        let listed = shop.veilfs(&["review"]).ok();
        assert!(
            listed.contains("where the agent can read it") && listed.contains("(with your real value)"),
            "{listed}"
        );
        shop.veilfs(&["review", "--accept", "all"]).ok();
        assert_eq!(shop.read_real(".env"), format!("{real}TIMEOUT=1000\nOLD_KEY={}\n", hex::encode(noise(5, 16))));
        assert_eq!(shop.read_real(".env.test"), "PORT=1\n");
    });
}

#[test]
fn a_kept_copy_stays_private_and_is_not_asked_about_again() {
    isolated(|shop| {
        let real = shop.read_real(".env");
        shop.mount();
        shop.inside("echo DEBUG=true > .env").ok();
        shop.veilfs(&["review", "--keep", ".env"]).ok();
        shop.remount();
        shop.inside("echo PORT=1 >> .env").ok();
        assert_eq!(shop.veilfs(&["review", "--json"]).ok(), "[]\n");
        assert!(shop.veilfs(&["review"]).ok().starts_with(".env: the agent's own copy is kept private"));
        shop.outside("veilfs review --accept all; veilfs review --discard all").ok();
        assert_eq!((shop.read_real(".env"), shop.read_view(".env").as_str()), (real, "DEBUG=true\nPORT=1\n"));
        shop.veilfs(&["review", "--discard", ".env"]).ok();
        shop.inside("echo PORT=2 >> .env").ok();
        assert!(shop.veilfs(&["review"]).ok().contains("+ PORT=2"));
    });
}

#[test]
fn new_files_are_accepted_whole_or_discarded() {
    isolated(|shop| {
        shop.mount();
        shop.inside("printf '# mine\\nA=1\\n' > conf/.env; printf 'use nix\\033[2J\\n' > .envrc").ok();
        let items: serde_json::Value = serde_json::from_str(&shop.veilfs(&["review", "--json"]).ok()).unwrap();
        assert_eq!((&items[0]["path"], &items[0]["details"][0]), (&".envrc".into(), &"+ use nix\\u{1b}[2J".into()));
        assert_eq!(shop.veilfs(&["review", "--accept", "all", "--discard", "nothing"]).code, 2);
        shop.inside("veilfs review --accept all").fails_with("is a view");
        shop.veilfs(&["review", "--accept", "all", "--discard", items[0]["id"].as_str().unwrap()]).ok();
        assert_eq!(shop.outside("cat conf/.env; test ! -e .envrc").ok(), "# mine\nA=1\n");
        eventually("the copy is gone", || !shop.inside("ls -A").ok().contains(".envrc"));
    });
}

#[test]
fn a_value_that_left_is_reported_and_restored_to_its_place() {
    isolated(|shop| {
        let pem =
            format!("-----BEGIN {0}-----\n{1}\n{2}\n-----END {0}-----\n", "PRIVATE KEY", noise(7, 64), noise(8, 64));
        shop.mount();
        for (path, content, edit) in [
            ("app.yml", app_yml(), "sed -i /token/d app.yml"),
            ("app.yml", app_yml(), "sed -i 's/token: .*/token: $TOKEN/' app.yml"),
            ("app.yml", app_yml(), "sed -i s/REDACTED/oops/ app.yml"),
            ("app.yml", app_yml(), "rm app.yml"),
            ("key.pem", pem.clone(), "sed -i 2,3d key.pem"),
            ("key.pem", pem.clone(), ": > key.pem"),
        ] {
            shop.write(path, &content);
            eventually("the file shows", || shop.view.join(path).exists());
            shop.inside(edit).ok();
            let listed = shop.veilfs(&["review"]).ok();
            assert_no_secret(&listed);
            assert!(listed.contains("left the file"), "{edit}: {listed}");
            shop.veilfs(&["review", "--restore", path]).ok();
            assert_eq!(shop.read_real(path), content, "{edit}");
        }
    });
}

#[test]
fn pruning_empties_the_store_of_all_that_it_does_not_need() {
    isolated(|shop| {
        shop.write("gone.yml", format!("key: {}\n", env_key()));
        shop.write("db.yml", format!("password: {}\n", weak_password()));
        shop.mount();
        shop.inside("rm gone.yml; sed -i s/3000/4000/ app.yml; sed -i 's/password: //' db.yml").ok();
        shop.veilfs(&["review", "--prune", "all"]).ok();
        let journal = fs::read_to_string(shop.state().join("store/journal")).unwrap();
        let stored = [env_key(), token(), weak_password()].map(|secret| journal.contains(&hex::encode(secret)));
        assert_eq!(stored, [false, false, true]);
        shop.inside("new=$(cat app.yml); echo \"${new/4000/3000}\" > app.yml").ok();
        assert_eq!(shop.read_real("app.yml"), app_yml());
        shop.remount();
        assert!(!shop.read_view("db.yml").contains(&weak_password()));
    });
}

#[test]
fn on_a_terminal_it_asks_about_each_item() {
    isolated(|shop| {
        shop.mount();
        shop.inside("echo A=1 >> .env; echo B=1 > .envrc; rm app.yml").ok();
        let said = Ran::of(
            shop.command("sh").args(["-c", "printf 'what\\na\\ns\\nR\\n' | script -qec 'veilfs review' /dev/null"]),
        )
        .ok();
        assert!(said.contains("[a]ccept, [d]iscard") && said.contains("[r]estore, [p]rune"), "{said}");
        assert!(shop.read_real(".env").ends_with("A=1\n") && !shop.real.join(".envrc").exists());
        assert_eq!(shop.read_real("app.yml"), app_yml());
    });
}
