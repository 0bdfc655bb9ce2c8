//! `veilfs allow` widens a running sandbox until it ends.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::shared::{self, ProjectFlag, outside_only, print};
use crate::control::running::{self, Running, Silence};
use crate::control::{Request, Wish};
use crate::error::{Error, Result};
use crate::policy::network::Host;
use crate::text::shown;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A host as in [network] allow, or a path with a / in it
    #[arg(value_name = "HOST|PATH")]
    what: PathBuf,
    /// Let the sandbox change the path too
    #[arg(long)]
    write: bool,
    /// The start of the sandbox's id in `veilfs status`, if several are running
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    #[command(flatten)]
    project: ProjectFlag,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("allow")?;
    let wish = wish(&args.what, args.write)?;
    let sandbox = choose(&shared::real_root(&args.project.project)?, args.run.as_deref())?;
    let about = &sandbox.about;
    match sandbox.ask(&Request::Allow(wish)).map(|reply| reply.allowed) {
        Ok(Some(Ok(done))) => print(format!("{about} {done}")).map(|()| ExitCode::SUCCESS),
        Ok(Some(Err((why, is_usage)))) => Err(if is_usage { Error::usage(why) } else { Error::failure(why) }),
        Err(Silence::Suspended) => {
            Err(Error::failure(format!("{about} is suspended; continue it, and run this in another terminal")))
        }
        unanswered => Err(Error::failure(format!("{about} {}", unanswered.err().unwrap_or(Silence::NoAnswer)))),
    }
}

fn wish(what: &Path, writable: bool) -> Result<Wish> {
    let text = what.to_string_lossy();
    if writable || text.starts_with(['.', '~']) || text.contains('/') && !text.contains("://") {
        return Ok(Wish::Path { path: shared::place(what)?, writable });
    }
    let host: Host = text.parse().map_err(Error::usage)?;
    if what.symlink_metadata().is_ok() {
        let (name, fix) = (shown(what), "for the host, add its port");
        return Err(Error::usage(format!("{name} could be a host or a path; for the path, write ./{name}, and {fix}")));
    }
    Ok(Wish::Host(host.to_string()))
}

fn choose(root: &Path, run: Option<&str>) -> Result<Running> {
    let mut found = running::around(root)?;
    found.retain(|view| view.about.kind == "run" && view.about.run.starts_with(run.unwrap_or_default()));
    if found.len() > 1 {
        let all = Vec::from_iter(found.iter().map(|view| view.about.to_string())).join(", ");
        return Err(Error::usage(format!("several sandboxes are running; choose one with --run ID: {all}")));
    }
    found.pop().ok_or_else(|| {
        let which = if run.is_some() { " with that id" } else { "" };
        let root = shown(root);
        Error::usage(format!("no sandbox{which} is running in {root}; `veilfs status` lists the views that are"))
    })
}
