//! Finds out whether a FUSE mount answers, without ever waiting long for it.
//!
//! A thread that waits for a request which the daemon has read cannot even be killed. So the call is made by a child
//! process, which is left behind if it does not return.

use std::ffi::{CStr, CString};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Signal, WaitOptions};

use crate::sys::process::fork_to;

const PATIENCE: Timespec = Timespec { tv_sec: 3, tv_nsec: 0 };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Health {
    Answers,
    /// The daemon has died.
    Dead,
    /// The daemon is stopped or stuck.
    Silent,
}

/// Probes the mount at `at`. If that answers, it is then asked for the extended attribute `message`.
pub(super) fn probe(at: &Path, message: Option<&CStr>) -> io::Result<Health> {
    let at = CString::new(at.as_os_str().as_bytes())?;
    let (verdict, writer) = io::pipe()?;
    let child = fork_to(&[writer.as_fd()], || {
        // Unlike `stat`, `statfs` is never answered from a cache.
        let is_dead = matches!(rustix::fs::statfs(&*at), Err(Errno::NOTCONN | Errno::CONNABORTED));
        let _ = message.map(|name| rustix::fs::getxattr(&*at, name, &mut [0u8; 0][..]));
        let _ = rustix::io::write(&writer, &[is_dead.into()]);
    })?;
    drop(writer);
    if retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&verdict, PollFlags::IN)], Some(&PATIENCE)))? == 0 {
        rustix::process::kill_process(child, Signal::KILL)?;
        return Ok(Health::Silent);
    }
    let _ = retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()));
    let mut is_dead = [0];
    (&verdict).read_exact(&mut is_dead)?;
    Ok(if is_dead == [1] { Health::Dead } else { Health::Answers })
}
