//! `veilfs init` writes a first policy for a project, and offers to hide what other tools' ignore files list.

mod offers;

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use super::shared::{ProjectFlag, not_a_view, outside_only, print};
use crate::error::{Context, Error, Result};
use crate::policy::FILE_NAME;
use crate::project::Project;
use crate::text::{count, shown};
use offers::{Offer, Standing};

const TEMPLATE: &str = r#"# What veilfs keeps from coding agents in this project, besides its defaults:
# env files are emptied, key stores are hidden, and tokens and passwords are masked in every file.
# `veilfs scan` shows the result. Keys marked (trust) work only after `veilfs trust`.

[paths]                                 # patterns as in .gitignore
HIDE
# empty = ["*.secrets"]                 # present, zero bytes
# read_only = ["scripts/"]
# show = ["fixtures/.env"]              # an exception to hide and empty (trust)

[redact]
# env_files = "keys"                    # keep names and harmless values such as PORT=3000 (trust)
# internal_domains = ["corp.example"]   # mask e-mail addresses there
# rules = [{ id = "acme", regex = 'acme_[a-z0-9]{32}' }]
"#;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Hide what other tools' ignore files list, without asking
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    project: ProjectFlag,
}

fn preview(offers: &[Offer]) -> Result<()> {
    let width = offers.iter().map(|offer| shown(&offer.pattern).chars().count()).max().unwrap_or(0);
    for group in offers.chunk_by(|a, b| a.source == b.source) {
        print(format_args!("{}:", group[0].source))?;
        for offer in group {
            let effect = match &offer.standing {
                Standing::Exception => "an exception".to_owned(),
                Standing::Hides(paths) => match &paths[..] {
                    [] => "matches nothing yet".to_owned(),
                    [path] => format!("hides {}", shown(path)),
                    [first, rest @ ..] => format!("hides {} and {} more", shown(first), rest.len()),
                },
                Standing::LeftOut(reason) => format!("left out: {reason}"),
            };
            print(format_args!("  {:width$}  {effect}", shown(&offer.pattern)))?;
        }
    }
    Ok(())
}

fn agrees(patterns: usize) -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Ok(false);
    }
    eprint!("Hide {} from agents? [Y/n] ", count(patterns, "pattern"));
    let mut answer = String::new();
    let len = std::io::stdin().read_line(&mut answer).context(|| "cannot read the answer")?;
    Ok(len > 0 && matches!(&*answer.trim().to_lowercase(), "" | "y" | "yes"))
}

fn policy(offers: &[&Offer], agreed: bool) -> String {
    if offers.is_empty() {
        return TEMPLATE.replace("HIDE", r#"# hide = ["/conf/prod/"]                # absent"#);
    }
    let mark = if agreed { "" } else { "# " };
    let entry = |offer: &&Offer| format!("  {mark}{}, # from {}\n", toml::Value::from(&*offer.pattern), offer.source);
    TEMPLATE.replace("HIDE", &format!("hide = [\n{}]", offers.iter().map(entry).collect::<String>()))
}

fn exists(file: &Path) -> Error {
    Error::failure(format!("{} exists already; edit it, or remove it and run `veilfs init` again", shown(file)))
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("init")?;
    not_a_view(&args.project.project)?;
    let root = Project::root(&args.project.project)?;
    let file = root.join(FILE_NAME);
    if file.symlink_metadata().is_ok() {
        return Err(exists(&file));
    }
    let offers = offers::collect(&root)?;
    preview(&offers)?;
    let usable: Vec<_> = offers.iter().filter(|offer| !matches!(offer.standing, Standing::LeftOut(_))).collect();
    let agreed = usable.is_empty() || args.yes || agrees(usable.len())?;
    match std::fs::File::create_new(&file).and_then(|mut new| new.write_all(policy(&usable, agreed).as_bytes())) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => return Err(exists(&file)),
        written => written.context(|| format!("cannot write {}", shown(&file)))?,
    }
    print(format_args!("Wrote {}. `veilfs scan` shows what it protects.", shown(&file)))?;
    if !agreed {
        print("The patterns above are in it as comments; uncomment those that you want.")?;
    }
    Ok(ExitCode::SUCCESS)
}
