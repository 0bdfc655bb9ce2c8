//! Carries the agent's own work through a rebuild: unlanded commits, stashes, tags and staged files.
//!
//! Each object is made again on top of the new generation's trees, and is masked anew. An object that the change does
//! not affect keeps its id. The ids in refs, reflogs and the state of a rebase are then replaced by the new ones.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::FileType;

use super::{Exporter, install::Purpose};
use crate::error::{Error, Result};
use crate::git::format::{self, Edits, Id, IndexEntry, Kind, Node, Object, REPLACEMENTS, ShadowId, Target, TreePath};
use crate::git::repo::{Found, IndexSnapshot, patiently};
use crate::git::state::{Fact, IdMap};

/// The directories whose files can name objects or quote messages.
const STATE_DIRS: [&str; 6] = ["refs", "logs", "rebase-merge", "rebase-apply", "sequencer", "worktrees"];
static ID: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b").expect("valid"));

/// Carries the agent's work from the generation `old` into the one that the exporter is building.
pub(super) struct Carry<'a, 'b> {
    exporter: &'a mut Exporter<'b>,
    old: &'a IdMap,
    /// The real blob that each blob of the old generation stands for.
    real_of: FxHashMap<(TreePath, ShadowId), Id>,
    /// Whether the policy has changed, and not only the known values.
    new_policy: bool,
    /// The new id of each commit, tag and tree that has been carried.
    ids: FxHashMap<Id, Id>,
    dropped: usize,
}

impl<'a, 'b> Carry<'a, 'b> {
    pub fn new(exporter: &'a mut Exporter<'b>, old: &'a IdMap) -> Self {
        exporter.batch.purpose = Purpose::Carry;
        let new_policy = exporter.ledger.policy != exporter.masking.masker.policy_fingerprint();
        let shown = old.entries.iter().filter_map(|(entry, shown)| Some((entry, (*shown)?)));
        let shown = shown.chain(old.staged.iter().chain(&old.submodules).map(|(entry, &shown)| (entry, shown)));
        let real_of = shown.map(|((path, real), shown)| ((path.clone(), ShadowId(shown)), *real)).collect();
        Self { exporter, old, real_of, new_policy, ids: FxHashMap::default(), dropped: 0 }
    }

    /// Carries everything across, and returns how many changes had to be dropped.
    pub fn run(mut self) -> Result<usize> {
        let dir = self.exporter.shadow.dir.clone();
        for id in self.exporter.mentions()? {
            self.dropped += usize::from(self.object(id, 0).is_err());
        }
        for work_tree in dir.work_trees()? {
            let head = match dir.head_of(&work_tree) {
                Some(Target::Ref(branch)) => dir.branches()?.get(&branch).and_then(Target::id),
                head => head.and_then(|head| head.id()),
            };
            if patiently(|| Ok(self.index(&work_tree.join("index"), head)?.then_some(())))?.is_none() {
                return Err(dir.locked_by_agent("index"));
            }
        }
        self.exporter.install()?;
        // The new id map knows the old twins too, so it is right whichever ids the refs have if veilfs is killed now.
        for &id in self.ids.keys() {
            let real =
                self.old.to_real(id).filter(|real| *real != id && self.exporter.id_map.commits.contains_key(real));
            if let Some(real) = real.filter(|_| self.exporter.id_map.to_real(id).is_none()) {
                self.exporter.id_map.add(Fact::Landed(real, ShadowId(id)));
            }
        }
        self.exporter.id_map.replace_file()?;

        let renamed = |id: Id| self.ids.get(&id).copied().unwrap_or(id);
        let ledger = &mut *self.exporter.ledger;
        for target in ledger.holds.iter_mut().map(|hold| &mut hold.target).chain(ledger.yielded.values_mut()) {
            if let Some(Target::Id(id)) = target {
                *id = renamed(*id);
            }
        }
        for (path, text) in self.exporter.state_files()? {
            let new = ID.replace_all(&text, |id: &Captures| {
                Id::parse(&id[0]).map_or(id[0].to_vec(), |id| renamed(id).to_string().into())
            });
            dir.ensure(&path, &self.exporter.masking.mask_text(&new))?;
        }
        if self.new_policy {
            dir.remove("rr-cache")?;
        }
        dir.edit_packed(|refs| {
            refs.iter_mut().filter(|(name, _)| !name.starts_with(REPLACEMENTS)).for_each(|(_, id)| *id = renamed(*id));
        })?;
        Ok(self.dropped)
    }

