//! Decides which parts of one entry of an env file are masked in keys mode.
//!
//! A value is masked unless its name and its form both say that it is a setting. Of a URL, the parts are judged one by
//! one, so that what is left is still a URL.

use std::ops::Range;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::inert::{self, listed};
use super::names::{self, Meaning};
use super::shape::Role;
use super::texture::{is_random, pieces, run};

/// A range of a value that is masked, and what stands there.
pub(super) type Part = (Range<usize>, Role);

const SWITCHES: &str = "true false yes no on off 0 1 null none";
const VOCABULARY: &str = "development dev production prod staging test testing local localhost debug info warn warning \
    error trace verbose json text utf-8 utf8 utc auto enabled disabled http https tls ssl starttls require prefer disable \
    strict lax file sync memory redis sqlite mysql postgres postgresql smtp console log stdout stderr en en-us en_us * \
    hs256 hs384 hs512 rs256 rs384 rs512 es256 es384 es512 ps256 eddsa sha256 sha512 bcrypt argon2";
/// A name that ends in one of these holds a setting.
const SETTINGS: &str = "env environment stage mode level host hosts hostname server servers broker brokers addr address \
    port url urls uri dsn endpoint origin origins domain domains name region zone tz timezone locale locales lang language \
    dir directory path file root driver connection adapter backend engine provider mailer module app class log format \
    version model bucket database db schema queue channel prefix scheme protocol algorithm algorithms alg issuer audience \
    scope scopes methods max min currency title encoding";
/// A name that ends in one of these holds an amount, even if it is a secret's, as in `TOKEN_EXPIRE_MINUTES`.
const AMOUNTS: &str = "timeout ttl interval limit size count workers threads concurrency retries seconds minutes hours \
    days ms in expiry expires expiration lifetime age length rounds delay rate";
/// Besides the words that suggest a password or a token, these make a name a secret's.
const PRIVATE: &str = "webhook hook pin cvv cvc otp salt seed private secret";
/// In a URL's query, these keys have settings as their values.
const OPTIONS: &str = "sslmode ssl-mode ssl tls sslaccept schema charset encoding timezone pool pool_timeout timeout \
    connect_timeout connection_limit pgbouncer channel_binding retrywrites w authsource replicaset appname db mode";

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?-u){source}")).expect("a constant pattern")
}

static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{\w+\}"));
static AMOUNT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?i)^-?\d{1,9}(\.\d{1,3})?( ?[a-z]{1,7})?$"));
/// A small number, an IP address, or an e-mail address at a domain that is reserved for examples.
static COMMON: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(-?\d{1,3}(\.\d{1,3})?|\d{1,3}(\.\d{1,3}){3}(:\d{1,5})?|[a-z._-]{1,20}@example\.(com|org|net))$")
});
static URL: LazyLock<Regex> = LazyLock::new(|| {
    let (login, host) = (r"(?:(?<user>[^\s:/?#]*)(?::(?<password>[^\s/?#]*))?@)?", r"(?<host>[\w.,:${}\[\]*-]*)");
    pattern(&format!(
        r"^(?<scheme>[a-z][a-z0-9+:]{{0,24}}://)(?:{login}{host}(?<path>/[^\s@?]*)?(?<query>\?[^\s@]*)?$)?"
    ))
});

/// What a name says about its value.
#[derive(Clone, Copy, PartialEq)]
enum Name {
    Secret,
    Setting,
    Other,
}

/// Whether `text` is made of words, numbers, references and the punctuation in `marks`.
fn is_plain(text: &[u8], marks: &[u8]) -> bool {
    let text = REFERENCE.replace_all(text, b"");
    let is_word = |part: &[u8]| !is_random(part) && part.len() <= 40;
    text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte) || marks.contains(byte))
        && text.split(|byte| *byte == b'.' || marks.contains(byte)).all(is_word)
}

fn is_reference(text: &[u8]) -> bool {
    REFERENCE.find(text).is_some_and(|found| found.len() == text.len())
}

/// The ranges of `value[within]` between the `marks`.
fn fields<'a>(value: &'a [u8], within: Range<usize>, marks: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
    let mut at = within.start;
    value[within].split(|byte| marks.contains(byte)).map(move |field| {
        let range = at..at + field.len();
        at = range.end + 1;
        range
    })
}

