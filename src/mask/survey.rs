//! The walk that finds a project's protected files, their values and their other names.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::protected::{Protected, is_reserved};
use crate::backing::{self, DirEntry, Errno, Io, Stat};
use crate::detect::Kind;
use crate::policy::paths::{Cover, Verdict};
use crate::secret::Secret;

const MAX_THREADS: usize = 4;

/// Called with each directory, open, before it is listed.
pub(super) type Enter<'a> = dyn Fn(&Path, BorrowedFd, &Stat) + Sync + 'a;

/// Tells whether a directory has not been listed before.
pub(crate) type IsNew<'a> = dyn Fn(&Path) -> bool + Sync + 'a;

#[derive(Default)]
pub(crate) struct Found {
    /// The hidden and emptied paths, sorted, without what lies below a hidden directory.
    pub paths: Vec<(PathBuf, Verdict)>,
    pub values: Vec<Secret>,
}

/// Every regular file's inode number and path, packed, to find hard links without a `stat` of each file.
#[derive(Default)]
struct Census {
    dirs: Vec<PathBuf>,
    names: Vec<u8>,
    /// Inode number, index in `dirs`, range in `names`.
    files: Vec<(u64, u32, u32, u32)>,
}

impl Census {
    fn add(&mut self, dir: &Path, entries: &[DirEntry]) {
        for entry in entries.iter().filter(|entry| entry.kind == FileType::RegularFile) {
            let start = self.names.len() as u32;
            self.names.extend_from_slice(entry.name.as_bytes());
            self.files.push((entry.ino, self.dirs.len() as u32, start, self.names.len() as u32));
        }
        self.dirs.push(dir.to_owned());
    }

    fn path(&self, &(_, dir, start, end): &(u64, u32, u32, u32)) -> PathBuf {
        self.dirs[dir as usize].join(OsStr::from_bytes(&self.names[start as usize..end as usize]))
    }

    /// The paths of each file that was seen more than once.
    fn linked(mut self) -> Vec<(u64, Vec<PathBuf>)> {
        self.files.sort_unstable();
        let groups = self.files.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1);
        groups.map(|group| (group[0].0, group.iter().map(|file| self.path(file)).collect())).collect()
    }
}

impl Protected {
    pub fn survey(&self, start: &Path, enter: &Enter) -> Found {
        let mut found = self.survey_part(start, enter, None);
        if start.as_os_str().is_empty() && self.policy.read().redact.enabled {
            found.values.extend(self.sources.stored_values());
        }
        found
    }

    /// As [`Self::survey`]. If `is_new` is given, only the directories below `start` that it accepts are entered.
    pub fn survey_part(&self, start: &Path, enter: &Enter, is_new: Option<&IsNew>) -> Found {
        let whole = start.as_os_str().is_empty() && is_new.is_none();
        let threads = if whole {
            std::thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS))
        } else {
            1
        };
        let (found, census) = (Mutex::new(Found::default()), Mutex::new(Census::default()));
        let visit = |dir: &Path, opened: Io<OwnedFd>| {
            let below = self.visit(dir, opened, enter, &found, &census);
            // Any project may have a directory that is another user's, such as a database's volume.
            let below =
                below.inspect_err(|&errno| _ = (errno != Errno::ACCESS).then(|| self.sources.failed(dir, errno)));
            Vec::from_iter(below.unwrap_or_default().into_iter().filter(|dir| is_new.is_none_or(|is_new| is_new(dir))))
        };
        self.tree.walk(start, threads, visit);

        let (census, noted) = (std::mem::take(&mut *census.lock()), self.protected_inodes());
        // A poll sees a rename only as a new name for a protected file's inode.
        let renamed = census.files.iter().filter(|file| is_new.is_some() && noted.contains(&file.0));
        let mut other_names: Vec<PathBuf> = renamed.map(|file| census.path(file)).collect();
        let linked = census.linked();
        for (ino, names) in linked {
            let treatment =
                |name: &PathBuf| (Kind::of(name), self.policy.read().paths.verdict(name, false).unscanned.is_some());
            if noted.contains(&ino) {
                other_names.extend(names);
            } else if names.iter().any(|name| treatment(name) != treatment(&names[0])) {
                self.set_link_names(ino, names);
            }
        }
        other_names.extend(self.aliases().into_iter().filter(|alias| alias.starts_with(start)));
        for path in other_names {
            let Ok(stat) = self.tree.stat(&path) else { continue };
            self.examine(&path, &stat, &found);
            if stat.is_dir() {
                self.tree.walk(&path, 1, visit);
            }
        }

        let mut found = found.into_inner();
        found.paths.retain(|(path, _)| path.parent().is_none_or(|dir| self.verdict(dir, true).cover != Cover::Hidden));
        found.paths.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cover.cmp(&a.1.cover)));
        found.paths.dedup_by(|a, b| a.0 == b.0);
        found
    }

    fn visit(
        &self,
        dir: &Path,
        opened: Io<OwnedFd>,
        enter: &Enter,
        found: &Mutex<Found>,
        census: &Mutex<Census>,
    ) -> Io<Vec<PathBuf>> {
        let opened = opened?;
        enter(dir, opened.as_fd(), &Stat::of(&opened)?);
        let mut entries = backing::list(&opened)?;
        entries.retain(|entry| !is_reserved(&entry.name));
        census.lock().add(dir, &entries);
        let may_hold_settings = !dir.iter().any(|name| Kind::holds_no_settings(name.as_bytes()));
        let mut below = Vec::new();
        for entry in entries {
            let (path, is_dir) = (dir.join(&entry.name), entry.kind == FileType::Directory);
            let verdict = self.verdict(&path, is_dir);
            let of_note = verdict.cover != Cover::Visible
                || verdict.read_only.is_some()
                || matches!(entry.kind, FileType::Symlink | FileType::Directory)
                || (may_hold_settings && Kind::is_settings_file(&path));
            if of_note && let Ok(stat) = Stat::at(&opened, &entry.name) {
                self.examine(&path, &stat, found);
            }
            if is_dir {
                below.push(path);
            }
        }
        Ok(below)
    }

    fn examine(&self, path: &Path, stat: &Stat, found: &Mutex<Found>) {
        let verdict = self.verdict_of(path, stat);
        let values = self.note(path, stat, &verdict);
        let settings = self.note_settings(path, stat, &verdict);
        if verdict.cover != Cover::Visible || !settings.is_empty() {
            let mut found = found.lock();
            found.values.extend(values.into_iter().chain(settings));
            found.paths.extend((verdict.cover != Cover::Visible).then(|| (path.to_owned(), verdict)));
        }
    }
}
