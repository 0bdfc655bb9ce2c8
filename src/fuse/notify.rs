//! Tells the kernel what to drop from its caches.
//!
//! The kernel takes locks for this that a pending request may hold, so it is done on a thread that holds none and that
//! no such request waits for. While it waits for those locks, the thread cannot be killed. It therefore has a descriptor
//! of its own for the connection, and does not keep open the one from which requests are read.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use rustc_hash::FxHashSet;

use crate::sys::thread::spawn_with_descriptors;
use crate::view::{Cache, NodeId, Notice, Replay};

/// A reply that was worked out before a change can reach the kernel after its notice, so names are expired once more.
const AGAIN_AFTER: Duration = Duration::from_millis(50);

enum Order {
    Send(Notice),
    /// Close this channel, to tell that the orders before this one are done.
    Confirm(Sender<()>),
    End,
}

pub(super) struct Kernel {
    notifier: Notifier,
    queue: Sender<Order>,
    thread: Option<JoinHandle<()>>,
}

impl Kernel {
    /// Drops a node's pages before returning. The caller must not be handling a request that holds a kernel lock.
    pub fn drop_pages(&self, node: NodeId) {
        let _ = self.queue.send(Order::Send(Notice::Content(node)));
        self.confirm();
    }

    fn confirm(&self) {
        let (confirm, done) = channel();
        let _ = self.queue.send(Order::Confirm(confirm));
        let _ = done.recv();
    }
}

impl Drop for Kernel {
    /// The thread's notifier must not be the last to go, or it would close the descriptor in the thread's table only.
    fn drop(&mut self) {
        let _ = self.queue.send(Order::End);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Cache for Arc<Kernel> {
    fn drop_attrs(&self, node: NodeId) {
        // A negative offset leaves the pages, and so takes no lock that could be held.
        let _ = self.notifier.inval_inode(INodeNo(node.0), -1, 0);
    }

    fn fill(&self, node: NodeId, content: &[u8]) -> bool {
        self.notifier.store(INodeNo(node.0), 0, content).is_ok()
    }

    fn notify(&self, notice: Notice) {
        let _ = self.queue.send(Order::Send(notice));
    }

    fn wait(&self) {
        self.confirm();
    }
}

/// `notifier` writes to the descriptor `mounted`. For the new thread, that number stands for `own` instead.
pub(super) fn start(
    notifier: Notifier,
    mounted: BorrowedFd,
    own: BorrowedFd,
    replays: SyncSender<Replay>,
) -> std::io::Result<Arc<Kernel>> {
    let ((queue, orders), for_thread) = (channel(), notifier.clone());
    let work = move || run(&for_thread, &orders, &replays);
    let thread = Some(spawn_with_descriptors("notify", &[(own, mounted.as_raw_fd())], work)?);
    Ok(Arc::new(Kernel { notifier, queue, thread }))
}

fn run(notifier: &Notifier, notices: &Receiver<Order>, replays: &SyncSender<Replay>) {
    let mut again = FxHashSet::default();
    let mut due = Instant::now();
    loop {
        let next = if again.is_empty() {
            notices.recv().map_err(|_| RecvTimeoutError::Disconnected)
        } else {
            notices.recv_timeout(due.saturating_duration_since(Instant::now()))
        };
        match next {
            Ok(Order::End) | Err(RecvTimeoutError::Disconnected) => return,
            Ok(Order::Confirm(done)) => drop(done),
            Err(RecvTimeoutError::Timeout) => {
                let mut dirs = FxHashSet::default();
                for (parent, name) in std::mem::take(&mut again) {
                    send(notifier, &Notice::Name { parent, name });
                    dirs.insert(parent);
                }
                dirs.into_iter().for_each(|dir| send(notifier, &Notice::Content(dir)));
            }
            // Past the queue's length, watchers miss events, as they do when their own queue overflows.
            Ok(Order::Send(Notice::Replay(replay))) => drop(replays.try_send(replay)),
            Ok(Order::Send(notice)) => {
                send(notifier, &notice);
                if let Notice::Name { parent, name } = notice {
                    due = Instant::now() + AGAIN_AFTER;
                    again.insert((parent, name));
                }
            }
        }
    }
}

/// A failure means that the kernel had nothing cached.
fn send(notifier: &Notifier, notice: &Notice) {
    let _ = match notice {
        Notice::Attrs(node) => notifier.inval_inode(INodeNo(node.0), -1, 0),
        Notice::Content(node) => notifier.inval_inode(INodeNo(node.0), 0, 0),
        // Expiring, where the kernel can, spares a current directory that is still there.
        Notice::Name { parent, name } => match notifier.expire_entry(INodeNo(parent.0), name) {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOTSUP) => notifier.inval_entry(INodeNo(parent.0), name),
            expired => expired,
        },
        Notice::Invalid { parent, name } => notifier.inval_entry(INodeNo(parent.0), name),
        // This also tells those who watch the file itself. It zeroes the link count, which may be untrue.
        Notice::Gone { parent, name, node } => {
            let _ = notifier.delete(INodeNo(parent.0), INodeNo(node.0), name);
            notifier.inval_inode(INodeNo(node.0), -1, 0)
        }
        Notice::Replay(_) => Ok(()),
    };
}