fn url_parts(value: &[u8], name: Name) -> Option<Vec<Part>> {
    let url = URL.captures(value)?;
    let range = |part: &str| url.name(part).map(|found| found.range());
    let Some(host) = range("host") else { return Some(vec![(url["scheme"].len()..value.len(), Role::Host)]) };
    let shows = |part: &Range<usize>, marks: &[u8]| name != Name::Secret && is_plain(&value[part.clone()], marks);
    let mut parts = Vec::new();
    // A user with no password is a token, as in the address of an error tracker.
    let has_password = range("password").is_some_and(|password| !password.is_empty());
    parts.extend(range("user").filter(|user| !has_password || !shows(user, b"")).map(|user| (user, Role::Secret)));
    parts.extend(range("password").map(|password| (password, Role::Secret)));
    if !shows(&host, b",:[]*") {
        let port = value[host.clone()].rsplit_once_str(":").filter(|(_, port)| (2..=5).contains(&port.len()));
        let port = port.filter(|(_, port)| port.iter().all(u8::is_ascii_digit)).map_or(0, |(_, port)| port.len() + 1);
        parts.push((host.start..host.end - port, Role::Host));
    }
    let path = range("path").unwrap_or_default();
    let shows_path = name == Name::Setting && shows(&path, b"/") && value[path.clone()].find_iter("/").count() <= 6;
    parts.extend(fields(value, path, b"/").filter(|_| !shows_path).map(|segment| (segment, Role::Value)));
    for pair in range("query").into_iter().flat_map(|query| fields(value, query.start + 1..query.end, b"&")) {
        let key = run(&value[pair.clone()], |byte| byte != b'=');
        let (key, rest) = (pair.start..pair.start + key, (pair.start + key + 1).min(pair.end)..pair.end);
        if rest.is_empty() || !is_plain(&value[key.clone()], b"") {
            parts.push((pair, Role::Value));
        } else if !listed(OPTIONS, &value[key]) || !is_plain(&value[rest.clone()], b"/") {
            parts.push((rest, Role::Value));
        }
    }
    parts.retain(|(part, _)| !part.is_empty() && !is_reference(&value[part.clone()]));
    Some(parts)
}

/// Whether the value of a setting is a word, a path, a module's name, a log filter, or a list of those or of URLs.
fn is_plain_setting(value: &[u8], last_word: &[u8]) -> bool {
    // A login is often written as `user:password`, so a colon counts only before a port, or in the name of a module.
    let marks: &[u8] = if listed("app module log level", last_word) { b"/*:=" } else { b"/*" };
    let is_plain_item = |item: &[u8]| match url_parts(item, Name::Setting) {
        Some(parts) => parts.is_empty(),
        None => {
            let port =
                item.rsplit_once_str(":").filter(|(_, port)| port.len() <= 5 && port.iter().all(u8::is_ascii_digit));
            is_plain(port.map_or(item, |(host, _)| host), marks)
        }
    };
    let list = value.strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]"));
    let marks: &[u8] = if list.is_some() { b", \"'\\" } else { b", " };
    list.unwrap_or(value).split(|byte| marks.contains(byte)).all(is_plain_item)
}

/// The parts of `value` to mask, in order. A harmless value has none.
pub(super) fn secret_parts(name: &[u8], value: &[u8]) -> Vec<Part> {
    let words: Vec<_> = pieces(name).filter(|piece| piece[0].is_ascii_alphabetic()).collect();
    let (first, last) = (words.first().copied().unwrap_or_default(), words.last().copied().unwrap_or_default());
    let (meaning, is_amount) = (names::meaning(name), listed(AMOUNTS, last));
    let kind = match () {
        () if meaning.is_some() || words.iter().any(|word| listed(PRIVATE, word)) => Name::Secret,
        () if is_amount || listed(SETTINGS, last) || listed("max min num", first) => Name::Setting,
        () => Name::Other,
    };
    let is_harmless = is_reference(value)
        || listed(SWITCHES, value) && meaning != Some(Meaning::Password)
        || is_amount && AMOUNT.is_match(value)
        || names::is_public(name) && inert::is_public(value) && !value.contains(&b'\n')
        || kind != Name::Secret && (listed(VOCABULARY, value) || COMMON.is_match(value))
        || kind == Name::Setting && is_plain_setting(value, last);
    if is_harmless {
        return Vec::new();
    }
    let role = if meaning.is_some() { Role::Secret } else { Role::Value };
    url_parts(value, kind).unwrap_or_else(|| vec![(0..value.len(), role)])
}
