//! Attributes: modes, owners, sizes, times and link targets.

use std::fs::File;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, StatVfs, Timespec, Timestamps, Uid};

use super::View;
use super::files::SetIds;
use super::ids::{HandleId, NodeId};
use super::nodes::Layer;
use super::request::{Caller, Request};
use super::resolve::{Attr, Target};
use crate::audit::Action;
use crate::backing::{Errno, Io, Stat, by_descriptor};
use crate::fault::{Answer, Fault};
use crate::mask::{FileMask, OpenFile, Writable};

#[derive(Clone, Copy)]
pub(crate) enum Time {
    Now,
    At(Timespec),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
    /// The open file that the change is made through.
    pub handle: Option<HandleId>,
    pub set_ids: SetIds,
}

impl View {
    pub fn attributes(&self, caller: &Caller, id: NodeId) -> Answer<Attr> {
        let _claim = self.claim_node(caller.wait, id)?;
        let (stat, is_copy) = match self.private_entry(id)? {
            Some((_, entry)) => (entry.stat, entry.has_copy),
            None => {
                let target = self.target(id)?;
                self.verdict_now(&target.path, target.layer, &target.stat)?;
                (target.stat, target.layer == Layer::Private)
            }
        };
        self.attr(&mut self.nodes.lock(), id, stat, is_copy)
    }

    /// The file that a change to a node's attributes goes to. For an emptied file, that is its private copy.
    pub(super) fn changeable(&self, request: Request, id: NodeId) -> Answer<Target> {
        let _claim = self.claim_node(request.caller.wait, id)?;
        if let Some((path, entry)) = self.private_entry(id)? {
            self.copy_up(&request.may_change(&path, entry.layer, &entry.verdict, Errno::PERM)?, &entry)?;
        }
        let target = self.target(id)?;
        let verdict = self.verdict_now(&target.path, target.layer, &target.stat)?;
        request.may_change(&target.path, target.layer, &verdict, Errno::PERM)?;
        Ok(target)
    }

    /// Makes a change that leaves a file's content alone, so that its mask stays true. Returns the new attributes.
    pub(super) fn restamping(
        &self,
        caller: &Caller,
        id: NodeId,
        target: &Target,
        change: impl FnOnce() -> Io<()>,
    ) -> Answer<Stat> {
        let content = self.nodes.lock().get(id)?.content.clone();
        let mut mask = content.as_ref().map(|content| content.lock(caller.wait)).transpose()?;
        let before = if mask.as_ref().is_none_or(|mask| mask.describes(&target.stat)) {
            target.stat
        } else {
            Stat::of(&target.fd)?
        };
        let changed = change();
        let after = Stat::of(&target.fd)?;
        if let Some(mask) = &mut mask {
            mask.restamp(&before, &after);
        }
        Ok(changed.map(|()| after)?)
    }

    pub fn set_attributes(&self, caller: &Caller, id: NodeId, changes: &Changes) -> Answer<Attr> {
        let request = self.request(caller, if changes.size.is_some() { "truncate" } else { "setattr" });
        let target = self.changeable(request, id)?;
        let locks_out = changes.mode.is_some_and(|mode| mode & 0o500 != 0o500) && target.stat.is_dir();
        if locks_out && self.masker.protected.any_below(&target.path) {
            // The next mount could not read the protected files below it, and so would not know their values.
            return Err(request.refuse(&target.path, "holds protected files", Errno::PERM));
        }
        if let Some(size) = changes.size {
            // A file that is open has been checked already.
            changes.handle.map_or_else(|| self.check_family(request, &target.path), |_| Ok(()))?;
            self.truncate(request, id, size, changes)?;
        }
        let stat = self.restamping(caller, id, &target, || self.apply(&target, changes))?;
        if stat.is_file() && (changes.size.is_some() || changes.mtime.is_some()) {
            self.note_output(caller, id);
        }
        self.attr(&mut self.nodes.lock(), id, stat, target.layer == Layer::Private)
    }

