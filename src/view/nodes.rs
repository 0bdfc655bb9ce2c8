//! The files that the kernel knows, and the names by which it knows them.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use rustix::fs::FileType;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::ids::{NodeId, ROOT};
use crate::backing::{Errno, FileId, Stat};
use crate::fault::{Answer, BRIEF, CALLER_CHECK, Fault, Wait, check_caller};
use crate::mask::FileMask;

/// Node ids are the real inode numbers, so that tools see what they see outside. These bits mark the others.
const OTHER_DEVICE: u64 = 1 << 63;
const PRIVATE: u64 = 3 << 61;

/// The most descriptors that are held for unlinked files.
const MAX_REMAINS: usize = 128;

/// The most descriptors that are held for files which the kernel has just looked up, and for how long after a race with
/// another process lookups get one.
const MAX_HELD: usize = 64;
const HELD_AFTER_RACE: Duration = Duration::from_secs(1);

/// Outside moves can leave the table with a cycle for a moment.
const MAX_DEPTH: usize = 1 << 14;

/// Where a node's content is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layer {
    Project,
    /// An emptied file: the agent's private copy, if it has one.
    Private,
    /// Below a `.git`, in the overlay.
    Git,
    /// A private directory, or something in one.
    PrivateDir,
}

/// A regular file's mask, shared by its handles.
#[derive(Default)]
pub(super) struct Content {
    pub mask: Mutex<FileMask>,
    /// Set, with no lock, when another process has written to the file.
    pub doubted: AtomicBool,
    /// As `doubted`, but it is never cleared.
    pub changed_outside: AtomicBool,
    /// Set before the first handle is given out. Until then the kernel has no page of the file, and waits for none.
    pub opened: AtomicBool,
    /// The last caller who was sent to look this file's name up again.
    pub turned_away: AtomicU32,
}

impl Content {
    pub fn lock(&self, wait: Wait) -> Answer<MutexGuard<'_, FileMask>> {
        let mut mask = loop {
            match self.mask.try_lock_for(if wait == Wait::Briefly { BRIEF } else { CALLER_CHECK }) {
                Some(mask) => break mask,
                None => wait.allow_slow_work().and_then(|()| check_caller())?,
            }
        };
        if self.doubted.swap(false, Ordering::AcqRel) {
            self.changed_outside.store(true, Ordering::Relaxed);
            mask.doubt_stamp();
        }
        Ok(mask)
    }
}

/// A file that has lost its last name while the kernel may still ask about it.
pub(super) struct Remains {
    pub fd: OwnedFd,
    /// Its last name, or `None` if it is no longer the node's file.
    pub path: Option<PathBuf>,
}

type Link = (NodeId, Box<OsStr>);

/// What few nodes have, kept apart to save memory.
#[derive(Default)]
struct Rare {
    links: Vec<Link>,
    remains: Option<Arc<Remains>>,
}

pub(super) struct Node {
    pub file: FileId,
    pub kind: FileType,
    pub layer: Layer,
    /// For a directory: changes in it are reported.
    pub watched: bool,
    pub generation: u32,
    /// A hash of the size and time that the kernel was last told.
    pub size_and_time: u32,
    pub content: Option<Arc<Content>>,
    /// How many handles have it open.
    pub handles: u32,
    /// It was last seen so soon after its birth that a later file could have the same birth time.
    is_newborn: bool,
    removed_inside: bool,
    lookups: u64,
    link: Option<Link>,
    rare: Option<Box<Rare>>,
}

impl Node {
    fn new(stat: &Stat, layer: Layer, generation: u32) -> Self {
        Self {
            file: stat.id,
            kind: stat.kind(),
            layer,
            watched: false,
            generation,
            size_and_time: 0,
            content: None,
            handles: 0,
            is_newborn: false,
            removed_inside: false,
            lookups: 0,
            link: None,
            rare: None,
        }
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.link.iter().chain(self.rare.iter().flat_map(|rare| &rare.links))
    }

    fn remains(&self) -> Option<Arc<Remains>> {
        self.rare.as_ref()?.remains.clone()
    }

