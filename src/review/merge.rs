//! Merges the agent's copy of an emptied file into the real one, by key. Nothing of the user's is removed.

use std::ops::Range;

use bstr::ByteSlice;

use crate::detect::{Span, dotenv, holds_placeholder};
use crate::secret::Secret;

const BOM: &[u8] = "\u{feff}".as_bytes();

const HOLDS_PLACEHOLDER: &str = " (left out: it holds a placeholder)";

pub(super) struct Sources<'a> {
    pub real: Option<&'a [u8]>,
    /// Finds the secret values in a text.
    pub scan: &'a dyn Fn(&[u8]) -> Vec<Span>,
    /// What the copy started as.
    pub base: &'a [u8],
    /// The project's `.env.example` and the like.
    pub templates: &'a [Vec<u8>],
}

pub(super) struct Merged {
    pub content: Secret,
    /// A sign (`+` added, `~` changed, `=` left alone), the agent's text and a note.
    pub changes: Vec<(char, Vec<u8>, &'static str)>,
}

struct Item {
    range: Range<usize>,
    key: Option<String>,
    value: Option<Secret>,
}

/// Entries by dotenv syntax, or else plain lines.
fn items(text: &[u8], by_key: bool) -> Vec<Item> {
    if by_key {
        return dotenv::parse(text)
            .into_iter()
            .map(|item| Item { range: item.range, key: item.key, value: item.value })
            .collect();
    }
    let mut start = 0;
    let line = |line: &[u8]| {
        start += line.len();
        Item { range: start - line.len()..start, key: None, value: None }
    };
    text.lines_with_terminator().map(line).collect()
}

fn bare(text: &[u8]) -> &[u8] {
    text.strip_prefix(BOM).unwrap_or(text).trim_ascii()
}

fn sets(text: &[u8], item: &Item) -> bool {
    dotenv::parse(text).iter().any(|other| other.key == item.key && other.value == item.value)
}

pub(super) fn merge(copy: &[u8], sources: &Sources, by_key: bool) -> Merged {
    let theirs = items(copy, by_key);
    let Some(real) = sources.real else { return new_file(copy, &theirs) };
    let (ours, masked) = (items(real, by_key), (sources.scan)(real));
    let line_end: &[u8] = if real.contains_str("\r\n") { b"\r\n" } else { b"\n" };
    let as_lines = |prefix: &[u8], text: &[u8]| {
        text.lines().flat_map(|line| [prefix, line, line_end].concat()).collect::<Vec<u8>>()
    };
    let mut parts: Vec<Vec<u8>> = ours.iter().map(|item| real[item.range.clone()].to_vec()).collect();
    let (mut added, mut changes) = (Vec::new(), Vec::new());

    for (index, item) in theirs.iter().enumerate() {
        let text = bare(&copy[item.range.clone()]);
        let has_line = |within: &[u8]| within.lines().any(|line| bare(line) == text);
        let superseded = item.key.is_some() && theirs[index + 1..].iter().any(|later| later.key == item.key);
        let unchanged =
            if item.key.is_some() { sets(sources.base, item) } else { has_line(sources.base) || has_line(real) };
        if text.is_empty() || (item.key.is_none() && text.starts_with(b"#")) || superseded || unchanged {
            continue;
        }
        let Some(new) = restored(text, real, &masked, sources.scan) else {
            changes.push(('=', text.to_vec(), " (left out: it would put a secret where the agent can read it)"));
            continue;
        };
        let Some(at) = ours.iter().rposition(|old| old.key.is_some() && old.key == item.key) else {
            if holds_placeholder(&new) {
                changes.push(('=', text.to_vec(), HOLDS_PLACEHOLDER));
            } else {
                changes.push(('+', text.to_vec(), if new == text { "" } else { " (with your real value)" }));
                added.extend(as_lines(b"", &new));
            }
            continue;
        };
        let old = &ours[at];
        if sets(&new, old) {
            continue;
        }
        let old_text = &real[old.range.clone()];
        let old_comment = comment_of(bare(old_text));
        let value_end = old.range.start + old_text.trim_ascii_end().len() - old_comment.len();
        let is_secret = masked.iter().any(|span| (old.range.start..value_end).contains(&(span.start as usize)));
        let is_blank = item.value.as_ref().is_none_or(|value| value.expose().is_empty());
        if is_blank
            || holds_placeholder(&new)
            || (is_secret && sources.templates.iter().any(|template| sets(template, item)))
        {
            changes.push((
                '=',
                text.to_vec(),
                " (your value stays: this one is blank, a placeholder or the template's)",
            ));
            continue;
        }
        let export: &[u8] =
            if bare(old_text).starts_with(b"export ") && !new.starts_with(b"export ") { b"export " } else { b"" };
        let comment = if comment_of(&new).is_empty() { old_comment } else { b"" };
        let kept = if is_secret { as_lines(b"# replaced: ", bare(old_text)) } else { Vec::new() };
        let bom = if old_text.starts_with(BOM) { BOM } else { b"" };
        parts[at] = [bom, &kept, &as_lines(b"", &[export, &new, comment].concat())].concat();
        let note = match () {
            () if !is_secret => "",
            () if holds_placeholder(text) => " (with your real value; the old line stays as a comment)",
            () => " (replaces a secret, which stays as a comment)",
        };
        changes.push(('~', text.to_vec(), note));
    }

    let mut content = parts.concat();
    if !added.is_empty() && !bare(&content).is_empty() && !content.ends_with(b"\n") {
        content.extend(line_end);
    }
    content.extend(added);
    Merged { content: Secret::new(content), changes }
}

/// A file that only the agent has. It is taken whole, apart from the entries that hold a placeholder.
fn new_file(copy: &[u8], items: &[Item]) -> Merged {
    let (mut content, mut changes) = (Vec::new(), Vec::new());
    for text in items.iter().map(|item| &copy[item.range.clone()]) {
        if holds_placeholder(text) {
            changes.push(('=', bare(text).to_vec(), HOLDS_PLACEHOLDER));
        } else {
            content.extend(text);
            changes.extend((!bare(text).is_empty()).then(|| ('+', bare(text).to_vec(), "")));
        }
    }
    Merged { content: Secret::new(content), changes }
}

/// `text` with the real file's values in place of their placeholders. It is `None` if one of them would not be masked
/// there, as under the name of a harmless setting.
fn restored(text: &[u8], real: &[u8], masked: &[Span], scan: &dyn Fn(&[u8]) -> Vec<Span>) -> Option<Vec<u8>> {
    let (mut new, mut places) = (text.to_vec(), Vec::new());
    // A placeholder in the shape of a number cannot be told from a number that the agent has chosen.
    for span in masked.iter().filter(|span| holds_placeholder(&span.placeholder)) {
        for at in text.find_iter(&span.placeholder) {
            new[at..][..span.placeholder.len()].copy_from_slice(&real[span.start as usize..span.end() as usize]);
            places.push(at as u64..(at + span.placeholder.len()) as u64);
        }
    }
    let spans = scan(&new);
    let is_masked = |place: &Range<u64>| spans.iter().any(|span| span.start <= place.start && place.end <= span.end());
    places.iter().all(is_masked).then_some(new)
}

/// The comment that ends an entry, with the space before it: the first `#` from which on the value does not change.
fn comment_of(entry: &[u8]) -> &[u8] {
    let whole = items(entry, true);
    let mut starts = entry.find_iter("#").map(|at| (at, entry[..at].trim_ascii_end().len()));
    let start = starts.find(|&(at, end)| end < at && whole.first().is_some_and(|item| sets(&entry[..end], item)));
    start.map_or(b"", |(_, end)| &entry[end..])
}
