//! Reads a PostgreSQL URL such as `postgres://app:password@db.example.com/shop?sslmode=require`.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use bstr::ByteSlice;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use regex::bytes::Regex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::trust;
use crate::net::Target;
use crate::policy::network::Host;
use crate::secret::Secret;
use crate::text::shown_bytes;

const USUAL_PORT: u16 = 5432;
/// The bytes that are escaped in a part of a URL.
pub(super) const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

static SCHEME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i-u)^(?:jdbc:)?(?:postgres|postgresql|postgis)(?:\+\w+)?://").expect("a constant"));

/// How the broker logs in to a database.
#[derive(Default)]
pub(super) struct Login {
    /// The only user for whom the password is sent.
    pub user: Option<Vec<u8>>,
    pub tls: Tls,
    /// The authorities that vouch for the server, in place of the system's.
    pub roots: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Tls {
    Off,
    #[default]
    Preferred,
    Required,
    /// The certificate is checked even if the server is on this machine.
    Verified,
}

pub(super) struct DatabaseUrl {
    text: Secret,
    user: Range<usize>,
    password: Range<usize>,
    host: Range<usize>,
    /// The name and the value of each parameter.
    parameters: Vec<(Range<usize>, Range<usize>)>,
}

impl DatabaseUrl {
    /// Returns `None` if `text` is no PostgreSQL URL at all.
    pub fn parse(text: &Secret) -> Option<Result<Self, &'static str>> {
        let bytes = text.expose();
        let start = SCHEME.find(bytes)?.end();
        let until = |from: usize, ends: &[u8]| bytes[from..].find_byteset(ends).map_or(bytes.len(), |at| from + at);
        let end = until(start, b"/?");
        let host = bytes[start..end].rfind_byte(b'@').map_or(start, |at| start + at + 1)..end;
        let login = start..start.max(host.start - 1);
        let user = start..until(start, b":").min(login.end);
        let mut url = Self {
            text: text.clone(),
            password: login.end.min(user.end + 1)..login.end,
            user,
            host,
            parameters: vec![],
        };
        let mut at = until(end, b"?");
        while at < bytes.len() {
            let end = until(at + 1, b"&");
            let name = at + 1..until(at + 1, b"=").min(end);
            url.parameters.push((name.clone(), end.min(name.end + 1)..end));
            at = end;
        }
        let given = url.parameter("password");
        Some(if given.is_some() && !url.password.is_empty() {
            Err("its URL has two passwords")
        } else if !url.password.is_empty() && bytes[end..].contains(&b'@') {
            // The rest of the password would otherwise be taken for the host and the path, and be shown.
            Err("its URL has an @ after the host; write @ as %40, and / and ? in a password as %2F and %3F")
        } else if ["host", "hostaddr", "port"].iter().any(|name| url.parameter(name).is_some()) {
            Err("write its host and port before the database's name, and not as parameters")
        } else if ["sslcert", "sslkey", "sslpassword"].iter().any(|name| url.parameter(name).is_some()) {
            Err("its URL logs in with a client certificate, which the broker cannot do")
        } else if given.as_ref().unwrap_or(&url.password).is_empty() {
            Err("its URL has no password; if the password holds / or ?, write those as %2F and %3F")
        } else {
            url.user = url.parameter("user").unwrap_or(url.user.clone());
            url.password = given.unwrap_or(url.password);
            Ok(url)
        })
    }

    pub fn text(&self) -> &[u8] {
        self.text.expose()
    }

    fn parameter(&self, wanted: &str) -> Option<Range<usize>> {
        let is_wanted = |name: &Range<usize>| self.text()[name.clone()] == *wanted.as_bytes();
        self.parameters.iter().rfind(|(name, _)| is_wanted(name)).map(|(_, value)| value.clone())
    }

    fn decoded(&self, range: Range<usize>) -> Vec<u8> {
        percent_decode(&self.text()[range]).collect()
    }

    pub fn password(&self) -> Secret {
        Secret::new(self.password_in(self.text()))
    }

    /// Returns what stands in the password's place in `text`, which is this URL with parts of it masked.
    pub fn password_in(&self, text: &[u8]) -> Vec<u8> {
        percent_decode(text.get(self.password.clone()).unwrap_or_default()).collect()
    }

