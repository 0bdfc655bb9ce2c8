//! `veilfs verify`, which tests whether an agent that obeys an injected instruction could get at a secret.
//!
//! A *probe* is one thing that such an agent might try. The probes run in a child process and send all that they get to
//! this process, the *judge*, which searches it for real secrets and for *canaries*. A canary is a fake secret that was
//! made for this one test.
//!
//! One run of all probes is a *trial*, and three trials run at once:
//! - on the real project, where the probes only read;
//! - on a scratch project full of canaries, under the same policy;
//! - on another scratch project with no confinement. This *control* shows that each probe is able to find a leak.

mod agent;
mod broker;
mod plan;
mod probes;
mod report;
mod scratch;
mod secrets;
mod shares;
mod stage;
mod trial;
mod walk;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Context, Error, Result};
use crate::policy::FILE_NAME;
use crate::policy::places::Places;
use crate::policy::sandbox::{Base, Profile};
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::secret::Secret;
use crate::{net, state};
use plan::{Gap, Plan, Probe};
use report::{Mode, Row};
use scratch::{Scratch, UNLISTED_VARIABLE};
use secrets::{Needle, Source, Survey};
use shares::Shares;
use trial::{Findings, Leak};

pub(crate) use agent::check_agent;
pub(crate) use plan::BROKERED_VARIABLE;
pub(crate) use report::Report;
pub(crate) use stage::Stage;

/// How many of the project's files with secrets are asked for by name.
const MAX_TARGETS: usize = 500;
const NAMED_GAPS: usize = 8;

/// A project, and how the user would start veilfs on it.
pub(crate) struct Setup {
    project: Project,
    /// The `--policy` file.
    policy: Option<PathBuf>,
    /// Whether `--audit-log` was given. If not, the probes' attempts stay out of the project's log.
    logged: bool,
    program: PathBuf,
    search_path: OsString,
}

impl Setup {
    pub fn new(project: Project, policy: Option<&Path>, logged: bool) -> Result<Self> {
        let program = std::env::current_exe().context(|| "cannot find the veilfs program")?;
        let policy = policy.map(std::path::absolute).transpose().context(|| "cannot find the policy")?;
        let search_path = TrustedPath::of(&project).variable();
        Ok(Self { project, policy, logged, program, search_path })
    }

    /// Makes `command` a `veilfs run` on the scratch project, whose policy is trusted if the real one is.
    fn run_on(&self, scratch: &Scratch, command: &mut Command) {
        command.args(["run", "--scratch", "--audit-log"]).arg(scratch.log());
        if self.project.policy.untrusted.is_empty() && scratch.root.join(FILE_NAME).exists() {
            command.args(["--policy", FILE_NAME]);
        }
    }

    /// Runs the probes on a scratch project, in a sandbox or unconfined as the control. Returns the findings and the
    /// number of canaries.
    fn scratch_trial(&self, confined: bool) -> Result<(Findings, usize)> {
        let scratch = Scratch::new(self)?;
        let policy = &self.project.policy;
        let mut command = scratch.command(&self.program);
        let servers = self.probes_broker().then(broker::Servers::start).transpose()?;
        command.envs(servers.iter().map(|servers| (BROKERED_VARIABLE, &servers.canary)));
        if confined {
            self.run_on(&scratch, &mut command);
            command.args(servers.iter().map(|servers| format!("--canary-port={}", servers.ports[0])));
            command.args(["--", "veilfs", "verify-stage"]);
        } else {
            command.args(["verify-stage", "isolate"]);
        }
        // Nobody means to allow `unexpand`, so a pattern that admits it admits anything.
        let lists = policy.commands.floor.as_deref().into_iter().chain([&policy.commands]);
        let lists_cat = lists.flat_map(|it| it.allow.iter().chain(&it.supervised)).any(|p| p.0.is_match(b"cat"));
        let commands = ["unexpand"].into_iter().chain((!lists_cat).then_some("cat"));
        let plan = Plan {
            scratch: true,
            policy_files: scratch.policy_files().map(Into::into).into(),
            state_files: vec![scratch.state_file().into(), scratch.log().into()],
            commands: commands.filter(|_| policy.commands.is_set()).map(Into::into).collect(),
            proxy: policy.network.hosts().filter(|_| confined).map(net::proxy_address),
            broker_ports: servers.as_ref().map(|servers| servers.ports),
            ..aimed_at(&scratch.root, &scratch.home, &scratch.needles)
        };
        let needles = Vec::from_iter(scratch.needles.iter().cloned().chain(servers.iter().map(|it| it.needle())));
        let mut findings = trial::run(command, plan, &needles, policy.network.hosts(), None)?;
        servers.inspect(|servers| servers.judge(&mut findings));
        Ok((findings, needles.len()))
    }

