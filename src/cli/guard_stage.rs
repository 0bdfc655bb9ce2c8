//! `veilfs guard-stage`: makes sockets in a sandbox's network namespace, for the daemon outside it.

use std::process::ExitCode;

use crate::error::{Context, Result};
use crate::net;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A process in the sandbox's namespaces
    pid: u32,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    net::serve_sockets(args.pid).context(|| "cannot serve the sandbox's network")?;
    Ok(ExitCode::SUCCESS)
}
