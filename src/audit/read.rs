//! Reads a log's lines in order, across rotated files, while writers go on appending and rotating.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, inotify};
use serde::Deserialize;

use super::files::{Files, Part};
use super::record::{Record, VERSION, starts_like_log};
use crate::backing::Stat;
use crate::error::{Context, Error, Result};
use crate::text::shown;

/// No writer makes a line nearly this long. A longer one is cut off here, and then counts as torn.
const MAX_LINE_BYTES: usize = 1 << 20;

pub(crate) struct Reader {
    path: PathBuf,
    files: Files,
    /// The file being read, or last read.
    open: Option<Open>,
    /// The number of the newest rotated file that the reader has opened or skipped.
    reached: u64,
    /// An inotify descriptor for the log's directory, if the reader is following the log.
    watch: Option<OwnedFd>,
    text: Vec<u8>,
    /// Whether `text` has been returned as a line, and so must be cleared before more is read.
    spent: bool,
}

struct Open {
    input: BufReader<File>,
    name: Box<OsStr>,
    lines: u64,
}

pub(crate) struct Line<'a> {
    /// The text of the line, without its line end.
    pub text: &'a [u8],
    file: &'a OsStr,
    number: u64,
}

impl Line<'_> {
    /// Returns where the line is, as `file:line`.
    pub fn place(&self) -> String {
        format!("{}:{}", shown(self.file), self.number)
    }

    /// Parses the line. Returns `None` if it holds no event, as when a crash has torn it.
    pub fn record(&self) -> Result<Option<Record<'_>>> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u32,
        }
        let Ok(text) = str::from_utf8(self.text) else { return Ok(None) };
        let record = serde_json::from_str::<Record<'_>>(text).ok();
        let version =
            record.as_ref().map(|record| record.v).or_else(|| Some(serde_json::from_str::<Versioned>(text).ok()?.v));
        match version {
            Some(version) if version > VERSION => Err(Error::failure(format!(
                "{} is in format {version}, and this veilfs reads up to {VERSION}; upgrade veilfs",
                self.place()
            ))),
            _ => Ok(record),
        }
    }
}

impl Reader {
    /// `path` is absolute and free of symlinks. With `follow`, a line that is still being written is left for later.
    pub fn open(path: &Path, follow: bool) -> Result<Self> {
        let files = Files::of(path).context(|| cannot_read(path))?;
        let watch = path.parent().filter(|_| follow).map(watch).transpose().context(|| cannot_read(path))?;
        Ok(Self { path: path.to_owned(), files, open: None, reached: 0, watch, text: Vec::new(), spent: false })
    }

    /// Whether there is a log at `path`. For a moment after a rotation it has rotated files only.
    pub fn exists(path: &Path) -> bool {
        path.try_exists().unwrap_or(true)
            || Files::of(path).and_then(|files| files.rotated()).is_ok_and(|all| !all.is_empty())
    }

    /// The next line that is not blank. `None` at the end of what has been written so far.
    pub fn next(&mut self) -> Result<Option<Line<'_>>> {
        while self.fill().context(|| cannot_read(&self.path))? {
            self.spent = true;
            self.open.iter_mut().for_each(|open| open.lines += 1);
            if self.text.trim_ascii().is_empty() {
                continue;
            }
            let text = self.text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.text).trim_ascii();
            let line = self.open.as_ref().map(|open| Line { text, file: &open.name, number: open.lines });
            if line.as_ref().is_some_and(|line| line.number == 1) && !text.starts_with(b"{") && !starts_like_log(text) {
                return Err(Error::usage(format!("{} is not an audit log", shown(&self.path))));
            }
            return Ok(line);
        }
        Ok(None)
    }

    /// Sleeps until there may be more. False if the reader is not following.
    pub fn wait(&self) -> Result<bool> {
        let Some(watch) = &self.watch else { return Ok(false) };
        rustix::io::retry_on_intr(|| rustix::io::read(watch, &mut [0; 4096])).context(|| cannot_read(&self.path))?;
        Ok(true)
    }

    /// Reads the next line into `text`, moving on to the next file if need be. Returns whether there was a line.
    fn fill(&mut self) -> io::Result<bool> {
        if std::mem::take(&mut self.spent) {
            self.text.clear();
        }
        loop {
            if self.read_line()? {
                return Ok(true);
            }
            let reached = self.reached;
            let Some(next) = self.successor()? else { return Ok(self.watch.is_none() && !self.text.is_empty()) };
            // A file with a successor is complete, but it may have grown since the read above.
            if self.read_line()? || !self.text.is_empty() {
                self.reached = reached;
                return Ok(true);
            }
            self.open = Some(next);
        }
    }

    /// Reads on in the open file, and returns whether `text` now holds a whole line.
    fn read_line(&mut self) -> io::Result<bool> {
        let Some(Open { input, .. }) = &mut self.open else { return Ok(false) };
        input.take((MAX_LINE_BYTES - self.text.len()) as u64).read_until(b'\n', &mut self.text)?;
        if self.text.ends_with(b"\n") {
            return Ok(true);
        }
        Ok(self.text.len() == MAX_LINE_BYTES && input.skip_until(b'\n')? > 0)
    }

    /// The file that comes after the open one.
    fn successor(&mut self) -> io::Result<Option<Open>> {
        // The current file is opened before the directory is listed. If it is rotated in between, it shows up in the
        // list, so no file is skipped.
        let current = self.part(None)?;
        let id = |open: &Open| Stat::of(open.input.get_ref()).map(|stat| stat.id);
        let mine = self.open.as_ref().map(id).transpose()?;
        let is_other = |open: &Open| mine.is_none_or(|mine| id(open) != Ok(mine));
        // A listing can miss a file that is rotated while it runs, and still show a later one. So the directory is
        // listed twice. The second listing is sure to be complete up to the newest file of the first.
        let newest = self.files.rotated()?.pop();
        for number in self.files.rotated()? {
            if number > self.reached && Some(number) <= newest {
                self.reached = number;
                if let Some(next) = self.part(Some(number))?.filter(is_other) {
                    return Ok(Some(next));
                }
            }
        }
        Ok(current.filter(is_other))
    }

    fn part(&self, part: Part) -> io::Result<Option<Open>> {
        match self.files.open(part, OFlags::RDONLY) {
            Ok(file) => {
                let input = BufReader::with_capacity(64 << 10, file);
                Ok(Some(Open { input, name: self.files.name(part).into(), lines: 0 }))
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(cause),
        }
    }
}

fn watch(dir: &Path) -> io::Result<OwnedFd> {
    let watch = inotify::init(inotify::CreateFlags::CLOEXEC)?;
    inotify::add_watch(&watch, dir, inotify::WatchFlags::MODIFY | inotify::WatchFlags::MOVED_TO)?;
    Ok(watch)
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read the audit log {}", shown(path))
}
