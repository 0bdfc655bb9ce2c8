//! What a task's client and runner tell each other. The runner trusts nothing that the client says.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The client's first message.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    List,
    Call { name: String, arguments: Vec<OsString>, terminal: Option<Terminal> },
}

/// The client's standard output is a terminal.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terminal {
    pub size: Size,
    /// So is its input, and it passes each key on as it is.
    pub input: bool,
    /// So is its standard error.
    pub errors: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// The client's later messages.
#[derive(Serialize, Deserialize)]
pub(super) enum Control {
    Signal(i32),
    Resize(Size),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Tasks(Vec<Listed>),
    Failed {
        message: String,
        usage: bool,
    },
    Warning(String),
    /// With pipes for the task's input, output and errors.
    Started,
    /// The task exited or stopped, with this wait status.
    Status(i32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    pub command: String,
    pub secrets: Vec<String>,
}

/// From the runner to the process that started it.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    /// The task has begun or ceased to listen on a port.
    Port { number: u16, open: bool },
    /// The task has ended, and its output held this many secrets.
    Masked(u64),
}
