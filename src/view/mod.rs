//! The filesystem's rules, with no knowledge of FUSE, so that they can be tested with no mount.

mod attrs;
mod changes;
mod files;
mod listing;
mod locks;
mod names;
mod nodes;
pub(crate) mod private;
mod rename;
mod resolve;
mod settle;
mod subtree;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use rustix::fs::FileType;

use crate::audit::{Action, Event, Log};
use crate::backing::{Errno, Io, Stat, Tree};
use crate::error::{Context, Result};
use crate::mask::Masker;
use crate::project::Project;
use crate::text::shown;
pub(crate) use attrs::{Changes, Time};
pub(crate) use files::Opened;
pub(crate) use locks::{Lock, LockKind};
pub(crate) use names::New;
pub(crate) use nodes::ROOT;
use nodes::{Layer, Nodes};
pub(crate) use resolve::Lookup;

/// How long the kernel may cache what is watched for changes, and what is not.
const WATCHED_TTL: Duration = Duration::from_secs(24 * 60 * 60);
const UNWATCHED_TTL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub read_only: bool,
    /// Show every file as the daemon's own, for a user namespace that maps no other id.
    pub own_ids: bool,
    pub git: Git,
}

/// Which `.git` directories are served from the overlay. A real one never is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Git {
    #[default]
    All,
    ReadOnly,
    /// Those in subdirectories, which are the agent's own.
    Nested,
    None,
}

/// The process that makes a request.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    /// Whether the call may take long. If not, it may fail with [`crate::mask::SLOW`].
    pub patient: bool,
}

/// A file as the view shows it.
#[derive(Clone, Copy)]
pub(crate) struct Attr {
    pub node: u64,
    pub generation: u32,
    pub stat: Stat,
    pub ttl: Duration,
}

/// Something that the kernel has cached and must drop, or a change that watchers inside the view should hear of.
pub(crate) enum Notice {
    Attrs(u64),
    /// Attributes and pages, or a directory's listing.
    Content(u64),
    Name {
        parent: u64,
        name: OsString,
    },
    /// A name that no longer leads to `node`.
    Gone {
        parent: u64,
        name: OsString,
        node: u64,
    },
    Echo(Echo),
}

/// An outside change to a visible path.
#[derive(Clone, PartialEq)]
pub(crate) struct Echo {
    pub path: PathBuf,
    pub parent: u64,
    pub what: Happened,
    pub kind: FileType,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Happened {
    Created,
    Written,
    Touched,
    Removed,
}

/// Whatever caches the view.
pub(crate) trait Cache: Send + Sync {
    /// Drops a node's attributes before returning. Safe while a request is being handled.
    fn drop_attrs(&self, node: u64);
    /// Takes a node's whole content, and tells whether that worked. It would wait for ever for a read of that node.
    fn fill(&self, node: u64, content: &[u8]) -> bool;
    /// Acts on `notice` later, from a thread that holds no lock.
    fn notify(&self, notice: Notice);
}

pub(crate) struct View {
    masker: Arc<Masker>,
    overlay: Tree,
    log: Log,
    options: Options,
    /// The daemon's own ids.
    owner: (u32, u32),
    /// Held for writing while a rename makes paths untrue. Taken after a file's content lock, before `nodes`.
    paths: RwLock<()>,
    nodes: Mutex<Nodes>,
    handles: Mutex<FxHashMap<u64, Arc<files::Handle>>>,
    next_handle: AtomicU64,
    listings: listing::Listings,
    locks: locks::Locks,
    outside: changes::Outside,
    unsettled: settle::Unsettled,
    cache: OnceLock<Box<dyn Cache>>,
    on_git_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl View {
    pub fn new(
        project: &Project,
        masker: Arc<Masker>,
        log: Log,
        outside: changes::Outside,
        options: Options,
    ) -> Result<Self> {
        let overlay = project.state.overlay()?;
        let root = masker.tree().stat(Path::new("")).context(|| format!("cannot read {}", shown(&project.root)))?;
        Ok(Self {
            overlay: Tree::at(&overlay).context(|| format!("cannot open {}", shown(&overlay)))?,
            nodes: Mutex::new(Nodes::new(&root, outside.covers(&root))),
            masker,
            log,
            options,
            owner: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            paths: RwLock::default(),
            handles: Mutex::default(),
            next_handle: AtomicU64::new(1),
            listings: listing::Listings::default(),
            locks: locks::Locks::default(),
            outside,
            unsettled: settle::Unsettled::default(),
            cache: OnceLock::new(),
            on_git_change: OnceLock::new(),
        })
    }

    pub fn set_cache(&self, cache: impl Cache + 'static) {
        let _ = self.cache.set(Box::new(cache));
    }

    /// Sets what is called, without blocking, when the agent has changed something below a `.git`.
    pub fn on_git_change(&self, call: impl Fn() + Send + Sync + 'static) {
        let _ = self.on_git_change.set(Box::new(call));
    }

    fn tree(&self, layer: Layer) -> &Tree {
        if layer == Layer::Project { self.masker.tree() } else { &self.overlay }
    }

    fn notify(&self, notice: Notice) {
        if let Some(cache) = self.cache.get() {
            cache.notify(notice);
        }
    }

    fn drop_attrs(&self, node: u64) {
        if let Some(cache) = self.cache.get() {
            cache.drop_attrs(node);
        }
    }

    fn changed_in(&self, layer: Layer) {
        if let (Layer::Git, Some(call)) = (layer, self.on_git_change.get()) {
            call();
        }
    }

    fn request<'a>(&'a self, caller: &'a Caller, op: &'static str) -> Request<'a> {
        Request { view: self, caller, op }
    }
}

pub(crate) use changes::Outside;

/// One operation by one caller, as the audit log will name it.
#[derive(Clone, Copy)]
struct Request<'a> {
    view: &'a View,
    caller: &'a Caller,
    op: &'static str,
}

impl Request<'_> {
    fn record(&self, action: Action, path: &Path, rule: &str) {
        let Caller { pid, uid, .. } = *self.caller;
        self.view.log.record(Event { action, op: self.op, path, rule, pid, uid, command: None });
    }

    /// Logs a refusal, and returns its errno.
    fn refuse(&self, path: &Path, rule: &str, errno: Errno) -> Errno {
        self.record(Action::Refused, path, rule);
        errno
    }

    /// Refuses a change in a read-only view, or to a read-only path.
    fn may_change(&self, path: &Path, layer: Layer, verdict: &crate::policy::paths::Verdict, errno: Errno) -> Io<()> {
        let options = &self.view.options;
        match &verdict.read_only {
            _ if options.read_only => Err(self.refuse(path, "read-only view", Errno::ROFS)),
            _ if layer == Layer::Git && options.git == Git::ReadOnly => Err(self.refuse(path, ".git", Errno::ROFS)),
            Some(rule) => Err(self.refuse(path, &rule.pattern, errno)),
            None => Ok(()),
        }
    }
}
