//! Finds new and changed protected files in directories that raise no events, as on overlayfs, 9p or NFS.
//!
//! Such directories are polled. That happens in the background, and also before a file is opened that is newer than the
//! last poll, since it may hold a copy of a value that is just as new.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::View;
use super::cache::UNWATCHED_TTL;
use crate::backing::{Stamp, Stat};

/// The pause between two polls is at least this many times as long as the last one took.
const REST: u32 = 20;
/// How far a file's time may lag behind the clock.
const TICK: Duration = Duration::from_millis(20);
/// A directory that has changed this recently may change again and keep its times.
const COARSEST_TIME: Duration = Duration::from_secs(2);

pub(super) struct Unwatched {
    /// Each directory, with its size and times when it was last listed, if any change since must show in them.
    dirs: Mutex<FxHashMap<PathBuf, Option<Stamp>>>,
    /// When the last poll began, and when the next is due. It is held during a poll.
    polled: Mutex<(SystemTime, Instant)>,
}

fn changed_at(stat: &Stat) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stat.ctime.tv_sec.max(0) as u64, stat.ctime.tv_nsec as u32)
}

impl Default for Unwatched {
    fn default() -> Self {
        Self { dirs: Mutex::default(), polled: Mutex::new((SystemTime::now(), Instant::now() + UNWATCHED_TTL)) }
    }
}

impl Unwatched {
    /// Learns of a directory that is about to be listed for protected files.
    pub fn listed(&self, path: &Path, stat: &Stat) {
        let is_settled = changed_at(stat).elapsed().is_ok_and(|age| age > COARSEST_TIME);
        self.dirs.lock().insert(path.to_owned(), is_settled.then(|| stat.stamp()));
    }

    /// Learns of a directory that the next poll must list, unless it is known already.
    pub fn seen(&self, path: &Path) {
        self.dirs.lock().entry(path.to_owned()).or_default();
    }
}

impl View {
    /// Reads what could not be read before. With `all` false, that is only what a shortage has kept unread.
    pub(super) fn retry_unread(&self, all: bool) {
        for path in self.masker.protected.sources.take_unread(all) {
            let Some((values, stat)) = self.masker.protected.note_path(&path) else { continue };
            self.masker.known.learn(values);
            if stat.is_dir() {
                self.survey(&path);
            }
        }
    }

    /// Polls if that is due, or if the file `opened` has changed since the last poll. The caller holds no lock.
    pub(super) fn poll(&self, opened: Option<&Stat>) {
        let unwatched = &self.outside.unwatched;
        let mut polled = unwatched.polled.lock();
        let (now, began) = (SystemTime::now(), Instant::now());
        // A time in the future comes from another machine's clock, and would call for a poll at every open.
        let is_newer = opened.map(changed_at).is_some_and(|at| at + TICK > polled.0 && at < now + COARSEST_TIME);
        if began < polled.1 && !is_newer {
            return;
        }
        self.retry_unread(true);
        let protected = &self.masker.protected;
        let dirs: Vec<_> = unwatched.dirs.lock().iter().map(|(path, stamp)| (path.clone(), *stamp)).collect();
        for (path, stamp) in dirs {
            if stamp.is_none() || self.masker.tree().stat(&path).ok().map(|stat| stat.stamp()) != stamp {
                // The walk puts it back if it is still there.
                unwatched.dirs.lock().remove(&path);
                let enter = |path: &Path, dir: BorrowedFd, stat: &Stat| self.outside.add_listed(path, dir, stat);
                let is_new = |below: &Path| !unwatched.dirs.lock().contains_key(below);
                self.masker.known.learn(protected.survey_part(&path, &enter, Some(&is_new)).values);
            }
        }
        self.masker.known.learn(protected.changed_values());
        *polled = (now, Instant::now() + UNWATCHED_TTL.max(began.elapsed() * REST));
    }
}
