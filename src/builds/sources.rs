//! Makes the user's tools rebuild what the agent has made from protected files.
//!
//! A *source* is a masked, emptied or hidden file that the agent has tried to read. Any file that the agent writes
//! afterwards may be made from it, even in a later session by way of a cache. So before a write is answered, each
//! source is *redated*: its real mtime becomes the start of the next second. That is later than the output for a tool
//! that counts whole seconds too, it covers every write until then, and it holds if the daemon is killed.
//!
//! The view goes on showing the times that a source had before, so the agent's tools and watchers notice nothing. Both
//! times are kept in the [`Record`].

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use globset::{GlobBuilder, GlobSet};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps};

use super::record::{Rank, Record, Source, Version};
use super::tools::{is_editor, is_log, looks_like_output};
use super::tracked::Tracked;
use super::{move_entries, open};
use crate::backing::{self, Io, Stat, Tree};
use crate::error::Result;
use crate::project::Project;
use crate::text;

/// All times here are nanoseconds since 1970.
const SECOND: i64 = 1_000_000_000;

/// Sources get times a microsecond apart, counting down from this far into the second.
const FIRST_PLACE: i64 = 1_000_000;

/// Any further sources share the last place, so that a new source moves only a few others.
const PLACES: usize = 64;

/// The kernel dates files by a clock that can lag this far behind.
const TICK: i64 = 10_000_000;

/// A redating, a write outside and a write of the agent's that follow each other this closely make one round of what
/// may be a loop between two watchers.
const ROUND: i64 = 30 * SECOND;
const ROUNDS_OF_A_LOOP: u32 = 4;

/// How the agent came upon a source.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// It is hidden or emptied.
    Covered,
    Masked(&'a File),
}

struct State {
    sources: BTreeMap<PathBuf, Source>,
    record: Record,
    /// The sources that have changed since the record was written.
    unsaved: Vec<PathBuf>,
    /// The agent has written something in this session that may be an output.
    has_output: bool,
    /// Every source is newer than a file that is written before this time, unless one of the two flags below is set.
    until: i64,
    /// There is a new source.
    incomplete: bool,
    /// The agent has written a source, which gave it an earlier time again.
    left_out: bool,
    redated_at: i64,
    rounds: u32,
    has_warned: bool,
}

/// Runs a change to the times of the file that it is given, and keeps that file's mask true.
pub(crate) type Restamp<'a> = &'a dyn Fn(&OwnedFd, &dyn Fn() -> Io<()>) -> Io<()>;

pub(crate) struct Sources {
    root: PathBuf,
    project: Tree,
    tracked: Arc<Tracked>,
    /// The files that tasks pin. A running task is stopped if one of them is touched, so they wait for the session's end.
    pinned: GlobSet,
    state: Mutex<State>,
    /// The sources that the view shows with other times, by inode number, each in its last two versions.
    redated: RwLock<FxHashMap<u64, [Source; 2]>>,
    written_outside: AtomicBool,
}

impl Sources {
    pub(super) fn open(project: &Project, tracked: Arc<Tracked>) -> Result<Self> {
        let places = project.policy.tasks.tasks.values().flat_map(|task| &task.pinned);
        let glob = |place: &str| GlobBuilder::new(place.trim_start_matches("./").trim_end_matches('/')).build().ok();
        let sources = Self {
            root: project.root.clone(),
            project: open(&project.root)?,
            tracked,
            pinned: GlobSet::new(places.filter_map(|place| glob(&place.0))).unwrap_or_default(),
            state: Mutex::new(State {
                sources: BTreeMap::new(),
                record: Record::new(open(project.state.subdir("builds")?)?),
                unsaved: Vec::new(),
                has_output: false,
                until: 0,
                incomplete: false,
                left_out: false,
                redated_at: 0,
                rounds: 0,
                has_warned: false,
            }),
            redated: RwLock::default(),
            written_outside: false.into(),
        };
        sources.load(&mut sources.state.lock());
        Ok(sources)
    }

    /// Gives `stat` the times that the view shows.
    pub fn show(&self, stat: &mut Stat) {
        let real = Version::of(stat);
        let Some(source) = self.redated_as(real) else { return };
        let shown = source.shown_for(real);
        (stat.mtime, stat.ctime) = (timespec(shown.mtime), timespec(shown.ctime));
    }

    /// Called when another process has changed the attributes of a file. Tells whether that was another session's
    /// redating, of which the agent's watchers must not hear.
    pub fn was_redated(&self, stat: &Stat) -> bool {
        let mut state = self.state.lock();
        let _lock = state.record.lock();
        self.load(&mut state);
        let real = Version::of(stat);
        self.redated_as(real).is_some_and(|source| source.real == real)
    }

