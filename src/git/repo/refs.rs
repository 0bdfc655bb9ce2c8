//! Reads and writes the shadow's refs.
//!
//! The agent's git may be running at the same time, so this follows git's own locking protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::dir::{ShadowDir, patiently};
use crate::error::{Error, Result};
use crate::git::format::{BRANCHES, HEAD, Id, OPERATIONS, Refs, TAGS, Target, refs};

const PACKED: &str = "packed-refs";
const STASH: &str = "refs/stash";
/// The commits of a rebase that veilfs had to end are kept under this prefix, in both repositories.
pub const UNFINISHED: &str = "refs/veilfs/unfinished/";

/// The shadow's `HEAD` and branches at one moment.
pub struct ShadowRefs {
    pub refs: Refs,
    /// Whether the agent was in the middle of a rebase, a merge or the like while they were read.
    pub is_busy: bool,
}

impl ShadowDir {
    pub fn snapshot_refs(&self) -> Result<ShadowRefs> {
        let was_busy = self.is_busy(Path::new(""));
        Ok(ShadowRefs { refs: self.branches()?, is_busy: was_busy || self.is_busy(Path::new("")) })
    }

    /// Reads `HEAD` and the branches. A branch that cannot be read is returned as a symbolic ref to itself, so that it
    /// resolves to nothing and yet does not count as deleted.
    pub fn branches(&self) -> Result<Refs> {
        let head = self.read(HEAD)?.and_then(|text| Target::parse(&text));
        let mut refs = Refs::from([(HEAD.into(), head.ok_or_else(|| Error::failure("the shadow has no valid HEAD"))?)]);
        refs.append(&mut self.refs_below(BRANCHES)?);
        Ok(refs)
    }

    fn refs_below(&self, prefix: &str) -> Result<Refs> {
        let mut refs = Refs::new();
        // Loose refs are read first, because `git pack-refs` writes the packed file before it removes them.
        for path in self.walk(prefix)? {
            let Some(name) = path.to_str().filter(|name| refs::is_valid(name)) else { continue };
            if let Some(text) = self.read(name).unwrap_or(Some(Vec::new())) {
                refs.insert(name.into(), Target::parse(&text).unwrap_or_else(|| Target::Ref(name.into())));
            }
        }
        for (name, id) in self.packed(prefix)? {
            refs.entry(name).or_insert(Target::Id(id));
        }
        Ok(refs)
    }

    /// Returns what can hold work that no branch has: the tags, each stash as `refs/stash/ID`, each added work tree on
    /// a detached commit as `refs/worktrees/NAME`, and the unfinished rebases.
    pub fn other_refs(&self) -> Result<BTreeMap<String, Id>> {
        let mut refs = self.refs_below(TAGS)?;
        refs.append(&mut self.refs_below(UNFINISHED)?);
        let log = self.read(format!("logs/{STASH}"))?.unwrap_or_default();
        let stashes = log.lines().filter_map(|line| Id::parse(line.fields().nth(1)?));
        refs.extend(stashes.map(|id| (format!("{STASH}/{}", id.short()), Target::Id(id))));
        for tree in self.work_trees()?.iter().skip(1) {
            refs.extend(self.head_of(tree).map(|head| (format!("refs/{}", tree.display()), head)));
        }
        let valid = refs.into_iter().filter(|(name, _)| refs::is_valid(name));
        Ok(valid.filter_map(|(name, target)| Some((name, target.id()?))).collect())
    }

