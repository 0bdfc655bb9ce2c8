//! The thread that decides when the exchange takes a step, and reports to the user what went wrong or is held.
//!
//! It sleeps until the view reports a write to the shadow, inotify reports a change to the real repository, or a step
//! that was put off becomes due.

use std::collections::BTreeSet;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::exchange::Exchange;
use super::pace::{Audience, Turn};
use crate::audit::{Action, Event, Log};
use crate::error::{Context, Result};

/// A git command makes several changes in a row. A step starts after a pause this long, or after `LONGEST_WAIT`.
const PAUSE: Duration = Duration::from_millis(25);
const LONGEST_WAIT: Duration = Duration::from_millis(400);
/// A new hold may come from a lock or a race, so it is tried again after this long before the user is told of it.
const SECOND_LOOK: Duration = Duration::from_millis(300);
/// How many steps the end of a session takes at most, while the user's index is locked or new holds appear.
const LAST_TRIES: usize = 8;
/// How often the real repository is checked if inotify cannot be used.
const WITHOUT_WATCHES: Duration = Duration::from_secs(2);

/// Lets other threads wake the worker without blocking.
pub(super) struct Bell {
    event: OwnedFd,
    rung: AtomicBool,
    stop: AtomicBool,
}

impl Bell {
    pub fn new() -> Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self { event: event.context(|| "cannot make an eventfd")?, rung: false.into(), stop: false.into() })
    }

    pub fn ring(&self) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Asks the worker to take its last step and end.
    pub fn ring_last(&self) {
        self.stop.store(true, Ordering::SeqCst);
        self.ring();
    }

    fn take(&self) -> bool {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.rung.swap(false, Ordering::SeqCst)
    }
}

pub(super) struct Worker {
    exchange: Exchange,
    log: Log,
    bell: Arc<Bell>,
    /// The inotify instance, or `None` if the kernel has no watches left to give.
    watches: Option<OwnedFd>,
    /// The file whose shared lock shows other processes that this session is using the shadow.
    sessions: Option<File>,
    /// The ids of the holds that the last step found.
    noticed: BTreeSet<String>,
    /// The ids of the holds that the user has been told of.
    reported: BTreeSet<String>,
    last_error: Option<String>,
}

impl Worker {
    /// Takes the first step, after which the shadow is fit to be served.
    pub fn start(exchange: Exchange, log: Log, bell: Arc<Bell>) -> Result<Self> {
        let watches = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let (noticed, reported) = Default::default();
        let mut worker = Self { exchange, log, bell, watches, sessions: None, noticed, reported, last_error: None };
        worker.watch();
        worker.sessions = Some(worker.exchange.locked(|exchange| {
            let (file, audience) = exchange.join_sessions()?;
            exchange.step(audience, Turn::First).map(|()| file)
        })?);
        if worker.watches.is_none() {
            tracing::warn!("git: there are no inotify watches to be had, so the repository is checked every 2 s");
        }
        Ok(worker)
    }

    pub fn run(mut self) {
        self.report(Ok(()), Turn::First);
        loop {
            let project_changed = self.wait();
            if self.bell.stop.load(Ordering::SeqCst) {
                let is_done = self.exchange.pace().due.is_none() && self.exchange.records().ledger.holds.is_empty();
                if project_changed || !is_done || !self.exchange.is_up_to_date() {
                    self.finish();
                }
                return;
            }
            let is_due = self.exchange.pace().due.is_some_and(|due| due <= Instant::now());
            if project_changed || is_due || !self.exchange.is_up_to_date() {
                self.watch();
                self.exchange.pace().due = None;
                let result = self.exchange.locked(|exchange| exchange.step(Audience::ThisSession, Turn::Later));
                self.report(result, Turn::Later);
            }
        }
    }

