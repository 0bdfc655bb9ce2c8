//! Wraps the fanotify calls with which veilfs watches the real project.
//!
//! Only the mode that reports a directory and a name is used. It needs no privilege since Linux 5.13.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

const MAX_HANDLE: usize = 128;

fn checked(result: libc::c_long) -> Result<libc::c_long, Errno> {
    nix::errno::Errno::result(result).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

pub(crate) fn init() -> Result<OwnedFd, Errno> {
    let flags = libc::FAN_CLASS_NOTIF | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_DFID_NAME;
    // SAFETY: the call takes no pointer.
    let fd = checked(unsafe { libc::fanotify_init(flags, libc::O_RDONLY as u32) }.into())?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

pub(crate) fn mark(group: BorrowedFd, dir: BorrowedFd, mask: u64) -> Result<(), Errno> {
    // SAFETY: a null path is documented to mean the descriptor itself.
    let result =
        unsafe { libc::fanotify_mark(group.as_raw_fd(), libc::FAN_MARK_ADD, mask, dir.as_raw_fd(), std::ptr::null()) };
    checked(result.into()).map(drop)
}

/// Returns the bytes by which events name `dir`: its filesystem's id, followed by its `struct file_handle`.
pub(crate) fn identity(dir: BorrowedFd) -> Result<Vec<u8>, Errno> {
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; MAX_HANDLE],
    }
    let mut handle = Handle { length: MAX_HANDLE as u32, kind: 0, bytes: [0; MAX_HANDLE] };
    let mut mount_id = 0i32;
    // SAFETY: `handle` has the layout of `struct file_handle` with the room that its length field states, and both
    // pointers outlive the call.
    checked(unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            dir.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount_id,
            libc::AT_EMPTY_PATH,
        )
    })?;
    let filesystem = rustix::fs::fstatvfs(dir)?.f_fsid;
    let parts: [&[u8]; 5] = [
        &(filesystem as u32).to_ne_bytes(),
        &((filesystem >> 32) as u32).to_ne_bytes(),
        &handle.length.to_ne_bytes(),
        &handle.kind.to_ne_bytes(),
        &handle.bytes[..MAX_HANDLE.min(handle.length as usize)],
    ];
    Ok(parts.concat())
}
