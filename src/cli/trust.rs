//! `veilfs trust` records that the user has approved the project's policy file, or withdraws that approval. It
//! then tells the project's running views.

use std::path::Path;
use std::process::ExitCode;

use super::shared::{ProjectFlag, not_a_view, outside_only, print};
use super::status;
use crate::baseline;
use crate::control::Request;
use crate::control::running::{self, Silence};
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
    let here = Project::root(&args.project.project)?;
    let root = trust::nearest(&here);
    let views = running::around(root)?;
    let request = if args.revoke { Request::Status } else { Request::Trusted(root.into()) };
    // With no file, there is still something to approve if one has been removed from under a running view.
    let has_file = [FILE_NAME, TEAM_FILE].iter().any(|name| root.join(name).symlink_metadata().is_ok());
    if args.revoke {
        revoke(root)?;
    } else if has_file || views.is_empty() {
        grant(root)?;
    } else {
        print(format!("there is no {}, so running views drop what it said", shown(root.join(FILE_NAME))))?;
    }
    for view in views {
        match view.ask_and_wait(&request) {
            Ok(reply) => {
                let notes = status::notes(&reply.status);
                print(format!("{} follows the policy{}", view.about, if notes.is_empty() { "" } else { ", but:" }))?;
                notes.iter().try_for_each(|note| print(format!("  {note}")))?;
            }
            Err(Silence::Ended) => {}
            Err(silence) => print(format!("{} {silence}, and gets the policy when it continues", view.about))?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn revoke(root: &Path) -> Result<()> {
    let state = State::of(root)?;
    trust::revoke(root, &state)?;
    baseline::distrust_team(root, &state)?;
    print(format!("{} can now only tighten protection", shown(root.join(FILE_NAME))))
}

fn grant(root: &Path) -> Result<()> {
    let (state, file) = (State::of(root)?, shown(root.join(FILE_NAME)));
    if root.join(TEAM_FILE).exists() && root.join(FILE_NAME).symlink_metadata().is_err() {
        return baseline::trust_team(&Project::open(root, None, None)?)?.iter().try_for_each(print);
    }
    match trust::grant(root, &state)?[..] {
        [] => print(format!("trusted {file}; nothing in it loosens protection"))?,
        ref keys => print(format!("trusted {file} as it is now, which turns on: {}", keys.join(", ")))?,
    }
    let project = Project::open(root, None, None)?;
    baseline::trust_team(&project)?.iter().chain(&crate::task::approve(&project)?).try_for_each(print)
}
