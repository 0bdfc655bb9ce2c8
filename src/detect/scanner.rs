//! Scans a file of any size in bounded memory.
//!
//! The file is cut into blocks at offsets that are always the same. Each block is searched together with a margin on
//! both sides, and the block with its margins is called a *window*. So the result does not depend on the chunks in
//! which the file arrives.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::found::{Form, Found};
use super::kind::{Kind, Layout, Syntax};
use super::placeholder::Labels;
use super::search::LOOK_BACK;
use super::table::Tables;
use super::wide::Wide;
use super::{Engine, Span, env_keys, lone, pem};

const BLOCK: usize = 128 << 10;
const MARGIN: usize = 64 << 10;

/// One reading of a file, block by block. Positions are relative to the window, which starts at `base`.
#[derive(Clone, Default)]
struct Pass {
    path: PathBuf,
    syntax: Syntax,
    layout: Layout,
    tables: Tables,
    labels: Labels,
    /// The bytes from `base` on, when the file comes in chunks.
    buffer: Vec<u8>,
    base: u64,
    /// Where in the window the current block starts.
    block: usize,
    /// The end of the last span.
    masked: usize,
    /// Findings that the next block may still add to.
    pending: Vec<Found>,
    /// The end and the rule of a secret that ran into the end of the last window.
    open: Option<(usize, Arc<str>)>,
    spans: Vec<Span>,
}

impl Pass {
    fn new(path: &Path) -> Self {
        let Kind(syntax, layout) = Kind::of(path);
        let syntax = if layout == Layout::Settings { Syntax::Settings } else { syntax };
        Self {
            path: path.into(),
            syntax,
            layout,
            tables: Tables::new(layout == Layout::Table),
            labels: Labels::new(path),
            ..Self::default()
        }
    }

    fn window_len(&self) -> usize {
        self.block + BLOCK + MARGIN
    }

    /// Searches the next block. `text` is its whole window, or all that is left of the file if that is less.
    fn search(&mut self, engine: &Engine, text: &[u8]) {
        let last = text.len() < self.window_len();
        let end = if last { text.len() } else { self.block + BLOCK };
        if self.base == 0 && self.block == 0 {
            // An export may pad its cells with zero bytes, and is a table all the same.
            if self.layout != Layout::Table {
                self.syntax = self.syntax.refined(text);
            }
            if let Layout::Lone(meaning) = self.layout
                && last
            {
                lone::find(text, meaning, &mut self.pending);
                engine.drop_harmless(text, self.syntax, &mut self.pending);
            }
        }
        if let Some((at, rule)) = self.open.take() {
            let lines = pem::body(text, at, true).into_iter().filter(|line| line.len() >= 4).collect();
            self.pending.extend(engine.key_lines(text, lines, rule));
        }
        engine.search_on(text, self.block..end, self.syntax, self.masked, &mut self.tables, &mut self.pending);
        let runs_on = |one: &&Found| one.is_strong() && one.range.end + 16 > text.len();
        self.open = self.pending.last().filter(runs_on).map(|one| (one.range.end, one.rule.clone()));
        let ready = self.pending.partition_point(|one| last || one.range.start < end - LOOK_BACK);
        for mut found in self.pending.drain(..ready) {
            if found.range.start < self.masked {
                (found.range.start, found.form) = (self.masked, Form::Weak);
            }
            if found.range.len() >= 4 && !engine.accepts_found(&self.path, text, &found) {
                let end = found.range.end;
                let span = self.labels.span(engine, text, self.masked, found);
                self.spans.push(Span { start: self.base + span.start, ..span });
                self.masked = end;
            }
        }
    }

    /// Searches a full window and moves on. Returns by how many bytes the window has moved.
    fn advance(&mut self, engine: &Engine, text: &[u8]) -> usize {
        self.search(engine, text);
        let moved = self.block + BLOCK - MARGIN;
        (self.base, self.block, self.masked) = (self.base + moved as u64, MARGIN, self.masked.saturating_sub(moved));
        self.pending.iter_mut().for_each(|one| one.range = one.range.start - moved..one.range.end - moved);
        self.tables.shift(moved);
        self.open.iter_mut().for_each(|(at, _)| *at -= moved);
        moved
    }

    fn feed(&mut self, engine: &Engine, mut bytes: &[u8]) {
        let mut buffer = std::mem::take(&mut self.buffer);
        while let Some(missing) = bytes.split_off(..self.window_len() - buffer.len()) {
            buffer.extend_from_slice(missing);
            let moved = self.advance(engine, &buffer);
            buffer.drain(..moved);
        }
        buffer.extend_from_slice(bytes);
        self.buffer = buffer;
    }

