//! Serves a view through FUSE. This is the only module that knows fuser, and it only translates.

pub(crate) mod attach;
pub(crate) mod mountpoint;
mod notify;
mod ops;
mod probe;
mod replay;
mod serve;
mod translate;
mod waits;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, Session, SessionACL};

use crate::error::{Context, Result};
use crate::sys::sentry::{self, Sentry};
use crate::text::shown;
use crate::view::View;

/// Where the view is served.
pub(crate) enum Connection<'a> {
    /// Mount it here.
    Mount { at: &'a Path, source: &'a Path, allow_other: bool, sentry: Sentry },
    /// It is mounted already, on this descriptor of /dev/fuse, and this process reaches its root by this path.
    /// Whoever mounted it unmounts it by force if this process is killed, so it needs no sentry.
    Mounted(OwnedFd, PathBuf),
}

/// Serves `view` on threads of its own, and calls `ended` when the kernel has closed the connection.
pub(crate) fn serve(view: Arc<View>, connection: Connection, ended: impl FnOnce() + Send + 'static) -> Result<()> {
    match connection {
        Connection::Mount { at, source, allow_other, sentry } => {
            let device =
                attach::mount(source, at, allow_other).map_err(|cause| mountpoint::explain_failure(at, &cause))?;
            let callers = if allow_other { SessionACL::All } else { SessionACL::Owner };
            start(view, device, at.into(), callers, Some(sentry), ended)
                .inspect_err(|_| drop(mountpoint::detach(at, true)))
        }
        // The kernel admits only the mount's owner, whose id means something else inside a user namespace.
        Connection::Mounted(device, reach) => start(view, device, reach, SessionACL::All, None, ended),
    }
}

fn start(
    view: Arc<View>,
    device: OwnedFd,
    reach: PathBuf,
    callers: SessionACL,
    sentry: Option<Sentry>,
    ended: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let replays = Arc::new(replay::Replays::default());
    let notifier = Arc::new(std::sync::OnceLock::new());
    let filesystem = ops::Adapter::new(view.clone(), replays.clone(), notifier.clone());
    let mut config = Config::default();
    config.n_threads = Some(threads());
    let session = Session::from_fd(filesystem, device, callers, config).context(|| "cannot start the view")?;
    let fail = || format!("cannot start the threads that serve {}", shown(&reach));
    let second_device = match &sentry {
        Some(sentry) => {
            sentry::join(sentry.device.as_fd(), session.as_fd()).context(fail)?;
            mountpoint::connection_at(&reach)?.inspect(|connection| sentry.may_abort_by(connection.abort_file()));
            Some(sentry.device.try_clone().context(fail)?)
        }
        // An older kernel refuses this for a connection that was made in another user namespace.
        None => sentry::open_device().ok().filter(|device| sentry::join(device.as_fd(), session.as_fd()).is_ok()),
    };
    let for_notices = second_device.as_ref().map_or(session.as_fd(), AsFd::as_fd);
    let replay_queue = replays.start(reach.clone()).context(fail)?;
    let kernel = notify::start(session.notifier(), session.as_fd(), for_notices, replay_queue).context(fail)?;
    let _ = notifier.set(kernel.clone());
    view.set_cache(kernel);
    let run = move || {
        // The kernel has applied the caller's umask already. The threads that serve requests inherit this one's.
        if nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).is_ok() {
            rustix::process::umask(rustix::fs::Mode::empty());
        }
        if let Err(cause) = session.run() {
            tracing::error!("the view has stopped: {cause}");
        }
        drop(sentry);
        ended();
    };
    std::thread::Builder::new().name("fuse".into()).spawn(run).context(fail)?;
    replays.warm_up(reach.clone()).context(fail)
}

/// Each further thread costs cache misses. Slow requests get a thread of their own.
fn threads() -> usize {
    std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8))
}
