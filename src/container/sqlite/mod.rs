//! Looks inside a SQLite database, its write-ahead log and its rollback journal.
//!
//! The SQLite library is of no use here. It shows only the rows that are live, while the bytes that would be served also
//! hold deleted rows and old versions of pages. It would also lock the files, and replay a log. So this module reads the
//! pages itself, and it trusts nothing in them: the file may be in the middle of a write.
//!
//! Every page is looked at, whether or not the database still uses it. What parses as a row is scanned cell by cell, with
//! the column's name before each cell. All other bytes are *leftovers*, and are scanned as binary data.

mod leftovers;
mod page;
mod pages;
mod schema;

use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use super::entry::Entry;
use super::format::{Format, Part};
use super::inspection::Inspection;
use super::outcome::{Checked, Withheld};
use super::source::Source;
use crate::text::shown_bytes;
use leftovers::Leftovers;
use page::{Cell, Page, Value};
use pages::Pages;
use schema::{Schema, Table};

pub(super) fn inspect(
    inspection: &Inspection,
    entry: &Entry,
    part: Part,
    source: Source,
    database: Option<Source>,
) -> Checked {
    let damaged = |_| inspection.damaged(entry);
    let pages = Pages::new(part, source, database).map_err(damaged)?;
    let schema = Schema::read(&pages);
    let mut reader = Reader {
        inspection,
        entry,
        pages: &pages,
        rows: entry.dir.join("rows.json"),
        leftovers: Leftovers::new(inspection, entry, pages.encoding),
        done: FxHashSet::default(),
    };
    for slot in pages.own() {
        if let Some(page) = Page::parse(&pages.read(slot).map_err(damaged)?, slot.number, pages.usable) {
            reader.done.insert(slot.offset);
            reader.page(&page, slot.offset, schema.table_of(slot.number))?;
        }
    }
    for slot in pages.own().filter(|slot| !reader.done.contains(&slot.offset)) {
        // A page that continues a long row starts with the number of the next one, which may lie inside a secret.
        reader.leftovers.extend(pages.read(slot).map_err(damaged)?.get(4..).unwrap_or_default())?;
    }
    reader.leftovers.finish()
}

struct Reader<'a> {
    inspection: &'a Inspection<'a>,
    entry: &'a Entry,
    pages: &'a Pages<'a>,
    /// Rows are scanned as a file of this name would be.
    rows: PathBuf,
    leftovers: Leftovers<'a>,
    /// The offsets of the pages that have been looked at.
    done: FxHashSet<u64>,
}

impl Reader<'_> {
    fn page(&mut self, page: &Page, offset: u64, table: Option<&Table>) -> Checked {
        let (mut text, mut unparsed) = (Vec::new(), page.bytes.to_vec());
        for cell in page.cells() {
            let budget = &self.inspection.budget;
            // A size that no row of this file can have comes from a page that is torn, or that is no page of rows.
            if cell.size <= self.pages.total_size()
                && budget.holding(cell.size, || self.row(&cell, offset, table, &mut text))?
            {
                unparsed[cell.place].fill(0);
            }
            if text.len() > 1 << 20 {
                self.check(&std::mem::take(&mut text), table)?;
            }
        }
        self.check(&text, table)?;
        self.leftovers.add(&unparsed[page.header_end..])
    }

    /// Appends a row to `text`, with a line for each cell. Returns whether all of it has parsed.
    fn row(&mut self, cell: &Cell, offset: u64, table: Option<&Table>, text: &mut Vec<u8>) -> Result<bool, Withheld> {
        let payload = self.pages.payload(cell, offset);
        self.inspection.budget.spend(payload.bytes.len() as u64)?;
        let Some(values) = page::record(&payload.bytes).filter(|_| payload.bytes.len() as u64 == cell.size) else {
            return Ok(false);
        };
        self.done.extend(payload.own_pages);
        self.leftovers.add(&payload.slack)?;
        let mut previous = Vec::new();
        for (index, value) in values.into_iter().enumerate() {
            let bytes = match value {
                Value::Text(bytes) => self.pages.encoding.decoded(bytes),
                Value::Blob(bytes) => bytes.into(),
                Value::Other(_) => continue,
            };
            let column = table.and_then(|table| table.columns.get(index)).map_or(&[][..], Vec::as_slice);
            if Format::of(Path::new(""), &bytes).is_some() {
                self.inspection.file(self.entry.child(column), &mut &*bytes)?;
                continue;
            }
            if bytes.iter().any(|&byte| byte < b' ' || byte == b'"') {
                text.extend([&bytes[..], b"\n"].concat());
                continue;
            }
            // In a table of settings, a value's name is in the cell before it.
            let is_setting = column.to_ascii_lowercase().ends_with(b"value") && (1..=64).contains(&previous.len());
            let name = if is_setting { &previous[..] } else { column };
            text.extend([b"\"", name, b"\": \"", &bytes, b"\"\n"].concat());
            previous = bytes.into_owned();
        }
        Ok(true)
    }

    fn check(&self, text: &[u8], table: Option<&Table>) -> Checked {
        let rules = self.inspection.rules;
        let Some(span) = rules.engine.scan(&self.rows, text).into_iter().next() else { return Ok(()) };
        let place = match table {
            Some(table) => format!("the table `{}`", shown_bytes(&rules.engine.mask(&table.name))),
            None => "an index or an old row".into(),
        };
        Err(self.entry.withheld(rules, span.rule, &format!("holds a secret in {place}")))
    }
}
