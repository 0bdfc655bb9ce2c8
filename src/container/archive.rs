//! Reads the entries of zip and tar archives.

use std::io::{BufReader, Read};
use std::ops::Range;

use bstr::ByteSlice;
use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, RangeReader, ZipLocator};

use super::compressed::Codec;
use super::entry::Entry;
use super::inspection::Inspection;
use super::limits::ENTRY_COST;
use super::outcome::Checked;
use super::source::Source;

const ZIP_ENTRY_MARK: &[u8] = b"PK\x03\x04";
const ZIP_HEADER: u64 = 30;
/// The longest record that may follow an entry's data in a zip.
const ZIP_DESCRIPTOR: u64 = 24;
/// The most that is read of a tar header that gives the next entry a long name or more attributes.
const MAX_TAR_HEADER: u64 = 1 << 20;

pub(super) fn zip(inspection: &Inspection, outer: &Entry, source: Source) -> Checked {
    let damaged = || inspection.damaged(outer);
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(source.bytes, &mut buffer, source.size).map_err(|_| damaged())?;

    // The directory alone shows most bombs, before anything is unpacked.
    let (mut records, mut starts, mut declared) = (archive.entries(&mut buffer), Vec::new(), 0u64);
    while let Some(record) = records.next_entry().map_err(|_| damaged())? {
        declared = declared.saturating_add(record.uncompressed_size_hint()).saturating_add(ENTRY_COST);
        inspection.budget.check(declared)?;
        starts.push(record.local_header_offset());
    }
    starts.sort_unstable();
    let check_gap = |from: u64| {
        let next = starts.get(starts.partition_point(|&start| start < from)).copied();
        unlisted_entries(inspection, outer, source, from..next.unwrap_or(archive.directory_offset()))
    };
    check_gap(0)?;

    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(|_| damaged())? {
        let entry = outer.child(record.file_path().as_ref());
        if record.flags().is_encrypted() {
            return Err(entry.withheld(inspection.rules, "container-encrypted", "is encrypted"));
        }
        let stored = archive.get_entry(record.wayfinder()).map_err(|_| inspection.damaged(&entry))?;
        let data = BufReader::new(stored.reader());
        let decoder: Box<dyn Read> = match record.compression_method() {
            _ if record.compressed_size_hint() == 0 => Box::new(data),
            CompressionMethod::STORE => Box::new(data),
            CompressionMethod::DEFLATE => Box::new(flate2::bufread::DeflateDecoder::new(data)),
            CompressionMethod::BZIP2 => Codec::Bzip2.decoder(data),
            CompressionMethod::ZSTD => Codec::Zstd.decoder(data),
            CompressionMethod::XZ => Codec::Xz.decoder(data),
            _ => return Err(inspection.damaged(&entry)),
        };
        inspection.file(entry, &mut inspection.budget.metered(stored.verifying_reader(decoder)))?;
        let (start, end) = stored.compressed_data_range();
        if record.compression_method() == CompressionMethod::STORE {
            inspection.note_judged(outer, start..end);
        }
        check_gap(end)?;
    }
    Ok(())
}

/// Judges the entries at the start of `gap`, which the directory does not list. They are left behind when a program
/// replaces an entry by appending, or when two zips are joined.
fn unlisted_entries(inspection: &Inspection, outer: &Entry, source: Source, mut gap: Range<u64>) -> Checked {
    let read = |range: Range<u64>| source.read(range).map_err(|_| inspection.damaged(outer));
    while let Some(at) = read(gap.start..gap.end.min(gap.start + ZIP_DESCRIPTOR + 4))?.find(ZIP_ENTRY_MARK) {
        let name_start = gap.start + at as u64 + ZIP_HEADER;
        let header = read(name_start - ZIP_HEADER..name_start)?;
        let field = |at: usize| header.get(at..at + 2).map_or(0, |it| u64::from(u16::from_le_bytes([it[0], it[1]])));
        let (flags, method, size) = (field(6), field(8), field(18) | field(20) << 16);
        let entry = outer.child(&read(name_start..name_start + field(26))?);
        let start = name_start + field(26) + field(28);
        let data = BufReader::new(RangeReader::new(source.bytes, start..source.size.max(start)));
        // The lowest flag says that it is encrypted, and the fourth that its size comes only after it.
        gap.start = match (method, flags & 1, flags & 8) {
            (0, 0, 0) => inspection.file(entry, &mut data.take(size)).map(|()| start + size)?,
            (8, 0, _) => {
                let mut decoder = flate2::bufread::DeflateDecoder::new(data);
                inspection.file(entry, &mut inspection.budget.metered(&mut decoder))?;
                start + decoder.total_in()
            }
            _ => return Err(inspection.damaged(&entry)),
        };
    }
    Ok(())
}

pub(super) fn tar(inspection: &Inspection, outer: &Entry, content: &mut dyn Read) -> Checked {
    let damaged = |_| inspection.damaged(outer);
    let mut archive = tar::Archive::new(content);
    archive.set_ignore_zeros(true);
    let mut long_name = None;
    // The raw entries are taken, because the crate would read a long name of any size into memory.
    for stored in archive.entries().map_err(damaged)?.raw(true) {
        let mut stored = stored.map_err(damaged)?;
        let kind = stored.header().entry_type();
        if !kind.is_gnu_longname() && !kind.is_pax_local_extensions() {
            let name = long_name.take().unwrap_or_else(|| stored.path_bytes().into_owned());
            inspection.file(outer.child(&name), &mut stored)?;
            inspection.note_judged(
                outer,
                stored.raw_file_position()..stored.raw_file_position().saturating_add(stored.size()),
            );
            continue;
        }
        if stored.size() > MAX_TAR_HEADER {
            return Err(inspection.damaged(outer));
        }
        let mut header = Vec::new();
        stored.read_to_end(&mut header).map_err(damaged)?;
        outer.check_content(inspection.rules, &header)?;
        let mut attributes = tar::PaxExtensions::new(&header).map_while(Result::ok);
        long_name = match kind.is_gnu_longname() {
            true => header.split_str("\0").next().map(<[u8]>::to_vec),
            false => attributes.find(|it| it.key_bytes() == b"path").map(|it| it.value_bytes().to_vec()).or(long_name),
        };
    }
    Ok(())
}
