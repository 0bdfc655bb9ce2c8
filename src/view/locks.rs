//! File locks, taken on the real file so that they hold against processes outside the view.
//!
//! Whoever gets a lock must see all that its last holder wrote. Events and timestamps cannot promise that, so the kernel
//! is made to drop what it has cached of the file before the lock is granted.
//!
//! SQLite's write-ahead log needs more. Its connections share memory through the `-shm` file, and that memory does not
//! cross the mount. So only one side at a time may use it. Each connection holds a read lock on one byte of that file,
//! and reports that the database is busy when it finds a write lock there. The view holds a real write lock on the byte
//! for as long as any of its processes has any lock on it. That is the [`Gate`].

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, FlockOperation, Mode, OFlags};

use super::View;
use super::files::Handle;
use super::ids::{HandleId, LockOwner, NodeId};
use crate::backing::{self, Errno, Io, Stamp, Stat};
use crate::container;
use crate::fault::{Answer, Fault, Wait};
use crate::store::byte_lock;

/// The byte of a `-shm` file that each connection locks for as long as it is open.
const SQLITE_IN_USE: u64 = 128;
/// Two bytes of a database that SQLite locks only on the way to a lock under which it reads or writes.
const SQLITE_INTENTS: [u64; 2] = [1 << 30, (1 << 30) + 1];
/// After this long, any further change gives a file other timestamps, however coarse they are.
const SETTLED: Duration = Duration::from_secs(3);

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

/// One owner's range locks on one file.
struct Holder {
    /// Each owner needs an open file of its own: the daemon's locks would otherwise never conflict with each other.
    file: File,
    /// The handle that the first lock came through.
    through: HandleId,
    /// The file's size and times when its pages were last dropped, if any change since is sure to show in them.
    dropped_at: Option<Stamp>,
    /// The gate that this owner is inside of, and the mode of its lock there.
    gate: Option<(Arc<Gate>, i32)>,
}

/// The view's real write lock on [`SQLITE_IN_USE`]. It ends with the last owner inside.
struct Gate {
    file: File,
    /// Whether the kernel has dropped what it had cached from before the lock.
    dropped: Mutex<bool>,
}

impl Drop for Gate {
    fn drop(&mut self) {
        // A child that is between fork and exec shares the descriptor, and would keep the lock.
        let _ = set(&self.file, libc::F_UNLCK, 0, u64::MAX);
    }
}

type Holders = FxHashMap<(NodeId, LockOwner), Holder>;

#[derive(Default)]
pub(super) struct Locks(Mutex<Holders>);

impl Locks {
    pub fn release(&self, handle: HandleId) {
        self.0.lock().retain(|_, holder| holder.through != handle);
    }
}

fn range(mode: i32, first: u64, last: u64) -> libc::flock {
    let length = if last >= i64::MAX as u64 { 0 } else { last - first + 1 };
    byte_lock(mode, first as i64, length as i64)
}

fn call(file: &File, argument: FcntlArg) -> Io<()> {
    fcntl(file.as_fd(), argument).map(drop).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

fn set(file: &File, mode: i32, first: u64, last: u64) -> Io<()> {
    call(file, FcntlArg::F_OFD_SETLK(&range(mode, first, last)))
}

fn opened_again(file: &File) -> Io<File> {
    let open = |access| fs::open(backing::by_descriptor(file), access | OFlags::CLOEXEC, Mode::empty());
    open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)).map(File::from)
}

fn holder<'a>(
    holders: &'a mut Holders,
    key: (NodeId, LockOwner),
    file: &File,
    through: HandleId,
) -> Io<&'a mut Holder> {
    use std::collections::hash_map::Entry;
    Ok(match holders.entry(key) {
        Entry::Occupied(holder) => holder.into_mut(),
        Entry::Vacant(place) => {
            place.insert(Holder { file: opened_again(file)?, through, dropped_at: None, gate: None })
        }
    })
}

/// The gate of `node` if the view holds it, and the mode of a lock there that keeps `owner` from getting `mode`.
fn gate_of(holders: &Holders, node: NodeId, owner: LockOwner, mode: i32) -> (Option<Arc<Gate>>, Option<i32>) {
    let inside =
        || holders.iter().filter(|(key, _)| key.0 == node).filter_map(|(key, it)| Some((key.1, it.gate.as_ref()?)));
    let in_the_way = inside().find(|(other, (_, held))| *other != owner && [mode, *held].contains(&libc::F_WRLCK));
    (inside().next().map(|(_, (gate, _))| gate.clone()), in_the_way.map(|(_, (_, held))| *held))
}

fn is_shared_memory(handle: &Handle) -> bool {
    handle.path.as_os_str().as_bytes().ends_with(b"-shm")
}

