//! Token formats, key blocks and where they run.

use super::*;
use crate::detect::Kind;
use crate::detect::catalog::RULES;
use crate::detect::kind::Syntax;

/// Whether the rule itself finds something in `text`.
fn matches(rule: &crate::detect::catalog::Rule, text: &str) -> bool {
    let fold = |text: &str| if rule.any_case { text.to_lowercase() } else { text.to_owned() };
    rule.starts.iter().any(|start| {
        fold(text).match_indices(&fold(start)).map(|(at, _)| at..at + start.len()).any(|literal| {
            rule.may_match(text.as_bytes(), &literal, Syntax::Text)
                && rule.find(text.as_bytes(), literal, Syntax::Text).is_some()
        })
    })
}

#[test]
fn every_rule_holds_to_its_examples() {
    let (engine, mut faults) = (engine(), Vec::new());
    for rule in RULES.iter() {
        assert!(!rule.yes.is_empty() && !rule.no.is_empty(), "{} needs examples", rule.id);
        assert_eq!(RULES.iter().filter(|other| other.id == rule.id).count(), 1, "{}", rule.id);
        for seed in 0..4 {
            for text in rule.yes.iter().map(|template| " ".repeat(seed as usize) + &expand_with(seed, template)) {
                let once = masked(&engine, "notes.txt", &text);
                if !matches(rule, &text) || once == text || masked(&engine, "notes.txt", &once) != once {
                    faults.push(format!("{} misses {text}", rule.id));
                }
            }
            let wrong = rule.no.iter().map(|template| expand_with(seed, template)).filter(|text| matches(rule, text));
            faults.extend(wrong.map(|text| format!("{} matches {text}", rule.id)));
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_random_token_is_taken_for_words() {
    let engine = engine();
    for template in ["AKIA{upper:16}", "sk_live_{b62:24}", "ghp_{b62:36}", "glpat-{b64u:20}", "shpat_{hex:32}"] {
        let list: String = (0..2000).map(|seed| expand_with(seed, template) + "\n").collect();
        assert_eq!(engine.scan(Path::new("a.js"), list.as_bytes()).len(), 2000, "{template}");
    }
}

#[test]
fn a_token_is_found_after_escapes_and_inside_binaries() {
    check(&[
        ("a.json", r#""line\n«AKIA{upper:16}»\n""#),
        ("a.log", "next=%2Fcb%3Fk%3D«AKIA{upper:16}»"),
        ("a.log", "\x1b[1;31m«AKIA{upper:16}»\x1b[0m"),
        ("app", "\x7fELF\0\0usage3«ghp_{b62:36}»\0"),
        ("a.js", "'«ghp_{b62:50}»'"),
    ]);
}

#[test]
fn examples_hashes_and_blobs_stay() {
    check(&[
        ("README.md", concat!("AKIA", "IOSFODNN7EXAMPLE")),
        ("README.md", concat!("ghp_", "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx")),
        ("a.m", "hf_requiredCharacteristicTypesForDisplayMetadata"),
        ("a.css", "url(data:font/woff;base64,{b62:200}/AIza{b62:35}+{b62:40})"),
        ("ca.pem", "-----BEGIN CERTIFICATE-----\n{b62:64}\nEAAA{b62:60}\n-----END CERTIFICATE-----\n"),
        ("package-lock.json", r#""auth-token": "{b62:32}", "integrity": "sha512-{b64:86}==""#),
        ("a.js", "const key = 'pk_live_{b62:24}'"),
    ]);
}

#[test]
fn a_placeholder_keeps_the_prefix_and_follows_the_value() {
    let [one, other] = [1, 2].map(|seed| expand_with(seed, "sk_live_{b62:24}"));
    let text = masked(&engine(), "a.js", &format!("{one} {other} {one}"));
    let words: Vec<_> = text.split(' ').collect();
    assert!(words[0].starts_with("sk_live_REDACTED") && words[0] == words[2] && words[0] != words[1], "{text}");
    assert_eq!(masked(&engine(), "b/c.yml", &one), words[0]);
    assert_ne!(masked(&Engine::new([8; 32], &[], &[]), "a.js", &one), words[0]);
}

#[test]
fn a_key_block_is_masked_line_by_line_in_any_dress() {
    let begin = ["-----BEGIN", "RSA PRIVATE KEY-----"].join(" ");
    check(&[
        ("k.pem", &key_block(|line| format!("{line}\n"))),
        ("k.yml", &format!("tls:\n  pem: |\n{}", key_block(|line| format!("    {line}\n")))),
        ("k.json", &format!("{{\"private_key\": \"{}\"}}", key_block(|line| format!("{line}\\n")))),
        ("k.json", &key_block(|line| format!("{line}\\\\r\\\\n"))),
        ("k.java", &key_block(|line| format!("  \"{line}\\n\" +\n"))),
        ("k.cs", &key_block(|line| format!("  pem.AppendLine(\"{line}\");\n"))),
        ("k.log", &key_block(|line| format!("2026-01-01 10:00:00 INFO app: {line}\n"))),
        ("k.py", &key_block(|line| format!("# {line}\n"))),
        ("k.txt", &key_block(|line| format!("{line} "))),
        ("k.pem", &format!("{begin}\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,{{hex:32}}\n\n«{{b64:64}}»\n")),
        ("half.pem", &format!("{begin}\n«{{b64:64}}»\n«{{b64:9}}»")),
        ("k.ppk", "Public-Lines: 1\n{b64:64}\nPrivate-Lines: 1\n«{b64:48}»\n"),
        ("a.rs", &format!("// A file that starts with {begin} holds a key.\nlet digest = \"{{hex:40}}\";")),
        ("a.md", &format!("{begin}\n...\n-----END RSA PRIVATE KEY-----\n")),
    ]);
}

#[test]
fn a_key_block_in_base64_is_masked_and_a_certificate_is_not() {
    let encoded = |label| BASE64_STANDARD.encode(expand(&format!("-----BEGIN {label}-----\n{{b64:200}}\n")));
    check(&[
        ("a.js", &format!("x = '«{}»'", encoded("PRIVATE KEY"))),
        ("a.js", &format!("x = '{}'", encoded("CERTIFICATE"))),
    ]);
}

#[test]
fn a_key_keeps_its_placeholders_when_indented() {
    let lines = |dress: fn(&str) -> String| {
        let spans = engine().scan(Path::new("k"), expand(&key_block(dress)).replace(['«', '»'], "").as_bytes());
        spans.into_iter().map(|span| span.placeholder).collect::<Vec<_>>()
    };
    assert_eq!(lines(|line| format!("{line}\n")), lines(|line| format!("    {line}\r\n")));
}

#[test]
fn a_key_or_token_longer_than_a_window_is_masked_to_its_end() {
    let key =
        key_block(|line| if line.ends_with(":64}»") { format!("{line}\n").repeat(3000) } else { format!("{line}\n") });
    for text in [expand(&key).replace(['«', '»'], ""), expand("ghp_{b62:500000}")] {
        let masked = masked(&engine(), "big.txt", &text);
        let kept = text.as_bytes().chunks(16).zip(masked.as_bytes().chunks(16)).filter(|(a, b)| a == b).count();
        assert!(kept <= 4, "{kept} stretches stayed");
    }
}

#[test]
fn installed_packages_lose_only_providers_tokens() {
    let fixture =
        format!("{}postgres://app:{{b62:12}}@db.io/x", key_block(|line| format!("{line}\n")).replace(['«', '»'], ""));
    check(&[
        ("node_modules/tls/test/key.pem", &fixture),
        ("web/node_modules/.pnpm/a@1/node_modules/a/i.js", &fixture),
        (".venv/lib/python3.11/site-packages/a/conf.yml", "password: hunter22"),
        ("vendor/openssl/test/key.pem", &fixture),
        ("node_modules/a/index.js", "'«ghp_{b62:36}»'"),
        ("node_modules/.cache/app.json", r#"{"password": "«hunter22»"}"#),
        ("vendor/acme/settings.yml", "password: «hunter22»"),
        ("dist/bundle.js", "apiKey:\"«{b62:32}»\""),
    ]);
}

#[test]
fn a_backup_is_read_like_its_original() {
    assert_eq!(Kind::of(Path::new("a/APP.YML.bak")), Kind::of(Path::new("app.yml")));
    assert_ne!(Kind::of(Path::new("app.js")), Kind::of(Path::new("app.yml")));
}

#[test]
fn wide_text_is_masked_in_its_own_encoding() {
    let text = expand("\u{feff}password: hunter22\r\nnaïve: ghp_{b62:36}\r\n");
    let expected = format!("\u{feff}{}", masked(&engine(), "a.yml", &text[3..]));
    let encodings: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |text| text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
    ];
    for encode in encodings {
        let appended = [encode(&text), expand(" ghp_{b62:36}").into()].concat();
        let masked = masked_bytes(&engine(), "a.yml", &appended);
        let (wide, ascii) = masked.split_at(masked.len() - 41);
        assert_eq!(wide, encode(&expected));
        assert!(ascii.starts_with(b" ghp_REDACTED"));
    }
}

#[test]
fn source_code_loses_every_token_and_known_value_at_any_offset() {
    let known = ["plums under the old stone bridge", "k#8!m@2$x%7^q&", &expand("{b62:12}")];
    let engine = engine().with_known(&known.map(crate::secret::Secret::new));
    let formats = RULES.iter().filter(|rule| !rule.id.ends_with("password")).flat_map(|rule| &rule.yes);
    let others = ["password = 'S3cr3t!pw'", "stripe_key = '{hex:16}'", "x://app:hunter22@a.io", "curl -u me:hunter22"];
    let letters = concat!("apiKey = \"Bndbx", "IdjjCgduyfgUns8\"");
    for template in formats.map(String::as_str).chain(known).chain(others).chain([letters]) {
        for lead in (200..248).step_by(5) {
            let text = " ".repeat(lead) + &expand_with(lead as u64, template) + &" ".repeat(200);
            assert_ne!(masked(&engine, "a.js", &text), text);
        }
    }
}
