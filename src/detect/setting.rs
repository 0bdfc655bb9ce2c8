//! Finds secrets that only their name gives away, such as `password: hunter2`.
//!
//! A *setting* is such a name together with its value. This module works out where the value ends, and from the text
//! around it how much the value must look like a secret. [`super::value`] then judges the value.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{self, Link, Opening};
use super::found::{Form, Found};
use super::inert::{self, listed};
use super::kind::Syntax;
use super::names::{self, Meaning};
use super::texture::{BOM, head, is_blank, is_quote, last_line, run, tail};
use super::value::{Bar, is_mixed, is_secret};

/// A value is judged by this many bytes, so that a line full of names takes linear time.
const JUDGED: usize = 512;
const MAX_BLOCK: usize = 32 << 10;

/// A name with the start of its value.
struct Setting<'a> {
    text: &'a [u8],
    syntax: Syntax,
    name: &'a [u8],
    /// What precedes the name on its line.
    before: &'a [u8],
    /// Whether a quote ends the name.
    name_quoted: bool,
    value: Opening<'a>,
}

impl<'a> Setting<'a> {
    /// Returns the setting whose name holds `text[inside]` and ends at `name_end`, if that name suggests a secret.
    fn at(text: &'a [u8], inside: usize, name_end: usize, syntax: Syntax) -> Option<(Self, Meaning)> {
        let mut value =
            assignment::opening(text, name_end).filter(|value| !is_hopeless(value, &text[value.start..], syntax))?;
        let start = assignment::name_start(text, inside);
        let (name, before) = (&text[start..name_end], last_line(&text[..start], 256));
        // This is prose if the name ends in a full stop, or follows a word such as `GPG` that makes a key harmless.
        let is_prose = name.ends_with(b".") && value.link == Link::Space
            || before.strip_suffix(b" ").is_some_and(names::ends_harmlessly);
        // The name may be just one field of many, as in `arn:aws:secretsmanager:…:secret:name`.
        let is_field = value.link == Link::Colon && before.ends_with(b":") && value.start == name_end + 1;
        let meaning = names::meaning(name).filter(|_| !is_prose && !is_field)?;
        let meaning = if syntax == Syntax::Command && value.link != Link::Space { Meaning::Password } else { meaning };
        // In `${NAME:-default}`, the dash is not part of the value.
        value.start += usize::from(before.ends_with(b"${") && text[value.start..].starts_with(b"-"));
        let name_quoted = is_quote(text[name_end]) || text[name_end] == b'\\';
        Some((Self { text, syntax, name, before, name_quoted, value }, meaning))
    }

    /// Returns `None` unless the value is a YAML block. Otherwise it returns the block's lines if they are a secret,
    /// and no lines if they are not.
    fn block(&self, meaning: Meaning) -> Option<Vec<Range<usize>>> {
        let rest = head(&self.text[self.value.start..], JUDGED);
        let marked =
            matches!(rest, [b'|' | b'>', ..]) && assignment::is_block_marker(&rest[..assignment::line_len(rest)]);
        if !marked || self.value.link != Link::Colon || !self.starts_line() {
            return None;
        }
        let text = head(self.text, self.value.start + MAX_BLOCK);
        let mut lines =
            assignment::block_lines(text, self.value.start, self.before.len()).map(|(_, line)| line).peekable();
        let bar = if self.syntax == Syntax::Config { Bar::Any } else { Bar::Random };
        Some(if is_secret(&text[lines.peek()?.clone()], meaning, bar) { lines.collect() } else { Vec::new() })
    }

    /// The value, if JSON or TOML holds it as a number.
    fn bare_number(&self) -> Option<Range<usize>> {
        let start = self.value.start;
        let rest = head(&self.text[start..], 64);
        let len = run(rest, |byte| byte.is_ascii_digit());
        let bare = len >= 4
            && rest.get(len).is_none_or(|byte| b",}\n\r ".contains(byte))
            && self.syntax == Syntax::Quoted
            && self.value.quote.is_none()
            && matches!(self.value.link, Link::Colon | Link::Equals | Link::Bare)
            && self.enclosing_quote().is_none()
            && !tail(self.before, 2).contains(&b'\\');
        bare.then_some(start..start + len)
    }

    /// Whether only indentation, a list's dash or the like precedes the name.
    fn starts_line(&self) -> bool {
        let before = self.before.strip_prefix(BOM).unwrap_or(self.before);
        let before = before.trim_with(|c| " \t-\"'".contains(c));
        // `.npmrc` puts a registry before the name.
        before.is_empty()
            || listed("export env arg set setenv", before)
            || before.starts_with(b"//") && before.ends_with(b":")
    }

    fn is_flag(&self) -> bool {
        self.name.starts_with(b"-") && self.before.last().is_none_or(|&byte| is_blank(byte) || is_quote(byte))
    }

