//! The state of one inspection, which the readers of all formats share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use super::entry::{Entry, Inspector};
use super::limits::Budget;
use super::outcome::{Checked, Withheld};
use crate::detect::Span;

/// Judges a file that has come out of a container, and opens it if it is one itself.
type Judge = fn(&Inspection, Entry, &mut dyn Read) -> Checked;

pub(super) struct Inspection<'a> {
    pub rules: Inspector<'a>,
    pub budget: Budget,
    /// The first format that was met and is not looked into.
    pub unopened: Cell<Option<&'static str>>,
    /// The rule of each finding of the plain scan outside the entries that have been judged, by offset.
    plain: RefCell<BTreeMap<u64, Arc<str>>>,
    judge: Judge,
}

impl<'a> Inspection<'a> {
    /// Begins on a container of `size` bytes, in which a plain scan has found `spans`.
    pub fn new(rules: Inspector<'a>, size: u64, spans: &[Span], judge: Judge) -> Self {
        let plain = RefCell::new(spans.iter().map(|span| (span.start, span.rule.clone())).collect());
        Self { rules, budget: Budget::for_size(size), unopened: Cell::new(None), plain, judge }
    }

    /// A reader calls this with each file that it finds.
    pub fn file(&self, entry: Entry, content: &mut dyn Read) -> Checked {
        (self.judge)(self, entry, content)
    }

    pub fn first_plain_finding(&self) -> Option<Arc<str>> {
        self.plain.borrow().values().next().cloned()
    }

    /// Learns that the bytes of `archive` in `range` are an entry that has been judged by the rules for its own name.
    pub fn note_judged(&self, archive: &Entry, range: Range<u64>) {
        let mut plain = self.plain.borrow_mut();
        while let Some((&start, _)) = plain.range(range.clone()).next().filter(|_| archive.depth == 0) {
            plain.remove(&start);
        }
    }

    pub fn note_unopened(&self, format: &'static str) {
        self.unopened.set(self.unopened.get().or(Some(format)));
    }

    /// The reason to give when `entry` fails to decode. The decoder's own words are left out, since they may quote it.
    pub fn damaged(&self, entry: &Entry) -> Withheld {
        let damaged = || {
            entry.withheld(self.rules, "container-damaged", "is damaged, unfinished or of a kind that cannot be read")
        };
        self.budget.check(0).err().unwrap_or_else(damaged)
    }
}
