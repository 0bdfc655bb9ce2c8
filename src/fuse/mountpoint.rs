//! Mount points: checking one, finding the views that are mounted, and unmounting.

use std::ffi::{CStr, CString};
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::UnmountFlags;

pub(crate) use super::probe::Health;
use super::probe::probe;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::text::{mount_table_path, shown};

const INSTALL_FUSE: &str = "install it with `sudo apt-get install fuse3` or your system's equivalent";

/// The daemon's own calls and the kernel's late closes keep a mount busy for a moment.
const BUSY_GRACE: Duration = Duration::from_secs(2);

/// The kernel's number for the connection behind a FUSE mount.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ConnectionId(u32);

impl ConnectionId {
    /// The file by which the owner of a mount aborts its connection. Most containers do not have it.
    pub(super) fn abort_file(self) -> String {
        format!("/sys/fs/fuse/connections/{}/abort", self.0)
    }
}

struct Mount {
    at: PathBuf,
    /// `None` for something other than a view.
    project: Option<PathBuf>,
    connection: ConnectionId,
}

fn mounts() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mountinfo").context(|| "cannot read /proc/self/mountinfo")?;
    let parse = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let (device, at) = (fields.nth(2)?, fields.nth(1)?);
        let mut fields = fields.skip_while(|field| field != b"-").skip(1);
        let (kind, source) = (fields.next()?, fields.next()?);
        let project = (kind == b"fuse.veilfs").then(|| mount_table_path(source));
        let connection = ConnectionId(str::from_utf8(device).ok()?.split_once(':')?.1.parse().ok()?);
        Some(Mount { at: mount_table_path(at), project, connection })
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

/// The connection of the view that is mounted at `at`.
pub(crate) fn connection_at(at: &Path) -> Result<Option<ConnectionId>> {
    Ok(mounted_at(at)?.filter(|mount| mount.project.is_some()).map(|mount| mount.connection))
}

/// `given` made absolute and free of symlinks, with no call on a view that it leads to, since that may never answer.
pub(crate) fn resolved(given: &Path) -> Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let views: Vec<PathBuf> = mounts()?.into_iter().filter(|it| it.project.is_some()).map(|it| it.at).collect();
    let mut path = std::path::absolute(given).context(|| format!("cannot find {}", shown(given)))?;
    for _ in 0..MOST_LINKS {
        let (mut real, mut rest) = (PathBuf::new(), path.components());
        let target = rest.by_ref().find_map(|part| {
            if part == Component::ParentDir {
                real.pop();
                return None;
            }
            real.push(part);
            real.ancestors().all(|dir| !views.iter().any(|view| view == dir)).then(|| real.read_link().ok())?
        });
        let Some(target) = target else { return Ok(real) };
        real.pop();
        path = real.join(target).join(rest);
    }
    Ok(path)
}

fn health(at: &Path, message: Option<&CStr>) -> Result<Health> {
    probe(at, message).context(|| format!("cannot tell whether {} answers", shown(at)))
}

/// Checks that the view of `project` can be mounted at `given`, clears a stale view there, and returns the real path.
pub(crate) fn prepare(given: &Path, project: &Path) -> Result<PathBuf> {
    let at = resolved(given)?;
    let refuse =
        |why: String| Err(Error::new(ErrorKind::MountPoint, format!("cannot mount at {}: {why}", shown(given))));
    if at.starts_with(project) {
        return refuse("it is inside the project; choose a directory outside it".into());
    }
    if project.starts_with(&at) || crate::state::resolved(&crate::state::home()?).starts_with(&at) {
        return refuse("the view would cover the project or its state; choose an empty directory".into());
    }
    if let Some(mount) = mounted_at(&at)? {
        match (mount.project, health(&at, None)?) {
            (Some(_), Health::Dead) => {
                tracing::info!("clearing a view at {} whose daemon has died", shown(&at));
                detach(&at, true)?;
            }
            (Some(other), health) => {
                let silent = if health == Health::Silent { ", which does not answer" } else { "" };
                let other = shown(other);
                return refuse(format!(
                    "it is busy with the view of {other}{silent}; run `veilfs unmount` on it first"
                ));
            }
            (None, Health::Answers) => {}
            (None, _) => return refuse("it is busy with a dead FUSE mount; run `fusermount3 -u` on it first".into()),
        }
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
    let lacks_helper = !rustix::process::geteuid().is_root() && !crate::programs::fusermount().is_file();
    let why = if lacks_helper {
        format!("an ordinary user needs fusermount3; {INSTALL_FUSE}")
    } else if text.contains("user_allow_other") {
        "--allow-other needs the line `user_allow_other` in /etc/fuse.conf".into()
    } else {
        format!("{text}; `veilfs doctor` tells what this machine lacks")
    };
    Error::new(ErrorKind::Machine, format!("cannot mount at {}: {why}", shown(at)))
}

/// Unmounts the view at `at`, which is [`resolved`], and tells what state it was in. With `lazy`, or if it does not
/// answer, it goes from the tree even while it is in use.
pub(crate) fn unmount(at: &Path, lazy: bool) -> Result<Health> {
    let Some(connection) = connection_at(at)? else {
        return Err(Error::failure(format!("no view is mounted at {}", shown(at))));
    };
    let health = health(at, CString::new(super::replay::UNMOUNTING).ok().as_deref())?;
    if health == Health::Silent && connection_at(at)? == Some(connection) {
        // Aborting the connection frees whatever waits for the view. Root can do it by the mount, and the mount's
        // owner by the file.
        if rustix::mount::unmount(at, UnmountFlags::FORCE | UnmountFlags::DETACH).is_ok() {
            return Ok(health);
        }
        let _ = std::fs::write(connection.abort_file(), "1");
    }
    let (lazy, began) = (lazy || health != Health::Answers, Instant::now());
    while !detach(at, lazy)? {
        if began.elapsed() > BUSY_GRACE {
            return Err(Error::failure(format!("{} is in use; end what works in it, or pass --lazy", shown(at))));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(health)
}

/// Returns false if the mount is busy. It makes no call on the view.
pub(crate) fn detach(at: &Path, lazy: bool) -> Result<bool> {
    let fail = || format!("cannot unmount {}", shown(at));
    match rustix::mount::unmount(at, if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() }) {
        Ok(()) => Ok(true),
        Err(Errno::BUSY) => Ok(false),
        Err(Errno::PERM) => {
            let helper = Command::new(crate::programs::fusermount())
                .env("LC_ALL", "C")
                .args([if lazy { "-uz" } else { "-u" }, "--"])
                .arg(at)
                .output();
            let explain = |cause: std::io::Error| match cause.kind() {
                NotFound => format!("an ordinary user needs fusermount3; {INSTALL_FUSE}"),
                _ => format!("cannot start fusermount3: {cause}"),
            };
            let output = helper.map_err(explain).context(fail)?;
            match String::from_utf8_lossy(&output.stderr) {
                _ if output.status.success() => Ok(true),
                said if said.contains("busy") => Ok(false),
                said => Err(shown(said.trim())).context(fail),
            }
        }
        Err(other) => Err(other).context(fail),
    }
}
