//! Defines the finding that each detector reports, and merges findings that overlap.

use std::ops::Range;
use std::sync::Arc;

use super::{KNOWN_RULE, texture};

/// Which placeholder a finding gets, from the least specific to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    /// The placeholder does not depend on the value, because the value could be guessed.
    Weak,
    /// As `Weak`, but the value is a bare number, so the placeholder brings its own quotes.
    Number,
    /// The placeholder holds a keyed hash of the value. The first `prefix` bytes are a literal of the rule, and stay
    /// readable.
    Strong { prefix: usize },
    /// A line of a key block, with a hash of the whole key and the line's index.
    Line([u8; 32]),
}

#[derive(Clone, Debug)]
pub(super) struct Found {
    pub range: Range<usize>,
    pub rule: Arc<str>,
    pub form: Form,
}

impl Found {
    pub fn new(range: Range<usize>, rule: impl Into<Arc<str>>, form: Form) -> Self {
        Self { range, rule: rule.into(), form }
    }

    /// Returns a finding that is strong if the value is too random to guess, and weak otherwise.
    pub fn by_value(text: &[u8], range: Range<usize>, rule: impl Into<Arc<str>>) -> Self {
        let form = if texture::is_strong(&text[range.clone()]) { Form::Strong { prefix: 0 } } else { Form::Weak };
        Self::new(range, rule, form)
    }

    pub fn is_strong(&self) -> bool {
        self.form >= Form::Strong { prefix: 0 }
    }
}

/// Sorts findings and joins those that overlap.
pub(super) fn merge(found: &mut Vec<Found>) {
    let rank = |one: &Found| (one.range.end, one.form, *one.rule == *KNOWN_RULE);
    found.sort_by(|a, b| a.range.start.cmp(&b.range.start).then_with(|| (rank(b), &b.rule).cmp(&(rank(a), &a.rule))));
    found.dedup_by(|next, kept| {
        let overlaps = next.range.start < kept.range.end;
        if overlaps && next.range.end > kept.range.end {
            kept.range.end = next.range.end;
            kept.form = kept.form.min(next.form).min(Form::Strong { prefix: 0 });
        }
        overlaps
    });
}