    fn redated_as(&self, real: Version) -> Option<Source> {
        self.redated.read().get(&real.ino)?.iter().find(|source| source.is(real)).copied()
    }

    pub fn has(&self, path: &Path) -> bool {
        self.state.lock().sources.contains_key(path)
    }

    pub fn note_outside_write(&self) {
        self.written_outside.store(true, Ordering::Relaxed);
    }

    /// Learns that the process `pid` has tried to read the protected file at `path`.
    pub fn note_read(&self, path: &Path, origin: Origin, pid: u32, restamp: Restamp) {
        let Some((_, stat)) = self.locate(path, matches!(origin, Origin::Covered)) else { return };
        let real = Version::of(&stat);
        let known = self.state.lock().sources.get(path).copied();
        if known.is_some_and(|known| known.is(real)) || is_editor(pid) {
            return;
        }
        let rank = match origin {
            Origin::Covered => Rank::Covered,
            Origin::Masked(_) if self.tracked.has(path) => Rank::Tracked,
            // Redating an output would make it look fresh.
            Origin::Masked(file) if looks_like_output(path, file) => return,
            Origin::Masked(_) => Rank::Untracked(real.mtime),
        };
        self.update(&mut self.state.lock(), |state| {
            // The file may have been redated since it was looked at, by this session or by another.
            let Some((_, stat)) = self.locate(path, rank == Rank::Covered) else { return };
            let real = Version::of(&stat);
            let source = state.sources.entry(path.to_owned()).or_insert(Source { rank, real, shown: real });
            (source.real, source.shown) = (real, source.shown_for(real));
            state.unsaved.push(path.to_owned());
            state.incomplete = true;
            // With `tool < .env > out`, the output is made first, and an empty source may never cause a write to it.
            if state.has_output {
                state.until = state.until.max(next_second(now()));
                self.redate(state, restamp, |source, _| !self.is_pinned(source));
                (state.incomplete, state.left_out) = (false, false);
            }
        });
    }

    /// Called when the process `pid` has changed the project's file at `path`, before its request is answered.
    pub fn note_write(&self, path: &Path, pid: u32, restamp: Restamp) {
        if is_log(path) {
            return;
        }
        let (state, now) = (&mut *self.state.lock(), now());
        state.has_output = state.has_output || !is_editor(pid);
        if state.sources.is_empty() {
            return;
        }
        // A source that has just been written is newer than every output, but for those that were redated too.
        let rank = state.sources.get_mut(path).map(|source| {
            // The time that veilfs gave it is gone.
            (source.real.mtime, source.shown.mtime) = (0, 0);
            source.rank
        });
        let is_overtaken = rank.is_some_and(|rank| state.sources.values().any(|other| other.rank > rank));
        state.left_out |= rank.is_some();
        if now >= state.until {
            if is_editor(pid) {
                return;
            }
            state.until = self.next_until(state, now);
        } else if !(state.incomplete || is_overtaken || (state.left_out && rank.is_none())) {
            return;
        }
        let exempt = rank.filter(|_| !is_overtaken).map(|_| path);
        self.update(state, |state| {
            self.redate(state, restamp, |source, _| Some(source) != exempt && !self.is_pinned(source));
            (state.incomplete, state.left_out) = (false, exempt.is_some());
        });
    }

    /// Redating wakes the user's watcher, whose output may wake the agent's, whose output redates again. Once that has
    /// gone round a few times, the sources get a time so far ahead that the next round needs no redating, and is the last.
    fn next_until(&self, state: &mut State, now: i64) -> i64 {
        let since_last = now - std::mem::replace(&mut state.redated_at, now);
        let is_round = self.written_outside.swap(false, Ordering::Relaxed) && since_last < ROUND;
        state.rounds = if is_round { state.rounds + 1 } else { 0 };
        next_second(if state.rounds >= ROUNDS_OF_A_LOOP { now + 2 * since_last } else { now })
    }

    /// Does what was put off, and returns the time from which no source lies in the future.
    pub fn finish(&self, restamp: Restamp) -> Instant {
        let (state, now) = (&mut *self.state.lock(), now());
        if state.until == 0 {
            return Instant::now();
        }
        state.until = state.until.min(next_second(now));
        let far_ahead = next_second(now) + SECOND;
        let is_due = |path: &Path, source: &Source| self.is_pinned(path) || source.real.mtime > far_ahead;
        self.update(state, |state| self.redate(state, restamp, is_due));
        let latest = state.sources.values().filter(|it| it.real != it.shown).map(|it| it.real.mtime).max();
        let wait = latest.map_or(0, |latest| latest.min(state.until + FIRST_PLACE) + TICK - now);
        Instant::now() + Duration::from_nanos(wait.max(0) as u64)
    }

