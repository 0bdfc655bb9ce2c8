//! Says what the view does with a path and why, and what the user can do about it.
//!
//! This file words the verdict for one path. [`report`] is the list of verdicts that `veilfs scan` prints, and [`inside`]
//! makes that list for an agent.

mod advice;
pub(crate) mod inside;
pub(crate) mod report;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::Serialize;

use crate::backing::present;
use crate::builds::PrivateDirs;
use crate::container::{self, Withheld};
use crate::detect::{self, Span, dotenv};
use crate::fault::{Answer, Wait};
use crate::mask::{FileMask, MAX_SHOWN, Masker, OpenFile, is_git_path};
use crate::policy::Policy;
use crate::policy::git::Mode;
use crate::policy::paths::{Cover, Rule};
use crate::text::{count, shown};
use report::Verdict;

/// The line above the steps that the user can take.
pub(crate) const ADVICE: &str = "What the user can do, outside the sandbox:";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    User,
    /// Learns no value and no name that the view does not show. The answer for a hidden path is the same whether or not
    /// that exists.
    Agent,
}

#[derive(Default, Serialize)]
pub(crate) struct Explanation {
    path: String,
    /// `hidden`, `emptied`, `baseline`, `masked`, `withheld`, `shadowed`, `private`, `unscanned`, `unreadable` or `visible`.
    /// In a sandbox it can also be `outside`.
    verdict: &'static str,
    rule: Option<String>,
    /// The policy file and line of the rule.
    source: Option<String>,
    /// The rule that makes the path read-only, and its place.
    read_only: Option<String>,
    /// How many masked spans each rule has found.
    spans: BTreeMap<String, usize>,
    #[serde(skip)]
    meaning: String,
    /// What the user can do about it.
    #[serde(skip)]
    advice: Vec<String>,
}

impl Explanation {
    /// The answer in a sandbox for a path that is in no view.
    pub fn outside(path: &Path) -> Self {
        let meaning = "It is outside the project. The sandbox holds the system's programs, a private home and what the \
                       user shares with [sandbox] read and write.";
        Self { path: shown(path), verdict: "outside", meaning: meaning.into(), ..Self::default() }
    }

    /// The JSON for an agent, which has the advice too.
    pub fn json_with_advice(&self) -> String {
        let mut json = serde_json::json!(self);
        json["advice"] = self.advice.clone().into();
        format!("{json:#}")
    }
}

pub(crate) fn explain(
    masker: &Masker,
    policy: &Policy,
    private: &PrivateDirs,
    path: &Path,
    reader: Reader,
) -> Explanation {
    let mut stat = present(masker.tree().stat(path)).ok().flatten();
    let private = private.rule(path, stat.as_ref());
    let by_name = |is_dir| masker.protected.policy().paths.verdict(path, is_dir);
    let mut verdict =
        stat.map_or_else(|| masker.protected.verdict(path, false), |stat| masker.protected.verdict_of(path, &stat));
    if stat.is_none() || (reader == Reader::Agent && verdict.cover == Cover::Hidden) {
        stat = None;
        verdict = [by_name(true), by_name(false)].into_iter().max_by_key(|verdict| verdict.cover).unwrap_or_default();
    }
    let place = |rule: &Arc<Rule>| format!("`{}` ({})", shown(&rule.pattern), rule.source);
    let (mut spans, mut withheld_by) = (BTreeMap::new(), None);
    let (mut rule, mut is_whole) = (verdict.rule.clone(), false);
    let (name, meaning) = match verdict.cover {
        _ if private.is_some() => {
            (rule, verdict.read_only) = (private, None);
            ("private", "The agent has a directory of its own here, kept in the state directory. The real one is neither read nor written.".into())
        }
        Cover::Hidden => ("hidden", "It is not listed, and cannot be read or created.".into()),
        _ if is_git_path(path) && policy.git.mode == Mode::Hidden => {
            ("hidden", "The policy has [git] mode = \"hidden\".".into())
        }
        _ if is_git_path(path) => {
            ("shadowed", "The real .git is never shown. Git works on a copy of it without secrets.".into())
        }
        Cover::Emptied => {
            let shown = masker.policy().shows_content(path).then(|| masked_parts(masker, path)).flatten();
            let starts = match &shown {
                None => "empty".into(),
                Some(parts) if parts.is_empty() => "as it really is".into(),
                Some(parts) => format!("with placeholders for {}", parts.join(", ")),
            };
            is_whole = shown.is_some_and(|parts| parts.is_empty());
            let edits = "Edits go to a private copy; the real file changes only through `veilfs review`.";
            (if verdict.in_baseline { "baseline" } else { "emptied" }, format!("It starts {starts}. {edits}"))
        }
        Cover::Visible if verdict.unscanned.is_some() => {
            rule.clone_from(&verdict.unscanned);
            ("unscanned", "It is shown as it is, secrets and all.".into())
        }
        Cover::Visible if !masker.masks() => ("unscanned", "Masking is off, so it is shown as it is.".into()),
        Cover::Visible => match stat.filter(|stat| stat.is_file()).map(|_| judged(masker, path, reader)) {
            Some(Err(fault)) => ("unreadable", format!("It cannot be scanned, so it is not shown: {fault}.")),
            Some(Ok(Judged { withheld: Some(withheld), .. })) => {
                withheld_by = Some(shown(&*withheld.rule));
                ("withheld", format!("It cannot be opened, because {withheld}."))
            }
            Some(Ok(judged)) if !judged.spans.is_empty() => {
                judged.spans.iter().for_each(|span| *spans.entry(shown(&*span.rule)).or_default() += 1);
                ("masked", "Each secret reads as a placeholder. Leave one intact in this file, and saving keeps the real value.".into())
            }
            Some(Ok(judged)) => match judged.unopened {
                Some(format) => (
                    "visible",
                    format!("It is shown as it is. It is or holds {format} data, which veilfs does not look into."),
                ),
                None if masker.known.engine().has_baseline_for(path) => {
                    ("visible", "It is shown as it is, since the baseline has accepted its findings.".into())
                }
                None => ("visible", "No secret is found in it.".into()),
            },
            None if stat.is_none() => ("visible", "Nothing is there now.".into()),
            None => ("visible", String::new()),
        },
    };
    let kept_back = match name {
        "masked" => Some(Verdict::Masked),
        "withheld" => Some(Verdict::Withheld),
        "hidden" | "emptied" | "baseline" if !is_whole && !is_git_path(path) => {
            Some(Verdict::of_covered(policy, path, &verdict))
        }
        _ => None,
    };
    Explanation {
        advice: advice::steps(&masker.policy(), kept_back.as_slice(), detect::is_env_file(path)),
        path: shown(if path.as_os_str().is_empty() { Path::new(".") } else { path }),
        verdict: name,
        rule: rule.as_ref().map(|rule| shown(&rule.pattern)).or(withheld_by).or_else(|| spans.keys().next().cloned()),
        source: rule.map(|rule| rule.source.clone()),
        read_only: verdict.read_only.as_ref().map(place),
        spans,
        meaning,
    }
}

