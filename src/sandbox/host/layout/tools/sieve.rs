//! Makes a copy of a package manager's settings that has only the keys on a list, and no login in their values.
//!
//! Comments are dropped too, since old tokens are often left in them.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;
use toml::{Table, Value};
use yaml_rust2::{Yaml, YamlLoader};

use super::{Variables, fits};
use crate::detect::Engine;

/// Takes the place of a token in the path of an address. The registry then refuses the request, whereas without the
/// address the public registry would be used.
const LEFT_OUT: &str = "token-left-out";

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    /// A key and its value on each line, as in INI files, `.npmrc` and `.yarnrc`.
    Lines,
    Toml,
    Yaml,
    Xml,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["text", "TOML", "YAML", "XML"][*self as usize])
    }
}

pub(super) struct Sieve<'a> {
    keys: &'a [String],
    tokens: &'a [String],
    variables: &'a Variables,
    engine: &'a Engine,
    /// The values that are in the copy.
    pub kept: Vec<String>,
    /// The variables that the sandbox lacks, and for whose sake a setting was left out.
    pub missing: Vec<String>,
}

impl<'a> Sieve<'a> {
    pub fn new(keys: &'a [String], tokens: &'a [String], variables: &'a Variables, engine: &'a Engine) -> Self {
        Self { keys, tokens, variables, engine, kept: Vec::new(), missing: Vec::new() }
    }

    /// Returns the copy, or `None` if `text` is not in that format.
    pub fn apply(&mut self, format: Format, text: &str) -> Option<String> {
        let mut sieved = |tree| self.tree(&[], tree).unwrap_or(Table::new().into());
        match format {
            Format::Toml => toml::to_string(&sieved(Value::Table(text.parse().ok()?))).ok(),
            Format::Yaml => {
                let tree = YamlLoader::load_from_str(text).ok()?.first().and_then(from_yaml);
                // JSON is valid YAML.
                serde_json::to_string_pretty(&sieved(tree.unwrap_or(Table::new().into()))).ok()
            }
            Format::Xml => Some(self.element(&[], roxmltree::Document::parse(text).ok()?.root_element())),
            Format::Lines => (!text.contains('\0')).then(|| self.lines(text)),
        }
    }

    /// Returns what the copy has in place of `value`, which stands under the keys in `path`.
    fn value(&mut self, path: &[&str], value: &str) -> Option<String> {
        static VARIABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$\{([A-Za-z0-9_]+)\}").unwrap());
        let is_on = |list: &[String]| {
            let below = |key: &String| {
                key.split('.').enumerate().all(|(at, it)| path.get(at).is_some_and(|name| fits(it, name)))
            };
            list.iter().any(below)
        };
        let is_token = is_on(self.tokens);
        let value = match is_token {
            true => VARIABLE.find(value).filter(|found| found.len() == value.len())?.as_str().into(),
            false => is_on(self.keys).then(|| without_logins(value, self.engine))?,
        };
        // pnpm and yarn refuse to start if their settings name a variable that is not set.
        let mut names = VARIABLE.captures_iter(&value).map(|found| found[1].to_owned());
        if let Some(name) = names.find(|name| !self.variables.contains_key(std::ffi::OsStr::new(name))) {
            self.missing.extend((!is_token).then_some(name));
            return None;
        }
        self.kept.push(value.clone());
        Some(value)
    }

    fn tree(&mut self, path: &[&str], tree: Value) -> Option<Value> {
        match tree {
            Value::Table(table) => {
                let kept = |(key, tree): (String, _)| self.tree(&[path, &[&key]].concat(), tree).map(|it| (key, it));
                Some(Table::from_iter(table.into_iter().filter_map(kept))).filter(|it| !it.is_empty()).map(Value::Table)
            }
            Value::Array(list) => {
                let kept = Vec::from_iter(list.into_iter().filter_map(|tree| self.tree(path, tree)));
                (!kept.is_empty()).then_some(Value::Array(kept))
            }
            Value::String(text) => self.value(path, &text).map(Value::String),
            other => self.value(path, "").map(|_| other),
        }
    }

