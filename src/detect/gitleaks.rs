//! Reads a gitleaks configuration file, and turns its rules into custom rules.
//!
//! The file is read as leniently as gitleaks reads it: keys have any letter case, one value stands for a list of one,
//! and a number may be quoted. Conditions on a path or a commit are left out, because a secret must stay masked when its
//! file is renamed. So veilfs may mask more than gitleaks would report.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::custom::{CustomRule, Exception, LazyRegex, Target};
use super::go_regex;

/// A fault and its byte offset in the file.
pub(crate) type Fault = (usize, String);

type Value<'a> = Spanned<DeValue<'a>>;

/// A rule of the file. If it has no regex, it matches by path or changes the rule of this id in the extended file.
struct Rule {
    id: String,
    regex: Option<LazyRegex>,
    group: usize,
    entropy: f64,
    keywords: Vec<String>,
    except: Vec<Exception>,
    /// Whether the rule's matches count only as a part of another rule, which `required` says.
    is_part: bool,
    required: Vec<String>,
}

#[derive(Default)]
pub(crate) struct File {
    rules: Vec<Rule>,
    /// The file's own allow-lists, each with the ids of the rules that it is for. With no ids, it is for all rules.
    allowlists: Vec<(Vec<String>, Exception)>,
    disabled: Vec<String>,
    /// The path of the file that this one extends, and the offset at which it is written.
    pub extends: Option<(usize, String)>,
    /// Faults that cost a part of the file, while the rest of it applies.
    pub warnings: Vec<Fault>,
}

/// The values of `key` in `table`, or the items of those that are lists.
fn items<'a>(table: &'a Value<'a>, key: &'a str) -> impl Iterator<Item = &'a Value<'a>> {
    let entries = table.get_ref().as_table().into_iter().flatten();
    let values = entries.filter(move |(name, _)| name.get_ref().eq_ignore_ascii_case(key)).map(|(_, value)| value);
    values.flat_map(|value| value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| &items[..]))
}

fn text(value: &Value) -> Result<String, Fault> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.as_str().into()),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        _ => Err((value.span().start, "expected a string".into())),
    }
}

fn texts(table: &Value, key: &str) -> Result<Vec<String>, Fault> {
    items(table, key).map(text).filter(|text| !text.as_ref().is_ok_and(String::is_empty)).collect()
}

fn first_text(table: &Value, key: &str) -> Result<String, Fault> {
    Ok(texts(table, key)?.into_iter().next().unwrap_or_default())
}

fn is_on(table: &Value, key: &str) -> Result<bool, Fault> {
    Ok(["true", "t", "1"].contains(&&*first_text(table, key)?.to_lowercase()))
}

fn number(table: &Value, key: &str) -> Result<f64, Fault> {
    let parsed = |value: &Value| text(value)?.parse().map_err(|_| (value.span().start, "expected a number".into()));
    items(table, key).next().map_or(Ok(0.0), parsed)
}

fn regex(go: &Value) -> Result<LazyRegex, Fault> {
    LazyRegex::new(&go_regex::translated(&text(go)?)).map_err(|cause| (go.span().start, cause))
}

/// Returns what an allow-list excepts, or `None` if it excepts nothing without a path or a commit.
fn exception(list: &Value) -> Result<Option<Exception>, Fault> {
    let unknown = |what: &str| Err((list.span().start, format!("unknown {what}")));
    let needs_all = match &*first_text(list, "condition")?.to_lowercase() {
        "and" | "&&" => true,
        "" | "or" | "||" => false,
        _ => return unknown("condition"),
    };
    let target = match &*first_text(list, "regexTarget")? {
        "" | "secret" => Target::Secret,
        "match" => Target::Match,
        "line" => Target::Line,
        _ => return unknown("regexTarget"),
    };
    let regexes = items(list, "regexes").map(regex).collect::<Result<Vec<_>, _>>()?;
    let stopwords: Vec<_> = texts(list, "stopwords")?.iter().map(|word| word.to_lowercase()).collect();
    let is_conditional = needs_all && items(list, "paths").chain(items(list, "commits")).next().is_some();
    let is_empty = regexes.is_empty() && stopwords.is_empty();
    Ok((!is_conditional && !is_empty).then_some(Exception { regexes, target, stopwords, needs_all }))
}

fn allowlists<'a>(table: &'a Value<'a>) -> impl Iterator<Item = &'a Value<'a>> {
    items(table, "allowlist").chain(items(table, "allowlists"))
}

