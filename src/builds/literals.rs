//! Finds the files that the agent has left with a literal placeholder in them.
//!
//! Each session keeps a list in `builds/literals/` in the state directory. A path is added to it when the agent first
//! writes the file, so a crash loses nothing. Once the agent pauses, the file is searched, and stays on the list only if
//! it holds a placeholder. The list keeps the file's stamp, so an unchanged file is never searched again. A session
//! locks its own list, and takes over those whose sessions have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{self, AtFlags, OFlags};
use xxhash_rust::xxh3::xxh3_64;

use super::{move_entries, open};
use crate::backing::{self, Io, Stat, Tree};
use crate::detect;
use crate::error::{Context, Result};
use crate::project::Project;

/// The list of the files that the user has accepted as they are.
const ACCEPTED: &str = "accepted";

/// Only so much of a file is searched.
const LIMIT: u64 = 32 << 20;

/// Most temporary files are gone by then.
const PAUSE: Duration = Duration::from_secs(1);

/// Stands for the stamp of a file that has not been searched since it was written.
const UNSEARCHED: u64 = 0;

/// Paths with the stamps at which they held a placeholder. On disk each is the stamp in hex, a space, the path and a NUL.
type List = BTreeMap<PathBuf, u64>;

#[derive(Default)]
struct State {
    list: List,
    /// The file that holds `list`, and its name, once there is one.
    file: Option<(File, String)>,
    last_write: Option<Instant>,
    closed: bool,
    has_warned: bool,
}

pub(crate) struct Literals {
    project: Tree,
    dir: Tree,
    state: Mutex<State>,
    changed: Condvar,
}

impl Literals {
    pub(super) fn open(project: &Project, read_only: bool) -> Result<Self> {
        let this = Self {
            project: open(&project.root)?,
            dir: lists(project)?,
            state: Mutex::default(),
            changed: Condvar::new(),
        };
        if !read_only {
            let mut state = this.state.lock();
            let ended = |name: &PathBuf| this.dir.file(name, OFlags::RDWR).is_ok_and(|file| file.try_lock().is_ok());
            let names: Vec<PathBuf> = names(&this.dir).filter(ended).collect();
            state.list = names.iter().flat_map(|name| read(&this.dir, name)).collect();
            state.last_write = (!state.list.is_empty()).then(Instant::now);
            if this.rewrite(&mut state).is_ok() {
                names.iter().for_each(|name| _ = fs::unlinkat(&this.dir, name, AtFlags::empty()));
            }
        }
        Ok(this)
    }

    /// Learns that the agent has written the project's file at `path`.
    pub fn note_write(&self, path: &Path) {
        let mut state = self.state.lock();
        if state.list.get(path) != Some(&UNSEARCHED) {
            state.list.insert(path.to_owned(), UNSEARCHED);
            self.append(&mut state, path);
        }
        if state.last_write.replace(Instant::now()).is_none() {
            self.changed.notify_one();
        }
    }

    /// Learns that the agent has given the file at `path` another name.
    pub fn linked(&self, path: &Path, new: &Path) {
        if self.state.lock().list.contains_key(path) {
            self.note_write(new);
        }
    }

    pub(super) fn moved(&self, from: &Path, to: &Path) {
        let mut state = self.state.lock();
        for path in move_entries(&mut state.list, from, to) {
            self.append(&mut state, &path);
        }
    }

