//! The view's types as fuser's, and back.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, Generation, INodeNo, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyXattr, TimeOrNow};
use rustix::fs::Timespec;

use crate::view::{Attr, Lookup, SetIds, Time};

pub(super) fn set_ids(kill: bool) -> SetIds {
    if kill { SetIds::Clear } else { SetIds::Keep }
}

fn system_time(time: Timespec) -> SystemTime {
    let seconds = Duration::from_secs(time.tv_sec.unsigned_abs());
    let whole = if time.tv_sec < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
    whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec as u64))).unwrap_or(UNIX_EPOCH)
}

pub(super) fn time(time: TimeOrNow) -> Time {
    let TimeOrNow::SpecificTime(time) = time else { return Time::Now };
    let nanoseconds = time
        .duration_since(UNIX_EPOCH)
        .map_or_else(|before| -(before.duration().as_nanos() as i128), |after| after.as_nanos() as i128);
    Time::At(Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000) as i64,
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as _,
    })
}

pub(super) fn attr(attr: &Attr) -> FileAttr {
    use rustix::fs::FileType as Real;
    let stat = &attr.stat;
    FileAttr {
        ino: INodeNo(attr.node.0),
        size: stat.size,
        blocks: stat.blocks,
        atime: system_time(stat.atime),
        mtime: system_time(stat.mtime),
        ctime: system_time(stat.ctime),
        crtime: UNIX_EPOCH,
        kind: match stat.kind() {
            Real::Directory => FileType::Directory,
            Real::Symlink => FileType::Symlink,
            Real::Fifo => FileType::NamedPipe,
            Real::Socket => FileType::Socket,
            Real::CharacterDevice => FileType::CharDevice,
            Real::BlockDevice => FileType::BlockDevice,
            Real::RegularFile | Real::Unknown => FileType::RegularFile,
        },
        perm: stat.permissions() as u16,
        nlink: stat.nlink,
        uid: stat.uid,
        gid: stat.gid,
        // For every number that the kernel can have, its 32-bit encoding is the low half of libc's.
        rdev: stat.rdev as u32,
        blksize: stat.blksize,
        flags: 0,
    }
}

pub(super) fn generation(attr: &Attr) -> Generation {
    Generation(attr.generation.into())
}

pub(super) fn reply_entry(reply: ReplyEntry, found: Attr) {
    reply.entry(&found.ttl, &attr(&found), generation(&found));
}

pub(super) fn reply_lookup(reply: ReplyEntry, lookup: Lookup) {
    match lookup {
        Lookup::Found(found) => reply_entry(reply, found),
        // Node 0 is an absent name that the kernel may cache.
        Lookup::Absent(ttl) => reply.entry(&ttl, &blank(0, FileType::RegularFile), Generation(0)),
    }
}

/// The attributes of nothing in particular, owned by the daemon.
pub(super) fn blank(node: u64, kind: FileType) -> FileAttr {
    static OWNER: std::sync::LazyLock<(u32, u32)> =
        std::sync::LazyLock::new(|| (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()));
    let (time, (uid, gid)) = (UNIX_EPOCH, *OWNER);
    FileAttr {
        ino: INodeNo(node),
        size: 0,
        blocks: 0,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind,
        perm: 0,
        nlink: 1,
        uid,
        gid,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

pub(super) fn reply_attr(reply: ReplyAttr, found: Attr) {
    reply.attr(&found.ttl, &attr(&found));
}

pub(super) fn reply_empty(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

/// A `room` of 0 asks for the size alone.
pub(super) fn reply_xattr(reply: ReplyXattr, room: u32, bytes: &[u8]) {
    match room as usize {
        0 => reply.size(bytes.len() as u32),
        room if bytes.len() > room => reply.error(fuser::Errno::ERANGE),
        _ => reply.data(bytes),
    }
}
