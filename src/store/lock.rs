//! Locks among threads and processes, kept in files of the store's directory.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

use crate::backing::{Errno, Io, errno};
use crate::fault::Wait;

/// It is held until it is dropped.
pub(crate) struct Lock(File);

impl Lock {
    fn open(path: &Path, operation: FlockOperation) -> Io<Self> {
        let open = || File::options().write(true).create(true).truncate(false).mode(0o600).open(path).map_err(errno);
        let file = match open() {
            // The store's directory has been removed while the store was in use.
            Err(Errno::NOENT) if path.parent().is_some_and(|dir| crate::state::create_private(dir).is_ok()) => open(),
            opened => opened,
        }?;
        retry_on_intr(|| flock(&file, operation)).map(|()| Self(file))
    }

    /// Excludes every other lock on `path`.
    pub(super) fn whole(path: &Path) -> Io<Self> {
        Self::open(path, FlockOperation::LockExclusive)
    }

    /// Excludes a whole lock on `path`, and other locks with this `number`. A brief wait ends at once, with `EAGAIN`.
    pub(super) fn numbered(path: &Path, number: u64, wait: Wait) -> Io<Self> {
        let shared =
            if wait == Wait::Briefly { FlockOperation::NonBlockingLockShared } else { FlockOperation::LockShared };
        let byte = bytes(libc::F_WRLCK, (number % i64::MAX as u64) as i64, 1);
        let lock = Self::open(path, shared)?;
        let call = || if wait == Wait::Briefly { FcntlArg::F_OFD_SETLK(&byte) } else { FcntlArg::F_OFD_SETLKW(&byte) };
        retry_on_intr(|| fcntl(&lock.0, call()).map_err(|cause| Errno::from_raw_os_error(cause as i32)))?;
        Ok(lock)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A child that is between fork and exec shares the descriptor, and would keep the lock.
        let _ = fcntl(&self.0, FcntlArg::F_OFD_SETLK(&bytes(libc::F_UNLCK, 0, 0)));
        let _ = self.0.unlock();
    }
}

/// A lock of kind `mode` on `length` bytes. A length of 0 reaches to the end of the file.
pub(crate) fn bytes(mode: i32, start: i64, length: i64) -> libc::flock {
    libc::flock { l_type: mode as i16, l_whence: libc::SEEK_SET as i16, l_start: start, l_len: length, l_pid: 0 }
}
