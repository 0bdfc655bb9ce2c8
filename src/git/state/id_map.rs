//! The id map records which shadow object stands for which real one. It holds ids and paths, never content.
//!
//! Its file has one [`Fact`] on each line, and is only appended to. Each rebuild of the shadow starts a new
//! *generation* of the map, which replaces the file when it is complete.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::file::{self, VERSION};
use crate::error::{Context, Result};
use crate::git::format::{Id, Pointer, ShadowId, Target, TreePath};
use crate::text::shown;

/// A real commit that the shadow has.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exported {
    /// The commit's tree in the shadow.
    pub tree: Id,
    pub parents: Vec<Id>,
    pub time: i64,
    pub twin: Option<Id>,
    /// What `Commit::authorship` returns for the commit as the agent sees it.
    #[serde(default)]
    pub authorship: u64,
}

/// A file that LFS stores.
#[derive(Clone, Serialize, Deserialize)]
pub struct Large {
    pub path: TreePath,
    pub real: Pointer,
    /// The pointer to the content that the agent sees.
    pub shadow: Pointer,
}

/// Describes a real blob that was made from a blob of the agent's, so that the agent can be shown what it wrote.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Written {
    pub shadow: Id,
    /// The id of the real blob as the rules alone masked it at the time. If they mask it differently later, the policy
    /// has changed in a way that matters to this blob.
    pub masked: Id,
}

/// One line of the file. Where a fact has two ids, the real one is first, and a shadow id of `None` means that the
/// object is left out of the shadow.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fact {
    /// The first line, which differs in each generation.
    #[serde(rename = "journal")]
    Header {
        version: u32,
        generation: u64,
    },
    Tree(TreePath, Id, Option<Id>),
    Blob(TreePath, Id, Option<Id>),
    /// A blob that is in the real index but in no commit.
    Staged(TreePath, Id, ShadowId),
    /// The first blob at a path that has a certain set of masked values, and a keyed hash of that set. The view lets
    /// the agent put those values back in that file, as checking out an old version does.
    #[serde(rename = "lend")]
    Values(TreePath, Id, u64),
    Commit(Id, Exported),
    /// A real commit whose twin is cut, and a copy of that twin which has its parents.
    Graft(Id, Id),
    /// The commit of a submodule that a tree names, and the one that the shadow's tree names.
    Submodule(TreePath, Id, ShadowId),
    Large(Large),
    /// A path at which some version is an archive or database that holds a secret. The shadow has no version of it.
    Withheld(TreePath),
    /// A real tag object that the shadow has, and its twin if it needs one.
    Tag(Id, Option<Id>),
    /// The object that a tag's ref points at, and the object that it tags. That is `None` if it is not a tag object.
    Tagged(Id, Option<Id>),
    /// The name of a pack that veilfs has put in the shadow.
    Pack(String),
    /// An object that veilfs has put in the shadow as a loose file.
    Loose(Id),
    /// A real commit, and the agent's commit that it was made from.
    Landed(Id, ShadowId),
    /// A real commit that is the agent's work, which the agent may therefore rewrite.
    Own(Id),
    /// A protected blob that known values were learned from.
    Source(TreePath, Id),
    Written(TreePath, Id, Written),
    /// A blob as the agent had it before a rebuild masked more of it.
    Unmasked(TreePath, Id),
}

/// The facts of one generation, arranged for looking up. They are changed only by adding a [`Fact`].
#[derive(Default)]
pub struct IdMap {
    /// The shadow's id for each real tree and blob at a path, or `None` if it is left out.
    pub entries: FxHashMap<(TreePath, Id), Option<Id>>,
    pub staged: FxHashMap<(TreePath, Id), Id>,
    /// For each path, the committed blobs that have masked spans, each with its id in the shadow.
    pub masked: FxHashMap<TreePath, Vec<(Id, ShadowId)>>,
    /// The trees and blobs that have been put in the shadow.
    pub present: FxHashSet<Id>,
    pub commits: FxHashMap<Id, Exported>,
    pub grafts: FxHashMap<Id, Id>,
    pub submodules: FxHashMap<(TreePath, Id), Id>,
    /// The files in LFS, by the hash that the shadow's pointer has.
    pub large: FxHashMap<Id, Large>,
    pub tags: FxHashMap<Id, Option<Id>>,
    pub tagged: FxHashMap<Id, Option<Id>>,
    pub packs: Vec<String>,
    pub loose: Vec<Id>,
    pub own: FxHashSet<Id>,
    pub written: FxHashMap<(TreePath, Id), Written>,
    pub unmasked: FxHashMap<TreePath, Vec<Id>>,
    value_sets: FxHashSet<(TreePath, u64)>,
    sources: FxHashSet<(TreePath, Id)>,
    real_of: FxHashMap<Id, Id>,
    /// The facts that outlast a rebuild, and that each new generation therefore starts with.
    lasting: Vec<Fact>,
    file: PathBuf,
    header: Vec<u8>,
    /// How many bytes of the file are in memory. It is 0 for a generation that has not been written yet.
    length: u64,
    unwritten: Vec<u8>,
}

