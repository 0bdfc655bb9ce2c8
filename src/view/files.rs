//! Open files: opening, reading and writing.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};

use super::nodes::{Content, Layer};
use super::resolve::told;
use super::{Caller, Notice, Request, View};
use crate::audit::Action;
use crate::backing::{self, Errno, Io, Stat};
use crate::mask::{Masking, SLOW, Subject};
use crate::policy::paths::Verdict;

/// How long a caller who cannot wait lets another finish with the same file.
const BRIEF: Duration = Duration::from_millis(5);

/// The largest file that is sent with its first open: what the kernel would read ahead.
const SENT_AHEAD: u64 = 128 << 10;

pub(crate) struct Opened {
    pub handle: u64,
    /// The kernel's cached pages of this file are still right.
    pub keep_pages: bool,
}

#[derive(Clone)]
pub(super) enum Body {
    File(Arc<File>, Stat),
    /// An emptied file with no private copy.
    Initial(Arc<[u8]>),
}

pub(super) struct Handle {
    pub node: u64,
    /// The name that it was opened by, for when it has no other.
    pub path: PathBuf,
    pub body: Mutex<Body>,
    pub content: Arc<Content>,
    opener: Caller,
    logged: AtomicBool,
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

impl Content {
    pub fn lock(&self, patient: bool) -> Io<MutexGuard<'_, Masking>> {
        let mut masking = if patient { self.masking.lock() } else { self.masking.try_lock_for(BRIEF).ok_or(SLOW)? };
        if self.doubted.swap(false, Ordering::AcqRel) {
            masking.doubt();
        }
        Ok(masking)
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
    pub(super) fn content(&self, id: u64) -> Io<Arc<Content>> {
        Ok(self.nodes.lock().get_mut(id)?.content.get_or_insert_default().clone())
    }

