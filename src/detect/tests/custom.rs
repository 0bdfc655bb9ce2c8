//! The user's rules, exceptions and gitleaks file.

use super::*;
use crate::detect::{CustomRule, LazyRegex, Span, gitleaks};

fn with_rule(regex: &str, trusted: bool) -> Engine {
    Engine::new([7; 32], &[CustomRule::new("own", LazyRegex::new(regex).unwrap(), trusted)], &[])
}

#[test]
fn a_rule_masks_its_match_or_its_group() {
    for trusted in [true, false] {
        let engine = with_rule("acme_[a-zA-Z0-9]{32}", trusted);
        check_with(
            &engine,
            &[("a.js", "x «acme_{lower:32}» acme_short"), ("node_modules/a/b.js", "«acme_{lower:32}»")],
        );
        assert!(masked(&engine, "a.js", &expand("acme_{lower:32}")).starts_with("acme_REDACTED"));
        check_with(&with_rule(r"pin (\w+)", trusted), &[("a.js", "pin «1234» and pin «5678»")]);
        assert_ne!(engine.fingerprint(), super::engine().fingerprint());
    }
}

#[test]
fn an_untrusted_rule_cannot_spell_out_a_secret() {
    let engine = with_rule(r"password: h.*\n(first letter is h)", false);
    let view = |password| masked(&engine, "a.yml", &format!("password: {password}\nfirst letter is h\n"));
    assert_eq!(view("hunter22"), view("letmein1"));
}

#[test]
fn an_untrusted_rule_sees_nothing_of_a_protected_file() {
    let engine = with_rule(r"(?s)ADMIN=h.*?(PORT)|(SHOP_OWNER_AND_ADMIN=h)", false);
    let [first, second] = ["hunter", "letter"].map(|value| {
        let text = format!("SHOP_OWNER_AND_ADMIN={value}\nPORT=1\n");
        assert!(engine.strong_values(Path::new(".env"), text.as_bytes()).is_empty());
        let mut scanner = engine.env_scanner(Path::new(".env"));
        scanner.feed(text.as_bytes());
        // The hash of a span's value is never shown.
        scanner.finish().into_iter().map(|span| Span { value_hash: 0, ..span }).collect::<Vec<_>>()
    });
    assert_eq!(first, second);
}

#[test]
fn an_untrusted_rule_leaves_other_findings_as_they_are() {
    let text = expand("token: ghp_{b62:36} # old\n");
    assert_eq!(masked(&with_rule(".+", false), "a.yml", &text)[7..47], masked(&engine(), "a.yml", &text)[7..47]);
}

#[test]
fn addresses_at_internal_domains() {
    let engine = Engine::new([7; 32], &[CustomRule::addresses(&["corp.example"], false).unwrap()], &[]);
    check_with(
        &engine,
        &[
            ("a.md", "Ask «ann.b@corp.example», «bo@EU.Corp.Example». Or «cy@corp.example»"),
            ("a.json", r#""to:\n«ann@corp.example»""#),
            ("a.md", "ann@notcorp.example bo@corp.example.org cy@corp.examples corp.example"),
        ],
    );
}

#[test]
fn allowed_values_stay() {
    let engine = Engine::new([7; 32], &[], &[LazyRegex::new("^sk_test_").unwrap()]);
    check_with(&engine, &[("a.yml", "api_key: sk_test_{b62:24}\nother: «sk_live_{b62:24}»\n")]);
}

#[test]
fn a_gitleaks_file_adds_rules_and_excepts_only_from_them() {
    let file = r#"
        [allowlist]
        regexes = ['ghp_', '^0000']
        [[rules]]
        id = "badge"
        regex = '''badge{(\d{4})-([[:alnum:]&&]{8})}'''
        secretGroup = 2
        entropy = 2
        keywords = ["BADGE"]
        [[rules]]
        id = "by-path-alone"
        path = '\.p12$'
    "#;
    let engine = Engine::new([7; 32], &gitleaks::File::parse(file).unwrap().rules(), &[]);
    check_with(&engine, &[("a.js", "badge{1234-«ab&d12ef»} badge{1234-aaaaaaab} badge{1234-0000wxyz} «ghp_{b62:36}»")]);
}

#[test]
fn a_bad_regex_is_refused_without_being_quoted() {
    assert_eq!(LazyRegex::new("hunter22(").unwrap_err(), "bad regex: unclosed group");
    assert_eq!(gitleaks::File::parse("[[rules]]\nid = 'a'\nregexp = 'b'").err().unwrap().1, "this rule has no regex");
    assert!(LazyRegex::new("(a{1000}){1000}").unwrap_err().contains("too large"));
}
