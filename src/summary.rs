//! Words the summary at the end of a session: what was kept from the agent, what was refused and how to allow it, and
//! what awaits the user.

use std::path::Path;

use crate::audit::{Action, Attempt};
use crate::policy::network::Host;
use crate::policy::paths::Cover;
use crate::policy::{FILE_NAME, Policy, floor};
use crate::review::Item;
use crate::text::count;

/// A list names this many things, and counts the rest.
const NAMED: usize = 8;
const REFUSALS: usize = 12;

/// Joins the different ones among `names`, if there are any.
fn named(names: impl Iterator<Item = String>) -> Option<String> {
    let mut seen = std::collections::BTreeSet::new();
    let names = Vec::from_iter(names.filter(|name| seen.insert(name.clone())));
    let more = if names.len() > NAMED { format!(" and {} more", names.len() - NAMED) } else { String::new() };
    (!names.is_empty()).then(|| names[..names.len().min(NAMED)].join(", ") + &more)
}

/// The line that names the `items` which `command` settles.
pub(crate) fn awaiting(items: &[Item], command: &str) -> Option<String> {
    let names = named(items.iter().map(|item| format!("{} ({})", item.path, item.kind)))?;
    Some(format!("needs you: {} awaiting `{command}`: {names}", count(items.len(), "item")))
}

/// The lines on the `attempts` of the run with the id `run`.
pub(crate) fn of_attempts(attempts: &[Attempt], policy: &Policy, run: &str) -> Vec<String> {
    let with = |actions: &'static [Action]| attempts.iter().filter(|attempt| actions.contains(&attempt.action));
    let paths = |actions| named(with(actions).map(|attempt| attempt.path.to_string()));
    let masked = count(with(&[Action::Alert]).map(|attempt| attempt.count as usize).sum(), "secret");
    let mut lines = Vec::from_iter(
        [
            paths(&[Action::Emptied, Action::Redacted])
                .map(|paths| format!("opened with the secrets taken out, which needs nothing from you: {paths}")),
            paths(&[Action::Hidden]).map(|paths| format!("looked for, and stayed hidden: {paths}")),
            paths(&[Action::Used]).map(|hosts| format!("the broker sent a secret to {hosts}")),
            paths(&[Action::Alert]).map(|tasks| format!("{masked} masked in the output of tasks: {tasks}")),
        ]
        .into_iter()
        .flatten(),
    );
    // A change that could not land awaits review, and is named there.
    let mut refused: Vec<Attempt> = Vec::new();
    for attempt in with(&[Action::Refused]).filter(|attempt| attempt.op != "land") {
        let is_same = |first: &&mut Attempt| (&first.path, &first.rule) == (&attempt.path, &attempt.rule);
        match refused.iter_mut().find(is_same).filter(|_| attempt.op != "exec") {
            Some(first) => first.count += attempt.count,
            None => refused.push(attempt.clone()),
        }
    }
    let mut has_line = false;
    for attempt in refused.iter().take(REFUSALS) {
        let times = if attempt.count > 1 { format!(" ({} times)", attempt.count) } else { String::new() };
        let what = if attempt.op == "exec" { format!("`{}`", attempt.command) } else { attempt.path.to_string() };
        let remedy = match remedy(attempt, policy) {
            Remedy::Line(key, _) if policy.floor.closes(key) => forbidden(),
            Remedy::Line(key, entry) => {
                let (section, name) = key.split_once('.').unwrap_or_default();
                has_line = true;
                format!("to allow it: [{section}] {name} = [{}]", toml::Value::from(entry))
            }
            Remedy::Other(text) => text,
        };
        lines.push(format!("refused: {} {what}{times}; {remedy}", attempt.op));
    }
    lines.extend((refused.len() > REFUSALS).then(|| format!("refused: {} more", refused.len() - REFUSALS)));
    lines.extend(has_line.then(|| format!("add such an entry to its list in {FILE_NAME}, then run `veilfs trust`")));
    if !lines.is_empty() {
        let is_own = attempts.iter().all(|attempt| attempt.run == run);
        lines.push(format!(
            "`veilfs audit{}` has the details",
            if is_own { format!(" --run {run}") } else { "".into() }
        ));
    }
    lines
}

