//! Finds secrets in bytes and gives each a placeholder of the same length. No I/O.

pub(crate) mod dotenv;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;

use crate::secret::Secret;

/// The rule of a span that holds a known value.
pub(crate) const KNOWN_RULE: &str = "known-value";

/// A masked span. Its length is its placeholder's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub placeholder: Box<[u8]>,
    pub rule: Arc<str>,
    pub strong: bool,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start + self.placeholder.len() as u64
    }
}

/// Everything about a path that affects what is found in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    config: bool,
}

impl Kind {
    pub const TEXT: Self = Self { config: true };

    pub fn of(path: &Path) -> Self {
        let source = ["rs", "js", "ts", "py", "go", "c", "h", "java"];
        Self { config: !path.extension().is_some_and(|ext| source.iter().any(|known| ext == *known)) }
    }
}

/// Whether an emptied file has dotenv syntax.
pub(crate) fn is_env_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.contains("env") || name.starts_with(".dev.vars") || name.contains("secrets")
}

static RULES: LazyLock<Vec<(&str, bool, Regex)>> = LazyLock::new(|| {
    [
        ("stripe-key", true, r"([sr]k_(?:live|test)_[A-Za-z0-9]{24,})"),
        ("aws-key-id", true, r"(AKIA[A-Z0-9]{16})"),
        ("github-token", true, r"(gh[pousr]_[A-Za-z0-9]{36,})"),
        ("slack-token", true, r"(xox[bpas]-[A-Za-z0-9-]{24,})"),
        ("jwt", true, r"(eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,})"),
        ("private-key", true, r"PRIVATE KEY-----((?:\s+[A-Za-z0-9+/=]{4,})+)"),
        ("url-password", false, r"://[\w.-]*:([^\s@/$]{4,})@"),
        ("password", false, r#"(?i)(?:password|secret)["']? *[:=] *["']?([^\s"'$]{4,})"#),
    ]
    .map(|(id, strong, regex)| (id, strong, Regex::new(&format!("(?-u){regex}")).expect("a built-in rule")))
    .into()
});

fn filled(prefix: &[u8], len: usize, hash: &blake3::Hash) -> Box<[u8]> {
    let label: &[u8] = if len >= prefix.len() + 14 { b"REDACTED" } else { b"XX" };
    prefix.iter().chain(label).chain(hash.to_hex().as_bytes().iter().cycle()).take(len).copied().collect()
}

/// A placeholder that depends on `len` and `seed` alone.
pub(crate) fn weak_placeholder(len: usize, seed: u64) -> Box<[u8]> {
    filled(b"", len, &blake3::hash(format!("{len} {seed}").as_bytes()))
}

/// The rules of a policy and the known values of a project.
#[derive(Clone)]
pub(crate) struct Engine {
    key: [u8; 32],
    known: Arc<[Secret]>,
}

impl Engine {
    pub fn new(key: [u8; 32]) -> Self {
        Self { key, known: Arc::new([]) }
    }

    pub fn with_known(&self, values: &[Secret]) -> Self {
        let strong = |value: &&Secret| value.expose().len() >= 16 && value.expose().iter().any(u8::is_ascii_digit);
        Self { key: self.key, known: values.iter().filter(strong).cloned().collect() }
    }

    pub fn fingerprint(&self) -> u64 {
        self.known.iter().fold(0, |sum, value| sum ^ xxhash_rust::xxh3::xxh3_64(value.expose()))
    }

    pub fn strong_values(&self, _path: &Path, content: &[u8]) -> Vec<Secret> {
        let values = dotenv::parse(content).into_iter().filter_map(|item| item.value);
        let values: Vec<_> = values.chain([Secret::new(content.trim_ascii())]).collect();
        self.with_known(&values).known.iter().filter(|value| !value.expose().contains(&b'\n')).cloned().collect()
    }

    pub fn scanner(&self, path: &Path) -> Scanner {
        Scanner { engine: self.clone(), path: path.into(), bytes: Vec::new(), keys: false }
    }

    pub fn env_scanner(&self, path: &Path) -> Scanner {
        Scanner { keys: true, ..self.scanner(path) }
    }

    pub fn scan(&self, path: &Path, bytes: &[u8]) -> Vec<Span> {
        let mut found = Vec::new();
        for (id, strong, regex) in RULES.iter().filter(|rule| rule.0 != "password" || Kind::of(path).config) {
            for group in regex.captures_iter(bytes).filter_map(|captures| captures.get(1)) {
                let mut at = group.start();
                for word in group.as_bytes().split(u8::is_ascii_whitespace) {
                    found.push((at, word.len(), *id, *strong));
                    at += word.len() + 1;
                }
            }
        }
        for value in self.known.iter().map(Secret::expose) {
            found.extend(memchr::memmem::find_iter(bytes, value).map(|at| (at, value.len(), KNOWN_RULE, true)));
        }
        found.sort_by_key(|&(at, ..)| at);
        let mut spans: Vec<Span> = Vec::new();
        for (at, len, rule, strong) in found {
            let value = &bytes[at..at + len];
            let ours = memchr::memmem::find(value, b"REDACTED").is_some() || value.starts_with(b"XX");
            if len < 4 || ours || spans.last().is_some_and(|last| last.end() > at as u64) {
                continue;
            }
            let placeholder = match strong {
                true => filled(b"", len, &blake3::keyed_hash(&self.key, value)),
                false => weak_placeholder(len, spans.len() as u64),
            };
            spans.push(Span { start: at as u64, placeholder, rule: rule.into(), strong });
        }
        spans
    }

    pub fn mask(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        apply(&self.scan(Path::new(""), bytes), &mut masked);
        masked
    }
}

/// Writes the placeholders of `spans` over the whole content that they were found in.
pub(crate) fn apply(spans: &[Span], content: &mut [u8]) {
    for span in spans {
        content[span.start as usize..span.end() as usize].copy_from_slice(&span.placeholder);
    }
}

/// Scans one file, a chunk at a time.
#[derive(Clone)]
pub(crate) struct Scanner {
    engine: Engine,
    path: Box<Path>,
    bytes: Vec<u8>,
    keys: bool,
}

impl Scanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn finish(self) -> Vec<Span> {
        if !self.keys {
            return self.engine.scan(&self.path, &self.bytes);
        }
        let span = |item: dotenv::Item| {
            let text = self.bytes[item.range.clone()].trim_ascii_end();
            let at = text.iter().position(|&byte| byte == b'=').map_or(0, |at| at + 1);
            let (start, len) = ((item.range.start + at) as u64, text.len() - at);
            (len > 5).then(|| Span {
                start,
                placeholder: weak_placeholder(len, start),
                rule: "env-value".into(),
                strong: false,
            })
        };
        dotenv::parse(&self.bytes).into_iter().filter_map(span).collect()
    }
}

