//! Why a request on the view has no answer.
//!
//! A fault travels up to the FUSE adapter, which logs it and gives its errno to the kernel. Nothing on the way logs it.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;
use std::time::{Duration, Instant};

use crate::backing::Errno;

/// How long a brief wait lasts at most.
pub(crate) const BRIEF: Duration = Duration::from_millis(5);

/// The result of work that is done for a request.
pub(crate) type Answer<T> = Result<T, Fault>;

#[derive(Debug)]
pub(crate) enum Fault {
    /// The call was made with [`Wait::Briefly`] and would take long. It can be made again with [`Wait::AsNeeded`].
    WouldBlock,
    /// The request fails, as requests do in normal use. `VEILFS_LOG=debug` shows the cause, which never holds a value.
    Failed(Errno, Cow<'static, str>),
    /// The request fails because of something that the user must mend, so the advice is always shown.
    Broken(Errno, String),
}

/// How long a call may take. The few threads that receive requests never wait long, so that no request holds up another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Briefly,
    AsNeeded,
}

impl Wait {
    /// Called before work that takes long.
    pub fn allow_slow_work(self) -> Answer<()> {
        if self == Self::AsNeeded { Ok(()) } else { Err(Fault::WouldBlock) }
    }
}

/// How often long work looks whether its caller is being ended.
pub(crate) const CALLER_CHECK: Duration = Duration::from_millis(50);

thread_local! {
    /// The process that waits for this thread's request, and when it was last looked at.
    static CALLER: Cell<Option<(u32, Instant)>> = const { Cell::new(None) };
}

/// Says that this thread does nothing but answer a request of the process `pid`.
pub(crate) fn work_for(pid: u32) {
    CALLER.set(Some((pid, Instant::now())));
}

/// Long work calls this often, and fails once the process that waits for it has been told to end. The kernel cannot kill
/// a process while its request is being answered.
///
/// The kernel's own notice of an interrupt would not do. It comes only once, and also for harmless signals, such as a
/// timer's, after which the program does not expect `open` to fail.
pub(crate) fn check_caller() -> Answer<()> {
    let Some((pid, _)) = CALLER.get().filter(|(_, checked)| checked.elapsed() >= CALLER_CHECK) else { return Ok(()) };
    work_for(pid);
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let signals = |field: &str| {
        let mask = status.lines().find_map(|line| line.strip_prefix(field));
        mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
    };
    let pending = (signals("SigPnd:") | signals("ShdPnd:")) & !signals("SigBlk:");
    match [libc::SIGKILL, libc::SIGINT, libc::SIGTERM].iter().any(|signal| pending >> (signal - 1) & 1 == 1) {
        true => Err(Fault::new(Errno::INTR, "the process that asked has been told to end")),
        false => Ok(()),
    }
}

impl Fault {
    pub fn new(errno: Errno, cause: impl Into<Cow<'static, str>>) -> Self {
        Self::Failed(errno, cause.into())
    }

    pub fn errno(&self) -> Errno {
        match self {
            Self::WouldBlock => Errno::IO,
            Self::Failed(errno, _) | Self::Broken(errno, _) => *errno,
        }
    }
}

/// A bare errno is the answer of a system call on a real file.
impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::new(errno, "the real filesystem gave this error")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WouldBlock => f.write_str("it would take long"),
            Self::Failed(errno, cause) => write!(f, "{errno}: {cause}"),
            Self::Broken(_, advice) => f.write_str(advice),
        }
    }
}
