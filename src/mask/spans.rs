//! Lists of masked spans. A list is always sorted, and its spans never overlap.

use std::ops::Range;
use std::sync::Arc;

use crate::detect::{self, Span};

/// Writes placeholders over `bytes`, which start at `offset` in their file.
pub(super) fn overlay(spans: &[Span], offset: u64, bytes: &mut [u8]) {
    let end = offset + bytes.len() as u64;
    for span in &spans[overlapping(spans, offset..end)] {
        let (from, to) = (span.start.max(offset), span.end().min(end));
        bytes[(from - offset) as usize..(to - offset) as usize]
            .copy_from_slice(&span.placeholder[(from - span.start) as usize..(to - span.start) as usize]);
    }
}

/// The indices of the spans that reach into `range`.
pub(super) fn overlapping(spans: &[Span], range: Range<u64>) -> Range<usize> {
    let first = spans.partition_point(|span| span.end() <= range.start);
    first..first + spans[first..].partition_point(|span| span.start < range.end)
}

/// A span for bytes that must be masked although they are not one whole value.
pub(super) fn filler(range: Range<u64>, rule: Arc<str>) -> Span {
    let placeholder = detect::weak_placeholder((range.end - range.start) as usize, range.start);
    Span { start: range.start, placeholder, rule, strong: false, value_hash: 0 }
}
