//! Collects known values from hidden and emptied files, and from the project's settings files.
//!
//! A known value is masked wherever else it appears. So only values that cannot be guessed, and that ordinary code
//! would not contain, are collected.

use std::path::Path;

use bstr::ByteSlice;
use percent_encoding::percent_decode;

use super::found::{self, Form};
use super::kind::{Kind, Syntax, is_env_file};
use super::texture::{self, BOM, head, is_random};
use super::wide::Wide;
use super::{Engine, KNOWN_RULE, dotenv, inert, known, names, pem};
use crate::secret::Secret;

/// How much of a file is read for values.
const MAX_SIZE: usize = 4 << 20;

/// Returns the known values in one `name=value` entry of an env file. Identifiers and host names are left out, because
/// code holds them too.
fn from_entry<'a>(name: &[u8], value: &'a [u8]) -> Vec<&'a [u8]> {
    if names::is_public(name) || inert::is_reference(value) || inert::is_public(value) {
        return Vec::new();
    }
    if value.contains(&b'\n') {
        // Of a key block or a document, the rules pick the secret parts.
        let is_whole = names::meaning(name).is_some() && !value.contains_str(pem::BEGIN) && !value.contains(&b'=');
        return Vec::from_iter((is_whole && !value.contains(&b'{')).then_some(value));
    }
    if let Some((_, address)) = value.split_once_str("://") {
        // A webhook's or an RPC node's key is a part of its path.
        let path = address.split_once_str("/").unwrap_or_default().1;
        return path.split(|byte| b"/?&=".contains(byte)).filter(|part| texture::is_strong(part)).collect();
    }
    let telling = names::meaning(name).is_some() && !inert::is_location(value);
    let one_word = !value.contains(&b' ') && !inert::is_location(value);
    if telling || !names::is_descriptive(name) && one_word && texture::is_strong(value) {
        vec![value]
    } else {
        Vec::new()
    }
}

impl Kind {
    /// Whether the file belongs to an installed package.
    pub fn is_installed(self) -> bool {
        self.0 == Syntax::Dependency
    }

    /// Whether a directory of this name holds no settings of the project's own, or only copies of them.
    pub fn holds_no_settings(dir: &[u8]) -> bool {
        const NAMES: &str = "node_modules site-packages vendor target build dist out test tests __tests__ spec fixtures \
            testdata example examples doc docs";
        inert::listed(NAMES, dir)
    }

    /// Whether the visible file at `path` gives known values. Every such file is read at start-up, so JSON and XML, which
    /// are mostly data, count only near the top of the project or under a telling name.
    pub fn is_settings_file(path: &Path) -> bool {
        let path_bytes = path.as_os_str().as_encoded_bytes();
        let is_data =
            path.extension().is_some_and(|it| inert::listed("json jsonl ndjson xml har", it.as_encoded_bytes()));
        let is_telling = || {
            let lower = path_bytes.to_ascii_lowercase();
            ["conf", "setting", "secret", "credential", "auth", "resources/"]
                .iter()
                .any(|word| lower.contains_str(word))
        };
        // The commonest kinds of source code never hold settings, and ruling them out first keeps start-up quick.
        let is_code = matches!(
            path.extension().map(|it| it.as_encoded_bytes()),
            Some(
                b"rs"
                    | b"c"
                    | b"h"
                    | b"cc"
                    | b"cpp"
                    | b"go"
                    | b"java"
                    | b"cs"
                    | b"tsx"
                    | b"jsx"
                    | b"md"
                    | b"html"
                    | b"css"
            )
        );
        !is_code
            && (!is_data || path.iter().count() <= 2 || is_telling())
            && matches!(Self::of(path).0, Syntax::Config | Syntax::Quoted)
            && !path_bytes.rsplit_str("/").skip(1).any(Self::holds_no_settings)
    }
}

