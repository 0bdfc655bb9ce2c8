//! `veilfs sandbox-stage`: a sandbox's keeper or a task's runner. It gets its orders on standard input.

use std::process::ExitCode;

use crate::error::Result;
use crate::{sandbox, task};

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(long)]
    task: bool,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    if args.task { task::stage() } else { sandbox::stage() }
}
