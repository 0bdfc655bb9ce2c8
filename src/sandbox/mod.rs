//! The sandbox of `veilfs run` and of tasks.
//!
//! Three processes take part. The *host* serves the view and stays outside. It re-executes veilfs as the *keeper*,
//! which has one thread and so can make namespaces. The keeper forks *init*, the first process of the new PID
//! namespace, which builds the root, confines itself and starts the command.

mod channel;
mod confine;
mod control;
mod environment;
mod home;
mod hooks;
mod init;
mod inside;
pub(crate) mod job;
mod keeper;
mod launch;
mod layout;
mod login;
mod places;
mod plan;
mod root;
mod run;

pub(crate) use channel::Channel;
pub(crate) use inside::{ask_explain, ask_for_task, is_inside};
pub(crate) use keeper::main as stage;
pub(crate) use launch::{Role, Sandbox};
pub(crate) use places::Places;
pub(crate) use run::{Run, run};
