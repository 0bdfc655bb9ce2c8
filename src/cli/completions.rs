//! `veilfs completions` prints a completion script for a shell.

use std::process::ExitCode;

use clap::CommandFactory;

use super::Cli;
use super::shared::print;
use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The shell to complete for
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    // The generators offer hidden commands too, so they get a program that has none.
    let whole = Cli::command();
    let visible = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut program = clap::Command::new("veilfs").version(env!("CARGO_PKG_VERSION")).subcommands(visible);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "veilfs", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())?;
    Ok(ExitCode::SUCCESS)
}
