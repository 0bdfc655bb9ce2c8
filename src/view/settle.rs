//! Notes, a moment after the agent has written a file, which secrets in it are the agent's own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;
use rustix::fs::OFlags;

use super::nodes::Layer;
use super::{Caller, View};
use crate::backing::Io;

/// Most temporary files are gone or renamed by then, and a burst of writes is over.
const DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<u64>,
    members: FxHashSet<u64>,
    /// When the first of the waiting files was written, and when the last.
    written: Option<(Instant, Instant)>,
    closed: bool,
}

impl Queue {
    fn pop(&mut self) -> Option<u64> {
        let id = self.waiting.pop_front()?;
        self.members.remove(&id);
        if self.waiting.is_empty() {
            *self = Self { closed: self.closed, ..Self::default() };
        }
        Some(id)
    }

    /// The agent's work comes first, but a writer that never pauses does not put this off for ever.
    fn due(&self) -> Option<Instant> {
        self.written.map(|(first, last)| (last + DELAY).min(first + 30 * DELAY))
    }
}

#[derive(Default)]
pub(super) struct Unsettled {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl View {
    pub(super) fn written(&self, id: u64) {
        let layer = self.nodes.lock().get(id).map(|node| node.layer);
        if layer == Ok(Layer::Git) {
            return self.changed_in(Layer::Git);
        }
        let mut queue = self.unsettled.queue.lock();
        if queue.members.insert(id) {
            queue.waiting.push_back(id);
        }
        let now = Instant::now();
        if queue.written.is_none() {
            self.unsettled.changed.notify_one();
        }
        queue.written.get_or_insert((now, now)).1 = now;
    }

    /// Settles files as they become due, until the view is closed.
    pub fn keep_settling(&self) {
        let mut queue = self.unsettled.queue.lock();
        while !queue.closed {
            match queue.due() {
                None => self.unsettled.changed.wait(&mut queue),
                Some(due) if due > Instant::now() => drop(self.unsettled.changed.wait_until(&mut queue, due)),
                Some(_) => {
                    let id = queue.pop();
                    parking_lot::MutexGuard::unlocked(&mut queue, || id.map(|id| self.settle(id)));
                }
            }
        }
    }

    /// Settles every file now.
    pub fn settle_all(&self) {
        let next = || self.unsettled.queue.lock().pop();
        while let Some(id) = next() {
            // A file that cannot be settled is masked like any other, which is safe.
            let _ = self.settle(id);
        }
    }

    pub(super) fn stop_settling(&self) {
        self.unsettled.queue.lock().closed = true;
        self.unsettled.changed.notify_one();
    }

    fn settle(&self, id: u64) -> Io<()> {
        // An outside write that looked like part of the agent's must be known by now.
        self.catch_up();
        let content = self.content(id)?;
        let mut masking = content.lock(true)?;
        if !masking.is_written() {
            return Ok(());
        }
        let (path, layer, file, stat) = self.open_node(id, OFlags::RDONLY)?;
        let caller = Caller { pid: 0, uid: self.owner.0, gid: self.owner.1, patient: true };
        masking.settle(&self.subject(&caller, &path, layer, &self.verdict_now(&path, layer, &stat)?, &file))
    }
}
