//! Everything that masking needs for one session of one project.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

use super::around::Around;
use super::known::KnownValues;
use super::pass::Searches;
use super::passwords::PasswordSearch;
use super::protected::Protected;
use super::survey::{Enter, Found};
use crate::backing::Tree;
use crate::detect::Engine;
use crate::error::Result;
use crate::policy::Policy;
use crate::project::Project;
use crate::role::Role;
use crate::secret::Secret;
use crate::store::{Store, Value, ValueId};

/// Values in the order in which they were found, and their ids.
type History = (Vec<Arc<Value>>, FxHashSet<ValueId>);

pub(crate) struct Masker {
    pub project: Project,
    pub protected: Protected,
    pub(super) around: RwLock<Option<Arc<Around>>>,
    pub known: KnownValues,
    pub store: Arc<Store>,
    /// False for a view that masks nothing, whatever the policy says.
    may_mask: bool,
    policy_changed: RwLock<Option<Instant>>,
    pub(super) role: Role,
    /// The values that each path has shown in this session, or has held in git's history. The agent may write their
    /// placeholders there at any time, but they are stored only once it does.
    pub(super) history: RwLock<FxHashMap<PathBuf, History>>,
}

impl Masker {
    /// Opens the project's store. Known values come with the first [`Self::survey`].
    pub fn open(project: &Project, masks: bool, role: Role) -> Result<Self> {
        let store = Arc::new(Store::open(&project.state)?);
        let rules = project.policy.redact.engine(store.key())?;
        super::given::mend(&store, project, &rules);
        Ok(Self {
            project: project.clone(),
            protected: Protected::new(project, rules.clone(), Some(store.clone()))?,
            around: RwLock::new(Around::of(project, &rules)?.map(Arc::new)),
            known: KnownValues::new(store.clone(), rules),
            store,
            may_mask: masks,
            policy_changed: RwLock::default(),
            role,
            history: RwLock::default(),
        })
    }

    /// The policy that is in force. It can change while a view runs, so ask anew for each piece of work.
    pub fn policy(&self) -> Arc<Policy> {
        self.protected.policy()
    }

    /// Puts `policy` in force. The caller must survey the project again, and drop what is cached of it.
    pub fn set_policy(&self, policy: Arc<Policy>) -> Result<()> {
        let rules = policy.redact.engine(self.store.key())?;
        let around = Around::of(&self.project_under(&policy), &rules)?;
        *self.around.write() = around.map(Arc::new);
        self.protected.set_policy(policy, rules.clone());
        self.known.set_rules(rules);
        *self.policy_changed.write() = Some(Instant::now());
        Ok(())
    }

    /// How long ago the policy changed, if it has since the start.
    pub fn policy_age(&self) -> Option<Duration> {
        self.policy_changed.read().map(|time| time.elapsed())
    }

    /// Forgets the values that the files give under one of the `earlier` policies and no longer do, but for those in
    /// `kept`. A value that has left its file meanwhile, such as a rotated key, stays known.
    pub fn forget_values_of(&self, earlier: &[Arc<Policy>], kept: &[Secret]) -> Result<()> {
        let values_under = |policy: &Policy| {
            let rules = policy.redact.engine(self.store.key())?;
            super::values_of(&self.project_under(policy), &rules, Some(self.store.clone()))
        };
        let before = earlier.iter().map(|policy| values_under(policy)).collect::<Result<Vec<_>>>()?.concat();
        self.known.forget(&before, &[&values_under(&self.policy())?, kept].concat());
        Ok(())
    }

    fn project_under(&self, policy: &Policy) -> Project {
        Project { policy: policy.clone(), ..self.project.clone() }
    }

    /// The rest of the repository, if the project is one of its subdirectories.
    pub fn around(&self) -> Option<Arc<Around>> {
        self.around.read().clone()
    }

    /// Whether content is masked at all.
    pub fn masks(&self) -> bool {
        self.may_mask && self.protected.policy.read().redact.enabled
    }

    /// The real project.
    pub fn tree(&self) -> &Tree {
        &self.protected.tree
    }

    /// Walks the tree below `start` for protected files and learns their values. `enter` sees each directory before
    /// it is listed.
    pub fn survey(&self, start: &Path, enter: &Enter) -> Found {
        let mut found = self.protected.survey(start, &|path, dir, stat| {
            enter(path, dir, stat);
            super::stores::hide_store_around(&self.protected, path);
        });
        found.values.extend(self.around().iter().filter(|_| start == Path::new("")).flat_map(|it| it.survey()));
        self.known.learn(std::mem::take(&mut found.values));
        found
    }

    /// The searches that a file with these names needs.
    pub(super) fn searches(&self, engine: &Engine, names: &[impl AsRef<Path>]) -> Searches {
        let passwords = self.known.passwords().zip(names.first());
        Searches {
            scanners: names.iter().map(|name| engine.scanner(name.as_ref())).collect(),
            passwords: passwords.map(|(passwords, name)| PasswordSearch::new(passwords, name.as_ref())),
            baseline: names.iter().all(|name| engine.has_baseline_for(name.as_ref())).then(|| engine.clone()),
        }
    }

    /// A number that changes whenever the same content might be masked differently.
    pub fn fingerprint(&self) -> u64 {
        let passwords = self.known.passwords().filter(|_| self.masks()).map_or(0, |passwords| passwords.fingerprint());
        self.fingerprint_with(&self.known.current_engine().unwrap_or_else(|_| self.known.engine().into())) ^ passwords
    }

    /// As [`Self::fingerprint`], but it stays the same when known values are added.
    pub fn policy_fingerprint(&self) -> u64 {
        self.fingerprint_with(&self.protected.sources.rules())
    }

    fn fingerprint_with(&self, engine: &Engine) -> u64 {
        let rules = if self.masks() { engine.fingerprint() } else { 0 };
        self.store.hash(&[
            &self.protected.policy().paths.fingerprint().to_le_bytes(),
            &rules.to_le_bytes(),
            b"bound placeholders",
        ])
    }

    pub(super) fn history_of(&self, path: &Path) -> Vec<Arc<Value>> {
        self.history.read().get(path).map(|(values, _)| values.clone()).unwrap_or_default()
    }

    pub(super) fn add_to_history(&self, path: &Path, values: Vec<Arc<Value>>) {
        if !values.is_empty() {
            let mut history = self.history.write();
            let (known, ids) = history.entry(path.to_owned()).or_default();
            known.extend(values.into_iter().filter(|value| ids.insert(value.id)));
        }
    }

    pub(super) fn history_count(&self, path: &Path) -> usize {
        self.history.read().get(path).map_or(0, |(values, _)| values.len())
    }

    /// Whether `path` has had masked values, so that the store must hear of each change to it.
    pub fn restores_at(&self, path: &Path) -> bool {
        self.store.cached().has_values_at(path) || self.history.read().contains_key(path)
    }
}