    /// The quote of the string that the name is in.
    fn enclosing_quote(&self) -> Option<u8> {
        let open = |quote: &u8| self.before.iter().filter(|&byte| byte == quote).count() % 2 == 1;
        b"\"'`".iter().copied().find(open).filter(|_| !self.name_quoted)
    }

    fn in_query(&self) -> bool {
        self.value.link == Link::Bare
            && (self.before.ends_with(b"?") || self.before.ends_with(b"&") || self.before.ends_with(b"&amp;"))
    }

    /// Whether the name is part of a connection string such as `Server=db;User Id=sa;Password=…`.
    fn in_connection_string(&self) -> bool {
        let has = |part| self.before.to_ascii_lowercase().contains_str(part);
        self.value.link == Link::Bare
            && self.before.trim_ascii_end().ends_with(b";")
            && ["server=", "source=", "host=", "uid=", "user id=", "database=", "endpoint="].into_iter().any(has)
    }

    /// The length of the value in `rest` and the bar that it must pass, or `None` if it is an expression.
    fn extent(&self, rest: &[u8]) -> Option<(usize, Bar)> {
        let link = self.value.link;
        let bar = match self.syntax {
            Syntax::Config | Syntax::Quoted | Syntax::Shell | Syntax::Command => Bar::Any,
            Syntax::Text => Bar::Unusual,
            // A quoted value in a manual is a code sample, so only an unquoted one gets the lower bar.
            Syntax::Manual
                if self.value.quote.is_none()
                    && rest.iter().take_while(|&&byte| byte > b' ').any(u8::is_ascii_digit) =>
            {
                Bar::Unusual
            }
            _ => Bar::Random,
        };
        if link == Link::Element {
            let len = run(rest, |byte| !b"<\n\r".contains(&byte));
            let value = rest[..len].trim_ascii_end();
            let value = value.strip_suffix(b"]]>").unwrap_or(value);
            let closed = rest[len..].trim_ascii_start().starts_with(b"</") && self.before.contains(&b'<');
            return closed.then_some((value.len(), bar));
        }
        let Some(quote) = self.value.quote else { return self.unquoted_extent(rest, bar) };
        let (len, closed) = assignment::quoted_len(rest, quote);
        let after = rest.get(len + quote.len()..).unwrap_or_default();
        // In `"password: " + name + "."` the quote ends a string.
        let ends_string = self.enclosing_quote() == Some(quote[0]);
        let is_next_key = self.value.below && after.trim_ascii_start().starts_with(b":");
        // In a list of strings, one that ends in `key` does not name the next.
        let call = self.before.trim_end_with(|c| "'\"` \\".contains(c));
        if link == Link::Other && self.name_quoted && (call.is_empty() || call.ends_with(b",")) {
            return None;
        }
        let setting = match link {
            Link::Other => call.ends_with(b"define("),
            Link::Space => quote != b"`" && (self.is_flag() || self.starts_line()),
            _ => closed || len == rest.len(),
        };
        (!is_next_key).then_some((len, if setting && !ends_string { bar } else { Bar::Random }))
    }

