//! `veilfs filter`.

use std::io::{Read, Write};
use std::process::Stdio;

use crate::common::{assert_no_secret, hidden_value, isolated, token};

#[test]
fn a_token_in_two_halves_is_masked_with_one_alert_on_a_pipe_and_a_terminal() {
    isolated(|shop| {
        let (first, second) = (token()[..20].to_owned(), token()[20..].to_owned());
        shop.write("halves.sh", format!("(printf 'got {first}'; sleep 0.2; printf '{second} ok\\n') | veilfs filter"));
        for command in ["sh halves.sh 2>&1", "script -qec 'sh halves.sh' /dev/null"] {
            let out = shop.outside(command).ok();
            assert!(out.contains("got ghp_REDACTED") && !out.contains(&first[4..]) && !out.contains(&second), "{out}");
            assert_eq!(out.matches("masked a secret in the output (github-token)").count(), 1, "{out}");
        }
        let alerts: Vec<_> = shop.events().into_iter().filter(|event| event["action"] == "alert").collect();
        assert!(alerts.len() == 2 && alerts[0]["op"] == "filter" && alerts[0]["rule"] == "github-token", "{alerts:?}");
    });
}

#[test]
fn a_prompt_comes_through_while_the_input_stays_open() {
    isolated(|shop| {
        let mut filter =
            shop.command("veilfs").arg("filter").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        filter.stdin.as_mut().unwrap().write_all(b"Password: ").unwrap();
        let mut prompt = [0; 10];
        filter.stdout.as_mut().unwrap().read_exact(&mut prompt).unwrap();
        assert_eq!(&prompt, b"Password: ");
        assert!(filter.wait().unwrap().success());
    });
}

#[test]
fn known_values_are_masked_and_fail_sets_the_exit_code() {
    isolated(|shop| {
        let ran = shop
            .outside("(cat conf/prod/key; echo; base64 conf/prod/key) | veilfs filter --fail")
            .fails_with("known-value");
        assert_no_secret(&ran.out);
        assert!(
            ran.code == 1
                && ran.out.matches("REDACTED").count() == 2
                && ran.out.find('\n') == Some(hidden_value().len()),
            "{ran}"
        );
    });
}

#[test]
fn clean_input_passes_byte_for_byte_and_leaves_no_state() {
    isolated(|shop| {
        shop.outside(
            "(seq 200000; printf '\\377\\0\\r no line end') > ../in; veilfs filter --fail < ../in | cmp - ../in",
        )
        .ok();
        assert_eq!(shop.outside("set -o pipefail; veilfs filter < ../in | head -1").ok(), "1\n");
        assert!(!shop.home.join(".local").exists());
    });
}

#[test]
fn memory_stays_bounded_on_one_long_line() {
    isolated(|shop| {
        let script = "head -c 20M /dev/zero | tr '\\0' a | (ulimit -d 16000; veilfs filter) | wc -c";
        assert_eq!(shop.outside(script).ok().trim(), (20 << 20).to_string());
    });
}

#[test]
fn a_flood_of_secrets_is_summed_up() {
    isolated(|shop| {
        let ran = shop.outside(&format!("yes {} | head -500 | veilfs filter", token()));
        assert_no_secret(&ran.out);
        assert!(ran.err.lines().count() == 21 && ran.err.contains("masked 500 secrets in all"), "{}", ran.err);
    });
}
