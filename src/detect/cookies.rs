//! Finds the values of cookies: in headers, in cookie jars, and in lists such as those of HAR files and saved logins.
//!
//! Sites give their session cookies any name, so every cookie whose value looks random counts.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{Link, Opening};
use super::found::Found;
use super::inert::listed;
use super::kind::Syntax;
use super::names::Meaning;
use super::outline::Leaf;
use super::texture::{head, is_blank, is_quote, run};
use super::value::{self, Bar};

/// The second and the fourth field of a line in the cookie jars of curl and wget.
pub(super) const JAR_ANCHORS: [&str; 2] = ["\tTRUE\t", "\tFALSE\t"];

const ATTRIBUTES: &str = "domain path expires max-age samesite priority version port comment";
const MAX_HEADER: usize = 32 << 10;

fn is_value_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"%.+/=:|~!*$@#&_-".contains(&byte)
}

fn report(text: &[u8], value: Range<usize>, found: &mut Vec<Found>) {
    value::report(text, value, Meaning::Cookie, Bar::Random, found);
}

/// Reports the cookies in the value of a name such as `Cookie`. Returns how far it has read.
pub(super) fn in_header(text: &[u8], value: &Opening, found: &mut Vec<Found>) -> usize {
    if value.link == Link::Cell { value.start } else { in_pairs(text, value.start, found) }
}

/// Reports the values in `a=1; b=2`, or the value itself if it has no name. Returns how far it has read.
fn in_pairs(text: &[u8], mut at: usize, found: &mut Vec<Found>) -> usize {
    let (text, start) = (head(text, at + MAX_HEADER), at);
    loop {
        let pair = &text[at..at + run(&text[at..], is_value_byte)];
        let (name, value) = match pair.split_once_str("=") {
            Some((name, value)) if name.len() < 20 || value.iter().any(|&byte| byte != b'=') => (name, value),
            _ if at == start => (&b""[..], pair),
            _ => (pair, &b""[..]),
        };
        at += pair.len();
        let mut value = at - value.len()..at;
        let quotes = |at: usize| run(head(&text[at..], 4), |byte| is_quote(byte) || byte == b'\\');
        if value.is_empty() && pair.ends_with(b"=") {
            at += quotes(at);
            value = at..at + run(&text[at..], is_value_byte);
            at = value.end + quotes(value.end);
        }
        if !listed(ATTRIBUTES, name) {
            report(text, value, found);
        }
        // A date or JSON holds other bytes than a token does.
        let other = run(head(&text[at..], 512), |byte| byte >= b' ' && byte != b';');
        let ends_string = text.get(at).is_some_and(|&byte| is_quote(byte));
        if pair.is_empty() || ends_string || text.get(at + other) != Some(&b';') {
            return at;
        }
        at += other + 1;
        at += run(&text[at..], is_blank);
    }
}

/// Reports the cookies among `leaves`, which are below a key such as `cookies`.
pub(super) fn in_list(text: &[u8], leaves: &[Leaf], syntax: Syntax, found: &mut Vec<Found>) {
    for leaf in leaves.iter().filter(|leaf| leaf.is_text(text, syntax)) {
        match leaf.keys[..] {
            [] => _ = in_pairs(head(text, leaf.value.end), leaf.value.start, found),
            [key] | [_, key] if listed("value", key) => report(text, leaf.value.clone(), found),
            [key] if !listed(ATTRIBUTES, key) && !listed("name id url", key) => report(text, leaf.value.clone(), found),
            _ => {}
        }
    }
}

/// Reports the value on a line of a cookie jar, if `anchor` is the line's second field. The fields are the domain, a
/// switch, the path, a switch, the expiry, the name and the value.
pub(super) fn in_jar(text: &[u8], anchor: Range<usize>, found: &mut Vec<Found>) {
    let mut at = anchor.end;
    let mut field = |limit| {
        let field = at..at + run(head(&text[at..], limit), |byte| byte >= b' ');
        at = field.end + usize::from(text[field.end..].starts_with(b"\t"));
        field
    };
    if text[field(256)].starts_with(b"/")
        && listed("true false", &text[field(8)])
        && text[field(24)].iter().all(u8::is_ascii_digit)
        && !field(256).is_empty()
    {
        report(text, field(MAX_HEADER), found);
    }
}
