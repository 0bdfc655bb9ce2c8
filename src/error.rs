//! The error that commands report: what happened, to which path, and what to do next.

use std::fmt;

/// A failure, worded for the user. It never holds a secret value.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about. Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, such as a project directory that does not exist.
    Usage,
    /// A policy file is wrong.
    Policy,
    /// The mount point is missing, in use, or too close to the project.
    MountPoint,
    /// This machine does not let veilfs mount. `veilfs doctor` says what it lacks.
    Machine,
    /// What veilfs has stored for the project is damaged, or from a later release.
    State,
    /// Any other failure.
    Other,
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The work could not be done.
    pub(crate) fn failure(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    /// The arguments or the policy are wrong.
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// For an error from reading the policy, where wrong usage means that the policy is wrong.
    pub(crate) fn in_policy(self) -> Self {
        if self.kind == ErrorKind::Usage { Self { kind: ErrorKind::Policy, ..self } } else { self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// 2 for bad usage or a bad policy, 1 for any other failure.
    pub fn exit_code(&self) -> u8 {
        if matches!(self.kind, ErrorKind::Usage | ErrorKind::Policy | ErrorKind::MountPoint) { 2 } else { 1 }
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
