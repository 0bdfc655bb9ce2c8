//! The files that the kernel knows, and the names by which it knows them.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use rustix::fs::FileType;

use super::ids::{NodeId, ROOT};
use crate::backing::{Errno, FileId, Stat};
use crate::fault::{Answer, BRIEF, Fault, Wait};
use crate::mask::FileMask;

/// Node ids are the real inode numbers, so that tools see what they see outside. These bits mark the others.
const OTHER_DEVICE: u64 = 1 << 63;
const PRIVATE: u64 = 3 << 61;

/// The most descriptors that are held for unlinked files.
const MAX_REMAINS: usize = 128;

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
}

/// A regular file's mask, shared by its handles.
#[derive(Default)]
pub(super) struct Content {
    pub mask: Mutex<FileMask>,
    /// Set, with no lock, when another process has written to the file.
    pub doubted: AtomicBool,
    /// Set before the first handle is given out. Until then the kernel has no page of the file, and waits for none.
    pub opened: AtomicBool,
    /// The last caller who was sent to look this file's name up again.
    pub turned_away: AtomicU32,
}

impl Content {
    pub fn lock(&self, wait: Wait) -> Answer<MutexGuard<'_, FileMask>> {
        let mut mask = match wait {
            Wait::Briefly => self.mask.try_lock_for(BRIEF).ok_or(Fault::WouldBlock)?,
            Wait::AsNeeded => self.mask.lock(),
        };
        if self.doubted.swap(false, Ordering::AcqRel) {
            mask.doubt();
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
            lookups: 0,
            link: None,
            rare: None,
        }
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.link.iter().chain(self.rare.iter().flat_map(|rare| &rare.links))
    }

    pub fn remains(&self) -> Option<Arc<Remains>> {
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
    next_private: u64,
    next_generation: u32,
    remains: usize,
}

impl Nodes {
    pub fn new(root: &Stat, watched: bool) -> Self {
        let nodes = [(ROOT, Box::new(Node { watched, lookups: 1, ..Node::new(root, Layer::Project, 0) }))];
        Self {
            nodes: nodes.into_iter().collect(),
            names: FxHashMap::default(),
            hasher: RandomState::new(),
            root: root.id,
            next_private: PRIVATE,
            next_generation: 0,
            remains: 0,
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
        match file {
            _ if (file.dev, file.ino) == (self.root.dev, self.root.ino) => ROOT,
            _ if file.dev == self.root.dev && (2..PRIVATE).contains(&file.ino) => NodeId(file.ino),
            _ => NodeId(OTHER_DEVICE | xxhash_rust::xxh3::xxh3_64_with_seed(&file.ino.to_le_bytes(), file.dev)),
        }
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

    /// Counts one more reference of the kernel's to the file `stat`, found as `name` in `parent`.
    pub fn intern(&mut self, parent: NodeId, name: &OsStr, stat: &Stat, layer: Layer) -> NodeId {
        let named = self.child(parent, name);
        let id = match layer {
            Layer::Private => {
                named.filter(|id| self.nodes.get(id).is_some_and(|node| node.layer == layer)).unwrap_or_else(|| {
                    self.next_private += 1;
                    NodeId(self.next_private)
                })
            }
            _ => self.id_of(stat.id),
        };
        let is_other_file = |node: &Node| {
            let in_use =
                node.content.as_ref().is_some_and(|content| Arc::strong_count(content) > 1) || node.remains().is_some();
            let same_dir = stat.is_dir() && named == Some(id);
            let reborn = node.file.born != stat.id.born && !same_dir;
            !node.is(stat) || (!in_use && (reborn || (node.link.is_none() && stat.id.born == 0)))
        };
        let reused =
            layer != Layer::Private && id != ROOT && self.nodes.get(&id).is_some_and(|node| is_other_file(node));
        if reused || !self.nodes.contains_key(&id) {
            // The kernel counts references by id alone, and tells the files apart by their generations.
            let lookups = self.remove(id).map_or(0, |old| old.lookups);
            self.next_generation = self.next_generation.wrapping_add(1);
            self.nodes.insert(id, Box::new(Node { lookups, ..Node::new(stat, layer, self.next_generation) }));
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups += 1;
            if layer != Layer::Private {
                node.file = stat.id;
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
        if node.lookups == 0 && id != ROOT { self.remove(id) } else { None }
    }

    fn remove(&mut self, id: NodeId) -> Option<Box<Node>> {
        self.detach_all(id);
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
