//! Renames, which must neither lower a file's protection nor lose its values.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, OFlags, RenameFlags, Timestamps};

use super::View;
use super::cache::Notice;
use super::claims::Purpose;
use super::files::Body;
use super::ids::NodeId;
use super::names::Admitted;
use super::nodes::Layer;
use super::private_dirs::apart;
use super::request::{Caller, LINKED, Request};
use super::resolve::{Entry, Resolved};
use crate::audit::Action;
use crate::backing::{self, Draft, Errno, FileId, Io, Stat, Tree, present};
use crate::detect::Kind;
use crate::fault::{Answer, Fault, Wait};
use crate::mask::{FileMask, QUICK, Writable};
use crate::policy::paths::Verdict;
use crate::store::Record;

const COPY_CHUNK: u64 = 1 << 20;

/// One end of a rename.
#[derive(Clone, Copy)]
struct End<'a> {
    parent: NodeId,
    name: &'a OsStr,
    path: &'a Path,
}

/// An entry that is cleared to move.
struct Move<'a> {
    from: End<'a>,
    to: End<'a>,
    entry: &'a Entry,
    may_leave: Writable,
    may_arrive: Writable,
    /// The layer and the verdict at its new name.
    layer: Layer,
    verdict: Verdict,
}

/// What is left to do once the real rename has been made.
#[derive(Default)]
struct Aftermath {
    /// Old paths could restore the values of the new ones for a moment. These are the records that they go back to.
    records: Vec<(PathBuf, Record)>,
    /// Files from an unscanned place, whose placeholders can be restored only at their new paths.
    to_restore: Vec<PathBuf>,
    /// The directories that moved, with their paths below the new name.
    dirs: Vec<(FileId, PathBuf)>,
}

impl View {
    pub fn rename(
        &self,
        caller: &Caller,
        from: (NodeId, &OsStr),
        to: (NodeId, &OsStr),
        flags: RenameFlags,
    ) -> Answer<()> {
        self.rename_entry(caller, from, to, flags)?;
        // A save through a temporary file gives a source a new time, as a write in place does.
        let moved = self.nodes.lock().child(to.0, to.1);
        if let Some(id) = moved.filter(|_| self.path_in(to.0, to.1).is_ok_and(|path| self.builds.sources.has(&path))) {
            self.note_output(caller, id);
        }
        Ok(())
    }

