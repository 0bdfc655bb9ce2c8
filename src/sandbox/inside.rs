//! How `veilfs explain` and `veilfs task` reach the host from inside a sandbox.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Channel;
use crate::error::{Context, Error, Result};
use crate::text::shown;

pub(super) const CONTROL_SOCKET: &str = "/run/veilfs/control";

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Explain(OsString),
    /// The rest of the conversation is the task's.
    Task,
}

/// Whether this process is in a sandbox, where the real project and its state are out of reach.
pub(crate) fn is_inside() -> bool {
    Path::new(CONTROL_SOCKET).exists()
}

/// From inside: why `path` looks as it does.
pub(crate) fn ask_explain(path: &Path) -> Result<String> {
    let path = std::path::absolute(path).context(|| format!("cannot resolve {}", shown(path)))?;
    let host = ask(&Request::Explain(path.into()))?;
    host.receive().map(|(answer, _)| answer).map_err(|_| Error::failure("the sandbox's host did not answer"))
}

/// From inside: a channel to a new task process.
pub(crate) fn ask_for_task() -> Result<Channel> {
    ask(&Request::Task)
}

fn ask(request: &Request) -> Result<Channel> {
    let connect = || -> std::io::Result<Channel> {
        let host = Channel::from(OwnedFd::from(UnixStream::connect(CONTROL_SOCKET)?));
        host.send(request, &[])?;
        Ok(host)
    };
    connect().context(|| "cannot reach the sandbox's host")
}
