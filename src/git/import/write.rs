//! Writes rebuilt commits to the real repository, once nothing speaks against them, and signs them if the user asks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use rustc_hash::FxHashMap;

use super::{Importer, Made, Rebuilt};
use crate::error::{Context, Error, Result};
use crate::git::format::{Commit, Id, Kind, pack};
use crate::git::state::Fact;

impl Importer<'_> {
    /// Writes the commits for a branch, records which of the agent's they were made from, and returns the real tip.
    pub fn write(mut self, Rebuilt { tip, made, .. }: Rebuilt) -> Result<Id> {
        let mut facts = Vec::new();
        for (path, real, shadow) in &made.blobs {
            let (view, content) =
                (self.shadow.objects.read(shadow.0, Kind::Blob)?, self.real.objects.read(*real, Kind::Blob)?);
            facts.push(Fact::Written(path.clone(), *real, self.masking.written(path, &view, &content)?));
        }
        let signs = self.signs();
        if signs {
            made.commits.iter().for_each(|(id, ..)| drop(self.real.objects.unwritten.remove(id)));
        }
        self.write_content(&made)?;
        let mut signed = FxHashMap::default();
        for (id, mut commit, shadow) in made.commits {
            if signs {
                commit.parents.iter_mut().for_each(|parent| *parent = signed.get(parent).copied().unwrap_or(*parent));
                let is_users = self.real.objects.has(id)? && !self.id_map.own.contains(&id);
                let new = if is_users { id } else { self.sign(&commit)? };
                facts.extend((!is_users).then_some(Fact::Own(new)));
                signed.insert(id, new);
            }
            facts.push(Fact::Landed(signed.get(&id).copied().unwrap_or(id), shadow));
        }
        facts.into_iter().for_each(|fact| self.id_map.add(fact));
        self.id_map.flush().map(|()| signed.get(&tip).copied().unwrap_or(tip))
    }

    /// Writes the commits for a stash or a tag. The id map is not told what they were made from, so the same commits
    /// are judged afresh if the agent puts them on a branch.
    pub fn write_aside(mut self, rebuilt: Rebuilt) -> Result<()> {
        self.write_content(&rebuilt.made)
    }

    pub fn signs(&self) -> bool {
        self.masking.masker.policy().git.sign && self.real.config.is_on("commit.gpgsign")
    }

    fn write_content(&mut self, made: &Made) -> Result<()> {
        for (large, file) in &made.large {
            let content = std::fs::read(file).context(|| format!("cannot read back {}", large.path))?;
            self.real.write_file(&self.real.large_file(large.real), &content)?;
        }
        self.write_objects()
    }

    /// Writes the unwritten real objects to the real repository.
    pub fn write_objects(&mut self) -> Result<()> {
        let mut new = std::mem::take(&mut self.real.objects.unwritten);
        // Git claims to have the empty tree even where it is not stored, and `git fsck` then misses it.
        new.retain(|&id, _| id == self.real.objects.empty_tree || !self.real.objects.has(id).unwrap_or(false));
        if new.is_empty() {
            return Ok(());
        }
        // Only new commits count as the agent's own, so that it cannot claim one of the user's by recreating it.
        new.iter().filter(|(_, it)| it.kind == Kind::Commit).for_each(|(&id, _)| self.id_map.add(Fact::Own(id)));
        self.id_map.flush()?;
        self.real.unpack(&pack::pack(self.real.format, &new).data)
    }

    /// Has git make `commit` again with the user's signature, and returns the new id.
    fn sign(&self, commit: &Commit) -> Result<Id> {
        let mut command = self.real.as_user(&["commit-tree", "-S", &commit.tree.to_string()])?;
        command.args(commit.parents.iter().flat_map(|parent| ["-p".into(), parent.to_string()]));
        for role in ["author", "committer"] {
            let parts = commit.header(role).and_then(|line| {
                let (name, rest) = line.split_once_str(" <")?;
                let (email, date) = rest.split_once_str("> ")?;
                Some([("NAME", name.into()), ("EMAIL", email.into()), ("DATE", [b"@", date].concat())])
            });
            for (key, value) in parts.ok_or_else(|| Error::failure(format!("a commit has no valid {role}")))? {
                command.env(format!("GIT_{}_{key}", role.to_uppercase()), OsStr::from_bytes(&value));
            }
        }
        let id = self.real.write(&mut command, commit.message()).context(|| "it cannot be signed")?;
        Id::parse(id.trim_end()).ok_or_else(|| Error::failure("git made no signed commit"))
    }
}
