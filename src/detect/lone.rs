//! Finds the secret in a file that holds nothing else, and whose name says so, such as `secrets/db_password.txt`.

use bstr::ByteSlice;

use super::found::Found;
use super::names::{self, Meaning};
use super::texture::{BOM, run};
use super::value::{self, Bar};

/// Reports the secrets in `text`, which is the whole of a file whose name has this meaning.
pub(super) fn find(text: &[u8], meaning: Meaning, found: &mut Vec<Found>) {
    let mut at = if text.starts_with(BOM) { BOM.len() } else { 0 };
    if text.to_str().is_err() && [16, 24, 32, 48, 64].contains(&text.len()) && !text.ends_with(b"\n") {
        // These are the sizes of raw keys.
        return found.push(Found::by_value(text, 0..text.len(), meaning.rule()));
    }
    // A key block has a detector of its own, a certificate is public, and a script is named for what it does.
    if text.contains_str("--BEGIN ") || text.starts_with(b"#!/") {
        return;
    }
    let mut values = Vec::new();
    for line in text[at..].lines_with_terminator() {
        let value = line.trim_ascii();
        let quotes = usize::from(matches!(value, [b'"', .., b'"'] | [b'\'', .., b'\'']));
        let start = at + run(line, |byte| byte.is_ascii_whitespace());
        if !value.is_empty() && !value.starts_with(b"# ") {
            values.push(start + quotes..start + value.len() - quotes);
        }
        at += line.len();
    }
    let (meaning, bar) = match (meaning, values.len()) {
        (Meaning::Password | Meaning::Credential, 1) => (meaning, Bar::Any),
        (Meaning::Password, _) | (Meaning::Doubtful, 1) => (Meaning::Password, Bar::Numbered),
        (Meaning::Key, _) => (Meaning::Token, Bar::Random),
        _ => (meaning, Bar::Random),
    };
    for range in values {
        // A line that is a setting or JSON is left to the detectors that read names.
        let value = &text[range.clone()];
        let name = &value[..run(value, |byte| byte.is_ascii_alphabetic() || b"_.- ".contains(&byte))];
        let is_setting = matches!(value[name.len()..], [b'=', next, ..] | [b':', next @ b' ', ..] if next != b'=')
            && (names::meaning(name).is_some() || bar != Bar::Any);
        if !is_setting && !matches!(value, [b'{', .., b'}'] | [b'[', .., b']'] | [b'<', .., b'>']) {
            value::report(text, range, meaning, bar, found);
        }
    }
}
