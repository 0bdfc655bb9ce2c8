//! Protection follows the file through links, renames, late creation and outside saves.

use std::fs;
use std::io::Read;

use crate::common::{assert_no_secret, env_key, eventually, isolated};
use crate::weak_password;

#[test]
fn links_and_renames_are_refused_or_still_protected() {
    isolated(|shop| {
        shop.mount();
        assert_eq!(shop.inside("ln -s .env n; cat n").ok(), "");
        for script in [
            "ln .env h",
            "mv .env e.txt",
            "mv .env .env.bak",
            "mv conf c2",
            "ln app.yml a.rs",
            "ln -s README.md .envrc",
            "mkfifo .env.local",
        ] {
            shop.inside(script).fails_with("not permitted");
        }
        assert_eq!(
            shop.outside("ls -A | LC_ALL=C sort | xargs").ok(),
            ".env .env.example README.md app.yml conf n veilfs.toml\n"
        );
        assert_eq!(shop.expect_event("refused", "conf")["rule"], "/conf/prod/");
    });
}

#[test]
fn a_directory_moves_when_all_below_it_stays_protected() {
    isolated(|shop| {
        shop.write("api/.env", "A=1\n");
        shop.write("api/.ssh/id", "x");
        shop.mount();
        assert_eq!(shop.inside("echo B=2 >> api/.env; mv api web; ls -A web; cat web/.env").ok(), ".env\nB=2\n");
        assert_eq!(shop.outside("cat web/.env web/.ssh/id").ok(), "A=1\nx");
        shop.inside("mkdir -p node_modules; mv web node_modules/").fails_with("not permitted");
    });
}

#[test]
fn a_renamed_directory_cannot_plant_a_protected_path() {
    isolated(|shop| {
        shop.mount();
        shop.inside("mkdir x; echo k > x/master.key; mv x config").fails_with("Permission denied");
        shop.inside("mkdir y; echo k > y/secrets; mv y .kamal").fails_with("Permission denied");
    });
}

#[test]
fn late_files_and_outside_saves_are_protected() {
    isolated(|shop| {
        shop.mount();
        shop.inside("ls -R; cat .env").ok();
        shop.outside("mkdir -p a/b; cp .env a/b/.envrc; sed -i s/false/true/ .env").ok();
        eventually("the new file shows", || shop.view.join("a/b/.envrc").exists());
        assert_eq!(shop.inside("cat a/b/.envrc .env").ok(), "");
    });
}

#[test]
fn the_users_own_links_are_covered_by_every_name() {
    isolated(|shop| {
        shop.write("shared/settings.txt", "PIN=1234\n");
        shop.write("keys/a", "hidden");
        fs::write(shop.dir.join("outer"), format!("K={}\n", env_key())).unwrap();
        shop.outside("ln .env hard.txt; ln conf/prod/key key.txt; ln -s shared/settings.txt .env.local; ln -s $PWD/../outer .envrc; ln -s keys .ssh").ok();
        shop.mount();
        assert_eq!(shop.inside("cat hard.txt .env.local shared/settings.txt .envrc").ok(), "");
        assert!(!shop.view.join("key.txt").exists() && !shop.view.join("keys").exists());
        shop.outside("sed -i s/1234/4321/ shared/settings.txt; sed -i s/false/true/ hard.txt").ok();
        assert_eq!(shop.inside("cat hard.txt shared/settings.txt").ok(), "");
        shop.inside("mv shared open").fails_with("not permitted");
    });
}

#[test]
fn a_hard_link_is_scanned_by_its_strictest_name() {
    isolated(|shop| {
        shop.write("db.yml", format!("password: {}\n", weak_password()));
        shop.outside("ln db.yml db.rs").ok();
        shop.mount();
        assert!(!shop.read_view("db.rs").contains(&weak_password()));
        shop.inside("rm db.yml").ok();
        shop.remount();
        assert!(!shop.read_view("db.rs").contains(&weak_password()));
    });
}

#[test]
fn an_outside_rename_keeps_the_protection() {
    isolated(|shop| {
        shop.mount();
        shop.outside("mv .env e.txt; mv conf c2").ok();
        eventually("both show", || shop.view.join("e.txt").exists() && shop.view.join("c2/dev.txt").exists());
        assert_eq!(shop.inside("cat e.txt; ls c2").ok(), "dev.txt\n");
    });
}

#[test]
fn an_open_file_that_becomes_protected_stops_reading() {
    isolated(|shop| {
        shop.write("draft.txt", "");
        shop.mount();
        let mut held = fs::File::open(shop.view.join("draft.txt")).unwrap();
        shop.outside("mv draft.txt .env.prod").ok();
        eventually("the rename shows", || shop.view.join(".env.prod").exists());
        shop.outside("echo PIN=1234 >> .env.prod").ok();
        let mut seen = String::new();
        let _ = held.read_to_string(&mut seen);
        assert_eq!(seen, "");
    });
}

#[test]
fn a_secret_written_outside_after_the_open_is_masked() {
    isolated(|shop| {
        shop.mount();
        shop.inside("echo start > out.log").ok();
        let mut held = fs::File::open(shop.view.join("out.log")).unwrap();
        shop.outside("cat app.yml >> out.log").ok();
        let mut seen = String::new();
        eventually("the new lines show", || held.read_to_string(&mut seen).is_ok() && seen.contains("port"));
        assert_no_secret(seen);
        shop.expect_event("redacted", "out.log");
    });
}

#[test]
fn a_directory_with_protected_files_cannot_be_locked_against_the_next_mount() {
    isolated(|shop| {
        shop.write("api/.env", "A=1\n");
        shop.mount();
        shop.inside("chmod 000 api").fails_with("not permitted");
        shop.inside("chmod 700 api; mkdir plain; chmod 000 plain").ok();
    });
}
