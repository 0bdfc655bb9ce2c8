//! Keeps the view true when other processes change the project.
//!
//! Each directory is watched with fanotify. An event makes the kernel drop what it has cached of that name, makes the
//! file's mask scan again, and is replayed for watchers inside the view.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::fs::FileType;

use super::View;
use super::cache::{Happened, Notice, Replay, UNWATCHED_TTL};
use super::ids::{NodeId, ROOT};
use super::nodes::Layer;
use super::resolve::Resolved;
use super::unwatched::Unwatched;
use crate::backing::watch::{Change, Event, Watch};
use crate::backing::{self, Errno, FileId, Stat, Tree};
use crate::fault::Answer;
use crate::mask::is_git_path;
use crate::policy::paths::Cover;
use crate::text::shown;

/// The pause that lets the events of one save arrive together.
const BATCH: Duration = Duration::from_millis(1);

/// How often directories that raise no events are polled while the view is idle.
const IDLE_POLL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The watch on the project, or the lack of one.
pub(crate) struct Outside {
    watch: Option<Watch>,
    stop: Option<OwnedFd>,
    /// Held while events are acted on, so that an open which catches up waits until they have been.
    pub(super) buffer: Mutex<Vec<u8>>,
    /// Some directory is not watched.
    partial: AtomicBool,
    pub(super) unwatched: Unwatched,
}

impl Outside {
    pub fn new() -> Self {
        match Watch::new().and_then(|watch| Ok((watch, rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?))) {
            Ok((watch, stop)) => Self {
                watch: Some(watch),
                stop: Some(stop),
                buffer: Mutex::new(vec![0; 64 << 10]),
                partial: false.into(),
                ..Self::unwatched()
            },
            Err(errno) => {
                tracing::warn!(
                    "cannot watch the project ({errno}; it takes Linux 5.13), so the view is slower and shows outside edits within {UNWATCHED_TTL:?}"
                );
                Self::unwatched()
            }
        }
    }

    pub fn unwatched() -> Self {
        Self {
            watch: None,
            stop: rustix::event::eventfd(0, EventfdFlags::CLOEXEC).ok(),
            buffer: Mutex::default(),
            partial: true.into(),
            unwatched: Unwatched::default(),
        }
    }

    pub(super) fn covers(&self, dir: &Stat) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.has(dir.id))
    }

    /// Watches an open directory that is about to be listed for protected files, or else has it polled.
    pub fn add_listed(&self, path: &Path, dir: BorrowedFd, stat: &Stat) {
        if !self.add(path, dir, stat) {
            self.unwatched.listed(path, stat);
        }
    }

    pub(super) fn is_partial(&self) -> bool {
        self.partial.load(Ordering::Relaxed)
    }

    /// Watches an open directory, and tells whether that worked.
    fn add(&self, path: &Path, dir: BorrowedFd, stat: &Stat) -> bool {
        let Some(Err(errno)) = self.watch.as_ref().map(|watch| watch.add(dir, stat.id, path)) else {
            return self.watch.is_some();
        };
        if !self.partial.swap(true, Ordering::Relaxed) {
            let cause = match errno {
                Errno::NOSPC => "raise fs.fanotify.max_user_marks".into(),
                Errno::REMOTE => "it is on a network or FUSE filesystem".into(),
                other => other.to_string(),
            };
            let dir = shown(Path::new(".").join(path));
            tracing::warn!(
                "cannot watch {dir} ({cause}); in such directories the view is slower and shows outside edits within {UNWATCHED_TTL:?}"
            );
        }
        false
    }

    pub(super) fn watch(&self, tree: &Tree, path: &Path, stat: &Stat) -> bool {
        // With no birth time, an earlier directory may have had the same inode number.
        let is_watched = self.watch.as_ref().is_some_and(|watch| {
            (stat.id.born != 0 && watch.has(stat.id))
                || tree.open_dir(path).is_ok_and(|dir| self.add(path, dir.as_fd(), stat))
        });
        if !is_watched && !is_git_path(path) {
            self.unwatched.seen(path);
        }
        is_watched
    }

    pub(super) fn moved(&self, dir: FileId, path: &Path) {
        if let Some(watch) = &self.watch {
            watch.moved(dir, path);
        }
    }
}

impl View {
    /// Acts on outside changes as they come, until the view is closed.
    pub fn keep_watching(&self) {
        let Some(stop) = &self.outside.stop else { return };
        loop {
            let mut waited = vec![PollFd::new(stop, PollFlags::IN)];
            waited.extend(self.outside.watch.iter().map(|watch| PollFd::new(watch, PollFlags::IN)));
            let pause = self.outside.is_partial().then_some(&IDLE_POLL);
            if rustix::event::poll(&mut waited, pause).is_ok() && !waited[0].revents().is_empty() {
                return;
            }
            std::thread::sleep(BATCH);
            self.catch_up();
        }
    }

