//! Makes the shadow's version of real trees and blobs. One with nothing to mask is copied and keeps its id.

use rustc_hash::FxHashSet;

use super::Exporter;
use crate::error::{Error, Result};
use crate::git::format::{self, HEAD, Id, Kind, Node, Placed, Pointer, SUBMODULE, ShadowId, TreePath, refs};
use crate::git::repo::{Found, MAX_DEPTH};
use crate::git::state::{Fact, IdMap, Large};

/// Blobs are masked in groups of this many. The masked ones are written out once they take up `MEMORY` bytes.
const GROUP: usize = 256;
const MEMORY: usize = 128 << 20;
/// A file shorter than this may have the same content as a protected one by chance.
const MIN_DISTINCT_LENGTH: usize = 8;
/// A file in LFS is scanned along with its pointer if it is no larger than this, and otherwise when git asks for it.
const SCANNED_AT_ONCE: u64 = 4 << 20;

/// The blobs below some trees that the id map does not know yet.
#[derive(Default)]
pub(super) struct NewBlobs {
    /// The trees and blobs that have been visited.
    seen: FxHashSet<Placed>,
    visible: Vec<Placed>,
    protected: Vec<Placed>,
}

impl Exporter<'_> {
    /// Exports the trees `tops` with everything below them, and returns the shadow's id for each.
    pub(super) fn trees(&mut self, tops: &[Id]) -> Result<Vec<Id>> {
        let mut blobs = self.learn_from_trees(tops)?;
        self.note_masking();
        self.leave_out_protected(&mut blobs)?;
        for group in blobs.visible.chunks(GROUP) {
            self.blobs(group, |path, real, shadow| Some(Fact::Blob(path, real, shadow)))?;
        }
        let empty = self.shadow.objects.empty_tree;
        tops.iter().map(|&top| Ok(self.tree(TreePath::default(), top)?.unwrap_or(empty))).collect()
    }

    /// Makes the values of the protected files below `tops` known, and returns all the new blobs there.
    pub(super) fn learn_from_trees(&mut self, tops: &[Id]) -> Result<NewBlobs> {
        let mut blobs = NewBlobs::default();
        for &top in tops {
            self.find_blobs(TreePath::default(), top, 0, &mut blobs)?;
        }
        let in_baseline = blobs.visible.iter().filter(|(path, _)| self.masking.verdict(path, false).in_baseline);
        self.learn_from(&Vec::from_iter(blobs.protected.iter().chain(in_baseline).cloned()))?;
        self.progress.on_learnt.take().into_iter().for_each(|tell| tell());
        Ok(blobs)
    }

    fn find_blobs(&mut self, dir: TreePath, tree: Id, depth: usize, blobs: &mut NewBlobs) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::failure(format!("tree {} is nested over {MAX_DEPTH} levels deep", tree.short())));
        }
        for (name, node) in self.real.objects.tree(tree)?.iter().filter(|(_, node)| node.mode != SUBMODULE) {
            let entry = (dir.join(name), node.id);
            match node.is_tree() {
                _ if self.id_map.entries.contains_key(&entry) || !blobs.seen.insert(entry.clone()) => {}
                true => self.find_blobs(entry.0, node.id, depth + 1, blobs)?,
                false if self.masking.shows(&entry.0) => blobs.visible.push(entry),
                false => blobs.protected.push(entry),
            }
        }
        Ok(())
    }

    /// Leaves out the protected blobs, including at any visible path that they had before they were moved to a
    /// protected one. If the shadow shows such a blob already, this makes a rebuild due.
    fn leave_out_protected(&mut self, blobs: &mut NewBlobs) -> Result<()> {
        let new: FxHashSet<Id> = blobs.protected.iter().map(|(_, id)| *id).collect();
        let mut protected = new.clone();
        protected.extend(self.id_map.entries.iter().filter(|(_, shown)| shown.is_none()).map(|((_, id), _)| *id));
        let shown = self.id_map.entries.iter().filter(|((_, id), shown)| shown.is_some() && new.contains(id));
        for entry in shown.map(|(entry, _)| entry.clone()).collect::<Vec<_>>() {
            if self.is_old_name(&entry)? {
                self.outdate();
            }
        }
        for entry in std::mem::take(&mut blobs.visible) {
            let moved = protected.contains(&entry.1) && self.is_old_name(&entry)?;
            if moved { &mut blobs.protected } else { &mut blobs.visible }.push(entry);
        }
        blobs.protected.drain(..).for_each(|(path, id)| self.id_map.add(Fact::Blob(path, id, None)));
        Ok(())
    }

    /// Masks `blobs`, and adds what `fact` returns for each to the id map. `fact` is given the blob's path, its real id
    /// and its shadow id, which is `None` if the blob is withheld or too large to export.
    fn blobs(&mut self, blobs: &[Placed], fact: impl Fn(TreePath, Id, Option<Id>) -> Option<Fact>) -> Result<()> {
        let Self { real, shadow, id_map, masking, batch, .. } = self;
        let (has_lfs, mut pointers, mut withheld) = (real.config.has_lfs(), Vec::new(), Vec::new());
        real.objects.stream(blobs, |entry @ (path, id), found| {
            let shown = match found {
                Found::Missing => return Err(Error::failure(format!("the repository lacks a version of {path}"))),
                Found::TooLarge => None,
                Found::Object(blob) => match Pointer::parse(&blob.data).filter(|_| has_lfs) {
                    Some(pointer) => {
                        pointers.push((entry.clone(), pointer));
                        return Ok(());
                    }
                    None if !id_map.written.contains_key(entry) && masking.withholds(path, &blob.data) => {
                        withheld.push(path.clone());
                        None
                    }
                    None => Some(match masking.blob(path, *id, &blob.data, id_map.written.get(entry))? {
                        Some(masked) => {
                            let values = masking.values_hash(&blob.data, &masked);
                            if id_map.add_if_new(Fact::Values(path.clone(), *id, values)) {
                                masking.allow(path, &blob.data);
                            }
                            shadow.objects.put(Kind::Blob, masked)
                        }
                        None if id_map.present.contains(id) => *id,
                        None => batch.copy(*id, path),
                    }),
                },
            };
            fact(path.clone(), *id, shown).into_iter().for_each(|fact| id_map.add(fact));
            Ok(())
        })?;
        withheld.into_iter().for_each(|path| self.withhold(path));
        for (entry, pointer) in pointers {
            let shown = self.pointer(&entry, pointer)?;
            fact(entry.0, entry.1, shown).into_iter().for_each(|fact| self.id_map.add(fact));
        }
        if self.shadow.objects.unwritten.values().map(|object| object.data.len()).sum::<usize>() > MEMORY {
            self.install_unwritten()?;
        }
        Ok(())
    }

    /// Leaves every version of `path` out from now on. If the shadow had some versions and not others, switching between
    /// them would delete the real file. So if it has one already, this makes a rebuild due.
    pub(super) fn withhold(&mut self, path: TreePath) {
        if self.masking.withheld.write().insert(path.clone()) {
            let is_shown = |((at, _), shown): (&Placed, &Option<Id>)| *at == path && shown.is_some();
            if self.id_map.entries.iter().any(is_shown) {
                self.outdate();
            }
            // The next step adds the path to the ignore rules.
            self.pace.wake_in(std::time::Duration::ZERO);
            self.id_map.add(Fact::Withheld(path));
        }
    }

    /// Returns the shadow's blob for an LFS pointer, which points at the content as the agent sees it.
    fn pointer(&mut self, entry @ (path, id): &Placed, real: Pointer) -> Result<Option<Id>> {
        let content = (real.size <= SCANNED_AT_ONCE).then(|| self.real.large_content(real)).flatten();
        let shadow = match (self.id_map.written.get(entry), content) {
            (Some(written), _) if written.shadow == *id => real,
            (Some(written), _) => Pointer::parse(&self.masking.recall(written.shadow)?).unwrap_or(real),
            (None, Some(content)) if self.masking.withholds(path, &content) => {
                self.withhold(path.clone());
                return Ok(None);
            }
            (None, content) => content
                .and_then(|content| self.masking.render(path, &content))
                .map_or(real, |shown| Pointer::to(&shown)),
        };
        self.id_map.add(Fact::Large(Large { path: path.clone(), real, shadow }));
        Ok(Some(self.shadow.objects.put(Kind::Blob, shadow.bytes())))
    }

    /// Returns the commit that the shadow names for the real commit `id` of the submodule at `path`.
    fn submodule(&mut self, path: &TreePath, id: Id) -> Option<Id> {
        self.masking.shows(path).then(|| {
            self.id_map.submodules.get(&(path.clone(), id)).copied().unwrap_or_else(|| {
                let shown = self.submodules.id_map(path).to_shadow(id).unwrap_or(id);
                self.id_map.add(Fact::Submodule(path.clone(), id, ShadowId(shown)));
                shown
            })
        })
    }

    /// Returns the shadow's tree for a real tree whose blobs are all in the id map, or `None` if it would be empty.
    fn tree(&mut self, dir: TreePath, id: Id) -> Result<Option<Id>> {
        let key = (dir, id);
        if let Some(&known) = self.id_map.entries.get(&key) {
            return Ok(known);
        }
        let real = self.real.objects.tree(id)?;
        let mut ids = Vec::with_capacity(real.len());
        for (name, node) in real.iter() {
            let path = key.0.join(name);
            ids.push(match node.mode {
                SUBMODULE => self.submodule(&path, node.id),
                _ if node.is_tree() => self.tree(path, node.id)?,
                _ => self.id_map.entries.get(&(path, node.id)).copied().flatten(),
            });
        }
        let shown = if ids.iter().all(Option::is_none) {
            None
        } else if real.iter().zip(&ids).all(|((_, node), id)| *id == Some(node.id)) {
            Some(if self.id_map.present.contains(&id) { id } else { self.batch.copy(id, &key.0) })
        } else {
            let kept =
                real.iter().zip(ids).filter_map(|((name, node), id)| Some((name.clone(), Node { id: id?, ..*node })));
            Some(self.shadow.objects.put(Kind::Tree, format::tree_bytes(kept.collect())))
        };
        self.id_map.add(Fact::Tree(key.0, id, shown));
        Ok(shown)
    }

    /// Exports an entry of the real index and returns the shadow's entry, or `None` if it is left out.
    pub(super) fn staged(&mut self, path: &TreePath, node: Node) -> Result<Option<Node>> {
        if !node.is_blob() {
            return Ok(self.submodule(path, node.id).map(|id| Node { id, ..node }));
        }
        let entry = (path.clone(), node.id);
        let known =
            |map: &IdMap| map.entries.get(&entry).copied().or_else(|| map.staged.get(&entry).map(|&id| Some(id)));
        if known(self.id_map).is_none() && self.masking.shows(path) {
            self.note_masking();
            let fact = |path, real, shadow: Option<Id>| Some(Fact::Staged(path, real, ShadowId(shadow?)));
            self.blobs(std::slice::from_ref(&entry), fact)?;
        }
        Ok(known(self.id_map).flatten().map(|id| Node { id, ..node }))
    }

    /// Given a blob that has a protected file's content, says whether its path is a former name of that file. A path
    /// counts as one if the current commit does not have it.
    fn is_old_name(&mut self, (path, id): &Placed) -> Result<bool> {
        // If the agent wrote this file, leaving it out would confirm that it had guessed the content.
        if self.id_map.written.contains_key(&(path.clone(), *id)) {
            return Ok(false);
        }
        let top = self.real.tree_of(refs::resolve(&self.real.refs, HEAD))?;
        let today = self.real.project_tree(top)?;
        let is_distinct =
            matches!(self.real.objects.find(*id)?, Found::Object(blob) if blob.data.len() >= MIN_DISTINCT_LENGTH);
        Ok(is_distinct && self.real.objects.leaf(today, path)?.is_none())
    }
}
