//! The runner: checks a client's request against the policy, and sees the task through.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bstr::ByteSlice;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::Dispatcher;
use super::pins::{Pins, Watch};
use super::ports::Ports;
use super::protocol::{Control, Listed, Notice, Reply, Request, Terminal};
use super::secrets::{Fetcher, Variable};
use super::streams::{self, Streams};
use crate::audit::{Action, Event, Log};
use crate::detect::{Engine, Stream};
use crate::error::{Context, Error, Result};
use crate::mask;
use crate::policy::sandbox::{Name, Profile};
use crate::policy::tasks::Task;
use crate::project::Project;
use crate::sandbox::{Channel, Places, Role, Sandbox, job};
use crate::secret::Secret;
use crate::text::{shown, shown_bytes};

const PORT_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub(crate) fn main() -> Result<ExitCode> {
    // Signals for the user's job come through the client. The runner ends when that does.
    for signal in job::PASSED_ON {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::default())).context(|| "cannot catch signals")?;
    }
    let parent = Channel::of_stage().context(|| "cannot reach veilfs")?;
    let (dispatcher, mut descriptors) = parent.receive::<Dispatcher>().context(|| "cannot reach veilfs")?;
    let client = Channel::from(descriptors.pop().ok_or_else(|| Error::failure("the task has no client"))?);
    let Ok((request, _)) = client.receive() else { return Ok(ExitCode::FAILURE) };
    let reply = answer(request, &dispatcher, &client, &parent)
        .unwrap_or_else(|error| Reply::Failed { message: error.to_string(), usage: error.exit_code() == 2 });
    let _ = client.send(&reply, &[]);
    Ok(ExitCode::SUCCESS)
}

fn answer(request: Request, dispatcher: &Dispatcher, client: &Channel, parent: &Channel) -> Result<Reply> {
    let project = &dispatcher.project()?;
    let Request::Call { name, arguments, terminal } = request else {
        let engine = mask::engine_for(project)?;
        let listed = project.policy.tasks.tasks.iter().map(|(name, task)| Listed {
            name: name.0.clone(),
            command: shown_bytes(&engine.mask(task.command.join(" ").as_bytes())),
            secrets: task.secrets.clone(),
        });
        return Ok(Reply::Tasks(listed.collect()));
    };
    let places = &Places::new(&project.root)?;
    let refused = |rule: &'static str| {
        let name = &name;
        move |error: Error| {
            if let Ok(log) = mask::engine_for(project).and_then(|engine| Log::open(&project.audit_log, engine)) {
                record(&log, Action::Refused, name, rule);
                log.flush();
            }
            error
        }
    };
    let (name, task) = find(project, &name).map_err(refused("tasks"))?;
    if let Some(argument) = task.refused(&arguments) {
        let message = format!("the task {} does not take the argument `{}`; see its `args`", name.0, shown(argument));
        return Err(refused("tasks.args")(Error::usage(message)));
    }
    let pins = Pins::new(project, places, name, task);
    let watch = pins.check().map_err(refused("tasks.pinned"))?;
    let secrets = Fetcher { project, places, client, for_agent: dispatcher.for_agent }.fetch(task)?;
    let running = Running { project, name, task, pins, watch, client, parent };
    running.run(places, arguments, terminal, &secrets).map(|status| Reply::Status(status.into_raw()))
}

pub(super) fn find<'a>(project: &'a Project, name: &str) -> Result<(&'a Name, &'a Task)> {
    let tasks = &project.policy.tasks.tasks;
    tasks.get_key_value(&Name(name.into())).ok_or_else(|| {
        let names: Vec<_> = tasks.keys().map(|name| name.0.as_str()).collect();
        let hint = if project.policy.untrusted.contains(&"tasks") {
            "the project's tasks wait for the user to run `veilfs trust`".into()
        } else if names.is_empty() {
            "the policy has no [tasks]".into()
        } else {
            format!("the policy has {}", names.join(", "))
        };
        Error::usage(format!("there is no task `{}`; {hint}", shown(name)))
    })
}

fn record(log: &Log, action: Action, name: &str, rule: &str) {
    let command = format!("veilfs task {name}");
    let (pid, uid) = (std::process::id(), rustix::process::getuid().as_raw());
    log.record(Event { action, op: "task", path: Path::new(name), rule, pid, uid, command: Some(command.as_bytes()) });
}

/// The forms in which a value can turn up: a terminal rewrites line ends, and a log prefixes each line.
fn forms(secrets: &[Variable]) -> Vec<Secret> {
    const SHORTEST_LINE: usize = 16;
    let mut forms = Vec::new();
    for Variable { value, .. } in secrets.iter().filter(|secret| !secret.harmless) {
        forms.push(value.clone());
        let value = value.expose();
        if value.contains(&b'\n') {
            forms.push(Secret::new(value.replace("\n", "\r\n")));
            let lines = value.lines().map(<[u8]>::trim_ascii).filter(|line| !line.starts_with(b"-----"));
            forms.extend(lines.filter(|line| line.len() >= SHORTEST_LINE).map(Secret::new));
        }
    }
    forms
}

struct Running<'a> {
    project: &'a Project,
    name: &'a Name,
    task: &'a Task,
    pins: Pins<'a>,
    watch: Option<Watch>,
    client: &'a Channel,
    parent: &'a Channel,
}

