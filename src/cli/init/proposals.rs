//! The proposals that `veilfs init` makes. Each kind is one function in [`KINDS`].

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::offers::{self, Offer};
use super::tasks;
use crate::backing::Tree;
use crate::baseline::{self, Finding, Group, Standing};
use crate::detect::{self, Accepted, Engine};
use crate::error::{Context, Result};
use crate::mask::{self, MAX_SHOWN};
use crate::policy::paths::Cover;
use crate::project::Project;
use crate::secret::Secret;
use crate::text::{count, shown, shown_bytes};

pub(super) const KEYS_MODE: &str =
    r#"env_files = "keys"                    # keep names and harmless values such as PORT=3000 (trust)"#;

/// A longer list is cut.
const MAX_LINES: usize = 15;

type Kind = for<'a> fn(&'a Survey) -> Result<Option<Proposal<'a>>>;

/// The kinds of proposal, in the order in which they are made. Each has the policy key that a floor can forbid.
const KINDS: &[(&str, Kind)] = &[
    ("paths.hide", hide),
    ("redact.env_files", keys_mode),
    ("baseline", accept_fixtures),
    ("broker.use", broker),
    ("tasks", tasks),
];

/// What taking a proposal does. It decides which flag takes it, and what Enter answers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    /// There is something to say, but nothing to take.
    Nothing,
    Tightens,
    /// It shows the agent what is very likely no secret.
    Loosens,
    /// It lets code that the agent can edit have real secrets.
    GivesSecrets,
}

pub(super) struct Proposal<'a> {
    /// What the user is shown. It holds no secret, and is safe on a terminal.
    pub lines: Vec<String>,
    pub question: String,
    pub effect: Effect,
    /// Entries for the policy, each with its section. An entry is one line, or a list with an item on each line.
    pub policy: Vec<(&'static str, String)>,
    /// Findings for the baseline.
    pub accepts: Vec<&'a Finding>,
}

impl Proposal<'_> {
    pub fn new(effect: Effect, lines: Vec<String>, question: impl Into<String>) -> Self {
        Self { lines, question: question.into(), effect, policy: Vec::new(), accepts: Vec::new() }
    }
}

/// What the proposals are made from.
pub(super) struct Survey {
    pub project: Project,
    pub tree: Tree,
    /// The engine as it would be with the proposed baseline.
    pub engine: Engine,
    pub findings: Vec<Finding>,
    /// The emptied env files with their real content, those nearest to the top first.
    pub env_files: Vec<(PathBuf, Secret)>,
}

fn looks_harmless(finding: &&Finding) -> bool {
    finding.standing == Standing::Open && finding.group != Group::MayBeReal
}

impl Survey {
    pub fn of(project: Project) -> Result<Self> {
        let tree = Tree::at(&project.root).context(|| format!("cannot open the project {}", shown(&project.root)))?;
        let findings = baseline::collect(&project)
            .inspect_err(|error| tracing::warn!("no baseline is proposed: {error}"))
            .unwrap_or_default();
        let (mut trial, mut accepted) = (project.clone(), Accepted::clone(&project.policy.redact.baseline));
        baseline::add(&mut accepted, findings.iter().filter(looks_harmless));
        trial.policy.set_baseline(accepted);
        let engine = mask::engine_for(&trial)?;
        let covered = mask::survey(&project, &engine)?.into_iter();
        let emptied = covered.filter(|(path, verdict)| verdict.cover == Cover::Emptied && detect::is_env_file(path));
        let read =
            |(path, _): (PathBuf, _)| tree.read(&path, MAX_SHOWN).ok().map(|content| (path, Secret::new(content)));
        let mut env_files: Vec<_> = emptied.filter_map(read).collect();
        env_files.sort_by_key(|(path, _)| path.iter().count());
        Ok(Self { project, tree, engine, findings, env_files })
    }

    /// The env files of which something stays masked even with the proposed baseline.
    pub fn secret_env_files(&self) -> impl Iterator<Item = &(PathBuf, Secret)> {
        self.env_files.iter().filter(|(path, content)| !self.engine.protected_spans(path, content.expose()).is_empty())
    }

    /// A path or a command, masked and safe on a terminal.
    pub fn shown(&self, text: impl AsRef<Path>) -> String {
        crate::explain::report::shown_path(&self.engine, text.as_ref())
    }
}

pub(super) fn all(survey: &Survey) -> Result<Vec<Proposal<'_>>> {
    let open = KINDS.iter().filter(|(key, _)| !survey.project.policy.floor.closes(key));
    open.filter_map(|(_, kind)| kind(survey).transpose()).collect()
}

fn cut(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > MAX_LINES + 1 {
        let more = lines.split_off(MAX_LINES).len();
        lines.push(format!("  and {more} more"));
    }
    lines
}

fn hide(survey: &Survey) -> Result<Option<Proposal<'_>>> {
    let offers = offers::collect(&survey.project.root)?;
    let usable: Vec<&Offer> =
        offers.iter().filter(|offer| !matches!(offer.standing, offers::Standing::LeftOut(_))).collect();
    let effect = if usable.is_empty() { Effect::Nothing } else { Effect::Tightens };
    let question = format!("Hide {} from agents?", count(usable.len(), "pattern"));
    let mut proposal = Proposal::new(effect, offers::preview(&offers), question);
    if !usable.is_empty() {
        let items =
            usable.iter().map(|offer| format!("  {}, # from {}\n", toml::Value::from(&*offer.pattern), offer.source));
        proposal.policy.push(("paths", format!("hide = [\n{}]", String::from_iter(items))));
    }
    Ok((!offers.is_empty()).then_some(proposal))
}

