//! Reads a piece of nested data, such as a JSON object or a YAML block, without knowing its language.
//!
//! The result is a list of *leaves*: each plain value, with the keys that lead to it. Data is nested either by brackets
//! or by indentation. The reader accepts anything, and stops where the text no longer makes sense to it.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{is_block_marker, line_len, quoted_len};
use super::texture::{BOM, head, is_blank, is_quote, last_line, run};

/// How far before and after a key its data is read.
pub(super) const REACH: usize = 32 << 10;
/// The reach once the text has been read many times over, which keeps the time linear.
const SHORT_REACH: usize = 256;
/// Values below more keys than this are passed over.
const MAX_DEPTH: usize = 10;

pub(super) struct Leaf<'a> {
    /// The keys that lead to the value. An item of a list has no key of its own.
    pub keys: Vec<&'a [u8]>,
    pub value: Range<usize>,
    pub is_quoted: bool,
}

/// Reads the data in one text, at any number of places.
#[derive(Default)]
pub(super) struct Outlines<'a> {
    text: &'a [u8],
    /// How many more bytes may be read at the full reach.
    budget: usize,
}

/// One reading. Its `text` ends where the reach does.
struct Reader<'a> {
    text: &'a [u8],
    keys: Vec<&'a [u8]>,
    leaves: Vec<Leaf<'a>>,
}

/// The column at which a line's content starts, after its indentation and the dashes of lists.
fn column(line: &[u8]) -> usize {
    let mut at = run(line, is_blank);
    while line[at..].starts_with(b"- ") {
        at += 1 + run(&line[at + 1..], is_blank);
    }
    at
}

fn is_empty(line: &[u8]) -> bool {
    matches!(line.trim_ascii_start(), [] | [b'#', ..])
}

/// Whether the line starts another YAML document, or another section of an INI or TOML file.
fn is_divider(line: &[u8]) -> bool {
    line.starts_with(b"---") || line.starts_with(b"[")
}

impl<'a> Reader<'a> {
    fn leaf(&mut self, value: Range<usize>, is_quoted: bool) {
        if self.keys.len() <= MAX_DEPTH {
            self.leaves.push(Leaf { keys: self.keys.clone(), value, is_quoted });
        }
    }

    /// If a string starts at `at`, returns its content and where it ends.
    fn string(&self, at: usize) -> Option<(Range<usize>, usize)> {
        let escapes = run(head(&self.text[at..], 7), |byte| byte == b'\\');
        let quote = self.text.get(at..=at + escapes).filter(|quote| is_quote(quote[escapes]))?;
        let start = at + quote.len();
        let (len, closed) = quoted_len(&self.text[start..], quote);
        closed.then_some((start..start + len, start + len + quote.len()))
    }

    /// If what ends at `at` is a key, returns where its `:`, `=` or `=>` ends.
    fn separator(&self, at: usize) -> Option<usize> {
        let at = at + run(&self.text[at..], is_blank);
        match self.text[at..] {
            [b'=', b'>', ..] => Some(at + 2),
            [b':' | b'=', ..] => Some(at + 1),
            _ => None,
        }
    }

    /// The end of the unquoted word at `at`. A `:` or `=` belongs to it, unless it makes the word a key.
    fn word_end(&self, at: usize) -> usize {
        let word = &self.text[at..at + run(&self.text[at..], |byte| byte > b' ' && !b",[]{}()\"'`\\".contains(&byte))];
        let opens = self.text.get(at + word.len()).is_some_and(|byte| b"[{\"'\\".contains(byte));
        let is_key = word.ends_with(b":") || opens && word.ends_with(b"=");
        at + word.len() - usize::from(is_key)
    }

