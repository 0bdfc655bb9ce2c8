//! Renames, which must neither lower a file's protection nor lose its values.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, OFlags, RenameFlags, Timestamps};

use super::files::Body;
use super::nodes::Layer;
use super::resolve::{Entry, Resolved};
use super::{Caller, Notice, Request, View, private};
use crate::audit::Action;
use crate::backing::{self, Draft, Errno, FileId, Io, Stat, present};
use crate::detect::Kind;
use crate::mask::Masking;
use crate::policy::paths::Verdict;
use crate::store::Record;

const COPY_CHUNK: u64 = 1 << 20;

/// One end of a rename.
struct End<'a> {
    parent: u64,
    name: &'a OsStr,
    path: PathBuf,
}

/// An entry that is cleared to move.
struct Move<'a> {
    from: &'a End<'a>,
    to: &'a End<'a>,
    entry: &'a Entry,
    /// The layer and the verdict at its new name.
    layer: Layer,
    verdict: Verdict,
}

/// What is left to do once the real rename has been made.
#[derive(Default)]
struct Aftermath {
    /// The records that old paths go back to, having had the new paths' rights for a moment.
    records: Vec<(PathBuf, Record)>,
    /// Files from an unscanned place, whose placeholders can be restored only at their new paths.
    to_adopt: Vec<PathBuf>,
    /// The directories that moved, with their paths below the new name.
    dirs: Vec<(FileId, PathBuf)>,
}

