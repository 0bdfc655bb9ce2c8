//! Tasks: approved commands that get real secrets, in a sandbox of their own, with masked output.
//!
//! The *client* is `veilfs task`, inside a sandbox or not. It has the caller's terminal, and never holds a secret.
//! The *runner* is a new process on the host for each task. It fetches the secrets, serves the task's own view and
//! masks the output.

mod client;
mod dispatch;
mod pins;
mod ports;
mod protocol;
mod runner;
mod secrets;
mod streams;

pub(crate) use client::{call, list};
pub(crate) use dispatch::Dispatcher;
pub(crate) use pins::{approve, approve_one};
pub(crate) use runner::main as stage;
pub(crate) use secrets::at_hand;