    /// Whether `stat` is this node's file. The birth time is left out: overlayfs changes it on the first write.
    pub fn is(&self, stat: &Stat) -> bool {
        (self.file.dev, self.file.ino, self.kind) == (stat.id.dev, stat.id.ino, stat.kind())
    }
}

pub(super) struct Nodes {
    nodes: FxHashMap<NodeId, Box<Node>>,
    /// The node that each name leads to. The key is a hash of parent and name, which takes half the memory of the name.
    names: FxHashMap<u64, NodeId>,
    hasher: RandomState,
    root: FileId,
    /// The ids of files whose inode numbers the kernel still knows as those of earlier files.
    spare_ids: FxHashMap<(u64, u64), NodeId>,
    next_private: u64,
    next_generation: u32,
    remains: usize,
    /// When a request last found that another process had replaced its file.
    last_race: Option<Instant>,
    held: VecDeque<(NodeId, Arc<Remains>)>,
}

impl Nodes {
    pub fn new(root: &Stat, watched: bool) -> Self {
        let nodes = [(ROOT, Box::new(Node { watched, lookups: 1, ..Node::new(root, Layer::Project, 0) }))];
        Self {
            nodes: nodes.into_iter().collect(),
            names: FxHashMap::default(),
            hasher: RandomState::new(),
            root: root.id,
            spare_ids: FxHashMap::default(),
            next_private: PRIVATE,
            next_generation: 0,
            remains: 0,
            last_race: None,
            held: VecDeque::new(),
        }
    }

    pub fn get(&self, id: NodeId) -> Answer<&Node> {
        self.nodes.get(&id).map(AsRef::as_ref).ok_or_else(forgotten)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Answer<&mut Node> {
        self.nodes.get_mut(&id).map(AsMut::as_mut).ok_or_else(forgotten)
    }

    /// The id that the file has, or would have, outside the private layer.
    pub fn id_of(&self, file: FileId) -> NodeId {
        match self.spare_ids.get(&(file.dev, file.ino)) {
            Some(spare) => *spare,
            _ if (file.dev, file.ino) == (self.root.dev, self.root.ino) => ROOT,
            _ if file.dev == self.root.dev && (2..PRIVATE).contains(&file.ino) => NodeId(file.ino),
            _ => NodeId(OTHER_DEVICE | xxh3_64_with_seed(&file.ino.to_le_bytes(), file.dev)),
        }
    }

    /// Returns the fault for a request whose file another process has replaced. The kernel then looks the name up again,
    /// but only once, so for a while each lookup keeps hold of the file that it finds.
    pub fn lost_race(&mut self) -> Fault {
        self.last_race = Some(Instant::now());
        Fault::new(Errno::STALE, "another process has removed or replaced it")
    }

    /// Whether lookups must hold their files. Once they need not, those that are held are let go.
    pub fn is_racing(&mut self) -> bool {
        if self.last_race.take_if(|race| race.elapsed() > HELD_AFTER_RACE).is_some() {
            self.held.clear();
        }
        self.last_race.is_some()
    }

    /// A held file opens even after it has lost its name. So the kernel must not cache that name, or it would go on
    /// opening the old file.
    pub fn is_held(&self, id: NodeId) -> bool {
        self.held.iter().any(|(other, _)| *other == id)
    }

    pub fn hold(&mut self, id: NodeId, file: Remains) {
        self.held.retain(|(other, _)| *other != id);
        self.held.truncate(MAX_HELD - 1);
        self.held.push_front((id, file.into()));
    }

    /// A descriptor of the node's file, for when no name leads to it.
    pub fn remains(&self, id: NodeId) -> Option<Arc<Remains>> {
        let held = || self.held.iter().find(|(other, _)| *other == id).map(|(_, file)| file.clone());
        self.nodes.get(&id)?.remains().or_else(held)
    }

    pub fn child(&self, parent: NodeId, name: &OsStr) -> Option<NodeId> {
        self.names.get(&self.key(parent, name)).copied()
    }

    fn key(&self, parent: NodeId, name: &OsStr) -> u64 {
        self.hasher.hash_one((parent, name))
    }

    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        Some(self.nodes.get(&id)?.link.as_ref()?.0)
    }

