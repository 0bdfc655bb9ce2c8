//! `veilfs explain`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::Value;

use super::shared::{LogFlag, PolicyFlag, open_project, print};
use crate::builds::PrivateDirs;
use crate::control::Request;
use crate::control::running::{self, Running, Silence};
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
    let own = serde_json::to_value(&explanation).context(|| "cannot write JSON")?;
    let (shown, notes) = as_running_views_have_it(&own, &project.root.join(inside))?;
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    match (args.json, shown) {
        (true, Shown::Own) => print(serde_json::to_string_pretty(&explanation).context(|| "cannot write JSON")?)?,
        (false, Shown::Own) => print(explanation)?,
        (true, Shown::Running(_, json)) => print(format!("{json:#}"))?,
        (false, Shown::Running(text, _)) => print(text)?,
    }
    Ok(ExitCode::SUCCESS)
}

enum Shown {
    Own,
    Running(String, Value),
}

/// How little of a path an explanation says that the agent gets.
fn strictness(explanation: &Value) -> u8 {
    match explanation["verdict"].as_str().unwrap_or_default() {
        "hidden" => 3,
        "emptied" | "withheld" | "private" | "unreadable" => 2,
        "baseline" | "masked" | "shadowed" => 1,
        _ => 0,
    }
}

/// Makes each running view take up the present policy. If one still shows more of `path` than `own` says, as one with
/// another `--policy` may, its explanation is the one to show. Returns too what the user must know about that.
fn as_running_views_have_it(own: &Value, path: &Path) -> Result<(Shown, Vec<String>)> {
    let (mut shown, mut least, mut notes) = (Shown::Own, strictness(own), Vec::new());
    // A task's view is not the agent's, and may have been given the file.
    let serves = |view: &Running| view.about.kind != "task" && view.about.roots.iter().any(|it| path.starts_with(it));
    for view in running::around(path)?.into_iter().filter(serves) {
        let (about, reply) = (&view.about, view.ask_and_wait(&Request::Explain(path.into())));
        match reply.map(|reply| (reply.explanation, reply.status.git_is_behind)) {
            Ok((explanation, git_is_behind)) => {
                notes.extend(git_is_behind.then(|| format!("in {about}, git still shows what an earlier policy did")));
                let Some((text, json)) = explanation.filter(|(_, json)| strictness(json) < least) else { continue };
                let next = own["verdict"].as_str().unwrap_or_default();
                notes.push(format!("this is how {about} shows it; a view that starts now has it as: {next}"));
                (least, shown) = (strictness(&json), Shown::Running(text, json));
            }
            Err(Silence::Ended) => {}
            Err(silence) => {
                notes.push(format!("{about} {silence}, and keeps the policy that it had until it continues"))
            }
        }
    }
    Ok((shown, notes))
}

/// Resolves the links in the directories of `path`, but not a link that it names itself.
fn by_its_own_name(path: &Path) -> PathBuf {
    path.parent()
        .zip(path.file_name())
        .map_or_else(|| state::resolved(path), |(dir, name)| state::resolved(dir).join(name))
}
