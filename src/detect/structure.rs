//! Finds values that are secret because of where they stand in nested data.
//!
//! A *parent* key may say so, as `passwords:` does of the list below it. Or a *sibling* key in the same object may, as
//! `"sensitive": true` and `"name": "DB_PASSWORD"` do of the `"value"` beside them. Terraform's state and plans use
//! both. [`super::outline`] reads the data.

use std::ops::Range;

use bstr::ByteSlice;

use super::assignment::{self, Link, Opening};
use super::cookies;
use super::found::{Form, Found};
use super::inert::{self, listed};
use super::kind::Syntax;
use super::names::{self, Meaning};
use super::outline::{Leaf, Outlines};
use super::texture::{BOM, head, is_blank, is_dense, is_quote, is_strong, last_line, run, run_back, tail};
use super::value::{self, Bar};

/// Every key or value that `by_flag` reacts to holds one of these, or a stem of [`names`].
pub(super) const ANCHORS: [&str; 6] = ["sensitive", "secure", "masked", "noecho", "httponly", "concealed"];

/// Keys that say of their object's value, when they are true, that it is secret.
const FLAGS: &str = "sensitive issensitive is_sensitive secret issecret is_secret secured masked noecho";
/// Keys whose value names their object or says what kind it is.
const LABELS: &str = "name key id parameterkey parametername optionname label field variable type purpose";
const SECRET_TYPES: &str = "securestring secureobject sensitive concealed secret_text";
/// Keys that hold their object's value.
const VALUES: &str = "value val parametervalue default defaultvalue default_value currentvalue initialvalue";
/// The keys that Terraform puts between a resource and its attributes.
const WRAPPERS: &str = "instances attributes values change before after";
/// The attributes that hold the secret of a Terraform resource such as `random_password`.
const RESULTS: &str = "result value data data_json plaintext_value secret_data secret_string";

impl Leaf<'_> {
    fn key(&self) -> &[u8] {
        self.keys.last().copied().unwrap_or_default()
    }

    /// Whether the leaf is in a resource's attribute that `wanted` accepts.
    fn is_attribute(&self, wanted: impl Fn(&[u8]) -> bool) -> bool {
        let wrappers = self.keys.iter().take_while(|key| listed(WRAPPERS, key)).count();
        wrappers > 0 && wanted(self.keys.get(wrappers).copied().unwrap_or_default())
    }

    /// Whether a placeholder can take the value's place. In code and JSON, only a string's can.
    pub fn is_text(&self, text: &[u8], syntax: Syntax) -> bool {
        let is_number = || text[self.value.clone()].iter().all(|byte| b"0123456789.-".contains(byte));
        self.is_quoted || syntax == Syntax::Config || !syntax.needs_quotes() && !is_number()
    }

    fn report(&self, text: &[u8], syntax: Syntax, meaning: Meaning, bar: Bar, found: &mut Vec<Found>) {
        if self.is_text(text, syntax) {
            value::report(text, self.value.clone(), meaning, bar, found);
        }
    }

    /// Reports a value that the file itself calls secret, whatever it looks like.
    fn report_stated(&self, text: &[u8], syntax: Syntax, found: &mut Vec<Found>) {
        let (range, value) = (self.value.clone(), &text[self.value.clone()]);
        let before = tail(&text[..range.start], 8).trim_ascii_end();
        if Bar::of(syntax) == Bar::Random || inert::is_reference(head(value, 512)) || inert::is_stand_in(value) {
            self.report(text, syntax, Meaning::Password, Bar::Random, found);
        } else if self.is_text(text, syntax) {
            found.push(Found::by_value(text, range, Meaning::Credential.rule()));
        } else if value.iter().all(u8::is_ascii_digit) && before.ends_with(b"\":") && !before.ends_with(b"\\\":") {
            found.push(Found::new(range, Meaning::Credential.rule(), Form::Number));
        }
    }
}

