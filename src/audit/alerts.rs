//! Runs the commands of `[alerts]` for the events that matter: a hidden path, a refusal, and a secret in output.
//!
//! Each event starts each command once, with the event as a line of JSON on its standard input. A [`Limiter`] passes
//! over repeats and sums up a flood. The commands run on a thread of their own, so that no request waits for one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use serde::Serialize;

use super::Action;
use super::record::{Record, VARIOUS};
use crate::programs::TrustedPath;
use crate::project::Project;
use crate::text::shown;

type Line = Record<'static>;

/// Each action may raise this many alerts at once, and then one in each `REFILL`.
const BURST: u32 = 5;
const REFILL: Duration = Duration::from_secs(60);
/// The same event raises no second alert for this long.
const REPEAT: Duration = Duration::from_secs(60 * 60);
const MAX_SEEN: usize = 4096;
/// How long a command may take, and how long the end of a run waits for all that are left.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Limiter {
    seen: BTreeMap<(Action, String, String), Instant>,
    /// When each action will have its whole burst again.
    full_at: BTreeMap<Action, Instant>,
    /// The events that found no room, as one line for each action.
    held: BTreeMap<Action, Line>,
}

impl Limiter {
    fn add(&mut self, event: &Record, now: Instant) {
        let key = (event.action, event.path.to_string(), event.rule.to_string());
        if self.seen.get(&key).is_some_and(|&time| now < time + REPEAT) {
            return;
        }
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        self.seen.insert(key, now);
        let absorb = |held: &mut Line| {
            held.absorb(event);
            if held.rule != event.rule {
                held.rule = VARIOUS.into();
            }
        };
        self.held.entry(event.action).and_modify(absorb).or_insert_with(|| event.to_static());
    }

    /// Returns the lines for which there is room now, or else `all` of them.
    fn release(&mut self, now: Instant, all: bool) -> Vec<Line> {
        let mut has_room = |action: &Action| {
            let full_at = self.full_at.entry(*action).or_insert(now);
            let later = (*full_at).max(now) + REFILL;
            (later <= now + REFILL * BURST).then(|| *full_at = later).is_some()
        };
        let due = Vec::from_iter(self.held.keys().copied().filter(|action| has_room(action) || all));
        due.iter().filter_map(|action| self.held.remove(action)).collect()
    }
}

enum Order {
    Send(Vec<Line>),
    /// Close this channel, to tell that the orders before this one are done.
    Confirm(Sender<()>),
}

struct Shared {
    project: Project,
    commands: Mutex<Vec<Vec<String>>>,
    limiter: Mutex<Limiter>,
}

pub(super) struct Alerts {
    shared: Arc<Shared>,
    /// The way to the thread, which is started for the first alert.
    orders: Mutex<Option<Sender<Order>>>,
}

impl Alerts {
    pub fn new(project: &Project) -> Self {
        let commands = Mutex::new(project.policy.alerts.commands.clone());
        let shared = Shared { project: project.clone(), commands, limiter: Mutex::default() };
        Self { shared: shared.into(), orders: Mutex::default() }
    }

    pub fn set_commands(&self, commands: Vec<Vec<String>>) {
        *self.shared.commands.lock() = commands;
    }

    pub fn offer(&self, event: &Record) {
        // Many tools look for a `.git` each time they start.
        let is_hidden = event.action == Action::Hidden && event.rule != ".git";
        let matters = is_hidden || matches!(event.action, Action::Refused | Action::Alert);
        if !matters || self.shared.commands.lock().is_empty() {
            return;
        }
        let (mut limiter, now) = (self.shared.limiter.lock(), Instant::now());
        let was_idle = limiter.held.is_empty();
        limiter.add(event, now);
        let due = limiter.release(now, false);
        // The thread must also hear when the first line is held, since it wakes by itself only while there are some.
        if !due.is_empty() || was_idle && !limiter.held.is_empty() {
            self.order(Order::Send(due));
        }
    }

    /// Sends what is held, and waits for the commands.
    pub fn flush(&self) {
        if self.orders.lock().is_some() {
            let ((confirm, done), held) = (mpsc::channel(), self.shared.limiter.lock().release(Instant::now(), true));
            self.order(Order::Send(held));
            self.order(Order::Confirm(confirm));
            if done.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                tracing::warn!("alerts.command is too slow, so some alerts were not sent; `veilfs audit` has them");
            }
        }
    }

    fn order(&self, order: Order) {
        let mut orders = self.orders.lock();
        if orders.is_none() {
            let ((sender, receiver), shared) = (mpsc::channel(), self.shared.clone());
            let thread = std::thread::Builder::new().name("alerts".into()).spawn(move || shared.serve(&receiver));
            *orders = thread.inspect_err(|cause| tracing::warn!("cannot send an alert: {cause}")).ok().map(|_| sender);
        }
        orders.iter().zip([order]).for_each(|(sender, order)| drop(sender.send(order)));
    }
}

