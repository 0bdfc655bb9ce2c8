//! The runner, which is the process that runs one task. It is started as `veilfs sandbox-stage --task`.
//!
//! It checks the client's request against the policy, checks the pinned files and fetches the secrets. It then starts
//! the task in a sandbox, masks its output, and tells the client how it ended.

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
use super::files;
use super::pins::{Pins, Watch};
use super::ports::Ports;
use super::protocol::{Control, Listed, Reply, Request, Terminal};
use super::secrets::{Fetcher, Variable};
use super::streams::{self, Streams};
use crate::audit::{Action, Event, Log};
use crate::broker::Bound;
use crate::channel::Channel;
use crate::detect::{Engine, Stream};
use crate::error::{Context, Error, Result};
use crate::mask::{self, given};
use crate::policy::sandbox::{Name, Place, Profile};
use crate::policy::tasks::Task;
use crate::project::Project;
use crate::role::Role;
use crate::sandbox::{Places, Sandbox, Spec, job};
use crate::secret::Secret;
use crate::text::{shown, shown_bytes};

const PORT_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub(crate) fn main() -> Result<ExitCode> {
    // The runner ignores the signals for the user's job, since the client passes those on. It ends when the client
    // does.
    for signal in job::PASSED_ON {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::default())).context(|| "cannot catch signals")?;
    }
    let parent = Arc::new(Channel::of_stage().context(|| "cannot reach veilfs")?);
    let (dispatcher, mut descriptors) = parent.receive::<Dispatcher>().context(|| "cannot reach veilfs")?;
    let client = Channel::from(descriptors.pop().ok_or_else(|| Error::failure("the task has no client"))?);
    let Ok((request, _)) = client.receive() else { return Ok(ExitCode::FAILURE) };
    let reply = answer(request, &dispatcher, &client, &parent)
        .unwrap_or_else(|error| Reply::Failed { message: error.to_string(), usage: error.exit_code() == 2 });
    let _ = client.send(&reply, &[]);
    Ok(ExitCode::SUCCESS)
}

fn answer(request: Request, dispatcher: &Dispatcher, client: &Channel, parent: &Arc<Channel>) -> Result<Reply> {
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
                log.tell(parent.clone(), &project.root);
                record(&log, Action::Refused, name, rule);
                log.flush();
            }
            error
        }
    };
    let (name, task) = project.policy.task(&name).map_err(refused("tasks"))?;
    if let Some(argument) = task.refused(&arguments) {
        let message = format!("the task {} does not take the argument `{}`; see its `args`", name.0, shown(argument));
        return Err(refused("tasks.args")(Error::usage(message)));
    }
    let pins = Pins { project, places, name, task };
    let watch = pins.check().map_err(refused("tasks.pinned"))?;
    let fetcher = Fetcher { project, places, client: Some(client), for_agent: dispatcher.for_agent };
    let (variables, brokered) = (fetcher.fetch(task)?, fetcher.brokered(&task.r#use)?);
    let (project, in_files) = files::give(project, task)?;
    let secrets = Secrets { variables, in_files, brokered };
    let running = Running { project: &project, name, task, pins, watch, client, parent };
    running.run(places, arguments, terminal, secrets).map(|status| Reply::Status(status.into_raw()))
}

fn record(log: &Log, action: Action, name: &str, rule: &str) {
    let command = format!("veilfs task {name}");
    let event = Event::own(action, "task", Path::new(name), rule, command.as_bytes());
    log.record(Event { pid: std::process::id(), ..event });
}

/// Returns the forms in which the secrets can turn up in output. A terminal rewrites line ends and a log puts a prefix
/// before each line, so a value with several lines is also looked for with CRLF, and line by line.
fn forms(secrets: &[Variable]) -> Vec<Secret> {
    let mut forms = Vec::new();
    for value in secrets.iter().filter(|secret| !secret.harmless).map(|secret| &secret.given.value) {
        forms.push(value.clone());
        let value = value.expose();
        if value.contains(&b'\n') {
            forms.push(Secret::new(value.replace("\n", "\r\n")));
            forms.extend(given::long_lines(value).map(Secret::new));
        }
    }
    forms
}

/// The secrets of a task, by the way in which it gets them.
struct Secrets {
    variables: Vec<Variable>,
    in_files: Vec<Variable>,
    brokered: Vec<Bound>,
}

struct Running<'a> {
    project: &'a Project,
    name: &'a Name,
    task: &'a Task,
    pins: Pins<'a>,
    watch: Option<Watch>,
    client: &'a Channel,
    parent: &'a Arc<Channel>,
}

