//! Sockets on either side of a sandbox's wall.
//!
//! A socket belongs for life to the network namespace that it was made in. A process with threads cannot enter a user
//! namespace, so a helper process does, and hands out fresh sockets. The sandbox cannot see that helper.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use tokio::net::{TcpSocket, TcpStream};

const CONNECT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) enum Side {
    Host,
    Inside(Arc<Namespace>),
}

impl Side {
    pub fn socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        let socket = match self {
            Self::Host => tcp_socket(address.is_ipv6())?,
            Self::Inside(namespace) => namespace.socket(address.is_ipv6())?,
        };
        // Each side has already chosen when to send. Accepted sockets inherit this.
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(TcpSocket::from_std_stream(socket.into()))
    }

    /// Connects to the first of `addresses` that answers.
    pub async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let mut first_failure = None;
        for &address in addresses {
            let attempt = async { tokio::time::timeout(CONNECT_TIME, self.socket(address)?.connect(address)).await? };
            match attempt.await {
                Ok(stream) => return Ok(stream),
                Err(cause) => first_failure = first_failure.or(Some(cause)),
            }
        }
        Err(first_failure.unwrap_or_else(|| io::Error::other("it has no address")))
    }
}

fn tcp_socket(v6: bool) -> io::Result<OwnedFd> {
    let family = if v6 { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// The daemon's end of the helper.
pub(super) struct Namespace {
    channel: Mutex<UnixStream>,
    helper: Child,
}

impl Namespace {
    /// Returns once the helper is in the namespaces of `pid` and loopback is up.
    pub fn of(pid: u32) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let helper = Command::new("/proc/self/exe")
            .arg0("veilfs")
            .args(["guard-stage", &pid.to_string()])
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Out of reach of the terminal's Ctrl-C.
            .process_group(0)
            .spawn()?;
        let namespace = Self { channel: Mutex::new(ours), helper };
        namespace.socket(false)?;
        Ok(namespace)
    }

    fn socket(&self, v6: bool) -> io::Result<OwnedFd> {
        let mut channel = self.channel.lock();
        channel.write_all(&[v6.into()])?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&*channel, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        socket.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "no socket could be made in the sandbox"))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.helper.kill();
        let _ = self.helper.wait();
    }
}

/// The helper: enters the namespaces of `pid`, and answers each byte on standard input with a socket.
pub(crate) fn serve_sockets(pid: u32) -> io::Result<()> {
    let theirs = |kind| format!("/proc/{pid}/ns/{kind}");
    let shared = |kind| io::Result::Ok(fs::read_link(theirs(kind))? == fs::read_link(format!("/proc/self/ns/{kind}"))?);
    if shared("net")? {
        return Err(io::Error::other("it has no network namespace of its own"));
    }
    let network = File::open(theirs("net"))?;
    if !shared("user")? {
        rustix::thread::move_into_link_name_space(File::open(theirs("user"))?.as_fd(), None)?;
    }
    rustix::thread::move_into_link_name_space(network.as_fd(), None)?;
    raise_loopback()?;

    let mut channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut v6 = [0];
    while channel.read(&mut v6)? == 1 {
        let socket = tcp_socket(v6 == [1]);
        let sockets = Vec::from_iter(socket.as_ref().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        rustix::net::sendmsg(&channel, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    }
    Ok(())
}

/// `ip link set lo up`, as one rtnetlink(7) request.
fn raise_loopback() -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let flags = ((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes();
    let header = [&32u32.to_ne_bytes()[..], &libc::RTM_NEWLINK.to_ne_bytes(), &flags, &[0; 8]].concat();
    let link = [[0; 4], LOOPBACK_INDEX.to_ne_bytes(), up, up].concat();
    let mut netlink = File::from(rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?);
    netlink.write_all(&[header, link].concat())?;
    // The answer is a header and a negated errno.
    let mut answer = [0; 20];
    netlink.read_exact(&mut answer)?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}
