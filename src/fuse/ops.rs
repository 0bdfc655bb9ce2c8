//! Each FUSE request as a call on the view.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{FallocateFlags, FileType, OFlags, SeekFrom, XattrFlags};

use super::notify::Kernel;
use super::replay::{Replays, STAND_IN, UNMOUNTING};
use super::serve::{aside, failed, serve};
use super::translate::{self, reply_attr, reply_empty, reply_entry, reply_lookup, reply_xattr, set_ids};
use super::waits::{Waits, is_taken};
use crate::backing::Errno;
use crate::fault::{Answer, Fault, Wait};
use crate::view::{self, Attr, Caller, Changes, HandleId, Happened, Lock, LockKind, New, NodeId, Opened, View};

const MAX_WRITE: u32 = 1 << 20;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Adapter {
    view: Arc<View>,
    replays: Arc<Replays>,
    notifier: Arc<OnceLock<Arc<Kernel>>>,
    waits: Waits,
    /// The kernel keeps cached pages right across direct reads and writes, and can map such a file (Linux 6.6).
    direct_io: bool,
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

fn fopen_flags(opened: &Opened, flags: OFlags, direct_io: bool) -> FopenFlags {
    let mut answer = FopenFlags::empty();
    answer.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keep_pages);
    // Writes are never buffered, so a close has only range locks to end, and those who take them open for both.
    answer.set(FopenFlags::FOPEN_NOFLUSH, !flags.contains(OFlags::RDWR));
    let is_racing_reader = opened.is_changing && !flags.contains(OFlags::RDWR);
    // A file that is open for writing alone cannot be mapped, and its bytes need not be cached twice.
    answer.set(FopenFlags::FOPEN_DIRECT_IO, direct_io && (flags.contains(OFlags::WRONLY) || is_racing_reader));
    answer
}

impl Adapter {
    pub fn new(view: Arc<View>, replays: Arc<Replays>, notifier: Arc<OnceLock<Arc<Kernel>>>) -> Self {
        Self { view, replays, notifier, waits: Waits::default(), direct_io: false }
    }

    /// Whether the request is part of a replay, and so must change nothing.
    fn is_replay(&self, req: &Request) -> bool {
        self.replays.is_own(req.pid())
    }

    fn make(&self, req: &Request, parent: INodeNo, name: &OsStr, new: New, reply: ReplyEntry) {
        let (dir, is_replay) = (NodeId(parent.0), self.is_replay(req));
        serve! { self, req, reply, "create", dir, Some(name), [name], |view, caller| match is_replay {
            true => replayed_entry(view, caller, dir, name),
            false => view.make(caller, dir, name, &new),
        }, reply_entry }
    }

    fn remove(&self, req: &Request, parent: INodeNo, name: &OsStr, remove: Remove, reply: ReplyEmpty) {
        let (dir, remove) = (NodeId(parent.0), if self.is_replay(req) { replayed_removal } else { remove });
        serve! { self, req, reply, "remove", dir, Some(name), [name],
            |view, caller| remove(view, caller, dir, name), reply_empty
        }
    }

    /// Takes a lock at once if it is free, and otherwise waits for it on a thread of its own.
    fn set_lock(&self, req: &Request, node: INodeNo, handle: FileHandle, lock: Lock, sleep: bool, reply: ReplyEmpty) {
        let (id, handle, request) = (NodeId(node.0), HandleId(handle.0), req.request_id().0);
        let (waits, notifier) = (self.waits.clone(), self.notifier.clone());
        let drop_pages = move |node| notifier.get().into_iter().for_each(|kernel| kernel.drop_pages(node));
        serve! { self, req, reply, "lock", id, None, [], |view, caller| match caller.wait {
            Wait::Briefly => match view.lock(caller.wait, handle, lock, &drop_pages) {
                result if is_taken(&result) || matches!(result, Err(Fault::WouldBlock)) => {
                    waits.begin(request);
                    Err(Fault::WouldBlock)
                }
                result => result,
            },
            Wait::AsNeeded => waits.finish(request, sleep, || view.lock(caller.wait, handle, lock, &drop_pages)),
        }, reply_empty }
    }
}

