//! Exporting everything again under a new policy or new known values, and carrying the agent's own work across.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::FileType;

use super::exchange::{ATTIC, Exchange};
use super::export::Export;
use super::import::unknown_commits;
use super::index::{Entry, Snapshot};
use super::install::{DERIVED, Purpose};
use super::journal::{Fact, Journal};
use super::object::{self, Id, Kind, Node, Object};
use super::path::TreePath;
use super::refs::{REPLACEMENTS, Target};
use super::store::Found;
use super::tree::Edits;
use crate::error::{Error, Result};
use crate::text::{count, shown};

/// The directories whose files can name objects or quote messages.
const NOTES: [&str; 6] = ["refs", "logs", "rebase-merge", "rebase-apply", "sequencer", "worktrees"];
static ID: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b").expect("valid"));

impl Exchange {
    /// Starts a new generation with about `depth` commits. Returns the old object files, for `retire`.
    pub fn rebuild(&mut self, depth: usize) -> Result<Vec<PathBuf>> {
        let new_policy = self.ledger.policy != self.masker.policy_fingerprint();
        (self.ledger.fingerprint, self.ledger.horizon, self.masked_with) = (None, None, None);
        self.save_ledger()?;
        let files = self.dir.walk("objects")?;
        let old = self.journal.renew();

        let mut tips = self.next_tips();
        for id in self.mentions()? {
            let _ = unknown_commits(&mut self.shadow, id, |id| {
                Ok(old.to_real(id).inspect(|&real| tips.push(real)).is_some())
            });
        }
        let mut export = Export::new(self);
        export.batch.purpose = Purpose::Build;
        export.history(tips.iter().copied().collect::<FxHashSet<_>>(), depth + tips.len())?;
        export.finish()?;
        self.note_masking();

        let shown = old.entries.iter().filter_map(|(entry, shown)| Some((entry, (*shown)?)));
        let shown = shown.chain(old.staged.iter().map(|(entry, &shown)| (entry, shown)));
        let real_of = shown.map(|((path, real), shown)| ((path.clone(), shown), *real)).collect();
        let mut export = Export::new(self);
        export.batch.purpose = Purpose::Carry;
        let mut carry = Carry { export, old: &old, real_of, new_policy, ids: FxHashMap::default(), dropped: 0 };
        carry.run()?;
        if carry.dropped > 0 {
            tracing::warn!(
                "git: {} of the agent's that had not landed cannot be shown under this policy; the objects are in {}",
                count(carry.dropped, "change"),
                shown_attic(self),
            );
        }
        self.journal.take_over()?;
        Ok(files)
    }

    /// Takes the files of the last generation out of the shadow. The agent's go to the attic.
    pub fn retire(&mut self, files: &[PathBuf]) -> Result<()> {
        let mut groups: BTreeMap<(&Path, bool), Vec<&OsStr>> = BTreeMap::new();
        for file in files {
            let (Some(dir), Some(name), Some(stem)) = (file.parent(), file.file_name(), file.file_stem()) else {
                continue;
            };
            if !self.journal.packs.iter().any(|pack| stem == OsStr::new(pack)) && !self.installed.contains(file) {
                groups.entry((dir, name.to_string_lossy().starts_with(DERIVED))).or_default().push(name);
            }
        }
        for ((dir, is_derived), names) in groups {
            let to = if is_derived { self.dir.scratch()? } else { self.home.join(ATTIC).join(dir) };
            self.dir.take_all(dir, &names, &to)?;
        }
        self.shadow.rest();
        (self.ledger.policy, self.ledger.fingerprint) = (self.masker.policy_fingerprint(), self.masked_with);
        Ok(())
    }

