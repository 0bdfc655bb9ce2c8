//! The shadow's directory, where the agent can plant anything. No access here follows a symlink or opens a pipe.
//!
//! A new file is made in a private scratch directory and then renamed into the shadow, so the agent never sees half of
//! it. The view ignores the file events of its own process, so each change is also reported through [`OnChange`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt, fs::PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::fs::{AtFlags, CWD, FileType, OFlags, RenameFlags, renameat, renameat_with};

use super::command::{Git, GitProgram};
use crate::backing::{self, DirEntry, Errno, Io, Stat, Tree};
use crate::error::{Context, Error, Result};
use crate::git::format::{Format, MAX_OBJECT};

use crate::state::create_private;
use crate::text::shown;

/// This file in the scratch directory lists the git locks that veilfs has taken in the shadow. If veilfs is killed, the
/// next process uses it to remove them.
const TAKEN_LOCKS: &str = "locks";
const MAX_FILES: usize = 1 << 20;

/// Tells the view of a name that veilfs itself has made, replaced or removed in the shadow. The path is relative to the
/// project, such as `.git/HEAD`.
pub type OnChange = Arc<dyn Fn(&Path) + Send + Sync>;

/// Finds the file or directory at `path` without opening it. A symlink is an error, on the way or at the end.
pub(super) fn locate(tree: &Tree, path: &Path) -> Result<Option<(OwnedFd, Stat)>> {
    match tree.locate(path).and_then(|found| Ok((Stat::of(&found)?, found))) {
        Ok((stat, found)) if stat.kind() != FileType::Symlink => Ok(Some((found, stat))),
        Ok(_) | Err(Errno::LOOP) => Err(Error::failure(format!("{} is reached through a symlink", shown(path)))),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(cause) => Err(cause).context(|| format!("cannot open {}", shown(path))),
    }
}

/// Reads a regular file that [`locate`] has found. `path` is only used in the error.
pub(super) fn content((found, stat): &(OwnedFd, Stat), path: &Path) -> Result<Vec<u8>> {
    let failed = || format!("cannot read {}", shown(path));
    match backing::reopen(found.as_fd(), stat, OFlags::RDONLY).and_then(|file| backing::read_whole(&file, MAX_OBJECT)) {
        Err(Errno::INVAL) => Err("it is not a regular file").context(failed),
        Err(Errno::FBIG) => Err("it is larger than 256 MiB").context(failed),
        read => read.context(failed),
    }
}

/// Repeats `attempt` for up to two seconds, to get something that a git command of the agent's may be holding.
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            outcome => return Ok(outcome),
        }
    }
}

/// The shadow's git directory. Its public methods take paths relative to that directory, such as `refs/heads/main`.
pub struct ShadowDir {
    overlay: Tree,
    /// Where the shadow is, relative to the project and therefore also to the overlay.
    top: PathBuf,
    /// A private directory on the same filesystem, where files are made before they move into the shadow.
    scratch: PathBuf,
    scratch_names: AtomicU64,
    program: GitProgram,
    changed: OnChange,
}

impl ShadowDir {
    /// Opens the shadow of the repository in the project's directory `place`. The shadow need not exist yet.
    pub fn open(
        overlay: &Path,
        place: &Path,
        scratch: PathBuf,
        program: GitProgram,
        changed: OnChange,
    ) -> Result<Self> {
        let overlay = Tree::at(overlay).context(|| format!("cannot open {}", shown(overlay)))?;
        Ok(Self { overlay, top: place.join(".git"), scratch, scratch_names: 0.into(), program, changed })
    }

    /// Returns the overlay, in which the `.git` files of the agent's work trees are too.
    pub fn overlay(&self) -> &Tree {
        &self.overlay
    }

    /// Turns a path in the shadow into a path relative to the project.
    pub fn in_project(&self, path: impl AsRef<Path>) -> PathBuf {
        self.top.components().chain(path.as_ref().components()).collect()
    }

