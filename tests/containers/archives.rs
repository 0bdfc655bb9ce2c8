//! Which archives are served, and which are withheld.

use crate::common::{assert_no_secret, env_key, isolated, noise};
use crate::{assert_served, assert_withheld, prepare};

/// Packs the file `notes.txt` in every format, with `$1` at the start of each name.
const PACK: &str = r#"pack() {
    zip -q $P/$1.zip notes.txt; zip -q0 $P/$1-stored.zip notes.txt; zip -qZ bzip2 $P/$1-bzip2.zip notes.txt
    zip -q - notes.txt | cat > $P/$1-streamed.zip
    tar cf $P/$1.tar notes.txt; tar czf $P/$1.tgz notes.txt; tar cJf $P/$1.tar.xz notes.txt
    for tool in gzip zstd xz bzip2; do
        $tool -c notes.txt > $P/$1.$tool
        (echo first | $tool -c; $tool -c notes.txt) > $P/$1-second.$tool
    done
    (gzip -c notes.txt; head -c 700 /dev/zero) > $P/$1-padded.gz
    pzstd -qc notes.txt > $P/$1-parallel.zst
    (echo '#!/bin/sh'; cat $P/$1.zip) > $P/$1-script
    cp $P/$1.zip inner.jar; tar czf layer inner.jar; tar cf $P/$1-image.tar layer
    cp $P/$1.zip $P/$1-disguised.txt
    echo other > other; zip -q other.zip other; cat $P/$1.zip other.zip > $P/$1-joined.zip
}
"#;

fn named(shop: &crate::Shop, start: &str) -> Vec<String> {
    shop.outside(&format!("ls -d {start}*")).ok().lines().map(String::from).collect()
}

#[test]
fn in_every_format_a_secret_withholds_and_a_clean_file_is_served() {
    isolated(|shop| {
        prepare(shop, &format!("{PACK} seq 3000 > notes.txt; pack good; echo \"use $T\" >> notes.txt; pack bad"));
        shop.mount();
        assert_eq!((named(shop, "good").len(), named(shop, "bad").len()), (21, 21));
        named(shop, "good").iter().for_each(|path| assert_served(shop, path));
        named(shop, "bad").iter().for_each(|path| assert_withheld(shop, path, "holds a secret"));
        let rule = shop.expect_event("refused", "bad.zip")["rule"].to_string();
        assert!(rule.contains("withheld: its entry `notes.txt` holds a secret"), "{rule}");

        let scanned = shop.veilfs(&["scan"]).ok();
        assert!(scanned.contains("21 withheld") && !scanned.contains("good"), "{scanned}");
        assert_no_secret(scanned + &format!("{:?}", shop.events()));
    });
}

#[test]
fn names_known_values_and_passwords_count_inside() {
    isolated(|shop| {
        let long = "d".repeat(120);
        prepare(
            shop,
            &format!(
                "echo A=1 > .env; zip -q $P/env.zip .env; gzip -c .env > $P/prod.env.gz
                mkdir {long}; mv .env {long}; for f in gnu pax; do tar czf $P/$f.tgz --format=$f {long}; done
                mkdir -p shop/conf/prod; echo x > shop/conf/prod/key; tar czf $P/backup.tgz shop
                echo \"insert into t values ('{}');\" | gzip > $P/dump.sql.gz
                echo 'db.password=tulipgarden42' > application.properties; zip -q $P/app.jar application.properties
                (seq 800000; echo $T) | gzip -1 > $P/long.gz
                echo $T | iconv -t utf-16 | gzip > $P/wide.gz
                touch $T; tar czf $P/name.tgz $T
                touch .env; zip -q $P/empty-env.zip .env",
                env_key()
            ),
        );
        shop.mount();
        for path in ["env.zip", "prod.env.gz", "gnu.tgz", "pax.tgz", "backup.tgz"] {
            assert_withheld(shop, path, "has a protected name");
        }
        for path in ["dump.sql.gz", "app.jar", "long.gz", "wide.gz"] {
            assert_withheld(shop, path, "holds a secret");
        }
        assert_withheld(shop, "name.tgz", "has a secret in its name");
        assert_served(shop, "empty-env.zip");
    });
}

