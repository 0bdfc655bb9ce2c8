//! `veilfs unmount` unmounts a view, and waits for the process that served it to finish.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::error::Result;
use crate::fuse::mountpoint::{self, Health};
use crate::mount::messages_file;
use crate::progress::Progress;
use crate::state;

#[derive(clap::Args)]
pub(super) struct Args {
    mountpoint: PathBuf,
    /// Detach the view even if it is in use; it ends when the last process leaves it
    #[arg(long)]
    lazy: bool,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let at = mountpoint::resolved(&args.mountpoint)?;
    if mountpoint::unmount(&at, args.lazy)? == Health::Silent {
        tracing::warn!("the view did not answer, so it was cleared without waiting for its daemon");
    } else if !args.lazy {
        // The project may have moved, so its state is found by the mount point. The latest view there is this one.
        let files = state::all()?.map(|state_dir| messages_file(&state_dir, &at));
        let files = files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file)));
        files.max().inspect(|(_, file)| wait_for_daemon(file));
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns when the last commits have landed and the log is complete, and passes on the daemon's warnings.
/// Another user's daemon keeps its file elsewhere, and is not waited for.
fn wait_for_daemon(messages: &Path) {
    let Ok(file) = std::fs::File::open(messages) else { return };
    // The view may live on in another mount namespace, such as a container's.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(20);
    let progress = Progress::of("waiting for the view to finish its work");
    while file.try_lock().is_err() {
        if std::time::Instant::now() > deadline {
            return tracing::warn!(
                "the daemon is still running: a container or another namespace may be using the view"
            );
        }
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    drop(progress);
    let _ = std::io::stderr().write_all(&std::fs::read(messages).unwrap_or_default());
}
