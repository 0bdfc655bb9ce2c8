//! A live, writable view of a project with the secrets taken out.

mod audit;
mod cli;
mod commands;
mod error;
mod git;
mod net;
mod policy;
mod project;
mod redact;
mod sandbox;
mod secret;
mod state;
#[allow(unsafe_code)]
mod sys;
mod task;
mod text;
mod verify;

#[doc(hidden)]
pub use cli::main as cli_main;
pub use error::{Error, Result};
