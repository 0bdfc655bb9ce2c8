//! Masks an env file under the setting `env_files = "keys"`.
//!
//! The names stay readable, and so do the values that [`super::env_values`] finds harmless, such as a port number.
//! Everything else is masked, including comments. A masked value gets a placeholder of its own [`shape`], so that a program
//! which checks its settings still starts.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use xxhash_rust::xxh3::xxh3_64;

use super::dotenv::{self, Item};
use super::env_values::{self, Part};
use super::found::{Form, Found};
use super::kind::Syntax;
use super::placeholder::Labels;
use super::shape::{self, Role};
use super::texture::run;
use super::{Engine, Span, weak_placeholder};

const RULE: &str = "env-value";
/// A larger file is masked whole.
const MAX_SIZE: usize = 1 << 20;

/// Returns the parts of an item to mask: the secret parts of its value, and its comment. Comments often hold an old
/// value.
fn secret_parts(text: &[u8], item: &Item) -> Vec<Part> {
    let written = &item.written;
    let parts = item.key.iter().flat_map(|key| env_values::secret_parts(key.as_bytes(), &text[written.clone()]));
    let parts = parts.map(|(part, role)| (written.start + part.start..written.start + part.end, role));
    let rest = &text[written.end..item.range.end];
    let quote = usize::from(item.key.is_some() && rest.first().is_some_and(|byte| b"\"'`".contains(byte)));
    let marks = quote + run(&rest[quote..], |byte| b" \t#".contains(&byte));
    parts.chain([(written.end + marks..item.range.end, Role::Text)]).collect()
}

/// Cuts a part into its lines, so that the line breaks stay where they are.
fn lines(text: &[u8], part: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let mut at = part.start;
    text[part].split(|byte| b"\n\r".contains(byte)).filter_map(move |line| {
        let range = at..at + line.len();
        at = range.end + 1;
        (!line.trim().is_empty()).then_some(range)
    })
}

/// Collects an env file, and masks it at its end.
#[derive(Clone)]
pub(super) struct Reader {
    path: PathBuf,
    labels: Labels,
    text: Vec<u8>,
    len: usize,
}

impl Reader {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), labels: Labels::new(path), text: Vec::new(), len: 0 }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.len += bytes.len();
        if self.len <= MAX_SIZE {
            self.text.extend_from_slice(bytes);
        }
    }

    pub fn finish(mut self, engine: &Engine) -> Vec<Span> {
        if self.len > MAX_SIZE {
            let placeholder = weak_placeholder(self.len, 0);
            return vec![Span { start: 0, placeholder, rule: RULE.into(), strong: false, value_hash: 0 }];
        }
        let (text, items) = (&self.text, dotenv::parse(&self.text));
        let parts: Vec<Part> = items.iter().flat_map(|item| secret_parts(text, item)).collect();
        let masked_lines = parts.iter().flat_map(|(part, _)| lines(text, part.clone()));
        let mut found = masked_lines.map(|line| Found::new(line, RULE, Form::Weak)).collect();
        engine.search(text, 0..text.len(), Syntax::Config, 0, &mut found);
        found.retain(|one| !engine.accepts_found(&self.path, text, one));
        let span = |found: Found| {
            let (range, form) = (found.range.clone(), found.form);
            // A weak value's placeholder comes from its name, so that it is the same in each file and each spelling.
            let item = &items[items.partition_point(|item| item.range.end <= range.start)];
            let mut span =
                self.labels.span_by(engine, text, xxh3_64(item.key.as_deref().unwrap_or("").as_bytes()), found);
            let part = parts.get(parts.partition_point(|(part, _)| part.end <= range.start));
            let role = part.filter(|(part, _)| part.start <= range.start).map_or(Role::Value, |(_, role)| *role);
            if let Some(shaped) = shape::of(&text[range], form, role, &span.placeholder) {
                span.placeholder = shaped.into();
            }
            span
        };
        found.into_iter().map(span).collect()
    }
}

impl Engine {
    /// Returns `value` as an env file shows it under `name`. It has the same length, and it is the same in every session
    /// of a project. A harmless value comes back as it is.
    pub fn env_placeholder(&self, name: &str, value: &[u8]) -> Vec<u8> {
        let quote = [b"'", b"`"].into_iter().find(|quote| !value.contains_str(quote)).unwrap_or(b"\"");
        let mut entry = [name.as_bytes(), b"=", quote, value, quote, b"\n"].concat();
        let mut reader = Reader::new(Path::new(""));
        reader.feed(&entry);
        super::apply(&reader.finish(self), &mut entry);
        entry[name.len() + 2..][..value.len()].to_vec()
    }
}
