//! Looks after a project's state while a view is served.
//!
//! If the state directory is removed, the store must come back soon, because a session that started without it would
//! mask less. So a thread checks on it whenever something in it is removed, or a directory above it or the project moves.

use std::io::{PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::State;
use crate::backing::Io;
use crate::error::{Context, Result};

/// The pause before each check, in which a removal that is under way can finish.
const PAUSE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

pub(crate) struct Keeper {
    state: State,
    keep: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    thread: Mutex<Option<(PipeWriter, JoinHandle<()>)>>,
}

impl Keeper {
    /// `keep_store` writes the store again if it has been removed.
    pub fn start(state: &State, keep_store: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<Self> {
        let for_keep = state.clone();
        let keep = Arc::new(move || for_keep.create().and_then(|()| keep_store()));
        let (finished, running) = std::io::pipe().context(|| "cannot make a pipe")?;
        let for_thread = (state.clone(), keep.clone());
        let check = move || {
            let ((state, keep), mut said, mut is_refreshed) = (for_thread, String::new(), false);
            let mut events = None;
            while wait(&finished, events.take()) {
                // The watch begins before the check, so that no removal falls between the two. Without one, as while the
                // store is missing, the next check comes after the pause alone.
                events = watch(&state).ok();
                let mut checked = keep().and_then(|()| state.check_project_is_in_place());
                // This is done once now in case the session is killed, and again when it finishes.
                if !std::mem::replace(&mut is_refreshed, true) {
                    checked = checked.and_then(|()| state.refresh());
                }
                if let Some(error) = checked.err().map(|error| error.to_string()).filter(|error| *error != said) {
                    tracing::error!("{error}");
                    said = error;
                }
            }
        };
        let thread =
            std::thread::Builder::new().name("state".into()).spawn(check).context(|| "cannot start a thread")?;
        Ok(Self { state: state.clone(), keep, thread: Mutex::new(Some((running, thread))) })
    }

    /// Checks for the last time, and records the project as the session has left it.
    pub fn finish(&self) {
        if let Some((running, thread)) = self.thread.lock().take() {
            drop(running);
            let _ = thread.join();
        }
        if let Err(error) = (self.keep)().and_then(|()| self.state.refresh()) {
            tracing::error!("{error}");
        }
    }
}

/// Watches for whatever could take the state or the project away.
fn watch(state: &State) -> Io<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC)?;
    let project = state.project.iter().flat_map(|project| project.root.ancestors());
    for dir in project.chain(state.dir.ancestors()) {
        // A directory that cannot be read cannot be watched, and is not the user's to move either.
        let _ = inotify::add_watch(&events, dir, WatchFlags::MOVE_SELF);
    }
    for dir in [state.dir.clone(), state.dir.join("store")] {
        inotify::add_watch(&events, dir, WatchFlags::MOVE_SELF | WatchFlags::DELETE | WatchFlags::MOVED_FROM)?;
    }
    Ok(events)
}

/// Waits for one of `events` and then for the pause. Returns false as soon as the session has `finished`.
fn wait(finished: &PipeReader, events: Option<OwnedFd>) -> bool {
    let end = PollFd::new(finished, PollFlags::IN);
    if let Some(events) = events {
        let _ = poll(&mut [end.clone(), PollFd::new(&events, PollFlags::IN)], None);
    }
    !matches!(poll(&mut [end], Some(&PAUSE)), Ok(1..))
}
