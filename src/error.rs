//! The error that commands report: what happened, to which path, and what to do next.

use std::fmt;

/// A failure, worded for the user. It never holds a secret value.
#[derive(Debug)]
pub struct Error {
    message: String,
    usage: bool,
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The work could not be done.
    pub(crate) fn failure(message: impl Into<String>) -> Self {
        Self { message: message.into(), usage: false }
    }

    /// The arguments or the policy are wrong.
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self { message: message.into(), usage: true }
    }

    /// 2 for bad usage or a bad policy, 1 for any other failure.
    pub fn exit_code(&self) -> u8 {
        if self.usage { 2 } else { 1 }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a low-level error into a failure that says what was being done.
pub(crate) trait Context<T> {
    fn context<S: fmt::Display>(self, doing: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn context<S: fmt::Display>(self, doing: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::failure(format!("{}: {cause}", doing())))
    }
}
