//! The engine's tests. Secrets are made at run time from templates: `{b62:36}` is 36 random letters and digits.

mod context;
mod custom;
mod env;
mod gitleaks;
mod known;
mod properties;
mod rules;
mod stream;
mod structure;
mod syntax;

use std::path::Path;
use std::sync::LazyLock;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use regex::{Captures, Regex};

use super::{Engine, apply};

fn engine() -> Engine {
    Engine::new([7; 32], &[], &[])
}

fn expand_with(seed: u64, template: &str) -> String {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{([a-z0-9]+):([0-9]+)\}").unwrap());
    const B64U: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_";
    let mut rng = fastrand::Rng::with_seed(seed);
    let field = |field: &Captures| {
        let len = field[2].parse().unwrap();
        let mut of = |symbols: &str, len| {
            (0..len).map(|_| rng.choice(symbols.as_bytes()).map(|&byte| byte as char).unwrap()).collect::<String>()
        };
        match &field[1] {
            "digit" => of(&B64U[..10], len),
            "hex" => of(&B64U[..16], len),
            "lower" => of(&B64U[..36], len),
            "upper" => of(&B64U[..36], len).to_uppercase(),
            "b62" => of(&B64U[..62], len),
            "b64u" => of(B64U, len - 1) + &of(&B64U[..62], 1),
            "b64" => of(&B64U[..62], 1) + &of(B64U, len - 1).replace('-', "+").replace('_', "/"),
            "b64text" => BASE64_STANDARD.encode(of(&B64U[..62], len / 4 * 3)),
            "uuid" => [8, 4, 4, 4, 12].map(|len| of(&B64U[..16], len)).join("-"),
            other => panic!("no class {other}"),
        }
    };
    FIELD.replace_all(template, field).into()
}

fn expand(template: &str) -> String {
    expand_with(1, template)
}

fn masked_bytes(engine: &Engine, path: &str, bytes: &[u8]) -> Vec<u8> {
    let mut masked = bytes.to_vec();
    apply(&engine.scan(Path::new(path), bytes), &mut masked);
    masked
}

fn masked(engine: &Engine, path: &str, text: &str) -> String {
    String::from_utf8(masked_bytes(engine, path, text.as_bytes())).unwrap()
}

/// `text` with `«` and `»` around each masked span.
fn marked(engine: &Engine, path: &str, text: &str) -> String {
    let mut marked = text.to_owned();
    for span in engine.scan(Path::new(path), text.as_bytes()).iter().rev() {
        marked.insert(span.end() as usize, '»');
        marked.insert(span.start as usize, '«');
    }
    marked
}

/// Asserts that in each case just what stands between `«` and `»` is masked, also with CRLF line ends, and that
/// masking it again changes nothing.
#[track_caller]
fn check_with(engine: &Engine, cases: &[(&str, &str)]) {
    let mut faults = Vec::new();
    for (path, template) in cases {
        for expected in [expand(template), expand(template).replace('\n', "\r\n")] {
            let text = expected.replace(['«', '»'], "");
            let (found, once) = (marked(engine, path, &text), masked(engine, path, &text));
            if found != expected {
                faults.push(format!("{path}: expected {expected:?}\n{path}:      got {found:?}"));
                break;
            }
            if masked(engine, path, &once) != once {
                faults.push(format!("{path}: masked twice: {:?}", marked(engine, path, &once)));
            }
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[track_caller]
fn check(cases: &[(&str, &str)]) {
    check_with(&engine(), cases);
}

/// A key block's template: `line` is applied to each of its lines, markers included.
fn key_block(line: impl Fn(&str) -> String) -> String {
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("-----{word} RSA PRIVATE KEY-----"));
    [&begin, "«{b64:64}»", "«{b64:64}»", "«{b64:64}»", "«{b64:10}==»", &end].map(line).concat()
}