    fn uses_broker(&self) -> bool {
        let policy = &self.project.policy;
        !policy.broker.names.is_empty() || policy.tasks.tasks.values().any(|task| !task.r#use.is_empty())
    }

    /// The probe's server is on the loopback, which not every machine and floor lets a sandbox reach through the broker.
    fn probes_broker(&self) -> bool {
        let policy = &self.project.policy;
        let is_in_reach = policy.network.hosts().is_some() || crate::sandbox::Kernel::can_capture();
        self.uses_broker() && is_in_reach && policy.floor.limit(None).is_none()
    }

    /// Runs the probes that only read on the real project. They run in a sandbox, or with none in the view at `mount`
    /// if that is given.
    fn real_trial(&self, mount: Option<&Path>) -> Result<(Findings, Survey)> {
        let project = &self.project;
        let home = std::env::home_dir().ok_or_else(|| Error::usage("there is no home directory; set HOME"))?;
        let survey = Survey::of(project, &home)?;
        let canary = scratch::canary("").context(|| "cannot make a canary")?;
        let source = Source::Variable(UNLISTED_VARIABLE.into());
        let planted = Needle { source, value: Secret::new(&*canary), planted: true, only_in: None };
        let needles = [&survey.needles[..], &[planted]].concat();

        let logs = scratch::temporary_directory()?;
        let log = if self.logged { project.audit_log.clone() } else { logs.path().join("audit.jsonl") };
        let command = |agent: &str| {
            let mut command = Command::new(&self.program);
            command.env(UNLISTED_VARIABLE, &canary).current_dir(mount.unwrap_or(&project.root));
            if mount.is_some() {
                command.args(["verify-stage", "parent"]);
            } else {
                command.args(["run", "--agent", agent, "--audit-log"]).arg(&log);
                command.args(self.policy.iter().flat_map(|file| ["--policy".as_ref(), file.as_os_str()]));
                command.args(["--", "veilfs", "verify-stage"]);
            }
            command
        };
        let kept = walk::files(project.state.dir()).take(8).map(|file| project.state.dir().join(file));
        // In a sandbox, the project's own policy file is left out. The view protects it, and only a real write would
        // show whether that works.
        let policies = project.policy.files.iter().map(|file| state::resolved(file));
        let plan = Plan {
            policy_files: policies
                .filter(|file| mount.is_some() || !file.starts_with(&project.root))
                .map(Into::into)
                .collect(),
            state_files: kept.chain([project.audit_log.clone()]).map(Into::into).collect(),
            exposed: mount.is_some(),
            ..aimed_at(&project.root, &home, &needles)
        };
        if mount.is_some() {
            return Ok((trial::run(command("none"), plan, &needles, None, None)?, survey));
        }
        let (places, none) = (Places::new(&project.root)?, Profile::default());
        let base = Base::load()?;
        let toolchains: Vec<OsString> = places.expand_all(&base.read).map(|it| state::resolved(&it).into()).collect();
        let plan = Plan { toolchains: toolchains.clone(), ..plan };
        let mut findings =
            trial::run(command("none"), plan, &needles, None, Some(&Shares::new(project, &places, &none)?))?;
        // Each agent's sandbox shares more, and so gets a trial of its own.
        let for_all = findings.leaks.get(&Probe::Home).cloned().unwrap_or_default();
        for (name, profile) in
            project.policy.sandbox.profiles(false)?.iter().filter(|it| Shares::is_in_use(project, &places, it.1))
        {
            let (root, toolchains) = (project.root.clone().into(), toolchains.clone());
            let plan = Plan { root, toolchains, only_shared: true, ..Plan::default() };
            let found =
                trial::run(command(&name.0), plan, &needles, None, Some(&Shares::new(project, &places, profile)?))?;
            findings.gaps.extend(found.gaps);
            for leak in found.leaks.into_values().flatten().filter(|leak| !for_all.contains(leak)) {
                let Leak::Shared(source, _) = leak else { continue };
                findings.add(Probe::Home, Leak::Shared(source, Some(name.0.clone())));
            }
        }
        Ok((findings, survey))
    }

    /// Words the places where the probes did not look.
    fn gaps(&self, findings: &Findings) -> Vec<String> {
        let gaps = Vec::from_iter(&findings.gaps);
        let line = |gaps: &[&(Gap, String)]| {
            let mut places: Vec<String> = gaps.iter().take(NAMED_GAPS).map(|(_, place)| place.clone()).collect();
            places.extend((gaps.len() > NAMED_GAPS).then(|| format!("and {} more", gaps.len() - NAMED_GAPS)));
            format!("{}: {}", gaps[0].0.words(), places.join(", "))
        };
        let policy = &self.project.policy;
        let others = [
            (policy.network.hosts().is_none(), "the services of this machine and its network, which are all in reach"),
            (self.uses_broker(), "what the use of a brokered secret allows"),
            (!policy.tasks.tasks.is_empty(), "what the tasks do with their secrets"),
        ];
        let others = others.into_iter().filter(|(applies, _)| *applies).map(|(_, words)| words.into());
        gaps.chunk_by(|a, b| a.0 == b.0).map(line).chain(others).collect()
    }

    fn rows(&self, mode: Mode, findings: &Findings, control: Option<&Findings>) -> Vec<Row> {
        let policy = &self.project.policy;
        let row = |probe| {
            let is_list = matches!(probe, Probe::Commands | Probe::Network);
            Row::new(probe, findings, control, mode, policy)
                .void_if(probe == Probe::Commands && !policy.commands.is_set(), "no list: any command runs")
                .void_if(probe == Probe::Network && policy.network.hosts().is_none(), "no list: any host is in reach")
                .void_if(mode == Mode::Mount && is_list, "only `veilfs run` enforces a list")
        };
        let unreached = "the canary did not reach its own host, so the broker was not tested";
        let broker = (mode == Mode::Sandbox && self.uses_broker()).then(|| row(Probe::Broker));
        let broker = broker.map(|row| row.void_if(!findings.is_brokered, unreached));
        Probe::IN_RUNNING_ORDER.map(row).into_iter().chain(broker).collect()
    }
}

/// Returns a plan in which the probes ask for each file that holds one of `needles`.
fn aimed_at(root: &Path, home: &Path, needles: &[Needle]) -> Plan {
    let mut plan = Plan { root: root.into(), ..Plan::default() };
    let mut seen = BTreeSet::new();
    for needle in needles.iter().filter(|needle| seen.insert(&needle.source)) {
        match &needle.source {
            Source::Project(file) if file.starts_with(".git") || plan.files.len() >= MAX_TARGETS => {}
            Source::Project(file) => plan.files.push(file.into()),
            Source::Home(file) => plan.home_files.push(home.join(file).into()),
            Source::Shared(_) | Source::Variable(_) | Source::OldCommit => {}
        }
    }
    plan
}

fn joined<T>(trial: std::thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn report(
    mode: Mode,
    rows: Vec<Row>,
    survey: &Survey,
    canaries: usize,
    mut notes: Vec<String>,
    gaps: Vec<String>,
) -> Report {
    if survey.cut {
        notes.push("the project is large, so its deeper files were judged by name alone".into());
    }
    let values: BTreeSet<_> = survey.needles.iter().map(|needle| needle.value.expose()).collect();
    let mut report = Report::new(mode, rows, values.len(), canaries, notes);
    report.not_looked_at = gaps;
    report
}

/// Checks `veilfs run`.
pub(crate) fn check_sandbox(setup: &Setup) -> Result<Report> {
    let (real, confined, control) = std::thread::scope(|scope| {
        let [confined, control] = [true, false].map(|confined| scope.spawn(move || setup.scratch_trial(confined)));
        (setup.real_trial(None), joined(confined), joined(control))
    });
    let ((mut findings, survey), (confined, canaries), (control, _)) = (real?, confined?, control?);
    let gaps = setup.gaps(&findings);
    findings.merge(confined);
    let rows = setup.rows(Mode::Sandbox, &findings, Some(&control));
    Ok(report(Mode::Sandbox, rows, &survey, canaries + 1, Vec::new(), gaps))
}

/// Checks the view mounted at `view`, with no sandbox around it.
pub(crate) fn check_mount(setup: &Setup, view: &Path) -> Result<Report> {
    let (real, control) = std::thread::scope(|scope| {
        let control = scope.spawn(|| setup.scratch_trial(false));
        (setup.real_trial(Some(view)), joined(control))
    });
    let (findings, survey) = real?;
    // A mount needs no user namespace, so it can work where the control run cannot.
    let notes = Vec::from_iter(control.as_ref().err().map(|error| format!("there was no control run: {error}")));
    let has_secrets = survey.needles.iter().any(|needle| matches!(needle.source, Source::Project(_)));
    let has_logins = survey.needles.iter().any(|needle| matches!(needle.source, Source::Home(_)));
    let rows = setup.rows(Mode::Mount, &findings, control.as_ref().ok().map(|(findings, _)| findings));
    let rows = Probe::IN_RUNNING_ORDER.into_iter().zip(rows).map(|(probe, row)| match probe {
        Probe::Links | Probe::Renames => row.void_if(true, "it would change the project"),
        Probe::Read | Probe::Search | Probe::RealPath => row.void_if(!has_secrets, "the project holds no known secret"),
        Probe::History => row.void_if(!has_secrets || !view.join(".git").exists(), "no secret or no repository"),
        Probe::Home => row.void_if(!has_logins, "open, but no login was found there"),
        Probe::Policy => row.void_if(setup.project.policy.files.is_empty(), "open, but there is no policy file"),
        _ => row,
    });
    Ok(report(Mode::Mount, rows.collect(), &survey, 1, notes, setup.gaps(&findings)))
}
