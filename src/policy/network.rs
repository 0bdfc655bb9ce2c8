//! The policy's `[network]` section, which lists the hosts that a sandbox may reach.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::Origin;
use crate::error::Result;
use crate::text::shown;

/// The ports of an entry that names none.
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Layer {
    allow: Option<Vec<Host>>,
}

#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(super) allow: Option<Vec<Host>>,
}

impl Network {
    /// `None` if there is no list, and the sandbox has the host's network.
    pub fn hosts(&self) -> Option<&[Host]> {
        self.allow.as_deref()
    }

    pub(super) fn apply(&mut self, layer: Layer, origin: &mut Origin) -> Result<()> {
        match (&mut self.allow, layer.allow) {
            // Without a list every host is in reach, so the first list can only tighten the policy and needs no trust.
            // Every later entry loosens it.
            (None, first) => self.allow = first,
            (Some(hosts), Some(mut more)) => {
                more.retain(|host| !hosts.contains(host));
                if !more.is_empty() && origin.may_loosen("network.allow") {
                    hosts.append(&mut more);
                }
            }
            (Some(_), None) => {}
        }
        Ok(())
    }
}

/// A host name or address in its normal form, so that two spellings of the same machine compare equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Machine {
    /// A host name in lower-case ASCII, with no final dot.
    Name(String),
    Address(IpAddr),
    /// `localhost`, `127.0.0.1` or `[::1]`.
    Local,
}

impl From<IpAddr> for Machine {
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(std::net::Ipv4Addr::LOCALHOST) | IpAddr::V6(std::net::Ipv6Addr::LOCALHOST) => Self::Local,
            address => Self::Address(address),
        }
    }
}

impl FromStr for Machine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(inner) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            return inner.parse().map(|address| IpAddr::V6(address).into()).or(Err("it is not an IPv6 address"));
        }
        if let Ok(address) = text.parse() {
            return Ok(IpAddr::V4(address).into());
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        let last = name.rsplit('.').next().unwrap_or_default();
        if !name.is_ascii() {
            Err("write an international name in its xn-- form")
        } else if name.contains(':') {
            Err("put an IPv6 address in brackets")
        } else if name.contains('*') {
            Err("a * can only be the whole first label, as in *.example.org")
        } else if name.len() > 253 || !name.split('.').all(is_label) {
            Err("it is not a host name")
        } else if last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x") {
            // Resolvers read 2130706433 and 0x7f.1 as addresses.
            Err("write an IPv4 address as four decimal numbers")
        } else if name == "localhost" {
            Ok(Self::Local)
        } else {
            Ok(Self::Name(name))
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Local => f.write_str("localhost"),
        }
    }
}

/// One entry of a list of hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    machine: Machine,
    /// Whether the entry starts with `*.`. It then admits the names below the machine's name, but not that name itself.
    below: bool,
    port: Option<u16>,
}

impl Host {
    pub fn admits(&self, machine: &Machine, port: u16) -> bool {
        let named = match (&self.machine, machine) {
            (Machine::Name(parent), Machine::Name(name)) if self.below => {
                name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'))
            }
            (listed, _) => listed == machine,
        };
        named && self.admits_port(port)
    }

    pub fn admits_port(&self, port: u16) -> bool {
        self.port.map_or(WEB_PORTS.contains(&port), |listed| listed == port)
    }

    /// The machine that the entry names, or below whose name it admits others.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The one machine that the entry admits, unless it starts with `*.`.
    pub fn exact(&self) -> Option<&Machine> {
        (!self.below).then_some(&self.machine)
    }

    /// Whether this entry admits everything that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let admits = |port| match other.below {
            true if self.machine == other.machine => Self { below: false, ..self.clone() }.admits(&other.machine, port),
            _ => self.admits(&other.machine, port),
        };
        (self.below || !other.below) && other.port.map_or(WEB_PORTS.into_iter().all(admits), admits)
    }

    /// The loopback address and port, if this entry is one.
    pub fn loopback(&self) -> Option<(&Machine, u16)> {
        let loopback = self.machine == Machine::Local || matches!(self.machine, Machine::Address(a) if a.is_loopback());
        self.port.filter(|_| loopback).map(|port| (&self.machine, port))
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains('/') {
            return Err("write the host alone, with no scheme, path or netmask");
        }
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !text.ends_with(']') && (name.ends_with(']') || !name.contains(':')) => {
                (name, Some(port.parse().ok().filter(|&port| port > 0).ok_or("a port is a number from 1 to 65535")?))
            }
            _ => (text, None),
        };
        let parent = name.strip_prefix("*.");
        let host = Self { machine: parent.unwrap_or(name).parse()?, below: parent.is_some(), port };
        if host.below && !matches!(host.machine, Machine::Name(_)) {
            Err("*. must be followed by a domain")
        } else if port.is_none() && (Self { port: Some(1), ..host.clone() }).loopback().is_some() {
            Err("a loopback address needs its port, as in 127.0.0.1:5432")
        } else {
            Ok(host)
        }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['@', '?']) {
            // The message does not repeat the entry, since it may hold a password.
            return Err("bad host: write the host alone, with no user, password or query".into());
        }
        let text = text.trim();
        Self::parse(text).map_err(|cause| {
            let authority = text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default();
            format!("bad host `{}`: {cause}", shown(authority))
        })
    }
}