    fn unquoted_extent(&self, rest: &[u8], bar: Bar) -> Option<(usize, Bar)> {
        let (link, syntax) = (self.value.link, self.syntax);
        if link == Link::Other && self.name_quoted {
            return None;
        }
        let code = matches!(syntax, Syntax::Source | Syntax::Quoted);
        if self.in_connection_string() {
            let len = run(rest, |byte| byte >= b' ' && !b";\"'`<".contains(&byte));
            return Some((len, if bar == Bar::Random { Bar::Unusual } else { bar }));
        }
        // In minified code, neither `&` nor the count of quotes proves that the name is in a string.
        let is_text = |len: usize| {
            let word = rest[..len].trim_end_with(|c| ",;.=".contains(c));
            syntax != Syntax::Source || word.find_byteset(b"(),;[]{}=?").is_none() && !word.starts_with(b"_0x")
        };
        if self.in_query() {
            let len = assignment::word_len(rest, b"&\"'`<>#),");
            return (is_text(len) && !self.before.ends_with(b"&&")).then_some((len, bar));
        }
        if self.before.ends_with(b"${") {
            return (!rest.starts_with(b"?")).then(|| (run(rest, |byte| byte >= b' ' && byte != b'}'), bar));
        }
        let enclosing = self.enclosing_quote();
        if code && enclosing.is_none() {
            return None;
        }
        if syntax == Syntax::Config
            && enclosing.is_none()
            && self.starts_line()
            && link != Link::Other
            && !self.is_flag()
        {
            let len = assignment::line_len(rest);
            let line = &rest[..len];
            // The line may hold a YAML tag, alias or collection, or a directive with several arguments.
            let structure =
                link == Link::Colon && matches!(line, [b'!' | b'*' | b'{' | b'[' | b'#', ..]) && !is_mixed(line);
            let directive = link == Link::Space && (line.contains(&b' ') || line.ends_with(b";"));
            if !directive {
                return (!structure).then_some((len - usize::from(line.ends_with(b",")), bar));
            }
        }
        let flow = link == Link::Colon && self.before.contains(&b'{');
        let stops: &[u8] = match enclosing {
            _ if flow => b",}\"'`",
            Some(b'"') => b"\"",
            Some(_) => b"'`\"",
            None if syntax == Syntax::Shell => b";|`\"'",
            None => b"`\"",
        };
        let word = &rest[..assignment::word_len(rest, stops)];
        let word = word
            .trim_end_with(|c| ",;".contains(c) || c == ')' && !word.contains(&b'(') || c == '.' && link != Link::Bare);
        let ends_line =
            rest[word.len()..].trim_start_with(|c| " \t.,;`".contains(c)).first().is_none_or(|&byte| byte < b' ');
        let plain = word.iter().all(|byte| !byte.is_ascii_digit() && !b"!@#$%^&*+".contains(byte));
        let bar = match link {
            _ if bar == Bar::Random || syntax == Syntax::Command && link != Link::Space => bar,

            Link::Space if self.is_flag() && !word.starts_with(b"-") && (bar == Bar::Any || !plain) => bar,
            Link::Space | Link::Other => Bar::Random,
            // A name and a colon at the very start of a line are probably a target in a Makefile.
            Link::Colon if syntax == Syntax::Shell && self.before.is_empty() => Bar::Random,
            Link::Bare if bar == Bar::Any && !word.contains(&b'(') => bar,
            _ if inert::is_code(word) => return None,
            Link::Colon if flow && syntax == Syntax::Config => bar,
            Link::Equals if syntax == Syntax::Shell && self.starts_line() => bar,
            Link::Colon if plain && ends_line && word.first().is_some_and(u8::is_ascii_lowercase) && !code => {
                Bar::Unusual
            }
            Link::Equals
                if ends_line
                    && self.starts_line()
                    && syntax == Syntax::Text
                    && rest[word.len()..].first() != Some(&b',') =>
            {
                bar
            }
            Link::Bare => Bar::Unusual,
            _ if plain => Bar::Random,
            _ => Bar::Unusual,
        };
        is_text(word.len()).then_some((word.len(), bar))
    }
}

/// Whether the start of a value already shows that it is no secret. This quick check rules out nearly every name in
/// code and data.
fn is_hopeless(value: &Opening, rest: &[u8], syntax: Syntax) -> bool {
    let word = head(rest, run(head(rest, 16), |byte| byte > b' ' && !is_quote(byte)));
    let identifier = run(word, |byte| byte.is_ascii_alphabetic() || byte == b'_');
    let is_plain = identifier < 12 && word.get(identifier).is_none_or(|byte| b"(),;.:[]{}".contains(byte));
    match (syntax, value.link) {
        (Syntax::Command, _) | (_, Link::Bare | Link::Element) => word.is_empty() && value.quote.is_none(),
        (Syntax::Source, _) => word.len() < 8 || is_plain && (value.quote.is_none() || identifier == word.len()),
        _ => value.quote.is_none() && matches!(word, [] | [b'{' | b'[']),
    }
}

/// Looks at the name that holds `text[stem]`, and reports its value if that is a secret. Returns where to look for
/// the next name.
pub(super) fn find(text: &[u8], stem: Range<usize>, syntax: Syntax, found: &mut Vec<Found>) -> usize {
    let name_end = assignment::name_end(text, stem.end);
    let Some((setting, meaning)) = Setting::at(text, stem.start, name_end, syntax) else { return name_end };
    let rule = if meaning == Meaning::Password { "password" } else { "credential" };
    let (start, rest) = (setting.value.start, &text[setting.value.start..]);
    if let Some(lines) = setting.block(meaning) {
        found.extend(lines.into_iter().map(|line| Found::by_value(text, line, rule)));
        return start;
    }
    if let Some(number) = setting.bare_number().filter(|_| meaning == Meaning::Password) {
        found.push(Found::new(number, rule, Form::Number));
        return start;
    }
    let Some((len, bar)) = setting.extent(head(rest, JUDGED)) else { return name_end };
    let is_cut = len + 8 > JUDGED;
    // The rules for headers mask just the token in `Authorization: Bearer …`.
    let has_scheme = rest[..len].split_once_str(" ").is_some_and(|(word, _)| listed("bearer basic token bot", word));
    if has_scheme || !is_secret(&rest[..len], meaning, bar) {
        return if is_cut && setting.value.quote.is_none() { start + JUDGED / 2 } else { name_end };
    }
    let len = is_cut.then(|| setting.extent(rest)).flatten().map_or(len, |(len, _)| len);
    found.push(Found::by_value(text, start..start + len, rule));
    start + len
}
