//! Logins to a real PostgreSQL server, with a placeholder for the password.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::{Ran, isolated, noise, started_by_root};
use crate::internet::{ADDRESS, Internet};
use crate::{NETWORKS, logged};

fn password() -> String {
    format!("{}@/{}", noise(31, 10), noise(32, 10))
}

fn url(user: &str, rest: &str) -> String {
    format!("postgresql://{user}:{}@{rest}", password().replace('@', "%40").replace('/', "%2F"))
}

/// Starts a server at `db.test` and on the loopback. `app` logs in with SCRAM, `old` with MD5 and `plain` with the
/// password itself. All three have the same password, and `guest` has another.
fn start_server(net: &Internet) {
    let dir = net.shop.dir.join("db");
    fs::create_dir(&dir).unwrap();
    // tests/run.sh unpacks the server there, unless the machine has one. The server's user cannot reach that directory.
    let servers = net.shop.dir.join("servers");
    fs::create_dir(&servers).unwrap();
    rustix::mount::mount_bind(concat!(env!("CARGO_TARGET_TMPDIR"), "/servers"), &servers)
        .expect("tests/run.sh makes it");
    let mut command = Command::new(if started_by_root() { "env" } else { "unshare" });
    if started_by_root() {
        std::os::unix::fs::chown(&dir, Some(65534), Some(65534)).unwrap();
        command.uid(65534).gid(65534);
    } else {
        command.args(["--map-user=1000", "--map-group=1000"]);
    }
    let script = format!(
        r#"umask 077; PATH=$(dirname "$(ls {{"$PWD"/../servers,}}/usr/lib/postgresql/*/bin/initdb 2> /dev/null | tail -n 1)"):$PATH
        initdb --no-sync -U boss -D data > /dev/null; printf %s "$0" > data/server.crt; printf %s "$1" > data/server.key
        printf '%s\n' 'local all all trust' 'host all old all md5' 'host all plain all password' \
            'host all all all scram-sha-256' > data/pg_hba.conf
        pg_ctl -s -w -D data -l log -o "-k $PWD -h 127.0.0.1,{ADDRESS} -c ssl=on -c fsync=off" start
        psql -q -h "$PWD" -U boss postgres -c "create user app password '$2'; create user plain password '$2';
            create user guest password 'guest'; set password_encryption = md5; create user old password '$2'" \
            -c 'create database shop owner app'"#
    );
    Ran::of(command.current_dir(dir).args(["bash", "-ec", &script]).args(&net.identity).arg(password())).ok();
}

#[track_caller]
fn run(net: &Internet, policy: &str, url: &str, script: &str) -> Ran {
    net.shop.write(".env", format!("DATABASE_URL={url}\n"));
    let ran = net.run(policy, "DATABASE_URL", &format!("echo \"$DATABASE_URL\" >&2\n{script}"));
    assert!(!ran.to_string().contains(&noise(32, 10)), "{ran}");
    ran
}

const WHO: &str = r#"psql -At "$DATABASE_URL" -c 'select current_user'"#;

#[test]
fn psql_node_pg_and_psycopg_migrate_query_and_cancel() {
    isolated(|shop| {
        let net = Internet::start(shop);
        start_server(&net);
        let script = r#"psql -q "$DATABASE_URL" -c 'drop table if exists orders; create table orders as select 7 as id'
            node -e 'const pool = new (require("pg").Pool)({ connectionString: process.env.DATABASE_URL });
                pool.query("select id from orders").then((found) => { console.log(found.rows[0].id); pool.end(); })'
            /usr/bin/python3 -c 'import os, psycopg, threading
db, watcher = (psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) for _ in "ab")
print(db.execute("select id + %s from orders", [1]).fetchone())
def cancel() -> None:
    while not watcher.execute("select 1 from pg_stat_activity where wait_event = %s", ["PgSleep"]).fetchone(): pass
    db.cancel()
threading.Thread(target=cancel).start()
try: db.execute("select pg_sleep(100)")
except psycopg.errors.QueryCanceled: print("cancelled")'"#;
        let packages = net.share_packages();
        for network in NETWORKS {
            for server in ["localhost/shop", "db.test:5432/shop?sslmode=verify-full&channel_binding=require"] {
                let out = run(&net, &format!("{network}{packages}"), &url("app", server), script).ok();
                assert_eq!(out, "7\n(8,)\ncancelled\n", "{network} {server}");
            }
        }
        assert_eq!(logged(shop, "used")[0], "login localhost:5432 DATABASE_URL accepted");
    });
}

#[test]
fn the_password_goes_only_to_its_own_server_for_its_own_user() {
    isolated(|shop| {
        let net = Internet::start(shop);
        start_server(&net);
        for user in ["old", "plain"] {
            assert_eq!(run(&net, "", &url(user, "db.test/shop"), WHO).ok(), format!("{user}\n"));
            let unencrypted = url(user, "db.test/shop?sslmode=disable");
            run(&net, "", &unencrypted, WHO).fails_with("is not sent without TLS unless the server uses SCRAM");
        }
        let real = url("app", "db.test/shop");
        let edited = |change: &str| {
            format!("DATABASE_URL=${{DATABASE_URL/{change}}}; echo DATABASE_URL=$DATABASE_URL > .env\n{WHO}")
        };
        run(&net, "", &real, &edited("db.test/other.test")).fails_with("password authentication failed");
        run(&net, "", &real, &edited("db.test/localhost")).fails_with("password authentication failed");
        run(&net, "", &real, &edited("app:/plain:")).fails_with("is the password of another user");
        run(&net, "", &real, &edited("app:/app:x")).fails_with("password authentication failed");
        assert_eq!(run(&net, "", &real, &edited("app:*@/guest:guest@")).ok(), "guest\n");
        // The agent's own `.env` now names another user, and the next run still reads the real one.
        assert_eq!(net.run("", "DATABASE_URL", WHO).ok(), "app\n");
        assert_eq!(logged(shop, "used").len(), 3);

        let mut distrusting = net.sandbox("", "DATABASE_URL", WHO);
        Ran::of(distrusting.env_remove("SSL_CERT_FILE")).fails_with("invalid peer certificate");
        shop.write(".env", format!("DATABASE_URL={real}?sslrootcert={}\n", net.authority.display()));
        assert_eq!(Ran::of(&mut distrusting).ok(), "app\n");

        shop.write(".env", format!("PGPASSWORD='{}'\n", password()));
        let policy = "secrets.PGPASSWORD = { dotenv = '.env', hosts = ['db.test:5432'], send = ['postgres'] }";
        assert_eq!(net.run(policy, "PGPASSWORD", "psql -At -h db.test shop app -c 'select 1'").ok(), "1\n");
    });
}
