//! Parses one page of rows, and one row. The layout is that of <https://sqlite.org/fileformat.html>.

use std::ops::Range;

const INDEX_BRANCH: u8 = 2;
const TABLE_BRANCH: u8 = 5;
const INDEX_LEAF: u8 = 10;
const TABLE_LEAF: u8 = 13;
/// The first page begins with the header of the database.
const DATABASE_HEADER: usize = 100;
/// A row has at most 32,767 columns, and its header describes each in at most three bytes on average.
const MAX_ROW_HEADER: u64 = 98_307;

/// The big-endian number in the `length` bytes at `at`.
pub(super) fn number(bytes: &[u8], at: usize, length: usize) -> Option<u32> {
    Some(bytes.get(at..at + length)?.iter().fold(0, |number, &byte| number << 8 | u32::from(byte)))
}

/// Takes a number of variable length off the start of `bytes`.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        value = value << 7 | u64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value << 8 | u64::from(*bytes.split_off_first()?))
}

/// A page of a table or an index.
pub(super) struct Page<'a> {
    pub bytes: &'a [u8],
    /// Where the header and the list of cells end.
    pub header_end: usize,
    kind: u8,
    header: usize,
    pointers: &'a [u8],
    usable: usize,
}

/// One row, or the part of it that lies in its page.
pub(super) struct Cell<'a> {
    pub place: Range<usize>,
    /// The size of the whole row.
    pub size: u64,
    pub local: &'a [u8],
    /// The page on which the row continues, or 0.
    pub next: u32,
}

impl<'a> Page<'a> {
    /// `usable` is the size of a page without the bytes that the database reserves at its end.
    pub fn parse(bytes: &'a [u8], page_number: u32, usable: usize) -> Option<Self> {
        let header = if page_number == 1 { DATABASE_HEADER } else { 0 };
        let kind = *bytes.get(header)?;
        let list = match kind {
            INDEX_BRANCH | TABLE_BRANCH => header + 12,
            INDEX_LEAF | TABLE_LEAF => header + 8,
            _ => return None,
        };
        let header_end = list + 2 * number(bytes, header + 3, 2)? as usize;
        Some(Self { bytes, header_end, kind, header, pointers: bytes.get(list..header_end)?, usable })
    }

    fn is_branch(&self) -> bool {
        matches!(self.kind, INDEX_BRANCH | TABLE_BRANCH)
    }

    fn cell_starts(&self) -> impl Iterator<Item = usize> {
        self.pointers.chunks_exact(2).map(|pointer| usize::from(u16::from_be_bytes([pointer[0], pointer[1]])))
    }

    /// The numbers of the pages below this one.
    pub fn children(&self) -> impl Iterator<Item = u32> {
        let places = self.cell_starts().chain([self.header + 8]).take(if self.is_branch() { usize::MAX } else { 0 });
        places.filter_map(|at| number(self.bytes, at, 4))
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'a>> {
        self.cell_starts().filter(|_| self.kind != TABLE_BRANCH).filter_map(|start| self.cell(start))
    }

    fn cell(&self, start: usize) -> Option<Cell<'a>> {
        let mut rest = self.bytes.get(start + if self.is_branch() { 4 } else { 0 }..)?;
        let size = varint(&mut rest)?;
        let usable = self.usable as u64;
        let (least, mut most) = ((usable - 12) * 32 / 255 - 23, (usable - 12) * 64 / 255 - 23);
        if self.kind == TABLE_LEAF {
            varint(&mut rest)?;
            most = usable - 35;
        }
        let spills = size > most;
        let fitting = || Some(least + (size - least) % (usable - 4)).filter(|&length| length <= most).unwrap_or(least);
        let local = rest.split_off(..if spills { fitting() } else { size } as usize)?;
        let next = if spills { number(rest.split_off(..4)?, 0, 4)? } else { 0 };
        Some(Cell { place: start..self.bytes.len() - rest.len(), size, local, next })
    }
}

pub(super) enum Value<'a> {
    Text(&'a [u8]),
    Blob(&'a [u8]),
    /// A number or a null, with its bytes.
    Other(&'a [u8]),
}

/// The values of a row, if they fill it exactly.
pub(super) fn record(payload: &[u8]) -> Option<Vec<Value<'_>>> {
    let header_size = varint(&mut &*payload).filter(|&size| size <= MAX_ROW_HEADER)?;
    let (mut header, mut body) = payload.split_at_checked(header_size as usize)?;
    varint(&mut header)?;
    let mut values = Vec::new();
    while !header.is_empty() {
        values.push(match varint(&mut header)? {
            kind @ 0..12 => Value::Other(body.split_off(..[0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0][kind as usize])?),
            kind if kind % 2 == 0 => Value::Blob(body.split_off(..(kind as usize - 12) / 2)?),
            kind => Value::Text(body.split_off(..(kind as usize - 13) / 2)?),
        });
    }
    body.is_empty().then_some(values)
}
