//! Lets the detectors read through a terminal's colour codes and through escapes such as `%3D` and `&quot;`.
//!
//! The lines that hold one are copied with the codes left out and the escapes decoded. That *plain* copy is searched
//! too, and what is found in it is moved back to its place in the text. A document that is quoted in a string, with `\n`
//! for its line breaks, gets a second copy in which it is *unfolded* into lines.

use std::ops::Range;

use bstr::ByteSlice;

use super::found::{Form, Found};
use super::kind::Syntax;
use super::texture::{head, last_line, run};

/// The starts of colour codes as a terminal gets them and as programs print them escaped.
pub(super) const COLOURS: [&str; 13] = [
    "\x1b[0", "\x1b[1", "\x1b[2", "\x1b[3", "\x1b[4", "\x1b[7", "\x1b[9", "\x1b[m", "\\u001b[", "\\x1b[", "\\033[",
    "\\e[", "^[[",
];
/// The escapes of what stands between a name and its value.
pub(super) const ESCAPES: [&str; 8] = ["%3d", "%3a", "%22:", "r%20", "\\u002", "\\u003d", "\\x22", "\\x3d"];
/// What follows a key or a label in YAML whose line breaks are escaped, or are carriage returns alone.
pub(super) const BREAKS: [&str; 8] = [":\\n ", ":\\n-", "|\\n ", "\\n  value:", ":\r ", ":\r-", "|\r ", "\r  value:"];
/// The quotes of HTML, which also occur in saved pages.
pub(super) const ENTITIES: [&str; 5] = ["&quot;", "&apos;", "&#34;", "&#39;", "&#x2"];

/// How much of a line before and after an escape is read.
const LINE_REACH: usize = 2048;
/// How much text around those lines the detectors get to see.
const CONTEXT: usize = 512;

/// Adds the line that holds the escape at `at` to `lines`, which are in order and far apart.
pub(super) fn note(text: &[u8], at: usize, lines: &mut Vec<Range<usize>>) {
    if lines.last().is_some_and(|last| at < last.end) {
        return;
    }
    let start = at - last_line(&text[..at], LINE_REACH).len();
    let rest = head(&text[at..], LINE_REACH);
    let near = lines.pop_if(|last| start <= last.end + 2 * CONTEXT);
    lines.push(near.map_or(start, |near| near.start)..at + rest.find_byte(b'\n').unwrap_or(rest.len()));
}

fn number(digits: Option<&[u8]>, radix: u32) -> Option<u8> {
    let digit = |code: u32, &byte: &u8| Some(code * radix + char::from(byte).to_digit(radix)?);
    u8::try_from(digits?.iter().try_fold(0, digit)?).ok().filter(|&byte| byte.is_ascii() && byte >= b'\t')
}

/// Returns the length of the colour code or escape that `rest` starts with, and the byte that an escape stands for.
fn decoded(rest: &[u8]) -> Option<(usize, Option<u8>)> {
    match rest {
        [b'\r', next, ..] if *next != b'\n' => return Some((1, Some(b'\n'))),
        [0x1b | b'\\' | b'^' | b'%' | b'&', ..] => {}
        _ => return None,
    }
    // In a string within a string, an escape's backslash is doubled.
    if let [b'\\', b'\\', b'u' | b'x', ..] = rest {
        return decoded(&rest[1..]).map(|(len, byte)| (len + 1, byte));
    }
    let starts = |start: &&str| head(rest, start.len()).eq_ignore_ascii_case(start.as_bytes());
    if let Some(start) = ["\x1b[", "\\u001b[", "\\x1b[", "\\033[", "\\e[", "^[["].into_iter().find(starts) {
        let end = start.len() + run(head(&rest[start.len()..], 32), |byte| byte.is_ascii_digit() || byte == b';');
        return rest.get(end).filter(|byte| b"mK".contains(byte)).map(|_| (end + 1, None));
    }
    let (len, byte) = match rest {
        [b'%', ..] => (3, number(rest.get(1..3), 16)?),
        [b'\\', b'x', ..] => (4, number(rest.get(2..4), 16)?),
        [b'\\', b'u', ..] => (6, number(rest.get(2..6), 16)?),
        [b'&', ..] => {
            let name = &rest[1..head(rest, 8).find_byte(b';')?];
            let byte = match name {
                b"quot" => b'"',
                b"apos" => b'\'',
                b"amp" => b'&',
                b"lt" => b'<',
                b"gt" => b'>',
                [b'#', b'x', digits @ ..] => number(Some(digits), 16)?,
                _ => number(name.strip_prefix(b"#"), 10)?,
            };
            (name.len() + 2, byte)
        }
        _ => return None,
    };
    Some((len, Some(byte)))
}

