//! Reads an env file as each family of real parsers does. A program logs the value that its own parser has read.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;
use rustc_hash::FxHashMap;

use crate::detect::texture::{head, is_blank, is_quote, run};

/// The longest value that is read in every dialect.
const MAX_READING: usize = 16 << 10;

/// How one family of parsers reads a value.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    /// Node's dotenv ends a bare value at any `#`, and resolves only `\n` and `\r`.
    Node,
    /// python-dotenv resolves `\'` in single quotes too, and expands only `${NAME}`.
    Python,
    /// godotenv and Ruby's dotenv drop the backslash of an unknown escape.
    Go,
    /// Docker Compose keeps the backslash of an unknown escape, and reads `$$` as `$`.
    Compose,
    /// A shell, and dotenvy, join the quoted and bare parts of one word.
    Shell,
}

type Variables<'a> = FxHashMap<&'a [u8], Vec<u8>>;

impl Dialect {
    /// What a backslash and `byte` stand for inside `quote`, if they are an escape.
    fn escape(self, quote: Option<u8>, byte: u8) -> Option<u8> {
        let control = |letters: &[u8]| {
            let at = b"nrtabfv".iter().position(|letter| *letter == byte && letters.contains(letter))?;
            Some(b"\n\r\t\x07\x08\x0c\x0b"[at])
        };
        let itself = |bytes: &[u8]| bytes.contains(&byte).then_some(byte);
        match (self, quote) {
            (Self::Node, Some(b'"')) => control(b"nr"),
            (Self::Python, Some(b'"')) => control(b"nrtabfv").or(itself(b"\\'\"")),
            (Self::Python, Some(b'\'')) => itself(b"\\'"),
            (Self::Go, Some(b'"')) => control(b"nr").or(Some(byte)),
            (Self::Compose, Some(b'"')) => control(b"nrtabfv").or(itself(b"\\\"$")),
            (Self::Compose, Some(b'\'')) => itself(b"'"),
            (Self::Go | Self::Compose, None) => itself(b"$"),
            (Self::Shell, Some(b'"')) => control(b"n").or(itself(b"\\\"$`' ")),
            (Self::Shell, None) => Some(byte),
            _ => None,
        }
    }

    /// What the reference at the start of `text`, after its `$`, stands for, and how long it is.
    fn reference<'a>(self, text: &'a [u8], variables: &'a Variables) -> Option<(&'a [u8], usize)> {
        let value = |name: &[u8]| variables.get(name).map(Vec::as_slice);
        match (self, text) {
            (Self::Node, _) => None,
            (Self::Compose, [b'$', ..]) => Some((b"$", 1)),
            (_, [b'{', rest @ ..]) => {
                let inner = &rest[..head(rest, 256).find_byte(b'}')?];
                let (name, default) = inner.split_once_str(":-").or(inner.split_once_str("-")).unwrap_or((inner, b""));
                Some((value(name).unwrap_or(default), inner.len() + 2))
            }
            (Self::Python, _) => None,
            _ => {
                let is_in_name =
                    |byte: u8| byte.is_ascii_alphanumeric() && !(self == Self::Go && byte.is_ascii_lowercase());
                let length = run(text, |byte| is_in_name(byte) || byte == b'_');
                (length > 0).then(|| (value(&text[..length]).unwrap_or_default(), length))
            }
        }
    }

    /// The value that starts at the beginning of `text`. It is `None` if a quote is not closed.
    fn read(self, text: &[u8], variables: &Variables) -> Option<Vec<u8>> {
        let (mut value, mut quote, mut at) = (Vec::new(), None, 0);
        while let Some(&byte) = text.get(at).filter(|_| value.len() < MAX_READING) {
            let opens = (at == 0 || self == Self::Shell) && is_quote(byte) && (byte != b'`' || self == Self::Node);
            let after_blank = at > 0 && is_blank(text[at - 1]);
            let expands = quote != Some(b'\'') || self == Self::Python;
            at += 1;
            match (quote, byte) {
                (None, _) if opens => quote = Some(byte),
                (Some(open), _) if byte == open && self == Self::Shell => quote = None,
                (Some(open), _) if byte == open => return Some(value),
                (None, b'\n' | b'\r') => break,
                (None, b'#') if self == Self::Node || after_blank => break,
                (None, b' ' | b'\t' | b';' | b'&') if self == Self::Shell => break,
                (_, b'\\') if at < text.len() => match (self.escape(quote, text[at]), text[at]) {
                    (_, b'\n') if self == Self::Shell && expands => at += 1,
                    (Some(escaped), _) => {
                        value.push(escaped);
                        at += 1;
                    }
                    // An escaped quote ends no value, even where its backslash stays.
                    (None, next) if self != Self::Shell && quote == Some(next) => {
                        value.extend([byte, next]);
                        at += 1;
                    }
                    (None, _) => value.push(byte),
                },
                (_, b'$') => match self.reference(&text[at..], variables).filter(|_| expands) {
                    Some((expanded, length)) => {
                        value.extend_from_slice(expanded);
                        at += length;
                    }
                    None => value.push(byte),
                },
                _ => value.push(byte),
            }
        }
        quote.is_none().then(|| value.trim_ascii_end().to_vec())
    }
}

/// Calls `each` with the name and the value of every entry, once for each way in which a real parser reads it. The
/// parsers also disagree on where entries begin, so whatever looks like the start of one counts, even inside another.
pub(in crate::detect) fn readings(text: &[u8], mut each: impl FnMut(&[u8], &[u8])) {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        let starts =
            r"(?mR-u)(?:^[ \t]*(?:export[ \t]+)?'?([\w.\[\]-]+)'?[ \t]*(?:=|: )[ \t]*|[ \t;]([A-Z_][A-Z0-9_]*)=)";
        Regex::new(starts).expect("a constant pattern")
    });
    let dialects = [Dialect::Node, Dialect::Python, Dialect::Go, Dialect::Compose, Dialect::Shell];
    let mut dialects = dialects.map(|dialect| (dialect, Variables::default()));
    for start in START.captures_iter(text) {
        let (Some(whole), Some(name)) = (start.get(0), start.get(1).or(start.get(2))) else { continue };
        let mut seen = Vec::new();
        for (dialect, variables) in &mut dialects {
            let Some(value) = dialect.read(&text[whole.end()..], variables) else { continue };
            if !seen.contains(&value) {
                each(name.as_bytes(), &value);
                seen.push(value.clone());
            }
            variables.insert(name.as_bytes(), value);
        }
    }
}