    /// Ends [`Self::keep_watching`] and [`Self::keep_recording`], and finishes their work.
    pub fn close(&self) {
        if let Some(stop) = &self.outside.stop {
            let _ = rustix::io::write(stop, &1u64.to_ne_bytes());
        }
        self.finish_recording();
    }

    /// Acts on every change that has been reported so far. The caller holds no lock.
    pub(super) fn catch_up(&self) {
        if let Some(watch) = &self.outside.watch {
            let mut buffer = self.outside.buffer.lock();
            self.retry_unread(false);
            // Bounded, so that a storm cannot hold a request for ever. The queue is never longer than this.
            for _ in 0..32 {
                let Some((events, more)) = watch.take(&mut buffer) else { break };
                for event in events {
                    match event {
                        Event::Overflow => self.doubt_everything(),
                        // A node that has gone meanwhile needs nothing.
                        Event::Change(change) => drop(self.apply_change(&change)),
                    }
                }
                if !more {
                    break;
                }
            }
        }
        if self.outside.is_partial() {
            self.poll(None);
        }
    }

    /// Acts on a change that veilfs itself has made in the shadow repository.
    pub fn shadow_changed(&self, path: &Path) {
        let nodes = self.nodes.lock();
        // The kernel has cached nothing below the first name on the way that it does not know.
        let (mut dir, mut dir_path) = (ROOT, PathBuf::new());
        for name in path {
            let known_dir =
                nodes.child(dir, name).filter(|&id| nodes.get(id).is_ok_and(|it| it.kind == FileType::Directory));
            match known_dir.filter(|_| dir_path.join(name) != path) {
                Some(below) => (dir, dir_path) = (below, dir_path.join(name)),
                None => {
                    let Ok(file) = nodes.get(dir).map(|node| node.file) else { return };
                    drop(nodes);
                    return drop(self.apply_change(&Change::own(file, dir_path, name, known_dir.is_some())));
                }
            }
        }
    }

    fn apply_change(&self, change: &Change) -> Answer<()> {
        let nodes = self.nodes.lock();
        let dir = Some(nodes.id_of(change.dir))
            .filter(|&id| nodes.get(id).is_ok_and(|node| node.kind == FileType::Directory));
        let layer = dir.and_then(|id| nodes.get(id).ok()).map(|node| node.layer);
        // In the project, the watch knows a directory's path best, since the node table may be behind an outside move.
        // In the state it does not follow moves at all.
        let dir_path = dir
            .filter(|_| matches!(layer, Some(Layer::Git | Layer::PrivateDir)))
            .and_then(|id| nodes.path(id).ok())
            .unwrap_or_else(|| change.dir_path.clone());
        drop(nodes);
        let Some(name) = &change.name else {
            if let Some(dir) = dir {
                self.notify(Notice::Content(dir));
            }
            return Ok(());
        };

        let path = dir_path.join(name);
        let renamed = change.appeared() || change.vanished();
        if change.is_dir() && change.appeared() && !is_git_path(&path) && layer != Some(Layer::PrivateDir) {
            self.survey(&path);
        }
        if renamed || change.written() {
            self.builds.sources.note_outside_write();
        } else if self.masker.tree().stat(&path).is_ok_and(|stat| self.builds.sources.was_redated(&stat)) {
            return Ok(());
        }
        let _relinking = self.relinking.lock();
        // Resolving a protected file also learns its values, and protects it under its other names.
        let protected = &self.masker.protected;
        let now = self.resolve(&path).inspect_err(|fault| protected.sources.failed(&path, fault.errno()));
        let now = now.unwrap_or(Resolved::Absent);
        let entry = if let Resolved::Entry(entry) = &now { Some(entry) } else { None };
        if let Some(entry) = entry.filter(|entry| entry.layer == Layer::Project) {
            self.masker.known.learn(protected.note_settings(&path, &entry.stat, &entry.verdict));
        }
        if entry.is_none_or(|entry| entry.layer == Layer::Private) && !matches!(now, Resolved::Absent) {
            self.withdraw(&path);
        }

        let mut naming = match dir.zip(entry) {
            Some((dir, entry)) => self.begin_naming(dir, name, &path, entry),
            None => self.nodes.lock().into(),
        };
        let (nodes, has_left) = (&mut naming.nodes, naming.has_left);
        let named = dir.and_then(|dir| nodes.child(dir, name));
        let current = entry.and_then(|entry| match entry.layer {
            Layer::Private => named.filter(|&id| nodes.get(id).is_ok_and(|node| node.layer == Layer::Private)),
            _ => Some(nodes.id_of(entry.stat.id)).filter(|&id| nodes.get(id).is_ok_and(|node| node.is(&entry.stat))),
        });
        if let (Some(id), Some(entry)) = (current, entry) {
            if let Some(content) =
                nodes.get(id)?.content.as_ref().filter(|_| change.written() && entry.layer != Layer::Private)
            {
                content.doubted.store(true, Ordering::Release);
            }
            let has_arrived = named != current && !has_left && nodes.is_same_file(id, &entry.stat, false);
            if let Some(dir) = dir.filter(|_| has_arrived) {
                nodes.link(id, dir, name, !entry.stat.is_dir() && entry.stat.nlink > 1);
            }
            self.notify(if change.written() || renamed { Notice::Content(id) } else { Notice::Attrs(id) });
        }
        let Some(parent) = dir else { return Ok(()) };
        let gone = named.filter(|_| named != current);
        if let Some(node) = gone {
            if nodes.child(parent, name) == gone {
                nodes.unlink(parent, name);
            }
            self.notify(if change.is_dir() {
                Notice::Attrs(node)
            } else {
                Notice::Gone { parent, name: name.clone(), node }
            });
        }
        drop(naming);
        if renamed || gone.is_some() {
            self.notify(Notice::Name { parent, name: name.clone() });
            self.notify(Notice::Content(parent));
        }
        if layer == Some(Layer::Project) {
            self.replay(change, parent, &path, &now);
        }
        Ok(())
    }

