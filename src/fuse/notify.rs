//! Tells the kernel what to drop from its caches.
//!
//! The kernel takes locks for this that a pending request may hold, so it is done on a thread that holds none and that
//! no request waits for.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use rustc_hash::FxHashSet;

use crate::view::{Cache, NodeId, Notice, Replay};

/// A reply that was worked out before a change can reach the kernel after its notice, so names are expired once more.
const AGAIN_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Kernel {
    notifier: Notifier,
    queue: Sender<Notice>,
}

impl Cache for Kernel {
    fn drop_attrs(&self, node: NodeId) {
        // A negative offset leaves the pages, and so takes no lock that could be held.
        let _ = self.notifier.inval_inode(INodeNo(node.0), -1, 0);
    }

    fn fill(&self, node: NodeId, content: &[u8]) -> bool {
        self.notifier.store(INodeNo(node.0), 0, content).is_ok()
    }

    fn notify(&self, notice: Notice) {
        let _ = self.queue.send(notice);
    }
}

pub(super) fn start(notifier: Notifier, replays: SyncSender<Replay>) -> std::io::Result<Kernel> {
    let (queue, notices) = channel();
    let kernel = Kernel { notifier: notifier.clone(), queue };
    std::thread::Builder::new().name("notify".into()).spawn(move || run(&notifier, &notices, &replays))?;
    Ok(kernel)
}

fn run(notifier: &Notifier, notices: &Receiver<Notice>, replays: &SyncSender<Replay>) {
    let mut again = FxHashSet::default();
    let mut due = Instant::now();
    loop {
        let next = if again.is_empty() {
            notices.recv().map_err(|_| RecvTimeoutError::Disconnected)
        } else {
            notices.recv_timeout(due.saturating_duration_since(Instant::now()))
        };
        match next {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let mut dirs = FxHashSet::default();
                for (parent, name) in std::mem::take(&mut again) {
                    send(notifier, &Notice::Name { parent, name });
                    dirs.insert(parent);
                }
                dirs.into_iter().for_each(|dir| send(notifier, &Notice::Content(dir)));
            }
            // Past the queue's length, watchers miss events, as they do when their own queue overflows.
            Ok(Notice::Replay(replay)) => drop(replays.try_send(replay)),
            Ok(notice) => {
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
        // This also tells those who watch the file itself. It zeroes the link count, which may be untrue.
        Notice::Gone { parent, name, node } => {
            let _ = notifier.delete(INodeNo(parent.0), INodeNo(node.0), name);
            notifier.inval_inode(INodeNo(node.0), -1, 0)
        }
        Notice::Replay(_) => Ok(()),
    };
}
