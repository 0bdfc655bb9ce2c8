//! Lists the findings that a baseline can hold: those that the user has committed, and that are still in their files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::ByteSlice;

use super::group::Group;
use crate::backing::Tree;
use crate::container::{Format, Inspector, MAX_ACCEPTED, Outcome, Source};
use crate::detect::{self, Accepted, Engine, Span, ValueHash};
use crate::error::{Context, Result};
use crate::explain::report::shown_path;
use crate::git::Committed;
use crate::mask;
use crate::policy::paths::{Cover, Paths};
use crate::progress::Progress;
use crate::project::Project;
use crate::secret::Secret;
use crate::store::Store;
use crate::text::shown;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Open,
    Accepted,
    /// It stays masked whatever the baseline says, because a protected file has the same value and has not committed it.
    Overruled,
    /// It is not offered, because the agent has brought it here from another file.
    Moved,
}

/// One value in one file, or a file that is judged whole. Nothing in it is secret.
pub(crate) struct Finding {
    pub path: PathBuf,
    /// The path as it is safe to print.
    pub name: String,
    pub rule: Arc<str>,
    pub group: Group,
    pub standing: Standing,
    /// What the baseline needs for it. A key has a value for each of its lines.
    pub(super) values: Vec<ValueHash>,
    /// What stands for it in the team's file.
    pub(super) tag: u64,
}

/// A finding while it is being worked out.
struct Draft {
    rule: Arc<str>,
    group: Group,
    values: Vec<Secret>,
    /// The text before it on its line, as far back as the finding before it.
    lead: Vec<u8>,
    is_container: bool,
}

/// Why `content` is withheld at `path`, if it is.
fn withheld(engine: &Engine, paths: &Paths, path: &Path, content: &[u8]) -> Option<Arc<str>> {
    let (format, source) = (Format::of(path, content)?, Source { bytes: &content, size: content.len() as u64 });
    match (Inspector { engine, paths }).inspect(path, format, source, &engine.scan(path, content), None) {
        Outcome::Withheld(withheld) => Some(withheld.rule),
        Outcome::Clean | Outcome::Unopened(_) => None,
    }
}

/// One draft for each value among `spans`, and one for all the lines of a key.
fn of_spans(path: &Path, content: &[u8], spans: &[Span]) -> Vec<Draft> {
    let mut end = 0;
    let draft = |lines: &[Span]| {
        let before = &content[end..lines[0].start as usize];
        end = lines[lines.len() - 1].end() as usize;
        let values: Vec<Secret> = lines.iter().map(|span| detect::value_of(content, span)).collect();
        let lead = before.rsplit_str("\n").next().unwrap_or_default().trim_ascii().to_vec();
        let group = Group::of_value(path, &lines[0], values[0].expose());
        Draft { rule: lines[0].rule.clone(), group, values, lead, is_container: false }
    };
    spans.chunk_by(|line, next| next.continues(line)).map(draft).collect()
}

/// The findings in a file, by `rules` that have no baseline and no known values.
fn drafts(rules: &Engine, paths: &Paths, path: &Path, content: &[u8]) -> Vec<Draft> {
    let verdict = paths.verdict(path, false);
    let whole = |rule: Arc<str>, is_container| {
        let (spans, values) = (rules.scan(path, content), vec![Secret::new(content)]);
        let group = if spans.iter().any(detect::is_issued) { Group::MayBeReal } else { Group::of_file(path) };
        Draft { rule, group, values, lead: Vec::new(), is_container }
    };
    match verdict.cover {
        Cover::Visible if verdict.unscanned.is_some() => Vec::new(),
        Cover::Visible if Format::of(path, content).is_some() => {
            let rule = withheld(rules, paths, path, content).filter(|rule| &**rule != "git-bundle");
            Vec::from_iter(rule.map(|rule| whole(rule, true)))
        }
        Cover::Visible => of_spans(path, content, &rules.scan(path, content)),
        _ if content.is_empty() || content.len() as u64 > mask::MAX_SHOWN || !paths.baseline_may_show(path) => {
            Vec::new()
        }
        _ if detect::is_env_file(path) => {
            let mut drafts = of_spans(path, content, &rules.protected_spans(path, content));
            for draft in drafts.iter_mut().filter(|draft| draft.lead.ends_with(b"#") && &*draft.rule == "env-value") {
                draft.rule = "comment".into();
            }
            // A file with only harmless values needs an entry too, or it would stay empty.
            if drafts.is_empty() {
                drafts.push(Draft {
                    group: Group::of_file(path).min(Group::Defaults),
                    ..whole("env-file".into(), false)
                });
            }
            drafts
        }
        _ => vec![whole("protected-file".into(), false)],
    }
}

