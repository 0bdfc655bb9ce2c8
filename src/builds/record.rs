//! The record of the sources, which all sessions of a project share: `builds/sources.jsonl` in the state directory.
//!
//! Each line is one source, and a later line replaces an earlier one for the same path. Nothing is synced to disk, since
//! losing a line costs the agent one build at most. All times are nanoseconds since 1970.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::backing::{self, Errno, Io, Stamp, Stat, Tree};

const RECORD: &str = "sources.jsonl";
const LOCK: &str = "sources.lock";

/// A session that was stopped while it held the lock must not hold up the others.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

/// Says how surely a source is no output itself. Sources are redated in this order, the first to the latest time, so
/// that a generated file which holds a secret stays older than the file from which it got that secret.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Rank {
    Covered,
    Tracked,
    /// With the file's mtime when it became a source. The older of two files is more likely the input.
    Untracked(i64),
}

/// What identifies one version of a file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    pub ino: u64,
    pub mtime: i64,
    pub ctime: i64,
}

impl Version {
    pub fn of(stat: &Stat) -> Self {
        let Stamp { mtime, ctime, .. } = stat.stamp();
        Self { ino: stat.id.ino, mtime, ctime }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Source {
    pub rank: Rank,
    /// The real file as veilfs last left it or saw it, and as the view shows that version.
    pub real: Version,
    pub shown: Version,
}

impl Source {
    /// Whether nobody has written or replaced the file since veilfs last saw it.
    pub fn is(&self, real: Version) -> bool {
        (self.real.ino, self.real.mtime) == (real.ino, real.mtime)
    }

    pub fn shown_for(&self, real: Version) -> Version {
        match () {
            () if real == self.real => self.shown,
            () if self.is(real) => Version { mtime: self.shown.mtime, ..real },
            () => real,
        }
    }
}

pub(super) struct Record {
    dir: Tree,
    /// The file's stamp and its number of lines when this session last read or wrote it.
    stamp: Stamp,
    lines: usize,
}

impl Record {
    pub fn new(dir: Tree) -> Self {
        Self { dir, stamp: Stamp::default(), lines: 0 }
    }

    /// Keeps other sessions from redating, until the result is dropped.
    pub fn lock(&self) -> Option<File> {
        let file = File::from(self.dir.open(Path::new(LOCK), OFlags::RDWR | OFlags::CREATE).ok()?);
        let deadline = Instant::now() + LOCK_PATIENCE;
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some(file)
    }

    /// Every source in the record, if another session has written it. A damaged line is left out.
    pub fn news(&mut self) -> Option<BTreeMap<OsString, Source>> {
        let stamp = Some(self.dir.stat(Path::new(RECORD)).ok()?.stamp()).filter(|stamp| *stamp != self.stamp)?;
        let text = self.dir.read(Path::new(RECORD), u64::MAX).ok()?;
        (self.stamp, self.lines) = (stamp, text.lines().count());
        Some(text.lines().filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Adds a line for each of the `changed` sources, or writes the record anew once most of its lines are old.
    pub fn save(&mut self, sources: &BTreeMap<PathBuf, Source>, changed: &[PathBuf]) -> Io<()> {
        let is_anew = self.lines > 2 * sources.len() + 100;
        let paths: Vec<&PathBuf> = if is_anew { sources.keys().collect() } else { changed.iter().collect() };
        let mut text = Vec::new();
        for line in paths.iter().filter_map(|path| Some((path.as_os_str(), sources.get(*path)?))) {
            serde_json::to_writer(&mut text, &line).map_err(|_| Errno::INVAL)?;
            text.push(b'\n');
        }
        let record = Path::new(RECORD);
        if is_anew {
            self.dir.replace(record, &text, 0o600)?;
        } else {
            let file = self.dir.open(record, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?;
            File::from(file).write_all(&text).map_err(backing::errno)?;
        }
        self.lines = paths.len() + if is_anew { 0 } else { self.lines };
        self.stamp = self.dir.stat(record)?.stamp();
        Ok(())
    }
}
