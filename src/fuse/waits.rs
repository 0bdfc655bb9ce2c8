//! Requests that wait for a file lock, each on a thread of its own, where a signal can end the wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::backing::{Errno, Io};

const RETRY: Duration = Duration::from_millis(5);

/// The kernel reports a close only after the call has returned, so a lock that it ends lingers for a moment.
const LINGER: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub(super) struct Waits(Arc<Mutex<FxHashSet<u64>>>);

impl Waits {
    pub fn begin(&self, request: u64) {
        self.0.lock().insert(request);
    }

    pub fn interrupt(&self, request: u64) {
        self.0.lock().remove(&request);
    }

    /// Tries `lock` until it is had or the request is interrupted; for a caller who would not `sleep`, only briefly.
    pub fn finish<T>(&self, request: u64, sleep: bool, lock: impl Fn() -> Io<T>) -> Io<T> {
        let began = Instant::now();
        let result = loop {
            match lock() {
                Err(Errno::AGAIN) if sleep && !self.0.lock().contains(&request) => break Err(Errno::INTR),
                Err(Errno::AGAIN) if sleep || began.elapsed() < LINGER => {
                    std::thread::sleep(RETRY.min(began.elapsed()))
                }
                result => break result,
            }
        };
        self.interrupt(request);
        result
    }
}
