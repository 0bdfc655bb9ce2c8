//! `veilfs review`.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use serde_json::json;

use super::shared::{PolicyFlag, ProjectFlag, not_a_view, open_project, outside_only, print};
use crate::error::{Context, Error, Result};
use crate::git;
use crate::mask::Masker;
use crate::progress::Progress;
use crate::project::Project;
use crate::review::{self, Decision, Item};
use crate::role::Role;
use crate::text::{count, shown};

/// With no flag, lists what is pending, and on a terminal asks about each. An ITEM is an id, a path or `all`.
#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    project: ProjectFlag,
    #[command(flatten)]
    policy: PolicyFlag,
    /// Merge an edit into the real file, or land held commits
    #[arg(long, value_name = "ITEM", num_args = 1..)]
    accept: Vec<String>,
    /// Drop an edit or held commits
    #[arg(long, value_name = "ITEM", num_args = 1..)]
    discard: Vec<String>,
    /// Keep an edit private to the agent for good, or keep a placeholder in its file
    #[arg(long, value_name = "ITEM", num_args = 1..)]
    keep: Vec<String>,
    /// Put values back in the file that they left
    #[arg(long, value_name = "ITEM", num_args = 1..)]
    restore: Vec<String>,
    /// Forget values that left a file, for good; `all` also clears the store of values that it no longer needs
    #[arg(long, value_name = "ITEM", num_args = 1..)]
    prune: Vec<String>,
    /// List without asking
    #[arg(long, conflicts_with_all = ["accept", "discard", "keep", "restore", "prune"])]
    list: bool,
    /// List as JSON
    #[arg(long, conflicts_with_all = ["accept", "discard", "keep", "restore", "prune"])]
    json: bool,
}

