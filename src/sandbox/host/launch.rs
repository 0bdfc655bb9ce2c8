//! Starts one sandbox, serves its view and ends it. Both `veilfs run` and a task's runner use this.
//!
//! The caller describes the sandbox in a [`Spec`], and then calls [`Sandbox::prepare`], [`Sandbox::start`],
//! [`Sandbox::wait`] and [`Sandbox::finish`] in that order.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::process::Pid;

use super::layout::{self, Contents, Launch, Layout};
use super::live::Live;
use super::network::Network;
use super::relay::Relays;
use super::{Places, environment, further, home};
use crate::backing::{self, Stat};
use crate::broker::Bound;
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::net::Gateway;
use crate::policy::network::Host;
use crate::policy::sandbox::{Base, Profile};
use crate::project::Project;
use crate::role::Role;
use crate::sandbox::Kernel;
use crate::sandbox::guard::{self, Rules};
use crate::sandbox::plan::{END, Order, Plan, Report, What};
use crate::sandbox::supervisor::Supervisor;
use crate::secret::Secret;
use crate::session::{Options, Outcome, Session};
use crate::state;
use crate::text::shown;

/// What the caller wants a sandbox to hold and to run.
pub(crate) struct Spec<'a> {
    pub role: Role,
    /// The name of its private home.
    pub home: String,
    pub profile: &'a Profile,
    /// The hosts that the sandbox may reach. With `None`, it shares the network of this machine.
    pub hosts: Option<Vec<Host>>,
    pub command: Vec<OsString>,
    pub directory: PathBuf,
    /// Variables to set in addition to those that the allow-list passes in.
    pub variables: Vec<(OsString, OsString)>,
    /// Values that the view and git mask in addition to those that they find themselves.
    pub known: Vec<Secret>,
    /// The secrets that the sandbox may use through the broker.
    pub brokered: Vec<Bound>,
    /// Further directories to serve, in addition to those that the policy names.
    pub also: Vec<PathBuf>,
}

/// What a sandbox can reach besides the view. The summary at the start of a run shows this.
pub(super) struct Openings {
    pub paths: Vec<(PathBuf, bool)>,
    pub variables: Vec<String>,
    pub commands: Option<String>,
    pub kernel: Kernel,
    pub mounts: Vec<(PathBuf, What)>,
}

/// A sandbox that is built and whose view is served. Dropping it ends every process in it.
pub(crate) struct Sandbox {
    pub session: Arc<Session>,
    pub(super) live: Live,
    pub gateway: Option<Gateway>,
    _supervisor: Supervisor,
    pub(super) control: UnixListener,
    pub(super) openings: Openings,
    pub(super) private_home: PathBuf,
    init: Channel,
    refusals: Option<JoinHandle<()>>,
    namespaces: NamespaceProcess,
    /// This is dropped after `namespaces`, since it waits for the command's last output.
    _relays: Relays,
    /// The session reaches its views through these descriptors, so they must stay open.
    _views: Vec<OwnedFd>,
}

/// The namespace process. Dropping this tells it to end the sandbox, and waits until it has.
struct NamespaceProcess(Child);

impl Drop for NamespaceProcess {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.0), END);
        let _ = self.0.wait();
    }
}