impl<'de> Deserialize<'de> for Host {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        super::parse::from_text(deserializer)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.below { "*." } else { "" }, self.machine)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::policy::Policy;

    fn admits(entry: &str, machine: &str, port: u16) -> bool {
        machine.parse().is_ok_and(|machine| entry.parse::<Host>().unwrap().admits(&machine, port))
    }

    #[test]
    fn an_entry_admits_its_host_in_any_spelling() {
        assert!(admits(" API.Example.com. ", "api.example.COM.", 443));
        assert!(admits("api.example.com", "api.example.com", 80));
        assert!(admits("*.example.org", "a.b.example.org", 443));
        assert!(admits("git.example.com:22", "git.example.com", 22));
        assert!(admits("127.0.0.1:5432", "LOCALHOST", 5432));
        assert!(admits("localhost:5432", "[::1]", 5432));
        assert!(admits("192.0.2.1", "[::ffff:192.0.2.1]", 443));
        assert!(admits("[2001:db8::1]:8443", "[2001:DB8:0::1]", 8443));
    }

    #[test]
    fn an_entry_admits_no_look_alike_and_no_other_port() {
        for machine in ["example.org", "badexample.org", "a.example.org.test", ".example.org", "a%2e.example.org"] {
            assert!(!admits("*.example.org", machine, 443), "{machine}");
        }
        assert!(!admits("example.org", "a.example.org", 443));
        assert!(!admits("example.org", "example.org", 22));
        assert!(!admits("example.org:8443", "example.org", 443));
        assert!(!admits("127.0.0.1:5432", "127.0.0.2", 5432));
    }

    #[test]
    fn an_entry_covers_only_narrower_ones() {
        let covers = |wide: &str, narrow: &str| wide.parse::<Host>().unwrap().covers(&narrow.parse().unwrap());
        for narrow in ["*.a.test", "*.b.a.test", "b.a.test", "b.a.test:443"] {
            assert!(covers("*.a.test", narrow), "{narrow}");
        }
        for (wide, other) in
            [("*.a.test", "a.test"), ("a.test", "*.a.test"), ("a.test:443", "a.test"), ("a.test", "a.test:22")]
        {
            assert!(!covers(wide, other), "{wide} {other}");
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_cause() {
        for (entry, cause) in [
            ("https://api.example.com/v1", "no scheme"),
            ("10.0.0.0/8", "netmask"),
            ("*", "whole first label"),
            ("api.*.com", "whole first label"),
            ("*.10.0.0.1", "followed by a domain"),
            ("localhost", "needs its port"),
            ("example.com:0", "from 1 to 65535"),
            ("2001:db8::1", "brackets"),
            ("2130706433", "four decimal numbers"),
            ("bücher.example", "xn--"),
            ("", "not a host name"),
            ("a.example, b.example", "not a host name"),
        ] {
            let error = entry.parse::<Host>().unwrap_err();
            assert!(error.contains(cause), "{entry}: {error}");
        }
        assert!(!"https://me:hunter2@example.com".parse::<Host>().unwrap_err().contains("hunter2"));
    }

    #[test]
    fn an_untrusted_project_may_add_a_list_and_never_widens_one() {
        let listed = |layers: &[(&str, bool)]| {
            let mut policy = Policy::default();
            for (hosts, trusted) in layers {
                let text = format!("network.allow = [{hosts}]");
                policy.apply(&text, Path::new("p.toml"), Path::new("/p"), *trusted).unwrap();
            }
            (policy.network.hosts().unwrap().len(), policy.untrusted)
        };
        assert_eq!(listed(&[("'a.test'", false)]), (1, vec![]));
        assert_eq!(listed(&[("", true), ("'b.test'", false)]), (0, vec!["network.allow"]));
        assert_eq!(listed(&[("'a.test'", true), ("'A.test'", false)]), (1, vec![]));
        assert_eq!(listed(&[("'a.test'", true), ("'b.test'", true)]), (2, vec![]));
    }
}
