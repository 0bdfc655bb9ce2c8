//! Scans the bytes of a database that belong to no row: what deleted rows have left behind.
//!
//! Nothing says any longer where one cell ends and the next begins, so a token may be glued to the text on both sides of
//! it. The detector would not know it then. So each run of text that has a token's prefix in it is also tried from that
//! prefix on, at every length.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::pages::Encoding;
use crate::container::entry::Entry;
use crate::container::inspection::Inspection;
use crate::container::outcome::Checked;
use crate::detect::Engine;

const BATCH: usize = 1 << 20;
const OVERLAP: usize = 4096;
/// The lengths at which a glued token is tried. One that is longer has no set length, so the longest try finds it.
const TOKEN_LENGTHS: std::ops::RangeInclusive<usize> = 16..=128;
/// In a run of text that is longer than this, such as a picture in base64, short prefixes turn up by chance.
const BLOB: usize = 2048;

pub(super) struct Leftovers<'a> {
    inspection: &'a Inspection<'a>,
    entry: &'a Entry,
    encoding: Encoding,
    bytes: Vec<u8>,
}

impl<'a> Leftovers<'a> {
    pub fn new(inspection: &'a Inspection<'a>, entry: &'a Entry, encoding: Encoding) -> Self {
        Self { inspection, entry, encoding, bytes: Vec::new() }
    }

    /// Adds bytes that have nothing to do with those before them.
    pub fn add(&mut self, bytes: &[u8]) -> Checked {
        self.end_run();
        self.extend(bytes)?;
        self.end_run();
        Ok(())
    }

    fn end_run(&mut self) {
        if self.bytes.last() != Some(&b'\n') {
            self.bytes.push(b'\n');
        }
    }

    /// Adds bytes that may continue those before them.
    pub fn extend(&mut self, mut bytes: &[u8]) -> Checked {
        while !bytes.is_empty() {
            let (run, rest) = bytes.split_at(memchr::memchr(0, bytes).unwrap_or(bytes.len()));
            let zeros = rest.chunks_exact(32).take_while(|chunk| **chunk == [0; 32]).count() * 32;
            let zeros = zeros + rest[zeros..].iter().take_while(|&&byte| byte == 0).count();
            self.bytes.extend_from_slice(run);
            // In UTF-16, every other byte of a token is a zero.
            if zeros > usize::from(self.encoding != Encoding::Utf8) {
                self.end_run();
            }
            bytes = &rest[zeros..];
        }
        if self.bytes.len() >= BATCH {
            self.finish()?;
            self.bytes.drain(..self.bytes.len() - OVERLAP);
        }
        Ok(())
    }

    /// Scans what has been added.
    pub fn finish(&self) -> Checked {
        static PREFIXES: LazyLock<AhoCorasick> =
            LazyLock::new(|| AhoCorasick::new(Engine::token_prefixes()).expect("the built-in rules are tested"));
        self.check(&self.bytes)?;
        let is_in_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.+/=".contains(byte);
        let runs = self.bytes.split(|byte| !is_in_token(byte)).filter(|run| run.len() >= *TOKEN_LENGTHS.start());
        for run in runs {
            for prefix in PREFIXES.find_overlapping_iter(run).filter(|prefix| run.len() <= BLOB || prefix.len() >= 6) {
                let rest = &run[prefix.start()..run.len().min(prefix.start() + BLOB)];
                let tries: Vec<&[u8]> = TOKEN_LENGTHS.filter_map(|length| rest.get(..length)).chain([rest]).collect();
                let tries = tries.join(&b" \n"[..]);
                self.inspection.budget.spend(tries.len() as u64)?;
                self.check(&tries)?;
            }
        }
        Ok(())
    }

    fn check(&self, bytes: &[u8]) -> Checked {
        let rules = self.inspection.rules;
        match rules.engine.scan(&self.entry.dir.join("leftovers.o"), bytes).into_iter().next() {
            Some(span) => {
                Err(self.entry.withheld(rules, span.rule, "holds a secret in a deleted row, which `VACUUM` removes"))
            }
            None => Ok(()),
        }
    }
}