impl View {
    pub fn rename(&self, caller: &Caller, from: (u64, &OsStr), to: (u64, &OsStr), flags: RenameFlags) -> Io<()> {
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL);
        }
        let request = self.request(caller, "rename");
        // The kernel has locked both inodes, so no other rename takes these two locks in the other order.
        let (moving, replaced) = (self.content_named(from.0, from.1), self.content_named(to.0, to.1));
        let replaced = if Arc::ptr_eq(&moving, &replaced) { Arc::default() } else { replaced };
        let (mut moving, mut replaced) = (moving.lock(caller.patient)?, replaced.lock(caller.patient)?);

        let end = |(parent, name)| Ok::<_, Errno>(End { parent, name, path: self.path_in(parent, name)? });
        let look = |moving: &mut Masking, replaced: &mut Masking| {
            let (from, to) = (end(from)?, end(to)?);
            let entry = self.existing(request, &from.path)?;
            let old = match self.resolve(&to.path)? {
                Resolved::Hidden(rule) => return Err(request.refuse(&to.path, &rule, Errno::ACCESS)),
                Resolved::Entry(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
                Resolved::Absent if flags.contains(RenameFlags::EXCHANGE) => return Err(Errno::NOENT),
                Resolved::Absent => None,
                Resolved::Entry(old) => Some(old),
            };
            self.stash(request, &from.path, &entry, moving)?;
            if let Some(old) = &old {
                request.may_change(&to.path, old.layer, &old.verdict, Errno::PERM)?;
                self.stash(request, &to.path, old, replaced)?;
            }
            Ok((from, to, entry, old))
        };
        // The slow part comes first, with no lock that others wait for.
        look(&mut moving, &mut replaced)?;
        let _paths = self.paths.write();
        let (from, to, entry, old) = look(&mut moving, &mut replaced)?;
        let patient = Caller { patient: true, ..*caller };
        let request = self.request(&patient, "rename");

        let forward = self.clear_move(request, &from, &to, &entry, &moving)?;
        match &old {
            Some(old) if old.layer == entry.layer && old.stat.id == entry.stat.id => Ok(()),
            Some(old) if flags.contains(RenameFlags::EXCHANGE) => {
                self.existing(request, &to.path)?;
                let back = self.clear_move(request, &to, &from, old, &replaced)?;
                self.exchange(request, [(&forward, &mut moving), (&back, &mut replaced)])
            }
            _ => {
                if let Some(old) = &old {
                    self.check_replaceable(&forward, old)?;
                    self.keep_remains(to.parent, to.name, &to.path, old, false);
                }
                if let Some((rule, path)) =
                    moving.rule().map(|rule| (rule, &from.path)).or(replaced.rule().map(|rule| (rule, &to.path)))
                {
                    request.record(Action::Redacted, path, rule);
                }
                if forward.layer == Layer::Private {
                    request.record(Action::Emptied, &to.path, forward.verdict.pattern());
                    if old.as_ref().is_some_and(|old| !old.has_copy) {
                        self.keep_base(&to.path)?;
                    }
                }
                if forward.layer == entry.layer {
                    self.move_entry(request, &forward, &mut moving, flags)
                } else {
                    self.move_across(request, &forward, &mut moving)
                }
            }
        }
    }

    fn clear_move<'a>(
        &self,
        request: Request,
        from: &'a End,
        to: &'a End,
        entry: &'a Entry,
        masking: &Masking,
    ) -> Io<Move<'a>> {
        let (layer, verdict) = self.admit(request, &to.path, entry.stat.kind())?;
        if (layer == Layer::Git) != (entry.layer == Layer::Git) {
            // EXDEV makes `mv` copy what it sees and delete the source, which only a `.git` can afford.
            return Err(if entry.layer == Layer::Git {
                Errno::XDEV
            } else {
                request.refuse(&to.path, ".git", Errno::PERM)
            });
        }
        if let Some(rule) = masking.rule().filter(|_| entry.stat.is_file() && !self.is_scanned(layer, &verdict)) {
            return Err(request.refuse(&from.path, rule, Errno::PERM));
        }
        Ok(Move { from, to, entry, layer, verdict })
    }

    fn check_replaceable(&self, moved: &Move, old: &Entry) -> Io<()> {
        match (moved.entry.stat.is_dir(), old.stat.is_dir()) {
            (true, false) => Err(Errno::NOTDIR),
            (false, true) => Err(Errno::ISDIR),
            // A file that is emptied through a link, not by this name.
            _ if old.layer != moved.layer => Err(Errno::PERM),
            _ => self.check_no_overlay(&moved.to.path, old),
        }
    }

    fn rename_real(&self, moved: &Move, flags: RenameFlags) -> Io<()> {
        let tree = self.tree(moved.layer);
        let from = tree.parent(&moved.from.path)?;
        let to = if moved.layer == Layer::Project {
            tree.parent(&moved.to.path)?
        } else {
            tree.make_parent(&moved.to.path)?
        };
        fs::renameat_with(from.0, from.1, to.0, to.1, flags)
    }

    fn move_entry(&self, request: Request, moved: &Move, masking: &mut Masking, flags: RenameFlags) -> Io<()> {
        let mut aftermath = self.before_move(request, moved, masking)?;
        self.masker.carry(&moved.from.path, &moved.to.path)?;
        let before = self.tree(moved.layer).stat(&moved.from.path)?;
        self.rename_real(moved, flags)?;
        if moved.layer == Layer::Project && before.is_dir() {
            self.move_mirror(&moved.from.path, &moved.to.path);
        }
        let id = self.nodes.lock().unlink(moved.from.parent, moved.from.name);
        for (path, record) in aftermath.records.drain(..) {
            let _ = self.masker.leave(&path, Some(record));
        }
        let _ = self.masker.leave(&moved.from.path, None);
        self.after_move(request, moved, id, &before, masking, aftermath)
    }

    fn exchange(&self, request: Request, mut sides: [(&Move, &mut Masking); 2]) -> Io<()> {
        let (one, other) = (sides[0].0, sides[1].0);
        let has_mirror = |moved: &Move| moved.entry.stat.is_dir() && self.overlay.stat(&moved.from.path).is_ok();
        if one.layer != other.layer
            || one.layer != one.entry.layer
            || (one.layer == Layer::Project && (has_mirror(one) || has_mirror(other)))
        {
            // The answer of a filesystem that cannot exchange, on which tools fall back to two renames.
            return Err(Errno::INVAL);
        }
        let mut steps = Vec::new();
        for (moved, masking) in &mut sides {
            steps.push((self.before_move(request, moved, masking)?, self.tree(moved.layer).stat(&moved.from.path)?));
        }
        self.masker.swap(&one.from.path, &other.from.path)?;
        self.rename_real(one, RenameFlags::EXCHANGE)?;
        let ids = [one, other].map(|moved| self.nodes.lock().unlink(moved.from.parent, moved.from.name));
        for (((moved, masking), (aftermath, before)), id) in sides.into_iter().zip(steps).zip(ids) {
            self.after_move(request, moved, id, &before, masking, aftermath)?;
        }
        Ok(())
    }

    /// Checks what is below a directory, or gives a file the values of the one that it replaces.
    fn before_move(&self, request: Request, moved: &Move, masking: &mut Masking) -> Io<Aftermath> {
        let (from, to, entry) = (&moved.from.path, &moved.to.path, moved.entry);
        let mut aftermath = Aftermath::default();
        if entry.stat.is_dir() && moved.layer == Layer::Project {
            let below = self.check_below(request, from, to)?;
            aftermath.dirs = below.dirs;
            for (old, new) in below.entitled {
                if let Resolved::Entry(entry) = self.resolve(&old)? {
                    self.entitle(request, (&old, &new), &entry, &mut Masking::default(), &mut aftermath)?;
                }
            }
            self.masker.carry_below(from, to)?;
        } else if entry.stat.is_file()
            && self.is_scanned(moved.layer, &moved.verdict)
            && self.meets_rights(from, to, &entry.verdict)
        {
            self.entitle(request, (from, to), entry, masking, &mut aftermath)?;
        }
        Ok(aftermath)
    }

    /// Whether a file comes under rights that its record does not yet account for.
    pub(super) fn meets_rights(&self, from: &Path, to: &Path, verdict: &Verdict) -> bool {
        self.masker.has_rights(to) || (verdict.unscanned.is_some() && self.masker.has_rights(from))
    }

    /// Gives a file the rights of its new path before it gets there. So no reader of the real file ever finds a
    /// placeholder in it, and no scan ever takes the agent's guess in it for a restored value.
    fn entitle(
        &self,
        request: Request,
        (from, to): (&Path, &Path),
        entry: &Entry,
        masking: &mut Masking,
        aftermath: &mut Aftermath,
    ) -> Io<()> {
        if entry.stat.nlink > 1 && !self.masker.has_rights(from) {
            return Err(request.refuse(from, super::names::LINKED, Errno::PERM));
        }
        if !self.is_scanned(entry.layer, &entry.verdict) {
            aftermath.to_adopt.push(to.to_owned());
            return Ok(());
        }
        let file = self.tree(entry.layer).file(from, OFlags::RDWR)?;
        let subject = self.subject(request.caller, from, entry.layer, &entry.verdict, &file);
        masking.refresh(&subject, &Stat::of(&file)?)?;
        masking.stash(&subject)?;
        aftermath.records.push((from.to_owned(), self.masker.share_rights(from, to)?));
        masking.adopt(&subject)
    }

    fn after_move(
        &self,
        request: Request,
        moved: &Move,
        id: Option<u64>,
        before: &Stat,
        masking: &mut Masking,
        aftermath: Aftermath,
    ) -> Io<()> {
        let (from, to) = (&moved.from.path, &moved.to.path);
        let mut nodes = self.nodes.lock();
        nodes.unlink(moved.to.parent, moved.to.name);
        if let Some(id) = id {
            nodes.link(id, moved.to.parent, moved.to.name, true);
        }
        drop(nodes);
        if let Ok(after) = self.tree(moved.layer).stat(to) {
            masking.restamp(before, &after);
        }
        masking.renamed(Kind::of(from) == Kind::of(to));
        if let Some(id) = id.filter(|_| before.is_file()) {
            if masking.take_mode_changed() {
                self.drop_attrs(id);
            }
            self.written(id);
        }
        if before.is_dir() {
            self.masker.protected.moved(from, to);
            aftermath.dirs.iter().for_each(|(dir, path)| self.outside.moved(*dir, path));
        }
        self.entry_changed(from, moved.layer);
        self.entry_changed(to, moved.layer);
        for path in aftermath.to_adopt {
            if let Resolved::Entry(entry) = self.resolve(&path)?
                && entry.layer == Layer::Project
                && let Ok(file) = self.masker.tree().file(&path, OFlags::RDWR)
            {
                // The agent could read all of it where it was.
                let subject = self.subject(request.caller, &path, entry.layer, &entry.verdict, &file);
                Masking::created(&subject, &Stat::of(&file)?)?.adopt(&subject)?;
            }
        }
        Ok(())
    }

    /// Takes the private copies and `.git` directories along with their real directory.
    fn move_mirror(&self, from: &Path, to: &Path) {
        let moved = present(self.overlay.stat(from)).and_then(|mirror| {
            let Some(_) = mirror else { return Ok(()) };
            let (from, to) = (self.overlay.parent(from)?, self.overlay.make_parent(to)?);
            fs::renameat(from.0, from.1, to.0, to.1)
        });
        if let Err(errno) = moved {
            tracing::warn!("the private copies below {} stay under that name: {errno}", crate::text::shown(from));
        }
    }

    /// Moves a file between the project and the private copies, by writing the bytes that the agent sees.
    fn move_across(&self, request: Request, moved: &Move, masking: &mut Masking) -> Io<()> {
        let (from, to, entry) = (moved.from, moved.to, moved.entry);
        if entry.stat.nlink > 1 {
            return Err(request.refuse(&to.path, moved.verdict.pattern(), Errno::PERM));
        }
        let source = self.tree(entry.layer).file(&from.path, OFlags::RDONLY)?;
        let (dir, name) = if moved.layer == Layer::Project {
            self.tree(moved.layer).parent(&to.path)?
        } else {
            self.overlay.make_parent(&to.path)?
        };
        let draft = Draft::new(dir.as_fd(), entry.stat.permissions())?;
        let _ = std::os::unix::fs::fchown(&draft.file, Some(entry.stat.uid), Some(entry.stat.gid));
        let reading = self.subject(request.caller, &from.path, entry.layer, &entry.verdict, &source);
        let writing = self.subject(request.caller, &to.path, moved.layer, &moved.verdict, &draft.file);
        let mut written = Masking::created(&writing, &Stat::of(&draft.file)?)?;
        let (mut offset, mut buffer) = (0, Vec::new());
        while let bytes @ [_, ..] = masking.read(&reading, offset..offset + COPY_CHUNK, &mut buffer)? {
            offset += written.write(&writing, Some(offset), bytes)?.1 as u64;
        }
        let before = Stat::of(&draft.file)?;
        fs::futimens(&draft.file, &Timestamps { last_access: entry.stat.atime, last_modification: entry.stat.mtime })?;
        fs::fsync(&draft.file)?;
        draft.finish(name, RenameFlags::empty())?;
        let stat = Stat::of(&draft.file)?;
        written.restamp(&before, &stat);

        // The node keeps its id, so the old inode's number must not be given to another file yet.
        self.keep_remains(from.parent, from.name, &from.path, entry, true);
        if entry.layer == Layer::Private {
            private::remove(self.masker.tree(), &self.overlay, &from.path)?;
        } else {
            fs::unlinkat(self.masker.tree().parent(&from.path)?.0, from.name, AtFlags::empty())?;
            self.entry_changed(&to.path, moved.layer);
        }
        let _ = self.masker.leave(&from.path, None);
        written.settle(&writing)?;
        *masking = written;

        let mut nodes = self.nodes.lock();
        nodes.unlink(to.parent, to.name);
        let Some(id) = nodes.unlink(from.parent, from.name) else { return Ok(()) };
        nodes.link(id, to.parent, to.name, false);
        let node = nodes.get_mut(id)?;
        (node.layer, node.file) = (moved.layer, stat.id);
        drop(nodes);
        let file = Arc::new(draft.file.try_clone().map_err(backing::errno)?);
        for handle in self.handles.lock().values().filter(|handle| handle.node == id) {
            *handle.body.lock() = Body::File(file.clone(), stat);
        }
        self.drop_attrs(id);
        self.notify(Notice::Name { parent: to.parent, name: to.name.to_owned() });
        Ok(())
    }
}