    fn rename_entry(
        &self,
        caller: &Caller,
        from: (NodeId, &OsStr),
        to: (NodeId, &OsStr),
        flags: RenameFlags,
    ) -> Answer<()> {
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Fault::new(Errno::INVAL, "the view makes no whiteouts"));
        }
        let request = self.request(caller, "rename");
        self.check_family_named(request, from.0, from.1)?;
        self.check_family_named(request, to.0, to.1)?;
        // The kernel has locked both inodes, so no other rename takes these two locks in the other order.
        let (moving, replaced) = (self.content_named(from.0, from.1), self.content_named(to.0, to.1));
        let replaced = if Arc::ptr_eq(&moving, &replaced) { Arc::default() } else { replaced };
        let (mut moving, mut replaced) = (moving.lock(caller.wait)?, replaced.lock(caller.wait)?);
        let paths = || Ok([self.path_in(from.0, from.1)?, self.path_in(to.0, to.1)?]);
        let claim = self.claims.take(Purpose::Move, caller.wait, paths)?;
        let from = End { parent: from.0, name: from.1, path: &claim.paths[0] };
        let to = End { parent: to.0, name: to.1, path: &claim.paths[1] };

        let (entry, may_leave) = self.existing(request, from.path)?;
        let old = match self.resolve(to.path)? {
            Resolved::Hidden(rule) => return Err(request.refuse(to.path, &rule, Errno::ACCESS)),
            Resolved::Entry(_) if flags.contains(RenameFlags::NOREPLACE) => {
                return Err(Fault::new(Errno::EXIST, "the new name is taken"));
            }
            Resolved::Absent if flags.contains(RenameFlags::EXCHANGE) => {
                return Err(Fault::new(Errno::NOENT, "there is nothing to exchange it with"));
            }
            Resolved::Absent => None,
            Resolved::Entry(old) => Some(old),
        };
        if old.iter().chain([&entry]).any(|end| end.stat.is_dir() || end.stat.size > QUICK) {
            caller.wait.allow_slow_work()?;
        }
        self.save_values(request, from.path, &entry, &mut moving)?;
        if let Some(old) = &old {
            request.may_change(to.path, old.layer, &old.verdict, Errno::PERM)?;
            self.save_values(request, to.path, old, &mut replaced)?;
        }
        // From here on the rename cannot be broken off and made again.
        let caller = Caller { wait: Wait::AsNeeded, ..*caller };
        let request = self.request(&caller, "rename");

        let forward = self.clear_move(request, (from, to), (&entry, may_leave), &moving)?;
        match &old {
            Some(old) if old.layer == entry.layer && old.stat.id == entry.stat.id => Ok(()),
            Some(old) if flags.contains(RenameFlags::EXCHANGE) => {
                let back =
                    self.clear_move(request, (to, from), (old, self.existing(request, to.path)?.1), &replaced)?;
                self.exchange(request, [(&forward, &mut moving), (&back, &mut replaced)])
            }
            _ => {
                if let Some(old) = &old {
                    self.check_replaceable(request, &forward, old)?;
                    self.keep_remains(to.parent, to.name, to.path, old, false);
                }
                if let Some((rule, path)) =
                    moving.rule().map(|rule| (rule, from.path)).or(replaced.rule().map(|rule| (rule, to.path)))
                {
                    request.record(Action::Redacted, path, rule);
                }
                if forward.layer == Layer::Private {
                    request.record(Action::Emptied, to.path, forward.verdict.pattern());
                    if old.as_ref().is_some_and(|old| !old.has_copy) {
                        self.keep_base(to.path)?;
                    }
                }
                if forward.layer == entry.layer {
                    self.move_entry(request, &forward, &mut moving, flags)
                } else if forward.layer == Layer::PrivateDir {
                    self.adopt_cache((from.parent, from.name, from.path), (to.parent, to.name, to.path), &entry)
                } else {
                    self.move_across(request, &forward, &mut moving)
                }
            }
        }
    }

    fn clear_move<'a>(
        &self,
        request: Request,
        (from, to): (End<'a>, End<'a>),
        (entry, may_leave): (&'a Entry, Writable),
        mask: &FileMask,
    ) -> Answer<Move<'a>> {
        let Admitted { allowed: may_arrive, layer, verdict } = self.admit(request, to.path, entry.stat.kind())?;
        if (layer == Layer::PrivateDir) != (entry.layer == Layer::PrivateDir) {
            self.check_may_be_copied(request, from.path, entry, mask)?;
            if entry.layer != Layer::Project || !entry.stat.is_dir() || self.builds.private.holds(to.path) {
                return Err(apart());
            }
        }
        if (layer == Layer::Git) != (entry.layer == Layer::Git) {
            // EXDEV makes `mv` copy what it sees and delete the source, which only a `.git` can afford.
            return Err(if entry.layer == Layer::Git {
                Fault::new(Errno::XDEV, "a .git is kept apart from the project")
            } else {
                request.refuse(to.path, ".git", Errno::PERM)
            });
        }
        if let Some(rule) = mask.rule().filter(|_| entry.stat.is_file() && !self.is_scanned(layer, &verdict)) {
            return Err(request.refuse(from.path, rule, Errno::PERM));
        }
        self.check_stays_withheld(request, (from.path, to.path), &entry.stat, Some(mask))?;
        Ok(Move { from, to, entry, may_leave, may_arrive, layer, verdict })
    }

    fn check_replaceable(&self, request: Request, moved: &Move, old: &Entry) -> Answer<()> {
        match (moved.entry.stat.is_dir(), old.stat.is_dir()) {
            (true, false) => Err(Fault::new(Errno::NOTDIR, "a directory cannot replace a file")),
            (false, true) => Err(Fault::new(Errno::ISDIR, "a file cannot replace a directory")),
            _ if old.layer != moved.layer => Err(Fault::new(Errno::PERM, "a link makes the new name an emptied file")),
            _ => self.make_removable(request, moved.to.path, old),
        }
    }

    /// Renames the real file, and gives each node that has moved its new name. Returns those nodes.
    fn relink<const N: usize>(&self, moves: [&Move; N], flags: RenameFlags) -> Io<[Option<NodeId>; N]> {
        let first = moves[0];
        let (from, to) = (self.dir_of(&first.may_leave, first.layer)?, self.dir_of(&first.may_arrive, first.layer)?);
        let _relinking = self.relinking.lock();
        backing::rename(from, to, flags)?;
        let mut nodes = self.nodes.lock();
        let ids = moves.map(|moved| nodes.unlink(moved.from.parent, moved.from.name));
        for (moved, id) in moves.into_iter().zip(ids) {
            nodes.unlink(moved.to.parent, moved.to.name);
            id.inspect(|&id| nodes.link(id, moved.to.parent, moved.to.name, true));
        }
        Ok(ids)
    }

    fn move_entry(&self, request: Request, moved: &Move, mask: &mut FileMask, flags: RenameFlags) -> Answer<()> {
        if moved.layer == Layer::PrivateDir {
            return self.move_privately([moved], flags);
        }
        let mut aftermath = self.before_move(request, moved, mask)?;
        self.masker.copy_record(moved.from.path, moved.to.path)?;
        let before = self.tree(moved.layer).stat(moved.from.path)?;
        let [id] = self.relink([moved], flags)?;
        if moved.layer == Layer::Project {
            self.builds.moved(moved.from.path, moved.to.path, before.is_dir());
            if before.is_dir() {
                self.move_mirrors(moved.from.path, moved.to.path);
            }
        }
        aftermath.records.drain(..).for_each(|(path, record)| self.masker.vacate(&path, Some(record)));
        self.masker.vacate(moved.from.path, None);
        self.after_move(request, moved, id, &before, mask, aftermath)
    }

    /// Nothing in a private directory is masked, and what the store knows of its paths is about the user's files.
    fn move_privately<const N: usize>(&self, moves: [&Move; N], flags: RenameFlags) -> Answer<()> {
        self.relink(moves, flags)?;
        [moves[0].from, moves[0].to].iter().for_each(|end| self.entry_changed(end.path, Layer::PrivateDir));
        Ok(())
    }

    fn exchange(&self, request: Request, mut sides: [(&Move, &mut FileMask); 2]) -> Answer<()> {
        let (one, other) = (sides[0].0, sides[1].0);
        let has_mirror = |moved: &Move| {
            moved.entry.stat.is_dir() && self.mirrors().iter().any(|tree| tree.stat(moved.from.path).is_ok())
        };
        if one.layer != other.layer
            || one.layer != one.entry.layer
            || (one.layer == Layer::Project && (has_mirror(one) || has_mirror(other)))
        {
            // A filesystem that cannot exchange gives this errno too, and tools then fall back to two renames.
            return Err(Fault::new(Errno::INVAL, "private copies cannot take part in an exchange"));
        }
        if one.layer == Layer::PrivateDir {
            return self.move_privately([one, other], RenameFlags::EXCHANGE);
        }
        let mut steps = Vec::new();
        for (moved, mask) in &mut sides {
            steps.push((self.before_move(request, moved, mask)?, self.tree(moved.layer).stat(moved.from.path)?));
        }
        self.masker.swap_records(one.from.path, other.from.path)?;
        let ids = self.relink([one, other], RenameFlags::EXCHANGE)?;
        for (((moved, mask), (aftermath, before)), id) in sides.into_iter().zip(steps).zip(ids) {
            if moved.layer == Layer::Project && before.is_file() {
                self.builds.literals.note_write(moved.to.path);
            }
            self.after_move(request, moved, id, &before, mask, aftermath)?;
        }
        Ok(())
    }

    /// Checks what is below a directory, or gives a file the values of the one that it replaces.
    fn before_move(&self, request: Request, moved: &Move, mask: &mut FileMask) -> Answer<Aftermath> {
        let (from, to, entry) = (moved.from.path, moved.to.path, moved.entry);
        let mut aftermath = Aftermath::default();
        if entry.stat.is_dir() && moved.layer == Layer::Project {
            let below = self.check_below(request, from, to)?;
            aftermath.dirs = below.dirs;
            for (old, new) in below.to_restore {
                if let Resolved::Entry(entry) = self.resolve(&old)? {
                    self.restore_for_new_path(request, (&old, &new), &entry, &mut FileMask::default(), &mut aftermath)?;
                }
            }
            self.masker.copy_records_below(from, to)?;
        } else if entry.stat.is_file()
            && self.is_scanned(moved.layer, &moved.verdict)
            && self.gains_values(from, to, &entry.verdict)
        {
            self.restore_for_new_path(request, (from, to), entry, mask, &mut aftermath)?;
        }
        Ok(aftermath)
    }

    /// Whether a file gets values to restore that its record does not yet account for.
    pub(super) fn gains_values(&self, from: &Path, to: &Path, verdict: &Verdict) -> bool {
        self.masker.restores_at(to) || (verdict.unscanned.is_some() && self.masker.restores_at(from))
    }

    /// Restores the values of a file's new path before it gets there. So no reader of the real file ever finds a
    /// placeholder in it, and no scan ever takes the agent's guess in it for a restored value.
    fn restore_for_new_path(
        &self,
        request: Request,
        (from, to): (&Path, &Path),
        entry: &Entry,
        mask: &mut FileMask,
        aftermath: &mut Aftermath,
    ) -> Answer<()> {
        if entry.stat.nlink > 1 && !self.masker.restores_at(from) {
            return Err(request.refuse(from, LINKED, Errno::PERM));
        }
        if !self.is_scanned(entry.layer, &entry.verdict) {
            aftermath.to_restore.push(to.to_owned());
            return Ok(());
        }
        let file = self.tree(entry.layer).file(from, OFlags::RDWR)?;
        let open = self.open_file(request.caller, from, entry.layer, &entry.verdict, &file);
        mask.refresh(&open, &Stat::of(&file)?)?;
        mask.save_values(&open)?;
        aftermath.records.push((from.to_owned(), self.masker.share_restorable(from, to)?));
        let allowed = request.may_change(from, entry.layer, &entry.verdict, Errno::PERM)?;
        mask.restore_literal_placeholders(&open, &allowed)
    }

    fn after_move(
        &self,
        request: Request,
        moved: &Move,
        id: Option<NodeId>,
        before: &Stat,
        mask: &mut FileMask,
        aftermath: Aftermath,
    ) -> Answer<()> {
        let (from, to) = (moved.from.path, moved.to.path);
        if let Ok(after) = self.tree(moved.layer).stat(to) {
            mask.restamp(before, &after);
        }
        mask.renamed(Kind::of(from) == Kind::of(to));
        if let Some(id) = id.filter(|_| before.is_file()) {
            if mask.take_mode_changed() {
                self.drop_attrs(id);
            }
            self.note_written(id);
        }
        if before.is_dir() {
            self.masker.protected.moved(from, to);
            aftermath.dirs.iter().for_each(|(dir, path)| self.outside.moved(*dir, path));
        }
        self.entry_changed(from, moved.layer);
        self.entry_changed(to, moved.layer);
        for path in aftermath.to_restore {
            if let Resolved::Entry(entry) = self.resolve(&path)?
                && entry.layer == Layer::Project
                && let Ok(file) = self.masker.tree().file(&path, OFlags::RDWR)
            {
                // The agent could read all of it where it was.
                let open = self.open_file(request.caller, &path, entry.layer, &entry.verdict, &file);
                let allowed = request.may_change(&path, entry.layer, &entry.verdict, Errno::PERM)?;
                FileMask::created(&open, &open.stat()?)?.restore_literal_placeholders(&open, &allowed)?;
            }
        }
        Ok(())
    }

    /// The trees in the state that mirror the project's directories.
    fn mirrors(&self) -> [&Tree; 2] {
        [&self.overlay, &self.builds.private_tree]
    }

    /// Takes the private copies, private directories and `.git` directories along with their real directory.
    fn move_mirrors(&self, from: &Path, to: &Path) {
        self.remove_private_mirror(to);
        for tree in self.mirrors() {
            let moved = present(tree.stat(from)).and_then(|mirror| {
                let Some(_) = mirror else { return Ok(()) };
                backing::rename(tree.parent(from)?, tree.make_parent(to)?, RenameFlags::empty())
            });
            if let Err(errno) = moved {
                tracing::warn!(
                    "the agent's own files below {} stay under that name: {errno}",
                    crate::text::shown(from)
                );
            }
        }
    }

    /// Moves a file between the project and the private copies, by writing the bytes that the agent sees.
    fn move_across(&self, request: Request, moved: &Move, mask: &mut FileMask) -> Answer<()> {
        let (from, to, entry) = (moved.from, moved.to, moved.entry);
        if entry.stat.nlink > 1 {
            return Err(request.refuse(to.path, moved.verdict.pattern(), Errno::PERM));
        }
        let source = self.tree(entry.layer).file(from.path, OFlags::RDONLY)?;
        let (dir, name) = self.dir_of(&moved.may_arrive, moved.layer)?;
        let draft = Draft::new(dir.as_fd(), entry.stat.permissions())?;
        let _ = std::os::unix::fs::fchown(&draft.file, Some(entry.stat.uid), Some(entry.stat.gid));
        let reading = self.open_file(request.caller, from.path, entry.layer, &entry.verdict, &source);
        let writing = self.open_file(request.caller, to.path, moved.layer, &moved.verdict, &draft.file);
        let mut written = FileMask::created(&writing, &Stat::of(&draft.file)?)?;
        let (mut offset, mut buffer) = (0, Vec::new());
        while let place = mask.read(&reading, offset..offset + COPY_CHUNK, &mut buffer)?
            && !place.is_empty()
        {
            offset += written.edit(&writing, &moved.may_arrive)?.write(Some(offset), &buffer[place])?.1 as u64;
        }
        let before = Stat::of(&draft.file)?;
        fs::futimens(&draft.file, &Timestamps { last_access: entry.stat.atime, last_modification: entry.stat.mtime })?;
        fs::fsync(&draft.file)?;
        let relinking = self.relinking.lock();
        draft.finish(name, RenameFlags::empty())?;
        let stat = Stat::of(&draft.file)?;
        written.restamp(&before, &stat);

        // The node keeps its id, so the old inode's number must not be given to another file yet.
        self.keep_remains(from.parent, from.name, from.path, entry, true);
        self.remove_file(&moved.may_leave, entry.layer)?;
        self.entry_changed(to.path, moved.layer);
        if moved.layer == Layer::Project {
            self.builds.literals.note_write(to.path);
        }
        let mut nodes = self.nodes.lock();
        nodes.unlink(to.parent, to.name);
        let id = nodes.unlink(from.parent, from.name);
        if let Some(id) = id {
            nodes.link(id, to.parent, to.name, false);
            let node = nodes.get_mut(id)?;
            (node.layer, node.file) = (moved.layer, stat.id);
        }
        drop((nodes, relinking));
        written.record_own_secrets(&writing)?;
        *mask = written;

        let Some(id) = id else { return Ok(()) };
        let file = Arc::new(draft.file.try_clone().map_err(backing::errno)?);
        for handle in self.handles.lock().values().filter(|handle| handle.node == id) {
            *handle.body.lock() = Body::File(file.clone(), stat);
        }
        self.drop_attrs(id);
        self.notify(Notice::Name { parent: to.parent, name: to.name.to_owned() });
        Ok(())
    }
}
