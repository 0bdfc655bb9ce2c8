//! The queue of files that the agent has written. A moment later, the secrets in each are recorded as the agent's own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;
use rustix::fs::OFlags;

use super::View;
use super::ids::NodeId;
use super::nodes::Layer;
use crate::fault::{Answer, Wait};

/// Most temporary files are gone or renamed by then, and a burst of writes is over.
const DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<NodeId>,
    members: FxHashSet<NodeId>,
    /// When the first of the waiting files was written, and when the last.
    written: Option<(Instant, Instant)>,
    closed: bool,
}

impl Queue {
    fn pop(&mut self) -> Option<NodeId> {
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
pub(super) struct Written {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl View {
    pub(super) fn note_written(&self, id: NodeId) {
        let layer = self.nodes.lock().get(id).map(|node| node.layer);
        if matches!(layer, Ok(Layer::Git)) {
            return self.changed_in(Layer::Git);
        }
        let mut queue = self.written.queue.lock();
        if queue.members.insert(id) {
            queue.waiting.push_back(id);
        }
        let now = Instant::now();
        if queue.written.is_none() {
            self.written.changed.notify_one();
        }
        queue.written.get_or_insert((now, now)).1 = now;
    }

    /// Records the secrets of each file as it becomes due, until the view is closed.
    pub fn keep_recording(&self) {
        let mut queue = self.written.queue.lock();
        while !queue.closed {
            match queue.due() {
                None => self.written.changed.wait(&mut queue),
                Some(due) if due > Instant::now() => drop(self.written.changed.wait_until(&mut queue, due)),
                Some(_) => {
                    let id = queue.pop();
                    parking_lot::MutexGuard::unlocked(&mut queue, || id.map(|id| self.record_own_secrets(id)));
                }
            }
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.written.queue.lock().closed
    }

    /// Ends [`Self::keep_recording`], and records every file that still waits.
    pub(super) fn finish_recording(&self) {
        self.written.queue.lock().closed = true;
        self.written.changed.notify_one();
        let next = || self.written.queue.lock().pop();
        while let Some(id) = next() {
            // If this fails, the file is masked like any other, which is safe.
            let _ = self.record_own_secrets(id);
        }
    }

    fn record_own_secrets(&self, id: NodeId) -> Answer<()> {
        // An outside write that looked like part of the agent's must be known by now.
        self.catch_up();
        let content = self.content(id)?;
        let mut mask = content.lock(Wait::AsNeeded)?;
        if !mask.is_written() {
            return Ok(());
        }
        let (path, layer, file, stat) = self.open_node(id, OFlags::RDONLY)?;
        let verdict = self.verdict_now(&path, layer, &stat)?;
        mask.record_own_secrets(&self.open_file(&self.own_caller(), &path, layer, &verdict, &file))
    }
}
