//! Keeps the user in control of a session while it runs.
//!
//! Each session has a thread that [`watch`]es the files of its policy, and [`follow`]s their changes. The same thread
//! answers `veilfs status`, `trust`, `explain` and `allow`, which find it through the [`running`] views' list. That list
//! is in the state, which no sandbox can reach.

mod follow;
pub(crate) mod running;
mod watch;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::messages;
use crate::policy::Policy;
use crate::session::Session;
use follow::Follower;
use running::{About, Entry};
use watch::Watch;

/// The pause that lets an editor finish saving a file.
const SETTLE: Duration = Duration::from_millis(40);
const WHILE_GIT_IS_BEHIND: Duration = Duration::from_millis(25);
/// How often the files are read if they cannot be watched, and how soon a removed entry is made again.
const UNWATCHED: Duration = Duration::from_secs(1);
const CLIENT_PATIENCE: Duration = Duration::from_secs(2);

/// What the user's commands ask of a session. It first reads its policy again, and answers each with a [`Reply`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Status,
    /// The user has trusted the policy in this directory.
    Trusted(OsString),
    /// Why this absolute path looks as it does.
    Explain(OsString),
    Allow(Wish),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Wish {
    Host(String),
    Path { path: String, writable: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reply {
    pub status: Status,
    /// The explanation as text and as JSON.
    pub explanation: Option<(String, serde_json::Value)>,
    /// What was allowed, or else why nothing was and whether that is the user's mistake.
    pub allowed: Option<Result<String, (String, bool)>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// The counts of the attempts so far, by action.
    pub attempts: serde_json::Value,
    /// The hosts in reach, unless all are.
    pub hosts: Option<Vec<String>>,
    /// What `veilfs allow` has added.
    pub allowed: Vec<String>,
    /// A sentence on each part of the policy that is not in force.
    pub notes: Vec<String>,
    pub messages: Vec<String>,
    /// Whether a shadow is still masked by another policy.
    pub git_is_behind: bool,
}

/// The sandbox around a session.
pub(crate) trait Confinement {
    /// Applies what it can of `policy`, which the user may have `just_trusted`. Returns a sentence on each part that it
    /// cannot.
    fn follow(&self, policy: &Policy, just_trusted: bool) -> Vec<String>;
    /// Widens the sandbox, and says how.
    fn allow(&self, wish: &Wish) -> Result<String>;
    fn describe(&self, status: &mut Status);
}

pub(crate) struct Control {
    about: About,
    /// It is `None` if the session cannot be listed.
    entry: Mutex<Option<Entry>>,
    stop: OwnedFd,
}

impl Control {
    /// Lists the session as running. `kind` is the command that runs it, and `subject` its program, mount point or task.
    pub fn open(session: &Session, kind: &str, subject: String) -> Result<Self> {
        let about = About::new(session, kind, subject);
        let lost = "so `veilfs status`, `explain` and `allow` do not know of it";
        let entry = Entry::create(&about).inspect_err(|error| tracing::warn!("{error}, {lost}")).ok();
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).context(|| "cannot make an eventfd")?;
        Ok(Self { about, entry: Mutex::new(entry), stop })
    }

    /// Makes [`Self::serve`] return.
    pub fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }

    /// Follows the policy and answers requests until [`Self::stop`].
    pub fn serve(&self, session: &Session, sandbox: Option<&dyn Confinement>) {
        let (mut follower, mut entry) = (Follower::new(session, sandbox), self.entry.lock().take());
        let mut watch = Watch::new();
        let mut has_changed = true;
        let mut is_first = true;
        loop {
            if has_changed {
                // The watches begin before the files are read, so that no change falls between the two.
                follower.watch(&mut watch);
                entry.iter().for_each(|entry| watch.file(entry.file()));
                if !std::mem::take(&mut is_first) || follower.has_missed_a_change() {
                    follower.follow(None);
                    follower.watch(&mut watch);
                }
            }
            let is_removed = entry.as_ref().is_some_and(|entry| !entry.file().exists());
            let pause = match follower.check_git() {
                true => Some(WHILE_GIT_IS_BEHIND),
                false => (is_removed || !watch.is_whole()).then_some(UNWATCHED),
            };
            let sources = [Some(&self.stop), watch.events(), entry.as_ref().map(Entry::listener)];
            let mut ready = Vec::from_iter(sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)));
            let timeout = pause.and_then(|pause| Timespec::try_from(pause).ok());
            let is_timed_out = rustix::event::poll(&mut ready, timeout.as_ref()) == Ok(0);
            if !ready[0].revents().is_empty() {
                return;
            }
            has_changed = is_timed_out && pause == Some(UNWATCHED);
            if let Some(entry) = entry.as_mut().filter(|_| is_removed && has_changed) {
                entry.renew(&self.about);
            }
            if watch.take() {
                std::thread::sleep(SETTLE);
                has_changed = true;
                watch.take();
            }
            if let Some(client) = entry.as_ref().and_then(Entry::accept) {
                answer(client, session, &mut follower, sandbox);
                follower.watch(&mut watch);
            }
        }
    }
}

fn answer(client: UnixStream, session: &Session, follower: &mut Follower, sandbox: Option<&dyn Confinement>) {
    let is_outside = running::is_outside(&client);
    let _ = client.set_read_timeout(Some(CLIENT_PATIENCE)).and(client.set_write_timeout(Some(CLIENT_PATIENCE)));
    let client = Channel::from(OwnedFd::from(client));
    let Ok((request, _)) = client.receive() else { return };
    follower.follow(if let Request::Trusted(dir) = &request { Some(Path::new(dir)) } else { None });
    let (mut explanation, mut allowed) = (None, None);
    match (&request, sandbox) {
        (Request::Explain(path), _) => {
            let inside =
                |view: &Session| Some(view.explain_to_user(Path::new(path).strip_prefix(&view.project().root).ok()?));
            explanation = session.views().find_map(inside);
        }
        (Request::Allow(_), _) if !is_outside => {
            allowed = Some(Err(("`veilfs allow` is for the user, outside any sandbox or container".into(), true)));
        }
        (Request::Allow(wish), Some(sandbox)) => {
            allowed = Some(sandbox.allow(wish).map_err(|error| (error.to_string(), error.exit_code() == 2)));
        }
        _ => {}
    }
    let notes = follower.notes().to_vec();
    let is_news = |message: &String| !notes.iter().any(|note| message.ends_with(note));
    let mut status = Status {
        attempts: serde_json::json!(session.log().counts()),
        messages: messages::so_far().into_iter().filter(is_news).collect(),
        git_is_behind: follower.check_git(),
        notes,
        ..Status::default()
    };
    sandbox.inspect(|sandbox| sandbox.describe(&mut status));
    let _ = client.send(&Reply { status, explanation, allowed }, &[]);
}
