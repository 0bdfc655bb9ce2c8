//! Collects known values from a hidden or emptied file.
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
    if names::is_public(name) || inert::is_reference(value) || inert::is_public(value) || value.contains(&b'\n') {
        return Vec::new();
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

impl Engine {
    /// The prefixes by which providers' tokens can be picked out of other text.
    pub fn token_prefixes() -> impl Iterator<Item = &'static str> {
        let rules = super::catalog::RULES.iter().filter(|rule| !rule.any_case);
        rules
            .flat_map(|rule| &rule.starts)
            .map(String::as_str)
            .filter(|it| it.len() >= 4 || ["sk-", "eyJ", "hf_", "SG."].contains(it))
    }

    /// The values of a hidden or emptied file that are safe to mask everywhere.
    pub fn strong_values(&self, path: &Path, content: &[u8]) -> Vec<Secret> {
        let content = head(content, MAX_SIZE);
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

        values.retain(|value| known::is_strong(value.expose()) && !self.allows(value.expose()));
        values.sort_by(|a, b| a.expose().cmp(b.expose()));
        values.dedup();
        values
    }
}