    /// Carries a commit, a tag or a tree, and returns its new id.
    fn object(&mut self, id: Id, depth: usize) -> Result<Id> {
        if let Some(known) = self.known(id) {
            return Ok(known);
        }
        if let Some((&real, _)) = self.old.tags.iter().find(|(real, twin)| **real == id || **twin == Some(id)) {
            // If the new generation does not reach this tag, exporting the refs removes it.
            self.exporter.tag(real)?;
            return Ok(*self.ids.entry(id).or_insert(self.exporter.id_map.to_shadow(real).unwrap_or(id)));
        }
        match self.exporter.shadow.objects.find(id)? {
            Found::Object(Object { kind: Kind::Commit, .. }) => self.commits(id)?,
            Found::Object(Object { kind: Kind::Tag, data }) if depth < 8 => {
                let (target, rest) = format::id_line(&data, "object ").ok_or_else(|| Error::failure("a bad tag"))?;
                let head = format!("object {}\n", self.object(target, depth + 1)?);
                let data = [head.into_bytes(), self.exporter.masking.mask_text(rest)].concat();
                self.ids.insert(id, self.exporter.shadow.objects.put(Kind::Tag, data));
            }
            Found::Object(Object { kind: Kind::Tree, .. }) => {
                self.tree(id, None).map(|new| _ = self.ids.insert(id, new))?
            }
            _ => {}
        }
        Ok(self.known(id).unwrap_or(id))
    }

    /// Returns the new id of an object that has been carried, or that stands for a real one and so needs no carrying.
    fn known(&mut self, id: Id) -> Option<Id> {
        let real = self.old.to_real(id);
        let new = real.and_then(|real| self.exporter.id_map.to_shadow(real)).or(real.filter(|real| *real == id));
        self.ids.extend(new.map(|new| (id, new)));
        self.ids.get(&id).copied()
    }

    fn commits(&mut self, tip: Id) -> Result<()> {
        let Exporter { shadow, id_map, .. } = &mut *self.exporter;
        let is_real = |id| self.old.to_real(id).is_some_and(|real| real == id || id_map.commits.contains_key(&real));
        for (id, commit) in shadow.objects.new_commits(tip, |id| Ok(is_real(id) || self.ids.contains_key(&id)))? {
            let parents = commit.parents.iter().map(|&parent| self.known(parent).unwrap_or(parent)).collect();
            let mut new = commit.moved(self.tree(commit.tree, commit.parents.first().copied())?, parents);
            new.rest = self.exporter.masking.mask_text(&new.rest);
            self.ids.insert(id, self.exporter.shadow.objects.put(Kind::Commit, new.bytes()));
        }
        Ok(())
    }

    /// Returns the tree of `commit` in the old generation and in the new one. Both are empty if either is gone.
    fn trees(&mut self, commit: Option<Id>) -> (Id, Id) {
        let new = commit.and_then(|commit| self.known(commit));
        let Exporter { shadow, id_map, .. } = &mut *self.exporter;
        let empty = shadow.objects.put(Kind::Tree, Vec::new());
        let both = commit.zip(new).and_then(|(old, new)| {
            let old = shadow.tree_of(Some(old), self.old).ok()?;
            shadow.objects.tree(old).ok()?;
            Some((old, shadow.tree_of(Some(new), id_map).ok()?))
        });
        both.unwrap_or((empty, empty))
    }

