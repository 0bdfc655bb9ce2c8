//! The sentry: a small process that ends a FUSE connection when its daemon is killed.
//!
//! The kernel ends a connection only when the last descriptor of /dev/fuse for it is closed. A thread that waits for a
//! request, or for a lock that a request holds, cannot be killed and keeps such a descriptor open. So a killed daemon
//! could wait for ever for an answer that only it can give. The sentry has a descriptor of its own for the connection,
//! and once the daemon has been killed, it fails every request until the daemon's last thread has gone.
//!
//! The sentry is forked and starts no program, because the daemon may be any program that uses the library. It is
//! therefore written with system calls only, and neither allocates nor locks.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{PidfdFlags, WaitOptions};

use super::process::fork_to;
use super::thread::spawn_with_descriptors;

/// The sentry's name and command line. They differ from the daemon's, so that killing the daemon by name spares it.
const NAME: &str = "fuse-sentry";

/// The kernel refuses a read into a buffer that could not hold the largest request.
const REQUEST_ROOM: usize = 17 << 20;

/// This notice makes Linux 6.9 and later hand out again the requests that the daemon has read and not answered.
const RESEND: i32 = 7;
const RESEND_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Opens a descriptor of /dev/fuse that belongs to no connection until it is given to [`join`].
pub(crate) fn open_device() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open("/dev/fuse", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
}

/// Makes `device` a further descriptor for the connection of `mounted`. The kernel fails the requests that were read
/// from one such descriptor as soon as that one is closed.
pub(crate) fn join(device: BorrowedFd, mounted: BorrowedFd) -> io::Result<()> {
    const FUSE_DEV_IOC_CLONE: u32 = rustix::ioctl::opcode::read::<u32>(229, 0) as u32;
    let number = mounted.as_raw_fd();
    // SAFETY: the call reads one 32-bit number through the pointer, which outlives it.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), FUSE_DEV_IOC_CLONE as _, &raw const number) };
    Ok(nix::Error::result(result).map(drop)?)
}

/// Whether the connection of `device` has not ended.
pub(crate) fn is_connected(device: &OwnedFd) -> bool {
    let mut ended = [PollFd::new(device, PollFlags::empty())];
    retry_on_intr(|| rustix::event::poll(&mut ended, Some(&Timespec::default()))) == Ok(0)
}

/// The daemon's hold on its sentry. Drop it only when the connection has ended, or was never made.
pub(crate) struct Sentry {
    /// The sentry shares this with the daemon, which must [`join`] it to the connection.
    pub device: Arc<OwnedFd>,
    abort_path: Option<Sender<CString>>,
    parent: Option<JoinHandle<()>>,
}

impl Sentry {
    /// Call this before the daemon has read any secret or grown large, since the sentry keeps a copy of its memory.
    pub fn start() -> io::Result<Self> {
        let device = open_device()?;
        let number = device.as_raw_fd();
        let ((abort_path, abort_paths), (report, started)) = (channel::<CString>(), channel());
        // The pipe's only writer is in this thread's own descriptor table. So it closes when the process is killed,
        // whatever other threads are waiting for.
        let parent = spawn_with_descriptors(NAME, &[(device.as_fd(), number)], move || {
            // SAFETY: this thread's table has the descriptor, and nothing in the thread closes it.
            let device = unsafe { BorrowedFd::borrow_raw(number) };
            let fork = || {
                let daemon = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
                let (reader, writer) = io::pipe()?;
                let (title, mut buffer) = (Title::prepare(), vec![0; REQUEST_ROOM]);
                let child = fork_to(&[device, daemon.as_fd(), reader.as_fd()], || {
                    title.iter().for_each(Title::set);
                    wait_for_the_end(reader.as_fd(), &mut buffer);
                    fail_requests(device, daemon.as_fd(), &mut buffer);
                })?;
                io::Result::Ok((child, writer))
            };
            match fork() {
                Ok((child, mut writer)) => {
                    let _ = report.send(Ok(()));
                    abort_paths.into_iter().for_each(|path| drop(writer.write_all(path.as_bytes_with_nul())));
                    drop(writer);
                    let _ = retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()));
                }
                Err(cause) => drop(report.send(Err(cause))),
            }
        })?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { device: device.into(), abort_path: Some(abort_path), parent: Some(parent) })
    }

    /// Names the file by which the connection can be aborted, on machines that have it. Before Linux 6.9, only that
    /// frees a thread of the daemon that waits for a request which the daemon has already read.
    pub fn may_abort_by(&self, path: String) {
        if let (Some(sentry), Ok(path)) = (&self.abort_path, CString::new(path)) {
            let _ = sentry.send(path);
        }
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        self.abort_path = None;
        self.parent.take().map(JoinHandle::join);
    }
}

/// Where the process's command line is in its memory, and what the sentry writes over it.
struct Title(u64, Vec<u8>);

impl Title {
    fn prepare() -> Option<Self> {
        let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
        // The start and the end of the command line are fields 48 and 49, and the name is field 2.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(45).map(str::parse::<u64>);
        let (start, end) = (fields.next()?.ok()?, fields.next()?.ok()?);
        let mut title = NAME.as_bytes().to_vec();
        title.resize(end.checked_sub(start + 1)? as usize, 0);
        Some(Self(start, title))
    }

    fn set(&self) {
        if let Ok(memory) = rustix::fs::open(c"/proc/self/mem", OFlags::WRONLY, Mode::empty()) {
            let _ = rustix::io::pwrite(memory, &self.1, self.0);
        }
    }
}

/// Returns when the daemon has been killed or has dropped its [`Sentry`], after aborting the connection if it can.
fn wait_for_the_end(daemon: BorrowedFd, buffer: &mut [u8]) {
    // The file is opened at once, since its number may go to another connection when this one has ended.
    let mut abort: Option<File> = None;
    while let Ok(length @ 1..) = retry_on_intr(|| rustix::io::read(daemon, &mut *buffer)) {
        let path = CStr::from_bytes_until_nul(&buffer[..length]).unwrap_or_default();
        abort = rustix::fs::open(path, OFlags::WRONLY, Mode::empty()).ok().map(File::from);
    }
    let _ = abort.map(|mut file| file.write(b"1"));
}

/// Answers each request as the kernel does for a dead mount, until the daemon has gone or the connection has ended.
fn fail_requests(device: BorrowedFd, daemon: BorrowedFd, buffer: &mut [u8]) {
    let send = |code: i32, request: &[u8]| {
        let mut header = [0; 16];
        header[..4].copy_from_slice(&16u32.to_ne_bytes());
        header[4..8].copy_from_slice(&code.to_ne_bytes());
        header[8..].copy_from_slice(request);
        let _ = rustix::io::write(device, &header);
    };
    loop {
        send(RESEND, &[0; 8]);
        match rustix::io::read(device, &mut *buffer) {
            Ok(_) => send(-libc::ENOTCONN, &buffer[8..16]),
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => {}
            Err(_) => return,
        }
        let mut ready = [daemon, device].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut ready, Some(&RESEND_EVERY));
        if !ready[0].revents().is_empty() {
            return;
        }
    }
}
