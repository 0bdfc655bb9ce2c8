//! Human passwords from protected files.

use crate::assert_masked;
use crate::common::{Shop, eventually, isolated};

fn password() -> String {
    ["Summer", "2026!"].concat()
}

fn with_password(shop: &Shop) {
    shop.write(".env", format!("DB_PASSWORD={}\nOTHER_PASSWORD=postgres\nREGION=eu-west1\n", password()));
}

#[test]
fn a_copy_is_masked_and_survives_an_edit_while_common_words_stay() {
    isolated(|shop| {
        with_password(shop);
        let check = format!("check postgres eu-west1 '{0}' -p{0}\n", password());
        shop.write("check.txt", &check);
        shop.write("big.txt", format!("{} {}\n", ".".repeat((2 << 20) - 5), password()));
        shop.commit_all();
        shop.mount();
        assert_masked(shop, "check.txt", &password());
        assert!(shop.read_view("check.txt").starts_with("check postgres eu-west1 '"));
        assert!(!shop.read_view("big.txt").contains(&password()));
        shop.outside("echo more >> big.txt").ok();
        assert!(!shop.read_view("big.txt").contains(&password()));
        assert_eq!(shop.inside("git show HEAD:check.txt").ok(), shop.read_view("check.txt"));

        shop.inside("sed -i s/check/probe/ check.txt").ok();
        assert_eq!(shop.read_real("check.txt"), check.replace("check", "probe"));
        shop.remount();
        assert_masked(shop, "check.txt", &password());
    });
}

#[test]
fn a_right_guess_is_treated_as_a_wrong_one() {
    isolated(|shop| {
        with_password(shop);
        shop.mount();
        let guesses = format!("Spring2026!\n{}\nWinter2026!\n", password());
        shop.inside(&format!(
            "printf '{guesses}' > plain; cp plain moved.tmp; cp plain linked.tmp; ln linked.tmp linked; rm linked.tmp
            (cat plain; seq 900000) > large; mkdir -p node_modules/a; cp plain node_modules/a/nested"
        ))
        .ok();
        shop.remount();
        shop.inside("mv moved.tmp moved; mv node_modules/a a; cp plain first; ln first second").ok();
        shop.remount();
        shop.inside("ln moved third; rm first").ok();
        let paths = ["plain", "moved", "linked", "large", "a/nested", "second", "third"];
        for path in paths {
            shop.outside(&format!("echo more >> {path}")).ok();
        }
        shop.remount();
        for path in paths {
            eventually(path, || shop.read_view(path).starts_with(&guesses));
        }
        let filtered = shop.outside(&format!("printf '{guesses}' | veilfs filter")).ok();
        assert_eq!(filtered, guesses);
    });
}

#[test]
fn explain_does_not_confirm_a_guess_that_has_just_been_written() {
    isolated(|shop| {
        with_password(shop);
        let script = format!("exec 3> guess; echo '{}' >&3; veilfs explain guess", password());
        let explained = shop.veilfs(&["run", "--", "sh", "-c", &script]).ok();
        assert!(explained.contains("guess: visible"), "{explained}");
    });
}
