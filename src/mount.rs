//! A view mounted at a directory: the library's way in, and what `veilfs mount` runs.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::control::Control;
use crate::error::{Context, Result};
use crate::fuse::mountpoint::{self, ConnectionId};
use crate::project::Project;
use crate::session::{Options, Outcome, Session};
use crate::state::Keeper;
use crate::sys::sentry::{self, Sentry};
use crate::task;
use crate::text::shown;

/// How long processes that still use a detached view get to finish.
const LAST_WRITES: Duration = Duration::from_secs(2);

/// How to mount a view. The default protects a project as `veilfs mount` does with no flags.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MountOptions {
    /// Refuse every change.
    pub read_only: bool,
    /// Hide and empty files, but mask nothing in the others.
    pub no_redact: bool,
    /// Let other users enter the view.
    pub allow_other: bool,
    /// A trusted policy file, in place of the project's `veilfs.toml`.
    pub policy: Option<PathBuf>,
    /// The audit log, in place of the one in the project's state directory.
    pub audit_log: Option<PathBuf>,
}

#[derive(Default)]
struct Ended(Mutex<bool>, Condvar);

/// A mounted view, served by threads of this process. Dropping it unmounts it.
///
/// A small child process ends the view if this process is killed.
///
/// The view follows changes that other processes make to the project. This process should change the project
/// through the view. The view also follows the policy: what tightens it applies at once, and the rest after
/// `veilfs trust`.
pub struct Mount {
    session: Arc<Session>,
    control: Arc<Control>,
    controlling: Mutex<Option<JoinHandle<()>>>,
    keeper: Keeper,
    at: PathBuf,
    connection: Option<ConnectionId>,
    device: Weak<OwnedFd>,
    ended: Arc<Ended>,
    outcome: Mutex<Option<Outcome>>,
    /// Locked until the session has finished, so that `veilfs unmount` can wait for that.
    messages: File,
}

impl Mount {
    /// Mounts the view of `project` at the empty directory `at`, and returns when it is ready.
    pub fn new(project: impl AsRef<Path>, at: impl AsRef<Path>, options: &MountOptions) -> Result<Self> {
        let project = Project::open(project.as_ref(), options.policy.as_deref(), options.audit_log.as_deref())?;
        project.warn_untrusted();
        if options.no_redact {
            project.policy.floor.check("redact.enabled", "--no-redact")?;
        }
        let at = mountpoint::prepare(at.as_ref(), &project.root)?;
        let sentry = Sentry::start().context(|| "cannot start the process that ends the view if veilfs is killed")?;
        crate::detours::warn(&project);
        project.state.subdir("mounts")?;
        let path = messages_file(project.state.dir(), &at);
        let open = || {
            let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
            file.lock_shared()?;
            file.set_len(0).map(|()| file)
        };
        let messages = open().context(|| format!("cannot open {}", shown(&path)))?;

        let MountOptions { read_only, no_redact, allow_other, .. } = *options;
        let session = Session::start(
            &project,
            Options {
                read_only,
                no_redact,
                allow_other,
                known: task::readable_secrets(&project),
                ..Options::default()
            },
        )?;
        let store = session.masker().store.clone();
        let keeper = Keeper::start(&project.state, move || store.keep())?;
        let (control, session) = (Arc::new(Control::open(&session, "mount", shown(&at))?), Arc::new(session));
        let ended = Arc::new(Ended::default());
        let signal = ended.clone();
        let device = Arc::downgrade(&sentry.device);
        let mounted = session.mount(&at, sentry, move || {
            *signal.0.lock() = true;
            signal.1.notify_all();
        });
        if let Err(error) = mounted {
            session.finish();
            return Err(error);
        }
        let connection = mountpoint::connection_at(&at)?;
        let (outcome, controlling) = Default::default();
        let mount = Self { session, control, controlling, keeper, at, connection, device, ended, outcome, messages };
        let (session, control) = (mount.session.clone(), mount.control.clone());
        let thread = std::thread::Builder::new().name("control".into()).spawn(move || control.serve(&session, None));
        *mount.controlling.lock() = Some(thread.context(|| "cannot start a thread")?);
        Ok(mount)
    }

    /// One line on what is protected and where the audit log is.
    pub fn summary(&self) -> String {
        format!("{}: {}; audit log: {}", shown(&self.at), self.session.summary(), shown(self.session.log().path()))
    }

    /// Waits until the view has been unmounted, by another thread or another process.
    pub fn wait(&self) {
        self.ended.1.wait_while(&mut self.ended.0.lock(), |ended| !*ended);
    }

    /// Unmounts the view, even if it is in use, and lands the agent's last commits.
    pub fn unmount(&self) -> Result<()> {
        self.finish().map(drop)
    }

    /// As [`Self::unmount`], and tells what happened in the view. Every later call gives the same outcome.
    pub fn finish(&self) -> Result<Outcome> {
        let mut outcome = self.outcome.lock();
        let mut detached = Ok(());
        if outcome.is_none() && !*self.ended.0.lock() {
            // The view may have been detached already, and another mounted in its place. That one can have the same
            // number only once this connection has ended.
            let same_number = self.connection.is_some() && mountpoint::connection_at(&self.at)? == self.connection;
            if same_number && self.device.upgrade().is_some_and(|device| sentry::is_connected(&device)) {
                detached = mountpoint::detach(&self.at, true).map(drop);
            }
            self.ended.1.wait_while_for(&mut self.ended.0.lock(), |ended| !*ended, LAST_WRITES);
        }
        let outcome = *outcome.get_or_insert_with(|| {
            self.control.stop();
            self.controlling.lock().take().map(JoinHandle::join);
            self.keeper.finish();
            self.session.finish()
        });
        detached.map(|()| outcome)
    }

    pub(crate) fn print_summary(&self) {
        self.session.print_summary(false);
    }

    /// Where a daemon in the background writes its messages.
    pub(crate) fn messages(&self) -> &File {
        &self.messages
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if let Err(error) = self.unmount() {
            tracing::error!("{error}");
        }
    }
}

/// The file that the daemon of the view at `at` keeps locked, and writes its messages to in the background.
pub(crate) fn messages_file(state_dir: &Path, at: &Path) -> PathBuf {
    state_dir.join("mounts").join(format!("{}.log", &blake3::hash(at.as_os_str().as_bytes()).to_hex()[..16]))
}