impl Running<'_> {
    fn run(
        &self,
        places: &Places,
        arguments: Vec<OsString>,
        terminal: Option<Terminal>,
        secrets: &[Variable],
    ) -> Result<ExitStatus> {
        let Self { project, task, .. } = self;
        let streams =
            Streams::open(terminal, task.stdin != Some(false)).context(|| "cannot create the task's streams")?;
        // Python would write its cache beside a pinned script, which counts as a change.
        let no_cache = self.watch.iter().map(|_| ("PYTHONDONTWRITEBYTECODE".into(), "1".into()));
        let plain = task.env.iter().map(|(name, value)| (name.into(), value.into()));
        let secret =
            secrets.iter().map(|secret| ((&secret.name).into(), OsStr::from_bytes(secret.value.expose()).into()));
        let role = Role {
            is_task: true,
            home: format!("task-{}", self.name.0),
            profile: &Profile::default(),
            hosts: task.hosts.as_deref().or(project.policy.network.hosts()).map(<[_]>::to_vec),
            command: task.command.iter().map(OsString::from).chain(arguments).collect(),
            directory: project.root.clone(),
            variables: no_cache.chain(secret).chain(plain).collect(),
        };
        let sandbox = Sandbox::prepare(project, places, role, streams.task.each_ref().map(AsFd::as_fd))?;
        let forms = forms(secrets);
        let masker = sandbox.session.masker();
        let status =
            masker.known.remember(&forms).and_then(|()| self.attend(&sandbox, streams, &masker.known.engine(), &forms));
        let _ = self.parent.send(&Notice::Masked(sandbox.finish().counts.alert), &[]);
        status
    }

    fn attend(&self, sandbox: &Sandbox, streams: Streams, engine: &Engine, forms: &[Secret]) -> Result<ExitStatus> {
        let Streams { task, client, outputs, terminal } = streams;
        drop(task);
        let stopped = || self.pins.refusal("was stopped", "a pinned file changed");
        if self.watch.as_ref().is_some_and(|watch| self.pins.touched(watch)) {
            return Err(stopped());
        }
        let log = sandbox.session.log();
        let ports =
            sandbox.gateway.as_ref().map(|gateway| Ports::new(gateway, sandbox.pid(), self.task.ports.as_deref()));
        let (done, running) = std::io::pipe().context(|| "cannot create a pipe")?;
        self.client
            .send(&Reply::Started, &client.each_ref().map(AsFd::as_fd))
            .context(|| "the task's caller has gone")?;
        drop(client);
        sandbox.start()?;
        std::thread::scope(|scope| {
            for output in outputs {
                let alert = |rule: Arc<str>| record(log, Action::Alert, &self.name.0, &rule);
                scope.spawn(move || output.pump(Stream::new(engine, forms), alert));
            }
            scope.spawn(|| sandbox.answer(&self.project.root, None));
            // On a thread of its own, so that a client that stalls in mid-message cannot halt the minder.
            scope.spawn(|| self.obey(sandbox, terminal.as_ref()));
            let minder = scope.spawn(|| self.mind(sandbox, ports, done.into()));
            let status = loop {
                match sandbox.wait() {
                    Ok(status) if status.stopped_signal().is_some() => {
                        drop(self.client.send(&Reply::Status(status.into_raw()), &[]))
                    }
                    ended => break ended,
                }
            };
            drop(running);
            sandbox.stop_answering();
            self.client.stop_receiving();
            if minder.join().unwrap_or(true) {
                record(log, Action::Refused, &self.name.0, "tasks.pinned");
                return Err(stopped());
            }
            status
        })
    }

    /// Passes the client's signals and sizes on, and kills the task when the client has gone.
    fn obey(&self, sandbox: &Sandbox, terminal: Option<&OwnedFd>) {
        while let Ok((control, _)) = self.client.receive() {
            match (control, terminal) {
                (Control::Signal(signal), _) => sandbox.signal(signal),
                (Control::Resize(size), Some(terminal)) => streams::resize(terminal, size),
                (Control::Resize(_), None) => {}
            }
        }
        sandbox.signal(libc::SIGKILL);
    }

    /// Follows the pinned files and the ports until `done` closes. Returns whether a pinned file changed.
    fn mind(&self, sandbox: &Sandbox, mut ports: Option<Ports>, done: OwnedFd) -> bool {
        let changes = self.watch.as_ref().map_or(&done, |watch| &watch.events);
        loop {
            let mut ready = [PollFd::new(&done, PollFlags::IN), PollFd::new(changes, PollFlags::IN)];
            let _ = rustix::event::poll(&mut ready, ports.as_ref().map(|_| &PORT_CHECK));
            let [is_done, changed] = ready.map(|fd| !fd.revents().is_empty());
            if is_done {
                return false;
            }
            if changed && let Some(watch) = &self.watch {
                let _ = rustix::io::read(changes, &mut [0; 4096]);
                if self.pins.touched(watch) {
                    sandbox.signal(libc::SIGKILL);
                    return true;
                }
            }
            for problem in ports.iter_mut().flat_map(|ports| ports.update(self.parent)) {
                let _ = self.client.send(&Reply::Warning(problem), &[]);
            }
        }
    }
}
