//! Finds where the value that follows a name starts and ends, in any language and without parsing the file.
//!
//! It knows the common ways to join a name to a value, such as `=`, `:` and XML elements, and the common kinds of
//! quotes.

use std::ops::Range;

use bstr::ByteSlice;

use super::texture::{head, is_blank, is_quote, run, run_back, tail};

const MAX_NAME: usize = 96;

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.')
}

/// The end of the name that holds the byte at `inside`.
pub(super) fn name_end(text: &[u8], inside: usize) -> usize {
    inside + run(head(&text[inside..], MAX_NAME), is_name_byte)
}

pub(super) fn name_start(text: &[u8], inside: usize) -> usize {
    let start = inside - run_back(tail(&text[..inside], MAX_NAME), is_name_byte);
    // The `n` of an escaped line break is no part of the name.
    start + usize::from(start < inside && text[..start].ends_with(b"\\") && b"nrt".contains(&text[start]))
}

/// Whether the name before `rest` may have a string as its value, or be in a string itself. This quick check rules out
/// most names in code.
pub(super) fn may_have_string(rest: &[u8]) -> bool {
    let near = head(rest, 256);
    let continues = |line: &[u8]| line.trim_ascii_end().last().is_some_and(|byte| b"=:[{(+>".contains(byte));
    match near {
        [b'=' | b'>' | b'<', ..] => true,
        [b' ' | b'\t' | b':' | b'(' | b'[' | b'"' | b'\'' | b'`' | b'\\' | b'?' | b'|', ..] => {
            let line = &near[..near.find_byte(b'\n').unwrap_or(near.len())];
            line.len() == near.len()
                || memchr::memchr3(b'"', b'\'', b'`', line).is_some()
                || continues(line) && memchr::memchr3(b'"', b'\'', b'`', head(&near[line.len()..], 48)).is_some()
        }
        _ => false,
    }
}

/// What stands between a name and its value. Each variant is shown by examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// `name=value`
    Bare,
    /// `name = value`, `name := value`, `name => value`
    Equals,
    /// `name: value`, and `value:` in the entry that `name` labels
    Colon,
    /// `<name>value</name>`
    Element,
    /// `name value`
    Space,
    /// `"--name", "value"`, and the next item after a flag in any other list
    Argument,
    /// `name || value`, `getenv("name") ?: value`
    Fallback,
    /// `name,value`, `| name | value |`
    Cell,
    /// `name(value)`, `"name", value`, `name == value`, `name is value`
    Other,
}

