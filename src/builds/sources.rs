//! Makes the user's tools rebuild what the agent has made from protected files.
//!
//! A *source* is a masked, emptied or hidden file that the agent has tried to read. Any file that the agent writes
//! afterwards may be made from it, even in a later session by way of a cache. So before a write is answered, each
//! source is *redated*: its real mtime becomes the start of the next second. That is later than the output for a tool
//! that counts whole seconds too, it covers every write until then, and it holds if the daemon is killed.
//!
//! The view goes on showing the times that a source had before, so the agent's tools and watchers notice nothing. Both
//! times are kept in `builds/sources.json` in the state directory, which all sessions of the project share.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use globset::{GlobBuilder, GlobSet};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps};
use serde::{Deserialize, Serialize};

use super::tools::{is_editor, is_log, looks_like_output};
use super::tracked::Tracked;
use super::{move_entries, open};
use crate::backing::{self, Draft, Io, Stamp, Stat, Tree};
use crate::error::Result;
use crate::project::Project;
use crate::text;

const RECORD: &str = "sources.json";
const LOCK: &str = "sources.lock";

/// All times here are nanoseconds since 1970.
const SECOND: i64 = 1_000_000_000;

/// Sources get times a microsecond apart, counting down from this far into the second.
const FIRST_PLACE: i64 = 10_000_000;

/// A redating, a write outside and a write of the agent's that follow each other this closely make one round of what
/// may be a loop between two watchers.
const ROUND: i64 = 30 * SECOND;
const ROUNDS_OF_A_LOOP: u32 = 4;

/// A session that was stopped while it held the lock must not hold up the others.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// Says how surely a source is no output itself. Sources are redated in this order, the first to the latest time, so
/// that a generated file which holds a secret stays older than the file from which it got that secret.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Rank {
    Covered,
    Tracked,
    /// With the file's mtime when it became a source. The older of two files is more likely the input.
    Untracked(i64),
}

/// How the agent came upon a source.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// It is hidden or emptied.
    Covered,
    Masked(&'a File),
}

/// What identifies one version of a file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Version {
    ino: u64,
    mtime: i64,
    ctime: i64,
}

impl Version {
    fn of(stat: &Stat) -> Self {
        let nanoseconds = |time: Timespec| time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec);
        Self { ino: stat.id.ino, mtime: nanoseconds(stat.mtime), ctime: nanoseconds(stat.ctime) }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Source {
    rank: Rank,
    /// The real file as veilfs last left it or saw it, and as the view shows that version.
    real: Version,
    shown: Version,
}

#[derive(Default)]
struct State {
    sources: BTreeMap<PathBuf, Source>,
    /// The record's stamp when it was last read or written.
    record: Stamp,
    unsaved: bool,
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
    dir: Tree,
    tracked: Arc<Tracked>,
    /// The files that tasks pin. A running task is stopped if one of them is touched, so they wait for the session's end.
    pinned: GlobSet,
    state: Mutex<State>,
    /// The sources that the view shows with other times, by inode number and real mtime.
    redated: RwLock<FxHashMap<(u64, i64), Source>>,
    written_outside: AtomicBool,
}

impl Sources {
    pub(super) fn open(project: &Project, tracked: Arc<Tracked>) -> Result<Self> {
        let places = project.policy.tasks.tasks.values().flat_map(|task| &task.pinned);
        let glob = |place: &str| GlobBuilder::new(place.trim_start_matches("./").trim_end_matches('/')).build().ok();
        let sources = Self {
            root: project.root.clone(),
            project: open(&project.root)?,
            dir: open(project.state.subdir("builds")?)?,
            tracked,
            pinned: GlobSet::new(places.filter_map(|place| glob(&place.0))).unwrap_or_default(),
            state: Mutex::default(),
            redated: RwLock::default(),
            written_outside: false.into(),
        };
        sources.load(&mut sources.state.lock());
        Ok(sources)
    }

    /// Gives `stat` the times that the view shows.
    pub fn show(&self, stat: &mut Stat) {
        let real = Version::of(stat);
        let Some(source) = self.redated.read().get(&(real.ino, real.mtime)).copied() else { return };
        let shown = source.shown_for(real);
        (stat.mtime, stat.ctime) = (timespec(shown.mtime), timespec(shown.ctime));
    }

    /// Called when another process has changed the attributes of a file. Tells whether that was another session's
    /// redating, of which the agent's watchers must not hear.
    pub fn was_redated(&self, stat: &Stat) -> bool {
        let mut state = self.state.lock();
        let _lock = self.lock();
        self.load(&mut state);
        let real = Version::of(stat);
        self.redated.read().get(&(real.ino, real.mtime)).is_some_and(|source| source.real == real)
    }

    pub fn note_outside_write(&self) {
        self.written_outside.store(true, Ordering::Relaxed);
    }

    /// Learns that the process `pid` has tried to read the protected file at `path`.
    pub fn note_read(&self, path: &Path, origin: Origin, pid: u32) {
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
        let mut state = self.state.lock();
        // The file may have been redated since it was looked at, by this session or by another.
        let _lock = self.lock();
        self.load(&mut state);
        let Some((_, stat)) = self.locate(path, rank == Rank::Covered) else { return };
        let real = Version::of(&stat);
        let source = state.sources.entry(path.to_owned()).or_insert(Source { rank, real, shown: real });
        (source.real, source.shown) = (real, source.shown_for(real));
        (state.unsaved, state.incomplete) = (true, true);
    }

