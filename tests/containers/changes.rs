//! What the agent may do to a withheld archive, and the containers that it writes itself.

use std::io::{Read, Seek, Write};

use crate::common::{eventually, isolated, noise};
use crate::{assert_served, assert_withheld, prepare};

#[test]
fn a_withheld_archive_can_only_be_removed_or_replaced_whole() {
    isolated(|shop| {
        prepare(
            shop,
            "echo $T > t; zip -q0 a.zip t; for n in a b c d; do cp a.zip $P/$n.zip; done; mkdir $P/node_modules",
        );
        let before = std::fs::read(shop.real.join("a.zip")).unwrap();
        shop.mount();
        for script in ["echo x >> a.zip", "truncate -s 10 a.zip", "printf x | dd of=a.zip conv=notrunc"] {
            shop.inside(script).fails_with("Permission denied");
        }
        shop.inside("ln a.zip e.zip").fails_with("not permitted");
        assert_eq!(std::fs::read(shop.real.join("a.zip")).unwrap(), before);

        shop.inside("rm b.zip; echo new > c.zip; echo newer > e; mv e d.zip; mv a.zip f.zip").ok();
        assert_eq!(shop.inside("cat c.zip d.zip; ls *.zip").ok(), "new\nnewer\nc.zip\nd.zip\nf.zip\n");
        assert_withheld(shop, "f.zip", "holds a secret");
        shop.unmount();
        let journal = std::fs::read_to_string(shop.state().join("store/journal")).unwrap();
        assert!(!journal.contains(&hex::encode(crate::common::token())));
    });
}

#[test]
fn a_file_that_becomes_withheld_while_open_is_no_longer_read_or_written() {
    isolated(|shop| {
        prepare(shop, "seq 9 | gzip > $P/a.gz");
        shop.mount();
        let mut file = std::fs::File::options().read(true).write(true).open(shop.view.join("a.gz")).unwrap();
        file.read_to_end(&mut Vec::new()).unwrap();
        prepare(shop, "echo $T | gzip >> $P/a.gz");
        let real = std::fs::read(shop.real.join("a.gz")).unwrap();
        assert!(file.write_all(b"x").is_err());
        eventually("reads fail", || {
            let mut bytes = Vec::new();
            let failed = file.rewind().and_then(|()| file.read_to_end(&mut bytes)).is_err();
            assert!(bytes.len() < real.len());
            failed
        });
        assert_eq!(std::fs::read(shop.real.join("a.gz")).unwrap(), real);
    });
}

#[test]
fn the_agents_own_containers_stay_readable_until_the_user_changes_them() {
    isolated(|shop| {
        shop.mount();
        let fake = ["ghp", &noise(7, 36)].join("_");
        shop.inside(&format!(
            "echo {fake} > t; zip -q a.zip t; head -c 5M /dev/urandom > big; tar cf b.tmp t big; mv b.tmp b.tar
            sqlite3 c.db \"pragma journal_mode=wal; create table t(a); insert into t values ('{fake}')\" '.system sqlite3 c.db .dump'
            head -c 60 a.zip > cut.zip"
        ))
        .ok();
        for _ in 0..2 {
            ["a.zip", "b.tar", "c.db", "cut.zip"].into_iter().for_each(|path| assert_served(shop, path));
            shop.remount();
        }
        prepare(shop, "echo $T > user; zip -q $P/a.zip user");
        assert_withheld(shop, "a.zip", "holds a secret");
    });
}