    /// `rest` is the file from `base` to its end.
    fn finish(mut self, engine: &Engine, mut rest: &[u8]) -> Vec<Span> {
        while let Some(window) = rest.get(..self.window_len()) {
            rest = &rest[self.advance(engine, window)..];
        }
        self.search(engine, rest);
        self.spans
    }
}

#[derive(Clone)]
enum Reader {
    Rules(Pass),
    Keys(env_keys::Reader),
}

impl Reader {
    fn feed(&mut self, engine: &Engine, bytes: &[u8]) {
        match self {
            Self::Rules(pass) => pass.feed(engine, bytes),
            Self::Keys(reader) => reader.feed(bytes),
        }
    }

    fn finish(self, engine: &Engine) -> Vec<Span> {
        match self {
            Self::Rules(mut pass) => {
                let rest = std::mem::take(&mut pass.buffer);
                pass.finish(engine, &rest)
            }
            Self::Keys(reader) => reader.finish(engine),
        }
    }
}

/// Scans one file, a chunk at a time. Any chunking gives the same result.
#[derive(Clone)]
pub(crate) struct Scanner {
    engine: Engine,
    bytes: Reader,
    /// The file's start until the encoding is known; after that, the start of a split code unit.
    held: Vec<u8>,
    begun: bool,
    /// A second reading of a file that has a UTF-16 or UTF-32 byte order mark. The file is still read as plain bytes
    /// too, because tools append ASCII to such files.
    wide: Option<(Wide, Box<Reader>)>,
}

impl Scanner {
    fn new(engine: &Engine, bytes: Reader) -> Self {
        Self { engine: engine.clone(), bytes, held: Vec::new(), begun: false, wide: None }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if self.begun {
            return self.read(bytes);
        }
        let (start, rest) = bytes.split_at(bytes.len().min(4 - self.held.len()));
        self.held.extend_from_slice(start);
        if self.held.len() == 4 {
            self.begin();
            self.read(rest);
        }
    }

    fn begin(&mut self) {
        let start = std::mem::take(&mut self.held);
        self.begun = true;
        self.wide = Wide::of(&start).map(|wide| (wide, Box::new(self.bytes.clone())));
        self.read(&start);
    }

    fn read(&mut self, bytes: &[u8]) {
        self.bytes.feed(&self.engine, bytes);
        if let Some((wide, reader)) = &mut self.wide {
            for chunk in bytes.chunks(BLOCK) {
                self.held.extend_from_slice(chunk);
                reader.feed(&self.engine, &wide.narrowed(&self.held));
                self.held.drain(..self.held.len() / wide.width * wide.width);
            }
        }
    }

    pub fn finish(mut self) -> Vec<Span> {
        if !self.begun {
            self.begin();
        }
        let Some((wide, reader)) = self.wide else { return self.bytes.finish(&self.engine) };
        let mut spans: Vec<_> = reader.finish(&self.engine).into_iter().map(|span| wide.widened(span)).collect();
        if matches!(self.bytes, Reader::Rules(_)) {
            let mut plain = self.bytes.finish(&self.engine);
            plain.retain(|span| {
                let next = spans.partition_point(|other| other.end() <= span.start);
                spans.get(next).is_none_or(|other| other.start >= span.end())
            });
            spans.append(&mut plain);
            spans.sort_by_key(|span| span.start);
        }
        spans
    }
}

impl Engine {
    /// Returns a scanner for the file at `path`, which is relative to the project.
    pub fn scanner(&self, path: &Path) -> Scanner {
        Scanner::new(self, Reader::Rules(Pass::new(path)))
    }

    /// Returns a scanner for an emptied file under `env_files = "keys"`. It masks everything except names and harmless
    /// values.
    pub fn env_scanner(&self, path: &Path) -> Scanner {
        Scanner::new(self, Reader::Keys(env_keys::Reader::new(path)))
    }

    /// Returns what a scanner would find in `bytes`, without copying them.
    pub fn scan(&self, path: &Path, bytes: &[u8]) -> Vec<Span> {
        if Wide::of(bytes).is_none() {
            return Pass::new(path).finish(self, bytes);
        }
        let mut scanner = self.scanner(path);
        scanner.feed(bytes);
        scanner.finish()
    }

    /// Masks short free text, such as a command line.
    pub fn mask(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        super::apply(&Pass { syntax: Syntax::Command, ..Pass::new(Path::new("")) }.finish(self, bytes), &mut masked);
        masked
    }
}