impl File {
    pub fn parse(source: &str) -> Result<Self, Fault> {
        let root = DeTable::parse(source)
            .map_err(|error| (error.span().map_or(0, |span| span.start), error.message().into()))?;
        let root = Spanned::new(root.span(), DeValue::Table(root.into_inner()));
        let mut file = Self::default();
        let mut has_base = false;
        for extend in items(&root, "extend") {
            let path = first_text(extend, "path").ok().filter(|path| !path.is_empty());
            file.extends = path.map(|path| (extend.span().start, path));
            file.disabled = texts(extend, "disabledRules").unwrap_or_default();
            has_base = file.extends.is_some() || is_on(extend, "useDefault") == Ok(true);
        }
        for list in allowlists(&root) {
            let targets = texts(list, "targetRules");
            let one = file.exception(list).and_then(|exception| Some((targets.ok()?, exception)));
            file.allowlists.extend(one);
        }
        let usual = root.get_ref().get("rules").and_then(|rules| rules.get_ref().as_array());
        let is_usual = |rule: &Value| {
            let mut keys = rule.get_ref().as_table().into_iter().flatten();
            usual.is_some_and(|rules| rules.iter().any(|one| one.span() == rule.span()))
                && !keys.any(|(key, _)| key.get_ref().starts_with(char::is_uppercase))
        };
        for rule in items(&root, "rules") {
            match file.rule(rule, has_base) {
                Ok(rule) => file.rules.push(rule),
                Err(fault) if is_usual(rule) => return Err(fault),
                // Earlier releases passed over keys such as `Rules`, and a file that they loaded must still load.
                Err((at, cause)) => file.warnings.push((at, format!("{cause}; this rule is left out"))),
            }
        }
        Ok(file)
    }

    /// An allow-list that cannot be read is left out, which only masks more.
    fn exception(&mut self, list: &Value) -> Option<Exception> {
        exception(list).unwrap_or_else(|(at, cause)| {
            self.warnings.push((at, format!("{cause}; this allow-list is left out")));
            None
        })
    }

    fn rule(&mut self, rule: &Value, has_base: bool) -> Result<Rule, Fault> {
        let pattern = items(rule, "regex").find(|pattern| pattern.get_ref().as_str() != Some(""));
        if pattern.is_none() && !has_base && items(rule, "path").chain(allowlists(rule)).next().is_none() {
            return Err((rule.span().start, "this rule has no regex".into()));
        }
        Ok(Rule {
            id: first_text(rule, "id")?,
            regex: pattern.map(regex).transpose()?,
            group: number(rule, "secretGroup")? as usize,
            entropy: number(rule, "entropy")?,
            keywords: texts(rule, "keywords")?,
            except: allowlists(rule).filter_map(|list| self.exception(list)).collect(),
            is_part: is_on(rule, "skipReport") == Ok(true),
            required: items(rule, "required").filter_map(|other| first_text(other, "id").ok()).collect(),
        })
    }

    /// Takes in the file that this one extends. Where both have a rule with one id, what this file sets wins.
    pub fn extend(&mut self, base: Self) {
        for old in base.rules.into_iter().filter(|rule| !self.disabled.contains(&rule.id)) {
            let Some(new) = self.rules.iter_mut().find(|rule| rule.id == old.id) else {
                self.rules.push(old);
                continue;
            };
            new.regex = new.regex.take().or(old.regex);
            new.group = if new.group == 0 { old.group } else { new.group };
            new.entropy = if new.entropy == 0.0 { old.entropy } else { new.entropy };
            new.keywords.extend(old.keywords);
            new.except.extend(old.except);
            (new.is_part, new.required) = (old.is_part, old.required);
        }
        self.allowlists.extend(base.allowlists);
    }

    /// Returns the rules that have a regex. They count as untrusted, because `veilfs trust` does not cover the content
    /// of this file.
    pub fn rules(&self) -> Vec<CustomRule> {
        let is_used = |rule: &&Rule| !rule.is_part || self.rules.iter().any(|other| other.required.contains(&rule.id));
        let custom = |rule: &Rule| {
            let shared = self.allowlists.iter().filter(|(ids, _)| ids.is_empty() || ids.contains(&rule.id));
            let id: String = rule.id.chars().filter(char::is_ascii_graphic).take(64).collect();
            Some(CustomRule {
                group: Some(rule.group).filter(|&group| group > 0),
                keywords: rule.keywords.clone(),
                entropy: rule.entropy,
                except: shared.map(|(_, exception)| exception).chain(&rule.except).cloned().collect(),
                ..CustomRule::new(&format!("gitleaks:{id}"), rule.regex.clone()?, false)
            })
        };
        self.rules.iter().filter(is_used).filter_map(custom).collect()
    }
}
