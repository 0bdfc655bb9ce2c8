//! Reads a policy file, with errors that name the line and the nearest valid key.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::path::Path;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use toml::de::DeTable;

use super::Origin;
use crate::error::{Error, Result};
use crate::text::shown;

const MAX_SIZE: u64 = 1 << 20;

/// The file's text, or `None` if there is no such file.
pub(super) fn read(file: &Path) -> Result<Option<String>> {
    let fail = |cause: &dyn Display| Error::usage(format!("cannot read the policy {}: {cause}", shown(file)));
    // A cloned project can make its policy a link to a pipe or a device, so the read neither blocks nor goes on for
    // ever.
    let bytes = match crate::backing::read_following_links(file, MAX_SIZE + 1) {
        Err(cause) if cause.kind() == ErrorKind::NotFound && !file.is_symlink() => return Ok(None),
        read => read.map_err(|cause| fail(&cause))?,
    };
    if bytes.len() as u64 > MAX_SIZE {
        return Err(fail(&"it is larger than 1 MiB"));
    }
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(Some(text)),
        _ => Err(fail(&"it is not UTF-8 text; save it as UTF-8")),
    }
}

/// What a policy's text says, without its comments, its spacing and the order of its keys.
pub(super) fn meaning(text: &str) -> toml::Table {
    text.parse().unwrap_or_default()
}

/// Parses a layer. `edit` may take keys out of it first.
pub(super) fn toml<T: DeserializeOwned>(origin: &Origin, edit: impl FnOnce(&mut DeTable)) -> Result<T> {
    let parsed = DeTable::parse(origin.text).and_then(|mut table| {
        edit(table.get_mut());
        T::deserialize(toml::de::Deserializer::from(table))
    });
    // The error's own Display quotes the line, which may hold a secret.
    parsed.map_err(|error| origin.error(error.span().map_or(0, |span| span.start), reworded(error.message())))
}

fn reworded(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(unknown) = quoted.next()
        && let Some(nearest) = quoted.min_by_key(|valid| strsim::damerau_levenshtein(&unknown.to_lowercase(), valid))
    {
        return format!("unknown key `{}`; the nearest valid key is `{nearest}`", shown(unknown));
    }
    match message.rsplit_once(", expected ") {
        Some((found, expected)) if found.starts_with("invalid type") => {
            format!("wrong type of value, expected {expected}")
        }
        _ => shown(message),
    }
}

/// Parses a string while the file is read. With serde's `try_from`, an error would name the line of the list and not
/// of the entry.
pub(super) fn from_text<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    struct Entry<T>(PhantomData<T>);
    impl<T: FromStr<Err: Display>> de::Visitor<'_> for Entry<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }
    deserializer.deserialize_str(Entry(PhantomData))
}

/// A regex over bytes.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(pub regex::bytes::Regex);

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        // Only the last line of the error is shown. The others quote the pattern, which may spell out a secret.
        regex::bytes::Regex::new(source).map(Self).map_err(|error| {
            let error = error.to_string();
            format!("bad regex: {}", error.lines().last().unwrap_or_default().trim_start_matches("error: "))
        })
    }
}
