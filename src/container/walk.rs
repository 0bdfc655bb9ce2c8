//! Goes through one container and everything that is nested in it, and stops at the first reason to withhold it.

use std::io::{BufReader, Read};
use std::path::Path;

use super::entry::{Entry, Inspector};
use super::format::Format;
use super::inspection::Inspection;
use super::limits;
use super::outcome::{Checked, Outcome, Withheld};
use super::source::Source;
use super::{archive, sqlite};
use crate::detect::Span;
use crate::policy::paths::Paths;

/// How much of an entry is scanned at a time.
const WINDOW: usize = 4 << 20;
/// How much of a window is scanned again with the next, so that no secret is cut in two.
const OVERLAP: usize = 64 << 10;

/// The baseline takes no larger file.
pub(crate) const MAX_ACCEPTED: u64 = 32 << 20;

impl Inspector<'_> {
    /// Judges the container at `path`. `spans` are what a plain scan of its bytes has found, which covers whatever lies
    /// between its entries. `database` is the SQLite database that it is a companion of, if any.
    pub fn inspect(
        self,
        path: &Path,
        format: Format,
        source: Source,
        spans: &[Span],
        database: Option<Source>,
    ) -> Outcome {
        let is_accepted = self.engine.has_baseline_for(path)
            && source.size <= MAX_ACCEPTED
            && source.read(0..source.size).is_ok_and(|content| self.engine.accepts(path, &content));
        if !is_accepted {
            return self.judge(path, format, source, spans, database);
        }
        // Even a container that the baseline has must not hold a known value.
        let lenient = Inspector { engine: &self.engine.known_values_only(), paths: &Paths::default() };
        match lenient.judge(path, format, source, &[], database) {
            Outcome::Withheld(withheld) if withheld.rule.starts_with("container-") => Outcome::Clean,
            outcome => outcome,
        }
    }

    fn judge(self, path: &Path, format: Format, source: Source, spans: &[Span], database: Option<Source>) -> Outcome {
        let inspection =
            Inspection::new(self, source.size, spans, |inspection, entry, content| inspection.judge(entry, content));
        let entry = Entry::outermost(path);
        let inside = format.check_size(source.size).and_then(|()| inspection.open(&entry, format, source, database));
        let plain = inspection.first_plain_finding().map(|rule| {
            Withheld::new(rule.clone(), format!("it holds a secret, and masking would break a {} file", format.name()))
        });
        match (inside.err().or(plain), inspection.unopened.get()) {
            (Some(withheld), _) => Outcome::Withheld(format.withheld(withheld)),
            (None, Some(format)) => Outcome::Unopened(format),
            (None, None) => Outcome::Clean,
        }
    }
}

impl Inspection<'_> {
    fn open(&self, entry: &Entry, format: Format, source: Source, database: Option<Source>) -> Checked {
        match format {
            Format::Zip => archive::zip(self, entry, source),
            Format::Sqlite(part) => sqlite::inspect(self, entry, part, source, database),
            Format::Tar => archive::tar(self, entry, &mut source.reader()),
            Format::Compressed(codec) => self.decompressed(entry, &mut codec.decoder(source.reader())),
            Format::GitBundle => {
                Err(entry.withheld(self.rules, "git-bundle", "is a git bundle, whose history cannot be masked"))
            }
            Format::Opaque(name) => {
                self.note_unopened(name);
                Ok(())
            }
        }
    }

    fn decompressed(&self, entry: &Entry, decoder: &mut dyn Read) -> Checked {
        self.judge(entry.decompressed(), &mut self.budget.metered(decoder))
    }

    /// Judges a file that has come out of a container.
    fn judge(&self, entry: Entry, content: &mut dyn Read) -> Checked {
        self.budget.spend(limits::ENTRY_COST)?;
        let mut bytes = Vec::new();
        let more = self.read_more(&entry, content, WINDOW as u64, &mut bytes)?;
        let entry = &entry.placed(bytes.len());
        let is_accepted = !more && entry.is_accepted(self.rules, &bytes);
        entry.check_name(self.rules, bytes.is_empty() || is_accepted)?;
        if is_accepted {
            return Ok(());
        }
        let format = if more { Format::by_start(&entry.path, &bytes) } else { Format::of(&entry.path, &bytes) };
        if format.is_some() {
            limits::check_depth(entry.depth + 1)?;
        }
        match format {
            Some(Format::Tar) => archive::tar(self, entry, &mut bytes.chain(content)),
            Some(Format::Compressed(codec)) => {
                self.decompressed(entry, &mut codec.decoder(BufReader::new(bytes.chain(content))))
            }
            Some(format @ (Format::Zip | Format::Sqlite(_) | Format::GitBundle)) => {
                self.read_more(entry, content, self.budget.room(), &mut bytes)?;
                let source = Source { bytes: &bytes, size: bytes.len() as u64 };
                self.budget.holding(source.size, || self.open(entry, format, source, None))?;
                entry.check_content(self.rules, &bytes)
            }
            Some(Format::Opaque(_)) | None => self.plain(entry, bytes, content, format),
        }
    }

    /// Scans a file window by window. `bytes` are its first window.
    fn plain(&self, entry: &Entry, mut bytes: Vec<u8>, rest: &mut dyn Read, format: Option<Format>) -> Checked {
        // A byte order mark stays at the start of each window.
        let kept = if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") { 4 } else { 0 };
        entry.check_content(self.rules, &bytes)?;
        while bytes.len() >= WINDOW {
            bytes.drain(kept..bytes.len() - OVERLAP);
            self.read_more(entry, rest, WINDOW as u64, &mut bytes)?;
            entry.check_content(self.rules, &bytes)?;
        }
        if let Some(format) = format.or_else(|| Format::by_tail(&bytes)) {
            self.note_unopened(format.name());
        }
        Ok(())
    }

    /// Appends up to `limit` bytes, and tells whether there may be more.
    fn read_more(&self, entry: &Entry, from: &mut dyn Read, limit: u64, to: &mut Vec<u8>) -> Result<bool, Withheld> {
        Ok(from.take(limit).read_to_end(to).map_err(|_| self.damaged(entry))? as u64 == limit)
    }
}
