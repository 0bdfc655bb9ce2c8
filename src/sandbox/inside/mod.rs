//! The part of a sandbox that runs in its namespaces.
//!
//! [`namespaces`] is the namespace process, which forks [`init`]. Init builds the root directory with [`root`] and
//! gives up its privileges with [`confine`] before it starts the command. [`client`] runs later, in each
//! `veilfs explain`, `veilfs scan` or `veilfs task` that the command starts.

mod as_root;
mod client;
mod confine;
mod init;
mod namespaces;
mod overlay;
mod root;
mod share;

pub(crate) use client::{ask_explain, ask_for_task, ask_scan, is_inside};
pub(crate) use namespaces::main as stage;
pub(super) use share::Addition;
pub(crate) use share::main as share_stage;
