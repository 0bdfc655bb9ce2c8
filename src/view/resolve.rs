//! What the view has at a path, and the real file behind a node.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::MutexGuard;
use rustix::fs::FileType;

use super::View;
use super::cache::{UNWATCHED_TTL, WATCHED_TTL, name_ttl};
use super::claims::{Claim, Purpose};
use super::ids::NodeId;
use super::nodes::{Layer, Nodes, Remains};
use super::request::Caller;
use crate::backing::{self, Errno, Stat, present};
use crate::builds::Origin;
use crate::fault::{Answer, Fault, Wait};
use crate::mask::is_git_path;
use crate::policy::paths::{Cover, Verdict};
use crate::text::shown_bytes;

/// The locked node table, while an entry gets its name.
pub(super) struct Naming<'a> {
    pub nodes: MutexGuard<'a, Nodes>,
    /// The name no longer leads to the entry's file.
    pub has_left: bool,
    /// It is closed after the lock has been released, since that may delete the file.
    _held: Option<OwnedFd>,
}

impl<'a> From<MutexGuard<'a, Nodes>> for Naming<'a> {
    fn from(nodes: MutexGuard<'a, Nodes>) -> Self {
        Self { nodes, has_left: false, _held: None }
    }
}

/// A file as the view shows it.
#[derive(Clone, Copy)]
pub(crate) struct Attr {
    pub node: NodeId,
    pub generation: u32,
    pub stat: Stat,
    /// How long the kernel may cache this.
    pub ttl: Duration,
}

pub(crate) enum Lookup {
    Found(Attr),
    /// Nothing is there, and the kernel may remember that for so long.
    Absent(Duration),
}

pub(super) enum Resolved {
    Absent,
    /// This rule hides the path, whether or not anything is there.
    Hidden(String),
    Entry(Entry),
}

pub(super) struct Entry {
    pub layer: Layer,
    /// The attributes that the view shows.
    pub stat: Stat,
    pub verdict: Verdict,
    /// For an emptied file: which of the real file and the private copy exist.
    pub has_real: bool,
    pub has_copy: bool,
}

impl Entry {
    pub fn new(layer: Layer, stat: Stat, verdict: Verdict) -> Self {
        Self { layer, stat, verdict, has_real: layer == Layer::Project, has_copy: layer == Layer::Private }
    }
}

/// A node's real file, by a descriptor that may be path-only.
pub(super) struct Target {
    pub path: PathBuf,
    pub layer: Layer,
    pub fd: OwnedFd,
    pub stat: Stat,
}

impl View {
    pub(super) fn resolve(&self, path: &Path) -> Answer<Resolved> {
        let real = if is_git_path(path) { None } else { present(self.masker.tree().stat(path))? };
        self.resolve_known(path, real)
    }

    /// `real` is what the project has at `path`, unless the path is a git one.
    pub(super) fn resolve_known(&self, path: &Path, real: Option<Stat>) -> Answer<Resolved> {
        let protected = &self.masker.protected;
        if let Some(resolved) = self.resolve_private(path, real.as_ref())? {
            // The values of a protected file in the real directory must still be masked everywhere else.
            real.inspect(|stat| self.masker.known.learn(protected.note(path, stat, &protected.verdict_of(path, stat))));
            return Ok(resolved);
        }
        if is_git_path(path) {
            return self.resolve_git(path);
        }
        let verdict =
            real.as_ref().map_or_else(|| protected.verdict(path, false), |stat| protected.verdict_of(path, stat));
        if let Some(stat) = &real {
            self.masker.known.learn(protected.note(path, stat, &verdict));
        }
        Ok(match (verdict.cover, real) {
            (Cover::Hidden, _) => Resolved::Hidden(verdict.pattern().to_owned()),
            (Cover::Visible, Some(stat)) => Resolved::Entry(Entry::new(Layer::Project, stat, verdict)),
            (Cover::Visible, None) => Resolved::Absent,
            (Cover::Emptied, _) => {
                let copy = present(self.overlay.stat(path))?.filter(Stat::is_file);
                if copy.is_some() {
                    self.set_aside.lock().remove(path);
                }
                let real = real.filter(|_| !self.set_aside.lock().contains(path));
                let Some(stat) = copy.or_else(|| real.map(|real| self.as_emptied(path, real))) else {
                    return Ok(Resolved::Absent);
                };
                Resolved::Entry(Entry {
                    layer: Layer::Private,
                    stat,
                    verdict,
                    has_real: real.is_some(),
                    has_copy: copy.is_some(),
                })
            }
        })
    }

    /// The attributes of an emptied file that has no private copy. A link or a pipe shows as a plain file too.
    fn as_emptied(&self, path: &Path, real: Stat) -> Stat {
        let size = if self.shows_content(path, &real) { real.size } else { 0 };
        let permissions = if real.kind() == FileType::Symlink { 0o600 } else { real.permissions() };
        Stat { mode: libc::S_IFREG | permissions, nlink: 1, rdev: 0, size, blocks: size.div_ceil(512), ..real }
    }

