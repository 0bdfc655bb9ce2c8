//! Prints aligned columns on a terminal, and lists events in them.

use std::fmt::Write;

use super::local;
use crate::audit::Record;
use crate::text::shown;

/// A column is padded to at most this width. A longer cell shifts the rest of its own row, and no other row.
const MAX_PADDED: usize = 40;
const MIN_LAST: usize = 24;
/// How many rows are held back to find the columns' widths.
const BATCH_ROWS: usize = 1000;

/// A table with `N` columns. It escapes each cell, since anyone who can write to a log may have put terminal codes in
/// it.
pub(super) struct Table<const N: usize> {
    widths: [usize; N],
    rows: Vec<[String; N]>,
    heading: Option<[&'static str; N]>,
    /// The terminal's width, to which the last column is cut.
    screen: Option<usize>,
}

impl<const N: usize> Table<N> {
    pub fn new(heading: [&'static str; N], screen: Option<usize>) -> Self {
        Self { widths: [0; N], rows: Vec::new(), heading: Some(heading), screen }
    }

    pub fn push(&mut self, row: [&str; N]) {
        let heading = self.heading.take();
        for row in heading.into_iter().chain([row]) {
            let row = row.map(shown);
            for (width, cell) in self.widths.iter_mut().zip(&row) {
                *width = cell.chars().count().min(MAX_PADDED).max(*width);
            }
            self.rows.push(row);
        }
    }

    /// The rows pushed since the last call.
    pub fn take(&mut self) -> String {
        let mut text = String::new();
        for row in self.rows.drain(..) {
            let Some((last, padded)) = row.split_last() else { continue };
            let start = text.len();
            for (cell, width) in padded.iter().zip(self.widths) {
                let _ = write!(text, "{cell:width$}  ");
            }
            let room = self.screen.map(|screen| screen.saturating_sub(text[start..].chars().count()).max(MIN_LAST));
            let _ = match room {
                Some(room) if last.chars().count() > room => writeln!(text, "{last:.*}…", room - 1),
                _ => writeln!(text, "{last}"),
            };
        }
        text
    }
}

/// A table with one row for each event.
pub(crate) struct Listing(Table<8>);

impl Listing {
    pub fn new(screen: Option<usize>) -> Self {
        Self(Table::new(["TIME", "ACTION", "OP", "PATH", "RULE", "COUNT", "PID", "COMMAND"], screen))
    }

    /// Returns text to print once a batch of rows is ready.
    pub fn add(&mut self, record: &Record<'_>) -> Option<String> {
        let Record { time, action, op, path, rule, count, pid, command, .. } = record;
        let pid = if *pid == 0 { "-".to_owned() } else { pid.to_string() };
        self.0.push([&local(*time), action.name(), op, path, rule, &count.to_string(), &pid, command]);
        (self.0.rows.len() >= BATCH_ROWS).then(|| self.take())
    }

    /// The rows not yet printed.
    pub fn take(&mut self) -> String {
        self.0.take()
    }
}
