//! What the view tells the kernel, which caches its names, attributes and pages.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FileType;

use super::ids::NodeId;
use crate::container;

/// How long the kernel may cache what is watched for changes, and what is not.
pub(super) const WATCHED_TTL: Duration = Duration::from_secs(24 * 60 * 60);
pub(super) const UNWATCHED_TTL: Duration = Duration::from_millis(250);

/// How long the kernel may cache the name `path`, given the `usual` time. SQLite decides whether to recover a database by
/// whether its companions exist, so it must never get an old answer.
pub(super) fn name_ttl(path: &Path, usual: Duration) -> Duration {
    if container::database_of(path).is_some() { Duration::ZERO } else { usual }
}

/// Something that the kernel has cached and must drop, or a change that watchers inside the view should hear of.
pub(crate) enum Notice {
    Attrs(NodeId),
    /// Attributes and pages, or a directory's listing.
    Content(NodeId),
    Name {
        parent: NodeId,
        name: OsString,
    },
    /// A name that is dropped at once, together with whatever is mounted on it.
    Invalid {
        parent: NodeId,
        name: OsString,
    },
    /// A name that no longer leads to `node`.
    Gone {
        parent: NodeId,
        name: OsString,
        node: NodeId,
    },
    Replay(Replay),
}

/// An outside change to a visible path. It is made once more through the mount, so that inotify reports it there.
#[derive(Clone, PartialEq)]
pub(crate) struct Replay {
    pub path: PathBuf,
    pub parent: NodeId,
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

pub(crate) trait Cache: Send + Sync {
    /// Drops a node's attributes before returning. This is safe while a request is being handled.
    fn drop_attrs(&self, node: NodeId);
    /// Takes a node's whole content, and tells whether that worked. No read of that node may be under way, or this
    /// would wait for ever.
    fn fill(&self, node: NodeId, content: &[u8]) -> bool;
    /// Acts on `notice` later, from a thread that holds no lock.
    fn notify(&self, notice: Notice);
    /// Waits until every earlier notice has been acted on. The caller holds no lock, and is handling no request.
    fn wait(&self);
}
