//! Makes veilfs behave in the user's shell as the command that it runs would.
//!
//! `veilfs run` and `veilfs task` stand between the shell and a command. They pass signals on to the command, stop when
//! it stops, and exit with its status, so that Ctrl-C, Ctrl-Z and `fg` work as usual.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use signal_hook::consts::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::error::{Context, Result};

/// The signals that veilfs does not act on itself, but passes on to the command.
pub(crate) const PASSED_ON: [i32; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT];

/// Starts catching the signals to pass on, and `also`. The flag is set whenever a SIGTSTP arrives, for [`stop_like`].
pub(crate) fn catch_signals(also: Option<i32>) -> Result<(Signals, Arc<AtomicBool>)> {
    let asked_to_stop = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTSTP, asked_to_stop.clone()).context(|| "cannot catch signals")?;
    Ok((Signals::new(PASSED_ON.into_iter().chain(also)).context(|| "cannot catch signals")?, asked_to_stop))
}

fn terminal() -> Option<File> {
    File::open("/dev/tty").ok()
}

pub(crate) fn in_foreground() -> bool {
    terminal().is_some_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Stops this process because the command has stopped with `status`, and returns when this process is continued.
/// `asked_to_stop` says whether this process has received a SIGTSTP itself, and is cleared.
pub(crate) fn stop_like(status: ExitStatus, asked_to_stop: &AtomicBool) {
    let asked = asked_to_stop.swap(false, Ordering::Relaxed);
    // The terminal sends these two to the whole job, so this process has stopped and been continued already.
    if matches!(status.stopped_signal(), Some(libc::SIGTTIN | libc::SIGTTOU)) {
        return;
    }
    if asked {
        let _ = signal::raise(Signal::SIGSTOP);
    } else if in_foreground() {
        // A program that reads Ctrl-Z as a key then stops its whole job. From inside the sandbox it cannot signal the
        // job's other processes, so that is done here.
        let _ = signal::kill(Pid::from_raw(0), Signal::SIGSTOP);
    }
}

/// Makes this job the terminal's foreground again if the process group that has it is gone. A shell in the sandbox
/// takes the terminal, and cannot give it back because it cannot see this process group.
pub(super) fn reclaim_terminal() {
    if let Some(terminal) = terminal()
        && tcgetpgrp(&terminal)
            .is_ok_and(|group| group.as_raw() > 0 && signal::killpg(group, None) == Err(Errno::ESRCH))
        && SigSet::from(Signal::SIGTTOU).thread_block().is_ok()
    {
        let _ = tcsetpgrp(terminal, getpgrp());
    }
}

/// Returns the command's exit code, or 128 plus the signal that killed it. If that was SIGINT, this process kills
/// itself with SIGINT too, since a shell ends a loop only when its child dies that way.
pub(crate) fn exit_like(status: ExitStatus) -> ExitCode {
    if status.signal() == Some(SIGINT) {
        let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
    }
    ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}
