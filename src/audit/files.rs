//! The files of one log: `NAME` is being written, and `NAME.000001`, `NAME.000002`… came before it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat};

const DIGITS: usize = 6;

/// Holds the directory open, so that a view mounted over it later cannot turn a write to the log into a request to
/// the very daemon that is writing.
pub(super) struct Files {
    dir: OwnedFd,
    name: OsString,
}

/// A rotated file's number, or `None` for the file being written.
pub(super) type Part = Option<u64>;

impl Files {
    /// `path` is absolute.
    pub fn of(path: &Path) -> io::Result<Self> {
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        let dir = rustix::fs::open(dir, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { dir, name: name.to_owned() })
    }

    pub fn name(&self, part: Part) -> OsString {
        let mut name = self.name.clone();
        if let Some(number) = part {
            name.push(format!(".{number:0DIGITS$}"));
        }
        name
    }

    /// The numbers of the rotated files, oldest first.
    pub fn rotated(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in Dir::read_from(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let number =
                name.rsplit(|&byte| byte == b'.').next().and_then(|end| str::from_utf8(end).ok()?.parse().ok());
            numbers.extend(number.filter(|&number| self.name(Some(number)).as_bytes() == name));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn stat(&self, part: Part) -> io::Result<Stat> {
        Ok(rustix::fs::statat(&self.dir, self.name(part), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn open(&self, part: Part, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(rustix::fs::openat(&self.dir, self.name(part), flags, Mode::RUSR | Mode::WUSR)?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    /// Gives the file being written a number. It is one rename, so a crash leaves nothing half done.
    pub fn retire(&self, number: u64) -> io::Result<()> {
        let (from, to) = (self.name(None), self.name(Some(number)));
        Ok(rustix::fs::renameat(&self.dir, from, &self.dir, to)?)
    }

    pub fn remove(&self, number: u64) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.dir, self.name(Some(number)), AtFlags::empty())?)
    }
}

pub(super) fn same_file(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}