/// Masks a program's output as it arrives.
pub(crate) struct Stream {
    engine: Engine,
    held: Vec<u8>,
    alerts: Vec<Arc<str>>,
}

impl Stream {
    pub fn new(engine: &Engine, also: &[Secret]) -> Self {
        let known = engine.known.iter().chain(also).filter(|value| !value.expose().is_empty()).cloned().collect();
        Self { engine: Engine { key: engine.key, known }, held: Vec::new(), alerts: Vec::new() }
    }

    pub fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.held.extend_from_slice(bytes);
        self.release(memchr::memrchr(b'\n', &self.held).map_or(0, |at| at + 1), out);
    }

    pub fn idle(&mut self, out: &mut Vec<u8>) {
        self.release(self.held.iter().rposition(u8::is_ascii_whitespace).map_or(0, |at| at + 1), out);
    }

    pub fn finish(&mut self, out: &mut Vec<u8>) {
        self.release(self.held.len(), out);
    }

    pub fn take_alerts(&mut self) -> Vec<Arc<str>> {
        std::mem::take(&mut self.alerts)
    }

    fn release(&mut self, len: usize, out: &mut Vec<u8>) {
        let mut ready: Vec<u8> = self.held.drain(..len).collect();
        let spans = self.engine.scan(Path::new(""), &ready);
        apply(&spans, &mut ready);
        out.append(&mut ready);
        self.alerts.extend(spans.into_iter().map(|span| span.rule));
    }
}