    pub(super) fn locate(&self, path: impl AsRef<Path>) -> Result<Option<(OwnedFd, Stat)>> {
        locate(&self.overlay, &self.in_project(path))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        self.locate(&path)?.map(|found| content(&found, &self.in_project(path))).transpose()
    }

    /// Whether anything is at `path`. A path that cannot be checked, such as one through a symlink, counts as taken.
    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        !matches!(self.locate(path), Ok(None))
    }

    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        matches!(self.locate(path), Ok(Some((_, stat))) if stat.is_file())
    }

    /// Returns a number that changes whenever git writes the index.
    pub fn index_identity(&self) -> Option<u64> {
        self.locate("index").ok().flatten().map(|(_, stat)| stat.id.ino ^ stat.stamp().mtime as u64)
    }

    /// Returns how long ago a name last changed in the top directory. Every git command that writes takes a lock there.
    pub fn idle_for(&self) -> Duration {
        let changed = self.locate("").ok().flatten().and_then(|(top, _)| File::from(top).metadata().ok());
        changed.and_then(|top| top.modified().ok()?.elapsed().ok()).unwrap_or(Duration::MAX)
    }

    /// Lists `dir`. The list is empty if there is no directory at that path.
    pub fn list(&self, dir: impl AsRef<Path>) -> Result<Vec<DirEntry>> {
        let Some((found, _)) = self.locate(&dir)?.filter(|(_, stat)| stat.is_dir()) else { return Ok(Vec::new()) };
        let entries = Tree::below(found).open_dir(Path::new("")).and_then(backing::list);
        // The agent can remove the directory at any moment.
        Ok(backing::present(entries).context(|| self.cannot("list", dir))?.unwrap_or_default())
    }

    /// Returns the path of everything below `top` that is not a directory.
    pub fn walk(&self, top: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (mut files, mut dirs) = (Vec::new(), vec![top.as_ref().to_owned()]);
        while let Some(dir) = dirs.pop() {
            for entry in self.list(&dir)? {
                if entry.kind == FileType::Directory { &mut dirs } else { &mut files }.push(dir.join(entry.name));
            }
            if files.len() > MAX_FILES {
                return Err(Error::failure(format!("{} holds over a million files", shown(self.in_project(top)))));
            }
        }
        Ok(files)
    }

    /// Gives a regular file of the shadow the second name `to`, outside the shadow.
    pub(super) fn link_out(&self, path: &Path, to: &Path) -> Result<()> {
        let Some((file, _)) = self.locate(path)?.filter(|(_, stat)| stat.is_file()) else { return Ok(()) };
        let linked = rustix::fs::linkat(CWD, backing::by_descriptor(&file), CWD, to, AtFlags::SYMLINK_FOLLOW);
        linked.context(|| self.cannot("link", path))
    }

    /// Returns an unused path in the scratch directory.
    pub fn scratch_path(&self) -> Result<PathBuf> {
        create_private(&self.scratch)?;
        Ok(self.scratch.join(self.scratch_names.fetch_add(1, Ordering::Relaxed).to_string()))
    }

    pub fn scratch_file(&self, bytes: &[u8]) -> Result<PathBuf> {
        let file = self.scratch_path()?;
        fs::write(&file, bytes).context(|| format!("cannot write {}", shown(&file))).map(|()| file)
    }

    /// Makes an empty repository, in which git can read a file of the agent's without meeting the agent's config.
    pub fn scratch_repository(&self, format: Format) -> Result<Git> {
        let git_dir = self.scratch_path()?;
        ["objects/pack", "refs"].iter().try_for_each(|sub| create_private(&git_dir.join(sub)))?;
        fs::write(git_dir.join("HEAD"), "ref: refs/heads/main\n")
            .and_then(|()| fs::write(git_dir.join("config"), format.config() + "[core]\nbare\nsplitIndex = false\n"))
            .context(|| "cannot make a scratch repository")?;
        Ok(Git { program: self.program.clone(), start_in: git_dir.clone(), git_dir })
    }

    /// Empties the scratch directory, and removes the git locks that a killed veilfs left in the shadow.
    pub fn clean_up(&self) -> Result<()> {
        for line in fs::read(self.scratch.join(TAKEN_LOCKS)).unwrap_or_default().lines() {
            let Some((ours, lock)) = line.split_once_str(" ") else { continue };
            let (ours, lock) = (fs::metadata(self.scratch.join(OsStr::from_bytes(ours))), OsStr::from_bytes(lock));
            // A lock of veilfs's is a hard link to its scratch file. Any other file of that name is the agent's lock.
            if ours.ok().zip(self.locate(lock).ok().flatten()).is_some_and(|(ours, (_, it))| ours.ino() == it.id.ino) {
                self.remove(lock)?;
            }
        }
        let emptied = backing::present(fs::remove_dir_all(&self.scratch).map_err(backing::errno));
        emptied.map(drop).context(|| format!("cannot empty {}", shown(&self.scratch)))
    }

    pub fn put(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        self.place(&self.scratch_file(bytes)?, path)
    }

    /// Does the same as `put`, unless the file has this content already.
    pub fn ensure(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        if matches!(self.read(&path), Ok(Some(old)) if old == bytes) { Ok(()) } else { self.put(path, bytes) }
    }

    /// Does the same as `ensure`, for a file that can be run.
    pub fn ensure_program(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        if matches!(self.read(&path), Ok(Some(old)) if old == bytes) {
            return Ok(());
        }
        let file = self.scratch_file(bytes)?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).context(|| self.cannot("write", &path))?;
        self.place(&file, path)
    }

    /// Moves a directory from the scratch directory to where the shadow belongs, unless something is there.
    pub(super) fn place_if_free(&self, made: &Path) -> Result<()> {
        self.give_to_owner(made)?;
        // A rename never replaces a directory that holds anything.
        match self.slot("")?.change(|dir, name| renameat(CWD, made, dir, name)) {
            Ok(()) | Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => Ok(()),
            Err(cause) => Err(cause).context(|| self.cannot("create", "")),
        }
    }

    /// Puts the directory `made` in the shadow's place, and moves what was there to `old`. Where the filesystem can
    /// exchange two names, there is no moment in which git sees no repository here.
    pub fn replace_whole(&self, made: &Path, old: &Path) -> Result<()> {
        self.give_to_owner(made)?;
        create_private(old.parent().unwrap_or(old))?;
        if self.slot("")?.change(|dir, name| renameat_with(CWD, made, dir, name, RenameFlags::EXCHANGE)).is_ok() {
            return fs::rename(made, old).context(|| self.cannot("move", ""));
        }
        if self.has("") {
            self.move_out("", old)?;
        }
        self.place(made, "")
    }

    /// Moves a file or directory from the scratch directory to `path`, in place of whatever is there.
    pub fn place(&self, made: &Path, path: impl AsRef<Path>) -> Result<()> {
        if matches!(self.locate(&path), Ok(Some((_, stat))) if stat.is_dir()) {
            self.remove(&path)?;
        }
        self.give_to_owner(made)?;
        self.slot(&path)?.change(|dir, name| renameat(CWD, made, dir, name)).context(|| self.cannot("write", path))
    }

    /// Removes `path` and everything below it, if it exists.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        // This does not recurse, because the agent can nest directories deeply enough to overflow the stack.
        let mut pending = vec![path.as_ref().to_owned()];
        for _ in 0..MAX_FILES {
            let Some(next) = std::iter::from_fn(|| pending.pop()).find(|next| self.has(next)) else { return Ok(()) };
            match self.slot(&next)?.change(unlink) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(Errno::NOTEMPTY) => {
                    pending.push(next.clone());
                    pending.extend(self.list(&next)?.into_iter().map(|entry| next.join(entry.name)));
                }
                Err(cause) => return Err(cause).context(|| self.cannot("remove", next)),
            }
        }
        Err("it holds over a million files").context(|| self.cannot("remove", path))
    }

    /// Moves `path` out of the shadow, to the new name `to`.
    pub fn move_out(&self, path: impl AsRef<Path>, to: &Path) -> Result<()> {
        create_private(to.parent().unwrap_or(to))?;
        self.slot(&path)?.change(|dir, name| renameat(dir, name, CWD, to)).context(|| self.cannot("move", path))
    }

    /// Returns an unused path for what is now in the shadow's place: in `attic`, unless it is only a boundary.
    pub fn resting_place(&self, attic: &Path) -> Result<PathBuf> {
        let name = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%.f").to_string();
        if self.is_boundary() { self.scratch_path() } else { Ok(attic.join(name)) }
    }

    /// Takes git's lock on `path`, with `bytes` as the new content. Returns `None` if another process has the lock.
    pub(super) fn lock(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<Option<Lock<'_>>> {
        let lock_path = [path.as_ref().as_os_str(), OsStr::new(".lock")].join(OsStr::new(""));
        let (content, slot) = (self.scratch_file(bytes)?, self.slot(&lock_path)?);
        self.give_to_owner(&content)?;
        let line = [content.file_name().unwrap_or_default().as_bytes(), b" ", lock_path.as_bytes(), b"\n"].concat();
        let list = File::options().create(true).append(true).open(self.scratch.join(TAKEN_LOCKS));
        list.and_then(|mut list| list.write_all(&line)).context(|| self.cannot("lock", &path))?;
        match slot.change(|dir, name| rustix::fs::linkat(CWD, &content, dir, name, AtFlags::empty())) {
            Ok(()) => Ok(Some(Lock { slot, content, is_committed: false })),
            Err(Errno::EXIST) => Ok(None),
            Err(cause) => Err(cause).context(|| self.cannot("lock", path)),
        }
    }

    fn give_to_owner(&self, made: &Path) -> Result<()> {
        self.program.owner.map_or(Ok(()), |owner| owner.give(made, 0))
    }

    fn cannot(&self, verb: &str, path: impl AsRef<Path>) -> String {
        format!("cannot {verb} {}", shown(self.in_project(path)))
    }

    /// Prepares a change to `path`, making the directories above it if they are missing.
    fn slot(&self, path: impl AsRef<Path>) -> Result<Slot<'_>> {
        // While the agent removes the shadow, a write must not bring its directory back.
        if !path.as_ref().as_os_str().is_empty() && !self.has("") {
            return Err(Error::failure(format!("{} has been removed in the view", shown(&self.top))));
        }
        self.slot_in_project(&self.in_project(path))
    }

    fn slot_in_project(&self, path: &Path) -> Result<Slot<'_>> {
        let parent = path.parent().unwrap_or(path);
        let mut dir = self.overlay.dir(parent);
        if dir.is_err() && parent != path {
            let (above, new) = (self.slot_in_project(parent)?, self.scratch_path()?);
            if self.overlay.stat(parent).is_ok_and(|stat| stat.kind() == FileType::Symlink) {
                above.change(unlink).context(|| format!("cannot remove {}", shown(parent)))?;
            }
            fs::create_dir(&new).context(|| format!("cannot create {}", shown(&new)))?;
            self.give_to_owner(&new)?;
            // This fails if the agent's git has just made the directory, which serves as well.
            let _ =
                above.change(|dir, name| backing::rename((CWD, new.as_os_str()), (dir, name), RenameFlags::NOREPLACE));
            dir = self.overlay.dir(parent);
        }
        let dir = dir.map_err(|_| Error::failure(format!("cannot create {}", shown(parent))))?;
        Ok(Slot { dir, path: path.to_owned(), changed: &self.changed })
    }
}

