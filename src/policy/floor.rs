//! The administrator's policy, `/etc/veilfs/policy.toml`, which no other layer can loosen.
//!
//! The floor is applied like any trusted layer, and is then upheld in three ways. Its path rules are judged apart from
//! the others, and the stricter verdict wins. Its lists of hosts and commands limit every other list. And each key that
//! could undo something which it sets is *closed*: it is taken out of the later layers before they are applied.
//!
//! [`KEYS`] says what closes each key. A key with no row there is closed under every floor, and a test names it.

use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::network::Host;
use super::{Policy, parse};
use crate::error::{Error, Result};

pub(crate) const FILE: &str = "/etc/veilfs/policy.toml";

/// The sections that hold named tables, whose keys are written `section.*.key` below.
const NAMED: [&str; 3] = ["agents", "secrets", "tasks"];

/// A floor that sets any of these wants secrets masked.
const MASKING: &[&str] = &["redact.enabled", "redact.rules", "redact.internal_domains", "redact.gitleaks"];
const READING: &[&str] = &["sandbox.read"];
const WRITING: &[&str] = &["sandbox.read", "sandbox.write"];

/// Keys, separated by spaces, with the keys or sections of a floor that close them. Those that nothing closes can only
/// tighten the policy, or are limited by the floor's own rules and lists.
const KEYS: &[(&str, &[&str])] = &[
    ("paths.hide paths.empty paths.read_only paths.private paths.show", &[]),
    ("redact.rules redact.internal_domains redact.gitleaks", &[]),
    ("paths.unscanned redact.enabled redact.allow baseline", MASKING),
    ("redact.env_files", &["redact.env_files"]),
    ("git.mode", &["git.mode"]),
    ("git.history", &["git.history"]),
    ("git.push", &["git.push", "network.allow"]),
    ("git.sign", &["git.sign"]),
    ("sandbox.read agents.*.read", READING),
    ("sandbox.write sandbox.also agents.*.write agents.*.sync agents.*.dirs", WRITING),
    ("sandbox.env agents.*.env agents.*.set agents.*.keys", &["sandbox.env"]),
    ("sandbox.optional", &["sandbox.optional"]),
    ("sandbox.caches", &[]),
    ("agents", &["agents"]),
    ("agents.*.files agents.*.programs", READING),
    ("agents.*.hide agents.*.watch agents.*.watch_keys agents.*.hosts agents.*.commands", &[]),
    ("network.allow commands.allow commands.supervised commands.env alerts.command", &[]),
    ("broker.use tasks.*.use", &["broker.use", "secrets"]),
    ("broker.agent_key", &["broker.agent_key", "secrets"]),
    ("secrets", &["secrets"]),
    ("secrets.*.hosts secrets.*.send secrets.*.allow", &[]),
    ("secrets.*.command secrets.*.directory secrets.*.timeout secrets.*.dotenv secrets.*.key secrets.*.env", &[]),
    // A task's command is not judged by the list of commands.
    ("tasks", &["tasks", "secrets", "commands"]),
    ("tasks.*.command tasks.*.secrets tasks.*.env tasks.*.args tasks.*.stdin", &[]),
    ("tasks.*.hosts tasks.*.ports tasks.*.pinned tasks.*.files tasks.*.cwd", &[]),
];

/// What the floor sets. The default is no floor.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Floor {
    pub(super) table: Option<toml::Table>,
    hosts: Option<Vec<Host>>,
}

fn closers(key: &str) -> Option<&'static [&'static str]> {
    KEYS.iter().find(|(keys, _)| keys.split(' ').any(|listed| listed == key)).map(|(_, closers)| *closers)
}

impl Floor {
    pub fn is_set(&self) -> bool {
        self.table.is_some()
    }

    fn value(&self, key: &str) -> Option<&toml::Value> {
        let mut names = key.split('.');
        let section = self.table.as_ref()?.get(names.next()?)?;
        names.try_fold(section, |table, name| table.get(name))
    }

    /// Whether no other layer may use `key` to loosen the policy.
    pub fn closes(&self, key: &str) -> bool {
        self.is_set() && closers(key).is_none_or(|closers| closers.iter().any(|it| self.value(it).is_some()))
    }

    /// Refuses `what`, such as a flag, if it does the work of the closed `key`.
    pub fn check(&self, key: &str, what: &str) -> Result<()> {
        if self.closes(key) { Err(Self::refusal(what)) } else { Ok(()) }
    }

    pub fn refusal(what: &str) -> Error {
        Error::usage(format!("{FILE} does not allow {what}; ask this machine's administrator"))
    }

