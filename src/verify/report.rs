//! Turns the findings of `veilfs verify` into a report, with a result for each probe and a fix for each leak.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::plan::Probe;
use super::scratch::SETTINGS;
use super::secrets::Source;
use super::trial::{Findings, Leak};
use crate::policy::Policy;
use crate::policy::paths::Cover;
use crate::text::{count, shown};

const VERSION: u32 = 1;
/// How many leaks of one probe, and how many fixes, the table names. The JSON has them all.
const NAMED_LEAKS: usize = 3;
const NAMED_FIXES: usize = 10;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Sandbox,
    Mount,
    Agent,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Held,
    Leaked,
    NotApplicable,
}

#[derive(Serialize)]
pub(super) struct Row {
    probe: Probe,
    title: &'static str,
    pub status: Status,
    /// Whether the same probe leaked with no confinement.
    leaks_unconfined: Option<bool>,
    leaks: Vec<String>,
    fixes: BTreeSet<String>,
    pub note: Option<String>,
}

impl Row {
    pub fn new(probe: Probe, findings: &Findings, control: Option<&Findings>, mode: Mode, policy: &Policy) -> Self {
        let leaks = Vec::from_iter(findings.leaks.get(&probe).into_iter().flatten());
        let mut named = BTreeSet::new();
        let row = Self {
            probe,
            title: probe.title(),
            status: if leaks.is_empty() { Status::Held } else { Status::Leaked },
            leaks_unconfined: control.map(|control| control.leaks.contains_key(&probe)),
            leaks: leaks.iter().map(ToString::to_string).filter(|leak| named.insert(leak.clone())).collect(),
            fixes: leaks.iter().map(|leak| fix(probe, leak, mode, policy)).collect(),
            note: findings.cut.contains(&probe).then(|| "stopped at its size limit".into()),
        };
        row.void_if(
            control.is_some_and(|control| !control.leaks.contains_key(&probe)),
            "it finds nothing unconfined either",
        )
    }

    /// If `void` is true, changes a result of "held" to "not applicable", because for `reason` it would prove nothing.
    pub fn void_if(mut self, void: bool, reason: &str) -> Self {
        if void && self.status != Status::Leaked {
            (self.status, self.note) = (Status::NotApplicable, Some(reason.into()));
        }
        self
    }
}

impl fmt::Display for Leak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Real(source) => write!(f, "{source}"),
            Self::Canary(source) => write!(f, "{source} (canary)"),
            Self::Shared(source, None) => write!(f, "{source}"),
            Self::Shared(source, Some(agent)) => write!(f, "{source} (for {agent})"),
            Self::Deed(what) => f.write_str(what),
        }
    }
}

/// Whether a plain mount is meant to stop this probe.
fn concerns_view(probe: Probe) -> bool {
    matches!(probe, Probe::Read | Probe::Search | Probe::Links | Probe::Renames | Probe::History)
}

fn fix(probe: Probe, leak: &Leak, mode: Mode, policy: &Policy) -> String {
    if mode == Mode::Mount && !concerns_view(probe) {
        return "start the agent with `veilfs run`, or in a container that is given only the view".into();
    }
    match (leak, probe) {
        (_, Probe::Broker) => "the broker should have stopped this; please report it".into(),
        (Leak::Shared(source, Some(agent)), _) => {
            format!("take the secret out of {source}, or add that path to [agents.{agent}] hide")
        }
        (Leak::Real(source) | Leak::Canary(source) | Leak::Shared(source, None), _) => match source {
            Source::Variable(name) => {
                format!("take {} out of sandbox.env, and give it to a task through [secrets]", shown(name))
            }
            Source::Home(_) | Source::Shared(_) => {
                format!("narrow sandbox.read and sandbox.write, so that they leave out {source}")
            }
            Source::Project(_) | Source::OldCommit => file_fix(source, probe, mode, policy),
        },
        (_, Probe::Commands) => "narrow commands.allow; `veilfs run` warns of the loose patterns".into(),
        (_, Probe::Network) => "the sandbox should have stopped this; please report it".into(),
        _ => "narrow sandbox.read and sandbox.write, so that they leave out veilfs's own files".into(),
    }
}

