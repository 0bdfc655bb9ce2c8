//! Open files: opening, reading and writing.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};

use super::View;
use super::cache::Notice;
use super::ids::{HandleId, NodeId};
use super::nodes::{Content, Layer};
use super::request::{Caller, LINKED, Request};
use super::resolve::size_and_time;
use crate::audit::Action;
use crate::backing::{self, Errno, Stat};
use crate::builds::Origin;
use crate::container;
use crate::fault::{Answer, Fault};
use crate::mask::{FileMask, OpenFile, Writable};
use crate::policy::paths::Verdict;

/// The largest file that is sent with its first open: what the kernel would read ahead.
const SENT_AHEAD: u64 = 128 << 10;

/// How long a read waits for a file that another process has just cut short to be written again.
const REWRITE: Duration = Duration::from_millis(20);

/// What a change to a file's content does to its set-user-id and set-group-id bits.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum SetIds {
    #[default]
    Keep,
    Clear,
}

pub(crate) struct Opened {
    pub handle: HandleId,
    /// The kernel's cached pages of this file are still right.
    pub keep_pages: bool,
    /// Another process has written to the file before, so reads should go past the cache; see [`View::read_for_cache`].
    pub is_changing: bool,
}

#[derive(Clone)]
pub(super) enum Body {
    File(Arc<File>, Stat),
    /// An emptied file with no private copy.
    Initial(Arc<[u8]>),
}

pub(super) struct Handle {
    pub node: NodeId,
    /// The name that it was opened by, for when it has no other.
    pub path: PathBuf,
    pub body: Mutex<Body>,
    pub content: Arc<Content>,
    opener: Caller,
    /// Whether the audit log has heard that this handle reads a protected file.
    logged: AtomicBool,
    /// Whether a read has been failed so that the kernel makes it again.
    retried: AtomicBool,
    writable: bool,
}

impl Handle {
    pub fn file(&self) -> Option<Arc<File>> {
        match &*self.body.lock() {
            Body::File(file, _) => Some(file.clone()),
            Body::Initial(_) => None,
        }
    }
}

/// The real access that a handle needs. A write must read what it overwrites.
pub(super) fn real_access(flags: OFlags) -> OFlags {
    let access = if is_writing(flags) { OFlags::RDWR } else { OFlags::RDONLY };
    access | (flags & OFlags::SYNC)
}