fn keys_mode(survey: &Survey) -> Result<Option<Proposal<'_>>> {
    let is_wanted = |(path, _): &&(PathBuf, Secret)| !survey.engine.has_baseline_for(path);
    let has_template = || {
        ["example", "sample", "template"].iter().any(|it| survey.tree.stat(Path::new(&format!(".env.{it}"))).is_ok())
    };
    let files: Vec<_> = survey.env_files.iter().filter(is_wanted).collect();
    if survey.project.policy.redact.env_keys || survey.env_files.is_empty() && !has_template() {
        return Ok(None);
    }
    let mut lines = vec![
        "Env files are empty for an agent, so an app that needs them does not start. In keys mode they keep their"
            .into(),
        "names and harmless values, and each other value becomes a placeholder of the same shape.".into(),
    ];
    for (path, content) in files.iter().take(3) {
        let mut view = content.expose().to_vec();
        detect::apply(&survey.engine.protected_spans(path, content.expose()), &mut view);
        let entries = view.lines().map(<[u8]>::trim_ascii).filter(|line| !line.is_empty() && !line.starts_with(b"#"));
        lines.push(format!("{} would read:", survey.shown(path)));
        // Every entry is listed, since the user must be able to check each value that stays.
        lines.extend(entries.map(|line| format!("  {}", shown_bytes(&line[..line.len().min(110)]))));
    }
    lines.extend((files.len() > 3).then(|| format!("The same goes for {}.", count(files.len() - 3, "more file"))));
    let policy = vec![("redact", KEYS_MODE.into())];
    Ok(Some(Proposal { policy, ..Proposal::new(Effect::Loosens, lines, "Use keys mode?") }))
}

fn accept_fixtures(survey: &Survey) -> Result<Option<Proposal<'_>>> {
    let accepts: Vec<&Finding> = survey.findings.iter().filter(looks_harmless).collect();
    let mut lines = vec![
        "These committed findings look like test data or defaults. Tests that need them fail while they are masked."
            .into(),
    ];
    lines.extend(cut(baseline::rows(&accepts)));
    let question = format!("Let agents read {}?", baseline::amount(&accepts));
    Ok((!accepts.is_empty()).then(|| Proposal { accepts, ..Proposal::new(Effect::Loosens, lines, question) }))
}

fn broker(survey: &Survey) -> Result<Option<Proposal<'_>>> {
    let file = survey.env_files.iter().find(|(path, _)| path == Path::new(".env"));
    let secrets = file.map(|(_, content)| super::broker::find(content, &survey.project)).unwrap_or_default();
    let mut lines = vec![
        "With the broker, programs can use these keys of .env while they see only placeholders. An agent cannot take"
            .into(),
        "such a key away, but can do whatever it allows.".into(),
    ];
    lines.extend(secrets.iter().map(|secret| format!("  {}", survey.shown(secret.to_string()))));
    let live = secrets.iter().filter(|secret| secret.is_live == Some(true));
    let live = Vec::from_iter(live.map(|secret| secret.name.as_str())).join(", ");
    lines.extend((!live.is_empty()).then(|| format!("A live key acts on real money and data: {live}.")));
    let items = String::from_iter(secrets.iter().map(|secret| format!("  \"{}\",\n", secret.name)));
    let policy = vec![("broker", format!("use = [                               # (trust)\n{items}]"))];
    let question = format!("Let agents use {}?", count(secrets.len(), "key"));
    Ok((!secrets.is_empty()).then(|| Proposal { policy, ..Proposal::new(Effect::GivesSecrets, lines, question) }))
}

fn tasks(survey: &Survey) -> Result<Option<Proposal<'_>>> {
    let env_files: Vec<&Path> = survey.secret_env_files().map(|(path, _)| path.as_path()).collect();
    let found = tasks::find(&survey.tree, &env_files);
    let mut lines = vec![
        "A task is a command that the agent can start with the real env file, and whose output is masked. Code that"
            .into(),
        "the agent edits could then disclose those values on purpose, so take this only for keys that are not live."
            .into(),
    ];
    let mut policy = Vec::new();
    let width = found.iter().map(|task| task.name.len()).max().unwrap_or(0);
    for task in &found {
        let files = Vec::from_iter(task.env_files.iter().map(|file| survey.shown(file))).join(", ");
        lines.push(format!(
            "  {:width$}  {}  (from {}, with {files})",
            task.name,
            survey.shown(task.command.join(" ")),
            survey.shown(&task.source)
        ));
        for entry in task.entries() {
            if !policy.contains(&entry) {
                policy.push(entry);
            }
        }
    }
    let question = format!("Add {}?", count(found.len(), "task"));
    Ok((!found.is_empty()).then(|| Proposal { policy, ..Proposal::new(Effect::GivesSecrets, lines, question) }))
}