/// One name in a directory of the shadow. The directory is held open, so the agent cannot redirect a change to it.
struct Slot<'a> {
    dir: OwnedFd,
    /// The name's path, relative to the project.
    path: PathBuf,
    changed: &'a OnChange,
}

impl Slot<'_> {
    /// Makes a system call on the name and then tells the view. Every change to the shadow goes through here.
    fn change(&self, call: impl FnOnce(&OwnedFd, &OsStr) -> Io<()>) -> Io<()> {
        call(&self.dir, self.path.file_name().unwrap_or_default()).map(|()| (self.changed)(&self.path))
    }
}

/// Removes a file, a symlink or an empty directory.
fn unlink(dir: &OwnedFd, name: &OsStr) -> Io<()> {
    let flags = if Stat::at(dir, name)?.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    rustix::fs::unlinkat(dir, name, flags)
}

/// Git's lock on one file, which is the file's new content under the name `FILE.lock`. Dropping it changes nothing.
pub(super) struct Lock<'a> {
    slot: Slot<'a>,
    /// A second name of the lock file, in the scratch directory.
    content: PathBuf,
    is_committed: bool,
}

impl Lock<'_> {
    /// Changes the content that `commit` will give the file.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        fs::write(&self.content, bytes).context(|| format!("cannot write {}", shown(&self.content)))
    }

    /// Renames the lock file over the locked file.
    pub fn commit(mut self) -> Result<()> {
        let file = self.slot.path.with_extension("");
        let renamed = self.slot.change(|dir, lock| renameat(dir, lock, dir, file.file_name().unwrap_or_default()));
        self.is_committed = renamed.is_ok();
        renamed.map(|()| (self.slot.changed)(&file)).context(|| format!("cannot write {}", shown(&file)))
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if !self.is_committed {
            // If this fails, `clean_up` tries again.
            let _ = self.slot.change(unlink);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an empty shadow in `place`, and a function that takes the paths that the view has been told of.
    fn shadow_in(place: &Path) -> (ShadowDir, impl Fn() -> Vec<String>) {
        let told = Arc::new(parking_lot::Mutex::new(Vec::new()));
        let list = told.clone();
        let changed = Arc::new(move |path: &Path| list.lock().push(path.display().to_string()));
        let program = GitProgram::new(crate::programs::TrustedPath::without(Vec::new()), place, Default::default());
        let dir = ShadowDir::open(place, Path::new(""), place.join("scratch"), program, changed).unwrap();
        let empty = dir.scratch_path().unwrap();
        fs::create_dir(&empty).unwrap();
        dir.place(&empty, "").unwrap();
        (dir, move || std::mem::take(&mut *told.lock()))
    }

    #[test]
    fn the_view_is_told_of_every_name_that_changes() {
        let place = tempfile::tempdir().unwrap();
        let (dir, told) = shadow_in(place.path());
        dir.put("refs/v1.0", b"old").unwrap();
        assert_eq!(told(), [".git", ".git/refs", ".git/refs/v1.0"]);
        drop(dir.lock("refs/v1.0", b"dropped").unwrap());
        assert_eq!(told(), [".git/refs/v1.0.lock", ".git/refs/v1.0.lock"]);
        dir.lock("refs/v1.0", b"new").unwrap().unwrap().commit().unwrap();
        assert_eq!(told(), [".git/refs/v1.0.lock", ".git/refs/v1.0.lock", ".git/refs/v1.0"]);
        assert_eq!(dir.read("refs/v1.0").unwrap().unwrap(), b"new");
        dir.remove("refs").unwrap();
        assert_eq!(told(), [".git/refs/v1.0", ".git/refs"]);
        dir.move_out("", &place.path().join("attic/old")).unwrap();
        assert_eq!(told(), [".git"]);
    }

    #[test]
    fn a_symlink_is_removed_or_replaced_and_never_followed() {
        let place = tempfile::tempdir().unwrap();
        let (dir, _) = shadow_in(place.path());
        let outside = place.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("file"), "mine").unwrap();
        dir.put("tree/deep/file", b"").unwrap();
        for link in ["tree/deep/link", "removed", "written"] {
            std::os::unix::fs::symlink(&outside, place.path().join(".git").join(link)).unwrap();
        }
        assert!(dir.read("written/file").is_err() && dir.list("written").is_err());
        dir.put("tree", b"a file in place of a directory").unwrap();
        dir.remove("removed/file").unwrap();
        dir.put("written/file", b"veilfs's").unwrap();
        assert_eq!(dir.walk("").unwrap(), [Path::new("tree"), Path::new("written/file")]);
        assert_eq!(fs::read(outside.join("file")).unwrap(), b"mine");
    }
}