    pub fn lookup(&self, caller: &Caller, parent: NodeId, name: &OsStr) -> Answer<Lookup> {
        self.wait_if_git(caller, parent)?;
        let claim = self.claim_name(caller.wait, parent, name)?;
        let [path] = &claim.paths;
        let is_racing = self.nodes.lock().is_racing() && !is_git_path(path);
        let held = is_racing.then(|| self.masker.tree().locate(path).ok()).flatten();
        let resolved = match &held {
            Some(fd) => self.resolve_known(path, Some(Stat::of(fd)?))?,
            None => self.resolve(path)?,
        };
        match resolved {
            Resolved::Entry(entry) => {
                let mut attr = self.enter(parent, name, path, &entry)?;
                if let Some(fd) = held.filter(|_| entry.layer == Layer::Project && !entry.stat.is_dir()) {
                    self.nodes.lock().hold(attr.node, Remains { fd, path: Some(path.clone()) });
                    attr.ttl = Duration::ZERO;
                }
                Ok(Lookup::Found(attr))
            }
            // The kernel never caches a failure, so each attempt reaches the log.
            Resolved::Hidden(rule) => {
                if !is_git_path(path) {
                    self.note_source(caller, path, Origin::Covered);
                }
                Err(self.request(caller, "lookup").hide(path, &rule))
            }
            Resolved::Absent => {
                // Another mount can make a private copy, a private directory or a `.git` with no event in this directory.
                let in_overlay = name == ".git"
                    || self.masker.protected.verdict(path, false).cover == Cover::Emptied
                    || (!self.builds.private.holds(path) && self.builds.private.rule(path, None).is_some());
                let watched = self.nodes.lock().get(parent)?.watched;
                Ok(Lookup::Absent(name_ttl(path, if watched && !in_overlay { WATCHED_TTL } else { UNWATCHED_TTL })))
            }
        }
    }

    /// A lookup that the audit log does not hear of. A hidden path is absent.
    pub fn peek(&self, caller: &Caller, parent: NodeId, name: &OsStr) -> Answer<Option<Attr>> {
        self.wait_if_git(caller, parent)?;
        let claim = self.claim_name(caller.wait, parent, name)?;
        let Resolved::Entry(entry) = self.resolve(&claim.paths[0])? else { return Ok(None) };
        self.enter(parent, name, &claim.paths[0], &entry).map(Some)
    }