/// Reports the secrets in the value of the name at `name`, if that value is a list or an object.
pub(super) fn by_parent(
    outlines: &mut Outlines,
    text: &[u8],
    name: Range<usize>,
    value: &Opening,
    syntax: Syntax,
    found: &mut Vec<Found>,
) {
    let (name, rest) = (&text[name], head(&text[value.start..], 128));
    let is_telling = || value.quote.is_none() && (names::is_cookie(name) || names::group_meaning(name).is_some());
    let leaves = match (value.link, rest) {
        (_, [b'{', b'{', ..]) => return,
        // An object under `key` alone is nearly always a schema, and there are a great many of those.
        (_, [b'{', ..]) if name.eq_ignore_ascii_case(b"key") => return,
        (Link::Element, [b'<', ..]) if is_telling() => outlines.in_element(value.start),
        (Link::Colon | Link::Equals | Link::Bare, [b'[' | b'{' | b'(', ..]) if is_telling() => {
            outlines.in_brackets(value.start)
        }
        (Link::Colon, [b'\n' | b'\r' | b'#', ..]) if !syntax.needs_quotes() && is_telling() => {
            outlines.below(value.start + run(rest, |byte| byte != b'\n' && byte != b'\r'))
        }
        _ => return,
    };
    if names::is_cookie(name) {
        return cookies::in_list(text, &leaves, syntax, found);
    }
    report_children(text, name, &leaves, syntax, found);
}

/// Reports the secrets among `leaves`, which are below the key `name`.
fn report_children(text: &[u8], name: &[u8], leaves: &[Leaf], syntax: Syntax, found: &mut Vec<Found>) {
    let Some(meaning) = names::group_meaning(name) else { return };
    let is_plural = names::meaning(name).is_none();
    // In code, a table under `password` is more often about passwords than of them.
    if syntax.is_code() && !is_plural {
        return;
    }
    let spells = |word| name.to_ascii_lowercase().contains_str(word);
    let bar = match Bar::of(syntax) {
        Bar::Any if is_plural && spells("password") => Bar::Any,
        Bar::Any | Bar::Unusual if spells("password") || spells("secret") => Bar::Numbered,
        _ => Bar::Random,
    };
    // Below a key such as `auth` or `keys`, most entries are about a credential and are not one.
    let names_entries = meaning < Meaning::Token || meaning == Meaning::Token && (is_plural || spells("cred"));
    let is_entry = |key| !names::is_descriptive(key) && !names::is_public_part(key);
    for leaf in leaves.iter().filter(|leaf| leaf.is_text(text, syntax)) {
        let counts = || match leaf.keys[..] {
            [] => true,
            [key] | [_, key] if listed(VALUES, key) => true,
            [key] => names_entries && is_entry(key),
            [outer, key] => {
                let is_random = is_strong(&text[leaf.value.clone()]);
                is_plural && meaning == Meaning::Password && is_entry(outer) && is_entry(key) && is_random
            }
            _ => false,
        };
        // Lists of tokens and keys are common in lexers and tables, and lists of secrets often hold variables' names.
        let value = head(&text[leaf.value.clone()], value::JUDGED);
        let is_likely = || match meaning {
            Meaning::Password if bar == Bar::Numbered => value.iter().any(u8::is_ascii_lowercase) || is_strong(value),
            Meaning::Password | Meaning::Doubtful | Meaning::Credential => true,
            _ => !value.contains(&b'|') && is_strong(value) && is_dense(value),
        };
        if is_likely() && counts() {
            leaf.report(text, syntax, meaning, bar, found);
        }
    }
}

/// Reports the secrets in the section whose header is `[name]`, if `text[name]` is such a header.
pub(super) fn by_section(
    outlines: &mut Outlines,
    text: &[u8],
    name: Range<usize>,
    syntax: Syntax,
    found: &mut Vec<Found>,
) {
    let before = last_line(&text[..name.start], 8);
    if text[name.end..].starts_with(b"]") && before.strip_prefix(BOM).unwrap_or(before) == b"[" {
        report_children(text, &text[name.clone()], &outlines.in_section(name.end + 1), syntax, found);
    }
}

/// Where the key that ends at `end` starts, with its quote.
fn key_start(text: &[u8], end: usize) -> usize {
    let start = assignment::name_start(text, end);
    start - run_back(tail(&text[..start], 8), |byte| is_quote(byte) || byte == b'\\')
}