    /// Called when the process `pid` has changed a file, before its request is answered. `path` is `None` for a file
    /// that the user's tools never see, which can still carry a source's content into a later session.
    pub fn note_write(&self, path: Option<&Path>, pid: u32, restamp: Restamp) {
        let (state, now) = (&mut *self.state.lock(), now());
        let Some(path) = path.filter(|path| !is_log(path) && !state.sources.is_empty()) else {
            return self.save_changes(state);
        };
        // A source that has just been written is newer than every output, but for those that were redated too.
        let rank = state.sources.get(path).map(|source| source.rank);
        let is_overtaken = rank.is_some_and(|rank| state.sources.values().any(|other| other.rank > rank));
        state.left_out |= rank.is_some();
        if now >= state.until {
            if is_editor(pid) {
                return self.save_changes(state);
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
            self.save_changes(state);
            return Instant::now();
        }
        state.until = state.until.min(next_second(now));
        let far_ahead = next_second(now) + SECOND;
        let is_due = |path: &Path, source: &Source| self.is_pinned(path) || source.real.mtime > far_ahead;
        self.update(state, |state| self.redate(state, restamp, is_due));
        let latest = state.sources.values().filter(|it| it.real != it.shown).map(|it| it.real.mtime).max();
        // The kernel dates files by a clock that can lag a tick behind.
        let wait = latest.map_or(0, |latest| latest.min(state.until + FIRST_PLACE) + FIRST_PLACE - now);
        Instant::now() + Duration::from_nanos(wait.max(0) as u64)
    }

    fn is_pinned(&self, path: &Path) -> bool {
        path.ancestors().any(|place| self.pinned.is_match(place))
    }

    pub(super) fn moved(&self, from: &Path, to: &Path) {
        let mut state = self.state.lock();
        state.unsaved |= !move_entries(&mut state.sources, from, to).is_empty();
    }

    /// Gives each source that is `chosen` its place at the start of the second `state.until`.
    fn redate(&self, state: &mut State, restamp: Restamp, chosen: impl Fn(&Path, &Source) -> bool) {
        let mut ranks: Vec<Rank> = state.sources.values().map(|source| source.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        for (path, source) in state.sources.iter_mut().filter(|(path, source)| chosen(path, source)) {
            let place = ranks.partition_point(|&rank| rank < source.rank) as i64;
            let wanted = state.until + (FIRST_PLACE - place * 1000).max(0);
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
            let coming = Source { real: Version { mtime: wanted, ..real }, shown, ..*source };
            self.redated.write().insert((real.ino, wanted), coming);
            match restamp(&file, &change).and_then(|()| Stat::of(&file)) {
                Ok(after) => (source.real, source.shown, state.unsaved) = (Version::of(&after), shown, true),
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
        let _lock = self.lock();
        self.load(state);
        change(state);
        if std::mem::take(&mut state.unsaved) {
            self.publish(state);
            match self.save(state) {
                Ok(stamp) => state.record = stamp,
                Err(errno) if !std::mem::replace(&mut state.has_warned, true) => tracing::warn!(
                    "cannot write builds/{RECORD} in the state directory ({errno}), so the next session may build anew"
                ),
                Err(_) => {}
            }
        }
    }

    fn save_changes(&self, state: &mut State) {
        if state.unsaved {
            self.update(state, |_| {});
        }
    }

    fn lock(&self) -> Option<File> {
        let file = File::from(self.dir.open(Path::new(LOCK), OFlags::RDWR | OFlags::CREATE).ok()?);
        let deadline = Instant::now() + LOCK_PATIENCE;
        while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some(file)
    }

    /// Takes in the record, if another session has written it. A source that has changed since is left out, because
    /// every tool will read it again. A damaged record counts as empty.
    fn load(&self, state: &mut State) {
        let Some(stat) = self.dir.stat(Path::new(RECORD)).ok().filter(|stat| stat.stamp() != state.record) else {
            return;
        };
        let text = self.dir.read(Path::new(RECORD), u64::MAX).unwrap_or_default();
        for (path, source) in serde_json::from_slice::<Vec<(OsString, Source)>>(&text).unwrap_or_default() {
            let now = self.locate(Path::new(&path), source.rank == Rank::Covered).map(|(_, stat)| Version::of(&stat));
            if now.is_some_and(|now| source.is(now)) {
                state.incomplete |= state.sources.insert(path.into(), source).is_none();
            }
        }
        state.record = stat.stamp();
        self.publish(state);
    }

    fn publish(&self, state: &State) {
        let mut redated = self.redated.write();
        // A request may have read a file's attributes just before it was redated again, so earlier times stay a while.
        let latest = redated.keys().map(|(_, mtime)| *mtime).max().unwrap_or(0);
        redated.retain(|(_, mtime), _| *mtime > latest - 2 * ROUND);
        let sources = state.sources.values().filter(|source| source.real != source.shown);
        redated.extend(sources.map(|source| ((source.real.ino, source.real.mtime), *source)));
    }

    /// The record is not synced to disk, since losing it costs the agent one build at most.
    fn save(&self, state: &State) -> Io<Stamp> {
        let sources: Vec<_> = state.sources.iter().map(|(path, source)| (path.as_os_str(), source)).collect();
        let draft = Draft::new(self.dir.as_fd(), 0o600)?;
        backing::write_all_at(&draft.file, &serde_json::to_vec(&sources).map_err(|_| backing::Errno::INVAL)?, 0)?;
        draft.finish(RECORD.as_ref(), fs::RenameFlags::empty())?;
        Ok(Stat::of(&draft.file)?.stamp())
    }
}

impl Source {
    /// Whether nobody has written or replaced the file since veilfs last saw it.
    fn is(&self, real: Version) -> bool {
        (self.real.ino, self.real.mtime) == (real.ino, real.mtime)
    }

    fn shown_for(&self, real: Version) -> Version {
        match () {
            () if real == self.real => self.shown,
            () if self.is(real) => Version { mtime: self.shown.mtime, ..real },
            () => real,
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
