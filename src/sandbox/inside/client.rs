//! The sandbox's end of the control socket, through which `veilfs explain`, `scan` and `task` reach the host.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::explain::report::Report;
use crate::sandbox::plan::{CONTROL_SOCKET, Request};
use crate::text::shown;

/// Whether this process is in a sandbox, where the real project and its state are out of reach.
pub(crate) fn is_inside() -> bool {
    Path::new(CONTROL_SOCKET).exists()
}

/// Asks the host why `path` looks as it does in the view.
pub(crate) fn ask_explain(path: &Path, json: bool) -> Result<String> {
    let path = std::path::absolute(path).context(|| format!("cannot resolve {}", shown(path)))?;
    answer_to(&Request::Explain { path: path.into(), json })
}

/// Asks the host what the view keeps back below `dir`.
pub(crate) fn ask_scan(dir: &Path) -> Result<Report> {
    let resolved = dir.canonicalize().map_err(|cause| Error::usage(format!("cannot open {}: {cause}", shown(dir))))?;
    answer_to::<Option<Report>>(&Request::Scan(resolved.into()))?.ok_or_else(|| {
        Error::usage(format!("{} is not a directory of the project; `veilfs explain` says what it is", shown(dir)))
    })
}

fn answer_to<T: DeserializeOwned>(request: &Request) -> Result<T> {
    ask(request)?.receive().map(|(answer, _)| answer).map_err(|_| Error::failure("the sandbox's host did not answer"))
}

/// Asks the host to start a task runner, and returns a channel to that runner.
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
