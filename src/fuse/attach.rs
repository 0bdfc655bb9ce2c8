//! Mounts a FUSE connection at a directory: directly if this process may, and otherwise through fusermount3.
//!
//! fuser could do this, but it would look for fusermount3 on `PATH`, where an agent may have put a program.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::sys::process;

/// Mounts a view of the project `source` at `at`, and returns the descriptor from which its requests are read.
pub(super) fn mount(source: &Path, at: &Path, allow_other: bool) -> io::Result<OwnedFd> {
    let options = format!("subtype=veilfs,default_permissions{}", if allow_other { ",allow_other" } else { "" });
    match directly(source, at, &options) {
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::PERM) => through_helper(source, at, &options),
        mounted => mounted,
    }
}

pub(crate) fn directly(source: &Path, at: &Path, options: &str) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let (fd, (uid, gid)) = (device.as_raw_fd(), process::ids());
    let options = CString::new(format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid},{options}"))?;
    rustix::mount::mount(source, at, "fuse", MountFlags::NOSUID | MountFlags::NODEV, options.as_c_str())?;
    Ok(device.into())
}

/// An error holds what the helper said.
pub(crate) fn through_helper(source: &Path, at: &Path, options: &str) -> io::Result<OwnedFd> {
    let source = source.to_string_lossy().replace('\\', r"\\").replace(',', r"\,");
    // The helper sends the descriptor over the socket that this variable names.
    let (ours, theirs) = UnixStream::pair()?;
    let output = (Command::new(crate::programs::fusermount()).env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs)))
        .args(["-o", &format!("fsname={source},{options}"), "--"])
        .arg(at)
        .output()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    if output.status.success() {
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        rustix::net::recvmsg(ours, &mut [IoSliceMut::new(&mut [0])], &mut attached, flags)?;
    }
    let device = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut received) => received.next(),
        _ => None,
    });
    device.ok_or_else(|| io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())))
}
