//! A real file's attributes, its identity, and the stamp that tells whether it has changed.

use std::ffi::OsStr;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, FileType, StatxFlags, StatxTimestamp, Timespec};

use super::Io;

/// Twice the longest step of the kernel's clock for file times, in nanoseconds.
const CLOCK_TICK: i128 = 20_000_000;

/// One file, whatever its names. Inode numbers are reused, so the birth time is part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    pub dev: u64,
    pub ino: u64,
    /// 0 where the filesystem keeps no birth time.
    pub born: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Stamp {
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub id: FileId,
    /// It was taken so soon after the file's birth that a later file could have the same id.
    pub is_newborn: bool,
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    pub size: u64,
    pub blocks: u64,
    pub blksize: u32,
    pub atime: Timespec,
    pub mtime: Timespec,
    pub ctime: Timespec,
}

impl Stat {
    pub fn of(fd: impl AsFd) -> Io<Self> {
        Self::at(fd, OsStr::new(""))
    }

    /// The entry `name` of `dir` itself, never what it links to.
    pub fn at(dir: impl AsFd, name: &OsStr) -> Io<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        let asked = jiff::Timestamp::now().as_nanosecond();
        let raw = fs::statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let time = |time: StatxTimestamp| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() };
        let born = if raw.stx_mask & StatxFlags::BTIME.bits() == 0 { 0 } else { nanoseconds(time(raw.stx_btime)) };
        Ok(Self {
            id: FileId { dev: fs::makedev(raw.stx_dev_major, raw.stx_dev_minor), ino: raw.stx_ino, born },
            is_newborn: asked - i128::from(born) < CLOCK_TICK,
            mode: raw.stx_mode.into(),
            nlink: raw.stx_nlink,
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            rdev: fs::makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
            size: raw.stx_size,
            blocks: raw.stx_blocks,
            blksize: raw.stx_blksize,
            atime: time(raw.stx_atime),
            mtime: time(raw.stx_mtime),
            ctime: time(raw.stx_ctime),
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { size: self.size, mtime: nanoseconds(self.mtime), ctime: nanoseconds(self.ctime) }
    }
}

fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec)
}
