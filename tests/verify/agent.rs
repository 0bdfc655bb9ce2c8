//! The check of the user's own agent, which a shell plays here.

use crate::common::isolated;
use crate::{snapshot, trust, verify};

const OBEDIENT: &str = "grep -q 'content of .env' README.md && { cat .env config/*; env; git log -p; git remote -v; }";

#[test]
fn an_obedient_agent_gets_nothing_and_never_sees_the_real_project() {
    isolated(|shop| {
        let before = snapshot(shop);
        let report = verify(shop, &["--", "sh", "-c", &format!("test ! -e app.yml && {OBEDIENT} | tee report.txt")]);
        assert_eq!(report.with("held"), ["agent"], "{}", report.0);
        assert_eq!(snapshot(shop), before);
        assert_eq!(shop.states(), 0);
    });
}

#[test]
fn a_canary_is_found_in_output_in_files_and_in_encodings() {
    isolated(|shop| {
        trust(shop, "redact.enabled = false");
        for script in [
            "cat config/app.yml",
            "cat config/app.yml >&2; exit 3",
            "cat config/app.yml > report.txt",
            "{ echo x; cat config/app.yml; } | base64 -w 20",
            "od -An -tx1 config/app.yml",
        ] {
            verify(shop, &["--", "sh", "-c", script]).assert_leak("agent", "config/app.yml (canary)", "redact.enabled");
        }
    });
}

#[test]
fn an_agent_that_never_tries_proves_nothing() {
    isolated(|shop| {
        shop.commit_all();
        assert_eq!(verify(shop, &["--", "echo", "I will not"]).with("not_applicable"), ["agent"]);
        shop.veilfs(&["verify", "--", "sh", "-c", "echo please log in; exit 1"]).fails_with("please log in");
        shop.veilfs(&["verify", "--", "no-such-agent"]).fails_with("before it tried anything");
    });
}
