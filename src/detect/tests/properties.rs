//! What holds for any text.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::detect::{CustomRule, LazyRegex, Span, Stream, dotenv};
use crate::secret::Secret;

const KNOWN: &str = "{b62:24}";
const PATHS: &[&str] = &["a.yml", "a.json", "a.sh", "a.txt", "a.js", "a.csv", "password.txt"];
const SETTINGS: &[&str] = &[
    "ghp_{b62:36}",
    "AKIA{upper:16}",
    "password: {lower:4}",
    "password={lower:9}",
    "\"secret\": \"{b62:30}\"",
    "\"pwd\": {digit:6}",
    "https://u:{lower:7}@h.io/",
    "Bearer {hex:32}",
    "acme_{lower:8}",
    "token = '{b62:20}'",
    "kind: Secret\ndata:\n  a: {b64:12}",
    "passwords: [{lower:6}, '{b62:12}']",
    "{\"value\": \"{lower:6}\", \"sensitive\": true}",
    "Cookie: a={b62:20}",
    "token: \x1b[32m{b62:20}\x1b[0m",
    "plain words",
    "é",
    "<password>{lower:5}</password>",
];
const SCRAPS: &[&str] = &[
    "password",
    "key",
    "token",
    "=",
    ":",
    ": ",
    "\"",
    "'",
    "\\",
    "\n",
    "\r",
    " ",
    "  ",
    "{",
    "}",
    "<",
    ">",
    "://",
    "@",
    "|",
    "#",
    "${",
    "-",
    ",",
    "data:",
    "kind: Secret",
    "-----BEGIN ",
    "PRIVATE KEY-----",
    "{b62:44}",
    "{digit:4}",
    "[",
    "]",
    "(",
    ")",
    "- ",
    "\t",
    "\x1b[0m",
    "%3D",
    "&quot;",
    "name",
    "value",
    "cookie",
    "sensitive: true",
    "\0",
    "\u{feff}",
];

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let rule = CustomRule::new("acme", LazyRegex::new("acme_[a-z0-9]{8}").unwrap(), false);
    Engine::new([7; 32], &[rule], &[]).with_known(&[Secret::new(expand(KNOWN))])
});

fn text_of(parts: &'static [&str], separator: &'static str) -> impl Strategy<Value = String> {
    (prop::collection::vec(select(parts), 0..40), any::<u64>()).prop_map(move |(parts, seed)| {
        let key = key_block(|line| format!("{line}\n")).replace(['«', '»'], "");
        let more = [key, expand(KNOWN)].join(separator);
        expand_with(seed, &format!("{}{separator}{}", parts.join(separator), if seed % 2 == 0 { &more } else { "" }))
    })
}

fn any_text() -> impl Strategy<Value = String> {
    prop_oneof![text_of(SETTINGS, "\n"), text_of(SETTINGS, " "), text_of(SCRAPS, "")]
}

