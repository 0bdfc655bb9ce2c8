//! The host's side of a sandbox: plans it, starts it, serves its view and ends it.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::thread::JoinHandle;

use rustix::fs::FileType;
use rustix::process::Pid;

use super::confine::Kernel;
use super::environment::Environment;
use super::layout::{self, Contents, Layout};
use super::plan::{Order, Plan, Report};
use super::{Channel, Places, home, keeper};
use crate::commands::{self, Rules};
use crate::error::{Context, Error, Result};
use crate::net::{self, Gateway};
use crate::policy::network::Host;
use crate::policy::sandbox::{Base, Profile};
use crate::project::Project;
use crate::session::{Options, Outcome, Session};
use crate::state;
use crate::text::shown;

/// Whom a sandbox is for.
pub(crate) struct Role<'a> {
    pub is_task: bool,
    /// The name of its private home.
    pub home: String,
    pub profile: &'a Profile,
    /// `None` for the host's network.
    pub hosts: Option<Vec<Host>>,
    pub command: Vec<OsString>,
    pub directory: PathBuf,
    /// Set on top of the allow-list.
    pub variables: Vec<(OsString, OsString)>,
}

/// What a sandbox can reach beside the view, for the summary.
pub(super) struct Openings {
    pub paths: Vec<(PathBuf, bool)>,
    pub variables: Vec<String>,
    pub commands: Option<String>,
    pub kernel: Kernel,
}

/// A sandbox that is built and whose view is served. Dropping it ends every process in it.
pub(crate) struct Sandbox {
    pub session: Session,
    pub gateway: Option<Gateway>,
    pub(super) control: UnixListener,
    pub(super) openings: Openings,
    pub(super) private_home: PathBuf,
    init: Channel,
    refusals: Option<JoinHandle<()>>,
    keeper: Keeper,
    /// The session reaches the view through this descriptor.
    _view: OwnedFd,
}

struct Keeper(Child);

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(Pid::from_child(&self.0), keeper::END);
        let _ = self.0.wait();
    }
}

impl Sandbox {
    /// Does everything but start the command. Call it on the main thread: the sandbox ends with the calling thread.
    pub fn prepare(project: &Project, places: &Places, role: Role, standard: [BorrowedFd; 3]) -> Result<Self> {
        check_project(&project.root, places)?;
        if standard
            .iter()
            .any(|fd| rustix::fs::fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir()))
        {
            return Err(Error::usage("a standard descriptor is a directory, which would lead out of the sandbox"));
        }
        let (init, mut stage) = Channel::to_stage().context(|| "cannot start the sandbox")?;
        let keeper = Keeper(stage.env_clear().spawn().context(|| "cannot start the sandbox")?);
        drop(stage);
        // Declared after the keeper, so that on failure it closes first and frees a keeper that waits for its plan.
        let init = init;

        let (hosts, is_task) = (role.hosts.clone(), role.is_task);
        let (refusals, refusal_writer) = std::io::pipe().context(|| "cannot create a pipe")?;
        let order = || {
            let (plan, openings, private_home) = plan(project, places, role)?;
            let descriptors: Vec<_> =
                standard.into_iter().chain(plan.rules.as_ref().map(|_| refusal_writer.as_fd())).collect();
            init.send(&plan, &descriptors).context(|| "cannot reach the sandbox")?;
            Ok::<_, Error>((openings, private_home))
        };
        // The root is planned and built while the session walks the project and readies git.
        let (ordered, session) = std::thread::scope(|scope| {
            let ordered = scope.spawn(order);
            let session = Session::start(
                project,
                Options {
                    role: if is_task { crate::role::Role::Task } else { crate::role::Role::Agent },
                    own_ids: true,
                    ..Options::default()
                },
            );
            (ordered.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), session)
        });
        let ((openings, private_home), session) = (ordered?, session?);
        let [fuse, view] = expect(&init)?;
        session.serve(fuse, format!("/proc/self/fd/{}", view.as_raw_fd()).into())?;
        let [control] = expect(&init)?;
        let gateway = hosts.map(|hosts| Gateway::start(keeper.0.id(), hosts, session.log().clone())).transpose()?;
        let refusals = openings.commands.as_ref().map(|_| commands::record(refusals.into(), session.log().clone()));
        Ok(Self {
            session,
            gateway,
            control: control.into(),
            openings,
            private_home,
            init,
            refusals,
            keeper,
            _view: view,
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

    /// The host's id for a process in the sandbox's network namespace.
    pub fn pid(&self) -> u32 {
        self.keeper.0.id()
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

fn check_project(root: &Path, places: &Places) -> Result<()> {
    let what = if places.real_home.starts_with(root) {
        if root == places.real_home { "is your home directory" } else { "holds your home directory" }
    } else if layout::is_reserved(root) || ["/usr", "/etc", "/var"].iter().any(|system| root == Path::new(system)) {
        "is a system directory"
    } else if root.starts_with(state::resolved(&state::home()?)) {
        "is part of veilfs's own state"
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("refusing {} as the project: it {what}; go to a project, or give --project", shown(root))))
}

fn plan(project: &Project, places: &Places, role: Role) -> Result<(Plan, Openings, PathBuf)> {
    let Role { is_task, profile, hosts, directory, .. } = role;
    let policy = &project.policy.sandbox;
    let kernel = Kernel::check(&policy.optional, hosts.is_some())?;
    let (base, profiles, user) = (Base::load()?, policy.profiles(false)?, home::user_name());
    let private_home = home::prepare(&project.state, &role.home, places, &user)?;
    let layout = Layout::of(Contents {
        project,
        places,
        base: &base,
        profile,
        profiles: profiles.values().collect(),
        private_home: &private_home,
        files: home::account_files(&user, &places.home),
        is_task,
    })?;

    let named: Vec<_> = policy.env.iter().chain(&profile.env).collect();
    let proxy = hosts.as_deref().map(net::environment).unwrap_or_default();
    let Environment { mut variables, passed } = Environment::new(&base.env, &named, proxy, &user);
    variables.extend([("HOME".into(), places.home.clone().into()), ("PWD".into(), directory.clone().into())]);
    variables.extend(role.variables);

    let rules = if is_task { None } else { Rules::new(project, &profile.commands) };
    let landlock = kernel.landlock;
    let commands = rules.as_ref().map(Rules::summary);
    let openings = Openings { paths: layout.open.clone(), variables: passed, commands, kernel };
    let plan = Plan {
        mounts: layout.into_mounts(),
        command: role.command,
        environment: variables.into_iter().collect(),
        directory,
        own_network: hosts.is_some(),
        landlock,
        is_task,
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

/// The descriptors of the next step of the start-up.
fn expect<const N: usize>(init: &Channel) -> Result<[OwnedFd; N]> {
    receive(init)?.1.try_into().map_err(|_| Error::failure("the sandbox answered out of turn"))
}
