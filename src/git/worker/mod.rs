//! The thread that decides when each repository's exchange takes a step.
//!
//! It sleeps until the view reports a write to a shadow or a new repository, inotify reports a change to a real one, or
//! a step that was put off becomes due. Inner repositories always go first, because an outer one may name their commits.

mod admit;
mod member;
mod watches;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::exchange::work_trees;
use super::format::TreePath;
use super::masking::label;
use super::registry::Standing;
use crate::error::{Error, Result};
use crate::text::shown;
pub use admit::Admitter;
use member::Member;
use watches::{Events, Watches};

/// A git command makes several changes in a row. A step starts after a pause this long, or after `LONGEST_WAIT`.
const PAUSE: Duration = Duration::from_millis(25);
const LONGEST_WAIT: Duration = Duration::from_millis(400);
/// How often the real repositories are checked if inotify cannot be used.
const WITHOUT_WATCHES: Duration = Duration::from_secs(2);
/// Only this many repositories get a shadow, the outermost first. The others get a boundary.
const MAX_SHADOWS: usize = 64;
/// A repository that appears during a session may still be being cloned. It is tried this many times, a second apart.
const TRIES: u32 = 10;
const THREADS: usize = 4;

pub(super) struct Worker {
    admitter: Admitter,
    members: BTreeMap<PathBuf, Member>,
    /// The new repositories that could not be given a shadow yet, with the time and number of the next try.
    retries: BTreeMap<PathBuf, (Instant, u32)>,
    watches: Watches,
    /// The agent's work trees in the project, as the real repositories were last told to ignore them.
    excluded: Option<Vec<PathBuf>>,
}

impl Worker {
    /// Takes the first step for each repository, after which the shadows are fit to be served.
    pub fn start(admitter: Admitter) -> Self {
        let (members, retries, excluded) = Default::default();
        let mut worker = Self { admitter, members, retries, watches: Watches::new(), excluded };
        worker.examine(worker.admitter.registry.with(Standing::Unexamined), TRIES);
        // One repository's history can hold a value that another has just been shown with.
        let mut is_stale = worker.members.len() > 1;
        while std::mem::take(&mut is_stale) {
            for place in worker.members.keys().rev().cloned().collect::<Vec<_>>() {
                match worker.members.get_mut(&place).map_or(Ok(false), Member::catch_up) {
                    Ok(was_stale) => is_stale |= was_stale,
                    Err(cause) => worker.note(place, Err(cause), TRIES),
                }
            }
        }
        if worker.watches.0.is_none() && !worker.members.is_empty() {
            tracing::warn!("git: there are no inotify watches to be had, so the repository is checked every 2 s");
        }
        worker.admitter.on_learnt.lock().take();
        worker
    }

    /// Gives each of `places` a shadow or a boundary, or takes those away. `tries` have been made before.
    fn examine(&mut self, mut places: Vec<PathBuf>, tries: u32) {
        let depth = |place: &PathBuf| place.iter().count();
        places.iter().for_each(|place| drop(self.members.remove(place)));
        places.sort_by_key(depth);
        let real = places.iter().filter(|place| self.admitter.has_real(place));
        let surplus: Vec<PathBuf> = real.skip(MAX_SHADOWS.saturating_sub(self.members.len())).cloned().collect();
        if let Some(first) = surplus.first() {
            let (more, first) = (surplus.len(), shown(first));
            tracing::warn!(
                "git works in {MAX_SHADOWS} repositories of the project, and not in {more} more, such as {first}"
            );
            surplus.iter().for_each(|place| self.admitter.registry.set(place, Some(self.admitter.bound(place))));
        }
        places.retain(|place| !surplus.contains(place));
        for group in places.chunk_by(|a, b| depth(a) == depth(b)).rev().flat_map(|level| level.chunks(THREADS)) {
            let (admitter, watches) = (&self.admitter, &Mutex::new(&mut self.watches));
            let admitted: Vec<_> = std::thread::scope(|scope| {
                let threads: Vec<_> =
                    group.iter().map(|place| scope.spawn(|| admitter.admit(place, watches))).collect();
                threads
                    .into_iter()
                    .map(|it| it.join().unwrap_or_else(|_| Err(Error::failure("veilfs failed"))))
                    .collect()
            });
            group.iter().zip(admitted).for_each(|(place, admitted)| self.note(place.clone(), admitted, tries));
        }
        self.ignore_obstacles();
        self.excluded = None;
    }

    /// Makes the agent's git ignore what `git add -A` would fail on: repositories with no shadow, and withheld files.
    fn ignore_obstacles(&mut self) {
        let mut obstacles = self.admitter.registry.with(Standing::Bounded);
        obstacles.extend(self.admitter.registry.withheld.lock().iter().cloned());
        for (place, member) in &mut self.members {
            let below = obstacles.iter().filter_map(|it| it.strip_prefix(place).ok()).map(TreePath::of).collect();
            member.exchange.set_obstacles(below);
        }
    }