impl Sandbox {
    /// Does everything except start the command. Call it on the main thread, because the kernel ends the sandbox when
    /// the calling thread ends. `standard` are the command's input, output and errors.
    pub fn prepare(project: &Project, places: &Places, mut spec: Spec, standard: [BorrowedFd; 3]) -> Result<Self> {
        let known = spec.brokered.iter().map(|secret| &secret.value).chain(&spec.known).cloned().collect();
        check_project(&project.root, places, "the project", "go to a project, or give --project")?;
        let further = further::open(project, places, &spec.also, |root| {
            check_project(root, places, "a further directory", "name a directory further down")
        })?;
        if standard.iter().any(|fd| Stat::of(fd).is_ok_and(|stat| stat.is_dir())) {
            return Err(Error::usage("a standard descriptor is a directory, which would lead out of the sandbox"));
        }
        spec.hosts = project.policy.floor.limit(spec.hosts);
        let kernel = Kernel::check(&project.policy.sandbox.optional, spec.hosts.is_some())?;
        let (relays, standard) = Relays::start(standard, &kernel).context(|| "cannot pass on a redirected file")?;
        let network = Network::new(project, spec.hosts.clone(), std::mem::take(&mut spec.brokered))?;
        let (init, mut stage) = Channel::to_stage(&["sandbox-stage"]).context(|| "cannot start the sandbox")?;
        let namespaces = NamespaceProcess(stage.env_clear().spawn().context(|| "cannot start the sandbox")?);
        drop(stage);
        // Variables are dropped in reverse order. On a failure the channel must close first, or dropping `namespaces`
        // would wait for ever for a process that is still waiting for its plan.
        let init = init;

        let role = spec.role;
        let (profile, hosts, program) = (spec.profile.clone(), spec.hosts.clone(), spec.command.first().cloned());
        let task = (role == Role::Task).then(|| spec.home.clone());
        let task_name = task.as_ref().map(|home| home.strip_prefix("task-").unwrap_or(home).to_owned());
        let (refusals, refusal_writer) = std::io::pipe().context(|| "cannot create a pipe")?;
        let order = || {
            let (plan, openings, private_home) = plan(project, &further, places, spec, kernel, &network)?;
            let descriptors: Vec<_> =
                standard.iter().map(AsFd::as_fd).chain(plan.rules.as_ref().map(|_| refusal_writer.as_fd())).collect();
            init.send(&plan, &descriptors).context(|| "cannot reach the sandbox")?;
            Ok::<_, Error>((openings, private_home))
        };
        // To save time, the root directory is planned and built while the session walks the project and prepares git.
        let (ordered, session) = std::thread::scope(|scope| {
            let ordered = scope.spawn(order);
            let options = Options { role, task, known, own_ids: true, starts_early: true, ..Options::default() };
            let session = Session::start_with(project, &further, options);
            (ordered.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), session)
        });
        let ((openings, private_home), session) = (ordered?, session?);
        let mut in_order: Vec<_> = session.views().collect();
        in_order.sort_by_key(|session| &session.project().root);
        let (mut views, mut native, mut mounts) = (Vec::new(), Vec::new(), Vec::new());
        let may_mount = Kernel::can_capture();
        for session in in_order {
            for dir in may_mount.then(|| session.native_dirs()).into_iter().flatten() {
                mounts.push((dir.project.join(&dir.path).into(), dir.kept_at.clone().into()));
                native.push(dir);
            }
            let [fuse, view] = expect(&init)?;
            session.serve(fuse, backing::by_descriptor(&view))?;
            views.push(view);
        }
        // If init has failed, its report says why.
        let _ = init.send(&Order::Mount(mounts), &[]);
        let mut built = receive(&init)?.1.into_iter();
        let control = built.next().ok_or_else(|| Error::failure("the sandbox answered out of turn"))?;
        let supervisor =
            built.next().map(|listener| Supervisor::start(listener, namespaces.0.id(), built.next(), native));
        let supervisor = supervisor.transpose()?.unwrap_or_default();
        let gateway = network.start(namespaces.0.id(), session.log(), &supervisor)?;
        let refusals = openings.commands.as_ref().map(|_| guard::record(refusals.into(), session.log().clone()));
        let control = control.into();
        Ok(Self {
            live: Live::open(&session, task_name, program, profile, hosts)?,
            session: session.into(),
            gateway,
            _supervisor: supervisor,
            _relays: relays,
            control,
            openings,
            private_home,
            init,
            refusals,
            namespaces,
            _views: views,
        })
    }

    pub fn start(&self) -> Result<()> {
        self.init.send(&Order::Start, &[]).context(|| "cannot reach the sandbox")
    }

    /// Sends a signal to the command, if it is still there.
    pub fn signal(&self, signal: i32) {
        let _ = self.init.send(&Order::Signal(signal), &[]);
    }

    /// Waits until the command stops or ends. Once it has ended, no process is left inside.
    pub fn wait(&self) -> Result<ExitStatus> {
        match receive(&self.init)? {
            (Report::Status(status), _) => Ok(ExitStatus::from_raw(status)),
            _ => Err(Error::failure("the sandbox answered out of turn")),
        }
    }

    /// Returns the id, as the host sees it, of a process in the sandbox's network namespace.
    pub fn pid(&self) -> u32 {
        self.namespaces.0.id()
    }

    /// Returns the gateway, if the sandbox has a network of its own.
    pub fn own_network(&self) -> Option<&Gateway> {
        self.gateway.as_ref().filter(|gateway| gateway.has_own_network())
    }

    pub fn finish(self) -> Outcome {
        self.init.close();
        if let Some(refusals) = self.refusals {
            let _ = refusals.join();
        }
        drop(self.gateway);
        self.session.finish()
    }
}

