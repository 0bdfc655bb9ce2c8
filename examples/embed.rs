//! Embeds the library: mounts the view of a project, runs a command in it, and unmounts.
//!
//! `cargo run --example embed -- ~/shop cat .env`

use std::process::{Command, ExitCode};

use veilfs::{Mount, MountOptions};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [project, program, rest @ ..] = &arguments[..] else {
        return Err("usage: embed PROJECT COMMAND...".into());
    };
    let at = tempfile::tempdir()?.keep();
    let mount = Mount::new(project, &at, &MountOptions::default())?;
    eprintln!("{}", mount.summary());

    let status = Command::new(program).args(rest).current_dir(&at).status();
    mount.unmount()?;
    // Never a recursive removal: on a view that is still mounted, it would delete the project.
    std::fs::remove_dir(&at)?;
    Ok(if status?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
