//! `veilfs doctor`: tries what mounting and confining need, and names the cause of what fails.

mod diagnose;
mod facts;
mod trial;

use std::path::PathBuf;
use std::process::ExitCode;

use self::diagnose::Status;
use super::shared::{outside_only, print};
use crate::error::{Context, Error, Result};
use crate::text::{count, shown};

const PROFILE: &str = include_str!("../../packaging/apparmor/veilfs");
const PACKAGED_PROGRAM: &str = "/usr/bin/veilfs";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the AppArmor profile that this copy of veilfs needs on Ubuntu 24.04 and later
    #[arg(long, conflicts_with = "json")]
    apparmor_profile: bool,
    /// Make one trial on a scratch directory, in this process
    #[arg(long, hide = true, requires = "scratch")]
    trial: Option<trial::Trial>,
    #[arg(long, hide = true)]
    scratch: Option<PathBuf>,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    if let Some((trial, scratch)) = args.trial.zip(args.scratch) {
        return print(serde_json::json!(trial.attempt(&scratch))).map(|()| ExitCode::SUCCESS);
    }
    if args.apparmor_profile {
        return print(profile()?.trim_end()).map(|()| ExitCode::SUCCESS);
    }
    outside_only("doctor")?;
    let findings = diagnose::diagnose(&facts::Facts::gather()?);
    let problems = findings.iter().filter(|finding| finding.status == Status::Fail).count();
    if args.json {
        print(serde_json::json!({ "ready": problems == 0, "checks": findings }))?;
    } else {
        for finding in &findings {
            print(format_args!("{:4}  {:11}  {}", finding.status.label(), finding.check, finding.detail))?;
            for (index, line) in finding.fix.iter().flat_map(|fix| fix.lines()).enumerate() {
                print(format_args!("{:>17}  {line}", if index == 0 { "fix:" } else { "" }))?;
            }
        }
        match problems {
            0 if findings.iter().any(|finding| finding.status == Status::Note) => {
                print("\nThis machine can mount a view and confine an agent, within the notes above.")?;
            }
            0 => print("\nThis machine can mount a view and confine an agent.")?,
            _ => print(format_args!("\n{} to fix.", count(problems, "problem")))?,
        }
    }
    Ok(ExitCode::from(u8::from(problems > 0)))
}

fn program() -> Result<PathBuf> {
    std::env::current_exe().context(|| "cannot find this program; is /proc mounted?")
}

/// The packaged profile, for the path that this program has.
fn profile() -> Result<String> {
    let program = program()?;
    // AppArmor reads a path as a pattern, and a wider one would cover other programs.
    let plain = |path: &&str| !path.contains(|c: char| c.is_control() || r#"\"*?[]{}^@"#.contains(c));
    let path = program.to_str().filter(plain).ok_or_else(|| {
        Error::failure(format!("AppArmor cannot name {}; install veilfs at a plainer path", shown(&program)))
    })?;
    Ok(PROFILE.replace(PACKAGED_PROGRAM, path))
}