/// Does the same for a document in a string. The quotes around it end its first and last line.
fn unfolded(rest: &[u8]) -> Option<(usize, Option<u8>)> {
    match rest {
        [b'\\', b'n' | b'r', ..] => Some((2, Some(b'\n'))),
        [b'\\', byte @ (b'"' | b'\\'), ..] => Some((2, Some(*byte))),
        [b'"', ..] => Some((1, Some(b'\n'))),
        _ => decoded(rest),
    }
}

/// The plain copy of some lines, with the text around them.
pub(super) struct Plain {
    pub text: Vec<u8>,
    /// Where the lines are in the copy.
    pub lines: Range<usize>,
    pub syntax: Syntax,
    /// For each byte of the copy, where it comes from.
    origins: Vec<usize>,
    decode: Decode,
}

type Decode = fn(&[u8]) -> Option<(usize, Option<u8>)>;

impl Plain {
    /// Returns the copies of `lines`. The language of an unfolded document is not known, so only random values count.
    pub fn copies(text: &[u8], lines: Range<usize>, syntax: Syntax) -> impl Iterator<Item = Self> {
        let is_folded = text[lines.clone()].contains_str("\\n ");
        let unfolded = is_folded.then(|| Self::of(text, lines.clone(), Syntax::Sample, unfolded));
        unfolded.into_iter().chain([Self::of(text, lines, syntax, decoded)])
    }

    fn of(text: &[u8], lines: Range<usize>, syntax: Syntax, decode: Decode) -> Self {
        let (mut at, end) = (lines.start.saturating_sub(CONTEXT), text.len().min(lines.end + CONTEXT));
        let (mut plain, mut origins) = (Vec::with_capacity(end - at), Vec::with_capacity(end - at));
        while at < end {
            let (len, byte) = decode(&text[at..]).unwrap_or((1, Some(text[at])));
            if let Some(byte) = byte {
                plain.push(byte);
                origins.push(at);
            }
            at += len;
        }
        let [start, end] = [lines.start, lines.end].map(|at| origins.partition_point(|&origin| origin < at));
        Self { text: plain, lines: start..end, syntax, origins, decode }
    }

    /// Moves a finding in the copy to its place in `text`.
    pub fn in_original(&self, text: &[u8], found: Found) -> Option<Found> {
        let last = self.origins[found.range.end - 1];
        let range = self.origins[found.range.start]..last + (self.decode)(&text[last..]).map_or(1, |(len, _)| len);
        let value = &text[range.clone()];
        // Such a finding runs past the end of the string or element that the escapes are in.
        if value.contains(&b'"') || value.contains_str("</") || text[..range.start].ends_with(b"\\") {
            return None;
        }
        let form = match found.form {
            // A key's lines are found in the text itself.
            Form::Line(_) => return None,
            Form::Strong { .. } if range.len() == found.range.len() => found.form,
            Form::Strong { .. } => Found::by_value(text, range.clone(), found.rule.clone()).form,
            Form::Weak | Form::Number => Form::Weak,
        };
        Some(Found { range, form, ..found })
    }
}
