//! `veilfs task`.

use std::process::ExitCode;

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) fn main(_args: Args) -> Result<ExitCode> {
    Err(Error::failure("not implemented"))
}