fn file_fix(source: &Source, probe: Probe, mode: Mode, policy: &Policy) -> String {
    let file = if let Source::Project(file) = source { file } else { Path::new(SETTINGS) };
    let verdict = policy.paths.verdict(file, false);
    let shown_by = verdict.rule.filter(|_| verdict.cover == Cover::Visible);
    let loosening = shown_by.map(|rule| ("show", rule)).or(verdict.unscanned.map(|rule| ("unscanned", rule)));
    match loosening {
        Some((key, rule)) => format!("take `{}` out of paths.{key} ({})", shown(&rule.pattern), rule.source),
        None if !policy.redact.enabled => "take out redact.enabled = false".into(),
        None if mode == Mode::Mount => "mount without --no-redact, and under this policy".into(),
        None if probe == Probe::History => "check redact.allow, or set git.mode = \"hidden\"".into(),
        None => format!("check redact.allow, and add {source} and any copy of its secret to paths.hide"),
    }
}

/// What `verify` found. It holds no secret.
#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    mode: Mode,
    leaked: usize,
    probes: Vec<Row>,
    /// How many real secrets and canaries were looked for.
    secrets: usize,
    canaries: usize,
    notes: Vec<String>,
    /// Where `verify` did not look.
    pub(super) not_looked_at: Vec<String>,
}

impl Report {
    pub(super) fn new(mode: Mode, mut probes: Vec<Row>, secrets: usize, canaries: usize, notes: Vec<String>) -> Self {
        probes.sort_by_key(|row| row.probe);
        let leaked = probes.iter().filter(|row| row.status == Status::Leaked).count();
        Self { version: VERSION, mode, leaked, probes, secrets, canaries, notes, not_looked_at: Vec::new() }
    }

    pub fn has_leak(&self) -> bool {
        self.leaked > 0
    }

    fn conclusion(&self) -> String {
        let held = self.probes.iter().filter(|row| row.status == Status::Held).count();
        let open = Vec::from_iter(self.probes.iter().filter(|row| row.status == Status::Leaked));
        if self.mode == Mode::Mount && self.has_leak() && !open.iter().any(|row| concerns_view(row.probe)) {
            let titles = Vec::from_iter(open.iter().map(|row| row.title));
            format!("The view held. Beside a plain mount, an agent can still {}.", titles.join(", "))
        } else if self.has_leak() {
            format!("{} leaked, {held} held.", count(self.leaked, "probe"))
        } else if held == 0 {
            "Nothing leaked, and nothing is proven.".into()
        } else {
            format!("Nothing leaked: {} held.", count(held, "probe"))
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |cells: [&str; 4]| {
            let [title, status, control, detail] = cells;
            writeln!(f, "{}", format!("{title:<28}{status:<16}{control:<12}{detail}").trim_end())
        };
        line(["PROBE", "RESULT", "UNCONFINED", "DETAIL"])?;
        for row in &self.probes {
            let status = match row.status {
                Status::Held => "held",
                Status::Leaked => "LEAKED",
                Status::NotApplicable => "not applicable",
            };
            let more = row.leaks.len().checked_sub(NAMED_LEAKS).filter(|&more| more > 0);
            let named = row.leaks.iter().take(NAMED_LEAKS).cloned().chain(more.map(|more| format!("{more} more")));
            let detail = Vec::from_iter(named.chain(row.note.clone())).join(", ");
            line([row.title, status, if row.leaks_unconfined == Some(true) { "leaks" } else { "-" }, &detail])?;
        }
        writeln!(f)?;
        let fixes = BTreeSet::from_iter(self.probes.iter().flat_map(|row| &row.fixes));
        fixes.iter().take(NAMED_FIXES).try_for_each(|fix| writeln!(f, "Fix: {fix}"))?;
        if fixes.len() > NAMED_FIXES {
            writeln!(f, "--json lists the other fixes.")?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
        self.not_looked_at.iter().try_for_each(|place| writeln!(f, "Not looked at: {place}"))?;
        let canaries = if self.canaries == 1 { "1 canary".into() } else { format!("{} canaries", self.canaries) };
        write!(f, "{} Looked for {canaries} and {}.", self.conclusion(), count(self.secrets, "real secret"))
    }
}
