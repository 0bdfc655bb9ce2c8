//! Finds the pages in a database, a log or a journal.
//!
//! A log and a journal hold copies of some of the database's pages, each behind its number. The database supplies the
//! other pages, which are needed for the names of columns and for rows that span several pages.

use std::borrow::Cow;
use std::io;

use rustc_hash::FxHashMap;

use super::page::{Cell, number};
use crate::container::format::Part;
use crate::container::source::Source;

const USUAL_PAGE_SIZE: u32 = 4096;
const USUAL_SECTOR: u32 = 512;
const LOG_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Utf8,
    Utf16Little,
    Utf16Big,
}

impl Encoding {
    pub fn decoded(self, text: &[u8]) -> Cow<'_, [u8]> {
        let unit = match self {
            Self::Utf8 => return text.into(),
            Self::Utf16Little => u16::from_le_bytes,
            Self::Utf16Big => u16::from_be_bytes,
        };
        let units: Vec<u16> = text.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units).into_bytes().into()
    }
}

/// A page in the file that is being inspected.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub number: u32,
    pub offset: u64,
}

/// A whole row, or as much of it as could be found.
#[derive(Default)]
pub(super) struct Payload {
    pub bytes: Vec<u8>,
    /// The offsets of the inspected file's pages that it continues on.
    pub own_pages: Vec<u64>,
    /// What follows the row on its last page.
    pub slack: Vec<u8>,
}

pub(super) struct Pages<'a> {
    part: Part,
    source: Source<'a>,
    database: Option<Source<'a>>,
    size: u64,
    /// The size of a page without the bytes that the database reserves at its end.
    pub usable: usize,
    pub encoding: Encoding,
    /// The pages of a log or a journal, in the file's order.
    slots: Vec<Slot>,
    /// The offsets of each page's copies among them.
    copies: FxHashMap<u32, Vec<u64>>,
    /// The offset of the last page of each transaction in a log.
    commits: Vec<u64>,
}

fn power_of_two(size: u32) -> Option<u32> {
    Some(if size == 1 { 1 << 16 } else { size }).filter(|size| size.is_power_of_two() && (512..=1 << 16).contains(size))
}

impl<'a> Pages<'a> {
    pub fn new(part: Part, source: Source<'a>, database: Option<Source<'a>>) -> io::Result<Self> {
        let header = source.read(0..100)?;
        let stated = match part {
            Part::Database => number(&header, 16, 2),
            Part::Log => number(&header, 8, 4),
            Part::Journal => number(&header, 24, 4),
        };
        let of_database = || power_of_two(number(&database?.read(0..100).ok()?, 16, 2)?);
        let size = stated.and_then(power_of_two).or_else(of_database).unwrap_or(USUAL_PAGE_SIZE);
        let (slots, copies, commits) = Default::default();
        let (size, usable, encoding) = (size.into(), size as usize, Encoding::Utf8);
        let mut pages = Self { part, source, database, size, usable, encoding, slots, copies, commits };
        match part {
            Part::Database => {}
            Part::Log => pages.find_in_log()?,
            Part::Journal => pages.find_in_journal(&header)?,
        }
        for slot in &pages.slots {
            pages.copies.entry(slot.number).or_default().push(slot.offset);
        }
        let first = pages.latest(1).unwrap_or_default();
        pages.usable -= usize::from(first.get(20).copied().unwrap_or(0));
        pages.encoding = match number(&first, 56, 4) {
            Some(2) => Encoding::Utf16Little,
            Some(3) => Encoding::Utf16Big,
            _ => Encoding::Utf8,
        };
        Ok(pages)
    }

    /// Frames that SQLite would ignore, because they are old or were never committed, are taken too.
    fn find_in_log(&mut self) -> io::Result<()> {
        for at in (LOG_HEADER..self.source.size).step_by((FRAME_HEADER + self.size) as usize) {
            let (header, offset) = (self.source.read(at..at + 8)?, at + FRAME_HEADER);
            self.slots.push(Slot { number: number(&header, 0, 4).unwrap_or(0), offset });
            if number(&header, 4, 4) != Some(0) {
                self.commits.push(offset);
            }
        }
        Ok(())
    }

    /// Each page has its number before it and a checksum after it. The header may recur, at the start of a sector.
    fn find_in_journal(&mut self, header: &[u8]) -> io::Result<()> {
        let sizes = header.get(20..28).filter(|sizes| sizes.iter().any(|&byte| byte != 0));
        let sector = u64::from(number(header, 20, 4).and_then(power_of_two).unwrap_or(USUAL_SECTOR));
        let mut at = sector;
        while at < self.source.size {
            let aligned = at.next_multiple_of(sector);
            if sizes == Some(&self.source.read(aligned + 20..aligned + 28)?) {
                at = aligned + sector;
            }
            self.slots.push(Slot { number: number(&self.source.read(at..at + 4)?, 0, 4).unwrap_or(0), offset: at + 4 });
            at += self.size + 8;
        }
        Ok(())
    }

    /// Every page of the inspected file. The last one may be cut short.
    pub fn own(&self) -> impl Iterator<Item = Slot> {
        let count = if self.part == Part::Database { self.source.size.div_ceil(self.size) } else { 0 };
        let in_place = (0..count).map(|index| Slot { number: index as u32 + 1, offset: index * self.size });
        in_place.chain(self.slots.iter().copied())
    }

    pub fn read(&self, slot: Slot) -> io::Result<Vec<u8>> {
        self.source.read(slot.offset..slot.offset + self.size)
    }

    pub fn total_size(&self) -> u64 {
        self.source.size + self.database.map_or(0, |database| database.size)
    }

    /// The newest copy of a page.
    pub fn latest(&self, page_number: u32) -> Option<Vec<u8>> {
        self.as_of(page_number, u64::MAX).map(|(bytes, _)| bytes)
    }

    /// A page as it was when the transaction that wrote at `offset` ended, and its offset if it is in the inspected file.
    fn as_of(&self, page_number: u32, offset: u64) -> Option<(Vec<u8>, Option<u64>)> {
        let in_place = u64::from(page_number.checked_sub(1)?) * self.size;
        let end = self.commits.get(self.commits.partition_point(|&at| at < offset)).copied().unwrap_or(u64::MAX);
        let copies = self.copies.get(&page_number).map_or(&[][..], Vec::as_slice);
        let copy = copies[..copies.partition_point(|&at| at <= end)].last().copied();
        let own = if self.part == Part::Database { Some(in_place) } else { copy };
        let (source, at) = own.map(|at| (self.source, at)).or(self.database.map(|database| (database, in_place)))?;
        Some((source.read(at..at + self.size).ok()?, own))
    }

    /// Puts together the row of `cell`, which is on the page at `offset`.
    pub fn payload(&self, cell: &Cell, offset: u64) -> Payload {
        let mut payload = Payload { bytes: cell.local.to_vec(), ..Payload::default() };
        let mut next = cell.next;
        while let missing @ 1.. = cell.size as usize - payload.bytes.len()
            && let Some((page, own)) = self.as_of(next, offset)
            && let Some(content) = page.get(4..self.usable)
        {
            let (used, slack) = content.split_at(missing.min(content.len()));
            payload.bytes.extend_from_slice(used);
            payload.slack = slack.to_vec();
            payload.own_pages.extend(own);
            next = number(&page, 0, 4).unwrap_or(0);
        }
        payload
    }
}
