//! Making and removing names.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};

use super::claims::Purpose;
use super::files::{Body, Opened, real_access};
use super::ids::NodeId;
use super::nodes::{Content, Layer, Remains};
use super::private_dirs::apart;
use super::request::{Caller, LINKED, Request};
use super::resolve::{Attr, Entry, Resolved};
use super::{View, private};
use crate::audit::Action;
use crate::backing::{self, Errno, Io, Stat};
use crate::container;
use crate::fault::{Answer, Fault};
use crate::mask::{FileMask, Writable, is_git_path};
use crate::policy::paths::{Cover, Verdict};

const SET_IDS: u32 = libc::S_ISUID | libc::S_ISGID;

/// Something to create, other than an open file.
pub(crate) enum New {
    Dir {
        mode: u32,
    },
    /// `mode` includes the kind.
    Node {
        mode: u32,
        device: u64,
    },
    Symlink {
        target: PathBuf,
    },
}

/// A name that the agent may give to something, and what the view will make of it.
pub(super) struct Admitted {
    pub allowed: Writable,
    pub layer: Layer,
    pub verdict: Verdict,
}

impl View {
    /// Decides whether something of `kind` may get the name `path`, and in which layer.
    pub(super) fn admit(&self, request: Request, path: &Path, kind: FileType) -> Answer<Admitted> {
        if self.admits_privately(path, kind == FileType::Directory)? {
            let (layer, verdict) = (Layer::PrivateDir, Verdict::default());
            return Ok(Admitted { allowed: request.may_change(path, layer, &verdict, Errno::ACCESS)?, layer, verdict });
        }
        if is_git_path(path) {
            let allowed = request.may_change(path, Layer::Git, &Verdict::default(), Errno::ACCESS)?;
            let is_top = path.parent().is_some_and(|dir| !is_git_path(dir));
            if is_top && (!self.serves_git(path) || matches!(self.resolve(path)?, Resolved::Hidden(..))) {
                return Err(request.refuse(path, ".git", Errno::ACCESS));
            }
            if is_top && kind == FileType::RegularFile {
                self.note_work_tree(path)?;
            }
            return Ok(Admitted { allowed, layer: Layer::Git, verdict: Verdict::default() });
        }
        let verdict = self.masker.protected.verdict(path, kind == FileType::Directory);
        if kind == FileType::Symlink {
            // A link can stand for a directory as well.
            let as_dir = self.masker.protected.verdict(path, true);
            request.may_change(path, Layer::Project, &as_dir, Errno::ACCESS)?;
            if as_dir.cover == Cover::Hidden {
                return Err(request.refuse(path, as_dir.pattern(), Errno::ACCESS));
            }
        }
        let allowed = request.may_change(path, Layer::Project, &verdict, Errno::ACCESS)?;
        match verdict.cover {
            Cover::Visible => Ok(Admitted { allowed, layer: Layer::Project, verdict }),
            Cover::Emptied if kind == FileType::RegularFile => Ok(Admitted { allowed, layer: Layer::Private, verdict }),
            Cover::Emptied => Err(request.refuse(path, verdict.pattern(), Errno::PERM)),
            Cover::Hidden => Err(request.refuse(path, verdict.pattern(), Errno::ACCESS)),
        }
    }