#[derive(Clone, Copy)]
struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    fn eat(&mut self, literal: &str) -> bool {
        let found = self.rest().starts_with(literal.as_bytes());
        self.at += if found { literal.len() } else { 0 };
        found
    }

    fn eat_any(&mut self, literals: &[&str]) -> bool {
        literals.iter().any(|literal| self.eat(literal))
    }

    fn skip(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let len = run(head(self.rest(), 128), wanted);
        self.at += len;
        len > 0
    }

    fn skip_space(&mut self) -> bool {
        self.skip(|byte| byte.is_ascii_whitespace())
    }

    fn eat_after_space(&mut self, literal: &str) -> bool {
        self.skip_space();
        self.eat(literal)
    }

    /// Moves past a quote and any backslashes that escape it, and returns them.
    fn quote(&mut self) -> Option<&'a [u8]> {
        let len = run(head(self.rest(), 7), |byte| byte == b'\\') + 1;
        let quote = self.rest().get(..len).filter(|quote| is_quote(quote[len - 1]))?;
        self.at += len;
        Some(quote)
    }

    fn at_quote(mut self) -> bool {
        self.quote().is_some()
    }

    /// Runs `step`, and keeps the new position only if it succeeds.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> bool) -> bool {
        let mut moved = *self;
        let done = step(&mut moved);
        if done {
            *self = moved;
        }
        done
    }

    /// Moves past the `value:` that follows `name: DB_PASSWORD` in a list of settings.
    fn value_label(&mut self) -> bool {
        self.attempt(|cursor| {
            cursor.eat_any(&[",", "{"]);
            cursor.skip_space();
            cursor.quote();
            let labelled = cursor.eat_any(&["value", "Value", "ParameterValue"]);
            cursor.quote();
            cursor.skip(is_blank);
            labelled && cursor.eat_any(&[":", "="])
        })
    }

    /// Moves past the `&str =` of `name: &str = "value"`.
    fn type_annotation(&mut self) -> bool {
        self.attempt(|cursor| {
            cursor.skip(|byte| byte.is_ascii_alphanumeric() || b"_&[]<>?.| ".contains(&byte))
                && (!cursor.eat("(") || cursor.skip(|byte| byte.is_ascii_alphanumeric()) && cursor.eat(") "))
                && cursor.eat("= ")
                && (cursor.at_quote() || cursor.rest().starts_with(b"N'"))
        })
    }

    /// Moves past what tells one name from others of its kind, as in `Key 1:`, `password[0] =` and `Token (prod):`.
    fn index(&mut self) {
        self.attempt(|cursor| {
            let is_index = match cursor.rest() {
                [b' ', b'#' | b'0'..=b'9', ..] => {
                    cursor.eat_any(&[" #", " "]) && cursor.skip(|byte| byte.is_ascii_digit())
                }
                [b'[', ..] => cursor.eat("[") && cursor.skip(|byte| byte.is_ascii_digit()) && cursor.eat("]"),
                _ => cursor.eat(" (") && cursor.skip(|byte| is_name_byte(byte) || byte == b' ') && cursor.eat(")"),
            };
            is_index && matches!(cursor.rest(), [b':' | b'=', ..] | [b' ', b'=', ..])
        });
    }

    /// Moves past the rest of an XML tag: its attributes and its `>`.
    fn tag_end(&mut self) -> bool {
        self.attempt(|cursor| {
            for _ in 0..8 {
                if !cursor.skip_space() || !cursor.skip(|byte| is_name_byte(byte) || byte == b':') || !cursor.eat("=") {
                    break;
                }
                let Some(quote) = cursor.quote() else { return false };
                cursor.at += quoted_len(head(cursor.rest(), 256), quote).0;
                cursor.quote();
            }
            cursor.rest().starts_with(b">") && !is_blank(cursor.text[cursor.at - 1]) && cursor.eat(">")
        })
    }

    /// Moves past an opening tag with one of these names.
    fn tag(&mut self, names: &[&str]) -> bool {
        self.attempt(|cursor| cursor.eat_after_space("<") && cursor.eat_any(names) && cursor.tag_end())
    }

    /// Moves from the end of a name in `<name>…</name>` into the `<value>` that follows it, past any description.
    fn value_element(&mut self) -> bool {
        let closed =
            self.eat("</") && self.eat_any(&["key>", "name>", "Key>", "Name>", "param-name>", "env-entry-name>"]);
        self.attempt(|cursor| {
            cursor.tag(&["description", "type", "env-entry-type"])
                && cursor.skip(|byte| byte != b'<')
                && cursor.skip(|byte| byte != b'>')
                && cursor.eat(">")
        });
        closed && self.tag(&["string", "value", "Value", "param-value", "env-entry-value"])
    }

    /// Moves past the first argument of a call such as `env("NAME", "default")`, if a string follows it.
    fn looked_up_name(&mut self) -> bool {
        self.attempt(|cursor| {
            let is_first = cursor.quote().is_some()
                && cursor.skip(|byte| byte.is_ascii_uppercase() || byte == b'_')
                && cursor.quote().is_some()
                && cursor.eat(",");
            cursor.skip_space();
            cursor.eat("default=");
            is_first && cursor.at_quote()
        })
    }

    /// Moves from the end of a flag to the next item of the list that the flag is in.
    fn next_item(&mut self) -> Option<Link> {
        self.quote();
        if self.eat("</") {
            self.skip(is_name_byte);
            self.eat(">");
            return (self.eat_after_space("<") && self.skip(is_name_byte) && self.tag_end()).then_some(Link::Element);
        }
        let moved = self.eat_any(&[",", " \\\n", " \\\r\n"])
            || self.attempt(|cursor| cursor.eat_any(&["/>", " />"]) && cursor.eat_after_space("<arg value="))
            || matches!(self.rest(), [b'\n' | b'\r', ..]) && self.eat_after_space("- ");
        self.skip_space();
        moved.then_some(Link::Argument)
    }

    fn link(&mut self) -> Option<Link> {
        let closed = self.quote().is_some();
        self.eat_any(&["]", "[]", "**"]);
        // PowerShell sets a variable with `${env:NAME} = …`.
        self.attempt(|cursor| cursor.eat("}") && cursor.rest().starts_with(b" = "));
        self.index();
        if closed && self.eat(")") {
            self.skip(is_blank);
            return self.eat_any(&["||", "??", "?:", "or "]).then_some(Link::Fallback);
        }
        match *self.rest().first()? {
            b'>' | b' ' | b'\n' | b'\r' if self.tag_end() => {
                self.tag(&["value", "Value"]);
                return Some(Link::Element);
            }
            b'<' => return self.value_element().then_some(Link::Element),
            b'(' => return self.eat("(").then_some(Link::Other),
            b',' | b' ' | b'\n' | b'\r' if self.value_label() => return Some(Link::Colon),
            b',' => return self.eat(",").then_some(if closed { Link::Other } else { Link::Cell }),
            b';' => return self.eat(";").then_some(Link::Cell),
            b' ' | b'\t' | b':' | b'=' | b'?' | b'+' | b'|' => {}
            _ => return None,
        }
        let spaced = self.skip(is_blank);
        if self.eat_any(&["===", "==", "!==", "!="]) || spaced && self.eat_any(&["is: ", "is ", "-> ", "→ "]) {
            Some(Link::Other)
        } else if self.eat_any(&["||=", "??=", "||", "??", "?: "]) || spaced && self.eat("or ") {
            Some(Link::Fallback)
        } else if self.eat("|") {
            Some(Link::Cell)
        } else if self.eat_any(&["=>", ":=", "::=", ":::=", "?=", ".=", "+=", "<- "]) {
            Some(Link::Equals)
        } else if self.eat("=") {
            Some(if spaced || self.rest().starts_with(b" ") { Link::Equals } else { Link::Bare })
        } else if self.eat(":") {
            self.eat("**");
            let typed = !self.value_label() && self.type_annotation();
            (!self.rest().starts_with(b":")).then_some(if typed { Link::Equals } else { Link::Colon })
        } else if spaced {
            Some(if self.type_annotation() { Link::Equals } else { Link::Space })
        } else {
            None
        }
    }
}

