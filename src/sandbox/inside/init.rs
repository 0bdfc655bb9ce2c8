//! Init, the first process of the sandbox's PID namespace.
//!
//! It builds the root directory, confines itself and starts the command. It then passes on the host's signals, reaps
//! orphans, and tells the host when the command stops or ends. When the command has ended, init kills every other
//! process in the sandbox.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit, WaitOptions};

use super::root::Root;
use super::{as_root, confine};
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::role::Role;
use crate::sandbox::guard::{Guard, report_failed_start};
use crate::sandbox::plan::{CONTROL_SOCKET, Order, Plan, Report, What};
use crate::sandbox::supervisor;
use crate::sys::{process, trace};
use crate::text::shown;

/// Runs init from start to end. The caller must have blocked every signal.
pub(super) fn main(
    plan: Plan,
    mut descriptors: Vec<OwnedFd>,
    views: Vec<OwnedFd>,
    maker: Option<Channel>,
    host: &Channel,
) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
        .and_then(|()| rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .context(|| "cannot protect the sandbox's first process")?;
    // With a command allow-list, /proc/PID/mem must not let a shell rewrite an allowed program.
    let root = Root::build(&plan.mounts, &views, plan.rules.is_some())?;
    drop(views);
    let listen = || -> io::Result<_> {
        rustix::process::fchdir(&root.top)?;
        UnixListener::bind(format!(".{CONTROL_SOCKET}"))
    };
    let control = listen().context(|| "cannot create the control socket")?;
    let Ok((Order::Mount(private_dirs), _)) = host.receive() else { return Ok(()) };
    let duties = supervisor::Duties { unix: maker.is_some(), tcp: plan.capture, removal: !private_dirs.is_empty() };
    // Init keeps the listener open. Otherwise, in the moment after the host's death, the command could install one of
    // its own and let its calls through.
    let listener = match (duties != supervisor::Duties::default()).then(|| supervisor::listen(duties)) {
        // The host does without a hook if it has to.
        Some(Err(_)) if maker.is_none() => None,
        listener => listener.transpose().context(|| "cannot shut the host's abstract sockets")?,
    };
    for (at, from) in private_dirs.iter().filter(|_| listener.is_some()) {
        // If this fails, the view serves the directory.
        let _ = root.mount_over_view(at.as_ref(), from.as_ref());
    }
    let built = [Some(control.as_fd()), listener.as_ref().map(AsFd::as_fd), maker.as_ref().map(AsFd::as_fd)];
    host.send(&Report::Built, &Vec::from_iter(built.into_iter().flatten())).context(|| "cannot reach the host")?;
    drop((control, maker));
    let Ok((Order::Start, _)) = host.receive() else { return Ok(()) };
    let needs_root = plan.mounts.iter().any(|mount| matches!(mount.what, What::RootsCopy(_)));
    let own = needs_root.then(|| std::fs::File::open("/proc/self"));
    root.enter()?;
    own.map_or(Ok(()), |own| as_root::enter(own?)).context(|| "cannot make the administrator's policy seem root's")?;
    let refusals = plan.rules.as_ref().and_then(|_| descriptors.pop());
    let standard: [OwnedFd; 3] = descriptors.try_into().map_err(|_| Error::failure("a descriptor is missing"))?;
    confine::apply(&plan, &standard)?;

    // If whoever started veilfs ignores SIGCHLD, the kernel would reap the command and tell nobody.
    signal_hook::flag::register(libc::SIGCHLD, Arc::new(AtomicBool::default())).context(|| "cannot catch SIGCHLD")?;
    let role = plan.role;
    let status = match start(plan, standard, refusals)? {
        Ok(child) => supervise(child, role, host).context(|| "cannot supervise the command")?,
        Err(status) => status,
    };
    // The remaining processes are killed before the host is told, so that they close their files while the view is
    // still served.
    let _ = signal::kill(Pid::from_raw(-1), Signal::SIGKILL);
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    host.send(&Report::Status(status.into_raw()), &[]).context(|| "cannot reach the host")
}

