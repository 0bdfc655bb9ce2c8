//! Every JSON output still has the fields that a release printed, with the same types and the same fixed words.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::common::Shop;
use crate::upgrade::{after_each_release, values};

crate::as_both_users!(every_output_keeps_its_fields);

/// The fields whose values are fixed words or numbers, which scripts compare.
const FIXED: [&str; 9] = ["v", "version", "action", "verdict", "kind", "decisions", "mode", "probe", "check"];

/// What one field holds, over all the objects that have it.
#[derive(Debug, Default)]
struct Field {
    /// Null is left out, since whether an optional field is set can depend on the machine.
    types: BTreeSet<&'static str>,
    words: BTreeSet<String>,
}

/// Adds the fields of `value`, by paths such as `.findings[].rule`.
fn collect(path: &str, value: &Value, fields: &mut BTreeMap<String, Field>) {
    let field = fields.entry(path.to_owned()).or_default();
    field.types.extend(match value {
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(_) => Some("string"),
        Value::Array(_) => Some("array"),
        Value::Object(_) => Some("object"),
    });
    let name = path.trim_end_matches("[]").rsplit('.').next().unwrap();
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect(&format!("{path}[]"), item, fields)),
        Value::Object(members) => members.iter().for_each(|(key, it)| collect(&format!("{path}.{key}"), it, fields)),
        _ => field.words.extend(FIXED.contains(&name).then(|| value.to_string())),
    }
}

fn fields(outputs: &[Value]) -> BTreeMap<String, Field> {
    let mut fields = BTreeMap::new();
    outputs.iter().for_each(|output| collect("", output, &mut fields));
    fields
}

fn every_output_keeps_its_fields(shop: &mut Shop) {
    after_each_release(shop, |upgrade| {
        upgrade.user("write_json ../json").ok();
        // `audit --json` prints lines as they are stored, so only a new log shows the fields that are written today.
        let attempts = "cat .env app.yml conf/prod/key; rm veilfs.toml; true";
        upgrade.user(&format!("veilfs run --audit-log ~/log/new -- sh -c '{attempts}'")).ok();
        upgrade.user("veilfs audit --audit-log ~/log/new --json > ../json/audit.json").ok();

        for (name, printed) in &upgrade.printed {
            let old = fields(printed);
            let new = fields(&values(&upgrade.user(&format!("cat ../json/{name}")).ok()));
            assert!(old.len() > 3, "{name} has too few fields to be a real output");
            for (path, was) in old {
                let Some(is) = new.get(&path) else {
                    // A list of sentences, such as the notes of `verify`, may be empty.
                    let is_prose = path.ends_with("[]") && was.types.contains("string") && was.words.is_empty();
                    assert!(is_prose, "{name} has lost {path}");
                    continue;
                };
                let same_type = was.types.is_empty() || is.types.is_subset(&was.types);
                assert!(same_type && is.words.is_superset(&was.words), "{path} of {name} was {was:?} and is {is:?}");
            }
        }
    });
}
