//! `veilfs doctor`: tries what mounting and confining need, and names the cause of what fails.
//!
//! It succeeds exactly when `veilfs run` would start here. What only `veilfs mount` lacks is reported all the same.

mod diagnose;
mod facts;
mod rehearsal;
mod trial;

use std::path::PathBuf;
use std::process::ExitCode;

use self::diagnose::Status;
use super::shared::{outside_only, print};
use crate::error::Result;
use crate::sandbox::apparmor;
use crate::text::{count, shown};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the AppArmor profile that this copy of veilfs needs on Ubuntu 24.04 and later
    #[arg(long, conflicts_with = "json")]
    apparmor_profile: bool,
    /// Install and load that profile, as root
    #[arg(long, conflicts_with_all = ["json", "apparmor_profile"])]
    install_apparmor_profile: bool,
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
        return print(apparmor::profile()?.trim_end()).map(|()| ExitCode::SUCCESS);
    }
    outside_only("doctor")?;
    if args.install_apparmor_profile {
        return print(format_args!("Installed and loaded {}.", shown(apparmor::install()?)))
            .map(|()| ExitCode::SUCCESS);
    }
    let facts = facts::Facts::gather()?;
    let (ready, findings) = (facts.run.is_ok(), diagnose::diagnose(&facts));
    let problems = findings.iter().filter(|finding| finding.status == Status::Fail).count();
    if args.json {
        print(serde_json::json!({ "ready": ready, "checks": findings }))?;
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
            _ if ready => print("\n`veilfs run` works here. `veilfs mount` needs the fix above.")?,
            _ => print(format_args!("\n{} to fix.", count(problems, "problem")))?,
        }
    }
    Ok(ExitCode::from(u8::from(!ready)))
}
