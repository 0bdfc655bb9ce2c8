//! `veilfs state` says where a project's state is, or gives the project a state that it was not recognised by.

use std::path::PathBuf;
use std::process::ExitCode;

use super::shared::{ProjectFlag, not_a_view, outside_only, print};
use crate::error::Result;
use crate::project::Project;
use crate::state::{self, State};
use crate::text::shown;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    /// Use this state directory from now on, without its trust; the present one is kept beside it
    #[arg(long, value_name = "DIR")]
    adopt: Option<PathBuf>,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("state")?;
    not_a_view(&args.project.project)?;
    let root = Project::root(&args.project.project)?;
    if let Some(dir) = args.adopt {
        state::adopt(&root, &dir)?;
    }
    print(shown(State::of(&root)?.dir())).map(|()| ExitCode::SUCCESS)
}
