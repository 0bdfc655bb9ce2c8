//! Each FUSE request as a call on the view.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    Notifier, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow,
    WriteFlags,
};
use rustix::fs::{FallocateFlags, FileType, OFlags, SeekFrom, XattrFlags};

use super::echo::{Echoes, STAND_IN, UNMOUNTING};
use super::translate::{self, errno, reply_attr, reply_empty, reply_entry, reply_lookup, reply_xattr};
use super::waits::Waits;
use crate::backing::{Errno, Io};
use crate::mask::SLOW;
use crate::view::{Attr, Caller, Changes, Happened, Lock, LockKind, Lookup, New, Opened, View};

const MAX_WRITE: u32 = 1 << 20;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Adapter {
    view: Arc<View>,
    echoes: Arc<Echoes>,
    notifier: Arc<OnceLock<Notifier>>,
    waits: Waits,
    /// The kernel keeps cached pages right across direct writes (Linux 6.6).
    direct_writes: bool,
}

/// Makes a call that may turn out slow: at once if it is quick, or else on a thread of its own with owned arguments,
/// so that it keeps no other request waiting.
macro_rules! attempt {
    ($self:ident, $req:ident, [$($borrowed:ident),*], |$view:ident, $caller:ident| $call:expr, $answer:expr) => {{
        let ($view, $caller) = (&$self.view, &caller($req));
        match $call {
            Err(SLOW) => {
                let ($view, patient) = ($self.view.clone(), Caller { patient: true, ..*$caller });
                $(let $borrowed = $borrowed.to_owned();)*
                aside(move || {
                    let $caller = &patient;
                    $(let $borrowed = &*$borrowed;)*
                    $answer($call)
                });
            }
            result => $answer(result),
        }
    }};
}

/// If no thread can be had, dropping the reply answers `EIO`.
fn aside(work: impl FnOnce() + Send + 'static) {
    let _ = std::thread::Builder::new().name("slow".into()).spawn(work);
}

