//! Decides which parts of the values that a task is given become known values.
//!
//! A task can write what it was given into a file, where it must stay masked. But a known value is masked in every
//! file, and tasks are also given host names, module paths and other ordinary text that source code holds too. So only
//! the parts that are secret become known values. Earlier releases stored the ordinary text as well, and [`mend`] takes
//! it out again.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use crate::detect::{Engine, dotenv};
use crate::policy::tasks::Source;
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;

/// A name that says nothing about its value.
const NEUTRAL: &str = "VALUE";

/// A shorter line of a value is not looked for by itself.
const SHORTEST_LINE: usize = 16;

/// One of these among words with dots between them shows a host name or a module path, as opposed to a passphrase.
const NAME_PARTS: &str = "com net org io dev app ai co cloud edu gov eu uk de internal local localhost svc www api db \
    backends settings config conf contrib core lib src utils models";

/// Words with the punctuation of a host name, a path or an email address between them, and perhaps a URL's scheme.
static WORDS: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"(?:(?:[A-Z]?[a-z]{2,})+|[A-Z]+(?:[a-z]{2,})?|[a-z]|[a-z]+\d{1,2}[a-z]+|\d)\d{0,4}";
    let words = |between: &str| format!("{word}(?:[{between}]+{word})*/?");
    let pattern = format!("(?-u)^(?:[a-z0-9+:]+:///?{}|(?:[.~]*/)?{})$", words("-_./:,"), words("-_./:,@"));
    Regex::new(&pattern).expect("a constant pattern")
});

/// A variable that a task is given.
pub(crate) struct Given {
    pub name: String,
    pub value: Secret,
    /// Whether the policy names this very value as a secret. If not, it is one entry of a whole dotenv file.
    pub named: bool,
}

impl Given {
    /// The parts of the value that must be masked in every file.
    pub fn secret_parts(&self, rules: &Engine) -> Vec<Secret> {
        let value = self.value.expose();
        if is_ordinary(rules, value) {
            return Vec::new();
        }
        let mut parts = as_entry(rules, &self.name, value);
        if self.named {
            parts.extend(as_entry(rules, NEUTRAL, value));
            // Apart from its password, a URL is an address. A rule finds that password even if it is weak.
            if !is_url_with_password(value) {
                parts.push(self.value.clone());
            }
        }
        if value.contains(&b'\n') && !parts.is_empty() {
            parts.push(Secret::new(value.replace("\n", "\r\n")));
            parts.extend(long_lines(value).filter(|line| is_secret_line(rules, line)).map(Secret::new));
        }
        parts
    }
}

/// The known values that `name=value` would give as an entry of `.env`.
fn as_entry(rules: &Engine, name: &str, value: &[u8]) -> Vec<Secret> {
    let quote = [b"'", b"`"].into_iter().find(|quote| !value.contains_str(quote)).unwrap_or(b"\"");
    let entry = Secret::new([name.as_bytes(), b"=", quote, value, quote, b"\n"].concat());
    rules.strong_values(Path::new(".env"), entry.expose())
}

/// Whether `value` is a host name, a module path, a file's path or a URL, with no credential in it.
pub(crate) fn is_ordinary(rules: &Engine, value: &[u8]) -> bool {
    let is_name_part = |part: &[u8]| NAME_PARTS.split(' ').any(|listed| listed.as_bytes() == part);
    let is_name = value.contains(&b'.') && value.split(|byte| b"./:".contains(byte)).any(is_name_part);
    let is_location = value.contains_str("://") || ["/", "./", "../", "~/"].iter().any(|it| value.starts_with_str(it));
    // In `user:password@host`, the words before the host are a credential.
    let has_password = value.split_once_str("@").is_some_and(|(user, _)| user.contains(&b':'));
    (is_name || is_location) && !has_password && WORDS.is_match(value) && as_entry(rules, NEUTRAL, value).is_empty()
}

fn is_url_with_password(value: &[u8]) -> bool {
    let user = value.split_once_str("://").and_then(|(_, address)| address.rsplit_once_str("@"));
    user.is_some_and(|(user, _)| user.contains(&b':')) && value.find_byteset(b" \n").is_none()
}

/// The lines of a value that are long enough to be looked for one by one, as they appear in a log with prefixes.
pub(crate) fn long_lines(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.lines().map(<[u8]>::trim_ascii).filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with(b"-----"))
}

