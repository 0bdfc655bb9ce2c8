//! Answers the requests that `veilfs explain`, `scan` and `task` send from inside a sandbox.
//!
//! They arrive on the control socket, which init creates and the host listens on. Each client gets its own thread.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Sandbox;
use crate::audit::Listener;
use crate::channel::Channel;
use crate::explain::report::Report;
use crate::explain::{Explanation, inside};
use crate::net::Gateway;
use crate::sandbox::plan::Request;
use crate::session::Session;

/// Clients are limited because each one costs the host a thread, and each task costs it a process.
const MAX_CLIENTS: usize = 64;

/// Runs a task for the client at the other end of the channel, and tells the listener of its events.
pub(crate) type Tasks<'a> = &'a (dyn Fn(Channel, Option<&Gateway>, &dyn Listener) + Sync);

impl Sandbox {
    /// Answers requests until [`Self::stop_answering`], then waits for those under way. With no `tasks`, as in a
    /// task's own sandbox, none can be started. The user's requests from outside are answered for as long.
    pub fn answer(&self, tasks: Option<Tasks>) {
        let clients = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| self.live.control.serve(&self.session, Some(self)));
            while let Ok((client, _)) = self.control.accept() {
                if clients.load(Ordering::Relaxed) < MAX_CLIENTS {
                    clients.fetch_add(1, Ordering::Relaxed);
                    scope.spawn(|| {
                        self.answer_one(OwnedFd::from(client).into(), tasks);
                        clients.fetch_sub(1, Ordering::Relaxed);
                    });
                }
            }
        });
    }

    pub fn stop_answering(&self) {
        self.live.control.stop();
        let _ = rustix::net::shutdown(&self.control, rustix::net::Shutdown::Both);
    }

    fn answer_one(&self, client: Channel, tasks: Option<Tasks>) {
        match (client.receive().map(|(request, _)| request), tasks) {
            (Ok(Request::Explain { path, json }), _) => drop(client.send(&self.explain(Path::new(&path), json), &[])),
            (Ok(Request::Scan(dir)), _) => drop(client.send(&self.scan(Path::new(&dir), &client), &[])),
            (Ok(Request::Task), Some(tasks)) => {
                self.session.wait_for_git();
                tasks(client, self.own_network(), self.session.witness());
            }
            _ => {}
        }
    }

    /// The view that holds the absolute `path`, and the path in that view.
    fn view_of(&self, path: &Path) -> Option<(&Session, PathBuf)> {
        // The path is normalised as text only. Resolving it on disk would tell the agent what exists on the host.
        let mut plain = PathBuf::new();
        for part in path.components() {
            match part {
                Component::ParentDir => drop(plain.pop()),
                _ => plain.push(part),
            }
        }
        self.session.views().find_map(|view| Some((view, plain.strip_prefix(&view.project().root).ok()?.into())))
    }

    fn explain(&self, path: &Path, json: bool) -> String {
        let explanation =
            self.view_of(path).map_or_else(|| Explanation::outside(path), |(view, inside)| view.explain(&inside));
        if json { explanation.json_with_advice() } else { explanation.to_string() }
    }

    fn scan(&self, dir: &Path, client: &Channel) -> Option<Report> {
        let (view, dir) = self.view_of(dir)?;
        // The end of the session waits for this thread, so the scan stops when its client has gone.
        let is_wanted = || poll(&mut [PollFd::new(client, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(1);
        inside::scan(view.masker(), view.private_dirs(), &dir, &is_wanted)
    }
}
