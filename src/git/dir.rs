//! The shadow's directory, where the agent can plant anything. No access here follows a symlink or opens a pipe.
//!
//! The view takes no notice of what its own process changes, so each change ends with a run of `mv` or `rm`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bstr::ByteSlice;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::command::{self, Programs};
use super::object::MAX_OBJECT;
use crate::error::{Context, Error, Result};
use crate::state::create_private;
use crate::text::shown;

/// Lists the lock files that veilfs has taken, so that those of a killed process can be removed.
const TAKEN_LOCKS: &str = "locks";
const MAX_FILES: usize = 1 << 20;
const NAMES_A_COMMAND: usize = 1000;

/// Opens `path` below `top` with no symlink on the way. `None` if it is not there.
pub(super) fn open_beneath(top: impl AsFd, path: &Path, flags: OFlags) -> Result<Option<File>> {
    let flags = flags | OFlags::CLOEXEC;
    match rustix::fs::openat2(top, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS) {
        Ok(fd) => Ok(Some(fd.into())),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(Errno::LOOP) => Err(Error::failure(format!("{} is reached through a symlink", shown(path)))),
        Err(cause) => Err(cause).context(|| format!("cannot open {}", shown(path))),
    }
}

/// The content of a file that was opened with `O_PATH`, if it is a regular one of bounded size.
pub(super) fn content(place: &File, path: &Path) -> Result<Vec<u8>> {
    let failed = || format!("cannot read {}", shown(path));
    let mut bytes = Vec::new();
    reopened(place).and_then(|file| file.take(MAX_OBJECT + 1).read_to_end(&mut bytes)).context(failed)?;
    if bytes.len() as u64 > MAX_OBJECT {
        return Err("it is larger than 256 MiB").context(failed);
    }
    Ok(bytes)
}

/// Opens for reading what was opened with `O_PATH`, if it is a regular file.
pub(super) fn reopened(place: &File) -> std::io::Result<File> {
    if !place.metadata()?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    File::open(by_descriptor(place))
}

/// Paths are relative to the shadow's `.git`.
pub(super) struct Dir {
    overlay: OwnedFd,
    /// A private directory on the same filesystem, where files are made before they move in.
    stage: PathBuf,
    staged: AtomicU64,
    pub programs: Programs,
}

impl Dir {
    pub fn open(overlay: &Path, stage: PathBuf, programs: Programs) -> Result<Self> {
        let overlay = File::open(overlay).context(|| format!("cannot open {}", shown(overlay)))?.into();
        Ok(Self { overlay, stage, staged: AtomicU64::new(0), programs })
    }

    /// Opens with `O_PATH`.
    pub fn file(&self, path: impl AsRef<Path>) -> Result<Option<File>> {
        open_beneath(&self.overlay, &in_git(path), OFlags::PATH)
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        self.file(&path)?.map(|file| content(&file, &in_git(path))).transpose()
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        !matches!(self.file(path), Ok(None))
    }

    /// How long ago a git command last took a lock at the top, as every one that writes does.
    pub fn idle_for(&self) -> Duration {
        let changed = self.file("").ok().flatten().and_then(|top| top.metadata().ok()?.modified().ok());
        changed.and_then(|changed| changed.elapsed().ok()).unwrap_or(Duration::MAX)
    }

    pub fn list(&self, dir: impl AsRef<Path>) -> Result<Vec<(OsString, FileType)>> {
        let dir = in_git(dir);
        let Some(fd) = open_beneath(&self.overlay, &dir, OFlags::DIRECTORY)? else { return Ok(Vec::new()) };
        let failed = || format!("cannot list {}", shown(&dir));
        let mut names = Vec::new();
        for entry in rustix::fs::Dir::read_from(&fd).context(failed)? {
            let entry = entry.context(failed)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                FileType::Unknown => rustix::fs::statat(&fd, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
                kind => kind,
            };
            if name != "." && name != ".." {
                names.push((name.to_owned(), kind));
            }
        }
        Ok(names)
    }

