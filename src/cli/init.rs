//! `veilfs init` sets a project up. It looks at the project, makes its [`proposals`], writes the policy with those that
//! the user takes, trusts it, and says what an agent will see.

mod broker;
mod offers;
mod proposals;
mod tasks;

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use super::shared::{ProjectFlag, agrees, not_a_view, outside_only, print};
use crate::baseline::{self, Finding, Standing};
use crate::error::{Context, Error, Result};
use crate::explain::report::{Verdict, shown_path};
use crate::policy::{FILE_NAME, trust};
use crate::project::Project;
use crate::text::{count, shown};
use proposals::{Effect, Proposal, Survey};

const HEADER: &str = "# What veilfs keeps from coding agents in this project, besides its defaults:
# env files are emptied, key stores are hidden, and tokens and passwords are masked in every file.
# `veilfs scan` shows the result. Keys marked (trust) work only after `veilfs trust`.
";

/// The sections that every new policy has, with examples as comments. A proposal for the same key takes an example's place.
const EXAMPLES: [(&str, &str); 7] = [
    ("paths", r#"hide = ["/conf/prod/"]                # absent; patterns are as in .gitignore"#),
    ("paths", r#"empty = ["*.secrets"]                 # present, zero bytes"#),
    ("paths", r#"read_only = ["scripts/"]"#),
    ("paths", r#"show = ["fixtures/.env"]              # an exception to hide and empty (trust)"#),
    ("redact", proposals::KEYS_MODE),
    ("redact", r#"internal_domains = ["corp.example"]   # mask e-mail addresses there"#),
    ("redact", r#"rules = [{ id = "acme", regex = 'acme_[a-z0-9]{32}' }]"#),
];

#[derive(clap::Args)]
pub(super) struct Args {
    /// Hide what other tools' ignore files list, without asking, and loosen nothing
    #[arg(long, short)]
    yes: bool,
    /// Take every proposal without asking, also those that loosen protection
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    project: ProjectFlag,
}

/// The text of the policy. The lines of a proposal that was not taken are comments.
fn policy(decided: &[(Proposal, bool)]) -> String {
    let mut entries: Vec<(&str, &str, bool)> = Vec::new();
    for (proposal, taken) in decided {
        entries.extend(proposal.policy.iter().map(|(section, entry)| (*section, &**entry, *taken)));
    }
    for (section, example) in EXAMPLES {
        if !entries
            .iter()
            .any(|(its, entry, _)| *its == section && entry.split(' ').next() == example.split(' ').next())
        {
            entries.push((section, example, false));
        }
    }
    let mut sections: Vec<(&str, String)> = vec![("paths", String::new()), ("redact", String::new())];
    for (section, entry, taken) in entries {
        let lines = entry.lines().map(|line| match line.strip_prefix("  ") {
            _ if taken => format!("{line}\n"),
            Some(item) => format!("  # {item}\n"),
            // A list of several lines stays, with its items as comments.
            None if entry.contains('\n') => format!("{line}\n"),
            None => format!("# {line}\n"),
        });
        match sections.iter_mut().find(|(name, _)| *name == section) {
            Some((_, text)) => text.extend(lines),
            None => sections.push((section, lines.collect())),
        }
    }
    sections.iter().fold(HEADER.into(), |all, (name, text)| format!("{all}\n[{name}]\n{text}"))
}

fn exists(file: &Path) -> Error {
    Error::failure(format!(
        "{} exists already; edit it and run `veilfs trust` or `veilfs baseline`, or remove it and run `veilfs init` again",
        shown(file)
    ))
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("init")?;
    not_a_view(&args.project.project)?;
    let root = Project::root(&args.project.project)?;
    let file = root.join(FILE_NAME);
    if file.symlink_metadata().is_ok() {
        return Err(exists(&file));
    }
    let survey = Survey::of(Project::open(&root, None, None)?)?;
    let mut decided = Vec::new();
    for proposal in proposals::all(&survey)? {
        proposal.lines.iter().try_for_each(print)?;
        let taken = match proposal.effect {
            _ if args.all => true,
            Effect::Nothing => false,
            effect if args.yes => effect == Effect::Tightens,
            effect => agrees(&proposal.question, effect != Effect::GivesSecrets)?,
        };
        print("")?;
        decided.push((proposal, taken));
    }

    match std::fs::File::create_new(&file).and_then(|mut new| new.write_all(policy(&decided).as_bytes())) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => return Err(exists(&file)),
        written => written.context(|| format!("cannot write {}", shown(&file)))?,
    }
    let (taken, left): (Vec<_>, Vec<_>) =
        decided.iter().filter(|(it, _)| it.effect != Effect::Nothing).partition(|(_, taken)| *taken);
    let accepted: Vec<&Finding> = taken.iter().flat_map(|(proposal, _)| proposal.accepts.iter().copied()).collect();
    if !accepted.is_empty() {
        baseline::accept(&survey.project, &accepted)?;
    }
    let loosens = taken.iter().any(|(proposal, _)| proposal.effect != Effect::Tightens && !proposal.policy.is_empty());
    if loosens {
        trust::grant(&root, &survey.project.state)?;
    }
    let project = Project::open(&root, None, None)?;
    if loosens {
        crate::task::approve(&project)?;
    }
    project.warn_untrusted();
    print(format_args!("Wrote {}{}.", shown(&file), if loosens { " and trusted it" } else { "" }))?;
    if left.iter().any(|(proposal, _)| !proposal.policy.is_empty()) {
        print("What you have not taken is in it as comments; uncomment what you want, then run `veilfs trust`.")?;
    }
    if !left.is_empty() && !args.yes && !std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        print(
            "With no terminal nothing was asked. To take every proposal, remove the file and run `veilfs init --all`.",
        )?;
    }
    outcome(&project, &survey.findings, &accepted).map(|()| ExitCode::SUCCESS)
}

/// Says what an agent will see under the new policy.
fn outcome(project: &Project, findings: &[Finding], accepted: &[&Finding]) -> Result<()> {
    let engine = project.policy.redact.engine([0; 32])?;
    let covered = crate::mask::survey(project, &engine)?;
    let kinds = [
        (Verdict::Hidden, "absent"),
        (Verdict::Emptied, "empty"),
        (Verdict::KeysOnly, "with names and harmless values"),
        (Verdict::Baseline, "with the accepted values"),
    ];
    let paths_of = |kind| {
        let of_kind =
            covered.iter().filter(|(path, verdict)| Verdict::of_covered(&project.policy, path, verdict) == kind);
        Vec::from_iter(of_kind.map(|(path, _)| shown_path(&engine, path)))
    };
    let kinds = kinds.map(|(kind, words)| (words, paths_of(kind)));
    print("\nAn agent will see:")?;
    for (kind, paths) in kinds.iter().filter(|(_, paths)| !paths.is_empty()) {
        let more = if paths.len() > 5 { format!(" and {} more", paths.len() - 5) } else { String::new() };
        print(format_args!("  {kind}: {}{more}", paths[..paths.len().min(5)].join(", ")))?;
    }
    print("  all other files, with their secrets masked (`veilfs scan` lists them)")?;
    let masked = findings.iter().filter(|finding| finding.standing != Standing::Accepted).count() - accepted.len();
    if masked > 0 {
        print(format_args!("Still masked: {}; `veilfs baseline` lists them.", count(masked, "committed finding")))?;
    }
    print("Start an agent with `veilfs run -- claude`, or try your tests the same way.")
}