impl Engine {
    /// The prefixes by which providers' tokens can be picked out of other text.
    pub fn token_prefixes() -> impl Iterator<Item = &'static str> {
        let rules = super::catalog::RULES.iter().filter(|rule| !rule.any_case);
        rules
            .flat_map(|rule| &rule.starts)
            .map(String::as_str)
            .filter(|it| it.len() >= 4 || ["sk-", "eyJ", "hf_", "SG."].contains(it))
    }

    /// Whether `value` is a password that a person has made up, as opposed to a strong value or an ordinary word.
    pub fn is_human_password(value: &[u8]) -> bool {
        let has = |wanted: &[u8]| value.find_byteset(wanted).is_some();
        value.len() >= 8
            && value.iter().all(|&byte| byte > b' ')
            && value.iter().any(u8::is_ascii_alphabetic)
            && (has(b"!@#%^&*+?~") || (has(b"0123456789$") && !has(b"-_./:")))
            && !known::is_strong(value)
            && !inert::is_toy(value)
            && !inert::is_inert(value)
            && !super::placeholder::touches(value, &(0..value.len()))
    }

    /// Whether a value that `rule` has found in a settings file becomes a known value. A provider's token and a key are
    /// found everywhere as it is.
    ///
    /// The agent can write settings files, and so could choose a known value. It must not be able to choose one that
    /// reaches from visible text into a masked password, so none of the characters that surround a password may be in it.
    pub fn is_settings_value(rule: &str, value: &[u8]) -> bool {
        let is_token = || {
            super::catalog::RULES
                .iter()
                .any(|it| *it.id == *rule && it.starts.iter().any(|it| value.starts_with_str(it)))
        };
        let inner = value.trim_end_with(|letter| letter == '=');
        texture::is_strong(value)
            && inner.iter().all(|byte| byte.is_ascii_graphic() && !b"\"'`:=@<>&;,".contains(byte))
            && rule != pem::RULE
            && !is_token()
    }

    /// The values of a visible settings file that are masked everywhere.
    pub fn settings_values(&self, path: &Path, content: &[u8]) -> Vec<Secret> {
        let decoded = Wide::of(content).map(|wide| Secret::new(wide.decoded(content)));
        let text = decoded.as_ref().map_or(content, Secret::expose);
        let mut found = self.search_trusted(text, 0..text.len(), Kind::of(path).0);
        found::merge(&mut found);
        found.retain(|one| Self::is_settings_value(&one.rule, &text[one.range.clone()]));
        found.retain(|one| !self.is_in_baseline(path, &text[one.range.clone()]));
        found.into_iter().map(|one| Secret::new(&text[one.range])).collect()
    }

    /// The values of a hidden or emptied file that are safe to mask everywhere.
    pub fn strong_values(&self, path: &Path, content: &[u8]) -> Vec<Secret> {
        let mut values = self.secrets_of(path, content);
        values.retain(|value| known::is_strong(value.expose()));
        values
    }

    /// The strong values and the human passwords of a hidden or emptied file, and its secrets that the baseline has for
    /// other paths. What the baseline has for this path is left out.
    pub fn secrets_of(&self, path: &Path, content: &[u8]) -> Vec<Secret> {
        let unaccepted = self.without_accepted(path, head(content, MAX_SIZE));
        let content = unaccepted.as_ref().map_or(head(content, MAX_SIZE), Secret::expose);
        let decoded = Wide::of(content).map(|wide| Secret::new(wide.decoded(content)));
        let text = decoded.as_ref().map_or(content, Secret::expose);
        let text = text.strip_prefix(BOM).unwrap_or(text);
        let mut values: Vec<Secret> = Vec::new();

        let syntax = match Kind::of(path).0 {
            syntax @ (Syntax::Source | Syntax::Quoted) => syntax,
            _ => Syntax::Config,
        };
        // Untrusted rules are not used here. One could pick a guessable part of the file as a known value, and an agent
        // could then write a list of guesses and see which is masked.
        let mut found = self.search_trusted(text, 0..text.len(), syntax);
        found.retain(|one| *one.rule != *KNOWN_RULE);
        found::merge(&mut found);
        let is_line = |form| matches!(form, Form::Line(_));
        for group in found.chunk_by(|a, b| {
            is_line(a.form) && is_line(b.form) && !text[a.range.end..b.range.start].contains_str(pem::BEGIN)
        }) {
            // The first half of a longer key is boilerplate and the public key, which certificates hold too.
            let public = if group.len() >= 5 { group.len() / 2 } else { 0 };
            for one in &group[public..] {
                let value = &text[one.range.clone()];
                values.push(Secret::new(value));
                if *one.rule == *super::url::RULE {
                    values.push(Secret::new(percent_decode(value).collect::<Vec<_>>()));
                }
            }
        }

        if is_env_file(path) {
            for item in dotenv::parse(text) {
                if let (Some(name), Some(value)) = (&item.key, &item.value) {
                    for spelling in [value.expose(), &text[item.written.clone()]] {
                        values.extend(from_entry(name.as_bytes(), spelling).into_iter().map(Secret::new));
                    }
                }
            }
            dotenv::dialects::readings(text, |name, value| {
                values.extend(from_entry(name, value).into_iter().map(Secret::new))
            });
        } else if text.contains(&0) || text.to_str().is_err() {
            // A binary key can only be recognised whole.
            values.extend((text.len() <= known::MAX_LEN).then(|| Secret::new(text)));
        } else if text.lines().count() <= 64 {
            // A short file may be a single token, a list of tokens, or a `.pgpass` with the password in its fifth
            // field.
            let single = text.trim().lines().count() == 1;
            let last_fields =
                text.lines().map(|line| line.trim()).filter_map(|line| match line.find_iter(":").count() {
                    4.. if !line.contains(&b' ') => line.splitn_str(5, ":").last(),
                    _ => Some(line)
                        .filter(|line| found.is_empty() && !line.contains(&b' ') && (single || is_random(line))),
                });
            let armoured = text.contains_str(pem::BEGIN);
            values.extend(last_fields.filter(|value| !armoured && !inert::is_inert(value)).map(Secret::new));
        }

        let counts = |value: &[u8]| (known::is_strong(value) || Self::is_human_password(value)) && !self.allows(value);
        values.retain(|value| counts(value.expose()));
        values.extend(self.overruling_values(path, content));
        values.sort_by(|a, b| a.expose().cmp(b.expose()));
        values.dedup();
        values
    }
}
