//! `veilfs explain`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::shared::{LogFlag, PolicyFlag, open_project, print};
use crate::builds::PrivateDirs;
use crate::error::{Context, Error, Result};
use crate::explain::{Reader, explain};
use crate::fuse::mountpoint;
use crate::mask::Masker;
use crate::role::Role;
use crate::text::shown;
use crate::{sandbox, state};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A path in the project or in a mounted view; it need not exist
    path: PathBuf,
    /// The project's real directory, which a relative PATH is then in [default: the current directory]
    #[arg(long, value_name = "DIR")]
    project: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlag,
    #[command(flatten)]
    log: LogFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    if sandbox::is_inside() {
        return print(sandbox::ask_explain(&args.path, args.json)?.trim_end()).map(|()| ExitCode::SUCCESS);
    }
    let dir = state::resolved(args.project.as_deref().unwrap_or(Path::new(".")));
    let path = by_its_own_name(&dir.join(&args.path));
    let (top, real) = mountpoint::view_around(&path)?.unwrap_or_else(|| (dir.clone(), dir));
    let inside = path.strip_prefix(&top).map_err(|_| {
        Error::usage(format!(
            "{} is not in the project {}; name the project with --project",
            shown(&args.path),
            shown(&top)
        ))
    })?;

    let project = open_project(&real, &args.policy, Some(&args.log))?;
    let masker = Masker::open(&project, true, Role::Agent)?;
    masker.survey(Path::new(""), &|_, _, _| {});
    let explanation = explain(&masker, &project.policy, &PrivateDirs::of(&project)?, inside, Reader::User);
    match args.json {
        true => print(serde_json::to_string_pretty(&explanation).context(|| "cannot write JSON")?)?,
        false => print(explanation)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Resolves the links in the directories of `path`, but not a link that it names itself.
fn by_its_own_name(path: &Path) -> PathBuf {
    path.parent()
        .zip(path.file_name())
        .map_or_else(|| state::resolved(path), |(dir, name)| state::resolved(dir).join(name))
}
