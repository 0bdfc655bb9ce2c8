//! The store's file: checksummed lines that several processes append to under a lock.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, OFlags};
use xxhash_rust::xxh3::xxh3_64;
use zeroize::Zeroizing;

use super::format::Line;
use super::lock::Lock;
use crate::backing::{self, Errno, Io, Stat, Tree, errno};
use crate::secret::Secret;

pub(super) const NAME: &str = "journal";
pub(super) const REPLACED: &str = "journal.replaced";

pub(super) enum Unreadable {
    Io(Errno),
    /// The line with this number is damaged.
    Line(usize),
    Version(u32),
    /// Another store has taken its place. It has been saved as [`REPLACED`].
    Replaced,
}

impl From<Errno> for Unreadable {
    fn from(errno: Errno) -> Self {
        Self::Io(errno)
    }
}

pub(super) struct Journal {
    dir: PathBuf,
    tree: Tree,
    file: Option<File>,
    /// The length of the whole lines read so far, and their number.
    pub length: u64,
    lines: usize,
}

impl Journal {
    pub fn new(dir: PathBuf) -> Io<Self> {
        Ok(Self { tree: Tree::at(&dir)?, dir, file: None, length: 0, lines: 0 })
    }

    pub fn exists(&self) -> Io<bool> {
        Ok(backing::present(self.tree.stat(Path::new(NAME)))?.is_some())
    }

    pub fn lock(&self) -> Io<Lock> {
        Lock::whole(&self.dir.join("lock"))
    }

    pub fn is_current(&self) -> bool {
        self.file
            .as_ref()
            .and_then(|file| Stat::of(file).ok())
            .is_some_and(|stat| stat.nlink > 0 && stat.size == self.length)
    }

    /// The lines not yet seen: all of them, from the first, once the journal has been rewritten.
    pub fn catch_up(&mut self, _: &Lock) -> Result<Vec<Line>, Unreadable> {
        let is_unchanged = self.is_still_named()?;
        let file = match self.file.take() {
            Some(file) if is_unchanged => file,
            _ => {
                (self.length, self.lines) = (0, 0);
                self.tree.file(Path::new(NAME), OFlags::RDWR)?
            }
        };
        let bytes = Zeroizing::new(backing::read_range(&file, self.length..Stat::of(&file)?.size)?);
        let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |end| end + 1);
        let mut lines = Vec::new();
        for text in bytes[..whole].split_inclusive(|&byte| byte == b'\n') {
            lines.push(decode(text).ok_or(Unreadable::Line(self.lines + lines.len() + 1))?);
            if let [Line::Store { version, .. }] = lines[..]
                && version != super::format::VERSION
            {
                return Err(Unreadable::Version(version));
            }
        }
        if self.length == 0 && !matches!(lines.first(), Some(Line::Store { .. })) {
            return Err(Unreadable::Line(1));
        }
        self.length += whole as u64;
        self.lines += lines.len();
        if whole < bytes.len() {
            // A writer died in mid-line, before anything relied on that line.
            rustix::fs::ftruncate(&file, self.length)?;
        }
        self.file = Some(file);
        Ok(lines)
    }

    /// Whether the open file is still the journal. If it has been removed, alone or with its directory, it is written
    /// again, so that nothing which it masks comes to show. For the same reason, no other store is taken in its place.
    fn is_still_named(&mut self) -> Result<bool, Unreadable> {
        let Some(file) = &self.file else { return Ok(false) };
        let (open, named) = (Stat::of(file)?, backing::present(Stat::at(CWD, self.dir.join(NAME).as_os_str()))?);
        if named.is_some_and(|named| named.id == open.id) {
            return Ok(true);
        }
        self.tree = Tree::at(&self.dir)?;
        let content = || backing::read_range(file, 0..open.size).map(Zeroizing::new);
        if named.is_none() {
            self.tree.replace(Path::new(NAME), &content()?, 0o600)?;
        } else if let Some(key) = key_of(&self.tree.file(Path::new(NAME), OFlags::RDONLY)?)
            && key_of(file).is_some_and(|own| own != key)
        {
            if self.tree.file(Path::new(REPLACED), OFlags::RDONLY).ok().and_then(|it| key_of(&it)) != key_of(file) {
                self.tree.replace(Path::new(REPLACED), &content()?, 0o600)?;
            }
            return Err(Unreadable::Replaced);
        }
        Ok(false)
    }

    pub fn append(&mut self, _: &Lock, lines: &[Line], durably: bool) -> Io<()> {
        let file = self.file.as_ref().ok_or(Errno::IO)?;
        let bytes = encode(lines)?;
        let written = backing::write_all_at(file, &bytes, self.length)
            .and_then(|()| if durably { rustix::fs::fdatasync(file) } else { Ok(()) });
        if written.is_err() {
            let _ = rustix::fs::ftruncate(file, self.length);
            return written;
        }
        self.length += bytes.len() as u64;
        self.lines += lines.len();
        Ok(())
    }

    /// Replaces the journal with lines that [`encode`] has made.
    pub fn rewrite(&mut self, _: &Lock, lines: &[u8]) -> Io<()> {
        // A draft that a crash left behind would keep values that the user prunes.
        for entry in backing::list(self.tree.open_dir(Path::new(""))?)? {
            if entry.name.to_string_lossy().ends_with(backing::OWN_SUFFIX) {
                std::fs::remove_file(self.dir.join(entry.name)).map_err(errno)?;
            }
        }
        self.tree.replace(Path::new(NAME), lines, 0o600)
    }
}

fn key_of(journal: &File) -> Option<Secret> {
    let start = Zeroizing::new(backing::read_range(journal, 0..Stat::of(journal).ok()?.size.min(1 << 10)).ok()?);
    match decode(start.split_inclusive(|&byte| byte == b'\n').next()?)? {
        Line::Store { key, .. } => Some(key),
        _ => None,
    }
}

pub(super) fn encode(lines: &[Line]) -> Io<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(Vec::new());
    for line in lines {
        let json = Zeroizing::new(serde_json::to_vec(line).map_err(|_| Errno::IO)?);
        bytes.extend(format!("{:016x} ", xxh3_64(&json)).bytes());
        bytes.extend_from_slice(&json);
        bytes.push(b'\n');
    }
    Ok(bytes)
}

fn decode(line: &[u8]) -> Option<Line> {
    let (sum, json) = line.strip_suffix(b"\n")?.split_at_checked(17)?;
    (sum == format!("{:016x} ", xxh3_64(json)).as_bytes()).then(|| serde_json::from_slice(json).ok())?
}
