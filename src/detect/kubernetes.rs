//! Finds the values in a Kubernetes `Secret` object, in YAML or JSON. They are all secret, whatever their names.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{block_lines, is_block_marker, line_len, quoted_len};
use super::inert;
use super::texture::{BOM, head, is_blank, is_quote, last_line, run, tail};

pub(super) const RULE: &str = "kubernetes-secret";
/// The ends of the keys `data` and `stringData`, in YAML, JSON and escaped JSON.
pub(super) const ANCHORS: [&str; 3] = ["data:", "data\":", "data\\\":"];

/// How far from its data an object's `kind` is looked for.
const REACH: usize = 48 << 10;

/// The `Secret` objects of a text.
pub(super) struct Secrets {
    /// The range of each object, and the column at which its keys start. An object that is written on one line has no
    /// column.
    objects: Vec<(Range<usize>, Option<usize>)>,
}

fn column(line: &[u8]) -> usize {
    run(line, |byte| is_blank(byte) || byte == b'-')
}

impl Secrets {
    pub fn of(text: &[u8]) -> Self {
        let mut objects: Vec<(Range<usize>, _)> = Vec::new();
        for at in memchr::memmem::find_iter(text, "Secret") {
            let before = last_line(&text[..at], 64);
            let Some(before) = before.trim_end_with(|c| "\"'\\: ".contains(c)).strip_suffix(b"kind") else { continue };
            let done = objects.last().map_or(0, |(object, _)| object.end);
            if at < done || text.get(at + 6).is_some_and(u8::is_ascii_alphanumeric) {
                continue;
            }
            let before = before.strip_prefix(BOM).unwrap_or(before);
            let indent = column(before);
            let (above, below) = (tail(&text[done..at], REACH), head(&text[at..], REACH));
            let line = at - last_line(above, REACH).len()..at + below.find_byte(b'\n').unwrap_or(below.len());
            if !matches!(before[indent..], [] | [b'"']) {
                objects.push((line, None));
                continue;
            }
            let inside = |line: &&[u8]| {
                let comment = matches!(line.trim_ascii_start(), [] | [b'#' | b'{', ..]) && indent == 0;
                !line.starts_with(b"---") && (comment || line.trim_ascii().is_empty() || run(line, is_blank) >= indent)
            };
            let above = &above[..above.len() - (at - line.start)];
            let mut lines = above.lines_with_terminator().rev().peekable();
            let mut back = 0;
            while let Some(line) = lines.next_if(inside) {
                back += line.len();
            }
            // The dash of a list's item starts the object.
            back += lines.next().filter(|line| column(line) == indent).map_or(0, <[u8]>::len);
            let ahead: usize = below.lines_with_terminator().skip(1).take_while(inside).map(<[u8]>::len).sum();
            objects.push((line.start - back..line.end + ahead, Some(indent)));
        }
        Self { objects }
    }

    /// Returns the values under the key that ends with the literal at `anchor`, if that key is the `data` or
    /// `stringData` of a Secret.
    pub fn values(&self, text: &[u8], anchor: Range<usize>) -> Vec<Range<usize>> {
        let index = self.objects.partition_point(|(object, _)| object.end <= anchor.start);
        let Some((_, keys)) = self.objects.get(index).filter(|(object, _)| object.start <= anchor.start) else {
            return Vec::new();
        };
        let before = last_line(&text[..anchor.start], 256);
        let before = before.strip_suffix(b"string").unwrap_or(before);
        let indent = column(before);
        let own = keys.is_none_or(|keys| keys == indent && before.len() <= indent + 1);
        if !own || before.last().is_some_and(u8::is_ascii_alphanumeric) {
            return Vec::new();
        }
        let mut values = match head(&text[anchor.end..], 64).trim_ascii_start() {
            [b'{', next, ..] if *next != b'{' => inline_values(text, anchor.end),
            // An object on one line has no block below it. The line may be a string that quotes a manifest.
            _ if keys.is_none() => Vec::new(),
            _ => block_values(text, anchor.end, indent),
        };
        values.retain(|value| {
            let value = head(&text[value.clone()], 512);
            !value.is_empty()
                && !inert::is_reference(value)
                && !inert::is_stand_in(value)
                && !value.starts_with(b"-----")
        });
        values
    }
}

/// The scalar at `at`, without its quotes. `bare` gives the length of one that has none.
fn scalar(text: &[u8], at: usize, bare: impl Fn(&[u8]) -> usize) -> Range<usize> {
    let at = at + run(&text[at..], is_blank);
    let escapes = run(&text[at..], |byte| byte == b'\\');
    match text.get(at..=at + escapes).filter(|quote| is_quote(quote[escapes])) {
        Some(quote) => at + quote.len()..at + quote.len() + quoted_len(&text[at + quote.len()..], quote).0,
        None => at..at + bare(&text[at..]),
    }
}

fn inline_values(text: &[u8], mut at: usize) -> Vec<Range<usize>> {
    let mut values = Vec::new();
    at += head(&text[at..], 64).find_byte(b'{').map_or(0, |brace| brace + 1);
    while let Some(next) = head(&text[at..], 512).find_byteset(b":{}").filter(|next| text[at + next] == b':') {
        let value = scalar(text, at + next + 1, |rest| run(rest, |byte| byte > b' ' && !b",{}\"\\".contains(&byte)));
        at = value.end;
        values.push(value);
    }
    values
}

fn block_values(text: &[u8], at: usize, indent: usize) -> Vec<Range<usize>> {
    let mut keys = None;
    let value = |(depth, line): (usize, Range<usize>)| {
        if depth > *keys.get_or_insert(depth) {
            return Some(line);
        }
        let colon = text[line.clone()].find(": ").filter(|_| !b"#{".contains(&text[line.start]))?;
        Some(scalar(text, line.start + colon + 1, line_len)).filter(|value| !is_block_marker(&text[value.clone()]))
    };
    block_lines(text, at, indent).filter_map(value).collect()
}
