//! What looks like a secret and is none stays, and a placeholder leaves the syntax around it whole.

use super::*;
use crate::detect::{CustomRule, LazyRegex};

#[test]
fn a_shells_expansions_stay() {
    check(&[
        ("mvnw", "#!/bin/sh\ncase \"${MVNW_PASSWORD:+has-password}\" in\n"),
        ("a.sh", "echo ${TOKEN:0:10} ${PASSWORD: -10} ${PASSWORD:?must-be-set} ${!password:+given} ${SECRET:offset}\n"),
        ("a.yml", "run: echo ${PASSWORD:+has-password} ${PASSWORD:0:10}\n"),
        ("a.sh", "A=${PASSWORD:-\"«swordfish»\"} B=${PASSWORD:=«swordfish»} C=${PASSWORD:-$(cat f)}\n"),
        ("a.sh", "kSecret=\"AWS4$AWS_SECRET_ACCESS_KEY\"\nurl=\"https://$API_KEY:@api.acme.io/v1\"\n"),
        ("a.sh", "PASSWORD=\"pre$(cat \"f\")\"\nPASSWORD=(first second)\ncase $1 in --password=*) ;; esac\n"),
    ]);
}

#[test]
fn a_value_ends_before_the_syntax_that_closes_it() {
    check(&[
        ("a.sh", "a=$(mysql -u root -p«swordfish»)\n(PGPASSWORD=«swordfish»)\nredis-cli -a «swordfish»; ls\n"),
        ("a.sh", "a=${B:+--password=«swordfish»}\nPASSWORD=«swordfish»&&ls\n"),
        ("a.xml", "<run>mysql -p«swordfish»</run><run>x --password=«swordfish»</run>"),
        ("a.py", "f('machine a.io login me password «swordfish»\\n')"),
        ("a.json", r#"{"a": "curl -u me:«swordfish»\" x", "b": "password: '", "c": "'"}"#),
        ("a.json", r#"{"a": "{\"password\": \"«sword\\\"fish\\\\»\"}"}"#),
        ("a.yml", "secret: &shared\n  size: 1\npassword: |2\n    «swordfish»\n"),
    ]);
}

#[test]
fn a_password_may_hold_what_looks_like_syntax() {
    check(&[
        ("a.yml", "password: «Super$ecretPassword»\ncreate_password: «hunter22»\nMAIL_FROM_PASSWORD: «swordfish»\n"),
        ("Dockerfile", "ENV PASSWORD=«k9)x!w2q»\nRUN x --password  «hunter22»\n"),
    ]);
}

#[test]
fn a_number_in_a_long_string_gets_no_quotes() {
    let text = format!(r#"{{"log": "{} password=123456 \" password=123456 "}}"#, "word ".repeat(100));
    assert!(serde_json::from_str::<serde_json::Value>(&masked(&engine(), "a.json", &text)).is_ok());
}

#[test]
fn code_between_two_strings_stays() {
    check(&[
        ("a.js", "u='?password='+a1+b2*c3+'&x'; q=\"IDENTIFIED BY '\"+secret1+\"';\""),
        ("a.php", "$q = \"CREATE USER a PASSWORD '\".$p1.\"'\";"),
        ("config.py", "run(\"login --password='\" + given + \"'\")"),
    ]);
}

#[test]
fn bytes_that_are_written_as_escapes_keep_their_number() {
    let bytes = r"\x9f\x12\xe4\x7b\x03\xc8\x5d\xa1\x66\xf0\x2b\x98";
    check(&[
        (
            "a.rs",
            &format!("const SECRET: &[u8; 12] = b\"{bytes}\";\nKey {{ password: *b\"{bytes}\", secret: b\"{bytes}\\\n"),
        ),
        ("a.c", &format!("char secret[12] = \"{bytes}\";")),
        ("app.py", &format!("app.secret_key = b'«{bytes}»'\nSECRET_KEY = b\"«{bytes}»\"\n")),
    ]);
}

#[test]
fn a_finding_never_splits_an_escape_or_a_character() {
    let rule = CustomRule::new("own", LazyRegex::new("x41.{6}|pin(.{5})").unwrap(), true);
    let engine = Engine::new([7; 32], &[rule], &[]);
    check_with(&engine, &[("a.rs", r#""\x41«abcdef»" "pin«1234»é" "pin«1234»\"""#)]);
}

#[test]
fn symbol_names_stay() {
    let symbol = "_RINvNtCs4Al3Pcq2HqC_11rustc_infer18region_constraints11GenericKindEuE0ECsaspd4q2l9mR_";
    let other = "_RNvCs7o_8liveness28compute_relevant_live_locals00E0EINtNtCsdoLGDhjbLAL_4core";
    check(&[
        ("rustdoc", &format!("\x7fELF\0{symbol}\0.text.{other}\0")),
        ("a.so", "\0Full_Composition_Exclusioncompositionexclusioncwkcfcwlcwtcwudidepdia"),
        ("link.txt", &format!("T {symbol}\n")),
    ]);
}

#[test]
fn options_names_of_secrets_and_versions_stay() {
    check(&[
        ("a.yml", "update_password: on_create\nupdate_password: on_new_username\ngeneratePassword: random\n"),
        ("a.yml", "passwordSecret: db-auth\ncredentialsSecret: registry\nexistingUserSecretKey: username\n"),
        ("a.yml", "update_password: «Tr0ub4dor&3»\npasswordSecret: «{b62:24}»\n"),
        (
            "package.json",
            r#"{"secure-password": "latest", "a-secret": "^10 || ^11", "b-secret": "github:a/b", "c-secret": "12.x"}"#,
        ),
        ("a.sh", "echo \"  --create-account-key     Create a key\"\n"),
    ]);
}

#[test]
fn installed_programs_stay() {
    check(&[
        (
            "node",
            "\x7fELF\0_ZZN10napi_env__14CallIntoModuleIRZN15node_napi_env__13CallFinalizerILb0EEEvPFvPS_PvS4_ES4_\0",
        ),
        ("node", "\x7fELF\0_GLOBAL__sub_I__ZN15node_napi_env__C2EN2v85LocalINS0_7ContextEEERKNSt7__cxx1112basic_\0"),
        ("terraform", "\x7fELF\0v1.2.2\th1:{b62:17}LTAI{b62:22}=\n"),
        ("pass", "#!/bin/sh\nBASE64=\"base64\"\n"),
        ("a.pl", "%sums = ('password' => ['{hex:32}'], 'auth' => ['{hex:32}']);"),
    ]);
}