    fn finish(mut self) {
        for tries_left in (0..LAST_TRIES).rev() {
            let result = self.exchange.locked(|exchange| {
                let audience = self.sessions.as_ref().map_or(Audience::OtherSessions, Audience::besides);
                let result = exchange.step(audience, Turn::Last);
                // The session leaves now in any case, because even a failed `try_lock` has given up its shared lock.
                self.sessions.take().inspect(|file| drop(file.unlock()));
                result
            });
            let is_locked = self.exchange.real().index_file().with_extension("lock").exists();
            let holds = &self.exchange.records().ledger.holds;
            let is_new = holds.iter().any(|hold| !self.noticed.contains(&hold.held.id));
            let is_last = tries_left == 0 || holds.is_empty() || !is_locked && !is_new;
            self.report(result, if is_last { Turn::Last } else { Turn::Later });
            if is_last {
                return;
            }
            std::thread::sleep(if is_locked { SECOND_LOOK } else { PAUSE });
        }
    }

    /// Warns the user of a new error, and of each hold that has lasted for two steps or is left at the end.
    fn report(&mut self, result: Result<()>, turn: Turn) {
        let error = result.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error || turn == Turn::Last) {
            tracing::warn!("git: the view's repository and the project's are out of step: {error}");
            self.exchange.pace().wake_in(SECOND_LOOK);
        }
        self.last_error = error;
        let holds = self.exchange.records().ledger.holds.clone();
        for held in holds.iter().map(|hold| &hold.held) {
            if turn != Turn::Last && !self.noticed.contains(&held.id) {
                self.exchange.pace().wake_in(SECOND_LOOK);
            } else if self.reported.insert(held.id.clone()) {
                tracing::warn!("git: holding a change to {}: {}; see `veilfs review`", held.branch, held.reason);
                let (path, command) = (Path::new(".git"), format!("git: {}: {}", held.branch, held.reason));
                let (uid, command) = (rustix::process::getuid().as_raw(), Some(command.as_bytes()));
                self.log.record(Event { action: Action::Refused, op: "land", path, rule: "git", pid: 0, uid, command });
            }
        }
        self.noticed = holds.into_iter().map(|hold| hold.held.id).collect();
    }

    /// Watches the real refs, index and config, and the ledger, which `veilfs review` and other sessions change.
    fn watch(&mut self) {
        let Some(watches) = &self.watches else { return };
        let repository = self.exchange.real();
        let below = ["refs", "reftable", "info"].map(|name| repository.common.join(name));
        let below = below.into_iter().chain([repository.git.git_dir.join("reftable")]).flat_map(|top| {
            let entries = ignore::WalkBuilder::new(top).standard_filters(false).build().flatten();
            entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_dir())).map(|entry| entry.into_path())
        });
        let changes = WatchFlags::MOVED_TO | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE;
        let dirs = below.chain([repository.git.git_dir.clone(), repository.common.clone()]).map(|dir| (dir, changes));
        let mut dirs = dirs.chain([(self.exchange.records().dir.path.clone(), WatchFlags::MOVED_TO)]);
        if dirs.any(|(dir, flags)| inotify::add_watch(watches, dir, flags) == Err(rustix::io::Errno::NOSPC)) {
            self.watches = None;
        }
    }

    /// Waits until a step may be needed, and returns whether the real repository or the ledger has changed.
    fn wait(&mut self) -> bool {
        if self.watches.is_none() {
            self.exchange.pace().wake_in(WITHOUT_WATCHES);
        }
        let left = self.exchange.pace().due.map(|due| due.saturating_duration_since(Instant::now()));
        let sources = [&self.bell.event].into_iter().chain(&self.watches);
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        if !self.bell.stop.load(Ordering::SeqCst) {
            let _ = rustix::event::poll(&mut sources, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
        }
        let (start, mut changed) = (Instant::now(), false);
        loop {
            let (rung, event) = (self.bell.take(), self.take_events());
            changed |= event;
            if !rung && !event || start.elapsed() > LONGEST_WAIT || self.bell.stop.load(Ordering::SeqCst) {
                return changed;
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn take_events(&self) -> bool {
        let Some(watches) = &self.watches else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(watches, &mut buffer);
        let mut changed = false;
        while let Ok(event) = reader.next() {
            // Lock files are ignored, or a failed landing would wake the worker for ever by taking a ref's lock. The
            // index's lock is the exception, since a held change may be waiting for it.
            let name = event.file_name().map_or(&[][..], |name| name.to_bytes());
            changed |=
                !name.ends_with(b".lock") || name == b"index.lock" && !self.exchange.records().ledger.holds.is_empty();
        }
        changed
    }
}
