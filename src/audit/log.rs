//! [`Log`], the handle with which the view, the sandbox and tasks record attempts.
//!
//! It masks each event and writes it at once, unless it is a repeat that is only counted. If the file cannot be
//! written, events wait in memory. A background thread writes the counted and the waiting events later.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

use super::append::Appender;
use super::caller::{self, Caller, Callers};
use super::record::{Record, VERSION};
use super::tally::Tally;
use super::{Action, Counts, Event};
use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::state;
use crate::text::{count, shown, shown_bytes};

/// A line keeps at most this many bytes of a path, a rule or a command.
const FIELD_BYTES: usize = 1024;
/// At most this many lines wait in memory while the log cannot be written. Further attempts are only counted.
const MAX_BACKLOG: usize = 4096;
const TICK: Duration = Duration::from_millis(500);
/// How long a request, and how long the last flush, waits for another writer's turn to end.
const REQUEST_PATIENCE: Duration = Duration::from_millis(250);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// Hears of each attempt as it is logged.
pub(crate) trait Listener: Send + Sync {
    /// It is called while the attempt waits for its answer, and so must be quick.
    fn hear(&self, attempt: &Record);
    /// Finishes what it has put off.
    fn flush(&self) {}
}

/// The second field is the directory that this handle's paths are relative to, unless that is the project.
#[derive(Clone)]
pub(crate) struct Log(Arc<Shared>, Option<Arc<Path>>);

struct Shared {
    run: String,
    path: PathBuf,
    engine: RwLock<Engine>,
    callers: Callers,
    writer: Mutex<Writer>,
    /// The listener, and the project's directory.
    listener: OnceLock<(Arc<dyn Listener>, PathBuf)>,
}

struct Writer {
    appender: Appender,
    tally: Tally,
    backlog: Vec<Record<'static>>,
    counts: Counts,
    failing: bool,
    /// Whether a thread is running to write what is held back. There is none while the log is idle.
    ticking: bool,
}

impl Log {
    /// Opens or creates the log, and starts a new run in it.
    pub fn open(path: &Path, engine: Engine) -> Result<Self> {
        let path = state::resolved(path);
        if let Some(dir) = path.parent() {
            state::create_private(dir)?;
        }
        let appender = Appender::open(&path).context(|| format!("cannot open the audit log {}", shown(&path)))?;
        let run = crate::backing::random::<4>().context(|| "cannot name this run")?;
        let (tally, backlog, counts) = Default::default();
        let writer = Mutex::new(Writer { appender, tally, backlog, counts, failing: false, ticking: false });
        let (run, engine) = (hex::encode(run), RwLock::new(engine));
        let (callers, listener) = (Callers::new(Path::new("/proc")), OnceLock::new());
        Ok(Self(Arc::new(Shared { run, path, engine, callers, writer, listener }), None))
    }

    /// Tells `listener` of the attempts on the project at `root` from now on. It does not hear of a hidden path at which
    /// nothing is, since many programs look for such names each time they start.
    pub fn tell(&self, listener: Arc<dyn Listener>, root: &Path) {
        let _ = self.0.listener.set((listener, root.into()));
    }

    /// A handle on the same run for the view of a further directory. It logs each path in full.
    pub fn below(&self, dir: &Path) -> Self {
        Self(self.0.clone(), Some(dir.into()))
    }

    /// Masks later events with `engine`.
    pub fn set_engine(&self, engine: Engine) {
        *self.0.engine.write() = engine;
    }

    /// Logs an attempt. Call this before answering the process that made it, so that its command line can still be
    /// read. Unless the attempt is a repeat, it is in the file when this returns.
    pub fn record(&self, event: Event<'_>) {
        let whole = self.1.as_ref().map(|dir| dir.join(event.path));
        let path = whole.as_deref().unwrap_or(event.path);
        let attempt = self.0.describe(Event { path, ..event });
        if let Some((listener, root)) = self.0.listener.get()
            && (event.action != Action::Hidden || root.join(path).symlink_metadata().is_ok())
        {
            listener.hear(&attempt);
        }
        let writer = &mut *self.0.writer.lock();
        writer.counts.add(event.action, 1);
        if writer.backlog.len() < MAX_BACKLOG {
            writer.tally.add(attempt, Instant::now(), &mut writer.backlog);
        } else {
            writer.tally.hold(attempt, Instant::now());
        }
        if !writer.failing {
            writer.write(&self.0.path, REQUEST_PATIENCE);
        }
        if !writer.ticking && writer.has_work() {
            let shared = Arc::downgrade(&self.0);
            writer.ticking = std::thread::Builder::new().name("audit".into()).spawn(move || tick(&shared)).is_ok();
        }
    }