    /// Returns the text of an XML element, which is empty if nothing in it is kept.
    fn element(&mut self, path: &[&str], element: roxmltree::Node) -> String {
        let children = element.children().filter(roxmltree::Node::is_element);
        let mut inner =
            String::from_iter(children.map(|it| self.element(&[path, &[it.tag_name().name()]].concat(), it)));
        let text = String::from_iter(element.children().filter(|it| it.is_text()).filter_map(|it| it.text()));
        if !text.trim().is_empty() {
            inner += &self.value(path, text.trim()).unwrap_or_default().replace('&', "&amp;").replace('<', "&lt;");
        }
        let name = element.tag_name().name();
        if inner.is_empty() { inner } else { format!("<{name}>{inner}</{name}>\n") }
    }

    fn lines(&mut self, text: &str) -> String {
        // A colon separates only in pip's files. In npm's it is a part of the keys that start with @ or //.
        static SETTING: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"^("[^"]*"|[@/][^=\s]*|[^=:\s]+)(?:[ \t]*[=:]|[ \t])[ \t]*(.*)$"#).unwrap());
        let (mut copy, mut last, mut in_section) = (String::new(), None, false);
        for whole in text.split(['\n', '\r']).filter(|line| !line.trim().is_empty()) {
            let line = whole.trim();
            let indent = whole.len() - whole.trim_start().len();
            if line.starts_with(['#', ';']) {
                continue;
            }
            // In a file with sections, a line that is indented more than its key goes on with that key's value.
            let (key, start, value) = match (last, SETTING.captures(line)) {
                (Some((key, key_indent)), _) if in_section && indent > key_indent => (key, "    ", line),
                _ if line.starts_with('[') => {
                    (last, in_section) = (None, true);
                    let _ = writeln!(copy, "{}]", line.split(']').next().unwrap_or_default());
                    continue;
                }
                (_, Some(found)) => {
                    let (_, [key, value]) = found.extract();
                    last = Some((key, indent));
                    (key, &line[..line.len() - value.len()], value)
                }
                (_, None) => continue,
            };
            let value = [" #", " ;", "\t#", "\t;"].iter().fold(value, |it, mark| it.split(mark).next().unwrap_or(it));
            let bare = value.trim_end().trim_matches(['"', '\'']);
            if let Some(kept) = self.value(&[key.trim_matches('"')], bare) {
                let quote = if value.starts_with('"') { "\"" } else { "" };
                let _ = writeln!(copy, "{start}{quote}{kept}{quote}");
            }
        }
        copy
    }
}

fn from_yaml(yaml: &Yaml) -> Option<Value> {
    Some(match yaml {
        Yaml::Hash(map) => {
            Table::from_iter(map.iter().filter_map(|(key, it)| Some((key.as_str()?.into(), from_yaml(it)?)))).into()
        }
        Yaml::Array(list) => Value::Array(list.iter().filter_map(from_yaml).collect()),
        Yaml::String(text) | Yaml::Real(text) => text.as_str().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(truth) => (*truth).into(),
        _ => return None,
    })
}

/// Takes the login, the query and any token out of each address in `value`, and masks whatever secret is left.
pub(super) fn without_logins(value: &str, engine: &Engine) -> String {
    // A password may hold any character, so a login runs to the last @. Only the @ of an npm scope does not end one.
    static LOGIN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(?:[^/]*@|[^/]*:[0-9]*[^/0-9].*@|.*[^/]@)").unwrap());
    static REST: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[?#][^\s,|]*|/auth/[^/\s,|]+|/[A-Za-z0-9_=-]{16,}").unwrap());
    let is_random = |word: &str| {
        let kinds = [char::is_ascii_digit, char::is_ascii_lowercase, char::is_ascii_uppercase];
        let kinds_in = |run: &str| kinds.iter().filter(|kind| run.contains(|c| kind(&c))).count();
        let has_digit = word.contains(|c: char| c.is_ascii_digit());
        word.split(['-', '_']).any(|run| run.len() >= 16 && kinds_in(run) > 1) || has_digit && kinds_in(word) == 3
    };
    let mut parts = value.split("://");
    let mut clean = parts.next().unwrap_or_default().to_owned();
    for mut address in parts {
        while let Some(login) = LOGIN.find(address).filter(|login| login.as_str() != "git@") {
            address = &address[login.end()..];
        }
        clean += "://";
        clean += &REST.replace_all(address, |found: &Captures| match &found[0] {
            part if part.starts_with("/auth/") => format!("/auth/{LEFT_OUT}"),
            part if part.starts_with('/') && is_random(&part[1..]) => format!("/{LEFT_OUT}"),
            part if part.starts_with('/') => part.into(),
            _ => String::new(),
        });
    }
    String::from_utf8_lossy(&engine.mask(clean.as_bytes())).into_owned()
}
