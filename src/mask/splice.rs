//! Works out what a write to a file with stored values does to its real bytes, before anything is changed.
//!
//! The write is applied to the view's bytes around it. Each intact placeholder that it touches becomes its value, and
//! what remains of a damaged one becomes plain text.

use std::ops::Range;

use super::checked::CheckedBytes;
use super::restorable::AROUND;
use super::saved::{Effect, Placed, Placeholders, Saved, placed_at};
use super::spans::{overlapping, overlay};
use crate::fault::Answer;
use crate::secret::Secret;

pub(super) struct Splice {
    /// The real bytes that change. They can begin before the write and end after it.
    pub changed: Range<u64>,
    /// Those bytes as they were, as far as the file reached, and as they will be.
    pub old: Secret,
    pub new: Vec<u8>,
    pub effect: Effect,
}

impl Saved {
    /// Plans to write `data` at `offset`.
    pub(super) fn plan(
        &self,
        bytes: &CheckedBytes,
        offset: u64,
        data: &[u8],
        placeholders: Placeholders,
    ) -> Answer<Splice> {
        let CheckedBytes { file, spans, size, .. } = *bytes;
        let (restorable, end) = (&self.restorable, offset + data.len() as u64);
        // There is room for a placeholder that the write touches, a span that this one touches, and their surroundings.
        let margin = 4 * restorable.reach();
        let window = offset.saturating_sub(margin)..(end + margin).min(size.max(end));
        let index = |at: u64| (at - window.start) as usize;
        let mut real = bytes.real(window.clone())?;
        real.resize(index(window.end), 0);
        let mut view = real.clone();
        overlay(spans, window.start, &mut view);
        view[index(offset)..index(end)].copy_from_slice(data);

        let end_of = |(start, value): &Placed| start + value.placeholder.len() as u64;
        let found = restorable.sightings(&view, window.start).filter(|found| self.exceptions.allow(found));
        let found = found.map(|found| (found.start, found.value));
        let is_restored = |it: &Placed| placeholders == Placeholders::Restored && it.0 < end && end_of(it) > offset;
        let restored: Vec<Placed> = found.filter(is_restored).collect();
        let mut changed = restored.first().map_or(offset, |first| first.0.min(offset))
            ..restored.last().map_or(end, |last| end_of(last).max(end));
        let dropped = overlapping(spans, changed.clone());
        for span in &spans[dropped.clone()] {
            changed = changed.start.min(span.start)..changed.end.max(span.end());
        }
        let place = index(changed.start)..index(changed.end);
        let old = Secret::new(&real[place.start..index(changed.end.min(size).max(changed.start))]);
        real[place.clone()].copy_from_slice(&view[place.clone()]);
        for found in &restored {
            real[index(found.0)..index(end_of(found))].copy_from_slice(found.1.secret.expose());
        }

        let starts = changed.start.saturating_sub(restorable.reach())..changed.end + AROUND as u64;
        let masked_as =
            |start, length| placed_at(if changed.contains(&start) { &restored } else { &self.placed }, start, length);
        let occurrences = self.occurrences_in(file, (&real, window.start), starts, masked_as);
        Ok(Splice { changed, old, new: real[place].to_vec(), effect: Effect { dropped, restored, occurrences } })
    }
}
