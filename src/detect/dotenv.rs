//! Splits a dotenv file into entries. Where the dialects disagree, it takes the reading with the longest value.

pub(super) mod dialects;
mod expand;

use std::ops::Range;

use bstr::ByteSlice;

use super::texture::{BOM, is_blank, is_quote, is_random, run};
use crate::secret::Secret;

pub(crate) use expand::expanded;

/// One entry with its line end. The ranges of a file's items cover the whole file, with no gaps.
pub(crate) struct Item {
    pub range: Range<usize>,
    /// `None` for a comment, a blank line or text that is not understood.
    pub key: Option<String>,
    /// The value, without its quotes and with its escapes resolved.
    pub value: Option<Secret>,
    /// Where the value is written, inside its quotes. Without a key, it is empty and at the item's start.
    pub(super) written: Range<usize>,
}

fn line_end(text: &[u8], at: usize) -> usize {
    text[at..].find_byteset(b"\n\r").map_or(text.len(), |len| at + len)
}

fn next_line(text: &[u8], at: usize) -> usize {
    let end = line_end(text, at);
    text.len().min(end + if text[end..].starts_with(b"\r\n") { 2 } else { 1 })
}

/// The name that `line` assigns to, and the length of the line up to the value.
fn name(line: &[u8]) -> Option<(&str, usize)> {
    let rest = line.trim_ascii_start();
    let exported = rest.strip_prefix(b"export").filter(|rest| rest.first().copied().is_some_and(is_blank));
    let rest = exported.map_or(rest, <[u8]>::trim_ascii_start);
    let (name, rest) = rest.split_at(run(rest, |byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)));
    let shouted = !name.iter().any(u8::is_ascii_lowercase);
    let value = match rest.trim_ascii_start() {
        [b'=', value @ ..] => value.trim_ascii_start(),
        [b':', value @ ..] if shouted || value.starts_with(b" ") => value.trim_ascii_start(),
        _ => return None,
    };
    // The last line of a base64 block ends in `=`, and must not be taken for a name with an empty value.
    let padding =
        matches!(value, b"" | b"=") && !shouted && name.iter().any(u8::is_ascii_uppercase) && !name.contains(&b'_');
    let named = name.first().is_some_and(|&first| first.is_ascii_alphabetic() || first == b'_');
    let noise = is_random(name) && !(shouted && name.contains(&b'_'));
    (named && !padding && !noise).then_some((name.to_str().ok()?, line.len() - value.len()))
}

/// Where the quote at `open` is closed, perhaps lines later.
fn closing(text: &[u8], open: usize) -> Option<usize> {
    let mut at = open + 1;
    while *text.get(at)? != text[open] {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at)
}

fn unescaped(written: &[u8]) -> Vec<u8> {
    let mut value = Vec::with_capacity(written.len());
    let mut bytes = written.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, if byte == b'\\' { bytes.next() } else { None }) {
            (_, None) => value.push(byte),
            (_, Some(b'n')) => value.push(b'\n'),
            (_, Some(b'r')) => value.push(b'\r'),
            (_, Some(b't')) => value.push(b'\t'),
            (_, Some(escaped @ (b'"' | b'\\' | b'$'))) => value.push(escaped),
            (_, Some(other)) => value.extend([byte, other]),
        }
    }
    value
}

/// Where the value that starts at `start` is written, and the quote around it.
fn value(text: &[u8], start: usize) -> (Range<usize>, Option<u8>) {
    let mut from = start;
    if text.get(start).copied().is_some_and(is_quote) {
        let on_this_line = || text[start + 1..line_end(text, start)].rfind_byte(text[start]).map(|len| start + 1 + len);
        let ends_entry =
            |&close: &usize| matches!(text[close + 1..line_end(text, close)].trim_ascii(), [] | [b'#', ..]);
        let close = closing(text, start);
        if let Some(close) = close.filter(ends_entry).or_else(|| on_this_line().filter(ends_entry)) {
            return (start + 1..close, Some(text[start]));
        }
        // If the quote is never closed, the value may take in all the lines below it.
        from = close.unwrap_or(text.len());
    } else if text[start..].starts_with(b"-----BEGIN") {
        from = text[start..].find("-----END").map_or(text.len(), |len| start + len);
    }
    let mut end = line_end(text, from);
    while text[start..end].ends_with(b"\\") && end < text.len() {
        end = line_end(text, next_line(text, end));
    }
    let comment = text[from.max(1) - 1..end].windows(2).position(|pair| is_blank(pair[0]) && pair[1] == b'#');
    let end = comment.map_or(end, |len| from + len).max(start);
    (start..start + text[start..end].trim_ascii_end().len(), None)
}

pub(crate) fn parse(text: &[u8]) -> Vec<Item> {
    let mut items = Vec::new();
    let mut start = 0;
    while start < text.len() {
        let at = if start == 0 && text.starts_with(BOM) { 3 } else { start };
        let item = match name(&text[at..line_end(text, at)]) {
            Some((name, len)) => {
                let (written, quote) = value(text, at + len);
                let bytes = &text[written.clone()];
                let value = Secret::new(if quote == Some(b'"') { unescaped(bytes) } else { bytes.to_vec() });
                Item { range: start..next_line(text, written.end), key: Some(name.into()), value: Some(value), written }
            }
            None => Item { range: start..next_line(text, at), key: None, value: None, written: at..at },
        };
        start = item.range.end;
        items.push(item);
    }
    items
}