    /// Searches the written files whenever the agent pauses, until [`Self::finish`] is called.
    pub fn keep_searching(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            match state.last_write.map(|last| last + PAUSE) {
                None => self.changed.wait(&mut state),
                Some(due) if due > Instant::now() => drop(self.changed.wait_until(&mut state, due)),
                Some(_) => self.search_all(&mut state),
            }
        }
    }

    pub fn finish(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.changed.notify_one();
        self.search_all(&mut state);
    }

    fn search_all(&self, state: &mut MutexGuard<State>) {
        state.last_write = None;
        let paths: Vec<PathBuf> = state.list.keys().cloned().collect();
        for path in paths {
            let Some(known) = state.list.get_mut(&path) else { continue };
            // Any other value shows below whether the agent has written the file again during the search.
            let searched_at = std::mem::replace(known, !UNSEARCHED);
            let found = MutexGuard::unlocked(state, || search(&self.project, &path, searched_at));
            match found {
                _ if state.list.get(&path) != Some(&!UNSEARCHED) => {}
                Some(stamp) => drop(state.list.insert(path, stamp)),
                None => drop(state.list.remove(&path)),
            }
        }
        // If this fails, the old list stays, and it names every file that the new one would.
        let _ = self.rewrite(state);
    }

    fn append(&self, state: &mut State, path: &Path) {
        let appended = match &mut state.file {
            Some((file, _)) => file.write_all(&line(path, UNSEARCHED)).map_err(backing::errno),
            None => self.rewrite(state),
        };
        if let Err(errno) = appended
            && !std::mem::replace(&mut state.has_warned, true)
        {
            tracing::warn!("cannot write to the state directory ({errno}); `veilfs review` may miss placeholders");
        }
    }

    /// Writes the list to a new file, and then removes the old one.
    fn rewrite(&self, state: &mut State) -> Io<()> {
        let mut new = None;
        if !state.list.is_empty() {
            let name = hex::encode(backing::random::<8>()?);
            let draft = backing::Draft::new(std::os::fd::AsFd::as_fd(&self.dir), 0o600)?;
            let mut file = draft.file.try_clone().map_err(backing::errno)?;
            let text: Vec<u8> = state.list.iter().flat_map(|(path, stamp)| line(path, *stamp)).collect();
            file.lock().and_then(|()| file.write_all(&text)).map_err(backing::errno)?;
            draft.finish(name.as_ref(), fs::RenameFlags::empty())?;
            new = Some((file, name));
        }
        std::mem::replace(&mut state.file, new)
            .map_or(Ok(()), |(_, old)| fs::unlinkat(&self.dir, old, AtFlags::empty()))
    }
}

/// The files that the agent has written, that hold a placeholder now, and that the user has not accepted as they are.
/// Each comes with its stamp.
pub(crate) fn found(project: &Project) -> Result<Vec<(PathBuf, u64)>> {
    let (tree, dir) = (open(&project.root)?, lists(project)?);
    let (mut listed, mut seen) = (List::new(), BTreeSet::new());
    // A running session may replace its list between the listing and the reading.
    for _ in 0..3 {
        listed.extend(names(&dir).filter(|name| seen.insert(name.clone())).flat_map(|name| read(&dir, &name)));
    }
    let accepted = read(&dir, Path::new(ACCEPTED));
    let holding = listed.into_iter().filter_map(|(path, stamp)| search(&tree, &path, stamp).map(|now| (path, now)));
    Ok(holding.filter(|(path, stamp)| accepted.get(path) != Some(stamp)).collect())
}

/// Keeps the file at `path` out of [`found`] for as long as it has this stamp.
pub(crate) fn accept(project: &Project, path: &Path, stamp: u64) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
    let file = lists(project)?.open(Path::new(ACCEPTED), flags).map_err(std::io::Error::from);
    file.and_then(|file| File::from(file).write_all(&line(path, stamp)))
        .context(|| "cannot write to the state directory")
}

/// Returns the file's stamp if it holds a placeholder, which it is known to do at the stamp `held_at`.
fn search(project: &Tree, path: &Path, held_at: u64) -> Option<u64> {
    let file = project.file(path, OFlags::RDONLY).ok()?;
    let stat = Stat::of(&file).ok()?;
    let stamp = xxh3_64(&[stat.id.ino, stat.size, stat.stamp().mtime as u64].map(u64::to_le_bytes).concat());
    let holds = || {
        backing::read_range(&file, 0..stat.size.min(LIMIT)).is_ok_and(|it| detect::placeholders(&it).next().is_some())
    };
    (stamp == held_at || holds()).then_some(stamp)
}

fn lists(project: &Project) -> Result<Tree> {
    open(project.state.subdir("builds/literals")?)
}

/// The names of the sessions' lists.
fn names(dir: &Tree) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = dir.open_dir(Path::new("")).and_then(backing::list).unwrap_or_default().into_iter();
    entries.map(|entry| entry.name).filter(|name| name.as_bytes().iter().all(u8::is_ascii_hexdigit)).map(PathBuf::from)
}

fn line(path: &Path, stamp: u64) -> Vec<u8> {
    [format!("{stamp:x} ").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
}

fn read(dir: &Tree, name: &Path) -> List {
    let parse = |line: &[u8]| {
        let (stamp, path) = line.split_once_str(" ")?;
        Some((OsStr::from_bytes(path).into(), u64::from_str_radix(stamp.to_str().ok()?, 16).ok()?))
    };
    dir.read(name, u64::MAX).unwrap_or_default().split(|&byte| byte == 0).filter_map(parse).collect()
}