    /// Writes every attempt so far to disk.
    pub fn flush(&self) {
        self.0.flush();
        self.0.listener.get().inspect(|(listener, _)| listener.flush());
    }

    /// This run's attempts.
    pub fn counts(&self) -> Counts {
        self.0.writer.lock().counts
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The id that `veilfs audit --run` takes.
    pub fn run(&self) -> &str {
        &self.0.run
    }
}

impl Shared {
    fn describe(&self, event: Event<'_>) -> Record<'static> {
        let Caller { pid, command } = match event.command {
            Some(command) => Caller { pid: event.pid, command: command.to_vec() },
            None => self.callers.identify(event.pid),
        };
        let engine = self.engine.read().clone();
        Record {
            v: VERSION,
            time: Timestamp::now(),
            run: self.run.clone().into(),
            action: event.action,
            op: event.op.into(),
            path: field(&engine.mask(event.path.as_os_str().as_bytes())).into(),
            rule: field(event.rule.as_bytes()).into(),
            pid,
            uid: event.uid,
            command: field(&engine.mask(&caller::joined(&command))).into(),
            count: 1,
        }
    }

    fn flush(&self) {
        let writer = &mut *self.writer.lock();
        writer.backlog.extend(writer.tally.release(Instant::now(), true));
        writer.write(&self.path, FLUSH_PATIENCE);
        writer.appender.keep(FLUSH_PATIENCE);
        let missing: u64 = writer.backlog.iter().map(|line| line.count).sum();
        if missing > 0 {
            tracing::error!("the audit log {} lacks {}", shown(&self.path), count(missing as usize, "attempt"));
        } else if writer.counts.total() > 0
            && let Err(cause) = writer.appender.sync()
        {
            tracing::error!("cannot write the audit log {}: {cause}", shown(&self.path));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.writer.get_mut().has_work() {
            self.flush();
        }
    }
}

impl Writer {
    fn has_work(&self) -> bool {
        !self.backlog.is_empty() || self.tally.is_holding()
    }

    fn write(&mut self, path: &Path, patience: Duration) {
        if self.backlog.is_empty() {
            return;
        }
        let result = self.appender.append(&self.backlog, patience);
        match (&result, self.failing) {
            (Ok(()), true) => tracing::warn!("the audit log {} is being written again, with nothing lost", shown(path)),
            (Err(cause), false) => tracing::error!(
                "cannot write the audit log {}: {cause}; secrets stay protected, and events wait in memory",
                shown(path)
            ),
            _ => {}
        }
        self.failing = result.is_err();
        if !self.failing {
            self.backlog.clear();
        }
    }
}

/// Writes counted repeats as they fall due, and retries a failed write, until neither is left.
fn tick(shared: &Weak<Shared>) {
    loop {
        std::thread::sleep(TICK);
        let Some(shared) = shared.upgrade() else { return };
        let writer = &mut *shared.writer.lock();
        if writer.backlog.len() < MAX_BACKLOG {
            writer.backlog.extend(writer.tally.release(Instant::now(), false));
        }
        writer.write(&shared.path, if writer.failing { REQUEST_PATIENCE / 50 } else { REQUEST_PATIENCE });
        writer.ticking = writer.has_work();
        if !writer.ticking {
            return;
        }
    }
}

/// Makes `bytes` safe to print on a terminal, and cuts it to `FIELD_BYTES`. The caller must mask first, because a
/// secret that has been cut short is not recognised.
fn field(bytes: &[u8]) -> String {
    let mut text = shown_bytes(bytes);
    if text.len() > FIELD_BYTES {
        text.truncate((0..=FIELD_BYTES).rfind(|&index| text.is_char_boundary(index)).unwrap_or_default());
        text.push('…');
    }
    text
}
