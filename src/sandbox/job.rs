//! Makes this process stop and end as the command that it stands for does, so that the user's shell sees no difference.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use nix::errno::Errno;
use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use signal_hook::consts::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};

/// The signals that are the command's to handle.
pub(crate) const PASSED_ON: [i32; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT];

fn terminal() -> Option<File> {
    File::open("/dev/tty").ok()
}

pub(crate) fn in_foreground() -> bool {
    terminal().is_some_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Returns once this process is continued. `asked` is whether it has had a SIGTSTP itself.
pub(crate) fn stop_like(status: ExitStatus, asked: bool) {
    // The terminal sends these two to the whole job, so this process has stopped and been continued already.
    if matches!(status.stopped_signal(), Some(libc::SIGTTIN | libc::SIGTTOU)) {
        return;
    }
    if asked {
        let _ = signal::raise(Signal::SIGSTOP);
    } else if in_foreground() {
        // A program that reads Ctrl-Z as a key stops its whole job, but from inside it cannot signal the rest.
        let _ = signal::kill(Pid::from_raw(0), Signal::SIGSTOP);
    }
}

/// A shell inside takes the terminal, and cannot give it back to a process group that it cannot see.
pub(super) fn reclaim_terminal() {
    if let Some(terminal) = terminal()
        && tcgetpgrp(&terminal)
            .is_ok_and(|group| group.as_raw() > 0 && signal::killpg(group, None) == Err(Errno::ESRCH))
        && SigSet::from(Signal::SIGTTOU).thread_block().is_ok()
    {
        let _ = tcsetpgrp(terminal, getpgrp());
    }
}

/// The command's exit code, or 128 plus its signal. SIGINT is raised instead, since only that ends a shell's loop.
pub(crate) fn exit_like(status: ExitStatus) -> ExitCode {
    if status.signal() == Some(SIGINT) {
        let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
    }
    ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}
