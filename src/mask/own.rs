//! The agent's own secrets: the fake tokens and generated keys that it writes.
//!
//! They read back unmasked at once, because a written file is not scanned. For that to last beyond the next scan, the
//! store must be told which findings in the file are the agent's.

use xxhash_rust::xxh3::xxh3_64;

use super::blocks::{self, BLOCK};
use super::file::{Checked, FileMask};
use super::open_file::OpenFile;
use super::pass::{self, Pass, Scanned};
use super::passwords::{self, GUESSED, PasswordSearch};
use super::saved::Placeholders;
use super::spans::overlapping;
use crate::backing::{Errno, Stat};
use crate::detect::Span;
use crate::fault::Answer;
use crate::role::Role;
use crate::store::{Exact, Record};

/// In a larger file that is no container, the agent's own secrets read back only until the next mount.
const LARGEST: u64 = 4 << 20;
/// A larger file is taken to hold a guess at a password, without being read.
const LARGEST_SEARCHED: u64 = 64 << 20;
/// One call can make a sparse file of any size, and even the hashes of its holes take time to go through.
const LARGEST_CONTAINER: u64 = 64 << 30;
/// A larger file is the agent's only while its times say so.
const LARGEST_CONFIRMED: u64 = 1 << 30;

impl FileMask {
    /// Keeps a written file as the agent's if its bytes are the same, whatever its times or an event say. `touch` changes
    /// none. Nor does a program that the daemon starts, which may be the last to close the agent's file.
    pub(super) fn confirm_written(&mut self, file: &OpenFile, stat: &Stat) -> Answer<()> {
        let may_be_same = self.is_written() && self.stamp.size == stat.size && stat.size <= LARGEST_CONFIRMED;
        if let Some(bytes) = self.checked_bytes(file).filter(|_| may_be_same && !self.describes(stat)) {
            file.allow_reading(stat.size)?;
            if bytes.is_unchanged()? {
                self.stamp = stat.stamp();
            }
        }
        Ok(())
    }

    /// Scans a file that the agent has written, and records the findings in it as the agent's own.
    pub fn record_own_secrets(&mut self, file: &OpenFile) -> Answer<()> {
        let stat = file.stat()?;
        self.confirm_written(file, &stat)?;
        self.record_findings(file, stat)?;
        file.masker.known.unsearched.lock().remove(&stat.id);
        Ok(())
    }

    fn record_findings(&mut self, file: &OpenFile, stat: Stat) -> Answer<()> {
        let store = &file.masker.store;
        let has_values = !self.spans.is_empty() || file.has_stored_values(&stat);
        let Some(engine) = self.engine.clone().filter(|_| self.is_written() && self.describes(&stat)) else {
            return Ok(());
        };
        if file.masker.role == Role::Task || stat.nlink == 0 {
            return Ok(());
        }
        // In a small file of a format that is not looked into, the scan below finds all that could withhold it.
        if !has_values
            && stat.size <= LARGEST_CONTAINER
            && file.format()?.is_some_and(|format| format.is_opened() || stat.size > LARGEST)
        {
            return self.record_own_container(file);
        }
        if stat.size > LARGEST {
            return self.record_guess_in_large(file, &stat);
        }
        let mut pass = Pass::new(store, file.masker.searches(&engine, &[file.path]), Vec::new());
        file.each_chunk(0..stat.size, |offset, chunk| pass.feed(offset, chunk))?;
        let Scanned { spans: mut own, blocks, digest, passwords } = pass.findings();
        if !self.checked.hashes().is_some_and(|hashes| hashes.agree(0, blocks.iter().copied())) {
            // Some of it is another process's, so none of it is taken for the agent's.
            self.doubt();
            return Ok(());
        }
        let place = |span: &Span| (span.start, span.end());
        own.retain(|found| {
            !self.spans[overlapping(&self.spans, found.start..found.end())].iter().any(|it| place(it) == place(found))
        });

        let has_guess = has_guess(&passwords, &self.spans);
        if has_guess {
            record_guess(file, &stat)?;
        }

        let lock = (has_values || !own.is_empty()).then(|| file.lock(&stat)).transpose()?;
        if !self.describes(&file.stat()?) {
            return Ok(());
        }
        if let Some(lock) = &lock {
            self.saved = match has_values.then(|| self.save(file, &stat, lock, Placeholders::Literal)).transpose() {
                Err(fault) if fault.errno() == Errno::BUSY => {
                    self.doubt();
                    return Ok(());
                }
                saved => saved?,
            };
            let masked = self.saved.iter().flat_map(|saved| &saved.placed).map(|(start, value)| (*start, value.id));
            let exact = Exact { digest, masked: masked.collect(), own: own.iter().map(place).collect() };
            store.update(|contents, batch| {
                let mut record = contents.at(file.path);
                record.own = own.iter().filter(|it| pass::may_be_own(it)).map(|it| xxh3_64(&it.placeholder)).collect();
                record.own.extend(has_guess.then_some(GUESSED));
                record.exact = Some(exact);
                batch.file(contents, file.path.into(), record);
            })?;
        }
        self.checked = Checked::Scanned(blocks.into());
        Ok(())
    }