impl View {
    /// Takes or drops a lock, failing with `EAGAIN` if another holds it. `drop_pages` makes the kernel drop a node's pages
    /// and attributes before it returns, which can take long.
    pub fn lock(&self, wait: Wait, id: HandleId, lock: Lock, drop_pages: &dyn Fn(NodeId)) -> Answer<()> {
        let handle = self.handle(id)?;
        let Some(file) = handle.file() else { return Ok(()) };
        let (node, mode) = (handle.node, lock.mode);
        let mut dropped_at = None;
        match (lock.kind, mode) {
            (LockKind::Whole, libc::F_RDLCK) => fs::flock(&file, FlockOperation::NonBlockingLockShared)?,
            (LockKind::Whole, libc::F_WRLCK) => fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?,
            (LockKind::Whole, _) => fs::flock(&file, FlockOperation::Unlock)?,
            (LockKind::Range { owner, first, last }, _) => {
                let mut holders = self.locks.0.lock();
                if is_shared_memory(&handle) && (first, last) == (SQLITE_IN_USE, SQLITE_IN_USE) && mode != libc::F_UNLCK
                {
                    let gate = enter_gate(&mut holders, (node, owner), &file, id, mode)?;
                    drop(holders);
                    return self.drop_database(wait, &handle, &gate, drop_pages);
                }
                let holder = holder(&mut holders, (node, owner), &file, id)?;
                set(&holder.file, mode, first, last)?;
                if mode == libc::F_UNLCK && (first..=last).contains(&SQLITE_IN_USE) {
                    holder.gate = None;
                }
                if holder.gate.is_some() || (first == last && SQLITE_INTENTS.contains(&first)) {
                    return Ok(());
                }
                dropped_at = holder.dropped_at;
            }
        }
        if mode == libc::F_UNLCK {
            return Ok(());
        }
        let (now, stat) = (SystemTime::now(), Stat::of(&file)?);
        if stat.size == 0 {
            self.drop_attrs(node);
        } else if dropped_at != Some(stat.stamp()) {
            wait.allow_slow_work()?;
            drop_pages(node);
            let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(stat.ctime.tv_sec.max(0) as u64);
            if let LockKind::Range { owner, .. } = lock.kind
                && let Some(holder) = self.locks.0.lock().get_mut(&(node, owner))
            {
                holder.dropped_at = (changed + SETTLED < now).then(|| stat.stamp());
            }
        }
        Ok(())
    }

    /// Drops the pages of a database and its companions, unless that has been done since the view got the gate.
    fn drop_database(&self, wait: Wait, shared: &Handle, gate: &Gate, drop_pages: &dyn Fn(NodeId)) -> Answer<()> {
        wait.allow_slow_work()?;
        let mut dropped = gate.dropped.lock();
        if !*dropped {
            // A connection has opened the database and the log before it comes to the gate.
            let path = self.nodes.lock().path(shared.node).unwrap_or_else(|_| shared.path.clone());
            let family: Vec<_> = container::family_of(&path).collect();
            let handles: Vec<_> = self.handles.lock().values().cloned().collect();
            let is_of_family = |handle: &&Arc<Handle>| {
                family.contains(&handle.path)
                    || self.nodes.lock().path(handle.node).is_ok_and(|it| family.contains(&it))
            };
            handles.iter().filter(is_of_family).for_each(|handle| drop_pages(handle.node));
            *dropped = true;
        }
        Ok(())
    }

    /// The lock that is in the way of `lock`, if any.
    pub fn blocker(&self, id: HandleId, lock: Lock) -> Answer<Option<Lock>> {
        let handle = self.handle(id)?;
        let (Some(file), LockKind::Range { owner, first, last }) = (handle.file(), lock.kind) else { return Ok(None) };
        let mut holders = self.locks.0.lock();
        let at_gate = is_shared_memory(&handle) && (first, last) == (SQLITE_IN_USE, SQLITE_IN_USE);
        if at_gate && let (Some(_), in_the_way) = gate_of(&holders, handle.node, owner, lock.mode) {
            return Ok(in_the_way.map(|mode| Lock { mode, ..lock }));
        }
        let mut found = range(if at_gate { libc::F_WRLCK } else { lock.mode }, first, last);
        call(&holder(&mut holders, (handle.node, owner), &file, id)?.file, FcntlArg::F_OFD_GETLK(&mut found))?;
        let last = if found.l_len == 0 { i64::MAX } else { found.l_start + found.l_len - 1 };
        let kind = LockKind::Range { owner: LockOwner(0), first: found.l_start as u64, last: last as u64 };
        let mode = if at_gate { libc::F_WRLCK } else { found.l_type.into() };
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(Lock { kind, mode }))
    }

    /// `owner` has closed a descriptor of the file, which ends all its range locks on it.
    pub fn closed_by(&self, node: NodeId, owner: LockOwner) {
        self.locks.0.lock().remove(&(node, owner));
    }
}

/// Gives an owner its lock on [`SQLITE_IN_USE`], and gives the view the real lock if it does not have it yet.
fn enter_gate(
    holders: &mut Holders,
    key: (NodeId, LockOwner),
    file: &File,
    id: HandleId,
    mode: i32,
) -> Answer<Arc<Gate>> {
    let gate = match gate_of(holders, key.0, key.1, mode) {
        (_, Some(_)) => return Err(Fault::new(Errno::AGAIN, "another process in the view holds the lock")),
        (Some(gate), None) => gate,
        (None, None) => {
            let file = opened_again(file)?;
            set(&file, libc::F_WRLCK, SQLITE_IN_USE, SQLITE_IN_USE)?;
            Arc::new(Gate { file, dropped: Mutex::new(false) })
        }
    };
    holder(holders, key, file, id)?.gate = Some((gate.clone(), mode));
    Ok(gate)
}