/// Refuses a project that cannot be sandboxed safely, such as the user's whole home directory.
fn check_project(root: &Path, places: &Places, purpose: &str, fix: &str) -> Result<()> {
    let what = if places.real_home.starts_with(root) {
        if root == places.real_home { "is your home directory" } else { "holds your home directory" }
    } else if layout::is_reserved(root) || ["/usr", "/etc", "/var"].iter().any(|system| root == Path::new(system)) {
        "is a system directory"
    } else if root.starts_with(state::resolved(&state::home()?)) {
        "is part of veilfs's own state"
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("refusing {} as {purpose}: it {what}; {fix}", shown(root))))
}

fn plan(
    project: &Project,
    further: &[Project],
    places: &Places,
    spec: Spec,
    kernel: Kernel,
    network: &Network,
) -> Result<(Plan, Openings, PathBuf)> {
    let Spec { role, profile, hosts, directory, .. } = spec;
    let policy = &project.policy.sandbox;
    let (base, profiles, user) = (Base::load()?, policy.profiles(false)?, home::user_name());
    let private_home = home::prepare(project, &spec.home, places, &user)?;
    let mut layout = Layout::of(Contents {
        project,
        further,
        places,
        base: &base,
        profile,
        profiles: profiles.values().collect(),
        private_home: &private_home,
        files: home::account_files(&user, &places.home),
        role,
    })?;
    network.add_files(project, &mut layout)?;

    let named: Vec<_> = policy.env.iter().chain(&profile.env).collect();
    let (proxy, brokered) = (network.proxy_variables(), network.broker_variables());
    let (mut variables, mut passed) = environment::build(&base.env, &named, proxy, &user);
    variables.extend([("HOME".into(), places.home.clone().into()), ("PWD".into(), directory.clone().into())]);
    passed.retain(|name| !brokered.iter().any(|(own, _)| own == name.as_str()));
    variables.extend(spec.variables.into_iter().chain(brokered));
    network.conceal(&mut variables);

    let launch = Launch {
        command: &spec.command,
        directory: &directory,
        private_home: &private_home,
        variables: &mut variables,
    };
    layout.add_tools(project, &base, launch)?;

    let rules = if role == Role::Task { None } else { Rules::new(project, &profile.commands) };
    let commands = rules.as_ref().map(Rules::summary);
    let (paths, mounts) = (layout.open.clone(), layout.into_mounts());
    let made = mounts.iter().map(|mount| (PathBuf::from(&mount.at), mount.what.clone())).collect();
    let openings = Openings { paths, variables: passed, commands, kernel, mounts: made };
    let plan = Plan {
        mounts,
        command: spec.command,
        environment: variables.into_iter().collect(),
        directory: directory.into(),
        own_network: hosts.is_some(),
        kernel,
        capture: network.has_gateway(),
        role,
        rules,
    };
    Ok((plan, openings, private_home))
}

fn receive(init: &Channel) -> Result<(Report, Vec<OwnedFd>)> {
    match init.receive().map_err(|_| Error::failure("the sandbox's first process ended unexpectedly"))? {
        (Report::Failed(message), _) => Err(Error::failure(message)),
        report => Ok(report),
    }
}

/// Waits for the next report of the start-up, and returns the descriptors that come with it.
fn expect<const N: usize>(init: &Channel) -> Result<[OwnedFd; N]> {
    receive(init)?.1.try_into().map_err(|_| Error::failure("the sandbox answered out of turn"))
}