type Remove = fn(&View, &Caller, NodeId, &OsStr) -> Answer<()>;

/// The entry that a replay looks up or pretends to create.
fn replayed_entry(view: &View, caller: &Caller, dir: NodeId, name: &OsStr) -> Answer<Attr> {
    view.peek(caller, dir, name)?.ok_or_else(|| Fault::new(Errno::NOENT, "it has gone before its change was replayed"))
}

/// A replayed removal succeeds only while the name is really absent.
fn replayed_removal(view: &View, caller: &Caller, dir: NodeId, name: &OsStr) -> Answer<()> {
    let Some(found) = view.peek(caller, dir, name)? else { return Ok(()) };
    view.forget(found.node, 1);
    Err(Fault::new(Errno::BUSY, "it has come back before its removal was replayed"))
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_WRITE);
        let _ = config.set_max_background(64);
        self.direct_io = config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        Ok(())
    }

    fn destroy(&self) {
        self.replays.ended.store(true, std::sync::atomic::Ordering::Release);
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        self.waits.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let dir = NodeId(parent.0);
        if !self.is_replay(req) {
            return serve! { self, req, reply, "lookup", dir, Some(name), [name],
                |view, caller| view.lookup(caller, dir, name), reply_lookup
            };
        }
        match self.replays.about(dir, name) {
            Some((Happened::Created, _)) => reply.error(fuser::Errno::ENOENT),
            Some((Happened::Removed, kind)) => {
                let is_dir = kind == FileType::Directory;
                let kind = if is_dir { fuser::FileType::Directory } else { fuser::FileType::RegularFile };
                reply.entry(&Duration::ZERO, &translate::blank(STAND_IN - u64::from(is_dir), kind), Generation(0));
            }
            _ => serve! { self, req, reply, "lookup", dir, Some(name), [name],
                |view, caller| replayed_entry(view, caller, dir, name), reply_entry
            },
        }
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.view.forget(NodeId(node.0), count);
    }

    fn getattr(&self, req: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let id = NodeId(node.0);
        serve! { self, req, reply, "stat", id, None, [], |view, caller| view.attributes(caller, id), reply_attr }
    }

    fn setattr(
        &self,
        req: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        kill_suid: bool,
        reply: ReplyAttr,
    ) {
        if self.is_replay(req) {
            return self.getattr(req, node, handle, reply);
        }
        let (id, handle) = (NodeId(node.0), handle.map(|handle| HandleId(handle.0)));
        let (atime, mtime) = (atime.map(translate::time), mtime.map(translate::time));
        let changes = Changes { mode, uid, gid, size, atime, mtime, handle, set_ids: set_ids(kill_suid) };
        serve! { self, req, reply, "setattr", id, None, [],
            |view, caller| view.set_attributes(caller, id, &changes), reply_attr
        }
    }

    fn readlink(&self, req: &Request, node: INodeNo, reply: ReplyData) {
        let (id, answer) = (NodeId(node.0), |reply: ReplyData, target: Vec<u8>| reply.data(&target));
        serve! { self, req, reply, "readlink", id, None, [], |view, caller| view.read_link(caller, id), answer }
    }

    fn mknod(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(req, parent, name, New::Node { mode, device: device.into() }, reply);
    }

    fn mkdir(&self, req: &Request, parent: INodeNo, name: &OsStr, mode: u32, _umask: u32, _: Owner, reply: ReplyEntry) {
        self.make(req, parent, name, New::Dir { mode }, reply);
    }

    fn symlink(&self, req: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        self.make(req, parent, name, New::Symlink { target: target.to_owned() }, reply);
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(req, parent, name, View::unlink, reply);
    }

    fn rmdir(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(req, parent, name, View::remove_dir, reply);
    }

    fn rename(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        to: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to, flags) =
            (NodeId(parent.0), NodeId(to.0), rustix::fs::RenameFlags::from_bits_retain(flags.bits()));
        serve! { self, req, reply, "rename", from, Some(name), [name, new_name],
            |view, caller| view.check_no_repository_moves(caller, [(from, name), (to, new_name)])
                .and_then(|()| view.rename(caller, (from, name), (to, new_name), flags)), reply_empty
        }
    }

    fn link(&self, req: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (id, dir) = (NodeId(node.0), NodeId(parent.0));
        serve! { self, req, reply, "link", id, None, [name],
            |view, caller| view.link(caller, id, dir, name), reply_entry
        }
    }

    fn open(&self, req: &Request, node: INodeNo, flags: OpenFlags, kill_suid: bool, reply: ReplyOpen) {
        if self.is_replay(req) {
            return reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
        }
        let (id, flags, direct_io) = (NodeId(node.0), open_flags(flags.0), self.direct_io);
        let answer = move |reply: ReplyOpen, opened: Opened| {
            reply.opened(FileHandle(opened.handle.0), fopen_flags(&opened, flags, direct_io))
        };
        serve! { self, req, reply, "open", id, None, [],
            |view, caller| view.open(caller, id, flags, set_ids(kill_suid)), answer
        }
    }

    fn create(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (dir, flags, direct_io) = (NodeId(parent.0), open_flags(flags), self.direct_io);
        let answer = move |reply: ReplyCreate, (attr, opened): (Attr, Opened)| {
            let (handle, flags) = (FileHandle(opened.handle.0), fopen_flags(&opened, flags, direct_io));
            reply.created(&attr.ttl, &translate::attr(&attr), translate::generation(&attr), handle, flags);
        };
        serve! { self, req, reply, "create", dir, Some(name), [name],
            |view, caller| view.create(caller, dir, name, mode, flags), answer
        }
    }

    fn read(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (id, handle) = (NodeId(node.0), HandleId(handle.0));
        // Only a read that goes past the cache names its owner.
        let fetch = if owner.is_some() { View::read } else { View::read_for_cache };
        let read = move |view: &View, caller: &Caller| {
            READ_BUFFER.with_borrow_mut(|buffer| fetch(view, caller, handle, offset..offset + u64::from(size), buffer))
        };
        let answer = |reply: ReplyData, place| READ_BUFFER.with_borrow(|buffer| reply.data(&buffer[place]));
        serve! { self, req, reply, "read", id, None, [], |view, caller| read(view, caller), answer }
    }

    fn write(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (id, handle) = (NodeId(node.0), HandleId(handle.0));
        // A page that the kernel writes back belongs at its offset, however the file was opened.
        let flags = if how.contains(WriteFlags::FUSE_WRITE_CACHE) { OFlags::empty() } else { open_flags(flags.0) };
        let set_ids = set_ids(how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID));
        let answer = |reply: ReplyWrite, count: usize| reply.written(count as u32);
        serve! { self, req, reply, "write", id, None, [data],
            |view, caller| view.write(caller, handle, (offset, data), flags, set_ids), answer
        }
    }

    fn flush(&self, _: &Request, node: INodeNo, _: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        self.view.closed_by(NodeId(node.0), view::LockOwner(owner.0));
        reply.ok();
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.view.release(HandleId(handle.0));
        reply.ok();
    }

    fn fsync(&self, req: &Request, node: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let (id, handle) = (NodeId(node.0), HandleId(handle.0));
        let sync = if data_only { rustix::fs::fdatasync } else { rustix::fs::fsync };
        serve! { self, req, reply, "fsync", id, None, [],
            |view, caller| caller.wait.allow_slow_work().and_then(|()| view.sync(handle, sync)), reply_empty
        }
    }

    /// From now on the kernel opens directories with no request, and caches their listings.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(fuser::Errno::ENOSYS);
    }

    fn readdirplus(&self, req: &Request, dir: INodeNo, _: FileHandle, after: u64, mut reply: ReplyDirectoryPlus) {
        let id = NodeId(dir.0);
        let list = move |view: &View, caller: &Caller, reply: &mut ReplyDirectoryPlus| {
            let mut any = false;
            let listed = view.list(caller, id, after, |name, position, attr| {
                any = true;
                let (shown, generation) = (translate::attr(attr), translate::generation(attr));
                !reply.add(shown.ino, position, name, &attr.ttl, &shown, generation)
            });
            // The entries so far have been counted as looked up. A failure comes again with the next request.
            if any { Ok(()) } else { listed }
        };
        serve! { self, req, reply, "list", id, None, [],
            |view, caller| list(view, caller, &mut reply), |reply: ReplyDirectoryPlus, ()| reply.ok()
        }
    }

    fn fsyncdir(&self, req: &Request, dir: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let id = NodeId(dir.0);
        serve! { self, req, reply, "fsync", id, None, [],
            |view, caller| caller.wait.allow_slow_work().and_then(|()| view.sync_dir(id)), reply_empty
        }
    }

    fn statfs(&self, req: &Request, node: INodeNo, reply: ReplyStatfs) {
        // The replay thread asks this to learn whether the mount is this daemon's.
        self.is_replay(req);
        match self.view.filesystem() {
            Ok(fs) => {
                let [block, name, fragment] = [fs.f_bsize, fs.f_namemax, fs.f_frsize].map(|size| size as u32);
                reply.statfs(fs.f_blocks, fs.f_bfree, fs.f_bavail, fs.f_files, fs.f_ffree, block, name, fragment);
            }
            Err(fault) => reply.error(failed(&self.view, "statfs", NodeId(node.0), None, &fault)),
        }
    }

    fn setxattr(
        &self,
        req: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (id, flags) = (NodeId(node.0), XattrFlags::from_bits_retain(flags as u32));
        serve! { self, req, reply, "setxattr", id, None, [name, value],
            |view, caller| view.set_xattr(caller, id, name, Some((value, flags))), reply_empty
        }
    }

    fn removexattr(&self, req: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let id = NodeId(node.0);
        serve! { self, req, reply, "removexattr", id, None, [name],
            |view, caller| view.set_xattr(caller, id, name, None), reply_empty
        }
    }

    fn getxattr(&self, req: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        if name == UNMOUNTING {
            self.replays.keep_off();
        }
        let (id, answer) = (NodeId(node.0), move |reply, bytes: Vec<u8>| reply_xattr(reply, room, &bytes));
        serve! { self, req, reply, "getxattr", id, None, [name], |view, caller| view.xattr(caller, id, name), answer }
    }

    fn listxattr(&self, req: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        let (id, answer) = (NodeId(node.0), move |reply, bytes: Vec<u8>| reply_xattr(reply, room, &bytes));
        serve! { self, req, reply, "listxattr", id, None, [], |view, caller| view.xattr_names(caller, id), answer }
    }

    fn getlk(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        mode: i32,
        _pid: u32,
        reply: ReplyLock,
    ) {
        let kind = LockKind::Range { owner: view::LockOwner(owner.0), first, last };
        match self.view.blocker(HandleId(handle.0), Lock { kind, mode }) {
            Ok(Some(Lock { kind: LockKind::Range { first, last, .. }, mode })) => reply.locked(first, last, mode, 0),
            Ok(_) => reply.locked(first, last, libc::F_UNLCK, 0),
            Err(fault) => reply.error(failed(&self.view, "lock", NodeId(node.0), None, &fault)),
        }
    }

    fn setlk(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        mode: i32,
        _pid: u32,
        sleep: bool,
        reply: ReplyEmpty,
    ) {
        let kind = LockKind::Range { owner: view::LockOwner(owner.0), first, last };
        self.set_lock(req, node, handle, Lock { kind, mode }, sleep, reply);
    }

    fn flock(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        mode: i32,
        _pid: u32,
        sleep: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(req, node, handle, Lock { kind: LockKind::Whole, mode }, sleep, reply);
    }

    fn fallocate(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (id, handle) = (NodeId(node.0), HandleId(handle.0));
        let flags = FallocateFlags::from_bits_retain(mode as u32);
        serve! { self, req, reply, "fallocate", id, None, [],
            |view, caller| view.allocate(caller, handle, flags, offset..offset + length), reply_empty
        }
    }

    fn lseek(&self, _: &Request, node: INodeNo, handle: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let to = if whence == libc::SEEK_HOLE { SeekFrom::Hole(offset as u64) } else { SeekFrom::Data(offset as u64) };
        match self.view.seek(HandleId(handle.0), to) {
            Ok(found) => reply.offset(found as i64),
            Err(fault) => reply.error(failed(&self.view, "seek", NodeId(node.0), None, &fault)),
        }
    }
}
