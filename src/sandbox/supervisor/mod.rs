//! The supervisor, which answers some of the system calls of a sandbox in place of the kernel.
//!
//! Init applies a seccomp filter that holds those calls, and hands its listener to a thread of the host. A process can
//! have only one listener, so this one thread has all of these duties:
//!
//! - [`unix`] keeps the host's abstract sockets shut on a kernel whose Landlock cannot.
//! - [`tcp`] lets a hook decide where each TCP connection goes.
//! - [`removal`] lets a private directory that is mounted natively be removed and renamed.
//!
//! A sandbox that needs none of them has no such filter and no such thread.

mod removal;
mod tcp;
mod unix;

use std::error::Error;
use std::io::IoSliceMut;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{SeccompCmpArgLen, SeccompCondition, SeccompRule};

use super::seccomp::{X32, holding, when};
use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::sys::connection::Hook;
use crate::sys::listener::{Call, Listener, Reply};
use crate::view::NativeDir;

pub(super) use unix::make_sockets;

/// The duties that a sandbox needs of its supervisor.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Duties {
    pub unix: bool,
    pub tcp: bool,
    pub removal: bool,
}

/// Makes the calls of this thread, and of all that it starts, wait for the supervisor.
pub(super) fn listen(Duties { unix, tcp, removal }: Duties) -> Result<Listener, Box<dyn Error>> {
    let mut calls = if removal { removal::calls()? } else { Vec::new() };
    if unix {
        calls.push((libc::SYS_socket, vec![when(0, Eq, libc::AF_UNIX as _)?]));
        // Only a datagram socket can be connected a second time, so other pairs are harmless. The mask makes this
        // match SOCK_RAW too, which is another name for SOCK_DGRAM here.
        let datagrams = vec![
            SeccompCondition::new(0, SeccompCmpArgLen::Dword, Eq, libc::AF_UNIX as _)?,
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, MaskedEq(0xe), libc::SOCK_DGRAM as _)?,
        ];
        calls.push((libc::SYS_socketpair, vec![SeccompRule::new(datagrams)?]));
    }
    if tcp {
        calls.push((libc::SYS_connect, Vec::new()));
    }
    Ok(Listener::install(&holding(calls)?)?)
}

/// Whether a sandbox can have a supervisor. It cannot if this process has a listener already.
pub(super) fn is_possible() -> bool {
    // Both changes affect only the thread that makes them.
    let duties = Duties { unix: true, ..Duties::default() };
    let attempt = move || rustix::thread::set_no_new_privs(true).is_ok() && listen(duties).is_ok();
    std::thread::Builder::new().spawn(attempt).is_ok_and(|thread| thread.join().unwrap_or(false))
}

/// Reads as much of the caller's memory at `address` as there is, up to the length of `buffer`.
fn read_memory<'a>(call: &Call, address: u64, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let place = RemoteIoVec { base: address as usize, len: buffer.len() };
    let caller = nix::unistd::Pid::from_raw(call.thread.cast_signed());
    let length = process_vm_readv(caller, &mut [IoSliceMut::new(buffer)], &[place]).ok()?;
    Some(&buffer[..length])
}

/// The host's handle on the supervisor's thread, which ends by itself when the sandbox has.
#[derive(Default)]
pub(crate) struct Supervisor {
    /// The place for the hook, if there is a thread and it can reach into the sandbox's processes.
    hook: Option<Arc<OnceLock<Hook>>>,
}

struct Worker {
    listener: Arc<Listener>,
    /// The name that /proc gives the sandbox's network namespace.
    network: PathBuf,
    /// Leads to the namespace process, if that makes the sandbox's Unix sockets.
    maker: Option<Channel>,
    hook: Arc<OnceLock<Hook>>,
    /// The private directories that are still mounted natively.
    mounted: Vec<NativeDir>,
}

impl Supervisor {
    /// Starts the thread. `namespaces` is the id of the namespace process. `maker` leads to that process if it makes
    /// the sandbox's Unix sockets.
    pub(super) fn start(
        listener: OwnedFd,
        namespaces: u32,
        maker: Option<OwnedFd>,
        mounted: Vec<NativeDir>,
    ) -> Result<Self> {
        let failed = || "cannot supervise the sandbox's sockets";
        let maker = maker.map(unix::wait_for_maker).transpose()?;
        // A namespace process that makes sockets has left the sandbox's network, which is then that of the host.
        let member = if maker.is_some() { "self".into() } else { namespaces.to_string() };
        let network = std::fs::read_link(format!("/proc/{member}/ns/net")).context(failed)?;
        let hook = Arc::<OnceLock<Hook>>::default();
        let mut worker = Worker { listener: Arc::new(Listener(listener)), network, maker, hook: hook.clone(), mounted };
        worker.listener.take_turns();
        let serve = move || {
            if let Err(cause) = worker.serve() {
                tracing::error!("{}: {cause}; programs that need one will hang, so start the sandbox again", failed());
            }
        };
        std::thread::Builder::new().name("supervisor".into()).spawn(serve).context(failed)?;
        Ok(Self { hook: tcp::take_descriptor(namespaces, 0).is_ok().then_some(hook) })
    }

    /// Lets `hook` decide about every TCP connection from now on. Returns false if this machine does not allow that.
    /// The plan must have asked for it.
    pub fn capture(&self, hook: Hook) -> bool {
        self.hook.as_ref().is_some_and(|place| place.set(hook).is_ok())
    }
}

impl Worker {
    fn serve(&mut self) -> rustix::io::Result<()> {
        loop {
            let mut ready = [PollFd::new(&self.listener, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
            if ready[0].revents().contains(PollFlags::HUP) {
                return Ok(());
            }
            match self.listener.receive() {
                Ok(call) => match removal::answer(&call, &mut self.mounted) {
                    Some(reply) => self.listener.reply(&call, reply),
                    None => self.answer(call),
                },
                Err(Errno::NOENT) => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    fn answer(&self, call: Call) {
        match (call.number & !X32, self.hook.get(), &self.maker) {
            _ if self.has_left_the_network(&call) => self.listener.reply(&call, Reply::Continue),
            (libc::SYS_connect, Some(hook), _) => tcp::answer(&self.listener, call, hook),
            (libc::SYS_connect, None, _) => self.listener.reply(&call, Reply::Continue),
            (_, _, Some(maker)) => {
                self.listener.reply(&call, Reply::Return(unix::answer(&self.listener, &call, maker)))
            }
            (_, _, None) => self.listener.reply(&call, Reply::Return(Err(Errno::NOSYS))),
        }
    }

    /// Whether the caller is in a network namespace that was made inside the sandbox, as browsers make them. Only the
    /// caller itself can change that, and it is waiting.
    fn has_left_the_network(&self, call: &Call) -> bool {
        std::fs::read_link(format!("/proc/{}/ns/net", call.thread)).is_ok_and(|network| network != self.network)
    }
}
