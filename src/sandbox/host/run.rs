//! Runs an agent in a sandbox for `veilfs run`.
//!
//! This chooses the agent's profile, starts the sandbox and prints what it protects. It then looks after the agent
//! until that ends, and prints what was attempted and what awaits review.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use super::agent::Belongings;
use super::control::Tasks;
use super::launch::Openings;
use super::login::Logins;
use super::{Places, Sandbox, Spec};
use crate::broker::{self, Bound};
use crate::error::{Error, Result};
use crate::messages;
use crate::policy::network::Host;
use crate::policy::sandbox::{Name, Profile};
use crate::project::Project;
use crate::role::Role;
use crate::sandbox::job;
use crate::secret::Secret;
use crate::state::Keeper;
use crate::text::shown;

pub(crate) struct Run<'a> {
    pub agent: Option<&'a str>,
    pub command: Vec<OsString>,
    pub quiet: bool,
    /// The further directories that `--also` names.
    pub also: Vec<PathBuf>,
    /// Values that the view masks in addition to those that it finds itself.
    pub known: Vec<Secret>,
    /// The secrets that the agent may use, besides its own API keys.
    pub brokered: Vec<Bound>,
    pub tasks: Tasks<'a>,
}

pub(crate) fn run(project: &Project, run: Run) -> Result<ExitStatus> {
    let places = Places::new(&project.root)?;
    let (name, profile) =
        choose(project.policy.sandbox.profiles(project.policy.commands.is_set())?, run.agent, &run.command)?.unzip();
    let profile = profile.unwrap_or_default();
    let hosts = project.policy.network.hosts().map(|hosts| [hosts, &profile.hosts].concat());
    let hosts = project.policy.floor.limit(hosts);
    let here = std::env::current_dir().ok().filter(|dir| dir.starts_with(&project.root));
    let brokered = broker::with_agent_keys(run.brokered, project, &profile)?;
    let placeholders = Vec::from_iter(brokered.iter().map(Bound::to_string)).join("; ");
    let spec = Spec {
        role: Role::Agent,
        home: name.as_ref().map_or_else(|| "default".into(), |name| format!("agent-{}", name.0)),
        profile: &profile,
        hosts: hosts.clone(),
        command: run.command,
        directory: here.unwrap_or_else(|| project.root.clone()),
        variables: profile.variables_to_set(),
        known: run.known,
        brokered,
        also: run.also,
    };
    let standard = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
    let sandbox = Sandbox::prepare(project, &places, spec, standard)?;
    let keepers = sandbox.session.views().map(|view| {
        let store = view.masker().store.clone();
        Keeper::start(&view.project().state, move || store.keep())
    });
    let keepers = keepers.collect::<Result<Vec<_>>>()?;
    let belongings = Belongings::bring_in(&sandbox, &profile, &places)?;
    if !run.quiet {
        tracing::info!("{}", sandbox.session.summary());
        for view in sandbox.session.views().skip(1) {
            tracing::info!("also {}: {}", shown(&view.project().root), view.summary());
        }
        tracing::info!("{}", limits(&sandbox.openings, name.as_ref(), hosts.as_deref()));
        if !placeholders.is_empty() {
            tracing::info!("brokered, with placeholders inside: {placeholders}");
        }
        if let Some(shared) = shared(&sandbox.openings, &belongings.logins, &places) {
            tracing::info!("shared from the host: {shared}");
        }
    }

    let was_in_foreground = job::in_foreground();
    let keeping = messages::keep(std::io::stderr().is_terminal());
    let status = supervise(&sandbox, run.tasks);
    if was_in_foreground {
        job::reclaim_terminal();
    }
    drop(keeping);
    keepers.iter().for_each(Keeper::finish);
    belongings.finish();
    let session = sandbox.session.clone();
    sandbox.finish();
    session.print_summary(run.quiet);
    status
}

/// Returns the profile that `--agent` names, or else the one that the command's name picks.
fn choose(
    mut profiles: BTreeMap<Name, Profile>,
    agent: Option<&str>,
    command: &[OsString],
) -> Result<Option<(Name, Profile)>> {
    let program = command.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let found = agent.or(program).and_then(|name| {
        let listing = profiles.iter().find(|(_, profile)| profile.programs.iter().any(|program| program == name));
        let listing = listing.map(|(name, _)| name.clone());
        profiles.remove_entry(&Name(name.into())).or_else(|| profiles.remove_entry(&listing?))
    });
    match agent {
        Some(agent) if found.is_none() && agent != "none" => {
            let names: Vec<_> = profiles.into_keys().map(|name| name.0).collect();
            Err(Error::usage(format!("there is no profile `{}`; choose {} or none", shown(agent), names.join(", "))))
        }
        _ => Ok(found),
    }
}

/// Starts the command, and passes on signals and answers requests until it ends.
fn supervise(sandbox: &Sandbox, tasks: Tasks) -> Result<ExitStatus> {
    let (mut signals, asked_to_stop) = job::catch_signals(None)?;
    let catching = signals.handle();
    sandbox.start()?;
    std::thread::scope(|scope| {
        scope.spawn(|| signals.forever().for_each(|signal| sandbox.signal(signal)));
        scope.spawn(|| sandbox.answer(Some(tasks)));
        let status = loop {
            match sandbox.wait() {
                // The host stops only after the command has, because the command may need the view while it prepares to
                // stop.
                Ok(status) if status.stopped_signal().is_some() => job::stop_like(status, &asked_to_stop),
                ended => break ended,
            }
        };
        catching.close();
        sandbox.stop_answering();
        status
    })
}

/// Words the line of the summary that says how the agent is confined.
fn limits(openings: &Openings, name: Option<&Name>, hosts: Option<&[Host]>) -> String {
    let whose = name.map_or_else(String::new, |name| format!(" for {}", name.0));
    let network = match hosts {
        None => "the whole network is open".into(),
        Some(hosts) => {
            listed("network limited to", hosts.iter().map(Host::to_string)).unwrap_or_else(|| "no network".into())
        }
    };
    let commands = openings.commands.as_deref().unwrap_or("any command may run");
    format!("private home, environment and processes{whose}; {network}; {commands}{}", openings.kernel.summary())
}

/// Words the line of the summary that lists what is shared from the host, if anything is.
fn shared(openings: &Openings, logins: &Logins, places: &Places) -> Option<String> {
    let short = |path: &Path| {
        path.strip_prefix(&places.real_home).map_or_else(|_| shown(path), |rest| format!("~/{}", shown(rest)))
    };
    let paths = |writable| openings.paths.iter().filter(move |(_, its)| *its == writable).map(|(path, _)| short(path));
    let lists = [
        listed("login", logins.paths().filter(|path| path.exists()).map(short)),
        listed("write", paths(true)),
        listed("read", paths(false)),
        listed("variables", openings.variables.iter().map(shown)),
    ];
    lists.into_iter().flatten().reduce(|all, list| format!("{all}; {list}"))
}

fn listed(label: &str, items: impl Iterator<Item = String>) -> Option<String> {
    items.reduce(|all, item| format!("{all}, {item}")).map(|all| format!("{label} {all}"))
}
