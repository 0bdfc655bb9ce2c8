//! What the broker needs to know of a value: whose token it is, and how a reply may spell it.

use bstr::ByteSlice;

use super::catalog::{self, Api, RULES};
use super::kind::Syntax;
use super::known;
use crate::secret::Secret;

impl Api {
    /// Returns the API that takes `value`, if the whole of it is a token of one.
    pub fn of(value: &[u8]) -> Option<&'static Self> {
        let length = |rule: &catalog::Rule| {
            let start = rule.starts.iter().find(|start| value.starts_with_str(start))?;
            let found = rule.find(value, 0..start.len(), Syntax::Config)?;
            (found.range == (0..value.len())).then_some(start.len())
        };
        // The longest prefix decides, so that a rule for `sk-` does not claim another provider's `sk-or-`.
        let matching = RULES.iter().filter_map(|rule| Some((length(rule)?, rule)));
        let api = matching.max_by_key(|(length, _)| *length)?.1.api.as_ref()?;
        (api.only.is_empty() || starts_with_any(value, &api.only)).then_some(api)
    }

    /// Whether `value` acts on real data and money. It is `None` if the provider's format does not tell.
    pub fn is_live(&self, value: &[u8]) -> Option<bool> {
        starts_with_any(value, &self.live).then_some(true).or(starts_with_any(value, &self.test).then_some(false))
    }

    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        RULES.iter().filter_map(|rule| rule.api.as_ref())
    }
}

fn starts_with_any(value: &[u8], starts: &[String]) -> bool {
    starts.iter().any(|start| value.starts_with_str(start))
}

/// Returns `value` as it is and in each common encoding of text. A value that could be guessed has no spellings, since
/// masking it would confirm a guess.
pub(crate) fn spellings(value: &[u8]) -> Vec<Secret> {
    let patterns = if known::is_strong(value) { known::patterns(value, true) } else { Vec::new() };
    patterns.iter().map(known::Pattern::bytes).filter(|bytes| !bytes.contains(&0)).map(Secret::new).collect()
}
