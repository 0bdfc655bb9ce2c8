//! `veilfs verify-stage`: the probes of `veilfs verify`.

use std::process::ExitCode;

use crate::error::{Context, Result};
use crate::verify::Stage;

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(value_enum, default_value_t)]
    stage: Stage,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    args.stage.run().context(|| "cannot run the probes")
}
