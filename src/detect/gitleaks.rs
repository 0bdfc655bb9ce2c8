//! Reads the rules of a gitleaks configuration file, and turns them into custom rules.

use serde::Deserialize;

use super::custom::{CustomRule, LazyRegex};

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    rules: Vec<toml::Spanned<Rule>>,
    allowlist: Option<Allowlist>,
    allowlists: Vec<Allowlist>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    id: String,
    regex: Option<toml::Spanned<String>>,
    path: Option<String>,
    #[serde(alias = "secretgroup")]
    secret_group: usize,
    entropy: f64,
    keywords: Vec<String>,
    allowlist: Option<Allowlist>,
    allowlists: Vec<Allowlist>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Allowlist {
    regexes: Vec<toml::Spanned<String>>,
    stopwords: Vec<String>,
    regex_target: Option<String>,
    condition: String,
    target_rules: Vec<String>,
}

/// A fault and its byte offset in the file.
pub(crate) type Fault = (usize, String);

/// Translates a regex from Go's syntax to Rust's. Go takes some characters literally that Rust needs escaped: a brace
/// that starts no repetition, and `[`, `&` and `~` in a class.
fn translated(go: &str) -> String {
    let mut rust = String::new();
    let mut rest = go;
    let mut class_start = None;
    while let Some(c) = rest.chars().next() {
        let is_count = |inner: &str| {
            inner.starts_with(|c: char| c.is_ascii_digit()) && inner.chars().all(|c| c.is_ascii_digit() || c == ',')
        };
        let len = match c {
            '\\' if rest[1..].starts_with(['p', 'P', 'x']) && rest[2..].starts_with('{') => {
                rest.find('}').map_or(2, |end| end + 1)
            }
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            '[' if class_start.is_some() && rest.starts_with("[:") => rest.find(":]").map_or(1, |end| end + 2),
            '{' if class_start.is_none() => {
                rest.find('}').filter(|&end| is_count(&rest[1..end])).map_or(1, |end| end + 1)
            }
            _ => c.len_utf8(),
        };
        let (token, after) = rest.split_at(len);
        match (token, class_start) {
            ("[", None) => class_start = Some(rust.len() + 1 + usize::from(after.starts_with('^'))),
            ("]", Some(start)) if start < rust.len() => class_start = None,
            ("{" | "}", _) | ("[" | "&" | "~", Some(_)) => rust.push('\\'),
            _ => {}
        }
        rust.push_str(token);
        rest = after;
    }
    rust
}

fn regex(go: &toml::Spanned<String>) -> Result<LazyRegex, Fault> {
    LazyRegex::new(&translated(go.get_ref())).map_err(|cause| (go.span().start, cause))
}

impl Allowlist {
    /// Returns the list's exceptions that depend only on the value. Those that depend on a path, a commit or a line are
    /// left out, so veilfs masks more than gitleaks would report.
    fn exceptions(&self) -> Result<Vec<LazyRegex>, Fault> {
        if self.condition.eq_ignore_ascii_case("and") {
            return Ok(Vec::new());
        }
        let on_value = self.regex_target.as_deref().is_none_or(|target| target == "secret");
        let mut all = self.regexes.iter().filter(|_| on_value).map(regex).collect::<Result<Vec<_>, _>>()?;
        let words: Vec<_> = self.stopwords.iter().map(|word| regex::escape(word)).collect();
        if !words.is_empty() {
            all.push(LazyRegex::new(&format!("(?i){}", words.join("|"))).map_err(|cause| (0, cause))?);
        }
        Ok(all)
    }
}

/// Returns the file's rules that have a regex. They count as untrusted, because `veilfs trust` does not cover the
/// content of this file.
pub(crate) fn rules(text: &str) -> Result<Vec<CustomRule>, Fault> {
    let file: File = toml::from_str(text).map_err(|error| {
        // The message of a type error quotes the value, which may be a secret, so only its end is kept.
        let cause = error.message().rsplit_once(", expected ").map(|(_, expected)| format!("expected {expected}"));
        (error.span().map_or(0, |span| span.start), cause.unwrap_or_else(|| error.message().into()))
    })?;
    let global = file.allowlist.iter().chain(&file.allowlists);
    let global = global.map(|list| Ok((&list.target_rules, list.exceptions()?))).collect::<Result<Vec<_>, Fault>>()?;
    let mut rules = Vec::new();
    for (at, rule) in file.rules.iter().map(|rule| (rule.span().start, rule.get_ref())) {
        let pattern = match rule.regex.as_ref().filter(|regex| !regex.get_ref().is_empty()) {
            Some(pattern) => pattern,
            // This rule matches by path alone, or only adds exceptions to one of gitleaks's built-in rules.
            None if rule.path.is_some() || rule.allowlist.is_some() || !rule.allowlists.is_empty() => continue,
            None => return Err((at, "this rule has no regex".into())),
        };
        let applies = global.iter().filter(|(targets, _)| targets.is_empty() || targets.contains(&rule.id));
        let mut except: Vec<_> = applies.flat_map(|(_, exceptions)| exceptions.iter().cloned()).collect();
        for list in rule.allowlist.iter().chain(&rule.allowlists) {
            except.extend(list.exceptions()?);
        }
        let id: String = rule.id.chars().filter(char::is_ascii_graphic).take(64).collect();
        rules.push(CustomRule {
            group: Some(rule.secret_group).filter(|&group| group > 0),
            keywords: rule.keywords.clone(),
            entropy: rule.entropy,
            except,
            ..CustomRule::new(&format!("gitleaks:{id}"), regex(pattern)?, false)
        });
    }
    Ok(rules)
}