/// The command. If the policy lists commands, it runs under the guard.
enum Child {
    Free(Pid),
    Guarded(Box<Guard>),
}

impl Child {
    fn pid(&self) -> Pid {
        match self {
            Self::Free(pid) => *pid,
            Self::Guarded(guard) => guard.agent,
        }
    }

    /// Reaps orphans, and returns the command's status if it has ended or stopped.
    fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        match self {
            Self::Guarded(guard) => guard.try_wait(),
            Self::Free(child) => loop {
                match trace::next_change().context(|| "cannot wait")? {
                    Some((pid, status)) if pid == *child => return Ok(Some(status)),
                    Some(_) => {}
                    None => return Ok(None),
                }
            },
        }
    }
}

/// Starts the command. If that fails, the inner error is the exit status that a shell would give.
fn start(plan: Plan, standard: [OwnedFd; 3], refusals: Option<OwnedFd>) -> Result<Result<Child, ExitStatus>> {
    let (program, arguments) = plan.command.split_first().ok_or_else(|| Error::usage("there is no command"))?;
    std::env::set_current_dir(&plan.directory).context(|| format!("{} is not in the view", shown(&plan.directory)))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(plan.environment);
    let mut terminal = None;
    if plan.role == Role::Task {
        terminal = own_session(&standard[1]).context(|| "cannot give the task its own session")?;
        command.process_group(0);
    }
    process::unblock_signals(&mut command, terminal);
    let [input, output, errors] = standard;
    rustix::stdio::dup2_stderr(&errors).context(|| "cannot set standard error")?;
    command.stdin(input).stdout(output).stderr(errors);
    if let Some((rules, refusals)) = plan.rules.zip(refusals) {
        return Ok(Ok(Child::Guarded(Guard::spawn(command, rules, refusals)?.into())));
    }
    let child = command.spawn().map(|child| Child::Free(Pid::from_raw(child.id().cast_signed())));
    Ok(child.map_err(|cause| ExitStatus::from_raw(report_failed_start(&command, &cause) << 8)))
}

/// Detaches from the user's terminal. If the task's output is a terminal, that becomes the controlling terminal, and
/// the descriptor under which the task will have it is returned.
fn own_session(output: &OwnedFd) -> io::Result<Option<std::os::fd::BorrowedFd<'static>>> {
    // Core files are turned off, because one would hold the task's secrets.
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    rustix::process::setsid()?;
    if !output.is_terminal() {
        return Ok(None);
    }
    rustix::process::ioctl_tiocsctty(output)?;
    Ok(Some(rustix::stdio::stdout()))
}

/// Passes signals on to the command and reports its stops to the host. Returns the command's status when it ends.
fn supervise(mut child: Child, role: Role, host: &Channel) -> Result<ExitStatus, Box<dyn std::error::Error>> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // A signal for the user's whole job, such as Ctrl-C, reaches the command directly. It also reaches the host, which
    // passes it on, so the command would get it twice. Init is in the same job and gets the signal too, so it notes
    // here which signals the command already has, and drops the host's copy.
    let mut delivered = SigSet::empty();
    loop {
        let mut ready = [PollFd::new(&signals, PollFlags::IN), PollFd::new(host, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        while let Some(info) = signals.read_signal()? {
            let from_outside = info.ssi_pid == 0;
            if let Ok(signal) = Signal::try_from(info.ssi_signo.cast_signed())
                && from_outside
                && signal != Signal::SIGCONT
                && getpgid(Some(child.pid())) == getpgid(None)
            {
                delivered.add(signal);
            }
        }
        while let Some(status) = child.try_wait()? {
            if status.stopped_signal().is_none() {
                return Ok(status);
            }
            host.send(&Report::Status(status.into_raw()), &[])?;
        }
        if !ready[1].revents().is_empty()
            && let (Order::Signal(number), _) = host.receive()?
            && let Ok(signal) = Signal::try_from(number)
        {
            if role == Role::Task {
                let _ = signal::killpg(child.pid(), signal);
            } else if delivered.contains(signal) {
                delivered.remove(signal);
            } else {
                let _ = signal::kill(child.pid(), signal);
            }
        }
    }
}
