//! The filesystem's rules. Nothing here knows FUSE, so the rules can be tested with no mount.
//!
//! The kernel names files by [`NodeId`]. [`nodes`] turns an id into a path, and [`resolve`] decides what the view has at
//! that path: the real file, a private copy, a file in a private directory, a file of the shadow repository, or nothing.
//! The other files each serve one group of operations. [`outside`] keeps the kernel's caches true when other processes
//! change the project.
//!
//! # Lock order
//!
//! A thread that holds one of these locks takes only later ones.
//!
//! 1. The buffer of outside events, while they are acted on.
//! 2. A file's mask. A rename takes two, which is safe because the kernel has locked both files.
//! 3. A claim on a path ([`claims`]). A request has one at a time.
//! 4. A file's edit lock in the store, which other processes take too.
//! 5. `relinking`.
//! 6. The tables in memory: claims, handles, nodes, known values and the store's contents, in this order.
//!
//! The locks of [`crate::builds`] come between 5 and 6. Under them a mask is only tried, never waited for.
//!
//! A scan or a walk can take long, so it runs only under 2 to 4, which each cover one file or one subtree. A request that
//! meets one of those fails with `Fault::WouldBlock`, and is made again on a thread of its own. The exception is the
//! walk of a directory that has arrived from outside: every open waits for it, since it may bring known values.

mod ahead;
mod attrs;
mod cache;
mod claims;
mod files;
mod git;
mod ids;
mod listing;
mod locks;
mod names;
mod native;
mod nodes;
mod outputs;
mod outside;
mod policy;
pub(crate) mod private;
mod private_dirs;
mod rename;
mod request;
mod resolve;
mod subtree;
#[cfg(test)]
mod tests;
mod unwatched;
mod withheld;
mod written;
mod xattrs;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::audit::Log;
use crate::backing::Tree;
use crate::builds::Builds;
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::project::Project;
use crate::text::shown;
pub(crate) use attrs::{Changes, Time};
pub(crate) use cache::{Cache, Happened, Notice, Replay};
pub(crate) use files::{Opened, SetIds};
pub(crate) use git::Repositories;
pub(crate) use ids::{HandleId, LockOwner, NodeId};
pub(crate) use locks::{Lock, LockKind};
pub(crate) use names::New;
pub(crate) use native::NativeDir;
use nodes::{Layer, Nodes};
pub(crate) use outside::Outside;
pub(crate) use request::Caller;
pub(crate) use resolve::{Attr, Lookup};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub read_only: bool,
    /// Show every file as the daemon's own, for a user namespace that maps no other id.
    pub own_ids: bool,
    pub git: Git,
    /// For a task's view, the name under which that task keeps its own private directories.
    pub task: Option<String>,
}

/// Which `.git` directories are served from the overlay. A real one never is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Git {
    #[default]
    All,
    ReadOnly,
    None,
}

pub(crate) struct View {
    masker: Arc<Masker>,
    /// The directory in the state that holds private copies and `.git` directories, at their paths in the project.
    overlay: Tree,
    builds: Builds,
    state_dir: PathBuf,
    log: Log,
    options: Options,
    /// The daemon's own user and group.
    owner: (u32, u32),
    claims: claims::Claims,
    /// Held for the moment in which a name changes both on disk and in `nodes`, so that an outside event which is acted
    /// on meanwhile cannot undo the change in `nodes`.
    relinking: Mutex<()>,
    nodes: Mutex<Nodes>,
    handles: Mutex<FxHashMap<HandleId, Arc<files::Handle>>>,
    next_handle: AtomicU64,
    listings: listing::Listings,
    /// The emptied files in the baseline that the agent has removed, and has not written again.
    set_aside: Mutex<FxHashSet<PathBuf>>,
    /// The private directories that a sandbox has mounted natively.
    mounted_over: Mutex<Vec<PathBuf>>,
    locks: locks::Locks,
    outside: Outside,
    written: written::Written,
    xattr_readings: xattrs::Readings,
    cache: OnceLock<Box<dyn Cache>>,
    repositories: OnceLock<Arc<dyn Repositories>>,
}

impl View {
    pub fn new(project: &Project, masker: Arc<Masker>, log: Log, outside: Outside, options: Options) -> Result<Self> {
        let overlay = project.state.overlay()?;
        let root = masker.tree().stat(Path::new("")).context(|| format!("cannot read {}", shown(&project.root)))?;
        let user = options.task.as_deref().unwrap_or(if masker.masks() { "agent" } else { "unmasked" });
        Ok(Self {
            builds: Builds::open(project, user, options.read_only)?,
            state_dir: project.state.dir().to_owned(),
            overlay: Tree::at(&overlay).context(|| format!("cannot open {}", shown(&overlay)))?,
            nodes: Mutex::new(Nodes::new(&root, outside.covers(&root))),
            masker,
            log,
            options,
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            claims: claims::Claims::default(),
            set_aside: Mutex::default(),
            mounted_over: Mutex::default(),
            relinking: Mutex::default(),
            handles: Mutex::default(),
            next_handle: AtomicU64::new(1),
            listings: listing::Listings::default(),
            locks: locks::Locks::default(),
            outside,
            written: written::Written::default(),
            xattr_readings: xattrs::Readings::default(),
            cache: OnceLock::new(),
            repositories: OnceLock::new(),
        })
    }

    pub fn set_cache(&self, cache: impl Cache + 'static) {
        let _ = self.cache.set(Box::new(cache));
    }

    pub fn set_repositories(&self, repositories: Arc<dyn Repositories>) {
        let _ = self.repositories.set(repositories);
    }

    fn tree(&self, layer: Layer) -> &Tree {
        match layer {
            Layer::Project => self.masker.tree(),
            Layer::Private | Layer::Git => &self.overlay,
            Layer::PrivateDir => &self.builds.private_tree,
        }
    }

    fn notify(&self, notice: Notice) {
        if let Some(cache) = self.cache.get() {
            cache.notify(notice);
        }
    }

    fn drop_attrs(&self, node: NodeId) {
        if let Some(cache) = self.cache.get() {
            cache.drop_attrs(node);
        }
    }

    fn changed_in(&self, layer: Layer) {
        if let (Layer::Git, Some(repositories)) = (layer, self.repositories.get()) {
            repositories.changed();
        }
    }
}
