//! The agent's own secrets: the fake tokens and generated keys that it writes.
//!
//! They read back unmasked at once, because a written file is not scanned. For that to last beyond the next scan, the
//! store must be told which findings in the file are the agent's.

use xxhash_rust::xxh3::xxh3_64;

use super::blocks::{self, BLOCK};
use super::file::{Checked, FileMask};
use super::open_file::OpenFile;
use super::pass::{self, Pass, Scanned};
use super::saved::Placeholders;
use super::spans::overlapping;
use crate::backing::Errno;
use crate::detect::Span;
use crate::fault::Answer;
use crate::role::Role;
use crate::store::{Exact, Record};

/// In a larger file that is no container, the agent's own secrets read back only until the next mount.
const LARGEST: u64 = 4 << 20;
/// One call can make a sparse file of any size, and even the hashes of its holes take time to go through.
const LARGEST_CONTAINER: u64 = 64 << 30;

impl FileMask {
    /// Scans a file that the agent has written, and records the findings in it as the agent's own.
    pub fn record_own_secrets(&mut self, file: &OpenFile) -> Answer<()> {
        let (store, stat) = (&file.masker.store, file.stat()?);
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
            return Ok(());
        }
        let mut pass = Pass::new(store, vec![engine.scanner(file.path)], Vec::new());
        file.each_chunk(0..stat.size, |offset, chunk| pass.feed(offset, chunk))?;
        let Scanned { spans: mut own, blocks, digest } = pass.findings();
        if !self.checked.hashes().is_some_and(|hashes| hashes.agree(0, blocks.iter().copied())) {
            // Some of it is another process's, so none of it is taken for the agent's.
            self.doubt();
            return Ok(());
        }
        let place = |span: &Span| (span.start, span.end());
        own.retain(|found| {
            !self.spans[overlapping(&self.spans, found.start..found.end())].iter().any(|it| place(it) == place(found))
        });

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
                record.exact = Some(exact);
                batch.file(contents, file.path.into(), record);
            })?;
        }
        self.checked = Checked::Scanned(blocks.into());
        Ok(())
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