/// If the word at `start` is the value of a key such as `name` or `type`, returns where that key starts.
pub(super) fn label(text: &[u8], start: usize) -> Option<usize> {
    let is_filling = |byte| is_quote(byte) || is_blank(byte) || byte == b'\\';
    let separator = start - run_back(tail(&text[..start], 16), is_filling);
    let end = separator - run_back(tail(&text[..separator], 2), |byte| b":=>".contains(&byte));
    let end = Some(end - run_back(tail(&text[..end], 24), is_filling)).filter(|_| end < separator)?;
    listed(LABELS, &text[assignment::name_start(text, end)..end]).then(|| key_start(text, end))
}

/// Reports the value of an object whose name or type is `text[name]`, if that suggests a secret.
pub(super) fn by_label(
    outlines: &mut Outlines,
    text: &[u8],
    name: Range<usize>,
    syntax: Syntax,
    found: &mut Vec<Found>,
) {
    let ends_value = || match &text[name.end..] {
        [b' ', next, ..] => !next.is_ascii_alphanumeric(),
        rest => rest.first().is_none_or(|byte| b"\"'\\,} \r\n".contains(byte)),
    };
    let Some(key) = label(text, name.start).filter(|_| ends_value()) else { return };
    let name = &text[name];
    let is_stated = listed(SECRET_TYPES, name);
    let meaning = names::meaning(name);
    // A resource's type may go on after the telling word, as `aws_secretsmanager_secret_version` does.
    let is_resource = meaning == Some(Meaning::Password) || name.contains_str("_secret");
    if !is_stated && !is_resource && meaning.is_none() {
        return;
    }
    for leaf in outlines.around(key) {
        let is_value = leaf.keys.first().is_some_and(|key| listed(VALUES, key));
        if is_stated && is_value || is_resource && leaf.is_attribute(|key| listed(RESULTS, key)) {
            leaf.report_stated(text, syntax, found);
        } else if let Some(meaning) = meaning.filter(|_| is_value && leaf.keys.len() == 1) {
            let bar = if Bar::of(syntax) == Bar::Unusual { Bar::Numbered } else { Bar::of(syntax) };
            leaf.report(text, syntax, meaning, bar, found);
        }
    }
}

/// Reports the value of an object that has the key `text[name]`, if that key says that the value is secret.
pub(super) fn by_flag(
    outlines: &mut Outlines,
    text: &[u8],
    name: Range<usize>,
    value: &Opening,
    syntax: Syntax,
    found: &mut Vec<Found>,
) {
    let (flag, rest) = (&text[name.clone()], &text[value.start..]);
    let is_true = head(rest, 4).eq_ignore_ascii_case(b"true");
    let mut siblings = || outlines.around(key_start(text, name.end));
    let is_value = |leaf: &&Leaf| leaf.keys.first().is_some_and(|key| listed(VALUES, key));
    let is_switch = is_true || matches!(rest, [b'f' | b'F' | b'[' | b'{', ..]);
    if !is_switch || !matches!(value.link, Link::Colon | Link::Equals | Link::Bare) {
        return;
    }
    if is_true && listed(FLAGS, flag) {
        siblings().iter().filter(is_value).for_each(|leaf| leaf.report_stated(text, syntax, found));
    } else if listed("httponly secure", flag) {
        // Only a cookie has these keys.
        for leaf in siblings().iter().filter(is_value) {
            leaf.report(text, syntax, Meaning::Cookie, Bar::Random, found);
        }
    } else if listed("sensitive_attributes sensitive_values before_sensitive after_sensitive", flag)
        && !matches!(rest, [b'[', b']', ..] | [b'{', b'}', ..] | [b'f', ..])
    {
        // Terraform lists the paths of a resource's secret attributes, or mirrors the resource with `true` for each.
        let leaves = siblings();
        let stated = leaves.iter().filter(|leaf| leaf.keys.first() == Some(&flag));
        let mut names: Vec<&[u8]> = stated
            .filter_map(|leaf| match &text[leaf.value.clone()] {
                b"true" => Some(leaf.keys.get(1).copied().unwrap_or_default()),
                name => Some(name).filter(|_| leaf.key() == b"value"),
            })
            .collect();
        names.sort_unstable();
        let is_listed = |leaf: &&Leaf| leaf.is_attribute(|key| is_true || names.binary_search(&key).is_ok());
        leaves.iter().filter(is_listed).for_each(|leaf| leaf.report_stated(text, syntax, found));
    }
}