    fn is_pinned(&self, path: &Path) -> bool {
        path.ancestors().any(|place| self.pinned.is_match(place))
    }

    pub(super) fn moved(&self, from: &Path, to: &Path) {
        let mut state = self.state.lock();
        let moved = move_entries(&mut state.sources, from, to);
        if !moved.is_empty() {
            self.update(&mut state, |state| state.unsaved.extend(moved));
        }
    }

    /// Gives each source that is `chosen` its place at the start of the second `state.until`.
    fn redate(&self, state: &mut State, restamp: Restamp, chosen: impl Fn(&Path, &Source) -> bool) {
        let mut ranks: Vec<Rank> = state.sources.values().map(|source| source.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        for (path, source) in state.sources.iter_mut().filter(|(path, source)| chosen(path, source)) {
            let place = ranks.partition_point(|&rank| rank < source.rank).min(PLACES) as i64;
            let wanted = state.until + FIRST_PLACE - place * 1000;
            if source.real.mtime == wanted {
                continue;
            }
            let Some((file, stat)) = self.locate(path, source.rank == Rank::Covered) else { continue };
            let real = Version::of(&stat);
            let shown = source.shown_for(real);
            // A time that is late enough stays, unless veilfs gave it.
            if real.mtime == wanted || (real.mtime > wanted && shown == real) {
                continue;
            }
            // Setting both times is reported as a change of attributes, which fewer watchers act on than a write.
            let times = Timestamps { last_access: stat.atime, last_modification: timespec(wanted) };
            let change = || fs::utimensat(fs::CWD, backing::by_descriptor(&file), &times, AtFlags::empty());
            // The view must show the old mtime from the moment at which the file has the new one.
            self.publish([Source { real: Version { mtime: wanted, ..real }, shown, ..*source }].iter());
            match restamp(&file, &change).and_then(|()| Stat::of(&file)) {
                Ok(after) => {
                    (source.real, source.shown) = (Version::of(&after), shown);
                    state.unsaved.push(path.clone());
                }
                Err(errno) if !std::mem::replace(&mut state.has_warned, true) => tracing::warn!(
                    "cannot make {} newer than the agent's outputs ({errno}); build from scratch before you use them",
                    text::shown(path)
                ),
                Err(_) => {}
            }
        }
    }

    /// The regular file at `path`. A link with a protected name is the user's own, and may be followed.
    fn locate(&self, path: &Path, follows_link: bool) -> Option<(OwnedFd, Stat)> {
        let mut file = self.project.locate(path).ok()?;
        let mut stat = Stat::of(&file).ok()?;
        if follows_link && stat.kind() == fs::FileType::Symlink {
            file = fs::open(self.root.join(path), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            stat = Stat::of(&file).ok()?;
        }
        stat.is_file().then_some((file, stat))
    }

    /// Runs `change` on the state as all sessions have left it, and saves the result.
    fn update(&self, state: &mut State, change: impl FnOnce(&mut State)) {
        let _lock = state.record.lock();
        self.load(state);
        change(state);
        let changed = std::mem::take(&mut state.unsaved);
        if changed.is_empty() {
            return;
        }
        self.publish(changed.iter().filter_map(|path| state.sources.get(path)));
        if let Err(errno) = state.record.save(&state.sources, &changed)
            && !std::mem::replace(&mut state.has_warned, true)
        {
            tracing::warn!("cannot write to the state directory ({errno}); the agent may build twice");
        }
    }

    /// Takes in the record, if another session has written it. A source that has changed since is left out, because
    /// every tool will read it again.
    fn load(&self, state: &mut State) {
        let Some(news) = state.record.news() else { return };
        for (path, source) in news {
            let now = self.locate(Path::new(&path), source.rank == Rank::Covered).map(|(_, stat)| Version::of(&stat));
            if now.is_some_and(|now| source.is(now)) {
                state.incomplete |= state.sources.insert(path.into(), source).is_none();
            }
        }
        self.publish(state.sources.values());
    }

    /// Makes the view show the old times of these sources. It goes on doing so for each one's previous real mtime too,
    /// since a request may have read the file's attributes just before they changed.
    fn publish<'a>(&self, sources: impl Iterator<Item = &'a Source>) {
        let mut redated = self.redated.write();
        for source in sources.filter(|source| source.real != source.shown) {
            let [latest, previous] = redated.entry(source.real.ino).or_insert([*source; 2]);
            if !latest.is(source.real) {
                *previous = *latest;
            }
            *latest = *source;
        }
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

fn next_second(time: i64) -> i64 {
    (time / SECOND + 1) * SECOND
}

fn timespec(time: i64) -> Timespec {
    Timespec { tv_sec: time.div_euclid(SECOND), tv_nsec: time.rem_euclid(SECOND) }
}