impl Shared {
    fn serve(&self, orders: &Receiver<Order>) {
        let mut said = BTreeSet::new();
        loop {
            let pause = if self.limiter.lock().held.is_empty() { Duration::MAX } else { Duration::from_secs(1) };
            let lines = match orders.recv_timeout(pause) {
                Ok(Order::Send(lines)) => lines,
                Ok(Order::Confirm(done)) => {
                    drop(done);
                    continue;
                }
                Err(RecvTimeoutError::Timeout) => self.limiter.lock().release(Instant::now(), false),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let commands = self.commands.lock().clone();
            for (line, words) in lines.iter().flat_map(|line| commands.iter().map(move |words| (line, words))) {
                if let Err(cause) = self.run(words, line)
                    && said.insert(cause.clone())
                {
                    tracing::warn!("an alert was not sent, since `{}` of alerts.command {cause}", shown(&words[0]));
                }
            }
        }
    }

    fn run(&self, words: &[String], event: &Line) -> Result<(), String> {
        #[derive(Serialize)]
        struct Alert<'a> {
            #[serde(flatten)]
            event: &'a Line,
            project: String,
        }
        let alert = Alert { event, project: shown(&self.project.root) };
        let line = serde_json::to_string(&alert).map_err(|cause| cause.to_string())? + "\n";
        let mut command = self.command(words)?;
        // It gets nothing of the terminal, on which the agent may be drawing.
        command.current_dir("/").process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().map_err(|cause| format!("cannot be started: {cause}"))?;
        // The line fits in the pipe, and a command need not read it.
        child.stdin.take().iter_mut().for_each(|input| drop(input.write_all(line.as_bytes())));
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            match child.try_wait().map_err(|cause| format!("cannot be waited for: {cause}"))? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(format!("failed ({status})")),
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.wait();
        Err(format!("did not end within {} seconds", PATIENCE.as_secs()))
    }

    /// The command runs with the user's full access, so neither its program nor a file that it names may be the agent's.
    fn command(&self, words: &[String]) -> Result<Command, String> {
        let (path, home) = (TrustedPath::of(&self.project), std::env::home_dir());
        let expanded = |word: &String| word.strip_prefix("~/").zip(home.as_ref()).map(|(rest, home)| home.join(rest));
        let words = Vec::from_iter(words.iter().map(|word| expanded(word).unwrap_or_else(|| PathBuf::from(word))));
        let is_bare = words[0].parent() == Some(Path::new(""));
        let mut files = words.iter().enumerate().filter(|(index, word)| word.is_absolute() || *index == 0 && !is_bare);
        if let Some((_, file)) = files.find(|(_, file)| path.is_exposed(file)) {
            return Err(format!("names {}, which an agent can change; use a file outside the project", shown(file)));
        }
        let program = if is_bare { path.find(&words[0]).ok_or("is not on PATH")? } else { words[0].clone() };
        let mut command = Command::new(program);
        command.args(&words[1..]).env("PATH", path.variable());
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(action: Action, path: &str) -> Line {
        let (run, op, rule, command) = Default::default();
        let (time, path) = (jiff::Timestamp::UNIX_EPOCH, path.to_owned().into());
        Record { v: 1, time, run, action, op, path, rule, pid: 1, uid: 1, command, count: 1 }
    }

    #[test]
    fn a_flood_is_summed_up_and_buries_no_other_action() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let mut offer = |action, path: &str, now| {
            limiter.add(&event(action, path), now);
            Vec::from_iter(limiter.release(now, false).into_iter().map(|line| (line.path.to_string(), line.count)))
        };
        let sent = Vec::from_iter((0..100).flat_map(|index| offer(Action::Refused, &index.to_string(), start)));
        assert_eq!(sent.len(), BURST as usize);
        assert_eq!(offer(Action::Alert, "job", start), [("job".into(), 1)]);
        assert_eq!(offer(Action::Alert, "job", start + REFILL), [("*".into(), 95)]);
        assert_eq!(offer(Action::Alert, "job", start + REPEAT / 2), []);
        assert_eq!(offer(Action::Alert, "job", start + REPEAT), [("job".into(), 1)]);
    }
}
