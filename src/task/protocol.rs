//! The messages between a task's client, its runner and the dispatcher.
//!
//! The client may be under an agent's control, so the runner trusts nothing that it says.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The client's first message.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    List,
    Call { name: String, arguments: Vec<OsString>, terminal: Option<Terminal> },
}

/// Describes the client's terminal. It is sent only if the client's standard output is one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terminal {
    pub size: Size,
    /// Whether the client's input is a terminal too. The client then passes each key on as it is typed.
    pub input: bool,
    /// Whether the client's standard error is a terminal too.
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

/// A message from the runner to the client.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Tasks(Vec<Listed>),
    Failed {
        message: String,
        usage: bool,
    },
    Warning(String),
    /// The task is starting. The message comes with pipes for its input, output and errors.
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

/// A message from the runner to the dispatcher.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    /// The task has begun or ceased to listen on a port.
    Port { number: u16, open: bool },
    /// The task has made an attempt, or one has been refused. This is its line in the audit log.
    Event(String),
}