enum Remedy {
    /// A list of the policy, and the entry that it lacks.
    Line(&'static str, String),
    Other(String),
}

fn forbidden() -> String {
    format!("{} forbids it", floor::FILE)
}

fn remedy(attempt: &Attempt, policy: &Policy) -> Remedy {
    let (path, rule) = (&*attempt.path, &*attempt.rule);
    let other = |text: &str| Remedy::Other(text.into());
    let file = || format!("/{}", globset::escape(path));
    match (&*attempt.op, rule) {
        ("connect", "network.allow") => {
            let short = path.strip_suffix(":443").or(path.strip_suffix(":80")).and_then(|name| name.parse().ok());
            match short.or(path.parse::<Host>().ok()) {
                Some(host) if policy.floor.admits(&host) => Remedy::Line("network.allow", host.to_string()),
                Some(_) => Remedy::Other(forbidden()),
                None => other("that is no host which a policy can list"),
            }
        }
        ("connect", "private address") => other("it leads to a private address; list that in network.allow too"),
        ("exec", _) => command_remedy(attempt, policy),
        ("task", "tasks") if policy.floor.closes("tasks") => Remedy::Other(forbidden()),
        ("task", "tasks") if policy.untrusted.contains(&"tasks") => {
            other("the project's tasks wait for `veilfs trust`")
        }
        ("task", "tasks") => Remedy::Other(format!("to allow it, define its `command` under [tasks.{path}]")),
        ("task", "tasks.args") => Remedy::Other(format!("to allow it, widen `args` under [tasks.{path}]")),
        ("task", _) => Remedy::Other(format!("check its pinned files, then run `veilfs task --approve {path}`")),
        _ if rule.starts_with("secrets.") => Remedy::Other(format!("to allow it, widen {rule}")),
        // A path in a further directory is under that directory's own policy.
        _ if Path::new(path).is_absolute() => Remedy::Other(format!("the rule is `{rule}`")),
        _ if rule.starts_with("withheld: ") => Remedy::Line("paths.unscanned", file()),
        _ => {
            for verdict in [false, true].map(|is_dir| policy.paths.verdict(Path::new(path), is_dir)) {
                match verdict.read_only.as_ref().filter(|it| it.pattern == rule) {
                    Some(it) if it.source.starts_with(floor::FILE) => return Remedy::Other(forbidden()),
                    Some(it) if it.is_built_in() || !it.source.contains(':') => return other("only you can change it"),
                    Some(it) => {
                        let (source, key) = (&it.source, "paths.read_only");
                        return Remedy::Other(format!("to allow it, take `{rule}` out of {key} at {source}"));
                    }
                    None if verdict.cover == Cover::Visible || verdict.pattern() != rule => {}
                    None if policy.paths.is_covered_by_floor(Path::new(path), false)
                        || policy.paths.is_covered_by_floor(Path::new(path), true) =>
                    {
                        return Remedy::Other(forbidden());
                    }
                    None => return Remedy::Line("paths.show", file()),
                }
            }
            Remedy::Other(format!("the policy has no line for that ({rule})"))
        }
    }
}

/// Proposes a pattern for the refused command line alone, since a program's name would admit far more.
fn command_remedy(attempt: &Attempt, policy: &Policy) -> Remedy {
    let line = attempt.command.as_bytes();
    let lists = |list: &crate::policy::commands::Commands| {
        list.allow.iter().chain(&list.supervised).any(|pattern| pattern.0.is_match(line))
    };
    match policy.commands.floor.as_deref() {
        Some(floor) if !lists(floor) => Remedy::Other(forbidden()),
        _ if lists(&policy.commands) => {
            Remedy::Other("the list has it, but not as it was started or not until the next start".into())
        }
        _ if attempt.command.contains(['\\', '…']) => {
            Remedy::Other("to allow it, add it to commands.supervised".into())
        }
        _ => Remedy::Line("commands.supervised", format!("^{}$", regex::escape(&attempt.command).replace("\\-", "-"))),
    }
}
