//! File locks, taken on the real file so that they hold against processes outside the view.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, FlockOperation, Mode, OFlags};

use super::View;
use super::ids::{HandleId, LockOwner, NodeId};
use crate::backing::{self, Errno, Stat};
use crate::fault::{Answer, Wait};
use crate::store::byte_lock;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LockKind {
    /// `flock`: the whole file, owned by the open file.
    Whole,
    /// `fcntl`: the bytes from the first to the last, owned by `owner`.
    Range { owner: LockOwner, first: u64, last: u64 },
}

#[derive(Clone, Copy)]
pub(crate) struct Lock {
    pub kind: LockKind,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub mode: i32,
}

/// The open file that holds one owner's range locks, and the handle that it came through.
type Holder = (Arc<File>, HandleId);

/// The holder for each node and owner.
#[derive(Default)]
pub(super) struct Locks(Mutex<FxHashMap<(NodeId, LockOwner), Holder>>);

impl Locks {
    pub fn release(&self, handle: HandleId) {
        self.0.lock().retain(|_, (_, through)| *through != handle);
    }
}

fn range(mode: i32, first: u64, last: u64) -> libc::flock {
    let length = if last >= i64::MAX as u64 { 0 } else { last - first + 1 };
    byte_lock(mode, first as i64, length as i64)
}

impl View {
    /// Takes or drops a lock, failing with `EAGAIN` if another holds it.
    /// Returns whether the file has changed outside, so that cached pages must go before the holder reads.
    pub fn lock(&self, handle_id: HandleId, lock: Lock) -> Answer<bool> {
        let handle = self.handle(handle_id)?;
        let Some(file) = handle.file() else { return Ok(false) };
        match (lock.kind, lock.mode) {
            (LockKind::Whole, libc::F_RDLCK) => fs::flock(&file, FlockOperation::NonBlockingLockShared)?,
            (LockKind::Whole, libc::F_WRLCK) => fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?,
            (LockKind::Whole, _) => fs::flock(&file, FlockOperation::Unlock)?,
            (LockKind::Range { owner, first, last }, mode) => {
                let holder = self.holder(handle.node, owner, &file, handle_id)?;
                fcntl(holder.as_fd(), FcntlArg::F_OFD_SETLK(&range(mode, first, last)))
                    .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
            }
        }
        let stat = Stat::of(&file)?;
        Ok(lock.mode != libc::F_UNLCK && handle.content.lock(Wait::Briefly).is_ok_and(|mask| !mask.describes(&stat)))
    }

    /// The lock that is in the way of `lock`, if any.
    pub fn blocker(&self, handle_id: HandleId, lock: Lock) -> Answer<Option<Lock>> {
        let handle = self.handle(handle_id)?;
        let (Some(file), LockKind::Range { owner, first, last }) = (handle.file(), lock.kind) else { return Ok(None) };
        let mut found = range(lock.mode, first, last);
        let holder = self.holder(handle.node, owner, &file, handle_id)?;
        fcntl(holder.as_fd(), FcntlArg::F_OFD_GETLK(&mut found))
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        let last = if found.l_len == 0 { i64::MAX } else { found.l_start + found.l_len - 1 };
        let kind = LockKind::Range { owner: LockOwner(0), first: found.l_start as u64, last: last as u64 };
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(Lock { kind, mode: found.l_type.into() }))
    }

    /// Each owner needs an open file of its own: the daemon's locks would otherwise never conflict with each other.
    fn holder(&self, node: NodeId, owner: LockOwner, file: &File, handle: HandleId) -> Answer<Arc<File>> {
        let mut holders = self.locks.0.lock();
        if let Some((holder, _)) = holders.get(&(node, owner)) {
            return Ok(holder.clone());
        }
        let open = |access| fs::open(backing::by_descriptor(file), access | OFlags::CLOEXEC, Mode::empty());
        let holder = Arc::new(File::from(open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY))?));
        holders.insert((node, owner), (holder.clone(), handle));
        Ok(holder)
    }

    /// `owner` has closed a descriptor of the file, which ends all its range locks on it.
    pub fn closed_by(&self, node: NodeId, owner: LockOwner) {
        self.locks.0.lock().remove(&(node, owner));
    }
}
