//! The list of the sessions that are running, and the way to ask them something.
//!
//! Each session has two files in `running/`, beside the projects' state directories: `RUN.json` describes it, and
//! `RUN.socket` takes requests. A session that was killed leaves them behind, and its socket then refuses connections.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Reply, Request};
use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::session::Session;
use crate::text::shown;
use crate::{backing, state};

/// How long a session gets to answer, which may take a walk of its project.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a command waits for git's shadow to be rebuilt.
const GIT_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub(crate) struct About {
    /// The run's id in the audit log.
    pub run: String,
    /// `run`, `mount` or `task`.
    pub kind: String,
    /// The program, the mount point or the task.
    pub subject: String,
    pub pid: u32,
    pub started: Timestamp,
    /// The project, and then the further directories.
    pub roots: Vec<OsString>,
}

impl About {
    pub(super) fn new(session: &Session, kind: &str, subject: String) -> Self {
        let (run, roots) =
            (session.log().run().into(), session.views().map(|it| (&it.project().root).into()).collect());
        Self { run, kind: kind.into(), subject, pid: std::process::id(), started: Timestamp::now(), roots }
    }

    /// Whether the session serves `dir`, a part of it, or a directory around it.
    fn concerns(&self, dir: &Path) -> bool {
        self.roots.iter().map(Path::new).any(|root| root.starts_with(dir) || dir.starts_with(root))
    }
}

impl std::fmt::Display for About {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} ({})", self.kind, self.subject, self.run)
    }
}

fn dir() -> Result<PathBuf> {
    Ok(state::home()?.join("running"))
}

/// Calls `work` with a path to the socket of the entry `file` that is short enough for a socket's address.
fn with_socket<T>(file: &Path, work: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let (dir, name) = file.parent().zip(file.file_name()).ok_or(ErrorKind::NotFound)?;
    let dir = File::open(dir)?;
    work(backing::by_descriptor(&dir).join(name).with_extension("socket"))
}

fn remove(file: &Path) {
    let _ = fs::remove_file(file);
    let _ = fs::remove_file(file.with_extension("socket"));
}

/// A session's place on the list. Dropping it takes the session off.
pub(super) struct Entry {
    file: PathBuf,
    listener: OwnedFd,
}

impl Entry {
    pub fn create(about: &About) -> Result<Self> {
        let file = dir()?.join(format!("{}.json", about.run));
        Ok(Self { listener: Self::listen(&file, about)?, file })
    }

    fn listen(file: &Path, about: &About) -> Result<OwnedFd> {
        state::create_private(&dir()?)?;
        remove(file);
        // The description comes second, so that whoever finds it can tell by the socket whether the session lives.
        let listen = || {
            let listener = with_socket(file, UnixListener::bind)?;
            listener.set_nonblocking(true)?;
            fs::write(file, serde_json::to_vec(about)?).map(|()| listener.into())
        };
        listen().context(|| format!("cannot list this view in {}", shown(file)))
    }

    /// Makes the files again after they have been removed.
    pub fn renew(&mut self, about: &About) {
        if let Ok(listener) = Self::listen(&self.file, about) {
            self.listener = listener;
        }
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn listener(&self) -> &OwnedFd {
        &self.listener
    }

    pub fn accept(&self) -> Option<UnixStream> {
        rustix::net::accept_with(&self.listener, rustix::net::SocketFlags::CLOEXEC).ok().map(UnixStream::from)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        remove(&self.file);
    }
}

/// The field `name` of the status of the process `who`.
fn status_field(who: impl std::fmt::Display, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{who}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().into()))
}

fn peer(socket: &UnixStream) -> Option<i32> {
    Some(rustix::net::sockopt::socket_peercred(socket).ok()?.pid.as_raw_pid())
}

/// Whether the client is known not to be in a PID namespace below this process's, as all that a sandbox holds is.
pub(super) fn is_outside(client: &UnixStream) -> bool {
    let depth = |who: String| status_field(who, "NSpid:").map(|ids| ids.split_whitespace().count());
    peer(client).and_then(|pid| depth(pid.to_string())).is_some_and(|theirs| Some(theirs) == depth("self".into()))
}

/// A session that is running.
pub(crate) struct Running {
    pub about: About,
    file: PathBuf,
}

/// Why a session has not answered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Silence {
    /// It is stopped, as by Ctrl-Z, and gets the request when it continues.
    Suspended,
    NoAnswer,
    Ended,
}

/// The sessions that serve `dir`, a part of it or a directory around it, the oldest first.
pub(crate) fn around(dir: &Path) -> Result<Vec<Running>> {
    let files = self::dir()?.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let read = |file: PathBuf| Some(Running { about: serde_json::from_slice(&fs::read(&file).ok()?).ok()?, file });
    let all = files.filter(|file| file.extension().is_some_and(|it| it == "json")).filter_map(read);
    let mut found =
        Vec::from_iter(all.filter(|it| it.about.concerns(dir) && it.connect().err() != Some(Silence::Ended)));
    found.sort_by_key(|running| running.about.started);
    Ok(found)
}

impl Running {
    fn connect(&self) -> Result<UnixStream, Silence> {
        with_socket(&self.file, UnixStream::connect).map_err(|cause| match cause.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
                remove(&self.file);
                Silence::Ended
            }
            _ => Silence::NoAnswer,
        })
    }

    /// Returns the answer once the session has put its latest policy in force.
    pub fn ask(&self, request: &Request) -> Result<Reply, Silence> {
        let socket = self.connect()?;
        let is_stopped =
            peer(&socket).and_then(|pid| status_field(pid, "State:")).is_some_and(|it| it.starts_with('T'));
        // A sandbox must not widen at some later time, when the user has been told that it has not.
        if is_stopped && matches!(request, Request::Allow(_)) {
            return Err(Silence::Suspended);
        }
        let _ = socket.set_read_timeout(Some(PATIENCE));
        let session = Channel::from(OwnedFd::from(socket));
        session.send(request, &[]).or(Err(Silence::Ended))?;
        if is_stopped {
            return Err(Silence::Suspended);
        }
        session.receive().map(|(reply, _)| reply).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => Silence::Ended,
            _ => Silence::NoAnswer,
        })
    }

    /// As [`Self::ask`], but it also waits a while for git's shadow to follow.
    pub fn ask_and_wait(&self, request: &Request) -> Result<Reply, Silence> {
        let (mut reply, deadline) = (self.ask(request)?, Instant::now() + GIT_PATIENCE);
        while reply.status.git_is_behind && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
            reply.status = self.ask(&Request::Status)?.status;
        }
        Ok(reply)
    }
}

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Suspended => "is suspended",
            Self::NoAnswer => "does not answer",
            Self::Ended => "has ended",
        })
    }
}
