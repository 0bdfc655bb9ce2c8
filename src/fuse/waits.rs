//! Requests that wait for a file lock, each on a thread of its own, where a signal can end the wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::backing::Errno;
use crate::fault::{Answer, Fault};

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
    pub fn finish<T>(&self, request: u64, sleep: bool, lock: impl Fn() -> Answer<T>) -> Answer<T> {
        let began = Instant::now();
        let result = loop {
            let result = lock();
            if !is_taken(&result) || !(sleep || began.elapsed() < LINGER) {
                break result;
            }
            if sleep && !self.0.lock().contains(&request) {
                break Err(Fault::new(Errno::INTR, "a signal ended the wait for a lock"));
            }
            std::thread::sleep(RETRY.min(began.elapsed()));
        };
        self.interrupt(request);
        result
    }
}

/// Whether a lock was refused because another process holds it.
pub(super) fn is_taken<T>(result: &Answer<T>) -> bool {
    result.as_ref().is_err_and(|fault| fault.errno() == Errno::AGAIN)
}