/// How a value begins.
pub(super) struct Opening<'a> {
    pub link: Link,
    /// Where the value starts, after its quote.
    pub start: usize,
    pub quote: Option<&'a [u8]>,
    /// Whether the value is on a later line than its name.
    pub below: bool,
}

/// Finds the start of the value that follows the name at `name`.
pub(super) fn opening(text: &[u8], name: Range<usize>) -> Option<Opening<'_>> {
    let (mut cursor, mut item) = (Cursor { text, at: name.end }, Cursor { text, at: name.end });
    let mut link = match text[name].starts_with(b"-").then(|| item.next_item()).flatten() {
        Some(link) => {
            cursor = item;
            link
        }
        None => cursor.link()?,
    };
    cursor.attempt(|cursor| link == Link::Other && cursor.skip_space() && cursor.eat_any(&["default=", "default: "]));
    if link != Link::Bare {
        cursor.skip(is_blank);
    }
    let line_end = cursor.at;
    match cursor.rest().first()? {
        b'\n' | b'\r' if link == Link::Element => _ = cursor.skip_space(),
        // Formatters move a long string to the next line.
        b'\n' | b'\r' if link != Link::Bare => _ = cursor.attempt(|cursor| cursor.skip_space() && cursor.at_quote()),
        b'<' if link == Link::Element => _ = cursor.eat("<![CDATA["),
        b'!' if link == Link::Colon => _ = cursor.eat("!!str "),
        // A YAML anchor such as `&name` may stand before the value.
        b'&' if link == Link::Colon => {
            _ = cursor.attempt(|cursor| {
                let is_anchor = cursor.eat("&") && cursor.skip(is_name_byte);
                is_anchor && (cursor.skip(is_blank) || matches!(cursor.rest(), [b'\n' | b'\r', ..]))
            })
        }
        b'b' | b'r' | b'u' | b'f' | b'L' | b'N' | b'@'
            if cursor.attempt(|cursor| {
                cursor.at += 1;
                cursor.skip(|byte| byte == b'#');
                cursor.at_quote()
            }) => {}
        _ if matches!(link, Link::Equals | Link::Colon) => {
            // The string may be wrapped in a call, as in `Secret::new("value")` or `[]byte("value")`.
            let wrapped = |cursor: &mut Cursor| {
                cursor.eat("new ");
                cursor.skip(|byte| byte.is_ascii_alphanumeric() || b"_.:[]".contains(&byte))
                    && cursor.eat("(")
                    && cursor.at_quote()
            };
            if cursor.attempt(wrapped) {
                link = if cursor.looked_up_name() { Link::Fallback } else { Link::Other };
            }
        }
        _ => {}
    }
    let below = text[line_end..cursor.at].contains(&b'\n');
    let triple = cursor.rest().get(..3).filter(|quote| matches!(*quote, b"\"\"\"" | b"'''"));
    cursor.at += triple.map_or(0, <[u8]>::len);
    let quote = triple.or_else(|| cursor.quote());
    Some(Opening { link, start: cursor.at, quote, below })
}

