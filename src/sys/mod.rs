//! Wraps the system calls for which no library has a safe wrapper.
//!
//! All of the crate's `unsafe` code is in this module.

pub(crate) mod connection;
pub(crate) mod fanotify;
pub(crate) mod lease;
pub(crate) mod listener;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod sentry;
pub(crate) mod thread;
pub(crate) mod trace;
