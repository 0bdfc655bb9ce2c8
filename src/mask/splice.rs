//! Works out what a write to a file with stored values does to its real bytes, before anything is changed.
//!
//! The write is applied to the view's bytes around it. Each intact placeholder that it touches becomes its value, and
//! what remains of a damaged one becomes plain text.

use std::ops::Range;

use super::open_file::OpenFile;
use super::restorable::AROUND;
use super::saved::{Effect, Placed, Saved, is_placed};
use super::spans::{overlapping, overlay};
use crate::backing::{self, Errno};
use crate::detect::Span;
use crate::fault::{Answer, Fault};
use crate::secret::Secret;

/// What becomes of the placeholders in written data.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placeholders {
    Restored,
    Literal,
}

pub(super) struct Splice {
    /// The real bytes that change. They can begin before the write and end after it.
    pub changed: Range<u64>,
    /// Those bytes as they were, as far as the file reached, and as they will be.
    pub old: Secret,
    pub new: Vec<u8>,
    pub effect: Effect,
}

impl Saved {
    /// Plans to write `data` at `offset` of a file that is `size` long and has the masked `spans`.
    pub(super) fn plan(
        &self,
        file: &OpenFile,
        (spans, size): (&[Span], u64),
        (offset, data): (u64, &[u8]),
        placeholders: Placeholders,
    ) -> Answer<Splice> {
        let (restorable, end) = (&self.restorable, offset + data.len() as u64);
        // There is room for a placeholder that the write touches, a span that this one touches, and their surroundings.
        let margin = 4 * restorable.reach();
        let window = offset.saturating_sub(margin)..(end + margin).min(size.max(end));
        let index = |at: u64| (at - window.start) as usize;
        let mut real = backing::read_range(file.fd, window.clone())?;
        real.resize(index(window.end), 0);
        let mut view = real.clone();
        overlay(spans, window.start, &mut view);
        view[index(offset)..index(end)].copy_from_slice(data);

        let end_of = |(start, value): &Placed| start + value.placeholder.len() as u64;
        let found = restorable.placeholders_in(&view).map(|(at, value)| (window.start + at as u64, value.clone()));
        let is_restored = |it: &Placed| placeholders == Placeholders::Restored && it.0 < end && end_of(it) > offset;
        let restored: Vec<Placed> = found.filter(is_restored).collect();
        let mut changed = restored.first().map_or(offset, |first| first.0.min(offset))
            ..restored.last().map_or(end, |last| end_of(last).max(end));
        let dropped = overlapping(spans, changed.clone());
        for span in &spans[dropped.clone()] {
            changed = changed.start.min(span.start)..changed.end.max(span.end());
        }
        if changed.start < window.start || changed.end > window.end {
            return Err(Fault::new(Errno::BUSY, "another process has just cut the file short"));
        }
        let place = index(changed.start)..index(changed.end);
        let old = Secret::new(&real[place.start..index(changed.end.min(size).max(changed.start))]);
        real[place.clone()].copy_from_slice(&view[place.clone()]);
        for found in &restored {
            real[index(found.0)..index(end_of(found))].copy_from_slice(found.1.secret.expose());
        }

        let starts = changed.start.saturating_sub(restorable.reach())..changed.end + AROUND as u64;
        let is_masked =
            |start, length| is_placed(if changed.contains(&start) { &restored } else { &self.placed }, start, length);
        let occurrences = self.occurrences_after(file, (&real, window.start), starts, is_masked);
        Ok(Splice { changed, old, new: real[place].to_vec(), effect: Effect { dropped, restored, occurrences } })
    }
}
