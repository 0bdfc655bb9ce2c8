//! Finds the values in a table's column whose header suggests a secret, such as `password`.
//!
//! A table is a CSV file or its like, a table in Markdown or in a database client's output, or the rows of an SQL
//! `INSERT` or `COPY`. It can be of any length, so [`Tables`] remembers it from one block of a file to the next.

use std::ops::Range;

use bstr::ByteSlice;

use super::found::Found;
use super::names::{self, Meaning};
use super::texture::{BOM, head, is_blank, is_quote, is_random, last_line, run, run_back, tail};
use super::value::{self, Bar};

const SEPARATORS: [u8; 4] = *b"|\t;,";
const MAX_HEADER: usize = 4096;
/// The longest quoted cell that is read as one.
const MAX_CELL: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    /// Each row is a line, and this byte separates its cells.
    Lines(u8),
    /// Each row is in parentheses, and this many are open.
    Sql(usize),
}

#[derive(Clone)]
struct Table {
    rows: Rows,
    columns: Vec<Option<(Meaning, Bar)>>,
    /// The column of the next cell.
    column: usize,
}

/// Reads the tables of one file.
#[derive(Clone, Default)]
pub(super) struct Tables {
    /// Whether the file is one table, as its name says. Then any row counts, however many cells it has.
    is_whole_file: bool,
    open: Option<Table>,
    /// How far the text has been read.
    at: usize,
}

fn unquoted(cell: &[u8]) -> &[u8] {
    cell.trim_with(|c| " \t\r\"'`[]*\u{feff}".contains(c))
}

fn filled_cells(line: &[u8], separator: u8) -> usize {
    line.split(|&byte| byte == separator).filter(|cell| !unquoted(cell).is_empty()).count()
}

/// Returns what each of the headers in `line` says of its column, unless one of them is no header.
fn columns(line: &[u8], separator: u8, bar: Bar) -> Option<Vec<Option<(Meaning, Bar)>>> {
    let column = |cell| {
        let name = unquoted(cell);
        let is_header = bar == Bar::Any || name.len() <= 64 && name.find_byteset(b"=:{").is_none() && !is_random(name);
        // A column named `pass` or `secret` may as well hold counts or categories.
        let bar = if name.len() < "password".len() && !name.eq_ignore_ascii_case(b"pwd") { Bar::Numbered } else { bar };
        let meaning = names::meaning(name).filter(|_| name.fields().count() <= 4);
        is_header.then_some(meaning.map(|meaning| (meaning, bar)))
    };
    line.split(|&byte| byte == separator)
        .map(column)
        .collect::<Option<Vec<_>>>()
        .filter(|all| all.iter().any(Option::is_some))
}

/// If `at` is in the list of columns of an SQL statement, returns the table and where its rows start.
fn sql_header(text: &[u8], at: usize) -> Option<(Table, usize)> {
    let in_list = |byte: u8| byte.is_ascii_alphanumeric() || byte.is_ascii_whitespace() || b"_,\"`[]".contains(&byte);
    let list = at - run_back(tail(&text[..at], 1024), in_list)..at + run(head(&text[at..], 1024), in_list);
    let after = text[list.end..].strip_prefix(b")").filter(|_| text[..list.start].ends_with(b"("))?;
    let words = head(after, 64).trim_ascii_start().to_ascii_lowercase();
    let (rows, keyword) = match () {
        () if words.starts_with(b"values") => (Rows::Sql(0), "values".len()),
        () if words.starts_with(b"from stdin;") => (Rows::Lines(b'\t'), "from stdin;".len()),
        () => return None,
    };
    let start = list.end + 1 + head(after, 64).len() - words.len() + keyword;
    Some((Table { rows, columns: columns(&text[list], b',', Bar::Numbered)?, column: 0 }, start))
}

/// The length of the string that `rest` starts with, between its quotes. A doubled quote does not end it.
fn string_len(rest: &[u8], escape: u8) -> Option<usize> {
    let (rest, mut at) = (head(rest, MAX_CELL), 1);
    loop {
        at += memchr::memchr2(rest[0], escape, rest.get(at..)?)?;
        if rest[at] == rest[0] && rest.get(at + 1) != Some(&rest[0]) {
            return Some(at - 1);
        }
        at += 2;
    }
}

impl Table {
    fn report(&self, text: &[u8], cell: Range<usize>, found: &mut Vec<Found>) {
        if let Some(&Some((meaning, bar))) = self.columns.get(self.column)
            && !text[cell.clone()].contains(&b'\n')
        {
            value::report(text, cell, meaning, bar, found);
        }
    }

    /// Reads the cell at `at`, and returns where it ends.
    fn cell(&self, text: &[u8], at: usize, separator: u8, found: &mut Vec<Found>) -> usize {
        let is_padding = |byte| is_blank(byte) && byte != separator;
        let is_end = |byte| byte == separator || byte == b'\n' || byte == b'\r';
        let start = at + run(&text[at..], is_padding);
        let quote = text.get(start).filter(|&&byte| is_quote(byte));
        if let Some(len) = quote.and_then(|&quote| string_len(&text[start..], quote)) {
            let end = start + len + 2 + run(&text[start + len + 2..], is_padding);
            if text.get(end).is_none_or(|&byte| is_end(byte)) {
                self.report(text, start + 1..start + 1 + len, found);
                return end;
            }
        }
        let end = start + run(&text[start..], |byte| !is_end(byte));
        self.report(text, start..end - run_back(&text[start..end], is_padding), found);
        end
    }