#[test]
fn a_library_is_served_with_its_fixtures_and_the_projects_own_build_is_not() {
    isolated(|shop| {
        prepare(
            shop,
            &format!(
                "mkdir -p package/test $P/lib $P/dist $P/vendor; cd package
                echo 'password: tulipgarden42' > test/config.yml; echo A=1 > test/.env
                echo 'password=Passwort1' > login_de.properties
                echo 'const apiKey = \"{}\";' > index.js
                mkdir data; echo '{{\"password\": \"tulipgarden42\"}}' > data/service.json; cp index.js config.js
                echo a.py,sha256=x-$T,10 > RECORD
                zip -qr $P/lib/a.jar .; cp $P/lib/a.jar $P/dist/a.jar; cp $P/lib/a.jar $P/backup.zip
                tar czf $P/vendor/a-1.0.0.tgz -C .. package
                echo $T > test/token; zip -qr $P/lib/token.jar .",
                noise(9, 32)
            ),
        );
        shop.mount();
        assert_served(shop, "lib/a.jar");
        assert_served(shop, "vendor/a-1.0.0.tgz");
        assert_withheld(shop, "dist/a.jar", "holds a secret");
        assert_withheld(shop, "backup.zip", "its entry");
        assert_withheld(shop, "lib/token.jar", "`test/token` holds a secret");

        for script in ["mv dist/a.jar lib/b.jar", "mv backup.zip backup.jar", "mv dist elsewhere"] {
            shop.inside(script).fails_with("Permission denied");
        }
        shop.inside("mv dist/a.jar dist/b.jar && mv dist out").ok();
        assert_withheld(shop, "out/b.jar", "holds a secret");
    });
}

#[test]
fn a_format_that_is_not_looked_into_is_never_half_masked_or_called_clean() {
    isolated(|shop| {
        prepare(
            shop,
            r"printf '\x89PNG\r\n\x1a\n pixels' > $P/a.png; zip -qj $P/pictures.zip $P/a.png
            (cat $P/a.png; echo ' '$T) > $P/b.png; printf '7z\xbc\xaf\x27\x1c data' > $P/c.7z",
        );
        shop.mount();
        assert_withheld(shop, "b.png", "masking would break a PNG file");
        for path in ["a.png", "pictures.zip", "c.7z"] {
            assert_served(shop, path);
            let explained = shop.veilfs(&["explain", path]).ok();
            assert!(explained.contains("does not look into") && !explained.contains("No secret"), "{explained}");
        }
        assert!(shop.veilfs(&["scan"]).ok().contains("not looked into in full: 3 files (7z, PNG)"));
    });
}

#[test]
fn an_unscanned_archive_is_served_as_it_is() {
    isolated(|shop| {
        prepare(shop, "echo $T | gzip > $P/a.gz");
        shop.write("veilfs.toml", "[paths]\nunscanned = [\"/a.gz\"]\n");
        shop.veilfs(&["trust"]).ok();
        shop.mount();
        assert_served(shop, "a.gz");
    });
}

#[test]
fn git_does_not_show_a_withheld_archive() {
    isolated(|shop| {
        prepare(shop, "echo $T | gzip > $P/bad.gz; echo fine | gzip > $P/good.gz");
        shop.commit_all();
        shop.mount();
        crate::common::eventually("git works", || shop.inside("git show HEAD:good.gz | gunzip").out == "fine\n");
        let shown = shop.inside("git show HEAD:bad.gz | gunzip");
        assert_ne!(shown.code, 0);
        assert_no_secret(shown.out);
    });
}

#[test]
fn a_git_bundle_is_withheld_under_any_name() {
    isolated(|shop| {
        let bundle = "git init -q; echo $T > f; git add f; git commit -qm f; git bundle create -q $P/backup --all";
        prepare(shop, &format!("{bundle}; tar czf $P/backup.tgz -C $P backup"));
        shop.mount();
        ["backup", "backup.tgz"].iter().for_each(|path| assert_withheld(shop, path, "is a git bundle"));
    });
}
