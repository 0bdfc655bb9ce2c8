//! Judges one HTTP request, and puts the real values into it.
//!
//! A placeholder is replaced only in the places that its secret declares, and never in a body. A server would store or
//! repeat what a body holds, and a model's conversation is full of the placeholders that it has read.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use bstr::ByteSlice;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Uri, Version};
use percent_encoding::{percent_decode_str, percent_encode};

use super::credential::{Bound, Credential};
use super::database_url::ESCAPED;
use crate::net::Target;
use crate::policy::broker::{Call, Slot};
use crate::secret::Secret;

/// With one of these headers, many servers take a request for one of another method or path.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

pub(super) struct Refusal {
    pub rule: String,
    pub reason: String,
}

impl Refusal {
    fn new(rule: &str, reason: &str) -> Self {
        Self { rule: rule.into(), reason: reason.into() }
    }

    fn of(secret: &Bound, key: &str, reason: &str) -> Self {
        Self { rule: format!("secrets.{}.{key}", secret.name), reason: format!("{} {reason}", secret.name) }
    }
}

/// Makes `head` ready to be sent to `target`, and returns the names of the secrets that it now holds.
pub(super) fn prepare<'a>(
    head: &mut Parts,
    credentials: &'a [Credential],
    target: &Target,
    is_secure: bool,
) -> Result<Vec<&'a str>, Refusal> {
    if head.method == Method::TRACE || head.method == Method::CONNECT {
        return Err(Refusal::new("a method that the broker does not pass on", "TRACE and CONNECT are not passed on"));
    }
    let host = named_host(head, target).ok_or_else(|| {
        Refusal::new("another host in the request", "the request names another host than its connection does")
    })?;
    let mut query = head.uri.query().map(|query| Secret::new(query.as_bytes()));
    let mut used = Vec::new();
    let (here, elsewhere): (Vec<_>, Vec<_>) = credentials.iter().partition(|it| target.is_in(&it.bound.hosts));
    for credential in here.into_iter().chain(elsewhere) {
        let secret = &credential.bound;
        if !swap(head, &mut query, credential) {
            continue;
        } else if !target.is_in(&secret.hosts) {
            return Err(Refusal::of(secret, "hosts", "is not for this host"));
        } else if !is_secure && !target.is_loopback() && !target.is_in(&secret.unencrypted) {
            return Err(Refusal::of(secret, "hosts", "is sent only over HTTPS"));
        }
        check_call(head, secret)?;
        used.push(&*secret.name);
    }

    let (scheme, usual_port) = if is_secure { ("https", 443) } else { ("http", 80) };
    let port = if target.port == usual_port { String::new() } else { format!(":{}", target.port) };
    let start = format!("{scheme}://{host}{port}/{}", head.uri.path().strip_prefix('/').unwrap_or_default());
    let uri = [start.as_bytes()].into_iter().chain(query.as_ref().map(Secret::expose));
    head.uri = Uri::try_from(bstr::join("?", uri)).or(Err(Refusal::new("a bad URL", "its URL is not valid")))?;
    if head.version == Version::HTTP_2 {
        // The server may speak only HTTP/1.1, which has one line for all cookies.
        let cookies = bstr::join("; ", head.headers.get_all(header::COOKIE));
        if let Some(mut cookies) = HeaderValue::from_bytes(&cookies).ok().filter(|cookies| !cookies.is_empty()) {
            cookies.set_sensitive(true);
            head.headers.insert(header::COOKIE, cookies);
        }
        head.headers.remove(header::HOST);
    }
    // A server that took the body for a further request could be made to store the next one, with its secret.
    if head.headers.contains_key(header::TRANSFER_ENCODING) {
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        head.headers.remove(header::CONTENT_LENGTH);
    }
    head.headers.remove(header::EXPECT);
    head.version = Version::HTTP_11;
    Ok(used)
}

/// Returns the host as the request spells it, if every place in which it names one agrees with `target`.
fn named_host(head: &Parts, target: &Target) -> Option<String> {
    let in_headers =
        head.headers.get_all(header::HOST).into_iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let named: Vec<Authority> = in_headers.chain(head.uri.authority().cloned().map(Some)).collect::<Option<_>>()?;
    let agrees = |named: &Authority| {
        let rest = named.as_str().strip_prefix(named.host());
        named.host().parse().as_ref() == Ok(&target.machine)
            && rest.is_some_and(|rest| rest.is_empty() || rest == format!(":{}", target.port))
    };
    named.iter().all(agrees).then(|| named.first().map_or_else(|| target.machine.to_string(), |it| it.host().into()))
}