    /// Whether the file may hold the agent's guess at a password although the record of its path does not say so.
    pub(super) fn may_hold_guess(&self, file: &OpenFile, stat: &Stat) -> bool {
        let (store, is_new) = (&file.masker.store, self.engine.is_none());
        let alias = passwords::alias_of(store, stat);
        // A new mask, such as `explain` makes, does not know what the agent has just written.
        (is_new && file.masker.known.unsearched.lock().contains(&stat.id))
            || (stat.nlink == 0 && self.is_written())
            || store.cached().at(&alias).own.contains(&GUESSED)
    }

    fn record_guess_in_large(&self, file: &OpenFile, stat: &Stat) -> Answer<()> {
        let Some(passwords) = file.masker.known.passwords() else { return Ok(()) };
        if stat.size <= LARGEST_SEARCHED {
            let mut search = PasswordSearch::new(passwords, file.path);
            file.each_chunk(0..stat.size, |_, chunk| search.feed(chunk))?;
            if !has_guess(&search.finish(), &self.spans) {
                return Ok(());
            }
        }
        record_guess(file, stat)
    }

    /// Records that the agent knows all of this container, so that no later scan withholds it. The file is not read. The
    /// hashes are of what the agent wrote, so they match nothing else.
    fn record_own_container(&mut self, file: &OpenFile) -> Answer<()> {
        let (Checked::Written(hashes), size) = (&mut self.checked, self.stamp.size) else { return Ok(()) };
        let digest = blocks::digest(size, (0..size.div_ceil(BLOCK as u64)).map(|block| hashes.get(block)));
        file.masker.store.update(|contents, batch| {
            let exact = Some(Exact { digest, masked: Vec::new(), own: Vec::new() });
            batch.file(contents, file.path.into(), Record { exact, ..contents.at(file.path) });
        })?;
        (self.checked, self.is_container) = (Checked::Scanned(std::mem::take(hashes)), true);
        Ok(())
    }
}

/// Whether the agent has written one of the `copies` of a password, as opposed to keeping a masked one.
fn has_guess(copies: &[Span], masked: &[Span]) -> bool {
    let covers = |span: &Span, copy: &Span| span.start <= copy.start && copy.end() <= span.end();
    copies.iter().any(|copy| !masked[overlapping(masked, copy.start..copy.end())].iter().any(|span| covers(span, copy)))
}

/// Records that the agent may have written a guess at a human password into the file.
fn record_guess(file: &OpenFile, stat: &Stat) -> Answer<()> {
    file.masker.store.update(|contents, batch| {
        for path in [file.path, &passwords::alias_of(&file.masker.store, stat)] {
            let mut record = contents.at(path);
            if !record.own.contains(&GUESSED) {
                record.own.push(GUESSED);
                batch.file(contents, path.into(), record);
            }
        }
    })
}
