//! Masks the end of a file that another process is still writing, since it may be the first half of a secret.
//!
//! What is masked depends on the kind of characters and on the public rules, and never on a known value. Otherwise the
//! agent could find a value letter by letter, from which endings are masked.

use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use super::open_file::OpenFile;
use super::overwrite::can_write;
use super::restorable::SHORTEST;
use super::spans::filler;
use crate::backing::Stat;
use crate::detect::{self, Span};
use crate::sys::lease;

const RULE: &str = "unfinished";
/// How much of the file's end is looked at.
const TAIL: usize = 4096;
/// A program that opens a file for each write counts as still writing for this long after the last one.
const PAUSE: Duration = Duration::from_secs(2);
/// After this long without a write, only a log that is still open for writing counts as unfinished.
const LOG_PAUSE: Duration = Duration::from_secs(60 * 60);

/// The last bytes of a scan.
#[derive(Default)]
pub(super) struct Tail(Vec<u8>);

/// Whether the file has grown since the scan before, or has changed during this one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Growth {
    Seen,
    NotSeen,
}

/// Which last words are masked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    LikeSecret,
    OddWord,
    AnyWord,
}

impl OpenFile<'_> {
    /// How much doubt the last word of the file deserves now, if any.
    pub(super) fn doubt_of_end(&self, stat: &Stat, growth: Growth) -> Option<Doubt> {
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(stat.mtime.tv_sec.max(0) as u64, stat.mtime.tv_nsec as u32);
        let age = changed.elapsed().unwrap_or_default();
        let name = self.path.file_name().unwrap_or_default().as_bytes();
        let is_log = name.split(|&byte| byte == b'.').skip(1).any(|part| [&b"log"[..], b"out", b"err"].contains(&part));
        let has_writer = || match can_write(self.fd) {
            true => is_log || age < PAUSE,
            false => (is_log || age < LOG_PAUSE) && lease::has_writer(self.fd).unwrap_or(age < PAUSE),
        };
        let is_being_written = (growth == Growth::Seen && age < PAUSE) || has_writer();
        match (is_being_written, is_log) {
            (true, true) => Some(Doubt::AnyWord),
            (true, false) => Some(Doubt::OddWord),
            (false, true) if age < PAUSE => Some(Doubt::OddWord),
            (false, true) if age < LOG_PAUSE => Some(Doubt::LikeSecret),
            (false, _) => None,
        }
    }
}

impl Tail {
    pub fn feed(&mut self, chunk: &[u8]) {
        let line = &chunk[chunk.len().saturating_sub(TAIL)..];
        match memchr::memrchr2(b'\n', 0, line) {
            Some(end) => self.0 = line[end + 1..].to_vec(),
            None => self.0 = [&self.0[self.0.len().saturating_sub(TAIL - line.len())..], line].concat(),
        }
    }

    /// Whether the file ends in a line of text that has no end.
    pub fn is_open(&self) -> bool {
        self.0.len() >= SHORTEST && self.0.iter().all(|&byte| byte >= b' ' || b"\t\r\x1b".contains(&byte))
    }

    /// Adds a span for the end of a file of `size` bytes, if that may be the start of a secret. Tells whether it has.
    pub fn mask(&self, file: &OpenFile, size: u64, doubt: Doubt, spans: &mut Vec<Span>) -> bool {
        let unfinished = file.masker.protected.sources.rules().unfinished(&self.0);
        let start = match doubt {
            Doubt::LikeSecret => unfinished.like_secret,
            Doubt::OddWord => unfinished.odd_word,
            Doubt::AnyWord => unfinished.any_word,
        };
        let Some(start) = start else { return false };
        let start = (size - (self.0.len() - start) as u64).max(spans.last().map_or(0, Span::end));
        let fits = size.saturating_sub(start) >= SHORTEST as u64;
        // Other text may stand in the same place later, and must not get the same placeholder.
        let seed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let placeholder = || detect::weak_placeholder((size - start) as usize, seed);
        spans.extend(fits.then(|| Span { placeholder: placeholder(), ..filler(start..size, RULE.into()) }));
        fits
    }
}
