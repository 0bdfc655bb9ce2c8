//! The daemon's own calls on its mount: replays of outside changes, and the walk that warms the caches.
//!
//! Dropping a cache raises no inotify event. So each outside change is made once more through the mount, where the
//! kernel reports it to watchers. The adapter recognises this thread's requests, and lets them change nothing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags, Timespec, Timestamps};

use crate::backing::{self, Io, Stat, Tree};
use crate::sys::thread::spawn_with_descriptors;
use crate::view::{Happened, NodeId, Replay};

const QUEUE: usize = 16 << 10;

/// The kernel keeps about 1 KB for each file that it knows, so a huge tree is warmed only in part.
const WARM_ENTRIES: usize = 100_000;

/// Asking for this extended attribute tells the daemon to keep off its mount, so that it can be unmounted.
pub(super) const UNMOUNTING: &str = "veilfs.unmounting";
const QUIET: Duration = Duration::from_secs(3);

/// A small tree is warm within this time, and any program can then unmount it as soon as it is ready.
const WARM_WAIT: Duration = Duration::from_millis(20);

/// How long the start waits for the kernel to know the root's mode. It usually takes one request.
const ROOT_WAIT: Duration = Duration::from_secs(5);

/// The node that stands for a removed file while its removal is replayed.
pub(super) const STAND_IN: u64 = 1 << 62 | 1 << 61;

#[derive(Default)]
pub(super) struct Replays {
    thread: AtomicU32,
    current: Mutex<Option<Replay>>,
    answered: AtomicBool,
    /// The connection is closed, so its device number may go to another mount.
    pub ended: AtomicBool,
    /// Until when the daemon keeps off its mount.
    quiet_until: Mutex<Option<Instant>>,
}

impl Replays {
    pub fn is_own(&self, pid: u32) -> bool {
        let is_own = pid != 0 && pid == self.thread.load(Ordering::Relaxed);
        if is_own {
            self.answered.store(true, Ordering::Release);
        }
        is_own
    }

    pub fn keep_off(&self) {
        *self.quiet_until.lock() = Some(Instant::now() + QUIET);
    }

    /// What is being replayed about this name.
    pub fn about(&self, parent: NodeId, name: &OsStr) -> Option<(Happened, FileType)> {
        let current = self.current.lock();
        current
            .as_ref()
            .filter(|replay| replay.parent == parent && replay.path.file_name() == Some(name))
            .map(|replay| (replay.what, replay.kind))
    }

    pub fn start(self: &Arc<Self>, root: PathBuf) -> std::io::Result<SyncSender<Replay>> {
        let (queue, replays) = sync_channel::<Replay>(QUEUE);
        let this = self.clone();
        spawn_with_descriptors("replay", &[], move || {
            this.thread.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Ordering::Relaxed);
            // Only a mount that has passed this thread's request to this daemon is known to be its own.
            let answered = |root: &Root| fs::statvfs(&root.path).is_ok() && this.answered.load(Ordering::Acquire);
            let Some(root) = Root::find(root).ok().filter(answered) else { return };
            for replay in replays {
                *this.current.lock() = Some(replay.clone());
                let _ = root.open(&this).and_then(|view| repeat(&view, &replay));
            }
        })?;
        Ok(queue)
    }

    /// Lists the tree through the mount in the background, so that the agent's first `git status` finds it cached. When
    /// this returns, the root can be entered.
    pub fn warm_up(self: &Arc<Self>, root: PathBuf) -> std::io::Result<()> {
        let this = self.clone();
        let (running, done) = sync_channel::<()>(1);
        spawn_with_descriptors("warm-up", &[], move || {
            let Ok(root) = Root::find(root) else { return };
            root.load_mode(&this);
            let _ = running.send(());
            let mut dirs = std::collections::VecDeque::from([PathBuf::new()]);
            // These come last, because a listing there waits for the first shadow.
            let mut repositories = Vec::new();
            let mut seen = 0;
            while let Some(dir) = dirs.pop_front().or_else(|| repositories.pop()).filter(|_| seen < WARM_ENTRIES) {
                // Opened anew each time, so that the mount is never busy for long.
                let Ok(view) = root.open(&this) else { return };
                let entries = view.open_dir(&dir).and_then(fs::Dir::new).into_iter().flatten().map_while(Result::ok);
                for entry in entries {
                    if this.quiet_until.lock().is_some() {
                        return;
                    }
                    seen += 1;
                    let name = OsStr::from_bytes(entry.file_name().to_bytes());
                    if entry.file_type() == FileType::Directory && name != "." && name != ".." {
                        if name == ".git" { repositories.push(dir.join(name)) } else { dirs.push_back(dir.join(name)) }
                    }
                }
                // A listing makes the kernel doubt the directory's attributes, for which the next walk would ask.
                let _ = view.stat(&dir);
            }
            // The start and this walk have freed several megabytes of lists and outgrown tables.
            crate::sys::memory::give_back();
        })?;
        let _ = done.recv_timeout(ROOT_WAIT).and_then(|()| done.recv_timeout(WARM_WAIT));
        Ok(())
    }
}