/// Names what is masked in an emptied file that starts with its content. The names are those that the view shows.
fn masked_parts(masker: &Masker, path: &Path) -> Option<Vec<String>> {
    let real = crate::secret::Secret::new(masker.tree().read(path, MAX_SHOWN).ok()?);
    let (spans, mut view) = (masker.known.engine().protected_spans(path, real.expose()), real.expose().to_vec());
    detect::apply(&spans, &mut view);
    let is_masked = |item: &dotenv::Item| spans.iter().any(|span| item.range.contains(&(span.start as usize)));
    let (named, others): (Vec<_>, Vec<_>) =
        dotenv::parse(&view).into_iter().filter(is_masked).partition(|item| item.key.is_some());
    let rest = if detect::is_env_file(path) { "its comments" } else { "all of it" };
    Some(named.into_iter().filter_map(|item| item.key).chain(others.first().map(|_| rest.into())).collect())
}

/// What a scan has found in a visible file.
struct Judged {
    file: File,
    spans: Vec<Span>,
    /// Why it is withheld, be that for its own sake or a SQLite companion's.
    withheld: Option<Withheld>,
    unopened: Option<&'static str>,
}

fn judged(masker: &Masker, path: &Path, reader: Reader) -> Answer<Judged> {
    let mut judged = scanned(masker, path, reader)?;
    let of_other = |other: PathBuf| {
        let withheld = scanned(masker, &other, reader).ok()?.withheld;
        withheld.filter(|withheld| withheld.is_database).map(|withheld| withheld.of_companion(&other))
    };
    let withheld = judged.withheld.or_else(|| container::family_of(path).filter(|it| it != path).find_map(of_other));
    // The cause and the rule name what is inside, such as an entry or a table.
    judged.withheld = withheld.map(|withheld| match reader {
        Reader::User => withheld,
        Reader::Agent => Withheld::new("container", "it holds a secret, or cannot be checked for one"),
    });
    Ok(judged)
}

fn scanned(masker: &Masker, path: &Path, reader: Reader) -> Answer<Judged> {
    let file = masker.tree().file(path, OFlags::RDONLY)?;
    let open = OpenFile { masker, path, fd: &file, scanned: true, wait: Wait::AsNeeded };
    let (before, mut mask) = (open.stat()?, FileMask::default());
    mask.refresh(&open, &before)?;
    let mut spans = mask.spans().to_vec();
    if reader == Reader::Agent && !spans.is_empty() && open.stat()?.stamp() != before.stamp() {
        // The agent may have written a guess at a password during the scan, and must not learn whether it was right.
        spans.retain(|span| span.strong);
    }
    Ok(Judged { spans, withheld: mask.withheld().cloned(), unopened: mask.unopened(), file })
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.verdict)?;
        if let (Some(rule), Some(source)) = (&self.rule, &self.source) {
            write!(f, "\n  rule: `{rule}` ({source})")?;
        }
        for (rule, spans) in &self.spans {
            write!(f, "\n  rule: {rule} ({})", count(*spans, "span"))?;
        }
        if let Some(rule) = &self.read_only {
            write!(f, "\n  read-only: {rule}")?;
        }
        if !self.meaning.is_empty() {
            write!(f, "\n  {}", self.meaning)?;
        }
        if !self.advice.is_empty() {
            write!(f, "\n  {ADVICE}")?;
        }
        self.advice.iter().try_for_each(|step| write!(f, "\n    - {step}"))
    }
}
