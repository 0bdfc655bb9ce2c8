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
use super::texture::{BOM, head, is_base64, is_blank, is_dense, is_quote, last_line, run, run_back, tail};
use super::value::{self, Bar, JUDGED, is_mixed, is_secret};
use super::{edges, structure};

/// How much of the line before a name is looked at.
const MAX_BEFORE: usize = 256;
const MAX_BLOCK: usize = 32 << 10;
/// Functions that look a name up, and take a default as their second argument.
const LOOK_UPS: &str = "env getenv get fetch config str setdefault getproperty";

/// A name with the start of its value.
struct Setting<'a> {
    text: &'a [u8],
    syntax: Syntax,
    name: &'a [u8],
    name_start: usize,
    /// What precedes the name on its line.
    before: &'a [u8],
    /// Whether a quote ends the name.
    name_quoted: bool,
    value: Opening<'a>,
}

impl<'a> Setting<'a> {
    /// Returns the setting whose name is at `name`, if that name suggests a secret.
    fn at(text: &'a [u8], name: Range<usize>, mut value: Opening<'a>, syntax: Syntax) -> Option<(Self, Meaning)> {
        if is_hopeless(&value, &text[value.start..], syntax) {
            return None;
        }
        let Range { start: name_start, end: name_end } = name;
        let (before, name) = (last_line(&text[..name_start], MAX_BEFORE), &text[name]);
        let is_prose = name.ends_with(b".") && value.link == Link::Space;
        // The name may be just one field of many, as in `arn:aws:secretsmanager:…:secret:name` and `$KEY:@host`.
        let is_field = value.link == Link::Colon
            && value.start == name_end + 1
            && (before.ends_with(b":")
                || name.ends_with(b".pw")
                || before.ends_with(b"$") && !before.ends_with(b"{$") && syntax == Syntax::Shell);
        if is_prose || is_field {
            return None;
        }
        // Under a plural such as `API_KEYS` or `max_tokens`, only a random value is a secret.
        let meaning = names::meaning(name).or_else(|| Some(names::plural_meaning(name)?.max(Meaning::Token)))?;
        let meaning = names::with_word_before(before, meaning)?;
        let meaning = if syntax == Syntax::Command && value.link != Link::Space { Meaning::Password } else { meaning };
        if is_expansion(before) && value.link == Link::Colon {
            value = default_in_expansion(text, name_end + 1, syntax)?;
        }
        let name_quoted = is_quote(text[name_end]) || text[name_end] == b'\\';
        let setting = Self { text, syntax, name, name_start, before, name_quoted, value };
        let meaning = if meaning == Meaning::Key && setting.in_query() { Meaning::Token } else { meaning };
        Some((setting, meaning))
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
            // On a longer line, the quote of a string around the name may be out of sight.
            && (self.name_quoted || self.before.len() < MAX_BEFORE)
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
        self.name.starts_with(b"-")
            && self.before.last().is_none_or(|&byte| is_blank(byte) || b"\"'`[,>".contains(&byte))
    }