/// Whether a line of a longer value is secret by itself, as opposed to one such as `"type": "service_account",`.
fn is_secret_line(rules: &Engine, line: &[u8]) -> bool {
    line.find_byteset(b" \"=:<").is_none() && !is_ordinary(rules, line) || !as_entry(rules, NEUTRAL, line).is_empty()
}

/// Takes the ordinary text out of the store's known values. If that fails, the text stays masked.
pub(super) fn mend(store: &Store, project: &Project, rules: &Engine) {
    let stored = store.cached().known.clone();
    if stored.is_empty() {
        return;
    }
    let harmless_entries = harmless_entries(project, rules);
    let long_values = stored.iter().map(Secret::expose).filter(|value| value.contains(&b'\n'));
    let lines: Vec<&[u8]> = long_values.flat_map(long_lines).collect();
    let is_harmless = |value: &&Secret| {
        is_ordinary(rules, value.expose())
            || harmless_entries.contains(value)
            || lines.contains(&value.expose()) && !is_secret_line(rules, value.expose())
    };
    let harmless: Vec<Secret> = stored.iter().filter(is_harmless).cloned().collect();
    if !harmless.is_empty()
        && let Err(cause) = store.forget_known(&harmless)
    {
        tracing::warn!("cannot take ordinary text out of the store, so it stays masked: {cause}");
    }
}

/// The values with no secret part in the dotenv files that tasks are given whole.
fn harmless_entries(project: &Project, rules: &Engine) -> Vec<Secret> {
    let (mut harmless, mut secret) = (Vec::new(), Vec::new());
    for (name, source) in &project.policy.tasks.secrets {
        let Source::Dotenv { file, key } = source else { continue };
        let in_home = file.0.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let path: PathBuf = in_home.unwrap_or_else(|| project.root.join(&file.0));
        let Some(content) = path.is_file().then(|| std::fs::read(path).ok()).flatten().map(Secret::new) else {
            continue;
        };
        let entries = dotenv::parse(content.expose()).into_iter().filter_map(|item| item.key.zip(item.value));
        let entries: Vec<(String, Secret)> = entries.collect();
        let wanted = key.as_ref().unwrap_or(name);
        let is_whole = key.is_none() && entries.iter().all(|(name, _)| name != wanted);
        for (name, value) in entries.into_iter().filter(|(name, _)| is_whole || name == wanted) {
            let given = Given { name, value, named: !is_whole };
            if given.secret_parts(rules).is_empty() { &mut harmless } else { &mut secret }.push(given.value);
        }
    }
    harmless.retain(|value| !secret.contains(value));
    harmless
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(name: &str, value: &str, named: bool) -> Vec<Secret> {
        Given { name: name.into(), value: Secret::new(value), named }.secret_parts(&Engine::new([0; 32], &[], &[]))
    }

    #[test]
    fn ordinary_text_has_no_secret_part() {
        for text in [
            "django.db.backends.sqlite3",
            "django.core.mail.backends.smtp.EmailBackend",
            "com.mysql.cj.jdbc.Driver",
            "orders-db1.eu-west-1.rds.amazonaws.com:5432",
            "k8s.shop.internal",
            "https://api.payments.example.com/v2/charges",
            "jdbc:postgresql://localhost:5432/shop_development",
            "sqlite:///var/lib/shop/orders.db",
            "/etc/shop/certificates/bundle.pem",
            "newsletter@shop.example.com",
        ] {
            assert_eq!(parts("ANY", text, true), [], "{text}");
        }
        assert_eq!(parts("GREETING", "Welcome to our wonderful shop", false), []);
    }

    #[test]
    fn a_named_value_is_secret_whatever_it_looks_like() {
        for words in [["tulip", "garden", "river", "maple"], ["Xk9", "mQ2", "pL7z", "com"]] {
            for between in [" ", "-", ".", "/", "'", "\n"] {
                let value = words.join(between);
                assert!(parts("ANY", &value, true).contains(&Secret::new(&*value)), "{value}");
            }
        }
        for value in ["https://shop.example.com/feed?access=tulip-garden", "shop:tulip-garden@db.example.com"] {
            assert!(parts("ANY", value, true).contains(&Secret::new(value)), "{value}");
        }
    }

    #[test]
    fn of_a_url_only_the_password_is_secret() {
        let password = ["q7Zx4Kw9", "Jv2Hn5Bt"].concat();
        let found = parts("DATABASE", &format!("postgres://shop:{password}@db.example.com/shop"), true);
        assert!(!found.is_empty() && found.iter().all(|part| part.expose() == password.as_bytes()));
    }
}
