//! Serves a view through FUSE. This is the only module that knows fuser, and it only translates.

pub(crate) mod mountpoint;
mod notify;
mod ops;
mod replay;
mod serve;
mod translate;
mod waits;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, MountOption, Session, SessionACL};

use crate::error::{Context, Result};
use crate::text::shown;
use crate::view::View;

/// Where the view is served.
pub(crate) enum Connection<'a> {
    /// Mount it here.
    Mount { at: &'a Path, source: &'a Path, allow_other: bool },
    /// It is mounted already, on this descriptor of /dev/fuse, and this process reaches its root by this path.
    Mounted(OwnedFd, PathBuf),
}

/// Serves `view` on threads of its own, and calls `ended` when the kernel has closed the connection.
pub(crate) fn serve(view: Arc<View>, connection: Connection, ended: impl FnOnce() + Send + 'static) -> Result<()> {
    let replays = Arc::new(replay::Replays::default());
    let notifier = Arc::new(std::sync::OnceLock::new());
    let filesystem = ops::Adapter::new(view.clone(), replays.clone(), notifier.clone());
    let mut config = Config::default();
    config.n_threads = Some(threads());
    let (session, reach) = match connection {
        Connection::Mount { at, source, allow_other } => {
            config.acl = if allow_other { SessionACL::All } else { SessionACL::Owner };
            config.mount_options = vec![
                MountOption::FSName(source.to_string_lossy().into()),
                // As a kernel option, since `Subtype` takes effect only through fusermount3.
                MountOption::CUSTOM("subtype=veilfs".into()),
                MountOption::DefaultPermissions,
            ];
            let session = Session::new(filesystem, at, &config);
            (session.map_err(|cause| mountpoint::explain_failure(at, &cause))?, at.to_owned())
        }
        // The kernel admits only the mount's owner, whose id means something else inside a user namespace.
        Connection::Mounted(device, reach) => {
            (Session::from_fd(filesystem, device, SessionACL::All, config).context(|| "cannot start the view")?, reach)
        }
    };
    let _ = notifier.set(session.notifier());
    let fail = || format!("cannot start the threads that serve {}", shown(&reach));
    let replay_queue = replays.start(reach.clone()).context(fail)?;
    view.set_cache(notify::start(session.notifier(), replay_queue).context(fail)?);
    let run = move || {
        // The kernel has applied the caller's umask already. The threads that serve requests inherit this one's.
        if nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).is_ok() {
            rustix::process::umask(rustix::fs::Mode::empty());
        }
        if let Err(cause) = session.run() {
            tracing::error!("the view has stopped: {cause}");
        }
        ended();
    };
    std::thread::Builder::new().name("fuse".into()).spawn(run).context(fail)?;
    replays.warm_up(reach.clone()).context(fail)
}

/// Each further thread costs cache misses. Slow requests get a thread of their own.
fn threads() -> usize {
    std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8))
}