pub(super) fn main(args: Args) -> Result<ExitCode> {
    outside_only("review")?;
    not_a_view(&args.project.project)?;
    let project = open_project(&args.project.project, &args.policy, None)?;
    let progress = Progress::of("looking for what awaits review");
    let masker = Arc::new(Masker::open(&project, true, Role::Agent)?);
    masker.survey(Path::new(""), &|_, _, _| {});
    let (items, kept) = (review::pending(&project, &masker)?, review::kept(&project, &masker)?);
    drop(progress);
    let flags = [
        (Decision::Accept, &args.accept),
        (Decision::Discard, &args.discard),
        (Decision::Keep, &args.keep),
        (Decision::Restore, &args.restore),
        (Decision::Prune, &args.prune),
    ];

    if flags.iter().any(|(_, words)| !words.is_empty()) {
        let chosen = chosen(&items, &kept, &flags)?;
        for (item, _) in
            chosen.iter().filter(|(item, decision)| item.kind == "commits" && *decision == Decision::Accept)
        {
            if !args.accept.contains(&item.id) {
                git::check_listed(&project, &item.path, &item.id)?;
            }
        }
        for (item, decision) in chosen {
            print(item.decide(&project, &masker, decision)?)?;
        }
        if args.prune.iter().any(|word| word == "all") {
            print(format!(
                "cleared {} that the store no longer needs",
                count(review::prune_unneeded(&masker)?, "value")
            ))?;
        }
        return Ok(ExitCode::SUCCESS);
    }

    let held = items.iter().filter(|item| item.kind == "commits");
    git::note_listed(&project, held.map(|item| (item.path.clone(), item.id.clone())).collect())?;
    let leftovers = git::leftovers(&project, &masker)?;
    if args.json {
        let notes = leftovers.iter().map(|left| {
            let id = format!("{:08x}", xxhash_rust::xxh3::xxh3_64(left.text.as_bytes()) as u32);
            json!({"id": id, "kind": "git", "path": shown(&left.path), "summary": left.text, "details": [], "decisions": []})
        });
        let all: Vec<_> = items.iter().map(|item| json!(item)).chain(notes).collect();
        return print(format!("{:#}", json!(all))).map(|()| ExitCode::SUCCESS);
    }
    leftovers.iter().try_for_each(|left| print(format!("{}: {}", shown(&left.path), left.text)))?;
    kept.iter().try_for_each(|item| print(format!("{}: the agent's own copy is kept private", item.path)))?;
    if items.is_empty() {
        print(if leftovers.is_empty() { "Nothing awaits review." } else { "Nothing else awaits review." })?;
    } else if !args.list && std::io::stdin().is_terminal() {
        ask(&project, &masker, &items)?;
    } else {
        items.iter().try_for_each(show)?;
        print("Settle an edit or commits with --accept or --discard, and values with --restore or --prune.")?;
        if items.iter().any(|item| item.takes(Decision::Keep)) {
            print("With --keep, an edit stays private to the agent, or a placeholder stays in its file.")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The items that the flags name, all checked before any is acted on. A name wins over `all`, which leaves out
/// those that are `kept`.
fn chosen<'a>(
    items: &'a [Item],
    kept: &'a [Item],
    flags: &[(Decision, &Vec<String>)],
) -> Result<Vec<(&'a Item, Decision)>> {
    let mut words: Vec<(Decision, &String)> =
        flags.iter().flat_map(|(decision, words)| words.iter().map(|word| (*decision, word))).collect();
    words.sort_by_key(|(_, word)| *word == "all");
    let mut chosen: Vec<(&Item, Decision, bool)> = Vec::new();
    for (decision, word) in words {
        let all = word == "all";
        let candidates = items.iter().chain(if all { &[] } else { kept }).filter(|item| all || item.is_named(word));
        let (named, others): (Vec<&Item>, Vec<&Item>) = candidates.partition(|item| item.takes(decision));
        if let Some(item) = others.first().filter(|_| named.is_empty() && !all) {
            let (name, path, summary) = (decision.name(), &item.path, &item.summary);
            return Err(Error::usage(format!(
                "--{name} does not apply to {path}, which takes {}: {summary}",
                item.flags()
            )));
        }
        if named.is_empty() && !all {
            return Err(Error::usage(format!(
                "there is nothing called {} to {}; `veilfs review --list` shows what is pending",
                shown(word),
                decision.name()
            )));
        }
        for item in named {
            match chosen.iter().find(|(other, ..)| other.id == item.id) {
                Some(&(_, earlier, by_all)) if earlier != decision && by_all == all => {
                    return Err(Error::usage(format!(
                        "cannot both {} and {} {}",
                        earlier.name(),
                        decision.name(),
                        item.path
                    )));
                }
                Some(_) => {}
                None => chosen.push((item, decision, all)),
            }
        }
    }
    Ok(chosen.into_iter().map(|(item, decision, _)| (item, decision)).collect())
}

fn show(item: &Item) -> Result<()> {
    print(format!("{}  {}: {}", item.id, item.path, item.summary))?;
    item.details.iter().try_for_each(|line| print(format!("    {line}")))
}

fn ask(project: &Project, masker: &Arc<Masker>, items: &[Item]) -> Result<()> {
    for item in items {
        show(item)?;
        let choices = item.choices().iter().map(|it| format!("[{}]{}", &it.name()[..1], &it.name()[1..]));
        let choices = Vec::from_iter(choices).join(", ");
        loop {
            let mut answer = String::new();
            let asked = write!(std::io::stderr(), "{choices}, [s]kip or [q]uit? ")
                .and_then(|()| std::io::stdin().read_line(&mut answer));
            let ended = asked.context(|| "cannot read the answer")? == 0;
            let answer = answer.trim().to_lowercase();
            if ended || (!answer.is_empty() && "quit".starts_with(&answer)) {
                return Ok(());
            }
            if "skip".starts_with(&answer) {
                break;
            }
            if let Some(&decision) = item.choices().iter().find(|decision| decision.name().starts_with(&answer)) {
                print(item.decide(project, masker, decision)?)?;
                break;
            }
        }
    }
    Ok(())
}
