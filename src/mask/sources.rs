//! Reads the files that known values come from: protected files, and the project's settings files.
//!
//! No value is lost in silence. A file that cannot be read is tried again, and one that is not read whole is reported.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_64;

use crate::backing::{self, Errno, Io, Stamp, Stat, Tree};
use crate::detect::{self, Engine, Kind};
use crate::fault::{Answer, Fault};
use crate::secret::Secret;
use crate::store::{Key, Record, Store};
use crate::text::shown;

/// A larger file is read a window at a time, and each window repeats the last lines of the one before.
const WINDOW: usize = 1 << 20;
const OVERLAP: usize = 64 << 10;
/// How much of one env file is read, and how much of all other protected files together beyond their first windows.
const MAX_READ: u64 = 128 << 20;
/// A settings file that is larger than this is data.
const MAX_SETTINGS_SIZE: u64 = 1 << 20;
/// Each known value slows every scan a little, so only this many are taken from settings files.
const MAX_SETTINGS_VALUES: usize = 500;

pub(crate) struct Sources {
    rules: RwLock<Engine>,
    /// It knows which secrets the agent has written itself.
    store: Option<Arc<Store>>,
    spent: AtomicU64,
    /// The settings files that have been read, with their sizes and times then.
    settings: Mutex<FxHashMap<PathBuf, Stamp>>,
    settings_values: Mutex<FxHashSet<blake3::Hash>>,
    /// The files and directories that could not be read, each with the reason.
    unread: Mutex<FxHashMap<PathBuf, Errno>>,
    /// Each kind of warning is given once.
    warned: [AtomicBool; 3],
}

/// Whether a failure is this process's own, and will pass.
fn is_shortage(errno: Errno) -> bool {
    matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM)
}

impl Sources {
    pub fn new(rules: Engine, store: Option<Arc<Store>>) -> Self {
        let (spent, settings, settings_values, unread, warned) = Default::default();
        Self { rules: RwLock::new(rules), store, spent, settings, settings_values, unread, warned }
    }

    /// The policy's rules, with no known value.
    pub(super) fn rules(&self) -> Engine {
        self.rules.read().clone()
    }

    /// Replaces the rules, after which every file is read again.
    pub(super) fn set_rules(&self, rules: Engine) {
        *self.rules.write() = rules;
        self.settings.lock().clear();
        self.settings_values.lock().clear();
        self.spent.store(0, Ordering::Relaxed);
    }

    fn warn(&self, kind: usize, path: &Path, what: std::fmt::Arguments) {
        if !self.warned[kind].swap(true, Ordering::Relaxed) {
            let path = self.rules().mask(Path::new(".").join(path).as_os_str().as_encoded_bytes());
            tracing::warn!("{} {what}", shown(&*String::from_utf8_lossy(&path)));
        }
    }

    /// The values of the protected file at `path` in `tree`, which the project knows as `name`.
    pub fn protected_values(&self, name: &Path, tree: &Tree, path: &Path) -> Io<Vec<Secret>> {
        let (file, mut values, mut text) =
            (tree.file(path, OFlags::RDONLY)?, Vec::new(), zeroize::Zeroizing::new(Vec::new()));
        let own_count = AtomicU64::new(0);
        let spent = if detect::is_env_file(name) { &own_count } else { &self.spent };
        // A byte order mark stays at the start of each window.
        let mut kept = 0;
        for index in 0.. {
            let is_last = (&file).take(WINDOW as u64).read_to_end(&mut text).map_err(backing::errno)? < WINDOW;
            if index == 0 && (text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff")) {
                kept = 2;
            }
            // A value that a window cuts through would be learnt in part, so windows end and begin at line ends.
            let line_start = |near: usize| {
                let newline = memchr::memrchr(b'\n', &text[near - OVERLAP..near]).filter(|_| kept == 0);
                newline.map_or(near, |at| near - OVERLAP + at + 1)
            };
            let end = if is_last { text.len() } else { line_start(text.len()) };
            values.extend(self.rules().secrets_of(name, &text[..end]));
            let is_binary = kept == 0 && text.contains(&0);
            if is_last || is_binary {
                break;
            }
            if spent.fetch_add(WINDOW as u64, Ordering::Relaxed) >= MAX_READ {
                let advice = "so copies of the values further in are masked only where a rule finds them";
                self.warn(
                    0,
                    name,
                    format_args!("is not read to its end, as protected files exceed {} MiB, {advice}", MAX_READ >> 20),
                );
                break;
            }
            let next = line_start(end - OVERLAP);
            text.drain(kept..next);
        }
        Ok(values)
    }

