//! Secrets that only their name gives away, such as `password: hunter2`.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{self, Link, Opening};
use super::found::{Form, Found};
use super::inert::{self, listed};
use super::kind::Syntax;
use super::names::{self, Meaning};
use super::texture::{self, BOM, head, is_blank, is_quote, is_random, last_line, pieces, run, tail};

/// A value is judged by this many bytes, so that a line full of names takes linear time.
const JUDGED: usize = 512;

/// How much a value must look like a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bar {
    /// It is a setting, so any value counts.
    Any,
    /// It may be prose or a code sample.
    Unusual,
    Random,
}

/// `S3cr3t!pw`: letters and digits, mixed further than in a name such as `user1`.
fn is_mixed(value: &[u8]) -> bool {
    let has = |class: fn(&u8) -> bool| value.iter().any(class);
    let symbol = has(|byte| b"!@#$%^&*+?~".contains(byte));
    let numbers = pieces(value).filter(|piece| piece[0].is_ascii_digit()).count();
    let pattern = value.contains(&b'\\')
        || value.contains_str("%2")
        || value.contains_str("%3")
        || value.contains_str("a-z")
        || value.contains_str("0-9");
    has(u8::is_ascii_alphabetic)
        && !pattern
        && (numbers >= 1 && symbol || numbers >= 2 && !has(|byte| b"-_./:".contains(byte)))
}

fn is_token(value: &[u8], min_len: usize) -> bool {
    let symbol = |&byte: &u8| byte.is_ascii_alphanumeric() || b"-_+/=.:~%!|$*@#".contains(&byte);
    let alphabet = value.contains_str("ABCDEFGHIJKLMNOPQRSTUVWXYZ") || value.contains_str("abcdefghijklmnopqrstuvwxyz");
    value.len() >= min_len && value.replace("\\/", "/").iter().all(symbol) && is_random(value) && !alphabet
}

/// Whether `value` is a secret, under a name with this meaning.
pub(super) fn is_secret(value: &[u8], meaning: Meaning, bar: Bar) -> bool {
    if value.len() < 4 {
        return false;
    }
    let one_word = || value.iter().all(u8::is_ascii_graphic);
    let numbered = || one_word() && value.iter().any(u8::is_ascii_digit) && value.iter().any(u8::is_ascii_alphabetic);
    let likely = match (meaning, bar) {
        (Meaning::Password, Bar::Any) => !inert::is_sentence(value),
        (Meaning::Password, Bar::Unusual) => {
            value.split_str(" ").count() <= 4 && !inert::is_sentence(value) && !inert::is_toy(value)
        }
        (Meaning::Password, Bar::Random) => value.len() >= 8 && one_word() && (is_random(value) || is_mixed(value)),
        (Meaning::Credential, Bar::Any) => value.len() >= 6 && one_word(),
        (Meaning::Credential, Bar::Unusual) => value.len() >= 8 && numbered() && !inert::is_toy(value),
        (Meaning::Credential, Bar::Random) => is_token(value, 12),
        (Meaning::Token, Bar::Any) => is_token(value, 10),
        (Meaning::Token, _) => is_token(value, 13),
        (Meaning::Key, _) => is_token(value, 24) && !texture::is_uuid(value) && !texture::is_sequence(value),
    };
    likely && !inert::is_inert(value)
}

/// A name with the start of its value.
struct Setting<'a> {
    text: &'a [u8],
    syntax: Syntax,
    name: &'a [u8],
    /// What precedes the name on its line.
    before: &'a [u8],
    value: Opening<'a>,
}