    /// The real directory that holds a name which is about to change. The overlay's directories are made as needed.
    pub(super) fn dir_of<'a>(&self, allowed: &'a Writable, layer: Layer) -> Io<(OwnedFd, &'a OsStr)> {
        let tree = self.tree(layer);
        if layer == Layer::Project { tree.parent(allowed.path()) } else { tree.make_parent(allowed.path()) }
    }

    /// Makes a new entry with `make`, which gets its directory and name.
    fn make_entry<T>(
        &self,
        request: Request,
        path: &Path,
        kind: FileType,
        make: impl FnOnce(&OwnedFd, &OsStr) -> Io<T>,
    ) -> Answer<(T, OwnedFd, Layer, Verdict)> {
        let Admitted { allowed, layer, verdict } = self.admit(request, path, kind)?;
        if layer == Layer::Private && matches!(self.resolve(path)?, Resolved::Entry(_) | Resolved::Hidden(..)) {
            return Err(self.why_taken(request, path));
        }
        let (dir, name) = self.dir_of(&allowed, layer)?;
        let made = make(&dir, name)
            .map_err(|errno| if errno == Errno::EXIST { self.why_taken(request, path) } else { errno.into() })?;
        self.entry_changed(path, layer);
        if layer == Layer::Private {
            request.record(Action::Emptied, path, verdict.pattern());
        }
        Ok((made, dir, layer, verdict))
    }

    fn why_taken(&self, request: Request, path: &Path) -> Fault {
        match self.resolve(path) {
            Ok(Resolved::Hidden(rule)) => request.refuse(path, &rule, Errno::ACCESS),
            _ => Fault::new(Errno::EXIST, "the name is taken"),
        }
    }

    pub(super) fn entry_changed(&self, path: &Path, layer: Layer) {
        let in_project = |dir: &Path| !is_git_path(dir) && !self.builds.private.holds(path);
        if layer != Layer::Project && path.parent().is_some_and(in_project) {
            private::touch_parent(self.masker.tree(), path);
        }
        self.changed_in(layer);
    }

    /// The mode to create with: an entry that is about to be given away is never set-id to the daemon's user.
    fn first_mode(&self, caller: &Caller, mode: u32) -> Mode {
        Mode::from_raw_mode(if (caller.uid, caller.gid) == self.owner { mode } else { mode & !SET_IDS })
    }

    /// Gives a new entry to its caller, if that is another user and the daemon is able to.
    fn hand_over(&self, caller: &Caller, dir: &OwnedFd, name: &OsStr, mode: u32) -> Io<Stat> {
        if (caller.uid, caller.gid) != self.owner && self.owner.0 == 0 && !self.options.own_ids {
            let located = fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            let group = (Stat::of(dir)?.mode & libc::S_ISGID == 0).then(|| Gid::from_raw(caller.gid));
            fs::chownat(&located, "", Some(Uid::from_raw(caller.uid)), group, AtFlags::EMPTY_PATH)?;
            if mode & SET_IDS != 0 && Stat::of(&located)?.is_file() {
                fs::chmod(backing::by_descriptor(&located), Mode::from_raw_mode(mode))?;
            }
        }
        Stat::at(dir, name)
    }

    pub fn make(&self, caller: &Caller, parent: NodeId, name: &OsStr, new: &New) -> Answer<Attr> {
        let (op, kind, mode) = match *new {
            New::Dir { mode } => ("mkdir", FileType::Directory, mode),
            New::Node { mode, .. } => ("mknod", FileType::from_raw_mode(mode), mode),
            New::Symlink { .. } => ("symlink", FileType::Symlink, 0),
        };
        let claim = self.claim_name(caller.wait, parent, name)?;
        let [path] = &claim.paths;
        let first_mode = self.first_mode(caller, mode);
        let ((), dir, layer, verdict) =
            self.make_entry(self.request(caller, op), path, kind, |dir, name| match new {
                New::Dir { .. } => fs::mkdirat(dir, name, first_mode),
                New::Node { device, .. } => fs::mknodat(dir, name, kind, first_mode, *device),
                New::Symlink { target } => fs::symlinkat(target, dir, name),
            })?;
        let stat = self.hand_over(caller, &dir, name, mode)?;
        self.enter(parent, name, path, &Entry::new(layer, stat, verdict))
    }

    pub fn create(
        &self,
        caller: &Caller,
        parent: NodeId,
        name: &OsStr,
        mode: u32,
        flags: OFlags,
    ) -> Answer<(Attr, Opened)> {
        if container::database_of(Path::new(name)).is_some() {
            self.check_family_named(self.request(caller, "create"), parent, name)?;
        }
        let claim = self.claim_name(caller.wait, parent, name)?;
        let [path] = &claim.paths;
        let real_flags = real_access(flags | OFlags::RDWR) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let make = |dir: &OwnedFd, name: &OsStr| {
            fs::openat(dir, name, real_flags, self.first_mode(caller, mode)).map(File::from)
        };
        let (file, dir, layer, verdict) =
            match self.make_entry(self.request(caller, "create"), path, FileType::RegularFile, make) {
                // It was made outside a moment ago. The kernel looks again, and checks the caller's access to it.
                Err(taken) if taken.errno() == Errno::EXIST && !flags.contains(OFlags::EXCL) => {
                    return Err(Fault::new(Errno::STALE, "another process has just created it"));
                }
                made => made?,
            };
        if (caller.uid, caller.gid) != self.owner {
            self.hand_over(caller, &dir, name, mode)?;
        }
        let stat = Stat::of(&file)?;
        let mask = FileMask::created(&self.open_file(caller, path, layer, &verdict, &file), &stat)?;
        let attr = self.enter(parent, name, path, &Entry::new(layer, stat, verdict))?;
        self.nodes.lock().get_mut(attr.node)?.content =
            Some(Arc::new(Content { mask: mask.into(), ..Content::default() }));
        let handle = self.add_handle(
            caller,
            attr.node,
            path,
            Body::File(Arc::new(file), stat),
            flags | OFlags::CREATE,
            layer == Layer::Private,
        )?;
        self.note_output(caller, attr.node);
        Ok((attr, Opened { handle, keep_pages: true, is_changing: false }))
    }

    pub fn link(&self, caller: &Caller, id: NodeId, parent: NodeId, name: &OsStr) -> Answer<Attr> {
        let request = self.request(caller, "link");
        let content = self.content(id)?;
        let mut mask = content.lock(caller.wait)?;
        if let Some((path, entry)) = self.private_entry(id)? {
            return Err(request.refuse(&path, entry.verdict.pattern(), Errno::PERM));
        }
        let paths = || Ok([self.path_in(parent, name)?, self.nodes.lock().path(id).unwrap_or_default()]);
        let claim = self.claims.take(Purpose::Use, caller.wait, paths)?;
        let (source, path) = (self.target(id)?, &claim.paths[0]);
        let verdict = self.verdict_now(&source.path, source.layer, &source.stat)?;
        request.may_change(&source.path, source.layer, &verdict, Errno::PERM)?;
        let Admitted { layer, verdict: new_verdict, .. } = self.admit(request, path, source.stat.kind())?;
        if layer != source.layer && [layer, source.layer].contains(&Layer::PrivateDir) {
            return Err(apart());
        }
        if layer != source.layer {
            return Err(request.refuse(
                path,
                if layer == Layer::Private { new_verdict.pattern() } else { ".git" },
                Errno::PERM,
            ));
        }
        if source.stat.is_file() && self.is_scanned(layer, &verdict) {
            // A second name would outlive the store's record of the first.
            let file = backing::reopen(source.fd.as_fd(), &source.stat, OFlags::RDONLY)?;
            let open = self.open_file(caller, &source.path, layer, &verdict, &file);
            mask.refresh(&open, &Stat::of(&file)?)?;
            if mask.rule().is_some() || [&source.path, path].iter().any(|name| self.masker.restores_at(name)) {
                return Err(request.refuse(&source.path, mask.rule().map_or(LINKED, |rule| rule), Errno::PERM));
            }
        }
        let before = Stat::of(&source.fd)?;
        let link = |dir: &OwnedFd, name: &OsStr| {
            fs::linkat(fs::CWD, backing::by_descriptor(&source.fd), dir, name, AtFlags::SYMLINK_FOLLOW)
        };
        self.make_entry(request, path, source.stat.kind(), link)?;
        let stat = Stat::of(&source.fd)?;
        mask.restamp(&before, &stat);
        if layer == Layer::Project {
            self.builds.literals.linked(&source.path, path);
        }
        self.enter(parent, name, path, &Entry::new(layer, stat, new_verdict))
    }

    /// The visible entry at `path`, for an operation that removes or moves it.
    pub(super) fn existing(&self, request: Request, path: &Path) -> Answer<(Entry, Writable)> {
        self.removable(request, path, self.resolve(path)?)
    }

    fn removable(&self, request: Request, path: &Path, resolved: Resolved) -> Answer<(Entry, Writable)> {
        match resolved {
            Resolved::Absent => Err(Fault::new(Errno::NOENT, "nothing is there")),
            Resolved::Hidden(rule) => Err(request.hide(path, &rule)),
            Resolved::Entry(entry) => {
                let allowed = request.may_change(path, entry.layer, &entry.verdict, Errno::PERM)?;
                if entry.layer == Layer::Private && entry.has_real {
                    return Err(request.refuse(path, entry.verdict.pattern(), Errno::PERM));
                }
                Ok((entry, allowed))
            }
        }
    }

    /// The mask of the file called `name`: its node's, or a fresh one if the kernel does not know it.
    pub(super) fn content_named(&self, parent: NodeId, name: &OsStr) -> Arc<Content> {
        let id = self.nodes.lock().child(parent, name);
        id.and_then(|id| self.content(id).ok()).unwrap_or_default()
    }

    /// Puts a file's masked values in the store, before it loses its name.
    pub(super) fn save_values(&self, request: Request, path: &Path, entry: &Entry, mask: &mut FileMask) -> Answer<()> {
        let has_file = entry.stat.is_file() && (entry.layer == Layer::Project || entry.has_copy);
        if !has_file
            || entry.stat.size == 0
            || !self.is_scanned(entry.layer, &entry.verdict)
            || mask.is_clean(&self.masker, &entry.stat)
        {
            return Ok(());
        }
        match self.tree(entry.layer).file(path, OFlags::RDONLY) {
            // What the daemon cannot read, it has never shown.
            Err(Errno::ACCESS) => Ok(()),
            file => mask.save_values(&self.open_file(request.caller, path, entry.layer, &entry.verdict, &file?)),
        }
    }

    /// Keeps the file at `path` reachable for its node, before it loses its name.
    /// If the node lives on as another file, the `superseded` one is held only so that its inode number is not reused.
    pub(super) fn keep_remains(&self, parent: NodeId, name: &OsStr, path: &Path, entry: &Entry, superseded: bool) {
        let id = self.nodes.lock().child(parent, name);
        // Another process may have replaced the file since `entry` was found.
        if let (Some(id), Ok(fd)) = (id, self.tree(entry.layer).locate(path))
            && let Ok(stat) = Stat::of(&fd)
        {
            let mut nodes = self.nodes.lock();
            if entry.layer == Layer::Private || nodes.get(id).is_ok_and(|node| node.is(&stat)) {
                nodes.keep(id, Remains { fd, path: (!superseded).then(|| path.to_owned()) });
            }
        }
    }

    pub fn unlink(&self, caller: &Caller, parent: NodeId, name: &OsStr) -> Answer<()> {
        let request = self.request(caller, "unlink");
        self.check_family_named(request, parent, name)?;
        let content = self.content_named(parent, name);
        let mut mask = content.lock(caller.wait)?;
        let claim = self.claim_name(caller.wait, parent, name)?;
        let [path] = &claim.paths;
        let (entry, allowed) = match self.resolve(path)? {
            Resolved::Entry(entry) if entry.verdict.in_baseline => {
                let allowed = request.may_change(path, entry.layer, &entry.verdict, Errno::PERM)?;
                (entry, allowed)
            }
            resolved => self.removable(request, path, resolved)?,
        };
        self.save_values(request, path, &entry, &mut mask)?;
        self.keep_remains(parent, name, path, &entry, false);
        if entry.verdict.in_baseline {
            self.set_aside(&allowed, &entry)?
        } else {
            self.remove_file(&allowed, entry.layer)?
        }
        let id = self.nodes.lock().unlink(parent, name);
        // Losing a name changes the file's ctime. If the file lives on, what the agent wrote in it is still its own.
        if (entry.stat.nlink > 1 || Arc::strong_count(&content) > 2)
            && let Some(target) = id.and_then(|id| self.target(id).ok())
        {
            mask.restamp(&entry.stat, &target.stat);
        }
        if let Some(rule) = mask.rule() {
            request.record(Action::Redacted, path, rule);
        }
        Ok(())
    }

    pub(super) fn remove_file(&self, allowed: &Writable, layer: Layer) -> Io<()> {
        if layer == Layer::Private {
            private::remove(self.masker.tree(), &self.overlay, allowed.path())?;
        } else {
            let (dir, name) = self.dir_of(allowed, layer)?;
            fs::unlinkat(dir, name, AtFlags::empty())?;
            self.entry_changed(allowed.path(), layer);
        }
        if layer != Layer::PrivateDir {
            self.masker.vacate(allowed.path(), None);
        }
        Ok(())
    }

    pub fn remove_dir(&self, caller: &Caller, parent: NodeId, name: &OsStr) -> Answer<()> {
        let claim = self.claim_name(caller.wait, parent, name)?;
        let [path] = &claim.paths;
        let request = self.request(caller, "rmdir");
        let (entry, allowed) = self.existing(request, path)?;
        self.make_removable(request, path, &entry)?;
        self.keep_remains(parent, name, path, &entry, false);
        fs::unlinkat(self.dir_of(&allowed, entry.layer)?.0, name, AtFlags::REMOVEDIR)?;
        if let (Layer::Project, Ok((above, _))) = (entry.layer, self.overlay.parent(path)) {
            let _ = fs::unlinkat(above, name, AtFlags::REMOVEDIR);
        }
        if entry.layer == Layer::Project {
            self.remove_private_mirror(path);
        }
        self.nodes.lock().unlink(parent, name);
        self.entry_changed(path, entry.layer);
        Ok(())
    }

    /// Makes the real directory empty exactly if the view's is. The view's may hold things that are kept in the state,
    /// and the real one may hold the user's side of a private directory.
    pub(super) fn make_removable(&self, request: Request, dir: &Path, entry: &Entry) -> Answer<()> {
        if entry.layer == Layer::Project && entry.stat.is_dir() {
            for name in self.overlay_names(dir)? {
                if matches!(self.resolve(&dir.join(name))?, Resolved::Entry(_)) {
                    return Err(Fault::new(Errno::NOTEMPTY, "it holds something of the agent's own"));
                }
            }
            self.clear_real_private_dirs(request, dir)?;
        }
        Ok(())
    }
}