    /// Git's small text files, such as refs, reflogs and a rebase's state, with their contents.
    fn notes(&self) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let top = self.dir.list("")?.into_iter().filter(|(_, kind)| *kind == FileType::RegularFile);
        let mut paths: Vec<PathBuf> = top.map(|(name, _)| name.into()).collect();
        paths.extend(NOTES.iter().flat_map(|dir| self.dir.walk(dir).unwrap_or_default()));
        paths.retain(|path| !path.ends_with("packed-refs") && !path.ends_with("shallow"));
        let texts = paths.into_iter().filter_map(|path| Some((self.dir.read(&path).ok()??, path)));
        Ok(texts.filter(|(text, _)| !text.contains(&0)).map(|(text, path)| (path, text)).collect())
    }

    /// Every object that a ref or note names.
    fn mentions(&self) -> Result<FxHashSet<Id>> {
        let packed = self.dir.packed("")?.into_iter().filter(|(name, _)| !name.starts_with(REPLACEMENTS));
        let mut ids: FxHashSet<Id> = packed.map(|(_, id)| id).collect();
        for (_, text) in self.notes()? {
            ids.extend(ID.find_iter(&text).filter_map(|id| Id::parse(id.as_bytes())));
        }
        ids.remove(&self.shadow.format.null());
        Ok(ids)
    }
}

fn shown_attic(exchange: &Exchange) -> String {
    shown(exchange.home.join(ATTIC))
}

/// Makes the agent's objects again, on the new generation's trees. What the change does not bear on keeps its id.
struct Carry<'a> {
    export: Export<'a>,
    old: &'a Journal,
    /// The real blob behind each of the old generation's.
    real_of: FxHashMap<(TreePath, Id), Id>,
    new_policy: bool,
    /// The new id of each commit, tag and tree that has been carried.
    ids: FxHashMap<Id, Id>,
    dropped: usize,
}