    /// Whether changes to the node are reported.
    pub fn is_watched(&self, id: NodeId) -> bool {
        let own = self.nodes.get(&id).filter(|node| node.kind == FileType::Directory).is_none_or(|dir| dir.watched);
        own && self.parent(id).and_then(|parent| self.nodes.get(&parent)).is_none_or(|parent| parent.watched)
    }

    fn unused_id(&mut self) -> NodeId {
        self.next_private += 1;
        NodeId(self.next_private)
    }

    /// Whether `stat` is the node's file, and not a later one with the same inode number. `same_name` tells whether it
    /// was found under a name that the node has.
    pub fn is_same_file(&self, id: NodeId, stat: &Stat, same_name: bool) -> bool {
        let Some(node) = self.nodes.get(&id).filter(|node| node.is(stat)) else { return false };
        let keeps_its_number = node.handles > 0 || self.remains(id).is_some();
        keeps_its_number
            || match (node.file.born, same_name) {
                (born, _) if born != stat.id.born => same_name && stat.is_dir(),
                (_, true) => true,
                (0, false) => node.link.is_some(),
                (_, false) => !node.is_newborn || stat.nlink > 1,
            }
    }

    /// Whether the inode number of `stat` belongs to a node that does not have this name.
    pub fn has_elsewhere(&self, parent: NodeId, name: &OsStr, stat: &Stat) -> bool {
        let id = self.id_of(stat.id);
        self.nodes.contains_key(&id) && self.child(parent, name) != Some(id)
    }

    /// Counts one more reference of the kernel's to the file `stat`, found as `name` in `parent`. A file that `has_left`
    /// gets a node of its own, since its inode number may be another file's by now.
    pub fn intern(&mut self, parent: NodeId, name: &OsStr, stat: &Stat, layer: Layer, has_left: bool) -> NodeId {
        let named = self.child(parent, name);
        let is_private = |id: &NodeId| self.nodes.get(id).is_some_and(|node| node.layer == Layer::Private);
        let mut id = match (layer, named.filter(is_private)) {
            (Layer::Private, Some(id)) => id,
            (Layer::Private, None) => self.unused_id(),
            _ if has_left => self.unused_id(),
            _ => self.id_of(stat.id),
        };
        let is_known = layer != Layer::Private && id != ROOT && self.nodes.contains_key(&id);
        let mut reused = is_known && !self.is_same_file(id, stat, named == Some(id));
        // A new generation makes the kernel fail every call on the old file with EIO. That is harmless if the file was
        // removed through the view. If it was removed outside, a process may be about to open it.
        if reused && !self.nodes[&id].removed_inside {
            self.detach_all(id);
            (id, reused) = (self.unused_id(), false);
            self.spare_ids.insert((stat.id.dev, stat.id.ino), id);
        }
        if reused || !self.nodes.contains_key(&id) {
            // The kernel counts references by id alone, and tells the files apart by their generations.
            let lookups = self.nodes.get(&id).map_or(0, |old| old.lookups);
            self.clear(id);
            self.next_generation = self.next_generation.wrapping_add(1);
            self.nodes.insert(id, Box::new(Node { lookups, ..Node::new(stat, layer, self.next_generation) }));
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups += 1;
            if layer != Layer::Private {
                (node.file, node.is_newborn) = (stat.id, stat.is_newborn);
            }
        }
        if reused || named != Some(id) {
            self.link(id, parent, name, stat.nlink > 1 && !stat.is_dir());
        }
        id
    }