fn caller(req: &Request) -> Caller {
    Caller { pid: req.pid(), uid: req.uid().unwrap_or(u32::MAX), gid: req.gid().unwrap_or(u32::MAX), patient: false }
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

fn fopen_flags(opened: &Opened, flags: OFlags, direct_writes: bool) -> FopenFlags {
    let mut answer = FopenFlags::empty();
    answer.set(FopenFlags::FOPEN_KEEP_CACHE, opened.keep_pages);
    // Writes are never buffered, so a close has only range locks to end, and those who take them open for both.
    answer.set(FopenFlags::FOPEN_NOFLUSH, !flags.contains(OFlags::RDWR));
    // A file that is open for writing alone cannot be mapped, and its bytes need not be cached twice.
    answer.set(FopenFlags::FOPEN_DIRECT_IO, direct_writes && flags.contains(OFlags::WRONLY));
    answer
}

impl Adapter {
    pub fn new(view: Arc<View>, echoes: Arc<Echoes>, notifier: Arc<OnceLock<Notifier>>) -> Self {
        Self { view, echoes, notifier, waits: Waits::default(), direct_writes: false }
    }

    /// Whether the request is an echo, which must change nothing.
    fn is_echo(&self, req: &Request) -> bool {
        self.echoes.is_own(req.pid())
    }

    fn make(&self, req: &Request, parent: INodeNo, name: &OsStr, new: New, reply: ReplyEntry) {
        let existing = |found| if let Lookup::Found(attr) = found { Ok(attr) } else { Err(Errno::NOENT) };
        let made: Io<Attr> = match self.is_echo(req) {
            true => self.view.peek(parent.0, name).and_then(existing),
            false => self.view.make(&caller(req), parent.0, name, new),
        };
        reply_entry(reply, made);
    }

    /// An echoed removal succeeds only while the name is really absent.
    fn echo_removal(&self, parent: INodeNo, name: &OsStr) -> Io<()> {
        match self.view.peek(parent.0, name)? {
            Lookup::Absent(_) => Ok(()),
            Lookup::Found(attr) => {
                self.view.forget(attr.node, 1);
                Err(Errno::BUSY)
            }
        }
    }

    fn set_lock(&self, req: &Request, node: INodeNo, handle: FileHandle, lock: Lock, sleep: bool, reply: ReplyEmpty) {
        let first = self.view.lock(handle.0, lock);
        if !matches!(first, Ok(true) | Err(Errno::AGAIN)) {
            return reply_empty(reply, first.map(drop));
        }
        let (view, waits, notifier, request) =
            (self.view.clone(), self.waits.clone(), self.notifier.clone(), req.request_id().0);
        waits.begin(request);
        aside(move || {
            let result = waits.finish(request, sleep, || view.lock(handle.0, lock));
            if let (Ok(true), Some(notifier)) = (result, notifier.get()) {
                let _ = notifier.inval_inode(node, 0, 0);
            }
            reply_empty(reply, result.map(drop));
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_WRITE);
        let _ = config.set_max_background(64);
        self.direct_writes = config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        Ok(())
    }

    fn destroy(&self) {
        self.echoes.ended.store(true, std::sync::atomic::Ordering::Release);
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        self.waits.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if !self.is_echo(req) {
            return reply_lookup(reply, self.view.lookup(&caller(req), parent.0, name));
        }
        match self.echoes.about(parent.0, name) {
            Some((Happened::Created, _)) => reply.error(fuser::Errno::ENOENT),
            Some((Happened::Removed, kind)) => {
                let is_dir = kind == FileType::Directory;
                let kind = if is_dir { fuser::FileType::Directory } else { fuser::FileType::RegularFile };
                reply.entry(&Duration::ZERO, &translate::blank(STAND_IN - u64::from(is_dir), kind), Generation(0));
            }
            _ => reply_lookup(reply, self.view.peek(parent.0, name)),
        }
    }

    fn forget(&self, _: &Request, node: INodeNo, count: u64) {
        self.view.forget(node.0, count);
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply_attr(reply, self.view.attributes(node.0));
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
        if self.is_echo(req) {
            return reply_attr(reply, self.view.attributes(node.0));
        }
        let (atime, mtime, handle) =
            (atime.map(translate::time), mtime.map(translate::time), handle.map(|handle| handle.0));
        let changes = Changes { mode, uid, gid, size, atime, mtime, handle, kill_suid };
        attempt!(self, req, [], |view, caller| view.set_attributes(caller, node.0, &changes), |result| reply_attr(
            reply, result
        ));
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        match self.view.read_link(node.0) {
            Ok(target) => reply.data(&target),
            Err(cause) => reply.error(errno(cause)),
        }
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
        self.make(req, parent, name, New::Symlink { target }, reply);
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        if self.is_echo(req) {
            return reply_empty(reply, self.echo_removal(parent, name));
        }
        attempt!(self, req, [name], |view, caller| view.unlink(caller, parent.0, name), |result| reply_empty(
            reply, result
        ));
    }

    fn rmdir(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(
            reply,
            if self.is_echo(req) {
                self.echo_removal(parent, name)
            } else {
                self.view.remove_dir(&caller(req), parent.0, name)
            },
        );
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
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        attempt!(
            self,
            req,
            [name, new_name],
            |view, caller| view.rename(caller, (parent.0, name), (to.0, new_name), flags),
            |result| reply_empty(reply, result)
        );
    }

    fn link(&self, req: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        attempt!(self, req, [name], |view, caller| view.link(caller, node.0, parent.0, name), |result| reply_entry(
            reply, result
        ));
    }

    fn open(&self, req: &Request, node: INodeNo, flags: OpenFlags, kill_suid: bool, reply: ReplyOpen) {
        if self.is_echo(req) {
            return reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
        }
        let (flags, direct_writes) = (open_flags(flags.0), self.direct_writes);
        attempt!(self, req, [], |view, caller| view.open(caller, node.0, flags, kill_suid), |result: Io<Opened>| {
            match result {
                Ok(opened) => reply.opened(FileHandle(opened.handle), fopen_flags(&opened, flags, direct_writes)),
                Err(cause) => reply.error(errno(cause)),
            }
        });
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
        let flags = open_flags(flags);
        match self.view.create(&caller(req), parent.0, name, mode, flags) {
            Ok((attr, opened)) => {
                let flags = fopen_flags(&opened, flags, self.direct_writes);
                reply.created(
                    &attr.ttl,
                    &translate::attr(&attr),
                    translate::generation(&attr),
                    FileHandle(opened.handle),
                    flags,
                );
            }
            Err(cause) => reply.error(errno(cause)),
        }
    }

    fn read(
        &self,
        req: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Returns the reply unsent if the read would be slow.
        let read = move |view: &View, caller: &Caller, reply: ReplyData| {
            READ_BUFFER.with_borrow_mut(|buffer| {
                match view.read(caller, handle.0, offset..offset + u64::from(size), buffer) {
                    Ok(bytes) => reply.data(bytes),
                    Err(SLOW) => return Some(reply),
                    Err(cause) => reply.error(errno(cause)),
                }
                None
            })
        };
        if let Some(reply) = read(&self.view, &caller(req), reply) {
            let (view, patient) = (self.view.clone(), Caller { patient: true, ..caller(req) });
            aside(move || drop(read(&view, &patient, reply)));
        }
    }

    fn write(
        &self,
        req: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let append = open_flags(flags.0).contains(OFlags::APPEND) && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let kill_suid = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        attempt!(
            self,
            req,
            [data],
            |view, caller| view.write(caller, handle.0, offset, data, append, kill_suid),
            |result: Io<usize>| match result {
                Ok(count) => reply.written(count as u32),
                Err(cause) => reply.error(errno(cause)),
            }
        );
    }

    fn flush(&self, _: &Request, node: INodeNo, _: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        self.view.closed_by(node.0, owner.0);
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
        self.view.release(handle.0);
        reply.ok();
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let view = self.view.clone();
        aside(move || reply_empty(reply, view.sync(handle.0, data_only)));
    }

    /// From now on the kernel opens directories with no request, and caches their listings.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(fuser::Errno::ENOSYS);
    }

    fn readdirplus(&self, _: &Request, dir: INodeNo, _: FileHandle, after: u64, mut reply: ReplyDirectoryPlus) {
        let mut any = false;
        let listed = self.view.list(dir.0, after, |name, position, attr| {
            any = true;
            !reply.add(
                INodeNo(attr.node),
                position,
                name,
                &attr.ttl,
                &translate::attr(attr),
                translate::generation(attr),
            )
        });
        match listed {
            Err(cause) if !any => reply.error(errno(cause)),
            // The entries so far have been counted as looked up. The failure comes again with the next request.
            _ => reply.ok(),
        }
    }

    fn fsyncdir(&self, _: &Request, dir: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let view = self.view.clone();
        aside(move || reply_empty(reply, view.sync_dir(dir.0)));
    }

    fn statfs(&self, req: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.is_echo(req);
        match self.view.filesystem() {
            Ok(fs) => reply.statfs(
                fs.f_blocks,
                fs.f_bfree,
                fs.f_bavail,
                fs.f_files,
                fs.f_ffree,
                fs.f_bsize as u32,
                fs.f_namemax as u32,
                fs.f_frsize as u32,
            ),
            Err(cause) => reply.error(errno(cause)),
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
        let flags = XattrFlags::from_bits_retain(flags as u32);
        attempt!(
            self,
            req,
            [name, value],
            |view, caller| view.set_xattr(caller, node.0, name, Some((value, flags))),
            |result| reply_empty(reply, result)
        );
    }

    fn removexattr(&self, req: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        attempt!(self, req, [name], |view, caller| view.set_xattr(caller, node.0, name, None), |result| reply_empty(
            reply, result
        ));
    }

    fn getxattr(&self, _: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        if name == UNMOUNTING {
            self.echoes.keep_off();
        }
        reply_xattr(reply, room, self.view.xattr(node.0, name));
    }

    fn listxattr(&self, _: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        reply_xattr(reply, room, self.view.xattr_names(node.0));
    }

    fn getlk(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        mode: i32,
        _pid: u32,
        reply: ReplyLock,
    ) {
        match self.view.blocker(handle.0, Lock { kind: LockKind::Range { owner: owner.0, first, last }, mode }) {
            Ok(Some(Lock { kind: LockKind::Range { first, last, .. }, mode })) => reply.locked(first, last, mode, 0),
            Ok(_) => reply.locked(first, last, libc::F_UNLCK, 0),
            Err(cause) => reply.error(errno(cause)),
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
        self.set_lock(
            req,
            node,
            handle,
            Lock { kind: LockKind::Range { owner: owner.0, first, last }, mode },
            sleep,
            reply,
        );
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
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let flags = FallocateFlags::from_bits_retain(mode as u32);
        attempt!(
            self,
            req,
            [],
            |view, caller| view.allocate(caller, handle.0, flags, offset..offset + length),
            |result| reply_empty(reply, result)
        );
    }

    fn lseek(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let to = if whence == libc::SEEK_HOLE { SeekFrom::Hole(offset as u64) } else { SeekFrom::Data(offset as u64) };
        match self.view.seek(handle.0, to) {
            Ok(found) => reply.offset(found as i64),
            Err(cause) => reply.error(errno(cause)),
        }
    }
}