    /// The quote of the string that the name is in.
    fn enclosing_quote(&self) -> Option<u8> {
        let mut open = None;
        for at in memchr::memchr3_iter(b'"', b'\'', b'`', self.before).filter(|_| !self.name_quoted) {
            let (quote, left) = (self.before[at], &self.before[..at]);
            let is_letter = |at: usize| self.before.get(at).is_some_and(u8::is_ascii_alphabetic);
            // One letter before a quote is a string's prefix. Inside a longer word, the quote is an apostrophe.
            let is_apostrophe = quote == b'\'' && at >= 2 && [at - 2, at - 1, at + 1].into_iter().all(is_letter);
            open = match open {
                Some(_) if run_back(left, |byte| byte == b'\\') % 2 == 1 => open,
                Some(open) => Some(open).filter(|&open| open != quote),
                None => Some(quote).filter(|_| !is_apostrophe),
            };
        }
        open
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
            // A quoted value in a manual is a code sample, so only an unquoted one gets the lower bar.
            Syntax::Manual
                if self.value.quote.is_none()
                    && rest.iter().take_while(|&&byte| byte > b' ').any(u8::is_ascii_digit) =>
            {
                Bar::Unusual
            }
            syntax => Bar::of(syntax),
        };
        if link == Link::Argument && (!self.is_flag() || rest.starts_with(b"-")) {
            return None;
        }
        if link == Link::Element {
            let len = run(rest, |byte| !b"<\n\r".contains(&byte));
            let value = rest[..len].trim_ascii_end();
            let value = value.strip_suffix(b"]]>").unwrap_or(value);
            let closed = rest[len..].trim_ascii_start().starts_with(b"</") && self.before.contains(&b'<');
            // In `<a href="/password">`, the attribute does not name the element's content.
            let is_named = !self.name_quoted || structure::label(self.text, self.name_start).is_some();
            return closed.then_some((value.len(), if is_named { bar } else { Bar::Random }));
        }
        let Some(quote) = self.value.quote else {
            return self.unquoted_extent(rest, bar);
        };
        let (len, closed) = assignment::quoted_len(rest, quote);
        let after = rest.get(len + quote.len()..).unwrap_or_default();
        // In `"password: " + name + "."` the quote ends a string.
        let enclosing = self.enclosing_quote();
        let ends_string = enclosing == Some(quote[0]);
        let is_unescaped = |at: usize| !rest[..at].ends_with(b"\\");
        if enclosing.is_some_and(|outer| {
            self.syntax != Syntax::Text && memchr::memchr_iter(outer, &rest[..len]).any(is_unescaped)
        }) || ends_string
            && self.syntax.needs_quotes()
            && rest[..len].find_byteset(b",;()[]{}<>?").is_some()
            && self.before.len() < MAX_BEFORE
        {
            return None;
        }
        let is_next_key = self.value.below && after.trim_ascii_start().starts_with(b":");
        // In a list of strings, one that ends in `key` does not name the next.
        let call = self.before.trim_end_with(|c| "'\"` \\".contains(c));
        if link == Link::Other
            && self.name_quoted
            && (call.is_empty() || call.ends_with(b",") && self.syntax != Syntax::Sample)
        {
            return None;
        }
        let function =
            call.strip_suffix(b"(").map(|call| tail(call, run_back(call, |byte| byte.is_ascii_alphabetic())));
        let is_fallback = link == Link::Fallback && self.syntax.needs_quotes()
            || link == Link::Other && self.name_quoted && function.is_some_and(|name| listed(LOOK_UPS, name));
        let bar = if is_fallback && bar == Bar::Any { Bar::Unusual } else { bar };
        let is_call = link == Link::Other && self.text[self.name_start + self.name.len()] == b'(';
        let is_defined = link == Link::Other && function.is_some_and(|name| listed("define", name));
        let bar = if is_defined && self.syntax == Syntax::Source { Bar::Numbered } else { bar };
        let setting = match link {
            _ if is_fallback => true,
            Link::Other => {
                is_defined || is_call && self.syntax == Syntax::Settings && self.before.trim_ascii().is_empty()
            }
            Link::Cell | Link::Fallback => false,
            Link::Space => quote != b"`" && (self.is_flag() || self.starts_line()),
            _ => closed || len == rest.len(),
        };
        // A constant such as `SECRET_KEY = "aws_secret_key"` holds the name of a setting.
        let value = &rest[..len];
        let is_name = self.syntax == Syntax::Settings
            && inert::is_code(value)
            && (value.contains(&b'_') || value.ends_with(b"Key"));
        (!is_next_key && !is_name).then_some((len, if setting && !ends_string { bar } else { Bar::Random }))
    }

    /// Whether the value, of length `len`, is bytes that are written as escapes in a compiled language. A placeholder
    /// would be more bytes than the escapes are, and their number may be part of a type. Python's strings are told
    /// apart by their single quotes, or by ending their line.
    fn is_byte_array(&self, len: usize) -> bool {
        let (value, after) = self.text[self.value.start..].split_at(len);
        self.syntax.is_code()
            && self.value.quote == Some(b"\"")
            && value.contains_str("\\x")
            && !matches!(after, [b'"'] | [b'"', b'\n' | b'\r', ..])
    }

    fn unquoted_extent(&self, rest: &[u8], bar: Bar) -> Option<(usize, Bar)> {
        let (link, syntax) = (self.value.link, self.syntax);
        if link == Link::Other && self.name_quoted {
            return None;
        }
        let code = syntax.needs_quotes();
        let without_syntax = |len: usize| edges::word_len(self.before, &rest[..len], syntax);
        if link == Link::Cell {
            let is_first = self.before.trim_ascii_end().last().is_none_or(|byte| b",;|".contains(byte));
            let len = assignment::word_len(rest, b",;|\"'`");
            return (is_first && !code && !self.name.contains(&b'.')).then(|| (without_syntax(len), Bar::Random));
        }
        if self.in_connection_string() {
            let len = run(rest, |byte| byte >= b' ' && !b";\"'`<".contains(&byte));
            return Some((len, if bar == Bar::Random { Bar::Unusual } else { bar }));
        }
        // In minified code, neither `&` nor the count of quotes proves that the name is in a string.
        let is_text = |len: usize| {
            let word = rest[..len].trim_end_with(|c| ",;.=".contains(c));
            !syntax.is_code() || word.find_byteset(b"(),;[]{}=?").is_none() && !word.starts_with(b"_0x")
        };
        if self.in_query() {
            let len = assignment::word_len(rest, b"&\"'`<>#),");
            return (is_text(len) && !self.before.ends_with(b"&&")).then(|| (without_syntax(len), bar));
        }
        if is_expansion(self.before) {
            let len = run(rest, |byte| byte >= b' ' && byte != b'}');
            return rest[len..].starts_with(b"}").then_some((len, bar));
        }
        let enclosing = self.enclosing_quote();
        let in_element = || {
            let is_open = self.before.rfind_byteset(b"<>").is_some_and(|at| self.before[at] == b'>');
            syntax == Syntax::Quoted
                && (link == Link::Bare || self.is_flag())
                && is_open
                && rest.lines().next().is_some_and(|line| line.contains_str("</"))
        };
        if code && enclosing.is_none() && !in_element() {
            // A string of several lines may hold an env file. No variable has a name that is this random.
            let line = rest.lines().next().unwrap_or_default();
            let is_entry = link == Link::Bare && self.starts_line() && line.iter().all(u8::is_ascii_alphanumeric);
            return (is_entry && line.len() >= 20 && is_dense(line)).then_some((line.len(), Bar::Random));
        }
        if syntax == Syntax::Config
            && enclosing.is_none()
            && self.starts_line()
            && !matches!(link, Link::Other | Link::Fallback)
            && (!self.is_flag()
                || link == Link::Argument && !self.text[self.name_start + self.name.len()..].starts_with(b","))
        {
            let len = assignment::line_len(rest);
            let line = &rest[..len];
            // The line may hold a YAML tag, alias or collection, or a directive with several arguments.
            let structure = matches!(link, Link::Colon | Link::Argument)
                && !line.starts_with(b"{{")
                && matches!(line, [b'!' | b'*' | b'{' | b'[' | b'#', ..])
                && (!is_mixed(line) || line.contains(&b' ') || line.ends_with(b","));
            let directive =
                link == Link::Space && (line.contains(&b' ') || line.ends_with(b";") || line.ends_with(b"."));
            if !directive {
                return (!structure).then_some((len - usize::from(line.ends_with(b",")), bar));
            }
        }
        let flow = link == Link::Colon && self.before.contains(&b'{');
        let stops: &[u8] = match enclosing {
            _ if flow => b",}\"'`",
            None if link == Link::Argument => b",\"'`",
            Some(b'"') => b"\"",
            Some(_) => b"'`\"",
            None if syntax == Syntax::Shell => b";|`\"'",
            None => b"`\"",
        };
        let word = &rest[..without_syntax(assignment::word_len(rest, stops))];
        let word = word
            .trim_end_with(|c| ",;".contains(c) || c == ')' && !word.contains(&b'(') || c == '.' && link != Link::Bare);
        let ends_line =
            rest[word.len()..].trim_start_with(|c| " \t.,;`".contains(c)).first().is_none_or(|&byte| byte < b' ');
        let plain = word.iter().all(|byte| !byte.is_ascii_digit() && !b"!@#$%^&*+".contains(byte));
        let bar = match link {
            _ if bar == Bar::Random || syntax == Syntax::Command && link != Link::Space => bar,
            // In a program's help, several spaces separate a flag from its description.
            Link::Space if self.is_flag() && self.text[..self.value.start].ends_with(b"  ") => Bar::Numbered,
            Link::Space | Link::Argument
                if self.is_flag() && !word.starts_with(b"-") && (bar == Bar::Any || !plain) =>
            {
                bar
            }
            Link::Space | Link::Argument | Link::Fallback | Link::Other => Bar::Random,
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

/// Whether a name after `before` is that of a variable in `${NAME…}`.
fn is_expansion(before: &[u8]) -> bool {
    matches!(before, [.., b'$', b'{'] | [.., b'$', b'{', b'!' | b'#' | b'$'])
}

/// Returns the start of the default in `${NAME:-default}` or Spring's `${NAME:default}`. `at` is just after the colon.
/// Any other operator, such as `:+` or an offset, is followed by no value of the variable.
fn default_in_expansion(text: &[u8], at: usize, syntax: Syntax) -> Option<Opening<'_>> {
    let offset = run(head(&text[at..], 4), |byte| byte.is_ascii_digit());
    let start = match text[at..] {
        [b'-', ..] => at + 1,
        [b'+' | b'?' | b' ', ..] => return None,
        _ if syntax == Syntax::Shell || offset > 0 && text[at + offset..].starts_with(b":") => return None,
        _ => at,
    };
    let quote = text.get(start..=start).filter(|quote| is_quote(quote[0]));
    Some(Opening { link: Link::Colon, start: start + quote.map_or(0, <[u8]>::len), quote, below: false })
}

/// Whether the start of a value already shows that it is no secret. This quick check rules out nearly every name in
/// code and data.
fn is_hopeless(value: &Opening, rest: &[u8], syntax: Syntax) -> bool {
    let word = head(rest, run(head(rest, 16), |byte| byte > b' ' && !is_quote(byte)));
    let identifier = run(word, |byte| byte.is_ascii_alphabetic() || byte == b'_');
    let is_plain = identifier < 12 && word.get(identifier).is_none_or(|byte| b"(),;.:[]{}".contains(byte));
    match (syntax, value.link) {
        (Syntax::Command, _) | (_, Link::Bare | Link::Element) => word.is_empty() && value.quote.is_none(),
        (Syntax::Source | Syntax::Binary, _) => {
            word.len() < 8 || is_plain && (value.quote.is_none() || identifier == word.len())
        }
        _ => value.quote.is_none() && matches!(word, [] | [b'{' | b'[']),
    }
}

/// Reports the value that follows the name at `name`, if that is a secret. Returns where to look for the next name.
pub(super) fn find(text: &[u8], name: Range<usize>, value: Opening, syntax: Syntax, found: &mut Vec<Found>) -> usize {
    let name_end = name.end;
    let Some((setting, meaning)) = Setting::at(text, name, value, syntax) else { return name_end };
    let rule = meaning.rule();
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
    if has_scheme || setting.is_byte_array(len) || !is_secret(&rest[..len], meaning, bar) {
        if !is_cut {
            report_items(text, start..start + len, meaning, bar, found);
        }
        // A shell joins a string and the word that touches it, as in `"$USER":secret`.
        if syntax == Syntax::Shell && setting.value.link == Link::Bare && rest[len..].starts_with(b"\"") {
            let joined = start + len + 1 + run(head(&rest[len + 1..], 4), |byte| b":-_./".contains(&byte));
            let end = joined + run(head(&text[joined..], JUDGED), |byte| is_base64(byte) || b"-_".contains(&byte));
            value::report(text, joined..end, meaning, Bar::Random, found);
        }
        return if is_cut && setting.value.quote.is_none() { start + JUDGED / 2 } else { name_end };
    }
    let len = is_cut.then(|| setting.extent(rest)).flatten().map_or(len, |(len, _)| len);
    found.push(Found::by_value(text, start..start + len, rule));
    start + len
}

/// Reports the secrets in a value that is none as a whole: tokens with commas between, or text beside references.
fn report_items(text: &[u8], range: Range<usize>, meaning: Meaning, bar: Bar, found: &mut Vec<Found>) {
    let value = &text[range.clone()];
    let is_list = value.contains(&b',') && value.iter().all(|&byte| is_base64(byte) || b",-_. ".contains(&byte));
    if !is_list {
        return value::report_parts(text, range, meaning, bar, found);
    }
    let mut at = range.start;
    for item in value.split_str(",") {
        value::report(text, at + run(item, is_blank)..at + item.len(), meaning.max(Meaning::Token), Bar::Random, found);
        at += item.len() + 1;
    }
}
