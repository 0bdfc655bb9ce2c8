//! Containers that cannot be looked into, or only at too high a cost.

use crate::common::isolated;
use crate::{assert_served, assert_withheld, prepare};

#[test]
fn what_cannot_be_looked_into_is_withheld() {
    isolated(|shop| {
        prepare(
            shop,
            "seq 50000 > n; zip -qP word $P/locked.zip n; zip -q n.zip n; head -c 9000 n.zip > $P/cut.zip
            for tool in gzip zstd xz bzip2; do $tool -c n | head -c 3000 > $P/cut.$tool; done
            (gzip -c n; echo more) > $P/trailing.gz; tar cf n.tar n; (cat n.tar; gzip -c n) > $P/trailing.tar",
        );
        shop.mount();
        assert_withheld(shop, "locked.zip", "is encrypted");
        for path in ["cut.zip", "cut.gzip", "cut.zstd", "cut.xz", "cut.bzip2", "trailing.gz", "trailing.tar"] {
            assert_withheld(shop, path, "is damaged");
        }
    });
}

#[test]
fn a_container_past_a_limit_is_withheld() {
    isolated(|shop| {
        prepare(
            shop,
            "truncate -s 70M zeros; zip -q $P/bomb.zip zeros; zstd -qc zeros > $P/bomb.zst
            echo a > n; for i in $(seq 8); do gzip -c n > m; mv m n; done; cp n $P/deep.gz; gzip -c n > $P/deeper.gz
            cp n $P/huge.gz; truncate -s 500G $P/huge.gz",
        );
        shop.mount();
        assert_withheld(shop, "bomb.zip", "more than 200 times its size");
        assert_withheld(shop, "bomb.zst", "more than 200 times its size");
        assert_served(shop, "deep.gz");
        assert_withheld(shop, "deeper.gz", "more than 8 levels");
        assert_withheld(shop, "huge.gz", "larger than 1 GiB");
        assert!(shop.veilfs(&["scan"]).ok().contains("4 withheld"));
    });
}

#[test]
fn no_damage_to_a_container_crashes_the_inspection() {
    isolated(|shop| {
        prepare(
            shop,
            "seq 2000 > n; zip -q a.zip n; tar cf a.tar n; zstd -q n -o a.zst; xz -c n > a.xz
            sqlite3 a.db 'pragma page_size=512; pragma journal_mode=wal; create table t(a, b); create index i on t(b);
                insert into t select value, hex(zeroblob(value * 9)) from generate_series(1, 40);' '.system cp a.db-wal a.wal'
            cp a.* $P",
        );
        let mut rng = fastrand::Rng::with_seed(1);
        for name in ["a.zip", "a.tar", "a.zst", "a.xz", "a.db", "a.wal"] {
            let whole = std::fs::read(shop.real.join(name)).unwrap();
            for round in 0..100 {
                let mut bytes = whole.clone();
                for _ in 0..1 + round {
                    let reach = if rng.bool() { whole.len() } else { whole.len().min(700) };
                    bytes[rng.usize(16..reach)] = rng.u8(..);
                }
                bytes.truncate(if round % 4 == 0 { rng.usize(16..whole.len()) } else { whole.len() });
                shop.write(format!("damaged/{round}{name}"), bytes);
            }
        }
        let scanned = shop.veilfs(&["scan"]).ok();
        assert!(scanned.contains("scanned 61"), "{scanned}");
    });
}
