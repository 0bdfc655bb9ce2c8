//! Looks after a project's state while a view is served.
//!
//! If the state directory is removed, the store must come back soon, because a session that started without it would
//! mask less. So a thread checks on it regularly, also while the view is idle.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::State;
use crate::error::{Context, Result};

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Keeper {
    state: State,
    keep: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    thread: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
}

impl Keeper {
    /// `keep_store` writes the store again if it has been removed.
    pub fn start(state: &State, keep_store: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<Self> {
        let for_keep = state.clone();
        let keep = Arc::new(move || for_keep.create().and_then(|()| keep_store()));
        let ((running, finished), for_thread) = (channel(), (state.clone(), keep.clone()));
        let check = move || {
            let ((state, keep), mut said, mut is_refreshed) = (for_thread, String::new(), false);
            while finished.recv_timeout(CHECK_EVERY) == Err(RecvTimeoutError::Timeout) {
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