    /// Everything below `top` that is not a directory.
    pub fn walk(&self, top: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (mut files, mut dirs) = (Vec::new(), vec![top.as_ref().to_owned()]);
        while let Some(dir) = dirs.pop() {
            for (name, kind) in self.list(&dir)? {
                if kind == FileType::Directory { &mut dirs } else { &mut files }.push(dir.join(name));
            }
            if files.len() > MAX_FILES {
                return Err(Error::failure(format!("{} holds over a million files", shown(in_git(top)))));
            }
        }
        Ok(files)
    }

    /// Gives a regular file a second name outside the shadow.
    pub fn link_out(&self, path: &Path, to: &Path) -> Result<()> {
        let Some(file) = self.file(path)?.filter(|file| file.metadata().is_ok_and(|it| it.is_file())) else {
            return Ok(());
        };
        rustix::fs::linkat(rustix::fs::CWD, by_descriptor(&file), rustix::fs::CWD, to, AtFlags::SYMLINK_FOLLOW)
            .context(|| format!("cannot link {}", shown(in_git(path))))
    }

    /// A new name in the stage.
    pub fn scratch(&self) -> Result<PathBuf> {
        create_private(&self.stage)?;
        Ok(self.stage.join(self.staged.fetch_add(1, Ordering::Relaxed).to_string()))
    }

    pub fn stage(&self, bytes: &[u8]) -> Result<PathBuf> {
        let file = self.scratch()?;
        fs::write(&file, bytes).context(|| format!("cannot write {}", shown(&file)))?;
        Ok(file)
    }

