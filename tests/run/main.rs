//! `veilfs run`, through real sandboxes.

#[path = "../common/mod.rs"]
mod common;
mod harness;

mod agents;
mod belongings;
mod doors;
mod further;
mod kernels;
mod layouts;
mod logins;
mod packages;
mod process;
mod refusals;
mod shares;
mod view;
