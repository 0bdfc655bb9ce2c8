//! The agent's private copies of emptied files.

use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, OFlags, RenameFlags, Timespec, Timestamps};

use super::View;
use super::resolve::Entry;
use crate::backing::{self, Draft, Errno, Io, OWN_SUFFIX, Stat, Tree, present};
use crate::mask::{MAX_SHOWN, Writable, read_at_rest};

/// The overlay's note of what the copy at `path` started as, if it did not start empty.
pub(crate) fn base_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(OWN_SUFFIX);
    name.into()
}

/// Removes a private copy.
pub(crate) fn remove(project: &Tree, overlay: &Tree, path: &Path) -> Io<()> {
    let (dir, name) = overlay.parent(path)?;
    fs::unlinkat(&dir, name, AtFlags::empty())?;
    let _ = fs::unlinkat(&dir, base_of(Path::new(name)), AtFlags::empty());
    touch_parent(project, path);
    Ok(())
}

/// Gives the real directory the new time that it would have natively. Other mounts learn of the change by it.
pub(super) fn touch_parent(project: &Tree, path: &Path) {
    let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
    if let Ok((dir, _)) = project.parent(path) {
        let _ = fs::utimensat(dir, ".", &Timestamps { last_access: now, last_modification: now }, AtFlags::empty());
    }
}

impl View {
    pub(super) fn shows_content(&self, path: &Path, real: &Stat) -> bool {
        real.is_file() && real.size <= MAX_SHOWN && self.masker.policy().shows_content(path)
    }

    /// What an emptied file holds until the agent changes it.
    pub(super) fn initial_content(&self, path: &Path) -> Io<Vec<u8>> {
        let tree = self.masker.tree();
        match present(tree.stat(path))? {
            Some(real) if self.shows_content(path, &real) => {
                Ok(self.masker.render_protected(path, read_at_rest(&tree.file(path, OFlags::RDONLY)?, MAX_SHOWN)?))
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Makes sure that an emptied file has its private copy.
    pub(super) fn copy_up(&self, allowed: &Writable, entry: &Entry) -> Io<()> {
        if entry.has_copy {
            return Ok(());
        }
        let content = self.keep_base(allowed.path())?;
        let (dir, name) = self.overlay.make_parent(allowed.path())?;
        let draft = Draft::new(std::os::fd::AsFd::as_fd(&dir), entry.stat.permissions())?;
        backing::write_all_at(&draft.file, &content, 0)?;
        let _ = std::os::unix::fs::fchown(&draft.file, Some(entry.stat.uid), Some(entry.stat.gid));
        match draft.finish(name, RenameFlags::NOREPLACE) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(other) => Err(other),
        }
    }

    /// Takes an emptied file out of this session's view. The real file stays. Git must be able to do this to the files
    /// that it tracks, since it removes a file before it writes another version.
    pub(super) fn set_aside(&self, allowed: &Writable, entry: &Entry) -> Io<()> {
        self.set_aside.lock().insert(allowed.path().into());
        if entry.has_copy {
            let (dir, name) = self.overlay.parent(allowed.path())?;
            fs::unlinkat(&dir, name, AtFlags::empty())?;
        }
        self.keep_base(allowed.path()).map(drop)
    }

    /// Notes what the agent was shown of `path`, so that `review` can tell its edits from placeholders. Returns it.
    pub(super) fn keep_base(&self, path: &Path) -> Io<Vec<u8>> {
        let content = self.initial_content(path)?;
        if !content.is_empty() {
            self.overlay.replace(&base_of(path), &content, 0o600)?;
        }
        Ok(content)
    }
}
