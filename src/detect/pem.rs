//! Finds private key blocks, however they are quoted, escaped, indented or prefixed.
//!
//! Each line of a key's base64 body is reported separately, so that the markers and the line breaks stay readable.

use std::ops::Range;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bstr::ByteSlice;

use super::texture::{head, is_base64, is_filler, is_random, is_wordy, run};

pub(super) const RULE: &str = "private-key";
pub(super) const BEGIN: &str = "---BEGIN ";
pub(super) const SSH2_BEGIN: &str = "-- BEGIN ";
pub(super) const PUTTY_BEGIN: &str = "Private-Lines: ";
/// `-----BEGIN ` in base64.
pub(super) const ENCODED_BEGIN: &str = "LS0tLS1CRUdJTi";

/// At most this much other text may stand between two lines of a body, such as a log's prefix or the code around a
/// string.
const MAX_GAP: usize = 200;
const FULL_LINE: usize = 40;
const HEADERS: [&str; 5] = ["Proc-Type:", "DEK-Info:", "Version:", "Comment:", "Subject:"];

/// Returns the lines of the body of the block whose marker starts at `at`. There are none unless the block is a private
/// key.
pub(super) fn lines(text: &[u8], at: usize) -> Vec<Range<usize>> {
    let header = head(&text[at..], 64);
    let start = if header.starts_with(ENCODED_BEGIN.as_bytes()) {
        let decoded = BASE64_STANDARD.decode(&header[..run(header, is_base64).min(48) / 4 * 4]).unwrap_or_default();
        decoded.contains_str("PRIVATE KEY").then_some(0)
    } else if header.starts_with(PUTTY_BEGIN.as_bytes()) {
        Some(PUTTY_BEGIN.len() + run(&header[PUTTY_BEGIN.len()..], |byte| byte.is_ascii_digit()))
    } else {
        let label_end = BEGIN.len() + run(&header[BEGIN.len()..], |byte| byte.is_ascii_alphanumeric() || byte == b' ');
        let private =
            ["PRIVATE KEY", "SECRET KEY", "Static key"].iter().any(|label| header[..label_end].contains_str(label));
        (private && header[label_end..].trim_ascii_start().starts_with(b"--"))
            .then(|| label_end + run(&header[label_end..], |byte| byte == b'-'))
    };
    start.map_or_else(Vec::new, |start| body(text, at + start, false))
}

/// The length of the base64 at the start of `text`, with the escapes that JSON writers put into it.
fn line_len(text: &[u8]) -> usize {
    let mut len = 0;
    loop {
        len += run(&text[len..], is_base64);
        let escapes: [&[u8]; 4] = [b"\\/", b"\\u002B", b"\\u002b", b"\\u003d"];
        match escapes.iter().find(|escape| text[len..].starts_with(escape)) {
            Some(escape) => len += escape.len(),
            None => return len,
        }
    }
}

/// Returns the length of the *glue* at the start of `text`. Glue is what may separate the lines of a body without being
/// text: space, quotes, escapes and comment marks.
fn glue_len(text: &[u8]) -> usize {
    match text {
        [b'\\', b'n' | b'r' | b't', ..] | [b'/', b'/', b' ', ..] => 2,
        [b'/', b'/', b'/' | b'!', b' ', ..] => 3,
        [b'+', next, ..] if !is_base64(*next) => 1,
        [b'&', b'#', ..] => head(text, 6).find_byte(b';').map_or(1, |end| end + 1),
        [byte, ..] if byte.is_ascii_whitespace() || b"\\\"'`,.#*>|-".contains(byte) => 1,
        _ => 0,
    }
}

/// Returns the lines of a key's body from `at` on. `resumed` says that the body began before `at`.
pub(super) fn body(text: &[u8], mut at: usize, resumed: bool) -> Vec<Range<usize>> {
    let mut lines: Vec<Range<usize>> = Vec::new();
    let mut last_end = at;
    // Whether only glue has come since the marker or the last line.
    let mut adjacent = true;
    // A short run that is the body's last line if the end marker comes next.
    let mut stray = None;
    let mut after_full_line = resumed;
    while at < text.len() && at - last_end <= MAX_GAP {
        let rest = &text[at..];
        if rest.starts_with(b"---END") || rest.starts_with(b"-- END") {
            lines.extend(stray.filter(|_| !lines.is_empty()));
            break;
        }
        // In a program, the marker is followed by other strings.
        if rest.starts_with(b"--BEGIN") || rest[0] < b'\t' {
            break;
        }
        if let glue @ 1.. = glue_len(rest) {
            at += glue;
            continue;
        }
        let line = &rest[..line_len(rest)];
        let begun = resumed || !lines.is_empty();
        if !begun && HEADERS.iter().any(|header| rest.starts_with(header.as_bytes())) {
            let header = head(rest, MAX_GAP);
            // Where line breaks have become spaces, the first long run is the body.
            let body = (0..header.len()).find(|&at| header[at] == b' ' && line_len(&header[at + 1..]) >= 60);
            at +=
                [header.find("\\n"), header.find_byte(b'\n'), body].into_iter().flatten().min().unwrap_or(header.len());
            last_end = at;
            continue;
        }
        let sample = head(line, 128);
        let mixed = sample.iter().any(u8::is_ascii_uppercase) && sample.iter().any(u8::is_ascii_lowercase);
        let is_line = match line.len() {
            FULL_LINE.. if begun => adjacent || mixed && !is_wordy(sample),
            FULL_LINE.. => (adjacent || mixed) && !is_wordy(sample) && !is_filler(sample),
            16.. if adjacent && is_random(sample) => true,
            1.. => {
                let after = rest[line.len()..].trim_start_with(|c| c == ' ');
                let ends_line =
                    after.starts_with(b"--") || after.first().is_none_or(|byte| b"\n\r\\\"'`&<".contains(byte));
                adjacent && (after_full_line || begun && line[0] == b'=') && (ends_line || line.ends_with(b"="))
            }
            0 => false,
        };
        if is_line {
            lines.push(at..at + line.len());
            (last_end, stray, after_full_line) = (at + line.len(), None, line.len() >= 16);
        } else if line.ends_with(b"=") && line.len() >= 4 || line.len() >= 8 && is_random(line) {
            stray = Some(at..at + line.len());
        }
        adjacent = is_line;
        at += line.len().max(1);
    }
    lines
}
