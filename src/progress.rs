//! Shows on a terminal what veilfs is waiting for, once the wait has lasted a second.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;
use rustix::termios::{LocalModes, tcgetattr};

const UNSHOWN: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// The library draws nothing on the terminal of a program that uses it.
static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// The wait that is on the screen. If there are several, it is the one that came first.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub(crate) fn allow() {
    IS_ALLOWED.store(true, Ordering::Relaxed);
}

/// Runs `print` with the line of progress off the screen.
pub(crate) fn aside<T>(print: impl FnOnce() -> T) -> T {
    match &*SHOWN.lock() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

/// A wait, which ends when this is dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    drawing: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    pub fn of(work: &'static str) -> Self {
        let bar = ProgressBar::hidden().with_message(work).with_style(style(""));
        let ((end, ended), drawn) = (channel::<()>(), bar.clone());
        let draw = move || {
            let lasts = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if lasts(UNSHOWN) && has_room() && show(&drawn) {
                drawn.tick();
                while lasts(TICK) && has_room() {
                    drawn.tick();
                }
                drawn.finish_and_clear();
                *SHOWN.lock() = None;
            }
        };
        let thread = has_room().then(|| std::thread::Builder::new().name("progress".into()).spawn(draw).ok());
        Self { bar, drawing: thread.flatten().map(|thread| (end, thread)) }
    }

    /// Says that the work from here on is to read `total` files, each of which calls [`Self::step`].
    pub fn count_files(&self, work: &'static str, total: usize) {
        self.bar.set_message(work);
        self.bar.set_length(total as u64);
        self.bar.set_style(style(", {pos} of {len} files"));
    }

    pub fn step(&self) {
        self.bar.inc(1);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.drawing.take() {
            drop(end);
            let _ = thread.join();
        }
    }
}

fn style(count: &str) -> ProgressStyle {
    ProgressStyle::with_template(&format!("veilfs: {{msg}}{count} ({{elapsed}})"))
        .unwrap_or_else(|_| ProgressStyle::default_spinner())
}

/// Whether standard error is a terminal that works line by line. A full-screen agent turns that mode off.
fn has_room() -> bool {
    IS_ALLOWED.load(Ordering::Relaxed)
        && tcgetattr(std::io::stderr()).is_ok_and(|terminal| terminal.local_modes.contains(LocalModes::ICANON))
}

/// Puts `bar` on the screen, and tells whether that was free.
fn show(bar: &ProgressBar) -> bool {
    let mut shown = SHOWN.lock();
    let is_free = shown.is_none();
    if is_free {
        bar.set_draw_target(ProgressDrawTarget::stderr());
        *shown = Some(bar.clone());
    }
    is_free
}
