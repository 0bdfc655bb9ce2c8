//! Attributes: modes, owners, sizes, times, link targets and extended attributes.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, StatVfs, Timespec, Timestamps, Uid, XattrFlags};

use super::nodes::Layer;
use super::resolve::Target;
use super::{Attr, Caller, Request, View};
use crate::audit::Action;
use crate::backing::{Errno, Io, Stat, by_descriptor};
use crate::mask::Masking;

/// The most that an attribute's value or the list of names can hold.
const XATTR_MAX: usize = 64 << 10;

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
    pub handle: Option<u64>,
    pub kill_suid: bool,
}

impl View {
    pub fn attributes(&self, id: u64) -> Io<Attr> {
        let _paths = self.paths.read();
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
    fn changeable(&self, request: Request, id: u64) -> Io<Target> {
        let _paths = self.paths.read();
        if let Some((path, entry)) = self.private_entry(id)? {
            request.may_change(&path, entry.layer, &entry.verdict, Errno::PERM)?;
            self.copy_up(&path, &entry)?;
        }
        let target = self.target(id)?;
        request.may_change(
            &target.path,
            target.layer,
            &self.verdict_now(&target.path, target.layer, &target.stat)?,
            Errno::PERM,
        )?;
        Ok(target)
    }

    /// Makes a change that leaves a file's content alone, so that its masking stays true. Returns the new attributes.
    fn restamping(&self, caller: &Caller, id: u64, target: &Target, change: impl FnOnce() -> Io<()>) -> Io<Stat> {
        let content = self.nodes.lock().get(id)?.content.clone();
        let mut masking = content.as_ref().map(|content| content.lock(caller.patient)).transpose()?;
        let before = if masking.as_ref().is_none_or(|masking| masking.describes(&target.stat)) {
            target.stat
        } else {
            Stat::of(&target.fd)?
        };
        let changed = change();
        let after = Stat::of(&target.fd)?;
        if let Some(masking) = &mut masking {
            masking.restamp(&before, &after);
        }
        changed.map(|()| after)
    }

    pub fn set_attributes(&self, caller: &Caller, id: u64, changes: &Changes) -> Io<Attr> {
        let request = self.request(caller, if changes.size.is_some() { "truncate" } else { "setattr" });
        let target = self.changeable(request, id)?;
        let locks_out = changes.mode.is_some_and(|mode| mode & 0o500 != 0o500) && target.stat.is_dir();
        if locks_out && self.masker.protected.any_below(&target.path) {
            // The next mount could not read the protected files below it, and so would not know their values.
            return Err(request.refuse(&target.path, "holds protected files", Errno::PERM));
        }
        if let Some(size) = changes.size {
            self.truncate(request, id, size, changes)?;
        }
        let stat = self.restamping(caller, id, &target, || self.apply(&target, changes))?;
        self.attr(&mut self.nodes.lock(), id, stat, target.layer == Layer::Private)
    }

    fn truncate(&self, request: Request, id: u64, size: u64, changes: &Changes) -> Io<()> {
        let resize = |masking: &mut Masking, subject: &crate::mask::Subject| {
            masking.resize(subject, size)?;
            if changes.kill_suid { self.kill_suid(id, subject.file, masking) } else { Ok(()) }
        };
        if let Some(handle) = changes.handle {
            return self.with_file(request, &*self.handle(handle)?, true, resize);
        }
        let content = self.content(id)?;
        let mut masking = content.lock(request.caller.patient)?;
        let (path, layer, file, stat) = self.open_node(id, OFlags::RDWR)?;
        let verdict = self.verdict_now(&path, layer, &stat)?;
        let subject = self.subject(request.caller, &path, layer, &verdict, &file);
        masking.refresh(&subject, &stat)?;
        match masking.rule() {
            _ if layer == Layer::Private => request.record(Action::Emptied, &path, verdict.pattern()),
            Some(rule) => request.record(Action::Redacted, &path, rule),
            None => {}
        }
        resize(&mut masking, &subject)?;
        self.written(id);
        Ok(())
    }

    fn apply(&self, target: &Target, changes: &Changes) -> Io<()> {
        let path = by_descriptor(&target.fd);
        // With `own_ids` the caller knows no other owner, so "give it to me" must change nothing.
        let (uid, gid) = if self.options.own_ids { (None, None) } else { (changes.uid, changes.gid) };
        if uid.is_some() || gid.is_some() || (changes.kill_suid && changes.size.is_none()) {
            fs::chownat(&target.fd, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        }
        if let Some(mode) = changes.mode {
            if target.stat.kind() == FileType::Symlink {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmod(&path, Mode::from_raw_mode(mode))?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let spec = |time| match time {
                Some(Time::At(time)) => time,
                Some(Time::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            };
            let times = Timestamps { last_access: spec(changes.atime), last_modification: spec(changes.mtime) };
            fs::utimensat(fs::CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Clears the set-id bits, as a write by an ordinary user does. A privileged daemon's own write would keep them.
    pub(super) fn kill_suid(&self, id: u64, file: &File, masking: &mut Masking) -> Io<()> {
        let before = Stat::of(file)?;
        let bits = libc::S_ISUID | if before.mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
        if before.mode & bits != 0 {
            // Where the daemon may not do this, it is not privileged, and the real filesystem does it.
            let _ = fs::fchmod(file, Mode::from_raw_mode(before.permissions() & !bits));
            masking.restamp(&before, &Stat::of(file)?);
            self.drop_attrs(id);
        }
        Ok(())
    }

    /// The file behind a node for reading its attributes. An emptied one with no private copy has none to show.
    fn readable(&self, id: u64) -> Io<Option<Target>> {
        let _paths = self.paths.read();
        if self.private_entry(id)?.is_some_and(|(_, entry)| !entry.has_copy) {
            return Ok(None);
        }
        let target = self.target(id)?;
        self.verdict_now(&target.path, target.layer, &target.stat)?;
        Ok(Some(target))
    }

    pub fn read_link(&self, id: u64) -> Io<Vec<u8>> {
        Ok(fs::readlinkat(self.readable(id)?.ok_or(Errno::INVAL)?.fd, "", Vec::new())?.into_bytes())
    }

    pub fn filesystem(&self) -> Io<StatVfs> {
        fs::fstatvfs(self.masker.tree().dir(Path::new(""))?)
    }

    pub fn xattr(&self, id: u64, name: &OsStr) -> Io<Vec<u8>> {
        let target = self.readable(id)?.ok_or(Errno::NODATA)?;
        let mut value = Vec::with_capacity(XATTR_MAX);
        fs::getxattr(by_descriptor(&target.fd), name, rustix::buffer::spare_capacity(&mut value))?;
        // Browsers and curl note a download's URL here, credentials and all.
        let is_text = self.masker.masks && name.as_bytes().starts_with(b"user.");
        Ok(if is_text { self.masker.known.engine().mask(&value) } else { value })
    }

    /// The names, each followed by a NUL.
    pub fn xattr_names(&self, id: u64) -> Io<Vec<u8>> {
        let mut names = Vec::with_capacity(XATTR_MAX);
        if let Some(target) = self.readable(id)? {
            fs::listxattr(by_descriptor(&target.fd), rustix::buffer::spare_capacity(&mut names))?;
        }
        Ok(names)
    }

    /// Sets an extended attribute, or with no value, removes it.
    pub fn set_xattr(&self, caller: &Caller, id: u64, name: &OsStr, value: Option<(&[u8], XattrFlags)>) -> Io<()> {
        let request = self.request(caller, "setxattr");
        let target = self.changeable(request, id)?;
        let is_acl = name.as_bytes().starts_with(b"system.");
        if is_acl
            && target.stat.is_dir()
            && value.is_some_and(|(acl, _)| locks_owner_out(acl))
            && self.masker.protected.any_below(&target.path)
        {
            return Err(request.refuse(&target.path, "holds protected files", Errno::PERM));
        }
        let path = by_descriptor(&target.fd);
        let change = || {
            value.map_or_else(|| fs::removexattr(&path, name), |(value, flags)| fs::setxattr(&path, name, value, flags))
        };
        self.restamping(caller, id, &target, change)?;
        if is_acl {
            self.drop_attrs(id); // An ACL sets the mode too.
        }
        Ok(())
    }
}

/// A POSIX ACL is a 4-byte version, then entries of tag, permissions and id, the owner's first.
fn locks_owner_out(acl: &[u8]) -> bool {
    acl.get(6).is_some_and(|permissions| permissions & 5 != 5)
}
