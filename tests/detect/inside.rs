//! What `veilfs scan` and `veilfs explain` tell an agent, and what they keep from it.

use crate::common::{assert_no_secret, env_key, isolated, token};
use crate::harness::Sandboxed;

/// The rows of the table that `veilfs scan` prints, with single spaces.
fn rows(listing: &str) -> Vec<String> {
    let rows = listing.lines().skip(1).take_while(|line| !line.is_empty());
    rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect()
}

#[test]
fn scan_lists_what_is_masked_and_what_the_user_can_do() {
    isolated(|shop| {
        shop.write("logs/old.log", format!("start\nsaw {}\n", env_key()));
        let listing = shop.run("veilfs scan").ok();
        assert_no_secret(&listing);
        let starts = [".env - emptied", "app.yml 3 masked github", "logs/old.log 2 masked"];
        assert_eq!(rows(&listing).len(), starts.len(), "{listing}");
        assert!(rows(&listing).iter().zip(starts).all(|(row, start)| row.starts_with(start)), "{listing}");
        for step in ["env_files = \"keys\"", "`veilfs baseline`", "[tasks]"] {
            assert!(listing.contains(step), "{step}: {listing}");
        }
        let report: serde_json::Value = serde_json::from_str(&shop.run("cd logs; veilfs scan --json").ok()).unwrap();
        assert_eq!((&report["files"], &report["findings"][0]["path"]), (&1.into(), &"old.log".into()));
        let about: serde_json::Value = serde_json::from_str(&shop.run("veilfs explain --json app.yml").ok()).unwrap();
        assert!(about["verdict"] == "masked" && about["advice"].to_string().contains("veilfs baseline"), "{about}");
        assert_eq!(shop.run("veilfs scan --fail").code, 1);
        shop.run("veilfs scan /usr").fails_with("not a directory of the project");

        shop.configure("[redact]\nenv_files = \"keys\"\n");
        let listing = shop.run("veilfs scan").ok();
        assert_no_secret(&listing);
        assert!(
            rows(&listing)[0].ends_with("(placeholders for STRIPE_KEY)") && !listing.contains("env_files"),
            "{listing}"
        );
    });
}

#[test]
fn no_name_is_told_that_the_view_does_not_list() {
    isolated(|shop| {
        for path in ["conf/prod/unseen.yml", "__pycache__/unseen.txt", "packed/unseen.yml", "unseen.p12"] {
            shop.write(path, format!("token: {}\n", token()));
        }
        shop.outside("tar czf backup.tgz packed; rm -r packed; ln conf/prod/key unseen-link; ln -s conf/prod way").ok();
        let told = shop.run("veilfs scan; veilfs scan --json; veilfs explain backup.tgz").ok();
        assert_no_secret(&told);
        assert!(told.contains("backup.tgz: withheld") && told.contains("\"verdict\": \"withheld\""), "{told}");
        assert!(!told.contains("unseen") && !told.contains("prod"), "{told}");
        assert!(shop.veilfs(&["explain", "backup.tgz"]).ok().contains("unseen.yml"));
        shop.run("mkdir __pycache__; veilfs scan __pycache__").fails_with("not a directory of the project");
    });
}

#[test]
fn a_guess_at_a_password_is_not_confirmed() {
    isolated(|shop| {
        let password = ["Harbor", "2026!"].concat();
        shop.write(".env", format!("ADMIN_PASSWORD={password}\n"));
        shop.write("old.log", format!("saw {password} today\n"));
        let listing = shop.run(&format!("echo 'try {password} now' > guess.txt; veilfs scan")).ok();
        assert!(listing.contains("old.log") && !listing.contains("guess.txt"), "{listing}");
        assert!(!shop.run("veilfs scan").ok().contains("guess.txt"));
    });
}