    /// Reads the next part of an SQL statement's rows. Returns where that ends, or `None` if the rows do.
    fn sql(&mut self, text: &[u8], at: usize, depth: usize, found: &mut Vec<Found>) -> Option<usize> {
        match text[at] {
            b'(' => self.rows = Rows::Sql(depth + 1),
            b')' => self.rows = Rows::Sql(depth.checked_sub(1)?),
            b',' if depth <= 1 => self.column = depth * (self.column + 1),
            b'\'' if depth > 0 => {
                let len = string_len(&text[at..], b'\\')?;
                self.report(text, at + 1..at + 1 + len, found);
                return Some(at + len + 2);
            }
            byte if byte == b';' || depth == 0 && !byte.is_ascii_whitespace() => return None,
            _ => {}
        }
        Some(at + 1)
    }
}

impl Tables {
    pub fn new(is_whole_file: bool) -> Self {
        Self { is_whole_file, ..Self::default() }
    }

    /// Takes note that the text now starts `by` bytes later.
    pub fn shift(&mut self, by: usize) {
        self.at = self.at.saturating_sub(by);
    }

    /// Starts a table if the name that ends at `name_end` is a column's header, and reads it up to `limit`.
    pub fn try_header(&mut self, text: &[u8], name_end: usize, limit: usize, found: &mut Vec<Found>) {
        let rest = head(&text[name_end..], 32);
        let next = rest.get(run(rest, |byte| byte.is_ascii_alphanumeric() || b" \"'`]*".contains(&byte)));
        let ends_cell = next.is_some_and(|byte| SEPARATORS.contains(byte) || b"\r\n()".contains(byte));
        if name_end < self.at || self.open.is_some() || !ends_cell {
            return;
        }
        let start = name_end - last_line(&text[..name_end], MAX_HEADER).len();
        let line = start..name_end + run(head(&text[name_end..], MAX_HEADER), |byte| byte != b'\n' && byte != b'\r');
        self.at = line.end;
        if let Some((table, rows)) = sql_header(text, name_end).or_else(|| self.line_header(text, line)) {
            (self.open, self.at) = (Some(table), rows);
            self.read(text, limit, found);
        }
    }

    fn line_header(&self, text: &[u8], range: Range<usize>) -> Option<(Table, usize)> {
        let line = text[range.clone()].strip_prefix(BOM).unwrap_or(&text[range.clone()]);
        let separator = SEPARATORS.into_iter().max_by_key(|&byte| memchr::memchr_iter(byte, line).count())?;
        let count = filled_cells(line, separator);
        // A row that follows a row as full as itself is no header. A title may stand above a header.
        let above = tail(&text[..range.start], MAX_HEADER).lines().next_back().unwrap_or_default();
        let has_columns = |line| SEPARATORS.into_iter().any(|separator| filled_cells(line, separator) > 1);
        let is_title = || head(&text[range.end..], 1024).lines().take(5).any(has_columns);
        if filled_cells(above, separator) >= count || count < 2 && (!self.is_whole_file || is_title()) {
            return None;
        }
        let columns = columns(line, separator, if self.is_whole_file { Bar::Any } else { Bar::Numbered })?;
        Some((Table { rows: Rows::Lines(separator), columns, column: 0 }, range.end))
    }

    /// Reads the open table, if there is one, until it ends or the next cell starts after `limit`.
    pub fn read(&mut self, text: &[u8], limit: usize, found: &mut Vec<Found>) {
        // Where the current row starts in the text, and where its findings start.
        let mut row = (self.at, found.len());
        while let Some(table) = self.open.as_mut().filter(|_| self.at < limit.min(text.len())) {
            let separator = match table.rows {
                Rows::Lines(separator) => separator,
                Rows::Sql(depth) => {
                    match table.sql(text, self.at, depth, found) {
                        Some(at) => self.at = at,
                        None => self.open = None,
                    }
                    continue;
                }
            };
            let end = table.cell(text, self.at, separator, found);
            self.at = text.len().min(end + 1);
            table.column += 1;
            if text.get(end) == Some(&separator) && self.at < text.len() || end == text.len() {
                continue;
            }
            // An empty row is the rest of a line's end, or else a blank line.
            let is_ruler = || match &text[row.0..end] {
                [] => !text[..end].ends_with(b"\n"),
                line => line.iter().all(|byte| b"-+=|: ".contains(byte)),
            };
            if !self.is_whole_file && table.column != table.columns.len() && self.at < text.len() && !is_ruler() {
                found.truncate(row.1);
                (self.open, self.at) = (None, row.0);
                return;
            }
            (table.column, row) = (0, (self.at, found.len()));
        }
    }
}