    /// Reads from just after an opening bracket, and returns the position after the closing one.
    fn brackets(&mut self, mut at: usize) -> usize {
        // For each open bracket, how many keys led to it.
        let mut open = vec![self.keys.len()];
        while let (Some(&byte), Some(&depth)) = (self.text.get(at), open.last()) {
            if byte <= b' ' || byte == b',' {
                at += 1;
                continue;
            }
            let rest = &self.text[at..];
            let string = self.string(at);
            let end = string.as_ref().map_or_else(|| self.word_end(at), |(_, end)| *end);
            let value = string.clone().map_or(at..end, |(content, _)| content);
            let is_comment = rest.starts_with(b"# ") || rest.starts_with(b"// ");
            at = match byte {
                _ if is_comment => at + run(rest, |byte| byte != b'\n'),
                b'{' if rest.starts_with(b"{{") => at + head(rest, 256).find("}}").unwrap_or(0) + 2,
                _ if end > at => match self.separator(end) {
                    Some(after) => {
                        self.keys.truncate(depth);
                        self.keys.push(&self.text[value]);
                        after
                    }
                    // The name of a function counts as a key of its arguments.
                    None if self.text[end..].starts_with(b"(") => {
                        self.keys.push(&self.text[value]);
                        end
                    }
                    None => {
                        self.leaf(value, string.is_some());
                        self.keys.truncate(depth);
                        end
                    }
                },
                b'[' | b'{' | b'(' => {
                    open.push(self.keys.len());
                    at + 1
                }
                b']' | b'}' | b')' => {
                    open.pop();
                    self.keys.truncate(open.last().copied().unwrap_or(depth));
                    at + 1
                }
                b'\\' => self.text.len().min(at + 2),
                // This string is not closed, so what is inside and outside of strings is no longer known.
                _ if is_quote(byte) => return at + run(rest, |byte| byte != b'\n'),
                _ => at + 1,
            };
        }
        at
    }

    /// If the line's content at `at` starts with a key, returns it and where its value starts.
    fn key(&self, at: usize) -> Option<(&'a [u8], usize)> {
        let word = at + run(&self.text[at..], |byte| byte > b' ' && !b":=[{".contains(&byte));
        let (key, end) = self.string(at).unwrap_or((at..word, word));
        let after = self.separator(end)?;
        let is_spaced = self.text.get(after).is_none_or(u8::is_ascii_whitespace);
        // Without a space, a colon may be part of a value, and `=` the padding of base64.
        let is_key = match self.text[end] {
            _ if end > key.end => true,
            b'=' => !is_spaced && self.text[after] != b'=',
            _ => is_spaced,
        };
        is_key.then(|| (&self.text[key], after + run(&self.text[after..], is_blank)))
    }

    /// Reads the lines from `at` on for as long as `belongs` says, and returns where they end.
    fn lines(&mut self, mut at: usize, belongs: impl Fn(usize, &[u8]) -> bool) -> usize {
        let mut columns: Vec<usize> = Vec::new();
        // The column of the key whose block of text the lines are in.
        let mut block = None;
        while let Some(line) = self.text[at..].lines_with_terminator().next() {
            let (mut end, indent) = (at + line.len(), run(line, is_blank));
            if is_empty(line) {
                at = end;
                continue;
            } else if !belongs(at, line) {
                break;
            } else if block.is_some_and(|column| indent > column) {
                self.leaf(at + indent..at + line.trim_ascii_end().len().max(indent), true);
                at = end;
                continue;
            }
            let column = column(line);
            columns.truncate(columns.partition_point(|&outer| outer < column));
            self.keys.truncate(columns.len());
            let (key, start) = self.key(at + column).map_or((None, at + column), |(key, start)| (Some(key), start));
            self.keys.extend(key);
            columns.resize(self.keys.len(), column);
            let value = &self.text[start..start + line_len(&self.text[start..])];
            block = is_block_marker(value).then_some(column);
            match (value, self.string(start)) {
                (_, Some((string, _))) => self.leaf(string, true),
                ([b'{', b'{', ..], _) => self.leaf(start..start + value.len(), false),
                ([b'[' | b'{', ..], _) => {
                    let closed = self.brackets(start + 1);
                    end = closed + run(&self.text[closed..], |byte| byte != b'\n');
                }
                // These start a comment, or a YAML tag, anchor, alias or block.
                ([] | [b'#' | b'!' | b'&' | b'*' | b'|' | b'>' | b'"' | b'\'', ..], _) => {}
                _ => self.leaf(start..start + value.strip_suffix(b",").unwrap_or(value).len(), false),
            }
            at = end;
        }
        at
    }

    /// Reads XML elements up to the closing tag of the one that they are in. Each element's name is its key.
    fn elements(&mut self, mut at: usize) -> usize {
        while let Some((content, rest)) = self.text[at..].split_once_str("<") {
            let Some((tag, _)) = rest.split_once_str(">") else { return self.text.len() };
            let start = at + run(content, |byte| byte.is_ascii_whitespace());
            at += content.len() + tag.len() + 2;
            if tag.starts_with(b"/") {
                self.leaf(start..start + content.trim_ascii().len(), true);
                if self.keys.pop().is_none() {
                    return at;
                }
            } else if !tag.ends_with(b"/") && !tag.starts_with(b"!") {
                self.keys.push(&tag[..run(tag, |byte| byte > b' ')]);
            }
        }
        self.text.len()
    }
}

