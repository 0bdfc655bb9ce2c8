//! Lets a hook decide where a program's TCP connection goes.
//!
//! The supervisor reads the address from the program's memory, and takes a copy of its socket. To redirect the
//! connection, it connects that copy itself, so what the program changes meanwhile has no effect.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::sys::connection::{Answer, Attempt, Hook, Source};
use crate::sys::listener::{Call, Listener, Reply};

/// Answers a call of `connect`, at once or from a new thread.
pub(super) fn answer(listener: &Arc<Listener>, call: Call, hook: &Hook) {
    // Whatever is no TCP connection, or is malformed, is left to the kernel.
    let Some((attempt, socket)) = inspect(listener, &call) else { return listener.reply(&call, Reply::Continue) };
    let (address, announce) = match hook(&attempt) {
        Answer::AsAsked => return listener.reply(&call, Reply::Continue),
        Answer::Refuse(errno) => return listener.reply(&call, Reply::Return(Err(errno))),
        Answer::Redirect(address, announce) => (address, announce),
    };
    let blocks = !rustix::fs::fcntl_getfl(&socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK));
    let its_listener = listener.clone();
    let connect = move || its_listener.reply(&call, Reply::Return(redirect(socket, address, announce).map(|()| 0)));
    if !blocks {
        connect();
    } else if std::thread::Builder::new().name("connect".into()).spawn(connect).is_err() {
        listener.reply(&call, Reply::Return(Err(Errno::NOBUFS)));
    }
}

fn inspect(listener: &Listener, call: &Call) -> Option<(Attempt, OwnedFd)> {
    let destination = destination(call)?;
    let status = std::fs::read(format!("/proc/{}/status", call.thread)).ok()?;
    let pid = String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("Tgid:\t")?.parse().ok())?;
    let socket = take_descriptor(pid, call.arguments[0] as RawFd).ok()?;
    listener.check(call).ok()?;
    let is_tcp = matches!(sockopt::socket_domain(&socket).ok()?, AddressFamily::INET | AddressFamily::INET6)
        && sockopt::socket_type(&socket).ok()? == SocketType::STREAM;
    is_tcp.then_some((Attempt { pid, destination }, socket))
}

/// Reads the caller's `sockaddr_in` or `sockaddr_in6`.
fn destination(call: &Call) -> Option<SocketAddr> {
    let mut buffer = [0; size_of::<libc::sockaddr_in6>()];
    let length = buffer.len().min(call.arguments[2] as u32 as usize);
    let (family, rest) = super::read_memory(call, call.arguments[1], &mut buffer[..length])?.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let address = match u16::from_ne_bytes(*family).into() {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((address.to_canonical(), u16::from_be_bytes(*port)).into())
}

/// Returns a copy of the descriptor `number` of the process `pid`.
pub(super) fn take_descriptor(pid: u32, number: RawFd) -> Result<OwnedFd> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(Errno::SRCH)?;
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    rustix::process::pidfd_getfd(process, number, PidfdGetfdFlags::empty())
}

fn redirect(socket: OwnedFd, mut to: SocketAddr, announce: Box<dyn FnOnce(Source) + Send>) -> Result<()> {
    let local = || SocketAddr::try_from(rustix::net::getsockname(&socket)?);
    let unbound = local()?.port() == 0;
    if let (IpAddr::V4(address), SocketAddr::V6(_)) = (to.ip(), local()?) {
        to.set_ip(address.to_ipv6_mapped().into());
        if unbound {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
    }
    // The socket gets its address now, since the server may accept the connection before `connect` returns.
    if unbound {
        rustix::net::bind(&socket, &SocketAddr::new(to.ip(), 0))?;
    }
    let bound = local()?;
    let from = if bound.ip().to_canonical().is_unspecified() { to.ip() } else { bound.ip() };
    let address = (from.to_canonical(), bound.port()).into();
    announce(Source { address, _socket: rustix::io::fcntl_dupfd_cloexec(&socket, 0)? });
    rustix::io::retry_on_intr(|| rustix::net::connect(&socket, &to))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::sync::mpsc::channel;
    use std::time::Duration;

    use super::super::{Duties, Supervisor, listen};
    use super::*;

    #[test]
    fn the_hook_decides_where_each_tcp_connection_goes() {
        let [asked, refused, moved, server] = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [asked_at, refused_at, moved_at, server_at] =
            [&asked, &refused, &moved, &server].map(|its| its.local_addr().unwrap());
        let ((hand_over, listener), (go, started), (tell, sources)) = (channel(), channel(), channel());
        let program = std::thread::spawn(move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            hand_over.send(listen(Duties { tcp: true, ..Duties::default() }).unwrap().0).unwrap();
            started.recv().unwrap();
            assert_eq!(TcpStream::connect(asked_at).unwrap().peer_addr().unwrap(), asked_at);
            assert_eq!(Errno::from_io_error(&TcpStream::connect(refused_at).unwrap_err()), Some(Errno::ACCESS));
            UdpSocket::bind("127.0.0.1:0").unwrap().connect(refused_at).unwrap();
            let mapped: SocketAddr = format!("[::ffff:127.0.0.1]:{}", moved_at.port()).parse().unwrap();
            // With a time limit, the socket does not block.
            let limit = Duration::from_secs(60);
            [TcpStream::connect(moved_at), TcpStream::connect_timeout(&moved_at, limit), TcpStream::connect(mapped)]
                .map(|stream| stream.unwrap())
        });
        let supervisor = Supervisor::start(listener.recv().unwrap(), std::process::id(), None, Vec::new()).unwrap();
        assert!(supervisor.capture(Arc::new(move |attempt| {
            let (tell, pid) = (tell.clone(), attempt.pid);
            match attempt.destination {
                to if to == refused_at => Answer::Refuse(Errno::ACCESS),
                to if to == moved_at => {
                    Answer::Redirect(server_at, Box::new(move |from| tell.send((pid, from.address)).unwrap()))
                }
                _ => Answer::AsAsked,
            }
        })));
        go.send(()).unwrap();
        for _stream in program.join().unwrap() {
            assert_eq!(sources.recv().unwrap(), (std::process::id(), server.accept().unwrap().1));
        }
    }
}
