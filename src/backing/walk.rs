//! Walks a tree's directories, on several threads if asked.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use parking_lot::{Condvar, Mutex};

use super::{Io, Tree};

struct Queue {
    waiting: Vec<PathBuf>,
    running: usize,
}

impl Tree {
    /// Calls `visit` with `start` opened, then with each directory that a call returns.
    pub fn walk(&self, start: &Path, threads: usize, visit: impl Fn(&Path, Io<OwnedFd>) -> Vec<PathBuf> + Sync) {
        let queue = Mutex::new(Queue { waiting: vec![start.to_owned()], running: 0 });
        let changed = Condvar::new();
        let work = || {
            let mut guard = queue.lock();
            loop {
                if let Some(dir) = guard.waiting.pop() {
                    guard.running += 1;
                    drop(guard);
                    let below = visit(&dir, self.open_dir(&dir));
                    guard = queue.lock();
                    guard.running -= 1;
                    guard.waiting.extend(below);
                    changed.notify_all();
                } else if guard.running == 0 {
                    return;
                } else {
                    changed.wait(&mut guard);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads {
                scope.spawn(work);
            }
            work();
        });
    }
}
