//! The private directories that a sandbox mounts over the view, so that work in them sends no request.
//!
//! Nothing in a private directory is masked or logged, so the agent may as well reach it directly. A mount point cannot
//! be removed or renamed, though. The sandbox therefore asks for the mount to be ended just before such a call, and the
//! view serves the directory again from then on.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{FileType, StatVfsMountFlags};

use super::View;
use super::cache::Notice;
use super::nodes::Layer;
use super::request::Caller;
use super::resolve::Resolved;
use crate::backing::{self, Errno, FileId};
use crate::fault::Wait;
use crate::mask::FileMask;

/// Each mount adds to the start of a run. So only the topmost directories get one, and only so many are looked at.
const MOST_MOUNTS: usize = 32;
const MOST_LISTED: usize = 64;

pub(crate) struct NativeDir {
    pub project: PathBuf,
    /// Its path in the project, and where it is kept in the state.
    pub path: PathBuf,
    pub kept_at: PathBuf,
    pub file: FileId,
    view: Weak<View>,
}

impl View {
    /// Chooses the directories to mount. Call it before the view is served.
    pub fn native_dirs(self: &Arc<Self>, project: &Path) -> Vec<NativeDir> {
        let own = &self.builds.private_tree;
        // A program that the agent builds must be able to run.
        let runs_programs = rustix::fs::fstatvfs(own).is_ok_and(|fs| !fs.f_flag.contains(StatVfsMountFlags::NOEXEC));
        if self.options.read_only || !runs_programs {
            return Vec::new();
        }
        self.builds.private.provide_build_dirs();
        let (mut found, mut mirrors) = (Vec::new(), VecDeque::from([PathBuf::new()]));
        for _ in 0..MOST_LISTED {
            let Some(mirror) = mirrors.pop_front() else { break };
            let entries = own.open_dir(&mirror).and_then(backing::list).unwrap_or_default();
            for entry in entries.into_iter().filter(|entry| entry.kind == FileType::Directory) {
                let path = mirror.join(entry.name);
                match self.resolve(&path) {
                    Ok(Resolved::Entry(entry)) if entry.layer == Layer::PrivateDir => {
                        let (kept_at, view) = (self.builds.private_at.join(&path), Arc::downgrade(self));
                        found.push(NativeDir { project: project.into(), path, kept_at, file: entry.stat.id, view });
                    }
                    Ok(Resolved::Entry(entry)) if entry.stat.is_dir() => mirrors.push_back(path),
                    _ => {}
                }
            }
        }
        found.truncate(MOST_MOUNTS);
        *self.mounted_over.lock() = found.iter().map(|dir| dir.path.clone()).collect();
        found
    }

    /// Whether `path` lies under a native mount. It is not watched then, since each write there would raise an event.
    pub(super) fn is_mounted_over(&self, path: &Path) -> bool {
        self.mounted_over.lock().iter().any(|dir| path.starts_with(dir))
    }
}

impl NativeDir {
    /// The errno with which the view refuses to let the thread `pid` move the project's `path` in here, if it does.
    pub fn refusal(&self, pid: u32, path: &Path) -> Option<Errno> {
        let view = self.view.upgrade()?;
        let caller = Caller { pid, uid: view.owner.0, gid: view.owner.1, wait: Wait::AsNeeded };
        let (request, mut mask) = (view.request(&caller, "rename"), FileMask::default());
        let checked = view.existing(request, path).and_then(|(entry, _)| {
            view.save_values(request, path, &entry, &mut mask)?;
            view.check_may_be_copied(request, path, &entry, &mask)
        });
        checked.err().map(|fault| fault.errno())
    }

    /// Ends the mount before it returns. The kernel does that when it is told that the name under it is no longer valid.
    pub fn unmount(&self) {
        let Some(view) = self.view.upgrade() else { return };
        view.mounted_over.lock().retain(|dir| *dir != self.path);
        let nodes = view.nodes.lock();
        let id = nodes.id_of(self.file);
        nodes.links(id).into_iter().for_each(|(parent, name)| view.notify(Notice::Invalid { parent, name }));
        drop(nodes);
        view.notify(Notice::Content(id));
        view.cache.get().inspect(|cache| cache.wait());
    }
}
