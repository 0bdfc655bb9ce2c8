//! The lasting record of which shadow object stands for which real one. It holds ids and paths, never content.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::ledger::{self, VERSION};
use super::object::Id;
use super::path::TreePath;
use crate::error::{Context, Result};
use crate::text::shown;

/// A real commit that the shadow has.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Exported {
    /// Its tree in the shadow.
    pub tree: Id,
    pub parents: Vec<Id>,
    pub time: i64,
    pub twin: Option<Id>,
}

/// A real blob that was made from one of the agent's, and so is shown as that.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Written {
    pub shadow: Id,
    /// What the rules alone made of the real blob at the time, to tell whether a new policy bears on it.
    pub masked: Id,
}

/// One line of the file. Where there are two ids, the real one is first; `None` means "left out".
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fact {
    /// The first line. A new generation starts with each rebuild.
    Journal {
        version: u32,
        generation: u64,
    },
    Tree(TreePath, Id, Option<Id>),
    Blob(TreePath, Id, Option<Id>),
    /// A blob that is in no commit.
    Staged(TreePath, Id, Id),
    /// The first blob at a path with one set of masked values, and a keyed hash of that set.
    Lend(TreePath, Id, u64),
    Commit(Id, Exported),
    Tag(Id, Option<Id>),
    /// What the object of a ref tags. `None` if it is not a tag.
    Tagged(Id, Option<Id>),
    Pack(String),
    /// A real commit, and the agent's commit that it was made from.
    Landed(Id, Id),

    // These outlast a rebuild.
    /// A real commit that is the agent's work, and so the agent's to rewrite.
    Own(Id),
    /// A protected blob that gives known values.
    Source(TreePath, Id),
    Written(TreePath, Id, Written),
    /// A blob that the agent had, before a rebuild masked more of it.
    Unmasked(TreePath, Id),
}

#[derive(Default)]
pub(super) struct Journal {
    pub entries: FxHashMap<(TreePath, Id), Option<Id>>,
    pub staged: FxHashMap<(TreePath, Id), Id>,
    /// For each path, the committed blobs that have masked spans, each with its shadow.
    pub masked: FxHashMap<TreePath, Vec<(Id, Id)>>,
    /// The trees and blobs that have been put in the shadow.
    pub present: FxHashSet<Id>,
    pub commits: FxHashMap<Id, Exported>,
    pub tags: FxHashMap<Id, Option<Id>>,
    pub tagged: FxHashMap<Id, Option<Id>>,
    pub packs: Vec<String>,
    pub own: FxHashSet<Id>,
    pub written: FxHashMap<(TreePath, Id), Written>,
    pub unmasked: FxHashMap<TreePath, Vec<Id>>,
    lent: FxHashSet<(TreePath, u64)>,
    real_of: FxHashMap<Id, Id>,
    lasting: Vec<Fact>,
    file: PathBuf,
    header: Vec<u8>,
    /// How much of the file is in memory. 0 for a generation that has not been written yet.
    length: u64,
    unwritten: Vec<u8>,
}

impl Journal {
    pub fn at(file: PathBuf) -> Self {
        Self { file, ..Self::default() }
    }

    /// Drops what is in memory, which after a failure may speak of objects that were never written.
    pub fn unload(&mut self) {
        *self = Self::at(self.file.clone());
    }

    /// Catches up with the file. Returns the new facts that the masker must hear of.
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
        // A last line with no end is from a process that was killed.
        for line in text.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            let fact = serde_json::from_slice(line).context(failed)?;
            match &fact {
                Fact::Journal { version, .. } => {
                    ledger::check_version(*version, &path)?;
                    self.header = line.to_vec();
                }
                Fact::Lend(..) | Fact::Source(..) | Fact::Unmasked(..) => news.push(fact.clone()),
                _ => {}
            }
            self.apply(fact);
            self.length += line.len() as u64;
        }
        Ok(news)
    }

    /// Starts a new generation, and returns the old one.
    pub fn renew(&mut self) -> Self {
        let old = std::mem::replace(self, Self::at(self.file.clone()));
        self.add(Fact::Journal { version: VERSION, generation: jiff::Timestamp::now().as_nanosecond() as u64 });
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
                file.write_all_at(&self.unwritten, self.length)?;
                file.sync_data()
            };
            let file = File::options().write(true).open(&self.file);
            file.and_then(append).context(|| format!("cannot write {}", shown(&self.file)))?;
            self.length += std::mem::take(&mut self.unwritten).len() as u64;
        }
        Ok(())
    }

    /// Puts the new generation in the old one's place.
    pub fn take_over(&mut self) -> Result<()> {
        ledger::replace(&self.file, &self.unwritten)?;
        self.length = std::mem::take(&mut self.unwritten).len() as u64;
        Ok(())
    }

    /// The real commit that a commit of the shadow stands for.
    pub fn to_real(&self, id: Id) -> Option<Id> {
        if self.commits.contains_key(&id) { Some(id) } else { self.real_of.get(&id).copied() }
    }

    /// Whether a commit of the shadow stands for one that a real ref has reached.
    pub fn has_landed(&self, id: Id) -> bool {
        self.to_real(id).is_some_and(|real| self.commits.contains_key(&real))
    }

    /// The commits that have a parent which the shadow lacks.
    pub fn boundary(&self) -> impl Iterator<Item = (&Id, &Exported)> {
        self.commits.iter().filter(|(_, commit)| commit.parents.iter().any(|id| !self.commits.contains_key(id)))
    }

    /// False if the fact is known already.
    fn apply(&mut self, fact: Fact) -> bool {
        let lasting = matches!(fact, Fact::Own(_) | Fact::Source(..) | Fact::Written(..) | Fact::Unmasked(..));
        let copy = lasting.then(|| fact.clone());
        match fact {
            Fact::Journal { .. } => {}
            Fact::Tree(path, real, shadow) => self.enter(path, real, shadow),
            Fact::Blob(path, real, shadow) => {
                if let Some(shadow) = shadow.filter(|&shadow| shadow != real) {
                    self.masked.entry(path.clone()).or_default().push((real, shadow));
                }
                self.enter(path, real, shadow);
            }
            Fact::Staged(path, real, shadow) => {
                self.present.insert(shadow);
                self.staged.insert((path, real), shadow);
            }
            Fact::Commit(id, commit) => {
                self.real_of.extend(commit.twin.map(|twin| (twin, id)));
                self.commits.insert(id, commit);
            }
            Fact::Lend(path, _, values) => return self.lent.insert((path, values)),
            Fact::Tag(id, twin) => drop(self.tags.insert(id, twin)),
            Fact::Tagged(id, target) => return self.tagged.insert(id, target).is_none(),
            Fact::Pack(name) => self.packs.push(name),
            Fact::Landed(real, shadow) => return self.real_of.insert(shadow, real) != Some(real),
            Fact::Own(id) if !self.own.insert(id) => return false,
            Fact::Source(path, id) => {
                if self.lasting.iter().any(|old| matches!(old, Fact::Source(p, i) if *i == id && *p == path)) {
                    return false;
                }
            }
            Fact::Own(_) => {}
            Fact::Written(path, real, written) => {
                let key = (path, real);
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