    /// The values of a visible settings file, if it is new or has changed.
    pub fn settings_values(&self, tree: &Tree, path: &Path, stat: &Stat) -> Vec<Secret> {
        if !stat.is_file()
            || stat.size > MAX_SETTINGS_SIZE
            || self.settings.lock().insert(path.to_owned(), stat.stamp()) == Some(stat.stamp())
        {
            return Vec::new();
        }
        let content = match tree.read(path, 2 * MAX_SETTINGS_SIZE) {
            Ok(content) => Secret::new(content),
            Err(errno) => {
                self.settings.lock().remove(path);
                self.failed(path, errno);
                return Vec::new();
            }
        };
        let mut values = self.rules().settings_values(path, content.expose());
        let record = |store: &Arc<Store>| store.cached().record(path, stat.id.into());
        if let Some(record) = self.store.as_ref().filter(|_| !values.is_empty()).and_then(record) {
            let spans = self.rules().scan(path, content.expose());
            for own in spans.iter().filter(|span| record.own.contains(&xxh3_64(&span.placeholder))) {
                values.retain(|value| *value.expose() != content.expose()[own.start as usize..own.end() as usize]);
            }
        }
        self.admitted(path, values)
    }

    /// The values that settings files held before the agent changed or removed them.
    pub fn stored_values(&self) -> Vec<Secret> {
        let Some(contents) = self.store.as_ref().map(|store| store.cached()) else { return Vec::new() };
        let paths = contents.files.iter().filter_map(|(key, record)| match key {
            Key::Path(path) if Kind::is_settings_file(path) => Some((path, record)),
            _ => None,
        });
        let of_file = |(path, record): (&PathBuf, &Arc<Record>)| {
            let values = contents.resolve(&record.restorable).into_iter();
            let values = values.filter(|value| Engine::is_settings_value(&value.rule, value.secret.expose()));
            let values = values.filter(|value| !self.rules().is_in_baseline(path, value.secret.expose()));
            self.admitted(path, values.map(|value| value.secret.clone()).collect())
        };
        paths.flat_map(of_file).collect()
    }

    fn admitted(&self, path: &Path, mut values: Vec<Secret>) -> Vec<Secret> {
        let mut taken = self.settings_values.lock();
        values.retain(|value| {
            let hash = blake3::hash(value.expose());
            let has_room = taken.len() < MAX_SETTINGS_VALUES;
            if !has_room && !taken.contains(&hash) {
                let advice = "so their copies are masked only where a rule finds them; hide such files, or list them under `paths.unscanned`";
                self.warn(1, path, format_args!("brings the secrets in settings files to more than {MAX_SETTINGS_VALUES}, {advice}"));
            }
            has_room && taken.insert(hash)
        });
        values
    }

    pub fn settings_files(&self) -> Vec<PathBuf> {
        self.settings.lock().keys().cloned().collect()
    }

    /// Learns that the file or directory at `path` could not be read.
    pub fn failed(&self, path: &Path, errno: Errno) {
        if matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP) {
            return;
        }
        // Whoever changes its permissions also raises an event, on which it is read again.
        if errno != Errno::ACCESS {
            self.unread.lock().insert(path.to_owned(), errno);
        }
        if !is_shortage(errno) {
            self.warn(
                2,
                path,
                format_args!(
                    "cannot be read ({errno}), so copies of its secrets are masked only where a rule finds them"
                ),
            );
        }
    }

    /// The paths that should be read again now. With `all` false, those are only the ones that a shortage has kept unread.
    pub fn take_unread(&self, all: bool) -> Vec<PathBuf> {
        self.unread.lock().extract_if(|_, errno| all || is_shortage(*errno)).map(|(path, _)| path).collect()
    }

    /// Fails while a shortage keeps a file unread.
    pub fn check_complete(&self) -> Answer<()> {
        let Some(errno) = self.unread.lock().values().copied().find(|&errno| is_shortage(errno)) else { return Ok(()) };
        let advice = "so no file is opened until it can; close some files in the view, or raise `ulimit -n`";
        Err(Fault::Broken(errno, format!("veilfs cannot read a file that may hold secrets ({errno}), {advice}")))
    }
}
