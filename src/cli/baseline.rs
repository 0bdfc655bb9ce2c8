//! `veilfs baseline` lists the findings in committed files, and records those that the user accepts as no secrets.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::shared::{ProjectFlag, agrees, not_a_view, outside_only, print};
use crate::baseline::{self, Finding, Group, Standing};
use crate::detect::Accepted;
use crate::error::{Error, Result};
use crate::policy::baseline::{Record, TEAM_FILE};
use crate::project::Project;
use crate::text::{count, shown};

/// With no flag, lists the findings in committed files, and on a terminal asks about each group.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Only these files and directories
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Accept every finding in the PATHs without asking; with no PATH, those that look like test data or defaults
    #[arg(long, short, group = "action")]
    yes: bool,
    /// List what is accepted
    #[arg(long, group = "action")]
    list: bool,
    /// Mask the accepted findings again
    #[arg(long, group = "action")]
    revoke: bool,
    /// Write what is accepted to veilfs.baseline, for the team
    #[arg(long, group = "action", conflicts_with = "paths")]
    share: bool,
    #[command(flatten)]
    project: ProjectFlag,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("baseline")?;
    not_a_view(&args.project.project)?;
    let project = Project::open(&args.project.project, None, None)?;
    let inside = |path: &PathBuf| {
        let outside = |_| Error::usage(format!("{} is not in the project {}", shown(path), shown(&project.root)));
        crate::state::resolved(&args.project.project.join(path))
            .strip_prefix(&project.root)
            .map(Path::to_owned)
            .map_err(outside)
    };
    let paths = args.paths.iter().map(inside).collect::<Result<Vec<_>>>()?;
    let chosen = |path: &Path| paths.is_empty() || paths.iter().any(|within| path.starts_with(within));
    if args.revoke {
        print(format!("revoked the baseline of {}", count(baseline::revoke(&project, chosen)?, "file")))?;
    } else if args.list {
        list(&project, chosen)?;
    } else if args.share {
        print(baseline::share(&project)?)?;
    } else {
        let mut findings = baseline::collect(&project)?;
        findings.retain(|finding| chosen(&finding.path));
        if let Some(path) = paths.iter().find(|path| !findings.iter().any(|finding| finding.path.starts_with(path))) {
            return Err(Error::usage(format!(
                "./{} has no committed finding; a baseline takes only what you have committed yourself, and nothing that \
                 the policy or a hidden directory hides",
                shown(path)
            )));
        }
        decide(&project, &findings, args.yes, !paths.is_empty())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn list(project: &Project, chosen: impl Fn(&Path) -> bool) -> Result<()> {
    let (record, waits) = Record::load(&project.root, &project.state);
    let (mut accepted, rules) =
        (Accepted::clone(&project.policy.redact.baseline), project.policy.redact.engine([0; 32])?);
    accepted.retain(|path, _| chosen(path));
    for (path, values) in &accepted {
        let name = crate::explain::report::shown_path(&rules, path);
        let source = if record.team.contains_key(path) { format!(", from {TEAM_FILE}") } else { String::new() };
        print(format!("{name}: {}{source}", count(values.len(), "value")))?;
    }
    if waits {
        print(format!("{TEAM_FILE} waits for `veilfs trust`."))?;
    }
    if accepted.is_empty() { print("Nothing is accepted.") } else { Ok(()) }
}

fn show(title: &str, findings: &[&Finding]) -> Result<()> {
    print(format!("{title}:"))?;
    baseline::rows(findings).iter().try_for_each(print)
}

fn decide(project: &Project, findings: &[Finding], yes: bool, is_named: bool) -> Result<()> {
    let with = |standing| findings.iter().filter(move |finding| finding.standing == standing);
    let mut accepted: Vec<&Finding> = Vec::new();
    for group in [Group::Tests, Group::Defaults, Group::MayBeReal] {
        let open: Vec<&Finding> = with(Standing::Open).filter(|finding| finding.group == group).collect();
        if !open.is_empty() {
            show(group.title(), &open)?;
            let is_harmless = group != Group::MayBeReal;
            let question = format!("Let agents read {}?", baseline::amount(&open));
            if if yes { is_harmless || is_named } else { agrees(&question, is_harmless)? } {
                accepted.extend(open);
            }
        }
    }
    for (standing, title) in [
        (Standing::Overruled, "Stay masked, because a file that is not committed has the same value"),
        (Standing::Moved, "Stay masked, because the agent has moved them here from another file"),
    ] {
        let masked: Vec<&Finding> = with(standing).collect();
        if !masked.is_empty() {
            show(title, &masked)?;
        }
    }
    let left = with(Standing::Open).count() - accepted.len();
    if !accepted.is_empty() {
        accepted.sort_by(|a, b| a.path.cmp(&b.path));
        baseline::accept(project, &accepted)?;
        print(format!("Accepted {}. `veilfs baseline --revoke` undoes that.", baseline::amount(&accepted)))?;
    } else if left == 0 {
        print("No committed finding awaits a decision.")?;
    }
    if left > 0 && (yes || !std::io::stdin().is_terminal()) {
        print(format!(
            "Still masked: {}. `veilfs baseline --yes PATH` accepts those in PATH.",
            count(left, "finding")
        ))?;
    }
    Ok(())
}
