//! Makes a private directory that is mounted natively behave as it does in the view.
//!
//! The supervisor sees each rename, and each removal of a directory. If the call names such a mount, which the kernel
//! would refuse as busy, the mount is ended first. If it moves something protected into one, it is refused, since on the
//! kernel's `EXDEV` tools copy the placeholders and delete the original. A program that changes its arguments meanwhile
//! gains nothing, because it could copy and delete anyway.

use std::ffi::{CStr, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use seccompiler::{BackendError, SeccompCmpOp};

use crate::backing::{Errno, Stat, Tree, by_descriptor};
use crate::sandbox::seccomp::{Calls, X32, when};
use crate::sys::listener::{Call, Reply};
use crate::view::NativeDir;

/// The index of a call's path, and that of the directory descriptor to which it is relative.
type Argument = (usize, Option<usize>);

const RENAME_AT: &[Argument] = &[(1, Some(0)), (3, Some(2))];
const CALLS: &[(libc::c_long, &[Argument])] = &[
    (libc::SYS_unlinkat, &[(1, Some(0))]),
    (libc::SYS_renameat2, RENAME_AT),
    #[cfg(target_arch = "aarch64")]
    (38, RENAME_AT), // This is renameat, which libc does not name for every C library.
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_renameat, RENAME_AT),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, &[(0, None), (1, None)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rmdir, &[(0, None)]),
];

/// The calls that must wait for the supervisor.
pub(super) fn calls() -> Result<Calls, BackendError> {
    let of_directories = vec![when(2, SeccompCmpOp::Eq, libc::AT_REMOVEDIR as _)?];
    let rules = |number| if number == libc::SYS_unlinkat { of_directories.clone() } else { Vec::new() };
    Ok(CALLS.iter().map(|&(number, _)| (number, rules(number))).collect())
}

/// Returns the reply to `call`, or `None` if it is of another kind.
pub(super) fn answer(call: &Call, mounted: &mut Vec<NativeDir>) -> Option<Reply> {
    let (_, arguments) = CALLS.iter().find(|(number, _)| *number == call.number & !X32)?;
    let places: Vec<_> = arguments.iter().filter_map(|&argument| Place::of(call, argument)).collect();
    for place in &places {
        if let Some(index) = mounted.iter().position(|dir| place.is(dir)) {
            mounted.swap_remove(index).unmount();
        }
    }
    let refusal = match &places[..] {
        [from, to] if (from.start, from.path.parent()) != (to.start, to.path.parent()) => refusal(from, to, mounted),
        _ => None,
    };
    Some(refusal.map_or(Reply::Continue, |errno| Reply::Return(Err(errno))))
}

fn refusal(from: &Place, to: &Place, mounted: &[NativeDir]) -> Option<Errno> {
    let (device, to) = to.directory()?;
    let dir = mounted.iter().find(|dir| dir.file.dev == device && to.starts_with(&dir.project))?;
    let (_, above) = from.directory().filter(|(other, _)| *other != device)?;
    dir.refusal(from.thread, above.join(from.path.file_name()?).strip_prefix(&dir.project).ok()?)
}

/// A path that a thread has given to a call.
struct Place {
    thread: u32,
    /// The descriptor to which the path is relative, or `None` for the current directory.
    start: Option<i32>,
    path: PathBuf,
}

impl Place {
    fn of(call: &Call, (path, start): Argument) -> Option<Self> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        let path = CStr::from_bytes_until_nul(super::read_memory(call, call.arguments[path], &mut buffer)?).ok()?;
        let path = PathBuf::from(OsStr::from_bytes(path.to_bytes()));
        let start = start.map(|index| call.arguments[index] as i32).filter(|&fd| fd >= 0 && path.is_relative());
        Some(Self { thread: call.thread, start, path })
    }

    fn is(&self, dir: &NativeDir) -> bool {
        let file = || Stat::of(self.locate(&self.path, OFlags::NOFOLLOW)?).ok();
        self.path.file_name() == dir.path.file_name() && file().is_some_and(|file| file.id == dir.file)
    }

    /// The device of the directory that holds it, and that directory's path with no symlink in it.
    fn directory(&self) -> Option<(u64, PathBuf)> {
        let dir = self.locate(self.path.parent()?, OFlags::DIRECTORY)?;
        Some((Stat::of(&dir).ok()?.id.dev, by_descriptor(&dir).read_link().ok()?))
    }

    /// Follows `path` as the thread would.
    fn locate(&self, path: &Path, flags: OFlags) -> Option<OwnedFd> {
        let thread = Path::new("/proc").join(self.thread.to_string());
        let start = thread.join(self.start.map_or("cwd".into(), |fd| format!("fd/{fd}"))).read_link().ok()?;
        let (root, flags) = (Tree::at(&thread.join("root")).ok()?, flags | OFlags::PATH | OFlags::CLOEXEC);
        rustix::fs::openat2(root, start.join(path), flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()
    }
}
