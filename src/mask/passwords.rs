//! Finds copies of the human passwords that protected files hold, such as `Summer2026!`.
//!
//! They are too weak to be known values. If they were masked everywhere, the agent could write a file of guesses and see
//! which one is masked. So they are kept out of the detector, which also runs on text that the agent chooses. They are
//! searched only in files, and not in a file into which the agent has written one. Such a file's record has [`GUESSED`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aho_corasick::AhoCorasick;

use super::spans::overlapping;
use crate::backing::Stat;
use crate::detect::{self, Engine, Kind, Span};
use crate::secret::Secret;
use crate::store::Store;

const RULE: &str = "known-password";

/// In a record's list of the agent's own secrets, this says that the file may hold a guess at a password.
pub(super) const GUESSED: u64 = 0;

/// A name for the file's identity, whose record has [`GUESSED`] too, so that the file keeps it through hard links. No
/// real file has a record below `.git`.
pub(super) fn alias_of(store: &Store, file: &Stat) -> PathBuf {
    format!(".git/guessed/{:x}", store.hash(&[&file.id.ino.to_le_bytes(), &file.id.born.to_le_bytes()])).into()
}

/// The passwords, ready to be searched for.
pub(super) struct Passwords {
    search: AhoCorasick,
    /// A keyed hash of each.
    hashes: Vec<u64>,
}

impl Passwords {
    pub fn new(store: &Store, values: &[&Secret]) -> Option<Self> {
        let search = AhoCorasick::new(values.iter().map(|value| value.expose())).ok()?;
        Some(Self { search, hashes: values.iter().map(|value| store.hash(&[value.expose()])).collect() })
    }

    /// A number that does not depend on the order of the passwords.
    pub fn fingerprint(&self) -> u64 {
        self.hashes.iter().fold(0, |all, hash| all ^ hash)
    }
}

/// Finds the copies for a report. No placeholder is shown, so it needs no store.
pub(crate) struct PasswordCopies(Option<Arc<Passwords>>);

impl PasswordCopies {
    pub(super) fn of(known: &[Secret]) -> Self {
        let values: Vec<&[u8]> = known.iter().map(Secret::expose).filter(|it| Engine::is_human_password(it)).collect();
        let search = AhoCorasick::new(&values).ok().filter(|_| !values.is_empty());
        Self(search.map(|search| Arc::new(Passwords { search, hashes: vec![0; values.len()] })))
    }

    pub fn search(&self, path: &Path) -> Option<PasswordSearch> {
        Some(PasswordSearch::new(self.0.clone()?, path)).filter(|search| !search.is_installed)
    }
}

/// The search in one file, a chunk at a time.
#[derive(Clone)]
pub(crate) struct PasswordSearch {
    passwords: Arc<Passwords>,
    /// The end of what has been fed, and its offset.
    tail: Vec<u8>,
    offset: u64,
    /// Where the copies that have been found so far end at the latest.
    searched: u64,
    found: Vec<Span>,
    /// An installed package is public, so a match in it is chance.
    pub is_installed: bool,
}

impl PasswordSearch {
    pub(super) fn new(passwords: Arc<Passwords>, path: &Path) -> Self {
        let is_installed = Kind::of(path).is_installed();
        Self { passwords, tail: Vec::new(), offset: 0, searched: 0, found: Vec::new(), is_installed }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let mut text = std::mem::take(&mut self.tail);
        text.extend_from_slice(bytes);
        // A copy counts only as a whole word, so the byte after it must be here too.
        let is_in_word = |at: Option<usize>| at.and_then(|at| text.get(at)).is_some_and(u8::is_ascii_alphanumeric);
        for copy in self.passwords.search.find_overlapping_iter(&text).filter(|copy| copy.end() < text.len()) {
            let (start, end) = (self.offset + copy.start() as u64, self.offset + copy.end() as u64);
            // A flag or an escape may come right before it, as in `-pSummer2026!` and `\nSummer2026!`.
            let is_led = copy.start() >= 2 && b"-\\".contains(&text[copy.start() - 2]);
            let is_joined = (is_in_word(copy.start().checked_sub(1)) && !is_led)
                || (is_in_word(Some(copy.end())) && is_in_word(Some(copy.end() - 1)));
            if end > self.searched && !is_joined {
                let (placeholder, value_hash) =
                    (detect::weak_placeholder(copy.len(), 0), self.passwords.hashes[copy.pattern()]);
                self.found.push(Span { start, placeholder, rule: RULE.into(), strong: false, value_hash });
            }
        }
        self.searched = (self.offset + text.len() as u64).saturating_sub(1);
        let dropped = text.len().saturating_sub(self.passwords.search.max_pattern_len() + 2);
        (self.offset, self.tail) = (self.offset + dropped as u64, text[dropped..].to_vec());
    }

    /// Adds the copies that lie outside the sorted `spans`.
    pub fn add_to(self, spans: &mut Vec<Span>) {
        spans.extend(outside_of(spans, self.finish()));
        spans.sort_by_key(|span| span.start);
    }

    /// Every copy in the file, sorted.
    pub fn finish(mut self) -> Vec<Span> {
        self.feed(b"\n");
        self.found.sort_by_key(|span| (span.start, std::cmp::Reverse(span.end())));
        self.found.dedup_by(|next, kept| next.start < kept.end());
        self.found
    }
}

/// The `copies` that lie outside the sorted `spans`.
pub(super) fn outside_of(spans: &[Span], mut copies: Vec<Span>) -> Vec<Span> {
    copies.retain(|copy| overlapping(spans, copy.start..copy.end()).is_empty());
    copies
}
