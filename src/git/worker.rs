//! The thread that runs the exchange. It sleeps until the agent or the user changes something.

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

use super::exchange::{Exchange, Moment};
use crate::audit::{Action, Event, Log};
use crate::error::{Context, Result};

/// A git command makes several changes in a row. A step starts after a pause this long, or after `LONGEST_WAIT`.
const PAUSE: Duration = Duration::from_millis(25);
const LONGEST_WAIT: Duration = Duration::from_millis(400);
/// What is held because of a lock or a race is tried again after this long, before the user hears of it.
const SECOND_LOOK: Duration = Duration::from_millis(300);
const LAST_TRIES: usize = 8;
const WITHOUT_WATCHES: Duration = Duration::from_secs(2);

/// How other threads wake the worker.
pub(super) struct Bell {
    event: OwnedFd,
    rung: AtomicBool,
    pub stop: AtomicBool,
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

    fn take(&self) -> bool {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.rung.swap(false, Ordering::SeqCst)
    }
}

pub(super) struct Worker {
    exchange: Exchange,
    log: Log,
    bell: Arc<Bell>,
    /// `None` if the kernel has no watches to give.
    watches: Option<OwnedFd>,
    enrolment: Option<File>,
    /// The holds that the last step found, and those that the user has been told of.
    noticed: BTreeSet<String>,
    reported: BTreeSet<String>,
    last_error: Option<String>,
}

impl Worker {
    /// Takes the first step, after which the shadow is fit to be served.
    pub fn start(exchange: Exchange, log: Log, bell: Arc<Bell>) -> Result<Self> {
        let watches = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let (noticed, reported) = Default::default();
        let mut worker = Self { exchange, log, bell, watches, enrolment: None, noticed, reported, last_error: None };
        worker.watch();
        worker.enrolment = Some(worker.exchange.locked(|exchange| {
            let (file, moment) = exchange.enrol()?;
            exchange.step(moment, true).map(|()| file)
        })?);
        if worker.watches.is_none() {
            tracing::warn!("git: there are no inotify watches to be had, so the repository is checked every 2 s");
        }
        Ok(worker)
    }

    pub fn run(mut self) {
        self.report(Ok(()), false);
        loop {
            let project_changed = self.wait();
            if self.bell.stop.load(Ordering::SeqCst) {
                let is_done = self.exchange.due.is_none() && self.exchange.ledger.holds.is_empty();
                if project_changed || !is_done || !self.exchange.is_settled() {
                    self.finish();
                }
                return;
            }
            let is_due = self.exchange.due.is_some_and(|due| due <= Instant::now());
            if project_changed || is_due || !self.exchange.is_settled() {
                self.watch();
                self.exchange.due = None;
                let result = self.exchange.locked(|exchange| exchange.step(Moment::Running, false));
                self.report(result, false);
            }
        }
    }

    fn finish(mut self) {
        for tries_left in (0..LAST_TRIES).rev() {
            let result = self.exchange.locked(|exchange| {
                let is_alone = self.enrolment.as_ref().is_some_and(|file| file.try_lock().is_ok());
                let result = exchange.step(if is_alone { Moment::Alone } else { Moment::Beside }, false);
                // A failed try has given up the shared lock too.
                self.enrolment.take().inspect(|file| drop(file.unlock()));
                result
            });
            let is_locked = self.exchange.repository.index_file().with_extension("lock").exists();
            let holds = &self.exchange.ledger.holds;
            let is_new = holds.iter().any(|hold| !self.noticed.contains(&hold.held.id));
            let is_last = tries_left == 0 || holds.is_empty() || !is_locked && !is_new;
            self.report(result, is_last);
            if is_last {
                return;
            }
            std::thread::sleep(if is_locked { SECOND_LOOK } else { PAUSE });
        }
    }

    fn report(&mut self, result: Result<()>, is_last: bool) {
        let error = result.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error || is_last) {
            tracing::warn!("git: the view's repository and the project's are out of step: {error}");
            self.exchange.wake_in(SECOND_LOOK);
        }
        self.last_error = error;
        let holds = self.exchange.ledger.holds.clone();
        for held in holds.iter().map(|hold| &hold.held) {
            if !is_last && !self.noticed.contains(&held.id) {
                self.exchange.wake_in(SECOND_LOOK);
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
        let repository = &self.exchange.repository;
        let below = ["refs", "reftable", "info"].map(|name| repository.common.join(name));
        let below = below.into_iter().chain([repository.git.git_dir.join("reftable")]).flat_map(|top| {
            let entries = ignore::WalkBuilder::new(top).standard_filters(false).build().flatten();
            entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_dir())).map(|entry| entry.into_path())
        });
        let changes = WatchFlags::MOVED_TO | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE;
        let dirs = below.chain([repository.git.git_dir.clone(), repository.common.clone()]).map(|dir| (dir, changes));
        let mut dirs = dirs.chain([(self.exchange.home.clone(), WatchFlags::MOVED_TO)]);
        if dirs.any(|(dir, flags)| inotify::add_watch(watches, dir, flags) == Err(rustix::io::Errno::NOSPC)) {
            self.watches = None;
        }
    }

    /// Returns once a step may be needed, and says whether the real repository changed.
    fn wait(&mut self) -> bool {
        if self.watches.is_none() {
            self.exchange.wake_in(WITHOUT_WATCHES);
        }
        let left = self.exchange.due.map(|due| due.saturating_duration_since(Instant::now()));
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
            // A failed attempt of the worker's own also takes and drops a ref's lock.
            let name = event.file_name().map_or(&[][..], |name| name.to_bytes());
            changed |= !name.ends_with(b".lock") || name == b"index.lock" && !self.exchange.ledger.holds.is_empty();
        }
        changed
    }
}
