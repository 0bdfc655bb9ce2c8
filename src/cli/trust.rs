//! `veilfs trust` records that the user has approved the project's policy file, or withdraws that approval.

use std::process::ExitCode;

use super::shared::{ProjectFlag, not_a_view, outside_only, print};
use crate::baseline;
use crate::error::Result;
use crate::policy::baseline::TEAM_FILE;
use crate::policy::{FILE_NAME, trust};
use crate::project::Project;
use crate::state::State;
use crate::text::shown;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    /// Withdraw the trust
    #[arg(long)]
    revoke: bool,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("trust")?;
    not_a_view(&args.project.project)?;
    let root = Project::root(&args.project.project)?;
    let (state, file) = (State::of(&root)?, shown(root.join(FILE_NAME)));
    if args.revoke {
        trust::revoke(&root, &state)?;
        baseline::distrust_team(&root, &state)?;
        return print(format!("{file} can now only tighten protection")).map(|()| ExitCode::SUCCESS);
    }
    if root.join(TEAM_FILE).exists() && root.join(FILE_NAME).symlink_metadata().is_err() {
        let lines = baseline::trust_team(&Project::open(&root, None, None)?)?;
        return lines.iter().try_for_each(print).map(|()| ExitCode::SUCCESS);
    }
    match trust::grant(&root, &state)?[..] {
        [] => print(format!("trusted {file}; nothing in it loosens protection"))?,
        ref keys => {
            print(format!("trusted {file} as it is now; from the next start, these apply: {}", keys.join(", ")))?
        }
    }
    let project = Project::open(&root, None, None)?;
    baseline::trust_team(&project)?.iter().chain(&crate::task::approve(&project)?).try_for_each(print)?;
    Ok(ExitCode::SUCCESS)
}
