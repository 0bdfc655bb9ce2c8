//! Mount points: checking one, finding the views that are mounted, and unmounting.

use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::error::{Context, Error, ErrorKind, Result};
use crate::text::{mount_table_path, shown};

const INSTALL_FUSE: &str = "install it with `sudo apt-get install fuse3` or your system's equivalent";

/// The daemon's own calls and the kernel's late closes keep a mount busy for a moment.
const BUSY_GRACE: Duration = Duration::from_secs(2);

struct Mount {
    at: PathBuf,
    /// `None` for something other than a view.
    project: Option<PathBuf>,
}

fn mounts() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mounts").context(|| "cannot read /proc/self/mounts")?;
    let parse = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let (source, at, kind) = (fields.next()?, fields.next()?, fields.next()?);
        let project = (kind == b"fuse.veilfs").then_some(source);
        Some(Mount { at: mount_table_path(at), project: project.map(mount_table_path) })
    };
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// The view that `path` lies in: its mount point and its project.
pub(crate) fn view_around(path: &Path) -> Result<Option<(PathBuf, PathBuf)>> {
    let nearest = mounts()?
        .into_iter()
        .filter(|mount| path.starts_with(&mount.at))
        .max_by_key(|mount| mount.at.as_os_str().len());
    Ok(nearest.and_then(|mount| Some((mount.at, mount.project?))))
}

fn mounted_at(at: &Path) -> Result<Option<Mount>> {
    Ok(mounts()?.into_iter().rfind(|mount| mount.at == at))
}

/// Whether the daemon behind a mount has died. Unlike `stat`, `statfs` is never answered from a cache.
fn is_stale(at: &Path) -> bool {
    matches!(rustix::fs::statfs(at), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// Checks that the view of `project` can be mounted at `given`, clears a stale view there, and returns the real path.
pub(crate) fn prepare(given: &Path, project: &Path) -> Result<PathBuf> {
    let at = crate::state::resolved(given);
    let refuse =
        |why: String| Err(Error::new(ErrorKind::MountPoint, format!("cannot mount at {}: {why}", shown(given))));
    if at.starts_with(project) {
        return refuse("it is inside the project; choose a directory outside it".into());
    }
    if project.starts_with(&at) || crate::state::resolved(&crate::state::home()?).starts_with(&at) {
        return refuse("the view would cover the project or its state; choose an empty directory".into());
    }
    match mounted_at(&at)? {
        Some(Mount { project: Some(_), .. }) if is_stale(&at) => {
            tracing::info!("clearing a view at {} whose daemon has died", shown(&at));
            detach(&at, true)?;
        }
        Some(Mount { project: Some(other), .. }) => {
            return refuse(format!("it is busy with the view of {}; run `veilfs unmount` on it first", shown(other)));
        }
        Some(_) if is_stale(&at) => {
            return refuse("it is busy with a dead FUSE mount; run `fusermount3 -u` on it first".into());
        }
        _ => {}
    }
    match std::fs::read_dir(&at).map(|mut entries| entries.next().is_some()) {
        Ok(false) => {}
        Ok(true) => {
            return refuse("it is busy: the view would cover the files in it; choose an empty directory".into());
        }
        Err(cause) if cause.kind() == NotFound => {
            return refuse("it does not exist; create it with mkdir".into());
        }
        Err(cause) => return refuse(cause.to_string()),
    }
    check_device()?;
    Ok(at)
}

fn check_device() -> Result<()> {
    let fix = match std::fs::File::options().read(true).write(true).open("/dev/fuse") {
        Ok(_) => return Ok(()),
        Err(cause) if cause.kind() == PermissionDenied => {
            format!("{cause}; it should have mode 0666, and a container needs `--device /dev/fuse`")
        }
        Err(cause) => format!("{cause}; run `sudo modprobe fuse`, or start the container with `--device /dev/fuse`"),
    };
    Err(Error::new(ErrorKind::Machine, format!("cannot open /dev/fuse: {fix}")))
}

pub(super) fn explain_failure(at: &Path, cause: &std::io::Error) -> Error {
    let text = shown(cause.to_string().trim());
    let why = if text.contains("no FUSE mount helper") {
        format!("an ordinary user needs fusermount3; {INSTALL_FUSE}")
    } else if text.contains("user_allow_other") {
        "--allow-other needs the line `user_allow_other` in /etc/fuse.conf".into()
    } else {
        format!("{text}; `veilfs doctor` tells what this machine lacks")
    };
    Error::new(ErrorKind::Machine, format!("cannot mount at {}: {why}", shown(at)))
}

/// Unmounts the view at `given`. With `lazy`, it goes from the tree even while it is in use.
pub(crate) fn unmount(given: &Path, lazy: bool) -> Result<PathBuf> {
    let at = crate::state::resolved(given);
    if mounted_at(&at)?.is_none_or(|mount| mount.project.is_none()) {
        return Err(Error::failure(format!("no view is mounted at {}", shown(given))));
    }
    let (lazy, began) = (lazy || is_stale(&at), Instant::now());
    let _ = rustix::fs::getxattr(&at, super::replay::UNMOUNTING, &mut [0u8; 0][..]);
    while !detach(&at, lazy)? {
        if began.elapsed() > BUSY_GRACE {
            return Err(Error::failure(format!("{} is in use; end what works in it, or pass --lazy", shown(given))));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(at)
}

/// Returns false if the mount is busy.
fn detach(at: &Path, lazy: bool) -> Result<bool> {
    let fail = || format!("cannot unmount {}", shown(at));
    match rustix::mount::unmount(at, if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() }) {
        Ok(()) => Ok(true),
        Err(Errno::BUSY) => Ok(false),
        Err(Errno::PERM) => {
            let helper = Command::new("fusermount3")
                .env("LC_ALL", "C")
                .args([if lazy { "-uz" } else { "-u" }, "--"])
                .arg(at)
                .output();
            let output =
                helper.map_err(|_| format!("an ordinary user needs fusermount3; {INSTALL_FUSE}")).context(fail)?;
            match String::from_utf8_lossy(&output.stderr) {
                _ if output.status.success() => Ok(true),
                said if said.contains("busy") => Ok(false),
                said => Err(shown(said.trim())).context(fail),
            }
        }
        Err(other) => Err(other).context(fail),
    }
}