impl Setting<'_> {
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
        b"\"'`".iter().copied().find(open).filter(|_| !self.is_name_quoted())
    }

    fn is_name_quoted(&self) -> bool {
        let end = self.name.as_ptr_range().end.addr() - self.text.as_ptr().addr();
        self.text.get(end).is_some_and(|&byte| is_quote(byte) || byte == b'\\')
    }

    fn in_query(&self) -> bool {
        self.value.link == Link::Tight
            && (self.before.ends_with(b"?") || self.before.ends_with(b"&") || self.before.ends_with(b"&amp;"))
    }

    /// `Server=db;User Id=sa;Password=…`
    fn in_connection_string(&self) -> bool {
        let has = |part| self.before.to_ascii_lowercase().contains_str(part);
        self.value.link == Link::Tight
            && self.before.trim_ascii_end().ends_with(b";")
            && ["server=", "source=", "host=", "uid=", "user id=", "database=", "endpoint="].into_iter().any(has)
    }

    /// The length of the value in `rest` and the bar that it must pass, or `None` if it is an expression.
    fn extent(&self, rest: &[u8]) -> Option<(usize, Bar)> {
        let link = self.value.link;
        let bar = match self.syntax {
            Syntax::Config | Syntax::Quoted | Syntax::Shell | Syntax::Command => Bar::Any,
            Syntax::Text => Bar::Unusual,
            // What a manual quotes is a code sample.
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
        if link == Link::Loose && self.is_name_quoted() && (call.is_empty() || call.ends_with(b",")) {
            return None;
        }
        let setting = match link {
            Link::Loose => call.ends_with(b"define("),
            Link::Space => quote != b"`" && (self.is_flag() || self.starts_line()),
            _ => closed || len == rest.len(),
        };
        (!is_next_key).then_some((len, if setting && !ends_string { bar } else { Bar::Random }))
    }

    fn unquoted_extent(&self, rest: &[u8], bar: Bar) -> Option<(usize, Bar)> {
        let (link, syntax) = (self.value.link, self.syntax);
        let code = matches!(syntax, Syntax::Source | Syntax::Quoted);
        if self.in_connection_string() {
            let len = run(rest, |byte| byte >= b' ' && !b";\"'`<".contains(&byte));
            return Some((len, if bar == Bar::Random { Bar::Unusual } else { bar }));
        }
        if self.in_query() {
            return Some((assignment::word_len(rest, b"&\"'`<>#),"), bar));
        }
        if self.before.ends_with(b"${") {
            // `${NAME:-default}`; the dash is left out by the caller.
            return (!rest.starts_with(b"?")).then(|| (run(rest, |byte| byte >= b' ' && byte != b'}'), bar));
        }
        let enclosing = self.enclosing_quote();
        if code && enclosing.is_none() {
            return None;
        }
        if syntax == Syntax::Config
            && enclosing.is_none()
            && self.starts_line()
            && link != Link::Loose
            && !self.is_flag()
        {
            let len = assignment::line_len(rest);
            let line = &rest[..len];
            // A YAML tag, alias or collection, or a directive with several arguments.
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
        let word = word.trim_end_with(|c| {
            ",;".contains(c) || c == ')' && !word.contains(&b'(') || c == '.' && link != Link::Tight
        });
        let ends_line =
            rest[word.len()..].trim_start_with(|c| " \t.,;`".contains(c)).first().is_none_or(|&byte| byte < b' ');
        let plain = word.iter().all(|byte| !byte.is_ascii_digit() && !b"!@#$%^&*+".contains(byte));
        let bar = match link {
            _ if bar == Bar::Random || syntax == Syntax::Command && link != Link::Space => bar,
            // One field of many, as in `arn:aws:secretsmanager:…:secret:name`.
            Link::Colon if self.before.ends_with(b":") => return None,
            Link::Space if self.is_flag() && !word.starts_with(b"-") && (bar == Bar::Any || !plain) => bar,
            Link::Space | Link::Loose => Bar::Random,
            Link::Tight if bar == Bar::Any && !word.contains(&b'(') => bar,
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
            Link::Tight => Bar::Unusual,
            _ if plain => Bar::Random,
            _ => Bar::Unusual,
        };
        Some((word.len(), bar))
    }
}

/// A quick look at the start of a value, where nearly every name in code and data ends.
fn is_hopeless(value: &Opening, rest: &[u8], syntax: Syntax) -> bool {
    let word = head(rest, run(head(rest, 16), |byte| byte > b' ' && !is_quote(byte)));
    let identifier = run(word, |byte| byte.is_ascii_alphabetic() || byte == b'_');
    let is_plain = identifier < 12 && word.get(identifier).is_none_or(|byte| b"(),;.:[]{}".contains(byte));
    match (syntax, value.link) {
        (Syntax::Command, _) | (_, Link::Tight | Link::Element) => word.is_empty() && value.quote.is_none(),
        (Syntax::Source, _) => word.len() < 8 || is_plain && (value.quote.is_none() || identifier == word.len()),
        _ => value.quote.is_none() && matches!(word, [] | [b'{' | b'[']),
    }
}

/// Looks at the name in `text[inside..name_end]` and before it, and reports its value if that is a secret.
pub(super) fn find(text: &[u8], inside: usize, name_end: usize, syntax: Syntax, found: &mut Vec<Found>) {
    let Some(mut value) = assignment::opening(text, name_end) else { return };
    let rest = &text[value.start..];
    if is_hopeless(&value, rest, syntax) {
        return;
    }
    let start = assignment::name_start(text, inside);
    let (name, before) = (&text[start..name_end], last_line(&text[..start], 256));
    let Some(meaning) = names::meaning(name) else { return };
    value.start += usize::from(before.ends_with(b"${") && rest.starts_with(b"-"));
    let setting = Setting { text, syntax, name, before, value };
    let (start, rest) = (setting.value.start, &text[setting.value.start..]);
    let rule = if meaning == Meaning::Password { "password" } else { "credential" };
    let meaning =
        if syntax == Syntax::Command && setting.value.link != Link::Space { Meaning::Password } else { meaning };

    if setting.value.link == Link::Colon && matches!(rest.first(), Some(b'|' | b'>')) && setting.starts_line() {
        if assignment::is_block_marker(&rest[..assignment::line_len(head(rest, JUDGED))]) {
            let bar = if syntax == Syntax::Config { Bar::Any } else { Bar::Random };
            let lines: Vec<_> =
                assignment::block_lines(head(text, start + 8192), start, before.len()).map(|(_, line)| line).collect();
            if lines.first().is_some_and(|first| is_secret(&text[first.clone()], meaning, bar)) {
                found.extend(lines.into_iter().map(|line| Found::by_value(text, line, rule)));
            }
            return;
        }
    }
    if let Some(number) = bare_number(&setting, meaning) {
        return found.push(Found::new(number, rule, Form::Number));
    }
    let Some((mut len, bar)) = setting.extent(head(rest, JUDGED)) else { return };
    // `Authorization: Token abc…`
    let scheme = rest[..len].split_once_str(" ").filter(|(scheme, _)| listed("bearer basic token bot", scheme));
    if scheme.is_none() && is_secret(&rest[..len], meaning, bar) {
        if len > JUDGED - 8 {
            len = setting.extent(rest).map_or(len, |(len, _)| len);
        }
        found.push(Found::by_value(text, start..start + len, rule));
    }
}

/// A password that JSON or TOML holds as a number.
fn bare_number(setting: &Setting, meaning: Meaning) -> Option<Range<usize>> {
    let start = setting.value.start;
    let rest = head(&setting.text[start..], 64);
    let len = run(rest, |byte| byte.is_ascii_digit());
    let alone = rest.get(len).is_none_or(|byte| b",}\n\r ".contains(byte));
    let bare = setting.syntax == Syntax::Quoted
        && setting.value.quote.is_none()
        && matches!(setting.value.link, Link::Colon | Link::Equals | Link::Tight)
        && setting.enclosing_quote().is_none()
        && !tail(setting.before, 2).contains(&b'\\');
    (bare && meaning == Meaning::Password && len >= 4 && alone).then_some(start..start + len)
}