impl IdMap {
    pub fn at(file: PathBuf) -> Self {
        Self { file, ..Self::default() }
    }

    /// Forgets what is in memory. After a failure, it may speak of objects that were never written.
    pub fn unload(&mut self) {
        *self = Self::at(self.file.clone());
    }

    /// Reads what other processes have written to the file. Returns those new facts that the masker must be told of.
    pub fn refresh(&mut self) -> Result<Vec<Fact>> {
        let path = self.file.clone();
        let failed = || format!("cannot read {}", shown(&path));
        let mut file = match File::open(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            file => file.context(failed)?,
        };
        let mut header = vec![0; self.header.len()];
        if file.read_exact(&mut header).is_err() || header != self.header {
            self.unload();
        }
        let mut text = Vec::new();
        file.seek(SeekFrom::Start(self.length)).and_then(|_| file.read_to_end(&mut text)).context(failed)?;
        let mut news = Vec::new();
        // A last line with no end was left by a process that was killed, and is ignored.
        for line in text.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            let fact = serde_json::from_slice(line).map_err(|_| file::damaged(&path))?;
            match &fact {
                Fact::Header { version, .. } => {
                    file::check_version(*version, &path)?;
                    self.header = line.to_vec();
                }
                Fact::Values(..) | Fact::Source(..) | Fact::Unmasked(..) | Fact::Withheld(_) => news.push(fact.clone()),
                _ => {}
            }
            self.apply(fact);
            self.length += line.len() as u64;
        }
        Ok(news)
    }

    /// Whether the file holds a generation.
    pub fn is_stored(&self) -> bool {
        self.length > 0
    }

    /// Starts a new generation, and returns the old one.
    pub fn start_generation(&mut self) -> Self {
        let old = std::mem::replace(self, Self::at(self.file.clone()));
        self.add(Fact::Header { version: VERSION, generation: jiff::Timestamp::now().as_nanosecond() as u64 });
        self.header = self.unwritten.clone();
        old.lasting.iter().for_each(|fact| self.add(fact.clone()));
        old
    }

    pub fn add(&mut self, fact: Fact) {
        self.add_if_new(fact);
    }

    pub fn add_if_new(&mut self, fact: Fact) -> bool {
        let is_new = self.apply(fact.clone());
        if is_new {
            serde_json::to_writer(&mut self.unwritten, &fact).expect("a fact is JSON");
            self.unwritten.push(b'\n');
        }
        is_new
    }

    /// Writes the new facts, unless they belong to a generation that is still being built.
    pub fn flush(&mut self) -> Result<()> {
        if self.length > 0 && !self.unwritten.is_empty() {
            let append = |file: File| {
                file.set_len(self.length)?;
                file.write_all_at(&self.unwritten, self.length).and_then(|()| file.sync_data())
            };
            let file = File::options().write(true).open(&self.file);
            file.and_then(append).context(|| format!("cannot write {}", shown(&self.file)))?;
            self.length += std::mem::take(&mut self.unwritten).len() as u64;
        }
        Ok(())
    }

    /// Writes the new generation over the old one's file.
    pub fn replace_file(&mut self) -> Result<()> {
        file::replace(&self.file, &self.unwritten)?;
        self.length = std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }

    /// Returns the real commit that a commit of the shadow stands for.
    pub fn to_real(&self, id: Id) -> Option<Id> {
        if self.commits.contains_key(&id) { Some(id) } else { self.real_of.get(&id).copied() }
    }

    /// Returns the shadow's id for a real commit or tag, if the shadow has it.
    pub fn to_shadow(&self, real: Id) -> Option<Id> {
        let twin = self.commits.get(&real).map(|commit| commit.twin).or_else(|| self.tags.get(&real).copied())?;
        Some(twin.unwrap_or(real))
    }

    /// Translates what a real ref points at to the shadow, as far as it is known.
    pub fn shadow_target(&self, target: &Target) -> Target {
        target.id().and_then(|id| self.to_shadow(id)).map_or_else(|| target.clone(), Target::Id)
    }

    /// Translates what a ref of the shadow points at to the real repository, as far as it is known.
    pub fn real_target(&self, target: &Target) -> Target {
        target.id().and_then(|id| self.to_real(id)).map_or_else(|| target.clone(), Target::Id)
    }

    /// Whether a commit of the shadow stands for one that a real ref has reached.
    pub fn has_landed(&self, id: Id) -> bool {
        self.to_real(id).is_some_and(|real| self.commits.contains_key(&real))
    }

    /// Returns the commits at which the shadow's history ends, because it lacks one of their parents.
    pub fn boundary(&self) -> impl Iterator<Item = (&Id, &Exported)> {
        self.commits.iter().filter(|(_, commit)| commit.parents.iter().any(|id| !self.commits.contains_key(id)))
    }

    /// Enters a fact in the tables. Returns false if it is known already and need not be written.
    fn apply(&mut self, fact: Fact) -> bool {
        let lasting = matches!(fact, Fact::Own(_) | Fact::Source(..) | Fact::Written(..) | Fact::Unmasked(..));
        let copy = lasting.then(|| fact.clone());
        match fact {
            Fact::Tree(path, real, shadow) => self.enter(path, real, shadow),
            Fact::Blob(path, real, shadow) => {
                if let Some(shadow) = shadow.filter(|&shadow| shadow != real) {
                    self.masked.entry(path.clone()).or_default().push((real, ShadowId(shadow)));
                }
                self.enter(path, real, shadow);
            }
            Fact::Staged(path, real, ShadowId(shadow)) => {
                self.present.insert(shadow);
                self.staged.insert((path, real), shadow);
            }
            Fact::Commit(id, commit) => {
                self.real_of.extend(commit.twin.map(|twin| (twin, id)));
                self.commits.insert(id, commit);
            }
            Fact::Graft(real, graft) => {
                self.real_of.insert(graft, real);
                self.grafts.insert(real, graft);
            }
            Fact::Submodule(path, real, ShadowId(shadow)) => drop(self.submodules.insert((path, real), shadow)),
            Fact::Large(large) => drop(self.large.insert(large.shadow.hash, large)),
            Fact::Values(path, _, values) => return self.value_sets.insert((path, values)),
            Fact::Tag(id, twin) => drop(self.tags.insert(id, twin)),
            Fact::Tagged(id, target) => return self.tagged.insert(id, target).is_none(),
            Fact::Loose(id) => self.loose.push(id),
            Fact::Pack(name) => self.packs.push(name),
            Fact::Landed(real, ShadowId(shadow)) => return self.real_of.insert(shadow, real) != Some(real),
            Fact::Own(id) if !self.own.insert(id) => return false,
            Fact::Source(path, id) if !self.sources.insert((path.clone(), id)) => return false,
            Fact::Header { .. } | Fact::Withheld(_) | Fact::Own(_) | Fact::Source(..) => {}
            Fact::Written(path, real, written) => {
                let key = (path, real);
                // If the blob was exported with other content, it and the trees above it must be exported again.
                if self.entries.get(&key).is_some_and(|&shown| shown != Some(written.shadow)) {
                    self.entries.retain(|entry, _| *entry != key && entry.0.below(&key.0).is_none());
                }
                self.staged.remove(&key);
                self.written.insert(key, written);
            }
            Fact::Unmasked(path, id) => self.unmasked.entry(path).or_default().push(id),
        }
        self.lasting.extend(copy);
        true
    }

    fn enter(&mut self, path: TreePath, real: Id, shadow: Option<Id>) {
        self.present.extend(shadow);
        self.entries.insert((path, real), shadow);
    }
}
