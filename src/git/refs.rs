//! Refs, and reading and writing the shadow's by git's own locking protocol.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::dir::Dir;
use super::object::Id;
use crate::error::{Error, Result};

pub(super) const HEAD: &str = "HEAD";
pub(super) const BRANCHES: &str = "refs/heads/";
pub(super) const REPLACEMENTS: &str = "refs/replace/";
const PACKED: &str = "packed-refs";

/// Files whose presence says that an operation waits to be continued, with its name.
pub(super) const OPERATIONS: [(&str, &str); 6] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("BISECT_LOG", "bisection"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Target {
    Id(Id),
    Ref(String),
}

impl Target {
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text.trim().strip_prefix(b"ref: ") {
            Some(name) => name.to_str().ok().filter(|name| is_valid(name)).map(|name| Self::Ref(name.into())),
            None => Id::parse(text.trim()).map(Self::Id),
        }
    }

    pub fn text(&self) -> String {
        match self {
            Self::Id(id) => format!("{id}\n"),
            Self::Ref(name) => format!("ref: {name}\n"),
        }
    }

    pub fn id(&self) -> Option<Id> {
        if let Self::Id(id) = self { Some(*id) } else { None }
    }
}

/// By full name, with `HEAD` among them.
pub(super) type Refs = BTreeMap<String, Target>;

/// The object that `name` stands for.
pub(super) fn resolve(refs: &Refs, name: &str) -> Option<Id> {
    match refs.get(name)? {
        Target::Id(id) => Some(*id),
        Target::Ref(other) => refs.get(other)?.id(),
    }
}

pub(super) fn set(refs: &mut Refs, name: &str, target: Option<Target>) {
    match target {
        Some(target) => refs.insert(name.into(), target),
        None => refs.remove(name),
    };
}

pub(super) fn short(name: &str) -> &str {
    name.strip_prefix(BRANCHES).unwrap_or(name)
}

/// The rules of git-check-ref-format(1).
fn is_valid(name: &str) -> bool {
    name.starts_with("refs/")
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_ascii_control() || " ~^:?*[\\".contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
}

impl Dir {
    /// The shadow's `HEAD` and branches. A branch that cannot be read points at itself, and so at nothing.
    pub fn branches(&self) -> Result<Refs> {
        let head = self.read(HEAD)?.and_then(|text| Target::parse(&text));
        let mut refs = Refs::from([(HEAD.into(), head.ok_or_else(|| Error::failure("the shadow has no valid HEAD"))?)]);
        // Loose refs first: `git pack-refs` writes the packed file before it removes them.
        for path in self.walk(BRANCHES)? {
            let Some(name) = path.to_str().filter(|name| is_valid(name)) else { continue };
            if let Some(text) = self.read(name).unwrap_or(Some(Vec::new())) {
                refs.insert(name.into(), Target::parse(&text).unwrap_or_else(|| Target::Ref(name.into())));
            }
        }
        for (name, id) in self.packed(BRANCHES)? {
            refs.entry(name).or_insert(Target::Id(id));
        }
        Ok(refs)
    }

    /// The packed refs whose names start with `prefix`.
    pub fn packed(&self, prefix: &str) -> Result<BTreeMap<String, Id>> {
        let text = self.read(PACKED)?.unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.to_str().ok()?.split_once(' '));
        let wanted = lines.filter(|(_, name)| name.starts_with(prefix) && is_valid(name));
        Ok(wanted.filter_map(|(id, name)| Some((name.into(), Id::parse(id)?))).collect())
    }

    pub fn edit_packed(&self, edit: impl FnOnce(&mut BTreeMap<String, Id>)) -> Result<()> {
        let lock = super::patiently(|| self.lock(PACKED, b""))?;
        let lock = lock.ok_or_else(|| Error::failure(".git/packed-refs.lock exists in the view"))?;
        let mut refs = self.packed("")?;
        edit(&mut refs);
        let lines: String = refs.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        // Git ignores a trait that it does not know, and GitPython refuses a header without "peeled" in it.
        lock.write(format!("# pack-refs with: sorted unpeeled \n{lines}").as_bytes())?;
        lock.commit()
    }

    /// Sets many refs at once, whatever they were.
    pub fn overwrite(&self, refs: &[(&str, Option<&Target>)]) -> Result<()> {
        if refs.is_empty() {
            return Ok(());
        }
        self.edit_packed(|packed| {
            for (name, target) in refs {
                match target.and_then(Target::id) {
                    Some(id) => packed.insert((*name).into(), id),
                    None => packed.remove(*name),
                };
            }
        })?;
        refs.iter().try_for_each(|(name, target)| match target {
            Some(target @ Target::Ref(_)) => self.put(name, target.text().as_bytes()),
            _ => self.remove(name),
        })
    }

    /// Moves or deletes `name` if it is still `old`.
    pub fn swap(&self, name: &str, old: &Target, new: Option<&Target>) -> Result<bool> {
        let Some(lock) = self.lock(name, new.map(Target::text).unwrap_or_default().as_bytes())? else {
            return Ok(false);
        };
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

    /// The directories that hold a `HEAD` and an index: the top, and one for each work tree that the agent added.
    pub fn work_trees(&self) -> Result<Vec<PathBuf>> {
        let added = self.list("worktrees")?.into_iter().map(|(name, _)| Path::new("worktrees").join(name));
        Ok([PathBuf::new()].into_iter().chain(added).collect())
    }

    /// Whether the agent is in the middle of a rebase, a merge or the like in this work tree.
    pub fn is_busy(&self, work_tree: &Path) -> bool {
        OPERATIONS.iter().any(|(file, _)| self.has(work_tree.join(file)))
    }

    pub fn head_of(&self, work_tree: &Path) -> Option<Target> {
        Target::parse(&self.read(work_tree.join(HEAD)).ok()??)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_git_refuses_are_not_refs() {
        for bad in ["refs/heads/../../config", "refs/heads/a b", "refs/heads/a\n", "refs/heads/x.lock", "config"] {
            assert!(!is_valid(bad), "{bad}");
        }
        assert!(is_valid("refs/heads/fix/naïve-1.2"));
    }
}
