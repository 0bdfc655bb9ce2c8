//! Which SQLite databases are withheld, and that nothing then damages them.

use crate::common::{isolated, noise};
use crate::{assert_served, assert_withheld, prepare};

fn anthropic_key() -> String {
    ["sk-ant", "api03", &(noise(5, 93) + "AA")].join("-")
}

#[test]
fn a_secret_is_found_wherever_a_database_keeps_it() {
    isolated(|shop| {
        let key = anthropic_key();
        let table = "create table t(id integer primary key, owner text, note text, more text);";
        let filler = "insert into t(owner) select 'user' || value from generate_series(1, 900);";
        let row = |value: &str| format!("insert into t(owner, note, more) values ('alice', {value}, 'more');");
        let keep = "pragma secure_delete=off;";
        let cases = [
            ("glued", format!("{table} {filler} {}", row(&format!("'{key}'"))), "the table `t`"),
            ("index", format!("{table} create index i on t(note); {}", row("'$T'")), "holds a secret"),
            ("wide", format!("pragma encoding='UTF-16le'; {table} {}", row("'$T'")), "the table `t`"),
            (
                "spanning",
                format!("pragma page_size=512; {table} {}", row("printf('%.*c $T %.*c', 520, '.', 3000, '.')")),
                "`t`",
            ),
            (
                "column",
                "create table users(name, password); insert into users values ('al', 'tulipgarden42');".into(),
                "`users`",
            ),
            (
                "setting",
                "create table s(name, value); insert into s values ('smtp_password', 'tulipgarden42');".into(),
                "`s`",
            ),
            ("blob", format!("{table} {}", row("readfile('t.gz')")), "`note` holds a secret"),
            (
                "deleted",
                format!("{keep} {table} {filler} {} {filler} delete from t where owner = 'alice';", row("'$T'")),
                "deleted row",
            ),
            (
                "dropped",
                format!("{keep} {table} {filler} {} {filler} drop table t;", row(&format!("'{key}'"))),
                "holds a secret",
            ),
        ];
        for (name, sql, _) in &cases {
            prepare(shop, &format!("echo $T | gzip > t.gz; sqlite3 $P/{name}.db \"{sql}\""));
        }
        prepare(
            shop,
            &format!(
                "sqlite3 $P/clean.db \"{keep} {table} {filler} {} delete from t where id % 3 = 0;
                create table users(name, password); insert into users values ('al', ''), ('bo', null);\"
                tar czf $P/backup.tgz -C $P column.db",
                row("hex(randomblob(9000))")
            ),
        );
        shop.mount();
        cases.iter().for_each(|(name, _, reason)| assert_withheld(shop, &format!("{name}.db"), reason));
        assert_withheld(shop, "backup.tgz", "`column.db` holds a secret in the table `users`");
        assert_served(shop, "clean.db");
    });
}

#[test]
fn a_secret_in_the_log_withholds_the_whole_database_and_no_row_is_lost() {
    isolated(|shop| {
        prepare(
            shop,
            r#"cd $P; sqlite3 app.db 'pragma journal_mode=wal; create table t(name, password)'
            sqlite3 app.db '.dbconfig no_ckpt_on_close on' "insert into t values ('al', 'tulipgarden42');
                insert into t(name) select value from generate_series(1, 100)""#,
        );
        shop.mount();
        shop.inside("sqlite3 app.db .tables").fails_with("unable to open");
        for path in ["app.db", "app.db-wal", "app.db-shm"] {
            assert_withheld(shop, path, "holds a secret in the table `t`");
            let over = format!("echo x > x; mv x {path}");
            let cut = format!("perl -e 'truncate(\"{path}\", 0) or die $!'");
            for script in [format!("rm -f {path}"), format!("mv {path} y"), format!(": > {path}"), over, cut] {
                shop.inside(&script).fails_with("Permission denied");
            }
        }
        shop.inside("echo x > app.db-journal").fails_with("Permission denied");
        assert!(shop.veilfs(&["scan"]).ok().contains("3 withheld"));
        assert_eq!(shop.outside("sqlite3 app.db 'select count(*) from t'").ok(), "101\n");
    });
}

#[test]
fn a_secret_in_a_journal_withholds_the_database() {
    isolated(|shop| {
        prepare(
            shop,
            &format!(
                r#"sqlite3 $P/app.db "pragma journal_mode=persist; pragma secure_delete=on; create table t(a, b);
                insert into t values ('alice', '{}'); delete from t""#,
                anthropic_key()
            ),
        );
        shop.mount();
        assert_withheld(shop, "app.db", "belongs with a -journal file");
        assert_withheld(shop, "app.db-journal", "holds a secret");
    });
}

#[test]
fn companions_follow_the_policy_for_their_database() {
    isolated(|shop| {
        for name in ["cookies.sqlite", "open.db"] {
            let sql = "pragma journal_mode=wal; create table t(a); insert into t values ('$T')";
            prepare(shop, &format!("sqlite3 $P/{name} '.dbconfig no_ckpt_on_close on' \"{sql}\""));
        }
        shop.write("veilfs.toml", "[paths]\nunscanned = [\"/open.db\"]\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        assert_eq!(
            shop.inside("ls | grep -c cookies || true; sqlite3 open.db 'select count(*) from t'").ok(),
            "0\n1\n"
        );
    });
}
