//! Finds the password or token in a URL such as `postgres://user:password@host`.

use std::ops::Range;

use bstr::ByteSlice;

use super::inert::{self, listed};
use super::kind::Syntax;
use super::template;
use super::texture::{head, is_base64, is_random, is_strong, run};
use super::value::Bar;

pub(super) const RULE: &str = "url-password";

fn is_reserved_host(host: &[u8]) -> bool {
    let mut labels = host.split_str(".");
    !host.contains(&b'.')
        || host.starts_with(b"127.")
        || labels.any(|label| listed("example test invalid localhost", label))
}

/// The password or token of the URL whose `://` ends at `at`.
pub(super) fn credential(text: &[u8], at: usize, syntax: Syntax) -> Option<Range<usize>> {
    let rest = head(&text[at..], 2048);
    // Most URLs have no user, and are ruled out by this first check.
    let first = run(rest, |byte| byte > b' ' && !b":/@".contains(&byte));
    if !matches!(rest.get(first)?, b':' | b'@') {
        return None;
    }
    let in_url = |byte: u8| byte > b' ' && !b"\"'`<>\\".contains(&byte);
    let user = &rest[..run(rest, |byte| in_url(byte) && !b":/?#[".contains(&byte))];
    if rest.get(user.len()) != Some(&b':') {
        return token(user).map(|len| at..at + len);
    }
    let after = &rest[user.len() + 1..];
    let after =
        &after[..memchr::memchr_iter(b':', after).find(|&at| after[at..].starts_with(b"://")).unwrap_or(after.len())];
    let after = &after[..run(after, in_url)];
    let Some(first) = after.find_byte(b'@') else { return token(user).map(|len| at..at + len) };
    // A password may hold an `@` of its own; the last one before the path ends it.
    let authority = &after[..first + run(&after[first..], |byte| !b"/?,".contains(&byte))];
    // A password may also hold a `/` after its `@`. That is assumed if what follows the `@` has no dot and no port, and
    // so does not look like a host.
    let hostless = authority[first..].find_byteset(b".:").is_none() && !after.contains_str("/@");
    let authority = if hostless {
        &after[..after.find_byteset(b"?,").unwrap_or(after.len()).max(authority.len())]
    } else {
        authority
    };
    let (password, host) = authority.rsplit_once_str("@")?;
    let host = &host[..run(host, |byte| byte.is_ascii_alphanumeric() || b".-_[${%".contains(&byte))];
    let digits = run(password, |byte| byte.is_ascii_digit());
    let is_port = digits <= 5 && password.get(digits).is_some_and(|byte| b"/?#,;".contains(byte)) && digits > 0;
    let is_path = password.contains(&b'/') && user.contains(&b'.') && !is_random(password);
    if password.is_empty() {
        return (user.len() >= 20 && is_random(user) && !inert::is_inert(user)).then_some(at..at + user.len());
    }
    if is_port || is_path || password.starts_with(b"//") {
        return None;
    }
    if listed("x-oauth-basic x api_token", password) {
        return is_random(user).then_some(at..at + user.len());
    }
    let setting = Bar::of(syntax) == Bar::Any;
    let plain = password.iter().all(|&byte| byte.is_ascii_lowercase());
    let sample = match syntax {
        Syntax::Text => inert::is_toy(password) && is_reserved_host(host),
        _ => inert::is_toy(password) || plain && is_reserved_host(host),
    };
    let inert = inert::is_reference(password) || inert::is_stand_in(password) || !setting && sample;
    let start = at + user.len() + 1;
    let random_part = || {
        let mut parts = template::literals(password).into_iter().map(|literal| literal.range);
        parts.find(|part| {
            is_strong(&password[part.clone()]) && password[part.clone()].iter().all(|&byte| is_base64(byte))
        })
    };
    let part = if inert { random_part()? } else { 0..password.len() };
    Some(start + part.start..start + part.end)
}

/// Returns the length of the token in `token@host`. Sentry's tokens are left alone, because they are public.
fn token(authority: &[u8]) -> Option<usize> {
    let (user, host) = authority.rsplit_once_str("@")?;
    (user.len() >= 20 && is_random(user) && !inert::is_inert(user) && !host.contains_str("sentry"))
        .then_some(user.len())
}