impl Running<'_> {
    fn run(
        &self,
        places: &Places,
        arguments: Vec<OsString>,
        terminal: Option<Terminal>,
        Secrets { variables, in_files, brokered }: Secrets,
    ) -> Result<ExitStatus> {
        let Self { project, task, .. } = self;
        let directory = project.root.join(task.cwd.as_ref().map(Place::inside).unwrap_or_default());
        if let Some(cwd) = task.cwd.as_ref().filter(|_| !directory.is_dir()) {
            return Err(Error::failure(format!("the task's cwd {} is not a directory of the project", shown(&cwd.0))));
        }
        let count = variables.len();
        let secrets: Vec<_> = variables.into_iter().chain(in_files).collect();
        let forms = forms(&secrets);
        let given: Vec<_> = secrets.into_iter().map(|secret| secret.given).collect();
        let running = project.state.tasks_lock()?;
        running.lock_shared().context(|| "cannot lock the store")?;
        let streams =
            Streams::open(terminal, task.stdin != Some(false)).context(|| "cannot create the task's streams")?;
        // Python would write its cache beside a pinned script, which counts as a change.
        let no_cache = self.watch.iter().map(|_| ("PYTHONDONTWRITEBYTECODE".into(), "1".into()));
        let plain = task.env.iter().map(|(name, value)| (name.into(), value.into()));
        let secret = given[..count]
            .iter()
            .map(|secret| ((&secret.name).into(), OsStr::from_bytes(secret.value.expose()).into()));
        let spec = Spec {
            known: given[count..].iter().map(|secret| secret.value.clone()).collect(),
            brokered,
            also: Vec::new(),
            role: Role::Task,
            home: format!("task-{}", self.name.0),
            profile: &Profile::default(),
            hosts: task.hosts.as_deref().or(project.policy.network.hosts()).map(<[_]>::to_vec),
            command: task.command.iter().map(OsString::from).chain(arguments).collect(),
            directory: directory.components().collect(),
            variables: no_cache.chain(secret).chain(plain).collect(),
        };
        let sandbox = Sandbox::prepare(project, places, spec, streams.task.each_ref().map(AsFd::as_fd))?;
        sandbox.session.log().tell(self.parent.clone(), &project.root);
        let masker = sandbox.session.masker();
        let status = masker
            .known
            .remember(&given)
            .and_then(|()| self.supervise(&sandbox, streams, &masker.known.engine(), &forms));
        sandbox.finish();
        status
    }

    fn supervise(&self, sandbox: &Sandbox, streams: Streams, engine: &Engine, forms: &[Secret]) -> Result<ExitStatus> {
        let Streams { task, client, outputs, terminal } = streams;
        drop(task);
        let stopped = || self.pins.refusal("was stopped", "a pinned file changed");
        if self.watch.as_ref().is_some_and(|watch| self.pins.touched(watch)) {
            return Err(stopped());
        }
        let log = sandbox.session.log();
        let ports = sandbox.own_network().map(|gateway| Ports::new(gateway, sandbox.pid(), self.task.ports.as_deref()));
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
            scope.spawn(|| sandbox.answer(None));
            // The client is read on a thread of its own, so that a client which stalls in the middle of a message
            // cannot hold up the watch on the pinned files.
            scope.spawn(|| self.follow_client(sandbox, terminal.as_ref()));
            let watcher = scope.spawn(|| self.watch_pins_and_ports(sandbox, ports, done.into()));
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
            if watcher.join().unwrap_or(true) {
                record(log, Action::Refused, &self.name.0, "tasks.pinned");
                return Err(stopped());
            }
            status
        })
    }

    /// Passes the client's signals and sizes on, and kills the task when the client has gone.
    fn follow_client(&self, sandbox: &Sandbox, terminal: Option<&OwnedFd>) {
        while let Ok((control, _)) = self.client.receive() {
            match (control, terminal) {
                (Control::Signal(signal), _) => sandbox.signal(signal),
                (Control::Resize(size), Some(terminal)) => streams::resize(terminal, size),
                (Control::Resize(_), None) => {}
            }
        }
        sandbox.signal(libc::SIGKILL);
    }

    /// Watches the pinned files and the task's ports until `done` is closed. If a pinned file changes, it kills the
    /// task and returns true.
    fn watch_pins_and_ports(&self, sandbox: &Sandbox, mut ports: Option<Ports>, done: OwnedFd) -> bool {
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
