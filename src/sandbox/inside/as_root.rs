//! Gives the user the id 0 inside a sandbox, for an agent that obeys only a policy which root owns.
//!
//! A user namespace can show just one owner, so the real root's files seem to be nobody's. The sandbox gets a copy of
//! such a policy, which the user owns, and the user is then shown as root. That gives the command no right at all.

use std::fs::File;
use std::io::{self, Write};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::sys::process;

/// `own` is this process's directory in a /proc that can be written. No other process may be in the sandbox yet.
pub(super) fn enter(own: File) -> io::Result<()> {
    let (uid, gid) = process::ids();
    unshare(CloneFlags::CLONE_NEWUSER)?;
    // The files of a process that is not dumpable belong to the real root.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    for (name, map) in [("uid_map", format!("0 {uid} 1")), ("gid_map", format!("{gid} {gid} 1"))] {
        let file = rustix::fs::openat(&own, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        File::from(file).write_all(map.as_bytes())?;
    }
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