    fn truncate(&self, request: Request, id: NodeId, size: u64, changes: &Changes) -> Answer<()> {
        let resize = |mask: &mut FileMask, open: &OpenFile, allowed: &Writable| {
            mask.edit(open, allowed)?.resize(size)?;
            self.apply_set_ids(id, open.fd, mask, changes.set_ids)
        };
        if let Some(handle) = changes.handle {
            return self.change_file(request, &*self.handle(handle)?, resize);
        }
        let content = self.content(id)?;
        let mut mask = content.lock(request.caller.wait)?;
        let (path, layer, file, stat) = self.open_node(id, OFlags::RDWR)?;
        let verdict = self.verdict_now(&path, layer, &stat)?;
        let open = self.open_file(request.caller, &path, layer, &verdict, &file);
        mask.refresh(&open, &stat)?;
        match mask.rule() {
            _ if layer == Layer::Private => request.record(Action::Emptied, &path, verdict.pattern()),
            Some(rule) => request.record(Action::Redacted, &path, rule),
            None => {}
        }
        resize(&mut mask, &open, &request.may_change(&path, layer, &verdict, Errno::PERM)?)?;
        self.note_written(id);
        Ok(())
    }

    fn apply(&self, target: &Target, changes: &Changes) -> Io<()> {
        // With `own_ids` the caller knows no other owner, so "give it to me" must change nothing.
        let (uid, gid) = if self.options.own_ids { (None, None) } else { (changes.uid, changes.gid) };
        if uid.is_some() || gid.is_some() || (changes.set_ids == SetIds::Clear && changes.size.is_none()) {
            fs::chownat(&target.fd, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        }
        if let Some(mode) = changes.mode {
            if target.stat.kind() == FileType::Symlink {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmod(by_descriptor(&target.fd), Mode::from_raw_mode(mode))?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let spec = |time| match time {
                Some(Time::At(time)) => time,
                Some(Time::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            };
            let times = Timestamps { last_access: spec(changes.atime), last_modification: spec(changes.mtime) };
            fs::utimensat(&target.fd, "", &times, AtFlags::EMPTY_PATH)?;
        }
        Ok(())
    }

    /// Clears the set-id bits, as a write by an ordinary user does. A privileged daemon's own write would keep them.
    pub(super) fn apply_set_ids(&self, id: NodeId, file: &File, mask: &mut FileMask, set_ids: SetIds) -> Answer<()> {
        if set_ids == SetIds::Keep {
            return Ok(());
        }
        let before = Stat::of(file)?;
        let bits = libc::S_ISUID | if before.mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
        if before.mode & bits != 0 {
            // Where the daemon may not do this, it is not privileged, and the real filesystem does it.
            let _ = fs::fchmod(file, Mode::from_raw_mode(before.permissions() & !bits));
            mask.restamp(&before, &Stat::of(file)?);
            self.drop_attrs(id);
        }
        Ok(())
    }

    /// The file behind a node for reading its attributes. An emptied one with no private copy has none to show.
    pub(super) fn readable(&self, caller: &Caller, id: NodeId) -> Answer<Option<Target>> {
        let _claim = self.claim_node(caller.wait, id)?;
        if self.private_entry(id)?.is_some_and(|(_, entry)| !entry.has_copy) {
            return Ok(None);
        }
        let target = self.target(id)?;
        self.verdict_now(&target.path, target.layer, &target.stat)?;
        Ok(Some(target))
    }

    pub fn read_link(&self, caller: &Caller, id: NodeId) -> Answer<Vec<u8>> {
        let target =
            self.readable(caller, id)?.ok_or_else(|| Fault::new(Errno::INVAL, "an emptied file is no link"))?;
        Ok(fs::readlinkat(target.fd, "", Vec::new())?.into_bytes())
    }

    pub fn filesystem(&self) -> Answer<StatVfs> {
        Ok(fs::fstatvfs(self.masker.tree().dir(Path::new(""))?)?)
    }
}
