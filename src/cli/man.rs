//! `veilfs man` prints the manual page, or writes all pages to a directory.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_mangen::Man;

use super::Cli;
use super::shared::print;
use crate::error::{Context, Result};
use crate::text::shown;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write veilfs.1 and a page for each command here [default: print veilfs.1]
    dir: Option<PathBuf>,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let mut overview = Vec::new();
    manual(&program).render(&mut overview).context(|| "cannot make the manual")?;
    overview.extend(include_bytes!("man.roff"));

    let Some(dir) = args.dir else {
        print(String::from_utf8_lossy(&overview).trim_end())?;
        return Ok(ExitCode::SUCCESS);
    };
    let write_all = || -> io::Result<()> {
        std::fs::create_dir_all(&dir)?;
        std::fs::write(dir.join("veilfs.1"), &overview)?;
        for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
            manual(command).generate_to(&dir)?;
        }
        Ok(())
    };
    write_all().context(|| format!("cannot write the manual to {}", shown(&dir)))?;
    Ok(ExitCode::SUCCESS)
}

fn manual(command: &clap::Command) -> Man {
    // An empty date would be left out, and the source would take its place.
    Man::new(command.clone()).date(" ").source(concat!("veilfs ", env!("CARGO_PKG_VERSION"))).manual("User Commands")
}