    pub(super) fn subject<'a>(
        &'a self,
        caller: &Caller,
        path: &'a Path,
        layer: Layer,
        verdict: &Verdict,
        file: &'a File,
    ) -> Subject<'a> {
        Subject { masker: &self.masker, path, file, scanned: self.is_scanned(layer, verdict), patient: caller.patient }
    }

    pub fn open(&self, caller: &Caller, id: u64, flags: OFlags, kill_suid: bool) -> Io<Opened> {
        // A value that was put in `.env` a moment ago must be known by now.
        self.catch_up();
        let request = self.request(caller, "open");
        let content = self.content(id)?;
        let paths = self.paths.read();
        let emptied = self.private_entry(id)?;
        if let Some((path, entry)) = &emptied {
            if is_writing(flags) {
                request.may_change(path, entry.layer, &entry.verdict, Errno::ACCESS)?;
                self.copy_up(path, entry)?;
            } else if !entry.has_copy {
                let body = Body::Initial(self.initial_content(path)?.into());
                request.record(Action::Emptied, path, entry.verdict.pattern());
                self.drop_attrs(id);
                return Ok(Opened { handle: self.add_handle(caller, id, path, body, flags, true)?, keep_pages: false });
            }
        }
        let (path, layer, file, stat) = self.open_node(id, real_access(flags))?;
        if self.is_displaced(id, &stat)? && content.turned_away.swap(caller.pid, Ordering::Relaxed) != caller.pid {
            // The kernel looks the name up again. A caller who comes back means this very file, through /proc.
            return Err(Errno::STALE);
        }
        drop(paths);
        let verdict = self.verdict_now(&path, layer, &stat)?;
        if is_writing(flags) {
            request.may_change(&path, layer, &verdict, Errno::ACCESS)?;
        }

        let mut masking = content.lock(caller.patient)?;
        let subject = self.subject(caller, &path, layer, &verdict, &file);
        let stat = if masking.describes(&stat) { stat } else { Stat::of(&file)? };
        let is_first = !content.opened.swap(true, Ordering::AcqRel);
        if is_first && layer != Layer::Private && !is_writing(flags) && !masking.describes(&stat) {
            self.send_ahead(id, &content, &mut masking, &subject, &stat)?;
        }
        masking.refresh(&subject, &stat)?;
        let rule = masking.rule().cloned();
        if flags.contains(OFlags::TRUNC) {
            masking.resize(&subject, 0)?;
            if kill_suid {
                self.kill_suid(id, &file, &mut masking)?;
            }
        }
        let keep_pages = !masking.take_stale_pages() && layer != Layer::Private;
        drop(masking);
        if self.nodes.lock().get(id)?.told != told(&stat) {
            // The change raised no event, or its event has not been acted on yet.
            self.drop_attrs(id);
        }
        match (&emptied, &rule) {
            (Some((_, entry)), _) => request.record(Action::Emptied, &path, entry.verdict.pattern()),
            (None, Some(rule)) => request.record(Action::Redacted, &path, rule),
            (None, None) => {}
        }
        let logged = emptied.is_some() || rule.is_some();
        Ok(Opened {
            handle: self.add_handle(caller, id, &path, Body::File(Arc::new(file), stat), flags, logged)?,
            keep_pages,
        })
    }

    /// Gives the kernel a small file that it has never had open, as it is scanned, which saves the request to read it.
    fn send_ahead(&self, id: u64, content: &Content, masking: &mut Masking, subject: &Subject, stat: &Stat) -> Io<()> {
        let fits = (1..=SENT_AHEAD).contains(&stat.size) && stat.nlink > 0;
        let Some(cache) = self.cache.get().filter(|_| fits) else { return Ok(()) };
        let bytes = masking.read_anew(subject, stat.size)?;
        // The kernel would take a longer content for the file's new size.
        let agreed = masking.describes(stat) && self.nodes.lock().get(id)?.told == told(stat);
        // The notice of an outside write may have overtaken these pages. Then the open drops them.
        if agreed && cache.fill(id, &bytes) && !content.doubted.load(Ordering::Acquire) {
            masking.take_stale_pages();
        }
        Ok(())
    }

    /// Whether another process has taken the node's last name away, which the kernel may not have heard yet.
    fn is_displaced(&self, id: u64, stat: &Stat) -> Io<bool> {
        let nodes = self.nodes.lock();
        Ok(nodes.get(id)?.remains().is_none() && (stat.nlink == 0 || nodes.parent(id).is_none()))
    }

    pub(super) fn open_node(&self, id: u64, access: OFlags) -> Io<(PathBuf, Layer, File, Stat)> {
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
        node: u64,
        path: &Path,
        body: Body,
        flags: OFlags,
        logged: bool,
    ) -> Io<u64> {
        let (content, path, writable) =
            (self.content(node)?, path.to_owned(), is_writing(flags) || flags.contains(OFlags::CREATE));
        content.opened.store(true, Ordering::Release);
        let handle =
            Handle { node, path, body: Mutex::new(body), content, opener: *caller, logged: logged.into(), writable };
        let id = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.handles.lock().insert(id, Arc::new(handle));
        Ok(id)
    }

    pub(super) fn handle(&self, id: u64) -> Io<Arc<Handle>> {
        self.handles.lock().get(&id).cloned().ok_or(Errno::BADF)
    }

    pub fn release(&self, id: u64) {
        let Some(handle) = self.handles.lock().remove(&id) else { return };
        self.locks.release(id);
        if handle.writable {
            self.written(handle.node);
        }
    }

    /// Runs `work` on an open file under the name and the verdict that it has now.
    pub(super) fn with_file<T>(
        &self,
        request: Request,
        handle: &Handle,
        changes: bool,
        work: impl FnOnce(&mut Masking, &Subject) -> Io<T>,
    ) -> Io<T> {
        let mut masking = handle.content.lock(request.caller.patient)?;
        let Body::File(file, opened_as) = handle.body.lock().clone() else { return Err(Errno::BADF) };
        let judge = || -> Io<_> {
            let nodes = self.nodes.lock();
            let (layer, named) = (nodes.get(handle.node)?.layer, nodes.path(handle.node));
            drop(nodes);
            let is_named = named.is_ok();
            let path = named.unwrap_or_else(|_| handle.path.clone());
            let mut verdict = self
                .verdict_now(&path, layer, &opened_as)
                .map_err(|_| request.refuse(&path, "protected while open", Errno::ACCESS))?;
            // It may have been anywhere since it had the name that it was opened by.
            verdict.unscanned = verdict.unscanned.filter(|_| is_named || masking.rule().is_none());
            Ok((path, layer, verdict))
        };
        let (mut path, layer, mut verdict) = judge()?;
        let mut _paths = None;
        if changes {
            if self.masker.has_rights(&path) || masking.rule().is_some() {
                // Its record is kept by path, so no parent may move meanwhile.
                _paths = Some(self.paths.read());
                (path, _, verdict) = judge()?;
            }
            request.may_change(&path, layer, &verdict, Errno::PERM)?;
        }
        let result = work(&mut masking, &self.subject(request.caller, &path, layer, &verdict, &file));
        if masking.take_mode_changed() {
            self.drop_attrs(handle.node);
        }
        if let Some(rule) = masking.rule().filter(|_| !changes && !handle.logged.swap(true, Ordering::Relaxed)) {
            // The file got its secret while it was open.
            self.request(&handle.opener, "read").record(Action::Redacted, &path, rule);
        }
        result
    }

    /// The view's bytes of `range`, somewhere in `buffer`.
    pub fn read<'b>(&self, caller: &Caller, handle: u64, range: Range<u64>, buffer: &'b mut Vec<u8>) -> Io<&'b [u8]> {
        let handle = self.handle(handle)?;
        let body = handle.body.lock().clone();
        if let Body::Initial(bytes) = body {
            let copied = self.private_entry(handle.node)?.is_some_and(|(_, entry)| entry.has_copy);
            let Some((_, _, file, stat)) = copied.then(|| self.open_node(handle.node, OFlags::RDONLY)).transpose()?
            else {
                let clip = |at: u64| (at as usize).min(bytes.len());
                *buffer = bytes[clip(range.start)..clip(range.end)].to_vec();
                return Ok(buffer);
            };
            *handle.body.lock() = Body::File(Arc::new(file), stat);
        }
        self.with_file(self.request(caller, "read"), &handle, false, |masking, subject| {
            masking.read(subject, range, buffer)
        })
    }

    /// Writes at `offset`. With `append`, writes at the real end, which another process may have moved.
    pub fn write(
        &self,
        caller: &Caller,
        handle: u64,
        offset: u64,
        data: &[u8],
        append: bool,
        kill_suid: bool,
    ) -> Io<usize> {
        let (request, handle) = (self.request(caller, "write"), self.handle(handle)?);
        let (at, count) = self.with_file(request, &handle, true, |masking, subject| {
            if kill_suid {
                self.kill_suid(handle.node, subject.file, masking)?;
            }
            masking.write(subject, (!append).then_some(offset), data).map_err(|errno| match errno {
                Errno::PERM => request.refuse(subject.path, super::names::LINKED, errno),
                other => other,
            })
        })?;
        if at != offset {
            self.notify(Notice::Content(handle.node));
        }
        Ok(count)
    }

    pub fn allocate(&self, caller: &Caller, handle: u64, flags: FallocateFlags, range: Range<u64>) -> Io<()> {
        self.with_file(self.request(caller, "fallocate"), &*self.handle(handle)?, true, |masking, subject| {
            masking.allocate(subject, flags, range)
        })
    }

    /// Finds the next hole or data. A masked span is never a hole.
    pub fn seek(&self, handle: u64, to: SeekFrom) -> Io<u64> {
        match (self.handle(handle)?.body.lock().clone(), to) {
            (Body::File(file, _), _) => fs::seek(file, to),
            (Body::Initial(bytes), SeekFrom::Data(offset)) if offset < bytes.len() as u64 => Ok(offset),
            (Body::Initial(bytes), SeekFrom::Hole(offset)) if offset < bytes.len() as u64 => Ok(bytes.len() as u64),
            (Body::Initial(_), _) => Err(Errno::NXIO),
        }
    }

    pub fn sync(&self, handle: u64, data_only: bool) -> Io<()> {
        self.handle(handle)?.file().map_or(Ok(()), |file| if data_only { fs::fdatasync(file) } else { fs::fsync(file) })
    }

    pub fn sync_dir(&self, id: u64) -> Io<()> {
        let target = self.target(id)?;
        if let Some(mirror) =
            backing::present(self.overlay.open_dir(&target.path))?.filter(|_| target.layer == Layer::Project)
        {
            fs::fsync(mirror)?;
        }
        fs::fsync(self.tree(target.layer).open_dir(&target.path)?)
    }
}
