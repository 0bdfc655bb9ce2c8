//! Runs tasks, which are approved commands that get real secrets. Each runs in a sandbox of its own, and its output is
//! masked.
//!
//! The *client* is `veilfs task`, inside an agent's sandbox or outside. It has the caller's terminal and never holds a
//! secret. The *dispatcher* runs outside any sandbox, as a thread of `veilfs run` or of the client, and starts a
//! *runner* process for each task. The runner checks the request, fetches the secrets, acts as the host of the task's
//! sandbox, and masks the output.

mod brokered;
mod client;
mod dispatch;
mod files;
mod pins;
mod ports;
mod protocol;
mod runner;
mod secrets;
mod streams;

pub(crate) use brokered::{brokered_canary, brokered_for_agent};
pub(crate) use client::{call, list};
pub(crate) use dispatch::Dispatcher;
pub(crate) use pins::{approve, approve_one};
pub(crate) use runner::main as stage;
pub(crate) use secrets::readable_secrets;
