//! The one route to real files: relative to a directory descriptor, and never through a symlink.

mod replace;
mod stat;
mod walk;
pub(crate) mod watch;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags, RawDir, ResolveFlags};
pub(crate) use rustix::io::Errno;

pub(crate) use replace::{Draft, replace, replace_if};
pub(crate) use stat::{FileId, Stamp, Stat};

pub(crate) type Io<T> = Result<T, Errno>;

/// Ends the names of veilfs's own drafts and notes beside a file. The view never serves such a name.
pub(crate) const OWN_SUFFIX: &str = ".veilfs-own";

/// The errno of a standard I/O error.
pub(crate) fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Turns "there is nothing at that path" into `None`.
pub(crate) fn present<T>(result: Io<T>) -> Io<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        Err(other) => Err(other),
    }
}

/// A name in a directory.
pub(crate) struct DirEntry {
    pub name: OsString,
    pub ino: u64,
    pub kind: FileType,
}

/// A directory tree. Paths are relative to its root, which is the empty path.
pub(crate) struct Tree {
    root: OwnedFd,
}

impl Tree {
    pub fn at(dir: &Path) -> Io<Self> {
        Ok(Self { root: fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())? })
    }

    /// The tree below a directory that is open already.
    pub fn below(root: OwnedFd) -> Self {
        Self { root }
    }

    /// Opens `path` with no symlink on the way or at the end. A file that this creates gets mode 0600.
    pub fn open(&self, path: &Path, flags: OFlags) -> Io<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let bytes = path.as_os_str().as_bytes();
        let limit = libc::PATH_MAX as usize;
        if bytes.len() >= limit {
            let cut = memchr::memrchr(b'/', &bytes[..limit]).ok_or(Errno::NAMETOOLONG)?;
            let above = Self::below(self.dir(Path::new(OsStr::from_bytes(&bytes[..cut])))?);
            return above.open(Path::new(OsStr::from_bytes(&bytes[cut + 1..])), flags);
        }
        let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
        fs::openat2(&self.root, if bytes.is_empty() { Path::new(".") } else { path }, flags, mode, resolve)
    }

    /// A descriptor that names whatever is at `path` without opening it, so it is safe on a pipe or device.
    pub fn locate(&self, path: &Path) -> Io<OwnedFd> {
        self.open(path, OFlags::PATH)
    }

    /// A directory, for the `*at` calls.
    pub fn dir(&self, path: &Path) -> Io<OwnedFd> {
        self.open(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    /// A directory, for listing, watching or syncing.
    pub fn open_dir(&self, path: &Path) -> Io<OwnedFd> {
        self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)
    }

    /// The directory that holds `path`, and the name in it.
    pub fn parent<'a>(&self, path: &'a Path) -> Io<(OwnedFd, &'a OsStr)> {
        let (dir, name) = split(path)?;
        Ok((self.dir(dir)?, name))
    }

    /// As [`Self::parent`], creating the directories that are missing.
    pub fn make_parent<'a>(&self, path: &'a Path) -> Io<(OwnedFd, &'a OsStr)> {
        if let Some(found) = present(self.parent(path))? {
            return Ok(found);
        }
        let (above, name) = self.make_parent(split(path)?.0)?;
        match fs::mkdirat(above, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.parent(path),
            Err(other) => Err(other),
        }
    }

    pub fn stat(&self, path: &Path) -> Io<Stat> {
        match path.file_name() {
            Some(name) if name == path.as_os_str() => Stat::at(&self.root, name),
            // Opening `.` would need the right to enter the root.
            None if path.as_os_str().is_empty() => Stat::of(&self.root),
            _ => Stat::of(self.locate(path)?),
        }
    }

    /// Opens a regular file that the user owns or may open.
    pub fn file(&self, path: &Path, access: OFlags) -> Io<File> {
        let located = self.locate(path)?;
        reopen(located.as_fd(), &Stat::of(&located)?, access)
    }

    /// Opens what was a regular file a moment ago, in one call. The caller checks that it is still that file.
    pub fn known_file(&self, path: &Path, access: OFlags) -> Io<File> {
        self.open(path, access | OFlags::NONBLOCK | OFlags::NOCTTY).map(File::from)
    }

    /// The content of a regular file of at most `limit` bytes.
    pub fn read(&self, path: &Path, limit: u64) -> Io<Vec<u8>> {
        read_whole(&self.file(path, OFlags::RDONLY)?, limit)
    }
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

/// Reads at most `limit` bytes from the start of a file, and does not wait if it is a pipe.
///
/// Unlike [`Tree`], this follows symlinks. It is for files that are meant to be read as any other program would read
/// them, such as a policy that links into a dotfiles repository. Nothing that it returns is served by the view.
pub(crate) fn read_following_links(file: &Path, limit: u64) -> std::io::Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut content = Vec::new();
    File::from(fs::open(file, flags, Mode::empty())?).take(limit).read_to_end(&mut content)?;
    Ok(content)
}