    /// Reads the packed refs whose names start with `prefix`.
    pub fn packed(&self, prefix: &str) -> Result<BTreeMap<String, Id>> {
        let text = self.read(PACKED)?.unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.to_str().ok()?.split_once(' '));
        let wanted = lines.filter(|(_, name)| name.starts_with(prefix) && refs::is_valid(name));
        Ok(wanted.filter_map(|(id, name)| Some((name.into(), Id::parse(id)?))).collect())
    }

    pub fn edit_packed(&self, edit: impl FnOnce(&mut BTreeMap<String, Id>)) -> Result<()> {
        let lock = patiently(|| self.lock(PACKED, b""))?;
        let lock = lock.ok_or_else(|| self.locked_by_agent(PACKED))?;
        let mut refs = self.packed("")?;
        edit(&mut refs);
        let lines: String = refs.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        // GitPython refuses a header without "peeled" in it. Git ignores the word "unpeeled", which it does not know.
        lock.write(format!("# pack-refs with: sorted unpeeled \n{lines}").as_bytes())?;
        lock.commit()
    }

    /// Returns the error for a file whose lock the agent's git did not give up in time.
    pub fn locked_by_agent(&self, file: &str) -> Error {
        Error::failure(format!("{}.lock exists in the view", self.in_project(file).display()))
    }

    /// Points `name` at `target`, without a lock and whatever its old value is.
    pub fn set_ref(&self, name: &str, target: &Target) -> Result<()> {
        self.put(name, target.text().as_bytes())
    }

    /// Sets or deletes many refs at once, whatever their old values are.
    pub fn overwrite(&self, refs: &[(&str, Option<&Target>)]) -> Result<()> {
        if refs.is_empty() {
            return Ok(());
        }
        let names: BTreeSet<&str> = refs.iter().map(|(name, _)| *name).collect();
        self.edit_packed(|packed| {
            packed.retain(|name, _| !names.contains(&name[..]));
            packed.extend(refs.iter().filter_map(|&(name, target)| Some((name.into(), target?.id()?))));
        })?;
        refs.iter().try_for_each(|(name, target)| match target {
            Some(target @ Target::Ref(_)) => self.set_ref(name, target),
            _ => self.remove(name),
        })
    }

    /// Moves or deletes `name` if it still points at `old`, and returns whether it did.
    pub fn swap(&self, name: &str, old: &Target, new: Option<&Target>) -> Result<bool> {
        let text = new.map(Target::text).unwrap_or_default();
        let Some(lock) = self.lock(name, text.as_bytes())? else { return Ok(false) };
        let now = match self.read(name)? {
            Some(text) => Target::parse(&text),
            None => self.packed(name)?.remove(name).map(Target::Id),
        };
        if now.as_ref() != Some(old) {
            return Ok(false);
        }
        match new {
            Some(_) => lock.commit()?,
            None => self.overwrite(&[(name, None)]).and_then(|()| self.remove(format!("logs/{name}")))?,
        }
        Ok(true)
    }

    /// Adds a line to a reflog, which is how the agent finds a commit that a ref has left.
    pub fn log_move(&self, name: &str, old: Id, new: Id) -> Result<()> {
        let path = format!("logs/{name}");
        let now = jiff::Timestamp::now().as_second();
        let line = format!("{old} {new} veilfs <> {now} +0000\tveilfs: follow the project\n");
        self.put(&path, &[&self.read(&path).ok().flatten().unwrap_or_default(), line.as_bytes()].concat())
    }

    /// Lists the directories that hold a `HEAD` and an index: first the top, then one for each added work tree.
    pub fn work_trees(&self) -> Result<Vec<PathBuf>> {
        let added = self.list("worktrees")?.into_iter().map(|entry| Path::new("worktrees").join(entry.name));
        Ok([PathBuf::new()].into_iter().chain(added).collect())
    }

    /// Whether the agent is in the middle of a rebase, a merge or the like in this work tree.
    pub fn is_busy(&self, work_tree: &Path) -> bool {
        self.operation(work_tree).is_some()
    }

    /// Names the operation that the agent has begun in this work tree and not finished.
    pub fn operation(&self, work_tree: &Path) -> Option<&'static str> {
        OPERATIONS.iter().find(|(file, _)| self.has(work_tree.join(file))).map(|(_, name)| *name)
    }

    pub fn head_of(&self, work_tree: &Path) -> Option<Target> {
        Target::parse(&self.read(work_tree.join(HEAD)).ok()??)
    }
}
