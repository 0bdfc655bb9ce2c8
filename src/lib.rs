//! A live, writable view of a project with the secrets taken out.

mod agent;
mod audit;
mod backing;
mod baseline;
mod broker;
mod builds;
mod channel;
mod cli;
mod container;
mod control;
mod detect;
mod detours;
mod error;
mod explain;
mod fault;
mod fuse;
mod git;
mod mask;
mod messages;
mod mount;
mod net;
mod policy;
mod programs;
mod progress;
mod project;
mod pump;
mod review;
mod role;
mod sandbox;
mod secret;
mod session;
mod state;
mod store;
mod summary;
#[allow(unsafe_code)]
mod sys;
mod task;
mod text;
mod verify;
mod view;

pub use audit::Counts;
#[doc(hidden)]
pub use cli::main as cli_main;
pub use error::{Error, ErrorKind, Result};
pub use mount::{Mount, MountOptions};
pub use session::Outcome;