impl Carry<'_> {
    fn run(&mut self) -> Result<()> {
        let dir = self.export.exchange.dir.clone();
        for id in self.export.exchange.mentions()? {
            self.dropped += usize::from(self.object(id, 0).is_err());
        }
        for work_tree in dir.work_trees()? {
            let head = match dir.head_of(&work_tree) {
                Some(Target::Ref(branch)) => dir.branches()?.get(&branch).and_then(Target::id),
                head => head.and_then(|head| head.id()),
            };
            if super::patiently(|| Ok(self.index(&work_tree.join("index"), head)?.then_some(())))?.is_none() {
                return Err(Error::failure(".git/index.lock exists in the view"));
            }
        }
        self.install()?;

        let renamed = |id: Id| self.ids.get(&id).copied().unwrap_or(id);
        let exchange = &self.export.exchange;
        for (path, text) in exchange.notes()? {
            let new = ID.replace_all(&text, |id: &Captures| {
                Id::parse(&id[0]).map_or(id[0].to_vec(), |id| renamed(id).to_string().into())
            });
            dir.ensure(&path, &exchange.mask_text(&new))?;
        }
        if self.new_policy {
            dir.remove("rr-cache")?;
        }
        dir.edit_packed(|refs| {
            refs.iter_mut().filter(|(name, _)| !name.starts_with(REPLACEMENTS)).for_each(|(_, id)| *id = renamed(*id));
        })
    }

    fn install(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.export.batch);
        self.export.batch.purpose = batch.purpose;
        self.export.exchange.install(batch)
    }

    /// The new id of a commit or tag.
    fn object(&mut self, id: Id, depth: usize) -> Result<Id> {
        if let Some(known) = self.known(id) {
            return Ok(known);
        }
        match self.export.exchange.shadow.find(id)? {
            Found::Object(Object { kind: Kind::Commit, .. }) => self.commits(id)?,
            Found::Object(Object { kind: Kind::Tag, data }) if depth < 8 => {
                let (target, rest) = object::id_line(&data, "object ").ok_or_else(|| Error::failure("a bad tag"))?;
                let head = format!("object {}\n", self.object(target, depth + 1)?);
                let data = [head.into_bytes(), self.export.exchange.mask_text(rest)].concat();
                self.ids.insert(id, self.export.exchange.shadow.put(Kind::Tag, data));
            }
            Found::Object(Object { kind: Kind::Tree, .. }) => {
                let tree = self.tree(id, None)?;
                self.ids.insert(id, tree);
            }
            _ => {}
        }
        Ok(self.known(id).unwrap_or(id))
    }

    /// The new id of what needs no carrying, or has been carried.
    fn known(&mut self, id: Id) -> Option<Id> {
        let real =
            self.old.to_real(id).filter(|real| *real == id || self.export.exchange.journal.commits.contains_key(real));
        self.ids.extend(real.or(self.old.tags.contains_key(&id).then_some(id)).map(|real| (id, real)));
        self.ids.get(&id).copied()
    }

    fn commits(&mut self, tip: Id) -> Result<()> {
        let Exchange { shadow, journal, .. } = &mut *self.export.exchange;
        let is_real = |id| self.old.to_real(id).is_some_and(|real| real == id || journal.commits.contains_key(&real));
        for (id, commit) in unknown_commits(shadow, tip, |id| Ok(is_real(id) || self.ids.contains_key(&id)))? {
            let parents = commit.parents.iter().map(|&parent| self.known(parent).unwrap_or(parent)).collect();
            let mut new = commit.moved(self.tree(commit.tree, commit.parents.first().copied())?, parents);
            new.rest = self.export.exchange.mask_text(&new.rest);
            self.ids.insert(id, self.export.exchange.shadow.put(Kind::Commit, new.bytes()));
        }
        Ok(())
    }

    /// The tree of `commit` in the old generation and in the new. Both are empty if either is gone.
    fn trees(&mut self, commit: Option<Id>) -> (Id, Id) {
        let new = commit.and_then(|commit| self.known(commit));
        let exchange = &mut *self.export.exchange;
        let empty = exchange.shadow.put(Kind::Tree, Vec::new());
        let both = commit.zip(new).and_then(|(old, new)| {
            let old = self
                .old
                .commits
                .get(&old)
                .map(|it| it.tree)
                .or_else(|| Some(exchange.shadow.commit(old).ok()?.tree))?;
            exchange.shadow.tree(old).ok()?;
            Some((old, exchange.shadow_tree(Some(new)).ok()?))
        });
        both.unwrap_or((empty, empty))
    }

    fn tree(&mut self, tree: Id, parent: Option<Id>) -> Result<Id> {
        let (old, new) = self.trees(parent);
        let mut edits = Edits::new();
        for (path, change) in self.export.exchange.shadow.diff(old, tree)? {
            let node = change.new.map_or(Ok(None), |node| self.node(&path, node))?;
            edits.insert(path, node);
        }
        self.export.exchange.shadow.edit(new, &edits)
    }

    fn node(&mut self, path: &TreePath, node: Node) -> Result<Option<Node>> {
        if let Some(&real) = self.real_of.get(&(path.clone(), node.id))
            && self.export.exchange.real.has(real)?
        {
            return self.export.staged(path, Node { id: real, ..node });
        }
        let exchange = &mut *self.export.exchange;
        // Under the same policy, what is at a protected path is the agent's own text.
        if self.new_policy && !exchange.shows(path) {
            self.dropped += 1;
            return Ok(None);
        }
        if !node.is_blob() {
            return Ok(Some(node));
        }
        let content = exchange.shadow.read(node.id, Kind::Blob)?;
        let masked = exchange.blob_masker.remask(path.as_path(), content.clone());
        if masked != content {
            exchange.journal.add(Fact::Unmasked(path.clone(), exchange.blob_masker.keep(&content)?));
            exchange.masker.allow_from_history(path.as_path(), &content);
        }
        Ok(Some(Node { id: exchange.shadow.put(Kind::Blob, masked), ..node }))
    }

    /// False if the agent's git is using the index.
    fn index(&mut self, file: &Path, head: Option<Id>) -> Result<bool> {
        let (dir, format) = (self.export.exchange.dir.clone(), self.export.exchange.shadow.format);
        let snapshot = Snapshot::take(&dir, file, format)?;
        let Some(mut index) = snapshot.entries.clone() else { return dir.remove(file).map(|()| true) };
        for (path, entries) in &mut index {
            let mut carried = |entry: &Entry| Some(entry.with(self.node(path, entry.node()).ok()??.id));
            *entries = entries.iter().filter_map(&mut carried).collect();
        }
        // Or a file that the new policy shows would seem deleted.
        let (old, new) = self.trees(head);
        for (path, change) in self.export.exchange.shadow.diff(old, new)? {
            if let Some(node) = change.new.filter(|_| change.old.is_none()) {
                index.entry(path).or_insert(vec![Entry::of(node)]);
            }
        }
        self.install()?;
        snapshot.replace(&dir, file, &index, format)
    }
}
