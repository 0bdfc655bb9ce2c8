//! Names, opens and rotates the files of one log.
//!
//! `NAME` is the file being written. `NAME.000001`, `NAME.000002` and so on are the rotated files that came before it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, OFlags};

use crate::backing::{self, Stat, Tree};

const DIGITS: usize = 6;

/// The files of one log. The directory is held open, because a view may be mounted over its path later. A write to the
/// log would then be a request to the very process that is writing.
pub(super) struct Files {
    dir: Tree,
    name: OsString,
}

/// A rotated file's number, or `None` for the file being written.
pub(super) type Part = Option<u64>;

impl Files {
    /// `path` is absolute.
    pub fn of(path: &Path) -> io::Result<Self> {
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        Ok(Self { dir: Tree::at(dir)?, name: name.to_owned() })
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
        for entry in backing::list(self.dir.open_dir(Path::new(""))?)? {
            let number = Path::new(&entry.name).extension().and_then(|end| end.to_str()?.parse().ok());
            numbers.extend(number.filter(|&number| self.name(Some(number)) == entry.name));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn stat(&self, part: Part) -> io::Result<Stat> {
        Ok(self.dir.stat(self.name(part).as_ref())?)
    }

    pub fn open(&self, part: Part, flags: OFlags) -> io::Result<File> {
        let file = self.dir.known_file(self.name(part).as_ref(), flags)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    /// Renames the file being written to a rotated file with this number. It is one rename, so a crash leaves nothing
    /// half done.
    pub fn retire(&self, number: u64) -> io::Result<()> {
        let (from, to) = (self.name(None), self.name(Some(number)));
        Ok(rustix::fs::renameat(&self.dir, from, &self.dir, to)?)
    }

    pub fn remove(&self, number: u64) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.dir, self.name(Some(number)), AtFlags::empty())?)
    }
}
