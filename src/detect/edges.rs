//! Moves the edges of a finding, so that its placeholder leaves the syntax around it whole.
//!
//! A placeholder is letters and digits. It does no harm in place of a string's content or a word, but it must not take
//! a bracket, a tag, or half of an escape or a character with it.

use std::ops::Range;

use bstr::ByteSlice;

use super::found::{Form, Found};
use super::kind::Syntax;
use super::texture::{head, is_quote, last_line, run, run_back, tail};

const BRACKETS: [(u8, u8); 3] = [(b'(', b')'), (b'[', b']'), (b'{', b'}')];

/// How many more times `text` opens this kind of bracket than it closes it.
fn surplus(text: &[u8], (open, close): (u8, u8)) -> isize {
    text.iter().map(|&byte| isize::from(byte == open) - isize::from(byte == close)).sum()
}

/// Returns the length of the unquoted value in `word`, without what belongs to the syntax around it. `before` is the
/// line before it.
pub(super) fn word_len(before: &[u8], word: &[u8], syntax: Syntax) -> usize {
    let word = head(word, run(word, |byte| byte >= b' '));
    let ends = ["</", "]]>", "-->", "\\n", "\\r", "&&"].into_iter().filter_map(|end| word.find(end));
    let is_escaped = |&at: &usize| word[at] != b'\\' || syntax.needs_quotes();
    let is_markup =
        |&at: &usize| word[at] == b'\\' || word[at] == b'&' && syntax == Syntax::Shell || before.contains(&b'<');
    let mut word = head(word, ends.filter(is_escaped).filter(is_markup).min().unwrap_or(word.len()));
    if syntax == Syntax::Shell {
        // These parentheses open an array, or close a subshell or a pattern of `case`.
        word = match surplus(word, BRACKETS[0]) {
            1.. if word.starts_with(b"(") => b"",
            ..=-1 if surplus(before, BRACKETS[0]) > 0 => head(word, run(word, |byte| byte != b')')),
            ..=-1 => word.strip_suffix(b")").unwrap_or(word),
            _ => word,
        };
    }
    for _ in 0..8 {
        let closes = |pair: (u8, u8)| word.ends_with(&[pair.1]) && surplus(word, pair) < 0 && surplus(before, pair) > 0;
        let trailing = match word {
            [.., b'*', b'/'] if syntax.needs_quotes() || before.contains_str("/*") => 2,
            [.., b';'] if syntax == Syntax::Shell => 1,
            [.., b')' | b']' | b'}', b',' | b';'] => 1,
            _ => usize::from(BRACKETS.into_iter().any(closes)),
        };
        word = &word[..word.len() - trailing];
    }
    word.len()
}

/// As `word_len`, for the value at `range` that a rule has matched. A value between quotes stays as it is.
pub(super) fn word(text: &[u8], range: Range<usize>, syntax: Syntax) -> Range<usize> {
    let before = last_line(&text[..range.start], 256);
    if before.last().is_some_and(|quote| is_quote(*quote) && text.get(range.end) == Some(quote)) {
        return range;
    }
    range.start..range.start + word_len(before, &text[range], syntax)
}

fn ends_in_escape(text: &[u8]) -> bool {
    run_back(tail(text, 64), |byte| byte == b'\\') % 2 == 1
}

/// How many bytes from `at` on are the rest of an escape such as `\x41` that starts before `at`.
fn rest_of_escape(text: &[u8], at: usize) -> usize {
    let Some(start) = (at.saturating_sub(5)..at).rfind(|&start| text[start] == b'\\') else { return 0 };
    let len = match text.get(start + 1) {
        _ if !ends_in_escape(&text[..=start]) => 0,
        Some(b'u') => 6,
        Some(b'x') => 4,
        Some(b'n' | b'r' | b't' | b'b' | b'f' | b'0' | b'/' | b'\\' | b'"' | b'\'') => 2,
        _ => 0,
    };
    (start + len).saturating_sub(at)
}

/// If `at` is inside a character in UTF-8, returns that character's range.
fn split_character(text: &[u8], at: usize) -> Option<Range<usize>> {
    let start = (at.saturating_sub(3)..at).rfind(|&start| !(0x80..0xc0).contains(&text[start]))?;
    let (character, len) = bstr::decode_utf8(&text[start..]);
    (character.is_some() && start + len > at).then_some(start..start + len)
}

/// Ends a finding in code or JSON where the string that it is in ends. The start of that string may be too far back to
/// see, so any double quote counts as the end unless the finding has other delimiters.
pub(super) fn keep_in_string(text: &[u8], range: &mut Range<usize>) {
    let (before, value, after) = (&text[..range.start], &text[range.clone()], &text[range.end..]);
    let is_delimited = match (before.last(), after.first()) {
        (Some(open @ (b'\'' | b'`')), Some(close)) if open == close => {
            !["\",\"", "\":\"", "\", \"", "\": \"", "\"],\"", "\":["].iter().any(|joint| value.contains_str(joint))
        }
        (Some(b'>'), Some(b'<')) | (Some(b'['), Some(b']')) => true,
        _ => before.ends_with(b"\"\"\""),
    };
    let is_end = |&at: &usize| !ends_in_escape(&text[..range.start + at]);
    if let Some(end) = memchr::memchr_iter(b'"', value).find(is_end).filter(|_| !is_delimited) {
        range.end = range.start + end;
    }
}

/// Narrows a finding to whole characters, and in code to whole escapes.
pub(super) fn narrow(text: &[u8], found: &mut Found, syntax: Syntax) {
    let Range { mut start, mut end } = found.range;
    start = split_character(text, start).map_or(start, |character| character.end);
    end = split_character(text, end).map_or(end, |character| character.start);
    if syntax.needs_quotes() && syntax != Syntax::Binary {
        start += rest_of_escape(text, start);
    }
    let escapes_next = text.get(end).is_some_and(|byte| b"\"\\\r\n".contains(byte));
    if escapes_next && (syntax.needs_quotes() || syntax == Syntax::Shell) && ends_in_escape(&text[..end]) {
        end -= 1;
    }
    if start > found.range.start {
        found.form = found.form.min(Form::Strong { prefix: 0 });
    }
    found.range = start.min(end)..end;
}
