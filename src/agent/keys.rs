//! Reads a settings file as a flat list of keys, and picks keys out of it by pattern.
//!
//! A *key* here is the whole way down to a value, such as `env` and then `ANTHROPIC_API_KEY`. A pattern writes that with
//! dots, `*` matches within one step, and a pattern also matches everything below what it names.

use std::collections::BTreeMap;
use std::path::Path;

use regex::{Regex, RegexSet};
use serde_json::{Map, Value};
use yaml_rust2::{Yaml, YamlLoader};

use super::copies;
use crate::detect::{self, dotenv};
use crate::error::{Context, Result};
use crate::policy::sandbox::Dir;

/// Every value of a document that has no keys below it.
pub(crate) type Flat = BTreeMap<Vec<String>, Value>;

/// Reads JSON, which may have comments. `None` means that `content` is no JSON object.
pub(super) fn from_json(content: &[u8]) -> Option<Flat> {
    let text = std::str::from_utf8(content).ok()?.trim_start_matches('\u{feff}');
    let value = if text.trim().is_empty() { Map::new() } else { serde_json_lenient::from_str(text).ok()? };
    Some(flatten(Value::Object(value)))
}

/// Reads a file in the format that its name gives.
pub(crate) fn from_file(name: &Path, content: &[u8]) -> Option<Flat> {
    let text = std::str::from_utf8(content).ok()?.trim_start_matches('\u{feff}');
    let value = match name.extension().and_then(|extension| extension.to_str()) {
        _ if detect::is_env_file(name) => {
            let entry =
                |item: dotenv::Item| Some((item.key?, String::from_utf8_lossy(item.value?.expose()).into_owned()));
            dotenv::parse(content).into_iter().filter_map(entry).collect()
        }
        Some("toml") => toml::from_str(text).ok()?,
        Some("yml" | "yaml") => from_yaml(YamlLoader::load_from_str(text).ok()?.first()?),
        _ => return from_json(content),
    };
    Some(flatten(value))
}

fn from_yaml(yaml: &Yaml) -> Value {
    match yaml {
        Yaml::Hash(entries) => entries.iter().filter_map(|(key, it)| Some((key.as_str()?, from_yaml(it)))).collect(),
        Yaml::Array(items) => items.iter().map(from_yaml).collect(),
        other => other.as_str().into(),
    }
}

fn flatten(value: Value) -> Flat {
    let (mut flat, mut pending) = (Flat::new(), vec![(Vec::new(), value)]);
    while let Some((key, value)) = pending.pop() {
        match value {
            Value::Object(entries) if !entries.is_empty() || key.is_empty() => {
                pending.extend(entries.into_iter().map(|(name, value)| ([&key[..], &[name]].concat(), value)));
            }
            value => drop(flat.insert(key, value)),
        }
    }
    flat
}

pub(super) fn to_json(flat: &Flat) -> Vec<u8> {
    let mut document = Value::Object(Map::new());
    for (key, value) in flat {
        let place = key.iter().fold(&mut document, |place, name| {
            if !place.is_object() {
                *place = Value::Object(Map::new());
            }
            &mut place[name]
        });
        *place = value.clone();
    }
    format!("{document:#}\n").into_bytes()
}

/// The strings in `value`, at any depth.
pub(crate) fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(entries) => entries.values().flat_map(strings).collect(),
        other => other.as_str().into_iter().collect(),
    }
}

/// Makes in `target` the changes that lead from `before` to `after`.
pub(super) fn apply(target: &mut Flat, before: &Flat, after: &Flat) {
    target.retain(|key, _| after.contains_key(key) || !before.contains_key(key));
    target.extend(
        after.iter().filter(|(key, value)| before.get(*key) != Some(value)).map(|(k, v)| (k.clone(), v.clone())),
    );
}

/// A list of patterns for keys.
pub(crate) struct Keys(Option<Regex>);

