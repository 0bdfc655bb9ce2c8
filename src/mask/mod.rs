//! The one render and restore, shared by the view, git and the commands that report.

mod blocks;
mod carry;
mod edit;
mod file;
mod known;
mod pass;
mod pin;
mod protected;
mod rights;
mod survey;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::backing::{self, FileId, Io, Tree};
use crate::detect::{self, Engine, Span};
use crate::error::{Context, Result};
use crate::policy::paths::Verdict;
use crate::project::Project;
use crate::role::Role;
use crate::secret::Secret;
use crate::store::{Inode, Store, Value};
use crate::text::shown;
pub(crate) use file::{Masking, SLOW, Subject};
use known::KnownValues;
use pass::Pass;
pub(crate) use protected::{Protected, is_git_path};
use rights::Rights;
pub(crate) use survey::Found;

/// The policy's engine, with the project's known values. It creates no state.
pub(crate) fn engine_for(project: &Project) -> Result<Engine> {
    let store = Store::exists(&project.state).then(|| Store::open(&project.state)).transpose()?;
    let key = match &store {
        Some(store) => store.key(),
        None => backing::random().context(|| "cannot get random bytes")?,
    };
    let engine = project.policy.redact.engine(key)?;
    let mut values = Protected::new(project, engine.clone())?.survey(Path::new(""), &|_, _, _| {}).values;
    values.extend(store.iter().flat_map(|store| store.cached().known.clone()));
    Ok(engine.with_known(&values))
}

/// The hidden and emptied paths, those reached through links included.
pub(crate) fn survey(project: &Project, engine: &Engine) -> Result<Vec<(PathBuf, Verdict)>> {
    Ok(Protected::new(project, engine.clone())?.survey(Path::new(""), &|_, _, _| {}).paths)
}

/// Real bytes made from the view's, and the values that were put back.
pub(crate) struct Restored {
    pub bytes: Vec<u8>,
    pub values: Vec<Secret>,
}

pub(crate) struct Masker {
    pub protected: Protected,
    pub known: KnownValues,
    pub store: Arc<Store>,
    /// Whether content is masked at all.
    pub masks: bool,
    /// Whether env files keep their names and harmless values.
    pub env_keys: bool,
    role: Role,
    lent: RwLock<FxHashMap<PathBuf, Vec<Arc<Value>>>>,
}

impl Masker {
    /// Opens the project's store. Known values come with the first [`Self::survey`].
    pub fn open(project: &Project, masks: bool, role: Role) -> Result<Self> {
        let store = Arc::new(Store::open(&project.state)?);
        let rules = project.policy.redact.engine(store.key())?;
        Ok(Self {
            protected: Protected::new(project, rules.clone())?,
            known: KnownValues::new(store.clone(), rules),
            store,
            masks: masks && project.policy.redact.enabled,
            env_keys: project.policy.redact.env_keys,
            role,
            lent: RwLock::default(),
        })
    }

    pub fn tree(&self) -> &Tree {
        &self.protected.tree
    }

    /// Walks the tree below `start` for protected files and learns their values. `enter` sees each directory before
    /// it is listed.
    pub fn survey(&self, start: &Path, enter: &survey::Enter) -> Found {
        let mut found = self.protected.survey(start, enter);
        self.known.learn(std::mem::take(&mut found.values));
        found
    }