fn is_writing(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

impl View {
    pub(super) fn content(&self, id: NodeId) -> Answer<Arc<Content>> {
        Ok(self.nodes.lock().get_mut(id)?.content.get_or_insert_default().clone())
    }

    pub(super) fn open_file<'a>(
        &'a self,
        caller: &Caller,
        path: &'a Path,
        layer: Layer,
        verdict: &Verdict,
        file: &'a File,
    ) -> OpenFile<'a> {
        OpenFile { masker: &self.masker, path, fd: file, scanned: self.is_scanned(layer, verdict), wait: caller.wait }
    }

    pub fn open(&self, caller: &Caller, id: NodeId, flags: OFlags, set_ids: SetIds) -> Answer<Opened> {
        // A value that was put in `.env` a moment ago must be known by now.
        self.catch_up();
        self.masker.protected.sources.check_complete()?;
        let request = self.request(caller, "open");
        let content = self.content(id)?;
        let claim = self.claim_node(caller.wait, id)?;
        let emptied = self.private_entry(id)?;
        if let Some((path, entry)) = &emptied {
            self.note_source(caller, path, Origin::Covered);
            if is_writing(flags) {
                self.copy_up(&request.may_change(path, entry.layer, &entry.verdict, Errno::ACCESS)?, entry)?;
            } else if !entry.has_copy {
                let body = Body::Initial(self.initial_content(path)?.into());
                request.record(Action::Emptied, path, entry.verdict.pattern());
                self.drop_attrs(id);
                return Ok(Opened {
                    handle: self.add_handle(caller, id, path, body, flags, true)?,
                    keep_pages: false,
                    is_changing: false,
                });
            }
        }
        let (path, layer, file, stat) = self.open_node(id, real_access(flags))?;
        if self.is_displaced(id, &stat)? && content.turned_away.swap(caller.pid, Ordering::Relaxed) != caller.pid {
            // The kernel looks the name up again. A caller who comes back means this very file, through /proc.
            return Err(self.nodes.lock().lost_race());
        }
        drop(claim);
        if self.outside.is_partial() && !content.lock(caller.wait)?.describes(&stat) {
            self.poll(Some(&stat));
        }
        let verdict = self.verdict_now(&path, layer, &stat)?;
        let allowed =
            is_writing(flags).then(|| request.may_change(&path, layer, &verdict, Errno::ACCESS)).transpose()?;

        let mut mask = content.lock(caller.wait)?;
        let open = self.open_file(caller, &path, layer, &verdict, &file);
        let stat = if mask.describes(&stat) { stat } else { Stat::of(&file)? };
        let is_first = !content.opened.swap(true, Ordering::AcqRel);
        if is_first && layer != Layer::Private && !is_writing(flags) && !mask.describes(&stat) {
            self.send_ahead(id, &content, &mut mask, &open, &stat)?;
        }
        mask.refresh(&open, &stat)?;
        if mask.is_container() || container::database_of(&path).is_some() {
            parking_lot::MutexGuard::unlocked(&mut mask, || self.check_family(request, &path))?;
            mask.refresh(&open, &Stat::of(&file)?)?;
        }
        if let Some(withheld) = mask.withheld().filter(|it| it.is_database || !flags.contains(OFlags::TRUNC)) {
            return Err(request.withhold(&path, withheld));
        }
        let rule = mask.spans().first().map(|span| span.rule.clone());
        if let Some(allowed) = allowed.filter(|_| flags.contains(OFlags::TRUNC)) {
            mask.empty(&open, &allowed)?;
            self.apply_set_ids(id, &file, &mut mask, set_ids)?;
        }
        let keep_pages = !mask.take_stale_pages() && layer != Layer::Private;
        let is_changing = content.changed_outside.load(Ordering::Relaxed);
        drop(mask);
        if self.nodes.lock().get(id)?.size_and_time != size_and_time(&stat) {
            // The change raised no event, or its event has not been acted on yet.
            self.drop_attrs(id);
        }
        match (&emptied, &rule) {
            (Some((_, entry)), _) => request.record(Action::Emptied, &path, entry.verdict.pattern()),
            (None, Some(rule)) => request.record(Action::Redacted, &path, rule),
            (None, None) => {}
        }
        if flags.contains(OFlags::TRUNC) {
            self.note_output(caller, id);
        } else if rule.is_some() && layer == Layer::Project && !flags.contains(OFlags::WRONLY) {
            self.note_source(caller, &path, Origin::Masked(&file));
        }
        let logged = emptied.is_some() || rule.is_some();
        Ok(Opened {
            handle: self.add_handle(caller, id, &path, Body::File(Arc::new(file), stat), flags, logged)?,
            keep_pages,
            is_changing,
        })
    }

    /// Gives the kernel a small file that it has never had open, as it is scanned, which saves the request to read it.
    pub(super) fn send_ahead(
        &self,
        id: NodeId,
        content: &Content,
        mask: &mut FileMask,
        open: &OpenFile,
        stat: &Stat,
    ) -> Answer<()> {
        let fits = (1..=SENT_AHEAD).contains(&stat.size) && stat.nlink > 0;
        let Some(cache) = self.cache.get().filter(|_| fits) else { return Ok(()) };
        let Some(bytes) = mask.read_anew(open, stat.size)? else { return Ok(()) };
        // The kernel would take a longer content for the file's new size.
        let agreed = mask.describes(stat) && self.nodes.lock().get(id)?.size_and_time == size_and_time(stat);
        // The notice of an outside write may have overtaken these pages. Then the open drops them.
        if agreed && cache.fill(id, &bytes) && !content.doubted.load(Ordering::Acquire) {
            mask.take_stale_pages();
        }
        Ok(())
    }

    /// Whether another process has taken the node's last name away, which the kernel may not have heard yet.
    fn is_displaced(&self, id: NodeId, stat: &Stat) -> Answer<bool> {
        let nodes = self.nodes.lock();
        Ok(nodes.remains(id).is_none() && (stat.nlink == 0 || nodes.parent(id).is_none()))
    }

    pub(super) fn open_node(&self, id: NodeId, access: OFlags) -> Answer<(PathBuf, Layer, File, Stat)> {
        let nodes = self.nodes.lock();
        let (layer, path) = (nodes.get(id)?.layer, nodes.path(id));
        drop(nodes);
        if let Ok(path) = path
            && let Ok(file) = self.tree(layer).known_file(&path, access)
            && let Ok(stat) = Stat::of(&file)
            && self.nodes.lock().get(id)?.is(&stat)
        {
            return Ok((path, layer, file, stat));
        }
        let target = self.target(id)?;
        let file = backing::reopen(target.fd.as_fd(), &target.stat, access)?;
        let stat = Stat::of(&file)?;
        Ok((target.path, layer, file, stat))
    }

    pub(super) fn add_handle(
        &self,
        caller: &Caller,
        node: NodeId,
        path: &Path,
        body: Body,
        flags: OFlags,
        logged: bool,
    ) -> Answer<HandleId> {
        let (content, path, writable) =
            (self.content(node)?, path.to_owned(), is_writing(flags) || flags.contains(OFlags::CREATE));
        content.opened.store(true, Ordering::Release);
        let handle = Handle {
            node,
            path,
            body: Mutex::new(body),
            content,
            opener: *caller,
            logged: logged.into(),
            retried: false.into(),
            writable,
        };
        self.nodes.lock().get_mut(node)?.handles += 1;
        let id = HandleId(self.next_handle.fetch_add(1, Ordering::Relaxed));
        self.handles.lock().insert(id, Arc::new(handle));
        Ok(id)
    }

    pub(super) fn handle(&self, id: HandleId) -> Answer<Arc<Handle>> {
        self.handles.lock().get(&id).cloned().ok_or_else(|| Fault::new(Errno::BADF, "it is not open"))
    }

    pub fn release(&self, id: HandleId) {
        let Some(handle) = self.handles.lock().remove(&id) else { return };
        if let Ok(node) = self.nodes.lock().get_mut(handle.node) {
            node.handles = node.handles.saturating_sub(1);
        }
        self.locks.release(id);
        if handle.writable {
            self.note_written(handle.node);
        }
    }

    /// Runs `work` on an open file, under the name and the verdict that it has now.
    fn with_file<T>(
        &self,
        request: Request,
        handle: &Handle,
        mask: &mut FileMask,
        work: impl FnOnce(&mut FileMask, &OpenFile, Layer, &Verdict) -> Answer<T>,
    ) -> Answer<T> {
        let Body::File(file, opened_as) = handle.body.lock().clone() else {
            return Err(Fault::new(Errno::BADF, "it is not open for writing"));
        };
        let nodes = self.nodes.lock();
        let (layer, named) = (nodes.get(handle.node)?.layer, nodes.path(handle.node).ok());
        drop(nodes);
        let path = named.as_ref().unwrap_or(&handle.path);
        let mut verdict = self
            .verdict_now(path, layer, &opened_as)
            .map_err(|_| request.refuse(path, "protected while open", Errno::ACCESS))?;
        // A file with no name may have been anywhere since it was opened, so what was masked in it stays masked.
        verdict.unscanned = verdict.unscanned.filter(|_| named.is_some() || mask.rule().is_none());
        work(mask, &self.open_file(request.caller, path, layer, &verdict, &file), layer, &verdict)
    }

    /// Runs `change` on an open file, if the agent may change it.
    pub(super) fn change_file<T>(
        &self,
        request: Request,
        handle: &Handle,
        change: impl FnOnce(&mut FileMask, &OpenFile, &Writable) -> Answer<T>,
    ) -> Answer<T> {
        let mut mask = handle.content.lock(request.caller.wait)?;
        // The store keeps the file's record by path, so no directory above it may move meanwhile.
        let _claim = self.claim_node(request.caller.wait, handle.node)?;
        let result = self.with_file(request, handle, &mut mask, |mask, open, layer, verdict| {
            change(mask, open, &request.may_change(open.path, layer, verdict, Errno::PERM)?)
        });
        if mask.take_mode_changed() {
            self.drop_attrs(handle.node);
        }
        result
    }

    /// Puts the view's bytes of `range` in `buffer`, and returns where in it they are.
    pub fn read(
        &self,
        caller: &Caller,
        handle: HandleId,
        range: Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> Answer<Range<usize>> {
        let handle = self.handle(handle)?;
        let body = handle.body.lock().clone();
        if let Body::Initial(bytes) = body {
            if !self.private_entry(handle.node)?.is_some_and(|(_, entry)| entry.has_copy) {
                let clip = |at: u64| (at as usize).min(bytes.len());
                *buffer = bytes[clip(range.start)..clip(range.end)].to_vec();
                return Ok(0..buffer.len());
            }
            let (_, _, file, stat) = self.open_node(handle.node, OFlags::RDONLY)?;
            *handle.body.lock() = Body::File(Arc::new(file), stat);
        }
        let mut mask = handle.content.lock(caller.wait)?;
        self.with_file(self.request(caller, "read"), &handle, &mut mask, |mask, open, _, _| {
            let place = mask.read(open, range, buffer);
            if let Some(withheld) = mask.withheld().filter(|_| !handle.logged.swap(true, Ordering::Relaxed)) {
                return Err(self.request(&handle.opener, "read").withhold(open.path, withheld));
            }
            if let Some(rule) = mask.rule().filter(|_| !handle.logged.swap(true, Ordering::Relaxed)) {
                // The file got its secret while it was open.
                self.request(&handle.opener, "read").record(Action::Redacted, open.path, rule);
                self.note_source(caller, open.path, Origin::Masked(open.fd));
            }
            place
        })
    }

    /// As [`Self::read`], for pages of the kernel's cache.
    ///
    /// If another process has just cut the file short, the kernel pads the page with zeros. It takes the short answer for
    /// the file's new size only if no notice has come since it asked, and otherwise serves those zeros. So such a read
    /// waits for the file to be written again, or else fails once, on which the kernel asks anew.
    pub fn read_for_cache(
        &self,
        caller: &Caller,
        id: HandleId,
        range: Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> Answer<Range<usize>> {
        let (handle, began) = (self.handle(id)?, Instant::now());
        loop {
            let place = self.read(caller, id, range.clone(), buffer)?;
            let Body::File(file, opened_as) = handle.body.lock().clone() else { return Ok(place) };
            let is_cut = range.start + (place.len() as u64) < opened_as.size.min(range.end)
                && !handle.retried.load(Ordering::Relaxed)
                && !handle.content.lock(caller.wait)?.is_written();
            let told = || self.nodes.lock().get(handle.node).map(|node| node.size_and_time);
            if !is_cut || told()? == size_and_time(&Stat { size: range.start + place.len() as u64, ..Stat::of(&file)? })
            {
                return Ok(place);
            }
            caller.wait.allow_slow_work()?;
            if began.elapsed() > REWRITE {
                handle.retried.store(true, Ordering::Relaxed);
                return Err(Fault::new(Errno::IO, "another process has cut it short; the kernel will ask again"));
            }
            std::thread::sleep(REWRITE / 20);
        }
    }

    /// Writes at `offset`. With `O_APPEND` in `flags`, writes at the real end, which another process may have moved.
    pub fn write(
        &self,
        caller: &Caller,
        handle: HandleId,
        (offset, data): (u64, &[u8]),
        flags: OFlags,
        set_ids: SetIds,
    ) -> Answer<usize> {
        let (request, handle) = (self.request(caller, "write"), self.handle(handle)?);
        let (at, count) = self.change_file(request, &handle, |mask, open, allowed| {
            self.apply_set_ids(handle.node, open.fd, mask, set_ids)?;
            let written = match flags.contains(OFlags::APPEND) {
                true => mask.append(open, allowed, data),
                false => mask.edit(open, allowed)?.write(Some(offset), data),
            };
            written.map_err(|fault| match fault.errno() {
                Errno::PERM => request.refuse(open.path, LINKED, Errno::PERM),
                _ => fault,
            })
        })?;
        self.note_output(caller, handle.node);
        if at != offset {
            self.notify(Notice::Content(handle.node));
        }
        Ok(count)
    }

    pub fn allocate(&self, caller: &Caller, handle: HandleId, flags: FallocateFlags, range: Range<u64>) -> Answer<()> {
        self.change_file(self.request(caller, "fallocate"), &*self.handle(handle)?, |mask, open, allowed| {
            mask.edit(open, allowed)?.allocate(flags, range)
        })
    }

    /// Finds the next hole or data. A masked span is never a hole.
    pub fn seek(&self, handle: HandleId, to: SeekFrom) -> Answer<u64> {
        match (self.handle(handle)?.body.lock().clone(), to) {
            (Body::File(file, _), _) => Ok(fs::seek(file, to)?),
            (Body::Initial(bytes), SeekFrom::Data(offset)) if offset < bytes.len() as u64 => Ok(offset),
            (Body::Initial(bytes), SeekFrom::Hole(offset)) if offset < bytes.len() as u64 => Ok(bytes.len() as u64),
            (Body::Initial(_), _) => Err(Fault::new(Errno::NXIO, "the offset is past the end")),
        }
    }

    /// Makes the call `sync`, which is `fsync` or `fdatasync`, on the real file.
    pub fn sync(&self, handle: HandleId, sync: fn(Arc<File>) -> backing::Io<()>) -> Answer<()> {
        Ok(self.handle(handle)?.file().map_or(Ok(()), sync)?)
    }

    pub fn sync_dir(&self, id: NodeId) -> Answer<()> {
        let target = self.target(id)?;
        if let Some(mirror) =
            backing::present(self.overlay.open_dir(&target.path))?.filter(|_| target.layer == Layer::Project)
        {
            fs::fsync(mirror)?;
        }
        Ok(fs::fsync(self.tree(target.layer).open_dir(&target.path)?)?)
    }
}
