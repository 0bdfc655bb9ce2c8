//! However a masked file is saved, it keeps its real values; an emptied one is the agent's own.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::common::{Shop, app_yml, assert_no_secret, env_key, hidden_value, isolated, noise, token};
use crate::weak_password;

/// Each changes the port of `app.yml`.
const SAVES: [(&str, &str); 10] = [
    ("in place", "printf 4 | dd of=app.yml bs=1 seek=$(grep -bo 3000 app.yml | cut -d: -f1) conv=notrunc status=none"),
    ("overwrite", "new=$(sed s/3000/4000/ app.yml); echo \"$new\" > app.yml"),
    ("sed -i", "sed -i s/3000/4000/ app.yml"),
    ("vim", "vim -u NONE -N -es -c 'set writebackup backupcopy=no backupskip=' -c %s/3000/4000/ -c wq app.yml"),
    ("one byte a write", "sed s/3000/4000/ app.yml > ~/new; dd if=~/new of=app.yml bs=1 status=none"),
    ("temp file and rename", "sed s/3000/4000/ app.yml > .tmp1; mv .tmp1 app.yml"),
    ("backup rename", "mv app.yml app.yml~; sed s/3000/4000/ app.yml~ > app.yml; rm app.yml~"),
    (
        "mv from another filesystem",
        "sed s/3000/4000/ app.yml > ~/new; chmod --reference=app.yml ~/new; mv ~/new app.yml",
    ),
    ("unlink and recreate", "sed s/3000/4000/ app.yml > ~/new; rm app.yml; cat ~/new > app.yml"),
    (
        "mmap",
        "python3 -c \"import mmap; f = open('app.yml', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[m.find(b'3000')] = ord('4'); m.flush()\"",
    ),
];

fn settings() -> String {
    format!("{}password: {}\n", app_yml(), weak_password())
}

fn assert_saved(shop: &Shop, how: &str) {
    assert_eq!(shop.read_real("app.yml"), settings().replace("3000", "4000"), "{how}");
    for dir in [&shop.real, &shop.view] {
        assert_eq!(fs::metadata(dir.join("app.yml")).unwrap().permissions().mode() & 0o777, 0o640, "{how}");
    }
    let seen = shop.read_view("app.yml");
    assert_no_secret(&seen);
    assert!(seen.contains("4000") && !seen.contains(&weak_password()), "{how}: {seen}");
}

#[test]
fn every_way_of_saving_keeps_the_values_the_comments_and_the_mode() {
    isolated(|shop| {
        for (how, script) in SAVES {
            shop.write("app.yml", settings());
            shop.outside("chmod 640 app.yml; rm -rf ~/.local").ok();
            shop.mount();
            shop.inside(script).ok();
            assert_saved(shop, how);
            assert_eq!(shop.veilfs(&["review"]).ok(), "Nothing awaits review.\n", "{how}");
            shop.unmount();
        }
    });
}

#[test]
fn a_copy_read_before_a_remount_still_saves() {
    isolated(|shop| {
        shop.write("app.yml", settings());
        shop.outside("chmod 640 app.yml").ok();
        shop.mount();
        let seen = shop.read_view("app.yml");
        shop.remount();
        fs::remove_file(shop.view.join("app.yml")).unwrap();
        shop.remount();
        fs::write(shop.view.join("app.yml"), seen.replace("3000", "4000")).unwrap();
        assert_saved(shop, "after a remount");
    });
}

#[test]
fn two_passwords_of_one_length_each_return_to_their_place() {
    isolated(|shop| {
        shop.write("db.yml", "dev:\n  password: tulip42rose\nprod:\n  password: maple77leaf\n");
        shop.mount();
        shop.inside("(tail -n 2 db.yml; head -n 2 db.yml) > t; mv t db.yml").ok();
        assert_eq!(shop.read_real("db.yml"), "prod:\n  password: maple77leaf\ndev:\n  password: tulip42rose\n");
    });
}

#[test]
fn a_placeholder_copied_to_another_file_stays_literal() {
    isolated(|shop| {
        shop.mount();
        shop.inside("sed -i s/3000/4000/ app.yml; cp app.yml example.yml; cp app.yml t; ln t linked.yml").ok();
        shop.inside("mv t app.yml").fails_with("not permitted");
        for copy in ["example.yml", "linked.yml"] {
            assert_eq!(shop.read_real(copy), shop.read_view("app.yml"));
        }
    });
}

#[test]
fn a_directory_put_back_in_place_gets_its_values_back() {
    isolated(|shop| {
        shop.write("api/app.yml", app_yml());
        shop.mount();
        shop.inside("cp -r api api.new; rm -r api; mv api.new api").ok();
        assert_eq!(shop.read_real("api/app.yml"), app_yml());
        assert_no_secret(shop.read_view("api/app.yml"));
    });
}