/// Returns the length of the string up to its closing `quote`, and whether it is closed. A string that is not closed on
/// this line ends with the line.
pub(super) fn quoted_len(rest: &[u8], quote: &[u8]) -> (usize, bool) {
    let mut at = 0;
    // In a raw string, a backslash does not escape the quote. So if no other quote follows, the escaped one is taken as
    // the end.
    let mut escaped_quote = None;
    while at < rest.len() && !matches!(rest[at], b'\n' | b'\r' | 0) {
        if quote == b"'" && rest[at..].starts_with(b"''") && at > 0 {
            at += 2;
        } else if quote.starts_with(b"\\")
            && matches!(rest[at..], [b'\\', b'\\', b'\\', b'\\' | b'"', ..])
            && quote.len() == 2
        {
            // This is an escape of a string within a string.
            at += 4;
        } else if rest[at..].starts_with(quote) {
            return (at, true);
        } else if rest[at] == b'\\' && rest.get(at + 1).is_some_and(|next| next.is_ascii_graphic()) {
            if rest[at + 1..].starts_with(quote) {
                escaped_quote = Some(at + 1);
            }
            at += 2;
        } else {
            at += 1;
        }
    }
    escaped_quote.map_or((at, false), |at| (at, true))
}

/// The length of an unquoted value that ends at a space or at one of `stops`.
pub(super) fn word_len(rest: &[u8], stops: &[u8]) -> usize {
    let mut len = 0;
    while let Some(&byte) = rest.get(len) {
        let escape = byte == b'\\' && rest.get(len + 1).is_none_or(|next| b"nrt\"'\\\n\r".contains(next));
        let is_colour = || ["\\u001b", "\\x1b", "\\033"].iter().any(|code| rest[len..].starts_with(code.as_bytes()));
        if byte <= b' ' || escape || byte == b'\\' && is_colour() || stops.contains(&byte) {
            break;
        }
        len += if byte == b'\\' { 2 } else { 1 };
    }
    len
}

/// The length of an unquoted value that takes the rest of its line, up to a comment.
pub(super) fn line_len(rest: &[u8]) -> usize {
    let line = &rest[..rest.find_byteset(b"\n\r\0").unwrap_or(rest.len())];
    let comment = line.windows(2).position(|pair| is_blank(pair[0]) && b"#;\\".contains(&pair[1]));
    line[..comment.unwrap_or(line.len())].trim_ascii_end().len()
}

/// Returns the indentation and the text range of each following line that is indented deeper than `indent`. `at` is a
/// position in the line above the first of them.
pub(super) fn block_lines(text: &[u8], at: usize, indent: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut start = at;
    let lines = text[at..].lines_with_terminator().map(move |line| {
        let depth = run(line, is_blank);
        let range = start + depth..start + line.trim_ascii_end().len().max(depth);
        start += line.len();
        (depth, range)
    });
    lines.skip(1).filter(|(_, line)| !line.is_empty()).take_while(move |(depth, _)| *depth > indent)
}

/// Whether a YAML value only announces a block of text below it.
pub(super) fn is_block_marker(value: &[u8]) -> bool {
    matches!(value, [b'|' | b'>', marks @ ..] if marks.len() <= 2 && marks.iter().all(|byte| b"-+123456789".contains(byte)))
}
