//! Tells which names other processes have changed in the directories that it watches.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::{Errno, FileId, Io};
use crate::sys::fanotify;

const APPEARED: u64 = libc::FAN_CREATE | libc::FAN_MOVED_TO;
const VANISHED: u64 = libc::FAN_DELETE | libc::FAN_MOVED_FROM;
const WRITTEN: u64 = libc::FAN_MODIFY | libc::FAN_CLOSE_WRITE;
const MASK: u64 = APPEARED
    | VANISHED
    | WRITTEN
    | libc::FAN_ATTRIB
    | libc::FAN_DELETE_SELF
    | libc::FAN_ONDIR
    | libc::FAN_EVENT_ON_CHILD;

const LONGEST_EVENT: usize = 1024;

/// NFS, SMB (three kinds), 9p, FUSE (virtiofs too) and Ceph: edits made on the other side raise no event.
const REMOTE: [u32; 7] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x6573_5546, 0x00c3_6400];

pub(crate) enum Event {
    /// Events were lost.
    Overflow,
    Change(Change),
}

pub(crate) struct Change {
    pub dir: FileId,
    /// Where the directory is, as far as is known.
    pub dir_path: PathBuf,
    /// `None` for the directory itself.
    pub name: Option<OsString>,
    mask: u64,
}

impl Change {
    /// A change that this process has made, and that the watch therefore leaves out. Anything may be at `name` now.
    pub fn own(dir: FileId, dir_path: PathBuf, name: &OsStr, is_dir: bool) -> Self {
        let mask = APPEARED | VANISHED | WRITTEN | if is_dir { libc::FAN_ONDIR } else { 0 };
        Self { dir, dir_path, name: Some(name.to_owned()), mask }
    }

    pub fn appeared(&self) -> bool {
        self.mask & APPEARED != 0
    }

    pub fn vanished(&self) -> bool {
        self.mask & VANISHED != 0
    }

    pub fn written(&self) -> bool {
        self.mask & WRITTEN != 0
    }

    pub fn is_dir(&self) -> bool {
        self.mask & libc::FAN_ONDIR != 0
    }
}

#[derive(Default)]
struct Dirs {
    identities: FxHashMap<FileId, u64>,
    by_identity: FxHashMap<u64, (FileId, PathBuf)>,
}

pub(crate) struct Watch {
    group: OwnedFd,
    dirs: Mutex<Dirs>,
}

impl Watch {
    pub fn new() -> Io<Self> {
        Ok(Self { group: fanotify::init()?, dirs: Mutex::default() })
    }

    pub fn has(&self, dir: FileId) -> bool {
        self.dirs.lock().identities.contains_key(&dir)
    }

    /// Watches the open directory `dir`, or learns its new path.
    pub fn add(&self, dir: BorrowedFd, id: FileId, path: &Path) -> Io<()> {
        if REMOTE.contains(&(rustix::fs::fstatfs(dir)?.f_type as u32)) {
            return Err(Errno::REMOTE);
        }
        let identity = xxh3_64(&fanotify::identity(dir)?);
        // Known before it is marked, so that no event is without its directory.
        self.dirs.lock().by_identity.insert(identity, (id, path.to_owned()));
        fanotify::mark(self.group.as_fd(), dir, MASK)?;
        self.dirs.lock().identities.insert(id, identity);
        Ok(())
    }

    /// Learns that a watched directory is now at `path`.
    pub fn moved(&self, dir: FileId, path: &Path) {
        let dirs = &mut *self.dirs.lock();
        if let Some(known) = dirs.identities.get(&dir).and_then(|identity| dirs.by_identity.get_mut(identity)) {
            known.1 = path.to_owned();
        }
    }

    /// The events that wait, without this process's own, and whether more may wait.
    pub fn take(&self, buffer: &mut [u8]) -> Option<(Vec<Event>, bool)> {
        let count = rustix::io::read(&self.group, &mut *buffer).ok().filter(|&count| count > 0)?;
        let own_pid = std::process::id();
        let mut events = Vec::new();
        let mut rest = &buffer[..count];
        let mut dirs = self.dirs.lock();
        while let Some((raw, after)) = Raw::parse(rest) {
            rest = after;
            if raw.mask & libc::FAN_Q_OVERFLOW != 0 {
                events.push(Event::Overflow);
            } else if let Some((identity, name)) = raw.subject() {
                if raw.mask & libc::FAN_DELETE_SELF != 0 && name == "." {
                    if let Some((id, _)) = dirs.by_identity.remove(&identity)
                        && dirs.identities.get(&id) == Some(&identity)
                    {
                        dirs.identities.remove(&id);
                    }
                } else if raw.pid != own_pid
                    && let Some((dir, path)) = dirs.by_identity.get(&identity)
                {
                    let name = (name != ".").then(|| name.to_owned());
                    events.push(Event::Change(Change { dir: *dir, dir_path: path.clone(), name, mask: raw.mask }));
                }
            }
        }
        Some((events, count + LONGEST_EVENT > buffer.len()))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.group.as_fd()
    }
}

/// A `struct fanotify_event_metadata` and the record after it.
struct Raw<'a> {
    mask: u64,
    pid: u32,
    info: &'a [u8],
}

impl<'a> Raw<'a> {
    fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (event, rest) = bytes.split_at_checked(u32::from_ne_bytes(field(bytes, 0)?) as usize)?;
        let info = event.get(u16::from_ne_bytes(field(event, 6)?).into()..)?;
        Some((
            Self { mask: u64::from_ne_bytes(field(event, 8)?), pid: u32::from_ne_bytes(field(event, 20)?), info },
            rest,
        ))
    }

    /// After a 4-byte header: the filesystem's id, the handle's length, type and bytes, and the name.
    fn subject(&self) -> Option<(u64, &'a OsStr)> {
        let end = 20 + u32::from_ne_bytes(field(self.info, 12)?) as usize;
        let name = self.info.get(end..)?.split(|&byte| byte == 0).next()?;
        Some((xxh3_64(&self.info[4..end]), OsStr::from_bytes(name)))
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}