    /// Tells watchers inside the view of a change to something that they can see.
    fn replay(&self, change: &Change, parent: NodeId, path: &Path, now: &Resolved) {
        let replay = |what, kind| self.notify(Notice::Replay(Replay { path: path.to_owned(), parent, what, kind }));
        match now {
            Resolved::Hidden(..) => {}
            Resolved::Absent => {
                let was_visible = self.masker.protected.verdict(path, change.is_dir()).cover != Cover::Hidden
                    && !is_git_path(path)
                    && !(change.is_dir() && self.builds.private.rule(path, None).is_some());
                if change.vanished() && was_visible {
                    replay(
                        Happened::Removed,
                        if change.is_dir() { FileType::Directory } else { FileType::RegularFile },
                    );
                }
            }
            Resolved::Entry(entry) if matches!(entry.layer, Layer::Git | Layer::PrivateDir) || entry.has_copy => {}
            Resolved::Entry(entry) => {
                let kind = entry.stat.kind();
                let has_news = kind == FileType::RegularFile && (entry.layer == Layer::Project || entry.stat.size > 0);
                if change.appeared() {
                    replay(Happened::Created, kind);
                }
                if has_news && (change.written() || change.appeared()) {
                    replay(Happened::Written, kind);
                } else if entry.layer == Layer::Project && !change.appeared() {
                    replay(Happened::Touched, kind);
                }
            }
        }
    }

    /// The real file at `path` is protected. If the kernel knows it as an ordinary file, by another name, that ends.
    fn withdraw(&self, path: &Path) {
        let Ok(stat) = self.masker.tree().stat(path) else { return };
        let stat =
            if stat.kind() == FileType::Symlink { self.masker.protected.target_of(path).unwrap_or(stat) } else { stat };
        let nodes = self.nodes.lock();
        let id = nodes.id_of(stat.id);
        if nodes.get(id).is_ok_and(|node| node.layer == Layer::Project && node.is(&stat)) {
            self.notify(Notice::Content(id));
            for (parent, name) in nodes.links(id) {
                self.notify(Notice::Name { parent, name });
                self.notify(Notice::Content(parent));
            }
        }
    }

    pub(super) fn survey(&self, start: &Path) {
        self.masker.survey(start, &|path, dir, stat| self.outside.add_listed(path, dir, stat));
    }

    /// Events were lost, or the policy is another: anything may have changed.
    pub(super) fn doubt_everything(&self) {
        self.survey(Path::new(""));
        let nodes = self.nodes.lock();
        let (ids, names) = (nodes.ids(), nodes.names());
        let dirs: Vec<_> = ids
            .iter()
            .filter_map(|&id| {
                Some((
                    id,
                    nodes.get(id).ok().filter(|node| node.kind == FileType::Directory)?.layer,
                    nodes.path(id).ok()?,
                ))
            })
            .collect();
        drop(nodes);
        let name = |parent, name: &OsStr| self.notify(Notice::Name { parent, name: name.to_owned() });
        names.iter().for_each(|(parent, known)| name(*parent, known));
        // The kernel may remember any name that exists now as absent.
        for (id, layer, path) in dirs {
            let entries = self.tree(layer).open_dir(&path).and_then(backing::list).unwrap_or_default();
            entries
                .iter()
                .filter(|entry| self.nodes.lock().child(id, &entry.name).is_none())
                .for_each(|entry| name(id, &entry.name));
        }
        ids.into_iter().for_each(|id| self.notify(Notice::Content(id)));
    }

    /// The known values have changed. A file is checked when it is next opened, so only open ones need telling.
    pub fn rules_changed(&self) {
        let open: Vec<NodeId> = self.handles.lock().values().map(|handle| handle.node).collect();
        open.into_iter().for_each(|id| self.notify(Notice::Content(id)));
    }
}
