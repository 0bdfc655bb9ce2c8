//! Directory listings. The kernel opens directories without telling, so a position must make sense on its own.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::View;
use super::ids::{NodeId, ROOT};
use super::nodes::Layer;
use super::request::Caller;
use super::resolve::{Attr, Resolved};
use crate::backing::{self, Errno, Stat, Tree, present};
use crate::fault::{Answer, Fault};
use crate::mask::is_git_path;

const REMEMBERED: usize = 16;

/// The positions after `.` and `..`.
const DOTS: [(u64, &str); 2] = [(1, "."), (2, "..")];

/// Names in the order of their positions, which are hashes, so that they hold while the directory changes.
type Listing = Arc<[(u64, OsString)]>;

/// The listings that are being read.
#[derive(Default)]
pub(super) struct Listings(Mutex<VecDeque<(NodeId, Listing)>>);

impl Listings {
    fn take(&self, dir: NodeId) -> Option<Listing> {
        let mut recent = self.0.lock();
        let index = recent.iter().position(|(id, _)| *id == dir)?;
        recent.remove(index).map(|(_, listing)| listing)
    }

    fn put(&self, dir: NodeId, listing: Listing) {
        let mut recent = self.0.lock();
        recent.retain(|(id, _)| *id != dir);
        recent.truncate(REMEMBERED - 1);
        recent.push_front((dir, listing));
    }
}

fn position(name: &OsStr) -> u64 {
    (xxhash_rust::xxh3::xxh3_64(name.as_bytes()) >> 1).max(3)
}

impl View {
    /// Offers `add` each entry after position `after`, with its own position, until `add` says that it has no room.
    /// Each one that it takes, but for `.` and `..`, counts as a lookup.
    pub fn list(
        &self,
        caller: &Caller,
        dir: NodeId,
        after: u64,
        mut add: impl FnMut(&OsStr, u64, &Attr) -> bool,
    ) -> Answer<()> {
        self.wait_if_git(caller, dir)?;
        let _claim = self.claim_node(caller.wait, dir)?;
        let remembered = self.listings.take(dir).filter(|_| after != 0);
        if remembered.as_ref().is_some_and(|listing| after >= listing.last().map_or(DOTS[1].0, |last| last.0)) {
            return Ok(());
        }
        let target = self.target(dir)?;
        self.verdict_now(&target.path, target.layer, &target.stat)?;
        let listing = match remembered {
            Some(listing) => listing,
            None if target.stat.nlink == 0 => return Err(Fault::new(Errno::NOENT, "it has been removed")),
            None => self.read_names(&target.path, target.layer)?,
        };
        self.listings.put(dir, listing.clone());

        let parent = self.nodes.lock().parent(dir).unwrap_or(ROOT);
        for ((position, name), node) in
            DOTS.into_iter().zip([dir, parent]).filter(|((position, _), _)| *position > after)
        {
            if !add(
                OsStr::new(name),
                position,
                &Attr { node, generation: 0, stat: target.stat, ttl: Default::default() },
            ) {
                return Ok(());
            }
        }
        let mut path = target.path;
        for (position, name) in &listing[listing.partition_point(|(position, _)| *position <= after)..] {
            path.push(name);
            let real = if target.layer == Layer::Project { present(Stat::at(&target.fd, name))? } else { None };
            if let Resolved::Entry(entry) = self.resolve_known(&path, real)? {
                let attr = self.enter(dir, name, &path, &entry)?;
                if !add(name, *position, &attr) {
                    self.forget(attr.node, 1);
                    break;
                }
            }
            path.pop();
        }
        Ok(())
    }

    fn read_names(&self, dir: &Path, layer: Layer) -> Answer<Listing> {
        let mut names: Vec<OsString> =
            backing::list(self.tree(layer).open_dir(dir)?)?.into_iter().map(|entry| entry.name).collect();
        if layer == Layer::Project {
            names.extend(self.overlay_names(dir)?);
        }
        let mut listing: Vec<(u64, OsString)> = names.into_iter().map(|name| (position(&name), name)).collect();
        listing.sort_unstable();
        listing.dedup();
        Ok(listing.into())
    }

    /// The private copies, private directories and `.git` that the state may add to a directory of the project.
    pub(super) fn overlay_names(&self, dir: &Path) -> Answer<Vec<OsString>> {
        let mirrored = |tree: &Tree| present(tree.open_dir(dir))?.map_or(Ok(Vec::new()), backing::list);
        let mut entries = mirrored(&self.overlay)?;
        entries.retain(|entry| entry.kind == FileType::RegularFile || is_git_path(Path::new(&entry.name)));
        entries.extend(mirrored(&self.builds.private_tree)?);
        Ok(entries.into_iter().map(|entry| entry.name).collect())
    }
}