    /// Records how the attempt to give `place` a shadow has ended.
    fn note(&mut self, place: PathBuf, admitted: Result<Option<Member>>, tries: u32) {
        let registry = self.admitter.registry.clone();
        self.retries.remove(&place);
        self.members.remove(&place);
        match admitted {
            Ok(None) => registry.set(&place, None),
            Ok(Some(member)) => {
                registry.set(&place, Some(Standing::Shadowed));
                self.members.insert(place, member);
            }
            Err(cause) => {
                registry.set(&place, Some(self.admitter.bound(&place)));
                (self.admitter.changed)(&place.join(".git"));
                if tries < TRIES {
                    self.retries.insert(place, (Instant::now() + Duration::from_secs(1), tries + 1));
                } else {
                    tracing::warn!("{} is hidden: {cause}", shown(registry.project.root.join(place).join(".git")));
                }
            }
        }
    }

    pub fn run(mut self) {
        let mut is_first = true;
        loop {
            let policies = self.members.values().map(|member| member.exchange.records().ledger.policy);
            *self.admitter.registry.policies.lock() = policies.collect();
            let (events, is_last) = self.wait();
            // If the project has been moved, its path leads elsewhere. Each step then fails, and says so.
            let is_in_place = self.admitter.registry.project.state.check_project_is_in_place().is_ok();
            if is_in_place {
                self.follow_repositories();
            } else {
                self.retries.clear();
            }
            let mut stepped: Vec<&Path> = Vec::new();
            for (place, member) in self.members.iter_mut().rev() {
                let names_inner = !member.exchange.records().id_map.submodules.is_empty();
                let is_prompted =
                    self.watches.0.is_none() || names_inner && stepped.iter().any(|inner| inner.starts_with(place));
                let has_stepped = match is_last {
                    true => member.finish(&events, is_prompted),
                    false => member.step_if_needed(&events, is_prompted, &mut self.watches),
                };
                stepped.extend(has_stepped.then_some(place.as_path()));
            }
            if is_in_place {
                self.exclude_work_trees();
            }
            if is_last {
                return;
            }
            if is_in_place && std::mem::take(&mut is_first) {
                // Whatever this misses is ignored once the agent has failed to open it.
                let found = self.members.values().flat_map(|it| it.exchange.untracked_withheld().unwrap_or_default());
                let found: Vec<PathBuf> = found.collect();
                self.admitter.registry.withheld.lock().extend(found);
            }
            self.ignore_obstacles();
        }
    }

    /// Looks at the repositories that have appeared or vanished, and at those that are due for another try.
    fn follow_repositories(&mut self) {
        let mut places = self.admitter.registry.with(Standing::Unexamined);
        let is_gone = |(place, member): &(&PathBuf, &Member)| match member.exchange.real().prefix.is_top() {
            true => !self.admitter.has_real(place),
            false => !member.exchange.real().git.git_dir.exists(),
        };
        places.extend(self.members.iter().filter(is_gone).map(|(place, _)| place.clone()));
        places.sort();
        places.dedup();
        if !places.is_empty() {
            self.examine(places, 0);
        }
        for (place, (_, tries)) in self.retries.clone().into_iter().filter(|(_, (due, _))| *due <= Instant::now()) {
            self.examine(vec![place], tries);
        }
    }

    /// Makes the user's git ignore the work trees that the agent has added in the project.
    fn exclude_work_trees(&mut self) {
        let all = self.members.values().flat_map(|member| work_trees(member.exchange.shadow()));
        let trees: Vec<PathBuf> = all.filter_map(|tree| tree.inside).collect();
        if self.excluded.as_ref() == Some(&trees) {
            return;
        }
        for (place, member) in &self.members {
            let below: Vec<&Path> = trees.iter().filter_map(|tree| tree.strip_prefix(place).ok()).collect();
            if let Err(error) = member.exchange.exclude(&below) {
                tracing::warn!("{}: `git add` may take the agent's work trees for plain files: {error}", label(place));
            }
        }
        self.excluded = Some(trees);
    }

    /// Waits until a step may be needed. Returns what inotify has reported meanwhile, and whether the session is ending.
    fn wait(&mut self) -> (Events, bool) {
        let (registry, mut events) = (self.admitter.registry.clone(), Events::default());
        let dues = self.members.values_mut().filter_map(|member| member.exchange.pace().due);
        let dues = dues.chain(self.retries.values().map(|(due, _)| *due));
        let due = dues.chain(self.watches.0.is_none().then(|| Instant::now() + WITHOUT_WATCHES)).min();
        let left = due.and_then(|due| Timespec::try_from(due.saturating_duration_since(Instant::now())).ok());
        let sources = [&registry.bell.event].into_iter().chain(&self.watches.0);
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        if !registry.bell.is_last() {
            let _ = rustix::event::poll(&mut sources, left.as_ref());
        }
        let start = Instant::now();
        loop {
            let (is_last, is_news) = (registry.bell.is_last(), registry.bell.take() | self.watches.take(&mut events));
            // The agent's git waits for the answer to a request.
            if !is_news || is_last || start.elapsed() > LONGEST_WAIT || self.members.values().any(Member::has_request) {
                return (events, is_last);
            }
            std::thread::sleep(PAUSE);
        }
    }
}
