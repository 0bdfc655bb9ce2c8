//! Takes apart a value that mixes references with text of its own, such as `${USER}:hunter22`.
//!
//! The references must stay, since the program fills them in. The text between them may still be a secret, and so may
//! the default in `${NAME:-default}`.

use std::ops::Range;

use bstr::ByteSlice;

use super::texture::{is_wordy, run, run_back};

/// A part of a value that is no reference.
pub(super) struct Literal {
    pub range: Range<usize>,
    /// Whether it is a reference's default, and so takes the place of the whole reference.
    pub is_default: bool,
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// The length of the reference that `rest` starts with, or 0. One that is never closed takes all the rest.
fn reference_len(rest: &[u8]) -> usize {
    let nested = |open: u8, close: u8| {
        let mut depth = 0;
        let closes = |&byte: &u8| {
            depth += i32::from(byte == open) - i32::from(byte == close);
            byte == close && depth == 0
        };
        rest.iter().position(closes).map_or(rest.len(), |end| end + 1)
    };
    let name = || &rest[1..1 + run(&rest[1..], is_word_byte)];
    match rest {
        [b'$' | b'#' | b'%', b'{', ..] | [b'{', ..] => nested(b'{', b'}'),
        [b'$' | b'%', b'(', ..] => nested(b'(', b')'),
        [b'<', b'%' | b'?', ..] => rest.find_byte(b'>').map_or(rest.len(), |end| end + 1),
        [b'%', b's', ..] => 2,
        [b'\\', b'x', _, _, ..] => 4,
        [b'%', ..] if !name().is_empty() && rest[1 + name().len()..].starts_with(b"%") => name().len() + 2,
        [b'$', ..] if !name().is_empty() && is_wordy(name()) => name().len() + 1,
        _ => 0,
    }
}

/// The range of the default in `reference`, if it has one.
fn default(reference: &[u8]) -> Option<Range<usize>> {
    let inner = reference.strip_prefix(b"${")?.strip_suffix(b"}")?;
    let name = run(inner, |byte| is_word_byte(byte) || byte == b'.');
    let operator = match inner[name..] {
        [b':', b'-' | b'=', ..] => 2,
        [b'-' | b'=', ..] if !inner[..name].iter().any(u8::is_ascii_lowercase) => 1,
        // Spring writes a default after a colon alone. To a shell, digits there are an offset.
        [b':', next, ..] if next.is_ascii_alphabetic() && !inner[..name].iter().any(u8::is_ascii_lowercase) => 1,
        _ => return None,
    };
    let quotes = usize::from(matches!(inner[name + operator..], [b'"', .., b'"'] | [b'\'', .., b'\'']));
    Some(2 + name + operator + quotes..2 + inner.len() - quotes)
}

/// Returns the parts of `value` that are no references. There are none if it holds no reference.
pub(super) fn literals(value: &[u8]) -> Vec<Literal> {
    let mut literals = Vec::new();
    let (mut start, mut at) = (0, 0);
    let between = |range: Range<usize>| {
        let is_joint = |byte| b":/@-_.;,| \\".contains(&byte);
        let start = range.start + run(&value[range.clone()], is_joint);
        Literal { range: start..range.end - run_back(&value[start..range.end], is_joint), is_default: false }
    };
    while let Some(next) = value[at..].find_byteset(b"$#%{<\\") {
        at += next;
        let len = reference_len(&value[at..]);
        if len > 0 {
            literals.push(between(start..at));
            let default = default(&value[at..at + len]);
            literals.extend(default.map(|range| Literal { range: at + range.start..at + range.end, is_default: true }));
            start = at + len;
        }
        at += len.max(1);
    }
    literals.extend((start > 0).then(|| between(start..value.len())));
    literals
}