    /// Changes whenever what [`Self::render`] gives may.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint_with(&self.known.current_engine().unwrap_or_else(|_| self.known.engine().into()))
    }

    /// The same without the known values.
    pub fn policy_fingerprint(&self) -> u64 {
        self.fingerprint_with(&self.known.rules)
    }

    fn fingerprint_with(&self, engine: &Engine) -> u64 {
        let masking = if self.masks { engine.fingerprint() } else { 0 };
        self.store.hash(&[&self.protected.paths.fingerprint().to_le_bytes(), &masking.to_le_bytes()])
    }

    /// The masked spans of `real` as the content of `path`. Fails closed: if the store cannot be read, all is one span.
    pub fn spans(&self, path: &Path, real: &[u8]) -> Vec<Span> {
        if !self.masks || self.protected.verdict(path, false).unscanned.is_some() {
            return Vec::new();
        }
        let scan = || -> Io<Vec<Span>> {
            let engine = self.known.current_engine()?;
            let mut pass = Pass::new(self, &engine, path, None, false)?;
            pass.feed(real);
            Ok(pass.finish().spans)
        };
        scan().unwrap_or_else(|_| vec![pass::filler(0..real.len() as u64, "store-unreadable".into())])
    }

    /// The view's bytes for `real` as the content of `path`, or `None` if they are the same.
    pub fn render(&self, path: &Path, real: &[u8]) -> Option<Vec<u8>> {
        let spans = self.spans(path, real);
        (!spans.is_empty()).then(|| {
            let mut view = real.to_vec();
            overlay(&spans, 0, &mut view);
            view
        })
    }

    /// An env file with only its names and harmless values left.
    pub fn render_keys(&self, path: &Path, mut content: Vec<u8>) -> Vec<u8> {
        let mut scanner = self.known.engine().env_scanner(path);
        scanner.feed(&content);
        detect::apply(&scanner.finish(), &mut content);
        content
    }

    /// Lets the view restore the placeholders of `real`, a content from history, at `path`.
    pub fn allow_from_history(&self, path: &Path, real: &[u8]) {
        let values = self.values_of(path, real);
        let mut lent = self.lent.write();
        for value in values {
            let at_path = lent.entry(path.to_owned()).or_default();
            if !at_path.iter().any(|other| other.id == value.id) {
                at_path.push(value);
            }
        }
    }

    fn values_of(&self, path: &Path, real: &[u8]) -> Vec<Arc<Value>> {
        let value = |span: &Span| {
            let secret = Secret::new(&real[span.start as usize..span.end() as usize]);
            Arc::new(Value { quiet: true, ..rights::value(&self.store, path, span, secret) })
        };
        self.spans(path, real).iter().map(value).collect()
    }

    /// Puts real values back into `view`: those of the contents in `from`, of which the first wins, then the store's.
    pub fn restore(&self, path: &Path, view: &[u8], from: &[(&Path, &[u8])]) -> Result<Restored> {
        let fail = || format!("cannot restore the values of {}", shown(path));
        let mut values = self.lent_to(path);
        let contents = self.store.current().context(fail)?;
        values.extend(contents.files.get(&path.into()).iter().flat_map(|record| contents.resolve(&record.rights)));
        drop(contents);
        values.extend(from.iter().rev().flat_map(|(path, real)| self.values_of(path, real)));

        let mut restored = Restored { bytes: view.to_vec(), values: Vec::new() };
        for (at, value) in Rights::new(values).context(fail)?.placeholders_in(view) {
            restored.bytes[at..at + value.placeholder.len()].copy_from_slice(value.secret.expose());
            restored.values.push(value.secret.clone());
        }
        Ok(restored)
    }

    fn lent_to(&self, path: &Path) -> Vec<Arc<Value>> {
        self.lent.read().get(path).cloned().unwrap_or_default()
    }

    /// Whether a placeholder written at `path` could be restored.
    pub fn has_rights(&self, path: &Path) -> bool {
        self.store.cached().has_rights(path) || self.lent.read().contains_key(path)
    }

    /// Whether the store says anything about the file.
    fn is_recorded(&self, path: &Path, id: FileId) -> bool {
        self.store.cached().record(path, Inode::from(id)).is_some()
    }

    /// As [`Self::has_values`], with what other processes have just stored.
    fn gained_values(&self, path: &Path, id: FileId) -> Io<bool> {
        drop(self.store.current()?);
        Ok(self.has_values(path, id))
    }

    /// Whether the store has values for the file.
    fn has_values(&self, path: &Path, id: FileId) -> bool {
        self.store.cached().record(path, Inode::from(id)).is_some_and(|record| !record.rights.is_empty())
    }
}

/// Writes placeholders over `bytes`, which start at `offset` in their file.
pub(crate) fn overlay(spans: &[Span], offset: u64, bytes: &mut [u8]) {
    let end = offset + bytes.len() as u64;
    for span in &spans[overlapping(spans, offset..end)] {
        let (from, to) = (span.start.max(offset), span.end().min(end));
        bytes[(from - offset) as usize..(to - offset) as usize]
            .copy_from_slice(&span.placeholder[(from - span.start) as usize..(to - span.start) as usize]);
    }
}

/// The indices of the spans that reach into `range`.
fn overlapping(spans: &[Span], range: std::ops::Range<u64>) -> std::ops::Range<usize> {
    let first = spans.partition_point(|span| span.end() <= range.start);
    first..first + spans[first..].partition_point(|span| span.start < range.end)
}