/// The tag of each draft. That of a guessable value comes from its place and its length, since the agent can read the
/// team's file and could try guesses against a hash.
fn tags(drafts: &[Draft]) -> Vec<u64> {
    let place = |draft: &Draft| (draft.lead.clone(), draft.values[0].expose().len());
    let mut totals: BTreeMap<_, usize> = BTreeMap::new();
    drafts.iter().for_each(|draft| *totals.entry(place(draft)).or_default() += 1);
    let mut seen: BTreeMap<_, usize> = BTreeMap::new();
    let tag = |draft: &Draft| {
        let value = Secret::new(bstr::concat(draft.values.iter().map(Secret::expose)));
        let number = *seen.entry(place(draft)).and_modify(|number| *number += 1).or_default();
        let by_place = format!("{:?} {number} {}", place(draft), totals[&place(draft)]);
        // A file that is judged whole may be mostly public, with one weak password in it.
        let is_strong = detect::is_unguessable(value.expose()) && value.expose().find_byteset(b"\n\0").is_none();
        let hash =
            blake3::derive_key("veilfs team baseline 1", if is_strong { value.expose() } else { by_place.as_bytes() });
        u64::from_be_bytes(std::array::from_fn(|at| hash[at]))
    };
    drafts.iter().map(tag).collect()
}

fn is_committed(committed: &[u8], draft: &Draft) -> bool {
    // Git may have changed the line ends, and the detector reads UTF-16 without its zero bytes.
    let plain =
        |text: &[u8]| Secret::new(text.iter().copied().filter(|byte| !b"\r\0".contains(byte)).collect::<Vec<_>>());
    let has = |value: &Secret| {
        committed.contains_str(value.expose()) || plain(committed).expose().contains_str(plain(value.expose()).expose())
    };
    draft.values.iter().all(has)
}

/// The findings in the project's committed files, sorted by path.
pub(crate) fn collect(project: &Project) -> Result<Vec<Finding>> {
    let _progress = Progress::of("looking for secrets in committed files");
    let Some(git) = Committed::of(project)? else { return Ok(Vec::new()) };
    let tree = Tree::at(&project.root).context(|| format!("cannot open the project {}", shown(&project.root)))?;
    let mut trial = project.clone();
    trial.policy.set_baseline(Accepted::new());
    let (rules, mut all) = (trial.policy.redact.engine([0; 32])?, Vec::new());
    // The record and the team's file hold a path as a line of text.
    let is_plain = |path: &PathBuf| path.to_str().is_some_and(|name| shown(name) == name && name.trim() == name);
    for path in git.paths()?.into_iter().filter(is_plain) {
        let Ok(content) = tree.read(&path, MAX_ACCEPTED).map(Secret::new) else { continue };
        let mut drafts = drafts(&rules, &trial.policy.paths, &path, content.expose());
        let Some(committed) = (!drafts.is_empty()).then(|| git.content(&path)).flatten().map(Secret::new) else {
            continue;
        };
        drafts.retain(|draft| is_committed(committed.expose(), draft));
        all.extend(tags(&drafts).into_iter().zip(drafts).map(|(tag, draft)| (path.clone(), tag, draft)));
    }

    // What stays masked even if everything is accepted cannot be accepted.
    let hashes = |draft: &Draft| Vec::from_iter(draft.values.iter().map(|value| ValueHash::of(value.expose())));
    let mut everything = Accepted::new();
    all.iter().for_each(|(path, _, draft)| everything.entry(path.clone()).or_default().extend(hashes(draft)));
    trial.policy.set_baseline(everything);
    let (lenient, now) = (mask::engine_for(&trial)?, project.policy.redact.engine([0; 32])?);
    let store = Store::exists(&project.state).then(|| Store::open(&project.state)).transpose()?;
    let finding = |(path, tag, draft): (PathBuf, u64, Draft)| {
        let mut values = draft.values.iter().map(Secret::expose);
        let is_overruled = !values.clone().all(|value| lenient.accepts(&path, value))
            || draft.is_container && withheld(&lenient, &trial.policy.paths, &path, draft.values[0].expose()).is_some();
        let standing = match () {
            () if is_overruled => Standing::Overruled,
            () if values.all(|value| now.is_in_baseline(&path, value)) => Standing::Accepted,
            () if store.as_ref().is_some_and(|store| was_moved(store, &path, &draft)) => Standing::Moved,
            () => Standing::Open,
        };
        let name = shown_path(&rules, &path);
        Finding { values: hashes(&draft), rule: draft.rule, group: draft.group, path, name, standing, tag }
    };
    let mut findings: Vec<Finding> = all.into_iter().map(finding).collect();
    findings.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(findings)
}

/// Whether the store has seen a value of `draft` come to `path` from another file.
fn was_moved(store: &Store, path: &Path, draft: &Draft) -> bool {
    let contents = store.cached();
    let stored = contents.resolve(&contents.at(path).restorable);
    stored.iter().any(|value| value.origin != path && draft.values.contains(&value.secret))
}

/// A line for each file among `findings`, with the rules that have found them.
pub(crate) fn rows(findings: &[&Finding]) -> Vec<String> {
    let width = findings.iter().map(|finding| finding.name.chars().count()).filter(|&len| len <= 60).max().unwrap_or(0);
    let row = |file: &[&Finding]| {
        let mut rules: BTreeMap<&str, usize> = BTreeMap::new();
        file.iter().for_each(|finding| *rules.entry(&finding.rule).or_default() += 1);
        let rules = Vec::from_iter(rules.iter().map(|(rule, count)| format!("{count} {}", shown(rule))));
        format!("  {:width$}  {}", file[0].name, rules.join(", "))
    };
    findings.chunk_by(|a, b| a.path == b.path).map(row).collect()
}
