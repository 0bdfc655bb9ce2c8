//! Translates a regex from Go's syntax, which gitleaks uses, to Rust's.
//!
//! The two are nearly the same. Go takes more characters literally, has `\Q…\E` and octal escapes, and keeps `\w`,
//! `\d`, `\s` and `\b` to ASCII in every pattern.

/// What the last part of a character class was. It decides whether a `-` makes a range.
#[derive(Clone, Copy, PartialEq)]
enum Last {
    Nothing,
    Character,
    RangeDash,
    /// A range, or a set such as `\w`.
    Set,
}

/// Returns the length of the escape that `rest` starts with, and its spelling in Rust's syntax.
fn escape(rest: &str) -> (usize, String) {
    let Some(c) = rest[1..].chars().next() else { return (1, rest.into()) };
    let (len, after) = (1 + c.len_utf8(), &rest[1 + c.len_utf8()..]);
    let octal = rest[1..].bytes().take(3).take_while(|byte| (b'0'..=b'7').contains(byte)).count();
    let hex = after.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
    match (c, hex) {
        ('Q', _) => match after.split_once(r"\E") {
            Some((literal, _)) => (len + literal.len() + 2, regex::escape(literal)),
            None => (rest.len(), regex::escape(after)),
        },
        ('p' | 'P' | 'x', _) if after.starts_with('{') => {
            let len = rest.find('}').map_or(len, |end| end + 1);
            (len, rest[..len].replace("p{^", "P{").replace("P{^", "p{"))
        }
        ('p' | 'P', _) if after.starts_with(|c: char| c.is_ascii_alphabetic()) => (3, rest[..3].into()),
        // To Go this is a character, and not a byte.
        ('x', Some(code @ 0x80..)) => (4, char::from(code).into()),
        ('x', Some(_)) => (4, rest[..4].into()),
        _ if octal > 1 || c == '0' => {
            let code = rest[1..=octal].bytes().fold(0, |code, digit| code * 8 + u32::from(digit - b'0'));
            (1 + octal, format!(r"\x{{{code:x}}}"))
        }
        ('<' | '>', _) => (len, c.into()),
        ('w', _) => (len, "[[:word:]]".into()),
        ('W', _) => (len, "[[:^word:]]".into()),
        ('d', _) => (len, "[0-9]".into()),
        ('D', _) => (len, "[^0-9]".into()),
        ('s', _) => (len, r"[\t\n\f\r ]".into()),
        ('S', _) => (len, r"[^\t\n\f\r ]".into()),
        ('b' | 'B', _) => (len, format!(r"(?-u:\{c})")),
        _ => (len, rest[..len].into()),
    }
}

fn starts_with_set(rest: &str) -> bool {
    matches!(rest.as_bytes(), [b'\\', b'w' | b'W' | b'd' | b'D' | b's' | b'S' | b'p' | b'P', ..])
        || rest
            .strip_prefix("[:")
            .and_then(|rest| rest.split_once(":]"))
            .is_some_and(|(name, _)| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'^'))
}

/// Translates the character class that `go` starts with, and returns what follows it.
fn class<'a>(go: &'a str, rust: &mut String) -> &'a str {
    let (opening, mut rest) = go.split_at(if go.starts_with("[^") { 2 } else { 1 });
    rust.push_str(opening);
    let mut last = Last::Nothing;
    while let Some(c) = rest.chars().next() {
        let after = &rest[c.len_utf8()..];
        if c == ']' && last != Last::Nothing {
            rust.push(c);
            return after;
        }
        let is_set = starts_with_set(rest);
        let is_range = c == '-' && last == Last::Character && !after.starts_with(']') && !starts_with_set(after);
        let (len, text) = match c {
            '\\' => escape(rest),
            '[' if is_set => rest.find(']').map_or((1, c.into()), |end| (end + 1, rest[..=end].into())),
            '-' | '[' | ']' | '&' | '~' if !is_range => (1, format!(r"\{c}")),
            _ => (c.len_utf8(), c.into()),
        };
        last = match last {
            _ if is_range => Last::RangeDash,
            Last::RangeDash => Last::Set,
            _ if is_set => Last::Set,
            _ => Last::Character,
        };
        rust.push_str(&text);
        rest = &rest[len..];
    }
    rest
}

pub(super) fn translated(go: &str) -> String {
    let is_count = |inner: &str| {
        inner.starts_with(|c: char| c.is_ascii_digit()) && inner.chars().all(|c| c.is_ascii_digit() || c == ',')
    };
    let mut rust = String::new();
    let mut rest = go;
    while let Some(c) = rest.chars().next() {
        let group =
            rest.strip_prefix("(?P<").or_else(|| rest.strip_prefix("(?<")).and_then(|rest| rest.split_once('>'));
        let group = group.filter(|(name, _)| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
        let (len, text) = match (c, group) {
            ('[', _) => {
                rest = class(rest, &mut rust);
                continue;
            }
            ('\\', _) => escape(rest),
            // Go allows a group's name to start with a digit and to be used twice. Only `secret` means anything here.
            (_, Some((name, after))) if name != "secret" || rust.contains("<secret>") => {
                (rest.len() - after.len(), "(".into())
            }
            ('{' | '}', _) => match rest.find('}').filter(|&end| c == '{' && is_count(&rest[1..end])) {
                Some(end) => (end + 1, rest[..=end].into()),
                None => (1, format!(r"\{c}")),
            },
            _ => (c.len_utf8(), c.into()),
        };
        rust.push_str(&text);
        rest = &rest[len..];
    }
    if rust.is_ascii() { rust } else { format!("(?u){rust}") }
}
