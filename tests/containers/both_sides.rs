//! A SQLite database with no secret, in use by several processes, on one side of the mount or on both.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::common::{Ran, Shop, isolated};

const COMMITS: usize = 150;

/// How a writer connects.
#[derive(Clone, Copy)]
enum Connection {
    Kept,
    ForEachCommit,
}

/// Makes `COMMITS` commits, each again until it succeeds, and prints how many tries have failed.
fn writer(dir: &Path, name: &str, connection: Connection) -> Child {
    let script = r#"
import sqlite3, sys, time
name, count, keep = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "0"
db, failed, done = None, 0, 0
while done < count:
    try:
        db = db or sqlite3.connect("app.db", timeout=30, isolation_level=None)
        db.execute("pragma synchronous=off")
        db.execute("insert into t values (?, ?, zeroblob(300))", (name, done))
        done += 1
    except sqlite3.OperationalError as error:
        assert "lock" in str(error), error
        failed += 1
    if not keep:
        db = db.close()
    time.sleep(0.001)
print(failed)
"#;
    let args = ["-c", script, name, &COMMITS.to_string(), &(connection as u8).to_string()];
    let mut command = Command::new("python3");
    command.args(args).current_dir(dir).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Runs a writer in each of `dirs` at once, checks that every commit is there, and returns how many tries have failed.
fn write_at_once(shop: &Shop, mode: &str, dirs: &[&Path], connection: Connection) -> usize {
    let sql = format!("pragma journal_mode={mode}; create table t(who, n, pad); create index i on t(n)");
    shop.outside(&format!("rm -f app.db*; sqlite3 app.db '{sql}'")).ok();
    let writers: Vec<_> = dirs.iter().enumerate().map(|(n, dir)| writer(dir, &n.to_string(), connection)).collect();
    let failed = |writer: Child| Ran::from(writer.wait_with_output().unwrap()).ok().trim().parse::<usize>().unwrap();
    let failed = writers.into_iter().map(failed).sum();
    for dir in [&shop.real, &shop.view] {
        let check =
            "sqlite3 app.db 'pragma integrity_check; select count(*), count(distinct who || \".\" || n) from t'";
        assert_eq!(shop.shell(dir, check).ok(), format!("ok\n{0}|{0}\n", COMMITS * dirs.len()), "{mode}");
    }
    failed
}

fn on_both_sides_and_two_mounts(mode: &'static str) {
    isolated(|shop| {
        let second = shop.dir.join("second");
        std::fs::create_dir(&second).unwrap();
        shop.mount();
        Ran::of(shop.command("veilfs").args(["mount", "--background"]).arg(&shop.real).arg(&second)).ok();
        for connection in [Connection::Kept, Connection::ForEachCommit] {
            write_at_once(shop, mode, &[&shop.real, &shop.view, &second], connection);
        }
    });
}

#[test]
fn no_commit_is_lost_with_a_write_ahead_log() {
    on_both_sides_and_two_mounts("wal");
}

#[test]
fn no_commit_is_lost_with_a_rollback_journal() {
    on_both_sides_and_two_mounts("delete");
}

#[test]
fn several_processes_in_the_view_work_as_they_do_natively() {
    isolated(|shop| {
        shop.mount();
        for mode in ["wal", "delete"] {
            assert_eq!(write_at_once(shop, mode, &[shop.view.as_path(); 3], Connection::Kept), 0, "{mode}");
        }
    });
}

/// A `sqlite3` shell that stays connected.
struct Session(Child);

impl Session {
    fn start(dir: &Path) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", "exec sqlite3 app.db 2>&1"]).current_dir(dir).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    /// Runs `sql`, which must print one line.
    fn ask(&mut self, sql: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "{sql}").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    fn kill(mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn while_the_user_has_a_log_open_the_agent_gets_an_error_and_afterwards_every_row() {
    isolated(|shop| {
        shop.mount();
        shop.inside("sqlite3 app.db 'pragma journal_mode=wal; create table t(a)'; cat app.db > /dev/null").ok();
        let mut user = Session::start(&shop.real);
        assert_eq!(user.ask("insert into t values (1) returning a;"), "1");
        shop.inside("sqlite3 app.db 'insert into t values (2)'").fails_with("lock");
        assert_eq!(user.ask("insert into t values (3); select count(*) from t;"), "2");
        user.kill();
        assert_eq!(shop.inside("sqlite3 app.db 'select a from t'").ok(), "1\n3\n");
    });
}

#[test]
fn the_agent_rolls_back_what_a_crash_outside_has_left_half_written() {
    isolated(|shop| {
        let sql = "create table t(a); insert into t select 0 from generate_series(1, 20000)";
        shop.outside(&format!("sqlite3 app.db '{sql}'")).ok();
        shop.mount();
        let mut agent = Session::start(&shop.view);
        for _ in 0..5 {
            assert_eq!(agent.ask("select sum(a) from t;"), "0");
            let mut user = Session::start(&shop.real);
            assert_eq!(user.ask("pragma cache_size=2; begin; update t set a = 7; select 1;"), "1");
            user.kill();
        }
        assert_eq!(agent.ask("select sum(a) from t;"), "0");
        agent.kill();
    });
}
