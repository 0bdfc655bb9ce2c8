//! Fills in the references in a dotenv file's values, such as `${DB_USER}` and `${PORT:-3000}`.
//!
//! This follows what most dotenv libraries do. They disagree about `$NAME` with no braces, and a password often has a `$`
//! in it. So that form is a reference only if an earlier entry of the file has that name.

use std::collections::HashMap;

use bstr::ByteSlice;

use super::super::texture::run;
use super::{Item, parse, unescaped};
use crate::secret::Secret;

/// A value stops growing at this length, which is already too long for a variable.
const MAX_LENGTH: usize = 256 << 10;
const MAX_DEPTH: usize = 16;

/// Returns the entries of a file with their references filled in: from earlier entries, and else from `environment`.
pub(crate) fn expanded(text: &[u8], environment: &dyn Fn(&str) -> Option<Secret>) -> Vec<Item> {
    let mut items = parse(text);
    let mut scope = Scope { earlier: HashMap::new(), environment };
    for item in &mut items {
        let (Some(key), Some(value)) = (&item.key, &mut item.value) else { continue };
        let (written, quote) = (&text[item.written.clone()], text[..item.written.start].last_byte());
        if written.contains(&b'$') && !matches!(quote, Some(b'\'' | b'`')) {
            *value = Secret::new(scope.fill(written, quote == Some(b'"'), 0));
        }
        scope.earlier.insert(key.clone(), value.clone());
    }
    items
}

struct Scope<'a> {
    earlier: HashMap<String, Secret>,
    environment: &'a dyn Fn(&str) -> Option<Secret>,
}

fn name_at(text: &[u8]) -> &str {
    text[..run(text, |byte| byte.is_ascii_alphanumeric() || byte == b'_')].to_str().unwrap_or_default()
}

impl Scope<'_> {
    fn fill(&self, text: &[u8], has_escapes: bool, depth: usize) -> Vec<u8> {
        let literal = |part: &[u8]| if has_escapes { unescaped(part) } else { part.replace("\\$", "$") };
        let (mut value, mut start, mut at) = (Vec::new(), 0, 0);
        while at < text.len() && value.len() < MAX_LENGTH {
            let reference = text[at..].strip_prefix(b"$").and_then(|rest| self.reference(rest, has_escapes, depth));
            match reference {
                Some((filled, length)) => {
                    value.extend(literal(&text[start..at]).into_iter().chain(filled));
                    at += 1 + length;
                    start = at;
                }
                None => at += if text[at] == b'\\' { 2 } else { 1 },
            }
        }
        value.extend(literal(&text[start..]));
        value
    }

    /// If `text`, which follows a `$`, starts with a reference, returns its value and its length.
    fn reference(&self, text: &[u8], has_escapes: bool, depth: usize) -> Option<(Vec<u8>, usize)> {
        let Some(inner) = text.strip_prefix(b"{") else {
            let name = name_at(text);
            return Some((self.earlier.get(name)?.expose().into(), name.len()));
        };
        let name = Some(name_at(inner)).filter(|name| !name.is_empty() && depth < MAX_DEPTH)?;
        let mut open = 1;
        let length = inner.iter().take(4096).position(|byte| {
            open += i32::from(*byte == b'{') - i32::from(*byte == b'}');
            open == 0
        })?;
        let set = self.earlier.get(name).cloned().or_else(|| (self.environment)(name)).map(|it| it.expose().to_vec());
        // With a colon, an empty value counts as none.
        let (set, operation) = match &inner[name.len()..length] {
            [b':', operation @ ..] if !operation.is_empty() => (set.filter(|value| !value.is_empty()), operation),
            operation => (set, operation),
        };
        let value = match (operation, set) {
            ([] | [b'-' | b'?', ..], Some(value)) => value,
            ([b'-', other @ ..], None) | ([b'+', other @ ..], Some(_)) => self.fill(other, has_escapes, depth + 1),
            ([] | [b'+' | b'?', ..], None) => Vec::new(),
            _ => return None,
        };
        Some((value, length + 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(written: &str) -> String {
        let text = format!("A=one\r\nEMPTY=\r\nB=${{A}}!\r\nLAST={written}\r\nLATER=x\r\n");
        let items = expanded(text.as_bytes(), &|name| ["A", "OUTSIDE"].contains(&name).then(|| Secret::new("env")));
        items[3].value.as_ref().unwrap().expose().to_str_lossy().into()
    }

    #[test]
    fn references_are_filled_in() {
        for (written, expected) in [
            ("${A}_${B}/$A.$B", "one_one!/one.one!"),
            ("\"${A}\\n${OUTSIDE}${LATER}\"", "one\nenv"),
            ("${NONE:-${A}} ${EMPTY:-d} ${EMPTY-d}. ${A:+on}${NONE:+off} ${A:?set it}", "one d . on one"),
        ] {
            assert_eq!(value(written), expected);
        }
    }

    #[test]
    fn a_dollar_that_is_no_reference_stays() {
        for (written, expected) in [("'${A}'", "${A}"), ("\\${A}", "${A}"), ("\"\\$A\\\\$A\"", "$A\\one")] {
            assert_eq!(value(written), expected);
        }
        for written in ["pa$$word$", "$2b$12$abc", "${A", "${}", "${A%x}", "$OUTSIDE", "$(date)"] {
            assert_eq!(value(written), written);
        }
    }

    #[test]
    fn a_value_that_doubles_itself_stops_growing() {
        let items = expanded(format!("A=x\n{}", "A=${A}${A}\n".repeat(64)).as_bytes(), &|_| None);
        assert!(items[64].value.as_ref().unwrap().expose().len() <= 2 * MAX_LENGTH);
    }
}