    /// Gives `id` a name, taking it from any other node. Unless the file `has_others`, this is its only one.
    pub fn link(&mut self, id: NodeId, parent: NodeId, name: &OsStr, has_others: bool) {
        self.unlink(parent, name);
        if !has_others {
            self.detach_all(id);
        }
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT) else { return };
        if let Some(earlier) = node.link.replace((parent, name.into())) {
            node.rare.get_or_insert_default().links.push(earlier);
        }
        self.names.insert(self.key(parent, name), id);
    }

    /// Takes a name from its node, and returns the node.
    pub fn unlink(&mut self, parent: NodeId, name: &OsStr) -> Option<NodeId> {
        let id = self.names.remove(&self.key(parent, name))?;
        let is_it = |link: &Link| link.0 == parent && *link.1 == *name;
        let node = self.nodes.get_mut(&id)?;
        if node.link.as_ref().is_some_and(is_it) {
            node.link = node.rare.as_mut().and_then(|rare| rare.links.pop());
        } else if let Some(rare) = &mut node.rare {
            rare.links.retain(|other| !is_it(other));
        }
        Some(id)
    }

    fn detach_all(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        for link in node.link.take().into_iter().chain(node.rare.iter_mut().flat_map(|rare| rare.links.drain(..))) {
            self.names.remove(&self.hasher.hash_one((link.0, &*link.1)));
        }
    }

    /// Keeps a file reachable until the kernel forgets it, as a file that is open or a current directory must be.
    pub fn keep(&mut self, id: NodeId, remains: Remains) {
        let always = remains.path.is_none();
        self.nodes.entry(id).and_modify(|node| node.removed_inside = true);
        if let Some(node) = self.nodes.get_mut(&id).filter(|_| always || self.remains < MAX_REMAINS)
            && node.rare.get_or_insert_default().remains.replace(Arc::new(remains)).is_none()
        {
            self.remains += 1;
        }
    }

    /// Returns the node if it is gone, so that it is dropped with no lock held: closing its file may delete it.
    pub fn forget(&mut self, id: NodeId, count: u64) -> Option<Box<Node>> {
        let node = self.nodes.get_mut(&id)?;
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups > 0 || id == ROOT {
            return None;
        }
        let file = (node.file.dev, node.file.ino);
        if self.spare_ids.get(&file) == Some(&id) {
            self.spare_ids.remove(&file);
        }
        self.clear(id)
    }

    fn clear(&mut self, id: NodeId) -> Option<Box<Node>> {
        self.detach_all(id);
        self.held.retain(|(other, _)| *other != id);
        let node = self.nodes.remove(&id)?;
        self.remains -= usize::from(node.remains().is_some());
        Some(node)
    }

    /// The node's latest name.
    pub fn path(&self, id: NodeId) -> Answer<PathBuf> {
        match &self.get(id)?.link {
            Some(link) => self.path_of(link),
            None if id == ROOT => Ok(PathBuf::new()),
            None => Err(nameless()),
        }
    }

    /// The node's other names.
    pub fn other_paths(&self, id: NodeId) -> Vec<PathBuf> {
        self.nodes
            .get(&id)
            .into_iter()
            .flat_map(|node| node.links().skip(1))
            .filter_map(|link| self.path_of(link).ok())
            .collect()
    }

    fn path_of<'a>(&'a self, mut link: &'a Link) -> Answer<PathBuf> {
        let mut names = vec![&*link.1];
        while link.0 != ROOT {
            link = self.get(link.0)?.link.as_ref().filter(|_| names.len() < MAX_DEPTH).ok_or_else(nameless)?;
            names.push(&link.1);
        }
        let mut path = PathBuf::with_capacity(names.iter().map(|name| name.len() + 1).sum::<usize>() + 32);
        path.extend(names.into_iter().rev());
        Ok(path)
    }

    pub fn links(&self, id: NodeId) -> Vec<(NodeId, std::ffi::OsString)> {
        self.nodes
            .get(&id)
            .into_iter()
            .flat_map(|node| node.links())
            .map(|(parent, name)| (*parent, name.to_os_string()))
            .collect()
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn names(&self) -> Vec<Link> {
        self.nodes.values().flat_map(|node| node.links()).cloned().collect()
    }
}

fn forgotten() -> Fault {
    Fault::new(Errno::STALE, "the kernel has named a node that it had forgotten")
}

fn nameless() -> Fault {
    Fault::new(Errno::NOENT, "it has lost its name")
}