    /// Empties the stage, and removes the locks that a killed process left in the shadow.
    pub fn tidy(&self) -> Result<()> {
        for line in fs::read(self.stage.join(TAKEN_LOCKS)).unwrap_or_default().lines() {
            let Some((staged, lock)) = line.split_once_str(" ") else { continue };
            let lock = Path::new(OsStr::from_bytes(lock));
            let ours = fs::metadata(self.stage.join(OsStr::from_bytes(staged))).ok();
            let there = self.file(lock).ok().flatten().and_then(|file| file.metadata().ok());
            if ours.zip(there).is_some_and(|(ours, there)| ours.ino() == there.ino()) {
                self.remove(lock)?;
            }
        }
        match fs::remove_dir_all(&self.stage) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.context(|| format!("cannot empty {}", shown(&self.stage))),
        }
    }

    pub fn put(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        self.place(&self.stage(bytes)?, path)
    }

    /// Like `put`, but leaves a file alone that has this content already.
    pub fn ensure(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        if matches!(self.read(&path), Ok(Some(old)) if old == bytes) { Ok(()) } else { self.put(path, bytes) }
    }

    /// Moves a file or directory from the stage to `path`.
    pub fn place(&self, staged: &Path, path: impl AsRef<Path>) -> Result<()> {
        let (dir, name) = self.parent(path.as_ref())?;
        if matches!(open_beneath(&dir, Path::new(&name), OFlags::DIRECTORY), Ok(Some(_))) {
            self.tool(&dir, "rm", &["-rf"], [&name])?;
        }
        self.move_in(staged, &dir, &name)
    }

    fn move_in(&self, staged: &Path, dir: &File, name: &OsStr) -> Result<()> {
        self.hand_over(staged)?;
        self.tool(dir, "mv", &["-fT"], [staged.as_os_str(), name])
    }

    fn hand_over(&self, staged: &Path) -> Result<()> {
        self.programs.owner.map_or(Ok(()), |owner| owner.give(staged, 0))
    }

    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        if !self.has(&path) {
            return Ok(());
        }
        let (dir, name) = self.parent(path.as_ref())?;
        self.tool(&dir, "rm", &["-rf"], [&name])
    }

    /// Moves `path` out of the shadow, to the new name `to`.
    pub fn take(&self, path: impl AsRef<Path>, to: &Path) -> Result<()> {
        let (dir, name) = self.parent(path.as_ref())?;
        self.tool(&dir, "mv", &["-fT"], [&name, to.as_os_str()])
    }

    /// Moves those of `names` that are still in `dir` out of the shadow, into the directory `to`.
    pub fn take_all(&self, dir: &Path, names: &[&OsStr], to: &Path) -> Result<()> {
        let names: Vec<&OsStr> = names.iter().copied().filter(|name| self.has(dir.join(name))).collect();
        let dir = self.made(&in_git(dir))?;
        create_private(to)?;
        names
            .chunks(NAMES_A_COMMAND)
            .try_for_each(|names| self.tool(&dir, "mv", &["-f"], names.iter().copied().chain([to.as_os_str()])))
    }

    /// Takes git's lock on `path`, with `bytes` as the content to come. `None` if another process has it.
    pub fn lock(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<Option<Lock<'_>>> {
        let lock = lock_name(path.as_ref());
        let staged = self.stage(bytes)?;
        self.hand_over(&staged)?;
        let (dir, name) = self.parent(path.as_ref())?;
        let failed = || format!("cannot lock {}", shown(in_git(&path)));
        let line = [staged.file_name().unwrap_or_default().as_bytes(), b" ", lock.as_bytes(), b"\n"].concat();
        let list = File::options().create(true).append(true).open(self.stage.join(TAKEN_LOCKS));
        list.and_then(|mut list| list.write_all(&line)).context(failed)?;
        match rustix::fs::linkat(rustix::fs::CWD, &staged, &dir, lock_name(&name), AtFlags::empty()) {
            Ok(()) => Ok(Some(Lock { shadow: self, dir, name, staged: Some(staged) })),
            Err(Errno::EXIST) => Ok(None),
            Err(cause) => Err(cause).context(failed),
        }
    }

    /// The directory of `path`, made if need be, and its name there.
    fn parent(&self, path: &Path) -> Result<(File, OsString)> {
        let path = in_git(path);
        Ok((self.made(path.parent().unwrap_or(&path))?, path.file_name().unwrap_or_default().to_owned()))
    }

    fn made(&self, dir: &Path) -> Result<File> {
        let open = || open_beneath(&self.overlay, &Path::new(".").join(dir), OFlags::DIRECTORY);
        if let Ok(Some(found)) = open() {
            return Ok(found);
        }
        if let (Some(above), Some(name)) = (dir.parent(), dir.file_name()) {
            let above = self.made(above)?;
            let stat = rustix::fs::statat(&above, name, AtFlags::SYMLINK_NOFOLLOW);
            if stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Symlink) {
                self.tool(&above, "rm", &["-f"], [name])?;
            }
            let new = self.scratch()?;
            fs::create_dir(&new).context(|| format!("cannot create {}", shown(&new)))?;
            // This fails if the agent's git has just made the directory.
            let _ = self.move_in(&new, &above, name);
        }
        open()?.ok_or_else(|| Error::failure(format!("cannot create {}", shown(dir))))
    }

    /// Runs a tool on single names in `dir`, which it holds by descriptor: no path of the agent's is resolved.
    fn tool<T: AsRef<OsStr>>(
        &self,
        dir: &File,
        name: &str,
        flags: &[&str],
        operands: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        let mut tool = self.programs.command(name);
        command::run(tool.current_dir(by_descriptor(dir)).args(flags).arg("--").args(operands), b"").map(drop)
    }
}

/// Git's lock on one file. Dropping it leaves the file as it was.
pub(super) struct Lock<'a> {
    shadow: &'a Dir,
    dir: File,
    name: OsString,
    staged: Option<PathBuf>,
}

impl Lock<'_> {
    /// Changes the content to come.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = |staged| fs::write(staged, bytes).context(|| format!("cannot write {}", shown(staged)));
        self.staged.as_ref().map_or(Ok(()), write)
    }

    pub fn commit(mut self) -> Result<()> {
        self.shadow.tool(&self.dir, "mv", &["-fT"], [&lock_name(&self.name), &self.name])?;
        self.staged = None;
        Ok(())
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if self.staged.is_some() {
            // If this fails, `tidy` tries again.
            let _ = self.shadow.tool(&self.dir, "rm", &["-f"], [lock_name(&self.name)]);
        }
    }
}

fn lock_name(name: impl AsRef<OsStr>) -> OsString {
    [name.as_ref(), OsStr::new("lock")].join(OsStr::new("."))
}

fn in_git(path: impl AsRef<Path>) -> PathBuf {
    Path::new(".git").components().chain(path.as_ref().components()).collect()
}

fn by_descriptor(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