    /// Applies the changes that `tree` makes to its commit's `parent` to that parent's new tree.
    fn tree(&mut self, tree: Id, parent: Option<Id>) -> Result<Id> {
        let (old, new) = self.trees(parent);
        let mut edits = Edits::new();
        for (path, change) in self.exporter.shadow.objects.diff(old, tree)? {
            edits.insert(path.clone(), change.new.map_or(Ok(None), |node| self.node(&path, node))?);
        }
        self.exporter.shadow.objects.edit(new, &edits)
    }

    fn node(&mut self, path: &TreePath, node: Node) -> Result<Option<Node>> {
        if let Some(&real) = self.real_of.get(&(path.clone(), ShadowId(node.id)))
            && (!node.is_blob() || self.exporter.real.objects.has(real)?)
        {
            return self.exporter.staged(path, Node { id: real, ..node });
        }
        // After a change of policy, a protected path may hold real content that used to be visible. Under the same
        // policy it can only hold the agent's own text, which may stay.
        if self.new_policy && !self.exporter.masking.shows(path) {
            self.dropped += 1;
            return Ok(None);
        }
        if !node.is_blob() {
            return Ok(Some(node));
        }
        let content = self.exporter.shadow.objects.read(node.id, Kind::Blob)?;
        let masked = self.exporter.masking.remask(path, content.clone());
        if masked != content {
            self.exporter.id_map.add(Fact::Unmasked(path.clone(), self.exporter.masking.keep(&content)?));
            self.exporter.masking.allow(path, &content);
        }
        Ok(Some(Node { id: self.exporter.shadow.objects.put(Kind::Blob, masked), ..node }))
    }

    /// Carries the index `file`, whose work tree is on the commit `head`. Returns false if the agent's git is using it.
    fn index(&mut self, file: &Path, head: Option<Id>) -> Result<bool> {
        let (dir, format) = (self.exporter.shadow.dir.clone(), self.exporter.shadow.objects.format);
        let snapshot = IndexSnapshot::take(&dir, file, format)?;
        let Some(mut index) = snapshot.entries.clone() else { return dir.remove(file).map(|()| true) };
        for (path, entries) in &mut index {
            let mut carried = |entry: &IndexEntry| Some(entry.with(self.node(path, entry.node()).ok()??.id));
            *entries = entries.iter().filter_map(&mut carried).collect();
        }
        // A file that only the new policy shows is added, because git would otherwise report it as deleted.
        let (old, new) = self.trees(head);
        for (path, change) in self.exporter.shadow.objects.diff(old, new)? {
            if let Some(node) = change.new.filter(|_| change.old.is_none()) {
                index.entry(path).or_insert(vec![IndexEntry::of(node)]);
            }
        }
        self.exporter.install()?;
        snapshot.replace(&dir, &index)
    }
}

impl Exporter<'_> {
    /// Reads git's small text files, such as loose refs, reflogs and the state of a rebase.
    fn state_files(&self) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let top = self.shadow.dir.list("")?.into_iter().filter(|entry| entry.kind == FileType::RegularFile);
        let mut paths: Vec<PathBuf> = top.map(|entry| entry.name.into()).collect();
        paths.extend(STATE_DIRS.iter().flat_map(|dir| self.shadow.dir.walk(dir).unwrap_or_default()));
        paths.retain(|path| !path.ends_with("packed-refs") && !path.ends_with("shallow"));
        let texts = paths.into_iter().filter_map(|path| Some((self.shadow.dir.read(&path).ok()??, path)));
        Ok(texts.filter(|(text, _)| !text.contains(&0)).map(|(text, path)| (path, text)).collect())
    }

    /// Returns every object that a ref or one of the state files names.
    pub(super) fn mentions(&self) -> Result<FxHashSet<Id>> {
        let packed = self.shadow.dir.packed("")?.into_iter().filter(|(name, _)| !name.starts_with(REPLACEMENTS));
        let mut ids: FxHashSet<Id> = packed.map(|(_, id)| id).collect();
        for (_, text) in self.state_files()? {
            ids.extend(ID.find_iter(&text).filter_map(|id| Id::parse(id.as_bytes())));
        }
        ids.remove(&self.shadow.objects.format.null());
        Ok(ids)
    }
}