/// Puts the credential's value in place of its placeholder, and returns whether there was one.
fn swap(head: &mut Parts, query: &mut Option<Secret>, credential: &Credential) -> bool {
    let mut any = false;
    for slot in &credential.bound.send {
        match slot {
            Slot::Header(wanted) => {
                for (_, value) in head.headers.iter_mut().filter(|(name, _)| name.as_str() == wanted) {
                    let new = credential.swapped(value.as_bytes()).or_else(|| swapped_basic(value, credential));
                    if let Some(new) = new.and_then(|new| HeaderValue::from_bytes(new.expose()).ok()) {
                        (*value, any) = (new, true);
                        // This keeps the value out of HTTP/2's compression, whose sizes could give it away.
                        value.set_sensitive(true);
                    }
                }
            }
            Slot::Query(wanted) => {
                let Some(old) = query.take() else { continue };
                let swapped = |pair: &str| {
                    let (name, value) = pair.split_once('=').filter(|(name, _)| decoded(name) == wanted.as_bytes())?;
                    Some(format!("{name}={}", percent_encode(credential.swapped(&decoded(value))?.expose(), ESCAPED)))
                };
                let pairs = old.expose().to_str().unwrap_or_default().split('&');
                let pairs = pairs.map(|pair| swapped(pair).inspect(|_| any = true).unwrap_or_else(|| pair.into()));
                *query = Some(Secret::new(bstr::join("&", pairs)));
            }
            Slot::Postgres => {}
        }
    }
    any
}

fn swapped_basic(value: &HeaderValue, credential: &Credential) -> Option<Secret> {
    let (scheme, login) = value.to_str().ok()?.split_once(' ').filter(|(it, _)| it.eq_ignore_ascii_case("basic"))?;
    let login = credential.swapped(&BASE64_STANDARD.decode(login.trim()).ok()?)?;
    Some(Secret::new(format!("{scheme} {}", BASE64_STANDARD.encode(login.expose()))))
}

fn decoded(text: &str) -> Vec<u8> {
    percent_decode_str(text).collect()
}

/// Checks the method and the path against the secret's `allow`, and against its provider's calls that make keys.
///
/// Servers differ in how they read a request, so every likely reading must pass.
fn check_call(head: &Parts, secret: &Bound) -> Result<(), Refusal> {
    if secret.allow.is_none() && secret.deny.is_empty() {
        return Ok(());
    }
    let (written, plain) = (head.uri.path().as_bytes(), decoded(head.uri.path()));
    let parts = plain.split(|byte| b"/\\".contains(byte)).filter_map(|part| part.split_str(";").next());
    let parts: Vec<&[u8]> = parts.map(<[u8]>::trim_ascii).filter(|part| !part.is_empty()).collect();
    let is_dots = |part: &&[u8]| matches!(&*decoded(&part.to_str_lossy()), b"." | b"..");
    if parts.iter().any(is_dots) || PATH_OVERRIDES.iter().any(|name| head.headers.contains_key(*name)) {
        return Err(Refusal::of(secret, "allow", "is not sent with a path that has . or .. in it, or is overridden"));
    }
    let simplest = [&b"/"[..], &bstr::join("/", parts).to_ascii_lowercase()].concat();
    // Some frameworks take `/keys.json` for `/keys`.
    let without_format = simplest.rsplit_once_str(".").map_or(&simplest[..], |(start, _)| start);

    let in_headers =
        METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name)).map(|it| it.as_bytes().into());
    let pairs = head.uri.query().into_iter().flat_map(|query| query.split('&')).filter_map(|it| it.split_once('='));
    let in_query = pairs.filter(|(name, _)| decoded(name) == b"_method").map(|(_, method)| decoded(method));
    for method in in_headers.chain(in_query).chain([head.method.as_str().into()]) {
        let method = method.trim_ascii().to_str_lossy();
        let admits = |call: &&Call| call.matches(&method, written) && call.matches(&method, &plain);
        let admitting: Vec<&Call> = secret.allow.iter().flatten().filter(admits).collect();
        if secret.allow.is_some() && admitting.is_empty() {
            return Err(Refusal::of(secret, "allow", "may not be used for this method and path; see its `allow`"));
        }
        let readings = [written, &simplest, without_format];
        let makes_key = secret.deny.iter().any(|call| readings.iter().any(|path| call.matches(&method, path)));
        if makes_key && !admitting.iter().any(|call| call.is_exact) {
            let reason = "may not be used for a call that makes or shows keys, unless its `allow` has this very path";
            return Err(Refusal::of(secret, "allow", reason));
        }
    }
    Ok(())
}