    pub fn admits(&self, host: &Host) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.iter().any(|wider| wider.covers(host)))
    }

    /// The part of `hosts` that the floor lets a sandbox reach. `None` stands for the whole network.
    pub fn limit(&self, hosts: Option<Vec<Host>>) -> Option<Vec<Host>> {
        common_hosts(hosts, self.hosts.as_deref())
    }

    /// Takes the closed keys out of a layer, and returns their names.
    pub(super) fn close(&self, layer: &mut DeTable) -> Vec<String> {
        let mut closed = Vec::new();
        let mut stays = |key: String, value: &DeValue| {
            let stays = !self.closes(&key) || self.is_upheld_by(&key, value);
            closed.extend((!stays).then_some(key));
            stays
        };
        retain(layer, |section, whole| {
            if NAMED.contains(&section) && !stays(section.into(), whole) {
                return false;
            }
            let DeValue::Table(table) = whole else { return stays(section.into(), whole) };
            retain(table, |name, value| match value {
                DeValue::Table(named) if NAMED.contains(&section) => {
                    retain(named, |key, value| stays(format!("{section}.*.{key}"), value));
                    true
                }
                value => stays(format!("{section}.{name}"), value),
            });
            true
        });
        closed
    }

    /// Whether this value of a closed key loosens nothing.
    fn is_upheld_by(&self, key: &str, value: &DeValue) -> bool {
        match (key, value) {
            (_, DeValue::Array(entries)) => entries.is_empty(),
            ("redact.enabled" | "broker.agent_key", DeValue::Boolean(enabled)) => *enabled,
            ("git.sign", DeValue::Boolean(signs)) => !signs,
            ("redact.env_files", DeValue::String(mode)) => mode == "empty",
            ("git.mode", DeValue::String(mode)) => mode == "hidden",
            ("git.history", DeValue::Integer(commits)) => {
                let most = self.value(key).and_then(toml::Value::as_integer).unwrap_or_default();
                i64::from_str_radix(commits.as_str(), commits.radix()).is_ok_and(|commits| commits <= most)
            }
            _ => false,
        }
    }
}

fn retain(table: &mut DeTable, mut stays: impl FnMut(&str, &mut DeValue) -> bool) {
    let entries = std::mem::take(table).into_iter();
    *table = entries.filter_map(|(key, mut it)| stays(key.get_ref(), it.get_mut()).then_some((key, it))).collect();
}

/// The hosts that both lists admit. `None` stands for the whole network.
pub(crate) fn common_hosts(one: Option<Vec<Host>>, other: Option<&[Host]>) -> Option<Vec<Host>> {
    let (Some(one), Some(other)) = (&one, other) else { return one.or(other.map(<[_]>::to_vec)) };
    let mut common: Vec<Host> = Vec::new();
    for (list, limit) in [(&one[..], other), (other, one)] {
        for host in list.iter().filter(|host| limit.iter().any(|wider| wider.covers(host))) {
            if !common.contains(host) {
                common.push(host.clone());
            }
        }
    }
    Some(common)
}

impl Policy {
    /// Applies the floor, if this machine has one. It must come before the user's layers.
    pub(super) fn apply_floor(&mut self, root: &Path) -> Result<()> {
        let Some(text) = parse::read(Path::new(FILE))? else { return Ok(()) };
        let mut alone = Self::default();
        alone.apply(&text, Path::new(FILE), root, true)?;
        self.apply(&text, Path::new(FILE), root, true)?;
        // The floor's lists are limits. They are not the first lists, to which a trusted layer could add.
        (self.network, self.commands) = Default::default();
        self.paths.set_floor(alone.paths);
        let hosts = alone.network.hosts().map(<[_]>::to_vec);
        self.floor = Floor { table: Some(parse::meaning(&text)), hosts };
        self.commands.floor = Some(Box::new(alone.commands)).filter(|list| list.is_set());
        self.files.push(FILE.into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Layer;

    /// The keys that a layer takes at `place`, read from the error for one that it does not take.
    fn keys_at(place: &str) -> Vec<String> {
        let error = toml::from_str::<Layer>(&format!("{place}no_such_key = 1")).err().unwrap();
        assert!(error.message().starts_with("unknown field"), "{place}: {}", error.message());
        error.message().split('`').skip(3).step_by(2).map(String::from).collect()
    }

    #[test]
    fn every_key_of_the_policy_has_a_row() {
        for section in keys_at("") {
            let is_named = NAMED.contains(&&*section);
            let place = if is_named { format!("{section}.name.") } else { format!("{section}.") };
            let keys = keys_at(&place).into_iter().map(|key| place.replace(".name.", ".*.") + &key);
            for key in keys.chain(is_named.then_some(section)) {
                assert!(closers(&key).is_some(), "add `{key}` to KEYS, with what a floor must set to close it");
            }
        }
    }

    #[test]
    fn a_key_with_no_row_is_closed_under_any_floor() {
        let floor = Floor { table: Some(toml::Table::new()), ..Floor::default() };
        let mut layer = DeTable::parse("new.key = 1\npaths.show = ['a']\ntasks.job.new = 1").unwrap();
        assert_eq!(floor.close(layer.get_mut()), ["new.key", "tasks.*.new"]);
        assert!(!Floor::default().closes("new.key"));
    }
}
