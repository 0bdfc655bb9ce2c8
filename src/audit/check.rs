//! Checks the hash chain for `veilfs audit --check`, from the oldest line that is kept to the newest.

use serde::Serialize;

use super::chain::{self, Link, ORIGIN};
use super::read::Reader;
use crate::error::Result;

const MAX_PLACES: usize = 20;

#[derive(Default, Serialize)]
pub(crate) struct Check {
    pub intact: bool,
    pub events: usize,
    /// The last line's hash. It depends on every line before it.
    pub head: Option<String>,
    /// Whether the oldest line follows one that is no longer there.
    pub older_events_gone: bool,
    /// Whether the hash that was asked for is in the chain.
    pub anchor_found: Option<bool>,
    /// The events whose hash does not follow from the event before.
    pub breaks: Places,
    /// The lines that hold no event. The chain skips them.
    pub torn: Places,
}

#[derive(Default, Serialize)]
pub(crate) struct Places {
    pub count: usize,
    /// The first few of these places, each as `file:line`.
    pub first: Vec<String>,
}

impl Places {
    fn add(&mut self, place: impl FnOnce() -> String) {
        self.count += 1;
        if self.first.len() < MAX_PLACES {
            self.first.push(place());
        }
    }
}

impl Check {
    /// Checks the whole log. `anchor` is a hash that the user noted earlier, which must still be in the chain.
    pub fn of(reader: &mut Reader, anchor: Option<Link>) -> Result<Self> {
        let mut check = Self { anchor_found: anchor.map(|_| false), ..Self::default() };
        let mut head = None;
        while let Some(line) = reader.next()? {
            let Some((body, hash)) = chain::unseal(line.text) else {
                // An event without a hash still shows up in listings, so it counts as a break and not as a torn line.
                let places = if line.record()?.is_some() { &mut check.breaks } else { &mut check.torn };
                places.add(|| line.place());
                continue;
            };
            let before = head.or_else(|| chain::stated_before(body)).unwrap_or(ORIGIN);
            check.older_events_gone |= head.is_none() && before != ORIGIN;
            if chain::link(&before, body) != hash {
                line.record()?;
                check.breaks.add(|| line.place());
            }
            if anchor == Some(hash) {
                check.anchor_found = Some(true);
            }
            check.events += 1;
            head = Some(hash);
        }
        check.head = head.map(hex::encode);
        check.intact = check.breaks.count == 0 && check.anchor_found != Some(false);
        Ok(check)
    }
}
