//! Replaces a file whole or not at all.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags, RenameFlags};

use super::{Errno, Io, OWN_SUFFIX, Stat, Tree, present, random, rename, split, write_all_at};

impl Tree {
    /// Puts `content` at `path` whole or not at all, durably.
    pub fn replace(&self, path: &Path, content: &[u8], mode: u32) -> Io<()> {
        self.put(path, content, mode, |draft, name| draft.finish(name, RenameFlags::empty()))
    }

    /// As [`Self::replace`], for a file which another program may write meanwhile; see [`Draft::finish_if`].
    pub fn replace_if(&self, path: &Path, content: &[u8], mode: u32, is_wanted: impl FnOnce() -> bool) -> Io<()> {
        self.put(path, content, mode, |draft, name| draft.finish_if(name, is_wanted))
    }

    fn put(&self, path: &Path, content: &[u8], mode: u32, finish: impl FnOnce(&Draft, &OsStr) -> Io<()>) -> Io<()> {
        let (dir, name) = self.make_parent(path)?;
        let draft = Draft::new(dir.as_fd(), mode)?;
        write_all_at(&draft.file, content, 0)?;
        if let Some(old) = present(Stat::at(&dir, name))? {
            // Only root can give a file away, and only root needs to.
            let _ = std::os::unix::fs::fchown(&draft.file, Some(old.uid), Some(old.gid));
        }
        fs::fsync(&draft.file)?;
        finish(&draft, name)?;
        fs::fsync(self.open_dir(split(path)?.0)?)
    }
}

/// As [`Tree::replace`], for a file that is named by its whole path and whose directory exists.
pub(crate) fn replace(file: &Path, content: &[u8], mode: u32) -> Io<()> {
    let (dir, name) = split(file)?;
    Tree::at(dir)?.replace(Path::new(name), content, mode)
}

pub(crate) fn replace_if(file: &Path, content: &[u8], mode: u32, is_wanted: impl FnOnce() -> bool) -> Io<()> {
    let (dir, name) = split(file)?;
    Tree::at(dir)?.replace_if(Path::new(name), content, mode, is_wanted)
}

/// A file under a name that the view never serves, removed unless it is finished.
pub(crate) struct Draft<'a> {
    dir: BorrowedFd<'a>,
    name: String,
    pub file: File,
}

impl<'a> Draft<'a> {
    pub fn new(dir: BorrowedFd<'a>, mode: u32) -> Io<Self> {
        let name = format!(".{}{OWN_SUFFIX}", hex::encode(random::<8>()?));
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let draft = Self { dir, file: fs::openat(dir, &name, flags, Mode::RUSR | Mode::WUSR)?.into(), name };
        fs::fchmod(&draft.file, Mode::from_raw_mode(mode & 0o777))?;
        Ok(draft)
    }

    pub fn finish(&self, name: &OsStr, flags: RenameFlags) -> Io<()> {
        rename((self.dir, self.name.as_ref()), (self.dir, name), flags)
    }

    /// Takes the place of what is at `name`. It fails with EAGAIN if `is_wanted` does not hold, or if the file there
    /// changes after that was asked.
    pub fn finish_if(&self, name: &OsStr, is_wanted: impl FnOnce() -> bool) -> Io<()> {
        let old = present(Stat::at(self.dir, name))?;
        if !is_wanted() {
            return Err(Errno::AGAIN);
        }
        let Some(old) = old else {
            let made = self.finish(name, RenameFlags::NOREPLACE);
            return made.map_err(|errno| if errno == Errno::EXIST { Errno::AGAIN } else { errno });
        };
        // No call renames on a condition. An exchange keeps what was there, so that it can be checked and put back.
        match if old.is_file() { self.finish(name, RenameFlags::EXCHANGE) } else { Err(Errno::INVAL) } {
            Err(Errno::INVAL) => return self.finish(name, RenameFlags::empty()),
            Err(Errno::NOENT) => return Err(Errno::AGAIN),
            exchanged => exchanged?,
        }
        let is_old = |now: Stat| (now.id, now.size, now.mtime) == (old.id, old.size, old.mtime);
        if Stat::at(self.dir, self.name.as_ref()).is_ok_and(is_old) {
            return Ok(());
        }
        self.finish(name, RenameFlags::empty())?;
        Err(Errno::AGAIN)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = fs::unlinkat(self.dir, &self.name, fs::AtFlags::empty());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_write_that_comes_after_the_last_check_is_kept() {
        for (old, by_rename) in [(None, false), (Some("old"), false), (Some("old"), true)] {
            let dir = tempfile::tempdir().unwrap();
            let (file, beside) = (dir.path().join("login"), dir.path().join("beside"));
            old.inspect(|old| fs::write(&file, old).unwrap());
            let write_late = || {
                fs::write(if by_rename { &beside } else { &file }, "theirs").unwrap();
                !by_rename || fs::rename(&beside, &file).is_ok()
            };
            assert_eq!(replace_if(&file, b"ours", 0o600, write_late), Err(Errno::AGAIN));
            assert_eq!(fs::read_to_string(&file).unwrap(), "theirs");

            replace_if(&file, b"ours", 0o600, || true).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), "ours");
            assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        }
    }
}