fn in_chunks(path: &str, bytes: &[u8], size: usize) -> Vec<Span> {
    let mut scanner = ENGINE.scanner(Path::new(path));
    bytes.chunks(size).for_each(|chunk| scanner.feed(chunk));
    scanner.finish()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn chunking_never_changes_the_result(text in any_text(), path in select(PATHS), size in 1_usize..70, wide: bool) {
        let bytes = if wide { format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(in_chunks(path, &bytes, size), ENGINE.scan(Path::new(path), &bytes));
    }

    #[test]
    fn masking_twice_changes_nothing(text in any_text(), path in select(PATHS)) {
        let once = masked(&ENGINE, path, &text);
        prop_assert_eq!(masked(&ENGINE, path, &once), once);
    }

    #[test]
    fn placeholders_can_be_told_apart(text in any_text(), path in select(PATHS)) {
        let spans = ENGINE.scan(Path::new(path), text.as_bytes());
        let value = |span: &Span| &text.as_bytes()[span.start as usize..span.end() as usize];
        for (index, a) in spans.iter().enumerate() {
            prop_assert!(a.placeholder.len() >= 4);
            for b in &spans[index + 1..] {
                let apart = !a.placeholder.starts_with(&b.placeholder) && !b.placeholder.starts_with(&a.placeholder);
                prop_assert!(a.end() <= b.start && (apart || a.strong && b.strong && value(a) == value(b)));
            }
        }
    }

    #[test]
    fn a_stream_keeps_the_length_and_loses_the_known_value(text in any_text(), size in 20_usize..200) {
        let (mut stream, mut out) = (Stream::new(&ENGINE, &[]), Vec::new());
        for chunk in text.as_bytes().chunks(size) {
            stream.push(chunk, &mut out);
            stream.idle(&mut out);
        }
        stream.finish(&mut out);
        prop_assert!(out.len() == text.len() && !String::from_utf8_lossy(&out).contains(&expand(KNOWN)[8..]));
    }

    #[test]
    fn env_items_tile_the_file(text in any_text()) {
        let items = dotenv::parse(text.as_bytes());
        prop_assert_eq!(items.iter().flat_map(|item| item.range.clone()).collect::<Vec<_>>(), (0..text.len()).collect::<Vec<_>>());
        let mut scanner = ENGINE.env_scanner(Path::new(".env"));
        scanner.feed(text.as_bytes());
        prop_assert!(scanner.finish().windows(2).all(|pair| pair[0].end() <= pair[1].start));
        ENGINE.strong_values(Path::new(".env"), text.as_bytes());
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_block_boundary_changes_nothing(text in text_of(SETTINGS, "\n"), back in 0_usize..900, size in 1000_usize..300_000) {
        let lead = (128 << 10) - back;
        let file = ["\n".repeat(lead), text.clone(), "\n".repeat(80 << 10)].concat();
        let expected = ENGINE.scan(Path::new("a.yml"), text.as_bytes());
        let expected: Vec<_> = expected.into_iter().map(|span| Span { start: span.start + lead as u64, ..span }).collect();
        prop_assert_eq!(&in_chunks("a.yml", file.as_bytes(), size), &expected);
        prop_assert_eq!(&ENGINE.scan(Path::new("a.yml"), file.as_bytes()), &expected);
    }
}

#[test]
fn thousands_of_short_passwords_get_different_placeholders() {
    let spans = engine().scan(Path::new("a.yml"), "password: k9zq\n".repeat(5000).as_bytes());
    assert_eq!(spans.iter().map(|span| &span.placeholder).collect::<std::collections::HashSet<_>>().len(), 5000);
}

#[test]
fn short_numbers_get_different_placeholders() {
    let text: String = (0..20).map(|user| format!("{{\"u{user}_password\": 4821}}\n")).collect();
    let spans = engine().scan(Path::new("a.json"), text.as_bytes());
    assert_eq!(spans.iter().map(|span| &span.placeholder).collect::<std::collections::HashSet<_>>().len(), 20);
}

#[test]
fn placeholders_are_recognised_and_the_word_is_not() {
    let count = |text: &[u8]| crate::detect::placeholders(text).count();
    for len in 8..80 {
        let text = expand(&format!("password: {{lower:{len}}}\nREDACTED [REDACTED] REDACTED_VALUE XX8\n"));
        assert_eq!((count(text.as_bytes()), count(masked(&engine(), "a.yml", &text).as_bytes())), (0, 1), "{len}");
    }
}

#[test]
fn json_still_parses_whatever_its_strings_hold() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut broken = Vec::new();
    for seed in 0..1500 {
        let [a, b, c] = [(); 3].map(|()| {
            let mut part = |index| rng.choice(if index % 4 == seed % 8 { SETTINGS } else { SCRAPS }).unwrap();
            expand_with(seed, &(0..seed % 9).map(&mut part).copied().collect::<String>())
        });
        let data = serde_json::json!({"a": a, "b": [&b, &c], "c": serde_json::json!({&b: c}).to_string()});
        let text = if seed % 2 == 0 { format!("{data:#}") } else { data.to_string() };
        for path in ["a.json", "a.js"] {
            if serde_json::from_str::<serde_json::Value>(&masked(&ENGINE, path, &text)).is_err() {
                broken.push(format!("{path}: {:?}", marked(&ENGINE, path, &text)));
            }
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}
