//! The namespace process, which the host starts as `veilfs sandbox-stage`.
//!
//! It creates the sandbox's namespaces, mounts the views and forks init. It then does nothing until the host is done or
//! has died, and at that point kills init and unmounts the views. On an older kernel it makes the sandbox's Unix sockets
//! meanwhile, as [`supervisor`] describes.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::ExitCode;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, UnmountFlags};
use rustix::process::{Pid, WaitOptions, getgid, getuid};

use super::{init, root};
use crate::channel::Channel;
use crate::error::{Context, Error, Result};
use crate::sandbox::plan::{END, Plan, Report, What};
use crate::sandbox::{Sockets, apparmor, supervisor};
use crate::sys::process;

fn namespace_fix() -> String {
    match apparmor::restricts() {
        true => format!("AppArmor lets only programs with a profile do that; run `{}`", apparmor::install_command()),
        false => "veilfs needs unprivileged user namespaces; `veilfs doctor` says how to allow them".into(),
    }
}

pub(crate) fn main() -> Result<ExitCode> {
    SigSet::all().thread_block().context(|| "cannot block signals")?;
    let host = Channel::of_stage().context(|| "cannot reach the host")?;
    // If no plan arrives, the host has failed to make one, and it tells the user why.
    let Ok((plan, descriptors)) = host.receive::<Plan>() else { return Ok(ExitCode::FAILURE) };
    let makes_sockets = plan.kernel.sockets == Sockets::Supervisor;
    let (supervisor, maker) =
        makes_sockets.then(Channel::pair).transpose().context(|| "cannot create a channel")?.unzip();
    let error = match prepare(&plan, &host) {
        Ok((views, own_descriptors, Some(init))) => {
            drop((host, plan, descriptors, maker));
            return wait_and_clean_up(init, &views, &own_descriptors, supervisor);
        }
        Ok((views, own_descriptors, None)) => {
            drop((own_descriptors, supervisor));
            match init::main(plan, descriptors, views, maker, &host) {
                Ok(()) => return Ok(ExitCode::SUCCESS),
                Err(error) => error,
            }
        }
        Err(error) => error,
    };
    // If the host has gone, nobody is left to tell.
    let _ = host.send(&Report::Failed(error.to_string()), &[]);
    Ok(ExitCode::FAILURE)
}

/// Creates the namespaces, mounts the views and forks, so it returns in both processes. Both get the views' mounts and
/// the directory /proc/self/fd. The parent also gets init's process id, and init gets `None`.
fn prepare(plan: &Plan, host: &Channel) -> Result<(Vec<OwnedFd>, File, Option<Pid>)> {
    process::close_inherited_on_exec()
        .context(|| "cannot close inherited descriptors (the sandbox needs Linux 5.13 or later)")?;
    enter_namespaces(plan.own_network)?;
    rustix::process::set_parent_process_death_signal(Some(END)).context(|| "cannot watch the host")?;
    let mut views = Vec::new();
    for _ in plan.mounts.iter().filter(|mount| mount.what == What::View) {
        let (fuse, view) = mount_view()?;
        // The death signal does not come if the host died before it was set, but then this send fails.
        host.send(&Report::Mounted, &[fuse.as_fd(), view.as_fd()]).context(|| "cannot reach the host")?;
        views.push(view);
    }
    let own_descriptors = File::open("/proc/self/fd").context(|| "cannot open /proc/self/fd")?;
    unshare(CloneFlags::CLONE_NEWPID).context(|| format!("cannot create a PID namespace ({})", namespace_fix()))?;
    Ok((views, own_descriptors, process::fork().context(|| "cannot start the sandbox's first process")?))
}

fn enter_namespaces(own_network: bool) -> Result<()> {
    let ids = process::ids();
    let enter = || -> std::io::Result<()> {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        process::map_ids(ids, ids)?;
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
        process::make_mounts_private()
    };
    enter().map_err(|cause| Error::failure(format!("cannot create the sandbox: {cause}. {}", namespace_fix())))?;
    if own_network {
        unshare(CloneFlags::CLONE_NEWNET).context(|| "cannot create the network namespace that [network] needs")?;
    }
    Ok(())
}

/// Returns /dev/fuse and the view's mount, which is not yet attached anywhere.
///
/// This cannot be left to the host, because the kernel requires /dev/fuse to be opened in the mount's user namespace.
/// It is not left to init either: FUSE names callers by their ids in the PID namespace of the process that mounts, and
/// the audit log needs the host's ids.
fn mount_view() -> Result<(File, OwnedFd)> {
    let fuse = File::options().read(true).write(true).open("/dev/fuse").map_err(|cause| {
        let fix = match Errno::from_io_error(&cause) {
            Some(Errno::ACCESS) => "it should have mode 0666",
            _ => "load the fuse module, or start the container with --device /dev/fuse",
        };
        Error::failure(format!("cannot open /dev/fuse: {cause}; {fix}"))
    })?;
    let (fd, uid, gid) = (fuse.as_raw_fd().to_string(), getuid().as_raw().to_string(), getgid().as_raw().to_string());
    let options = [
        ("source", "veilfs"),
        ("subtype", "veilfs"),
        ("fd", &fd),
        ("rootmode", "40000"),
        ("user_id", &uid),
        ("group_id", &gid),
        ("default_permissions", ""),
    ];
    let view = root::filesystem("fuse", &options, MountAttrFlags::MOUNT_ATTR_NODEV)
        .map_err(|cause| Error::failure(format!("cannot mount the view: {cause}; `veilfs doctor` says why")))?;
    Ok((fuse, view))
}

fn wait_and_clean_up(
    init: Pid,
    views: &[OwnedFd],
    own_descriptors: &File,
    supervisor: Option<Channel>,
) -> Result<ExitCode> {
    // This process leaves the user's job, so that it survives to clean up if the whole job is killed.
    let _ = rustix::process::setsid();
    let end = SigSet::from(Signal::SIGPWR);
    if let (Some(supervisor), Ok(end)) = (supervisor, SignalFd::new(&end)) {
        // If this fails, the channel closes, and the sandbox gets no more Unix sockets.
        let _ = supervisor::make_sockets(&supervisor, end.as_fd());
    }
    end.wait().context(|| "cannot wait for the host")?;
    let _ = rustix::process::kill_process(init, rustix::process::Signal::KILL);
    // A killed host cannot exit while one of its own threads waits for the view. Only a forced unmount frees it.
    if rustix::process::fchdir(own_descriptors).is_ok() {
        for view in views {
            let _ = rustix::mount::unmount(view.as_raw_fd().to_string(), UnmountFlags::FORCE | UnmountFlags::DETACH);
        }
    }
    let _ = rustix::process::waitpid(Some(init), WaitOptions::empty());
    Ok(ExitCode::SUCCESS)
}
