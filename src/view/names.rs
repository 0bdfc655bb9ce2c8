//! Making and removing names.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};

use super::files::{Body, real_access};
use super::nodes::{Content, Layer, Remains};
use super::resolve::{Entry, Lookup, Resolved};
use super::{Attr, Caller, Opened, Request, View, private};
use crate::audit::Action;
use crate::backing::{self, Errno, Io, Stat};
use crate::mask::{Masking, is_git_path};
use crate::policy::paths::{Cover, Verdict};

/// The rule in the log when a file with several names would get or hold stored values.
pub(super) const LINKED: &str = "stored values and a hard link";

const SET_IDS: u32 = libc::S_ISUID | libc::S_ISGID;

/// Something to create, other than an open file.
#[derive(Clone, Copy)]
pub(crate) enum New<'a> {
    Dir {
        mode: u32,
    },
    /// `mode` includes the kind.
    Node {
        mode: u32,
        device: u64,
    },
    Symlink {
        target: &'a Path,
    },
}

impl View {
    /// Decides whether something of `kind` may get the name `path`, and in which layer.
    pub(super) fn admit(&self, request: Request, path: &Path, kind: FileType) -> Io<(Layer, Verdict)> {
        if is_git_path(path) {
            request.may_change(path, Layer::Git, &Verdict::default(), Errno::ACCESS)?;
            let is_top = path.parent().is_some_and(|dir| !is_git_path(dir));
            if is_top && (!self.serves_git(path) || matches!(self.resolve(path)?, Resolved::Hidden(..))) {
                return Err(request.refuse(path, ".git", Errno::ACCESS));
            }
            return Ok((Layer::Git, Verdict::default()));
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
        request.may_change(path, Layer::Project, &verdict, Errno::ACCESS)?;
        match verdict.cover {
            Cover::Visible => Ok((Layer::Project, verdict)),
            Cover::Emptied if kind == FileType::RegularFile => Ok((Layer::Private, verdict)),
            Cover::Emptied => Err(request.refuse(path, verdict.pattern(), Errno::PERM)),
            Cover::Hidden => Err(request.refuse(path, verdict.pattern(), Errno::ACCESS)),
        }
    }

    /// Makes a new entry with `make`, which gets its directory and name.
    fn make_entry<T>(
        &self,
        request: Request,
        path: &Path,
        kind: FileType,
        make: impl FnOnce(&OwnedFd, &OsStr) -> Io<T>,
    ) -> Io<(T, OwnedFd, Layer, Verdict)> {
        let (layer, verdict) = self.admit(request, path, kind)?;
        if layer == Layer::Private && matches!(self.resolve(path)?, Resolved::Entry(_) | Resolved::Hidden(..)) {
            return Err(self.why_taken(request, path));
        }
        let (dir, name) =
            if layer == Layer::Project { self.tree(layer).parent(path)? } else { self.overlay.make_parent(path)? };
        let made = make(&dir, name)
            .map_err(|errno| if errno == Errno::EXIST { self.why_taken(request, path) } else { errno })?;
        self.entry_changed(path, layer);
        if layer == Layer::Private {
            request.record(Action::Emptied, path, verdict.pattern());
        }
        Ok((made, dir, layer, verdict))
    }

    fn why_taken(&self, request: Request, path: &Path) -> Errno {
        match self.resolve(path) {
            Ok(Resolved::Hidden(rule)) => request.refuse(path, &rule, Errno::ACCESS),
            _ => Errno::EXIST,
        }
    }

    pub(super) fn entry_changed(&self, path: &Path, layer: Layer) {
        if layer != Layer::Project && path.parent().is_some_and(|dir| !is_git_path(dir)) {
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

    pub fn make(&self, caller: &Caller, parent: u64, name: &OsStr, new: New) -> Io<Attr> {
        let (op, kind, mode) = match new {
            New::Dir { mode } => ("mkdir", FileType::Directory, mode),
            New::Node { mode, .. } => ("mknod", FileType::from_raw_mode(mode), mode),
            New::Symlink { .. } => ("symlink", FileType::Symlink, 0),
        };
        let _paths = self.paths.read();
        let path = self.path_in(parent, name)?;
        let first_mode = self.first_mode(caller, mode);
        let ((), dir, layer, verdict) =
            self.make_entry(self.request(caller, op), &path, kind, |dir, name| match new {
                New::Dir { .. } => fs::mkdirat(dir, name, first_mode),
                New::Node { device, .. } => fs::mknodat(dir, name, kind, first_mode, device),
                New::Symlink { target } => fs::symlinkat(target, dir, name),
            })?;
        let stat = self.hand_over(caller, &dir, name, mode)?;
        self.enter(parent, name, &path, &Entry::new(layer, stat, verdict))
    }

    pub fn create(&self, caller: &Caller, parent: u64, name: &OsStr, mode: u32, flags: OFlags) -> Io<(Attr, Opened)> {
        let paths = self.paths.read();
        let path = self.path_in(parent, name)?;
        let real_flags = real_access(flags | OFlags::RDWR) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let make = |dir: &OwnedFd, name: &OsStr| {
            fs::openat(dir, name, real_flags, self.first_mode(caller, mode)).map(File::from)
        };
        let (file, dir, layer, verdict) =
            match self.make_entry(self.request(caller, "create"), &path, FileType::RegularFile, make) {
                // It was made outside a moment ago. The kernel looks again, and checks the caller's access to it.
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
                made => made?,
            };
        if (caller.uid, caller.gid) != self.owner {
            self.hand_over(caller, &dir, name, mode)?;
        }
        let stat = Stat::of(&file)?;
        let masking = Masking::created(&self.subject(caller, &path, layer, &verdict, &file), &stat)?;
        let attr = self.enter(parent, name, &path, &Entry::new(layer, stat, verdict))?;
        self.nodes.lock().get_mut(attr.node)?.content =
            Some(Arc::new(Content { masking: masking.into(), ..Content::default() }));
        drop(paths);
        let handle = self.add_handle(
            caller,
            attr.node,
            &path,
            Body::File(Arc::new(file), stat),
            flags | OFlags::CREATE,
            layer == Layer::Private,
        )?;
        Ok((attr, Opened { handle, keep_pages: true }))
    }

    pub fn link(&self, caller: &Caller, id: u64, parent: u64, name: &OsStr) -> Io<Attr> {
        let request = self.request(caller, "link");
        let content = self.content(id)?;
        let mut masking = content.lock(caller.patient)?;
        if let Some((path, entry)) = self.private_entry(id)? {
            return Err(request.refuse(&path, entry.verdict.pattern(), Errno::PERM));
        }
        let _paths = self.paths.read();
        let (source, path) = (self.target(id)?, self.path_in(parent, name)?);
        let verdict = self.verdict_now(&source.path, source.layer, &source.stat)?;
        request.may_change(&source.path, source.layer, &verdict, Errno::PERM)?;
        let (layer, new_verdict) = self.admit(request, &path, source.stat.kind())?;
        if layer != source.layer {
            return Err(request.refuse(
                &path,
                if layer == Layer::Private { new_verdict.pattern() } else { ".git" },
                Errno::PERM,
            ));
        }
        if source.stat.is_file() && self.is_scanned(layer, &verdict) {
            // A second name would outlive the store's record of the first.
            let file = backing::reopen(source.fd.as_fd(), &source.stat, OFlags::RDONLY)?;
            let subject = self.subject(caller, &source.path, layer, &verdict, &file);
            masking.refresh(&subject, &Stat::of(&file)?)?;
            if masking.rule().is_some() || [&source.path, &path].iter().any(|name| self.masker.has_rights(name)) {
                return Err(request.refuse(&source.path, masking.rule().map_or(LINKED, |rule| rule), Errno::PERM));
            }
        }
        let before = Stat::of(&source.fd)?;
        let link = |dir: &OwnedFd, name: &OsStr| {
            fs::linkat(fs::CWD, backing::by_descriptor(&source.fd), dir, name, AtFlags::SYMLINK_FOLLOW)
        };
        self.make_entry(request, &path, source.stat.kind(), link)?;
        let stat = Stat::of(&source.fd)?;
        masking.restamp(&before, &stat);
        self.enter(parent, name, &path, &Entry::new(layer, stat, new_verdict))
    }

    /// The visible entry that `name` is, for an operation that removes or moves it.
    pub(super) fn existing(&self, request: Request, path: &Path) -> Io<Entry> {
        match self.resolve(path)? {
            Resolved::Absent => Err(Errno::NOENT),
            Resolved::Hidden(rule) => {
                request.record(Action::Hidden, path, &rule);
                Err(Errno::NOENT)
            }
            Resolved::Entry(entry) => {
                request.may_change(path, entry.layer, &entry.verdict, Errno::PERM)?;
                if entry.layer == Layer::Private && entry.has_real {
                    return Err(request.refuse(path, entry.verdict.pattern(), Errno::PERM));
                }
                Ok(entry)
            }
        }
    }

    /// The masking of the file called `name`: its node's, or a fresh one if the kernel does not know it.
    pub(super) fn content_named(&self, parent: u64, name: &OsStr) -> Arc<Content> {
        let id = self.nodes.lock().child(parent, name);
        id.and_then(|id| self.content(id).ok()).unwrap_or_default()
    }

    /// Puts a file's masked values in the store, before it loses its name.
    pub(super) fn stash(&self, request: Request, path: &Path, entry: &Entry, masking: &mut Masking) -> Io<()> {
        let has_file = entry.stat.is_file() && (entry.layer == Layer::Project || entry.has_copy);
        if !has_file
            || entry.stat.size == 0
            || !self.is_scanned(entry.layer, &entry.verdict)
            || masking.is_clean(&self.masker, &entry.stat)
        {
            return Ok(());
        }
        match self.tree(entry.layer).file(path, OFlags::RDONLY) {
            // What the daemon cannot read, it has never shown.
            Err(Errno::ACCESS) => Ok(()),
            file => masking.stash(&self.subject(request.caller, path, entry.layer, &entry.verdict, &file?)),
        }
    }

    /// Keeps the file at `path` reachable for its node, before it loses its name.
    /// If the node lives on as another file, the `superseded` one only keeps its inode number taken.
    pub(super) fn keep_remains(&self, parent: u64, name: &OsStr, path: &Path, entry: &Entry, superseded: bool) {
        let id = self.nodes.lock().child(parent, name);
        if let (Some(id), Ok(fd)) = (id, self.tree(entry.layer).locate(path)) {
            let mut nodes = self.nodes.lock();
            if entry.layer == Layer::Private || nodes.get(id).is_ok_and(|node| node.is(&entry.stat)) {
                nodes.keep(id, Remains { fd, path: (!superseded).then(|| path.to_owned()) });
            }
        }
    }

    pub fn unlink(&self, caller: &Caller, parent: u64, name: &OsStr) -> Io<()> {
        let request = self.request(caller, "unlink");
        let content = self.content_named(parent, name);
        let mut masking = content.lock(caller.patient)?;
        // The slow part comes first, with no lock that others wait for.
        let path = self.path_in(parent, name)?;
        let mut entry = self.existing(request, &path)?;
        self.stash(request, &path, &entry, &mut masking)?;

        let _paths = self.paths.read();
        let (earlier, path) = (path, self.path_in(parent, name)?);
        if path != earlier {
            entry = self.existing(request, &path)?;
            self.stash(request, &path, &entry, &mut masking)?;
        }
        self.keep_remains(parent, name, &path, &entry, false);
        if entry.layer == Layer::Private {
            private::remove(self.masker.tree(), &self.overlay, &path)?;
        } else {
            fs::unlinkat(self.tree(entry.layer).parent(&path)?.0, name, AtFlags::empty())?;
            self.entry_changed(&path, entry.layer);
        }
        let id = self.nodes.lock().unlink(parent, name);
        // Losing a name changes the file's ctime. If the file lives on, what the agent wrote in it is still its own.
        if (entry.stat.nlink > 1 || Arc::strong_count(&content) > 2)
            && let Some(target) = id.and_then(|id| self.target(id).ok())
        {
            masking.restamp(&entry.stat, &target.stat);
        }
        if let Some(rule) = masking.rule() {
            request.record(Action::Redacted, &path, rule);
        }
        let _ = self.masker.leave(&path, None);
        Ok(())
    }

    pub fn remove_dir(&self, caller: &Caller, parent: u64, name: &OsStr) -> Io<()> {
        let _paths = self.paths.read();
        let path = self.path_in(parent, name)?;
        let entry = self.existing(self.request(caller, "rmdir"), &path)?;
        self.check_no_overlay(&path, &entry)?;
        self.keep_remains(parent, name, &path, &entry, false);
        fs::unlinkat(self.tree(entry.layer).parent(&path)?.0, name, AtFlags::REMOVEDIR)?;
        if entry.layer == Layer::Project {
            self.remove_mirror(&path);
        }
        self.nodes.lock().unlink(parent, name);
        self.entry_changed(&path, entry.layer);
        Ok(())
    }

    /// A directory that holds private copies or the agent's `.git` is not empty, although the real one may be.
    pub(super) fn check_no_overlay(&self, dir: &Path, entry: &Entry) -> Io<()> {
        if entry.layer == Layer::Project && entry.stat.is_dir() {
            for name in self.overlay_names(dir)? {
                if matches!(self.resolve(&dir.join(name))?, Resolved::Entry(_)) {
                    return Err(Errno::NOTEMPTY);
                }
            }
        }
        Ok(())
    }

    pub(super) fn remove_mirror(&self, dir: &Path) {
        if let Ok((above, name)) = self.overlay.parent(dir) {
            let _ = fs::unlinkat(above, name, AtFlags::REMOVEDIR);
        }
    }

    /// A lookup that the audit log does not hear of, and that finds nothing hidden.
    pub fn peek(&self, parent: u64, name: &OsStr) -> Io<Lookup> {
        let _paths = self.paths.read();
        let path = self.path_in(parent, name)?;
        match self.resolve(&path)? {
            Resolved::Entry(entry) => self.enter(parent, name, &path, &entry).map(Lookup::Found),
            _ => Ok(Lookup::Absent(Default::default())),
        }
    }
}