/// Renames an entry. `NOREPLACE` also works where the filesystem lacks it, as 9p, NFS and many FUSE filesystems do.
pub(crate) fn rename(from: (impl AsFd, &OsStr), to: (impl AsFd, &OsStr), flags: fs::RenameFlags) -> Io<()> {
    match fs::renameat_with(&from.0, from.1, &to.0, to.1, flags) {
        Err(Errno::INVAL) if flags == fs::RenameFlags::NOREPLACE => {}
        renamed => return renamed,
    }
    // A new link never replaces anything. A directory cannot be linked, but it can replace only an empty one.
    match fs::linkat(&from.0, from.1, &to.0, to.1, fs::AtFlags::empty()) {
        Ok(()) => fs::unlinkat(&from.0, from.1, fs::AtFlags::empty()),
        Err(_) if present(Stat::at(&to.0, to.1))?.is_some() => Err(Errno::EXIST),
        Err(_) => fs::renameat(&from.0, from.1, &to.0, to.1),
    }
}

pub(crate) fn random<const N: usize>() -> Io<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

fn split(path: &Path) -> Io<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(Errno::INVAL)
}

/// A path to the very file behind `fd`, for calls that take no path-only descriptor.
pub(crate) fn by_descriptor(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Opens the regular file behind `located`.
///
/// The kernel has already checked the caller's access. veilfs needs more than that (it must read a file to know what a
/// write would overwrite), so it lends the owner's permission bits for the moment of opening.
pub(crate) fn reopen(located: BorrowedFd, stat: &Stat, access: OFlags) -> Io<File> {
    if !stat.is_file() {
        return Err(Errno::INVAL);
    }
    let path = by_descriptor(located);
    let open = || fs::open(&path, access | OFlags::CLOEXEC, Mode::empty()).map(File::from);
    match open() {
        Err(Errno::ACCESS) if stat.uid == rustix::process::geteuid().as_raw() => {
            fs::chmod(&path, Mode::from_raw_mode(stat.permissions() | 0o600))?;
            let opened = open();
            fs::chmod(&path, Mode::from_raw_mode(stat.permissions()))?;
            opened
        }
        opened => opened,
    }
}

/// The entries of an open directory, without `.` and `..`.
pub(crate) fn list(dir: impl AsFd) -> Io<Vec<DirEntry>> {
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut raw = RawDir::new(dir.as_fd(), &mut buffer);
    let mut entries = Vec::new();
    while let Some(entry) = raw.next() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => present(Stat::at(&dir, name))?.map_or(FileType::Unknown, |stat| stat.kind()),
            kind => kind,
        };
        entries.push(DirEntry { name: name.to_owned(), ino: entry.ino(), kind });
    }
    Ok(entries)
}

/// Fills `buffer` from `offset`, and returns how much there was before the end of the file.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> Io<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match rustix::io::pread(file, &mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(Errno::INTR) => {}
            Err(other) => return Err(other),
        }
    }
    Ok(filled)
}

/// The bytes of `range`, as far as the file reaches.
pub(crate) fn read_range(file: &File, range: std::ops::Range<u64>) -> Io<Vec<u8>> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    let count = read_at(file, &mut bytes, range.start)?;
    bytes.truncate(count);
    Ok(bytes)
}

pub(crate) fn read_whole(file: &File, limit: u64) -> Io<Vec<u8>> {
    match Stat::of(file)?.size {
        size if size > limit => Err(Errno::FBIG),
        size => read_range(file, 0..size),
    }
}

pub(crate) fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> Io<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset).map_err(errno)
}

#[cfg(test)]
mod tests {
    use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

    use super::*;

    /// A new mount's root has the mode 000 until the kernel has kept its attributes, and the start must get past that.
    #[test]
    fn a_root_that_cannot_be_entered_still_has_attributes() {
        let dir = tempfile::tempdir().unwrap();
        let tree = Tree::at(dir.path()).unwrap();
        fs::chmod(dir.path(), Mode::empty()).unwrap();
        // Capabilities belong to a thread, and would let root in.
        let unprivileged = std::thread::spawn(move || {
            let sets = CapabilitySets { effective: CapabilitySet::empty(), ..capabilities(None).unwrap() };
            set_capabilities(None, sets).unwrap();
            (tree.dir(Path::new("")).err(), tree.stat(Path::new("")).map(|stat| stat.permissions()))
        });
        let found = unprivileged.join().unwrap();
        fs::chmod(dir.path(), Mode::RWXU).unwrap();
        assert_eq!(found, (Some(Errno::ACCESS), Ok(0)));
    }
}
