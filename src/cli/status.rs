//! `veilfs status` lists the project's running views, and what awaits the user.

use std::path::Path;
use std::process::ExitCode;

use serde_json::{Value, json};

use super::shared::{self, PolicyFlag, ProjectFlag, outside_only, print};
use crate::control::running::{self, About, Silence};
use crate::control::{Request, Status};
use crate::error::Result;
use crate::mask::Masker;
use crate::project::Project;
use crate::review::{self, Item};
use crate::role::Role;
use crate::store::Store;
use crate::text::{count, shown};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    #[command(flatten)]
    policy: PolicyFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type View = (About, Result<Status, Silence>);

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("status")?;
    let root = shared::real_root(&args.project.project)?;
    let ask = |view: running::Running| {
        let status = view.ask_and_wait(&Request::Status).map(|reply| reply.status);
        (view.about, status)
    };
    let mut views = Vec::from_iter(running::around(&root)?.into_iter().map(ask));
    views.retain(|(_, status)| !matches!(status, Err(Silence::Ended)));
    // The views are listed even if the policy cannot be read, since they are still running.
    let waiting = Project::open(&root, args.policy.policy.as_deref(), None)
        .and_then(|project| Ok((pending(&project)?, project.policy.ignored)));
    if args.json {
        let item = |item: &Item| json!({"id": item.id, "kind": item.kind, "path": item.path, "summary": item.summary});
        let (items, ignored) = waiting.as_ref().ok().map(|(items, ignored)| (items, ignored)).unzip();
        let all = json!({
            "version": 1,
            "project": shown(&root),
            "views": Vec::from_iter(views.iter().map(view_as_json)),
            "review": items.map(|items| Vec::from_iter(items.iter().map(item))),
            "ignored": ignored,
        });
        print(format!("{all:#}"))?;
        return waiting.map(|_| ExitCode::SUCCESS);
    }

    let ignored = waiting.as_ref().map_or(&[][..], |(_, ignored)| ignored);
    print(if views.is_empty() {
        "No view is running.".into()
    } else {
        format!("{} running:", count(views.len(), "view"))
    })?;
    views.iter().flat_map(|view| lines(view, &root, ignored)).try_for_each(print)?;
    ignored.iter().try_for_each(|sentence| print(format!("The policy: {sentence}")))?;
    let (items, _) = waiting?;
    match items.len() {
        0 => print("Nothing awaits review.")?,
        number => print(format!("{} awaiting `veilfs review`:", count(number, "item")))?,
    }
    items.iter().try_for_each(|item| print(format!("  {}  {}: {}", item.id, item.path, item.summary)))?;
    Ok(ExitCode::SUCCESS)
}

/// A project that has never been served has nothing pending, and gets no state for being asked.
fn pending(project: &Project) -> Result<Vec<Item>> {
    if !Store::exists(&project.state) {
        return Ok(Vec::new());
    }
    let masker = Masker::open(project, true, Role::Agent)?;
    masker.survey(Path::new(""), &|_, _, _| {});
    review::pending(project, &masker)
}

/// A sentence on each part of the policy that is not in force in a view.
pub(super) fn notes(status: &Status) -> Vec<String> {
    let git = status.git_is_behind.then(|| "git still shows what an earlier policy did".into());
    status.notes.iter().cloned().chain(git).collect()
}

/// `said` are the sentences that are printed for the whole project.
fn lines((about, status): &View, root: &Path, said: &[String]) -> Vec<String> {
    let since = crate::audit::report::local(about.started);
    let mut lines = vec![format!("  {about}, process {}, since {since}", about.pid)];
    let mut add = |label: &str, list: Vec<String>| {
        lines.extend((!list.is_empty()).then(|| format!("    {label}{}", list.join(", "))));
    };
    if about.roots != [root] {
        add("serves: ", about.roots.iter().map(shown).collect());
    }
    match status {
        Err(silence) => add("it ", vec![silence.to_string()]),
        Ok(status) => {
            let counts = status.attempts.as_object().into_iter().flatten().filter(|(_, number)| **number != 0);
            add("attempts: ", counts.map(|(action, number)| format!("{number} {action}")).collect());
            let none = || vec!["none".into()];
            add("hosts: ", status.hosts.clone().map(|it| if it.is_empty() { none() } else { it }).unwrap_or_default());
            add("allowed until it ends: ", status.allowed.clone());
            let news = notes(status).into_iter().filter(|note| !said.contains(note));
            news.chain(status.messages.iter().cloned()).for_each(|sentence| add("", vec![sentence]));
        }
    }
    lines
}

fn view_as_json((about, status): &View) -> Value {
    let state = match status {
        Ok(_) => "running",
        Err(Silence::Suspended) => "suspended",
        Err(_) => "silent",
    };
    let status = status.as_ref().ok();
    json!({
        "run": about.run,
        "kind": about.kind,
        "subject": about.subject,
        "pid": about.pid,
        "started": about.started,
        "serves": Vec::from_iter(about.roots.iter().map(shown)),
        "state": state,
        "attempts": status.map(|status| &status.attempts),
        "hosts": status.and_then(|status| status.hosts.as_ref()),
        "allowed": status.map(|status| &status.allowed),
        "notes": status.map(notes),
        "messages": status.map(|status| &status.messages),
    })
}