/// The way to this daemon's own mount.
struct Root {
    path: PathBuf,
    device: u64,
}

impl Root {
    fn find(path: PathBuf) -> Io<Self> {
        Ok(Self { device: Tree::at(&path)?.stat(Path::new(""))?.id.dev, path })
    }

    /// Asks for the root's attributes until the kernel has kept them. It drops an answer that a notice has overtaken,
    /// and a new root has the mode 000, so the first program to enter it would be refused.
    fn load_mode(&self, replays: &Replays) {
        let is_stale = || -> Io<bool> {
            let root = self.open(replays)?;
            let mode = |sync| fs::statx(&root, "", AtFlags::EMPTY_PATH | sync, StatxFlags::MODE).map(|it| it.stx_mode);
            Ok(mode(AtFlags::STATX_FORCE_SYNC)? != mode(AtFlags::STATX_DONT_SYNC)?)
        };
        let began = Instant::now();
        while is_stale() == Ok(true) && began.elapsed() < ROOT_WAIT {}
    }

    /// Once the view is unmounted, the path leads to something else, where a replay would be a real change.
    fn open(&self, replays: &Replays) -> Io<Tree> {
        let quiet_until = *replays.quiet_until.lock();
        std::thread::sleep(quiet_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now())));
        let view = Tree::at(&self.path)?;
        let is_ours = view.stat(Path::new(""))?.id.dev == self.device && !replays.ended.load(Ordering::Acquire);
        if is_ours { Ok(view) } else { Err(backing::Errno::NODEV) }
    }
}

fn repeat(view: &Tree, replay: &Replay) -> Io<()> {
    let (dir, name) = view.parent(&replay.path)?;
    let omit = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
    // The kernel reports a new mtime alone as a write, and both times as a change of attributes.
    let touch = |last_access| {
        fs::utimensat(&dir, name, &Timestamps { last_access, last_modification: now }, AtFlags::SYMLINK_NOFOLLOW)
    };
    match (replay.what, replay.kind) {
        (Happened::Created, kind) => match kind {
            FileType::Directory => fs::mkdirat(&dir, name, Mode::RWXU),
            FileType::Symlink => fs::symlinkat(".", &dir, name),
            _ => fs::mknodat(&dir, name, kind, Mode::RUSR, 0),
        }
        .or_else(|_| touch(now)),
        (Happened::Removed, FileType::Directory) => fs::unlinkat(&dir, name, AtFlags::REMOVEDIR),
        (Happened::Removed, _) => fs::unlinkat(&dir, name, AtFlags::empty()),
        (Happened::Touched, _) => touch(now),
        (Happened::Written, _) => {
            touch(omit)?;
            // For IN_CLOSE_WRITE. A program cannot be started while it is open for writing, so programs go without.
            if Stat::at(&dir, name)?.mode & (libc::S_IFMT | 0o111) == libc::S_IFREG {
                fs::openat(&dir, name, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK, Mode::empty())?;
            }
            Ok(())
        }
    }
}
