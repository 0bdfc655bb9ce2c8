//! Keeps the host's abstract sockets shut for a sandbox that shares the host's network.
//!
//! An abstract name is looked up in the network namespace in which the calling socket was created, whereas a path is
//! looked up in the caller's filesystem. So the supervisor has each Unix socket of the sandbox created in an empty
//! network namespace, and hands it to the program that asked for it. The kernel then makes every `connect` and `sendto`
//! itself. No address is ever checked, so there is none that a program could change after the check.
//!
//! The *maker* of these sockets is the namespace process. The host cannot be, since it has several threads.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, unshare};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::sandbox::seccomp::X32;
use crate::sys::listener::{Call, Listener};

/// What the supervisor asks of the maker. The reply is a [`Made`], which comes with the sockets.
#[derive(Serialize, Deserialize)]
struct Order {
    /// The socket's type with its flags, as the program gave it.
    kind: u32,
    pair: bool,
}

/// The error is an errno.
type Made = Result<(), i32>;

/// Runs the maker, until `end` becomes readable or the supervisor has gone.
pub(in crate::sandbox) fn make_sockets(supervisor: &Channel, end: BorrowedFd) -> std::io::Result<()> {
    let entered: Made = unshare(CloneFlags::CLONE_NEWNET).map_err(|errno| errno as i32);
    supervisor.send(&entered, &[])?;
    while entered.is_ok() {
        let mut ready = [PollFd::new(&end, PollFlags::IN), PollFd::new(supervisor, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        if !ready[0].revents().is_empty() {
            break;
        }
        let (Order { kind, pair }, _) = supervisor.receive()?;
        let (family, kind, flags) = (AddressFamily::UNIX, SocketType::from_raw(kind), SocketFlags::empty());
        let sockets = match pair {
            true => rustix::net::socketpair(family, kind, flags, None).map(|(one, other)| vec![one, other]),
            false => rustix::net::socket_with(family, kind, flags, None).map(|socket| vec![socket]),
        };
        let made: Made = sockets.as_ref().map(drop).map_err(|errno| errno.raw_os_error());
        supervisor.send(&made, &Vec::from_iter(sockets.iter().flatten().map(AsFd::as_fd)))?;
    }
    Ok(())
}

/// Returns once the maker is in its empty network namespace.
pub(super) fn wait_for_maker(maker: OwnedFd) -> Result<Channel> {
    let maker = Channel::from(maker);
    receive(&maker).context(|| {
        "cannot create the network namespace that keeps the host's abstract sockets shut (see the sysctl \
         user.max_net_namespaces)"
    })?;
    Ok(maker)
}

fn receive(maker: &Channel) -> rustix::io::Result<Vec<OwnedFd>> {
    let (made, sockets) = maker.receive::<Made>().map_err(|_| Errno::IO)?;
    made.map(|()| sockets).map_err(Errno::from_raw_os_error)
}

/// Does what a call of `socket` or `socketpair` asks for, and returns its result.
pub(super) fn answer(listener: &Listener, call: &Call, maker: &Channel) -> rustix::io::Result<i32> {
    let [_, kind, _, array, ..] = call.arguments;
    let (kind, pair) = (kind as u32, call.number & !X32 == libc::SYS_socketpair);
    maker.send(&Order { kind, pair }, &[]).map_err(|_| Errno::IO)?;
    let give = |socket: &OwnedFd| listener.give(call, socket.as_fd(), kind & libc::SOCK_CLOEXEC as u32 != 0);
    match &receive(maker)?[..] {
        [socket] if !pair => give(socket),
        [one, other] => {
            let numbers = [give(one)?, give(other)?].map(i32::to_ne_bytes).concat();
            let place = RemoteIoVec { base: array as usize, len: numbers.len() };
            process_vm_writev(
                nix::unistd::Pid::from_raw(call.thread.cast_signed()),
                &[IoSlice::new(&numbers)],
                &[place],
            )
            .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
            Ok(0)
        }
        // The kernel drops the descriptors of a message when this process has no room for them.
        _ => Err(Errno::NFILE),
    }
}