    pub(super) fn claim_name(&self, wait: Wait, parent: NodeId, name: &OsStr) -> Answer<Claim<'_, 1>> {
        self.claims.take(Purpose::Use, wait, || Ok([self.path_in(parent, name)?]))
    }

    /// A node with no name cannot be moved, so the root's path stands in for it.
    pub(super) fn claim_node(&self, wait: Wait, id: NodeId) -> Answer<Claim<'_, 1>> {
        self.claims.take(Purpose::Use, wait, || Ok([self.nodes.lock().path(id).unwrap_or_default()]))
    }

    /// The path of a node, or of `name` in it, for a message. A secret in the path is masked.
    pub fn describe(&self, id: NodeId, name: Option<&OsStr>) -> String {
        let mut path = self.nodes.lock().path(id).unwrap_or_else(|_| "(a file with no name)".into());
        path.extend(name);
        shown_bytes(&self.masker.known.engine().mask(Path::new(".").join(path).as_os_str().as_bytes()))
    }

    pub(super) fn path_in(&self, parent: NodeId, name: &OsStr) -> Answer<PathBuf> {
        let mut path = self.nodes.lock().path(parent)?;
        path.push(name);
        Ok(path)
    }

    /// Locks the node table in order to give `entry` its name.
    ///
    /// Since `entry` was found, its file may have been deleted and its inode number given to a file that the agent has
    /// open. That node must not get this name, or writes to it would restore the values of the wrong path. So before a
    /// node changes its name, the file is found once more and held, which keeps its number from being used again.
    pub(super) fn begin_naming(&self, parent: NodeId, name: &OsStr, path: &Path, entry: &Entry) -> Naming<'_> {
        let nodes = self.nodes.lock();
        if entry.layer == Layer::Private || !nodes.has_elsewhere(parent, name, &entry.stat) {
            return nodes.into();
        }
        drop(nodes);
        let is_it = |fd: &OwnedFd| Stat::of(fd).is_ok_and(|now| now.id == entry.stat.id);
        let held = self.tree(entry.layer).locate(path).ok().filter(is_it);
        Naming { nodes: self.nodes.lock(), has_left: held.is_none(), _held: held }
    }

    /// Hands `entry` to the kernel, which will forget it in time.
    pub(super) fn enter(&self, parent: NodeId, name: &OsStr, path: &Path, entry: &Entry) -> Answer<Attr> {
        // A directory is watched before the kernel can cache anything in it.
        let watched = entry.stat.is_dir()
            && !(entry.layer == Layer::PrivateDir && self.is_mounted_over(path))
            && self.outside.watch(self.tree(entry.layer), path, &entry.stat);
        let Naming { ref mut nodes, has_left, .. } = self.begin_naming(parent, name, path, entry);
        let id = nodes.intern(parent, name, &entry.stat, entry.layer, has_left);
        nodes.get_mut(id)?.watched = watched;
        let mut attr = self.attr(nodes, id, entry.stat, entry.has_copy)?;
        if entry.layer == Layer::PrivateDir && nodes.get(parent)?.layer == Layer::Project {
            // Nothing reports it when another mount removes this directory, or a rename above it ends its privacy.
            attr.ttl = UNWATCHED_TTL;
        }
        attr.ttl = name_ttl(path, attr.ttl);
        Ok(attr)
    }

    pub(super) fn attr(&self, nodes: &mut Nodes, id: NodeId, mut stat: Stat, is_copy: bool) -> Answer<Attr> {
        let ttl = match nodes.is_watched(id) {
            // `review` changes private copies, and the overlay's directories are not watched.
            _ if is_copy || nodes.is_held(id) => Duration::ZERO,
            true => WATCHED_TTL,
            false => UNWATCHED_TTL,
        };
        let node = nodes.get_mut(id)?;
        node.size_and_time = size_and_time(&stat);
        self.builds.sources.show(&mut stat);
        if self.options.own_ids {
            (stat.uid, stat.gid) = self.owner;
        }
        Ok(Attr { node: id, generation: node.generation, stat, ttl })
    }

    pub fn forget(&self, id: NodeId, count: u64) {
        let gone = self.nodes.lock().forget(id, count);
        drop(gone);
    }

    /// The emptied file that a private node stands for, if it still has a name.
    pub(super) fn private_entry(&self, id: NodeId) -> Answer<Option<(PathBuf, Entry)>> {
        let nodes = self.nodes.lock();
        let (Layer::Private, Ok(path)) = (nodes.get(id)?.layer, nodes.path(id)) else { return Ok(None) };
        drop(nodes);
        Ok(match self.resolve(&path)? {
            Resolved::Entry(entry) if entry.layer == Layer::Private => Some((path, entry)),
            _ => None,
        })
    }

    /// Finds a node's file: by a name, or else by a descriptor. `ESTALE` makes the kernel look its path up again.
    pub(super) fn target(&self, id: NodeId) -> Answer<Target> {
        let nodes = self.nodes.lock();
        let (layer, remains) = (nodes.get(id)?.layer, nodes.remains(id));
        let paths: Vec<PathBuf> = nodes.path(id).into_iter().chain(nodes.other_paths(id)).collect();
        drop(nodes);
        for path in paths {
            let Some(fd) = present(self.tree(layer).locate(&path))? else { continue };
            let stat = Stat::of(&fd)?;
            if layer == Layer::Private || self.nodes.lock().get(id)?.is(&stat) {
                return Ok(Target { path, layer, fd, stat });
            }
        }
        let replaced = || self.nodes.lock().lost_race();
        let open = self
            .handles
            .lock()
            .values()
            .filter(|handle| handle.node == id)
            .find_map(|handle| Some((handle.file()?, handle.path.clone())));
        let (fd, path) = match (open, remains) {
            (Some((file, path)), _) => (file.as_fd().try_clone_to_owned(), path),
            (None, Some(remains)) => (remains.fd.try_clone(), remains.path.clone().ok_or_else(replaced)?),
            (None, None) => return Err(replaced()),
        };
        let fd = fd.map_err(backing::errno)?;
        Ok(Target { path, layer, stat: Stat::of(&fd)?, fd })
    }

    /// The verdict for a file that the kernel already knows. It may have become protected since, by a new policy,
    /// or by a rename or a link made outside; then the node must not reach it.
    pub(super) fn verdict_now(&self, path: &Path, layer: Layer, stat: &Stat) -> Answer<Verdict> {
        match layer {
            Layer::Git => self.allows_git(path).then(Verdict::default),
            Layer::PrivateDir => Some(Verdict::default()),
            Layer::Private => Some(self.masker.protected.verdict(path, false)).filter(|it| it.cover != Cover::Hidden),
            Layer::Project => {
                Some(self.masker.protected.verdict_of(path, stat)).filter(|it| it.cover == Cover::Visible)
            }
        }
        .ok_or_else(|| Fault::new(Errno::STALE, "it has become protected"))
    }

    pub(super) fn is_scanned(&self, layer: Layer, verdict: &Verdict) -> bool {
        self.masker.masks() && matches!(layer, Layer::Project | Layer::Private) && verdict.unscanned.is_none()
    }
}

/// A hash of what the kernel must have right for reads to end in the right place.
pub(super) fn size_and_time(stat: &Stat) -> u32 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&stat.size.to_le_bytes(), stat.stamp().mtime as u64) as u32
}
