//! The policy's `[broker]` section, and the keys of `[secrets]` that say where a brokered secret may go.

use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::Origin;
use super::network::Host;
use super::sandbox::is_variable_name;
use crate::text::shown;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    r#use: Vec<SecretName>,
    agent_key: Option<bool>,
}

#[derive(Clone, Default)]
pub(crate) struct Broker {
    /// The secrets that the agent may use.
    pub names: Vec<SecretName>,
    /// Whether the agent gets its own API key as it is, and not as a placeholder.
    pub shows_agent_key: bool,
}

impl Broker {
    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) {
        if !layer.r#use.is_empty() && origin.may_loosen("broker.use") {
            self.names.extend(layer.r#use);
        }
        if let Some(brokered) = layer.agent_key.filter(|&on| on || origin.may_loosen("broker.agent_key")) {
            self.shows_agent_key = !brokered;
        }
    }
}

/// The name of a secret in `[secrets]`, or of a key in `.env`.
#[derive(Clone, PartialEq)]
pub(crate) struct SecretName(pub String);

impl FromStr for SecretName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The message leaves the text out: it may be NAME=secret.
        let name = Some(text.trim()).filter(|name| is_variable_name(name));
        name.map(|name| Self(name.into()))
            .ok_or("expected one secret's name, such as STRIPE_KEY, with no $ and no value")
    }
}

/// Where a secret may be sent.
#[derive(Clone, Default)]
pub(crate) struct Binding {
    /// With none, the secret's format must tell the hosts.
    pub hosts: Vec<Host>,
    /// With none, the secret goes where its provider expects it, or else into `Authorization`.
    pub send: Vec<Slot>,
    pub allow: Option<Vec<Call>>,
}

/// A place in which a placeholder is replaced by its secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Slot {
    /// The value of the header with this lower-case name. For `Authorization` that includes the inside of Basic.
    Header(String),
    Query(String),
    /// The password of a login to PostgreSQL.
    Postgres,
}

impl Slot {
    pub fn authorization() -> Self {
        Self::Header("authorization".into())
    }
}

impl FromStr for Slot {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let name = name.trim();
        let is_name =
            |more: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c));
        match &*kind.trim().to_ascii_lowercase() {
            "authorization" | "bearer" | "basic" if name.is_empty() => Ok(Self::authorization()),
            "postgres" if name.is_empty() => Ok(Self::Postgres),
            "header" if name.eq_ignore_ascii_case("host") => Err("a secret cannot be sent as the Host header"),
            "header" if is_name("-_.") => Ok(Self::Header(name.to_ascii_lowercase())),
            "query" if is_name("-_.[]$") => Ok(Self::Query(name.into())),
            _ => Err("an entry of send is authorization, header:NAME, query:NAME or postgres"),
        }
    }
}

/// A kind of request, such as `GET /v2/**`.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// `None` stands for every method.
    method: Option<String>,
    path: regex::bytes::Regex,
    /// Whether the path has no wildcard.
    pub is_exact: bool,
}

impl Call {
    pub fn matches(&self, method: &str, path: &[u8]) -> bool {
        self.method.as_ref().is_none_or(|own| own.eq_ignore_ascii_case(method)) && self.path.is_match(path)
    }
}

impl FromStr for Call {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['?', '#']) {
            // The message does not repeat the entry, since a query may hold a key.
            return Err("bad entry of allow: write the path alone, with no query".into());
        }
        let is_method = |word: &str| word == "*" || word.bytes().all(|byte| byte.is_ascii_alphabetic());
        let (method, path) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [method, path] if is_method(method) && path.starts_with('/') => (method, path),
            _ => {
                return Err(format!(
                    "bad entry of allow `{}`: write a method and a path, as in GET /v2/**",
                    shown(text)
                ));
            }
        };
        // A final /** also matches the path before it.
        let (start, end) = path.strip_suffix("/**").map_or((path, ""), |start| (start, "(/.*)?"));
        let pattern = regex::escape(start).replace(r"\*\*", ".*").replace(r"\*", "[^/]*");
        let regex = regex::bytes::Regex::new(&format!("(?s-u)^{pattern}{end}$")).or(Err("bad entry of allow"))?;
        Ok(Self { method: (method != "*").then(|| method.into()), path: regex, is_exact: !path.contains('*') })
    }
}

macro_rules! deserialize_from_text {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                super::parse::from_text(deserializer)
            }
        }
    )*};
}

deserialize_from_text!(SecretName, Slot, Call);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_star_stays_within_a_part_of_the_path() {
        let matches = |entry: &str, method, path: &str| entry.parse::<Call>().unwrap().matches(method, path.as_bytes());
        assert!(matches(" get  /v2/** ", "GET", "/v2/a/b") && matches("GET /v2/**", "GET", "/v2"));
        assert!(matches("* /v2/*/info", "PUT", "/v2/a.b/info"));
        assert!(!matches("* /v2/*/info", "PUT", "/v2/a/b/info"));
        assert!(!matches("GET /v2/**", "GET", "/v20") && !matches("GET /v2/**", "POST", "/v2/a"));
        assert!(!matches("GET /a.b", "GET", "/axb"));
        assert!(["/v2", "GET", "GET v2", "GET /a?b=c", "GET,POST /a"].iter().all(|bad| bad.parse::<Call>().is_err()));
    }
}