impl Keys {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let each = patterns.iter().map(|it| regex::escape(it).replace(r"\.", r"\n").replace(r"\*", ".*"));
        let any = each.reduce(|all, one| format!("{all}|{one}")).map(|any| Regex::new(&format!(r"^({any})(\n|$)")));
        Ok(Self(any.transpose().context(|| "bad key in a profile")?))
    }

    pub fn has(&self, key: &[String]) -> bool {
        self.0.as_ref().is_some_and(|any| any.is_match(&key.join("\n")))
    }
}

/// The part of a JSON file that is the agent's login.
pub(crate) struct LoginKeys {
    keys: Keys,
    /// A value that matches one of these makes the agent run something, so it counts as a setting.
    commands: RegexSet,
}

impl LoginKeys {
    /// `None` means that all of `file` is the login, or none of it.
    pub fn of(rules: &Dir, file: &Path) -> Result<Option<Self>> {
        let Some(keys) = rules.logins.get(file).filter(|keys| *keys != &["*"]) else { return Ok(None) };
        let commands = RegexSet::new(&rules.not_login).context(|| "bad regex in a profile's not_login")?;
        Ok(Some(Self { keys: Keys::new(keys)?, commands }))
    }

    /// Splits a document into the login and the rest.
    pub(super) fn split(&self, flat: Flat) -> (Flat, Flat) {
        let runs = |value: &Value| strings(value).iter().any(|text| self.commands.is_match(text));
        flat.into_iter().partition(|(key, value)| self.keys.has(key) && !runs(value))
    }

    /// The login in `content`, or `None` if that is not JSON.
    pub fn take(&self, content: &[u8]) -> Option<Vec<u8>> {
        Some(to_json(&self.split(from_json(content)?).0))
    }

    /// `content` with `login` in place of the login that it has, or `None` if it is not JSON.
    pub fn put(&self, content: &[u8], login: &[u8]) -> Option<Vec<u8>> {
        let (_, mut rest) = self.split(from_json(content)?);
        rest.extend(from_json(login)?);
        Some(to_json(&rest))
    }
}

/// Whether `content` is a whole JSON object.
pub(crate) fn is_json(content: &[u8]) -> bool {
    !content.trim_ascii().is_empty() && from_json(content).is_some()
}

/// Whether the JSON `login` has nothing that `other` lacks, as after a logout. A blank value counts as none.
pub(crate) fn adds_nothing(login: &[u8], other: &[u8]) -> bool {
    let is_blank = |value: &Value| matches!(value.to_string().as_str(), "null" | "false" | "0" | "\"\"" | "{}" | "[]");
    let both = from_json(login).zip(from_json(other));
    both.is_some_and(|(login, other)| login.iter().all(|(key, it)| is_blank(it) || other.get(key) == Some(it)))
}

fn hashed(flat: &Flat) -> Flat {
    flat.iter().map(|(key, value)| (key.clone(), copies::hash(value.to_string().as_bytes()).into())).collect()
}

/// The JSON `login` with a hash in place of each value.
pub(crate) fn outline(login: &[u8]) -> Vec<u8> {
    from_json(login).map(|flat| to_json(&hashed(&flat))).unwrap_or_default()
}

/// Joins two logins that both began as `outline`. `None` means that they have changed the same key.
pub(crate) fn join(outline: &[u8], one: &[u8], other: &[u8]) -> Option<Vec<u8>> {
    let (before, mut joined, other) = (from_json(outline)?, from_json(one)?, from_json(other)?);
    let (ones, others) = (hashed(&joined), hashed(&other));
    for key in before.keys().chain(others.keys()).filter(|key| others.get(*key) != before.get(*key)) {
        if ![before.get(key), others.get(key)].contains(&ones.get(key)) {
            return None;
        }
        joined.remove(key);
        joined.extend(other.get(key).map(|value| (key.clone(), value.clone())));
    }
    Some(to_json(&joined))
}