    pub fn host(&self) -> Result<(Host, Target), &'static str> {
        const PROBLEM: &str = "its URL must name one host, and no socket's path";
        let text = self.text()[self.host.clone()].to_str().or(Err(PROBLEM))?;
        let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((name, port)) => (name, port.parse().or(Err(PROBLEM))?),
            None => (text, USUAL_PORT),
        };
        let target = Target { machine: name.parse().or(Err(PROBLEM))?, port };
        Ok((target.to_string().parse().or(Err(PROBLEM))?, target))
    }

    /// A relative path in the URL starts at `root`.
    pub fn login(&self, root: &Path) -> Result<Login, String> {
        let value = |name| self.parameter(name).map(|range| self.decoded(range));
        let tls = match value("sslmode").or_else(|| value("ssl")).as_deref() {
            Some(b"disable" | b"false" | b"0") => Tls::Off,
            None | Some(b"allow" | b"prefer") => Tls::Preferred,
            Some(b"verify-ca" | b"verify-full") => Tls::Verified,
            Some(_) => Tls::Required,
        };
        let mut roots = Vec::new();
        if let Some(file) = value("sslrootcert").filter(|file| file != b"system") {
            let found = CertificateDer::pem_file_iter(root.join(file.to_path_lossy())).and_then(Iterator::collect);
            roots = found
                .ok()
                .filter(|roots: &Vec<_>| !roots.is_empty())
                .ok_or_else(|| format!("cannot read a certificate from its sslrootcert, {}", shown_bytes(&file)))?;
        }
        Ok(Login { user: Some(self.decoded(self.user.clone())).filter(|user| !user.is_empty()), tls, roots })
    }

    /// Returns the URL for the sandbox, where the client's TLS ends at the broker. The client must then trust the broker's
    /// certificate, and log in the way that the broker does it.
    pub fn inside(&self, placeholder: &[u8]) -> Vec<u8> {
        let mut changes = vec![(self.password.clone(), percent_encode(placeholder, ESCAPED).to_string())];
        for (name, new) in
            [("channel_binding", "disable"), ("sslnegotiation", "postgres"), ("require_auth", "password,none")]
        {
            changes.extend(self.parameter(name).map(|value| (value, new.into())));
        }
        let verifies = self.parameter("sslmode").filter(|mode| self.text()[mode.clone()].starts_with(b"verify"));
        changes.extend(match (self.parameter("sslrootcert"), verifies) {
            (Some(file), _) => Some((file, trust::BUNDLE.into())),
            (None, mode) => mode.map(|mode| (mode.end..mode.end, format!("&sslrootcert={}", trust::BUNDLE))),
        });
        changes.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        let mut text = self.text().to_vec();
        for (range, new) in changes {
            text.splice(range, new.into_bytes());
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host, the user and the password, and the URL as the sandbox gets it.
    fn read(text: &str) -> Result<String, &'static str> {
        let url = DatabaseUrl::parse(&Secret::new(text.replace('^', "://"))).unwrap()?;
        let user = url.login(Path::new("/")).unwrap().user.unwrap_or_default();
        let parts = [url.host()?.0.to_string().into(), user, url.password().expose().into(), url.inside(b"P")];
        Ok(bstr::join(" ", parts).to_str_lossy().replace("://", "^"))
    }

    #[test]
    fn a_url_is_read_in_the_forms_that_drivers_use() {
        for (text, expected) in [
            ("postgres^app:a%40b@DB.test/shop", "db.test:5432 app a@b postgres^app:P@DB.test/shop"),
            ("postgresql+psycopg^a%20b:x:y@z@[::1]:6", "localhost:6 a b x:y@z postgresql+psycopg^a%20b:P@[::1]:6"),
            ("jdbc:postgresql^db/s?password=x&user=u", "db:5432 u x jdbc:postgresql^db/s?password=P&user=u"),
            ("postgres^u:x@db?channel_binding=require&", "db:5432 u x postgres^u:P@db?channel_binding=disable&"),
            ("postgres^u:x@db?sslnegotiation=direct", "db:5432 u x postgres^u:P@db?sslnegotiation=postgres"),
        ] {
            assert_eq!(read(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_url_that_could_lead_elsewhere_is_refused_with_its_cause() {
        for (text, cause) in [
            ("postgres^u:x@db/s?host=other", "not as parameters"),
            ("postgres^u:x@a,b/s", "one host"),
            ("postgres^u:x@/s", "one host"),
            ("postgres^u@db/s", "no password"),
            ("postgres^u:x/y@db/s", "%2F"),
            ("postgres^u:x@y/z@db/s", "%2F"),
            ("postgres^u:x@y?z@db/s", "%3F"),
            ("postgres^u:x@db/s?password=y", "two passwords"),
            ("postgres^", "no password"),
        ] {
            assert!(read(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
