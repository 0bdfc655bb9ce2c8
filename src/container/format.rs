//! Recognises a container by the first and last bytes of its content.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;

use super::compressed::Codec;
use super::limits;
use super::outcome::Withheld;

/// How many bytes at each end of a file are looked at.
const END: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Zip,
    Tar,
    Compressed(Codec),
    Sqlite(Part),
    /// A whole history in one file. It is always withheld, as a repository under another name is always hidden.
    GitBundle,
    /// A format that a placeholder would break and that veilfs does not look into.
    Opaque(&'static str),
}

/// Which of a SQLite database's files one is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Database,
    Log,
    Journal,
}

/// The formats that are told by their first bytes alone.
const STARTS: &[(&[u8], Format)] = &[
    (b"PK\x03\x04", Format::Zip),
    (b"PK\x07\x08PK", Format::Zip),
    (b"\x1f\x8b\x08", Format::Compressed(Codec::Gzip)),
    (b"\x28\xb5\x2f\xfd", Format::Compressed(Codec::Zstd)),
    // The parallel zstd compressor begins with a frame that decoders skip.
    (b"\x50\x2a\x4d\x18", Format::Compressed(Codec::Zstd)),
    (b"\xfd7zXZ\0", Format::Compressed(Codec::Xz)),
    (b"SQLite format 3\0", Format::Sqlite(Part::Database)),
    (b"\x37\x7f\x06\x82", Format::Sqlite(Part::Log)),
    (b"\x37\x7f\x06\x83", Format::Sqlite(Part::Log)),
    (b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7", Format::Sqlite(Part::Journal)),
    (b"\x89PNG\r\n\x1a\n", Format::Opaque("PNG")),
    (b"%PDF-", Format::Opaque("PDF")),
    (b"7z\xbc\xaf\x27\x1c", Format::Opaque("7z")),
    (b"Rar!\x1a\x07", Format::Opaque("rar")),
    (b"MSCF\0\0\0\0", Format::Opaque("cab")),
    (b"!<arch>\ndebian-binary", Format::Opaque("deb")),
    (b"\xed\xab\xee\xdb", Format::Opaque("rpm")),
    (b"hsqs", Format::Opaque("squashfs")),
    (b"\x04\x22\x4d\x18", Format::Opaque("lz4")),
    (b"LZIP\x01", Format::Opaque("lzip")),
    (b"\x5d\0\0\x80\0", Format::Opaque("lzma")),
    (b"\x1f\x9d\x90", Format::Opaque("compress")),
    (b"\xff\x06\0\0sNaPpY", Format::Opaque("snappy")),
    (b"\x78\x01", Format::Opaque("zlib")),
    (b"\x78\x9c", Format::Opaque("zlib")),
    (b"\x78\xda", Format::Opaque("zlib")),
    (b"PACK\0\0\0", Format::Opaque("git pack")),
    (b"# v2 git bundle\n", Format::GitBundle),
    (b"# v3 git bundle\n", Format::GitBundle),
    (b"PAR1\x15", Format::Opaque("Parquet")),
    (b"Obj\x01", Format::Opaque("Avro")),
    (b"PGDMP\x01", Format::Opaque("PostgreSQL dump")),
    (b"REDIS00", Format::Opaque("Redis dump")),
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", Format::Opaque("old or encrypted Office")),
];

/// The formats that have their mark further in, with its offset.
const MARKS: &[(usize, &[u8], Format)] = &[
    (257, b"ustar\0", Format::Tar),
    (257, b"ustar  \0", Format::Tar),
    (8, b"DUCK\x40\0", Format::Opaque("DuckDB")),
    (16, b"\xed\xda\x0c\xed", Format::Opaque("Bolt")),
];

const TAILS: &[(&[u8], Format)] = &[
    (b"\x57\xfb\x80\x8b\x24\x75\x47\xdb", Format::Opaque("LevelDB")),
    (b"\xf7\xcf\xf4\x85\xb7\x41\xe2\x88", Format::Opaque("RocksDB")),
];

impl Format {
    /// The format of a whole content. `path` matters only for the two formats that have no mark of their own.
    pub fn of(path: &Path, content: &[u8]) -> Option<Self> {
        Self::by_start(path, content).or_else(|| Self::by_tail(content))
    }

    pub(super) fn by_start(path: &Path, start: &[u8]) -> Option<Self> {
        let has = |at: usize, mark: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(mark));
        // A tar begins with the name of its first entry, which may look like the start of anything.
        let marked = MARKS.iter().find(|(at, mark, _)| has(*at, mark)).map(|(.., format)| *format);
        let started = STARTS.iter().find(|(mark, _)| has(0, mark)).map(|(_, format)| *format);
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_numbered_log = || name.strip_suffix(b".log").is_some_and(|stem| stem.iter().all(u8::is_ascii_digit));
        match started.or(marked) {
            Some(Self::Opaque(_)) | None if marked.is_some() => marked,
            Some(format) => Some(format),
            None if has(0, b"BZh") && has(4, b"1AY&SY") => Some(Self::Compressed(Codec::Bzip2)),
            // SQLite writes a journal's mark last, and wipes it when the transaction ends.
            None if has(0, &[0; 8]) && name.ends_with(b"-journal") => Some(Self::Sqlite(Part::Journal)),
            None if (has(6, &[1]) || has(6, &[2])) && is_numbered_log() => Some(Self::Opaque("LevelDB")),
            None => None,
        }
    }

    /// A zip is read from its end, so anything may come before it, such as the script that starts an executable jar.
    pub(super) fn by_tail(content: &[u8]) -> Option<Self> {
        let tail = &content[content.len().saturating_sub(END)..];
        let ends_zip = |at: usize| match tail[at..].split_at_checked(22) {
            Some((record, comment)) => usize::from(u16::from_le_bytes([record[20], record[21]])) == comment.len(),
            None => false,
        };
        let zip = tail.rfind(b"PK\x05\x06").is_some_and(ends_zip).then_some(Self::Zip);
        zip.or_else(|| TAILS.iter().find(|(mark, _)| tail.ends_with(mark)).map(|(_, format)| *format))
    }

    /// Whether veilfs looks into this format.
    pub fn is_opened(self) -> bool {
        !matches!(self, Self::Opaque(_))
    }

    /// Fails if a file of this format and size is withheld without being read.
    pub(super) fn check_size(self, size: u64) -> Result<(), Withheld> {
        if self.is_opened() { limits::check_size(size) } else { Ok(()) }
    }

    /// Completes the reason why a file of this format is withheld.
    pub(super) fn withheld(self, reason: Withheld) -> Withheld {
        Withheld { is_database: matches!(self, Self::Sqlite(_)), ..reason }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Zip => "zip",
            Self::Tar => "tar",
            Self::Compressed(codec) => codec.name(),
            Self::Sqlite(_) => "SQLite",
            Self::GitBundle => "git bundle",
            Self::Opaque(name) => name,
        }
    }
}

/// Keeps the two ends of a file that arrives in chunks, to tell its format.
#[derive(Default)]
pub(crate) struct Ends {
    start: Vec<u8>,
    tail: Vec<u8>,
}

impl Ends {
    pub const LENGTH: u64 = END as u64;

    pub fn feed(&mut self, offset: u64, chunk: &[u8]) {
        if offset == self.start.len() as u64 {
            self.start.extend_from_slice(&chunk[..chunk.len().min(END - self.start.len())]);
        }
        self.tail.extend_from_slice(&chunk[chunk.len().saturating_sub(END)..]);
        self.tail.drain(..self.tail.len().saturating_sub(END));
    }

    /// Why the file is withheld, if its `size` is enough for that, so that the rest need not be read.
    pub fn too_large(&self, path: &Path, size: u64) -> Option<Withheld> {
        let format = self.format(path)?;
        format.check_size(size).err().map(|withheld| format.withheld(withheld))
    }

    pub fn format(&self, path: &Path) -> Option<Format> {
        Format::by_start(path, &self.start).or_else(|| Format::by_tail(&self.tail))
    }
}
