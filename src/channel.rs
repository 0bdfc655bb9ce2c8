//! Sends messages, with file descriptors attached, from one veilfs process to another.
//!
//! This is the only place where veilfs passes descriptors between its own processes. A *stage* is a process that veilfs
//! starts by running itself with a hidden command. A stage gets its end of the channel as standard input.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use parking_lot::Mutex;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

const MAX_DESCRIPTORS: usize = 4;
/// This is enough for the longest command line that the kernel takes by default, with each byte written as a number.
const MAX_LENGTH: usize = 16 << 20;

/// One end of a Unix socket. Each message is sent as its length followed by its JSON. Any thread may send, but only one
/// thread at a time may receive.
pub(crate) struct Channel(UnixStream, Mutex<()>);

impl Channel {
    /// Returns a channel, and a command that runs veilfs with `arguments` and has the other end as its standard input.
    pub fn to_stage(arguments: &[&str]) -> io::Result<(Self, Command)> {
        let (ours, theirs) = Self::pair()?;
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "veilfs");
        command.args(arguments).stdin(OwnedFd::from(theirs.0)).stdout(Stdio::null());
        Ok((ours, command))
    }

    /// Returns the stage's end of the channel that [`Self::to_stage`] made, and points standard input at /dev/null.
    pub fn of_stage() -> io::Result<Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok(Self::from(socket))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (OwnedFd::from(one).into(), OwnedFd::from(other).into()))
    }

    /// Makes [`Self::receive`] fail from now on, also in a thread that is waiting in it.
    pub fn stop_receiving(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Read);
    }

    /// Tells the other side that this one has gone.
    pub fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let body = Zeroizing::new(serde_json::to_vec(message)?);
        let length = u32::try_from(body.len()).map_err(io::Error::other)?.to_ne_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors"));
        }
        let _turn = self.1.lock();
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&length)], &mut attached, SendFlags::NOSIGNAL)
        })?;
        (&self.0).write_all(&length[sent..])?;
        (&self.0).write_all(&body)
    }

    /// Waits for the next message and its descriptors. Fails with `UnexpectedEof` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let got = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut attached, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut descriptors = Vec::new();
        for message in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        (&self.0).read_exact(&mut length[got.bytes..])?;
        let length = u32::from_ne_bytes(length) as usize;
        if length > MAX_LENGTH {
            return Err(io::Error::other("the message is too long"));
        }
        let mut body = Zeroizing::new(vec![0; length]);
        (&self.0).read_exact(&mut body)?;
        // serde's own error is dropped because it may quote the message, which can hold a secret.
        let message = serde_json::from_slice(&body).map_err(|_| io::Error::other("the message is malformed"))?;
        Ok((message, descriptors))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into(), Mutex::default())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