impl<'a> Outlines<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, budget: 8 * text.len() }
    }

    fn reach(&self) -> usize {
        if self.budget > 0 { REACH } else { SHORT_REACH }
    }

    /// Runs `read`, which is given the text up to the reach after `near` and returns the range that it has read.
    fn read(&mut self, near: usize, read: impl FnOnce(&mut Reader<'a>) -> Range<usize>) -> Vec<Leaf<'a>> {
        let mut reader = Reader { text: head(self.text, near + self.reach()), keys: Vec::new(), leaves: Vec::new() };
        self.budget = self.budget.saturating_sub(read(&mut reader).len());
        // A value that the reach has cut short is not known.
        reader.leaves.pop_if(|leaf| leaf.value.end == reader.text.len() && leaf.value.end < self.text.len());
        reader.leaves
    }

    /// The leaves in the brackets that open at `at`.
    pub fn in_brackets(&mut self, at: usize) -> Vec<Leaf<'a>> {
        self.read(at, |reader| at..reader.brackets(at + 1))
    }

    /// The leaves in the XML element whose content starts at `at`.
    pub fn in_element(&mut self, at: usize) -> Vec<Leaf<'a>> {
        self.read(at, |reader| at..reader.elements(at))
    }

    /// The leaves in the INI or TOML section whose header ends at `at`.
    pub fn in_section(&mut self, at: usize) -> Vec<Leaf<'a>> {
        self.read(at, |reader| at..reader.lines(at, |_, line| !is_divider(line)))
    }

    /// The leaves in the block below the key whose line ends at `at`.
    pub fn below(&mut self, at: usize) -> Vec<Leaf<'a>> {
        let own = last_line(&self.text[..at], 256);
        let parent = column(own.strip_prefix(BOM).unwrap_or(own));
        // A list need not be indented below its key.
        let is_inside = |_, line: &[u8]| run(line, is_blank) >= parent && column(line) > parent;
        self.read(at, |reader| at..reader.lines(at, is_inside))
    }

    /// The leaves of the object or XML tag that has a key at `key`. A quoted key starts at its quote.
    pub fn around(&mut self, key: usize) -> Vec<Leaf<'a>> {
        let from = key.saturating_sub(self.reach());
        let from = if from == 0 && self.text.starts_with(BOM) { BOM.len().min(key) } else { from };
        let lead = last_line(&self.text[from..key], 256);
        self.read(key, |reader| {
            let text = reader.text;
            if column(lead) < lead.len() {
                let Some(open) = opening_bracket(&text[from..key]).map(|open| from + open) else { return from..key };
                let tag_end = || key + run(&text[key..], |byte| byte != b'>');
                reader.text = if text[open] == b'<' { head(text, tag_end() + 1) } else { text };
                return open..reader.brackets(open + 1).max(key);
            }
            let is_inside = |line: &[u8]| run(line, is_blank) >= lead.len() && !is_divider(line);
            let mut start = key - lead.len();
            for line in text[from..start].lines_with_terminator().rev().filter(|_| !lead.contains(&b'-')) {
                // The dash of a list's item starts the object.
                let is_first = !is_inside(line) && column(line) == lead.len() && !is_divider(line);
                if is_first || is_inside(line) || is_empty(line) {
                    start -= line.len();
                }
                if !is_inside(line) && !is_empty(line) {
                    break;
                }
            }
            start..reader.lines(start, |at, line| at == start || is_inside(line)).max(key)
        })
    }
}

/// Returns where the last `{` or `<` is that `text` leaves open.
fn opening_bracket(text: &[u8]) -> Option<usize> {
    let (mut depth, mut in_string) = (0, false);
    (0..text.len()).rev().find(|&at| {
        match text[at] {
            b'"' if !text[..at].ends_with(b"\\") => in_string = !in_string,
            b'}' if !in_string => depth += 1,
            b'{' | b'<' if !in_string && depth == 0 => return true,
            b'{' if !in_string => depth -= 1,
            _ => {}
        }
        false
    })
}