#[test]
fn what_the_agent_wrote_reads_back_as_written() {
    isolated(|shop| {
        let fake = format!("{}_{}", "ghp", noise(9, 36));
        let test = format!("token: {fake}\npassword: made4up2test\n");
        shop.mount();
        fs::write(shop.view.join("fixture.yml"), &test).unwrap();
        shop.inside("cat fixture.yml >> app.yml; mv fixture.yml test.yml; chmod 600 test.yml").ok();
        for _ in 0..2 {
            assert_eq!(shop.read_view("test.yml"), test);
            assert!(shop.read_view("app.yml").ends_with(&test));
            assert_no_secret(shop.read_view("app.yml"));
            shop.remount();
        }
        shop.outside(&format!("echo other: {} >> test.yml", token())).ok();
        assert!(shop.read_view("test.yml").contains(&fake));
        assert_no_secret(shop.read_view("test.yml"));
    });
}

/// The first of these also stands for a program that the daemon starts, which closes its copy of every open file.
#[test]
fn it_stays_the_agents_own_when_another_process_changes_none_of_its_bytes() {
    isolated(|shop| {
        shop.mount();
        let changes = [": >> $f", "touch $f", "chmod 600 $f", "cat $f > ~/copy; cat ~/copy > $f"];
        for (seed, (change, remount)) in (40..).zip(changes.iter().flat_map(|it| [(it, false), (it, true)])) {
            let (name, test) = (format!("{seed}.yml"), format!("token: {}_{}\n", "ghp", noise(seed, 36)));
            // Nothing is recorded of a file while it is open.
            let mut open = fs::File::create(shop.view.join(&name)).unwrap();
            open.write_all(test.as_bytes()).unwrap();
            shop.outside(&format!("f={name}; {change}")).ok();
            if remount {
                drop(open);
                shop.remount();
            }
            assert_eq!(shop.read_view(&name), test, "{change}");
        }
    });
}

#[test]
fn an_emptied_file_is_the_agents_own_and_lasts() {
    isolated(|shop| {
        let real = shop.read_real(".env");
        shop.mount();
        assert_eq!(shop.inside("cat .env > t; echo N=1 >> t; mv t .env; cat .env").ok(), "N=1\n");
        assert_eq!(
            shop.inside("cp .env.example .env; echo A=1 >> .env; sed -i s/A=1/A=2/ .env; cat .env").ok(),
            "STRIPE_KEY=\nDEBUG=true\nA=2\n"
        );
        shop.inside("mkdir api; echo B=1 > api/.env; chmod 600 .env").ok();
        shop.remount();
        assert_eq!(
            shop.inside("tail -n 1 .env; stat -c %a .env; ls -A api; cat api/.env").ok(),
            "A=2\n600\n.env\nB=1\n"
        );
        assert_eq!((shop.read_real(".env"), shop.outside("ls -A api; test ! -e t").ok()), (real, String::new()));
        shop.inside("rmdir api").fails_with("not empty");
        assert_eq!(shop.inside("mv api/.env api/.env.old; mv api/.env.old plain; cat plain; rmdir api").ok(), "B=1\n");
        assert_eq!(shop.read_real("plain"), "B=1\n");
    });
}

#[test]
fn a_file_that_is_open_while_it_becomes_the_env_file_goes_on_working() {
    isolated(|shop| {
        shop.mount();
        assert_eq!(
            shop.inside("exec 3> t 4< .env; echo A=1 >&3; mv t .env; touch x y z; echo B=2 >&3; cat .env").ok(),
            "A=1\nB=2\n"
        );
        assert!(shop.read_real(".env").contains(&env_key()));
    });
}

#[test]
fn hidden_and_emptied_files_survive_rm_and_git_clean() {
    isolated(|shop| {
        shop.outside("git init -q; git add README.md veilfs.toml; git commit -qm first").ok();
        shop.mount();
        shop.inside("rm -rf conf").fails_with("not empty");
        shop.inside("rm .env").fails_with("not permitted");
        shop.inside("git clean -fdx").fails_with(".env");
        assert_eq!(shop.read_real("conf/prod/key"), hidden_value());
        assert!(shop.read_real(".env").contains(&env_key()));
    });
}

#[test]
fn sqlite_in_wal_mode_loses_nothing() {
    isolated(|shop| {
        shop.mount();
        let script = "sqlite3 db 'pragma journal_mode = wal; create table t (w, n)' >/dev/null
            for w in 1 2 3 4; do
                for n in $(seq 25); do sqlite3 -cmd '.timeout 60000' db \"insert into t values ($w, $n)\"; done &
            done; wait";
        shop.inside(script).ok();
        shop.unmount();
        assert_eq!(shop.outside("sqlite3 db 'pragma integrity_check; select count(*) from t'").ok(), "ok\n100\n");
    });
}

#[test]
fn eight_writers_appending_and_renaming_lose_nothing() {
    isolated(|shop| {
        shop.mount();
        let script = "for w in $(seq 8); do
                for n in $(seq 25); do echo \"# $w $n\" >> app.yml; echo $n > t$w; mv t$w last; cat last >/dev/null; done &
            done; wait";
        assert_eq!(shop.inside(script).err, "");
        let real = shop.read_real("app.yml");
        assert!(real.starts_with(&app_yml()));
        assert_eq!(real.lines().skip(4).collect::<std::collections::BTreeSet<_>>().len(), 200);
        assert_eq!(shop.read_view("last"), "25\n");
    });
}
